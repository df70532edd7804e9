"""A run between two steps, as plain data.

A step goes on until nothing is queued, so a snapshot has no queue. Its classes are not frozen, for
speed, but nothing changes one once `step` has returned it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from clickpen.core.actions import Scope
from clickpen.core.events import Call, Caller, Cast, Done, Event, Failed, Info, Timeout
from clickpen.core.retry import Retry
from clickpen.core.sequence import Seq

SEPARATOR = "~"  # between a run's id and the number of its task or child


@dataclass(frozen=True, slots=True)
class Timer:
    id: int
    due: float
    event: Timeout | None = None  # None for a task's own timer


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


@dataclass(frozen=True, slots=True)
class Job:
    """A delegate, child or consultation in flight."""

    key: str
    scope: Scope
    kind: Literal["delegate", "child", "consult"]
    flow: str = ""


@dataclass(frozen=True, slots=True)
class Routed:
    """A message that may travel outward, as far as the flow at the depth `floor`."""

    event: Call | Cast | Info
    floor: int = 0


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
    owed: dict[Caller, Any]  # the calls taken and not answered: a delegate's, and any consultations


@dataclass(slots=True)
class Snapshot:
    """All that there is to know about a run. `frames` has its machine, then each delegate."""

    id: str
    context: Any
    enclosing: tuple[str, ...]  # for a child, the flows around it in other runs
    counter: int
    frames: tuple[Frame, ...]
    outcome: Done | Failed | None = None

    @property
    def state(self) -> Any:
        """The state of the run's own machine."""
        return self.frames[0].state

    @property
    def data(self) -> Any:
        """The data of the run's own machine."""
        return self.frames[0].data


def unstarted(place: Place) -> Frame:
    return Frame(place, (), None, None, Seq(), {}, {}, {}, {})
