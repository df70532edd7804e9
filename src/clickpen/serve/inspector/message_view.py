"""A chain's messages and memory as the page shows them, as kept or as a provider sends them."""

import base64
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from fastapi import Response

from clickpen.flows.client import ClientTools
from clickpen.flows.doubts import NOT_RUN, RAN_WITH, status_of
from clickpen.flows.team import TeamMemory
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import Assistant, Document, Image, Message, ToolCall, ToolResult, User
from clickpen.llm.providers.encoding import IMAGE_TYPES, PDF, MediaSupport, normalize
from clickpen.serve.inspector.timeline import truncate
from clickpen.store.records import Json, is_a, tag_of, untagged, view
from clickpen.store.tags import class_name

MAX_MESSAGE = 100_000  # characters
MAX_PREVIEW = 10_000  # bytes of a text document, or characters of a value in memory
MAX_FILES = 100  # of one message

Entry = dict[str, Any]  # the JSON of one message

# An `img` element runs no script of an SVG, and fetches nothing that the SVG names.
_PICTURES = (*IMAGE_TYPES, "image/avif", "image/bmp", "image/svg+xml")
_ANY_MEDIA = MediaSupport(None, None, (Image, Document))
_DENIED = re.compile(f"{NOT_RUN}denied by ")
_NOT_SENT_BACK = re.compile(f"{NOT_RUN}(nobody approved it in time|the call .* before it started)")


