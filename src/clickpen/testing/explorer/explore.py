"""`explore`: follow any given steps, search everything from there, then walk further at random."""

from __future__ import annotations

import gc
import random
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from clickpen.core.machine import AnyMachine
from clickpen.testing.driver import check_name
from clickpen.testing.explorer.checks import Fault, Judge
from clickpen.testing.explorer.fingerprint import EPOCH
from clickpen.testing.explorer.moves import (
    FAILURE,
    FREE,
    MESSAGE,
    RESTART,
    RETRIED,
    STOP,
    Choice,
    Moves,
    apply_choice,
    by_words,
    latest,
)
from clickpen.testing.explorer.report import (
    Finding,
    Happening,
    Report,
    bounds,
    consequences,
    counted,
)
from clickpen.testing.explorer.scenario import SAMPLE, Scenario
from clickpen.testing.explorer.search import Again, Liveness, Search, Used, spend
from clickpen.testing.simulation import Simulation, genesis

WALK = 100  # steps
DEEP = 4  # replies to one question that may call tools, in a walk
QUIET = 3.0  # seconds between two lines of progress

_ODDS = {FREE: 10, MESSAGE: 3, FAILURE: 1, RETRIED: 4, RESTART: 0.7, STOP: 0.05}
_WAIT = re.compile(r"wait ([0-9.]+) s")


def explore(
    machine: AnyMachine | Scenario,
    input: Any = SAMPLE,
    *,
    replay: Sequence[str] = (),
    **options: Any,
) -> Report:
    """Run a machine through every ordering of what can happen to it. No task really runs.

    Args:
        machine: Or a `Scenario`, whose fields the other arguments replace.
        replay: The steps of a finding. They are followed as far as they can still happen, and the
            search begins there.
        options: The fields of `Scenario`.
    """
    if isinstance(replay, str):
        raise TypeError("replay is a list of steps, as a finding prints it")
    options |= {} if input is SAMPLE else {"input": input}
    if isinstance(machine, Scenario):
        return Explorer(replace(machine, **options)).report(replay)
    return Explorer(Scenario(machine, **options)).report(replay)


