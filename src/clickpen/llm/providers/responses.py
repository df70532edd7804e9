"""`openai:NAME`: what is sent to Responses. Nothing is stored there, so each request has it all."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from clickpen.llm.chain import Chain
from clickpen.llm.dicts import url_of
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import (
    Assistant,
    Document,
    Image,
    Message,
    Reply,
    ToolCall,
    ToolResult,
    User,
)
from clickpen.llm.model import OnText
from clickpen.llm.output import Schema
from clickpen.llm.providers import schemas
from clickpen.llm.providers.chat import CHAT, function
from clickpen.llm.providers.history import PICTURES, Fingerprint, Media, native_of, seal
from clickpen.llm.providers.manuscript import Manuscript, array, encoded
from clickpen.llm.providers.responses_reply import PROVIDER, ResponsesAssembly
from clickpen.llm.providers.service import Served, request_body
from clickpen.llm.tools import Tool

_MEDIA = Media(images=PICTURES, documents=None, by_url=(Image, Document))
_STATEFUL = ("background", "conversation", "previous_response_id")


class OpenAIResponses(Served):
    service = replace(
        CHAT,
        prefix="openai",
        path="/responses",
        reserved=("input", "instructions", "model", "stream", "tools", *_STATEFUL),
        if_not_found=f"{CHAT.if_not_found}; a server without Responses needs openai-chat:{{model}}",
    )

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: Schema | None, on_text: OnText
    ) -> Reply:
        if chain.opening:
            raise ModelError(
                f"{self.label} cannot continue a prefill: ask for the opening in words"
            )
        return await super().request(chain, tools, schema, on_text)

    async def _send(
        self,
        chain: Chain,
        tools: Sequence[Tool],
        schema: Schema | None,
        options: dict[str, Any],
        on_text: OnText,
    ) -> Reply:
        if schema:
            chain = self._told(chain, schema, needed=False)
            form = schemas.strict(schema.json, schemas.OPENAI)
            wanted = {"name": schema.name, "schema": form or schema.json, "strict": bool(form)}
            text = (options.get("text") or {}) | {"format": {"type": "json_schema", **wanted}}
            options = options | {"text": text}
        endpoint = self._connect()
        origin = str(Fingerprint(endpoint.host, self.name))  # who can decrypt its reasoning
        written, lacking = Manuscript.of(chain, _MEDIA, self.label, Fingerprint(), origin)
        for message in lacking:
            written.items += map(encoded, _items(message, origin))
        ours = {
            "model": self.name,
            "instructions": chain.system or None,
            "input": array(written.items),
            # Left unsaid, strict is on, and makes every optional parameter a required one.
            "tools": [
                {"type": "function", **function(t)["function"], "strict": False} for t in tools
            ],
            "store": False,
        }
        limit = options.get("max_output_tokens")
        assembly = ResponsesAssembly(written.taken, origin, limit, answer_only=bool(schema))
        reply = await endpoint.send(request_body(ours, options), assembly, on_text)
        return written.answered(chain, reply)


def _items(message: Message, origin: str) -> Iterator[dict[str, Any]]:
    match message:
        case User(text, attachments):
            said = [{"type": "input_text", "text": text}] if text else []
            yield {"type": "message", "role": "user", "content": [*said, *map(_part, attachments)]}
        case ToolResult(call_id, text):
            yield {"type": "function_call_output", "call_id": call_id, "output": text}
        case Assistant():
            yield from _replayed(message, origin)


def _replayed(message: Assistant, origin: str) -> Iterator[dict[str, Any]]:
    """A reply's items. Reasoning and the ids of the items after it go together or not at all."""
    kept = native_of(message, PROVIDER)
    if not kept or kept["seal"] != seal(message):
        phases = [item["phase"] for item in kept.get("items", ()) if "phase" in item]
        if message.text:
            yield _said(message.text, {"phase": phases[-1]} if phases else {})
        yield from map(_call, message.calls)
        return
    reasoned, calls = kept["origin"] == origin, iter(message.calls)
    for item in kept["items"]:
        if not reasoned:
            item.pop("id", None)
        if item["type"] == "function_call":
            yield item | _call(next(calls))
        elif item["type"] == "message":
            text = item.pop("text") if "text" in item else message.text[slice(*item.pop("span"))]
            yield _said(text, item)
        elif reasoned:
            yield item


def _said(text: str, marks: dict[str, Any]) -> dict[str, Any]:
    item = {"type": "message", "role": "assistant", "content": text} | marks
    if "id" not in item:
        return item
    part = {"type": "output_text", "text": text, "annotations": []}
    return item | {"content": [part], "status": "completed"}


def _call(call: ToolCall) -> dict[str, Any]:
    named = {"type": "function_call", "call_id": call.id, "name": call.name}
    return named | {"arguments": call.arguments}


def _part(attachment: Image | Document) -> dict[str, Any]:
    if isinstance(attachment, Image):
        return {"type": "input_image", "image_url": url_of(attachment), "detail": "auto"}
    if attachment.url:
        return {"type": "input_file", "file_url": attachment.url}
    name = attachment.name or "document"
    return {"type": "input_file", "filename": name, "file_data": url_of(attachment)}
