"""What a person can type for a machine: its input and its messages, each with JSON to begin from.

An example of None means that plain text is typed.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from enum import Enum
from typing import Any, Literal, get_origin

from clickpen.core.blueprint import blueprint
from clickpen.core.events import Request
from clickpen.serve.shapes import Served, _messages
from clickpen.serve.wire import jsonable
from clickpen.testing.samples import samples


def form(served: Served) -> dict[str, Any]:
    if served.input.takes(None):
        input: str | None = "null"
    elif served.input.takes("any text"):
        input = None
    else:
        input = _example(samples(blueprint(served.machine).root.input_type))
    return {"name": served.name, "input": input, "messages": list(_kinds(served))}


def _kinds(served: Served) -> Iterator[dict[str, Any]]:
    for name, hint in dict(_messages(served.machine)).items():
        kind = {"type": name, "call": isinstance(hint, type) and issubclass(hint, Request)}
        if hint is str:
            yield kind | {"label": "text", "example": None}
        elif get_origin(hint) is Literal or (isinstance(hint, type) and issubclass(hint, Enum)):
            for value in hint.__args__ if get_origin(hint) else hint:
                label = value.name if isinstance(value, Enum) else str(value)
                yield kind | {"label": label, "example": _example([value])}
        else:
            yield kind | {"label": name, "example": _example(samples(hint))}


def _example(values: list[Any]) -> str:
    return json.dumps(jsonable(values[0]), ensure_ascii=False) if values else "{}"
