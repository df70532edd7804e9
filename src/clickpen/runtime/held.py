"""A stored family, while this process holds it.

Turns go on while a commit is on its way, and gather into the next. Nothing that a turn asks for is
done, and nobody is told of it, until its commit has landed.
"""

from __future__ import annotations

import asyncio
import heapq
import time
import weakref
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from clickpen.core import effects
from clickpen.core.errors import Unstorable
from clickpen.core.events import Caller, Done, Failed
from clickpen.core.family import Deed, Letter, refusal_in
from clickpen.core.life import is_name_clash
from clickpen.core.signals import Expired, Finished, Stop
from clickpen.core.snapshot import SEPARATOR, Snapshot, Task, root_of
from clickpen.runtime.letters import opened
from clickpen.runtime.logs import about_run, log
from clickpen.runtime.minutes import Minutes
from clickpen.runtime.process import SHARE, Process, Receipt
from clickpen.runtime.view import View
from clickpen.store import history, ledger
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.inbox import Message
from clickpen.store.reel import Reel, Row
from clickpen.store.revival import revive
from clickpen.store.scribe import storable
from clickpen.tracing import Trail

if TYPE_CHECKING:
    from clickpen.runtime.worker import Worker

AHEAD = 1_000  # turns that may wait for their commit
BACKOFF = 0.25  # seconds between tries at a store that fails


