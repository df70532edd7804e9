"""`openai-chat:NAME`: Chat Completions, at OpenAI or any compatible server.

This is the only module that knows how compatible servers deviate from the format.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

from clickpen.llm import openai_dicts
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, Image, Reply, ToolCall, Usage
from clickpen.llm.model import OnText, stream_reasoning
from clickpen.llm.output import Schema
from clickpen.llm.providers import decoding, encoding, schemas
from clickpen.llm.providers.decoding import IncompleteReply, MalformedReply, field, join_text
from clickpen.llm.providers.encoding import EncodedMessages, Fingerprint, encode_json, json_array
from clickpen.llm.providers.http_model import HttpModel, ServiceConfig, request_body
from clickpen.llm.providers.schemas import Json
from clickpen.llm.providers.settings import ToolChoice, advise_raising, refuse_hosted
from clickpen.llm.tools import Tool

if TYPE_CHECKING:
    from clickpen.llm.providers.transport import Endpoint

CHAT = ServiceConfig(
    "openai-chat",
    sdk="openai",
    path="/chat/completions",
    reserved=("messages", "model", "n", "stream", "tools"),
    key_variable="OPENAI_API_KEY",
    url_variable="OPENAI_BASE_URL",
    url="https://api.openai.com/v1",
)

# A server's quirks are recognised by the model's name, which stays the same behind a gateway.
_GEMINI = re.compile(r"(?:models/|google/)?gemini-")
_DEEPSEEK = re.compile(r"deepseek-(?!r1)[^:]*$")  # DeepSeek's own service uses these names.
_MISTRAL = re.compile(r"(?:code|dev|magi|mini|mi)stral|(?:mi|pi|vo)xtral", re.IGNORECASE)
_MISTRAL_ID = re.compile(r"[A-Za-z0-9]{9}")
_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}

_PROVIDER = "openai-chat"
_FINISH_REASONS: dict[str, decoding.Finish] = {
    **dict.fromkeys(("stop", "tool_calls", "function_call", "eos", "eos_token"), "stop"),
    **dict.fromkeys(("length", "model_length", "repetition"), "length"),
    "content_filter": "refusal",
}
_ABORT_REASONS = ("error", "abort", "insufficient_system_resource", "function_call_filter")
_REASONING_FIELDS = ("reasoning", "reasoning_content")
_CALL_FIELDS = {"function", "id", "index", "type"}
_PLAIN_FIELDS = {"content", "function_call", "refusal", "role", "tool_calls"}
_MESSAGE_FIELDS = {*_PLAIN_FIELDS, "reasoning_details"}


class OpenAIChat(HttpModel):
    service = CHAT
    _media = encoding.MediaSupport(images=None, documents=encoding.PDF, by_url=(Image,))

    async def _send(
        self, chain: Chain, tools: list[Tool], schema: Schema | None, options: Json, on_text: OnText
    ) -> Reply:
        refuse_hosted(tools, self.label)
        if schema:
            chain, options = self._ask_for_schema(chain, schema, tools, options)
        definitions = [tool_definition(tool, inline=self._ignores_refs()) for tool in tools]
        return await send_chat(
            self._connect(), self.label, self._media, chain, definitions, options, on_text
        )

    def _ask_for_schema(
        self, chain: Chain, schema: Schema, tools: list[Tool], options: Json
    ) -> tuple[Chain, Json]:
        if _DEEPSEEK.match(self.name):  # DeepSeek has no json_schema format.
            options = {"response_format": {"type": "json_object"}} | options
        chain = self._with_schema_prompt(chain, schema, tools, needed="response_format" in options)
        return chain, response_format(schema, strict=True) | options

    def _tool_choice(self, choice: ToolChoice) -> object:
        if isinstance(choice, Tool):
            return {"type": "function", "function": {"name": choice.name}}
        return choice

    def _supports_schema_with_tools(self) -> bool:
        return self._at_openai()  # On many other servers the schema's grammar rules out calls.

    def _length_advice(self) -> str:
        # OpenAI's reasoning models refuse `max_tokens`, and some other servers know no other name.
        newer = "max_completion_tokens"
        uses_newer = newer in self._options or (
            "max_tokens" not in self._options and self._at_openai()
        )
        return advise_raising(newer if uses_newer else "max_tokens", self.label)

    def _at_openai(self) -> bool:
        url = getattr(self._client, "base_url", None) or self._base_url or self._default_url()
        return str(url).rstrip("/") == CHAT.url

    def _ignores_refs(self) -> bool:
        return bool(_GEMINI.match(self.name))


def schema_spec(schema: Schema, *, strict: bool) -> Json:
    """Describe a reply's schema as OpenAI does. `strict` applies only if it has a strict form."""
    strict_form = schemas.strict(schema.json, schemas.OPENAI) if strict else None
    return {"name": schema.name, "schema": strict_form or schema.json, "strict": bool(strict_form)}


