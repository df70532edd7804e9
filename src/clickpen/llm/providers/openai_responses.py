"""`openai:NAME`: OpenAI's Responses API. Nothing is stored there, so the whole chain is sent."""

import json
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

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
from clickpen.llm.openai_dicts import url_of
from clickpen.llm.output import Schema
from clickpen.llm.providers import decoding, encoding
from clickpen.llm.providers.decoding import IncompleteReply, MalformedReply, field, join_text
from clickpen.llm.providers.encoding import EncodedMessages, Fingerprint, encode_json, json_array
from clickpen.llm.providers.http_model import HttpModel, request_body
from clickpen.llm.providers.openai_chat import CHAT, schema_spec, tool_definition
from clickpen.llm.providers.schemas import Json
from clickpen.llm.providers.settings import ToolChoice
from clickpen.llm.tools import Tool

_MEDIA = encoding.MediaSupport(encoding.IMAGE_TYPES, documents=None, by_url=(Image, Document))
_STATEFUL = ("background", "conversation", "previous_response_id")
_PROVIDER = "openai"
_MESSAGE_SEPARATOR = "\n\n"
# These items record work that the server did itself. The other kinds ask the client to act.
_HOSTED_ITEMS = (
    "code_interpreter_call",
    "file_search_call",
    "image_generation_call",
    "mcp_call",
    "mcp_list_tools",
    "web_search_call",
)
_INCOMPLETE_REASONS: dict[str, decoding.Finish] = {
    **dict.fromkeys(("max_output_tokens", "max_messages", "reasoning_deadline_exceeded"), "length"),
    "content_filter": "refusal",
}


class OpenAIResponses(HttpModel):
    service = replace(
        CHAT,
        prefix="openai",
        path="/responses",
        reserved=("input", "instructions", "model", "stream", "tools", *_STATEFUL),
        if_not_found=f"{CHAT.if_not_found}; a server without Responses needs openai-chat:{{model}}",
    )
    _length_option = "max_output_tokens"

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        if chain.opening:
            advice = "ask for the opening in words"
            raise ModelError(f"{self.label} cannot continue a prefill: {advice}")
        return await super().request(chain, tools, schema, on_text)

    def _tool_choice(self, choice: ToolChoice) -> object:
        if isinstance(choice, HostedTool):
            return {k: v for k, v in choice.definition.items() if k in ("type", "server_label")}
        return {"type": "function", "name": choice.name} if isinstance(choice, Tool) else choice

    async def _send(
        self, chain: Chain, tools: list[Tool], schema: Schema | None, options: Json, on_text: OnText
    ) -> Reply:
        if schema:
            chain = self._with_schema_prompt(chain, schema, tools, needed=False)
            spec = schema_spec(schema, strict=True)
            text = (options.get("text") or {}) | {"format": {"type": "json_schema", **spec}}
            options = options | {"text": text}
        endpoint = self._connect()
        # Only the same model at the same host can decrypt a reply's reasoning.
        origin = str(Fingerprint(endpoint.host, self.name))
        start = Fingerprint()
        encoded, unsent = EncodedMessages.for_chain(chain, _MEDIA, self.label, start, origin)
        for message in unsent:
            encoded.items += map(encode_json, _input_items(message, origin))
        fields = {
            "model": self.name,
            "instructions": chain.system or None,
            "input": json_array(encoded.items),
            "tools": [*map(_tool_definition, tools)],
            "store": False,
        }
        limit = options.get("max_output_tokens")
        builder = ResponsesReplyBuilder(encoded.used_ids, origin, limit, answer_only=bool(schema))
        reply = await endpoint.send(request_body(fields, options), builder, on_text)
        encoded.release(chain, reply)
        return reply


def _tool_definition(tool: Tool) -> Json:
    if isinstance(tool, HostedTool):
        return tool.definition
    # `strict` defaults to true, which makes every optional parameter required.
    return {"type": "function", **tool_definition(tool)["function"], "strict": False}


def _input_items(message: Message, origin: str) -> Iterator[Json]:
    match message:
        case User():
            yield {"type": "message", "role": "user", "content": _parts(message)}
        case ToolResult(call_id, text):
            output = _parts(message) if message.attachments else text
            yield {"type": "function_call_output", "call_id": call_id, "output": output}
        case Assistant():
            yield from _assistant_items(message, origin)


def _parts(message: User | ToolResult) -> list[Json]:
    text = [{"type": "input_text", "text": message.text}] if message.text else []
    return [*text, *map(_attachment_part, message.attachments)]


