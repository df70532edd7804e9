"""`recorded` saves a real model's replies in a file, and replays them.

A request gets the first unused exchange with the same content, so the order of different requests
does not matter. Nothing is sent or written unless the caller asks to record.

A request is compared in its stored form and never rebuilt, so an attachment is only a digest. The
file has multi-line text as a list of lines, and a request that continues an earlier one has only
its new messages. A change to one line of a prompt therefore changes one line of the file.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from dataclasses import asdict, replace
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any, Literal, NotRequired, Required, TypeAlias

from typing_extensions import TypedDict

from clickpen.core.errors import format_error
from clickpen.llm import errors
from clickpen.llm.errors import ModelError, ModelUnavailable
from clickpen.llm.hosted import HostedTool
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
from clickpen.llm.model import (
    Model,
    model_label,
    request_options,
    request_settings,
    stream_reasoning,
)
from clickpen.llm.prices import priced
from clickpen.llm.providers.http_model import HttpModel
from clickpen.llm.tools import Tool
from clickpen.testing import files
from clickpen.testing.clock import VirtualTimeLoop
from clickpen.testing.diff import Comparer, Difference, format_differences
from clickpen.testing.interception import InterceptedRequest, Interceptor, diverted, intercepted
from clickpen.testing.scripted import ReplyCursor

Text: TypeAlias = str | list[str]
Redact: TypeAlias = Callable[[str], str]

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
# These fields of a hosted tool or of a request's settings hold credentials.
_SECRET_FIELD = re.compile(r"authorization|headers|api.?key|secret|password|token$", re.IGNORECASE)
_MIN_SECRET_LENGTH = 16  # A shorter value, such as "postgres", is likely to be a word too.
_CANCEL_GRACE = 10  # extra seconds that a replay waits for a recorded cancellation
_HOW = "record it with pytest --clickpen-record, or with recorded(path, record=True)"
_IF_INTENDED = f"\nIf that is intended, {_HOW}."
_ERRORS = ("ModelUnavailable", "ChainTooLong", "ModelRefused", "ModelError")  # The base is last.
_SETTINGS: dict[str, Any] = {
    "model": "",
    "system": "",
    "tools": [],
    "schema": None,
    "opening": "",
    "settings": {},
}

_RECORDING: ContextVar[bool] = ContextVar("clickpen recording", default=False)


def recorded(
    path: str | os.PathLike[str], *, record: bool = False, models: Iterable[type[Model]] = ()
) -> AbstractContextManager[None]:
    """In a `with` block, answer every named model, and your own `models`, from this file.

    Raise `AssertionError` at the end if a request was not in the file, or one in it was not made.
    With `record`, ask the real models instead, and write the file if the block raises no error.
    """
    return _Recorder(Path(path), record, {*map(_request_owner, models)} - {HttpModel, LocalModel})


class _Recorder(Interceptor):
    def __init__(self, path: Path, record: bool, own: Iterable[type[Model]]) -> None:
        named = intercepted(self.answer, self._takes_schema_with_tools)
        super().__init__(named, *(diverted(cls, self.answer) for cls in own))
        self._path, self._record = path.absolute(), record
        self._name = os.path.relpath(path) if self._path.is_relative_to(Path.cwd()) else str(path)
        contents = _load(path) if path.exists() and not record else _File(exchanges=[])
        self._exchanges = contents["exchanges"]
        self._schema_with_tools = set(contents.get("schema_with_tools", ()))
        self._is_from_0_1 = not (record or contents.get("full_descriptions"))
        self._cursor, self._used, self._request_count = ReplyCursor(), set[int](), 0
        self._secrets: list[str] = []

    async def answer(self, caught: InterceptedRequest) -> Reply:
        if _RECORDING.get():  # A user's own model is asking another model.
            return await caught.send()
        holders = caught.model, getattr(caught.model, "_client", None)
        keys = (getattr(item, name, None) for item in holders for name in ("_api_key", "api_key"))
        self._add_secrets([*keys, *(os.environ[n] for n in os.environ if _SECRET_NAME.search(n))])
        request = _encode_request(caught, self._redact)
        if self._is_from_0_1:
            earlier = (exchange["request"] for exchange in self._exchanges)
            request = next((old for old in earlier if _only_describes_more(request, old)), request)
        self._request_count += 1
        number = self._cursor.take(lambda taken: self._choose(request, taken))
        self._used.add(number)
        exchange = self._exchanges[number]
        if exchange["request"] != request:  # A task has made a different request after a crash.
            raise self.fail(self._mismatch(request, [exchange]))
        if self._record and not exchange.keys() & {"reply", "error"}:
            return await self._record_exchange(caught, exchange)
        return await self._replay_exchange(caught, exchange)

    def _takes_schema_with_tools(self, model: Model, own: bool) -> bool:
        """Answer as the model did while it was recorded, since that decides an agent's requests."""
        if not self._record:
            return model_label(model) in self._schema_with_tools
        if own:
            self._schema_with_tools.add(model_label(model))
        return own

    def finish(self) -> None:
        __tracebackhide__ = True
        if self._record and (self._exchanges or self._path.exists()):
            exchanges = _redact_json(self._exchanges, self._redact)
            _save(self._path, exchanges, sorted(self._schema_with_tools))
        elif unused := [n for n in range(len(self._exchanges)) if n not in self._used]:
            last = self._exchanges[unused[0]]["request"]["messages"][-1:]
            raise self.fail(
                f"{len(unused)} of the {len(self._exchanges)} requests in {self._name} were not "
                f"made. The first is number {unused[0] + 1}, which ends with {last!r:.200}."
                + _IF_INTENDED
            )

    def _choose(self, request: dict[str, Any], taken: Collection[int]) -> int:
        unused = {n: item for n, item in enumerate(self._exchanges) if n not in taken}
        for number, exchange in unused.items():
            if exchange["request"] == request:
                return number
        if not self._record:
            raise self.fail(self._mismatch(request, list(unused.values())))
        self._exchanges.append({"request": request})
        return len(self._exchanges) - 1

    async def _record_exchange(self, caught: InterceptedRequest, exchange: Exchange) -> Reply:
        pieces: list[str] = []

        def relay(text: str) -> None:
            pieces.append(text)
            if caught.on_text:
                caught.on_text(text)

        reasoning, caller = list[str](), copy_context()

        def relay_reasoning(text: str) -> None:
            reasoning.append(text)
            caller.run(stream_reasoning, text)

        outcome: Reply | ModelError | None = None
        started, token = time.monotonic(), _RECORDING.set(True)
        try:
            with request_options(on_reasoning=relay_reasoning):
                reply = await replace(caught, on_text=relay).send()
            outcome = priced(reply, caught.model)  # A replay costs the same when prices change.
            return outcome
        except ModelError as error:
            outcome = error
            raise
        except Exception as error:
            self.fail(f"only a ModelError can be recorded, not {self._redact(format_error(error))}")
            raise
        finally:
            _RECORDING.reset(token)
            exchange.pop("streamed", None)  # An earlier try may have been cut off by a crash.
            exchange.pop("reasoning", None)
            if reasoning:
                exchange["reasoning"] = _split("".join(reasoning))
            exchange.update(_encode_outcome(outcome, pieces, self._redact))
            exchange["seconds"] = round(time.monotonic() - started, 2)

    async def _replay_exchange(self, caught: InterceptedRequest, exchange: Exchange) -> Reply:
        """On virtual time, take as long as the real request did, so replies keep their order."""
        virtual = isinstance(asyncio.get_running_loop(), VirtualTimeLoop)
        pieces, seconds = _streamed_pieces(exchange), exchange.get("seconds", 0)
        stream_reasoning(_join(exchange.get("reasoning", "")))
        for piece in pieces:
            await asyncio.sleep(0)
            if caught.on_text:
                caught.on_text(piece)
        if exchange.keys() & {"reply", "error"}:
            await asyncio.sleep(seconds if virtual else 0)
            return _decode_reply(exchange)
        await asyncio.sleep(seconds + _CANCEL_GRACE)
        what = f"a request in {self._name} was cancelled after {seconds:g} s, and now it is not."
        raise self.fail(what + _IF_INTENDED)

    def _mismatch(self, request: dict[str, Any], unused: list[Exchange]) -> str:
        which = f"request {self._request_count}, to {request['model']},"
        if not self._path.exists():
            return f"there is no recording {self._name} for {which} and nothing was sent: {_HOW}"
        if unused:
            nearest = min((_differences(item["request"], request) for item in unused), key=len)
            lines = format_differences(nearest, "recorded", "now")
            details = "\n  ".join(["It differs from the nearest there in:", *lines])
        else:
            details = f"All those have been used. It ends with {request['messages'][-1]!r:.200}"
        return f"{which} is not in {self._name}. {details}{_IF_INTENDED}"

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return text

    def _add_secrets(self, values: Iterable[object]) -> None:
        """Add each line, as texts are stored by line. Longest first, as one may contain another."""
        lines = (line.strip() for v in values if isinstance(v, str) for line in v.splitlines())
        found = {line for line in lines if len(line) >= _MIN_SECRET_LENGTH}
        self._secrets = sorted({*self._secrets, *found}, key=lambda line: (-len(line), line))


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[Difference]:
    found = list(Comparer().differences_by_key(_named_parts(old), _named_parts(new)))
    return [item for item in found if not item.where.startswith("the order")] or found


