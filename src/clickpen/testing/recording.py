"""`recorded`: a real model's replies, kept in a file and given again.

A request gets the first unused exchange with the same content, so order among requests that differ
does not matter. Nothing is sent or written unless the caller asks for that.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import asdict, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal, Required, TypeAlias

from typing_extensions import TypedDict

from clickpen.core.errors import format_error
from clickpen.llm import errors
from clickpen.llm.errors import ModelError, ModelUnavailable
from clickpen.llm.local.model import LocalModel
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
from clickpen.llm.model import Model
from clickpen.llm.providers.http_model import HttpModel
from clickpen.testing import files
from clickpen.testing.clock import VirtualTimeLoop
from clickpen.testing.diff import ABSENT, Comparer, Difference, report
from clickpen.testing.interception import Asking, Complaint, Watch, diverted, intercepted
from clickpen.testing.trial import Handouts

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_SHORTEST_SECRET = 16  # characters; a shorter value, such as "postgres", is likely to be a word too
_PATIENCE = 10  # seconds more for a request to be cancelled, if it was so in the recording
_HOW = "record it with pytest --clickpen-record, or with recorded(path, record=True)"

_INSIDE: ContextVar[bool] = ContextVar("clickpen recording", default=False)


def recorded(
    path: str | os.PathLike[str], *, record: bool = False, models: Iterable[type[Model]] = ()
) -> AbstractContextManager[None]:
    """In a `with` block, every model that has a name answers from this file.

    Raises `AssertionError` at the end if a request was not in the file, or one in it was not made.

    Args:
        record: Ask the real models instead, and write the file if the block ends without an error.
        models: Your own subclasses of `Model`, to treat likewise.
    """
    return _Session(Path(path), record, {*map(_sender, models)} - {HttpModel, LocalModel})


class _Session(Watch):
    def __init__(self, path: Path, record: bool, own: Iterable[type[Model]]) -> None:
        super().__init__(intercepted(self.answer), *(diverted(cls, self.answer) for cls in own))
        self._path, self._record = path.absolute(), record
        self._name = os.path.relpath(path) if self._path.is_relative_to(Path.cwd()) else str(path)
        self._exchanges = load(path) if path.exists() and not record else []
        self._given, self._used, self._asked = Handouts(), set[int](), 0
        self._secrets: list[str] = []

    async def answer(self, asking: Asking) -> Reply:
        if _INSIDE.get():  # a model of the user's own asks another
            return await asking.send()
        holders = asking.model, getattr(asking.model, "_client", None)
        keys = (getattr(each, name, None) for each in holders for name in ("_api_key", "api_key"))
        self._learn([*keys, *(os.environ[n] for n in os.environ if _SECRET_NAME.search(n))])
        request, known = request_of(asking, self._hide), len(self._exchanges)
        self._asked += 1
        number = self._given.take(lambda taken: self._choose(request, taken))
        self._used.add(number)
        if number == known:
            return await self._ask(asking, self._exchanges[number])
        if self._exchanges[number]["request"] != request:  # a task asks otherwise after a crash
            raise self.complain(self._mismatch(request, [self._exchanges[number]]))
        if self._record and not self._exchanges[number].keys() & {"reply", "error"}:
            return await self._ask(asking, self._exchanges[number])
        return await self._replay(asking, self._exchanges[number])

    def finish(self) -> None:
        __tracebackhide__ = True
        if self._record and (self._exchanges or self._path.exists()):
            save(self._path, hidden(self._exchanges, self._hide))
        elif unused := [n for n in range(len(self._exchanges)) if n not in self._used]:
            last = self._exchanges[unused[0]]["request"]["messages"][-1:]
            raise Complaint(
                f"{len(unused)} of the {len(self._exchanges)} requests in {self._name} were not "
                f"made. The first is number {unused[0] + 1}, which ends with {last!r:.200}.\n"
                f"If that is intended, {_HOW}."
            )

    def _choose(self, request: dict[str, Any], taken: Collection[int]) -> int:
        left = {n: each for n, each in enumerate(self._exchanges) if n not in taken}
        for number, exchange in left.items():
            if exchange["request"] == request:
                return number
        if not self._record:
            raise self.complain(self._mismatch(request, list(left.values())))
        self._exchanges.append({"request": request})
        return len(self._exchanges) - 1

    async def _ask(self, asking: Asking, exchange: Exchange) -> Reply:
        pieces: list[str] = []

        def relay(text: str) -> None:
            pieces.append(text)
            if asking.on_text:
                asking.on_text(text)

        outcome: Reply | ModelError | None = None
        began, inside = time.monotonic(), _INSIDE.set(True)
        try:
            outcome = await replace(asking, on_text=relay).send()
            return outcome
        except ModelError as error:
            outcome = error
            raise
        except Exception as error:
            self.complain(
                f"only a ModelError can be recorded, not {self._hide(format_error(error))}"
            )
            raise
        finally:
            _INSIDE.reset(inside)
            exchange.pop("streamed", None)  # of an earlier try that a crash cut off
            exchange.update(outcome_of(outcome, pieces, self._hide))
            exchange["seconds"] = round(time.monotonic() - began, 2)

    async def _replay(self, asking: Asking, exchange: Exchange) -> Reply:
        """On virtual time it takes as long as it did, so replies keep their order."""
        virtual = isinstance(asyncio.get_running_loop(), VirtualTimeLoop)
        pieces, seconds = pieces_of(exchange), exchange.get("seconds", 0)
        for piece in pieces:
            await asyncio.sleep(0)
            if asking.on_text:
                asking.on_text(piece)
        if exchange.keys() & {"reply", "error"}:
            await asyncio.sleep(seconds * virtual)
            return reply_of(exchange)
        await asyncio.sleep(seconds + _PATIENCE)
        raise self.complain(
            f"a request in {self._name} was cancelled after {seconds:g} s, and now it is not.\n"
            f"If that is intended, {_HOW}."
        )

    def _mismatch(self, request: dict[str, Any], left: list[Exchange]) -> str:
        asked = f"request {self._asked}, to {request['model']},"
        if not self._path.exists():
            return f"there is no recording {self._name} for {asked} and nothing was sent: {_HOW}"
        if left:
            nearest = min((_differences(each["request"], request) for each in left), key=len)
            lines = ["It differs from the nearest there in:", *report(nearest, "recorded", "now")]
        else:
            lines = [f"All those have been used. It ends with {request['messages'][-1]!r:.200}"]
        told = "\n  ".join(lines)
        return f"{asked} is not in {self._name}. {told}\nIf that is intended, {_HOW}."

    def _hide(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _learn(self, values: Iterable[object]) -> None:
        """Line by line, as texts are kept. The longest go first, since one may hold another."""
        lines = (line.strip() for v in values if isinstance(v, str) for line in v.splitlines())
        found = {line for line in lines if len(line) >= _SHORTEST_SECRET}
        self._secrets = sorted({*self._secrets, *found}, key=lambda line: (-len(line), line))


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[Difference]:
    before, after, comparer = flattened(old), flattened(new), Comparer()
    found = [
        difference
        for name in before | after
        for difference in comparer.differences(
            name, before.get(name, ABSENT), after.get(name, ABSENT)
        )
    ]
    return [each for each in found if not each.where.startswith("the order")] or found


def _sender(cls: type[Model]) -> type[Model]:
    """The class whose `request` this one uses."""
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        raise TypeError(f"models are subclasses of Model, as in models=[{type(cls).__name__}]")
    return next(base for base in cls.__mro__ if "request" in vars(base))


# MERGED: Requests and replies as a recording holds them.
# MERGED:
# MERGED: A request is compared in this form and is never built again, so an attachment is only a digest. In
# MERGED: the file, text of several lines is a list of them, and a request that continues an earlier one has
# MERGED: only what is new. So a changed prompt changes one line.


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
