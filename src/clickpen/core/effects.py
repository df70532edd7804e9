"""The outputs of `step`. A runtime carries them out in order, and makes no decisions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from clickpen.core.approvals import Approval, Decision
from clickpen.core.events import Caller, Done, Failed
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.record import Record
from clickpen.core.signals import Begin, Signal
from clickpen.core.snapshot import FlowPath, Snapshot
from clickpen.core.updates import Emitted, Retrying, Transition


@dataclass(slots=True)
class Respond:
    """Return a value or an error to a caller from outside."""

    caller: Caller
    outcome: Done | Failed


@dataclass(slots=True)
class StartTimer:
    """Signal `Expired(id)` at this time."""

    id: int
    due: float


@dataclass(slots=True)
class CancelTimer:
    id: int


@dataclass(slots=True)
class StartTask:
    """Call the method, then signal `Finished(id, outcome, attempt)`."""

    id: int
    attempt: int
    method: Callable[..., Any]
    args: tuple[Any, ...]
    key: str
    idempotency_key: str
    place: FlowPath
    at: tuple[str | None, Any] = (None, None)  # the machine and the state that start it


@dataclass(slots=True)
class CancelTask:
    id: int


@dataclass(slots=True)
class StartChild:
    """Create a child run and give it the signal. It is stepped with its parent's machine."""

    snapshot: Snapshot
    signal: Begin


@dataclass(slots=True)
class CancelChild:
    """Signal `Stop()` to this run, ahead of its mailbox and of the effects that follow."""

    run: str


@dataclass(slots=True)
class Deliver:
    """Give a signal to another run, if it still runs."""

    run: str
    signal: Signal


@dataclass(slots=True)
class SetRecord:
    """Put this record in the root run's snapshot, because a child's step has changed it."""

    record: Record | None


@dataclass(slots=True)
class Register:
    """Register this run's name until it ends. If the name is taken, signal `Stop(NameTaken())`."""

    name: str


@dataclass(slots=True)
class SendTo:
    """Cast to the run that has this name. If that fails, signal `Info(Undelivered())`."""

    name: str
    message: Any


@dataclass(slots=True)
class Watch:
    """Signal `Finished(id, Done(Down()))` when the run that has this name ends or goes down."""

    id: int
    name: str


@dataclass(slots=True)
class Unwatch:
    id: int
    name: str


@dataclass(slots=True)
class Refuse:
    """Tell the sender of a cast, info or decision that it was dropped."""

    error: Exception


@dataclass(slots=True)
class Fall:
    """This supervised run is down, and may be restarted."""

    outcome: Done | Failed


@dataclass(slots=True)
class WindUp:
    """Signal `WoundUp()` when the cancelled tasks of this run and its children have finished."""


@dataclass(slots=True)
class Publish:
    """Send an update to subscribers, subject to the gates of the flows in `via`."""

    update: Emitted | Retrying | Approval | Decision | Question | UserAnswer
    via: tuple[str, ...]


@dataclass(slots=True)
class Gate:
    """Start to hold or mute a flow's updates, or stop and release or discard those held."""

    id: str
    change: Literal["hold", "mute", "release", "discard"]


@dataclass(slots=True)
class Log:
    """Log a warning that has no other recipient, such as one about an unhandled cast."""

    message: str
    error: Exception | None = None
    ignored: bool = field(default=False, compare=False)  # True for an unhandled message


@dataclass(slots=True)
class Unread(Log):
    """Log that a run ended with a result while it still had postponed messages."""


@dataclass(slots=True)
class End:
    """The run has ended. Callers that still wait will get no answer."""

    outcome: Done | Failed


Effect: TypeAlias = (
    Transition
    | Respond
    | StartTimer
    | CancelTimer
    | StartTask
    | CancelTask
    | StartChild
    | CancelChild
    | Deliver
    | SetRecord
    | Register
    | SendTo
    | Watch
    | Unwatch
    | Refuse
    | Fall
    | WindUp
    | Publish
    | Gate
    | Log
    | End
)
