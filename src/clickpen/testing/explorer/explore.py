"""`explore` follows any given steps, searches every ordering from there, then walks at random."""

from __future__ import annotations

import copy
import gc
import random
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import product
from typing import Any

from clickpen.core.blueprint import blueprint
from clickpen.core.effects import Publish, StartTask
from clickpen.core.machine import AnyMachine
from clickpen.core.signals import Begin
from clickpen.core.snapshot import Task
from clickpen.core.updates import Emitted
from clickpen.flows.past import name_of
from clickpen.flows.tool_loop import ToolLoop
from clickpen.llm.messages import ToolCall
from clickpen.testing.coverage import untaken_edges
from clickpen.testing.explorer import verdict
from clickpen.testing.explorer.adversary import Adversary, Observers
from clickpen.testing.explorer.checks import (
    CheckedStep,
    Fault,
    NeedsRecord,
    StepChecker,
    WatchedSituation,
)
from clickpen.testing.explorer.choices import (
    Choice,
    Choices,
    Cost,
    apply_choice,
    cut_off_tasks,
    max_wait,
)
from clickpen.testing.explorer.copied_loop import has_copied_loop
from clickpen.testing.explorer.fingerprint import EPOCH, Hasher
from clickpen.testing.explorer.inline import InlineRunner
from clickpen.testing.explorer.liveness import Liveness
from clickpen.testing.explorer.precision import Precision, Refine, watching_reads
from clickpen.testing.explorer.report import Finding, Report, TraceEntry, consequences
from clickpen.testing.explorer.rule_checks import RuleChecker
from clickpen.testing.explorer.scenario import SAMPLE, Scenario, bounds
from clickpen.testing.explorer.search import Needs, Search
from clickpen.testing.explorer.user_code import mentions, name_in_words
from clickpen.testing.explorer.views import Views
from clickpen.testing.explorer.wording import plural, show
from clickpen.testing.simulation import ROOT, Simulation, find_work, new_simulation

WALK_STEPS = 100
PROGRESS_SECONDS = 3.0
MANY_CALLS = 8  # With more sample calls than this, replies of one call are searched first.
WITNESS_STEPS = 3_000  # The search for a run that calls a tool gives up after this many steps.

_WEIGHTS = dict(zip(Cost, (10, 3, 1, 0.7, 0.05, 4), strict=True))  # for a walk's choices
_WAIT = re.compile(r"wait ([0-9.]+) s")
_BACKOFF = re.compile(r"its retry will wait its (least|most)")
_TOOK_EFFECT = re.compile(r"(\S+) has already taken effect")


def explore(
    machine: AnyMachine | Scenario,
    input: Any = SAMPLE,
    *,
    replay: Sequence[str] = (),
    **options: Any,
) -> Report:
    """Run a machine through every ordering of what can happen to it.

    No tool or task of yours runs, and no model is asked. Rules and other pure functions do run.
    `options` are the fields of `Scenario`, and override them if `machine` is a scenario. `replay`
    takes a finding's steps, which are followed as far as possible before the search begins.
    """
    if isinstance(replay, str):
        raise TypeError("replay is a list of steps, as a finding prints it")
    if input is not SAMPLE:
        options["input"] = input
    given = isinstance(machine, Scenario)
    scenario = replace(machine, **options) if given else Scenario(machine, **options)  # type: ignore[arg-type]
    assert isinstance(scenario, Scenario)
    try:
        return Explorer(scenario).run(replay)
    except NeedsRecord:
        return Explorer(scenario, record=True).run(replay)