def response_format(schema: Schema, *, strict: bool = False) -> Json:
    spec = schema_spec(schema, strict=strict)
    return {"response_format": {"type": "json_schema", "json_schema": spec}}


def tool_definition(tool: Tool, *, inline: bool = False, exact: bool = False) -> Json:
    """Describe a tool. It is not strict, so that its defaults and mappings keep their meaning.

    `exact` leaves the schema as it is, for a server that takes any and makes a grammar of it.
    """
    parameters = tool.parameters if exact else schemas.for_tool(tool.parameters)
    parameters = schemas.inlined(parameters) if inline else parameters
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


async def send_chat(
    endpoint: Endpoint,
    label: str,
    media: encoding.MediaSupport,
    chain: Chain,
    tools: Sequence[Json],
    options: Mapping[str, Any],
    on_text: OnText,
) -> Reply:
    """Make one Chat Completions request. `label` is the model's name with its prefix."""
    name = label.partition(":")[2]
    origin = str(Fingerprint(endpoint.host, name))

    def own_native(message: Assistant) -> Json:
        native = encoding.native_of(message, _PROVIDER)
        return native if native.get("origin") == origin else {}

    start = Fingerprint(chain.system or "", sorted(tools, key=lambda t: t["function"]["name"]))
    encoded, unsent = EncodedMessages.for_chain(chain, media, label, start, origin, own_native)
    is_mistral, last_role = _MISTRAL.search(name), ""
    for message, entry in openai_dicts.to_dicts(unsent):
        if isinstance(message, Assistant):
            _restore_native(entry, message, own_native(message), str(encoded.fingerprint))
            _add_placeholders(entry, name)
        if is_mistral:
            _use_mistral_ids(entry)
            if (last_role, entry["role"]) == ("tool", "user"):  # Mistral refuses this order.
                encoded.items.append(encode_json({"role": "assistant", "content": encoding.EMPTY}))
            last_role = entry["role"]
        encoded.fingerprint.add(entry)
        encoded.items.append(encode_json(entry))
    messages = [encode_json({"role": "system", "content": chain.system})] if chain.system else []
    messages += encoded.items
    if chain.opening:
        messages.append(encode_json({"role": "assistant", "content": chain.opening}))
    fields = {"model": name, "messages": json_array(messages), "tools": tools}
    body = request_body(fields, {"stream_options": {"include_usage": True}}, options)
    limit = body.get("max_completion_tokens") or body.get("max_tokens")
    builder = ChatReplyBuilder(encoded.used_ids, origin, str(encoded.fingerprint), limit)
    reply = await endpoint.send(body, builder, on_text)
    encoded.release(chain, reply)
    return reply


def _restore_native(entry: Json, message: Assistant, native: Json, fingerprint: str) -> None:
    """Add to `entry` the reasoning and signatures that the server sent with this message."""
    entry |= native.get("returned", {})
    if details := entry.pop("reasoning_details", None):
        entry.pop("reasoning", None)  # It only repeats the text of the details.
        if native["before"] != fingerprint:  # Claude's signatures cover everything before them.
            details = [d for d in details if not str(d.get("format")).startswith("anthropic")]
        if details:
            entry["reasoning_details"] = details
    for call, call_entry in zip(message.calls, entry.get("tool_calls", ()), strict=True):
        call_entry |= native.get("calls", {}).get(call.id, {})


def _add_placeholders(entry: Json, name: str) -> None:
    """Add placeholder reasoning to other models' calls, which some servers refuse without it."""
    if "tool_calls" in entry and _DEEPSEEK.match(name):
        entry.setdefault("reasoning_content", "")
    if "tool_calls" in entry and _GEMINI.match(name) and "reasoning_details" not in entry:
        entry["tool_calls"][0].setdefault("extra_content", _PLACEHOLDER_SIGNATURE)


