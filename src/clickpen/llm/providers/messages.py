"""`anthropic:NAME`: what is sent to Messages.

A thinking block's signature covers the system prompt, the tools and all that precedes it. So each
reply keeps a fingerprint of those as they were sent, and its thinking goes back only while that
still matches. Leaving one out changes what precedes the later ones, which therefore stay out too,
while thinking that was written after the change stays in.
"""

import base64
import json
import re
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, TypeAlias

from clickpen.llm.chain import Chain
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
from clickpen.llm.providers.history import (
    EMPTY,
    PDF,
    PICTURES,
    Fingerprint,
    Media,
    native_of,
    replayed_name,
    seal,
)
from clickpen.llm.providers.manuscript import Manuscript, array, encoded
from clickpen.llm.providers.messages_reply import PROVIDER, THINKING, MessagesAssembly
from clickpen.llm.providers.service import Served, Service, request_body
from clickpen.llm.tools import Tool

Block: TypeAlias = dict[str, Any]

MAX_PAUSES = 10
"""How often one reply may be paused by the server and resumed."""

_MEDIA = Media(images=PICTURES, documents=PDF, by_url=(Image, Document))
_DEFAULTS: dict[str, Any] = {"max_tokens": 16384, "cache_control": {"type": "ephemeral"}}
_BEFORE_4_6 = re.compile(r"claude-(?:3|[a-z]+-4(?![-.](?:[6-9]|\d\d)(?!\d)))")


class Anthropic(Served):
    service = Service(
        "anthropic",
        sdk="anthropic",
        path="/v1/messages",
        reserved=("messages", "model", "stream", "system", "tools"),
        key_variable="ANTHROPIC_API_KEY",
        url_variable="ANTHROPIC_BASE_URL",
        url="https://api.anthropic.com",
        if_not_found="check the model's name, and check the base URL, which has no /v1 at its end",
    )

    def _known_to_continue(self) -> bool:
        return bool(_BEFORE_4_6.search(self.name))

    async def _send(
        self,
        chain: Chain,
        tools: Sequence[Tool],
        schema: Schema | None,
        options: dict[str, Any],
        on_text: OnText,
    ) -> Reply:
        options = _DEFAULTS | options
        if schema:
            form = schemas.strict(schema.json, schemas.ANTHROPIC)
            chain = self._told(chain, schema, needed=form is None)
            if form:
                wanted = {"format": {"type": "json_schema", "schema": form}}
                options["output_config"] = (options.get("output_config") or {}) | wanted
        described = [*map(_tool, tools)]
        if not tools:  # some platforms refuse earlier calls unless tools are defined
            called = {replayed_name(c) for m in chain if isinstance(m, Assistant) for c in m.calls}
            described = [{"name": n, "input_schema": {"type": "object"}} for n in sorted(called)]
            options["tool_choice"] = {"type": "none"}

        system = _text(chain.system or "")
        signer = "claude" if "claude" in self.name else self.name  # Claudes take each other's
        start = Fingerprint(signer, system, sorted(described, key=lambda tool: tool["name"]))
        written, lacking = Manuscript.of(chain, _MEDIA, self.label, start)
        if not (written.items or isinstance(lacking[0], User)):
            lacking.insert(0, User(EMPTY))
        written.items += map(encoded, _turns(lacking, written.before))
        turns = written.items.copy()
        # Marks on blocks, since Bedrock and Vertex have refused the request's own cache_control.
        # The user's last turn but one is where the previous request ended, and wrote its entry.
        if mark := options.pop("cache_control"):
            asked = {place: json.loads(turns[place]) for place in range(0, len(turns), 2)[-2:]}
            for blocks in filter(
                None, [system or described, *(t["content"] for t in asked.values())]
            ):
                blocks[-1] = blocks[-1] | {"cache_control": mark}
            for place, turn in asked.items():
                turns[place] = encoded(turn)

        endpoint, opening = self._connect(), _text(chain.opening)
        # Thinking that follows a prefill could not be put back where it was.
        assembly = MessagesAssembly(written.taken, None if opening else str(written.before))
        for _ in range(MAX_PAUSES + 1):
            begun = [*opening, *assembly.resumed()]
            messages = (
                [*turns, encoded({"role": "assistant", "content": begun})] if begun else turns
            )
            ours = {"model": self.name, "system": system or None, "messages": array(messages)}
            body = request_body(ours, {"tools": described}, options)
            reply = await endpoint.send(body, assembly, on_text)
            if not assembly.paused:
                return written.answered(chain, reply)
        raise ModelError(f"{self.label} paused one reply over {MAX_PAUSES} times: ask for less")


def _turns(history: Sequence[Message], before: Fingerprint) -> list[dict[str, Any]]:
    """The messages as turns of alternating roles. Adds them to `before`."""
    turns: list[dict[str, Any]] = []
    for message in history:
        match message:
            case User(text, attachments):
                role, blocks = "user", [*map(_attachment, attachments), *_text(text)]
            case ToolResult():
                role, blocks = "user", [_result(message)]
            case Assistant():
                role, blocks = "assistant", _replayed(message, str(before))
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
            before.add(role)
        turns[-1]["content"] += blocks
        before.add(*blocks)
    return turns


def _replayed(message: Assistant, before: str) -> list[Block]:
    kept = native_of(message, PROVIDER)
    layout = kept["blocks"] if kept and kept["before"] == before else []
    if not layout or kept["seal"] != seal(message):
        # Thinking that came first does not depend on the text and calls that were changed.
        thinking = takewhile(lambda block: block["type"] in THINKING, layout)
        return [*thinking, *_text(message.text), *map(_call, message.calls)]
    blocks, calls = [], iter(message.calls)
    for block in layout:
        if block["type"] == "text":
            said = _text(message.text[slice(*block.pop("span"))])
            blocks += [block | each for each in said]
        else:
            blocks.append(block | _call(next(calls)) if block["type"] == "tool_use" else block)
    while blocks[-1]["type"] in THINKING:  # a turn may not end in it
        blocks.pop()
    return blocks


def _text(text: str) -> list[Block]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _call(call: ToolCall) -> Block:
    arguments = json.loads(call.arguments)
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _result(result: ToolResult) -> Block:
    block: Block = {"type": "tool_result", "tool_use_id": result.call_id}
    if result.text.strip():
        block["content"] = result.text
    return {"content": EMPTY} | block | {"is_error": True} if result.error else block


def _attachment(attachment: Image | Document) -> Block:
    source = {"type": "url", "url": attachment.url}
    if attachment.data:
        data = base64.b64encode(attachment.data).decode()
        source = {"type": "base64", "media_type": attachment.media_type, "data": data}
    if isinstance(attachment, Image):
        return {"type": "image", "source": source}
    title = {"title": attachment.name} if attachment.name else {}
    return {"type": "document", "source": source, **title}


def _tool(tool: Tool) -> Block:
    """Not strict, so that no limit on strict schemas applies and none needs rewriting."""
    described = {"description": tool.description} if tool.description else {}
    return {"name": tool.name, **described, "input_schema": tool.parameters}
