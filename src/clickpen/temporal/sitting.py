"""A run that is loaded in this process, taking its posts and its due timers in batches."""

from __future__ import annotations

import json
import math
import time

from clickpen.core.errors import Unstorable
from clickpen.core.events import Down
from clickpen.core.machine import AnyMachine
from clickpen.core.registry import NO_SUCH_NAME, down_signal
from clickpen.core.run_tree import Envelope, RunEffect, RunTree, refusal_in
from clickpen.core.signals import Expired, Leave, Restarted, Stop, WoundUp
from clickpen.core.snapshot import SEPARATOR, Frame, Snapshot, Task, lineage, parent_of
from clickpen.core.step_state import work_id_of
from clickpen.core.supervisor import shutdown_timeout
from clickpen.runtime.commit_builder import decode_message
from clickpen.runtime.process import Host
from clickpen.store.codec import codec_of
from clickpen.store.inbox import InboxMessage, bounce
from clickpen.store.load import load_tree, opening_run, read_rows
from clickpen.store.row_reader import RowReader
from clickpen.temporal import results
from clickpen.temporal.draft import Draft, GatedMinutes
from clickpen.temporal.errands import told
from clickpen.temporal.record import TAKEN, WAITS, Book, Record
from clickpen.temporal.shelf import MAX_INLINE, too_large
from clickpen.temporal.wire import MESSAGES, Batch, Post, Turned
from clickpen.tracing import trace_run

ENOUGH, LONG = 50_000, 0.1  # characters and seconds, after which a batch takes no more
MAX_TASKS = 5_000  # so that their orders fit a payload. Fewer, if the run's id is long


def task_of(run: Snapshot | None, key: str) -> tuple[Task, Frame] | None:
    """The task that has this key, if its run still waits for that attempt."""
    id, attempt = map(int, key.rpartition(SEPARATOR)[2].split("."))
    for frame in run.frames if run else ():
        task = frame.work.get(id)
        if isinstance(task, Task) and task.running and task.attempt == attempt:
            return task, frame
    return None


