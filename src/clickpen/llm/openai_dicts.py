"""Converts messages to and from Chat Completions dictionaries, refusing what it would lose."""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from clickpen.llm.messages import Assistant, Document, Image, Message, ToolCall, ToolResult, User


def to_dicts(messages: Iterable[Message]) -> Iterator[tuple[Message | None, dict[str, Any]]]:
    """Yield each message with its dictionary.

    A tool message carries only text, so the files in one reply's results follow the last of them.
    They lead the user's next message, or else have one of their own, which is yielded with None.
    """
    files: list[dict[str, Any]] = []
    for message in messages:
        entry = _to_dict(message)
        if isinstance(message, ToolResult):
            if message.attachments:
                label = f"The result of the tool call {message.call_id} has these files:"
                files += [{"type": "text", "text": label}, *map(_write_part, message.attachments)]
                entry["content"] = message.text or "The result is in the next user message."
        elif files:
            if isinstance(message, User):
                entry["content"] = files + _write_parts(message)
            else:
                yield None, {"role": "user", "content": files}
            files = []
        yield message, entry
    if files:
        yield None, {"role": "user", "content": files}


def _to_dict(message: Message) -> dict[str, Any]:
    match message:
        case User(text, ()):
            return {"role": "user", "content": text}
        case User():
            return {"role": "user", "content": _write_parts(message)}
        case Assistant(text, ()):
            return {"role": "assistant", "content": text}
        case Assistant(text, calls):
            written = [*map(_write_call, calls)]
            return {"role": "assistant", "content": text or None, "tool_calls": written}
        case ToolResult(call_id, text):
            return {"role": "tool", "tool_call_id": call_id, "content": text}


def url_of(attachment: Image | Document) -> str:
    """Return the attachment's URL, or its bytes as a data URL."""
    encoded = base64.b64encode(attachment.data).decode()
    return attachment.url or f"data:{attachment.media_type};base64,{encoded}"


def _write_parts(message: User) -> list[dict[str, Any]]:
    text = [{"type": "text", "text": message.text}] if message.text else []
    return [*text, *map(_write_part, message.attachments)]


def _write_part(attachment: Image | Document) -> dict[str, Any]:
    if isinstance(attachment, Image):
        return {"type": "image_url", "image_url": {"url": url_of(attachment)}}
    if attachment.url:
        raise ValueError("Chat Completions takes no document by URL: use Document.read(path)")
    file = {"filename": attachment.name or "document", "file_data": url_of(attachment)}
    return {"type": "file", "file": file}


def _write_call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def from_dicts(entries: Iterable[Any]) -> tuple[str | None, list[tuple[int, Message]]]:
    """Return the system prompt, and the other messages with their indexes in `entries`."""
    system: list[str] = []
    messages: list[tuple[int, Message]] = []
    for index, entry in enumerate(entries):
        entry = entry.model_dump() if hasattr(entry, "model_dump") else entry
        try:
            if not isinstance(entry, Mapping):
                raise ValueError(f"it is a {type(entry).__name__}, not a dictionary")
            if entry["role"] not in ("system", "developer"):
                messages.append((index, _from_dict(entry)))
            elif messages:
                why = "a chain's system prompt comes first: move it, or make it a user's"
                raise ValueError(why)
            else:
                system.append(_text(entry["content"]))
        except KeyError as error:
            raise ValueError(f"cannot read message {index}: it lacks {error}") from None
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot read message {index}: {error}") from None
    return "\n\n".join(system) or None, messages


def _from_dict(entry: Mapping[str, Any]) -> Message:
    match entry["role"], entry.get("content"):
        case "user", list(parts):
            attachments = tuple(_read_part(part) for part in parts if part["type"] != "text")
            return User(_text([part for part in parts if part["type"] == "text"]), attachments)
        case "user", _:
            return User(_text(entry["content"]))
        case "assistant", content:
            if entry.get("function_call") or entry.get("audio"):
                raise ValueError("a chain holds neither function_call nor audio")
            calls = tuple(map(_read_call, entry.get("tool_calls") or ()))
            return Assistant(_text(content or entry.get("refusal") or ""), calls)
        case "tool", _:
            return ToolResult(entry["tool_call_id"], _text(entry["content"]))
    raise ValueError(f"the role {entry['role']!r} is none of system, user, assistant and tool")


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"its content is a {type(content).__name__}, not text")
    for part in content:
        if part["type"] not in ("text", "refusal"):
            raise ValueError(f"only a user's message may have a part of type {part['type']!r}")
    return "\n".join(part[part["type"]] for part in content)


def _read_call(call: Any) -> ToolCall:
    call = call.model_dump() if hasattr(call, "model_dump") else call
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return ToolCall(call["id"], call["function"]["name"], text)


def _read_part(part: Mapping[str, Any]) -> Image | Document:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)}}:
            return Image(*_decode(url)) if url.startswith("data:") else Image(url=url)
        case {"type": "file", "file": {"file_data": str(url)} as file}:
            return Document(*_decode(url), file.get("filename") or "")
    raise ValueError(f"a chain holds text, image URLs and files' data, not this {part['type']!r}")


def _decode(url: str) -> tuple[bytes, str]:
    head, found, encoded = url.partition(";base64,")
    if not (found and head.startswith("data:")):
        raise ValueError("an attachment's data must begin like data:image/png;base64,")
    return base64.b64decode("".join(encoded.split()), validate=True), head.removeprefix("data:")
