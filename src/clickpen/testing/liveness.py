"""What is wrong only for good: a call, a postponed event or a run that nothing can bring to an end.

From each situation there must be a way, without a failure, restart or stop, to one with no call
waiting, to one with nothing postponed, and to an end or a rest. Where the bound on messages was in
the way, it is lifted for a short search, so that the bound itself is never taken for a bug.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from clickpen.core.events import describe, state_name
from clickpen.testing.driver import Situation
from clickpen.testing.judge import Fault
from clickpen.testing.moves import MESSAGE, Move
from clickpen.testing.outcomes import show
from clickpen.testing.search import (
    ANSWERED,
    FINE,
    SETTLED,
    STILL,
    UNPOSTPONED,
    WITHHELD,
    Search,
    condition,
    kept_times,
)
from clickpen.testing.world import World

MAX_RESCUE = 300  # situations in one search for a way out


class Liveness:
    """`undecided` counts the situations whose search for a way out was cut short."""

    def __init__(self, search: Search) -> None:
        self._search, self._flags, self.undecided = search, search.flags, 0
        self._known: dict[int, int] = {}  # what is within reach, by fingerprint
        self._sources: list[list[int]] = [[] for _ in search.flags]
        for source, target in zip(search.sources, search.targets, strict=True):
            self._sources[target].append(source)

    def faults(self) -> Iterator[tuple[Fault, list[Move]]]:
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
            yield _unsettled(search.world_at(bad), stuck is not None), search.path(bad)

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

    def _rescue(self, start: World, reached: int) -> int:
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


def _states(world: World) -> list[object]:
    return [frame.state for run in world.runs.values() for frame in run.frames]


def _places(world: World) -> list[tuple[str, bool, bool]]:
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


def _waiting(world: World, answered: bool) -> Fault:
    places = _places(world)
    where = next((place for place, postponed, _ in places if postponed), None)
    if answered:
        event = describe(Situation(world).postponed[0])
        return Fault("postponed", "", f"{where} postpones {event}, and it is never handled")
    asked = " or ".join(dict.fromkeys(map(show, world.calls.values())))
    why = f"{where} has postponed it" if where else f"the machine is in {places[-1][0]}"
    return Fault("unanswered", "", f"the call {asked} is never answered: {why}")


def _unsettled(world: World, still: bool) -> Fault:
    where = [place for place, _, unsettled in _places(world) if unsettled][-1]
    advice = f"If it may stay there, declare rests = [{where.partition('.')[2]!r}]"
    if still:
        what = "has no task or timer, and no message leads to an end"
        return Fault("stuck", "", f"{where} {what}. {advice}")
    return Fault("endless", "", f"from {where} the run goes on, but can reach no end. {advice}")