def _request_owner(cls: type[Model]) -> type[Model]:
    """Return the class that defines this class's `request` method."""
    if not (isinstance(cls, type) and issubclass(cls, Model)):
        raise TypeError(f"models are subclasses of Model, as in models=[{type(cls).__name__}]")
    return next(base for base in cls.__mro__ if "request" in vars(base))


class _Call(TypedDict):
    id: str
    name: str
    arguments: str


class _Native(TypedDict):
    provider: str
    json: str


class _Assistant(TypedDict, total=False):
    assistant: Required[Text]
    calls: list[_Call]
    native: _Native


class _Usage(TypedDict, total=False):
    requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    dollars: float
    models: list[str]


class _Error(TypedDict, total=False):
    type: Required[Literal["ModelUnavailable", "ChainTooLong", "ModelRefused", "ModelError"]]
    message: Required[str]
    retry_after: float


class Exchange(TypedDict, total=False):
    """An exchange with neither `reply` nor `error` is a request that was cancelled."""

    request: Required[dict[str, Any]]
    reasoning: Text
    reply: _Assistant
    finish: Literal["stop", "length", "refusal"]
    usage: _Usage
    error: _Error
    streamed: Text  # present if it differs from the reply's text
    pieces: str  # the lengths of the streamed pieces
    seconds: float


