"""The safety checks, which look at one step at a time. liveness.py has the liveness checks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from clickpen.core import effects
from clickpen.core.approvals import Approval
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Crashed, OffEdge, Suspended, Unhandled, Unstorable, format_error
from clickpen.core.events import Done, Event, Failed, state_name
from clickpen.core.run_tree import RunEffect
from clickpen.core.snapshot import Snapshot, Task
from clickpen.core.typecheck import format_type
from clickpen.core.updates import Transition
from clickpen.flows.past import Past
from clickpen.flows.protocol import Outcome
from clickpen.flows.task_kinds import tools_of
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.store.codec import codec_of
from clickpen.testing.driver import Situation
from clickpen.testing.explorer.choices import Choice, apply_choice
from clickpen.testing.explorer.counts import Comparisons
from clickpen.testing.explorer.fingerprint import Copy, Hasher, first_changed
from clickpen.testing.explorer.inline import Oracle
from clickpen.testing.explorer.outcomes import Outcomes
from clickpen.testing.explorer.precision import Precision
from clickpen.testing.explorer.rule_checks import BrokenRule, RuleChecker
from clickpen.testing.explorer.scenario import Kind, Scenario
from clickpen.testing.explorer.user_code import name_in_words
from clickpen.testing.explorer.wording import show, show_call
from clickpen.testing.simulation import Simulation, find_work

FIRST_REPEATS = 8  # The first step to take a transition is repeated this often, to test its purity.
REPEAT_EVERY = 50  # Of the other steps, one in this many is repeated once.


class Fault(NamedTuple):
    kind: Kind
    where: str  # Faults of the same kind in the same place are reported once.
    message: str


class CheckedStep(NamedTuple):
    """A choice and what came of it. A rule's breach, unlike a `fault`, does not end a trace."""

    choice: Choice
    after: Simulation
    effects: list[RunEffect]
    fault: Fault | None
    breaches: list[Fault]
    oracle: Oracle | None


class NeedsRecord(Exception):
    """An invariant has asked for the past, which this search does not keep."""


class WatchedSituation(Situation):
    """A situation that makes exact whatever an invariant looks at."""

    def __init__(self, sim: Simulation, checker: StepChecker) -> None:
        super().__init__(sim, checker.queries)
        self._checker = checker

    def _count(self, kind: str, what: object) -> int:
        if kind in ("sent", "emitted"):
            self._checker.precision.require("contracts")
        if kind in ("started", "finished") and what in self._checker.uncounted:
            raise LookupError(f"{what} runs no task, so {kind}() is always 0: use past.calls()")
        count: Any = self._checker.comparisons.count((kind, what), super()._count(kind, what))
        return count  # type: ignore[no-any-return]

    @property
    def postponed(self) -> list[Event]:
        self._checker.precision.require("contracts")
        return super().postponed

    @property
    def snapshots(self) -> list[Snapshot]:
        self._checker.precision.require("contracts")
        return super().snapshots

    @property
    def timers(self) -> list[float]:
        self._checker.precision.require("times")
        return super().timers

    @property
    def approvals(self) -> list[Approval]:
        for approval in (waiting := super().approvals):
            self._checker.precision.vary(approval.name)
        return waiting

    @property
    def past(self) -> Past:
        if self._checker.rules is None:
            raise NeedsRecord
        return self._checker.rules.past_for_invariants(self._sim.root.record)

    @property
    def requests(self) -> list[Chain]:
        sim, sent = self._sim, self._checker.outcomes.replies.requests
        tasks = ((sim.plan.machines[each.task.module], each) for each, _ in self._model_tasks())
        return [chain for member, each in tasks for chain in sent(member, each, sim.root.context)]


