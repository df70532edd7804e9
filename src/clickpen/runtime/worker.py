"""This process among those that share a store: which runs it takes, follows and lets go.

It looks for work many times a second, and at once when it has made some itself. A run stays loaded
while it has work, and for a moment after. Then it is released, and costs nothing until it is due.
"""

from __future__ import annotations

import asyncio
import contextvars
import heapq
import os
import time
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from clickpen.core import effects
from clickpen.core.errors import Unstorable
from clickpen.core.events import Caller, Done, Failed
from clickpen.core.lifecycle import is_name_clash
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import Envelope, RunEffect, refusal_in
from clickpen.core.signals import Expired, Finished, Stop
from clickpen.core.snapshot import SEPARATOR, Snapshot, Task, root_of
from clickpen.runtime.catalog import MachineCatalog
from clickpen.runtime.commit_builder import CommitBuilder, decode_message
from clickpen.runtime.lease import TICK, LeaseHeartbeat
from clickpen.runtime.logs import log, log_fields, run_log_fields
from clickpen.runtime.process import SHARE, Host, Process, Receipt
from clickpen.runtime.view import RunView, RunViews, runtime_closed
from clickpen.store import commits, history, inbox, polling
from clickpen.store.db_thread import DbThread
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.inbox import InboxMessage
from clickpen.store.load import load_tree, read_rows
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.row_writer import storable_signal
from clickpen.tracing import RunTracer, trace_run

LINGER = 5.0  # seconds that an idle run stays loaded
MAX_IDLE = 1_000
MAX_ACTIVE = 10_000  # beyond these, due runs are left to other workers or to later
BATCH = 200  # due runs that are taken at one look
DUTY = 10  # the pause after a look is at least this many times its length


