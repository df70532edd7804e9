"""`ollama:NAME`: Ollama's Chat Completions, and what it would ignore there without a word."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import Reply
from clickpen.llm.model import OnText
from clickpen.llm.output import Schema
from clickpen.llm.providers.chat import CHAT, converse, function, response_format
from clickpen.llm.providers.history import Media
from clickpen.llm.providers.service import Served
from clickpen.llm.tools import Tool

_MEDIA = Media(images=("image/jpeg", "image/png", "image/webp"))
_ON_THE_SERVER = "start it with OLLAMA_CONTEXT_LENGTH, or set the parameter in a Modelfile"
_IGNORED = {
    "max_completion_tokens": "use max_tokens",
    "num_ctx": _ON_THE_SERVER,
    "num_predict": "use max_tokens",
    "options": _ON_THE_SERVER,
    "think": "use reasoning_effort",
    "tool_choice": "offer only the tools that it may call",
}


class Ollama(Served):
    service = replace(
        CHAT,
        prefix="ollama",
        key_variable="OLLAMA_API_KEY",
        url="https://ollama.com:443/v1",
        borrows_sdk=True,
        if_unreachable="start it with `ollama serve`, or set OLLAMA_HOST",
        if_not_found="run `ollama pull {model}`, or check the model's name",
    )

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, **settings)
        for option, advice in _IGNORED.items():
            if option in self._options:
                raise ModelError(f"Ollama would ignore the option {option!r}: {advice}")
        if self._base_url and not (parts := urlsplit(self._base_url)).path:
            self._base_url = parts._replace(path="/v1").geturl()

    def _default_url(self) -> str:
        return url_of_host(os.environ.get("OLLAMA_HOST", ""))

    async def _send(
        self,
        chain: Chain,
        tools: Sequence[Tool],
        schema: Schema | None,
        options: dict[str, Any],
        on_text: OnText,
    ) -> Reply:
        if schema:  # it becomes a grammar, which the model does not see
            chain = self._told(chain, schema, needed=True)
            options = response_format(schema.name, schema.json) | options
        described = [function(tool, plain=True) for tool in tools]
        return await converse(
            self._connect(), self.label, _MEDIA, chain, described, options, on_text
        )


def url_of_host(setting: str) -> str:
    """The base URL for a value of OLLAMA_HOST, any part of which may be left out."""
    setting = setting.strip().strip("\"'").strip()
    scheme, named, rest = ("https://" * (setting == "ollama.com") + setting).rpartition("://")
    port = {"http": "80", "https": "443"}.get(scheme, "11434")
    host, _, path = rest.partition("/")
    if host.count(":") == 1 or "]:" in host:
        host, _, port = host.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    with suppress(ValueError):
        if (address := ip_address(host)).is_unspecified:  # where it listens, not where it is
            host = "127.0.0.1" if address.version == 4 else "::1"
    if not (port.isdecimal() and 0 < int(port) < 65536) or scheme not in ("", "http", "https"):
        raise ModelError("OLLAMA_HOST is not valid: write it like 127.0.0.1:11434")
    root = f"{scheme if named else 'http'}://{f'[{host}]' if ':' in host else host}:{port}/{path}"
    return root.rstrip("/").removesuffix("/v1") + "/v1"
