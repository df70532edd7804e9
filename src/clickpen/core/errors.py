"""The errors of the core, and their conversion to and from plain data.

A `Failure` is an outcome: it is plain data, can be matched inside `Failed`, and is the same after a
restart. Only `__cause__`, which holds the original traceback, is never stored. The `Invalid...`
errors are mistakes in a machine's code.
"""

from __future__ import annotations

import builtins
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar, cast

E = TypeVar("E", bound=Exception)


class InvalidMachine(TypeError):
    """A machine's declarations are wrong."""


class InvalidTransition(ValueError):
    """A machine tried to take an edge that it does not declare."""


class InvalidAction(ValueError):
    """An action is not allowed here, or has a bad argument."""


class Unstorable(TypeError):
    """A value has a type that the machine does not declare, or that JSON cannot hold."""


def reduce_error(error: BaseException) -> tuple[Any, ...]:
    """Pickle or copy an error. The default calls `__init__` with `args`, which may not fit it."""
    args, attributes = error_to_parts(error)
    return _new_error, (type(error), args), attributes | vars(error)  # `vars` has the notes.


class Failure(Exception):
    """A machine or its work ended without a result. `fail("why")` makes one."""

    __reduce__ = reduce_error

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        for name, value in (state or {}).items():
            object.__setattr__(self, name, value)  # A subclass may be a frozen dataclass.


@dataclass(eq=False)
class Raised(Failure):
    """The stored form of an exception whose class is neither built in nor listed in `raises`.

    It is also an instance of that exception's nearest built-in base, so `Failed(OSError())`
    matches.
    """

    type: str
    message: str
    bases: tuple[str, ...] = ()
    retry_after: float | None = None

    def __str__(self) -> str:
        return f"{self.type}: {self.message}" if self.message else self.type

    def __reduce__(self) -> tuple[Any, ...]:
        if type(self) is not _raised_class(_builtin_base(self.type, self.bases)):
            return super().__reduce__()
        # A class with a built-in base is made at run time, so pickle cannot find it by name.
        fields = self.type, self.message, self.bases, self.retry_after
        return _new_raised, fields, {"args": self.args, **vars(self)}


class TimedOut(Failure):
    """An idempotent task ran out of time."""


class OutcomeUnknown(Failure):
    """A task that is not idempotent was cut off. It may have taken effect, or may still do so."""


class Unhandled(Failure):
    """The state that a message reached did not handle it."""


class Stopped(Failure):
    """The machine was stopped, or cancelled by its enclosing flow, before it had a result."""


class NotRunning(Failure):
    """The machine ended before it answered."""


class Overloaded(Failure):
    """A message was refused, because too many are already waiting for the machine."""


class NameTaken(Failure):
    """Another run is registered under that name."""


@dataclass(eq=False)
class Suspended(Failure):
    """A supervised run crashed, and keeps its last good step. `parked` means repeated crashes."""

    error: Exception
    parked: bool

    def __str__(self) -> str:
        return format_error(self.error)


@dataclass(eq=False)
class Crashed(Failure):
    """A state callback raised, broke a rule, or left one of its own events unhandled.

    When a crash spreads outward, `error` stays the first error, and `origin` says where it arose.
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
        lines = [": ".join(filter(None, (self.headline, self.origin, format_error(self.error))))]
        if isinstance(self.error, Raised) and self.event.startswith("Failed"):
            lines[0] += f" (to match it by class, list {self.error.type} in `raises`)"
        if self.recent:
            lines += ["Last transitions:", *(f"  {line}" for line in self.recent)]
        return "\n".join(lines)


class OffEdge(Crashed, InvalidTransition):
    """The crash that an undeclared edge causes. It can be caught as either base class."""


def format_error(error: BaseException) -> str:
    """Return an error's type and message, without repeating a type that the message names."""
    if isinstance(error, Raised | Crashed) or type(error) is Failure:
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__


