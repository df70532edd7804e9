"""The choices of a simulation: everything that can happen next.

Timers fire in the order in which they are due. Any other choice may happen at any time before the
next timer. It is tried at once, and after each of the few waits that would change what follows.
While times are left out of a situation, any timer may fire next instead.
"""

from __future__ import annotations

import json
import random
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from typing import Any, Literal, NamedTuple

from clickpen.core.approvals import Approval, Decision
from clickpen.core.effects import Publish, StartTimer
from clickpen.core.errors import OutcomeUnknown
from clickpen.core.events import Call, Caller, Cast, Done, Down, Failed, Info
from clickpen.core.lifecycle import suspension
from clickpen.core.questions import TEXT, Question, UserAnswer
from clickpen.core.run_tree import Envelope, RunEffect
from clickpen.core.signals import Decide, Expired, Finished, Leave, WoundUp
from clickpen.core.snapshot import SEPARATOR, Frame, Snapshot, Task
from clickpen.core.supervisor import shutdown_timeout
from clickpen.core.updates import Retrying
from clickpen.flows.conversation import Conversation, GetChain
from clickpen.flows.notify import Notify
from clickpen.flows.protocol import GetAnswer
from clickpen.testing.explorer.adversary import Adversary, Observers, hint_of
from clickpen.testing.explorer.inline import Oracle
from clickpen.testing.explorer.outcomes import Outcomes
from clickpen.testing.explorer.precision import Part, Precision
from clickpen.testing.explorer.rule_checks import RuleChecker
from clickpen.testing.explorer.samples import samples
from clickpen.testing.explorer.views import at_limit
from clickpen.testing.explorer.wording import show, show_call
from clickpen.testing.simulation import ROOT, PendingTimer, RunningTask, Simulation

TICK = 0.001  # seconds
JITTERS = {"least": 0.75, "most": 1.0}

_DECISIONS = {"approves": Decision(True, by="someone"), "denies": Decision(False, by="someone")}
_NUMBER = re.compile(r" \(no\. [0-9]+\)$")
_EDITS = "a person edits "


class Cost(IntEnum):
    """The bound that a choice counts against. Liveness checks follow only `FREE` and `MESSAGE`."""

    FREE, MESSAGE, FAILURE, RESTART, STOP, REPEATED_FAILURE = range(6)


class Choice(NamedTuple):
    label: str
    envelope: Envelope | None  # None for a restart
    cost: Cost = Cost.FREE
    due: float | None = None  # set if a timer fires
    story: str = ""
    needs: Part | None = None  # set if it is possible only because this part is left out
    context: tuple[Any, ...] = ()  # for the run's start, its context
    # The search varies the fields below for each choice, in this order.
    verdicts: tuple[int, ...] | None = None  # an oracle's choices, if rules may give any verdict
    wait: float = 0  # seconds that pass first
    limit: tuple[str, int] | None = None  # the run and depth of a flow that has used up its limit
    backoff: Literal["least", "most"] | None = None  # the wait of a retry that it causes
    took_effect: tuple[str, ...] = ()  # the tasks that it cuts off after they have taken effect


