"""A run between two steps, as plain data.

A step continues until nothing is queued, so a snapshot has no queue. `Frame` and `Snapshot` are not
frozen, for speed, but nothing mutates them after `step` has returned them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from clickpen.core.approvals import Approval
from clickpen.core.events import Call, Caller, Cast, Done, Event, Failed, Info, Timeout
from clickpen.core.fast_init import fast_init
from clickpen.core.orders import Scope
from clickpen.core.questions import Question
from clickpen.core.record import Record
from clickpen.core.retry import Retry
from clickpen.core.sequence import Seq
from clickpen.core.signals import Signal

SEPARATOR = "~"  # between a run's id and the number of its task or child


@fast_init
@dataclass(frozen=True, slots=True)
class Timer:
    id: int
    due: float
    event: Timeout | None = None  # None for a task's timer


@fast_init
@dataclass(frozen=True, slots=True)
class Task:
    """A task in flight. Its timer is its timeout while it runs, and its backoff while it waits."""

    key: str
    scope: Scope
    module: str
    method: str
    args: tuple[Any, ...]
    timeout: float | None
    retry: Retry | None
    idempotent: bool
    attempt: int = 0
    failures: int = 0
    running: bool = False
    timer: Timer | None = None
    crashes: int = 0  # crashes that its failures have caused, in a run that resumes


@fast_init
@dataclass(frozen=True, slots=True)
class PendingWork:
    """Work in flight other than a task. `flow` names its machine, or the run that it monitors."""

    key: str
    scope: Scope
    kind: Literal["delegate", "child", "consult", "monitor", "approval", "question"]
    flow: str = ""
    supervised: bool = False  # A supervised child keeps its entry after it goes down.
    approval: Approval | Question | None = None


@fast_init
@dataclass(frozen=True, slots=True)
class Routed:
    """A message that may be passed outward, as far as the flow at the depth `floor`."""

    event: Call | Cast | Info
    floor: int = 0


@fast_init
@dataclass(frozen=True, slots=True)
class FlowPath:
    """A flow's position. `path` has the key, and `via` the id, of each flow from the root down."""

    flow: str
    path: tuple[str, ...] = ()
    via: tuple[str, ...] = ()


@dataclass(slots=True)
class Frame:
    """One flow of a run: the run's own machine, or a delegate."""

    place: FlowPath
    modules: tuple[str, ...]  # empty until its init has returned
    state: Any
    data: Any
    postponed: Seq[Event | Routed]
    timers: dict[str, Timer]
    work: dict[int, Task | PendingWork]
    gates: dict[int, tuple[str, Literal["hold", "mute"]]]  # by work id: its key, and its mode
    owed: dict[Caller, Any]  # unanswered calls; for a root flow, only consultations


@dataclass(frozen=True, slots=True)
class SupervisionState:
    """The state that a supervised run keeps across its restarts."""

    resume: bool  # If True, a crash suspends the run at its last good step.
    down: Done | Failed | None = None
    reported: bool = False  # True once its supervisor knows that it is down
    held: Seq[Signal] = field(default=Seq())  # signals that arrived while it was down
    crashes: int = 0  # consecutive crashes on the first held signal


@dataclass(slots=True)
class Snapshot:
    """The whole state of a run. `frames` has its own machine first, and then each delegate."""

    id: str
    context: Any
    enclosing: tuple[str, ...]  # for a child, the flows that enclose it in other runs
    counter: int
    frames: tuple[Frame, ...]
    outcome: Done | Failed | None = None
    name: str | None = None
    durable: bool = False
    life: SupervisionState | None = None
    deadline: Timer | None = None  # set during a graceful stop
    record: Record | None = None  # only in a root run whose machine has rules

    @property
    def state(self) -> Any:
        """The state of the run's own machine."""
        return self.frames[0].state

    @property
    def data(self) -> Any:
        """The data of the run's own machine."""
        return self.frames[0].data

    @property
    def approvals(self) -> list[Approval]:
        """The approvals that wait in this run and its delegates."""
        return [request for request in waiting_in(self.frames) if isinstance(request, Approval)]

    @property
    def questions(self) -> list[Question]:
        """The questions that wait in this run and its delegates."""
        return [request for request in waiting_in(self.frames) if isinstance(request, Question)]


def waiting_in(frames: Iterable[Frame]) -> list[Approval | Question]:
    """Return the approvals and questions that wait in these flows."""
    work = (entry for frame in frames for entry in frame.work.values())
    return [item.approval for item in work if isinstance(item, PendingWork) and item.approval]


_NO_EVENTS: Seq[Any] = Seq()
EMPTY: dict[Any, Any] = {}  # safe to share, since a step adds only to its own copy of a table


def initial_frame(place: FlowPath) -> Frame:
    return Frame(place, (), None, None, _NO_EVENTS, EMPTY, EMPTY, EMPTY, EMPTY)


def parent_of(id: str) -> str:
    """Return the id of the run that started this one, or "" for a root run."""
    return id.rpartition(SEPARATOR)[0]


def root_of(id: str) -> str:
    return id.partition(SEPARATOR)[0]


def lineage(run: str) -> list[str]:
    """Return this id and the ids of the run's ancestors, nearest first."""
    ids = [run]
    while SEPARATOR in run:
        ids.append(run := parent_of(run))
    return ids
