"""The choices of a simulation: everything that can happen next.

Timers fire in the order in which they are due. Any other choice may happen at any time before the
next timer. It is tried at once, and after each of the few waits that would change what follows.
"""

from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from clickpen.core.approvals import Decision
from clickpen.core.effects import StartTimer
from clickpen.core.events import Call, Caller, Cast, Done, Down, Info
from clickpen.core.lifecycle import suspension
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.run_tree import Envelope, RunEffect
from clickpen.core.signals import Decide, Expired, Finished, Leave, WoundUp
from clickpen.core.snapshot import Task
from clickpen.core.supervisor import shutdown_timeout
from clickpen.testing.explorer.outcomes import Outcomes, show
from clickpen.testing.explorer.scenario import Scenario
from clickpen.testing.simulation import ROOT, PendingTimer, Simulation

TICK = 0.001  # seconds

_DECISIONS = {"approves": Decision(True, by="someone"), "denies": Decision(False, by="someone")}


class Cost(IntEnum):
    """The bound that a choice counts against. Liveness checks follow only `FREE` and `MESSAGE`."""

    FREE, MESSAGE, FAILURE, RESTART, STOP, REPEATED_FAILURE = range(6)


class Choice(NamedTuple):
    label: str
    envelope: Envelope | None  # None for a restart
    cost: Cost = Cost.FREE
    due: float | None = None  # set if a timer fires
    wait: float = 0  # seconds that pass first


class Choices:
    def __init__(self, scenario: Scenario, tool_rounds: int) -> None:
        self._outcomes = Outcomes(scenario.outcomes, tool_rounds)
        leave = Leave(shutdown_timeout(scenario.machine, None))
        self._stop = Choice("the run is stopped", (ROOT, leave), Cost.STOP)
        casts = [m if isinstance(m, Info) else Cast(m) for m in scenario.casts or ()]
        self._messages = [
            *((f"someone sends {show(cast.message)}", cast.message, cast) for cast in casts),
            *((f"someone calls {show(call)}", call, None) for call in scenario.calls or ()),
        ]

    def of(self, sim: Simulation) -> list[Choice]:
        if sim.root.outcome:
            return []
        choices: list[Choice] = []
        for running in sim.tasks():
            task = running.task
            failure = Cost.REPEATED_FAILURE if task.failures else Cost.FAILURE
            for label, outcome, fails in self._outcomes.of(sim.plan.machines[task.module], running):
                envelope = running.run, Finished(running.id, outcome, task.attempt)
                choices.append(Choice(label, envelope, failure if fails else Cost.FREE))
        restart = [Choice("the process dies and restarts", None, Cost.RESTART)] if choices else []
        choices += _awaited_events(sim)
        choices += self._outside_messages(sim)
        return choices + restart + ([] if sim.root.deadline else [self._stop])

    def by_label(self, sim: Simulation) -> dict[str, Choice]:
        """Return the choices by label. A label that repeats gets a number."""
        seen, labelled = Counter[str](), {}
        for choice in self.of(sim):
            seen[label := choice.label] += 1
            labelled[f"{label} (no. {seen[label]})" if seen[label] > 1 else label] = choice
        return labelled

    def _outside_messages(self, sim: Simulation) -> Iterator[Choice]:
        for run in sim.runs.values():
            if run.name is None and run.id != ROOT:
                continue
            member = sim.plan.machines[run.frames[0].place.flow]
            recipient = f" to {run.name}" if run.name else ""
            for label, message, cast in self._messages:
                if run.id == ROOT or any(flow.accepts(message) for flow in member.subtree()):
                    signal = cast or Call(message, Caller(sim.call_count + 1, run.id))
                    yield Choice(label + recipient, (run.id, signal), Cost.MESSAGE)


def _awaited_events(sim: Simulation) -> Iterator[Choice]:
    """Yield the choices for approvals, monitors, wind-ups, undelivered signals and timers."""
    for run, id, work in sim.pending_work("approval"):
        assert work.approval
        for verb, decision in _DECISIONS.items():
            yield Choice(f"a person {verb} {work.approval.name}", (run, Decide(id, decision)))
    for run, id, work in sim.pending_work("question"):
        assert isinstance(work.approval, Question)
        for value in work.approval.choices or [_sample_answer(work.approval.schema)]:
            label = f"a person answers {work.approval.name} with {show(value)}"
            yield Choice(label, (run, Decide(id, UserAnswer(value))))
        declined = Decide(id, UserAnswer(None, declined=True))
        yield Choice(f"a person declines to answer {work.approval.name}", (run, declined))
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
            if pending.due - earliest < TICK / 10:
                envelope = pending.run, Expired(pending.timer.id)
                yield Choice(_timer_label(sim, pending), envelope, due=pending.due)


def _sample_answer(schema: dict[str, Any]) -> Any:
    if schema.get("type") == "object":
        return {name: _sample_answer(part) for name, part in schema.get("properties", {}).items()}
    number = schema.get("minimum", 1)
    by_type = {"integer": number, "number": number, "boolean": True, "array": []}
    return schema.get("enum", [by_type.get(str(schema.get("type")), "text")])[0]


def _timer_label(sim: Simulation, pending: PendingTimer) -> str:
    if isinstance(owner := pending.owner, Task):
        name = sim.name_of(owner)
        return f"the task {name} times out" if owner.running else f"{name} is tried again"
    if owner is None or (event := pending.timer.event) is None:
        return "the time to stop runs out"
    what = f"timeout {event.name!r}" if event.name else f"{event.kind} timeout"
    return f"the {what} of {sim.member(owner).label} fires"


def apply_choice(sim: Simulation, choice: Choice) -> tuple[Simulation, list[RunEffect]]:
    now = sim.now + choice.wait
    return sim.after(choice.envelope, now if choice.due is None else max(now, choice.due))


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


def max_wait(sim: Simulation) -> float:
    """Return the longest wait before a timer must fire."""
    return min((timer.due for timer in sim.timers()), default=float("inf")) - sim.now - TICK / 2
