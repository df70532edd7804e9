"""The closed set of classes that a machine's runs may hold.

The set holds what the machine's annotations name, with its subclasses. The engine refuses a value
of any other class when it appears, and the codec builds no other class. So a machine that runs in
memory can also be stored, and a stored row can construct nothing new.

The fields of an object are another matter: to walk them at each step would cost as much as storing
them. So the engine looks at a machine's first values only, and warns of what a store would refuse.
"""

import builtins
import contextlib
import dataclasses
import datetime
import re
from collections import Counter, OrderedDict, abc, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cached_property, lru_cache
from ipaddress import (
    IPv4Address,
    IPv4Interface,
    IPv4Network,
    IPv6Address,
    IPv6Interface,
    IPv6Network,
)
from itertools import chain, islice
from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath, WindowsPath
from types import MappingProxyType, SimpleNamespace
from typing import Any, ForwardRef, Literal, get_args, get_origin
from uuid import UUID
from zoneinfo import ZoneInfo

from typing_extensions import is_typeddict

from clickpen.core import errors, events
from clickpen.core.approvals import Approval, Decision
from clickpen.core.errors import Unstorable, as_raised, error_from_parts, error_to_parts
from clickpen.core.machine import Machine
from clickpen.core.numpy_values import check_dtype, is_array, is_numpy
from clickpen.core.questions import Question, UserAnswer, Waiting
from clickpen.core.record import Verdict
from clickpen.core.sequence import Seq
from clickpen.core.typecheck import alternatives, is_model, reply_type, type_hints

JSON_TYPES = frozenset({type(None), bool, int, float, str})
TEXT_TYPES = frozenset(
    {bytes, Decimal, UUID, datetime.date, datetime.time, datetime.datetime, datetime.timedelta}
)
# Each of these is rebuilt by calling its class on its `str`.
FROM_STR = frozenset(
    {complex, Fraction, ZoneInfo}
    | {IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network}
)
# Each of these is rebuilt by calling its class, or `re.compile`, on a few arguments.
FROM_PARTS = frozenset(
    {bytearray, range, re.Pattern, datetime.timezone, MappingProxyType, SimpleNamespace}
)
COLLECTIONS = frozenset({Counter, OrderedDict, defaultdict, deque})
CONTAINERS = frozenset({list, tuple, set, frozenset, dict, Seq, *COLLECTIONS})
# The factories that a stored `defaultdict` may have, by name.
FACTORIES: dict[str, Any] = {
    cls.__name__: cls
    for cls in (bool, int, float, str, Decimal, list, tuple, set, dict, Counter, OrderedDict, deque)
}
_ABSTRACT: set[type] = {abc.Sequence, abc.Mapping, abc.Set, abc.Collection, abc.Iterable}
_ABSTRACT |= {abc.Hashable, datetime.tzinfo}
_ABSTRACT |= {abc.MutableSequence, abc.MutableMapping, abc.MutableSet}
_TOO_WIDE = {
    Any,
    object,
    Exception,
    BaseException,
    Enum,
    events.Request,
}  # too wide to admit subclasses


def _exceptions(module: object) -> set[type]:
    return {v for v in vars(module).values() if isinstance(v, type) and issubclass(v, Exception)}


_EVENTS = {*get_args(events.Event), events.Caller, events.Shutdown, events.Down}
_EVENTS |= {Approval, Decision, Question, UserAnswer, Waiting, Verdict}
_ERRORS = _exceptions(builtins) | _exceptions(errors)
_BUILT_IN = JSON_TYPES | TEXT_TYPES | FROM_STR | FROM_PARTS | CONTAINERS | _EVENTS | _ERRORS
_PATHS = {PosixPath, PurePosixPath, PureWindowsPath, WindowsPath}  # These need no declaration.
_HOLDERS = CONTAINERS | {MappingProxyType, SimpleNamespace}
_MAPPINGS = (dict, MappingProxyType)

SAMPLE_SIZE = 1_000  # how many values `sample` looks at, in all of a machine's runs


def is_text(cls: type) -> bool:
    """Return True for a path or a pydantic URL, which can be rebuilt from its text."""
    return issubclass(cls, PurePath) or hasattr(cls, "unicode_host")