class Sitting:
    """After an error it is of no use. With no `shelved`, a step must fit a payload."""

    def __init__(
        self, host: Host, tree: RunTree, reader: RowReader | None, book: Book, shelved: bool
    ) -> None:
        self._host, self._tree, self._book = host, tree, book
        self._builder, self._limit = (
            GatedMinutes(tree, reader),
            math.inf if shelved else 2 * MAX_INLINE,
        )
        self._now = self._stop_at = 0.0
        self.turns = 0  # of the latest batch
        self.spoiled: tuple[int, Unstorable] | None = None  # a turn, and what to crash with there

    @classmethod
    def load(
        cls, host: Host, machine: AnyMachine, id: str, texts: list[str], shelved: bool
    ) -> Sitting:
        with opening_run(id):
            records, book = list(map(Record.of, texts)), Book()
        for record in records:
            book.apply(record)
        reader = read_rows(id, (row for record in records for row in record.rows))
        return cls(host, load_tree(machine, id, reader), reader, book, shelved)

    @property
    def tasks(self) -> int:
        return len(self._book["tasks"])

    def begin(self, machine: str, input: object, first: list[RunEffect], now: float) -> Turned:
        self._draft, self._now = Draft(self._host, self._builder, self._book, True), now
        self._book["about"].update(machine=machine, started=now, count=0)
        if run_tracer := trace_run(self._tree):
            self._builder.writer.trace = run_tracer.origin()
            run_tracer.leave("unloaded")
        self._builder.begin(input, now, first)
        self._gather()
        return self._draft.seal(now)

    def take(self, batch: Batch, now: float) -> Turned:
        """The posts' bodies have been fetched."""
        draft = self._draft = Draft(self._host, self._builder, self._book, batch.whole)
        self._now, self._stop_at, self.turns = now, time.monotonic() + LONG, 0
        if batch.whole:
            self._write_whole()
            return draft.seal(now)
        for post in batch.posts:
            if not self._catch_up(min(post.time, now)):
                break
            self._receive(post)
            draft.turned.took += 1
        else:
            self._catch_up(now)
        return draft.seal(now)

    def _catch_up(self, until: float) -> bool:
        """Take all that was due by then. False if the batch is full."""
        timers, first = self._book["timers"], not (self.turns or self._draft.turned.took)
        while first or (self._draft.size < ENOUGH and time.monotonic() < self._stop_at):
            key, first = min(timers, key=timers.__getitem__, default=None), False
            if self._tree.pending:
                self._turn(None)
            elif key and timers[key] <= until and not self._tree.root.outcome:
                self._book.pop("timers", key)
                self._turn((parent_of(key), Expired(work_id_of(key))))
            else:
                return True
        return False

    def _receive(self, post: Post) -> None:
        tree, book, draft = self._tree, self._book, self._draft
        match post.kind:
            case kind if kind in MESSAGES:
                draft.record.read += 1
                self._message(post)
            case "finished" | "lost" if book.pop("tasks", post.key):
                self._reported(post)
            case "clash":
                self._turn((post.target, codec_of(tree.machine).loads(post.body)))
            case "answer":
                draft.answer(post.key, post.body, post.keep)
            case "watch" if post.target in tree.runs and not tree.root.outcome:
                book.put("watches", post.key, post.target)
            case "watch":
                draft.post(told(*down_signal(post.key, Down(json.loads(post.body), NO_SUCH_NAME))))
            case "unwatch":
                book.pop("watches", post.key)
            case "cancel":
                self._turn((tree.id, Leave(shutdown_timeout(tree.machine, None))))
            case "restart" if not self._crashes():
                self._builder.record(None, self._now, tree.restart(self._now))
                self._gather()

    def _message(self, post: Post) -> None:
        book = self._book
        if post.key in book["seen"]:
            return
        if self._tree.root.outcome:
            if post.sender:
                self._draft.post(told(*bounce(post.sender, f"the run {self._tree.id!r} is over")))
            return
        count = book["about"]["count"] + 1
        message = InboxMessage(post.time, post.target, post.kind, None, post.sender, post.body)  # type: ignore[arg-type]
        envelope, error = decode_message(self._tree, count, message)
        if post.keep:
            book.remember(post.key, TAKEN if post.kind == "signal" else WAITS)
        if post.kind != "signal":
            book.put("about", "count", count)
            book.put("calls", str(count), [post.key, post.keep])
        self._builder.mark_consumed(
            count, message, self._turn(envelope, True) if envelope else error
        )
        self._gather()

    def _reported(self, post: Post) -> None:
        run = self._tree.runs.get(parent_of(post.key))
        if run and (found := task_of(run, post.key)):
            if post.kind == "finished":
                codec = codec_of(self._tree.machine)
                self._turn((run.id, results.read(codec, post.body, found[0].args)))
            else:  # as if the process had restarted, and all its other work had survived
                work = (each for frame in run.frames for each in frame.work.items())
                others = tuple(id for id, each in work if each is not found[0])
                self._turn((run.id, Restarted(others)))
        self._gather()

    def _turn(self, envelope: Envelope | None, receipted: bool = False) -> Exception | None:
        """Gives why its message was refused, if it has a receipt."""
        if self._crashes():
            return None
        run_effects = self._tree.advance(envelope, self._now, self._host.observe)
        self._host.observe()
        refusal = refusal_in(run_effects) if receipted else None
        self._builder.record(envelope, self._now, run_effects)
        if not receipted:
            self._gather()
        return refusal

    def _write_whole(self) -> None:
        if not self._crashes():
            self._builder.writer.force_checkpoint()
            row = self._builder.writer.row(None, self._now, note="Continued as new")
            self._builder.commit.rows += filter(None, [row])
            self._gather()

    def _crashes(self) -> bool:
        """Count a turn. If it is one that could not be stored, end the run in its place."""
        self.turns += 1
        if not self.spoiled or self.spoiled[0] != self.turns:
            return False
        self._tree.pending.clear()
        self._turn((self._tree.id, Stop(self.spoiled[1])))
        self.spoiled = None
        return True

    def _gather(self) -> None:
        before, book = self._draft.size, self._book
        self._draft.gather()
        if (size := self._draft.size - before) > self._limit:
            raise too_large("a step, with the data that it writes,", size, int(self._limit))
        if self.tasks > (most := min(MAX_TASKS, 1_000_000 // (len(self._tree.id) + 100))):
            raise Unstorable(
                f"a run and its children have {self.tasks:,} tasks at once, "
                f"and on Temporal may have {most:,}"
            )
        owners = set(map(parent_of, book["tasks"])) if book["winding"] else ()
        busy = {run for owner in owners for run in lineage(owner)}
        for run in list(book["winding"]):
            if run not in busy:
                book.pop("winding", run)
                self._turn((run, WoundUp()))
                return
