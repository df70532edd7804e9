"""Converts a client's JSON to a machine's values, and runs, steps and values to JSON.

A message is built only as a class that `accepts` names, or as a subclass that the machine can
store. It is then wrapped in a `Call` or `Cast`, so a client can never send a raw event.

A stored value is decoded with its machine's classes if this server has them, so that it matches
the OpenAPI document. Otherwise it is converted field by field.
"""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from enum import EnumType
from typing import Any, NotRequired, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python
from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.events import Caller, Done, Event, Failed, Request
from clickpen.core.machine import AnyMachine, HasOutput
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.sequence import Seq
from clickpen.core.storable import descendants
from clickpen.core.typecheck import alternatives, format_type, reply_type
from clickpen.core.updates import Emitted, Retrying, Transition
from clickpen.flows.answer import Answer
from clickpen.flows.client import ClientMessage
from clickpen.flows.react import ReAct
from clickpen.functions import as_data
from clickpen.llm.chain import Chain
from clickpen.llm.messages import ToolResult, Usage
from clickpen.llm.text import to_records
from clickpen.serve.errors import (
    ApiError,
    error_body,
    invalid_request,
    redact,
    redacted_line,
    validation_problem,
)
from clickpen.store import RunInfo, Unreadable, history, inbox
from clickpen.store.codec import codec_of, compact_json
from clickpen.store.history import Status
from clickpen.store.records import (
    is_a,
    output_of,
    tag_of,
    untagged,
    verdict_in,
    view_as,
    without_file_data,
)
from clickpen.store.tags import class_name, short_tag

_CONFIG = ConfigDict(arbitrary_types_allowed=True, val_json_bytes="base64", ser_json_bytes="base64")
_UPDATE_KINDS = {
    short_tag(Emitted): "emitted",
    short_tag(Retrying): "retrying",
    short_tag(Approval): "approval",
    short_tag(Decision): "decision",
    short_tag(Question): "question",
    short_tag(UserAnswer): "answer",
    short_tag(Done): "done",
    short_tag(Failed): "failed",
}


class JsonType:
    """Parses a client's JSON as one type."""

    def __init__(self, hint: Any) -> None:
        self.hint, self.name = hint, format_type(hint)
        # Members can be sent by name, because a table's events are often numbered by auto().
        enums: list[Any] = [cls for cls in alternatives(hint) if isinstance(cls, EnumType)]
        self.enum_members = {member.name: member for cls in enums for member in cls}
        # Pydantic refuses a config for a type that has its own, so the type goes in a tuple.
        self.adapter: TypeAdapter[Any] = TypeAdapter(tuple[hint], config=_CONFIG)

    def parse(self, value: Any, label: str) -> Any:
        try:
            (parsed,) = self.adapter.validate_json(json.dumps([value]), strict=True, extra="forbid")
        except ValidationError as error:
            if isinstance(value, str) and value in self.enum_members:
                return self.enum_members[value]
            first = error.errors()[0]
            reason = validation_problem(first["loc"][1:], first)
            is_class = self.name.isidentifier() and self.name[0].isupper() and self.name != "None"
            valid = f"a valid {self.name}" if is_class else "valid"
            raise invalid_request(f"{label} is not {valid}: {reason}") from None
        if _has_caller(parsed):  # A forged caller could send a reply to someone else's call.
            raise invalid_request(f"{label} cannot name a caller")
        return parsed

    def accepts(self, value: Any) -> bool:
        try:
            self.parse(value, "")
        except ApiError:
            return False
        return True


