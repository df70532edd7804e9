"""The events that a state callback receives. Each is plain data, made for `match`."""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar

from clickpen.core.fast_init import fast_init

R = TypeVar("R")

_WORD = re.compile(r"[a-z_]{1,20}")  # a word such as "coin", which cannot be prose or a secret


@fast_init
@dataclass(frozen=True, slots=True)
class Caller:
    """The address for a reply: gen_statem's `From`. It can be kept in data and answered later."""

    id: int
    run: str = ""  # the run on which the caller waits, so that any run can reply
    consults: bool = False  # True if the caller is a flow; `id` is then its work id


@dataclass(frozen=True)
class Request(Generic[R]):
    """A call whose reply is typed: subclass `Request[str]` as a frozen dataclass.

    The copy that a machine receives knows its caller, so it can be kept and answered later.
    """

    caller: Caller | None = field(default=None, kw_only=True, repr=False)


@dataclass(frozen=True)
class Poll(Request[R]):
    """A consultation that goes through every enclosing flow that answers it, innermost first.

    A reply passes it outward and a refusal ends it, so no flow can bypass another.
    """

    def after(self, answer: R) -> tuple[Self, R]:
        """Given a reply, return the next flow's request, and the answer if no flow is next."""
        return self, answer


@fast_init
@dataclass(frozen=True, slots=True)
class Call:
    """A message whose sender waits for a reply."""

    message: Any
    caller: Caller

    def __post_init__(self) -> None:
        if isinstance(self.message, Request) and self.message.caller != self.caller:
            addressed = copy.copy(self.message)
            object.__setattr__(addressed, "caller", self.caller)
            object.__setattr__(self, "message", addressed)


@fast_init
@dataclass(frozen=True, slots=True)
class Cast:
    """A message whose sender does not wait."""

    message: Any


@dataclass(frozen=True, slots=True)
class Info:
    """A notification from outside that needs no reply."""

    message: Any


@fast_init
@dataclass(frozen=True, slots=True)
class Internal:
    """An event that the machine inserted for itself. It is handled before any from outside."""

    content: Any = None


@fast_init
@dataclass(frozen=True, slots=True)
class Timeout:
    """A timer expired. Only a named timer has a `name`."""

    content: Any = None
    kind: Literal["state", "event", "named"] = "state"
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Enter:
    """The state enter call. Only a machine with `state_enter = True` gets it."""

    previous: Any


@fast_init
@dataclass(frozen=True, slots=True)
class Done:
    """A task, delegate, child, consultation, monitor or approval ended with a value."""

    value: Any = None
    key: str = ""


@fast_init
@dataclass(frozen=True, slots=True)
class Failed:
    """A task, delegate, child or consultation failed. `partial` is a flow's result so far."""

    error: Exception
    key: str = ""
    partial: Any = None


@dataclass(frozen=True, slots=True)
class Dropped:
    """A delegate was cancelled, and `partial` is its result so far. A state may ignore this."""

    partial: Any
    key: str = ""


@dataclass(frozen=True, slots=True)
class Shutdown:
    """Asks a machine to end before it is stopped. It comes as an `Info`, if in `accepts`."""


@dataclass(frozen=True, slots=True)
class Down:
    """The value of a `monitor`'s `Done`. `reason` is None if the run ended with a result."""

    name: str
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Undelivered:
    """Reports that a `send` by name was refused. It comes as an `Info`, if in `accepts`."""

    name: str
    reason: str


Event: TypeAlias = Call | Cast | Info | Internal | Timeout | Enter | Done | Failed | Dropped


def describe(event: Event | None) -> str:
    """Return a short name for an event, without content that a guardrail might still block."""
    match event:
        case None:
            return "init"
        case Done(key=key) | Failed(key=key) | Dropped(key=key):
            detail = key
        case Timeout(kind=kind, name=name):
            detail = name or kind
        case Call(message) | Cast(message) | Info(message) | Internal(message) | Enter(message):
            detail = _summarize(message)
    return f"{type(event).__name__}({detail})"


def _summarize(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str) and _WORD.fullmatch(value):
        return repr(value)
    return type(value).__name__


def state_name(state: object) -> str:
    if isinstance(state, Enum):
        return state.name
    if isinstance(state, type):
        return state.__name__
    return state if isinstance(state, str) else repr(state)