class Choices:
    def __init__(
        self, observers: Observers, adversary: Adversary, precision: Precision, *, pairs: bool
    ) -> None:
        scenario, self._observers, self._adversary = observers.scenario, observers, adversary
        self.outcomes = Outcomes(observers, adversary, precision, pairs=pairs)
        self.timed = "times" in precision.exact
        leave = Leave(shutdown_timeout(scenario.machine, None))
        self._stop = Choice("the run is stopped", (ROOT, leave), Cost.STOP)
        casts = [m if isinstance(m, Info) else Cast(m) for m in scenario.casts or ()]
        calls, self._skips_queued = list(scenario.calls or ()), False
        if scenario.is_sampled("calls"):
            calls = [
                c for call in calls for c in (adversary.questions if call == "hello" else [call])
            ]
            if "contracts" not in precision.exact:  # These change nothing, and only get a reply.
                calls = [call for call in calls if not isinstance(call, GetAnswer | GetChain)]
                self._skips_queued = True
        # Nothing but its own function sees what a Notify does, and that function is not run.
        unseen = not (self.timed or "contracts" in precision.exact)
        self.unseen = {i.name for i in observers.tools if unseen and isinstance(i.machine, Notify)}
        # A built-in task that runs only pure code commutes with all else, so it can go first.
        self._finishes_checks = "contracts" not in precision.exact
        self.has_messages = bool(casts or calls)
        self._messages = [
            *((f"someone sends {show(cast.message)}", cast.message, cast) for cast in casts),
            *((f"someone calls {show(call)}", call, None) for call in calls),
        ]

    def of(self, sim: Simulation, only: random.Random | str | None = None) -> list[Choice]:
        """`only` limits a model's calls to a random few, or to those that one label names."""
        if sim.root.outcome:
            return []
        choices: list[Choice] = []
        for running in sim.tasks():
            task, member = running.task, sim.plan.machines[running.task.module]
            if member.name in self.unseen:
                sent = running.run, Finished(running.id, Done(), task.attempt)
                return [Choice("the task send returns None", sent, story="somebody is told")]
            failure = Cost.REPEATED_FAILURE if task.failures else Cost.FAILURE
            endings, own = self.outcomes.of(member, running, sim.root.context, only), []
            for label, outcome, fails, story, needs, _ in endings:
                envelope = running.run, Finished(running.id, outcome, task.attempt)
                own.append(
                    Choice(label, envelope, failure if fails else Cost.FREE, None, story, needs)
                )
            if endings[0].instant and self._finishes_checks:
                return own
            choices += own
        # With no task, a restart matters only if it takes time that a machine may notice.
        matters = choices or (self.timed and self._observers.own_machines and sim.timers())
        restart = [Choice("the process dies and restarts", None, Cost.RESTART)] if matters else []
        choices += self._decisions(sim, only if isinstance(only, str) else "")
        choices += _awaited_events(sim, self.timed, self.unseen)
        choices += self._outside_messages(sim)
        return choices + restart + ([] if sim.root.deadline else [self._stop])

    def by_label(self, sim: Simulation, wanted: str) -> dict[str, Choice]:
        """Return the choices that may have this label. A label that repeats gets a number."""
        seen, labelled = Counter[str](), {}
        for choice in self.of(sim, _NUMBER.sub("", wanted)):
            seen[label := choice.label] += 1
            labelled[f"{label} (no. {seen[label]})" if seen[label] > 1 else label] = choice
        return labelled

    def _decisions(self, sim: Simulation, wanted: str) -> Iterator[Choice]:
        for run, id, work in sim.pending_work("approval"):
            request = work.approval
            assert isinstance(request, Approval)
            for verb, decision in _DECISIONS.items():
                story = f"a person {verb} {show_call(request.name, request.arguments)}"
                label = f"a person {verb} {request.name}"
                yield Choice(label, (run, Decide(id, decision)), story=story)
            start = f"{_EDITS}{request.name} to "
            edits = (
                [wanted.removeprefix(start)] if wanted.startswith(start) else self._edits(request)
            )
            for text in edits:
                if (arguments := json.loads(text)) != request.arguments:
                    edit = Decision(True, by="someone", arguments=arguments)
                    story = (
                        f"a person edits it to {show_call(request.name, arguments)}, and approves"
                    )
                    yield Choice(start + text, (run, Decide(id, edit)), story=story)
        for run, id, work in sim.pending_work("question"):
            assert isinstance(work.approval, Question)
            for value in self._answers(work.approval):
                label = f"a person answers {work.approval.name} with {show(value)}"
                yield Choice(label, (run, Decide(id, UserAnswer(value))))
            declined = Decide(id, UserAnswer(None, declined=True))
            yield Choice(f"a person declines to answer {work.approval.name}", (run, declined))

    def _edits(self, request: Approval) -> list[str]:
        for tools in self._observers.tools.values():
            if request.name in tools:
                return self._adversary.edits(tools[request.name])
        others = {bool: True, int: 2, float: 2.0, str: "other"}
        changed = ((n, others[type(v)]) for n, v in request.arguments.items() if type(v) in others)
        return [json.dumps(request.arguments | {name: value}) for name, value in changed]

    def _answers(self, question: Question) -> list[Any]:
        from pydantic_core import to_jsonable_python

        if question.schema == TEXT:
            return ["text", *self._adversary.questions[1:]]
        found = question.choices or samples(hint_of(question.schema), 1)
        return list(to_jsonable_python(found, by_alias=True))

    def _outside_messages(self, sim: Simulation) -> Iterator[Choice]:
        for run in sim.runs.values():
            if run.name is None and run.id != ROOT:
                continue
            member = sim.plan.machines[run.frames[0].place.flow]
            recipient = f" to {run.name}" if run.name else ""
            queues = self._skips_queued and _only_queues(sim, run)
            for label, message, cast in self._messages:
                takes = run.id == ROOT or any(flow.accepts(message) for flow in member.subtree())
                if takes and not (queues and isinstance(message, str)):
                    signal = cast or Call(message, Caller(sim.call_count + 1, run.id))
                    yield Choice(label + recipient, (run.id, signal), Cost.MESSAGE)


