"""What a runtime gives to `step`, beside the `Call`, `Cast` and `Info` that come from outside.

A signal about a timer or work that has been cancelled is ignored, so a runtime need not take back
what is already on its way.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from clickpen.core.events import Call, Caller, Cast, Done, Failed, Info


@dataclass(frozen=True, slots=True)
class Begin:
    """Run `init`."""

    input: Any


@dataclass(frozen=True, slots=True)
class Expired:
    """The timer with this id is due."""

    id: int


@dataclass(frozen=True, slots=True)
class Finished:
    """The work with this id has ended. For a task, `attempt` is that of its `StartTask`."""

    id: int
    outcome: Done | Failed
    attempt: int = 0


@dataclass(frozen=True, slots=True)
class Withdrawn:
    """A child no longer waits for the answer to this consultation."""

    caller: Caller


@dataclass(frozen=True, slots=True)
class Stop:
    """End the run from outside; with an `error`, as a crash."""

    error: Exception | None = None


@dataclass(frozen=True, slots=True)
class Restarted:
    """The process was lost with this run's timers and tasks: start again those that may be."""


Signal: TypeAlias = Call | Cast | Info | Begin | Expired | Finished | Withdrawn | Stop | Restarted
