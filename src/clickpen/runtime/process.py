"""One family on the loop: its mailbox, its turns, and the carrying out of what they ask for.

A process is not an asyncio task. Its mailbox is drained by a callback on the loop, so steps never
overlap, and a run that waits costs only its data.
"""

from __future__ import annotations

import contextvars
import logging
from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from clickpen.core import effects
from clickpen.core.approvals import Approval
from clickpen.core.errors import Crashed, Stopped, Suspended, explain
from clickpen.core.events import Caller, Done, Failed
from clickpen.core.family import Deed, Family, Letter, refusal_in
from clickpen.core.life import not_running
from clickpen.core.signals import Signal, Stop
from clickpen.core.snapshot import Snapshot, root_of
from clickpen.core.updates import Transition
from clickpen.runtime.crew import Crew
from clickpen.runtime.feed import Answer, Feed, fail_all, nearest, settle
from clickpen.runtime.host import Host
from clickpen.runtime.logs import about, log, log_effect, log_run
from clickpen.tracing import Trail

Receipt: TypeAlias = Callable[[Exception | None], None]  # told when a message is taken or refused

RECENT = 8  # transitions in a crash's report
SHARE = 100  # steps, before the other runs have theirs


class Process:
    """What is the same in memory and with a store. A subclass says how names are kept."""

    __slots__ = (
        "_draining",
        "_owed",
        "_recent",
        "_variables",
        "callers",
        "crew",
        "family",
        "feeds",
        "host",
        "mailbox",
        "trail",
    )

    def __init__(
        self, host: Host, family: Family, trail: Trail | None, feed: Feed | None = None
    ) -> None:
        self.host, self.family, self.trail = host, family, trail
        self.mailbox: deque[tuple[Letter | None, Receipt | None]] = deque()
        self.feeds = {family.id: feed or Feed(family.root)}  # of the root and each named child
        self.callers: dict[int, Answer] = {}
        self.crew = Crew(host, self.post)
        self._recent: dict[str, deque[Transition | str]] = {}
        self._owed: list[Deed] = []
        self._draining = False
        self._variables = contextvars.copy_context()  # the starter's, never a later caller's
        host.processes[family.id] = self

    def owe(self, first: list[Deed]) -> None:
        """Carry out the first turn's effects soon, so that a subscriber can still see them."""
        self._owed = first
        self.schedule()

    def post(self, run: str, signal: Signal, receipt: Receipt | None = None) -> None:
        if self.family.runs[self.family.id].outcome is None:
            self.mailbox.append(((run, signal), receipt))
            if not self._draining:
                self.schedule()

    def schedule(self) -> None:
        if not self._draining:
            self._draining = True
            self.host.loop.call_soon(self.drain, context=self._variables)

    def drain(self, share: int = SHARE) -> None:
        self._draining = False
        family, host, observe = self.family, self.host, self.host.observe
        if self._owed:
            owed, self._owed = self._owed, []
            self.carry_out(owed)
        while share > 0 and self.may_turn():
            letter, receipt = self.mailbox.popleft() if self.mailbox else (None, None)
            deeds = family.turn(letter, now := host.now(), observe)
            observe()
            self.took(letter, now, deeds, receipt)
            share -= SHARE if family.mail else 1
        if self.may_turn():
            self.schedule()
        else:
            self.rest()

    def may_turn(self) -> bool:
        return bool(self.mailbox or self.family.mail)

    def rest(self) -> None:
        """Nothing is left to take."""

    def took(
        self, letter: Letter | None, now: float, deeds: list[Deed], receipt: Receipt | None
    ) -> None:
        """Go on from a turn."""
        if receipt:
            receipt(refusal_in(deeds))
        self.carry_out(deeds)

    def kill(self) -> None:
        """Stop before this returns, whatever is unread."""
        self.family.mail.clear()
        self.mailbox.appendleft(((self.family.id, Stop()), None))
        self.drain(1)

    def feed_of(self, run: str) -> Feed:
        return nearest(self.feeds, run)

    def carry_out(self, deeds: list[Deed]) -> None:
        crew, last, debugging = self.crew, None, log.isEnabledFor(logging.DEBUG)
        if self.trail:
            self.trail.follow(deeds)
        for run, effect in deeds:
            if run is not last:
                last, feed = run, self.feeds.get(run.id) or self.feed_of(run.id)
                if feed.snapshot.id == run.id:
                    feed.snapshot = run
            if type(effect) is Transition:  # the commonest, so ahead of the `match`
                if (recent := self._recent.get(run.id)) is None:
                    recent = self._recent[run.id] = deque(maxlen=RECENT)
                recent.append(effect)
                feed.publish(effect)
                if debugging:
                    log.debug("%s", effect, extra=about(run.id, effect.machine, effect.target))
                continue
            match effect:
                case effects.StartTask():
                    crew.start_task(run, effect, feed, self.trail)
                case effects.Publish():
                    feed.publish(effect.update, effect.via)
                    if self.host.asked and isinstance(effect.update, Approval):
                        self.host.asked(effect.update)
                case effects.Respond(caller, outcome):
                    self.respond(caller, outcome)
                case effects.CancelTask(id):
                    crew.cancel_task(run.id, id)
                case effects.StartTimer(id, due):
                    crew.start_timer(run.id, id, due)
                case effects.CancelTimer(id):
                    crew.cancel_timer(run.id, id)
                case effects.WindUp():
                    crew.wind_up(run.id)
                case effects.Gate():
                    feed.change(effect)
                case effects.Log() | effects.Refuse():
                    log_effect(self.family.machine, run, effect)
                case effects.Fall(outcome):
                    self._fall(run, outcome)
                    self.by_name(run, effect)
                case effects.End(outcome):
                    self.by_name(run, effect)
                    self._end(run, outcome)
                case _:
                    self.by_name(run, effect)
                    last = None  # it may have a feed of its own now

    def respond(self, caller: Caller, outcome: Done | Failed) -> None:
        home = self.host.processes.get(root_of(caller.run), self)  # it may have been passed on
        if answer := home.callers.get(caller.id):
            settle(answer, outcome)

    def by_name(self, run: Snapshot, effect: effects.Effect) -> None:
        """Carry out what concerns the registry."""
        raise NotImplementedError

    def _error(self, run: Snapshot, outcome: Done | Failed) -> Exception | None:
        """What went wrong, if anything did, with the transitions that led there."""
        error = outcome.error if isinstance(outcome, Failed) else None
        error = error.error if isinstance(error, Suspended) else error
        if isinstance(error, Crashed) and not error.recent:
            error.recent = tuple(map(str, self._recent.get(run.id, ())))
        return None if isinstance(error, Stopped) else error

    def _fall(self, run: Snapshot, outcome: Done | Failed) -> None:
        if error := self._error(run, outcome):
            what = explain(error).partition("\n")[0]
            log_run(
                logging.WARNING,
                self.family.machine,
                run,
                error,
                "the child %r is down: %s",
                run.name or run.id,
                what,
            )

    def _end(self, run: Snapshot, outcome: Done | Failed) -> None:
        error = self._error(run, outcome)
        self._recent.pop(run.id, None)
        if run.enclosing:  # its parent has been told
            if feed := self.feeds.pop(run.id, None):
                feed.close(outcome)
            return
        self.host.processes.pop(run.id, None)
        waiting = self.fail_callers(not_running(run.name or run.id, outcome))
        while self.mailbox:
            if receipt := self.mailbox.popleft()[1]:
                receipt(not_running(run.name or run.id, outcome))
        feed = self.feeds[run.id]
        if error and not (feed.heard or waiting):
            log_run(
                logging.ERROR,
                self.family.machine,
                run,
                error,
                "the run %r failed, and nobody waits for it",
                run.id,
            )
        feed.close(outcome)

    def fail_callers(self, error: Exception) -> bool:
        return fail_all(self.callers.values(), error)
