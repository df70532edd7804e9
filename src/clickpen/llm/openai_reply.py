"""Putting a Chat Completions reply together from its chunks, with no I/O.

The SDK validates nothing and compatible servers bend the format, so each field is checked here.
A reply is understood or refused, never guessed at.
"""

import json
from collections.abc import Set
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Literal, TypeVar

from clickpen.llm.messages import Assistant, Reply, ToolCall, Usage

MAX_CALLS = 256
"""The most tool calls that one reply may have."""

T = TypeVar("T")

_FINISH: dict[str, Literal["stop", "length", "refusal"]] = {
    **dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "eos_token"), "stop"),
    **dict.fromkeys(("length", "model_length"), "length"),
    "content_filter": "refusal",
}
_GAVE_UP = ("error", "abort", "insufficient_system_resource")


class Unreadable(Exception):
    """The reply is not one that we understand. The message follows "the server sent"."""


class Incomplete(Exception):
    """The reply broke off. The message follows "the server"."""


@dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = field(default_factory=list)


class Assembly:
    """A reply so far. A whole, unstreamed completion counts as one chunk."""

    def __init__(self) -> None:
        self.finish_reason = ""
        self._text: list[str] = []
        self._refused = False
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._usage = Usage(requests=1)

    def add(self, chunk: object) -> str:
        """Take in a chunk, and give the text that it adds."""
        if usage := _field(chunk, "usage", dict):
            self._usage = Usage(
                requests=1,
                input_tokens=_field(usage, "prompt_tokens", int),
                output_tokens=_field(usage, "completion_tokens", int),
                cached_tokens=_field(
                    _field(usage, "prompt_tokens_details", dict), "cached_tokens", int
                ),
            )
        choices = _field(chunk, "choices", list)
        if not choices:
            return ""
        if len(choices) > 1 or _field(choices[0], "index", int):
            raise Unreadable("several choices, where one was asked for")
        delta = _field(choices[0], "delta", dict) or _field(choices[0], "message", dict)
        self.finish_reason = _field(choices[0], "finish_reason", str) or self.finish_reason
        if legacy := _field(delta, "function_call", dict):
            self._add_fragment({"index": 0, "function": legacy})
        seen: list[_Call] = []
        for fragment in _field(delta, "tool_calls", list):
            seen.append(self._add_fragment(fragment, seen[-1] if seen else None))
        refusal = _field(delta, "refusal", str)
        self._refused |= bool(refusal)
        text = _content(delta) + refusal
        self._text.append(text)
        return text

    def _add_fragment(self, fragment: Any, neighbour: _Call | None = None) -> _Call:
        function = _field(fragment, "function", dict)
        id, name = _field(fragment, "id", str), _field(function, "name", str)
        index = None if fragment.get("index") is None else _field(fragment, "index", int)
        call = self._by_index.get(index)
        # Some servers give every call the same index, or none, and some repeat a call's id and
        # name in each of its fragments. So a name opens a new call only with a second sign.
        if call is None or (
            name
            and call.name
            and (
                call is neighbour
                or (id != call.id if id else index is None)
                or (name != call.name and any(call.arguments))
            )
        ):
            if len(self._calls) == MAX_CALLS:
                raise Unreadable(f"more than {MAX_CALLS} tool calls in one reply, our limit")
            call = self._by_index[index] = _Call()
            self._calls.append(call)
        call.id = call.id or id
        if name != call.name:
            call.name += name
        if isinstance(function.get("arguments"), dict):
            call.arguments.append(json.dumps(function["arguments"]))
        else:
            call.arguments.append(_field(function, "arguments", str))
        return call

    def reply(self, taken: Set[str]) -> Reply:
        """The finished reply, whose calls have ids that differ from each other and from `taken`."""
        if not self.finish_reason:
            raise Incomplete("ended its reply before it was complete")
        if self.finish_reason in _GAVE_UP:
            raise Incomplete(f"gave up on its reply ({self.finish_reason})")
        if self.finish_reason not in _FINISH:
            raise Unreadable(f"the unknown finish reason {self.finish_reason!r}")
        finish = "refusal" if self._refused else _FINISH[self.finish_reason]
        text = _joined(self._text)
        if finish == "refusal":
            return Reply(Assistant(text), self._usage, finish)
        if self.finish_reason == "tool_calls" and not self._calls:
            raise Incomplete("announced tool calls and sent none")

        calls: list[ToolCall] = []
        used = set(taken)
        for call in self._calls:
            if not call.name:
                if finish == "length":
                    continue
                raise Unreadable("a tool call without a name")
            arguments = _joined(call.arguments)
            if finish == "stop" and not arguments.strip():
                arguments = "{}"
            id = call.id if call.id and call.id not in used else fresh_id(used)
            used.add(id)
            calls.append(ToolCall(id, call.name, arguments))
        return Reply(Assistant(text, tuple(calls)), self._usage, finish)


def fresh_id(taken: Set[str]) -> str:
    """An id for a call that is not among those taken."""
    return next(id for n in count(len(taken) + 1) if (id := f"call_{n}") not in taken)


def _field(source: object, name: str, kind: type[T]) -> T:
    """A field of a JSON object, or the empty value of its kind if it is absent or null."""
    if not isinstance(source, dict):
        raise Unreadable(f"a {type(source).__name__} in place of an object with {name!r}")
    value = source.get(name)
    if value is None:
        return kind()
    if not isinstance(value, kind):
        raise Unreadable(f"a {type(value).__name__} as {name!r}, in place of a {kind.__name__}")
    return value


def _content(delta: dict[str, Any]) -> str:
    parts = delta.get("content")
    if not isinstance(parts, list):
        return _field(delta, "content", str)
    for part in parts:
        if (kind := _field(part, "type", str)) not in ("text", "thinking"):
            raise Unreadable(f"content of type {kind!r}, in place of text")
    return "".join(_field(part, "text", str) for part in parts if part["type"] == "text")


def _joined(pieces: list[str]) -> str:
    """The pieces as valid text, also where a surrogate pair was split between two of them."""
    return "".join(pieces).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