class StepChecker:
    def __init__(
        self,
        scenario: Scenario,
        precision: Precision,
        rules: RuleChecker | None,
        outcomes: Outcomes,
    ) -> None:
        self.scenario, self.precision, self.rules, self.outcomes = (
            scenario,
            precision,
            rules,
            outcomes,
        )
        self.hasher, self.steps = Hasher(), 0
        tools = (
            t for m in blueprint(scenario.machine).machines.values() for t in tools_of(m).values()
        )
        self.uncounted = [tool.name for tool in tools if tool._answer or hasattr(tool, "flow")]
        self.comparisons = Comparisons(precision)
        self.queries = self.comparisons.queries  # the history counts that invariants have read
        self.taken: set[tuple[tuple[str, Any, Any], type]] = set()  # each edge with its event type

    def step(self, sim: Simulation, choice: Choice, copies: list[Copy]) -> CheckedStep:
        """Apply a choice and check the result. `copies` has the simulation's mutable values."""
        self.hasher.reset()
        if choice.envelope:
            self.hasher.shape(getattr(choice.envelope[1], "outcome", choice.envelope[1]))
        copies = copies + self.hasher.copies
        oracle = None if choice.verdicts is None else Oracle(choice.verdicts)
        after, run_effects = apply_choice(sim, choice, oracle)
        checks_rules = self.rules and "rule" not in self.scenario.ignore
        breaches = (
            list(map(_broken_rule, self.rules.breaches)) if self.rules and checks_rules else []
        )
        self.steps += 1
        fault = self._fault(sim, choice, after, run_effects, copies)
        return CheckedStep(choice, after, run_effects, fault, breaches, oracle)

    def unstorable(self, sim: Simulation) -> Fault | None:
        """Return a fault if no store could write this simulation."""
        try:
            codec_of(sim.plan.root.machine).dumps(list(sim.runs.values()))
        except Unstorable as error:
            if "crash" not in self.scenario.ignore:
                return Fault("crash", "store", f"with a store, the run crashes: {error}")
        return None

    def _fault(
        self,
        sim: Simulation,
        choice: Choice,
        after: Simulation,
        run_effects: list[RunEffect],
        copies: list[Copy],
    ) -> Fault | None:
        repeats = int(self.steps % REPEAT_EVERY == 0)
        transitions = [effect for _, effect in run_effects if type(effect) is Transition]
        for transition in transitions:
            edge = transition.machine, transition.source, transition.target
            if (edge, type(transition._event)) not in self.taken:
                self.taken.add((edge, type(transition._event)))
                repeats = FIRST_REPEATS
        if (value := first_changed(copies)) is not None:
            what = f"changes a {type(value).__name__} in place, to {show(value)}"
            return _impure(sim, transitions, f"{what}: make a new one instead")
        expected = repeats and self._hash_step(after, run_effects)
        for _ in range(repeats):
            if self._hash_step(*apply_choice(sim, choice)) != expected:
                advice = "Read the time from self.now, and do anything else that varies in a task"
                what = f"gave two results for one input. {advice}"
                return _impure(sim, transitions, what)
        for fault in self._faults(after, run_effects):
            if fault.kind not in self.scenario.ignore:
                return fault
        return None

    def _hash_step(self, sim: Simulation, run_effects: list[RunEffect]) -> int:
        return self.hasher.fingerprint(sim, tuple(_fields(effect) for _, effect in run_effects))

    def _faults(self, sim: Simulation, run_effects: list[RunEffect]) -> Iterator[Fault]:
        for name, how in self.rules.crashes if self.rules else ():
            yield Fault("crash", name, f"the rule {name} raises, and so stops the call, {how}")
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
            yield from self._broken_invariants(WatchedSituation(sim, self))

    def _broken_invariants(self, situation: Situation) -> Iterator[Fault]:
        for invariant in self.scenario.invariants:
            name = name_in_words(invariant)
            try:
                holds, why = invariant(situation), ""
            except AssertionError as error:
                holds, why = False, f": {error}".partition("\n")[0] if str(error) else ""
            if holds is False:
                yield Fault("invariant", name, f"the invariant {name} is broken{why}")
            elif holds is not True:
                raise TypeError(f"the invariant {name} must return True or False, not {holds!r}")


def _broken_rule(breach: BrokenRule) -> Fault:
    verdict, call = breach.verdict, show_call(breach.call.name, breach.call.args)
    says = {
        "ask": "starts without the approval that the rule asks for",
        "send_back": "starts, though the rule sends it back",
        "block": "starts, though the rule blocks it",
        "error": "starts, and the rule itself fails on it",
    }
    message = f"the rule {verdict.rule} is broken: {call} {says[verdict.action]}"
    message += f" ({verdict.reason})" if verdict.reason else ""
    if breach.earlier:
        earlier = (f"{show_call(each.name, each.args)}, {each.status}" for each in breach.earlier)
        message += f". Before it: {'; '.join(earlier)}"
    message += "" if breach.said is None else f". The user last said {show(breach.said)}"
    return Fault("rule", verdict.rule, message)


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