def plain_base(cls: type) -> Any:
    """Return the `str` of a `class UserId(str)`, or likewise `int` or `float`, or else None."""
    if cls in JSON_TYPES or not issubclass(cls, str | int | float) or issubclass(cls, Enum):
        return None
    if cls.__module__ == "numpy" or dataclasses.is_dataclass(cls):
        return None
    if any(vars(base).get("__slots__") for base in cls.__mro__):
        return None
    return next(base for base in (str, int, float) if issubclass(cls, base))


def plain_value(value: Any) -> Any:
    """Return a value of a class that has a `plain_base` as that base, without running its code."""
    for name in getattr(value, "__dict__", ()):
        raise Unstorable(f"{type(value).__name__}.{name} is not a field, so it would be lost")
    return plain_base(type(value)).__getnewargs__(value)[0]


def fields_of(value: Any) -> dict[str, Any]:
    """Return all that an object holds. Entries that are not fields start with `$`."""
    cls: Any = type(value)
    if isinstance(value, BaseException):
        args, attributes = error_to_parts(value)
        return {"$args": list(args), **attributes}
    if isinstance(value, tuple):
        return dict(value._asdict())  # type: ignore[attr-defined]
    if is_model(cls):
        metadata = {
            "$unset": sorted(cls.model_fields.keys() - value.model_fields_set),
            "$extra": value.model_extra,
            "$private": value.__pydantic_private__,
        }
        fields = {name: getattr(value, name) for name in cls.model_fields}
        return fields | {name: part for name, part in metadata.items() if part}
    fields = {name: getattr(value, name) for name in field_names(cls)}
    for name in getattr(value, "__dict__", {}).keys() - fields.keys():
        if not name.startswith("__") and not isinstance(getattr(cls, name, None), cached_property):
            raise Unstorable(f"{cls.__name__}.{name} is not a field, so it would be lost")
    return fields


@lru_cache(maxsize=4096)
def field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def factory_name(value: defaultdict[Any, Any]) -> str | None:
    """Return the name of a `defaultdict`'s factory, or raise `Unstorable`."""
    if (factory := value.default_factory) is None:
        return None
    if FACTORIES.get(name := getattr(factory, "__name__", repr(factory))) is not factory:
        raise Unstorable(
            f"a defaultdict's factory is {name}, which cannot be stored. Use dict(...) of it, "
            f"or one of these factories: {', '.join(FACTORIES)}"
        )
    return name