class ServedMachine:
    """A machine, its name in the store, and the types that it exchanges with clients."""

    def __init__(self, name: str, machine: AnyMachine) -> None:
        self.name, self.machine = name, machine
        root, messages = blueprint(machine).root, dict(_message_types(machine))
        hints = alternatives(root.input_type)
        # A client may not send a chain, because a chain contains the system prompt.
        allowed = tuple(hint for hint in hints if hint is not Chain)
        self._input_is_chain = bool(hints) and not allowed
        input_type: Any = str if self._input_is_chain else Union[allowed or (None,)]  # noqa: UP007
        try:
            self.input = JsonType(input_type)
            self.messages = {name: JsonType(hint) for name, hint in messages.items()}
            self.replies = [
                JsonType(reply_type(hint)[0] if isinstance(hint, type) else Any)
                for hint in messages.values()
            ]
            self.output = JsonType(_output_type(machine, root.result_type))
        except PydanticUserError as error:
            reason = f"{name} has a type that cannot go over HTTP: {error.message}"
            raise TypeError(reason) from None

    def parse_input(self, value: Any) -> Any:
        parsed = self.input.parse(value, "the input")
        return Chain().user(parsed) if self._input_is_chain else parsed

    def parse_message(self, value: Any, type_name: str | None) -> Any:
        """Without a `type_name`, the value must match exactly one type of message."""
        names = ", ".join(self.messages) or "nothing"
        if type_name is not None and type_name not in self.messages:
            raise invalid_request(f"{self.name} takes no {type_name!r:.80}: it accepts {names}")
        matches = list(self.messages) if type_name is None else [type_name]
        if len(matches) > 1:
            matches = [name for name in matches if self.messages[name].accepts(value)]
        if len(matches) != 1:
            fits = " and ".join(matches) or f"none of what {self.name} accepts ({names})"
            raise invalid_request(f'the message fits {fits}: say which it is with "type"')
        return self.messages[matches[0]].parse(value, "the message")


def _message_types(machine: AnyMachine) -> Iterator[tuple[str, Any]]:
    storable = blueprint(machine).storable
    for name, hint in blueprint(machine).root.accepted().items():
        if hint in (Any, object) or not isinstance(hint, type):
            yield name, Any if hint is object else hint
        elif hint not in get_args(Event):
            classes = [hint, *descendants(hint)] if hint in storable.named else [hint]
            for cls in classes:
                is_for_agui = cls is ClientMessage  # Only that route checks its tools and state.
                if (storable.knows(cls) or len(classes) == 1) and not is_for_agui:
                    yield format_type(cls), cls


def _output_type(machine: AnyMachine, result: Any) -> Any:
    """Return the type that `run` returns for this machine."""
    cls = get_origin(result) or result
    if not (isinstance(cls, type) and issubclass(cls, HasOutput)):
        return result
    return machine.output if isinstance(machine, Answer | ReAct) else (*get_args(result), Any)[0]


def _has_caller(value: Any) -> bool:
    if isinstance(value, Caller):
        return True
    if isinstance(value, dict | BaseModel):
        return any(map(_has_caller, dict(value).values()))
    if is_dataclass(value):
        return any(_has_caller(getattr(value, field.name, None)) for field in fields(value))
    return isinstance(value, list | tuple | set | frozenset) and any(map(_has_caller, value))


# OpenAPI names a schema after its class, so `Run` and `Step` cannot be renamed.
class Run(TypedDict):
    """A run as of its last step. Times are seconds since the epoch."""

    id: str
    machine: str
    name: str | None
    status: Status
    state: str
    step: int
    started: float
    changed: float
    unread: int
    error: str | None
    approvals: list[Approval]
    questions: list[Question]
    turn_error: str | None
    call_error: str | None
    output: NotRequired[Any]
    usage: NotRequired[Usage]


class Step(TypedDict):
    """One committed signal, and the updates that followed from it."""

    number: int
    time: float
    event: str
    updates: list[dict[str, Any]]
    content: NotRequired[Any]


class JsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        return compact_json(content).encode()  # It is ASCII, so a lone surrogate survives.


def run_json(info: RunInfo, may_inspect: bool = False) -> dict[str, Any]:
    """Return a `Run`. A stored error may quote any exception, so it needs `may_inspect`."""
    body = _fields_json(info)
    summaries = {"turn_error": "the last turn failed", "call_error": "a call failed"}
    for name, summary in (summaries | {"error": f"the run is {info.status}"}).items():
        body[name] = body[name] and (redacted_line(body[name]) if may_inspect else summary)
    return body


def step_json(
    step: history.Step, machine: AnyMachine | None, may_inspect: bool = False
) -> dict[str, Any]:
    """Return a `Step`. No guardrail has checked its `content`, so that needs `may_inspect`."""
    updates = [_update_json(update, machine) for update in step.updates]
    body = {"number": step.number, "time": step.time, "event": step.event, "updates": updates}
    return body | {"content": _plain_json(step.content, True)} if may_inspect else body


