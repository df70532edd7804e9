"""Runs, steps and a machine's values, as the JSON that a client gets.

What is in a store is read through its machine's classes if this server has them, so that it fits
the OpenAPI document, and else field by field.
"""

import json
from contextlib import suppress
from dataclasses import fields, is_dataclass
from typing import Any, NotRequired

from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from starlette.responses import JSONResponse
from typing_extensions import TypedDict

from clickpen.core.approvals import Approval, Decision
from clickpen.core.events import Caller, Done, Failed, Request
from clickpen.core.machine import AnyMachine, HasOutput
from clickpen.core.sequence import Seq
from clickpen.core.updates import Emitted, Retrying, Transition
from clickpen.llm.chain import Chain
from clickpen.llm.messages import ToolResult
from clickpen.llm.text import to_records
from clickpen.serve.problems import Error, one_line, scrubbed, told
from clickpen.store import RunInfo, Unreadable, inbox
from clickpen.store import Step as StoredStep
from clickpen.store.codec import codec_of, compact_json
from clickpen.store.history import Status
from clickpen.store.records import is_a, output_of, plain, tag_of, view_as
from clickpen.store.tags import class_name, short_tag

_UPDATES = {
    short_tag(Emitted): "emitted",
    short_tag(Retrying): "retrying",
    short_tag(Approval): "approval",
    short_tag(Decision): "decision",
    short_tag(Done): "done",
    short_tag(Failed): "failed",
}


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
    output: NotRequired[Any]


class Step(TypedDict):
    """One committed signal, and the updates that followed from it."""

    number: int
    time: float
    event: str
    updates: list[dict[str, Any]]
    content: NotRequired[Any]


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return compact_json(content).encode()  # as ASCII, since text may have a lone surrogate


def jsonable(value: Any) -> Any:
    match value:
        case _ if type(value) in (str, int, bool, type(None)):
            return value
        case Chain():
            return to_records(value.system, value)
        case BaseException():
            return told(value)
        case ToolResult(error=True):
            return _fields(value) | {"text": scrubbed(value.text)}
        case list() | tuple() | set() | frozenset() | Seq():
            return [jsonable(item) for item in value]
        case dict():
            keys = (jsonable(key) for key in value)
            names = (key if isinstance(key, str) else json.dumps(key) for key in keys)
            return dict(zip(names, map(jsonable, value.values()), strict=True))
        case BaseModel():
            with suppress(ValueError):  # for bytes that are no text, or a lone surrogate
                return jsonable(value.model_dump(mode="json", by_alias=True, fallback=jsonable))
            shown = (k for k, field in type(value).model_fields.items() if not field.exclude)
            return {name: jsonable(getattr(value, name)) for name in shown}
        case _ if is_dataclass(value):
            return _fields(value)
    return to_jsonable_python(
        value, bytes_mode="base64", inf_nan_mode="null", serialize_unknown=True
    )


def _fields(value: Any) -> dict[str, Any]:
    hidden = "caller" if isinstance(value, Request) else None
    held = ((each.name, getattr(value, each.name)) for each in fields(value))
    return {k: jsonable(v) for k, v in held if k != hidden and not isinstance(v, Caller)}


def stored(node: Any, machine: AnyMachine | None) -> Any:
    """The codec's JSON as a client's."""
    if machine is not None:
        with suppress(Unreadable):
            return jsonable(codec_of(machine).loads(compact_json(node)))
    return _plain(node)


def output(node: Any, machine: AnyMachine | None) -> Any:
    """Of a stored result, what `run` would give."""
    if machine is not None:
        with suppress(Unreadable):
            result = codec_of(machine).loads(compact_json(node))
            return jsonable(result.output if isinstance(result, HasOutput) else result)
    return _plain(output_of(node))


def _plain(node: Any, inside: bool = False) -> Any:
    return plain(_with_errors_told(node, inside))


def _with_errors_told(node: Any, inside: bool) -> Any:
    if isinstance(node, list):
        return [_with_errors_told(item, inside) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, contents),) = node.items()
    if not isinstance(contents, dict):
        return {tag: _with_errors_told(contents, inside)}
    if is_a(node, ToolResult) and contents["error"]:
        return {tag: contents | {"text": scrubbed(contents["text"])}}
    if tag == "dict" or "$args" not in contents:
        return {tag: {key: _with_errors_told(item, inside) for key, item in contents.items()}}
    try:
        error = inbox.builtin_codec().loads(compact_json(node))
    except Unreadable:  # its class is one of the machine's
        said = " ".join(each for each in contents["$args"] if isinstance(each, str))
        return {"dict": Error(type=_class_of(node), message=one_line(said))}
    return {"dict": told(error) | ({"message": one_line(str(error))} if inside else {})}


def run(info: RunInfo, *, inside: bool = False) -> dict[str, Any]:
    """A `Run`. Its stored error may quote any exception, so only a caller let `inside` gets it."""
    error = info.error and (one_line(info.error) if inside else f"the run is {info.status}")
    return _fields(info) | {"error": error}


def step(each: StoredStep, machine: AnyMachine | None, *, inside: bool = False) -> dict[str, Any]:
    """A `Step`. Its content is what no guardrail has seen yet."""
    updates = [_update(update, machine) for update in each.updates]
    shown = {"number": each.number, "time": each.time, "event": each.event, "updates": updates}
    return shown | {"content": _plain(each.content, True)} if inside else shown


def _update(update: Any, machine: AnyMachine | None) -> dict[str, Any]:
    if isinstance(update, Transition):
        return {
            "kind": "transition",
            "machine": update.machine,
            "source": None if update._event is None else update.source,
            "target": update.target,
            "event": update.event,
            "path": list(update.path),
        }
    tag = tag_of(update)
    shown = {"kind": _UPDATES.get(tag, tag), **stored(update, machine)}
    if emitted := view_as(Emitted, update):
        shown["type"] = _class_of(emitted.value)
    if is_a(update, Done, Failed):  # of a named child, whose result is its parent's business
        return {"kind": shown["kind"]}
    return shown


def _class_of(node: Any) -> str:
    if isinstance(node, dict):
        return class_name(tag_of(node))
    return "None" if node is None else type(node).__name__
