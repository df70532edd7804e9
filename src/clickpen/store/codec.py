"""Snapshots, signals and a machine's values, to JSON and back, exactly.

`null`, booleans, numbers, strings and lists stand for themselves. Every other value is an object
with one key, the name of its class: `{"Morning": {"cups": 2}}`, `{"tuple": [1, 2]}`. A dict is
wrapped too, so no data can pass for a tag. A name is looked up only among the classes that the
machine declares: nothing is imported, and no constructor or validator of the user's is run again.
"""

from __future__ import annotations

import dataclasses
import json
import math
from collections import Counter
from enum import Enum, Flag
from functools import cached_property
from typing import Any, get_args

from clickpen.core import signals, snapshot
from clickpen.core.blueprint import blueprint
from clickpen.core.declared import CONTAINERS, JSON_TYPES, is_model, is_text, unknown
from clickpen.core.errors import Unstorable, put_together, take_apart
from clickpen.core.machine import AnyMachine
from clickpen.core.retry import Retry
from clickpen.store.scalars import SCALARS

_ENGINE = {
    *get_args(signals.Signal),
    *(snapshot.Snapshot, snapshot.Frame, snapshot.Place, snapshot.Routed),
    *(snapshot.Task, snapshot.Job, snapshot.Timer, snapshot.Life, Retry),
}


class Unreadable(ValueError):
    """Stored JSON does not fit the machine's types as they are now."""


class Codec:
    """Writes and reads the values of one machine's runs."""

    def __init__(self, machine: AnyMachine) -> None:
        self._declared = blueprint(machine).declared
        standard = {*SCALARS, *CONTAINERS, *_ENGINE}
        classes = {*standard, *self._declared.named}
        uses = Counter(map(_short_name, classes))
        self._names = {
            cls: _short_name(cls)
            if uses[_short_name(cls)] == 1 or cls in standard
            else _full_name(cls)
            for cls in classes
        }
        self._classes = {name: cls for cls, name in self._names.items()}
        if len(self._classes) < len(self._names):
            twice = Counter(self._names.values()).most_common(1)[0][0]
            raise Unstorable(f"the machine declares two classes called {twice}: rename one")

    def dumps(self, value: object) -> str:
        """JSON for a value, or `Unstorable`, which names the part that cannot be stored."""
        try:
            return json.dumps(self._write(value, "the value"), separators=(",", ":"))
        except RecursionError:
            raise Unstorable("the value contains itself, or is nested too deeply") from None
        except ValueError as error:  # an integer of thousands of digits
            raise Unstorable(f"the value cannot be written: {error}") from None

    def loads(self, text: str) -> Any:
        """The value that was written, or `Unreadable`, which names what no longer fits."""
        try:
            return self._read(json.loads(text))
        except Unreadable:
            raise
        except Exception as error:
            raise Unreadable(f"the stored value is damaged: {error!r}") from error

    def _write(self, value: Any, where: str) -> Any:
        cls = type(value)
        if cls in JSON_TYPES and (cls is not float or math.isfinite(value)):
            return value
        if cls is list:
            return [self._write(item, where) for item in value]
        if cls not in _ENGINE and not self._declared.knows(cls):
            raise unknown(cls, where, "events")
        return {self._name(cls): self._contents(cls, value, where)}

    def _contents(self, cls: type, value: Any, where: str) -> Any:
        if cls in SCALARS:
            return SCALARS[cls][0](value)
        if cls is dict:
            if all(type(key) is str for key in value):
                return {key: self._write(item, where) for key, item in value.items()}
            return [self._write([key, item], where) for key, item in value.items()]
        if cls in CONTAINERS:
            items = self._write(list(value), where)
            return sorted(items, key=json.dumps) if cls in (set, frozenset) else items
        if isinstance(value, Enum):
            return value.value if isinstance(value, Flag) else value.name
        if is_text(cls):
            return str(value)
        fields = _fields(value)
        return {name: self._write(item, f"{cls.__name__}.{name}") for name, item in fields.items()}

    def _read(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._read(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((name, contents),) = node.items()
        cls: Any = self._classes.get(name) or self._find(name)
        if cls in SCALARS:
            return SCALARS[cls][1](contents)
        if issubclass(cls, Flag) or is_text(cls):
            return cls(contents)
        if issubclass(cls, Enum):
            if contents not in cls.__members__:
                raise Unreadable(f"{cls.__name__}.{contents} is stored, but no longer exists")
            return cls[contents]
        if isinstance(contents, list) and cls in CONTAINERS:
            return cls(self._read(contents))
        fields = {key: self._read(item) for key, item in contents.items()}
        return fields if cls is dict else _build(cls, fields)

    def _name(self, cls: type) -> str:
        """A class that no annotation names gets a name that no later declaration can take."""
        if cls not in self._names:
            self._names[cls] = _short_name(cls) if _is_ours(cls) else _full_name(cls)
        return self._names[cls]

    def _find(self, name: str) -> type:
        """The class for a name that is not in the table: a subclass, or one that has moved."""
        ours, bare = name.startswith("@"), name.rpartition(":")[2].lstrip("@")
        found = {cls for cls in self._declared.candidates(bare) if _is_ours(cls) == ours}
        found = {cls for cls in found if _full_name(cls) == name} or found
        if len(found) != 1:
            why = f"{len(found)} classes of that name" if found else "no such class"
            raise Unreadable(f"a {bare} is stored, but the machine declares {why}")
        self._classes[name] = found.pop()
        return self._classes[name]


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("clickpen.")


def _short_name(cls: type) -> str:
    return f"@{cls.__name__}" if _is_ours(cls) else cls.__name__


def _full_name(cls: type) -> str:
    owner = cls.__qualname__.removesuffix(cls.__name__)
    return (
        f"{cls.__module__}:{owner}:{cls.__name__}" if owner else f"{cls.__module__}:{cls.__name__}"
    )


def _fields(value: Any) -> dict[str, Any]:
    """All that an object holds. Names with `$` are not fields, and cannot clash with one."""
    cls = type(value)
    if isinstance(value, BaseException):
        args, attributes = take_apart(value)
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
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for name in getattr(value, "__dict__", {}).keys() - fields.keys():
        if not name.startswith("__") and not isinstance(getattr(cls, name, None), cached_property):
            raise Unstorable(f"{cls.__name__}.{name} is not a field, so it would be lost")
    return fields


def _build(cls: Any, fields: dict[str, Any]) -> Any:
    if issubclass(cls, BaseException):
        return put_together(cls, tuple(fields.pop("$args")), fields)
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
