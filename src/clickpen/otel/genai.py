"""Span attributes for models, tools and messages, by OpenTelemetry's GenAI conventions."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from clickpen.llm.chain import Chain
from clickpen.llm.local.model import LocalModel
from clickpen.llm.messages import Assistant, Document, Image, Message, Reply, ToolCall, ToolResult
from clickpen.llm.model import Model, model_label, request_settings
from clickpen.llm.prices import priced
from clickpen.llm.providers.http_model import HttpModel

_FLOAT_OPTIONS = ("frequency_penalty", "presence_penalty", "temperature", "top_p")
_INT_OPTIONS = ("max_completion_tokens", "max_output_tokens", "max_tokens", "seed", "top_k")


def model_attributes(model: Model) -> dict[str, Any]:
    if isinstance(model, HttpModel):
        provider, name = model.service.prefix.removesuffix("-chat"), model.name
        extra = _server_address(model)
    elif isinstance(model, LocalModel):
        provider, name, extra = "llama.cpp", model.source, {}
    else:
        kind = type(model).__name__
        return {"gen_ai.provider.name": kind, "gen_ai.request.model": kind} | _option_attributes({})
    named = {"gen_ai.provider.name": provider, "gen_ai.request.model": name}
    return named | extra | _option_attributes(model._options) | {"gen_ai.request.stream": True}


def _option_attributes(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's options, with the settings of the current request merged over them."""
    options, attributes = {**options, **request_settings()}, dict[str, Any]()
    for option in (*_FLOAT_OPTIONS, *_INT_OPTIONS):
        if isinstance(value := options.get(option), int | float):
            key = "max_tokens" if option.startswith("max_") else option
            number = int(value) if option in _INT_OPTIONS else float(value)
            attributes[f"gen_ai.request.{key}"] = number
    if choice := options.get("tool_choice"):
        text = choice if isinstance(choice, str) else _json(choice)
        attributes["clickpen.request.tool_choice"] = text
    return attributes


def _server_address(model: HttpModel) -> dict[str, Any]:
    """Return only the host and port, because the rest of a URL may hold a key."""
    with suppress(Exception):  # The request itself reports a bad URL.
        given = getattr(model._client, "base_url", None) or model._base_url
        url = urlsplit(str(given or model._default_url()))
        port = url.port or (443 if url.scheme == "https" else 80)
        return {"server.address": url.hostname, "server.port": port}
    return {}


def chain_attributes(chain: Chain) -> dict[str, str]:
    messages = [*chain, Assistant(chain.opening)] if chain.opening else chain
    system = {"gen_ai.system_instructions": _json(_text(chain.system))} if chain.system else {}
    return system | {"gen_ai.input.messages": _json(list(map(_message, messages)))}


def reply_attributes(model: Model, reply: Reply, content: bool) -> dict[str, Any]:
    finish = {"refusal": "content_filter", "length": "length"}.get(reply.finish)
    finish = finish or ("tool_call" if reply.message.calls else "stop")
    attributes: dict[str, Any] = {
        "gen_ai.response.finish_reasons": [finish],
        "gen_ai.usage.input_tokens": reply.usage.input_tokens,
        "gen_ai.usage.output_tokens": reply.usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": reply.usage.cached_tokens,
        # The conventions have had both names, and backends read one or the other.
        "gen_ai.usage.cache_write.input_tokens": reply.usage.cache_write_tokens,
        "gen_ai.usage.cache_creation.input_tokens": reply.usage.cache_write_tokens,
    }
    label = model_label(model)
    answered = (reply.usage.models or (label,))[-1].removeprefix(label.partition(":")[0] + ":")
    attributes["gen_ai.response.model"] = encodable(answered)
    if (dollars := priced(reply, model).usage.dollars) is not None:
        attributes["clickpen.usage.dollars"] = dollars
    if content:
        message = _message(reply.message) | {"finish_reason": finish}
        attributes["gen_ai.output.messages"] = _json([message])
    return attributes


def call_attributes(call: ToolCall, content: bool) -> dict[str, Any]:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": call.name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call.id or None,
        "gen_ai.tool.call.arguments": call.arguments if content else None,
    }


def encodable(value: Any) -> Any:
    """Replace lone surrogates, as in a file name, which would cost an exporter its whole batch."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value


def _message(message: Message) -> dict[str, Any]:
    if isinstance(message, ToolResult):
        result = {"type": "tool_call_response", "id": message.call_id, "response": message.text}
        return {"role": "tool", "parts": [result, *map(_file, message.attachments)]}
    if isinstance(message, Assistant):
        return {"role": "assistant", "parts": [*_text(message.text), *map(_call, message.calls)]}
    return {"role": "user", "parts": [*_text(message.text), *map(_file, message.attachments)]}


def _file(file: Image | Document) -> dict[str, str]:
    """The bytes are left out, because they would repeat in the span of every later request."""
    name = {"name": file.name} if file.name else {}
    return {"type": "clickpen.file", "mime_type": file.media_type} | name


def _text(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "content": text}] if text else []


def _call(call: ToolCall) -> dict[str, Any]:
    arguments: object = call.arguments
    with suppress(ValueError):
        arguments = call.args
    return {"type": "tool_call", "id": call.id, "name": call.name, "arguments": arguments}


def _json(value: object) -> str:
    return str(encodable(json.dumps(value, ensure_ascii=False, separators=(",", ":"))))
