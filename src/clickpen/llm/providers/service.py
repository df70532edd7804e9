"""What every model behind a server shares: its settings, and the way from them to an endpoint.

The SDK is imported, and the environment read, when a request is made and not before.
"""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Literal
from urllib.parse import urlsplit

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError, missing_extra
from clickpen.llm.messages import Reply
from clickpen.llm.model import Model, OnText
from clickpen.llm.output import Schema
from clickpen.llm.providers.history import Seam, with_note
from clickpen.llm.tools import Tool

if TYPE_CHECKING:
    from clickpen.llm.providers.endpoint import Endpoint

SCHEMA_PROMPT = "Reply with nothing but JSON that fits this schema:\n{schema}"
"""Follows the chain when the server would not show the model a schema."""

_ONLY_WITH_TOOLS = ("parallel_tool_calls", "tool_choice")
_OF_A_CLIENT = ("default_headers", "extra_headers", "extra_query", "max_retries", "timeout")


@dataclass(frozen=True)
class Service:
    """A kind of server: how it is reached, and what to advise when that fails."""

    prefix: str
    sdk: Literal["openai", "anthropic"]
    path: str
    reserved: tuple[str, ...]  # the fields of a request that no option may set
    key_variable: str
    url_variable: str = ""
    url: str = ""  # the vendor's own, which needs a key
    borrows_sdk: bool = False  # so none of the SDK's settings in the environment are meant for it
    headers: Mapping[str, str] = field(default_factory=dict)
    if_unreachable: str = "check that the server is running and the base URL is right"
    if_not_found: str = "check the model's name, and check the base URL, which usually ends in /v1"


class Served(Model):
    """A model behind a server. `load_model` describes the arguments."""

    service: ClassVar[Service]

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: object = None,
        prefill: bool | Mapping[str, Any] | None = None,
        schema_prompt: str | None = None,
        max_concurrent: int | None = None,
        fallback: Model | None = None,
        **options: Any,
    ) -> None:
        super().__init__(max_concurrent=max_concurrent, fallback=fallback)
        if client is not None:
            self._check_client(client, alone=base_url is None and api_key is None)
        if not isinstance(prefill, bool | Mapping | None):
            raise ModelError("prefill says if the server can: give the words to chain.prefill()")
        if schema_prompt is not None and "{schema}" not in str(schema_prompt):
            raise ModelError("schema_prompt is text with {schema} where the schema goes")
        self.name = name
        self._base_url = None if base_url is None else checked_url(base_url)
        self._api_key, self._client = api_key, client
        self._prefill = self._known_to_continue() if prefill is None else prefill is not False
        self._prefill_options = checked_options(
            prefill if isinstance(prefill, Mapping) else {}, self.service.reserved
        )
        self._schema_prompt = schema_prompt
        self._options = checked_options(options, self.service.reserved)
        self._latest: tuple[tuple[str, str], Endpoint] | None = None

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        if chain.opening and not self._prefill:
            raise ModelError(
                f"{self.label} is not known to continue a prefill: ask for the opening in words, "
                "or load the model with prefill=True if its server does"
            )
        options = self._options | (self._prefill_options if chain.opening else {})
        seam = Seam(chain, on_text)
        return seam.closed(await self._send(seam.chain, tools, schema, options, seam.relay))

    async def _send(
        self,
        chain: Chain,
        tools: Sequence[Tool],
        schema: Schema | None,
        options: dict[str, Any],
        on_text: OnText,
    ) -> Reply:
        """Speak the protocol. The chain's opening, if any, ends in no whitespace."""
        raise NotImplementedError

    def _known_to_continue(self) -> bool:
        return False

    def _told(self, chain: Chain, schema: Schema, *, needed: bool) -> Chain:
        """The chain, and the schema in words if that is needed or was asked for."""
        if not (needed or self._schema_prompt):
            return chain
        written = json.dumps(schema.json, ensure_ascii=False, separators=(",", ":"))
        return with_note(chain, (self._schema_prompt or SCHEMA_PROMPT).replace("{schema}", written))

    def _check_client(self, client: object, *, alone: bool) -> None:
        sdk, kind = self.service.sdk, type(client)
        if not any(base.__module__.partition(".")[0] == sdk for base in kind.__mro__):
            raise ModelError(
                f"{self.service.prefix}: takes an async client of the {sdk} package, "
                f"not {kind.__name__}"
            )
        if not inspect.iscoroutinefunction(getattr(client, "post", None)):
            raise ModelError(
                f"{kind.__name__} is not an async client: use the {sdk} package's Async... class"
            )
        if not alone:
            raise ModelError("a client has its own base URL and key: give them to it, not to both")

    def _default_url(self) -> str:
        return os.environ.get(self.service.url_variable) or self.service.url

    def _connect(self) -> Endpoint:
        service = self.service
        try:
            import_module(service.sdk)
            from clickpen.llm.providers.endpoint import Endpoint
        except ModuleNotFoundError as error:
            raise missing_extra(service.sdk, error) from None
        if self._client is not None:
            return Endpoint(service, client=self._client)

        url = self._base_url or checked_url(self._default_url())
        key = os.environ.get(service.key_variable, "") if self._api_key is None else self._api_key
        key = key.strip()
        if not key and url == service.url:
            raise ModelError(
                f"{self.label} needs a key: set {service.key_variable}, "
                "or give the base URL of a server that needs none"
            )
        if not (key.isascii() and key.isprintable()):
            raise ModelError("the API key has a line break or a non-ASCII character: copy it again")
        latest = self._latest
        if latest is None or latest[0] != (url, key):
            latest = self._latest = (url, key), Endpoint(service, url, key)
        return latest[1]

    @property
    def label(self) -> str:
        """The name that `load_model` was given."""
        return f"{self.service.prefix}:{self.name}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


def checked_options(options: Mapping[str, Any], reserved: Collection[str]) -> dict[str, Any]:
    """A copy of a model's options, which must be JSON and leave our own fields alone."""
    for name, value in options.items():
        if name in reserved:
            raise ModelError(f"{name!r} cannot be an option of a model: clickpen decides it")
        if name in _OF_A_CLIENT:
            raise ModelError(f"{name!r} is no field of a request: set it on your own client=")
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise ModelError(f"the option {name!r} goes into a request, so must be JSON") from None
    return dict(options)


def request_body(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """A streamed request, whose later layers win. Unset fields, and an empty `tools`, stay out."""
    body = {name: value for layer in layers for name, value in layer.items()} | {"stream": True}
    unsent = () if body.get("tools") else ("tools", *_ONLY_WITH_TOOLS)
    return {name: value for name, value in body.items() if value is not None and name not in unsent}


def is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        return False
    return bool(valid) and url.isprintable()


def checked_url(url: str) -> str:
    if not is_http_url(url):  # not quoted, because it may hold a password
        raise ModelError("the base URL is not valid: write it like http://localhost:8000/v1")
    return url.rstrip("/")
