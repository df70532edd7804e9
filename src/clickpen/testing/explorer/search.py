"""The breadth-first search, so that the first trace to a fault is a shortest one.

A node is a simulation. One that was already seen with no more used, of the bounds and of its flows'
limits, is not searched again. An expanded node keeps only its flags, edges and the choice before.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import combinations
from operator import le
from typing import TypeAlias

from clickpen.core.effects import StartTask
from clickpen.core.events import state_name
from clickpen.core.snapshot import FlowPath, Frame, Task
from clickpen.flows.task_kinds import first_of
from clickpen.llm.chain import Chain
from clickpen.testing.explorer.checks import CheckedStep, Fault, StepChecker
from clickpen.testing.explorer.choices import (
    Choice,
    Choices,
    Cost,
    apply_choice,
    cut_off_tasks,
    downtimes,
    relevant_waits,
    retries_in,
)
from clickpen.testing.explorer.fingerprint import Copy
from clickpen.testing.explorer.precision import Part, Refine
from clickpen.testing.explorer.scenario import bounds
from clickpen.testing.explorer.termination import Edge
from clickpen.testing.explorer.user_code import is_users
from clickpen.testing.explorer.views import limited_flows, limits_to_try
from clickpen.testing.explorer.wording import show
from clickpen.testing.simulation import Simulation

Used: TypeAlias = tuple[int, int, int]  # messages, failures and restarts
Needs: TypeAlias = frozenset[Part]  # the parts that must be left out for a path to be possible

_NO_NEEDS: Needs = frozenset()

# A node is IDLE if it has no free choice, and BOUNDED if `max_messages` ruled out a choice.
NO_CALLS, NONE_POSTPONED, AT_REST, IDLE, BOUNDED = 1, 2, 4, 8, 16
ALL_GOALS = NO_CALLS | NONE_POSTPONED | AT_REST

MAX_FINDINGS = 10
STEPS_AFTER_FINDING = 1_000
REPLIES_PER_STATE = 10  # This many replies with calls count toward `max_states` as one situation.


class Search:
    """`on_step` sees each step, with the parts that its path needs left out. It may set `cut`."""

    def __init__(
        self,
        checker: StepChecker,
        choices: Choices,
        origin: Simulation,
        on_step: Callable[["Search", int, CheckedStep, Needs], None],
        *,
        stores: bool,
    ) -> None:
        self.checker, self.choices, self.origin, self._on_step = checker, choices, origin, on_step
        self.found: dict[tuple[str, str], tuple[Fault, list[Choice]]] = {}
        self.cut: str | None = None  # the bound that ended the search early
        self.depth = self.replies = 0
        self._stop_at: int | None = None
        self.flags = bytearray()
        self.sources, self.targets = array("I"), array("I")  # the edges that liveness may use
        self.free_edges: list[Edge] = []  # kept only to check that the run ends
        self._parents, self._via, self._needs = array("I"), list[Choice | None](), list[Needs]()
        self._prefixes: dict[int, list[Choice]] = {}  # the path to each node that is a start
        self._seen: dict[int, list[tuple[tuple[float, ...], int]]] = {}
        self._queue: deque[tuple[int, int, Simulation, Used, list[Copy], list[float]]] = deque()
        self._stores, self._version = stores, self._current_version()
        self._counts_limits = "limits" not in checker.precision.exact
        self._verdicts = () if checker.rules and checker.rules.free else None

    def start_from(self, sim: Simulation, prefix: list[Choice]) -> None:
        self._prefixes[len(self.flags)] = prefix
        self._visit(sim, reduce(spend, prefix, (0, 0, 0)), 0, None, 0, _NO_NEEDS)

    def run(self, on_progress: Callable[["Search"], None]) -> None:
        scenario = self.checker.scenario
        while self._queue and not self.cut:
            if len(self.found) >= MAX_FINDINGS or self._has_searched_on_enough():
                self.cut = "findings"
            elif max(len(self.flags), self.replies // REPLIES_PER_STATE) >= scenario.max_states:
                self.cut = "max_states"
            elif self._queue[0][1] >= scenario.max_depth:
                self.cut = "max_depth"
            else:
                self._expand_next()
                on_progress(self)
        while self._queue:  # A node that was never expanded must not be reported as stuck.
            self.flags[self._queue.pop()[0]] |= ALL_GOALS

    def _has_searched_on_enough(self) -> bool:
        """After a finding, look only a little further, unless some rule is still unbroken."""
        rules = self.checker.rules
        if rules and rules.checked and not rules.broken.issuperset(rules.checked):
            return False
        if self._stop_at is None and (self.found or (rules and rules.broken)):
            self._stop_at = self.checker.steps + STEPS_AFTER_FINDING
        return self._stop_at is not None and self.checker.steps > self._stop_at

    def needs_of(self, node: int) -> Needs:
        return self._needs[node]

    def require_real(self, needs: Needs) -> None:
        """Start the search again more finely if a path is possible only because of a reduction."""
        if "rules" in needs and self.checker.rules:
            self.checker.rules.refine()
        elif needs:
            self.checker.precision.require(*needs)
        self.check_version()

    def check_version(self) -> None:
        if self._current_version() != self._version:
            raise Refine

    def _current_version(self) -> tuple[int, int]:
        return self.checker.precision.version, len(self.checker.queries)

    def _expand_next(self) -> None:
        node, depth, sim, used, copies, times = self._queue.popleft()
        self.depth = depth + 1
        choices, limits = self.choices.of(sim), bounds(self.checker.scenario)
        if not any(choice.cost == Cost.FREE for choice in choices):
            self.flags[node] |= IDLE
        for base in choices:
            spent = spend(used, base)
            if spent is not used and spent[base.cost - 1] > limits[base.cost - 1]:
                if base.cost == Cost.MESSAGE:
                    self.flags[node] |= BOUNDED
                continue
            self.replies += base.label.startswith("the model calls")
            for step in self.successors(sim, base, copies, times):
                self._take(node, sim, step, spent, depth + 1)
                if self.cut:
                    return

    def _take(self, node: int, sim: Simulation, step: CheckedStep, used: Used, depth: int) -> None:
        choice, fault, needs = step.choice, step.fault, self._needs[node]
        own = choice.needs, choice.limit and "limits", step.oracle and step.oracle.sizes and "rules"
        needs = needs.union(filter(None, own)) if any(own) else needs  # type: ignore[arg-type]
        self.check_version()
        self._on_step(self, node, step, needs)
        if fault and fault[:2] not in self.found:
            self.require_real(_NO_NEEDS if fault.kind == "impure" else needs)
            self.found[fault.kind, fault.where] = fault, [*self.path(node), choice]
        if fault and fault.kind == "impure":  # No node can be trusted after that.
            self.cut = "findings"
        elif not (fault or step.after.root.outcome):
            target = self._visit(step.after, used, node, choice, depth, needs)
            if choice.cost <= Cost.MESSAGE and target != node:
                self.sources.append(node)
                self.targets.append(target)
            if self.checker.scenario.ends and choice.cost == Cost.FREE and not choice.limit:
                self.free_edges.append(_edge(node, target, sim, step))
        elif choice.cost <= Cost.MESSAGE:
            self.flags[node] |= ALL_GOALS

    def successors(
        self, sim: Simulation, choice: Choice, copies: list[Copy], times: list[float]
    ) -> Iterator[CheckedStep]:
        """Apply a choice, and then each variant of it that its step shows could matter."""
        pending = [choice if self._verdicts is None else choice._replace(verdicts=self._verdicts)]
        for variant in pending:
            step = self.checker.step(sim, variant, copies)
            if not (variant.limit and _starts_request(step)):  # Else that limit was not reached.
                yield step
                pending += self._variants(sim, step, times)

    def _variants(self, sim: Simulation, step: CheckedStep, times: list[float]) -> Iterator[Choice]:
        """Vary one of the fields that come after the last one that this choice has varied."""
        choice, after, timed = step.choice, step.after, self.choices.timed
        if choice.took_effect:
            return
        if self.checker.queries:
            names = (each.name for each in cut_off_tasks(sim, after, choice))
            counted = [name for name in names if ("finished", name) in self.checker.queries]
            subsets = (c for n in range(len(counted)) for c in combinations(counted, n + 1))
            yield from (choice._replace(took_effect=subset) for subset in dict.fromkeys(subsets))
        if choice.backoff:
            return
        if timed and retries_in(step.effects) and _has_own_timers(after, times, 1):
            yield from (choice._replace(backoff="least"), choice._replace(backoff="most"))
        if choice.limit:
            return
        if self._counts_limits and _starts_request(step):
            limits = limits_to_try(sim, step.effects)
            yield from (choice._replace(limit=limit) for limit in limits)
        if choice.wait:
            return
        if timed and choice.cost == Cost.RESTART:
            waits = downtimes(sim, times) if _has_own_timers(sim, times, 0) else []
            yield from (choice._replace(wait=wait) for wait in waits)
        elif timed and choice.due is None and choice.cost != Cost.STOP:
            waits = relevant_waits(sim, after, step.effects, times)
            yield from (choice._replace(wait=wait) for wait in waits)
        if step.oracle:
            yield from (choice._replace(verdicts=other) for other in step.oracle.alternatives())

    def _visit(
        self,
        sim: Simulation,
        used: Used,
        parent: int,
        choice: Choice | None,
        depth: int,
        needs: Needs,
    ) -> int:
        visits, counts = self._seen.setdefault(self.key(sim), []), used
        if self._counts_limits:
            counts += tuple(n for *_, spent in limited_flows(sim) for n in spent)  # type: ignore[assignment]
        for earlier, node in visits:
            if all(map(le, earlier, counts)):
                return node
        visits.append((counts, node := len(self.flags)))
        self.flags.append(goals_met(sim))
        self._parents.append(parent)
        self._via.append(choice)
        self._needs.append(needs)
        hasher = self.checker.hasher
        fault = self.checker.unstorable(sim) if self._stores else None
        if choice and (calls := hasher.forgotten_calls(sim)):
            why = f"{place_of(sim, sim.root.frames[-1])} has forgotten its caller"
            fault = Fault("unanswered", "", f"the call {show(calls[0])} is never answered: {why}")
        if fault:
            self.require_real(_NO_NEEDS if fault[:2] in self.found else needs)
            self.found.setdefault(fault[:2], (fault, self.path(node)))
            self.flags[node] = ALL_GOALS
        else:
            self._queue.append((node, depth, sim, used, hasher.copies, self.stored_times(sim)))
        return node

    def key(self, sim: Simulation) -> int:
        counts = self.checker.comparisons.key(sim) if self.checker.queries else None
        return self.checker.hasher.fingerprint(sim, counts)

    def stored_times(self, sim: Simulation) -> list[float]:
        """After `key`, return the future times that a machine holds and may compare with `now`."""
        if not self.choices.timed:
            return []
        times = {t for t in self.checker.hasher.holes if type(t) is float and t > sim.now}
        return list(times - {timer.due for timer in sim.timers()}) if times else []

    def path(self, node: int) -> list[Choice]:
        choices = []
        while choice := self._via[node]:
            choices.append(choice)
            node = self._parents[node]
        return self._prefixes[node] + choices[::-1]

    def simulation_at(self, node: int) -> Simulation:
        sim = self.origin
        for choice in self.path(node):
            sim, _ = apply_choice(sim, choice)
        return sim


def _starts_request(step: CheckedStep) -> bool:
    started = (effect for _, effect in step.effects if type(effect) is StartTask)
    return any(
        effect.attempt == 1 and first_of(Chain, effect.args) is not None for effect in started
    )


def _has_own_timers(sim: Simulation, times: list[float], more_than: int) -> bool:
    """Return True if a machine of the user's has a timer or a noted time, among enough others."""
    timers = sim.timers()
    owners = (timer.owner for timer in timers if timer.owner)
    names = (owner.module if isinstance(owner, Task) else owner.place.flow for owner in owners)
    own = any(is_users(type(sim.plan.machines[name].machine)) for name in names)
    return (own or bool(times)) and len(timers) + len(times) > more_than


