"""Putting a Chat Completions reply together from its chunks, with no I/O.

This is the one place that knows how compatible servers bend what they send.
"""

import dataclasses
import json
from collections.abc import Set
from typing import Any

from clickpen.llm.messages import Assistant, Reply, ToolCall, Usage
from clickpen.llm.providers.assembly import (
    Finish,
    Incomplete,
    Reported,
    Unreadable,
    field,
    finished,
    joined,
)
from clickpen.llm.providers.history import with_native

PROVIDER = "openai-chat"

_FINISH: dict[str, Finish] = {
    **dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "eos_token"), "stop"),
    **dict.fromkeys(("length", "model_length", "repetition"), "length"),
    "content_filter": "refusal",
}
_GAVE_UP = ("error", "abort", "insufficient_system_resource", "function_call_filter")
_REASONING = ("reasoning", "reasoning_content")
_OF_A_CALL = {"function", "id", "index", "type"}
_OF_A_MESSAGE = {"content", "function_call", "refusal", "role", "tool_calls", "reasoning_details"}


@dataclasses.dataclass(slots=True)
class _Call:
    id: str = ""
    name: str = ""
    arguments: list[str] = dataclasses.field(default_factory=list)
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)


class ChatAssembly:
    """`origin` and `before` are fingerprints of the model, and of what it was sent."""

    kind, mark = "a chat completion", "choices"

    def __init__(self, taken: Set[str], origin: str, before: str) -> None:
        self._taken, self._origin, self._before = taken, origin, before
        self._reason = ""
        self._text: list[str] = []
        self._refused = False
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[dict[str, Any]] = []
        self._unknown: dict[str, Any] = {}
        self._usage = Usage(requests=1)

    def add(self, chunk: object) -> str:
        if usage := field(chunk, "usage", dict):
            self._usage = _usage(usage)
        if field(chunk, "object", str) == "error":  # older vLLM
            raise Reported(chunk)
        choices = field(chunk, "choices", list)
        if not choices:
            return ""
        if len(choices) > 1 or field(choices[0], "index", int):
            raise Unreadable("several choices, where one was asked for")
        if choices[0].get("error"):  # OpenRouter
            raise Reported(choices[0]["error"])
        delta = field(choices[0], "delta", dict) or field(choices[0], "message", dict)
        self._reason = field(choices[0], "finish_reason", str) or self._reason
        if legacy := field(delta, "function_call", dict):
            self._add_fragment({"index": 0, "function": legacy})
        seen: list[_Call] = []
        for fragment in field(delta, "tool_calls", list):
            seen.append(self._add_fragment(fragment, seen[-1] if seen else None))
        self._add_native(delta)
        refusal = field(delta, "refusal", str)
        self._refused |= bool(refusal)
        text = _content(delta) + refusal
        self._text.append(text)
        return text

    def _add_fragment(self, fragment: Any, neighbour: _Call | None = None) -> _Call:
        function = field(fragment, "function", dict)
        id, name = field(fragment, "id", str), field(function, "name", str)
        index = None if fragment.get("index") is None else field(fragment, "index", int)
        call = self._by_index.get(index)
        if call is None and index is None and not name and self._calls:
            call = self._calls[-1]  # such as a signature that follows its call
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
            call = self._by_index[index] = _Call()
            self._calls.append(call)
        call.id = call.id or id
        if name != call.name:
            call.name += name
        if isinstance(function.get("arguments"), dict):
            call.arguments.append(json.dumps(function["arguments"]))
        else:
            call.arguments.append(field(function, "arguments", str))
        call.extra |= {k: v for k, v in fragment.items() if v and k not in _OF_A_CALL}
        return call

    def _add_native(self, delta: dict[str, Any]) -> None:
        for name, value in delta.items():
            if name in _REASONING and isinstance(value, str):
                self._reasoning.setdefault(name, []).append(value)
            elif value and name not in _OF_A_MESSAGE:
                self._unknown[name] = value
        # OpenRouter streams a block in pieces and its signature last, but wants it back whole.
        for piece in field(delta, "reasoning_details", list):
            kind, last = field(piece, "type", str), self._details[-1] if self._details else {}
            words = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(kind)
            same = (last.get("type"), last.get("index")) == (kind, piece.get("index"))
            if words and same and not last.get("signature"):
                whole = field(last, words, str) + field(piece, words, str)
                last |= {k: v for k, v in piece.items() if v} | {words: whole}
            else:
                self._details.append(dict(piece))

    def reply(self) -> Reply:
        reason = self._reason.partition(":")[0]  # Gemini adds its own after a colon
        if not reason:
            raise Incomplete("ended its reply before it was complete")
        if reason in _GAVE_UP:
            raise Incomplete(f"gave up on its reply ({self._reason})")
        if reason not in _FINISH:
            raise Unreadable(f"the unknown finish reason {self._reason!r}")
        finish = "refusal" if self._refused else _FINISH[reason]
        text = joined(self._text)
        if finish == "refusal":
            return Reply(Assistant(text), self._usage, finish)
        if reason == "tool_calls" and not self._calls:
            raise Incomplete("announced tool calls and sent none")

        made = [call for call in self._calls if call.name or finish != "length"]
        calls = finished(
            [ToolCall(call.id, call.name, joined(call.arguments)) for call in made],
            finish,
            self._taken,
        )
        returned: dict[str, Any] = {name: joined(said) for name, said in self._reasoning.items()}
        if self._details:
            returned["reasoning_details"] = self._details
        if "extra_content" in self._unknown:
            returned["extra_content"] = self._unknown.pop("extra_content")
        extras = {call.id: raw.extra for call, raw in zip(calls, made, strict=True) if raw.extra}
        # What is unknown on a message is kept but not returned: a server may refuse its own field.
        kept = {"returned": returned, "calls": extras, "unknown": self._unknown}
        message = Assistant(text, calls)
        if any(kept.values()):
            marks = {"origin": self._origin, "before": self._before}
            message = with_native(message, PROVIDER, **marks, **kept)
        return Reply(message, self._usage, finish)


def _usage(usage: dict[str, Any]) -> Usage:
    read = field(usage, "prompt_tokens", int)
    # Gemini counts thinking only in the total, and DeepSeek has its own name for cached tokens.
    written = max(field(usage, "completion_tokens", int), field(usage, "total_tokens", int) - read)
    cached = field(field(usage, "prompt_tokens_details", dict), "cached_tokens", int)
    return Usage(1, read, written, cached or field(usage, "prompt_cache_hit_tokens", int))


def _content(delta: dict[str, Any]) -> str:
    parts = delta.get("content")
    if not isinstance(parts, list):
        return field(delta, "content", str)
    for part in parts:
        if (kind := field(part, "type", str)) not in ("text", "thinking"):
            raise Unreadable(f"content of type {kind!r}, in place of text")
    return "".join(field(part, "text", str) for part in parts if part["type"] == "text")
