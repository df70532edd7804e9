"""`ollama:NAME`: Ollama's Chat Completions. Options that Ollama silently ignores are refused."""

import os
from collections.abc import Collection, Mapping, Sequence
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
from clickpen.llm.providers.encoding import MediaSupport
from clickpen.llm.providers.openai_chat import CHAT, OpenAIChat, response_format
from clickpen.llm.providers.schemas import Json
from clickpen.llm.providers.settings import ToolChoice, cannot_force
from clickpen.llm.tools import Tool

_SERVER_SETTING = "start it with OLLAMA_CONTEXT_LENGTH, or set the parameter in a Modelfile"
_IGNORED_OPTIONS = {
    "max_completion_tokens": "use max_tokens",
    "num_ctx": _SERVER_SETTING,
    "num_predict": "use max_tokens",
    "options": _SERVER_SETTING,
    "think": "use reasoning_effort",
    "tool_choice": "offer only the tools that it may call",
}


class Ollama(OpenAIChat):
    service = replace(
        CHAT,
        prefix="ollama",
        key_variable="OLLAMA_API_KEY",
        url="https://ollama.com:443/v1",
        borrows_sdk=True,
        if_unreachable="start it with `ollama serve`, or set OLLAMA_HOST",
        if_not_found="run `ollama pull {model}`, or check the model's name",
    )
    _media = MediaSupport(images=("image/jpeg", "image/png", "image/webp"))

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, **settings)
        _refuse_ignored(self._options)
        if self._base_url and not (parts := urlsplit(self._base_url)).path:
            self._base_url = parts._replace(path="/v1").geturl()

    async def _send(
        self, chain: Chain, tools: list[Tool], schema: Schema | None, options: Json, on_text: OnText
    ) -> Reply:
        offered = [] if options.pop("tool_choice", None) == "none" else tools
        return await super()._send(chain, offered, schema, options, on_text)

    def _settings_fields(self, settings: Mapping[str, Any], tools: Sequence[Tool]) -> Json:
        fields = super()._settings_fields(settings, tools)
        harmless = (None, "auto", "none")
        _refuse_ignored(
            fields.keys() - {"tool_choice"} if fields.get("tool_choice") in harmless else fields
        )
        return fields

    def _tool_choice(self, choice: ToolChoice) -> object:
        if choice not in ("auto", "none"):
            raise cannot_force(self.label)
        return choice

    def _at_openai(self) -> bool:
        return False

    def _default_url(self) -> str:
        return url_of_host(os.environ.get("OLLAMA_HOST", ""))

    def _ask_for_schema(
        self, chain: Chain, schema: Schema, tools: list[Tool], options: Json
    ) -> tuple[Chain, Json]:
        # Ollama turns the schema into a grammar, which the model does not see.
        chain = self._with_schema_prompt(chain, schema, tools, needed=True)
        return chain, response_format(schema) | options

    def _ignores_refs(self) -> bool:
        return True


def _refuse_ignored(options: Collection[str]) -> None:
    for option, advice in _IGNORED_OPTIONS.items():
        if option in options:
            raise ModelError(f"Ollama would ignore the option {option!r}: {advice}")


def url_of_host(setting: str) -> str:
    """Return the base URL for a value of OLLAMA_HOST, any part of which may be left out."""
    setting = setting.strip().strip("\"'").strip()
    if setting == "ollama.com":
        setting = "https://ollama.com"
    scheme, _, rest = setting.rpartition("://")
    port = {"http": "80", "https": "443"}.get(scheme, "11434")
    host, _, path = rest.partition("/")
    if host.count(":") == 1 or "]:" in host:
        host, _, port = host.rpartition(":")
    host = host.strip("[]") or "127.0.0.1"
    with suppress(ValueError):
        if (address := ip_address(host)).is_unspecified:  # It is only an address to listen on.
            host = "127.0.0.1" if address.version == 4 else "::1"
    if not (port.isdecimal() and 0 < int(port) < 65536) or scheme not in ("", "http", "https"):
        raise ModelError("OLLAMA_HOST is not valid: write it like 127.0.0.1:11434")
    if ":" in host:
        host = f"[{host}]"
    root = f"{scheme if '://' in setting else 'http'}://{host}:{port}/{path}"
    return root.rstrip("/").removesuffix("/v1") + "/v1"
