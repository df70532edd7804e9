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
from clickpen.testing.explorer.outcomes import samples
from clickpen.testing.explorer.scenario import names_used_by


def form(served: Served) -> dict[str, Any]:
    hint = blueprint(served.machine).root.input_type
    if served.input.name == "None":
        input: str | None = "null"
    elif served.input.takes("any text"):
        input = None
    else:
        input = _example([each for each in samples(hint) if each is not None])
    return {"name": served.name, "input": input, "messages": list(_kinds(served))}


def _kinds(served: Served) -> Iterator[dict[str, Any]]:
    """A message is called if it is a request, or if the machine has no case for a cast."""
    names = names_used_by(type(served.machine))
    only_calls = "Call" in names and "Cast" not in names
    for name, hint in dict(_messages(served.machine)).items():
        is_request = isinstance(hint, type) and issubclass(hint, Request)
        kind = {"type": name, "call": is_request or only_calls, "fixed": False}
        if hint is str:
            yield kind | {"label": "text", "example": None}
        elif get_origin(hint) is Literal or (isinstance(hint, type) and issubclass(hint, Enum)):
            for value in hint.__args__ if get_origin(hint) else hint:
                label = value.name if isinstance(value, Enum) else str(value)
                yield kind | {"label": label, "example": _example([value]), "fixed": True}
        else:
            yield kind | {"label": name, "example": _example(samples(hint))}


def _example(values: list[Any]) -> str:
    return json.dumps(jsonable(values[0]), ensure_ascii=False) if values else "{}"
