"""The transition actions as values. The functions in `actions` build them for the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from clickpen.core.events import Caller, Done, Event, Failed, Request, Timeout
from clickpen.core.retry import Retry

if TYPE_CHECKING:
    from clickpen.core.machine import AnyMachine
    from clickpen.core.signals import Leave, Revive

Scope: TypeAlias = Literal["state", "machine"]
Visibility: TypeAlias = Literal["live", "hold", "mute"]


class Action:
    """A transition action, such as the value of `reply(...)` or `task(...)`."""

    __slots__ = ()


@dataclass(frozen=True, slots=True)
class Name:
    """The address, for `send`, of the run that is registered under this name."""

    text: str


@dataclass(slots=True)
class Postpone(Action):
    yes: bool


@dataclass(slots=True)
class ReplyAction(Action):
    caller: Caller
    outcome: Done | Failed
    request: type = object


@dataclass(slots=True)
class InsertEvent(Action):
    event: Event


@dataclass(slots=True)
class SetTimer(Action):
    after: float | Literal["update"] | None
    event: Timeout


@dataclass(slots=True)
class EditModules(Action):
    pop: bool
    push: AnyMachine | type[AnyMachine] | None


@dataclass(slots=True)
class Emit(Action):
    value: object


@dataclass(slots=True)
class Release(Action):
    key: str


@dataclass(slots=True)
class RunTask(Action):
    method: Callable[..., object]
    args: tuple[Any, ...]
    key: str | None
    scope: Scope
    timeout: float | None
    retry: Retry | None
    idempotent: bool


@dataclass(slots=True)
class RunFlow(Action):
    kind: Literal["delegate", "child"]
    flow: AnyMachine
    input: object
    key: str | None
    scope: Scope
    progress: Visibility
    name: str | None = None
    supervised: bool = False
    resume: bool | None = None


@dataclass(slots=True)
class Monitor(Action):
    name: str
    key: str
    scope: Scope


@dataclass(slots=True)
class RequestApproval(Action):
    name: str
    arguments: dict[str, Any]
    why: str
    key: str
    scope: Scope


@dataclass(slots=True)
class AskQuestion(Action):
    name: str
    text: str
    schema: dict[str, Any]
    why: str
    key: str
    scope: Scope


@dataclass(slots=True)
class GiveAnswer(Action):
    """Answers a question that waits inside this flow."""

    question: str
    answer: Any


@dataclass(slots=True)
class SignalChildren(Action):
    """Sends a supervisor's signals to its children, by key."""

    signals: Mapping[str, Leave | Revive]


@dataclass(slots=True)
class Consult(Action):
    request: Request[Any]
    key: str
    scope: Scope


@dataclass(slots=True)
class SendMessage(Action):
    to: str | Name
    message: object


@dataclass(slots=True)
class Cancel(Action):
    key: str
