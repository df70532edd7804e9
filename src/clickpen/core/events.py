"""The events that a state function receives. Each is plain data, made for `match`."""

from __future__ import annotations

import copy
import re
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar

from clickpen.core.values import quick

R = TypeVar("R")

_WORD = re.compile(r"[a-z_]{1,20}")  # a name such as "coin", and neither prose nor a key


@quick
@dataclass(frozen=True, slots=True)
class Caller:
    """Whom a reply goes to. It is a token, so it can be kept in data and answered later."""

    id: int
    run: str = ""  # where the caller waits, so that a reply from any run finds it
    consults: bool = False  # whether it is a flow, with `id` that of its work


@dataclass(frozen=True)
class Request(Generic[R]):
    """A call whose reply is typed: subclass `Request[str]` as a frozen dataclass.

    The copy that a machine receives knows its caller, so it can be kept and answered later.
    """

    caller: Caller | None = field(default=None, kw_only=True, repr=False)


@dataclass(frozen=True)
class Poll(Request[R]):
    """A consultation that every enclosing flow which answers it must agree to, innermost first.

    A reply passes it on outward and a refusal ends it, so no listener can bypass another.
    """

    def after(self, answer: R) -> tuple[Self, R]:
        """Given one flow's reply: what the next is asked, and the answer if there is no next."""
        return self, answer


@quick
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


@quick
@dataclass(frozen=True, slots=True)
class Cast:
    """A message whose sender does not wait."""

    message: Any


@dataclass(frozen=True, slots=True)
class Info:
    """A notice from outside that asks for nothing."""

    message: Any


@quick
@dataclass(frozen=True, slots=True)
class Internal:
    """An event that the machine gave itself, ahead of anything from outside."""

    content: Any = None


@quick
@dataclass(frozen=True, slots=True)
class Timeout:
    """A timer ran out. Only a named timer has a `name`."""

    content: Any = None
    kind: Literal["state", "event", "named"] = "state"
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Enter:
    """A state was entered. Only a machine with `state_enter = True` gets these."""

    previous: Any


@quick
@dataclass(frozen=True, slots=True)
class Done:
    """A task, delegate, child or consultation ended with a value."""

    value: Any = None
    key: str = ""


@quick
@dataclass(frozen=True, slots=True)
class Failed:
    """A task, delegate, child or consultation failed. `partial` is what a flow had by then."""

    error: Exception
    key: str = ""
    partial: Any = None


@dataclass(frozen=True, slots=True)
class Dropped:
    """A delegate was cancelled, and this is what it had by then. It may be ignored."""

    partial: Any
    key: str = ""


@dataclass(frozen=True, slots=True)
class Shutdown:
    """Comes as an `Info`, to a machine that `accepts` it: finish up and end, or be stopped."""


@dataclass(frozen=True, slots=True)
class Down:
    """How a `monitor` ends. `reason` is None if the run ended with a result."""

    name: str
    reason: str | None = None


@dataclass(frozen=True, slots=True)
class Undelivered:
    """Comes as an `Info`, to a machine that `accepts` it, when its `send` by name was refused."""

    name: str
    reason: str


Event: TypeAlias = Call | Cast | Info | Internal | Timeout | Enter | Done | Failed | Dropped


def describe(event: Event | None) -> str:
    """A short name for an event, which leaves out whatever a guard might yet want to hold back."""
    match event:
        case None:
            return "init"
        case Done(key=key) | Failed(key=key) | Dropped(key=key):
            about = key
        case Timeout(kind=kind, name=name):
            about = name or kind
        case Call(message) | Cast(message) | Info(message) | Internal(message) | Enter(message):
            about = _sketch(message)
    return f"{type(event).__name__}({about})"


def _sketch(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, str) and _WORD.fullmatch(value):
        return repr(value)
    return type(value).__name__


def state_name(state: object) -> str:
    """A state as it is written in messages and diagrams."""
    if isinstance(state, Enum):
        return state.name
    if isinstance(state, type):
        return state.__name__
    return state if isinstance(state, str) else repr(state)