def _only_queues(sim: Simulation, run: Snapshot) -> bool:
    """Return True if text would only wait for the turn's end, so that it may as well come then."""
    for frame in run.frames:
        if isinstance(chat := sim.member(frame).machine, Conversation):
            busy = chat.mid_turn == "queue" and frame.state != "idle"
            return busy and not any(sim.pending_work("question"))
    return False


def _awaited_events(sim: Simulation, timed: bool, unseen: set[str]) -> Iterator[Choice]:
    """Yield the choices for monitors, wind-ups, undelivered signals and timers."""
    for run, id, work in sim.pending_work("monitor"):  # An outside run may end at any moment.
        for reason in () if sim.named(work.flow) else (None, "a sample failure"):
            label = f"the run {work.flow} {'fails' if reason else 'ends'}"
            yield Choice(label, (run, Finished(id, Done(Down(work.flow, reason)))))
    for child in sim.runs.values():
        life = child.life
        if life and life.down and not life.reported and not suspension(life):
            yield Choice(f"{child.name or 'a child'} has wound up", (child.id, WoundUp()))
    if undelivered := sim.undelivered:
        yield Choice(f"{show(undelivered[0][1])} is delivered", undelivered[0])
    elif timers := sim.timers():
        earliest = min(pending.due for pending in timers)
        for pending in timers:
            if isinstance(pending.owner, Frame) and pending.owner.place.flow in unseen:
                continue
            if (in_order := pending.due - earliest < TICK / 10) or not timed:
                envelope = pending.run, Expired(pending.timer.id)
                needs: Part | None = None if in_order else "times"
                yield Choice(_timer_label(sim, pending), envelope, due=pending.due, needs=needs)


def _timer_label(sim: Simulation, pending: PendingTimer) -> str:
    if isinstance(owner := pending.owner, Task):
        name = sim.name_of(owner)
        return f"the task {name} times out" if owner.running else f"{name} is tried again"
    if owner is None or (event := pending.timer.event) is None:
        return "the time to stop runs out"
    what = f"timeout {event.name!r}" if event.name else f"{event.kind} timeout"
    return f"the {what} of {sim.member(owner).label} fires"