class StorableTypes:
    """The classes that one machine, with all its flows, may hold."""

    def __init__(self) -> None:
        self.named: set[type] = set()  # the classes that an annotation leads to
        self._bases: set[type] = set()  # the classes whose subclasses are admitted too
        self._known: set[type] = {*_BUILT_IN, *_PATHS}
        self._simple: set[type] = set(JSON_TYPES)  # a cache of the classes that need no check
        self._sample_left, self._warning = SAMPLE_SIZE, ""
        self._warn: Callable[[str], None] | None = None

    def add(self, hint: Any, where: str) -> None:
        """Admit every class that an annotation leads to, or raise `Unstorable` and admit none."""
        found = self._walk(hint, where)
        self.named |= found
        self._admit(found)

    def knows(self, cls: type) -> bool:
        if cls in self._known or issubclass(cls, errors.Raised) or is_numpy(cls):
            return True
        self._admit_subclasses()
        return cls in self._known

    def is_simple(self, cls: type) -> bool:
        """Return True if `require` is already known to accept every value of this class."""
        return cls in self._simple

    def classes(self) -> set[type]:
        """Return every class that a run may hold."""
        self._admit_subclasses()
        # dataclass(slots=True) leaves the original class among the subclasses, so the last wins.
        candidates = [*self._known, *(sub for cls in self._bases for sub in descendants(cls))]
        found = (cls for cls in (*candidates, *self.named) if cls in self._known)
        return set({(c.__module__, c.__qualname__, c.__name__): c for c in found}.values())

    def _admit_subclasses(self) -> None:
        """Admit all subclasses at once, so that no answer depends on earlier questions."""
        pending = list(self._bases)
        while pending:
            for sub in descendants(pending.pop()):
                if sub not in self._bases and _is_concrete(sub):
                    with contextlib.suppress(Unstorable):
                        found = self._walk(sub, sub.__name__) - self._bases
                        self._admit(found)
                        pending += found

    def _admit(self, found: set[type]) -> None:
        self._bases |= found
        self._known |= set(filter(_is_concrete, found))

    def require(self, value: Any, what: str, declare_in: str = "events") -> None:
        """Raise `Unstorable` unless the value, and any item in it, is of a known class."""
        cls = type(value)
        if cls in self._simple:
            return
        if not self.knows(cls):
            raise undeclared_error(cls, what, declare_in)
        if cls in _HOLDERS or is_array(cls):
            for item in value if cls is list or cls is tuple else _items_of(value):
                self.require(item, what, declare_in)
        elif isinstance(value, BaseException):
            self.require(error_to_parts(value), what, declare_in)
        elif not self.sample(value, what):
            self._simple.add(cls)

    def sample(self, value: Any, what: str) -> bool:
        """Look for a part that a store would refuse. Return True to see more values of this class.

        Such a part gets only a warning, because a run in memory works with any value in a field.
        """
        if self._sample_left <= 0 or not _has_users_parts(type(value)):
            return False
        pending = [(value, what)]
        try:
            for part, where in pending:
                if not _is_library_class(cls := type(part)) and not self.knows(cls):
                    raise undeclared_error(cls, where, "events")
                if _has_users_parts(cls):
                    pending += islice(_parts_of(part, where), self._sample_left - len(pending))
        except Exception as error:  # A field may be unset, and a property may raise anything.
            self._sample_left = 0
            self._warning = f"{what} would fail with a store, though it works in memory: {error}"
            if self._warn:
                self.warn_through(self._warn)
        self._sample_left -= len(pending)
        return True

    def warn_through(self, warn: Callable[[str], None]) -> None:
        """Have `warn` called with what `sample` has found, or finds later."""
        self._warn = warn
        if warning := self._warning:
            self._warning = ""
            warn(warning)

    def storable_error(self, error: BaseException) -> Exception:
        """Return the error as it would be loaded: without live attributes, or as a `Raised`."""
        with contextlib.suppress(Exception):
            args, attributes = error_to_parts(error)
            kept = {name: value for name, value in attributes.items() if self._accepts(value)}
            if isinstance(error, Exception) and self.knows(type(error)) and self._accepts(args):
                copy = error_from_parts(type(error), args, kept)
                if isinstance(copy, Exception) and str(copy) == str(error):
                    copy.__cause__ = error
                    return error if len(kept) == len(attributes) else copy
        return as_raised(error)

    def _accepts(self, value: object) -> bool:
        try:
            self.require(value, "")
        except Unstorable:
            return False
        return True

    def _walk(self, hint: Any, where: str) -> set[type]:
        found: set[type] = set()
        seen: list[Any] = []
        pending = [(hint, where)]
        while pending:
            hint, where = pending.pop()
            for member in alternatives(hint):
                if member not in seen:
                    seen.append(member)
                    pending += self._visit(member, where, found)
        return found

    def _visit(self, hint: Any, where: str, found: set[type]) -> list[tuple[Any, str]]:
        """Add the class that a hint names to `found`, and return the hints inside it."""
        cls, args = get_origin(hint) or hint, get_args(hint)
        if cls is Literal:
            return [(type(arg), where) for arg in args]
        if isinstance(hint, ForwardRef | str):
            raise Unstorable(
                f"{where} is the quoted name {getattr(hint, '__forward_arg__', hint)!r}: "
                "define that class first and leave the quotes out, or write Literal[...] for text"
            )
        if isinstance(cls, type) and cls.__module__ == "numpy" and _is_numpy_hint(cls):
            return []
        inside = [(arg, where) for arg in args if arg is not ...]
        if cls in _ERRORS and cls not in _TOO_WIDE:
            found.add(cls)  # the class is known already, and this admits its subclasses
        if cls in _BUILT_IN or cls in _ABSTRACT or cls in _TOO_WIDE or cls in self.named:
            return inside
        if not isinstance(cls, type) or Machine in cls.__mro__:  # a machine may hold an API key
            raise _unsupported(hint, where)
        if cls.__module__.startswith("pydantic.") and not is_text(cls):
            if cls.__name__.startswith("Secret"):
                raise Unstorable(f"{where} is a secret, and is never stored: put it on the machine")
            return []  # EmailStr and the like only describe a plain value
        if not (_is_concrete(cls) or is_typeddict(cls) or _is_marker(cls)):
            raise _unsupported(cls, where)
        if not is_typeddict(cls):
            found.add(cls)
        inside.append((reply_type(cls)[0], f"the reply to {cls.__name__}"))
        return inside + [
            (hint, f"{cls.__name__}.{name}") for name, hint in _field_hints(cls).items()
        ]


