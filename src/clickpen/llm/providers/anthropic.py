"""`anthropic:NAME`: Anthropic's Messages API.

A thinking block's signature covers the system prompt, the tools and everything before the block.
So each reply stores a fingerprint of its request, and its thinking is sent back only while that
fingerprint matches. Dropping a block changes the prefix of later blocks, so they are dropped too.
Thinking that was written after the change is kept, and so are the blocks of hosted tools.
"""

import base64
import json
import re
from collections.abc import Sequence, Set
from itertools import takewhile
from typing import Any

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.hosted import HostedTool
from clickpen.llm.messages import (
    Assistant,
    Document,
    Image,
    Message,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    User,
)
from clickpen.llm.model import OnText, stream_reasoning
from clickpen.llm.output import Schema
from clickpen.llm.prices import priced
from clickpen.llm.providers import decoding, encoding, schemas
from clickpen.llm.providers.decoding import IncompleteReply, MalformedReply, field, join_text
from clickpen.llm.providers.encoding import EncodedMessages, Fingerprint, encode_json, json_array
from clickpen.llm.providers.http_model import HttpModel, ServiceConfig, request_body
from clickpen.llm.providers.schemas import Json
from clickpen.llm.providers.settings import ToolChoice, cannot_force
from clickpen.llm.tools import Tool

_PROVIDER = "anthropic"
MAX_PAUSES = 10  # The server may pause one reply this many times.

_MEDIA = encoding.MediaSupport(encoding.IMAGE_TYPES, encoding.PDF, by_url=(Image, Document))
_DEFAULTS: Json = {"max_tokens": 16384, "cache_control": {"type": "ephemeral"}}
_BEFORE_4_6 = re.compile(r"claude-(?:3|[a-z]+-4(?![-.](?:[6-9]|\d\d)(?!\d)))")
_NO_NATIVE_SCHEMA = re.compile(r"claude-(?:[34]|[a-z]+-4(?![-.](?:[1-9]|\d\d)(?!\d)))")  # up to 4.0
_NO_FORCING = re.compile(r"claude-(?:(?:fable|mythos)-5[-.]1|(?:opus|sonnet)-5[-.]5)(?!\d)")
_THINKING_TYPES = ("thinking", "redacted_thinking")
_FINISH_REASONS: dict[str, decoding.Finish] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use", "pause_turn"), "stop"),
    **dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length"),
    "refusal": "refusal",
}
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}
_SERVER_TOOL_SUFFIXES = ("_tool_use", "_tool_result", "container_upload")


