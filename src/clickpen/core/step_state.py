"""The mutable copy of a snapshot that one step works on. The original is never changed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import TypeAlias

from clickpen.core.blueprint import Blueprint, MachineInfo
from clickpen.core.effects import CancelTimer, Effect, Publish, StartTimer
from clickpen.core.events import Done, Event, Failed, Timeout
from clickpen.core.machine import StepScope
from clickpen.core.signals import Begin, Signal
from clickpen.core.snapshot import SEPARATOR, Frame, PendingWork, Routed, Snapshot, Task, Timer
from clickpen.core.updates import Emitted

CallbackObserver: TypeAlias = Callable[[str, object], None]  # takes a callback's machine and state


class WorkingFrame(Frame):
    """A frame, plus the queues that exist only during a step.

    `timers`, `gates` and `owed` are mostly empty, and an empty one is shared with the snapshot. So
    code that adds to one first replaces it, as in `flow.gates = flow.gates or {}`.
    """

    __slots__ = ("depth", "info", "queue", "ready")

    def __init__(self, frame: Frame, depth: int, blueprint: Blueprint) -> None:
        self.place, self.modules = frame.place, frame.modules
        self.state, self.data, self.postponed = frame.state, frame.data, frame.postponed
        self.work, self.depth = {**frame.work}, depth
        self.timers = frame.timers and {**frame.timers}
        self.gates = frame.gates and {**frame.gates}
        self.owed = frame.owed and {**frame.owed}
        self.info = blueprint.machines[frame.place.flow]
        self.queue: deque[Event | Routed | Begin] = deque()
        self.ready: dict[str, Timeout] = {}  # zero-length timeouts, in order

    def freeze(self) -> Frame:
        return Frame(
            self.place,
            self.modules,
            self.state,
            self.data,
            self.postponed,
            self.timers,
            self.work,
            self.gates,
            self.owed,
        )


class StepState(StepScope):
    """A run during a step. `inbox` holds the signals that wait until every flow is idle."""

    __slots__ = (
        "before",
        "blueprint",
        "callbacks",
        "counter",
        "deadline",
        "effects",
        "event",
        "flow",
        "flows",
        "id",
        "inbox",
        "observe",
        "outcome",
        "record",
        "resumable",
        "supervision",
        "tree",
    )

    def __init__(
        self, blueprint: Blueprint, snapshot: Snapshot, now: float, observe: CallbackObserver | None
    ) -> None:
        self.blueprint, self.before, self.observe = blueprint, snapshot, observe
        self.supervision, self.deadline = snapshot.life, snapshot.deadline
        self.id = self.run_id = snapshot.id
        self.context, self.counter, self.now = snapshot.context, snapshot.counter, now
        self.step, self.at = None, (None, None)
        self.flows: list[WorkingFrame] = []
        for frame in snapshot.frames:
            self.flows.append(WorkingFrame(frame, len(self.flows), blueprint))
        self.flow: WorkingFrame  # the flow whose callback runs
        self.event: Event | None  # the event of that callback, or None in `init`
        self.inbox: list[Signal | Routed] = []
        self.effects: list[Effect] = []
        self.outcome: Done | Failed | None = None
        self.tree: Mapping[str, Snapshot] | None = None  # the runs of its tree, by id
        self.record = snapshot.record  # A child's step borrows the record of its root.
        self.resumable = False  # If True, a crash discards this step and the run lives on.
        self.callbacks = 0.0  # counted against MAX_CALLBACKS

    def freeze(self) -> Snapshot:
        flows, before = self.flows, self.before
        frames = (flows[0].freeze(),) if len(flows) == 1 else tuple(map(WorkingFrame.freeze, flows))
        return Snapshot(
            self.id,
            before.context,
            before.enclosing,
            self.counter,
            frames,
            self.outcome,
            before.name,
            before.durable,
            self.supervision,
            self.deadline,
            None if before.enclosing else self.record,
        )

    def new_id(self) -> int:
        self.counter += 1
        return self.counter

    def work_name(self, id: int) -> str:
        """Return a globally unique name for some work: a child's id, or an idempotency key."""
        return f"{self.id}{SEPARATOR}{id}"

    def top(self, flow: WorkingFrame) -> MachineInfo:
        """Return the callback module on top of a flow's module stack."""
        return self.blueprint.machines[flow.modules[-1]] if flow.modules else flow.info

    def find(self, id: int) -> tuple[WorkingFrame, Task | PendingWork] | None:
        """Return the work with this id and the flow that owns it, or None if the work has ended."""
        for flow in self.flows:
            if id in flow.work:
                return flow, flow.work[id]
        return None

    def has_responder(self, flow: WorkingFrame, request: object) -> bool:
        """Return True if a flow that encloses this one answers the request."""
        for outer in self.flows[: flow.depth]:
            if outer.info.answers(request):
                return True
        return bool(self.before.enclosing) and self.has_outer_responder(request)

    def has_outer_responder(self, request: object) -> bool:
        """Return True if an enclosing flow in another run answers the request."""
        members = self.blueprint.machines
        return any(members[name].answers(request) for name in self.before.enclosing)

    def emit(self, flow: WorkingFrame, value: object) -> None:
        self.blueprint.storable.require(value, "the emitted value")
        self.effects.append(Publish(Emitted(value, flow.place.path), flow.place.via))

    def start_timer(self, after: float, event: Timeout | None = None) -> Timer:
        timer = Timer(self.new_id(), self.now + after, event)
        self.effects.append(StartTimer(timer.id, timer.due))
        return timer

    def cancel_timer(self, timer: Timer | None) -> None:
        if timer is not None:
            self.effects.append(CancelTimer(timer.id))


def work_id_of(name: str) -> int:
    return int(name.rpartition(SEPARATOR)[2])