def apply_choice(
    sim: Simulation, choice: Choice, oracle: Oracle | None = None
) -> tuple[Simulation, list[RunEffect]]:
    if isinstance(rules := sim.plan.enforcer, RuleChecker):
        rules.begin_step(None if choice.verdicts is None else oracle or Oracle(choice.verdicts))
    if choice.context:
        sim = replace(sim, runs={ROOT: replace(sim.root, context=choice.context[0])})
    if choice.limit:
        sim = at_limit(sim, *choice.limit)
    now = sim.now + choice.wait
    after, effects = sim.after(choice.envelope, now if choice.due is None else max(now, choice.due))
    if choice.backoff:
        _set_backoff(after, effects, JITTERS[choice.backoff])
    if choice.took_effect or after.effected:
        _take_effect(sim, after, choice)
    return after, effects


def cut_off_tasks(sim: Simulation, after: Simulation, choice: Choice) -> list[RunningTask]:
    """Return the tasks that a step left without an outcome, though they may have taken effect."""
    going = {(each.run, each.id, each.task.attempt) for each in after.tasks()}
    match choice.envelope:
        case run, Finished(id, outcome, attempt):
            if not (isinstance(outcome, Failed) and isinstance(outcome.error, OutcomeUnknown)):
                going.add((run, id, attempt))
    ended = (each for each in sim.tasks() if (each.run, each.id, each.task.attempt) not in going)
    return [each for each in ended if _work_name(each.run, each.id) not in sim.effected]


def _take_effect(sim: Simulation, after: Simulation, choice: Choice) -> None:
    """Count these tasks as finished. One that is tried again is not counted a second time."""
    names, effected = list(choice.took_effect), set(after.effected)
    for running in cut_off_tasks(sim, after, choice) if names else ():
        if running.name in names:
            names.remove(running.name)
            after.history = after.history.append(("finished", running.name))
            effected.add(_work_name(running.run, running.id))
    frames = ((run.id, frame) for run in after.runs.values() for frame in run.frames)
    alive = {_work_name(run, id) for run, frame in frames for id in frame.work}
    after.effected = frozenset(effected & alive)


def _work_name(run: str, id: int) -> str:
    return f"{run}{SEPARATOR}{id}"


def retries_in(effects: list[RunEffect]) -> list[tuple[str, Retrying]]:
    updates = ((run.id, effect.update) for run, effect in effects if type(effect) is Publish)
    return [(run, update) for run, update in updates if isinstance(update, Retrying)]


def _set_backoff(after: Simulation, effects: list[RunEffect], jitter: float) -> None:
    for run, retrying in retries_in(effects):
        for frame in after.runs[run].frames if run in after.runs else ():
            for id, task in frame.work.items():
                waits = isinstance(task, Task) and task.key == retrying.key and not task.running
                if waits and isinstance(task, Task) and task.retry and task.timer:
                    due = after.now + task.retry._backoff(retrying.error, task.failures, jitter)
                    frame.work[id] = replace(task, timer=replace(task.timer, due=due))


def relevant_waits(
    sim: Simulation, after: Simulation, run_effects: list[RunEffect], times: list[float]
) -> list[float]:
    """Return each delay that moves a step's new timers past others, or the step past `times`."""
    started = {effect.due for _, effect in run_effects if type(effect) is StartTimer}
    if sim.mailbox or after.root.outcome or not (started or times):
        return []
    others = {timer.due for timer in after.timers()} - started
    gaps = [old - new for old in others for new in started] + [time - sim.now for time in times]
    waits = {round(gap + TICK, 4) for gap in gaps}
    return sorted(wait for wait in waits if TICK < wait < max_wait(sim))


def downtimes(sim: Simulation, times: list[float]) -> list[float]:
    """Return the lengths of a restart that take it past each timer, and past each of `times`."""
    moments = {*times, *(timer.due for timer in sim.timers())}
    return sorted({round(moment - sim.now + TICK, 4) for moment in moments if moment > sim.now})


def max_wait(sim: Simulation) -> float:
    """Return the longest wait before a timer must fire."""
    return min((timer.due for timer in sim.timers()), default=float("inf")) - sim.now - TICK / 2