class Anthropic(HttpModel):
    service = ServiceConfig(
        "anthropic",
        sdk="anthropic",
        path="/v1/messages",
        reserved=("messages", "model", "stream", "system", "tools"),
        key_variable="ANTHROPIC_API_KEY",
        url_variable="ANTHROPIC_BASE_URL",
        url="https://api.anthropic.com",
        if_not_found="check the model's name, and check the base URL, which has no /v1 at its end",
    )

    def _supports_prefill(self) -> bool:
        return bool(_BEFORE_4_6.search(self.name))

    def _tool_choice(self, choice: ToolChoice) -> object:
        if choice in ("auto", "none"):
            return {"type": choice}
        if _NO_FORCING.search(self.name):
            raise cannot_force(self.label)
        if isinstance(choice, Tool):
            return {"type": "tool", "name": _tool_definition(choice).get("name", choice.name)}
        return {"type": "any"}

    async def _send(
        self, chain: Chain, tools: list[Tool], schema: Schema | None, options: Json, on_text: OnText
    ) -> Reply:
        options = _DEFAULTS | options
        if schema:
            native = not _NO_NATIVE_SCHEMA.search(self.name)
            strict_schema = schemas.strict(schema.json, schemas.ANTHROPIC) if native else None
            chain = self._with_schema_prompt(chain, schema, tools, needed=strict_schema is None)
            if strict_schema:
                output_format = {"format": {"type": "json_schema", "schema": strict_schema}}
                options["output_config"] = (options.get("output_config") or {}) | output_format
        definitions = [*map(_tool_definition, tools)]
        if not tools:  # Some platforms refuse earlier calls unless tools are defined.
            calls = (call for m in chain if isinstance(m, Assistant) for call in m.calls)
            names = sorted({encoding.valid_name(call) for call in calls})
            definitions = [{"name": name, "input_schema": {"type": "object"}} for name in names]
            options["tool_choice"] = {"type": "none"}

        system = _text_blocks(chain.system or "")
        # Claude models accept each other's signatures.
        signer = "claude" if "claude" in self.name else self.name
        start = Fingerprint(
            signer, system, sorted(definitions, key=lambda tool: tool.get("name", ""))
        )
        encoded, unsent = EncodedMessages.for_chain(chain, _MEDIA, self.label, start)
        if not (encoded.items or isinstance(unsent[0], User)):
            unsent.insert(0, User(encoding.EMPTY))
        encoded.items += map(encode_json, _turns(unsent, encoded, signer))
        turns = encoded.items.copy()
        # Cache marks go on blocks, because Bedrock and Vertex have refused a top-level mark. The
        # second-to-last user turn is marked too: the previous request wrote its cache entry there.
        if mark := options.pop("cache_control"):
            user_turns = {index: json.loads(turns[index]) for index in range(0, len(turns), 2)[-2:]}
            for blocks in [system or definitions, *(t["content"] for t in user_turns.values())]:
                if blocks:
                    blocks[-1] = blocks[-1] | {"cache_control": mark}
            for index, turn in user_turns.items():
                turns[index] = encode_json(turn)

        endpoint, opening = self._connect(), _text_blocks(chain.opening)
        # Thinking that follows a prefill cannot be sent back in its place, so it is not stored.
        fingerprint = None if opening else str(encoded.fingerprint)
        builder = AnthropicReplyBuilder(
            encoded.used_ids, fingerprint, signer, answer_only=bool(schema)
        )
        for _ in range(MAX_PAUSES + 1):
            messages = turns
            if prefill := [*opening, *builder.next_response()]:
                messages = [*turns, encode_json({"role": "assistant", "content": prefill})]
            body = {"model": self.name, "system": system or None, "messages": json_array(messages)}
            body = request_body(body, {"tools": definitions}, options)
            reply = await endpoint.send(body, builder, on_text)
            if not builder.paused:
                encoded.release(chain, reply)
                return priced(reply, self, builder.hour_writes) if builder.hour_writes else reply
            if (options.get("tool_choice") or {}).get("type") in ("any", "tool"):
                del options["tool_choice"]  # The call that it forced has been made.
        raise ModelError(f"{self.label} paused one reply over {MAX_PAUSES} times: ask for less")


def _turns(history: Sequence[Message], encoded: EncodedMessages, signer: str) -> list[Json]:
    """Convert messages to turns with alternating roles, and add them to the fingerprint."""
    turns: list[Json] = []
    fingerprint = encoded.fingerprint
    for message in history:
        match message:
            case User(text, attachments):
                role, blocks = "user", [*map(_attachment_block, attachments), *_text_blocks(text)]
            case ToolResult():
                role, blocks = "user", [_result_block(message)]
            case Assistant():
                role, blocks = "assistant", _assistant_blocks(message, str(fingerprint), signer)
                if message.native:
                    blocks = _without_orphans(blocks, encoded.hosted_ids)
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
            fingerprint.add(role)
        turns[-1]["content"] += blocks
        fingerprint.add(*blocks)
    return turns


def _without_orphans(blocks: list[Json], hosted_ids: set[str]) -> list[Json]:
    """Drop each hosted tool's result whose call is not sent, and the thinking that follows it.

    A hosted call that is made beside one of ours gets its result in the next reply. The chain may
    have been cut between the two. `hosted_ids` has the calls so far, and this reply's are added.
    """
    hosted_ids.update(b.get("id", "") for b in blocks if b["type"].endswith("_tool_use"))
    kept, dropped = [], False
    for block in blocks:
        if block["type"].endswith("_tool_result") and block.get("tool_use_id") not in hosted_ids:
            dropped = True
        elif not (dropped and block["type"] in _THINKING_TYPES):
            kept.append(block)
    return kept


def _assistant_blocks(message: Assistant, fingerprint: str, signer: str) -> list[Json]:
    native = encoding.native_of(message, _PROVIDER)
    layout = native.get("blocks", [])
    if native and native["before"] != fingerprint:
        unsigned = [block for block in layout if block["type"] not in _THINKING_TYPES]
        layout = unsigned if native.get("hosted_by") == signer else []
    if not layout or native["seal"] != encoding.content_hash(message):
        # Leading thinking stays valid when the text or calls after it have been edited.
        thinking = takewhile(lambda block: block["type"] in _THINKING_TYPES, layout)
        return [*thinking, *_text_blocks(message.text), *map(_call_block, message.calls)]
    blocks, calls = [], iter(message.calls)
    for block in layout:
        if block["type"] == "text":
            text = block["text"] if "text" in block else message.text[slice(*block.pop("span"))]
            blocks += [block | text_block for text_block in _text_blocks(text)]
        elif block["type"] == "tool_use":
            blocks.append(block | _call_block(next(calls)))
        else:
            blocks.append(block)
    while blocks[-1]["type"] in _THINKING_TYPES:  # A turn may not end with thinking.
        blocks.pop()
    return blocks


