"""`explore` follows any given steps, searches every ordering from there, then walks at random."""

from __future__ import annotations

import gc
import random
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from typing import Any

from clickpen.core.machine import AnyMachine
from clickpen.core.signals import Begin
from clickpen.flows.task_kinds import check_task_name
from clickpen.testing.coverage import untaken_edges
from clickpen.testing.explorer.checks import Fault, StepChecker
from clickpen.testing.explorer.choices import Choice, Choices, Cost, apply_choice, max_wait
from clickpen.testing.explorer.fingerprint import EPOCH
from clickpen.testing.explorer.report import Finding, Report, TraceEntry, consequences, plural
from clickpen.testing.explorer.scenario import SAMPLE, Scenario, bounds
from clickpen.testing.explorer.search import Liveness, NewQuery, Search, spend
from clickpen.testing.simulation import ROOT, Simulation, new_simulation

WALK_STEPS = 100
WALK_TOOL_ROUNDS = 4  # In a walk, this many replies to one question may call tools.
PROGRESS_SECONDS = 3.0

_WEIGHTS = dict(zip(Cost, (10, 3, 1, 0.7, 0.05, 4), strict=True))  # for a walk's choices
_WAIT = re.compile(r"wait ([0-9.]+) s")


def explore(
    machine: AnyMachine | Scenario,
    input: Any = SAMPLE,
    *,
    replay: Sequence[str] = (),
    **options: Any,
) -> Report:
    """Run a machine through every ordering of what can happen to it. No task really runs.

    `options` are the fields of `Scenario`, and override them if `machine` is a scenario. `replay`
    takes a finding's steps, which are followed as far as possible before the search begins.
    """
    if isinstance(replay, str):
        raise TypeError("replay is a list of steps, as a finding prints it")
    if input is not SAMPLE:
        options["input"] = input
    if isinstance(machine, Scenario):
        return Explorer(replace(machine, **options)).run(replay)
    return Explorer(Scenario(machine, **options)).run(replay)


