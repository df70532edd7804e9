"""The breadth-first search, so that the first trace to a fault is a shortest one, and liveness.

A node is a simulation. One that was already seen with no more messages, failures and restarts used
is not searched again. An expanded node keeps only its flags, its edges and the choice before it.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeAlias

from clickpen.core.events import describe, state_name
from clickpen.core.snapshot import Frame
from clickpen.testing.explorer.checks import Fault, StepChecker
from clickpen.testing.explorer.choices import Choice, Choices, Cost, apply_choice, relevant_waits
from clickpen.testing.explorer.fingerprint import Copy
from clickpen.testing.explorer.outcomes import show
from clickpen.testing.explorer.scenario import bounds
from clickpen.testing.simulation import Simulation

Used: TypeAlias = tuple[int, int, int]  # messages, failures and restarts

# A node is IDLE if it has no free choice, and BOUNDED if `max_messages` ruled out a choice.
NO_CALLS, NONE_POSTPONED, AT_REST, IDLE, BOUNDED = 1, 2, 4, 8, 16
ALL_GOALS = NO_CALLS | NONE_POSTPONED | AT_REST

MAX_FINDINGS = 10
MAX_UNBOUNDED = 300  # nodes in one search that ignores `max_messages`


class NewQuery(Exception):
    """An invariant has read a new count. Merged nodes may differ in it, so the search restarts."""


class Search:
    def __init__(self, checker: StepChecker, choices: Choices, start: Simulation, used: Used):
        self.checker, self.choices, self.start = checker, choices, start
        self.found: dict[tuple[str, str], tuple[Fault, list[Choice]]] = {}
        self.cut: str | None = None  # the bound that ended the search early
        self.depth = 0
        self.flags = bytearray()
        self.sources, self.targets = array("I"), array("I")  # the edges that liveness may use
        self._parents, self._via = array("I"), list[Choice | None]()
        self._seen: dict[int, list[tuple[Used, int]]] = {}
        self._queue: deque[tuple[int, int, Simulation, Used, list[Copy], list[float]]] = deque()
        self._query_count = len(checker.queries)
        self._visit(start, used, 0, None, 0)

    def run(self, on_progress: Callable[["Search"], None]) -> None:
        scenario = self.checker.scenario
        while self._queue and not self.cut:
            if len(self.found) >= MAX_FINDINGS:
                self.cut = "findings"
            elif len(self.flags) >= scenario.max_states:
                self.cut = "max_states"
            elif self._queue[0][1] >= scenario.max_depth:
                self.cut = "max_depth"
            else:
                self._expand_next()
                on_progress(self)
        while self._queue:  # A node that was never expanded must not be reported as stuck.
            self.flags[self._queue.pop()[0]] |= ALL_GOALS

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
            for choice, after, fault in self.successors(sim, base, copies, times):
                if fault and fault[:2] not in self.found:
                    self.found[fault.kind, fault.where] = fault, [*self.path(node), choice]
                if fault and fault.kind == "impure":  # No node can be trusted after that.
                    self.cut = "findings"
                    return
                if not (fault or after.root.outcome):
                    target = self._visit(after, spent, node, choice, depth + 1)
                    if choice.cost <= Cost.MESSAGE and target != node:
                        self.sources.append(node)
                        self.targets.append(target)
                elif choice.cost <= Cost.MESSAGE:
                    self.flags[node] |= ALL_GOALS

    def successors(
        self, sim: Simulation, choice: Choice, copies: list[Copy], times: list[float]
    ) -> Iterator[tuple[Choice, Simulation, Fault | None]]:
        """Apply a choice at once, and after each wait that could matter."""
        after, run_effects, fault = self.checker.step(sim, choice, copies)
        yield choice, after, fault
        if choice.due is None and choice.cost not in (Cost.RESTART, Cost.STOP):
            for wait in relevant_waits(sim, after, run_effects, times):
                after, _, fault = self.checker.step(sim, late := choice._replace(wait=wait), copies)
                yield late, after, fault

    def _visit(
        self, sim: Simulation, used: Used, parent: int, choice: Choice | None, depth: int
    ) -> int:
        visits = self._seen.setdefault(self.key(sim), [])
        for (messages, failures, restarts), node in visits:
            if messages <= used[0] and failures <= used[1] and restarts <= used[2]:
                return node
        visits.append((used, node := len(self.flags)))
        self.flags.append(_goals_met(sim))
        self._parents.append(parent)
        self._via.append(choice)
        hasher = self.checker.hasher
        if choice and (calls := hasher.forgotten_calls(sim)):
            why = f"{_place(sim, sim.root.frames[-1])} has forgotten its caller"
            fault = Fault("unanswered", "", f"the call {show(calls[0])} is never answered: {why}")
            self.found.setdefault(fault[:2], (fault, self.path(node)))
            self.flags[node] = ALL_GOALS
        else:
            self._queue.append((node, depth, sim, used, hasher.copies, self.stored_times(sim)))
        return node

    def key(self, sim: Simulation) -> int:
        queries = self.checker.queries
        if len(queries) > self._query_count:
            raise NewQuery
        counts = tuple([sim.count(*query) for query in queries]) if queries else None
        return self.checker.hasher.fingerprint(sim, counts)

    def stored_times(self, sim: Simulation) -> list[float]:
        """After `key`, return the future times that a machine holds and may compare with `now`."""
        times = {t for t in self.checker.hasher.holes if type(t) is float and t > sim.now}
        return list(times - {timer.due for timer in sim.timers()}) if times else []

    def path(self, node: int) -> list[Choice]:
        choices = []
        while choice := self._via[node]:
            choices.append(choice)
            node = self._parents[node]
        return choices[::-1]

    def simulation_at(self, node: int) -> Simulation:
        sim = self.start
        for choice in self.path(node):
            sim, _ = apply_choice(sim, choice)
        return sim


def spend(used: Used, choice: Choice) -> Used:
    match choice.cost:
        case Cost.MESSAGE:
            return used[0] + 1, used[1], used[2]
        case Cost.FAILURE:
            return used[0], used[1] + 1, used[2]
        case Cost.RESTART:
            return used[0], used[1], used[2] + 1
    return used


def _goals_met(sim: Simulation) -> int:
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


class Liveness:
    """Checks that every node can reach each of `ALL_GOALS` without a failure, restart or stop.

    Where `max_messages` was in the way, a short search ignores it, so that the bound is never
    reported as a bug. `undecided` counts the nodes for which that search was too short.
    """

    def __init__(self, search: Search) -> None:
        self._search, self._flags, self.undecided = search, search.flags, 0
        self._reachable: dict[int, int] = {}  # goals, by fingerprint
        self._predecessors: list[list[int]] = [[] for _ in search.flags]
        for source, target in zip(search.sources, search.targets, strict=True):
            self._predecessors[target].append(source)

    def faults(self) -> Iterator[tuple[Fault, list[Choice]]]:
        flags, search = self._flags, self._search
        self._propagate(list(range(len(flags))))
        for node in reversed(range(len(flags))):
            if flags[node] & BOUNDED and (goals := flags[node] & ALL_GOALS) != ALL_GOALS:
                flags[node] |= self._search_unbounded(search.simulation_at(node), goals)
                self._propagate([node])
        for expected, mask in ((0, NO_CALLS), (NO_CALLS, NO_CALLS | NONE_POSTPONED)):
            if (bad := self._first_node(mask, expected)) is not None:
                yield _waiting_fault(search.simulation_at(bad), bool(expected)), search.path(bad)
        stuck = self._first_node(AT_REST | IDLE, IDLE)
        if (bad := self._first_node(AT_REST, 0) if stuck is None else stuck) is not None:
            scenario, sim = search.checker.scenario, search.simulation_at(bad)
            tried = [*(scenario.casts or ()), *(scenario.calls or ())]
            yield _no_end_fault(sim, stuck is not None, tried), search.path(bad)

    def _first_node(self, mask: int, expected: int) -> int | None:
        return next((n for n, flags in enumerate(self._flags) if flags & mask == expected), None)

    def _propagate(self, pending: list[int]) -> None:
        """Copy the goals of these nodes to every node that leads to them."""
        flags = self._flags
        while pending:
            goals = flags[node := pending.pop()] & ALL_GOALS
            for source in self._predecessors[node]:
                if goals & ~flags[source]:
                    flags[source] |= goals
                    pending.append(source)

    def _search_unbounded(self, start: Simulation, goals: int) -> int:
        """Return the goals reachable without `max_messages`, skipping postponed messages."""
        search = self._search
        if (start_key := search.key(start)) in self._reachable:
            return self._reachable[start_key]
        seen, queue = {start_key}, deque([(start, search.stored_times(start))])
        states, moved = _states(start), False
        while queue and goals != ALL_GOALS and len(seen) < MAX_UNBOUNDED:
            sim, times = queue.popleft()
            postponed = len(sim.postponed())
            for choice in (c for c in search.choices.of(sim) if c.cost <= Cost.MESSAGE):
                for _, after, fault in search.successors(sim, choice, [], times):
                    after.calls = {id: m for id, m in after.calls.items() if id in start.calls}
                    goals |= ALL_GOALS if fault else _goals_met(after)
                    moved = moved or _states(after) != states
                    useless = choice.cost == Cost.MESSAGE and len(after.postponed()) > postponed
                    if not (useless or fault or (key := search.key(after)) in seen):
                        seen.add(key)
                        queue.append((after, search.stored_times(after)))
        if queue and goals != ALL_GOALS and moved:  # If no state changed, only the data is growing.
            self.undecided += 1
            goals = ALL_GOALS
        self._reachable[start_key] = goals
        return goals


def _states(sim: Simulation) -> list[object]:
    return [frame.state for run in sim.runs.values() for frame in run.frames]


def _place(sim: Simulation, frame: Frame) -> str:
    return f"{sim.member(frame).label}.{state_name(frame.state)}"


def _waiting_fault(sim: Simulation, answered: bool) -> Fault:
    frames = [frame for run in sim.runs.values() for frame in run.frames]
    where = next((_place(sim, frame) for frame in frames if frame.postponed), None)
    if answered:
        event = describe(sim.postponed()[0])
        return Fault("postponed", "", f"{where} postpones {event}, and it is never handled")
    calls = " or ".join(dict.fromkeys(map(show, sim.calls.values())))
    why = f"{where} has postponed it" if where else f"the machine is in {_place(sim, frames[-1])}"
    return Fault("unanswered", "", f"the call {calls} is never answered: {why}")


def _no_end_fault(sim: Simulation, idle: bool, tried: list[object]) -> Fault:
    frames = [run.frames[-1] for run in sim.runs.values()]
    where = _place(sim, [f for f in frames if not sim.member(f).rests_in(f.state)][-1])
    advice = f"If it may stay there, declare rests = [{where.partition('.')[2]!r}]"
    if tried:
        listed = ", ".join(map(show, tried[:6])) + (", ..." if len(tried) > 6 else "")
        advice += f". If it needs other messages than {listed}, give casts= or calls="
    if idle:
        what = "has no task or timer, and no message leads to an end"
        return Fault("stuck", "", f"{where} {what}. {advice}")
    return Fault("endless", "", f"from {where} the run goes on, but can reach no end. {advice}")
