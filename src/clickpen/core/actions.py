"""Actions: what a transition asks for beside its new state and data.

Each function only builds a value. Nothing happens until a state function returns it inside `goto`,
`keep`, `repeat`, `self.stop` or `fail`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, TypeVarTuple, overload

from clickpen.core.approvals import plain_arguments
from clickpen.core.errors import Failure, InvalidAction
from clickpen.core.events import (
    Caller,
    Done,
    Enter,
    Event,
    Failed,
    Internal,
    Request,
    Timeout,
)
from clickpen.core.orders import (
    Action,
    Answer,
    AskPerson,
    Cancel,
    Consult,
    EditModules,
    Emit,
    Insert,
    Monitor,
    Name,
    Postpone,
    Release,
    RunFlow,
    RunTask,
    Scope,
    Send,
    SetTimer,
    Visibility,
)
from clickpen.core.retry import Retry

if TYPE_CHECKING:
    from clickpen.core.machine import AnyMachine, Machine

T = TypeVar("T")
Args = TypeVarTuple("Args")

Duration: TypeAlias = float | timedelta
When: TypeAlias = Duration | Literal["update"] | None

MAX_NAME = 500  # also of an id; PostgreSQL indexes up to 2,704 bytes


def postpone(yes: bool = True) -> Action:
    """Set this event aside, and have it again after the next change of state."""
    return Postpone(yes)


@overload
def reply(to: Request[T], value: T) -> Action: ...
@overload
def reply(to: Caller, value: object) -> Action: ...
def reply(to: Request[Any] | Caller, value: object) -> Action:
    """Answer a call: the current one, or one whose request or caller was kept in data."""
    return Answer(_caller(to), Done(value), type(to))


def refuse(to: Request[Any] | Caller, error: Exception | str) -> Action:
    """Answer a call with an error, which its caller raises. The machine carries on."""
    return Answer(_caller(to), Failed(as_error(error)))


def internal(content: object = None) -> Action:
    """Handle `Internal(content)` next, ahead of postponed events and anything from outside."""
    return _NEXT if content is None else Insert(Internal(content))


_NEXT = Insert(Internal())


def next_event(event: Event) -> Action:
    """Handle any event but an `Enter` next."""
    if isinstance(event, Enter) or not isinstance(event, Event):
        raise InvalidAction(f"next_event takes an event other than Enter, not {event!r}")
    return Insert(event)


def state_timeout(after: When, content: object = None) -> Action:
    """A `Timeout` after this long, unless the state has changed by then.

    For every kind of timer, `None` cancels it and `"update"` changes its content alone.
    """
    return SetTimer(_when(after), Timeout(content, "state"))


def event_timeout(after: When, content: object = None) -> Action:
    """A `Timeout` after this long, unless any other event comes first."""
    return SetTimer(_when(after), Timeout(content, "event"))


def timeout(name: str, after: When, content: object = None) -> Action:
    """A `Timeout` after this long, whatever happens meanwhile. Its content defaults to its name."""
    if not isinstance(name, str):
        raise InvalidAction(f"timeout takes a name first, as in timeout('reminder', {name!r})")
    return SetTimer(_when(after), Timeout(name if content is None else content, "named", name))


def push_module(module: AnyMachine | type[AnyMachine]) -> Action:
    """Have another module's state functions handle events. State, data and timers are shared.

    The module is a field of the machine, given as itself or by its class.
    """
    return EditModules(pop=False, push=module)


def pop_module() -> Action:
    """Go back to the module that was on top before the last `push_module`."""
    return EditModules(pop=True, push=None)


def change_module(module: AnyMachine | type[AnyMachine]) -> Action:
    """Replace the module on top."""
    return EditModules(pop=True, push=module)


def emit(value: object) -> Action:
    """Publish a value to the run's subscribers."""
    return Emit(value)


def task(
    method: Callable[[*Args], object],
    *args: *Args,
    key: str | None = None,
    timeout: Duration | None = None,
    retry: Retry | None = None,
    idempotent: bool = False,
    scope: Scope = "state",
) -> Action:
    """Run a method of the machine, async or on a thread. It ends as one `Done` or `Failed`.

    Args:
        key: Tells its `Done` from others. By default the method's name.
        timeout: For each attempt. It ends as `TimedOut` if idempotent, else as `OutcomeUnknown`.
        retry: Only for an idempotent task.
        idempotent: Whether running it twice is harmless.
        scope: `"state"` cancels it when the state in which this transition ends is left;
            `"machine"` lets it run until the machine ends.
    """
    if not callable(method):
        raise InvalidAction("task takes the method, not a call of it: task(self.fetch, url)")
    if not (retry is None or isinstance(retry, Retry)):
        raise InvalidAction(f"retry is a policy, as in retry=Retry({retry!r})")
    if retry is not None and not idempotent:
        raise InvalidAction("a task that is retried must be safe to repeat: add idempotent=True")
    limit = None if timeout is None else _finite(timeout)
    return RunTask(method, args, _key(key), _scope(scope), limit, retry, idempotent)