def _update_json(update: Any, machine: AnyMachine | None) -> dict[str, Any]:
    if isinstance(update, Transition):
        return {
            "kind": "transition",
            "machine": update.machine,
            "source": None if update._event is None else update.source,
            "target": update.target,
            "event": update.event,
            "path": list(update.path),
        }
    kind = _UPDATE_KINDS.get(tag_of(update), tag_of(update))
    if is_a(update, Done, Failed):  # A named child's result is only for its parent.
        return {"kind": kind}
    body = {"kind": kind, **stored_json(update, machine)}
    if emitted := view_as(Emitted, update):
        body["type"] = _type_name(emitted.value)
    if verdict := verdict_in(update):
        body["text"] = redact(str(verdict))
    return body


def jsonable(value: Any) -> Any:
    match value:
        case _ if type(value) in (str, int, bool, type(None)):
            return value
        case Chain():
            return to_records(value.system, value)
        case BaseException():
            return error_body(value)
        case ToolResult(attachments=files) | UserAnswer(attachments=files):
            named = [{"media_type": f.media_type, "name": f.name, "url": f.url} for f in files]
            body = _fields_json(replace(value, attachments=()) if files else value)
            if isinstance(value, ToolResult) and value.error:
                body["text"] = redact(value.text)
            return body | {"attachments": named}
        case list() | tuple() | set() | frozenset() | deque() | Seq():
            return [jsonable(item) for item in value]
        case dict():
            names = (k if isinstance(k, str) else json.dumps(k) for k in map(jsonable, value))
            return dict(zip(names, map(jsonable, value.values()), strict=True))
        case BaseModel():
            with suppress(ValueError):  # It fails on non-UTF-8 bytes and on a lone surrogate.
                return jsonable(value.model_dump(mode="json", by_alias=True, fallback=jsonable))
            names = (k for k, field in type(value).model_fields.items() if not field.exclude)
            return {name: jsonable(getattr(value, name)) for name in names}
        case _ if is_dataclass(value):
            return _fields_json(value)
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=as_data)


def _fields_json(value: Any) -> dict[str, Any]:
    hidden = "caller" if isinstance(value, Request) else None
    items = ((field.name, getattr(value, field.name)) for field in fields(value))
    return {k: jsonable(v) for k, v in items if k != hidden and not isinstance(v, Caller)}


def stored_json(node: Any, machine: AnyMachine | None, as_output: bool = False) -> Any:
    """Convert the codec's JSON to a client's. `as_output` unwraps a result, as `run` does."""
    if machine is not None:
        with suppress(Unreadable):
            value = codec_of(machine).loads(compact_json(node))
            return jsonable(value.output if as_output and isinstance(value, HasOutput) else value)
    return _plain_json(output_of(node) if as_output else node, False)


def _plain_json(node: Any, may_inspect: bool) -> Any:
    return untagged(_redact_errors(without_file_data(node), may_inspect))


def _redact_errors(node: Any, may_inspect: bool) -> Any:
    """Replace each stored exception with an `ErrorBody`, and redact failed tools' results."""
    if isinstance(node, list):
        return [_redact_errors(item, may_inspect) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, contents),) = node.items()
    if not isinstance(contents, dict):
        return {tag: _redact_errors(contents, may_inspect)}
    if is_a(node, ToolResult) and contents["error"]:
        return {tag: contents | {"text": redact(contents["text"])}}
    if tag == "dict" or "$args" not in contents:
        return {tag: {key: _redact_errors(item, may_inspect) for key, item in contents.items()}}
    try:
        error = inbox.builtin_codec().loads(compact_json(node))
    except Unreadable:  # The exception's class belongs to the machine.
        message = " ".join(arg for arg in contents["$args"] if isinstance(arg, str))
        return {"dict": {"type": _type_name(node), "message": redacted_line(message)}}
    details = {"message": redacted_line(str(error))} if may_inspect else {}
    return {"dict": error_body(error) | details}


def _type_name(node: Any) -> str:
    if isinstance(node, dict):
        return class_name(tag_of(node))
    return "None" if node is None else type(node).__name__
