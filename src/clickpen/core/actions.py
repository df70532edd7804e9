"""Transition actions: what a state callback asks for, besides its new state and data.

Each function only checks its arguments and builds a value from `orders`. Nothing happens until a
callback returns that value inside `goto`, `keep`, `repeat`, `self.stop` or `fail`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, TypeVarTuple, overload

from clickpen.core import orders
from clickpen.core.approvals import json_arguments
from clickpen.core.errors import Failure, InvalidAction
from clickpen.core.events import Caller, Done, Enter, Event, Failed, Internal, Request, Timeout
from clickpen.core.orders import Action, Name, RunFlow, Scope, Visibility
from clickpen.core.retry import Retry

if TYPE_CHECKING:
    from clickpen.core.machine import AnyMachine, Machine

T = TypeVar("T")
Args = TypeVarTuple("Args")

Duration: TypeAlias = float | timedelta
When: TypeAlias = Duration | Literal["update"] | None

MAX_NAME = 500  # characters in a name or id; PostgreSQL indexes up to 2,704 bytes


def postpone(yes: bool = True) -> Action:
    """Set this event aside, and retry it after the next state change."""
    return orders.Postpone(yes)


@overload
def reply(to: Request[T], value: T) -> Action: ...
@overload
def reply(to: Caller, value: object) -> Action: ...
def reply(to: Request[Any] | Caller, value: object) -> Action:
    """Answer a call: the current one, or one whose request or caller was kept in data."""
    return orders.ReplyAction(_caller_of(to), Done(value), type(to))


def refuse(to: Request[Any] | Caller, error: Exception | str) -> Action:
    """Answer a call with an error, which its caller raises. The machine carries on."""
    return orders.ReplyAction(_caller_of(to), Failed(as_error(error)))


def internal(content: object = None) -> Action:
    """Handle `Internal(content)` next, ahead of postponed events and anything from outside."""
    return _EMPTY_INTERNAL if content is None else orders.InsertEvent(Internal(content))


_EMPTY_INTERNAL = orders.InsertEvent(Internal())


def next_event(event: Event) -> Action:
    """Handle any event but an `Enter` next."""
    if isinstance(event, Enter) or not isinstance(event, Event):
        raise InvalidAction(f"next_event takes an event other than Enter, not {event!r}")
    return orders.InsertEvent(event)


def state_timeout(after: When, content: object = None) -> Action:
    """Get a `Timeout` after this long, unless the state changes first.

    For every kind of timer, `None` cancels it and `"update"` changes only its content.
    """
    return orders.SetTimer(_timer_delay(after), Timeout(content, "state"))


def event_timeout(after: When, content: object = None) -> Action:
    """Get a `Timeout` after this long, unless any other event comes first."""
    return orders.SetTimer(_timer_delay(after), Timeout(content, "event"))


def timeout(name: str, after: When, content: object = None) -> Action:
    """Get a `Timeout` after this long, in any state. Its content defaults to its name."""
    if not isinstance(name, str):
        raise InvalidAction(f"timeout takes a name first, as in timeout('reminder', {name!r})")
    event = Timeout(name if content is None else content, "named", name)
    return orders.SetTimer(_timer_delay(after), event)


def push_module(module: AnyMachine | type[AnyMachine]) -> Action:
    """Make another callback module handle events. State, data and timers are shared.

    The module is a field of the machine. Pass the module itself, or its class.
    """
    return orders.EditModules(pop=False, push=module)


def pop_module() -> Action:
    """Go back to the module that was on top before the last `push_module`."""
    return orders.EditModules(pop=True, push=None)


def change_module(module: AnyMachine | type[AnyMachine]) -> Action:
    """Replace the callback module on top of the stack."""
    return orders.EditModules(pop=True, push=module)


def emit(value: object) -> Action:
    """Publish a value to the run's subscribers."""
    return orders.Emit(value)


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
        key: Identifies its `Done` or `Failed`. The default is the method's name.
        timeout: The limit for each attempt. An idempotent task then fails with `TimedOut`, and
            any other with `OutcomeUnknown`.
        retry: The retry policy. Only an idempotent task may have one.
        idempotent: True if running the task twice is harmless.
        scope: `"state"` cancels the task when the machine leaves the state that this transition
            ends in. `"machine"` lets it run until the machine ends.
    """
    if not callable(method):
        raise InvalidAction("task takes the method, not a call of it: task(self.fetch, url)")
    if not (retry is None or isinstance(retry, Retry)):
        raise InvalidAction(f"retry is a policy, as in retry=Retry({retry!r})")
    if retry is not None and not idempotent:
        raise InvalidAction("a task that is retried must be safe to repeat: add idempotent=True")
    limit = None if timeout is None else _finite_seconds(timeout)
    _check_work(key, scope)
    return orders.RunTask(method, args, key, scope, limit, retry, idempotent)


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
        key: Identifies its `Done` or `Failed`. The default is the field's name.
        progress: `"mute"` drops all that the flow publishes, and `"hold"` keeps that from
            subscribers until `release(key)`.
    """
    return _checked_flow(RunFlow("delegate", flow, input, key, scope, progress))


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
        name: Registers the child, so that others can reach it. If the name is taken, it fails.
    """
    name = None if name is None else checked_name(name)
    return _checked_flow(RunFlow("child", flow, input, key, scope, progress, name))


def monitor(name: str, *, key: str | None = None, scope: Scope = "state") -> Action:
    """Get `Done(Down(name, reason))` when the run of this name ends, or at once if none has it."""
    checked_name(name)
    _check_work(key, scope)
    return orders.Monitor(name, name if key is None else key, scope)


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
    copied = json_arguments({} if arguments is None else arguments)
    _check_work(key, scope)
    return orders.RequestApproval(name, copied, why, name if key is None else key, scope)


def question(
    text: str,
    schema: Mapping[str, Any] | None = None,
    *,
    key: str = "question",
    scope: Scope = "state",
) -> Action:
    """Wait for a person's answer, which fits the JSON `schema` or else is text.

    It ends as `Done(UserAnswer(...))`; for a deadline, `cancel` it by timer.
    """
    if not isinstance(text, str):
        raise InvalidAction(f"a question is text, not {type(text).__name__}")
    copied = json_arguments({"type": "string"} if schema is None else schema)
    _check_work(key, scope)
    return orders.AskQuestion(key, text, copied, "", key, scope)


def consult(request: Request[Any], *, key: str | None = None, scope: Scope = "state") -> Action:
    """Ask the nearest enclosing flow that `answers` this type. With none, get `Done(None)`."""
    if not isinstance(request, Request):
        raise InvalidAction(f"consult takes a Request, not {type(request).__name__}")
    _check_work(key, scope)
    return orders.Consult(request, type(request).__name__ if key is None else key, scope)


def send(to: str | Name, message: object) -> Action:
    """Cast to the delegate, or every child, under this key; or to any run, as `Name("audit")`."""
    to = Name(checked_name(to.text)) if isinstance(to, Name) else _checked_key(to)
    return orders.SendMessage(to, message)


def cancel(key: str) -> Action:
    """Cancel all work under this key, and forget any progress held for it."""
    return orders.Cancel(_checked_key(key))


def release(key: str) -> Action:
    """Publish the held and future updates of a flow that was started with `progress="hold"`."""
    return orders.Release(_checked_key(key))


def as_error(error: Exception | str) -> Exception:
    if not isinstance(error, Exception | str):
        raise InvalidAction(f"expected an exception or a message, not {error!r}")
    return Failure(error) if isinstance(error, str) else error


def checked_name(name: str, what: str = "a name") -> str:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= MAX_NAME):
        raise InvalidAction(f"{what} is 1 to {MAX_NAME} printable characters, not {name!r:.80}")
    return name


def _caller_of(to: object) -> Caller:
    caller = to.caller if isinstance(to, Request) else to
    if not isinstance(caller, Caller):
        raise InvalidAction(
            f"cannot answer this {type(to).__name__}: give the Request that came in a Call, "
            "or the caller from `case Call(message, caller)`"
        )
    return caller


def _checked_flow(action: RunFlow) -> RunFlow:
    if hasattr(action.input, "_graph") and not hasattr(action.flow, "_graph"):
        raise InvalidAction("the flow comes first, and then its input")
    _check_work(action.key, action.scope)
    if action.progress not in ("live", "hold", "mute"):
        raise InvalidAction(f"progress is 'live', 'hold' or 'mute', not {action.progress!r}")
    return action


def _timer_delay(after: When) -> float | Literal["update"] | None:
    if after == "update":
        return "update"
    return None if after is None else _finite_seconds(after)


def _finite_seconds(duration: object) -> float | None:
    return None if (length := seconds(duration)) == math.inf else length


def seconds(duration: object) -> float:
    length = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(length, int | float) or not length >= 0:  # `not >=` also catches NaN
        message = f"a time is seconds or a timedelta, and not negative: got {duration!r}"
        if isinstance(duration, datetime):
            message += ". To wait until then, give max(0, deadline.timestamp() - self.now)"
        raise InvalidAction(message)
    return length


def _checked_key(key: T) -> T:
    if not (key is None or isinstance(key, str)):
        raise InvalidAction(f"a key is a string, not {type(key).__name__}")
    return key


def _check_work(key: str | None, scope: Scope) -> None:
    if key is not None:
        _checked_key(key)
    if scope not in ("state", "machine"):
        raise InvalidAction(f"scope is 'state' or 'machine', not {scope!r}")
