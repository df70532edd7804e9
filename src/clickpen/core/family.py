"""A run with all its children, stepped together.

A turn takes one signal from outside, and then the signals that the runs give each other, until
none is left or the turn is long enough. What is left stays in `mail`. So between two turns, `runs`
and `mail` are all that there is, and the effects that a turn returns all concern the world outside.
"""

from __future__ import annotations

from collections import deque
from typing import TypeAlias

from clickpen.core import life
from clickpen.core.approvals import Approval
from clickpen.core.draft import Observer
from clickpen.core.effects import (
    CancelChild,
    Deliver,
    Effect,
    Log,
    Refuse,
    Register,
    Respond,
    StartChild,
)
from clickpen.core.engine import step
from clickpen.core.errors import Crashed, NotRunning, Overloaded, stand_in
from clickpen.core.events import Call, Cast, Failed, Info
from clickpen.core.machine import AnyMachine
from clickpen.core.signals import Begin, Decide, Restarted, Signal, Stop
from clickpen.core.snapshot import SEPARATOR, Snapshot
from clickpen.core.work import too_late

Letter: TypeAlias = tuple[str, Signal]  # with the id of the run that it is for
Deed: TypeAlias = tuple[Snapshot, Effect]  # with the run that asks for it, after that step

TURN = 500  # steps
MAX_MAIL = 100_000
_AMONG_RUNS = {StartChild, CancelChild, Deliver}


class Family:
    """`runs` has the root, even after its end, and each child until its end."""

    __slots__ = ("changed", "id", "machine", "mail", "runs")

    def __init__(self, machine: AnyMachine, root: Snapshot) -> None:
        self.machine, self.id = machine, root.id
        self.runs = {root.id: root}
        self.mail: deque[Letter] = deque()
        self.changed: dict[str, Snapshot] = {}  # by the latest turn, those that ended included

    @property
    def root(self) -> Snapshot:
        return self.runs[self.id]

    @property
    def starting(self) -> bool:
        return bool(self.mail) and isinstance(self.mail[0][1], Begin)

    def begin(self, input: object, now: float, observe: Observer | None = None) -> list[Deed]:
        """Start the root and its first children. They are stored as one step, at one time."""
        deeds = self.turn((self.id, Begin(input)), now, observe)
        while self.starting:
            deeds += self.turn(None, now, observe)
        return deeds

    def approvals(self, id: str) -> list[Approval]:
        """What waits for a person in this run and below it."""
        below = id + SEPARATOR
        runs = (run for run in self.runs.values() if run.id == id or run.id.startswith(below))
        return [each for run in runs for each in run.approvals]

    def turn(
        self, letter: Letter | None, now: float, observe: Observer | None = None
    ) -> list[Deed]:
        """Take a signal, behind any mail that is left, and give what is to be done."""
        deeds: list[Deed] = []
        self.changed = {}
        mail, left = self.mail, TURN
        if letter is None:
            pass
        elif letter[0] not in self.runs and isinstance(letter[1], Cast | Info):
            deeds.append((self.root, Refuse(NotRunning(f"the run {letter[0]!r} is over"))))
        elif mail and life.is_name_clash(letter[1]):  # before it can count as started
            mail.appendleft(letter)
        else:
            mail.append(letter)
        while mail and left:
            id, signal = mail.popleft()
            self._step(id, signal, now, observe, deeds)
            left -= 1
        if mail and len(mail) > MAX_MAIL:
            error = Overloaded(f"over {MAX_MAIL:,} messages wait between a run and its children")
            self._step(self.id, Stop(error), now, observe, deeds)
        if mail and self.root.outcome:
            mail.clear()
        return deeds

    def restart(self, now: float, coming: Letter | None = None) -> list[Deed]:
        """Start timers and tasks again in a new process. `coming` will be the next signal."""
        deeds: list[Deed] = []
        self.changed = {}
        waiting: dict[str, list[Signal]] = {}
        for id, signal in (*self.mail, *filter(None, [coming])):
            waiting.setdefault(id, []).append(signal)
        for id in list(self.runs):
            if id in self.runs:  # else its parent's restart has cancelled it
                finished = life.settled(self.runs[id], waiting.get(id, []))
                self._step(id, Restarted(finished), now, None, deeds)
        return deeds

    def _step(
        self, id: str, signal: Signal, now: float, observe: Observer | None, deeds: list[Deed]
    ) -> None:
        before = self.runs.get(id)
        if before is None:
            if isinstance(signal, Call) and not signal.caller.consults:
                gone = Failed(NotRunning(f"the run {id!r} is over"))
                deeds.append((self.root, Respond(signal.caller, gone)))
            elif isinstance(signal, Decide):
                deeds.append((self.root, too_late(id, signal)))
            return
        try:
            after, effects = step(self.machine, before, signal, now, observe)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # no run may be left hanging
            if id == self.id and isinstance(signal, Begin):
                raise
            after, effects = step(self.machine, before, Stop(stand_in(error)), now)
            if isinstance(signal, Call) and not signal.caller.consults:  # lost with that step
                lost = life.not_running(before.name or id, Failed(stand_in(error)))
                effects = [Respond(signal.caller, Failed(lost)), *effects]
        self.runs[id] = self.changed[id] = after
        if after.outcome and id != self.id:
            del self.runs[id]
        if after.name and isinstance(signal, Begin) and id != self.id:
            deeds.append((after, Register(after.name)))
        first: list[Letter] = []
        for effect in effects:
            if type(effect) not in _AMONG_RUNS:
                deeds.append((after, effect))
            elif isinstance(effect, StartChild):
                child = effect.snapshot
                self.runs[child.id] = self.changed[child.id] = child
                first.append((child.id, effect.signal))
            elif isinstance(effect, CancelChild):
                self._cancel(effect.run, now, observe, deeds)
            elif isinstance(effect, Deliver):
                (first if effect.run == id else self.mail).append((effect.run, effect.signal))
        # So a child's children start before its siblings, and what a run had held is not overtaken.
        if first:
            self.mail.extendleft(reversed(first))

    def _cancel(self, id: str, now: float, observe: Observer | None, deeds: list[Deed]) -> None:
        if (before := self.runs.get(id)) is None:
            return
        self._step(id, Stop(), now, observe, deeds)
        after = self.changed[id]
        known = before.life and before.life.down and not life.suspension(before.life)
        error = after.outcome.error if isinstance(after.outcome, Failed) else None
        if isinstance(error, Crashed) and not known:
            deeds.append((after, Log("a child crashed as it was cancelled", error)))


def refusal_in(deeds: list[Deed]) -> Exception | None:
    """Take out the refusal of a turn's own message, which is the last if there are several."""
    for at in reversed(range(len(deeds))):
        if isinstance(effect := deeds[at][1], Refuse):
            del deeds[at]
            return effect.error
    return None
