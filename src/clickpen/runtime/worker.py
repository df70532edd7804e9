"""This process among those that share a store: which runs it takes, follows and lets go.

It looks for work many times a second, and at once when it has made some itself. A run stays loaded
while it has work, and for a moment after. Then it is released, and costs nothing until it is due.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from clickpen.core.events import Failed
from clickpen.core.machine import AnyMachine
from clickpen.runtime.held import BACKOFF, Held
from clickpen.runtime.host import Host
from clickpen.runtime.logs import about, about_run, log
from clickpen.runtime.minutes import Minutes
from clickpen.runtime.pulse import TICK, Pulse
from clickpen.runtime.roster import Roster
from clickpen.runtime.view import View, Views
from clickpen.runtime.viewed import closed
from clickpen.store import inbox, ledger, survey
from clickpen.store.clerk import Clerk
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.reel import Reel
from clickpen.store.revival import played, revive
from clickpen.tracing import Trail, trail_of

LINGER = 5.0  # seconds that an idle run stays loaded
MAX_IDLE = 1_000
MAX_ACTIVE = 10_000  # beyond these, due runs are left to other workers or to later
BATCH = 200  # due runs that are taken at one look
DUTY = 10  # the pause after a look is at least this many times its length


class Worker:
    def __init__(self, host: Host, clerk: Clerk, roster: Roster, lease: float) -> None:
        self.host, self.clerk, self.roster, self.id = host, clerk, roster, os.urandom(8).hex()
        self.views = Views(host)
        self.starting: set[asyncio.Future[bool]] = set()  # new runs that are being committed
        self.spent: list[tuple[str, int]] = []  # calls whose stored replies nobody needs
        self.closing = False
        self.lease, self._variables = lease, contextvars.copy_context()
        self._pulse = Pulse(host.loop, clerk, self.id, lease, self._tick, self._recheck)
        self._idle: dict[str, float] = {}  # since when; the oldest first
        self._collecting: dict[str, bool] = {}  # whether to do it once more
        self._unsure: dict[str, AnyMachine] = {}  # runs that may be ours without being loaded
        self._failing: dict[str, float] = {}  # since when, by run; "" for the looks
        self._looking = self._again = False
        self._rest_until = self._news_after = 0.0
        self._alarm: asyncio.TimerHandle | None = None
        self._broom: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        await self._pulse.start()
        self.poke()

    def held(self, id: str) -> Held | None:
        process = self.host.processes.get(id)
        return process if isinstance(process, Held) else None

    @property
    def _room(self) -> int:
        active = len(self.host.processes) - len(self._idle) + len(self._collecting)
        return max(0, min(BATCH, MAX_ACTIVE - active))

    def poke(self) -> None:
        """Look for due runs, and for news of those that are followed."""
        if self._looking or self.closing:
            self._again = True
            return
        self._looking, self._again = True, False
        unsure, self._unsure = self._unsure, {}
        for id, machine in unsure.items():
            self.collect(id, machine)
        self._discard_spent()
        asked = self.views.interests() if time.monotonic() >= self._news_after else {}
        room, now = self._room, self.host.now()
        wants = {view.id: interest for view, interest in asked.items()}
        job = self.clerk.read(survey.look, self.id, self.roster.search(room), now, wants)
        job.add_done_callback(partial(self._looked, asked, room), context=self._variables)

    def _tick(self) -> None:
        if not self._looking and time.monotonic() >= self._rest_until:
            self.poke()

    def _looked(
        self, asked: dict[View, survey.Interest], room: int, job: asyncio.Future[survey.Look]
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
            self.learn(view, interest, look.news.get(view.id))
        self._wake_in(None if look.soon is None else look.soon - self.host.now())
        if self._again or (taken >= room > 0 and not self._failing):
            self.poke()

    def _take(self, due: survey.Due) -> bool:
        machine = self.roster.find(due.id, due.machine)
        if machine is None or (not due.ours and self.roster.refusal(due, machine)):
            return False
        self.collect(due.id, machine)
        return True

    def _wake_in(self, seconds: float | None) -> None:
        if self._alarm:
            self._alarm.cancel()
        # A little late, so that the clock cannot be found a hair short of the time.
        later = self.host.loop.call_later
        self._alarm = None if seconds is None else later(seconds + 1e-5, self.poke)

    def learn(self, view: View, asked: survey.Interest, news: survey.News | None) -> None:
        held = self.held(view.id)
        if view.over:
            return
        if news is None or news.started != view.started:
            if held and held.view is view:
                self.drop(held)
            view.vanish()
            return
        view.read_replies(news.replies)
        if held or asked[:2] != view.interest()[:2]:
            return
        if news.over and view.callers.keys() - set(asked.calls):  # they may have replies
            self.poke()
            return
        try:
            if news.rows:
                view.catch_up(news.rows, reel := view.reel or Reel())
                view.reel = reel if view in self.views.followed and not view.over else None
        except Unreadable as error:
            if news.over:  # so there will be no later step to tell the next who waits
                view.end(Failed(error))
            else:
                view.interrupt(error)
        if view.over:
            self.roster.forget(view.id)
        elif news.due and (why := self.roster.refusal(news.due, view.machine)):
            view.interrupt(why)
        elif news.due:
            self.collect(view.id, view.machine)

    def collect(self, id: str, machine: AnyMachine) -> None:
        """Take a run if nobody has it, and fetch its mail."""
        if self.closing:
            return
        if id in self._collecting:
            self._collecting[id] = True
            return
        self._collecting[id] = False
        held, view = self.held(id), self.views.get(id)
        interest = view.interest() if view and not held else None
        name = self.roster.name_of(machine)
        claim = ledger.Claim(self.id, id, name, held.received if held else None)
        seen = interest.step if interest and interest.every else None
        job = self.clerk.write(id, ledger.collect, claim, seen, interest.calls if interest else [])
        job.add_done_callback(partial(self._collected, id, machine, held), context=self._variables)

    def _collected(
        self,
        id: str,
        machine: AnyMachine,
        asked: Held | None,
        job: asyncio.Future[ledger.Collected | None],
    ) -> None:
        again, error, held = self._collecting.pop(id), job.exception(), self.held(id)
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
        elif held and not held.family.root.outcome:
            self.drop(held)
        if again:
            self.collect(id, machine)

    def _load(self, id: str, machine: AnyMachine, found: ledger.Collected) -> None:
        view, reel = self.views.get(id), Reel()
        if view and (view.over or view.started != found.started):
            view = None
        try:
            if view:
                view.read_replies(found.replies)
                family = view.catch_up(found.rows, reel)
            else:
                family = revive(machine, id, reel := played(id, found.rows))
                view = self.views.open(family, found.started, reel.step)
                view.show(family)
            minutes = Minutes(family, self.id, found.taken, reel)
        except (Unreadable, TypeError) as error:
            self._release(id, machine)
            self._refuse(id, found.rows[-1].number, view, error)
            return
        self.roster.give(id, view.machine)
        Held(self, view, minutes, trail_of(family, reel.trace)).resume(found.messages)

    def hold(self, minutes: Minutes, started: float, trail: Trail | None) -> Held:
        """Take up a run that this worker has just created."""
        family = minutes.family
        if deleted := self.held(family.id):
            self._unload(deleted)
        self.roster.forget(family.id)
        self.roster.give(family.id, family.machine)
        view = self.views.open(family, started, minutes.commit.step)
        for run in family.runs.values():
            if run.name:
                view.add(run)
        return Held(self, view, minutes, trail)

    def note(self, held: Held) -> None:
        """A run has committed all that it had."""
        id = held.family.id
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
            if (held := self.held(id)) and held.quiet:
                self._release(id, held.family.machine, *held.let_go())

    def _release(
        self, id: str, machine: AnyMachine, last: ledger.Commit | None = None, due: float | None = 0
    ) -> asyncio.Future[None]:
        def released(job: asyncio.Future[None]) -> None:
            if job.exception():
                self._unsure[id] = machine
            elif due is not None or self.views.get(id):
                self.poke()

        job = self.clerk.write(id, ledger.release, self.id, id, last, due)
        job.add_done_callback(released, context=self._variables)
        return job

    def _unload(self, held: Held) -> None:
        self._idle.pop(held.family.id, None)
        self.recovered(held.family.id)
        held.dismiss()

    def drop(self, held: Held) -> None:
        """Give up a run that is no longer ours, with whatever it has not committed."""
        if held.is_here:
            log.warning(
                "the run %r was taken over or deleted, so it stops here",
                held.view.id,
                extra=about_run(held.family.machine, held.family.root),
            )
            self._unload(held)
            self._release(held.family.id, held.family.machine)

    def shun(self, held: Held, error: BaseException) -> None:
        """Give up a run that this process cannot go on with."""
        self._unload(held)
        self._release(held.family.id, held.family.machine)
        self._refuse(held.family.id, held.view.step, held.view, error)

    def _refuse(self, id: str, step: int, view: View | None, error: Any) -> None:
        log.error("the run %r is left as it is: %s", id, error, extra=about(id))
        self.roster.shun(id, step, error)
        if view:
            view.interrupt(error)

    def forget(self, held: Held) -> None:
        self._unload(held)
        self.roster.forget(held.family.id)

    def _recheck(self, owned: set[str]) -> None:
        """Any other that is loaded is new, or else deleted, or lost with a lease that ran out."""
        for id in self.host.processes.keys() - owned:
            self.collect(id, self.host.processes[id].family.machine)
        if ids := [id for id in self.roster.some_given() if id not in self.host.processes]:
            wants = dict.fromkeys(ids, survey.Interest(survey.LATEST, False, False, []))
            job = self.clerk.read(survey.news, wants, self.host.now())
            job.add_done_callback(partial(self._review, ids), context=self._variables)

    def _review(self, given: list[str], job: asyncio.Future[dict[str, survey.News]]) -> None:
        """Others may have ended these runs, or have become their keepers and gone."""
        for id in () if job.exception() else given:
            if (news := job.result().get(id)) is None or news.over:
                self.roster.forget(id)
            elif news.due and self._room:
                self._take(news.due)

    def failed(self, about: str, error: Exception, views: Iterable[View]) -> None:
        """The store has failed, and will be tried again. If that lasts, waiters are told."""
        if not self._failing:
            log.error("%s. Runs wait until it works again", error)
        now = self.host.loop.time()
        if now - self._failing.setdefault(about, now) >= self.lease:
            for view in views:
                view.interrupt(error)

    def recovered(self, about: str) -> None:
        if self._failing.pop(about, None) is not None and not self._failing:
            log.warning("the store %s works again", self.clerk.db.label)

    def _discard_spent(self) -> None:
        if self.spent:
            spent, self.spent = sorted(self.spent), []
            self.clerk.submit(inbox.discard, "", spent)  # if it fails, `prune` finds them

    async def close(self, grace: float) -> None:
        """Hand over every run, each as soon as it can be. None is stopped."""
        self.closing = True
        for timer in filter(None, (self._alarm, self._broom)):
            timer.cancel()
        winding, releases = [], []

        def leave(view: View, _: object = None) -> None:
            if (held := self.held(view.id)) and held.view is view:
                releases.append(self._release(view.id, view.machine, *held.let_go()))
            view.interrupt(closed(view.id))

        try:
            if self.starting:
                await asyncio.wait(self.starting)
            for view in list(self.views.latest.values()):
                if (held := self.held(view.id)) and not held.quiet:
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
                await self._pulse.retire()
            except StoreError as error:
                log.error("runs could not be handed over, and wait for the lease to end: %s", error)
            finally:
                self._pulse.stop()
