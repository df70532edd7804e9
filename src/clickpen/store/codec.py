"""Snapshots, signals and a machine's values, to JSON and back, exactly.

`null`, booleans, numbers, strings and lists stand for themselves. Every other value is an object
with one key, the name of its class: `{"Morning": {"cups": 2}}`, `{"tuple": [1, 2]}`. A dict is
wrapped too, so no data can pass for a tag. A name is looked up only among the classes that the
machine declares: nothing is imported, and no constructor or validator of the user's is run again.
"""

from __future__ import annotations

import base64
import dataclasses
import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum, Flag
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias, get_args
from uuid import UUID
from weakref import WeakKeyDictionary
from zoneinfo import ZoneInfo

from clickpen.core import signals, snapshot
from clickpen.core.blueprint import Blueprint, blueprint
from clickpen.core.errors import Unstorable, error_from_parts, error_to_parts
from clickpen.core.events import Undelivered
from clickpen.core.machine import AnyMachine
from clickpen.core.retry import Retry
from clickpen.core.storable import CONTAINERS, JSON_TYPES, StorableTypes, is_model, is_text, unknown
from clickpen.core.updates import Emitted, Retrying
from clickpen.store.errors import Unreadable
from clickpen.store.tags import class_name, is_library_class, qualified_tag, short_tag

_ENGINE = {
    *get_args(signals.Signal),
    *(snapshot.Snapshot, snapshot.Frame, snapshot.FlowPath, snapshot.Routed),
    *(snapshot.Task, snapshot.PendingWork, snapshot.Timer, snapshot.SupervisionState, Retry),
    *(Emitted, Retrying, Undelivered),
}


REF = "$"  # the tag of a value that is written elsewhere

Refs: TypeAlias = Callable[[int], Any]


class Encoding(NamedTuple):
    """How the instances of one class are written."""

    tag: str
    contents: Callable[[Any], Any]  # a dict or list of values, or JSON if it is a `leaf`
    leaf: bool
    frozen: bool


class Codec:
    """Writes and reads the values of one machine's runs. With no machine, only built-in ones."""

    def __init__(self, machine: AnyMachine | None = None) -> None:
        self._declared = StorableTypes() if machine is None else blueprint(machine).storable
        standard = {*SCALARS, *CONTAINERS, *_ENGINE}
        classes = {*standard, *self._declared.named}
        uses = Counter(map(short_tag, classes))
        self._names = {
            cls: short_tag(cls)
            if uses[short_tag(cls)] == 1 or cls in standard
            else qualified_tag(cls)
            for cls in classes
        }
        self._classes = {name: cls for cls, name in self._names.items()}
        self._forms: dict[type, Encoding] = {}
        if len(self._classes) < len(self._names):
            twice = Counter(self._names.values()).most_common(1)[0][0]
            raise Unstorable(f"the machine declares two classes called {twice}: rename one")

    def dumps(self, value: object) -> str:
        """JSON for a value, or `Unstorable`, which names the part that cannot be stored."""
        with writing():
            return compact_json(self._write(value, "the value"))

    def loads(self, text: str) -> Any:
        """The value that was written, or `Unreadable`, which names what no longer fits."""
        with reading():
            return self._read(json.loads(text))

    def _write(self, value: Any, where: str) -> Any:
        cls = type(value)
        if cls in JSON_TYPES and (cls is not float or math.isfinite(value)):
            return value
        if cls is list:
            return [self._write(item, where) for item in value]
        form = self._encoding(cls, where)
        contents = form.contents(value)
        if form.leaf:
            return {form.tag: contents}
        if type(contents) is list:
            return {form.tag: self._write(contents, where)}
        parts = contents.items()
        return {form.tag: {k: self._write(v, part_of(cls, k, where)) for k, v in parts}}

    def _encoding(self, cls: type, where: str) -> Encoding:
        if cls in self._forms:
            return self._forms[cls]
        if cls not in _ENGINE and not self._declared.knows(cls):
            raise unknown(cls, where, "events")
        leaf: Callable[[Any], Any] | None = None
        parts: Callable[[Any], Any] = list if cls in CONTAINERS else reader_of(cls)
        if cls in SCALARS:
            leaf = SCALARS[cls][0]
        elif issubclass(cls, Enum):
            leaf = attrgetter("value" if issubclass(cls, Flag) else "name")
        elif is_text(cls):
            leaf = str
        elif cls is dict:
            parts = _entries
        elif cls in (set, frozenset):
            parts = partial(sorted, key=self.dumps)
        frozen = bool(leaf) or is_frozen(cls)
        self._forms[cls] = Encoding(self._name(cls), leaf or parts, bool(leaf), frozen)
        return self._forms[cls]

    def _read(self, node: Any, refs: Refs | None = None, lenient: bool = False) -> Any:
        """If `lenient`, an object that no longer fits comes as a dict, an enum as its name."""
        if isinstance(node, list):
            return [self._read(item, refs, lenient) for item in node]
        if not isinstance(node, dict):
            return node
        ((name, contents),) = node.items()
        if name == REF and refs:
            return refs(contents)
        if isinstance(contents, dict):
            contents = {key: self._read(item, refs, lenient) for key, item in contents.items()}
        elif isinstance(contents, list):
            contents = self._read(contents, refs, lenient)
        try:
            return _make(self._classes.get(name) or self._find(name), contents)
        except Unreadable:
            if not lenient:
                raise
        return bare(contents)

    def _name(self, cls: type) -> str:
        """A class that no annotation names gets a name that no later declaration can take."""
        if cls not in self._names:
            self._names[cls] = short_tag(cls) if is_library_class(cls) else qualified_tag(cls)
        return self._names[cls]

    def _find(self, name: str) -> type:
        """The class for a name that is not in the table: a subclass, or one that has moved."""
        bare = class_name(name)
        wanted = f"@{bare}" if name.startswith("@") else bare
        found = {cls for cls in self._declared.classes() if short_tag(cls) == wanted}
        found = {cls for cls in found if qualified_tag(cls) == name} or found
        if len(found) != 1:
            why = f"{len(found)} classes of that name" if found else "no such class"
            raise Unreadable(f"a {bare} is stored, but the machine declares {why}")
        self._classes[name] = found.pop()
        return self._classes[name]