class Explorer:
    def __init__(self, scenario: Scenario, *, record: bool = False) -> None:
        if scenario.max_tool_rounds is None and has_copied_loop(scenario.machine):
            # The copy reads the whole chain, so its search closes only with a bound on the rounds.
            scenario = replace(scenario, max_tool_rounds=1)
        self.scenario, self.precision = scenario, Precision(reduce=scenario.reduce)
        machine, self.rules = scenario.machine, None
        record = record or mentions([*scenario.invariants, *scenario.goal_predicates()], "past")
        if record or scenario.rules or blueprint(machine).enforcer:
            plan = blueprint(machine := copy.copy(machine))  # A copy has a blueprint of its own.
            plan.enforcer = self.rules = RuleChecker(plan, scenario.rules, self.precision)
            for hint in (h for rule in scenario.rules for h in rule._injector.context_types):
                plan.storable.add(hint, "the context of a rule")
        durable = scenario.max_restarts > 0
        self.origin = new_simulation(
            machine, scenario.context, EPOCH, durable=durable, outside=None
        )
        runner = InlineRunner(scenario.pure, scenario.impure)
        self.observers = observers = Observers(scenario, self.origin.plan, runner)
        if any(not _is_plain_agent(machine) for machine in observers.own_machines):
            self.precision.require("times", "contracts")
        exact = Precision(reduce=False)
        self._adversary = widest = Adversary(observers, exact, self.rules, widest=True)
        self.walk_choices = Choices(observers, widest, exact, pairs=True)
        self.checker = StepChecker(scenario, self.precision, self.rules, self.walk_choices.outcomes)
        self.begins = self._starts(widest)
        self.begin = self.begins[0]
        tools = dict.fromkeys(name for each in observers.tools.values() for name in each)
        self._uncalled = tools | dict.fromkeys(map(name_of, scenario.goal_tools()))
        self._unmet = scenario.goal_predicates()
        self._findings: dict[tuple[str, str], Finding] = {}
        self._last_progress = time.monotonic()

    def run(self, replay: Sequence[str]) -> Report:
        watches = self.observers.exist and self.scenario.reduce
        with watching_reads(self.precision) if watches else nullcontext():
            return self._run(replay)

    def _run(self, replay: Sequence[str]) -> Report:
        notes, starts, search, undecided, assumed = [], [], None, 0, list[str]()
        for steps in [replay] if replay else [[begin.label] for begin in self.begins]:
            sim, path, fault, followed = self.follow(steps)
            if fault:
                self._add_finding(fault, path, shortest=True)
            if not fault or (fault.kind == "rule" and not replay):
                starts.append((sim, path))
            if followed < len(replay) and not fault:
                notes.append(f"The step {replay[followed]!r} can no longer happen there.")
        if starts:
            search, undecided = self._search_finely_enough(starts)
            assumed = list(verdict.assumptions(self.observers, self._adversary, search))
        walks = 0
        while walks < self.scenario.walks and not self._findings:
            sim, path = starts[walks % len(starts)]
            walked, fault = self.random_walk(sim, random.Random(f"{self.scenario.seed} {walks}"))
            if fault:
                self._add_finding(*self._shrink(fault, path + walked), shortest=False)
            walks += 1
        cut, states = (search.cut, len(search.flags)) if search else ("findings", 0)
        whole = not replay and cut != "findings"
        if search and whole:
            self._find_witnesses(starts, search)
        found, has_tools = len(self._findings), any(self.observers.tools.values())
        notes += verdict.summary(search, found, bool(replay), undecided, walks, has_tools)
        if self.rules:
            notes += [
                f"The rule {n} raises on some samples, and so stops the call: {why}"
                for n, why in self.rules.errors.items()
            ]
        taken = {edge for edge, _ in self.checker.taken}
        untaken = untaken_edges(self.scenario.machine, taken) if whole else ()
        findings = tuple(sorted(self._findings.values(), key=lambda finding: len(finding.trace)))
        uncalled, assumed = tuple(self._uncalled) if whole else (), [] if findings else assumed
        notes += verdict.listing(assumed)
        steps_taken = self.checker.steps
        return Report(
            findings, cut, states, steps_taken, untaken, "\n".join(notes), uncalled, tuple(assumed)
        )

    def _starts(self, adversary: Adversary) -> list[Choice]:
        """Return the ways to start: with each sample of a question, and of the context."""
        scenario, choices = self.scenario, []
        is_question = scenario.is_sampled("input") and scenario.input == "hello"
        inputs = adversary.questions if is_question else [scenario.input]
        for input, context in product(inputs, self.observers.contexts()):
            parts = [] if input is inputs[0] else [show(input)]
            parts += [] if context is scenario.context else [f"the context {show(context, 200)}"]
            label = f"the run starts with {' and '.join(parts)}" if parts else "the run starts"
            choices.append(Choice(label, (ROOT, Begin(input)), context=(context,)))
        return choices

    def follow(self, steps: Sequence[str]) -> tuple[Simulation, list[Choice], Fault | None, int]:
        """Return the simulation after these steps, the path, any fault, and the number followed."""
        named = [begin for begin in self.begins if begin.label in steps[:1]]
        path = named[:1] or [self.begin]
        (sim, fault), variant = self._step(self.origin, path[0]), dict[str, Any]()
        for followed, label in list(enumerate(steps))[len(named[:1]) :]:
            if found := _WAIT.fullmatch(label):
                variant["wait"] = float(found[1])
            elif found := _BACKOFF.fullmatch(label):
                variant["backoff"] = found[1]
            elif found := _TOOK_EFFECT.fullmatch(label):
                variant["took_effect"] = (*variant.get("took_effect", ()), found[1])
            else:
                stopped = fault and fault.kind != "rule"
                if stopped or (choice := self.walk_choices.by_label(sim, label).get(label)) is None:
                    return sim, path, fault, followed
                if choice.cost != Cost.RESTART:  # Only a restart can outlast a timer.
                    variant["wait"] = max(0, min(variant.get("wait", 0), max_wait(sim)))
                path.append(choice._replace(**variant))
                sim, latest = self._step(sim, path[-1])
                fault, variant = latest or fault, {}
        return sim, path, fault, len(steps)

    def _step(self, sim: Simulation, choice: Choice) -> tuple[Simulation, Fault | None]:
        """Take one step of the real engine, outside any search."""
        self.checker.hasher.fingerprint(sim)
        step = self.checker.step(sim, choice, self.checker.hasher.copies)
        self._note_calls(step)
        self._unmet = [goal for goal in self._unmet if not self._holds(goal, step.after)]
        unstorable = self.checker.unstorable(step.after) if self._stores else None
        return step.after, step.fault or unstorable or next(iter(step.breaches), None)

    @property
    def _stores(self) -> bool:
        return bool(self.scenario.max_restarts and self.observers.own_machines)

    def _new_search(
        self,
        starts: list[tuple[Simulation, list[Choice]]],
        on_step: Callable[[Search, int, CheckedStep, Needs], None],
        *,
        pairs: bool,
    ) -> Search:
        observers, precision, rules = self.observers, self.precision, self.rules
        self._adversary = Adversary(observers, precision, rules, widest=False)
        rounds = self.scenario.max_tool_rounds
        views = Views(
            self.origin.plan, precision, plain=not observers.of_all, max_tool_rounds=rounds
        )
        whole = rules is None or not self.scenario.reduce
        record_parts = (lambda record: record) if whole or rules is None else rules.projection
        choices = Choices(observers, self._adversary, precision, pairs=pairs)
        self.checker.hasher = Hasher(
            views.of, record_parts, timed=choices.timed, without_timers=choices.unseen
        )
        search = Search(self.checker, choices, self.origin, on_step, stores=self._stores)
        for sim, prefix in starts:
            search.start_from(sim, prefix)
        return search

    def _search_finely_enough(
        self, starts: list[tuple[Simulation, list[Choice]]]
    ) -> tuple[Search, int]:
        while True:
            if self.rules:
                self.rules.begin_search(really=False)
            try:
                search = self._new_search(starts, self._note_step, pairs=True)
                if max(len(self._adversary.calls(m)) for m in self.observers.tools) > MANY_CALLS:
                    first, undecided = self._search(
                        self._new_search(starts, self._note_step, pairs=False)
                    )
                    if first.cut or self._findings:
                        first.cut = "findings" if self._findings else first.cut
                        return first, undecided
                    search = self._new_search(starts, self._note_step, pairs=True)
                return self._search(search)
            except Refine:
                continue

    def _search(self, search: Search) -> tuple[Search, int]:
        with _less_gc():
            search.run(self._print_progress)
        liveness, faults = Liveness(search), list(search.found.values())
        for fault, node in [] if search.cut == "findings" else liveness.faults():
            if fault.kind not in self.scenario.ignore:
                search.require_real(search.needs_of(node))
                faults.append((fault, search.path(node)))
        search.check_version()
        for fault, path in faults:
            if fault.kind not in self.scenario.ignore:
                self._add_finding(fault, path, shortest=True)
        return search, liveness.undecided

    def _note_step(self, search: Search, node: int, step: CheckedStep, needs: Needs) -> None:
        if self._uncalled and "rules" not in needs:
            self._note_calls(step)
        for breach in step.breaches:
            assert self.rules
            search.require_real(needs)
            self._add_finding(breach, [*search.path(node), step.choice], shortest=True)
            self.rules.broken.update(
                rule for rule in self.rules.checked if rule.name == breach.where
            )

    def _note_calls(self, step: CheckedStep) -> None:
        for run, effect in step.effects:
            name = None
            if type(effect) is StartTask and isinstance(task := find_work(run, effect.id), Task):
                name = step.after.name_of(task)
            elif type(effect) is Publish and isinstance(effect.update, Emitted):
                name = (
                    effect.update.value.name if isinstance(effect.update.value, ToolCall) else None
                )
            for called in (name, *self._adversary.stands_for.get(name, ())) if name else ():
                self._uncalled.pop(called, None)

    def _holds(self, goal: Any, sim: Simulation) -> bool:
        return bool(sim.root.frames[0].modules and goal(WatchedSituation(sim, self.checker)))

    def _find_witnesses(self, starts: list[tuple[Simulation, list[Choice]]], main: Search) -> None:
        """Search, with every rule really running, for runs that meet the goals still unmet."""
        wanted = set(map(name_of, self.scenario.goal_tools()))
        give_up, cut = self.checker.steps + WITNESS_STEPS, main.cut

        def note(search: Search, node: int, step: CheckedStep, needs: Needs) -> None:
            self._note_calls(step)
            for goal in [g for g in self._unmet if self._holds(g, step.after)]:
                search.require_real(needs)
                self._unmet.remove(goal)
            search.check_version()
            required = self._unmet or wanted & self._uncalled.keys()
            if not required and (not self._uncalled or self.checker.steps > give_up):
                search.cut = "findings"

        rules_were_free = bool(self.rules and self.rules.free)
        while self._unmet or (self._uncalled and rules_were_free):
            if self.rules:
                self.rules.begin_search(really=True)
            try:
                search = self._new_search(starts, note, pairs=False)
                search.run(self._print_progress)
                if self._unmet and not search.cut:
                    (search := self._new_search(starts, note, pairs=True)).run(self._print_progress)
            except Refine:
                continue
            cut = search.cut
            break
        goals = [f"calls {name}" for name in self._uncalled if name in wanted]
        goals += [f"makes {name_in_words(goal)} true" for goal in self._unmet]
        how = "no run was found, before the search was cut, that" if cut else "no run"
        for goal in goals if "unreachable" not in self.scenario.ignore else ():
            self._add_finding(
                Fault("unreachable", goal, f"{how} {goal}"), [self.begin], shortest=True
            )

    def _print_progress(self, search: Search) -> None:
        if time.monotonic() - self._last_progress > PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            done = f"{len(search.flags):,} of at most {self.scenario.max_states:,} situations"
            found = plural(len(search.found.keys() | self._findings.keys()), "finding")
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
            choices = self.walk_choices.of(sim, rng)
            if not (costs := sorted({choice.cost for choice in choices} - banned)):
                break
            (cost,) = rng.choices(costs, [_WEIGHTS[cost] for cost in costs])
            choice = rng.choice([choice for choice in choices if choice.cost == cost])
            if choice.due is None and not sim.mailbox and rng.random() < 0.2:
                wait = min(max_wait(sim) * rng.random(), 10 ** rng.uniform(0, 6))
                choice = choice._replace(wait=max(0, int(wait * 100) / 100))
            if any(kind == "finished" for kind, _ in self.checker.queries):
                lost = cut_off_tasks(sim, apply_choice(sim, choice)[0], choice)
                choice = choice._replace(
                    took_effect=tuple(t.name for t in lost if rng.random() < 0.5)
                )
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
        message = fault.message
        if fault.kind == "rule":
            message = message.replace(" is broken:", f" is broken at step {len(trace) - 1}:", 1)
        finding = Finding(fault.kind, message, tuple(trace), tuple(steps), shortest)
        self._findings.setdefault((fault.kind, fault.where), finding)

    def _describe(self, path: list[Choice]) -> tuple[list[TraceEntry], list[str]]:
        """Replay a path on the real engine. Return it as a trace, and as steps to follow."""
        sim, trace, steps = self.origin, [], []
        for choice in (choice._replace(verdicts=None) for choice in path):
            options = {} if choice.context else self.walk_choices.by_label(sim, choice.label)
            labels = (label for label, other in options.items() if _is_same(other, choice))
            label = next(labels, choice.label)
            after, run_effects = apply_choice(sim, choice)
            before = [f"wait {choice.wait:.4f} s"] if choice.wait else []
            notes = [f"its retry will wait its {choice.backoff}"] if choice.backoff else []
            notes += [f"{name} has already taken effect" for name in choice.took_effect]
            results = (*consequences(sim, after, run_effects), *notes)
            story = (choice.story or choice.label) + label.removeprefix(choice.label)
            trace.append(TraceEntry(after.now - EPOCH, story, results))
            steps += [*before, *notes, label]
            sim = after
        return trace, steps[1:] if steps[0] == "the run starts" else steps


def _is_plain_agent(machine: AnyMachine) -> bool:
    """Return True for a user's `ToolLoop` that reads no clock and takes no other messages."""
    declared = machine.accepts, machine.answers
    inherits = isinstance(machine, ToolLoop) and declared == (ToolLoop.accepts, ToolLoop.answers)
    return inherits and not mentions([type(machine)], "now")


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
