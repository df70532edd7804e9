"""Values and calls as a trace shows them: short, and with nothing that a terminal would obey."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

MAX_SHOWN = 70  # A trace shows at most this many characters of a value.


def printable(line: str) -> str:
    return line if line.isprintable() else ascii(line)[1:-1]


def show(value: object, limit: int = MAX_SHOWN) -> str:
    text = repr(value)
    if is_dataclass(value) and not isinstance(value, type) and len(text) > limit:
        shown = [(f, getattr(value, f.name)) for f in fields(value) if f.repr]
        non_default = [(f.name, v) for f, v in shown if v not in (f.default, None, (), [], {})]
        text = f"{type(value).__name__}({', '.join(f'{n}={show(v)}' for n, v in non_default)})"
    text = printable(text)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def show_call(name: str, arguments: Mapping[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={show(value, 160)}' for key, value in arguments.items())})"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