def codec_of(machine: AnyMachine) -> Codec:
    """One for each machine, since it takes a while to make."""
    if (plan := blueprint(machine)) not in _CODECS:
        _CODECS[plan] = Codec(machine)
    return _CODECS[plan]


_CODECS: WeakKeyDictionary[Blueprint, Codec] = WeakKeyDictionary()

# ASCII, so a NUL is safe in any database. It is given only trees that were made here.
compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise Unstorable("the value contains itself, or is nested too deeply") from None
    except ValueError as error:  # an integer of thousands of digits
        raise Unstorable(f"the value cannot be written: {error}") from None


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:
        raise Unreadable(f"the stored value is damaged: {error!r}") from error


def part_of(cls: type, key: str, where: str) -> str:
    """Where a part of a value is, for an error to say."""
    return where if cls is dict else f"{cls.__name__}.{key}"


def bare(contents: Any) -> Any:
    """An object's fields without the codec's own notes."""
    if not isinstance(contents, dict):
        return contents
    fields = {name: item for name, item in contents.items() if not name.startswith("$")}
    return fields | contents.get("$extra", {})


def _entries(value: dict[Any, Any]) -> dict[str, Any] | list[Any]:
    return value if all(type(key) is str for key in value) else list(map(list, value.items()))


def _make(cls: Any, contents: Any) -> Any:
    if cls in SCALARS:
        return SCALARS[cls][1](contents)
    if issubclass(cls, Flag) or is_text(cls) or cls in CONTAINERS:
        return cls(contents)
    if issubclass(cls, Enum):
        if contents not in cls.__members__:
            raise Unreadable(f"{cls.__name__}.{contents} is stored, but no longer exists")
        return cls[contents]
    return build(cls, dict(contents))


# MERGED: Dataclasses, models, named tuples and exceptions: to their fields, and back.


def reader_of(cls: type) -> Callable[[Any], dict[str, Any]]:
    """`fields_of` for one class. It is quicker for a dataclass that can hold nothing else."""
    if cls.__dictoffset__ or not dataclasses.is_dataclass(cls) or len(_field_names(cls)) < 2:
        return fields_of
    names, values = _field_names(cls), attrgetter(*_field_names(cls))
    return lambda value: dict(zip(names, values(value), strict=False))