def _assistant_items(message: Assistant, origin: str) -> Iterator[Json]:
    """Yield a reply's items. If its reasoning is left out, the items' ids must be left out too."""
    native = encoding.native_of(message, _PROVIDER)
    if not native or native["seal"] != encoding.content_hash(message):
        phases = [item["phase"] for item in native.get("items", ()) if "phase" in item]
        if message.text:
            yield _message_item(message.text, {"phase": phases[-1]} if phases else {})
        yield from map(_call_item, message.calls)
        return
    same_origin, calls = native["origin"] == origin, iter(message.calls)
    for item in native["items"]:
        if not same_origin:
            item.pop("id", None)
        if item["type"] == "function_call":
            yield item | _call_item(next(calls))
        elif item["type"] == "message":
            text = item.pop("text") if "text" in item else message.text[slice(*item.pop("span"))]
            yield _message_item(text, item)
        elif same_origin:
            yield item


def _message_item(text: str, metadata: Json) -> Json:
    cited = metadata.pop("cited", None)
    item = {"type": "message", "role": "assistant", "content": text} | metadata
    if "id" not in item:
        return item
    part = {"type": "output_text", "text": text, "annotations": []}
    return item | {"content": cited or [part], "status": "completed"}


def _call_item(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"type": "function_call", "call_id": call.id} | function


def _attachment_part(attachment: Image | Document) -> Json:
    if isinstance(attachment, Image):
        return {"type": "input_image", "image_url": url_of(attachment), "detail": "auto"}
    if attachment.url:
        return {"type": "input_file", "file_url": attachment.url}
    name = attachment.name or "document"
    return {"type": "input_file", "filename": name, "file_data": url_of(attachment)}


