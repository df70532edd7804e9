"""The base class of models behind an HTTP API: it checks their settings and makes their endpoint.

The SDK is imported, and the environment is read, only when a request is made.
"""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Literal
from urllib.parse import urlsplit

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError, missing_extra
from clickpen.llm.messages import Reply
from clickpen.llm.model import Model, OnText, answered_by, request_settings
from clickpen.llm.output import Schema
from clickpen.llm.prices import Price
from clickpen.llm.providers.encoding import PrefillJoiner, with_note
from clickpen.llm.providers.parameter_names import with_legal_names, with_real_names
from clickpen.llm.providers.schemas import Json
from clickpen.llm.providers.settings import (
    ToolChoice,
    advise_raising,
    checked_options,
    portable_choice,
)
from clickpen.llm.tools import Tool

if TYPE_CHECKING:
    from clickpen.llm.providers.transport import Endpoint

SCHEMA_PROMPT = "Reply with nothing but JSON that fits this schema:\n{schema}"
"""The prompt that follows the chain when the server would not show the schema to the model."""

SCHEMA_PROMPT_WITH_TOOLS = (
    "Call tools as you need them. Your final reply is nothing but JSON that fits this schema:\n"
    "{schema}"
)
"""The same for a request with tools, where it ends the system prompt."""

MAX_CONNECTIONS = 1_000  # for each event loop and SDK, as in the SDKs' own clients

_ONLY_WITH_TOOLS = ("parallel_tool_calls", "tool_choice")


@dataclass(frozen=True)
class ServiceConfig:
    """A kind of server: how to reach it, and what to advise when that fails."""

    prefix: str
    sdk: Literal["openai", "anthropic"]
    path: str
    reserved: tuple[str, ...]  # No option may set these request fields.
    key_variable: str
    url_variable: str = ""
    url: str = ""  # The vendor's own URL, which needs a key.
    borrows_sdk: bool = False  # The SDK is another vendor's, so ignore its environment settings.
    headers: Mapping[str, str] = field(default_factory=dict)
    if_unreachable: str = "check that the server is running and the base URL is right"
    if_not_found: str = "check the model's name, and check the base URL, which usually ends in /v1"


