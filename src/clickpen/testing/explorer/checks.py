"""The safety checks, which look at one step at a time. search.py has the liveness checks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from clickpen.core import effects
from clickpen.core.errors import Crashed, OffEdge, Suspended, Unhandled, format_error
from clickpen.core.events import Done, Failed, state_name
from clickpen.core.run_tree import RunEffect
from clickpen.core.snapshot import Task
from clickpen.core.typecheck import format_type
from clickpen.core.updates import Transition
from clickpen.flows.protocol import Outcome
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.testing.driver import Situation
from clickpen.testing.explorer.choices import Choice, apply_choice
from clickpen.testing.explorer.fingerprint import Copy, Hasher, first_changed
from clickpen.testing.explorer.outcomes import show
from clickpen.testing.explorer.scenario import Kind, Scenario
from clickpen.testing.simulation import Simulation, find_work

FIRST_REPEATS = 8  # The first step to take a transition is repeated this often, to test its purity.
REPEAT_EVERY = 50  # Of the other steps, one in this many is repeated once.


class Fault(NamedTuple):
    kind: Kind
    where: str  # Faults of the same kind in the same place are reported once.
    message: str


class StepChecker:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.hasher, self.steps = scenario, Hasher(), 0
        self.queries: list[tuple[str, Any]] = []  # the history counts that invariants have read
        self.taken: set[tuple[tuple[str, Any, Any], type]] = set()  # each edge with its event type

    def step(
        self, sim: Simulation, choice: Choice, copies: list[Copy]
    ) -> tuple[Simulation, list[RunEffect], Fault | None]:
        """Apply a choice and check the result. `copies` has the simulation's mutable values."""
        self.hasher.reset()
        if choice.envelope:
            self.hasher.shape(getattr(choice.envelope[1], "outcome", choice.envelope[1]))
        copies = copies + self.hasher.copies
        after, run_effects = apply_choice(sim, choice)
        self.steps += 1
        repeats = int(self.steps % REPEAT_EVERY == 0)
        transitions = [effect for _, effect in run_effects if type(effect) is Transition]
        for transition in transitions:
            edge = transition.machine, transition.source, transition.target
            if (edge, type(transition._event)) not in self.taken:
                self.taken.add((edge, type(transition._event)))
                repeats = FIRST_REPEATS
        if (value := first_changed(copies)) is not None:
            what = f"changes a {type(value).__name__} in place, to {show(value)}"
            return after, run_effects, _impure(sim, transitions, f"{what}: make a new one instead")
        expected = repeats and self._hash_step(after, run_effects)
        for _ in range(repeats):
            if self._hash_step(*apply_choice(sim, choice)) != expected:
                advice = "Read the time from self.now, and do anything else that varies in a task"
                what = f"gave two results for one input. {advice}"
                return after, run_effects, _impure(sim, transitions, what)
        for fault in self._faults(after, run_effects):
            if fault.kind not in self.scenario.ignore:
                return after, run_effects, fault
        return after, run_effects, None

    def _hash_step(self, sim: Simulation, run_effects: list[RunEffect]) -> int:
        return self.hasher.fingerprint(sim, tuple(_fields(effect) for _, effect in run_effects))

    def _faults(self, sim: Simulation, run_effects: list[RunEffect]) -> Iterator[Fault]:
        for run, effect in run_effects:
            match effect:
                case Transition():
                    if type(event := effect._event) is Failed:
                        yield from _crashes(event.error)
                case effects.StartTask(id, args=args):
                    task = find_work(run, id)
                    if isinstance(task, Task) and not _runs_tools(sim, task):
                        yield from _unsendable(args, f"the task {task.method} is given")
                case effects.Respond(outcome=Done(value)):
                    yield from _unsendable([value], "a caller is given")
                case effects.Unread(message):
                    yield Fault("postponed", message.partition(" with")[0], message)
                case effects.Log(error=Exception() as error):
                    yield from _crashes(error)
                case effects.End(Failed() as failed) | effects.Fall(Failed() as failed):
                    yield from _crashes(failed.error)
                    yield from _unsendable([failed.partial], "a run that fails leaves")
                case effects.End(Done(value)):
                    yield from _unsendable([value], "a run ends with")
        if isinstance(sim.root.outcome, Done) and sim.calls:
            where = f"{sim.plan.root.label}.{state_name(sim.root.state)}"
            call = show(next(iter(sim.calls.values())))
            yield Fault("unanswered", where, f"{where} ends the run, and never answers {call}")
        if self.scenario.invariants and sim.root.frames[0].modules:  # A failed `init` has no data.
            yield from self._broken_invariants(Situation(sim, self.queries))

    def _broken_invariants(self, situation: Situation) -> Iterator[Fault]:
        for invariant in self.scenario.invariants:
            name = getattr(invariant, "__name__", type(invariant).__name__)
            if name == "<lambda>":
                name = f"at line {invariant.__code__.co_firstlineno}"
            try:
                holds, why = invariant(situation), ""
            except AssertionError as error:
                holds, why = False, f": {error}".partition("\n")[0] if str(error) else ""
            if holds is False:
                yield Fault("invariant", name, f"the invariant {name} is broken{why}")
            elif holds is not True:
                raise TypeError(f"the invariant {name} must return True or False, not {holds!r}")


def _fields(effect: Any) -> tuple[Any, ...]:
    if isinstance(effect, effects.StartTask):
        return effect.key, effect.args
    names = ("source", "target") if isinstance(effect, Transition) else effect.__match_args__
    return type(effect).__name__, tuple(getattr(effect, name) for name in names)


def _impure(sim: Simulation, transitions: list[Transition], what: str) -> Fault:
    if not transitions or (first := transitions[0])._event is None:
        where = f"{sim.plan.root.label}.{state_name(sim.root.state or 'init')}"
    else:
        where = f"{first.machine}.{state_name(first.source)}, on {first.event},"
    return Fault("impure", where, f"the step that begins in {where} {what}")


def _crashes(error: Exception) -> Iterator[Fault]:
    error = error.error if isinstance(error, Suspended) else error
    if isinstance(error, UnsendableChain):
        yield Fault("chain", "", f"a flow fails on its chain: {error}")
    if not isinstance(error, Crashed):
        return
    where = error.origin or error.headline
    if isinstance(error.error, UnsendableChain):
        yield Fault("chain", where, f"{where}: {format_error(error.error)}")
    elif isinstance(error, OffEdge):
        yield Fault("edge", where, str(error.error))
    elif isinstance(error.error, Unhandled) or _is_unhandled_failure(error):
        what = where.replace(" crashed on ", " has no case for ")
        yield Fault("unhandled", where, f"{what}, so it crashes")
    else:
        yield Fault("crash", where, f"{where}: {format_error(error.error)}")


def _is_unhandled_failure(crash: Crashed) -> bool:
    """Return True if a state had no case for `Failed`. An error that it raised has a traceback."""
    cause = crash.__cause__
    return crash.event.startswith("Failed") and not (cause and cause.__traceback__)


def _runs_tools(sim: Simulation, task: Task) -> bool:
    """Return True if the task may be the one that answers a chain's open tool calls."""
    returns = format_type(sim.plan.machines[task.module].tasks[task.method][0])
    return "ToolResult" in returns or returns == "Chain"


def _unsendable(values: Any, how: str) -> Iterator[Fault]:
    for value in values:
        chain = value.chain if isinstance(value, Outcome) else value
        if isinstance(chain, Chain) and chain.messages:
            try:
                chain.check()
            except UnsendableChain as error:
                yield Fault("chain", how, f"{how} a chain that no model would take: {error}")