class ResponsesReplyBuilder:
    """Builds the reply from finished items, and uses deltas only for streaming text.

    An item's encrypted reasoning and arguments are partial until it is done. `limit` is the
    request's `max_output_tokens`. With `answer_only`, the reply's text leaves out commentary, and
    what comes before a hosted tool's call.
    """

    description, required_field = "a response", "output"

    def __init__(
        self, used_ids: Set[str], origin: str, limit: object, *, answer_only: bool
    ) -> None:
        self._used_ids, self._origin, self._limit = used_ids, origin, limit
        self._answer_only = answer_only
        self._items: list[Json] = []
        self._response: Json | None = None
        self._streamed: list[str] = []  # the pieces of the current message
        self._hidden = self._any_streamed = False
        self._reasoned: list[object] = []  # the parts of the current item that have streamed
        self._any_reasoned = False

    def add(self, chunk: object) -> str:
        match field(chunk, "type", str):
            case "error":
                raise decoding.InBandError(chunk)
            case "response.failed":
                raise decoding.InBandError(field(chunk, "response", dict).get("error"))
            case "response.output_item.added":
                self._hidden = self._is_hidden(field(chunk, "item", dict))
            case "response.output_text.delta" | "response.refusal.delta":
                return self._stream(field(chunk, "delta", str))
            case "response.reasoning_summary_text.delta":
                self._reason(
                    ("summary", field(chunk, "summary_index", int)), field(chunk, "delta", str)
                )
            case "response.reasoning_text.delta":
                self._reason(
                    ("content", field(chunk, "content_index", int)), field(chunk, "delta", str)
                )
            case "response.output_item.done":
                return self._finish_item(field(chunk, "item", dict))
            case "response.completed" | "response.incomplete":
                return self._finish_response(field(chunk, "response", dict))
            case "" if isinstance(chunk, dict) and "output" in chunk:
                return self._finish_response(chunk)
        return ""

    def _is_hidden(self, item: Json) -> bool:
        return self._answer_only and item.get("phase") == "commentary"

    def _stream(self, piece: str) -> str:
        if self._hidden or not piece:
            return ""
        separator = _MESSAGE_SEPARATOR if self._any_streamed and not self._streamed else ""
        self._streamed.append(piece)
        self._any_streamed = True
        return separator + piece

    def _reason(self, part: tuple[str, int], piece: str) -> None:
        if piece and part not in self._reasoned:
            self._reasoned.append(part)
            piece = _MESSAGE_SEPARATOR + piece if self._any_reasoned else piece
            self._any_reasoned = True
        stream_reasoning(piece)

    def _finish_item(self, item: Json) -> str:
        kind = field(item, "type", str)
        if kind == "mcp_approval_request":
            raise MalformedReply(
                'a request to approve a hosted call: set require_approval to "never"'
            )
        if kind not in ("message", "function_call", "reasoning", *_HOSTED_ITEMS):
            raise MalformedReply(f"an item of type {kind!r}, which a chain cannot hold")
        self._items.append(item)
        if kind == "reasoning" and not self._reasoned:
            for name in ("summary", "content"):
                for index, part in enumerate(field(item, name, list)):
                    self._reason((name, index), field(part, "text", str))
        self._reasoned = []
        if kind != "message":
            return ""
        self._hidden = self._is_hidden(item)
        rest = self._stream(_message_text(item)[len(join_text(self._streamed)) :])
        self._streamed, self._hidden = [], False
        return rest

    def _finish_response(self, response: Json) -> str:
        """Store the final response, and consume the items that were never reported as done."""
        self._response = response
        rest = "".join(map(self._finish_item, field(response, "output", list)[len(self._items) :]))
        if self._streamed:
            part = {"type": "output_text", "text": join_text(self._streamed)}
            self._finish_item({"type": "message", "content": [part]})
        return rest

    def reply(self) -> Reply:
        if self._response is None:
            raise IncompleteReply("ended its reply before it was complete")
        counts = field(self._response, "usage", dict)
        details = field(counts, "input_tokens_details", dict)
        cached, written = (field(details, f"{n}_tokens", int) for n in ("cached", "cache_write"))
        input, output = field(counts, "input_tokens", int), field(counts, "output_tokens", int)
        usage = Usage(1, input, output, cached, written, None, decoding.model_names(self._response))
        finish = self._finish_reason(self._response, usage)
        text, calls, layout = self._split_items(finish)
        if finish == "refusal":
            return Reply(Assistant(text), usage, finish)
        message = Assistant(text, decoding.finalize_calls(calls, finish, self._used_ids))
        while layout and layout[-1]["type"] == "reasoning":  # Reasoning needs an item after it.
            layout.pop()
        reasoning = [item for item in layout if item["type"] == "reasoning"]
        hosted = any(item["type"] in _HOSTED_ITEMS or "cited" in item for item in layout)
        usable = (hosted or reasoning) and all(map(_stands_alone, reasoning))
        if usable or hosted or any("phase" in item for item in layout):
            origin = self._origin if usable else None
            parts = {"origin": origin, "seal": encoding.content_hash(message), "items": layout}
            message = encoding.with_native(message, _PROVIDER, **parts)
        return Reply(message, usage, finish)

    def _finish_reason(self, response: Json, usage: Usage) -> decoding.Finish:
        messages = (item for item in self._items if item["type"] == "message")
        if any(part["type"] == "refusal" for m in messages for part in field(m, "content", list)):
            return "refusal"
        status = field(response, "status", str)
        if status == "incomplete":
            reason = field(field(response, "incomplete_details", dict), "reason", str)
            if reason not in _INCOMPLETE_REASONS:
                raise IncompleteReply(f"gave up on its reply ({reason or 'no reason given'})")
            return _INCOMPLETE_REASONS[reason]
        if status != "completed":
            raise IncompleteReply(f"ended its reply with the status {status!r}")
        # llama.cpp reports "completed" even when the limit has cut the reply off.
        at_limit = isinstance(self._limit, int) and usage.output_tokens >= self._limit
        partial = any(item.get("status") == "incomplete" for item in self._items)
        return "length" if at_limit or partial else "stop"

    def _split_items(self, finish: decoding.Finish) -> tuple[str, list[ToolCall], list[Json]]:
        """Return the text, the calls, and a layout from which the items can be rebuilt."""
        text, calls, layout = "", [], []
        hosted = [n for n, item in enumerate(self._items) if item["type"] in _HOSTED_ITEMS]
        answer_start = hosted[-1] if hosted and self._answer_only else 0
        for index, item in enumerate(self._items):
            entry = {name: item[name] for name in ("type", "id", "phase") if item.get(name)}
            if item["type"] == "message" and any(
                p.get("annotations") for p in field(item, "content", list)
            ):
                entry["cited"] = item["content"]
            if item["type"] in _HOSTED_ITEMS:
                if finish != "stop" and item.get("status") not in (None, "completed", "failed"):
                    continue
                entry = item
            elif item["type"] == "reasoning":
                entry = {"summary": []} | {k: v for k, v in item.items() if v and k != "status"}
            elif item["type"] == "function_call":
                if finish != "stop" and not item.get("name"):
                    continue
                arguments = item.get("arguments")
                if isinstance(arguments, dict):
                    arguments = json.dumps(arguments)
                else:
                    arguments = join_text([field(item, "arguments", str)])
                call_id, name = field(item, "call_id", str), field(item, "name", str)
                calls.append(ToolCall(call_id, name, arguments))
            elif (
                index < answer_start or self._is_hidden(item) or not (piece := _message_text(item))
            ):
                entry["text"] = _message_text(item)
            else:
                text += _MESSAGE_SEPARATOR + piece if text else piece
                entry["span"] = [len(text) - len(piece), len(text)]
            layout.append(entry)
        return text, calls, layout


def _stands_alone(reasoning: Json) -> bool:
    """Return True unless the item only refers to reasoning that the server has not stored."""
    return bool(reasoning.get("encrypted_content") or reasoning.get("content"))


def _message_text(message: Json) -> str:
    pieces = []
    for part in field(message, "content", list):
        if (kind := field(part, "type", str)) not in ("output_text", "refusal"):
            raise MalformedReply(f"content of type {kind!r}, in place of text")
        pieces.append(field(part, "refusal" if kind == "refusal" else "text", str))
    return join_text(pieces)