class HttpModel(Model):
    """A model behind an HTTP API. `load_model` describes the arguments."""

    service: ClassVar[ServiceConfig]
    _length_option = "max_tokens"

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: object = None,
        prefill: bool | Mapping[str, Any] | None = None,
        schema_prompt: str | None = None,
        schema_with_tools: bool | None = None,
        max_concurrent: int | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        fallback: Model | None = None,
        price: Price | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            max_concurrent=max_concurrent,
            requests_per_minute=requests_per_minute,
            tokens_per_minute=tokens_per_minute,
            fallback=fallback,
            price=price,
        )
        self._max_in_flight = max_concurrent or MAX_CONNECTIONS
        if client is not None:
            self._check_client(client, alone=base_url is None and api_key is None)
        if not isinstance(prefill, bool | Mapping | None):
            raise ModelError("prefill says if the server can: give the words to chain.prefill()")
        if schema_prompt is not None and "{schema}" not in str(schema_prompt):
            raise ModelError("schema_prompt is text with {schema} where the schema goes")
        self.name = name
        self._base_url = None if base_url is None else checked_url(base_url)
        self._api_key, self._client = api_key, client
        self._prefill = self._supports_prefill() if prefill is None else prefill is not False
        prefill_options = prefill if isinstance(prefill, Mapping) else {}
        self._prefill_options = checked_options(prefill_options, self.service.reserved)
        self._schema_prompt, self._schema_with_tools = schema_prompt, schema_with_tools
        self._options = checked_options(options, self.service.reserved)
        self._cached_endpoint: tuple[tuple[str, str], Endpoint] | None = None

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        if chain.opening and not self._prefill:
            raise ModelError(
                f"{self.label} is not known to continue a prefill: ask for the opening in words, "
                "or load the model with prefill=True if its server does"
            )
        options = self._options | (self._prefill_options if chain.opening else {})
        if settings := request_settings():
            options |= self._settings_fields(settings, tools)
        is_claude = self.service.sdk == "anthropic" or "claude" in self.name
        tools, renames = with_legal_names(tools) if is_claude else (tools, {})
        if chain.opening:
            joiner = PrefillJoiner(chain, on_text)
            reply = await self._send(joiner.chain, [*tools], schema, options, joiner.relay)
            reply = joiner.trim(reply)
        else:
            reply = await self._send(chain, [*tools], schema, options, on_text)
        if renames:
            reply = with_real_names(reply, renames)
        return reply if reply.usage.models else answered_by(self.name, reply)

    def takes_schema_with_tools(self) -> bool:
        stated = self._schema_with_tools
        own = self._supports_schema_with_tools() if stated is None else stated
        return own and self._fallback_takes_schema_with_tools()

    def _settings_fields(self, settings: Mapping[str, Any], tools: Sequence[Tool]) -> Json:
        """Return one request's settings as fields in the provider's form."""
        fields = checked_options(settings, self.service.reserved)
        if choice := portable_choice(settings, tools):
            fields["tool_choice"] = self._tool_choice(choice)
        return fields

    def _tool_choice(self, choice: ToolChoice) -> object:
        raise NotImplementedError

    async def _send(
        self, chain: Chain, tools: list[Tool], schema: Schema | None, options: Json, on_text: OnText
    ) -> Reply:
        """Make the request in the provider's protocol. A prefill has no trailing whitespace."""
        raise NotImplementedError

    def _supports_prefill(self) -> bool:
        return False

    def _supports_schema_with_tools(self) -> bool:
        return True

    def _with_schema_prompt(
        self, chain: Chain, schema: Schema, tools: Sequence[Tool], *, needed: bool
    ) -> Chain:
        """Add the schema to the chain as text, if it is `needed` or `schema_prompt` was given."""
        if not (needed or self._schema_prompt):
            return chain
        prompt = self._schema_prompt or (SCHEMA_PROMPT_WITH_TOOLS if tools else SCHEMA_PROMPT)
        text = json.dumps(schema.json, ensure_ascii=False, separators=(",", ":"))
        note = prompt.replace("{schema}", text)
        if tools:  # A note at the end would move at each turn, and void caches and signed thinking.
            return chain.with_system(f"{chain.system}\n\n{note}" if chain.system else note)
        return with_note(chain, note)

    def _check_client(self, client: object, *, alone: bool) -> None:
        sdk, cls = self.service.sdk, type(client)
        if not any(base.__module__.partition(".")[0] == sdk for base in cls.__mro__):
            raise ModelError(
                f"{self.service.prefix}: takes an async client of the {sdk} package, "
                f"not {cls.__name__}"
            )
        if not inspect.iscoroutinefunction(getattr(client, "post", None)):
            raise ModelError(
                f"{cls.__name__} is not an async client: use the {sdk} package's Async... class"
            )
        if not alone:
            raise ModelError("a client has its own base URL and key: give them to it, not to both")

    def _default_url(self) -> str:
        return os.environ.get(self.service.url_variable) or self.service.url

    def _key(self) -> str:
        variable = self.service.key_variable
        return (os.environ.get(variable, "") if self._api_key is None else self._api_key).strip()

    def _rate_limit_key(self) -> Hashable:
        if self._client is None:
            return (self._base_url or self._default_url()).rstrip("/"), self._key(), self.name
        url, key = (getattr(self._client, name, None) for name in ("base_url", "api_key"))
        return str(url).rstrip("/"), key if isinstance(key, str) else None, self.name

    def _connect(self) -> Endpoint:
        service = self.service
        try:
            import_module(service.sdk)
            from clickpen.llm.providers.transport import Endpoint
        except ModuleNotFoundError as error:
            raise missing_extra(service.sdk, error) from None
        if self._client is not None:
            return Endpoint(service, client=self._client)

        url = self._base_url or checked_url(self._default_url())
        key = self._key()
        if not key and url == service.url:
            raise ModelError(
                f"{self.label} needs a key: set {service.key_variable}, "
                "or give the base URL of a server that needs none"
            )
        if not (key.isascii() and key.isprintable()):
            raise ModelError("the API key has a line break or a non-ASCII character: copy it again")
        cached = self._cached_endpoint
        if cached is None or cached[0] != (url, key):
            cached = self._cached_endpoint = (url, key), Endpoint(service, url, key)
        return cached[1]

    @property
    def label(self) -> str:
        """The name that `load_model` was given."""
        return f"{self.service.prefix}:{self.name}"

    def _model_label(self) -> str:
        return self.label

    def _length_advice(self) -> str:
        return advise_raising(self._length_option, self.label)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def request_body(*layers: Mapping[str, Any]) -> Json:
    """Merge fields into a streaming request; later layers win. Drop None and an empty `tools`."""
    body = {name: value for layer in layers for name, value in layer.items()} | {"stream": True}
    omitted = () if body.get("tools") else ("tools", *_ONLY_WITH_TOOLS)
    return {key: value for key, value in body.items() if value is not None and key not in omitted}


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(valid) and url.isprintable()


def checked_url(url: str) -> str:
    if not is_http_url(url):  # The error does not quote the URL, which may hold a password.
        raise ModelError("the base URL is not valid: write it like http://localhost:8000/v1")
    return url.rstrip("/")
