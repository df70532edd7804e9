"""Messages as text: transcripts, terminal escaping, token estimates and prompt templates."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from clickpen.llm.messages import Assistant, Document, Image, Message, ToolResult, User

_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
_FRAMING_TOKENS = 4  # A chat template puts about this many around a message.
_ATTACHMENT_TOKENS = 1_500  # Only the provider knows the real cost of an image or PDF.


def escape_controls(text: str) -> str:
    """Escape characters that can move a terminal's cursor, retitle its window or reorder a line."""
    text = text.replace("\r\n", "\n")
    return re.sub(_CONTROL, lambda match: match[0].encode("unicode_escape").decode(), text)


def transcript(system: str | None, messages: Iterable[Message], opening: str = "") -> str:
    """Return `role: text` lines. Continuation lines are indented, so no text can forge a role."""
    lines = [("system", system)] if system else []
    for message in messages:
        match message:
            case User(text, attachments):
                lines.append(("note" if message.note else "user", with_labels(text, attachments)))
            case Assistant(text, calls):
                if text or not calls:
                    lines.append(("assistant", text))
                lines += [("call", f"{call.name}({call.arguments})") for call in calls]
            case ToolResult(_, text, error, attachments):
                lines.append(("error" if error else "result", with_labels(text, attachments)))
    if opening:
        lines.append(("assistant", f"{opening}..."))
    return "\n".join(
        f"{role}: " + escape_controls(text).replace("\n", "\n    ") for role, text in lines
    )


def to_records(system: str | None, messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Return the messages as JSON for display. Attachments appear by name only."""
    first = [{"role": "system", "text": system}] if system else []
    return [*first, *map(_record, messages)]


def _record(message: Message) -> dict[str, Any]:
    match message:
        case User(text, attachments, note):
            names = list(map(_label, attachments))
            return {"role": "user", "text": text, "note": note, "attachments": names}
        case Assistant(text, calls):
            return {"role": "assistant", "text": text, "calls": [asdict(call) for call in calls]}
        case ToolResult(call_id, text, error, attachments):
            record = {"role": "tool", "call_id": call_id, "text": text, "error": error}
            return record | ({"attachments": list(map(_label, attachments))} if attachments else {})


def with_labels(text: str, attachments: Iterable[Image | Document]) -> str:
    return " ".join(
        [text, *(name for name in map(attachment_label, attachments) if name not in text)]
    )


def attachment_label(attachment: Image | Document) -> str:
    return f"[{type(attachment).__name__.lower()} {_label(attachment)}]"


def unshown_label(what: str, size: int) -> str:
    return f"[{what}, {size:,} bytes: not shown, as it is not text]"


def _label(attachment: Image | Document) -> str:
    return attachment.name or attachment.url or attachment.media_type


def estimate_tokens(text: str) -> int:
    """Estimate one token for every three bytes, which is more than English prose takes."""
    return -(-len(text.encode(errors="replace")) // 3)


def message_tokens(message: Message, count: Callable[[str], int]) -> int:
    total = _FRAMING_TOKENS + count(message.text)
    if isinstance(message, Assistant):
        total += sum(_FRAMING_TOKENS + count(call.name + call.arguments) for call in message.calls)
    for item in () if isinstance(message, Assistant) else message.attachments:
        is_text = isinstance(item, Document) and item.media_type.startswith("text/")
        if is_text:
            total += count(item.data.decode(json.detect_encoding(item.data), errors="replace"))
        else:
            total += _ATTACHMENT_TOKENS
    return total


def fill_prompt(prompt: str, **values: object) -> str:
    """Fill in a prompt's `{names}`. A value that the prompt does not name is appended, labelled."""
    text = re.sub(r"\{(\w+)\}", lambda match: str(values.get(match[1], match[0])), prompt)
    rest = (f"{n.capitalize()}: {v}" for n, v in values.items() if f"{{{n}}}" not in prompt)
    return "\n\n".join([text, *rest])
