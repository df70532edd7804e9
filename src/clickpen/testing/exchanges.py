"""Requests and replies as a recording holds them.

A request is compared in this form and is never built again, so an attachment is only a digest. In
the file, text of several lines is a list of them, and a request that continues an earlier one has
only what is new. So a changed prompt changes one line.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable
from dataclasses import asdict
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal, Required, TypeAlias

from typing_extensions import TypedDict

from clickpen.llm import errors
from clickpen.llm.errors import ModelError, ModelUnavailable
from clickpen.llm.messages import (
    Assistant,
    Document,
    Image,
    Message,
    Native,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    User,
)
from clickpen.testing import files
from clickpen.testing.interception import Asking

Text: TypeAlias = str | list[str]
Hide: TypeAlias = Callable[[str], str]

_ERRORS = ("ModelUnavailable", "ChainTooLong", "ModelRefused", "ModelError")  # the base is last
_SETTINGS: dict[str, Any] = {"model": "", "system": "", "tools": [], "schema": None, "opening": ""}


class _Call(TypedDict):
    id: str
    name: str
    arguments: str


class _Native(TypedDict):
    provider: str
    json: str


class _Said(TypedDict, total=False):
    assistant: Required[Text]
    calls: list[_Call]
    native: _Native


class _Usage(TypedDict, total=False):
    requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int


class _Error(TypedDict, total=False):
    type: Required[Literal["ModelUnavailable", "ChainTooLong", "ModelRefused", "ModelError"]]
    message: Required[str]
    retry_after: float


class Exchange(TypedDict, total=False):
    """With neither `reply` nor `error`, the request was cancelled."""

    request: Required[dict[str, Any]]
    reply: _Said
    finish: Literal["stop", "length", "refusal"]
    usage: _Usage
    error: _Error
    streamed: Text  # if that is not the reply's text
    pieces: str  # the length of each
    seconds: float


class _File(TypedDict):
    exchanges: list[Exchange]


def request_of(asking: Asking, hide: Hide) -> dict[str, Any]:
    chain, schema = asking.chain, asking.schema
    tools = [
        {"name": t.name, "description": _lines(t.description or ""), "parameters": t.parameters}
        for t in asking.tools
    ]
    request = {
        "model": asking.name,
        "system": _lines(chain.system or ""),
        "tools": tools,
        "schema": schema and {"name": schema.name, "json": schema.json},
        "opening": chain.opening,
        "messages": [_message(each) for each in chain],
    }
    return dict(hidden(request, hide))


def outcome_of(outcome: Reply | ModelError | None, pieces: list[str], hide: Hide) -> Exchange:
    written: dict[str, Any] = {}
    if isinstance(outcome, Reply):
        usage = {name: count for name, count in asdict(outcome.usage).items() if count}
        written = {"reply": _message(outcome.message), "finish": outcome.finish, "usage": usage}
    elif outcome:
        kind = next(name for name in _ERRORS if isinstance(outcome, getattr(errors, name)))
        written = {"error": {"type": kind, "message": str(outcome)}}
        if isinstance(outcome, ModelUnavailable) and outcome.retry_after is not None:
            written["error"]["retry_after"] = outcome.retry_after
    if "".join(pieces) != (outcome.message.text if isinstance(outcome, Reply) else ""):
        written["streamed"] = _lines("".join(pieces))
    if len(pieces) > 1:
        written["pieces"] = " ".join(str(len(piece)) for piece in pieces)
    exchange: Exchange = hidden(written, hide)
    return exchange


def pieces_of(exchange: Exchange) -> list[str]:
    """The last takes what is left, so that a text can be edited without its lengths."""
    text = _text(exchange.get("streamed", exchange.get("reply", {"assistant": ""})["assistant"]))
    cuts = [0, *accumulate(map(int, exchange.get("pieces", "").split()[:-1])), None]
    return [piece for start, end in pairwise(cuts) if (piece := text[start:end])]


def reply_of(exchange: Exchange) -> Reply:
    """Raises the error, if that is what it has."""
    if error := exchange.get("error"):
        if error["type"] == "ModelUnavailable":
            raise ModelUnavailable(error["message"], error.get("retry_after"))
        raise getattr(errors, error["type"])(error["message"])
    said = exchange["reply"]
    calls = tuple(ToolCall(**call) for call in said.get("calls", ()))
    native = Native(**said["native"]) if "native" in said else None
    usage = Usage(**exchange.get("usage", {"requests": 1}))
    message = Assistant(_text(said["assistant"]), calls, native)
    return Reply(message, usage, exchange.get("finish", "stop"))


def save(path: Path, exchanges: list[Exchange]) -> None:
    written, ends = [], dict[bytes, int]()
    for number, exchange in enumerate(exchanges, 1):
        request, base, kept = exchange["request"], _SETTINGS, 0
        digests, short = _digests(_continued(exchange)), dict[str, Any]()
        for length, digest in enumerate(digests[: len(request["messages"])], 1):
            if digest in ends:
                short, kept = {"continues": ends[digest]}, length
                base = exchanges[ends[digest] - 1]["request"]
        short |= {name: request[name] for name in _SETTINGS if request[name] != base[name]}
        short["messages"] = request["messages"][kept:]
        written.append({"request": short} | {k: v for k, v in exchange.items() if k != "request"})
        ends[digests[-1]] = number
    whole = {"clickpen": "recording", "format": 1, "exchanges": written}
    files.write(path, json.dumps(whole, indent=2, ensure_ascii=False) + "\n")


def load(path: Path) -> list[Exchange]:
    exchanges = files.read(path, "recording", _File)["exchanges"]
    for number, exchange in enumerate(exchanges, 1):
        request, base, earlier = exchange["request"], _SETTINGS, []
        if problem := _problem(exchange, number):
            raise ValueError(f"{path} is damaged: exchange {number} {problem}")
        if before := request.pop("continues", None):
            base, earlier = exchanges[before - 1]["request"], _continued(exchanges[before - 1])
        exchange["request"] = base | request | {"messages": earlier + request["messages"]}
    return exchanges


def flattened(request: dict[str, Any]) -> dict[str, Any]:
    """A request's parts under names for a reader, with each text in one piece."""

    def joined(fields: Any) -> Any:
        texts = ("system", "description", "user", "note", "assistant", "result")
        if not isinstance(fields, dict):
            return fields
        return {name: _text(part) if name in texts else part for name, part in fields.items()}

    parts = {name: part for name, part in joined(request).items() if name in _SETTINGS}
    tools = [joined(tool) for tool in parts.pop("tools")]
    parts |= {f"tool {tool.get('name')}": tool for tool in tools}
    parts |= {f"message {n}": joined(each) for n, each in enumerate(request["messages"], 1)}
    return parts | {"the order of tools": [tool.get("name") for tool in tools]}


