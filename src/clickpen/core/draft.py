"""The working copy of a snapshot, which one step changes freely and then seals."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from clickpen.core.blueprint import Blueprint, Member
from clickpen.core.effects import CancelTimer, Effect, StartTimer
from clickpen.core.events import Done, Event, Failed, Timeout
from clickpen.core.scope import InStep
from clickpen.core.signals import Begin, Signal
from clickpen.core.snapshot import SEPARATOR, Frame, Job, Routed, Snapshot, Task, Timer

Observer: TypeAlias = Callable[[str, object], None]  # told the machine and state of each callback


class Flow(Frame):
    """A frame, with the queues that exist only during a step."""

    __slots__ = ("depth", "member", "queue", "ready")

    def __init__(self, frame: Frame, depth: int, blueprint: Blueprint) -> None:
        self.place, self.modules = frame.place, frame.modules
        self.state, self.data, self.postponed = frame.state, frame.data, frame.postponed
        self.timers, self.work, self.gates = {**frame.timers}, {**frame.work}, {**frame.gates}
        self.owed, self.depth = {**frame.owed}, depth
        self.member = blueprint.members[frame.place.flow]
        self.queue: deque[Event | Routed | Begin] = deque()
        self.ready: dict[str, Timeout] = {}  # timers of length zero, in order

    def sealed(self) -> Frame:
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


class Draft:
    """A run during a step. `inbox` has signals that wait until every flow is idle."""

    __slots__ = (
        "before",
        "blueprint",
        "cost",
        "counter",
        "deadline",
        "effects",
        "flows",
        "id",
        "inbox",
        "life",
        "now",
        "observe",
        "outcome",
        "resumable",
        "scope",
    )

    def __init__(
        self, blueprint: Blueprint, snapshot: Snapshot, now: float, observe: Observer | None
    ) -> None:
        self.blueprint, self.before, self.now, self.observe = blueprint, snapshot, now, observe
        self.life, self.deadline = snapshot.life, snapshot.deadline
        self.id, self.counter = snapshot.id, snapshot.counter
        self.flows: list[Flow] = []
        for frame in snapshot.frames:
            self.flows.append(Flow(frame, len(self.flows), blueprint))
        self.inbox: deque[Signal | Routed] = deque()
        self.effects: list[Effect] = []
        self.outcome: Done | Failed | None = None
        self.resumable = False  # whether a crash would only throw this step away
        self.scope = InStep(snapshot.id, snapshot.context, now)
        self.cost = 0.0  # how many callbacks this step has made

    def sealed(self) -> Snapshot:
        flows, before = self.flows, self.before
        frames = (flows[0].sealed(),) if len(flows) == 1 else tuple(map(Flow.sealed, flows))
        return Snapshot(
            self.id,
            before.context,
            before.enclosing,
            self.counter,
            frames,
            self.outcome,
            before.name,
            before.durable,
            self.life,
            self.deadline,
        )

    def new_id(self) -> int:
        self.counter += 1
        return self.counter

    def name_of(self, id: int) -> str:
        """A name for some work that no other run shares: a child's id, or an idempotency key."""
        return f"{self.id}{SEPARATOR}{id}"

    def top(self, flow: Flow) -> Member:
        """The module that handles a flow's events."""
        return self.blueprint.members[flow.modules[-1]] if flow.modules else flow.member

    def find(self, id: int) -> tuple[Flow, Task | Job] | None:
        """The work with this id, and the flow that it belongs to, unless it is over."""
        for flow in self.flows:
            if id in flow.work:
                return flow, flow.work[id]
        return None

    def start_timer(self, after: float, event: Timeout | None = None) -> Timer:
        timer = Timer(self.new_id(), self.now + after, event)
        self.effects.append(StartTimer(timer.id, timer.due))
        return timer

    def cancel_timer(self, timer: Timer | None) -> None:
        if timer is not None:
            self.effects.append(CancelTimer(timer.id))


def number(name: str) -> int:
    """The reverse of `Draft.name_of`."""
    return int(name.rpartition(SEPARATOR)[2])
