"""A run tree and its surroundings as one value: a runtime without an event loop.

Tasks and timers are read from the snapshots, so a simulation holds little else. It does not change
after `after` has returned it, which lets the explorer branch from it.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from clickpen.core import effects, lifecycle, registry
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import Blueprint, MachineInfo, blueprint
from clickpen.core.engine import initial_snapshot
from clickpen.core.errors import class_names
from clickpen.core.events import Call, Caller, Cast, Done, Event, Info, Request
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import MAX_STEPS, Envelope, RunEffect, RunTree, pop_refusal
from clickpen.core.sequence import Seq
from clickpen.core.signals import Begin, Decide, Expired, Finished, Stop
from clickpen.core.snapshot import (
    SEPARATOR,
    Frame,
    PendingWork,
    Routed,
    Snapshot,
    Task,
    Timer,
    lineage,
)
from clickpen.core.updates import Emitted, Transition
from clickpen.flows.task_kinds import task_name
from clickpen.llm.messages import ToolResult

ROOT = "run"
MAX_ADVANCES = 20  # A run tree that still has pending signals after this many is stopped.
_RECORDED = {effects.Respond, effects.StartTask, effects.Publish}


class RunningTask(NamedTuple):
    name: str  # the tool's name for a tool task, and else the method's
    args: tuple[Any, ...]
    run: str
    id: int
    task: Task


class PendingTimer(NamedTuple):
    due: float
    run: str
    timer: Timer
    owner: Frame | Task | None  # None for the deadline of a shutdown


class _SimulatedTree(RunTree):
    __slots__ = ()

    def _is_interrupt(self, error: BaseException) -> bool:
        """Also let pytest end the test, as its timeout does from within any step."""
        return super()._is_interrupt(error) or "OutcomeException" in class_names(error)


@dataclass(slots=True)
class Simulation:
    plan: Blueprint
    runs: dict[str, Snapshot]
    now: float
    outside: frozenset[str] | None  # names that outside runs hold; None means all but `claimed`
    claimed: frozenset[str] = frozenset()
    names: registry.MemoryNames = field(default_factory=registry.MemoryNames)
    # Each undelivered signal is paired with the send that caused it, so that it can bounce.
    mailbox: tuple[tuple[Envelope, registry.SendByName | None], ...] = ()
    calls: dict[int, Any] = field(default_factory=dict)  # unanswered messages, by caller id
    call_count: int = 0
    history: Seq[tuple[str, Any]] = field(default=Seq())  # the events that invariants can count
    effected: frozenset[str] = frozenset()  # tasks whose attempt that was cut off took effect

    @property
    def root(self) -> Snapshot:
        return self.runs[ROOT]

    @property
    def undelivered(self) -> tuple[Envelope, ...]:
        return tuple(envelope for envelope, _ in self.mailbox) if self.mailbox else ()

    def member(self, frame: Frame) -> MachineInfo:
        """Return the module that handles a frame's events."""
        return self.plan.machines[frame.modules[-1] if frame.modules else frame.place.flow]

    def named(self, name: str) -> Snapshot | None:
        return self.runs.get(self.names.lookup(name) or "")

    def tasks(self) -> Iterator[RunningTask]:
        for run in self.runs.values():
            life = run.life
            finished = lifecycle.finished_work_ids(run, [*life.held]) if life and life.down else ()
            for frame in run.frames:
                for id, task in frame.work.items():
                    if type(task) is Task and task.running and id not in finished:
                        yield RunningTask(self.name_of(task), task.args, run.id, id, task)

    def name_of(self, task: Task) -> str:
        return task_name(self.plan.machines[task.module], task.method, task.args)

    def timers(self) -> list[PendingTimer]:
        found = []
        for run in self.runs.values():
            timers: list[tuple[Timer | None, Frame | Task | None]] = [(run.deadline, None)]
            for frame in run.frames:
                timers += [(timer, frame) for timer in frame.timers.values()]
                timers += [(work.timer, work) for work in frame.work.values() if type(work) is Task]
            held = run.life.held if run.life else ()
            for timer, owner in timers:
                if timer and timer.id and not (held and Expired(timer.id) in held):
                    found.append(PendingTimer(timer.due, run.id, timer, owner))
        return found

    def pending_work(self, kind: str) -> Iterator[tuple[str, int, PendingWork]]:
        for run in self.runs.values():
            for frame in run.frames:
                for id, work in frame.work.items():
                    if type(work) is PendingWork and work.kind == kind:
                        yield run.id, id, work

    def postponed(self) -> list[Event]:
        frames = (frame for run in self.runs.values() for frame in run.frames)
        items = (item for frame in frames for item in frame.postponed)
        return [item.event if isinstance(item, Routed) else item for item in items]

    def count(self, kind: str, what: object) -> int:
        """Count the history entries of this kind that equal `what`, or are instances of it."""
        values = (value for entry, value in reversed(self.history) if entry == kind)
        return sum(isinstance(v, what) if isinstance(what, type) else v == what for v in values)

    def after(self, envelope: Envelope | None, now: float) -> tuple[Simulation, list[RunEffect]]:
        """Return the simulation after a signal, or after a restart if there is no signal."""
        tree = _SimulatedTree(self.plan.root.machine, self.root)
        tree.runs = dict(self.runs)
        mailbox, send = self.mailbox, None
        if mailbox and envelope is mailbox[0][0]:
            mailbox, send = mailbox[1:], mailbox[0][1]
        carried = self.claimed, self.names, mailbox, self.calls, self.call_count, self.history
        sim = Simulation(self.plan, tree.runs, now, self.outside, *carried, self.effected)
        if envelope:
            sim._record_signal(envelope)
        run_effects = tree.advance(envelope, now) if envelope else tree.restart(now)
        if send and (refusal := pop_refusal(run_effects)):
            sim._post(tree, registry.bounce(send.sender, send.name, str(refusal)))
        for advances in range(MAX_ADVANCES + 1):
            if not tree.pending:
                break
            if advances == MAX_ADVANCES:
                tree.pending.clear()
                why = "steps among a run and its children, with no wait"
                error = RecursionError(f"{MAX_ADVANCES * MAX_STEPS:,} {why}")
                tree.pending.append((ROOT, Stop(error)))
            run_effects += tree.advance(None, now)
        if envelope and isinstance(envelope[1], Begin):
            sim.names = registry.MemoryNames(registry.initial_names(tree))
        for run, effect in run_effects:
            if type(effect) in _RECORDED:
                sim._record_effect(run, effect)
            elif type(effect) is not Transition and (op := registry.operation(run, effect)):
                if sim.names is self.names:  # copy on write
                    monitors = {name: dict(keys) for name, keys in self.names.monitors.items()}
                    sim.names = registry.MemoryNames(dict(self.names.holders), monitors)
                sim._apply(tree, op)
        return sim, run_effects

    def _record_signal(self, envelope: Envelope) -> None:
        run, signal = envelope
        if isinstance(signal, Call | Cast | Info):
            message = signal.message
            if isinstance(message, Request):  # Drop the caller that its `Call` has filled in.
                object.__setattr__(message := copy(message), "caller", None)
            self.history = self.history.append(("sent", message))
            if isinstance(signal, Call):
                self.calls = self.calls | {signal.caller.id: message}
                self.call_count += 1
        elif isinstance(signal, Finished | Decide) and run in self.runs:
            match signal, find_work(self.runs[run], signal.id):
                case Finished(outcome=Done(value)), Task() as task:
                    counted = f"{run}{SEPARATOR}{signal.id}" in self.effected
                    if not (counted or (isinstance(value, ToolResult) and value.error)):
                        self.history = self.history.append(("finished", self.name_of(task)))
                case Decide(decision=Decision(True)), PendingWork(approval=Approval(name=name)):
                    self.history = self.history.append(("approved", name))

    def _record_effect(self, run: Snapshot, effect: effects.Effect) -> None:
        match effect:
            case effects.Respond(caller) if caller.id in self.calls:
                self.calls = {id: message for id, message in self.calls.items() if id != caller.id}
            case effects.StartTask(id, attempt) if not self._lost_name_clash(run):
                task = find_work(run, id)
                if isinstance(task, Task) and (attempt == 1 or not task.idempotent):
                    self.history = self.history.append(("started", self.name_of(task)))
            case effects.Publish(Emitted(value)):
                self.history = self.history.append(("emitted", value))

    def _lost_name_clash(self, run: Snapshot) -> bool:
        losers = (id for id, signal in self.undelivered if lifecycle.is_name_clash(signal))
        return any(id in lineage(run.id) for id in losers)

    def _apply(self, tree: RunTree, op: registry.Operation) -> None:
        match op:
            case registry.ClaimName(_, name):
                self.claimed |= {name}
            case registry.SendByName(_, name, message) if self._is_outside(name):
                child = next((run for run in self.runs.values() if run.name == name), None)
                if child is None:
                    return self._forget_calls_in(message)  # The receiver must answer them.
                self.names.claim(name, child.id)  # The child was spawned in this step.
            case registry.AddMonitor(key, name) if self._is_outside(name):
                return self.names.add_monitor(name, key)
        for envelope in registry.apply(op, self.names, self._enqueue_send):
            self._post(tree, envelope)

    def _is_outside(self, name: str) -> bool:
        if self.outside is not None:
            return name in self.outside and not self.names.lookup(name)
        return name not in self.claimed and all(run.name != name for run in self.runs.values())

    def _forget_calls_in(self, message: Any) -> None:
        fields = [getattr(message, name) for name in getattr(message, "__dataclass_fields__", ())]
        callers = [getattr(part, "caller", part) for part in (message, *fields)]
        ids = {caller.id for caller in callers if isinstance(caller, Caller)}
        self.calls = {id: call for id, call in self.calls.items() if id not in ids}

    def _enqueue_send(self, holder: str, send: registry.SendByName) -> str | None:
        try:
            if run := self.runs.get(holder):  # A run that has ended refuses it on delivery.
                self.plan.check_message(send.message, run.frames[0].place.flow)
        except TypeError as error:
            return str(error)
        if len(self.mailbox) >= registry.MAX_UNREAD:
            return registry.MAILBOX_FULL
        self.mailbox += (((holder, Cast(send.message)), send),)
        return None

    def _post(self, tree: RunTree, envelope: Envelope) -> None:
        if lifecycle.is_name_clash(envelope[1]):
            self.mailbox = ((envelope, None), *self.mailbox)
        elif not registry.unwanted_bounce(tree, envelope):
            self.mailbox += ((envelope, None),)


def new_simulation(
    machine: AnyMachine, context: Any, now: float, *, durable: bool, outside: frozenset[str] | None
) -> Simulation:
    """Return a simulation whose run waits for its `Begin` signal."""
    root = initial_snapshot(machine, ROOT, context, None, durable)
    return Simulation(blueprint(machine), {ROOT: root}, now, outside)


def find_work(run: Snapshot, id: int) -> Task | PendingWork | None:
    return next((frame.work[id] for frame in run.frames if id in frame.work), None)