def _use_mistral_ids(entry: Json) -> None:
    """Replace each id that is not nine letters and digits with a hash of it."""
    for holder, key in (entry, "tool_call_id"), *((c, "id") for c in entry.get("tool_calls", ())):
        if key in holder and not _MISTRAL_ID.fullmatch(holder[key]):
            holder[key] = str(Fingerprint(holder[key]))[:9]


@dataclasses.dataclass(slots=True)
class _PartialCall:
    id: str = ""
    name: str = ""
    arguments: list[str] = dataclasses.field(default_factory=list)
    extra: Json = dataclasses.field(default_factory=dict)


class ChatReplyBuilder:
    """`origin` identifies the model, and `fingerprint` covers the request that it was sent.

    `limit` is the request's limit on output tokens.
    """

    description, required_field = "a chat completion", "choices"

    def __init__(
        self, used_ids: Set[str], origin: str, fingerprint: str, limit: object = None
    ) -> None:
        self._used_ids, self._origin, self._fingerprint = used_ids, origin, fingerprint
        self._limit = limit
        self._reason = ""
        self._counted_last = False  # True if the only chunk with usage came after all the rest
        self._text: list[str] = []
        self._refused = False
        self._calls: list[_PartialCall] = []
        self._by_index: dict[int | None, _PartialCall] = {}
        self._reasoning: dict[str, list[str]] = {}
        self._details: list[Json] = []
        self._unknown: Json = {}
        self._counts: Json = {}
        self._models: tuple[str, ...] = ()

    def add(self, chunk: object) -> str:
        counts = field(chunk, "usage", dict)
        has_output = field(counts, "completion_tokens", int) > 0
        self._counted_last = has_output and not self._counts.get("completion_tokens")
        self._counts = counts or self._counts
        self._models = self._models or decoding.model_names(chunk)
        if field(chunk, "object", str) == "error":  # Older versions of vLLM do this.
            raise decoding.InBandError(chunk)
        choices = field(chunk, "choices", list)
        if not choices:
            return ""
        if len(choices) > 1 or field(choices[0], "index", int):
            raise MalformedReply("several choices, where one was asked for")
        if choices[0].get("error"):  # OpenRouter does this.
            raise decoding.InBandError(choices[0]["error"])
        delta = field(choices[0], "delta", dict) or field(choices[0], "message", dict)
        self._reason = field(choices[0], "finish_reason", str) or self._reason
        if "delta" in choices[0] and any(v for name, v in delta.items() if name != "role"):
            self._counted_last = False  # A server may count as it goes.
        if legacy := field(delta, "function_call", dict):
            self._add_fragment({"index": 0, "function": legacy})
        seen: list[_PartialCall] = []
        for fragment in field(delta, "tool_calls", list):
            seen.append(self._add_fragment(fragment, seen[-1] if seen else None))
        if not delta.keys() <= _PLAIN_FIELDS:
            self._add_native(delta)
            stream_reasoning(_reasoning_text(delta))
        refusal = field(delta, "refusal", str)
        self._refused |= bool(refusal)
        text = _content(delta) + refusal
        self._text.append(text)
        return text

    def _add_fragment(self, fragment: Any, previous: _PartialCall | None = None) -> _PartialCall:
        function = field(fragment, "function", dict)
        id, name = field(fragment, "id", str), field(function, "name", str)
        index = None if fragment.get("index") is None else field(fragment, "index", int)
        call = self._by_index.get(index)
        if call is None and index is None and not name and self._calls:
            call = self._calls[-1]  # For example, a signature that follows its call.
        # Some servers give every call the same index, or none, and some repeat a call's id and
        # name in each fragment. So a name starts a new call only together with other evidence.
        if call and name and call.name:
            other_id = id != call.id if id else index is None
            if call is previous or other_id or (name != call.name and any(call.arguments)):
                call = None
        if call is None:
            call = self._by_index[index] = _PartialCall()
            self._calls.append(call)
        call.id = call.id or id
        if name != call.name:
            call.name += name
        if isinstance(function.get("arguments"), dict):
            call.arguments.append(json.dumps(function["arguments"]))
        else:
            call.arguments.append(field(function, "arguments", str))
        call.extra |= {k: v for k, v in fragment.items() if v and k not in _CALL_FIELDS}
        return call

    def _add_native(self, delta: Json) -> None:
        for name, value in delta.items():
            if name in _REASONING_FIELDS and isinstance(value, str):
                self._reasoning.setdefault(name, []).append(value)
            elif value and name not in _MESSAGE_FIELDS:
                self._unknown[name] = value
        # OpenRouter streams a block in pieces, with its signature last, but wants it back whole.
        for piece in field(delta, "reasoning_details", list):
            kind, last = field(piece, "type", str), self._details[-1] if self._details else {}
            text_field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(kind)
            same_block = (last.get("type"), last.get("index")) == (kind, piece.get("index"))
            if text_field and same_block and not last.get("signature"):
                merged = field(last, text_field, str) + field(piece, text_field, str)
                last |= {k: v for k, v in piece.items() if v} | {text_field: merged}
            else:
                self._details.append(dict(piece))

    def reply(self) -> Reply:
        reason = self._reason.partition(":")[0]  # Gemini adds its own reason after a colon.
        if not reason and self._counted_last:  # Snowflake Cortex gives no reason.
            output = self._counts["completion_tokens"]
            reason = "length" if isinstance(self._limit, int) and output >= self._limit else "stop"
        if not reason:
            raise IncompleteReply("ended its reply before it was complete")
        if reason in _ABORT_REASONS:
            raise IncompleteReply(f"gave up on its reply ({self._reason})")
        if reason not in _FINISH_REASONS:
            raise MalformedReply(f"the unknown finish reason {self._reason!r}")
        finish = "refusal" if self._refused else _FINISH_REASONS[reason]
        text, usage = join_text(self._text), _usage(self._counts, self._models)
        if finish == "refusal":
            return Reply(Assistant(text), usage, finish)
        if reason == "tool_calls" and not self._calls:
            raise IncompleteReply("announced tool calls and sent none")

        partials = [call for call in self._calls if call.name or finish != "length"]
        raw_calls = [ToolCall(call.id, call.name, join_text(call.arguments)) for call in partials]
        calls = decoding.finalize_calls(raw_calls, finish, self._used_ids)
        returned: Json = {name: join_text(pieces) for name, pieces in self._reasoning.items()}
        if self._details:
            returned["reasoning_details"] = self._details
        if "extra_content" in self._unknown:
            returned["extra_content"] = self._unknown.pop("extra_content")
        extras = {c.id: raw.extra for c, raw in zip(calls, partials, strict=True) if raw.extra}
        # Unknown message fields are stored but not sent back: a server may refuse its own field.
        native = {"returned": returned, "calls": extras, "unknown": self._unknown}
        message = Assistant(text, calls)
        if any(native.values()):
            fingerprints = {"origin": self._origin, "before": self._fingerprint}
            message = encoding.with_native(message, _PROVIDER, **fingerprints, **native)
        return Reply(message, usage, finish)


