"""The search: breadth first, so that the first trace to anything is a shortest one.

A situation that has been seen with no more messages, failures and restarts used up is not searched
again. Of each situation it keeps a number, the move that led there, and where it leads.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from clickpen.core.events import describe, state_name
from clickpen.testing.driver import Situation, count
from clickpen.testing.explorer.checks import Fault, Judge
from clickpen.testing.explorer.fingerprint import Copy
from clickpen.testing.explorer.moves import (
    FAILURE,
    FREE,
    MESSAGE,
    RESTART,
    Choice,
    Moves,
    apply_choice,
    delays,
)
from clickpen.testing.explorer.outcomes import show
from clickpen.testing.simulation import Simulation

Used: TypeAlias = tuple[int, int, int]  # messages, failures and restarts

# What is so in a situation. Each of the first three must be within reach from everywhere.
ANSWERED, UNPOSTPONED, SETTLED, STILL, WITHHELD = 1, 2, 4, 8, 16
FINE = ANSWERED | UNPOSTPONED | SETTLED

MAX_FINDINGS = 10


class Again(Exception):
    """An invariant has counted something new, so situations that were merged may differ."""


class Search:
    def __init__(self, judge: Judge, moves: Moves, start: Simulation, used: Used) -> None:
        self.judge, self.moves, self.start = judge, moves, start
        self.found: dict[tuple[str, str], tuple[Fault, list[Choice]]] = {}
        self.cut: str | None = None  # the bound that ended it early
        self.depth = 0
        self.flags = bytearray()
        self.sources, self.targets = array("I"), array("I")  # the moves that need no bad luck
        self._parents, self._via = array("I"), list[Choice | None]()
        self._seen: dict[int, list[tuple[Used, int]]] = {}
        self._queue: deque[tuple[int, int, Simulation, Used, list[Copy], list[Any]]] = deque()
        self._counted = len(judge.asked)
        self._visit(start, used, 0, None, 0)

    def run(self, progress: Callable[[Search], None]) -> None:
        scenario = self.judge.scenario
        while self._queue and not self.cut:
            node, depth, *situation = self._queue[0]
            if len(self.found) >= MAX_FINDINGS:
                self.cut = "findings"
            elif len(self.flags) >= scenario.max_states:
                self.cut = "max_states"
            elif depth >= scenario.max_depth:
                self.cut = "max_depth"
            if self.cut:
                break
            self.depth = depth + 1
            self._queue.popleft()
            self._expand(node, depth, *situation)  # type: ignore[arg-type]
            progress(self)
        while self._queue:  # nothing is known against them
            self.flags[self._queue.pop()[0]] |= FINE

    def key(self, world: Simulation) -> int:
        asked = self.judge.asked
        if len(asked) > self._counted:
            raise Again
        counts = tuple([count(world, *each) for each in asked]) if asked else None
        return self.judge.prints.of(world, counts)

    def _visit(
        self, world: Simulation, used: Used, parent: int, move: Choice | None, depth: int
    ) -> int:
        alike = self._seen.setdefault(self.key(world), [])
        for (messages, failures, restarts), node in alike:
            if messages <= used[0] and failures <= used[1] and restarts <= used[2]:
                return node
        alike.append((used, node := len(self.flags)))
        self.flags.append(condition(world))
        self._parents.append(parent)
        self._via.append(move)
        prints = self.judge.prints
        if move and (lost := prints.forgotten(world)):
            frame = world.root.frames[-1]
            where = f"{world.member(frame).label}.{state_name(frame.state)}"
            what = f"the call {show(lost[0])} is never answered: {where} has forgotten its caller"
            fault = Fault("unanswered", "", what)
            self.found.setdefault(fault[:2], (fault, self.path(node)))
            self.flags[node] = FINE
            return node
        self._queue.append(
            (node, depth, world, used, prints.copies, kept_times(world, prints.holes))
        )
        return node

    def _expand(
        self,
        node: int,
        depth: int,
        world: Simulation,
        used: Used,
        copies: list[Copy],
        times: list[Any],
    ) -> None:
        scenario, moves = self.judge.scenario, self.moves.of(world)
        limits = scenario.max_messages, scenario.max_failures, scenario.max_restarts
        if not any(move.uses == FREE for move in moves):
            self.flags[node] |= STILL
        for first in moves:
            then = spend(used, first)
            if then is not used and then[first.uses - 1] > limits[first.uses - 1]:
                self.flags[node] |= WITHHELD * (first.uses == MESSAGE)
                continue
            for move, after, fault in self.outcomes(world, first, copies, times):
                if fault and fault[:2] not in self.found:
                    self.found[fault.kind, fault.where] = fault, [*self.path(node), move]
                if fault and fault.kind == "impure":  # so no situation can be trusted any more
                    self.cut = "findings"
                    return
                if fault or after.root.outcome:
                    self.flags[node] |= FINE * (move.uses <= MESSAGE)
                    continue
                target = self._visit(after, then, node, move, depth + 1)
                if move.uses <= MESSAGE and target != node:
                    self.sources.append(node)
                    self.targets.append(target)

    def outcomes(
        self, world: Simulation, move: Choice, copies: list[Copy], times: list[Any]
    ) -> Iterator[tuple[Choice, Simulation, Fault | None]]:
        """A move at once, and after each wait that could matter."""
        after, run_effects, fault = self.judge.step(world, move, copies)
        yield move, after, fault
        for wait in delays(world, move, after, run_effects, times):
            after, _, fault = self.judge.step(world, late := move._replace(wait=wait), copies)
            yield late, after, fault

    def path(self, node: int) -> list[Choice]:
        moves = []
        while move := self._via[node]:
            moves.append(move)
            node = self._parents[node]
        return moves[::-1]

    def world_at(self, node: int) -> Simulation:
        world = self.start
        for move in self.path(node):
            world, _ = apply_choice(world, move)
        return world


def spend(used: Used, move: Choice) -> Used:
    if move.uses not in (MESSAGE, FAILURE, RESTART):
        return used
    kind = move.uses
    return used[0] + (kind == MESSAGE), used[1] + (kind == FAILURE), used[2] + (kind == RESTART)


def kept_times(world: Simulation, holes: list[Any]) -> list[Any]:
    """The times to come that a machine has noted down, and may compare `now` with."""
    times = {hole for hole in holes if type(hole) is float and hole > world.now}
    return list(times - {each.due for each in world.timers()}) if times else []


def condition(world: Simulation) -> int:
    if world.root.outcome:
        return FINE
    flags = UNPOSTPONED | SETTLED | (0 if world.calls else ANSWERED)
    for run in world.runs.values():
        if run.life and run.life.down:
            continue
        for frame in run.frames:
            if frame.postponed:
                flags &= ~UNPOSTPONED
        if not world.member(inner := run.frames[-1]).rests_in(inner.state):
            flags &= ~SETTLED
    return flags


# MERGED: What is wrong only for good: a call, a postponed event or a run that nothing can bring to an end.
# MERGED:
# MERGED: From each situation there must be a way, without a failure, restart or stop, to one with no call
# MERGED: waiting, to one with nothing postponed, and to an end or a rest. Where the bound on messages was in
# MERGED: the way, it is lifted for a short search, so that the bound itself is never taken for a bug.


MAX_RESCUE = 300  # situations in one search for a way out


class Liveness:
    """`undecided` counts the situations whose search for a way out was cut short."""

    def __init__(self, search: Search) -> None:
        self._search, self._flags, self.undecided = search, search.flags, 0
        self._known: dict[int, int] = {}  # what is within reach, by fingerprint
        self._sources: list[list[int]] = [[] for _ in search.flags]
        for source, target in zip(search.sources, search.targets, strict=True):
            self._sources[target].append(source)

    def faults(self) -> Iterator[tuple[Fault, list[Choice]]]:
        flags, search = self._flags, self._search
        self._spread(list(range(len(flags))))
        for node in reversed(range(len(flags))):
            if flags[node] & WITHHELD and flags[node] & FINE != FINE:
                flags[node] |= self._rescue(search.world_at(node), flags[node] & FINE)
                self._spread([node])
        for wanted, mask in ((0, ANSWERED), (ANSWERED, ANSWERED | UNPOSTPONED)):
            if (bad := self._first(mask, wanted)) is not None:
                yield _waiting(search.world_at(bad), bool(wanted)), search.path(bad)
        stuck = self._first(SETTLED | STILL, STILL)
        if (bad := self._first(SETTLED, 0) if stuck is None else stuck) is not None:
            scenario, world = search.judge.scenario, search.world_at(bad)
            tried = [*(scenario.casts or ()), *(scenario.calls or ())]
            yield _unsettled(world, stuck is not None, tried), search.path(bad)

    def _first(self, mask: int, wanted: int) -> int | None:
        return next((n for n, flags in enumerate(self._flags) if flags & mask == wanted), None)

    def _spread(self, pending: list[int]) -> None:
        flags = self._flags
        while pending:
            good = flags[node := pending.pop()] & FINE
            for source in self._sources[node]:
                if good & ~flags[source]:
                    flags[source] |= good
                    pending.append(source)

    def _rescue(self, start: Simulation, reached: int) -> int:
        """What is within reach with any number of messages, less those that only have to wait."""
        search, prints = self._search, self._search.judge.prints
        if (first := search.key(start)) in self._known:
            return self._known[first]
        seen, queue = {first}, deque([(start, kept_times(start, prints.holes))])
        states, moved = _states(start), False
        while queue and reached != FINE and len(seen) < MAX_RESCUE:
            world, times = queue.popleft()
            waiting = len(Situation(world).postponed)
            for move in (move for move in search.moves.of(world) if move.uses <= MESSAGE):
                for _, after, fault in search.outcomes(world, move, [], times):
                    after.calls = {id: m for id, m in after.calls.items() if id in start.calls}
                    reached |= FINE if fault else condition(after)
                    moved = moved or _states(after) != states
                    idle = move.uses == MESSAGE and len(Situation(after).postponed) > waiting
                    if not (idle or fault or (key := search.key(after)) in seen):
                        seen.add(key)
                        queue.append((after, kept_times(after, prints.holes)))
        if queue and reached != FINE and moved:  # else its data grows, but it gets nowhere
            self.undecided += 1
            reached = FINE
        self._known[first] = reached
        return reached


def _states(world: Simulation) -> list[object]:
    return [frame.state for run in world.runs.values() for frame in run.frames]


def _places(world: Simulation) -> list[tuple[str, bool, bool]]:
    """Each flow's state, whether it has postponed anything, and whether it should go on."""
    return [
        (
            f"{(member := world.member(frame)).label}.{state_name(frame.state)}",
            bool(frame.postponed),
            frame is run.frames[-1] and not member.rests_in(frame.state),
        )
        for run in world.runs.values()
        for frame in run.frames
    ]


def _waiting(world: Simulation, answered: bool) -> Fault:
    places = _places(world)
    where = next((place for place, postponed, _ in places if postponed), None)
    if answered:
        event = describe(Situation(world).postponed[0])
        return Fault("postponed", "", f"{where} postpones {event}, and it is never handled")
    asked = " or ".join(dict.fromkeys(map(show, world.calls.values())))
    why = f"{where} has postponed it" if where else f"the machine is in {places[-1][0]}"
    return Fault("unanswered", "", f"the call {asked} is never answered: {why}")


def _unsettled(world: Simulation, still: bool, tried: list[object]) -> Fault:
    where = [place for place, _, unsettled in _places(world) if unsettled][-1]
    advice = f"If it may stay there, declare rests = [{where.partition('.')[2]!r}]"
    if tried:
        listed = ", ".join(map(show, tried[:6])) + ", ..." * (len(tried) > 6)
        advice += f". If it needs other messages than {listed}, give casts= or calls="
    if still:
        what = "has no task or timer, and no message leads to an end"
        return Fault("stuck", "", f"{where} {what}. {advice}")
    return Fault("endless", "", f"from {where} the run goes on, but can reach no end. {advice}")
