"""Sample values of a type: one for each case that a `match` could tell apart.

With constants from the user's code, there is also one at and beside each constant of that type.
"""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import product
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints
from uuid import UUID

from typing_extensions import is_typeddict

from clickpen.core.blueprint import blueprint
from clickpen.core.events import Request
from clickpen.core.machine import AnyMachine
from clickpen.core.typecheck import alternatives, format_type, is_model
from clickpen.llm.chain import Chain

MAX_SAMPLES = 24
MAX_NESTING = 4
MAX_COMBINATIONS = 64  # With more than this, one field varies at a time.
MAX_WORDS = 4  # A longer text in the user's code is a message, and is not compared with.
MAX_TEXT = 100_000

_SAMPLES: dict[Any, list[Any]] = {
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
_BOUNDS = ("ge", "gt", "le", "lt")
_LENGTHS = range(1, MAX_TEXT)


def samples(hint: Any, depth: int = 0, constants: Sequence[Any] = ()) -> list[Any]:
    """Return samples, or none if the type is too vague. Zero and "" appear only at depth 0."""
    if get_origin(hint) is Annotated:
        return _constrained(hint, depth, constants)
    found: list[Any] = []
    for option in alternatives(hint):
        found += [*_samples_of_type(option, depth, constants), *_near(option, constants)]
    return distinct(found)[: None if get_origin(hint) is Literal or constants else MAX_SAMPLES]


def input_of(machine: AnyMachine) -> Any:
    root = blueprint(machine).root
    for value in (None, "hello", *samples(root.input_type)):
        if root.fits_input(value):
            return value
    hint = format_type(root.input_type)
    raise TypeError(f"there is no sample of {hint}: give {root.label} an input")


def _samples_of_type(hint: Any, depth: int, constants: Sequence[Any]) -> list[Any]:
    cls, args = get_origin(hint) or hint, get_args(hint)
    if cls is Literal:
        return list(args)
    if cls is Any or cls is object:
        scalars = [*_near(str, constants), *_near(int, constants), True] if constants else []
        return [*(["text"] if depth else []), *scalars]
    if not isinstance(cls, type):
        return []
    if cls is datetime:  # A time with a zone cannot be compared with one that has none.
        zone = next((c.tzinfo for c in constants if isinstance(c, datetime)), UTC)
        return [_SAMPLES[datetime][0].replace(tzinfo=zone)]
    if cls in _SAMPLES:
        return _SAMPLES[cls] if depth == 0 or cls is bool else _SAMPLES[cls][:1]
    if issubclass(cls, Enum):
        return list(cls)
    if issubclass(cls, BaseException):
        return _sample_errors(cls)
    if _is_record(cls):
        return _records(cls, depth + 1, constants) if depth < MAX_NESTING else []
    return _collections(cls, args, depth + 1, constants) if issubclass(cls, Collection) else []


def _collections(
    cls: Any, args: tuple[Any, ...], depth: int, constants: Sequence[Any]
) -> list[Any]:
    inner = [samples(arg, depth, constants) for arg in args or (Any,) if arg is not ...]
    if cls is tuple and args and args[-1] is not ...:
        return [tuple(items.values()) for items in vary_fields(dict(enumerate(inner)))]
    if issubclass(cls, Mapping):
        keys = inner[0] if constants else inner[0][:1]
        return [*({key: value} for value in inner[-1] for key in keys), {}]
    make = cls if cls in (tuple, set, frozenset) else list
    items = list(inner[0])
    if items and type(items[0]) in _SECOND_VALUE:
        items.append(_SECOND_VALUE[type(items[0])])
    several = [make(items)] if len(items) > 1 else []
    each = [make([item] * times) for item in items[1:] for times in (1, 2)] if constants else []
    return [*several, *([make(items[:1])] if items else []), make(), *each]


def field_hints(cls: Any) -> dict[str, Any]:
    if not is_model(cls):
        return get_type_hints(cls, localns={cls.__name__: cls}, include_extras=True)
    return {
        field.alias or name: Annotated[field.annotation, *field.metadata, None]
        for name, field in cls.model_fields.items()
    }


def whole_samples(cls: Any, constants: Sequence[Any]) -> list[Any]:
    """Return the samples of a context or a memory, in which the fields also vary together."""
    together = _records(cls, 1, constants, combinations) if _is_record(cls) else []
    return distinct([*samples(cls, 0, constants), *together])[:MAX_COMBINATIONS]


def _is_record(cls: Any) -> bool:
    return is_model(cls) or is_dataclass(cls) or is_typeddict(cls) or hasattr(cls, "_fields")


def _records(cls: Any, depth: int, constants: Sequence[Any], combine: Any = None) -> list[Any]:
    hints = field_hints(cls)
    if is_dataclass(cls):
        hints = {field.name: hints[field.name] for field in fields(cls) if field.init}
    if issubclass(cls, Request):
        del hints["caller"]
    choices = {n: found for n, hint in hints.items() if (found := samples(hint, depth, constants))}
    records = []
    for values in (combine or vary_fields)(choices):
        with suppress(Exception):  # The class may reject these values, or need another.
            records.append(cls(**values))
    return records


def vary_fields(choices: dict[Any, list[Any]]) -> list[dict[Any, Any]]:
    """Return the first choice for every field, and then vary one field at a time."""
    if not all(choices.values()):
        return []
    first = {name: values[0] for name, values in choices.items()}
    return [first, *(first | {name: v} for name, values in choices.items() for v in values[1:])]


def _constrained(hint: Any, depth: int, constants: Sequence[Any]) -> list[Any]:
    inner, *metadata = get_args(hint)
    rules = [rule for item in metadata for rule in getattr(item, "metadata", [item]) if rule]
    found = samples(inner, depth, constants)
    if not rules:
        return found
    from pydantic import TypeAdapter

    def valid(values: list[Any]) -> list[Any]:
        accepted = []
        for value in values:
            with suppress(Exception):
                accepted.append(TypeAdapter(hint).validate_python(value))
        return accepted

    bounds = [getattr(rule, name) for rule in rules for name in _BOUNDS if hasattr(rule, name)]
    near: list[Any] = [
        bound + d for bound in bounds if isinstance(bound, int | float) for d in (0, 1, -1)
    ]
    near += ["x" * rule.min_length for rule in rules if hasattr(rule, "min_length")]
    if not constants:
        return valid(found) or valid(near)[:1]
    near += ["x" * rule.max_length for rule in rules if getattr(rule, "max_length", 0) in _LENGTHS]
    near += [text for rule in rules for text in texts_in([getattr(rule, "pattern", None)])]
    return distinct(valid(found) + valid(near))


def _sample_errors(cls: type[BaseException]) -> list[Any]:
    arguments: list[Any] = ["a sample failure"]
    with suppress(Exception):
        if inspect.isfunction(cls.__init__):
            hints, parameters = get_type_hints(cls.__init__), inspect.signature(cls).parameters
            needed = [name for name, p in parameters.items() if p.default is p.empty]
            arguments = [samples(hints.get(name, Any), 1)[0] for name in needed]
        return [cls(*arguments)]
    return []


def combinations(choices: dict[Any, list[Any]]) -> list[dict[Any, Any]]:
    """Return every combination of the fields' choices, or if there are too many, `vary_fields`."""
    if math.prod(map(len, choices.values())) > MAX_COMBINATIONS:
        return vary_fields(choices)
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def distinct(values: Iterable[Any]) -> list[Any]:
    return list({(type(value), repr(value)): value for value in values}.values())


def _near(hint: Any, constants: Sequence[Any]) -> Iterator[Any]:
    """Yield the constants of a type, and the values just below and above each."""
    if hint is str:
        yield from (text for text in texts_in(constants) if len(text.split()) <= MAX_WORDS)
    for constant in constants:
        numeric = type(constant) in (int, float, Decimal) and math.isfinite(constant)
        if numeric and hint in (int, float, Decimal):
            value, step = hint(str(constant) if hint is Decimal else constant), hint(1)
            step = min(step, abs(value) / 2) if hint is not int and value else step
            yield from (value, value - step, value + step)
        elif isinstance(constant, date) and (hint is date or hint is type(constant) is datetime):
            value = constant if hint is datetime else date.fromordinal(constant.toordinal())
            spans = [span for span in constants if isinstance(span, timedelta)]
            offsets = [timedelta(1), timedelta(2), *(span + timedelta(1) for span in spans)]
            with suppress(OverflowError):
                yield from (value, value + offsets[0], *(value - span for span in offsets))


def texts_in(constants: Iterable[Any]) -> Iterator[str]:
    """Yield each text among some constants, and if it may be a pattern, a text that matches."""
    constants = list(constants)
    has_patterns = any(c is re or isinstance(c, re.Pattern) for c in constants)
    for constant in constants:
        source = constant.pattern if isinstance(constant, re.Pattern) else constant
        if isinstance(source, str) and source.strip():
            is_pattern = isinstance(constant, re.Pattern) or re.search(r"[\\|^$*+\[]", source)
            if is_pattern and not has_patterns:
                yield source
            with suppress(re.error):
                source = _matching(vars(re)["_parser"].parse(source)) if is_pattern else source
            yield source


def _matching(parsed: Any) -> str:
    """Return a short text for a parsed regular expression. An assertion in it may still fail."""
    text = ""
    for op, value in parsed:
        match op.name:
            case "LITERAL":
                text += chr(value)
            case "RANGE":
                text += chr(value[0])
            case "IN":
                text += "x" if value[0][0].name == "NEGATE" else _matching(value[:1])
            case "CATEGORY":
                text += {"DIGIT": "1", "SPACE": " ", "NOT_WORD": " "}.get(value.name[9:], "x")
            case "ANY" | "NOT_LITERAL":
                text += "x"
            case "BRANCH":
                text += _matching(value[1][0])
            case "SUBPATTERN":
                text += _matching(value[-1])
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                text += _matching(value[2]) * min(value[0], MAX_TEXT)
    return text
