"""What a runtime gives to `step`, beside the `Call`, `Cast` and `Info` that come from outside.

A signal about a timer or work that has been cancelled is ignored, so a runtime need not take back
what is already on its way.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from clickpen.core.approvals import Decision
from clickpen.core.events import Call, Caller, Cast, Done, Failed, Info
from clickpen.core.values import quick


@dataclass(frozen=True, slots=True)
class Begin:
    """Run `init`."""

    input: Any


@quick
@dataclass(frozen=True, slots=True)
class Expired:
    """The timer with this id is due."""

    id: int


@quick
@dataclass(frozen=True, slots=True)
class Finished:
    """The work with this id has ended. For a task, `attempt` is that of its `StartTask`."""

    id: int
    outcome: Done | Failed
    attempt: int = 0


@dataclass(frozen=True, slots=True)
class Decide:
    """A person has decided on the approval that is the work with this id."""

    id: int
    decision: Decision


@dataclass(frozen=True, slots=True)
class Withdrawn:
    """This caller waits no longer: a child has cancelled, or another run has answered."""

    caller: Caller


@dataclass(frozen=True, slots=True)
class Stop:
    """End the run at once; with an `error`, as a crash."""

    error: Exception | None = None


@dataclass(frozen=True, slots=True)
class Leave:
    """Stop the run; but if it accepts `Shutdown`, give it this many seconds to end by itself."""

    within: float


@dataclass(frozen=True, slots=True)
class WoundUp:
    """The answer to `WindUp`."""


@dataclass(frozen=True, slots=True)
class Revive:
    """Restart a supervised run: from `init`, or else from its last step, as it went down."""

    input: Any
    resume: bool
    skip: bool = False  # leave out the event that crashed it


@dataclass(frozen=True, slots=True)
class Restarted:
    """The process was lost with this run's timers and tasks: start again those that may be."""

    finished: tuple[int, ...] = ()  # the tasks whose results were kept, and will follow


Signal: TypeAlias = (
    Call
    | Cast
    | Info
    | Begin
    | Expired
    | Finished
    | Decide
    | Withdrawn
    | Stop
    | Leave
    | WoundUp
    | Revive
    | Restarted
)