def _items_of(value: Any) -> Iterable[Any]:
    """Return the keys and items of a container, or raise `Unstorable` if it cannot be stored."""
    if (cls := type(value)) is defaultdict:
        factory_name(value)
    elif cls is SimpleNamespace:
        return list(vars(value).values())
    elif cls not in _HOLDERS:
        check_dtype(value)
        return list(value.flat) if value.dtype.hasobject else ()
    items: Iterable[Any] = chain(value, value.values()) if isinstance(value, _MAPPINGS) else value
    return items


def _is_library_class(cls: type) -> bool:
    return cls.__module__.startswith("clickpen.")


def _has_users_parts(cls: type) -> bool:
    if cls in _HOLDERS or is_array(cls):
        return True
    if cls in JSON_TYPES or _is_library_class(cls) or issubclass(cls, Enum) or is_text(cls):
        return False
    return _is_concrete(cls)


def _parts_of(value: Any, where: str) -> Iterable[tuple[Any, str]]:
    """Return what the codec would write of a value, with the name of each part."""
    if (cls := type(value)) in _HOLDERS or is_array(cls):
        return ((item, where) for item in (reversed(value) if cls is Seq else _items_of(value)))
    if plain_base(cls):
        return [(plain_value(value), where)]
    return ((item, f"{cls.__name__}.{name}") for name, item in fields_of(value).items())


def _is_numpy_hint(cls: type) -> bool:
    """Return True for a class of numpy that can be stored, or a base such as `numpy.floating`."""
    return any(map(is_numpy, (cls, *descendants(cls))))


def undeclared_error(cls: type, what: str, declare_in: str) -> Unstorable:
    """Return the error for a value of a class that the machine does not declare."""
    if not _is_concrete(cls):
        return _unsupported(cls, what)
    try:
        StorableTypes().add(cls, what)
    except Unstorable as error:  # declaring the class would not help
        return error
    return Unstorable(
        f"{what} has the type {cls.__name__}, which the machine does not declare, so a run could "
        f"not be stored with it: add {cls.__name__} to the machine's `{declare_in}`"
    )


def _unsupported(hint: Any, where: str) -> Unstorable:
    advice = (
        "plain values, enums, dataclasses or pydantic models; live objects belong on the machine"
    )
    if isinstance(hint, type):
        bases = (base for base in hint.__mro__[1:] if base in _BUILT_IN)
        if hasattr(hint, "to_dict") and hasattr(hint, "shape"):
            advice = (
                "its data, as from to_dict() or to_numpy(), or the path of a file that holds it"
            )
        elif base := next(bases, None):
            advice = f"a plain {base.__name__}, since a subclass may hold more"
        elif issubclass(hint, abc.MappingView | abc.Iterator):
            advice = "a list of its items; live objects belong on the machine"
    name = getattr(hint, "__name__", hint)
    return Unstorable(f"{where} has the type {name}, which cannot be stored. Use {advice}")


def _is_concrete(cls: type) -> bool:
    """Return True if the codec can write and rebuild an instance."""
    return (
        dataclasses.is_dataclass(cls)
        or is_model(cls)
        or is_text(cls)
        or plain_base(cls) is not None
        or issubclass(cls, Enum | Exception)
        or (issubclass(cls, tuple) and hasattr(cls, "_fields"))
    )


def _is_marker(cls: type) -> bool:
    """Return True for a base class that only groups dataclasses."""
    stateless = cls.__init__ is object.__init__  # type: ignore[misc]
    return stateless and any(map(dataclasses.is_dataclass, descendants(cls)))


def descendants(cls: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    for sub in subclasses:
        yield sub
        yield from descendants(sub)


def _field_hints(cls: Any) -> dict[str, Any]:
    if is_model(cls):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    if issubclass(cls, Enum) or is_text(cls):
        return {}
    if not (dataclasses.is_dataclass(cls) or is_typeddict(cls) or issubclass(cls, tuple)):
        return {}  # this skips exceptions, of which a large program has thousands
    try:
        hints = type_hints(cls)
    except NameError as error:
        raise Unstorable(
            f"cannot read the annotations of {cls.__name__}: {error}. "
            "Define or import that type at the top level of its module."
        ) from None
    if dataclasses.is_dataclass(cls):
        return {field.name: hints[field.name] for field in dataclasses.fields(cls)}
    return dict(hints)