def _usage(usage: Json, models: tuple[str, ...]) -> Usage:
    prompt = field(usage, "prompt_tokens", int)
    # Gemini counts thinking only in the total, and DeepSeek has its own name for cached tokens.
    output = max(field(usage, "completion_tokens", int), field(usage, "total_tokens", int) - prompt)
    details = field(usage, "prompt_tokens_details", dict)
    cached = field(details, "cached_tokens", int) or field(usage, "prompt_cache_hit_tokens", int)
    return Usage(1, prompt, output, cached, field(details, "cache_write_tokens", int), None, models)


def _reasoning_text(delta: Json) -> str:
    """Return the reasoning in a delta once, though a server may send it under several names."""
    for name in _REASONING_FIELDS:
        if (text := delta.get(name)) and isinstance(text, str):
            return text
    details = field(delta, "reasoning_details", list)
    return "".join(field(d, "text", str) or field(d, "summary", str) for d in details)


def _content(delta: Json) -> str:
    parts = delta.get("content")
    if not isinstance(parts, list):
        return field(delta, "content", str)
    for part in parts:
        if (kind := field(part, "type", str)) not in ("text", "thinking"):
            raise MalformedReply(f"content of type {kind!r}, in place of text")
        if kind == "thinking":  # Mistral sends its reasoning as a list of text parts.
            thought = part.get("thinking")
            if isinstance(thought, list):
                thought = "".join(field(piece, "text", str) for piece in thought)
            stream_reasoning(thought if isinstance(thought, str) else "")
    return "".join(field(part, "text", str) for part in parts if part["type"] == "text")
