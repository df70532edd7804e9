"""Sample values of a type, with one value for each case that a `match` could tell apart."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints
from uuid import UUID

from typing_extensions import is_typeddict

from clickpen.core.blueprint import blueprint
from clickpen.core.declared import is_model
from clickpen.core.events import Request
from clickpen.core.hints import alternatives, spell
from clickpen.core.machine import AnyMachine
from clickpen.llm.chain import Chain

MAX_SAMPLES = 24
MAX_NESTING = 4

_PLAIN: dict[Any, list[Any]] = {
    type(None): [None],
    bool: [True, False],
    int: [1, 0],
    float: [1.0, 0.0],
    Decimal: [Decimal(1), Decimal(0)],
    str: ["text", ""],
    bytes: [b"bytes", b""],
    UUID: [UUID(int=1)],
    datetime: [datetime(2030, 1, 1, tzinfo=UTC)],
    date: [date(2030, 1, 1)],
    time: [time(12)],
    timedelta: [timedelta(minutes=1)],
    Chain: [Chain().user("hello")],
}
_SECOND_VALUE = {str: "other", int: 2, float: 2.0}


def samples(hint: Any, depth: int = 0) -> list[Any]:
    """Return samples, or none if the type is too vague. Zero and "" appear only at depth 0."""
    if get_origin(hint) is Annotated:
        return _constrained(hint, depth)
    found = [value for option in alternatives(hint) for value in _samples_of_type(option, depth)]
    return found[:MAX_SAMPLES]


def input_of(machine: AnyMachine) -> Any:
    root = blueprint(machine).root
    for value in (None, "hello", *samples(root.input_type)):
        if root.fits_input(value):
            return value
    raise TypeError(f"there is no sample of {spell(root.input_type)}: give {root.label} an input")


def _samples_of_type(hint: Any, depth: int) -> list[Any]:
    cls, args = get_origin(hint) or hint, get_args(hint)
    if cls is Literal:
        return list(args)
    if cls is Any or cls is object:
        return ["text"] if depth else []
    if not isinstance(cls, type):
        return []
    if cls in _PLAIN:
        return _PLAIN[cls] if depth == 0 or cls is bool else _PLAIN[cls][:1]
    if issubclass(cls, Enum):
        return list(cls)
    if issubclass(cls, BaseException):
        return _errors(cls)
    if (
        is_model(cls)
        or dataclasses.is_dataclass(cls)
        or is_typeddict(cls)
        or hasattr(cls, "_fields")
    ):
        return _records(cls, depth + 1) if depth < MAX_NESTING else []
    return _collections(cls, args, depth + 1) if issubclass(cls, Collection) else []


def _collections(cls: Any, args: tuple[Any, ...], depth: int) -> list[Any]:
    inner = [samples(arg, depth) for arg in args or (Any,) if arg is not ...]
    if cls is tuple and args and args[-1] is not ...:
        return [tuple(items.values()) for items in _vary_fields(dict(enumerate(inner)))]
    if issubclass(cls, Mapping):
        return [*({key: value} for key in inner[0][:1] for value in inner[-1]), {}]
    make = cls if cls in (tuple, set, frozenset) else list
    items = list(inner[0])
    if items and type(items[0]) in _SECOND_VALUE:
        items.append(_SECOND_VALUE[type(items[0])])
    several = [make(items)] if len(items) > 1 else []
    return [*several, *([make(items[:1])] if items else []), make()]


def _records(cls: Any, depth: int) -> list[Any]:
    if is_model(cls):
        hints = {
            field.alias or name: Annotated[field.annotation, *field.metadata, None]
            for name, field in cls.model_fields.items()
        }
    else:
        hints = get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    if dataclasses.is_dataclass(cls):
        hints = {field.name: hints[field.name] for field in dataclasses.fields(cls) if field.init}
    if issubclass(cls, Request):
        del hints["caller"]
    choices = {name: found for name, hint in hints.items() if (found := samples(hint, depth))}
    records = []
    for fields in _vary_fields(choices):
        with suppress(Exception):  # The class may reject these values, or need another.
            records.append(cls(**fields))
    return records


def _vary_fields(choices: dict[Any, list[Any]]) -> list[dict[Any, Any]]:
    """Return the first choice for every field, and then vary one field at a time."""
    if not all(choices.values()):
        return []
    first = {name: values[0] for name, values in choices.items()}
    return [first, *(first | {name: v} for name, values in choices.items() for v in values[1:])]


def _constrained(hint: Any, depth: int) -> list[Any]:
    inner, *notes = get_args(hint)
    notes = [item for note in notes for item in getattr(note, "metadata", [note]) if item]
    found = samples(inner, depth)
    if not notes:
        return found
    from pydantic import TypeAdapter

    def valid(values: list[Any]) -> list[Any]:
        kept = []
        for value in values:
            with suppress(Exception):
                kept.append(TypeAdapter(hint).validate_python(value))
        return kept

    bounds = [getattr(note, name) for note in notes for name in _BOUNDS if hasattr(note, name)]
    near = [bound + d for bound in bounds if isinstance(bound, int | float) for d in (0, 1, -1)]
    near += ["x" * note.min_length for note in notes if hasattr(note, "min_length")]
    return valid(found) or valid(near)[:1]


_BOUNDS = ("ge", "gt", "le", "lt")


def _errors(cls: type[BaseException]) -> list[Any]:
    arguments: list[Any] = ["a sample failure"]
    with suppress(Exception):
        if inspect.isfunction(cls.__init__):
            hints, parameters = get_type_hints(cls.__init__), inspect.signature(cls).parameters
            needed = [name for name, p in parameters.items() if p.default is p.empty]
            arguments = [samples(hints.get(name, Any), 1)[0] for name in needed]
        return [cls(*arguments)]
    return []
