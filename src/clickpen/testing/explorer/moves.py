"""All that can happen next in a world.

Timers fire in the order in which they are due. Anything else may happen at any time before the
next of them: at once, or at one of the few later moments that would change what comes after.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from clickpen.core.approvals import Decision
from clickpen.core.effects import StartTimer
from clickpen.core.events import Call, Caller, Cast, Done, Down, Info
from clickpen.core.lifecycle import suspension
from clickpen.core.run_tree import Envelope, RunEffect
from clickpen.core.signals import Decide, Expired, Finished, Leave, WoundUp
from clickpen.core.supervisor import shutdown_timeout
from clickpen.testing.explorer.outcomes import Outcomes, show
from clickpen.testing.explorer.scenario import Scenario
from clickpen.testing.simulation import ROOT, Simulation, Ticking

MOMENT = 0.001  # seconds

# What a move uses up. All after MESSAGE are bad luck; RETRIED is a task's second failure or later.
FREE, MESSAGE, FAILURE, RESTART, STOP, RETRIED = range(6)

_DECISIONS = {"approves": Decision(True, by="someone"), "denies": Decision(False, by="someone")}


class Choice(NamedTuple):
    words: str
    envelope: Envelope | None  # None for a restart
    uses: int = FREE
    due: float | None = None  # of a timer
    wait: float = 0  # before it


class Moves:
    def __init__(self, scenario: Scenario, rounds: int) -> None:
        self._outcomes = Outcomes(scenario.outcomes, rounds)
        self._leave = Choice(
            "the run is stopped", (ROOT, Leave(shutdown_timeout(scenario.machine, None))), STOP
        )
        casts = [m if isinstance(m, Info) else Cast(m) for m in scenario.casts or ()]
        self._messages = [
            *((f"someone sends {show(each.message)}", each.message, each) for each in casts),
            *((f"someone calls {show(each)}", each, None) for each in scenario.calls or ()),
        ]

    def of(self, world: Simulation) -> list[Choice]:
        if world.root.outcome:
            return []
        moves: list[Choice] = []
        for each in world.tasks():
            member, task = world.plan.members[each.task.module], each.task
            for words, outcome, fault in self._outcomes.of(member, each):
                uses = FREE if not fault else RETRIED if task.failures else FAILURE
                moves.append(
                    Choice(words, (each.run, Finished(each.id, outcome, task.attempt)), uses)
                )
        restart = [Choice("the process dies and restarts", None, RESTART)] if moves else []
        moves += _own(world)
        moves += self._from_outside(world)
        return moves + restart + ([] if world.root.deadline else [self._leave])

    def _from_outside(self, world: Simulation) -> Iterator[Choice]:
        for run in world.runs.values():
            if run.name is None and run.id != ROOT:
                continue
            member, to = world.plan.members[run.frames[0].place.flow], run.name
            for words, message, cast in self._messages:
                if run.id == ROOT or any(each.accepts(message) for each in member.subtree()):
                    signal = cast or Call(message, Caller(world.callers + 1, run.id))
                    yield Choice(f"{words} to {to}" if to else words, (run.id, signal), MESSAGE)


def _own(world: Simulation) -> Iterator[Choice]:
    """What the run has asked for, other than tasks."""
    for run, id, job in world.jobs("approval"):
        assert job.approval
        for verb, decision in _DECISIONS.items():
            yield Choice(f"a person {verb} {job.approval.name}", (run, Decide(id, decision)))
    for run, id, job in world.jobs("monitor"):
        for reason in () if world.named(job.flow) else (None, "a sample failure"):
            words = f"the run {job.flow} {'fails' if reason else 'ends'}"
            yield Choice(words, (run, Finished(id, Done(Down(job.flow, reason)))))
    for child in world.runs.values():
        life = child.life
        if life and life.down and not life.reported and not suspension(life):
            yield Choice(f"{child.name or 'a child'} has wound up", (child.id, WoundUp()))
    if world.post:
        yield Choice(f"{show(world.post[0][1])} is delivered", world.post[0])
    elif timers := world.timers():
        first = min(each.due for each in timers)
        for each in timers:
            if each.due - first < MOMENT / 10:
                yield Choice(
                    _firing(world, each), (each.run, Expired(each.timer.id)), FREE, each.due
                )


def _firing(world: Simulation, each: Ticking) -> str:
    if each.task:
        name = world.name_of(each.task)
        return f"the task {name} times out" if each.task.running else f"{name} is tried again"
    if each.frame is None or (event := each.timer.event) is None:
        return "the time to stop runs out"
    what = f"timeout {event.name!r}" if event.name else f"{event.kind} timeout"
    return f"the {what} of {world.member(each.frame).label} fires"


def apply_choice(world: Simulation, move: Choice) -> tuple[Simulation, list[RunEffect]]:
    now = world.now + move.wait
    return world.after(move.envelope, now if move.due is None else max(now, move.due))


def delays(
    before: Simulation,
    move: Choice,
    after: Simulation,
    run_effects: list[RunEffect],
    times: list[Any],
) -> Any:
    """The waits before a move that would put its timers after others, or it after some `times`."""
    if move.due is not None or move.uses in (RESTART, STOP) or before.post or after.root.outcome:
        return ()
    now = before.now
    fresh = {effect.due for _, effect in run_effects if type(effect) is StartTimer}
    if not (fresh or times):
        return ()
    moments = {old - new for old in {each.due for each in after.timers()} - fresh for new in fresh}
    waits = {round(wait + MOMENT, 4) for wait in (*moments, *(time - now for time in times))}
    return sorted(wait for wait in waits if MOMENT < wait < latest(before))


def latest(world: Simulation) -> float:
    """The longest wait before a timer must fire."""
    return min((each.due for each in world.timers()), default=float("inf")) - world.now - MOMENT / 2


def by_words(moves: list[Choice]) -> dict[str, Choice]:
    """Moves that would read the same are numbered."""
    seen: Counter[str] = Counter()
    named = {}
    for move in moves:
        seen[move.words] += 1
        named[move.words + (f" (no. {seen[move.words]})" if seen[move.words] > 1 else "")] = move
    return named