class _File(TypedDict):
    full_descriptions: NotRequired[bool]  # Release 0.1 showed a model less of each docstring.
    schema_with_tools: NotRequired[list[str]]  # the models that took a schema beside tools
    exchanges: list[Exchange]


def _encode_request(caught: InterceptedRequest, redact: Redact) -> dict[str, Any]:
    chain, schema = caught.chain, caught.schema
    request = {
        "model": caught.name,
        "system": _split(chain.system or ""),
        "tools": [*map(_encode_tool, caught.tools)],
        "schema": schema and {"name": schema.name, "json": schema.json},
        "opening": chain.opening,
        "settings": _without_credentials(request_settings()),
        "messages": [_encode_message(item) for item in chain],
    }
    return dict(_redact_json(request, redact))


def _only_describes_more(new: Any, old: Any) -> bool:
    """Return True if two requests are equal, but for new lines in their descriptions."""
    if isinstance(new, list) and isinstance(old, list):
        return len(new) == len(old) and all(map(_only_describes_more, new, old))
    if not (isinstance(new, dict) and isinstance(old, dict)):
        return bool(new == old)
    for key in new.keys() | old.keys():
        if key == "description" and isinstance(new.get(key), str | list):
            if not set(_lines(old.get(key, ""))) <= {"", *_lines(new[key])}:
                return False
        elif not (key in new and key in old and _only_describes_more(new[key], old[key])):
            return False
    return True


