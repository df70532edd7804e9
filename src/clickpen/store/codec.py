"""Converts snapshots, signals and a machine's values to JSON and back, exactly.

`null`, booleans, numbers, strings and lists stand for themselves. Every other value is an object
whose one key is its class's tag: `{"Morning": {"cups": 2}}`, `{"tuple": [1, 2]}`. A dict is wrapped
too, so no data can pass for a tag. A tag is looked up only among the classes that the machine
declares: nothing but numpy is imported, and no constructor or validator of the user's runs again.
"""

import base64
import dataclasses
import json
import math
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum, Flag
from functools import partial
from operator import attrgetter
from types import MappingProxyType, SimpleNamespace
from typing import Any, get_args
from uuid import UUID
from weakref import WeakKeyDictionary
from zoneinfo import ZoneInfo

from clickpen.core import signals, snapshot
from clickpen.core.blueprint import Blueprint, blueprint
from clickpen.core.errors import Unstorable, error_from_parts, format_error
from clickpen.core.events import Call, Caller, Undelivered
from clickpen.core.machine import AnyMachine, overrides
from clickpen.core.numpy_values import (
    array_fields,
    build_numpy,
    is_array,
    is_numpy,
    numpy_class,
    scalar_json,
)
from clickpen.core.record import Grant, Record, RecordedCall
from clickpen.core.retry import Retry
from clickpen.core.storable import (
    CONTAINERS,
    FACTORIES,
    FROM_STR,
    JSON_TYPES,
    StorableTypes,
    factory_name,
    field_names,
    fields_of,
    is_text,
    plain_base,
    plain_value,
    undeclared_error,
)
from clickpen.core.typecheck import is_model
from clickpen.core.updates import Emitted, Retrying
from clickpen.store.errors import Unreadable
from clickpen.store.optional_fields import OptionalFields
from clickpen.store.tags import class_name, is_library_class, qualified_tag, short_tag

_ENGINE = {
    *get_args(signals.Signal),
    *(snapshot.Snapshot, snapshot.Frame, snapshot.FlowPath, snapshot.Routed),
    *(snapshot.Task, snapshot.PendingWork, snapshot.Timer, snapshot.SupervisionState, Retry),
    *(Emitted, Retrying, Undelivered, Record, RecordedCall, Grant),
}
_CODECS: WeakKeyDictionary[Blueprint, "Codec"] = WeakKeyDictionary()

REF = "$"  # the tag of a reference to a value that is written elsewhere

# The output is ASCII, so a NUL is safe in any database. The codec's own JSON has no cycles.
compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def _write_time(value: datetime | time) -> list[Any]:
    """Write a named zone by its name, which keeps arithmetic right across DST."""
    if isinstance(value.tzinfo, ZoneInfo) and value.tzinfo.key:
        return [value.replace(tzinfo=None).isoformat(), value.fold, value.tzinfo.key]
    return [value.isoformat(), value.fold]


def _read_time(cls: type[datetime | time], parts: list[Any]) -> datetime | time:
    value = cls.fromisoformat(parts[0]).replace(fold=parts[1])
    return value.replace(tzinfo=ZoneInfo(parts[2])) if parts[2:] else value


# The writer and the reader for each standard scalar type that JSON lacks.
_SCALARS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    float: (repr, float),  # only nan and the infinities come here
    bytes: (lambda value: base64.b64encode(value).decode(), base64.b64decode),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    date: (date.isoformat, date.fromisoformat),
    time: (_write_time, partial(_read_time, time)),
    datetime: (_write_time, partial(_read_time, datetime)),
    timedelta: (lambda v: [v.days, v.seconds, v.microseconds], lambda parts: timedelta(*parts)),
    **{cls: (str, cls) for cls in FROM_STR},
}