def hidden(node: Any, hide: Hide) -> Any:
    """JSON, with each text passed through `hide`."""
    if isinstance(node, dict):
        return {str(key): hidden(part, hide) for key, part in node.items()}
    if isinstance(node, list | tuple):
        return [hidden(part, hide) for part in node]
    return hide(node) if isinstance(node, str) else node


def _problem(exchange: Exchange, number: int) -> str | None:
    request = exchange["request"]
    if unknown := request.keys() - {*_SETTINGS, "continues", "messages"}:
        return f"has a request with the unknown key {min(unknown)!r}"
    for name, items in ("messages", request.get("messages")), ("tools", request.get("tools", [])):
        if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
            return f"needs a list of objects as its {name}"
    if "continues" in request:
        before = request["continues"]
        if type(before) is not int or not 0 < before < number:
            return f"continues {before!r:.20}, which is not the number of an earlier one"
    if not all(each.isdecimal() for each in exchange.get("pieces", "").split()):
        return "has pieces that are not lengths"
    return None


def _continued(exchange: Exchange) -> list[Any]:
    """The messages with which a request that continues this one begins."""
    return [*exchange["request"]["messages"], *filter(None, [exchange.get("reply")])]


def _digests(messages: list[Any]) -> list[bytes]:
    """Of each beginning of this list."""
    running, digests = hashlib.sha256(), []
    for message in messages:
        running.update(json.dumps(message).encode())
        digests.append(running.digest())
    return digests


def _message(message: Message) -> dict[str, Any]:
    rest: dict[str, Any]
    match message:
        case User(_, attachments, note):
            who, rest = "note" if note else "user", {"shown": [*map(_attachment, attachments)]}
        case Assistant(_, calls, native):
            who = "assistant"
            rest = {"calls": [*map(asdict, calls)], "native": native and asdict(native)}
        case ToolResult(call_id, _, error):
            who, rest = "result", {"of": call_id, "error": error}
    return {who: _lines(message.text)} | {name: part for name, part in rest.items() if part}


def _attachment(each: Image | Document) -> str:
    digest = hashlib.sha256(each.data or each.url.encode(errors="replace"))  # a URL may be signed
    words = type(each).__name__, each.name, each.media_type, f"sha256:{digest.hexdigest()[:16]}"
    return " ".join(filter(None, words))


def _lines(text: str) -> Text:
    return text.split("\n") if "\n" in text else text


def _text(lines: Any) -> Any:
    return "\n".join(map(str, lines)) if isinstance(lines, list) else lines
