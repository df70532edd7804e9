"""The liveness checks, which look at the graph that a search has built."""

from collections import deque
from collections.abc import Iterator

from clickpen.core.events import describe
from clickpen.testing.explorer.checks import Fault
from clickpen.testing.explorer.choices import Cost
from clickpen.testing.explorer.search import (
    ALL_GOALS,
    AT_REST,
    BOUNDED,
    IDLE,
    NO_CALLS,
    NONE_POSTPONED,
    Search,
    goals_met,
    place_of,
)
from clickpen.testing.explorer.termination import endless_edge
from clickpen.testing.explorer.wording import show
from clickpen.testing.simulation import Simulation

MAX_UNBOUNDED = 300  # nodes in one search that ignores `max_messages`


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

    def faults(self) -> Iterator[tuple[Fault, int]]:
        """Yield each fault with its node."""
        flags, search = self._flags, self._search
        self._propagate(list(range(len(flags))))
        for node in reversed(range(len(flags))):
            if flags[node] & BOUNDED and (goals := flags[node] & ALL_GOALS) != ALL_GOALS:
                flags[node] |= self._search_unbounded(search.simulation_at(node), goals)
                self._propagate([node])
        for expected, mask in ((0, NO_CALLS), (NO_CALLS, NO_CALLS | NONE_POSTPONED)):
            if (bad := self._first_node(mask, expected)) is not None:
                yield _waiting_fault(search.simulation_at(bad), bool(expected)), bad
        stuck = self._first_node(AT_REST | IDLE, IDLE)
        if (bad := self._first_node(AT_REST, 0) if stuck is None else stuck) is not None:
            scenario, sim = search.checker.scenario, search.simulation_at(bad)
            tried = [*(scenario.casts or ()), *(scenario.calls or ())]
            yield _no_end_fault(sim, stuck is not None, tried), bad
        elif edge := endless_edge(search.free_edges):
            sim = search.simulation_at(edge.source)
            where = place_of(sim, sim.root.frames[-1])
            why = f"from {where}, {edge.label} again and again, and no limit stops it"
            yield (
                Fault("endless", "model", f"the model can keep the run going for ever: {why}"),
                edge.source,
            )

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
                for _, after, _, fault, *_ in search.successors(sim, choice, [], times):
                    after.calls = {id: m for id, m in after.calls.items() if id in start.calls}
                    goals |= ALL_GOALS if fault else goals_met(after)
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


def _waiting_fault(sim: Simulation, answered: bool) -> Fault:
    frames = [frame for run in sim.runs.values() for frame in run.frames]
    where = next((place_of(sim, frame) for frame in frames if frame.postponed), None)
    if answered:
        event = describe(sim.postponed()[0])
        return Fault("postponed", "", f"{where} postpones {event}, and it is never handled")
    calls = " or ".join(dict.fromkeys(map(show, sim.calls.values())))
    why = f"{where} has postponed it" if where else f"the machine is in {place_of(sim, frames[-1])}"
    return Fault("unanswered", "", f"the call {calls} is never answered: {why}")


def _no_end_fault(sim: Simulation, idle: bool, tried: list[object]) -> Fault:
    frames = [run.frames[-1] for run in sim.runs.values()]
    where = place_of(sim, [f for f in frames if not sim.member(f).rests_in(f.state)][-1])
    advice = f"If it may stay there, declare rests = [{where.partition('.')[2]!r}]"
    if tried:
        listed = ", ".join(map(show, tried[:6])) + (", ..." if len(tried) > 6 else "")
        advice += f". If it needs other messages than {listed}, give casts= or calls="
    if idle:
        what = "has no task or timer, and no message leads to an end"
        return Fault("stuck", "", f"{where} {what}. {advice}")
    return Fault("endless", "", f"from {where} the run goes on, but can reach no end. {advice}")