def delegate(
    flow: Machine[T, Any, Any, Any],
    input: T,
    *,
    key: str | None = None,
    scope: Scope = "state",
    progress: Visibility = "live",
) -> Action:
    """Run a machine, a field of this one, inside this run. It ends as one `Done` or `Failed`.

    Args:
        key: By default the field's name.
        progress: What becomes of all that it publishes: `"mute"` drops it, and `"hold"` keeps it
            from subscribers until `release(key)`.
    """
    return RunFlow(
        "delegate", _flow(flow, input), input, _key(key), _scope(scope), _visibility(progress)
    )


def spawn(
    flow: Machine[T, Any, Any, Any],
    input: T,
    *,
    key: str | None = None,
    scope: Scope = "state",
    progress: Visibility = "live",
    name: str | None = None,
) -> Action:
    """Like `delegate`, but as a child with its own mailbox, so that many can run side by side.

    Args:
        name: Registers the child, so that others can reach it. If that is taken, the child fails.
    """
    name = None if name is None else checked_name(name)
    return RunFlow(
        "child", _flow(flow, input), input, _key(key), _scope(scope), _visibility(progress), name
    )


def monitor(name: str, *, key: str | None = None, scope: Scope = "state") -> Action:
    """Get `Done(Down(name, reason))` when the run of this name ends, or at once if none has it."""
    return Monitor(checked_name(name), name if key is None else _key(key), _scope(scope))


def approval(
    name: str,
    arguments: Mapping[str, Any] | None = None,
    *,
    why: str = "",
    key: str | None = None,
    scope: Scope = "state",
) -> Action:
    """Wait for a person. It ends as `Done(Decision(...))`; for a deadline, `cancel` it by timer."""
    if not (isinstance(name, str) and isinstance(why, str)):
        raise InvalidAction("an approval's name and why are text")
    shown = plain_arguments({} if arguments is None else arguments)
    return AskPerson(name, shown, why, name if key is None else _key(key), _scope(scope))


def consult(request: Request[Any], *, key: str | None = None, scope: Scope = "state") -> Action:
    """Ask the nearest enclosing flow that `answers` this type. If none does: `Done(None)`."""
    if not isinstance(request, Request):
        raise InvalidAction(f"consult takes a Request, not {type(request).__name__}")
    return Consult(request, type(request).__name__ if key is None else _key(key), _scope(scope))


def send(to: str | Name, message: object) -> Action:
    """Cast to the delegate, or every child, under this key; or to any run, as `Name("audit")`."""
    return Send(Name(checked_name(to.text)) if isinstance(to, Name) else _key(to), message)


def cancel(key: str) -> Action:
    """Cancel all work under this key, and forget any progress held for it."""
    return Cancel(_key(key))


def release(key: str) -> Action:
    """Publish what a flow started with `progress="hold"` has said, and what it goes on to say."""
    return Release(_key(key))


def as_error(error: Exception | str) -> Exception:
    if not isinstance(error, Exception | str):
        raise InvalidAction(f"expected an exception or a message, not {error!r}")
    return Failure(error) if isinstance(error, str) else error


def checked_name(name: str, what: str = "a name") -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME):
        raise InvalidAction(f"{what} is 1 to {MAX_NAME} printable characters, not {name!r:.80}")
    return name


def _caller(to: object) -> Caller:
    caller = to.caller if isinstance(to, Request) else to
    if not isinstance(caller, Caller):
        raise InvalidAction(
            f"cannot answer this {type(to).__name__}: give the Request that came in a Call, "
            "or the caller from `case Call(message, caller)`"
        )
    return caller


def _flow(flow: T, input: object) -> T:
    if hasattr(input, "_graph") and not hasattr(flow, "_graph"):
        raise InvalidAction("the flow comes first, and then its input")
    return flow


def _when(after: When) -> float | Literal["update"] | None:
    if after == "update":
        return "update"
    return None if after is None else _finite(after)


def _finite(duration: object) -> float | None:
    return None if (length := seconds(duration)) == math.inf else length


def seconds(duration: object) -> float:
    length = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(length, int | float) or not length >= 0:
        hint = ". To wait until then, give max(0, deadline.timestamp() - self.now)"
        raise InvalidAction(
            f"a time is seconds or a timedelta, and not negative: got {duration!r}"
            + hint * isinstance(duration, datetime)
        )
    return length


def _key(key: T) -> T:
    if not (key is None or isinstance(key, str)):
        raise InvalidAction(f"a key is a string, not {type(key).__name__}")
    return key


def _scope(scope: Scope) -> Scope:
    if scope not in ("state", "machine"):
        raise InvalidAction(f"scope is 'state' or 'machine', not {scope!r}")
    return scope


def _visibility(progress: Visibility) -> Visibility:
    if progress not in ("live", "hold", "mute"):
        raise InvalidAction(f"progress is 'live', 'hold' or 'mute', not {progress!r}")
    return progress
