"""What an agent's tasks stream besides text: reasoning, partial values and a tool's progress.

Each is sent as a task's progress, so gates and attempts treat it as they treat text. It is tagged,
and so reaches subscribers as a class of its own: `Progress` from an agent is always its answer.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from clickpen.core.machine import CURRENT_SCOPE, TaskScope
from clickpen.core.updates import PartialOutput, Reasoning, Tagged, ToolProgress

if TYPE_CHECKING:
    from clickpen.llm.output import Schema

# The text is parsed again when it has grown by one part in this many, so the work stays linear.
_GROWTH = 32


def report_progress(value: object) -> None:
    """Stream a value from inside a tool, as a `ToolProgress`. No model sees it.

    Outside a run this does nothing, so a test can call the tool directly.
    """
    if isinstance(scope := CURRENT_SCOPE.get(), TaskScope):
        scope.progress(Tagged(ToolProgress, value))


def reasoning_callback(progress: Callable[[object], None]) -> Callable[[str], None]:
    """Return an `on_reasoning` that streams each piece as `Reasoning`."""
    return lambda text: progress(Tagged(Reasoning, text))


def text_callback(
    progress: Callable[[object], None], schema: Schema | None
) -> Callable[[str], None]:
    """Return one request's `on_text`. With a schema, it also streams each `PartialOutput`."""
    return progress if schema is None else _PartialParser(progress, schema).feed


class _PartialParser:
    """Parses a JSON object as it arrives. It stops at the object's end, or at text that is not."""

    def __init__(self, progress: Callable[[object], None], schema: Schema) -> None:
        self._progress = progress
        self._wrapped = schema.name == "reply" and [*schema.json.get("properties", ())] == ["value"]
        self._opening, self._json = "", bytearray()
        self._parsed_size = self._depth = 0
        self._in_string = self._escaped = self._ended = False
        self._last: object = {}

    def feed(self, text: str) -> None:
        self._progress(text)
        if self._ended:
            return
        if not self._json:
            before, brace, rest = text.partition("{")
            self._opening = (self._opening + before).strip()
            self._ended = not "```json".startswith(self._opening)
            if self._ended or not brace:
                return
            text = brace + rest
        self._json += text[: self._scan(text)].encode(errors="replace")
        if self._ended or len(self._json) > self._parsed_size * (1 + 1 / _GROWTH):
            self._parse()

    def _scan(self, text: str) -> int:
        """Return how much of the text is inside the object, and note if the object has ended."""
        for index, char in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif char == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = char == "\\"
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    self._ended = True
                    return index + 1
        return len(text)

    def _parse(self) -> None:
        from pydantic_core import from_json

        self._parsed_size = len(self._json)
        try:
            value = from_json(self._json, allow_inf_nan=False, allow_partial="trailing-strings")
        except ValueError:
            return
        if value != self._last and (not self._wrapped or "value" in value):
            self._last = value
            self._progress(Tagged(PartialOutput, value["value"] if self._wrapped else value))
