"""A run between two steps, as plain data.

A step goes on until nothing is queued, so a snapshot has no queue. Its classes are not frozen, for
speed, but nothing changes one once `step` has returned it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from clickpen.core.approvals import Approval
from clickpen.core.events import Call, Caller, Cast, Done, Event, Failed, Info, Timeout
from clickpen.core.orders import Scope
from clickpen.core.retry import Retry
from clickpen.core.sequence import Seq
from clickpen.core.signals import Signal
from clickpen.core.values import quick

SEPARATOR = "~"  # between a run's id and the number of its task or child


@quick
@dataclass(frozen=True, slots=True)
class Timer:
    id: int
    due: float
    event: Timeout | None = None  # None for a task's own timer


@quick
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
    crashes: int = 0  # that its failures have caused in a run that resumes


@quick
@dataclass(frozen=True, slots=True)
class Job:
    """Work in flight that is no task. `flow` is its machine, or the name that is monitored."""

    key: str
    scope: Scope
    kind: Literal["delegate", "child", "consult", "monitor", "approval"]
    flow: str = ""
    supervised: bool = False  # so it stays after it has reported its end
    approval: Approval | None = None


@quick
@dataclass(frozen=True, slots=True)
class Routed:
    """A message that may travel outward, as far as the flow at the depth `floor`."""

    event: Call | Cast | Info
    floor: int = 0


@quick
@dataclass(frozen=True, slots=True)
class Place:
    """Where a flow runs. `path` and `via` give the key and the id of each flow down to it."""

    flow: str
    path: tuple[str, ...] = ()
    via: tuple[str, ...] = ()


@dataclass(slots=True)
class Frame:
    """One flow of a run: the run's own machine, or a delegate."""

    place: Place
    modules: tuple[str, ...]  # empty until its init has returned
    state: Any
    data: Any
    postponed: Seq[Event | Routed]
    timers: dict[str, Timer]
    work: dict[int, Task | Job]
    gates: dict[int, tuple[str, Literal["hold", "mute"]]]  # by work id: its key, and which kind
    owed: dict[Caller, Any]  # calls taken and not answered; of a root flow, only consultations


@dataclass(frozen=True, slots=True)
class Life:
    """What a supervised run keeps across its restarts."""

    resume: bool  # whether a crash keeps the last step
    down: Done | Failed | None = None
    reported: bool = False  # whether its supervisor has been told that it is down
    held: Seq[Signal] = field(default=Seq())  # what came while it was down
    crashes: int = 0  # in a row, on the first of those


@dataclass(slots=True)
class Snapshot:
    """All that there is to know about a run. `frames` has its machine, then each delegate."""

    id: str
    context: Any
    enclosing: tuple[str, ...]  # for a child, the flows around it in other runs
    counter: int
    frames: tuple[Frame, ...]
    outcome: Done | Failed | None = None
    name: str | None = None
    durable: bool = False
    life: Life | None = None
    deadline: Timer | None = None  # once it has been asked to leave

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
        """What waits for a person in this run and its delegates."""
        work = (each for frame in self.frames for each in frame.work.values())
        return [each.approval for each in work if isinstance(each, Job) and each.approval]


_NONE: Seq[Any] = Seq()


def unstarted(place: Place) -> Frame:
    return Frame(place, (), None, None, _NONE, {}, {}, {}, {})


def parent_of(id: str) -> str:
    """The id of the run that started this one, or "" if none did."""
    return id.rpartition(SEPARATOR)[0]


def root_of(id: str) -> str:
    return id.partition(SEPARATOR)[0]


def lineage(run: str) -> list[str]:
    """This id, and those of the runs above it."""
    ids = [run]
    while SEPARATOR in run:
        ids.append(run := parent_of(run))
    return ids
