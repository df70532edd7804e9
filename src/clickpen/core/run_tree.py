"""A run with all its children, stepped together.

`advance` takes one signal from outside, and then the signals that the runs send each other, until
none is left or it has made `MAX_STEPS` steps. The rest stay in `pending`. Between two advances,
`runs` and `pending` are the tree's whole state. Every returned effect concerns the outside world.
"""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import TypeAlias

from clickpen.core import lifecycle
from clickpen.core.approvals import Approval
from clickpen.core.effects import (
    CancelChild,
    Deliver,
    Effect,
    Log,
    Refuse,
    Register,
    Respond,
    SetRecord,
    StartChild,
)
from clickpen.core.engine import step
from clickpen.core.errors import Crashed, NotRunning, Overloaded, as_raised
from clickpen.core.events import Call, Cast, Failed, Info
from clickpen.core.machine import AnyMachine
from clickpen.core.questions import Question
from clickpen.core.signals import Begin, Decide, Restarted, Signal, Stop
from clickpen.core.snapshot import SEPARATOR, Snapshot, waiting_in
from clickpen.core.step_state import CallbackObserver
from clickpen.core.work import refuse_late_decision

Envelope: TypeAlias = tuple[str, Signal]  # a signal with the id of its target run
RunEffect: TypeAlias = tuple[Snapshot, Effect]  # an effect with its run, as it is after the step

MAX_STEPS = 500
MAX_PENDING = 100_000
_WITHIN_TREE = {StartChild, CancelChild, Deliver, SetRecord}


