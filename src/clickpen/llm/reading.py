"""Messages as text: for a person to read, for a prompt, and for counting."""

import re
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from clickpen.llm.messages import Assistant, Document, Message, ToolResult, User

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FRAMING = 4  # tokens that a chat template puts around a message
_ATTACHMENT = 1_500  # tokens for an image or PDF, whose real cost only the provider knows


def harmless(text: str) -> str:
    """Text that cannot move a terminal's cursor, retitle its window or reorder its line."""
    text = text.replace("\r\n", "\n")
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def transcript(system: str | None, messages: Iterable[Message], opening: str = "") -> str:
    """A line for each part. Further lines are indented, so no text can pass for a speaker."""
    lines = [("system", system)] if system else []
    for message in messages:
        match message:
            case User(text, attachments):
                shown = [
                    f"[{type(a).__name__.lower()} {a.name or a.url or a.media_type}]"
                    for a in attachments
                ]
                lines.append(("note" if message.note else "user", " ".join([text, *shown])))
            case Assistant(text, calls):
                lines += [("assistant", text)] if text or not calls else []
                lines += [("call", f"{call.name}({call.arguments})") for call in calls]
            case ToolResult(_, text, error):
                lines.append(("error" if error else "result", text))
    lines += [("assistant", f"{opening}...")] if opening else []
    return "\n".join(f"{who}: " + harmless(text).replace("\n", "\n    ") for who, text in lines)


def records(system: str | None, messages: Iterable[Message]) -> list[dict[str, Any]]:
    """As JSON for a program to show, with attachments only by name."""
    first = [{"role": "system", "text": system}] if system else []
    return [*first, *map(_record, messages)]


def _record(message: Message) -> dict[str, Any]:
    match message:
        case User(text, attachments, note):
            names = [each.name or each.url or each.media_type for each in attachments]
            return {"role": "user", "text": text, "note": note, "attachments": names}
        case Assistant(text, calls):
            return {"role": "assistant", "text": text, "calls": [asdict(call) for call in calls]}
        case ToolResult():
            return {"role": "tool", **asdict(message)}


def estimate(text: str) -> int:
    """A token for every three bytes, which is more than English prose takes."""
    return -(-len(text.encode(errors="replace")) // 3)


def tokens(message: Message, count: Callable[[str], int]) -> int:
    total = _FRAMING + count(message.text)
    if isinstance(message, Assistant):
        total += sum(_FRAMING + count(call.name + call.arguments) for call in message.calls)
    for each in message.attachments if isinstance(message, User) else ():
        is_text = isinstance(each, Document) and each.media_type.startswith("text/")
        total += count(each.data.decode(errors="replace")) if is_text else _ATTACHMENT
    return total


def fill(prompt: str, **values: object) -> str:
    """A prompt with its `{names}` filled in. A value that it does not name follows it, labelled."""
    text = re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), prompt)
    rest = (f"{n.capitalize()}: {v}" for n, v in values.items() if f"{{{n}}}" not in prompt)
    return "\n\n".join([text, *rest])