# The same for the standard types whose parts are written in their turn.
_COMPOUNDS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    Counter: (lambda value: _dict_contents(dict(value)), lambda items: Counter(dict(items))),
    OrderedDict: (lambda value: _dict_contents(dict(value)), OrderedDict),
    defaultdict: (
        lambda value: {"factory": factory_name(value), "items": dict(value)},
        lambda parts: defaultdict(parts["factory"] and FACTORIES[parts["factory"]], parts["items"]),
    ),
    deque: (
        lambda value: {"maxlen": value.maxlen, "items": list(value)},
        lambda parts: deque(parts["items"], parts["maxlen"]),
    ),
    MappingProxyType: (
        lambda value: _dict_contents(dict(value)),
        lambda items: MappingProxyType(dict(items)),
    ),
    SimpleNamespace: (vars, lambda fields: SimpleNamespace(**fields)),
    bytearray: (lambda value: [bytes(value)], lambda parts: bytearray(parts[0])),
    range: (lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    re.Pattern: (lambda value: [value.pattern, value.flags], lambda parts: re.compile(*parts)),
    timezone: (lambda value: list(value.__getinitargs__()), lambda parts: timezone(*parts)),
}


@dataclasses.dataclass(frozen=True, slots=True)
class Encoding:
    """How the instances of one class are written."""

    tag: str
    contents: Callable[[Any], Any]  # returns a dict or list of values, or JSON for a leaf
    leaf: bool
    frozen: bool