def _text_blocks(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _call_block(call: ToolCall) -> Json:
    arguments = json.loads(call.arguments)
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _result_block(result: ToolResult) -> Json:
    block: Json = {"type": "tool_result", "tool_use_id": result.call_id}
    if result.attachments:  # A result that has `is_error` may hold only text.
        text = f"Error: {result.text}" if result.error else result.text
        return block | {
            "content": [*_text_blocks(text), *map(_attachment_block, result.attachments)]
        }
    if result.text.strip():
        block["content"] = result.text
    return ({"content": encoding.EMPTY} | block | {"is_error": True}) if result.error else block


def _attachment_block(attachment: Image | Document) -> Json:
    source = {"type": "url", "url": attachment.url}
    if attachment.data:
        data = base64.b64encode(attachment.data).decode()
        source = {"type": "base64", "media_type": attachment.media_type, "data": data}
    if isinstance(attachment, Image):
        return {"type": "image", "source": source}
    title = {"title": attachment.name} if attachment.name else {}
    return {"type": "document", "source": source, **title}


def _tool_definition(tool: Tool) -> Json:
    """Describe a tool. It is not strict, so the rules for strict schemas do not apply."""
    if isinstance(tool, HostedTool):
        return tool.definition
    description = {"description": tool.description} if tool.description else {}
    return {"name": tool.name, **description, "input_schema": schemas.for_tool(tool.parameters)}


class _PartialBlock:
    def __init__(self, start: Json) -> None:
        self.kind = kind = field(start, "type", str)
        known = kind in ("text", "tool_use", *_THINKING_TYPES)
        if not (known or kind.endswith(_SERVER_TOOL_SUFFIXES)):
            raise MalformedReply(f"a block of type {kind!r}, which a chain cannot hold")
        self._start = {name: value for name, value in start.items() if value is not None}
        self._pieces: dict[str, list[str]] = {}

    def add(self, delta: Json) -> str:
        if (kind := field(delta, "type", str)) == "citations_delta":
            cited = field(self._start, "citations", list)
            self._start["citations"] = [*cited, field(delta, "citation", dict)]
            return ""
        if kind not in _DELTA_FIELDS:
            raise MalformedReply(f"a delta of the unknown type {kind!r}")
        name = _DELTA_FIELDS[kind]
        self._pieces.setdefault(name, []).append(piece := field(delta, name, str))
        if name == self.kind == "thinking":
            stream_reasoning(piece)
        return piece if name == self.kind == "text" else ""

    def get(self, name: str) -> str:
        return join_text([field(self._start, name, str), *self._pieces.get(name, ())])

    def call(self, *, truncated: bool = False) -> ToolCall:
        initial = field(self._start, "input", dict)
        default = "" if truncated and not initial else json.dumps(initial)
        return ToolCall(self.get("id"), self.get("name"), self.get("partial_json") or default)

    def to_dict(self) -> Json:
        block = self._start | {name: self.get(name) for name in self._pieces}
        if block.pop("partial_json", None):
            block["input"] = json.loads(encoding.valid_arguments(self.call()))
        return block


class AnthropicReplyBuilder:
    """`fingerprint` covers the request. A paused reply spans several responses.

    With `answer_only`, the reply's text leaves out what comes before a hosted tool's blocks.
    """

    description, required_field = "a message", "content"

    def __init__(
        self, used_ids: Set[str], fingerprint: str | None, signer: str, *, answer_only: bool
    ) -> None:
        self._used_ids, self._fingerprint = used_ids, fingerprint
        self._signer, self._answer_only = signer, answer_only
        self._blocks: list[_PartialBlock] = []
        self._by_index: dict[int, _PartialBlock] = {}
        self._earlier_usage = Usage()
        self.hour_writes = 0  # the tokens that were written to the cache for an hour
        self._counts: Json = {}
        self._models: tuple[str, ...] = ()
        self._reason = self._explanation = ""
        self._stopped = False

    @property
    def paused(self) -> bool:
        return self._reason == "pause_turn"

    def next_response(self) -> list[Json]:
        """Reset for the next response, and return the blocks that its request must end with."""
        if self.paused:
            self._earlier_usage = self._usage()
        self._by_index, self._counts, self._reason, self._stopped = {}, {}, "", False
        return [b.to_dict() for b in self._blocks if b.kind != "text" or b.get("text").strip()]

    def add(self, chunk: Any) -> str:
        match field(chunk, "type", str):
            case "message_start":
                return self._start_message(field(chunk, "message", dict))
            case "content_block_start":
                index = field(chunk, "index", int)
                return self._start_block(index, field(chunk, "content_block", dict))
            case "content_block_delta":
                if (block := self._by_index.get(field(chunk, "index", int))) is None:
                    raise MalformedReply("a delta of a block that it had not started")
                return block.add(field(chunk, "delta", dict))
            case "message_delta":
                self._update_status(field(chunk, "delta", dict), field(chunk, "usage", dict))
            case "message_stop":
                self._stopped = True
            case "message":
                self._stopped = True
                return self._start_message(chunk)
        return ""

    def _start_message(self, message: Json) -> str:
        self._update_status(message, counts := field(message, "usage", dict))
        writes = field(counts, "cache_creation", dict)  # No later event has this.
        self.hour_writes += field(writes, "ephemeral_1h_input_tokens", int)
        self._models = decoding.model_names(message)
        blocks = field(message, "content", list)
        return "".join(self._start_block(index, block) for index, block in enumerate(blocks))

    def _start_block(self, index: int, start: Json) -> str:
        block = self._by_index[index] = _PartialBlock(start)
        self._blocks.append(block)
        if block.kind == "thinking":
            stream_reasoning(block.get("thinking"))
        return block.get("text") if block.kind == "text" else ""

    def _update_status(self, status: Json, counts: Json) -> None:
        self._reason = field(status, "stop_reason", str) or self._reason
        details = field(status, "stop_details", dict)
        explanation = field(details, "explanation", str) or field(details, "category", str)
        self._explanation = explanation or self._explanation
        # The server's counts are cumulative.
        self._counts |= {name: n for name, n in counts.items() if n is not None}

    def _usage(self) -> Usage:
        uncached, cache_writes, cached, output = (
            field(self._counts, f"{name}_tokens", int)
            for name in ("input", "cache_creation_input", "cache_read_input", "output")
        )
        input = uncached + cache_writes + cached
        return self._earlier_usage + Usage(
            1, input, output, cached, cache_writes, None, self._models
        )

    def reply(self) -> Reply:
        if not (self._stopped and self._reason):
            raise IncompleteReply("ended its reply before it was complete")
        if self._reason == "schema_enforcement_failed":
            raise IncompleteReply(f"gave up on its reply ({self._reason})")
        if self._reason not in _FINISH_REASONS:
            raise MalformedReply(f"the unknown stop reason {self._reason!r}")
        finish = _FINISH_REASONS[self._reason]
        text, calls, layout = "", [], []
        hosted = [n for n, b in enumerate(self._blocks) if b.kind.endswith(_SERVER_TOOL_SUFFIXES)]
        answer_start = hosted[-1] if hosted and self._answer_only else 0
        for index, block in enumerate(self._blocks):
            entry = block.to_dict()
            if block.kind == "text" and index < answer_start:
                entry.setdefault("text", "")
            elif block.kind == "text":
                start, text = len(text), text + entry.pop("text", "")
                entry["span"] = [start, len(text)]
            elif block.kind == "tool_use":
                calls.append(block.call(truncated=finish == "length"))
                entry = {"type": "tool_use"}
            elif block.kind == "thinking" and not block.get("signature"):
                continue  # It was cut off or is another server's, so Anthropic would refuse it.
            layout.append(entry)
        if finish == "refusal":
            return Reply(Assistant(self._explanation or text), self._usage(), finish)
        if self._reason == "tool_use" and not calls:
            raise IncompleteReply("announced tool calls and sent none")
        message = Assistant(text, decoding.finalize_calls(calls, finish, self._used_ids))
        if finish == "length":  # The reply may hold a hosted tool's call without its result.
            layout = [b for b in layout if not b["type"].endswith(_SERVER_TOOL_SUFFIXES)]
        uses_hosted = hosted or any(block.get("citations") for block in layout)
        if self._fingerprint and (uses_hosted or any(b["type"] in _THINKING_TYPES for b in layout)):
            parts = {"before": self._fingerprint, "seal": encoding.content_hash(message)}
            if uses_hosted:
                parts["hosted_by"] = self._signer
            message = encoding.with_native(message, _PROVIDER, **parts, blocks=layout)
        return Reply(message, self._usage(), finish)
