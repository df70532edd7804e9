"""A run with its children and all that surrounds them, as one value: a runtime with no loop.

Tasks, timers, names and monitors are read from the snapshots. So a world holds little else: the
time, who waits for a reply, what is on its way by name, and a history for invariants to count in.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from clickpen.core import effects, life
from clickpen.core.approvals import Approval
from clickpen.core.blueprint import Blueprint, Member, blueprint
from clickpen.core.engine import unborn
from clickpen.core.errors import NameTaken
from clickpen.core.events import Call, Cast, Done, Info
from clickpen.core.family import TURN, Deed, Family, Letter
from clickpen.core.machine import AnyMachine
from clickpen.core.sequence import Seq
from clickpen.core.signals import Begin, Decide, Expired, Finished, Stop
from clickpen.core.snapshot import Frame, Job, Snapshot, Task, Timer
from clickpen.core.updates import Emitted
from clickpen.llm.messages import ToolCall, ToolResult
from clickpen.runtime.memory import downfall

ROOT = "run"
MAX_TURNS = 20  # of talk among a run and its children, with no wait


class Running(NamedTuple):
    """A task under way. `name` is that of its tool if it runs one, and else of its method."""

    name: str
    args: tuple[Any, ...]
    run: str
    id: int
    task: Task


class Ticking(NamedTuple):
    due: float
    run: str
    timer: Timer
    frame: Frame | None  # None for the deadline of a shutdown
    task: Task | None


@dataclass(slots=True)
class World:
    """Nothing changes one once `after` has returned it."""

    plan: Blueprint
    runs: dict[str, Snapshot]
    now: float
    post: tuple[Letter, ...] = ()  # what the runtime has yet to deliver
    calls: dict[int, Any] = field(default_factory=dict)  # unanswered, by the caller's number
    callers: int = 0
    history: Seq[tuple[str, Any]] = field(default=Seq())

    @property
    def root(self) -> Snapshot:
        return self.runs[ROOT]

    def member(self, frame: Frame) -> Member:
        """The module that handles a frame's events."""
        return self.plan.members[frame.modules[-1] if frame.modules else frame.place.flow]

    def tasks(self) -> Iterator[Running]:
        for run in self.runs.values():
            over = life.settled(run, list(run.life.held)) if run.life and run.life.down else ()
            for frame in run.frames:
                for id, task in frame.work.items():
                    if type(task) is Task and task.running and id not in over:
                        yield Running(self.name_of(task), task.args, run.id, id, task)

    def name_of(self, task: Task) -> str:
        returns = self.plan.members[task.module].tasks[task.method][0]
        calls = [each for each in task.args if type(each) is ToolCall and returns is ToolResult]
        return calls[0].name if calls else task.method

    def timers(self) -> list[Ticking]:
        found = []
        for run in self.runs.values():
            own: list[tuple[Timer | None, Frame | None, Task | None]] = [(run.deadline, None, None)]
            for frame in run.frames:
                own += [(timer, frame, None) for timer in frame.timers.values()]
                own += [(w.timer, frame, w) for w in frame.work.values() if type(w) is Task]
            held = run.life.held if run.life else ()
            for timer, *whose in own:
                if timer and timer.id and not (held and Expired(timer.id) in held):
                    found.append(Ticking(timer.due, run.id, timer, *whose))  # type: ignore[arg-type]
        return found

    def jobs(self, kind: str) -> Iterator[tuple[str, int, Job]]:
        for run in self.runs.values():
            for frame in run.frames:
                for id, job in frame.work.items():
                    if type(job) is Job and job.kind == kind:
                        yield run.id, id, job

    def approvals(self) -> list[Approval]:
        return [job.approval for _, _, job in self.jobs("approval") if job.approval]

    def named(self, name: str) -> Snapshot | None:
        return next((run for run in self.runs.values() if run.name == name), None)

    def after(self, letter: Letter | None, now: float) -> tuple[World, list[Deed]]:
        """The world after a signal at this time; with no signal, after a restart."""
        family = Family(self.plan.root.machine, self.root)
        family.runs = dict(self.runs)
        post = self.post[1:] if self.post and letter is self.post[0] else self.post
        world = World(self.plan, family.runs, now, post, self.calls, self.callers, self.history)
        if letter:
            self._note(letter, world)
        deeds = family.turn(letter, now) if letter else family.restart(now)
        for turn in range(MAX_TURNS + 1):
            if not family.mail:
                break
            if turn == MAX_TURNS:
                family.mail.clear()
                talk = f"{MAX_TURNS * TURN:,} steps among a run and its children, with no wait"
                family.mail.append((ROOT, Stop(RecursionError(talk))))
            deeds += family.turn(None, now)
        for run, effect in deeds:
            if type(effect) in _OUTWARD:
                world._carry_out(run, effect)
        return world, deeds

    def _note(self, letter: Letter, world: World) -> None:
        run, signal = letter
        record = None
        if isinstance(signal, Call | Cast | Info):
            record = "sent", signal.message
            if isinstance(signal, Call):
                world.calls = self.calls | {signal.caller.id: signal.message}
                world.callers += 1
        elif isinstance(signal, Finished | Decide) and run in self.runs:
            found = (frame.work.get(signal.id) for frame in self.runs[run].frames)
            match signal, next(filter(None, found), None):
                case Finished(outcome=Done(value)), Task() as task:
                    failed = isinstance(value, ToolResult) and value.error
                    record = None if failed else ("finished", self.name_of(task))
                case Decide(decision=decision), Job(approval=Approval(name=name)):
                    record = ("approved", name) if decision.approved else None
        if record:
            world.history = world.history.append(record)

    def _carry_out(self, run: Snapshot, effect: effects.Effect) -> None:
        match effect:
            case effects.Respond(caller) if caller.id in self.calls:
                self.calls = {id: asked for id, asked in self.calls.items() if id != caller.id}
            case effects.StartTask(id, attempt):
                task = next((f.work[id] for f in run.frames if id in f.work), None)
                if isinstance(task, Task) and (attempt == 1 or not task.idempotent):
                    self.history = self.history.append(("started", self.name_of(task)))
            case effects.Publish(Emitted(value)):
                self.history = self.history.append(("emitted", value))
            case effects.Register(name) if (holder := self.named(name)) and holder.id != run.id:
                self.post = ((run.id, Stop(NameTaken(f"the name {name!r} is taken"))), *self.post)
            case effects.SendTo(name, message) if to := self.named(name):
                self.post += ((to.id, Cast(message)),)
            case effects.Fall(outcome) | effects.End(outcome) if run.name:
                if down := downfall(run, outcome):
                    watching = [each for each in self.jobs("monitor") if each[2].flow == run.name]
                    self.post += tuple((id, Finished(n, Done(down))) for id, n, _ in watching)


_OUTWARD = {
    *(effects.Respond, effects.StartTask, effects.Publish),
    *(effects.Register, effects.SendTo, effects.Fall, effects.End),
}


def genesis(
    machine: AnyMachine, input: Any, context: Any, now: float, durable: bool = False
) -> tuple[World, Letter]:
    """A world whose run waits for its first signal, and that signal."""
    root = unborn(machine, ROOT, context, None, durable)
    return World(blueprint(machine), {ROOT: root}, now), (ROOT, Begin(input))