def fields_of(value: Any) -> dict[str, Any]:
    """All that an object holds. Names with `$` are not fields, and cannot clash with one."""
    cls: Any = type(value)
    if isinstance(value, BaseException):
        args, attributes = error_to_parts(value)
        return {"$args": list(args), **attributes}
    if isinstance(value, tuple):
        return dict(value._asdict())  # type: ignore[attr-defined]
    if is_model(cls):
        rest = {
            "$unset": sorted(cls.model_fields.keys() - value.model_fields_set),
            "$extra": value.model_extra,
            "$private": value.__pydantic_private__,
        }
        fields = {name: getattr(value, name) for name in cls.model_fields}
        return fields | {name: part for name, part in rest.items() if part}
    fields = {name: getattr(value, name) for name in _field_names(cls)}
    for name in getattr(value, "__dict__", {}).keys() - fields.keys():
        if not name.startswith("__") and not isinstance(getattr(cls, name, None), cached_property):
            raise Unstorable(f"{cls.__name__}.{name} is not a field, so it would be lost")
    return fields


@lru_cache(maxsize=4096)
def _field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def is_frozen(cls: Any) -> bool:
    """Whether an instance keeps the same parts for life. The parts themselves may change."""
    if is_model(cls):
        return bool(cls.model_config.get("frozen")) and not cls.__private_attributes__
    if dataclasses.is_dataclass(cls):
        return bool(cls.__dataclass_params__.frozen)  # type: ignore[union-attr]
    return issubclass(cls, tuple | frozenset)


def build(cls: Any, fields: dict[str, Any]) -> Any:
    if issubclass(cls, BaseException):
        return error_from_parts(cls, tuple(fields.pop("$args")), fields)
    if issubclass(cls, tuple):
        named: Any = cls
        _check_fields(cls, fields, {name: name in named._field_defaults for name in named._fields})
        return named(**fields)
    if is_model(cls):
        return _build_model(cls, fields)
    declared = dataclasses.fields(cls)
    missing = dataclasses.MISSING
    optional = {f.name: (f.default, f.default_factory) != (missing, missing) for f in declared}
    _check_fields(cls, fields, optional)
    value = object.__new__(cls)
    for field in declared:
        if field.name in fields:
            item = fields[field.name]
        else:
            item = field.default if field.default_factory is missing else field.default_factory()
        object.__setattr__(value, field.name, item)
    return value


def _build_model(cls: Any, fields: dict[str, Any]) -> Any:
    unset, extra = fields.pop("$unset", ()), fields.pop("$extra", {})
    private = fields.pop("$private", None)
    _check_fields(cls, fields, {name: not f.is_required() for name, f in cls.model_fields.items()})
    given = {*fields, *extra} - set(unset)
    for name in cls.model_fields.keys() - fields.keys():
        fields[name] = cls.model_fields[name].get_default(call_default_factory=True)
    value = cls.__new__(cls)
    value.__setstate__(
        {
            "__dict__": {name: fields[name] for name in cls.model_fields},
            "__pydantic_fields_set__": given,
            "__pydantic_extra__": extra if cls.model_config.get("extra") == "allow" else None,
            "__pydantic_private__": private or ({} if cls.__private_attributes__ else None),
        }
    )
    return value


def _check_fields(cls: type, stored: dict[str, Any], optional: dict[str, bool]) -> None:
    for name in stored.keys() - optional.keys():
        raise Unreadable(f"{cls.__name__}.{name} is stored, but is no longer a field")
    for name in optional.keys() - stored.keys():
        if not optional[name]:
            raise Unreadable(f"{cls.__name__}.{name} is not stored, and has no default")


# MERGED: The standard types that JSON lacks and that hold no other value: each to JSON and back.


def _write_clock(value: datetime | time) -> list[Any]:
    """The reading and its fold, and the zone's name, which keeps arithmetic right across DST."""
    if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
        return [value.replace(tzinfo=None).isoformat(), value.fold, value.tzinfo.key]
    return [value.isoformat(), value.fold]


def _read_clock(cls: type[datetime | time], parts: list[Any]) -> datetime | time:
    value = cls.fromisoformat(parts[0]).replace(fold=parts[1])
    return value.replace(tzinfo=ZoneInfo(parts[2])) if parts[2:] else value


SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: (repr, float),  # only nan and the infinities come here
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    date: (date.isoformat, date.fromisoformat),
    time: (_write_clock, partial(_read_clock, time)),
    datetime: (_write_clock, partial(_read_clock, datetime)),
    timedelta: (lambda v: [v.days, v.seconds, v.microseconds], lambda parts: timedelta(*parts)),
}
