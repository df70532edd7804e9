"""`openai-chat:NAME`: what is sent to Chat Completions, at OpenAI or any compatible server."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from clickpen.llm import dicts
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, Image, Reply
from clickpen.llm.model import OnText
from clickpen.llm.output import Schema
from clickpen.llm.providers import schemas
from clickpen.llm.providers.chat_reply import PROVIDER, ChatAssembly
from clickpen.llm.providers.history import PDF, Fingerprint, Media, native_of
from clickpen.llm.providers.manuscript import Manuscript, array, encoded
from clickpen.llm.providers.service import Served, Service, request_body
from clickpen.llm.tools import Tool

if TYPE_CHECKING:
    from clickpen.llm.providers.endpoint import Endpoint

CHAT = Service(
    "openai-chat",
    sdk="openai",
    path="/chat/completions",
    reserved=("messages", "model", "n", "stream", "tools"),
    key_variable="OPENAI_API_KEY",
    url_variable="OPENAI_BASE_URL",
    url="https://api.openai.com/v1",
)

# Told by the model's name, which stays the same behind a gateway.
_GEMINI = re.compile(r"(?:models/|google/)?gemini-")
_DEEPSEEK = re.compile(r"deepseek-(?!r1)[^:]*$")  # as DeepSeek's own service names them
_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAIChat(Served):
    service = CHAT
    _media = Media(images=None, documents=PDF, by_url=(Image,))

    async def _send(
        self,
        chain: Chain,
        tools: Sequence[Tool],
        schema: Schema | None,
        options: dict[str, Any],
        on_text: OnText,
    ) -> Reply:
        if schema:
            if _DEEPSEEK.match(self.name):  # it has no json_schema
                options = {"response_format": {"type": "json_object"}} | options
            chain = self._told(chain, schema, needed="response_format" in options)
            form = schemas.strict(schema.json, schemas.OPENAI)
            options = response_format(schema.name, form or schema.json, bool(form)) | options
        described = [function(tool, plain=bool(_GEMINI.match(self.name))) for tool in tools]
        return await converse(
            self._connect(), self.label, self._media, chain, described, options, on_text
        )


def response_format(name: str, schema: schemas.Json, strict: bool = False) -> dict[str, Any]:
    """The option that asks for a reply in this schema."""
    form = {"name": name, "schema": schema, "strict": strict}
    return {"response_format": {"type": "json_schema", "json_schema": form}}


def function(tool: Tool, *, plain: bool = False) -> dict[str, Any]:
    """A tool's definition. It is not strict, so its defaults and mappings keep their meaning."""
    parameters = schemas.inlined(tool.parameters) if plain else tool.parameters
    described = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": described}


async def converse(
    endpoint: Endpoint,
    label: str,
    media: Media,
    chain: Chain,
    tools: Sequence[dict[str, Any]],
    options: Mapping[str, Any],
    on_text: OnText,
) -> Reply:
    """One request. `label` is the model's name with its prefix."""
    name = label.partition(":")[2]
    origin = str(Fingerprint(endpoint.host, name))

    def own(message: Assistant) -> dict[str, Any]:
        kept = native_of(message, PROVIDER)
        return kept if kept.get("origin") == origin else {}

    start = Fingerprint(chain.system or "", sorted(tools, key=lambda t: t["function"]["name"]))
    written, lacking = Manuscript.of(chain, media, label, start, origin, own)
    for message in lacking:
        entry = dicts.write(message)
        if isinstance(message, Assistant):
            _restore(entry, message, own(message), str(written.before))
            _stand_in(entry, name)
        written.before.add(entry)
        written.items.append(encoded(entry))
    system = [encoded({"role": "system", "content": chain.system})] if chain.system else []
    opening = [encoded({"role": "assistant", "content": chain.opening})] if chain.opening else []
    ours = {"model": name, "messages": array(system + written.items + opening), "tools": tools}
    body = request_body(ours, {"stream_options": {"include_usage": True}}, options)
    assembly = ChatAssembly(written.taken, origin, str(written.before))
    return written.answered(chain, await endpoint.send(body, assembly, on_text))


def _restore(entry: dict[str, Any], message: Assistant, kept: dict[str, Any], before: str) -> None:
    """Give a server back the reasoning and signatures that it sent with this message."""
    entry |= kept.get("returned", {})
    if details := entry.pop("reasoning_details", None):
        entry.pop("reasoning", None)  # a copy of their text
        if kept["before"] != before:  # Claude's signatures cover all that precedes them
            details = [d for d in details if not str(d.get("format")).startswith("anthropic")]
        entry |= {"reasoning_details": details} if details else {}
    for call, written in zip(message.calls, entry.get("tool_calls", ()), strict=True):
        written |= kept.get("calls", {}).get(call.id, {})


def _stand_in(entry: dict[str, Any], name: str) -> None:
    """Some servers refuse calls without their own reasoning, so others' calls get a stand-in."""
    if "tool_calls" in entry and _DEEPSEEK.match(name):
        entry.setdefault("reasoning_content", "")
    if "tool_calls" in entry and _GEMINI.match(name) and "reasoning_details" not in entry:
        entry["tool_calls"][0].setdefault("extra_content", _UNSIGNED)
