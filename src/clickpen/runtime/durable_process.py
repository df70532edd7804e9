"""One stored run tree while a worker holds it: how it steps, commits and is handed over.

It uses group commit: while one commit is being written, the tree keeps stepping, and those steps
form the next commit. A step's effects, replies and updates wait until the step has been committed.
"""

from __future__ import annotations

import asyncio
import heapq
import time
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, Protocol

from clickpen.core import effects
from clickpen.core.errors import Unstorable
from clickpen.core.events import Caller, Done, Failed
from clickpen.core.lifecycle import is_name_clash
from clickpen.core.run_tree import Envelope, RunEffect, pop_refusal
from clickpen.core.signals import Expired, Finished, Stop
from clickpen.core.snapshot import SEPARATOR, Snapshot, Task, root_of
from clickpen.runtime.balance import Balancer
from clickpen.runtime.commit_builder import CommitBuilder, decode_message
from clickpen.runtime.crash_recovery import CrashRecovery
from clickpen.runtime.logs import log, run_log_fields
from clickpen.runtime.measures import COMMIT_SECONDS
from clickpen.runtime.process import DRAIN_BUDGET, Host, Process, Receipt
from clickpen.runtime.relay import ProgressRelay
from clickpen.runtime.view import RunView, RunViews
from clickpen.store import commits, history
from clickpen.store.commits import Commit
from clickpen.store.database import DbThread
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.inbox import InboxMessage
from clickpen.store.load import load_tree
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.row_writer import storable_signal
from clickpen.tracing import RunTracer

MAX_UNCOMMITTED = 1_000  # steps of one tree
BACKOFF = 0.25  # seconds between attempts while the store fails


class RunOwner(Protocol):
    """What a process uses of the `Worker` that holds it."""

    id: str
    lease: float
    host: Host
    db_thread: DbThread
    views: RunViews
    balancer: Balancer
    relay: ProgressRelay
    recovery: CrashRecovery

    def poll_now(self) -> None: ...
    def on_flushed(self, process: DurableProcess) -> None: ...
    def on_ended(self, process: DurableProcess) -> None: ...
    def drop(self, process: DurableProcess) -> None: ...
    def give_up(self, process: DurableProcess, error: BaseException) -> None: ...
    def store_failed(self, key: str, error: Exception, views: Iterable[RunView]) -> None: ...
    def store_recovered(self, key: str) -> None: ...


