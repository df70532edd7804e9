"""What can be wrong with one step."""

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
from clickpen.testing.coverage import Coverage
from clickpen.testing.driver import Situation
from clickpen.testing.explorer.fingerprint import Copy, Fingerprints, changed
from clickpen.testing.explorer.moves import Choice, apply_choice
from clickpen.testing.explorer.outcomes import show
from clickpen.testing.explorer.scenario import Kind, Scenario
from clickpen.testing.simulation import Simulation

FIRST_REPEATS = 8  # of the first step that takes some transition
EVERY = 50  # after that, one step in so many is taken twice


class Fault(NamedTuple):
    kind: Kind
    where: str  # two faults of one kind in one place are reported once
    what: str


class Judge:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.prints, self.coverage = scenario, Fingerprints(), Coverage()
        self.asked: list[tuple[str, Any]] = []  # what invariants count in the history
        self.steps = self.transitions = 0
        self._taken: set[tuple[Any, ...]] = set()

    def step(
        self, world: Simulation, move: Choice, copies: list[Copy]
    ) -> tuple[Simulation, list[RunEffect], Fault | None]:
        """Make a move, and say what is wrong with it. `copies` are those of the world."""
        prints = self.prints
        prints.reset()
        if move.envelope:
            prints.shape(getattr(move.envelope[1], "outcome", move.envelope[1]))
        copies = copies + prints.copies
        after, run_effects = apply_choice(world, move)
        self.steps += 1
        fault = self._impurity(world, move, after, run_effects, copies)
        for each in () if fault else self._faults(after, run_effects):
            if each.kind not in self.scenario.ignore:
                return after, run_effects, each
        return after, run_effects, fault

    def _impurity(
        self,
        world: Simulation,
        move: Choice,
        after: Simulation,
        run_effects: list[RunEffect],
        copies: list[Copy],
    ) -> Fault | None:
        repeats, seen = int(self.steps % EVERY == 0), self.coverage.seen
        taken = [each for _, each in run_effects if type(each) is Transition]
        self.transitions += len(taken)
        for each in taken:
            seen.add(edge := (each.machine, each.source, each.target))
            if (edge, type(each._event)) not in self._taken:
                self._taken.add((edge, type(each._event)))
                repeats = FIRST_REPEATS
        if (value := changed(copies)) is not None:
            where = _place(world, taken)
            what = f"the step that begins in {where} changes a {type(value).__name__} in place"
            return Fault("impure", where, f"{what}, to {show(value)}: make a new one instead")
        first = repeats and self._print(after, run_effects)
        for _ in range(repeats):
            if self._print(*apply_choice(world, move)) != first:
                where = _place(world, taken)
                what = f"the step that begins in {where} gave two results for one input"
                why = "Read the time from self.now, and do anything else that varies in a task"
                return Fault("impure", where, f"{what}. {why}")
        return None

    def _print(self, world: Simulation, run_effects: list[RunEffect]) -> int:
        outward = [
            (e.key, e.args) if isinstance(e, effects.StartTask) else (type(e).__name__, _parts(e))
            for _, e in run_effects
        ]
        return self.prints.of(world, tuple(outward))

    def _faults(self, world: Simulation, run_effects: list[RunEffect]) -> Iterator[Fault]:
        for run, effect in run_effects:
            match effect:
                case Transition():
                    if type(event := effect._event) is Failed:
                        yield from _crashes(event.error)
                case effects.StartTask(id, args=args):
                    task = next((f.work[id] for f in run.frames if id in f.work), None)
                    if isinstance(task, Task) and not _runs_tools(world, task):
                        yield from _unsendable(args, f"the task {task.method} is given")
                case effects.Respond(outcome=Done(value)):
                    yield from _unsendable([value], "a caller is given")
                case effects.Unread(message):
                    yield Fault("postponed", message.partition(" with")[0], message)
                case effects.Log(error=Exception() as error):
                    yield from _crashes(error)
                case effects.End(Failed(error, partial=left)) | effects.Fall(
                    Failed(error, partial=left)
                ):
                    yield from _crashes(error)
                    yield from _unsendable([left], "a run that fails leaves")
                case effects.End(Done(value)):
                    yield from _unsendable([value], "a run ends with")
        if isinstance(world.root.outcome, Done) and world.calls:
            where = f"{world.plan.root.label}.{state_name(world.root.state)}"
            asked = show(next(iter(world.calls.values())))
            yield Fault("unanswered", where, f"{where} ends the run, and never answers {asked}")
        if self.scenario.invariants:
            yield from self._broken(Situation(world, self.asked))

    def _broken(self, situation: Situation) -> Iterator[Fault]:
        if not situation._world.root.frames[0].modules:  # its init failed, so it has no data
            return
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


def _parts(effect: object) -> tuple[Any, ...]:
    if isinstance(effect, Transition):
        return effect.source, effect.target
    return tuple(getattr(effect, name) for name in effect.__match_args__)  # type: ignore[attr-defined]


def _place(world: Simulation, taken: list[Transition]) -> str:
    if not taken or (first := taken[0])._event is None:
        return f"{world.plan.root.label}.{state_name(world.root.state or 'init')}"
    return f"{first.machine}.{state_name(first.source)}, on {first.event},"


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
    """As against an error that the state function raised, which has come through its code."""
    cause = crash.__cause__
    return crash.event.startswith("Failed") and not (cause and cause.__traceback__)


def _runs_tools(world: Simulation, task: Task) -> bool:
    """Whether it may be the task that gives a chain's open calls their results."""
    returns = format_type(world.plan.members[task.module].tasks[task.method][0])
    return "ToolResult" in returns or returns == "Chain"


def _unsendable(values: Any, how: str) -> Iterator[Fault]:
    for value in values:
        chain = value.chain if isinstance(value, Outcome) else value
        if isinstance(chain, Chain) and chain.messages:
            try:
                chain.check()
            except UnsendableChain as error:
                yield Fault("chain", how, f"{how} a chain that no model would take: {error}")
