"""A run with its children and all that surrounds them, as one value: a runtime with no loop.

Tasks and timers are read from the snapshots. So a world holds little else: the time, the registry,
who waits for a reply, what is on its way by name, and a history for invariants to count in.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from clickpen.core import effects, lifecycle, registry
from clickpen.core.approvals import Approval
from clickpen.core.blueprint import Blueprint, MachineInfo, blueprint
from clickpen.core.engine import initial_snapshot
from clickpen.core.events import Call, Caller, Cast, Done, Info, Request
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import MAX_STEPS, Envelope, RunEffect, RunTree, refusal_in
from clickpen.core.sequence import Seq
from clickpen.core.signals import Begin, Decide, Expired, Finished, Stop
from clickpen.core.snapshot import Frame, PendingWork, Snapshot, Task, Timer, lineage
from clickpen.core.updates import Emitted, Transition
from clickpen.llm.messages import ToolCall, ToolResult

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
class Simulation:
    """Nothing changes one once `after` has returned it."""

    plan: Blueprint
    runs: dict[str, Snapshot]
    now: float
    # The names whose holders are known. Any other is taken to be held by a run outside the world.
    # None means that there is no outside, as in a `Runtime` with no other run.
    known_names: frozenset[str] | None = None
    names: registry.MemoryNames = field(default_factory=registry.MemoryNames)
    mailbox: tuple[
        tuple[Envelope, registry.SendByName | None], ...
    ] = ()  # with the send, to bounce
    calls: dict[int, Any] = field(default_factory=dict)  # unanswered, by the caller's number
    callers: int = 0
    history: Seq[tuple[str, Any]] = field(default=Seq())

    @property
    def root(self) -> Snapshot:
        return self.runs[ROOT]

    @property
    def post(self) -> tuple[Envelope, ...]:
        """The signals that the runtime has yet to deliver."""
        return tuple(envelope for envelope, _ in self.mailbox) if self.mailbox else ()

    def member(self, frame: Frame) -> MachineInfo:
        """The module that handles a frame's events."""
        return self.plan.members[frame.modules[-1] if frame.modules else frame.place.flow]

    def tasks(self) -> Iterator[Running]:
        for run in self.runs.values():
            over = (
                lifecycle.finished_work_ids(run, list(run.life.held))
                if run.life and run.life.down
                else ()
            )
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

    def jobs(self, kind: str) -> Iterator[tuple[str, int, PendingWork]]:
        for run in self.runs.values():
            for frame in run.frames:
                for id, job in frame.work.items():
                    if type(job) is PendingWork and job.kind == kind:
                        yield run.id, id, job

    def approvals(self) -> list[Approval]:
        return [job.approval for _, _, job in self.jobs("approval") if job.approval]

    def named(self, name: str) -> Snapshot | None:
        return self.runs.get(self.names.lookup(name) or "")

    def after(self, envelope: Envelope | None, now: float) -> tuple[Simulation, list[RunEffect]]:
        """The world after a signal at this time; with no signal, after a restart."""
        tree = RunTree(self.plan.root.machine, self.root)
        tree.runs = dict(self.runs)
        mailbox, send = self.mailbox, None
        if mailbox and envelope is mailbox[0][0]:
            mailbox, send = mailbox[1:], mailbox[0][1]
        carried = self.known_names, self.names, mailbox, self.calls, self.callers, self.history
        world = Simulation(self.plan, tree.runs, now, *carried)
        if envelope:
            self._note(envelope, world)
        run_effects = tree.advance(envelope, now) if envelope else tree.restart(now)
        if send and (refusal := refusal_in(run_effects)):
            world._notify(tree, registry.bounce(send.sender, send.name, str(refusal)))
        for turn in range(MAX_TURNS + 1):
            if not tree.pending:
                break
            if turn == MAX_TURNS:
                tree.pending.clear()
                talk = f"{MAX_TURNS * MAX_STEPS:,} steps among a run and its children, with no wait"
                tree.pending.append((ROOT, Stop(RecursionError(talk))))
            run_effects += tree.advance(None, now)
        if envelope and isinstance(envelope[1], Begin):
            world.names = registry.MemoryNames(registry.initial_names(tree))
        for run, effect in run_effects:
            if type(effect) in _COUNTED:
                world._record(run, effect)
            elif type(effect) is not Transition and (op := registry.operation(run, effect)):
                if world.names is self.names:  # copy on write
                    monitors = {name: dict(keys) for name, keys in self.names.monitors.items()}
                    world.names = registry.MemoryNames(dict(self.names.holders), monitors)
                world._apply(tree, op)
        return world, run_effects

    def _note(self, envelope: Envelope, world: Simulation) -> None:
        run, signal = envelope
        record = None
        if isinstance(signal, Call | Cast | Info):
            record = "sent", _as_sent(signal.message)
            if isinstance(signal, Call):
                world.calls = self.calls | {signal.caller.id: record[1]}
                world.callers += 1
        elif isinstance(signal, Finished | Decide) and run in self.runs:
            found = (frame.work.get(signal.id) for frame in self.runs[run].frames)
            match signal, next(filter(None, found), None):
                case Finished(outcome=Done(value)), Task() as task:
                    failed = isinstance(value, ToolResult) and value.error
                    record = None if failed else ("finished", self.name_of(task))
                case Decide(decision=decision), PendingWork(approval=Approval(name=name)):
                    record = ("approved", name) if decision.approved else None
        if record:
            world.history = world.history.append(record)

    def _record(self, run: Snapshot, effect: effects.Effect) -> None:
        match effect:
            case effects.Respond(caller) if caller.id in self.calls:
                self.calls = {id: asked for id, asked in self.calls.items() if id != caller.id}
            case effects.StartTask(id, attempt) if not self._lost_its_name(run):
                task = next((f.work[id] for f in run.frames if id in f.work), None)
                if isinstance(task, Task) and (attempt == 1 or not task.idempotent):
                    self.history = self.history.append(("started", self.name_of(task)))
            case effects.Publish(Emitted(value)):
                self.history = self.history.append(("emitted", value))

    def _lost_its_name(self, run: Snapshot) -> bool:
        clashes = (id for id, signal in self.post if lifecycle.is_name_clash(signal))
        return any(id in lineage(run.id) for id in clashes)

    def _apply(self, tree: RunTree, op: registry.Operation) -> None:
        if self.known_names is not None:
            match op:
                case registry.ClaimName(_, name):
                    self.known_names |= {name}
                case registry.SendByName(_, name, message) if self._is_outside(name):
                    return self._hand_over_calls(message)
                case registry.AddMonitor(_, name) if self._is_outside(name):
                    return None  # the explorer ends that run at every possible moment
        for envelope in registry.apply(op, self.names, self._deliver):
            self._notify(tree, envelope)

    def _is_outside(self, name: str) -> bool:
        known = name in (self.known_names or ())
        return not known and all(run.name != name for run in self.runs.values())

    def _hand_over_calls(self, message: Any) -> None:
        """Forget the calls inside a message, which its receiver must answer."""
        parts = (message, *(getattr(message, name) for name in _fields(message)))
        passed = [getattr(part, "caller", part) for part in parts]
        ids = {caller.id for caller in passed if isinstance(caller, Caller)}
        self.calls = {id: asked for id, asked in self.calls.items() if id not in ids}

    def _deliver(self, holder: str, send: registry.SendByName) -> str | None:
        try:
            if run := self.runs.get(holder):  # else it has ended, and its turn will refuse this
                self.plan.check_message(send.message, run.frames[0].place.flow)
        except TypeError as error:
            return str(error)
        if len(self.mailbox) >= registry.MAX_UNREAD:
            return registry.MAILBOX_FULL
        self.mailbox += (((holder, Cast(send.message)), send),)
        return None

    def _notify(self, tree: RunTree, envelope: Envelope) -> None:
        if lifecycle.is_name_clash(envelope[1]):
            self.mailbox = ((envelope, None), *self.mailbox)
        elif not registry.unwanted_bounce(tree, envelope):
            self.mailbox += ((envelope, None),)


def _as_sent(message: Any) -> Any:
    """A request without the caller that its `Call` has filled in."""
    if isinstance(message, Request):
        object.__setattr__(message := copy(message), "caller", None)
    return message


def _fields(value: object) -> Any:
    return getattr(value, "__dataclass_fields__", ())


_COUNTED = {effects.Respond, effects.StartTask, effects.Publish}


def genesis(
    machine: AnyMachine, input: Any, context: Any, now: float, durable: bool | None = None
) -> tuple[Simulation, Envelope]:
    """A world whose run waits for its first signal, and that signal.

    The explorer passes `durable`, and its world may have runs outside. A `Driver` has none.
    """
    root = initial_snapshot(machine, ROOT, context, None, bool(durable))
    known_names = None if durable is None else frozenset[str]()
    return Simulation(blueprint(machine), {ROOT: root}, now, known_names), (ROOT, Begin(input))
