"""Putting a reply from Responses together from its events, with no I/O.

Deltas are only for showing. The reply is made of the items as they were when done, because an
item's encrypted reasoning and arguments are partial before that.
"""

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
from clickpen.llm.providers.history import seal, with_native

PROVIDER = "openai"

_BETWEEN = "\n\n"  # two messages of one reply
_CUT: dict[str, Finish] = {
    **dict.fromkeys(("max_output_tokens", "max_messages", "reasoning_deadline_exceeded"), "length"),
    "content_filter": "refusal",
}


class ResponsesAssembly:
    """`limit` is the request's on output tokens. With `answer_only`, commentary is not text."""

    kind, mark = "a response", "output"

    def __init__(self, taken: Set[str], origin: str, limit: object, *, answer_only: bool) -> None:
        self._taken, self._origin, self._limit = taken, origin, limit
        self._answer_only = answer_only
        self._items: list[dict[str, Any]] = []
        self._response: dict[str, Any] | None = None
        self._shown: list[str] = []  # of the message that is being written
        self._hidden = self._spoken = False

    def add(self, chunk: object) -> str:
        match field(chunk, "type", str):
            case "error":
                raise Reported(chunk)
            case "response.failed":
                raise Reported(field(chunk, "response", dict).get("error"))
            case "response.output_item.added":
                self._hidden = self._is_aside(field(chunk, "item", dict))
            case "response.output_text.delta" | "response.refusal.delta":
                return self._show(field(chunk, "delta", str))
            case "response.output_item.done":
                return self._done(field(chunk, "item", dict))
            case "response.completed" | "response.incomplete":
                return self._end(field(chunk, "response", dict))
            case "" if isinstance(chunk, dict) and "output" in chunk:
                return self._end(chunk)
        return ""

    def _is_aside(self, item: dict[str, Any]) -> bool:
        return self._answer_only and item.get("phase") == "commentary"

    def _show(self, piece: str) -> str:
        if self._hidden or not piece:
            return ""
        gap = _BETWEEN if self._spoken and not self._shown else ""
        self._shown.append(piece)
        self._spoken = True
        return gap + piece

    def _done(self, item: dict[str, Any]) -> str:
        if (kind := field(item, "type", str)) not in ("message", "function_call", "reasoning"):
            raise Unreadable(f"an item of type {kind!r}, which a chain cannot hold")
        self._items.append(item)
        if kind != "message":
            return ""
        self._hidden = self._is_aside(item)
        rest = self._show(_text(item)[len(joined(self._shown)) :])
        self._shown, self._hidden = [], False
        return rest

    def _end(self, response: dict[str, Any]) -> str:
        """Take in the items that were never reported as done."""
        self._response = response
        rest = "".join(map(self._done, field(response, "output", list)[len(self._items) :]))
        if self._shown:
            part = {"type": "output_text", "text": joined(self._shown)}
            self._done({"type": "message", "content": [part]})
        return rest

    def reply(self) -> Reply:
        if self._response is None:
            raise Incomplete("ended its reply before it was complete")
        counts = field(self._response, "usage", dict)
        cached = field(field(counts, "input_tokens_details", dict), "cached_tokens", int)
        usage = Usage(
            1, field(counts, "input_tokens", int), field(counts, "output_tokens", int), cached
        )
        finish = self._finish(self._response, usage)
        text, calls, layout = self._taken_apart(finish)
        if finish == "refusal":
            return Reply(Assistant(text), usage, finish)
        message = Assistant(text, finished(calls, finish, self._taken))
        while layout and layout[-1]["type"] == "reasoning":  # it needs an item after it
            layout.pop()
        reasoning = [item for item in layout if item["type"] == "reasoning"]
        usable = bool(reasoning) and all(item.get("encrypted_content") for item in reasoning)
        if usable or any("phase" in item for item in layout):
            origin = self._origin if usable else None
            message = with_native(
                message, PROVIDER, origin=origin, seal=seal(message), items=layout
            )
        return Reply(message, usage, finish)

    def _finish(self, response: dict[str, Any], usage: Usage) -> Finish:
        messages = (item for item in self._items if item["type"] == "message")
        if any(part["type"] == "refusal" for m in messages for part in field(m, "content", list)):
            return "refusal"
        status = field(response, "status", str)
        if status == "incomplete":
            reason = field(field(response, "incomplete_details", dict), "reason", str)
            if reason not in _CUT:
                raise Incomplete(f"gave up on its reply ({reason or 'no reason given'})")
            return _CUT[reason]
        if status != "completed":
            raise Incomplete(f"ended its reply with the status {status!r}")
        # llama.cpp calls a reply completed even when the limit has cut it off.
        spent = isinstance(self._limit, int) and usage.output_tokens >= self._limit
        partial = any(item.get("status") == "incomplete" for item in self._items)
        return "length" if spent or partial else "stop"

    def _taken_apart(self, finish: Finish) -> tuple[str, list[ToolCall], list[dict[str, Any]]]:
        """The text, the calls, and the items without either, from which all can be rebuilt."""
        text, calls, layout = "", [], []
        for item in self._items:
            marks = {name: item[name] for name in ("type", "id", "phase") if item.get(name)}
            if item["type"] == "reasoning":
                marks = {"summary": []} | {k: v for k, v in item.items() if v and k != "status"}
            elif item["type"] == "function_call":
                if finish != "stop" and not item.get("name"):
                    continue
                given = item.get("arguments")
                arguments = json.dumps(given) if isinstance(given, dict) else None
                arguments = arguments or joined([field(item, "arguments", str)])
                calls.append(
                    ToolCall(field(item, "call_id", str), field(item, "name", str), arguments)
                )
            elif self._is_aside(item) or not (said := _text(item)):
                marks["text"] = _text(item)
            else:
                text += _BETWEEN * bool(text) + said
                marks["span"] = [len(text) - len(said), len(text)]
            layout.append(marks)
        return text, calls, layout


def _text(message: dict[str, Any]) -> str:
    pieces = []
    for part in field(message, "content", list):
        if (kind := field(part, "type", str)) not in ("output_text", "refusal"):
            raise Unreadable(f"content of type {kind!r}, in place of text")
        pieces.append(field(part, "refusal" if kind == "refusal" else "text", str))
    return joined(pieces)