class RunTree:
    """`runs` has the root even after it has ended, and each child until that child ends."""

    __slots__ = ("changed", "id", "machine", "pending", "runs")

    def __init__(self, machine: AnyMachine, root: Snapshot) -> None:
        self.machine, self.id = machine, root.id
        self.runs = {root.id: root}
        self.pending: deque[Envelope] = deque()
        self.changed: dict[str, Snapshot] = {}  # the runs that the latest advance changed or ended

    @property
    def root(self) -> Snapshot:
        return self.runs[self.id]

    @property
    def starting(self) -> bool:
        return bool(self.pending) and isinstance(self.pending[0][1], Begin)

    def begin(
        self, input: object, now: float, observe: CallbackObserver | None = None
    ) -> list[RunEffect]:
        """Start the root and its first children. They are stored as one step, at one time."""
        run_effects = self.advance((self.id, Begin(input)), now, observe)
        while self.starting:
            run_effects += self.advance(None, now, observe)
        return run_effects

    def waiting(self, id: str) -> list[Approval | Question]:
        """Return the approvals and questions that wait in a run and its descendants."""
        below = id + SEPARATOR
        runs = (run for run in self.runs.values() if run.id == id or run.id.startswith(below))
        return [request for run in runs for request in waiting_in(run.frames)]

    def advance(
        self, envelope: Envelope | None, now: float, observe: CallbackObserver | None = None
    ) -> list[RunEffect]:
        """Queue a signal behind the pending signals, step through them, and return the effects."""
        run_effects: list[RunEffect] = []
        self.changed = {}
        pending, left = self.pending, MAX_STEPS
        if envelope is None:
            pass
        elif not pending and envelope[0] in self.runs:
            self._step(envelope[0], envelope[1], now, observe, run_effects)
            left -= 1
        elif envelope[0] not in self.runs and isinstance(envelope[1], Cast | Info):
            run_effects.append((self.root, Refuse(NotRunning(f"the run {envelope[0]!r} is over"))))
        elif pending and lifecycle.is_name_clash(envelope[1]):  # it must precede the child's start
            pending.appendleft(envelope)
        else:
            pending.append(envelope)
        while pending and left:
            id, signal = pending.popleft()
            self._step(id, signal, now, observe, run_effects)
            left -= 1
        if pending and len(pending) > MAX_PENDING:
            error = Overloaded(f"over {MAX_PENDING:,} messages wait between a run and its children")
            self._step(self.id, Stop(error), now, observe, run_effects)
        if pending and self.root.outcome:
            pending.clear()
        return run_effects

    def restart(self, now: float, next_envelope: Envelope | None = None) -> list[RunEffect]:
        """Start timers and tasks again in a new process. `next_envelope` will come next."""
        run_effects: list[RunEffect] = []
        self.changed = {}
        waiting: dict[str, list[Signal]] = {}
        for id, signal in (*self.pending, *filter(None, [next_envelope])):
            waiting.setdefault(id, []).append(signal)
        for id in list(self.runs):
            if id in self.runs:  # the parent's restart may have cancelled this child
                finished = lifecycle.finished_work_ids(self.runs[id], waiting.get(id, []))
                self._step(id, Restarted(finished), now, None, run_effects)
        return run_effects

    def _step(
        self,
        id: str,
        signal: Signal,
        now: float,
        observe: CallbackObserver | None,
        run_effects: list[RunEffect],
    ) -> None:
        before = self.runs.get(id)
        if before is None:
            if isinstance(signal, Call) and not signal.caller.consults:
                gone = Failed(NotRunning(f"the run {id!r} is over"))
                run_effects.append((self.root, Respond(signal.caller, gone)))
            elif isinstance(signal, Decide):
                run_effects.append((self.root, refuse_late_decision(id, signal)))
            return
        try:
            after, effects = step(self.machine, before, signal, now, observe, self.runs)
        except BaseException as error:  # no run may be left hanging
            if self._is_interrupt(error) or (id == self.id and isinstance(signal, Begin)):
                raise
            after, effects = step(
                self.machine, before, Stop(as_raised(error)), now, None, self.runs
            )
            if isinstance(signal, Call) and not signal.caller.consults:  # the step lost the call
                lost = lifecycle.not_running(before.name or id, Failed(as_raised(error)))
                effects = [Respond(signal.caller, Failed(lost)), *effects]
        self.runs[id] = self.changed[id] = after
        if after.outcome and id != self.id:
            del self.runs[id]
        if after.name and isinstance(signal, Begin) and id != self.id:
            run_effects.append((after, Register(after.name)))
        first: list[Envelope] = []
        for effect in effects:
            if type(effect) not in _WITHIN_TREE:
                run_effects.append((after, effect))
            elif isinstance(effect, StartChild):
                child = effect.snapshot
                self.runs[child.id] = self.changed[child.id] = child
                first.append((child.id, effect.signal))
            elif isinstance(effect, CancelChild):
                self._cancel(effect.run, now, observe, run_effects)
            elif isinstance(effect, Deliver):
                (first if effect.run == id else self.pending).append((effect.run, effect.signal))
            elif isinstance(effect, SetRecord):
                self.runs[self.id] = self.changed[self.id] = replace(
                    self.root, record=effect.record
                )
        # A child's children start before its siblings, and a run's held signals are not overtaken.
        if first:
            self.pending.extendleft(reversed(first))

    def _is_interrupt(self, error: BaseException) -> bool:
        """Return True for an error that is meant for the program, and not for the run."""
        return isinstance(error, KeyboardInterrupt | SystemExit)

    def _cancel(
        self, id: str, now: float, observe: CallbackObserver | None, run_effects: list[RunEffect]
    ) -> None:
        if (before := self.runs.get(id)) is None:
            return
        self._step(id, Stop(), now, observe, run_effects)
        after = self.changed[id]
        reported = before.life and before.life.down and not lifecycle.suspension(before.life)
        error = after.outcome.error if isinstance(after.outcome, Failed) else None
        if isinstance(error, Crashed) and not reported:
            run_effects.append((after, Log("a child crashed as it was cancelled", error)))


def pop_refusal(run_effects: list[RunEffect]) -> Exception | None:
    """Remove and return the refusal of the advance's own message, which is the last refusal."""
    for index in reversed(range(len(run_effects))):
        if isinstance(effect := run_effects[index][1], Refuse):
            del run_effects[index]
            return effect.error
    return None