class Codec:
    """Writes and reads the values of one machine's runs, or only built-in values if it has none."""

    def __init__(self, machine: AnyMachine | None = None) -> None:
        self._declare(StorableTypes() if machine is None else blueprint(machine).storable)
        members = [] if machine is None else blueprint(machine).machines.values()
        self._migrations = [
            m.machine.migrate_value for m in members if overrides(type(m.machine), "migrate_value")
        ]

    @classmethod
    def _of_types(cls, hints: Iterable[Any]) -> "Codec":
        """Return a codec for the classes that these annotations lead to, if they can be stored."""
        codec, storable = cls(), StorableTypes()
        for hint in hints:
            with suppress(Unstorable):
                storable.add(hint, "a value")
        codec._declare(storable)
        return codec

    def _declare(self, storable: StorableTypes) -> None:
        self._storable = storable
        standard = {*_SCALARS, *_COMPOUNDS, *CONTAINERS, *_ENGINE}
        classes = {*standard, *self._storable.named}
        uses = Counter(map(short_tag, classes))
        clashing = {cls for cls in classes - standard if uses[short_tag(cls)] > 1}
        self._tags = {c: qualified_tag(c) if c in clashing else short_tag(c) for c in classes}
        self._classes = {tag: cls for cls, tag in self._tags.items()}
        self._encodings: dict[type, Encoding] = {}
        self.optional = OptionalFields(self._classes)
        if len(self._classes) < len(self._tags):
            duplicate = Counter(self._tags.values()).most_common(1)[0][0]
            raise Unstorable(f"the machine declares two classes called {duplicate}: rename one")

    def dumps(self, value: object) -> str:
        """Return the value's JSON, or raise `Unstorable`, naming the part that cannot be stored."""
        with as_unstorable():
            return compact_json(self._write(value, "the value"))

    def loads(self, text: str) -> Any:
        """Return the value that was written, or raise `Unreadable`, naming what no longer fits."""
        with as_unreadable():
            return self._read(json.loads(text))

    def _write(self, value: Any, where: str) -> Any:
        cls = type(value)
        if cls in JSON_TYPES and (cls is not float or math.isfinite(value)):
            return value
        if cls is list:
            return [self._write(item, where) for item in value]
        encoding = self._encoding(cls, where)
        contents = encoding.contents(value)
        if encoding.leaf:
            return {encoding.tag: contents}
        if type(contents) is list:
            return {encoding.tag: self._write(contents, where)}
        fields = {key: self._write(item, label(cls, key, where)) for key, item in contents.items()}
        return {encoding.tag: fields}

    def _encoding(self, cls: type, where: str) -> Encoding:
        if cls in self._encodings:
            return self._encodings[cls]
        if cls not in _ENGINE and not self._storable.knows(cls):
            raise undeclared_error(cls, where, "events")
        contents: Callable[[Any], Any]
        leaf = cls in _SCALARS or issubclass(cls, Enum) or is_text(cls)
        if cls in _SCALARS:
            contents = _SCALARS[cls][0]
        elif issubclass(cls, Enum):
            contents = attrgetter("value" if issubclass(cls, Flag) else "name")
        elif leaf:
            contents = str
        elif is_numpy(cls):
            contents, leaf = (array_fields, False) if is_array(cls) else (scalar_json, True)
        elif plain_base(cls):
            contents = _plain_contents
        elif cls in _COMPOUNDS:
            contents = _COMPOUNDS[cls][0]
        elif cls is dict:
            contents = _dict_contents
        elif cls in (set, frozenset):
            contents = partial(sorted, key=self.dumps)
        else:
            contents = list if cls in CONTAINERS else _fields_getter(cls)
        # A user's class that no annotation names gets a tag that no later declaration can take.
        default_tag = (
            short_tag(cls) if is_library_class(cls) or is_numpy(cls) else qualified_tag(cls)
        )
        tag = self._tags.get(cls, default_tag)
        self._encodings[cls] = Encoding(tag, contents, leaf, leaf or is_frozen(cls))
        return self._encodings[cls]

    def _read(
        self, node: Any, resolve: Callable[[Any], Any] | None = None, lenient: bool = False
    ) -> Any:
        """If `lenient`, read an object that no longer fits as a dict, and an enum as its name."""
        if isinstance(node, list):
            return [self._read(item, resolve, lenient) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, contents),) = node.items()
        if tag == REF and resolve:
            return resolve(contents)
        if isinstance(contents, dict):
            if tag in self.optional.foreign and not lenient:
                added = self.optional.foreign_in(tag, contents)
                contents = {k: item for k, item in contents.items() if added.get(k) != [item]}
            contents = {key: self._read(item, resolve, lenient) for key, item in contents.items()}
        elif isinstance(contents, list):
            contents = self._read(contents, resolve, lenient)
        try:
            return _build(self._classes.get(tag) or self._find_class(tag), contents)
        except Unreadable:
            if lenient:
                return strip_metadata(contents)
            if (value := self._migrate(class_name(tag), strip_metadata(contents))) is None:
                raise
        return value

    def _migrate(self, name: str, fields: Any) -> Any:
        """Return the first answer of a `migrate_value`. A request keeps its caller."""
        caller = None
        if isinstance(fields, dict) and isinstance(fields.get("caller"), Caller | None):
            caller = fields.pop("caller", None)
        for migrate in self._migrations:
            try:
                value = migrate(name, fields)
                self._storable.require(value, "its result")
            except Exception as error:
                raise Unreadable(f"migrating a {name} failed: {format_error(error)}") from error
            if value is not None:
                return Call(value, caller).message if caller else value
        return None

    def _find_class(self, tag: str) -> type:
        """Return the class for a tag that is not in the table: a subclass, or a moved class."""
        if tag.startswith("numpy.") and (cls := numpy_class(tag.removeprefix("numpy."))):
            return self._classes.setdefault(tag, cls)
        name = class_name(tag)
        short = f"@{name}" if tag.startswith("@") else name
        matches = {cls for cls in self._storable.classes() if short_tag(cls) == short}
        matches = {cls for cls in matches if qualified_tag(cls) == tag} or matches
        if len(matches) != 1:
            why = f"{len(matches)} classes of that name" if matches else "no such class"
            raise Unreadable(f"a {name} is stored, but the machine declares {why}")
        self._classes[tag] = matches.pop()
        return self._classes[tag]


def codec_of(machine: AnyMachine) -> Codec:
    """Return the machine's codec, which is cached because it is slow to build."""
    if (plan := blueprint(machine)) not in _CODECS:
        _CODECS[plan] = Codec(machine)
    return _CODECS[plan]


