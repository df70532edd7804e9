"""A model behind Chat Completions, at OpenAI or any compatible server: what is sent to it.

The SDK is imported, and the environment read, when a request is made and not before.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import Assistant, Message, Reply, ToolCall, ToolResult, User
from clickpen.llm.model import Model, OnText
from clickpen.llm.output import Schema
from clickpen.llm.tools import Tool

if TYPE_CHECKING:
    from clickpen.llm.openai_endpoint import Endpoint

_OPENAI = "https://api.openai.com/v1"
_OURS = ("messages", "model", "n", "stream", "tools")
_ONLY_WITH_TOOLS = ("parallel_tool_calls", "tool_choice")


class OpenAIChat(Model):
    """`openai-chat:NAME`. `options` are more fields for each request; `None` removes a field."""

    def __init__(
        self, name: str, *, base_url: str | None = None, api_key: str | None = None, **options: Any
    ) -> None:
        self.name = name
        self._base_url = None if base_url is None else _checked_url(base_url)
        self._api_key = api_key
        self._options = checked_options(options)
        self._endpoint: Endpoint | None = None

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        body = request_body(self.name, chain, tools, self._options)
        return await self._connect().send(body, call_ids(chain), on_text)

    def _connect(self) -> Endpoint:
        try:
            from clickpen.llm.openai_endpoint import Endpoint
        except ModuleNotFoundError as error:
            raise missing_extra("openai", error) from None

        url = self._base_url or _checked_url(os.environ.get("OPENAI_BASE_URL") or _OPENAI)
        key = os.environ.get("OPENAI_API_KEY", "") if self._api_key is None else self._api_key
        key = key.strip()
        if not key and url == _OPENAI:
            raise ModelError(
                f"openai-chat:{self.name} needs a key: set OPENAI_API_KEY, "
                "or give the base URL of a server that needs none"
            )
        if not (key.isascii() and key.isprintable()):
            raise ModelError("the API key has a line break or a non-ASCII character: copy it again")
        if self._endpoint is None or not self._endpoint.is_for(url, key):
            self._endpoint = Endpoint(url, key)
        return self._endpoint

    def __repr__(self) -> str:
        return f"OpenAIChat({self.name!r})"


def missing_extra(extra: str, error: ModuleNotFoundError) -> ModelError:
    """The error for a model whose extra is not installed."""
    return ModelError(
        f"this model needs the {extra!r} extra ({error.name} is not installed): "
        f'run pip install ".[{extra}]" in your clone of clickpen'
    )


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a model's options, which must be JSON and leave our own fields alone."""
    for name, value in options.items():
        if name in _OURS:
            raise ModelError(f"{name!r} cannot be an option of a model: clickpen decides it")
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise ModelError(f"the option {name!r} goes into a request, so must be JSON") from None
    return dict(options)


def request_body(
    model: str, chain: Chain, tools: Sequence[Tool], options: Mapping[str, Any]
) -> dict[str, Any]:
    """A streamed request for the chain's next message."""
    system = [{"role": "system", "content": chain.system}] if chain.system else []
    body = {
        "model": model,
        "messages": [*system, *map(_message, chain)],
        "tools": [_tool(tool) for tool in tools] or None,  # some servers refuse an empty list
        "stream": True,
        "stream_options": {"include_usage": True},
        **options,
    }
    unsent = () if tools else _ONLY_WITH_TOOLS
    return {name: value for name, value in body.items() if value is not None and name not in unsent}


def call_ids(chain: Chain) -> set[str]:
    """The ids that the chain's calls have taken."""
    return {message.call_id for message in chain if isinstance(message, ToolResult)}


def replayed_arguments(call: ToolCall) -> str:
    """The call's arguments if they are a JSON object, else `{}`.

    llama.cpp parses the arguments of earlier calls, and would fail every later request.
    """
    try:
        valid = isinstance(_STRICT.decode(call.arguments), dict)
    except (ValueError, RecursionError):
        valid = False
    return call.arguments if valid else "{}"


_STRICT = json.JSONDecoder(parse_constant=int)  # int raises on NaN and Infinity, which are not JSON


def _message(message: Message) -> dict[str, Any]:
    match message:
        case User(text):
            return {"role": "user", "content": text}
        case ToolResult(call_id, text):
            return {"role": "tool", "tool_call_id": call_id, "content": text}
        case Assistant(text, calls):
            if not calls:
                return {"role": "assistant", "content": text}
            return {
                "role": "assistant",
                "content": text or None,
                "tool_calls": [*map(_call, calls)],
            }


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": replayed_arguments(call)}
    return {"id": call.id, "type": "function", "function": function}


def _tool(tool: Tool) -> dict[str, Any]:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid or not url.isprintable():  # not quoted, because it may hold a password
        raise ModelError("the base URL is not valid: write it like http://localhost:8000/v1")
    return url.rstrip("/")