class Explorer:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.judge, self.deep = scenario, Judge(scenario), Moves(scenario, DEEP)
        parts = scenario.machine, scenario.input, scenario.context
        self.origin, first = genesis(*parts, EPOCH, scenario.max_restarts > 0)
        self.begin = Choice("the run starts", first)
        for name in scenario.outcomes:
            check_name(self.origin, name.rpartition(".")[2])
        self._findings: dict[tuple[str, str], Finding] = {}
        self._spoke = time.monotonic()

    def report(self, replay: Sequence[str]) -> Report:
        world, moves, fault, followed = self.follow(replay)
        notes, search, undecided = [], None, 0
        if fault:
            self._add(fault, moves, True)
        else:
            if followed < len(replay):
                notes.append(f"The step {replay[followed]!r} can no longer happen there.")
            search, undecided = self._search(world, moves)
        walks = 0
        while walks < self.scenario.walks and not self._findings:
            self._walk(world, moves, random.Random(f"{self.scenario.seed} {walks}"))
            walks += 1
        cut = search.cut if search else "findings"
        states, edges = len(search.flags) if search else 0, self.judge.coverage.edges
        whole = not (replay or cut == "findings")
        untaken = [edge for edge, taken in edges(self.scenario.machine).items() if not taken]
        notes += self._verdict(search, bool(replay), undecided, walks)
        findings = sorted(self._findings.values(), key=lambda each: len(each.trace))
        summary = "\n".join(notes)
        return Report(
            tuple(findings), cut, states, self.judge.steps, tuple(untaken * whole), summary
        )

    def _search(self, world: Simulation, before: list[Choice]) -> tuple[Search, int]:
        used: Used = (0, 0, 0)
        for move in before:
            used = spend(used, move)
        while True:
            try:
                search = Search(self.judge, Moves(self.scenario, 1), world, used)
                with _seldom_collecting():
                    search.run(self._progress)
                liveness = Liveness(search)
                lasting = [] if search.cut == "findings" else list(liveness.faults())
            except Again:
                continue
            for fault, moves in (*search.found.values(), *lasting):
                if fault.kind not in self.scenario.ignore:
                    self._add(fault, before + moves, True)
            return search, liveness.undecided

    def _progress(self, search: Search) -> None:
        if time.monotonic() - self._spoke > QUIET:
            self._spoke, limit = time.monotonic(), self.scenario.max_states
            done = f"{len(search.flags):,} of at most {limit:,} situations"
            found = counted(len(search.found), "finding")
            print(f"exploring: {done}, {search.depth} steps deep, {found}", file=sys.stderr)

    def _step(self, world: Simulation, move: Choice) -> tuple[Simulation, Fault | None]:
        self.judge.prints.of(world)
        after, _, fault = self.judge.step(world, move, self.judge.prints.copies)
        return after, fault

    def follow(self, steps: Sequence[str]) -> tuple[Simulation, list[Choice], Fault | None, int]:
        """The world after these steps, their moves, any fault, and how many were followed."""
        world, fault = self._step(self.origin, self.begin)
        moves, wait = [self.begin], 0.0
        for followed, words in enumerate(steps):
            if waiting := _WAIT.fullmatch(words):
                wait = max(0, min(float(waiting[1]), latest(world)))
                continue
            if fault or (move := by_words(self.deep.of(world)).get(words)) is None:
                return world, moves, fault, followed
            moves.append(move._replace(wait=wait))
            (world, fault), wait = self._step(world, moves[-1]), 0.0
        return world, moves, fault, len(steps)

    def wander(
        self, world: Simulation, dice: random.Random, length: int = WALK
    ) -> tuple[list[Choice], Fault | None]:
        """A walk that heeds no bound but those of zero, and lets time pass as it likes."""
        moves: list[Choice] = []
        scenario = self.scenario
        limits = scenario.max_messages, scenario.max_failures, scenario.max_restarts
        never = {kind for kind, limit in enumerate(limits, MESSAGE) if not limit}
        while len(moves) < length:
            choices = self.deep.of(world)
            if not (kinds := sorted({move.uses for move in choices} - never)):
                break
            (kind,) = dice.choices(kinds, [_ODDS[each] for each in kinds])
            move = dice.choice([move for move in choices if move.uses == kind])
            if move.due is None and not world.post and dice.random() < 0.2:
                wait = min(latest(world) * dice.random(), 10 ** dice.uniform(0, 6))
                move = move._replace(wait=max(0, int(wait * 100) / 100))
            moves.append(move)
            world, fault = self._step(world, move)
            if fault:
                return moves, fault
        return moves, None

    def _walk(self, world: Simulation, before: list[Choice], dice: random.Random) -> None:
        moves, fault = self.wander(world, dice)
        if fault is None:
            return
        moves = before + moves
        steps = self._retell(moves)[1]
        for size in (4, 2, 1, 1) if fault.kind != "impure" else ():  # leave out what is not needed
            for at in reversed(range(len(steps))):
                _, fewer, same, _ = self.follow(shorter := steps[:at] + steps[at + size :])
                if same and same[:2] == fault[:2]:
                    steps, moves, fault = shorter, fewer, same
        self._add(fault, moves, False)

    def _retell(self, moves: list[Choice]) -> tuple[list[Happening], list[str]]:
        world, trace, steps = self.origin, [], []
        for move in moves:
            choices = {} if move is self.begin else by_words(self.deep.of(world))
            alike = (words for words, each in choices.items() if _is_like(each, move))
            words = next(alike, move.words)
            after, run_effects = apply_choice(world, move)
            trace.append(
                Happening(after.now - EPOCH, words, consequences(world, after, run_effects))
            )
            steps += [f"wait {move.wait:.4f} s"] * bool(move.wait) + [words]
            world = after
        return trace, steps[1:]

    def _add(self, fault: Fault, moves: list[Choice], shortest: bool) -> None:
        trace, steps = self._retell(moves)
        finding = Finding(fault.kind, fault.what, tuple(trace), tuple(steps), shortest)
        self._findings.setdefault((fault.kind, fault.where), finding)

    def _verdict(
        self, search: Search | None, replay: bool, undecided: int, walks: int
    ) -> list[str]:
        found = counted(len(self._findings), "finding") if self._findings else "Nothing found"
        if search is None or search.cut == "findings":
            return [f"{found}. The search stopped there."]
        scenario, since = self.scenario, " after the given steps" * replay
        size = f"{counted(len(search.flags), 'situation')}, {counted(self.judge.steps, 'step')}"
        if search.cut:
            bound = f"{search.cut}={getattr(scenario, search.cut):,}"
            depth = counted(max(0, search.depth - 1), "step")
            lines = [
                f"{found}, but the search is NOT complete: {bound} cut it ({size}).",
                f"It tried every ordering of up to {depth}{since}, with up to {bounds(scenario)}.",
            ]
        else:
            every = f"every ordering{since} with up to {bounds(scenario)}"
            lines = [f"{found}. The search is complete: {every} ({size})."]
        if undecided:
            lines.append(f"For {counted(undecided, 'situation')}, a way to an end was not decided.")
        if walks:
            lines.append(
                f"{counted(walks, 'random walk')} went beyond that (seed={scenario.seed})."
            )
        return lines


def _is_like(one: Choice, other: Choice) -> bool:
    """Whether they are the same move of one world, though each was made anew."""
    if one.words != other.words or one.envelope is None or other.envelope is None:
        return one.words == other.words
    ids = [(run, getattr(signal, "id", 0)) for run, signal in (one.envelope, other.envelope)]
    values = [repr(signal) for _, signal in (one.envelope, other.envelope)]
    return ids[0] == ids[1] and values[0] == values[1]


@contextmanager
def _seldom_collecting() -> Iterator[None]:
    """A search keeps much and makes few cycles, so looking for those took a third of its time."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 100_000))
    try:
        yield
    finally:
        gc.set_threshold(*usual)
