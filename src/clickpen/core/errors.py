"""How things go wrong.

A `Failure` is an outcome: it is plain data, can be matched inside `Failed`, and is the same after
a restart. Only `__cause__`, which holds the original traceback, is never stored. The `Invalid...`
errors are mistakes in a machine's code.
"""

from __future__ import annotations

import builtins
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

E = TypeVar("E", bound=Exception)

_PASSWORD = r"(:/+[^\s:/]*:)\S*(?=@)|(\bpassword=)[^\s&]*"


class InvalidMachine(TypeError):
    """A machine's declarations are wrong."""


class InvalidTransition(ValueError):
    """A machine tried to take an edge that it does not declare."""


class InvalidAction(ValueError):
    """An action is not allowed here, or was given something that it cannot take."""


class Unstorable(TypeError):
    """A value is of a type that the machine does not declare, or that JSON cannot hold."""


class Failure(Exception):
    """A machine or its work ended without a result. `fail("why")` makes one."""


@dataclass(eq=False)
class Raised(Failure):
    """Stands for an exception whose class is neither built in nor listed in `raises`.

    It is an instance of that exception's nearest built-in base too: `Failed(OSError())` matches.
    """

    type: str
    message: str
    bases: tuple[str, ...] = ()
    retry_after: float | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type


class TimedOut(Failure):
    """A task that is safe to repeat ran out of time."""


class OutcomeUnknown(Failure):
    """A task that is not safe to repeat was cut off. It may have taken effect, or yet may."""


class Unhandled(Failure):
    """The state that a message reached did not handle it."""


class Stopped(Failure):
    """The machine was stopped, or dropped by the flow around it, before it had a result."""


class NotRunning(Failure):
    """The machine ended before it answered."""


class Overloaded(Failure):
    """A message was refused, because too many wait for the machine already."""


class NameTaken(Failure):
    """Another run has that name."""


@dataclass(eq=False)
class Suspended(Failure):
    """A supervised run crashed, and has kept its last step. If `parked`, it did so repeatedly."""

    error: Exception
    parked: bool

    def __str__(self) -> str:
        return explain(self.error)


@dataclass(eq=False)
class Crashed(Failure):
    """A state function raised, broke a rule, or left one of its own events unhandled.

    When a crash spreads outward, `error` stays the first error, and `origin` says where that was.
    """

    machine: str
    state: str
    event: str
    error: Exception
    origin: str = ""
    recent: tuple[str, ...] = ()

    @property
    def headline(self) -> str:
        where = f"{self.machine}.{self.state}" if self.state else self.machine
        return f"{where} crashed on {self.event}"

    def __str__(self) -> str:
        lines = [": ".join(filter(None, (self.headline, self.origin, explain(self.error))))]
        if isinstance(self.error, Raised) and self.event.startswith("Failed"):
            lines[0] += f" (to match it by class, list {self.error.type} in `raises`)"
        if self.recent:
            lines += ["Last transitions:", *(f"  {line}" for line in self.recent)]
        return "\n".join(lines)


class OffEdge(Crashed, InvalidTransition):
    """The crash that an undeclared edge causes, which can be caught as either."""


def explain(error: BaseException) -> str:
    """An error's type and message, each said once."""
    if isinstance(error, Raised | Crashed) or type(error) is Failure:
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def redacted(text: str) -> str:
    """Without the password of any URL that it quotes."""
    return re.sub(_PASSWORD, r"\1\2***", text)


def kinds(error: BaseException) -> tuple[str, ...]:
    """The names of an error's class and its bases, or of the class that a `Raised` stands for."""
    if isinstance(error, Raised):
        return (error.type, *error.bases)
    return tuple(cls.__name__ for cls in type(error).__mro__ if cls is not object)


def asked_wait(error: BaseException) -> float | None:
    """The seconds in an error's `retry_after`, which may also be a header's text or a timedelta."""
    with suppress(Exception):
        asked: Any = getattr(error, "retry_after", None)
        seconds = asked.total_seconds() if isinstance(asked, timedelta) else float(asked)
        return seconds if seconds >= 0 else None
    return None


def stand_in(error: BaseException) -> Raised:
    """Plain data for any exception."""
    try:
        message = str(error)
    except Exception:
        message = "(its __str__ failed)"
    raised = _raised(type(error).__name__, message, kinds(error)[1:], asked_wait(error))
    raised.__cause__ = error
    return raised


def _raised(type: str, message: str, bases: tuple[str, ...], retry_after: float | None) -> Raised:
    cls = _raised_as(next((name for name in (type, *bases) if name in _MIXABLE), None))
    raised = cls.__new__(cls)
    Raised.__init__(raised, type, message, bases, retry_after)
    return raised


_MIXABLE = {
    name: cls
    for name, cls in vars(builtins).items()
    if isinstance(cls, type) and issubclass(cls, Exception)
    if cls not in (Exception, ExceptionGroup, MemoryError, StopIteration, StopAsyncIteration)
}


@cache
def _raised_as(builtin: str | None) -> type[Raised]:
    if builtin is None:
        return Raised
    return type("Raised", (Raised, _MIXABLE[builtin]), {"__module__": __name__})


def take_apart(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """An exception's arguments and attributes: all of it that is stored."""
    # An OSError keeps its file name out of `args`, and gives it back only here.
    args = OSError.__reduce__(error)[1] if isinstance(error, OSError) else error.args
    slots = [name for cls in type(error).__mro__ for name in vars(cls).get("__slots__", ())]
    held = vars(error) | {name: getattr(error, name) for name in slots if hasattr(error, name)}
    return tuple(args), {name: value for name, value in held.items() if not name.startswith("__")}


def put_together(
    cls: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    """The reverse of `take_apart`. It runs no `__init__` but Python's own, whose form is known."""
    if issubclass(cls, Raised):
        return _raised(**attributes)
    error = cls.__new__(cls, *args)
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    builtin.__init__(error, *args)
    for name, value in attributes.items():
        object.__setattr__(error, name, value)
    return error


def altered(error: E, **attributes: Any) -> E:
    """A copy of an error, with other values for some of its attributes."""
    args, held = take_apart(error)
    return cast(E, put_together(type(error), args, held | attributes))