def _lines(text: Any) -> list[str]:
    return str(_join(text)).split("\n")


def _encode_tool(tool: Tool) -> dict[str, Any]:
    if isinstance(tool, HostedTool):
        return {"name": tool.name, "hosted": _without_credentials(tool.definition)}
    description = _split(tool.description or "")
    return {"name": tool.name, "description": description, "parameters": tool.parameters}


def _without_credentials(fields: Mapping[str, Any]) -> Any:
    """Return the fields as JSON. A user's own model may take other values, which become text."""

    def masked(part: dict[str, Any]) -> dict[str, Any]:
        return {name: "***" if _SECRET_FIELD.search(name) else v for name, v in part.items()}

    return json.loads(json.dumps(dict(fields), default=repr), object_hook=masked)


def _encode_outcome(
    outcome: Reply | ModelError | None, pieces: list[str], redact: Redact
) -> Exchange:
    written: dict[str, Any] = {}
    if isinstance(outcome, Reply):
        usage = {
            name: v for name, v in asdict(outcome.usage).items() if v != getattr(Usage(), name)
        }
        reply = _encode_message(outcome.message)
        written = {"reply": reply, "finish": outcome.finish, "usage": usage}
    elif outcome:
        kind = next(name for name in _ERRORS if isinstance(outcome, getattr(errors, name)))
        written = {"error": {"type": kind, "message": str(outcome)}}
        if isinstance(outcome, ModelUnavailable) and outcome.retry_after is not None:
            written["error"]["retry_after"] = outcome.retry_after
    if "".join(pieces) != (outcome.message.text if isinstance(outcome, Reply) else ""):
        written["streamed"] = _split("".join(pieces))
    if len(pieces) > 1:
        written["pieces"] = " ".join(str(len(piece)) for piece in pieces)
    exchange: Exchange = _redact_json(written, redact)
    return exchange


def _streamed_pieces(exchange: Exchange) -> list[str]:
    """Split the text as it streamed. The last piece takes the rest, so the text can be edited."""
    reply = exchange.get("reply", {"assistant": ""})
    text = _join(exchange.get("streamed", reply["assistant"]))
    cuts = [0, *accumulate(map(int, exchange.get("pieces", "").split()[:-1])), None]
    return [piece for start, end in pairwise(cuts) if (piece := text[start:end])]


def _decode_reply(exchange: Exchange) -> Reply:
    """Return the recorded reply, or raise the recorded error."""
    if error := exchange.get("error"):
        if error["type"] == "ModelUnavailable":
            raise ModelUnavailable(error["message"], error.get("retry_after"))
        raise getattr(errors, error["type"])(error["message"])
    stored = exchange["reply"]
    calls = tuple(ToolCall(**call) for call in stored.get("calls", ()))
    native = Native(**stored["native"]) if "native" in stored else None
    counts: dict[str, Any] = dict(exchange.get("usage", {"requests": 1}))
    counts["models"] = tuple(counts.get("models", ()))
    usage = Usage(**counts)
    message = Assistant(_join(stored["assistant"]), calls, native)
    return Reply(message, usage, exchange.get("finish", "stop"))


def _save(path: Path, exchanges: list[Exchange], schema_with_tools: list[str]) -> None:
    written, ends = [], dict[bytes, int]()  # Each exchange's number, by the digest of its messages.
    for number, exchange in enumerate(exchanges, 1):
        request, base, kept = exchange["request"], _SETTINGS, 0
        digests, short = _prefix_digests(_messages_with_reply(exchange)), dict[str, Any]()
        for length, digest in enumerate(digests[: len(request["messages"])], 1):
            if digest in ends:
                short, kept = {"continues": ends[digest]}, length
                base = exchanges[ends[digest] - 1]["request"]
        short |= {name: request[name] for name in _SETTINGS if request[name] != base[name]}
        short["messages"] = request["messages"][kept:]
        written.append({"request": short} | {k: v for k, v in exchange.items() if k != "request"})
        ends[digests[-1]] = number
    models = {"schema_with_tools": schema_with_tools} if schema_with_tools else {}
    contents = {"clickpen": "recording", "format": 1, "full_descriptions": True}
    contents |= {**models, "exchanges": written}
    files.write(path, json.dumps(contents, indent=2, ensure_ascii=False) + "\n")