class Worker:
    def __init__(
        self, host: Host, db_thread: DbThread, catalog: MachineCatalog, lease: float
    ) -> None:
        self.host, self.db_thread, self.catalog, self.id = (
            host,
            db_thread,
            catalog,
            os.urandom(8).hex(),
        )
        self.views = RunViews(host)
        self.starting: set[asyncio.Future[bool]] = set()  # new runs that are being committed
        self.spent: list[tuple[str, int]] = []  # calls whose stored replies nobody needs
        self.closing = False
        self.lease, self._variables = lease, contextvars.copy_context()
        self._heartbeat = LeaseHeartbeat(
            host.loop, db_thread, self.id, lease, self._tick, self._recheck
        )
        self._idle: dict[str, float] = {}  # since when; the oldest first
        self._collecting: dict[str, bool] = {}  # whether to do it once more
        self._unsure: dict[str, AnyMachine] = {}  # runs that may be ours without being loaded
        self._failing: dict[str, float] = {}  # since when, by run; "" for the looks
        self._looking = self._again = False
        self._rest_until = self._news_after = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        self._broom: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        await self._heartbeat.start()
        self.poll_now()

    def loaded(self, id: str) -> DurableProcess | None:
        process = self.host.processes.get(id)
        return process if isinstance(process, DurableProcess) else None

    @property
    def _room(self) -> int:
        active = len(self.host.processes) - len(self._idle) + len(self._collecting)
        return max(0, min(BATCH, MAX_ACTIVE - active))

    def poll_now(self) -> None:
        """Look for due runs, and for news of those that are followed."""
        if self._looking or self.closing:
            self._again = True
            return
        self._looking, self._again = True, False
        unsure, self._unsure = self._unsure, {}
        for id, machine in unsure.items():
            self.claim(id, machine)
        self._discard_spent()
        asked = self.views.interests() if time.monotonic() >= self._news_after else {}
        room, now = self._room, self.host.now()
        wants = {view.id: interest for view, interest in asked.items()}
        job = self.db_thread.read(polling.poll, self.id, self.catalog.search(room), now, wants)
        job.add_done_callback(partial(self._looked, asked, room), context=self._variables)

    def _tick(self) -> None:
        if not self._looking and time.monotonic() >= self._rest_until:
            self.poll_now()

    def _looked(
        self,
        asked: dict[RunView, polling.Subscription],
        room: int,
        job: asyncio.Future[polling.PollResult],
    ) -> None:
        self._looking, error = False, job.exception()
        if self.closing:
            return
        if isinstance(error, Exception):
            self.failed("", error, list(self.views.followed))
            self._wake_in(BACKOFF)
            return
        self.recovered("")
        look = job.result()
        self._rest_until = time.monotonic() + look.seconds * DUTY
        if asked:  # so that pokes do not ask after thousands of runs without a break
            self._news_after = self._rest_until - TICK
        taken = sum(map(self._take, look.due))
        for view, interest in asked.items():
            self.learn(view, interest, look.updates.get(view.id))
        self._wake_in(None if look.next_due is None else look.next_due - self.host.now())
        if self._again or (taken >= room > 0 and not self._failing):
            self.poll_now()

    def _take(self, due: polling.DueRun) -> bool:
        machine = self.catalog.find(due.id, due.machine)
        if machine is None or (not due.ours and self.catalog.refusal(due, machine)):
            return False
        self.claim(due.id, machine)
        return True

    def _wake_in(self, seconds: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        # A little late, so that the clock cannot be found a hair short of the time.
        later = self.host.loop.call_later
        self._alarm = None if seconds is None else later(seconds + 1e-5, self.poll_now)

    def learn(
        self, view: RunView, asked: polling.Subscription, news: polling.RunUpdate | None
    ) -> None:
        held = self.loaded(view.id)
        if view.ended:
            return
        if news is None or news.started != view.started:
            if held and held.view is view:
                self.drop(held)
            view.vanish()
            return
        view.read_replies(news.replies)
        if held or asked[:2] != view.interest()[:2]:
            return
        if news.ended and view.callers.keys() - set(asked.calls):  # they may have replies
            self.poll_now()
            return
        try:
            if news.rows:
                view.catch_up(news.rows, reader := view.reader or RowReader())
                view.reader = reader if view in self.views.followed and not view.ended else None
        except Unreadable as error:
            if news.ended:  # so there will be no later step to tell the next who waits
                view.end(Failed(error))
            else:
                view.interrupt(error)
        if view.ended:
            self.catalog.forget(view.id)
        elif news.due and (why := self.catalog.refusal(news.due, view.machine)):
            view.interrupt(why)
        elif news.due:
            self.claim(view.id, view.machine)

    def claim(self, id: str, machine: AnyMachine) -> None:
        """Take a run if nobody has it, and fetch its mail."""
        if self.closing:
            return
        if id in self._collecting:
            self._collecting[id] = True
            return
        self._collecting[id] = False
        held, view = self.loaded(id), self.views.get(id)
        interest = view.interest() if view and not held else None
        name = self.catalog.name_of(machine)
        claim = commits.ClaimRequest(self.id, id, name, held.received if held else None)
        seen = interest.step if interest and interest.every_step else None
        job = self.db_thread.write(
            id, commits.claim_run, claim, seen, interest.calls if interest else []
        )
        job.add_done_callback(partial(self._collected, id, machine, held), context=self._variables)

    def _collected(
        self,
        id: str,
        machine: AnyMachine,
        asked: DurableProcess | None,
        job: asyncio.Future[commits.ClaimResult | None],
    ) -> None:
        again, error, held = self._collecting.pop(id), job.exception(), self.loaded(id)
        view = self.views.get(id)
        if self.closing:
            return
        if isinstance(error, Exception):
            self._unsure[id] = machine
            self.failed(id, error, [view] if view else [])
            self._wake_in(BACKOFF)
            return
        found = job.result()
        if held is None:
            self.recovered(id)
        if held is not asked:  # it was started or let go meanwhile
            again = True
        elif found and found.rows:
            if held:  # this worker was taken for dead, and another may have had the run
                self._unload(held)
            self._load(id, machine, found)
        elif held and found:
            held.receive(found.messages)
        elif held and not held.tree.root.outcome:
            self.drop(held)
        if again:
            self.claim(id, machine)

    def _load(self, id: str, machine: AnyMachine, found: commits.ClaimResult) -> None:
        view, reader = self.views.get(id), RowReader()
        if view and (view.ended or view.started != found.started):
            view = None
        try:
            if view:
                view.read_replies(found.replies)
                tree = view.catch_up(found.rows, reader)
            else:
                tree = load_tree(machine, id, reader := read_rows(id, found.rows))
                view = self.views.open(tree, found.started, reader.step)
                view.publish_snapshots(tree)
            builder = CommitBuilder(tree, self.id, found.consumed, reader)
        except (Unreadable, TypeError) as error:
            self._release(id, machine)
            self._refuse(id, found.rows[-1].number, view, error)
            return
        self.catalog.attach(id, view.machine)
        DurableProcess(self, view, builder, trace_run(tree, reader.trace)).resume(found.messages)

    def hold(
        self, builder: CommitBuilder, started: float, run_tracer: RunTracer | None
    ) -> DurableProcess:
        """Take up a run that this worker has just created."""
        tree = builder.tree
        if deleted := self.loaded(tree.id):
            self._unload(deleted)
        self.catalog.forget(tree.id)
        self.catalog.attach(tree.id, tree.machine)
        view = self.views.open(tree, started, builder.commit.step)
        for run in tree.runs.values():
            if run.name:
                view.add_child(run)
        return DurableProcess(self, view, builder, run_tracer)

    def note(self, held: DurableProcess) -> None:
        """A run has committed all that it had."""
        id = held.tree.id
        self._idle.pop(id, None)
        if self.closing or not held.is_here or not held.quiet:
            return
        if held.unreadable:
            self.shun(held, held.unreadable)
            return
        self._idle[id] = self.host.loop.time()
        if len(self._idle) > MAX_IDLE:
            self._sweep()
        elif self._broom is None:
            self._broom = self.host.loop.call_later(LINGER, self._sweep)

    def _sweep(self) -> None:
        if self._broom:
            self._broom.cancel()
        self._broom, now = None, self.host.loop.time()
        while self._idle and not self.closing:
            id = next(iter(self._idle))
            if len(self._idle) <= MAX_IDLE and (left := self._idle[id] + LINGER - now) > 1e-3:
                self._broom = self.host.loop.call_later(left, self._sweep)
                return
            del self._idle[id]
            if (held := self.loaded(id)) and held.quiet:
                self._release(id, held.tree.machine, *held.let_go())

    def _release(
        self,
        id: str,
        machine: AnyMachine,
        last: commits.Commit | None = None,
        due: float | None = 0,
    ) -> asyncio.Future[None]:
        def released(job: asyncio.Future[None]) -> None:
            if job.exception():
                self._unsure[id] = machine
            elif due is not None or self.views.get(id):
                self.poll_now()

        job = self.db_thread.write(id, commits.release, self.id, id, last, due)
        job.add_done_callback(released, context=self._variables)
        return job

    def _unload(self, held: DurableProcess) -> None:
        self._idle.pop(held.tree.id, None)
        self.recovered(held.tree.id)
        held.dismiss()

    def drop(self, held: DurableProcess) -> None:
        """Give up a run that is no longer ours, with whatever it has not committed."""
        if held.is_here:
            log.warning(
                "the run %r was taken over or deleted, so it stops here",
                held.view.id,
                extra=run_log_fields(held.tree.machine, held.tree.root),
            )
            self._unload(held)
            self._release(held.tree.id, held.tree.machine)

    def shun(self, held: DurableProcess, error: BaseException) -> None:
        """Give up a run that this process cannot go on with."""
        self._unload(held)
        self._release(held.tree.id, held.tree.machine)
        self._refuse(held.tree.id, held.view.step, held.view, error)

    def _refuse(self, id: str, step: int, view: RunView | None, error: Any) -> None:
        log.error("the run %r is left as it is: %s", id, error, extra=log_fields(id))
        self.catalog.shun(id, step, error)
        if view:
            view.interrupt(error)

    def forget(self, held: DurableProcess) -> None:
        self._unload(held)
        self.catalog.forget(held.tree.id)

    def _recheck(self, owned: set[str]) -> None:
        """Any other that is loaded is new, or else deleted, or lost with a lease that ran out."""
        for id in self.host.processes.keys() - owned:
            self.claim(id, self.host.processes[id].tree.machine)
        if ids := [id for id in self.catalog.some_given() if id not in self.host.processes]:
            wants = dict.fromkeys(ids, polling.Subscription(polling.LATEST, False, False, []))
            job = self.db_thread.read(polling.run_updates, wants, self.host.now())
            job.add_done_callback(partial(self._review, ids), context=self._variables)

    def _review(self, given: list[str], job: asyncio.Future[dict[str, polling.RunUpdate]]) -> None:
        """Others may have ended these runs, or have become their keepers and gone."""
        for id in () if job.exception() else given:
            if (news := job.result().get(id)) is None or news.ended:
                self.catalog.forget(id)
            elif news.due and self._room:
                self._take(news.due)

    def failed(self, about: str, error: Exception, views: Iterable[RunView]) -> None:
        """The store has failed, and will be tried again. If that lasts, waiters are told."""
        if not self._failing:
            log.error("%s. Runs wait until it works again", error)
        now = self.host.loop.time()
        if now - self._failing.setdefault(about, now) >= self.lease:
            for view in views:
                view.interrupt(error)

    def recovered(self, about: str) -> None:
        if self._failing.pop(about, None) is not None and not self._failing:
            log.warning("the store %s works again", self.db_thread.db.label)

    def _discard_spent(self) -> None:
        if self.spent:
            spent, self.spent = sorted(self.spent), []
            self.db_thread.submit(inbox.discard, "", spent)  # if it fails, `prune` finds them

    async def close(self, grace: float) -> None:
        """Hand over every run, each as soon as it can be. None is stopped."""
        self.closing = True
        for timer in filter(None, (self._alarm, self._broom)):
            timer.cancel()
        winding, releases = [], []

        def leave(view: RunView, _: object = None) -> None:
            if (held := self.loaded(view.id)) and held.view is view:
                releases.append(self._release(view.id, view.machine, *held.let_go()))
            view.interrupt(runtime_closed(view.id))

        try:
            if self.starting:
                await asyncio.wait(self.starting)
            for view in list(self.views.latest.values()):
                if (held := self.loaded(view.id)) and not held.quiet:
                    winding.append(asyncio.ensure_future(held.wind_down()))
                    winding[-1].add_done_callback(partial(leave, view))
                else:
                    leave(view)
            if winding:
                await asyncio.wait(winding, timeout=grace)
        finally:
            self.starting.clear()
            for each in winding:
                each.cancel()
            for view in list(self.views.latest.values()):
                leave(view)
            try:
                await asyncio.gather(*releases, asyncio.sleep(0))
                self._discard_spent()
                await self._heartbeat.retire()
            except StoreError as error:
                log.error("runs could not be handed over, and wait for the lease to end: %s", error)
            finally:
                self._heartbeat.stop()


# MERGED: A stored family, while this process holds it.
# MERGED:
# MERGED: Turns go on while a commit is on its way, and gather into the next. Nothing that a turn asks for is
# MERGED: done, and nobody is told of it, until its commit has landed.


AHEAD = 1_000  # turns that may wait for their commit
BACKOFF = 0.25  # seconds between tries at a store that fails


class DurableProcess(Process):
    def __init__(
        self, worker: Worker, view: RunView, builder: CommitBuilder, run_tracer: RunTracer | None
    ) -> None:
        super().__init__(worker.host, builder.tree, run_tracer, view.publishers[view.id])
        self.worker, self.view, self.builder, self.publishers = (
            worker,
            view,
            builder,
            view.publishers,
        )
        view.holder = weakref.ref(self)
        self.received = builder.commit.consumed_after  # the number of the last message that it has
        self.unreadable: Unreadable | None = None  # a message that is left for newer code
        self._stale = False  # whether the list of runs may say otherwise
        self._paused = False  # whether it takes no more turns
        self._spoiled: tuple[Envelope | None, Receipt | None, Unstorable] | None = None
        self._flight: asyncio.Future[Any] | asyncio.TimerHandle | None = None
        self._landing: asyncio.Future[None] | None = None

    @property
    def is_here(self) -> bool:
        return self.host.processes.get(self.tree.id) is self

    @property
    def quiet(self) -> bool:
        waiting = self.mailbox or self.tree.pending or self._owed or self.builder.run_effects
        return not (waiting or self._flight or self._paused or self.scheduler.running)

    def resume(self, messages: list[tuple[int, InboxMessage]]) -> None:
        """Go on from the stored step. Timers and messages that have waited keep their order."""
        now, self._stale = self.host.now(), True
        overdue, run_effects = [], []
        for run, effect in self.tree.restart(now):
            if isinstance(effect, effects.StartTimer) and effect.due <= now:
                overdue.append((effect.due, effect.id, run.id))
            else:
                run_effects.append((run, effect))
        self.took(None, now, run_effects, None)
        if self.tree.pending:  # in a turn of its own, so that a crash on it blames no message
            self.mailbox.append((None, None))
        posted = [(message.time, number, message) for number, message in messages]
        for _, number, each in heapq.merge(posted, sorted(overdue), key=lambda item: item[0]):
            if isinstance(each, InboxMessage):
                self.receive([(number, each)])
            else:
                self.post(str(each), Expired(number))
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
            self.mailbox.append((envelope, partial(self._taken, number, message, refusal)))
        self.schedule()

    def _taken(
        self, number: int, message: InboxMessage, misfit: Exception | None, error: Exception | None
    ) -> None:
        self.builder.mark_consumed(number, message, misfit or error)

    def drain(self, share: int = SHARE) -> None:
        if self.is_here and not self._paused and len(self.builder.commit.rows) < AHEAD:
            super().drain(share)
        else:
            self._draining = False
        self._flush()

    def can_advance(self) -> bool:
        return not self._paused and super().can_advance()

    def took(
        self,
        envelope: Envelope | None,
        now: float,
        run_effects: list[RunEffect],
        receipt: Receipt | None,
    ) -> None:
        refusal = refusal_in(run_effects) if receipt and envelope else None
        try:
            self.builder.record(envelope, now, run_effects)
        except Unstorable as error:
            self._paused, self._spoiled = True, (envelope, receipt, error)
            return
        if receipt:
            receipt(refusal)
        if self.tree.root.outcome:  # what is unread stays in the inbox, should it be retried
            self.mailbox.clear()

    def _flush(self) -> None:
        if self._flight or not self.is_here:
            return
        builder, commit = self.builder, self.builder.commit
        if (
            commit.rows
            or commit.outbox
            or commit.consumed_after > commit.consumed_before
            or self._stale
        ):
            self._stale = False
            self._send(*builder.build(self.host.now()))
        elif self._spoiled:
            self._await(
                self.worker.db_thread.read(history.rows_at, self.tree.id, None), self._crash
            )
        else:
            run_effects, builder.run_effects = builder.run_effects, []
            self.execute(run_effects)
            if self._landing and not self._landing.done():
                self._landing.set_result(None)
            self.worker.note(self)

    def _await(self, job: asyncio.Future[Any], then: Any) -> None:
        self._flight = job
        job.add_done_callback(then, context=self._variables)

    def begin(self, commit: commits.Commit, run_effects: list[RunEffect], sent: float) -> None:
        """Go on from the commit that has created the run."""
        if self._in_doubt(run_effects, sent):
            self._send(commit, run_effects, True)
        else:
            self.owe(run_effects)

    def _send(
        self, commit: commits.Commit, run_effects: list[RunEffect], confirming: bool = False
    ) -> None:
        if self.is_here:
            sent = None if confirming else time.monotonic()
            job = self.worker.db_thread.write(
                commit.run, commits.append_and_fetch, commit, self.received
            )
            self._await(job, partial(self._landed, commit, run_effects, sent))

    def _in_doubt(self, run_effects: list[RunEffect], sent: float | None) -> bool:
        """Whether a commit took so long that another worker may have had its tasks since.

        A process that is frozen or swapped out often stops while it waits for the disk. Sending
        the commit again writes nothing, and shows whether the run is still ours.
        """
        slow = sent is not None and time.monotonic() - sent > self.worker.lease / 2
        return slow and any(isinstance(effect, effects.StartTask) for _, effect in run_effects)

    def _landed(
        self,
        commit: commits.Commit,
        run_effects: list[RunEffect],
        sent: float | None,
        job: asyncio.Future[list[tuple[int, InboxMessage]] | None],
    ) -> None:
        error, worker = job.exception(), self.worker
        if not self.is_here:
            return
        if isinstance(error, StoreError):
            worker.failed(commit.run, error, [self.view])
            self._flight = self.host.loop.call_later(BACKOFF, self._send, commit, run_effects)
            return
        self._flight = None
        if error:
            worker.shun(self, error)
        elif (mail := job.result()) is None:
            worker.drop(self)
        elif self._in_doubt(run_effects, sent):
            self._send(commit, run_effects, True)
        else:
            worker.recovered(commit.run)
            self.view.step = commit.step + len(commit.rows)
            if mail:
                self.receive(mail)
                run_effects = self._without_the_nameless(run_effects)
            self.execute(run_effects)
            if commits.reaches_others(commit):
                worker.poll_now()
            if self.can_advance():
                self.schedule()
            self._flush()

    def _without_the_nameless(self, run_effects: list[RunEffect]) -> list[RunEffect]:
        """A child whose name was taken is about to be stopped, and must not have begun to work."""
        envelopes = (envelope for envelope, _ in self.mailbox if envelope)
        lost = tuple(id + SEPARATOR for id, signal in envelopes if is_name_clash(signal))
        return [
            (run, effect)
            for run, effect in run_effects
            if not (isinstance(effect, effects.StartTask) and (run.id + SEPARATOR).startswith(lost))
        ]

    def _crash(self, job: asyncio.Future[list[Row]]) -> None:
        """End the run from its last stored step, since the turn after that cannot be stored."""
        assert self._spoiled
        (envelope, receipt, error), self._spoiled, self._flight = self._spoiled, None, None
        id, now, taken = self.tree.id, self.host.now(), self.builder.commit.consumed_after
        if job.exception() or not self.is_here:
            self.worker.drop(self)
            return
        for event in (envelope, None):  # the signal may be what is too large
            try:
                reader = RowReader(job.result())
                self.tree = load_tree(self.tree.machine, id, reader)
                self.builder = CommitBuilder(self.tree, self.worker.id, taken, reader)
                self.tree.pending.clear()
                self.builder.record(event, now, self.tree.advance((id, Stop(error)), now))
            except (Unstorable, Unreadable):
                continue
            if receipt and event:
                receipt(None)
            self.mailbox.clear()
            self._flush()
            return
        self.worker.shun(self, error)

    def respond(self, caller: Caller, outcome: Done | Failed) -> None:
        if view := self.worker.views.get(root_of(caller.run)):
            view.answer(caller.id, outcome)

    def by_name(self, run: Snapshot, effect: effects.Effect) -> None:
        if isinstance(effect, effects.Register):
            self.view.add_child(run)

    def _end(self, run: Snapshot, outcome: Done | Failed) -> None:
        super()._end(run, outcome)
        if not run.enclosing:
            self.view.end(outcome)
            self.worker.forget(self)

    def fail_callers(self, error: Exception) -> bool:
        return self.view.fail_callers(error)

    async def wind_down(self) -> None:
        """Take no more turns, and let the tasks finish that could not be run again elsewhere."""
        if self._owed:
            owed, self._owed = self._owed, []
            self.execute(owed)
        self._paused = True
        self._landing = self.host.loop.create_future()
        self._flush()
        if self.is_here:
            await self._landing
        for run, id in list(self.scheduler.running):
            frames = self.tree.runs[run].frames if run in self.tree.runs else ()
            task = next((frame.work[id] for frame in frames if id in frame.work), None)
            if not isinstance(task, Task) or task.idempotent:
                self.scheduler.cancel_task(run, id)
        if self.scheduler.running:
            await asyncio.wait(self.scheduler.running.values())

    def let_go(self) -> tuple[commits.Commit | None, float | None]:
        """Stop, and give a last commit if one is needed, and when the run is next due."""
        tree, now = self.tree, self.host.now()
        results = [each for each, _ in self.mailbox if each and isinstance(each[1], Finished)]
        waits = [timer.when() - self.host.loop.time() for timer in self.scheduler.timers.values()]
        due = now + min(waits) if waits else None
        unsure = bool(self._flight or self._spoiled or self.builder.commit.rows)
        cut_off = self._paused and _has_work(tree.runs.values())
        busy = bool(self.mailbox or self.scheduler.busy or cut_off)
        self.dismiss()
        if unsure:
            return None, 0
        tree.pending.extend((id, storable_signal(tree.machine, signal)) for id, signal in results)
        try:  # a task may have changed the data in place since the last turn
            row = self.builder.writer.row(None, now, (), tree.runs, "Handed over")
        except Unstorable as error:
            log.error(
                "a change to the run %r after its last step is lost: %s",
                tree.id,
                error,
                extra=run_log_fields(tree.machine, tree.root),
            )
            row = None
        self.builder.commit.rows += filter(None, [row])
        commit, _ = self.builder.build(now)
        return commit, 0 if busy or tree.pending else due

    def dismiss(self) -> None:
        if self.is_here:
            del self.host.processes[self.tree.id]
        if isinstance(self._flight, asyncio.TimerHandle):
            self._flight.cancel()
        if self._landing and not self._landing.done():
            self._landing.set_result(None)
        self.scheduler.dismiss()
        if self.run_tracer:
            self.run_tracer.leave("unloaded")


def _has_work(runs: Iterable[Snapshot]) -> bool:
    """Whether a task was cut off, or a child is winding up."""
    return any(
        (run.life and run.life.down and not run.life.reported)
        or any(isinstance(w, Task) and w.running for f in run.frames for w in f.work.values())
        for run in runs
    )
