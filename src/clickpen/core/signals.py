"""The inputs of `step`, besides the `Call`, `Cast` and `Info` that come from outside.

A signal about a cancelled timer or cancelled work is ignored, so a runtime need not retract a
signal that is already on its way.
"""

from dataclasses import dataclass
from typing import Any, TypeAlias

from clickpen.core.approvals import Decision
from clickpen.core.events import Call, Caller, Cast, Done, Failed, Info
from clickpen.core.fast_init import fast_init
from clickpen.core.questions import UserAnswer


@dataclass(frozen=True, slots=True)
class Begin:
    """Run `init`."""

    input: Any


@fast_init
@dataclass(frozen=True, slots=True)
class Expired:
    """The timer with this id is due."""

    id: int


@fast_init
@dataclass(frozen=True, slots=True)
class Finished:
    """The work with this id has ended. For a task, `attempt` is that of its `StartTask`."""

    id: int
    outcome: Done | Failed
    attempt: int = 0


@dataclass(frozen=True, slots=True)
class Decide:
    """A person has decided on the approval, or answered the question, with this work id."""

    id: int
    decision: Decision | UserAnswer


@dataclass(frozen=True, slots=True)
class Withdrawn:
    """This caller no longer waits: a child has cancelled its call, or another run has answered."""

    caller: Caller


@dataclass(frozen=True, slots=True)
class Stop:
    """End the run at once. With an `error`, the end is a crash."""

    error: Exception | None = None


@dataclass(frozen=True, slots=True)
class Leave:
    """Stop the run. If it accepts `Shutdown`, first give it this many seconds to end by itself."""

    within: float


@dataclass(frozen=True, slots=True)
class WoundUp:
    """The cancelled tasks that `WindUp` asked about have finished."""


@dataclass(frozen=True, slots=True)
class Revive:
    """Restart a supervised run: from its last good step if `resume`, and otherwise from `init`."""

    input: Any
    resume: bool
    skip: bool = False  # If True, drop the event that crashed it.


@dataclass(frozen=True, slots=True)
class Restarted:
    """The run's process was lost: restart its timers and its idempotent tasks."""

    finished: tuple[int, ...] = ()  # the work to leave alone: it has a stored result, or still runs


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