class Explorer:
    def __init__(self, scenario: Scenario) -> None:
        self.scenario, self.checker = scenario, StepChecker(scenario)
        self.walk_choices = Choices(scenario, WALK_TOOL_ROUNDS)
        machine, context, durable = scenario.machine, scenario.context, scenario.max_restarts > 0
        self.origin = new_simulation(machine, context, EPOCH, durable=durable, outside=None)
        self.begin = Choice("the run starts", (ROOT, Begin(scenario.input)))
        for name in scenario.outcomes:
            check_task_name(self.origin.plan, name.rpartition(".")[2])
        self._findings: dict[tuple[str, str], Finding] = {}
        self._last_progress = time.monotonic()

    def run(self, replay: Sequence[str]) -> Report:
        sim, path, fault, followed = self.follow(replay)
        notes, search, undecided = [], None, 0
        if fault:
            self._add_finding(fault, path, shortest=True)
        else:
            if followed < len(replay):
                notes.append(f"The step {replay[followed]!r} can no longer happen there.")
            search, undecided = self._search(sim, path)
        walks = 0
        while walks < self.scenario.walks and not self._findings:
            walked, fault = self.random_walk(sim, random.Random(f"{self.scenario.seed} {walks}"))
            if fault:
                self._add_finding(*self._shrink(fault, path + walked), shortest=False)
            walks += 1
        cut, states = (search.cut, len(search.flags)) if search else ("findings", 0)
        taken = {edge for edge, _ in self.checker.taken}
        untaken = () if replay or cut == "findings" else untaken_edges(self.scenario.machine, taken)
        notes += self._verdict(search, bool(replay), undecided, walks)
        findings = sorted(self._findings.values(), key=lambda finding: len(finding.trace))
        return Report(tuple(findings), cut, states, self.checker.steps, untaken, "\n".join(notes))

    def follow(self, steps: Sequence[str]) -> tuple[Simulation, list[Choice], Fault | None, int]:
        """Return the simulation after these steps, the path, any fault, and the number followed."""
        sim, fault = self._step(self.origin, self.begin)
        path, wait = [self.begin], 0.0
        for followed, label in enumerate(steps):
            if waiting := _WAIT.fullmatch(label):
                wait = max(0, min(float(waiting[1]), max_wait(sim)))
                continue
            if fault or (choice := self.walk_choices.by_label(sim).get(label)) is None:
                return sim, path, fault, followed
            path.append(choice._replace(wait=wait))
            (sim, fault), wait = self._step(sim, path[-1]), 0.0
        return sim, path, fault, len(steps)

    def _step(self, sim: Simulation, choice: Choice) -> tuple[Simulation, Fault | None]:
        self.checker.hasher.fingerprint(sim)
        after, _, fault = self.checker.step(sim, choice, self.checker.hasher.copies)
        return after, fault

    def _search(self, sim: Simulation, prefix: list[Choice]) -> tuple[Search, int]:
        used = reduce(spend, prefix, (0, 0, 0))
        while True:
            try:
                search = Search(self.checker, Choices(self.scenario, 1), sim, used)
                with _less_gc():
                    search.run(self._print_progress)
                liveness = Liveness(search)
                liveness_faults = [] if search.cut == "findings" else list(liveness.faults())
            except NewQuery:
                continue
            for fault, path in (*search.found.values(), *liveness_faults):
                if fault.kind not in self.scenario.ignore:
                    self._add_finding(fault, prefix + path, shortest=True)
            return search, liveness.undecided

    def _print_progress(self, search: Search) -> None:
        if time.monotonic() - self._last_progress > PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            done = f"{len(search.flags):,} of at most {self.scenario.max_states:,} situations"
            found = plural(len(search.found), "finding")
            print(f"exploring: {done}, {search.depth} steps deep, {found}", file=sys.stderr)

    def random_walk(
        self, sim: Simulation, rng: random.Random, length: int = WALK_STEPS
    ) -> tuple[list[Choice], Fault | None]:
        """Take random choices after random waits. Only the bounds that are zero apply."""
        path: list[Choice] = []
        fault = None
        limits = bounds(self.scenario)
        banned = {cost for cost, limit in enumerate(limits, Cost.MESSAGE) if not limit}
        while len(path) < length and not fault:
            choices = self.walk_choices.of(sim)
            if not (costs := sorted({choice.cost for choice in choices} - banned)):
                break
            (cost,) = rng.choices(costs, [_WEIGHTS[cost] for cost in costs])
            choice = rng.choice([choice for choice in choices if choice.cost == cost])
            if choice.due is None and not sim.mailbox and rng.random() < 0.2:
                wait = min(max_wait(sim) * rng.random(), 10 ** rng.uniform(0, 6))
                choice = choice._replace(wait=max(0, int(wait * 100) / 100))
            path.append(choice)
            sim, fault = self._step(sim, choice)
        return path, fault

    def _shrink(self, fault: Fault, path: list[Choice]) -> tuple[Fault, list[Choice]]:
        """Remove the steps of a walk that are not needed to reach its fault."""
        steps = self._describe(path)[1]
        for size in (4, 2, 1, 1) if fault.kind != "impure" else ():
            for index in reversed(range(len(steps))):
                shorter = steps[:index] + steps[index + size :]
                _, new_path, new_fault, _ = self.follow(shorter)
                if new_fault and new_fault[:2] == fault[:2]:
                    steps, path, fault = shorter, new_path, new_fault
        return fault, path

    def _add_finding(self, fault: Fault, path: list[Choice], *, shortest: bool) -> None:
        trace, steps = self._describe(path)
        finding = Finding(fault.kind, fault.message, tuple(trace), tuple(steps), shortest)
        self._findings.setdefault((fault.kind, fault.where), finding)

    def _describe(self, path: list[Choice]) -> tuple[list[TraceEntry], list[str]]:
        """Return a path as a trace to read, and as steps to replay."""
        sim, trace, steps = self.origin, [], []
        for choice in path:
            options = {} if choice is self.begin else self.walk_choices.by_label(sim)
            labels = (label for label, other in options.items() if _is_same(other, choice))
            label = next(labels, choice.label)
            after, run_effects = apply_choice(sim, choice)
            results = consequences(sim, after, run_effects)
            trace.append(TraceEntry(after.now - EPOCH, label, results))
            steps += [f"wait {choice.wait:.4f} s", label] if choice.wait else [label]
            sim = after
        return trace, steps[1:]

    def _verdict(self, search: Search | None, given: bool, undecided: int, walks: int) -> list[str]:
        found = plural(len(self._findings), "finding") if self._findings else "Nothing found"
        if search is None or search.cut == "findings":
            return [f"{found}. The search stopped there."]
        scenario, since = self.scenario, " after the given steps" if given else ""
        size = f"{plural(len(search.flags), 'situation')}, {plural(self.checker.steps, 'step')}"
        messages = scenario.max_messages if scenario.casts or scenario.calls else 0
        limits = f"{plural(messages, 'message')}, {plural(scenario.max_failures, 'failure')}"
        limits += f" and {plural(scenario.max_restarts, 'restart')}"
        if search.cut:
            bound = f"{search.cut}={getattr(scenario, search.cut):,}"
            depth = plural(max(0, search.depth - 1), "step")
            lines = [
                f"{found}, but the search is NOT complete: {bound} cut it ({size}).",
                f"It tried every ordering of up to {depth}{since}, with up to {limits}.",
            ]
        else:
            every = f"every ordering{since} with up to {limits}"
            lines = [f"{found}. The search is complete: {every} ({size})."]
        if undecided:
            lines.append(f"For {plural(undecided, 'situation')}, a way to an end was not decided.")
        if walks:
            lines.append(f"{plural(walks, 'random walk')} went beyond that (seed={scenario.seed}).")
        return lines


def _is_same(one: Choice, other: Choice) -> bool:
    """Return True if two choices, listed separately for one simulation, have the same signal."""
    if one.label != other.label or one.envelope is None or other.envelope is None:
        return one.label == other.label
    ids = [(run, getattr(signal, "id", 0)) for run, signal in (one.envelope, other.envelope)]
    return ids[0] == ids[1] and repr(one.envelope[1]) == repr(other.envelope[1])


@contextmanager
def _less_gc() -> Iterator[None]:
    """A search keeps many objects and makes few cycles. The default GC adds half to its time."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and max(usual[0], 100_000))
    try:
        yield
    finally:
        gc.set_threshold(*usual)
