"""A run as a `Ref` sees it: a view that is fed from its history, and from its tasks' heartbeats."""

from __future__ import annotations

import asyncio
import contextlib
from itertools import groupby

from clickpen.core.effects import Gate
from clickpen.core.errors import NotRunning
from clickpen.core.events import Done, Failed
from clickpen.core.run_tree import RunTree
from clickpen.core.snapshot import parent_of
from clickpen.core.updates import Gap, Progress, Update
from clickpen.runtime.commit_builder import gates_of
from clickpen.runtime.process import Host
from clickpen.runtime.stream import nearest_publisher
from clickpen.runtime.view import RunView
from clickpen.store.codec import codec_of
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.records import SnapshotRecord
from clickpen.store.row_reader import RowReader
from clickpen.temporal.record import FORGOTTEN, TAKEN, Record
from clickpen.temporal.sitting import task_of
from clickpen.temporal.tail import Tail
from clickpen.temporal.tasks import TICK
from clickpen.temporal.wire import CHILD, RUN, Window


class Follower(RunView):
    """Its callers wait under their messages' keys."""

    def __init__(self, host: Host, tail: Tail, tree: RunTree) -> None:
        super().__init__(host, tree, 0, tail.reader.step)
        self.tail, self.tree, tail.listener = tail, tree, self
        self.broken: Unreadable | None = None
        self._heard: dict[str, int] = {}  # how much of each task's progress
        self._following: asyncio.Task[None] | None = None
        for run in tree.runs.values():
            if run.name:
                self.add_child(run)
        if self.step:
            for id, gate in gates_of(tree):
                nearest_publisher(self.publishers, id).apply_gate(gate)
            self.publish_snapshots(tree)
            self._check_closed()

    @property
    def streamed(self) -> bool:
        return any(publisher.has_streams for publisher in self.publishers.values())

    def follow(self) -> None:
        """Read on, for as long as anyone waits."""
        if self.broken:
            raise self.broken
        if not (self._following or self.ended):
            self._following = self.tail.link.poll(self._follow())

    async def refresh(self) -> None:
        if self.broken:
            raise self.broken
        await self.tail.refresh()
        self._check_closed()

    def reply_to(self, key: str) -> Done | Failed | None:
        """What a message whose key is kept has come to."""
        if (reply := self.tail.book["seen"].get(key)) == FORGOTTEN:
            why = f"the run {self.id!r} has answered, but keeps only its latest replies"
            return Failed(LookupError(why))
        return Done() if reply == TAKEN else self.decode(reply) if reply else None

    def recorded(self, record: Record) -> None:
        for key in self.callers.keys() & record.answers.keys():
            self.answer(key, self.decode(record.answers[key]))
        for key in self.callers.keys() & record.book.get("seen", {}).keys():
            if outcome := self.reply_to(key):
                self.answer(key, outcome)
        gated = {step: list(some) for step, some in groupby(record.gated, lambda each: each[0])}
        try:
            for rows in [[row] for row in record.rows] if gated else filter(None, [record.rows]):
                for _, run, what, how in gated.get(rows[0].number, ()):
                    if isinstance(how, str):
                        nearest_publisher(self.publishers, run).apply_gate(Gate(what, how))  # type: ignore[arg-type]
                    else:
                        update = codec_of(self.machine).loads(what)
                        nearest_publisher(self.publishers, run).publish(update, tuple(how))
                self.tree = self.catch_up(rows, self.tail.reader)
        except Unreadable as error:
            self.broken = error
            raise
        self._heard = {key: n for key, n in self._heard.items() if key in self.tail.book["tasks"]}

    def _load(self, reader: RowReader) -> RunTree:
        """Only the root and named children, since this is done for each record."""
        trees = reader.document["runs"].items()
        named = (self.id + suffix for suffix, run in trees if suffix and SnapshotRecord(run).name)
        return self.tail.some(self.machine, [self.id, *named])

    def progressed(self, task: str, window: Window) -> None:
        run = parent_of(task)
        if run not in self.tree.runs and self.streamed and self.tail.has(run):
            self.tree.runs |= self.tail.some(self.machine, [run]).runs
        if not (found := task_of(self.tree.runs.get(run), task)):
            return
        work, place, (first, *texts) = found[0], found[1].place, window
        publisher, heard = nearest_publisher(self.publishers, run), self._heard.get(task, 0)
        self._heard[task] = max(heard, first + len(texts))
        if first > heard:
            publisher.publish(Gap(first - heard), place.via)
        for text in texts[max(0, heard - first) :]:
            update: Update = Gap(1)
            with contextlib.suppress(Unreadable):
                if text is not None:
                    value = codec_of(self.machine).loads(text)
                    update = Progress(value, work.key, work.attempt, place.path)
            publisher.publish(update, place.via)

    async def _follow(self) -> None:
        listening = self.tail.link.poll(self._listen())
        try:
            await self.tail.until(lambda: self.ended or not self.has_waiters)
            self._check_closed()
        except Exception as error:
            self.interrupt(error)
        finally:
            self._following = None
            listening.cancel()

    async def _listen(self) -> None:
        link = self.tail.link
        while True:
            await asyncio.sleep(TICK)
            runs = {parent_of(key) for key in self.tail.book["tasks"]} if self.streamed else ()
            for run in runs:
                with contextlib.suppress(StoreError):  # reading the history will say so
                    found = await link.describe(run, RUN if run == self.id else CHILD)
                    for each in found.raw_description.pending_activities if found else ():
                        beat = await link.converter(run).decode(each.heartbeat_details.payloads)
                        if beat and beat[0]:
                            self.progressed(each.activity_id, beat[0])

    def _check_closed(self) -> None:
        if self.tail.closed and not self.ended:
            self.end(Failed(NotRunning(f"the workflow of the run {self.id!r} {self.tail.closed}")))