class DurableProcess(Process):
    def __init__(
        self, worker: RunOwner, view: RunView, builder: CommitBuilder, run_tracer: RunTracer | None
    ) -> None:
        super().__init__(worker.host, builder.tree, run_tracer, view.publishers)
        self.worker, self.view, self.builder = worker, view, builder
        view.last_process = weakref.ref(self)
        worker.relay.attach(view)
        self.received = builder.commit.consumed_after  # the number of the last message fetched
        self.unreadable: Unreadable | None = None  # set if a message must be left for newer code
        self._summary_stale = False  # True if the run's row in the list of runs needs a commit
        self._paused = self.is_leaving = False
        self._unstorable_step: tuple[Envelope | None, Receipt | None, Unstorable] | None = None
        self._in_flight: asyncio.Future[Any] | asyncio.TimerHandle | None = None  # a job or a retry
        self._flushed: asyncio.Event | None = None  # only `wind_down` waits for this

    @property
    def is_loaded(self) -> bool:
        return self.host.processes.get(self.tree.id) is self

    @property
    def is_idle(self) -> bool:
        queued = self.mailbox or self.tree.pending or self._deferred or self.builder.run_effects
        return not (queued or self._in_flight or self._paused or self.scheduler.running)

    def begin(self, commit: Commit, run_effects: list[RunEffect], sent_at: float) -> None:
        """Continue from the commit that created the run."""
        COMMIT_SECONDS.record(time.monotonic() - sent_at)
        if self._must_confirm(run_effects, sent_at):
            self._commit(commit, run_effects, confirming=True)
        else:
            self.defer(run_effects)

    def resume(self, messages: list[tuple[int, InboxMessage]]) -> None:
        """Continue from the stored step. Overdue timers and unread messages keep their order."""
        now, self._summary_stale = self.host.now(), True
        overdue, run_effects = [], []
        for run, effect in self.tree.restart(now):
            if isinstance(effect, effects.StartTimer) and effect.due <= now:
                overdue.append((effect.due, effect.id, run.id))
            else:
                run_effects.append((run, effect))
        self.after_advance(None, now, run_effects, None)
        if self.tree.pending:  # they get their own step, so no message is blamed for a crash
            self.mailbox.append((None, None))
        posted = [(message.time, number, message) for number, message in messages]
        for _, number, item in heapq.merge(posted, sorted(overdue), key=lambda entry: entry[0]):
            if isinstance(item, InboxMessage):
                self.receive([(number, item)])
            else:
                self.post(str(item), Expired(number))
        self.schedule()

    def receive(self, messages: Iterable[tuple[int, InboxMessage]]) -> None:
        for number, message in messages:
            if number <= self.received or self.unreadable or self.tree.root.outcome:
                continue
            try:
                envelope, refusal = decode_message(self.tree, number, message)
            except Unreadable as error:
                self.unreadable = error
                break
            self.received = number
            self.mailbox.append((envelope, partial(self._on_consumed, number, message, refusal)))
        self.schedule()

    def _on_consumed(
        self, number: int, message: InboxMessage, refusal: Exception | None, error: Exception | None
    ) -> None:
        self.builder.mark_consumed(number, message, refusal or error)

    def drain(self, budget: int = DRAIN_BUDGET) -> None:
        if self.worker.balancer.surplus:
            self.move_if_surplus()
        if self.is_leaving and self._deferred:
            self._execute_deferred()
        if self.is_loaded and not self._paused and len(self.builder.commit.rows) < MAX_UNCOMMITTED:
            super().drain(budget)
        else:
            self._scheduled = False
        self._flush()

    def move_if_surplus(self) -> None:
        """Leave if the worker holds too many runs like this, and no unsafe task is under way."""
        balancer, machine, builder = self.worker.balancer, self.tree.machine, self.builder
        unsettled = self._in_flight or self._deferred or builder.commit.rows or builder.run_effects
        if unsettled or self._paused or not (self.is_loaded and balancer.wants_to_move(machine)):
            return
        if self.scheduler.busy and not (balancer.may_cut(machine) and self._is_safe_to_cut()):
            return
        balancer.on_moved(machine)
        self.scheduler.cancel_all()
        self._add_results_row()  # Unlike a release, a commit is repeated until it succeeds.
        self.leave()

    def _is_safe_to_cut(self) -> bool:
        running = self.scheduler.running
        return bool(running) and all(self._is_idempotent(run, id) for run, id in running)

    def _is_idempotent(self, run: str, id: int) -> bool:
        frames = self.tree.runs[run].frames if run in self.tree.runs else ()
        task = next((frame.work[id] for frame in frames if id in frame.work), None)
        return not isinstance(task, Task) or task.idempotent

    def leave(self) -> None:
        """Take no more steps, and have the run released once all is committed."""
        self._paused = self.is_leaving = True
        self.schedule()

    def can_advance(self) -> bool:
        return not self._paused and super().can_advance()

    def after_advance(
        self,
        envelope: Envelope | None,
        now: float,
        run_effects: list[RunEffect],
        receipt: Receipt | None,
    ) -> None:
        refusal = pop_refusal(run_effects) if receipt and envelope else None
        try:
            self.builder.record(envelope, now, run_effects)
        except Unstorable as error:
            self._paused, self._unstorable_step = True, (envelope, receipt, error)
            return
        if receipt:
            receipt(refusal)
        if self.tree.root.outcome:  # unread messages stay in the inbox, in case of a retry
            self.mailbox.clear()

    def _flush(self) -> None:
        """Start the next commit, unless a commit is in flight."""
        if self._in_flight or not self.is_loaded:
            return
        builder, commit = self.builder, self.builder.commit
        consumed = commit.consumed_after > commit.consumed_before
        if commit.rows or commit.outbox or consumed or self._summary_stale:
            self._summary_stale = False
            self._commit(*builder.build(self.host.now()))
        elif self._unstorable_step:
            self._in_flight = job = self.worker.db_thread.read(history.rows_at, self.tree.id, None)
            job.add_done_callback(self._fail_unstorable, context=self._context)
        else:
            run_effects, builder.run_effects = builder.run_effects, []
            self.execute(run_effects)
            if self._flushed:
                self._flushed.set()
            self.worker.on_flushed(self)

    def _commit(
        self, commit: Commit, run_effects: list[RunEffect], confirming: bool = False
    ) -> None:
        if self.is_loaded:
            self.worker.relay.flush(commit.run)
            sent_at = None if confirming else time.monotonic()
            job = self.worker.db_thread.write(
                commit.run, commits.append_and_fetch, commit, self.received
            )
            self._in_flight = job
            on_commit = partial(self._on_commit, commit, run_effects, sent_at)
            job.add_done_callback(on_commit, context=self._context)

    def _on_commit(
        self,
        commit: Commit,
        run_effects: list[RunEffect],
        sent_at: float | None,
        job: asyncio.Future[list[tuple[int, InboxMessage]] | None],
    ) -> None:
        error, worker = job.exception(), self.worker
        if not self.is_loaded:
            return
        if isinstance(error, StoreError):
            worker.store_failed(commit.run, error, [self.view])
            self._in_flight = self.host.loop.call_later(BACKOFF, self._commit, commit, run_effects)
            return
        self._in_flight = None
        if sent_at is not None:
            COMMIT_SECONDS.record(time.monotonic() - sent_at)
        if error:
            worker.give_up(self, error)
        elif (messages := job.result()) is None:
            worker.drop(self)
        elif self._must_confirm(run_effects, sent_at):
            self._commit(commit, run_effects, confirming=True)
        else:
            worker.store_recovered(commit.run)
            worker.recovery.on_committed(self, commit.consumed_after)
            self.view.step = commit.step + len(commit.rows)
            if messages:
                self.receive(messages)
                run_effects = self._without_clashing_tasks(run_effects)
            self.execute(run_effects)
            if commits.may_post(commit):
                worker.poll_now()
            if self.can_advance():
                self.schedule()
            self._flush()

    def _must_confirm(self, run_effects: list[RunEffect], sent_at: float | None) -> bool:
        """Return True if a commit was so slow that another worker may have taken over its tasks.

        A process that is frozen or swapped out often stalls while it waits for the disk. Sending
        the commit again writes nothing, and shows whether this worker still owns the run.
        """
        slow = sent_at is not None and time.monotonic() - sent_at > self.worker.lease / 2
        return slow and any(isinstance(effect, effects.StartTask) for _, effect in run_effects)

    def _without_clashing_tasks(self, run_effects: list[RunEffect]) -> list[RunEffect]:
        """Drop the tasks of children whose names were taken, since those are about to stop."""
        envelopes = (envelope for envelope, _ in self.mailbox if envelope)
        lost = tuple(id + SEPARATOR for id, signal in envelopes if is_name_clash(signal))
        return [
            (run, effect)
            for run, effect in run_effects
            if not (isinstance(effect, effects.StartTask) and (run.id + SEPARATOR).startswith(lost))
        ]

    def _fail_unstorable(self, job: asyncio.Future[list[Row]]) -> None:
        """Fail the run from its last stored step, because the next step cannot be stored."""
        assert self._unstorable_step
        envelope, receipt, error = self._unstorable_step
        self._unstorable_step = self._in_flight = None
        id, now, consumed = self.tree.id, self.host.now(), self.builder.commit.consumed_after
        if job.exception() or not self.is_loaded:
            self.worker.drop(self)
            return
        for event in (envelope, None):  # the signal itself may be too large to store
            try:
                reader = RowReader(job.result())
                self.tree = load_tree(self.tree.machine, id, reader)
                self.builder = CommitBuilder(self.tree, self.worker.id, consumed, reader)
                self.tree.pending.clear()
                self.builder.record(event, now, self.tree.advance((id, Stop(error)), now))
            except (Unstorable, Unreadable):
                continue
            if receipt and event:
                receipt(None)
            self.mailbox.clear()
            self._flush()
            return
        self.worker.give_up(self, error)

    def respond(self, caller: Caller, outcome: Done | Failed) -> None:
        if view := self.worker.views.get(root_of(caller.run)):
            view.settle_callers(caller.id, outcome)

    def fail_callers(self, error: Exception) -> bool:
        return self.view.fail_callers(error)

    def update_registry(self, run: Snapshot, effect: effects.Effect) -> None:
        if isinstance(effect, effects.Register):  # the commit has done the rest
            self.view.add_child(run)

    def _end(self, run: Snapshot, outcome: Done | Failed) -> None:
        super()._end(run, outcome)
        if not run.enclosing:
            self.view.end(outcome)
            self.worker.on_ended(self)

    async def wind_down(self) -> None:
        """Stop advancing, and wait for the tasks that another worker could not safely repeat."""
        if self._deferred:
            self._execute_deferred()
        self._paused, self._flushed = True, asyncio.Event()
        self._flush()
        if self.is_loaded:
            await self._flushed.wait()
        for run, id in list(self.scheduler.running):
            if self._is_idempotent(run, id):
                self.scheduler.cancel_task(run, id)
        if self.scheduler.running:
            await asyncio.wait(self.scheduler.running.values())

    def hand_over(self) -> tuple[Commit | None, float | None]:
        """Unload the run. Return its last commit, if any, and the time when it is next due."""
        tree, now = self.tree, self.host.now()
        waits = [timer.when() - self.host.loop.time() for timer in self.scheduler.timers.values()]
        due = now + min(waits) if waits else None
        uncommitted = bool(self._in_flight or self._unstorable_step or self.builder.commit.rows)
        cut_off = self._paused and _has_unfinished_work(tree.runs.values())
        busy = bool(self.mailbox or self.scheduler.busy or cut_off)
        self.unload()
        if uncommitted:
            return None, 0
        self._add_results_row()
        commit, _ = self.builder.build(now)
        return commit, 0 if busy or tree.pending else due

    def _add_results_row(self) -> None:
        """Empty the mailbox, and store its tasks' results as pending. The inbox has the rest."""
        tree, now = self.tree, self.host.now()
        results = [item for item, _ in self.mailbox if item and isinstance(item[1], Finished)]
        self.mailbox.clear()
        tree.pending.extend((id, storable_signal(tree.machine, signal)) for id, signal in results)
        try:  # a task may have changed the data in place since the last step
            if row := self.builder.writer.row(None, now, (), tree.runs, "Handed over"):
                self.builder.commit.rows.append(row)
        except Unstorable as error:
            text = "a change to the run %r after its last step is lost: %s"
            log.error(text, tree.id, error, extra=run_log_fields(tree.machine, tree.root))

    def unload(self) -> None:
        if self.is_loaded:
            del self.host.processes[self.tree.id]
        if isinstance(self._in_flight, asyncio.TimerHandle):
            self._in_flight.cancel()
        if self._flushed:
            self._flushed.set()
        self.scheduler.cancel_all()
        self.view.publishers[self.tree.id].tap = None
        if self.run_tracer:
            self.run_tracer.leave("unloaded")


def _has_unfinished_work(runs: Iterable[Snapshot]) -> bool:
    """Return True if a task was cut off, or a child is down but not yet reported."""
    return any(
        (run.life and run.life.down and not run.life.reported)
        or any(isinstance(w, Task) and w.running for f in run.frames for w in f.work.values())
        for run in runs
    )