def redact_passwords(text: str) -> str:
    """Return the text with the passwords in its URLs and connection strings masked."""
    return re.sub(r"(:/+[^\s:/]*:)\S*(?=@)|(\bpassword=)[^\s&]*", r"\1\2***", text)


def class_names(error: BaseException) -> tuple[str, ...]:
    """Return the names of an error's class and bases. For a `Raised`, use the original's."""
    if isinstance(error, Raised):
        return (error.type, *error.bases)
    return tuple(cls.__name__ for cls in type(error).__mro__ if cls is not object)


def retry_after_seconds(error: BaseException) -> float | None:
    """Return an error's `retry_after` in seconds. It may be a number, text or a timedelta."""
    with suppress(Exception):
        value: Any = getattr(error, "retry_after", None)
        seconds = value.total_seconds() if isinstance(value, timedelta) else float(value)
        return seconds if seconds >= 0 else None
    return None


def as_raised(error: BaseException) -> Raised:
    try:
        message = str(error)
    except Exception:
        message = "(its __str__ failed)"
    name, bases = type(error).__name__, class_names(error)[1:]
    raised = _new_raised(name, message, bases, retry_after_seconds(error))
    raised.__cause__ = error
    return raised


def _new_raised(
    type: str, message: str, bases: tuple[str, ...], retry_after: float | None
) -> Raised:
    cls = _raised_class(_builtin_base(type, bases))
    raised = cls.__new__(cls)
    Raised.__init__(raised, type, message, bases, retry_after)
    return raised


# The built-in exceptions that a `Raised` may also inherit from.
_MIXABLE = {
    name: cls
    for name, cls in vars(builtins).items()
    if isinstance(cls, type) and issubclass(cls, Exception)
    if cls not in (Exception, ExceptionGroup, MemoryError, StopIteration, StopAsyncIteration)
}


def _builtin_base(type: str, bases: tuple[str, ...]) -> str | None:
    return next((name for name in (type, *bases) if name in _MIXABLE), None)


@cache
def _raised_class(builtin: str | None) -> type[Raised]:
    if builtin is None:
        return Raised
    return type("Raised", (Raised, _MIXABLE[builtin]), {"__module__": __name__})


def error_to_parts(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return an exception's arguments and attributes, which are all that is stored of it."""
    # An OSError keeps its file name out of `args`, and only `__reduce__` returns it.
    args = OSError.__reduce__(error)[1] if isinstance(error, OSError) else error.args
    slots = [name for cls in type(error).__mro__ for name in vars(cls).get("__slots__", ())]
    attrs = vars(error) | {name: getattr(error, name) for name in slots if hasattr(error, name)}
    return tuple(args), {name: value for name, value in attrs.items() if not name.startswith("__")}


def error_from_parts(
    cls: type[BaseException], args: tuple[Any, ...], attributes: dict[str, Any]
) -> BaseException:
    if issubclass(cls, Raised):
        return _new_raised(**attributes)
    error = _new_error(cls, args)
    for name, value in attributes.items():
        object.__setattr__(error, name, value)
    return error


def _new_error(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    """Run only the built-in base's `__init__`, because a subclass's signature is unknown."""
    error = cls.__new__(cls, *args)
    builtin: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    builtin.__init__(error, *args)
    return error


def replace_error(error: E, **attributes: Any) -> E:
    args, attrs = error_to_parts(error)
    return cast(E, error_from_parts(type(error), args, attrs | attributes))


def error_location(error: BaseException) -> str:
    """Return the deepest line of the user's code in a traceback, or else of another package."""
    from traceback import walk_tb  # Importing an agent does not load it.

    while isinstance(error, Crashed | Raised) and error.__cause__:
        error = error.__cause__
    lines = []
    for frame, line in walk_tb(error.__traceback__):
        package, file = frame.f_globals.get("__name__", "").split(".")[0], frame.f_code.co_filename
        if package != "clickpen" and package not in sys.stdlib_module_names and file[:1] != "<":
            lines.append(f"{file}:{line}")
    own = [line for line in lines if "site-packages" not in line]
    return (own or lines or [""])[-1]
