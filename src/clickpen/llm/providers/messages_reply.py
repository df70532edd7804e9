"""Putting a reply from Anthropic's Messages together from its events, with no I/O."""

import json
from collections.abc import Set
from dataclasses import replace
from typing import Any

from clickpen.llm.messages import Assistant, Reply, ToolCall, Usage
from clickpen.llm.providers.assembly import (
    Finish,
    Incomplete,
    Unreadable,
    field,
    finished,
    joined,
)
from clickpen.llm.providers.history import replayed_arguments, seal, with_native

PROVIDER = "anthropic"
THINKING = ("thinking", "redacted_thinking")

_FINISH: dict[str, Finish] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use", "pause_turn"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    "refusal": "refusal",
}
_DELTAS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}
_ON_THE_SERVER = ("_tool_use", "_tool_result", "container_upload")  # how their types end


class _Block:
    def __init__(self, start: dict[str, Any]) -> None:
        self.kind = kind = field(start, "type", str)
        if kind not in ("text", "tool_use", *THINKING) and not kind.endswith(_ON_THE_SERVER):
            raise Unreadable(f"a block of type {kind!r}, which a chain cannot hold")
        self._start = {name: value for name, value in start.items() if value is not None}
        self._pieces: dict[str, list[str]] = {}

    def add(self, delta: dict[str, Any]) -> str:
        if (kind := field(delta, "type", str)) == "citations_delta":
            cited = field(self._start, "citations", list)
            self._start["citations"] = [*cited, field(delta, "citation", dict)]
            return ""
        if kind not in _DELTAS:
            raise Unreadable(f"a delta of the unknown type {kind!r}")
        name = _DELTAS[kind]
        self._pieces.setdefault(name, []).append(piece := field(delta, name, str))
        return piece if name == self.kind == "text" else ""

    def get(self, name: str) -> str:
        return joined([field(self._start, name, str), *self._pieces.get(name, ())])

    def call(self, *, cut: bool = False) -> ToolCall:
        given = field(self._start, "input", dict)
        arguments = self.get("partial_json") or ("" if cut and not given else json.dumps(given))
        return ToolCall(self.get("id"), self.get("name"), arguments)

    def whole(self) -> dict[str, Any]:
        block = self._start | {name: self.get(name) for name in self._pieces}
        if block.pop("partial_json", None):
            block["input"] = json.loads(replayed_arguments(self.call()))
        return block


class MessagesAssembly:
    """`before` is the fingerprint of what was sent. A paused reply spans several responses."""

    kind, mark = "a message", "content"

    def __init__(self, taken: Set[str], before: str | None) -> None:
        self._taken, self._before = taken, before
        self._blocks: list[_Block] = []
        self._by_index: dict[int, _Block] = {}
        self._earlier = Usage()
        self._counts: dict[str, Any] = {}
        self._reason = self._explanation = ""
        self._stopped = False

    @property
    def paused(self) -> bool:
        return self._reason == "pause_turn"

    def resumed(self) -> list[dict[str, Any]]:
        """Get ready for a response, and give the blocks so far, which its request ends with."""
        if self.paused:
            self._earlier = self._usage()
        self._by_index, self._counts, self._reason, self._stopped = {}, {}, "", False
        return [b.whole() for b in self._blocks if b.kind != "text" or b.get("text").strip()]

    def add(self, chunk: Any) -> str:
        match field(chunk, "type", str):
            case "message_start":
                return self._begin(field(chunk, "message", dict))
            case "content_block_start":
                return self._open(field(chunk, "index", int), field(chunk, "content_block", dict))
            case "content_block_delta":
                if (block := self._by_index.get(field(chunk, "index", int))) is None:
                    raise Unreadable("a delta of a block that it had not started")
                return block.add(field(chunk, "delta", dict))
            case "message_delta":
                self._note(field(chunk, "delta", dict), field(chunk, "usage", dict))
            case "message_stop":
                self._stopped = True
            case "message":
                self._stopped = True
                return self._begin(chunk)
        return ""

    def _begin(self, message: dict[str, Any]) -> str:
        self._note(message, field(message, "usage", dict))
        return "".join(self._open(*each) for each in enumerate(field(message, "content", list)))

    def _open(self, index: int, start: dict[str, Any]) -> str:
        block = self._by_index[index] = _Block(start)
        self._blocks.append(block)
        return block.get("text") if block.kind == "text" else ""

    def _note(self, ending: dict[str, Any], counts: dict[str, Any]) -> None:
        self._reason = field(ending, "stop_reason", str) or self._reason
        details = field(ending, "stop_details", dict)
        why = field(details, "explanation", str) or field(details, "category", str)
        self._explanation = why or self._explanation
        self._counts |= {name: n for name, n in counts.items() if n is not None}  # cumulative

    def _usage(self) -> Usage:
        fresh, stored, cached, written = (
            field(self._counts, f"{name}_tokens", int)
            for name in ("input", "cache_creation_input", "cache_read_input", "output")
        )
        return self._earlier + Usage(1, fresh + stored + cached, written, cached)

    def reply(self) -> Reply:
        if not (self._stopped and self._reason):
            raise Incomplete("ended its reply before it was complete")
        if self._reason == "schema_enforcement_failed":
            raise Incomplete(f"gave up on its reply ({self._reason})")
        if self._reason not in _FINISH:
            raise Unreadable(f"the unknown stop reason {self._reason!r}")
        finish = _FINISH[self._reason]
        text, calls, layout = "", [], []
        for block in self._blocks:
            kept = block.whole()
            if block.kind == "text":
                start, text = len(text), text + kept.pop("text", "")
                kept["span"] = [start, len(text)]
            elif block.kind == "tool_use":
                calls.append(block.call(cut=finish == "length"))
                kept = {"type": "tool_use"}
            elif block.kind == "thinking" and not block.get("signature"):
                continue  # cut off, or from a compatible server: Anthropic would refuse it
            layout.append(kept)
        if finish == "refusal":
            return Reply(Assistant(self._explanation or text), self._usage(), finish)
        if self._reason == "tool_use" and not calls:
            raise Incomplete("announced tool calls and sent none")
        reply = Reply(Assistant(text, finished(calls, finish, self._taken)), self._usage(), finish)
        if finish == "length":  # it may hold a server's call without its result
            layout = [block for block in layout if not block["type"].endswith(_ON_THE_SERVER)]
        if not self._before or all(block["type"] in ("text", "tool_use") for block in layout):
            return reply
        marks = {"before": self._before, "seal": seal(reply.message)}
        return replace(reply, message=with_native(reply.message, PROVIDER, **marks, blocks=layout))