class Held(Process):
    def __init__(self, worker: Worker, view: View, minutes: Minutes, trail: Trail | None) -> None:
        super().__init__(worker.host, minutes.family, trail, view.feeds[view.id])
        self.worker, self.view, self.minutes, self.feeds = worker, view, minutes, view.feeds
        view.holder = weakref.ref(self)
        self.received = minutes.commit.took  # the number of the last message that it has
        self.unreadable: Unreadable | None = None  # a message that is left for newer code
        self._stale = False  # whether the list of runs may say otherwise
        self._paused = False  # whether it takes no more turns
        self._spoiled: tuple[Letter | None, Receipt | None, Unstorable] | None = None
        self._flight: asyncio.Future[Any] | asyncio.TimerHandle | None = None
        self._landing: asyncio.Future[None] | None = None

    @property
    def is_here(self) -> bool:
        return self.host.processes.get(self.family.id) is self

    @property
    def quiet(self) -> bool:
        waiting = self.mailbox or self.family.mail or self._owed or self.minutes.deeds
        return not (waiting or self._flight or self._paused or self.crew.running)

    def resume(self, messages: list[tuple[int, Message]]) -> None:
        """Go on from the stored step. Timers and messages that have waited keep their order."""
        now, self._stale = self.host.now(), True
        overdue, deeds = [], []
        for run, effect in self.family.restart(now):
            if isinstance(effect, effects.StartTimer) and effect.due <= now:
                overdue.append((effect.due, effect.id, run.id))
            else:
                deeds.append((run, effect))
        self.took(None, now, deeds, None)
        if self.family.mail:  # in a turn of its own, so that a crash on it blames no message
            self.mailbox.append((None, None))
        posted = [(message.time, number, message) for number, message in messages]
        for _, number, each in heapq.merge(posted, sorted(overdue), key=lambda item: item[0]):
            if isinstance(each, Message):
                self.receive([(number, each)])
            else:
                self.post(str(each), Expired(number))
        self.schedule()

    def receive(self, messages: Iterable[tuple[int, Message]]) -> None:
        for number, message in messages:
            if number <= self.received or self.unreadable or self.family.root.outcome:
                continue
            try:
                letter, refusal = opened(self.family, number, message)
            except Unreadable as error:
                self.unreadable = error
                break
            self.received = number
            self.mailbox.append((letter, partial(self._taken, number, message, refusal)))
        self.schedule()

    def _taken(
        self, number: int, message: Message, misfit: Exception | None, error: Exception | None
    ) -> None:
        self.minutes.taken(number, message, misfit or error)

    def drain(self, share: int = SHARE) -> None:
        if self.is_here and not self._paused and len(self.minutes.commit.rows) < AHEAD:
            super().drain(share)
        else:
            self._draining = False
        self._flush()

    def may_turn(self) -> bool:
        return not self._paused and super().may_turn()

    def took(
        self, letter: Letter | None, now: float, deeds: list[Deed], receipt: Receipt | None
    ) -> None:
        refusal = refusal_in(deeds) if receipt and letter else None
        try:
            self.minutes.record(letter, now, deeds)
        except Unstorable as error:
            self._paused, self._spoiled = True, (letter, receipt, error)
            return
        if receipt:
            receipt(refusal)
        if self.family.root.outcome:  # what is unread stays in the inbox, should it be retried
            self.mailbox.clear()

    def _flush(self) -> None:
        if self._flight or not self.is_here:
            return
        minutes, commit = self.minutes, self.minutes.commit
        if commit.rows or commit.outbox or commit.took > commit.taken or self._stale:
            self._stale = False
            self._send(*minutes.seal(self.host.now()))
        elif self._spoiled:
            self._await(self.worker.clerk.read(history.at, self.family.id, None), self._crash)
        else:
            deeds, minutes.deeds = minutes.deeds, []
            self.carry_out(deeds)
            if self._landing and not self._landing.done():
                self._landing.set_result(None)
            self.worker.note(self)

    def _await(self, job: asyncio.Future[Any], then: Any) -> None:
        self._flight = job
        job.add_done_callback(then, context=self._variables)

    def begin(self, commit: ledger.Commit, deeds: list[Deed], sent: float) -> None:
        """Go on from the commit that has created the run."""
        if self._in_doubt(deeds, sent):
            self._send(commit, deeds, True)
        else:
            self.owe(deeds)

    def _send(self, commit: ledger.Commit, deeds: list[Deed], confirming: bool = False) -> None:
        if self.is_here:
            sent = None if confirming else time.monotonic()
            job = self.worker.clerk.write(commit.run, ledger.advance, commit, self.received)
            self._await(job, partial(self._landed, commit, deeds, sent))

    def _in_doubt(self, deeds: list[Deed], sent: float | None) -> bool:
        """Whether a commit took so long that another worker may have had its tasks since.

        A process that is frozen or swapped out often stops while it waits for the disk. Sending
        the commit again writes nothing, and shows whether the run is still ours.
        """
        slow = sent is not None and time.monotonic() - sent > self.worker.lease / 2
        return slow and any(isinstance(effect, effects.StartTask) for _, effect in deeds)

    def _landed(
        self,
        commit: ledger.Commit,
        deeds: list[Deed],
        sent: float | None,
        job: asyncio.Future[list[tuple[int, Message]] | None],
    ) -> None:
        error, worker = job.exception(), self.worker
        if not self.is_here:
            return
        if isinstance(error, StoreError):
            worker.failed(commit.run, error, [self.view])
            self._flight = self.host.loop.call_later(BACKOFF, self._send, commit, deeds)
            return
        self._flight = None
        if error:
            worker.shun(self, error)
        elif (mail := job.result()) is None:
            worker.drop(self)
        elif self._in_doubt(deeds, sent):
            self._send(commit, deeds, True)
        else:
            worker.recovered(commit.run)
            self.view.step = commit.step + len(commit.rows)
            if mail:
                self.receive(mail)
                deeds = self._without_the_nameless(deeds)
            self.carry_out(deeds)
            if ledger.reaches_others(commit):
                worker.poke()
            if self.may_turn():
                self.schedule()
            self._flush()

    def _without_the_nameless(self, deeds: list[Deed]) -> list[Deed]:
        """A child whose name was taken is about to be stopped, and must not have begun to work."""
        letters = (letter for letter, _ in self.mailbox if letter)
        lost = tuple(id + SEPARATOR for id, signal in letters if is_name_clash(signal))
        return [
            (run, effect)
            for run, effect in deeds
            if not (isinstance(effect, effects.StartTask) and (run.id + SEPARATOR).startswith(lost))
        ]

    def _crash(self, job: asyncio.Future[list[Row]]) -> None:
        """End the run from its last stored step, since the turn after that cannot be stored."""
        assert self._spoiled
        (letter, receipt, error), self._spoiled, self._flight = self._spoiled, None, None
        id, now, taken = self.family.id, self.host.now(), self.minutes.commit.took
        if job.exception() or not self.is_here:
            self.worker.drop(self)
            return
        for event in (letter, None):  # the signal may be what is too large
            try:
                reel = Reel(job.result())
                self.family = revive(self.family.machine, id, reel)
                self.minutes = Minutes(self.family, self.worker.id, taken, reel)
                self.family.mail.clear()
                self.minutes.record(event, now, self.family.turn((id, Stop(error)), now))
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
            self.view.add(run)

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
            self.carry_out(owed)
        self._paused = True
        self._landing = self.host.loop.create_future()
        self._flush()
        if self.is_here:
            await self._landing
        for run, id in list(self.crew.running):
            frames = self.family.runs[run].frames if run in self.family.runs else ()
            task = next((frame.work[id] for frame in frames if id in frame.work), None)
            if not isinstance(task, Task) or task.idempotent:
                self.crew.cancel_task(run, id)
        if self.crew.running:
            await asyncio.wait(self.crew.running.values())

    def let_go(self) -> tuple[ledger.Commit | None, float | None]:
        """Stop, and give a last commit if one is needed, and when the run is next due."""
        family, now = self.family, self.host.now()
        results = [each for each, _ in self.mailbox if each and isinstance(each[1], Finished)]
        waits = [timer.when() - self.host.loop.time() for timer in self.crew.timers.values()]
        due = now + min(waits) if waits else None
        unsure = bool(self._flight or self._spoiled or self.minutes.commit.rows)
        cut_off = self._paused and _has_work(family.runs.values())
        busy = bool(self.mailbox or self.crew.busy or cut_off)
        self.dismiss()
        if unsure:
            return None, 0
        family.mail.extend((id, storable(family.machine, signal)) for id, signal in results)
        try:  # a task may have changed the data in place since the last turn
            row = self.minutes.scribe.row(None, now, (), family.runs, "Handed over")
        except Unstorable as error:
            log.error(
                "a change to the run %r after its last step is lost: %s",
                family.id,
                error,
                extra=about_run(family.machine, family.root),
            )
            row = None
        self.minutes.commit.rows += filter(None, [row])
        commit, _ = self.minutes.seal(now)
        return commit, 0 if busy or family.mail else due

    def dismiss(self) -> None:
        if self.is_here:
            del self.host.processes[self.family.id]
        if isinstance(self._flight, asyncio.TimerHandle):
            self._flight.cancel()
        if self._landing and not self._landing.done():
            self._landing.set_result(None)
        self.crew.dismiss()
        if self.trail:
            self.trail.leave("unloaded")


def _has_work(runs: Iterable[Snapshot]) -> bool:
    """Whether a task was cut off, or a child is winding up."""
    return any(
        (run.life and run.life.down and not run.life.reported)
        or any(isinstance(w, Task) and w.running for f in run.frames for w in f.work.values())
        for run in runs
    )
