"""The search: breadth first, so that the first trace to anything is a shortest one.

A situation that has been seen with no more messages, failures and restarts used up is not searched
again. Of each situation it keeps a number, the move that led there, and where it leads.
"""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from clickpen.testing.driver import count
from clickpen.testing.fingerprint import Copy
from clickpen.testing.judge import Fault, Judge
from clickpen.testing.moves import FAILURE, FREE, MESSAGE, RESTART, Move, Moves, delays, make
from clickpen.testing.world import World

Used: TypeAlias = tuple[int, int, int]  # messages, failures and restarts

# What is so in a situation. Each of the first three must be within reach from everywhere.
ANSWERED, UNPOSTPONED, SETTLED, STILL, WITHHELD = 1, 2, 4, 8, 16
FINE = ANSWERED | UNPOSTPONED | SETTLED

MAX_FINDINGS = 10


class Again(Exception):
    """An invariant has counted something new, so situations that were merged may differ."""


class Search:
    def __init__(self, judge: Judge, moves: Moves, start: World, used: Used) -> None:
        self.judge, self.moves, self.start = judge, moves, start
        self.found: dict[tuple[str, str], tuple[Fault, list[Move]]] = {}
        self.cut: str | None = None  # the bound that ended it early
        self.depth = 0
        self.flags = bytearray()
        self.sources, self.targets = array("I"), array("I")  # the moves that need no bad luck
        self._parents, self._via = array("I"), list[Move | None]()
        self._seen: dict[int, list[tuple[Used, int]]] = {}
        self._queue: deque[tuple[int, int, World, Used, list[Copy], list[Any]]] = deque()
        self._counted = len(judge.asked)
        self._visit(start, used, 0, None, 0)

    def run(self, progress: Callable[[Search], None]) -> None:
        scenario = self.judge.scenario
        while self._queue:
            node, depth, *situation = self._queue[0]
            if any(kind == "impure" for kind, _ in self.found) or len(self.found) >= MAX_FINDINGS:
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

    def key(self, world: World) -> int:
        asked = self.judge.asked
        if len(asked) > self._counted:
            raise Again
        counts = tuple([count(world, *each) for each in asked]) if asked else None
        return self.judge.prints.of(world, counts)

    def _visit(self, world: World, used: Used, parent: int, move: Move | None, depth: int) -> int:
        alike = self._seen.setdefault(self.key(world), [])
        for (messages, failures, restarts), node in alike:
            if messages <= used[0] and failures <= used[1] and restarts <= used[2]:
                return node
        alike.append((used, node := len(self.flags)))
        self.flags.append(condition(world))
        self._parents.append(parent)
        self._via.append(move)
        prints = self.judge.prints
        self._queue.append(
            (node, depth, world, used, prints.copies, kept_times(world, prints.holes))
        )
        return node

    def _expand(
        self, node: int, depth: int, world: World, used: Used, copies: list[Copy], times: list[Any]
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
                if fault and fault.kind == "impure":
                    return
                if fault or after.root.outcome:
                    self.flags[node] |= FINE * (move.uses <= MESSAGE)
                    continue
                target = self._visit(after, then, node, move, depth + 1)
                if move.uses <= MESSAGE and target != node:
                    self.sources.append(node)
                    self.targets.append(target)

    def outcomes(
        self, world: World, move: Move, copies: list[Copy], times: list[Any]
    ) -> Iterator[tuple[Move, World, Fault | None]]:
        """A move at once, and after each wait that could matter."""
        after, deeds, fault = self.judge.step(world, move, copies)
        yield move, after, fault
        for wait in delays(world, move, after, deeds, times):
            after, _, fault = self.judge.step(world, late := move._replace(wait=wait), copies)
            yield late, after, fault

    def path(self, node: int) -> list[Move]:
        moves = []
        while move := self._via[node]:
            moves.append(move)
            node = self._parents[node]
        return moves[::-1]

    def world_at(self, node: int) -> World:
        world = self.start
        for move in self.path(node):
            world, _ = make(world, move)
        return world


def spend(used: Used, move: Move) -> Used:
    if move.uses not in (MESSAGE, FAILURE, RESTART):
        return used
    kind = move.uses
    return used[0] + (kind == MESSAGE), used[1] + (kind == FAILURE), used[2] + (kind == RESTART)


def kept_times(world: World, holes: list[Any]) -> list[Any]:
    """The times to come that a machine has noted down, and may compare `now` with."""
    times = {hole for hole in holes if type(hole) is float and hole > world.now}
    return list(times - {each.due for each in world.timers()}) if times else []


def condition(world: World) -> int:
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