class as_unstorable:
    """Turns the errors of writing a value into `Unstorable`. A generator would slow each step."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, cls: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RecursionError):
            raise Unstorable("the value contains itself, or is nested too deeply") from None
        if isinstance(error, ValueError):  # an integer of thousands of digits
            raise Unstorable(f"the value cannot be written: {error}") from None


@contextmanager
def as_unreadable() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:
        raise Unreadable(f"the stored value is damaged: {error!r}") from error


def label(cls: type, key: str, where: str) -> str:
    """Return the name by which an error refers to a part of a value."""
    return where if cls in CONTAINERS else f"{cls.__name__}.{key}"


def strip_metadata(contents: Any) -> Any:
    """Return an object's fields without the codec's `$` entries."""
    if not isinstance(contents, dict):
        return contents
    fields = {name: item for name, item in contents.items() if not name.startswith("$")}
    return fields | contents.get("$extra", {})


def _dict_contents(value: dict[Any, Any]) -> dict[str, Any] | list[Any]:
    return value if all(type(key) is str for key in value) else list(map(list, value.items()))


def _plain_contents(value: Any) -> list[Any]:
    return [plain_value(value)]


def _fields_getter(cls: type) -> Callable[[Any], dict[str, Any]]:
    """Return `fields_of`, or a faster equivalent for a slotted dataclass."""
    if cls is snapshot.Snapshot:
        return _snapshot_fields
    if cls.__dictoffset__ or not dataclasses.is_dataclass(cls) or len(field_names(cls)) < 2:
        return fields_of
    names, values = field_names(cls), attrgetter(*field_names(cls))
    # `zip` is much slower to call with a keyword, and each stored step calls this many times.
    return lambda value: dict(zip(names, values(value)))  # noqa: B905


_SNAPSHOT_FIELDS = [f.name for f in dataclasses.fields(snapshot.Snapshot) if f.name != "record"]
_snapshot_values = attrgetter(*_SNAPSHOT_FIELDS)


def _snapshot_fields(run: snapshot.Snapshot) -> dict[str, Any]:
    """Leave out a `record` that is None, since release 0.1 refuses a field that it lacks."""
    fields = dict(zip(_SNAPSHOT_FIELDS, _snapshot_values(run)))  # noqa: B905
    if run.record is not None:
        fields["record"] = run.record
    return fields


def is_frozen(cls: Any) -> bool:
    """Return True if an instance's parts cannot be replaced. They may still change in place."""
    if is_model(cls):
        return bool(cls.model_config.get("frozen")) and not cls.__private_attributes__
    if dataclasses.is_dataclass(cls):
        return bool(cls.__dataclass_params__.frozen)  # type: ignore[union-attr]
    return issubclass(cls, tuple | frozenset)


def _build(cls: Any, contents: Any) -> Any:
    if cls in _SCALARS:
        return _SCALARS[cls][1](contents)
    if cls in _COMPOUNDS:
        return _COMPOUNDS[cls][1](contents)
    if issubclass(cls, Flag) or is_text(cls) or cls in CONTAINERS:
        return cls(contents)
    if is_numpy(cls):
        return build_numpy(cls, contents)
    if base := plain_base(cls):
        return base.__new__(cls, *contents)
    if issubclass(cls, Enum):
        if contents not in cls.__members__:
            raise Unreadable(f"{cls.__name__}.{contents} is stored, but no longer exists")
        return cls[contents]
    fields = dict(contents)
    if issubclass(cls, BaseException):
        return error_from_parts(cls, tuple(fields.pop("$args")), fields)
    if issubclass(cls, tuple):
        named: Any = cls
        _check_fields(cls, fields, {name: name in named._field_defaults for name in named._fields})
        return named(**fields)
    if is_model(cls):
        return _build_model(cls, fields)
    declared, missing = dataclasses.fields(cls), dataclasses.MISSING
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
    fields_set = {*fields, *extra} - set(unset)
    for name in cls.model_fields.keys() - fields.keys():
        fields[name] = cls.model_fields[name].get_default(call_default_factory=True)
    value = cls.__new__(cls)
    value.__setstate__(
        {
            "__dict__": {name: fields[name] for name in cls.model_fields},
            "__pydantic_fields_set__": fields_set,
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
