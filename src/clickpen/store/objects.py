"""Dataclasses, models, named tuples and exceptions: to their fields, and back."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any

from clickpen.core.declared import is_model
from clickpen.core.errors import Unstorable, put_together, take_apart
from clickpen.store.errors import Unreadable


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