def _edge(source: int, target: int, sim: Simulation, step: CheckedStep) -> Edge:
    def used(state: Simulation) -> dict[tuple[str, FlowPath], tuple[float, ...]]:
        return {(run, frame.place): spent for run, _, frame, spent in limited_flows(state)}

    before, after, label = used(sim), used(step.after), step.choice.label
    counts = frozenset(key[1].flow for key in before if after.get(key, ()) > before[key])
    resets = frozenset(key[1].flow for key in before if key not in after)
    return Edge(source, target, label.startswith("the model"), counts, resets, label)


def spend(used: Used, choice: Choice) -> Used:
    match choice.cost:
        case Cost.MESSAGE:
            return used[0] + 1, used[1], used[2]
        case Cost.FAILURE:
            return used[0], used[1] + 1, used[2]
        case Cost.RESTART:
            return used[0], used[1], used[2] + 1
    return used


def goals_met(sim: Simulation) -> int:
    if sim.root.outcome:
        return ALL_GOALS
    flags = ALL_GOALS & ~NO_CALLS if sim.calls else ALL_GOALS
    for run in sim.runs.values():
        if run.life and run.life.down:
            continue
        for frame in run.frames:
            if frame.postponed:
                flags &= ~NONE_POSTPONED
        if not sim.member(inner := run.frames[-1]).rests_in(inner.state):
            flags &= ~AT_REST
    return flags


def place_of(sim: Simulation, frame: Frame) -> str:
    return f"{sim.member(frame).label}.{state_name(frame.state)}"