def _load(path: Path) -> _File:
    contents = files.read(path, "recording", _File)
    exchanges = contents["exchanges"]
    for number, exchange in enumerate(exchanges, 1):
        request, base, earlier = exchange["request"], _SETTINGS, []
        if problem := _find_damage(exchange, number):
            raise ValueError(f"{path} is damaged: exchange {number} {problem}")
        if before := request.pop("continues", None):
            previous = exchanges[before - 1]
            base, earlier = previous["request"], _messages_with_reply(previous)
        exchange["request"] = base | request | {"messages": earlier + request["messages"]}
    return contents


def _named_parts(request: dict[str, Any]) -> dict[str, Any]:
    """Return a request's parts under the names that a failure shows, with each text joined."""

    def joined(fields: Any) -> Any:
        texts = ("system", "description", "user", "note", "assistant", "result")
        if not isinstance(fields, dict):
            return fields
        return {name: _join(part) if name in texts else part for name, part in fields.items()}

    parts = {name: part for name, part in joined(request).items() if name in _SETTINGS}
    tools = [joined(tool) for tool in parts.pop("tools")]
    parts |= {f"tool {tool.get('name')}": tool for tool in tools}
    parts |= {f"message {n}": joined(item) for n, item in enumerate(request["messages"], 1)}
    return parts | {"the order of tools": [tool.get("name") for tool in tools]}


def _redact_json(node: Any, redact: Redact) -> Any:
    if isinstance(node, dict):
        return {str(key): _redact_json(part, redact) for key, part in node.items()}
    if isinstance(node, list | tuple):
        return [_redact_json(part, redact) for part in node]
    return redact(node) if isinstance(node, str) else node


def _find_damage(exchange: Exchange, number: int) -> str | None:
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
    if not all(item.isdecimal() for item in exchange.get("pieces", "").split()):
        return "has pieces that are not lengths"
    return None


def _messages_with_reply(exchange: Exchange) -> list[Any]:
    return [*exchange["request"]["messages"], *filter(None, [exchange.get("reply")])]


def _prefix_digests(messages: list[Any]) -> list[bytes]:
    running, digests = hashlib.sha256(), []
    for message in messages:
        running.update(json.dumps(message).encode())
        digests.append(running.digest())
    return digests


def _encode_message(message: Message) -> dict[str, Any]:
    rest: dict[str, Any]
    match message:
        case User(_, attachments, note):
            role = "note" if note else "user"
            rest = {"shown": [*map(_encode_attachment, attachments)]}
        case Assistant(_, calls, native):
            role = "assistant"
            rest = {"calls": [*map(asdict, calls)], "native": native and asdict(native)}
        case ToolResult(call_id, _, error, attachments):
            shown = [*map(_encode_attachment, attachments)]
            role, rest = "result", {"of": call_id, "error": error, "shown": shown}
    return {role: _split(message.text)} | {name: part for name, part in rest.items() if part}


def _encode_attachment(item: Image | Document) -> str:
    digest = hashlib.sha256(item.data or item.url.encode(errors="replace"))  # A URL may be signed.
    parts = type(item).__name__, item.name, item.media_type, f"sha256:{digest.hexdigest()[:16]}"
    return " ".join(filter(None, parts))


def _split(text: str) -> Text:
    return text.split("\n") if "\n" in text else text


def _join(lines: Any) -> Any:
    return "\n".join(map(str, lines)) if isinstance(lines, list) else lines