@dataclass
class MessageView:
    """Writes messages as JSON. `files` collects the attachments, for the page to get by number."""

    summary_leads: Iterable[str]
    files: list[Image | Document] = field(default_factory=list)

    def entries(self, messages: Sequence[Message], open_calls: Iterable[ToolCall]) -> list[Entry]:
        """Return each message, with its calls' fates. `open_calls` are as they will run."""
        entries, calls = [], dict[str, Entry]()
        for message in messages:
            entries.append(entry := self.entry(message))
            if isinstance(message, Assistant):
                calls = {call["id"]: call for call in entry["calls"]}
            elif isinstance(message, ToolResult) and (call := calls.get(message.call_id)):
                entry["tool"] = call["name"]
                call |= {"fate": entry["fate"], "edited": _ran_with(message)}
        for open_call in open_calls:
            arguments = message_text(open_call.arguments)
            if (call := calls.get(open_call.id)) and call["arguments"] != arguments:
                call["edited"] = arguments
        return entries

    def entry(self, message: Message) -> Entry:
        body: Entry = {"text": message_text(message.text), "calls": [], "extras": [], "files": []}
        if not isinstance(message, Assistant):
            body["files"] = list(map(self._file, message.attachments[:MAX_FILES]))
            if (more := len(message.attachments) - MAX_FILES) > 0:
                body["extras"].append(f"and {more:,} more files")
        match message:
            case ToolResult(call_id, error=error):
                role = "error" if error else "result"
                return body | {"role": role, "id": call_id, "fate": _fate(message)}
            case User(text, note=True):
                return body | {"role": "summary" if self._is_summary(text) else "note"}
            case User():
                return body | {"role": "user"}
            case Assistant(_, calls, native):
                for call in calls:
                    arguments = message_text(call.arguments)
                    body["calls"].append({"id": call.id, "name": call.name, "arguments": arguments})
                if native:
                    body["extras"].append(f"blocks that only {native.provider} reads")
                return body | {"role": "assistant"}

    def as_sent(self, messages: Sequence[Message], entries: Sequence[Entry]) -> list[Entry]:
        """Return these entries after the encoding that all providers share."""
        sent: list[Entry] = []
        last: Message | None = None
        for message, entry in zip(messages, entries, strict=True):
            before = [last] if isinstance(last, User) and isinstance(message, User) else []
            if not (encoded := _encoded(before, message)):
                continue
            last, merged = encoded[-1], bool(before) and len(encoded) == 1
            entry = entry | {"text": message_text(last.text)}
            if isinstance(last, Assistant):
                entry["calls"] = [
                    shown | {"name": call.name, "arguments": message_text(call.arguments)}
                    for shown, call in zip(entry["calls"], last.calls, strict=True)
                ]
            else:  # A text document has moved into the text.
                types = {truncate(file.media_type) for file in last.attachments}
                entry["files"] = [file for file in entry["files"] if file["type"] in types]
            if merged:
                first = sent.pop()
                parts = [*first.get("parts", [first["role"]]), entry["role"]]
                entry |= {"role": "user", "parts": parts}
            sent.append(entry)
        return sent

    def _is_summary(self, text: str) -> bool:
        ends = (lead.partition("{summary}")[::2] for lead in self.summary_leads)
        return any((a or b) and text.startswith(a) and text.endswith(b) for a, b in ends)

    def _file(self, file: Image | Document) -> Entry:
        kind, encoded = "image" if isinstance(file, Image) else "document", _base64(file)
        body = {"kind": kind, "name": truncate(file.name), "type": truncate(file.media_type)}
        if file.url:
            return body | {"url": truncate(file.url, 2_000)}
        self.files.append(file)
        size = len(encoded) * 3 // 4 - encoded[-2:].count("=")
        shown: Entry = {"number": len(self.files) - 1, "size": size}
        shown["picture"] = file.media_type in _PICTURES
        if file.media_type.startswith(("text/", "application/json")):
            start = base64.b64decode(encoded[: MAX_PREVIEW // 3 * 4])
            shown["preview"] = start.decode("utf-8-sig", "replace") + "…" * (len(start) < size)
        return body | shown


def file_response(file: Image | Document) -> Response:
    """Return an attachment so that no browser runs it, even if a person opens its address."""
    headers = {"Content-Security-Policy": "default-src 'none'; sandbox"}
    if file.media_type not in IMAGE_TYPES:
        headers["Content-Disposition"] = "attachment"
    is_known = file.media_type in (*_PICTURES, *PDF)
    media_type = file.media_type if is_known else "application/octet-stream"
    return Response(base64.b64decode(_base64(file)), media_type=media_type, headers=headers)


def _base64(file: Image | Document) -> str:
    """A view leaves an attachment's `data` as the codec wrote it."""
    return str(untagged(file.data) or "")


def _encoded(before: Sequence[Message], message: Message) -> list[Message]:
    """Return what a provider makes of a message, and of the encoded message before it."""
    first: list[Message] = []
    if isinstance(message, ToolResult):
        first = [Assistant(calls=(ToolCall(message.call_id, ""),))]
    if not isinstance(message, Assistant) and message.attachments:
        message = replace(message, attachments=tuple(map(_loaded, message.attachments)))
    try:
        return normalize([*first, *before, message], _ANY_MEDIA, "")[len(first) :]
    except ModelError:  # No provider takes this document, so the request has failed.
        return [*before, message]


def _loaded(file: Image | Document) -> Image | Document:
    """Return a real attachment for a view. It has its own bytes only if it may be sent as text."""
    if isinstance(file, Image) or file.media_type in PDF:
        return replace(file, data=b"" if file.url else b"not read")
    return replace(file, data=base64.b64decode(_base64(file)))


def _fate(result: ToolResult) -> str:
    """Return how a call ended, unless it simply ran."""
    status = status_of(result)
    if status != "not_run":
        return {"done": "", "failed": "failed", "unknown": "outcome unknown"}[status]
    if _DENIED.search(result.text):
        return "denied"
    return "not run" if _NOT_SENT_BACK.search(result.text) else "sent back"


def _ran_with(result: ToolResult) -> str | None:
    if result.status is None and result.text.startswith(RAN_WITH):  # as 0.1.0 stored it
        return message_text(result.text.partition("]\n")[0].removeprefix(RAN_WITH))
    return result.ran_with and message_text(result.ran_with)


def message_text(text: str) -> str:
    if len(text) <= MAX_MESSAGE:
        return text
    return f"{text[:MAX_MESSAGE]}\n[the page shows {MAX_MESSAGE:,} of {len(text):,} characters]"


def memory_entry(node: Json) -> Entry:
    """Return a value of a chain's memory as a title and an outline."""
    if is_a(node, TeamMemory):
        teams = untagged(node)["holders"].items()
        lines = [f"{name} holds the conversation that {first} began" for first, name in teams]
        title = "Team"
    elif is_a(node, ClientTools):
        lines = [f"{spec.name}: {spec.description}" for spec in view(ClientTools, node).specs]
        title = "Tools that the front end runs"
    else:
        title = class_name(tag_of(node)) if isinstance(node, dict) else type(node).__name__
        lines = list(_outline(untagged(node)))
    return {"title": title, "text": truncate("\n".join(lines), MAX_PREVIEW)}


def _outline(value: Any) -> Iterator[str]:
    if not isinstance(value, dict | list) or not value:
        empty = value is None or value in ("", [], {})
        yield "(empty)" if empty else str(value)
        return
    named = isinstance(value, dict)
    items = value.items() if isinstance(value, dict) else (("", item) for item in value)
    for name, item in items:
        lines = list(_outline(item))
        if named and item and isinstance(item, dict | list):
            yield f"{name}:"
        else:
            yield f"{name}: {lines.pop(0)}" if named else f"• {lines.pop(0)}"
        yield from (f"  {line}" for line in lines)
