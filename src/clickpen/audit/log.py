"""Audits a log of conversations in the form of Chat Completions.

A log says less than a run's record: it has no approvals, and only a result's text tells a failure.
Most calls concern no rule, so the record is built only as far as the last call that does.
"""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from clickpen.audit.auditor import Auditor, Finding, Unread
from clickpen.audit.log_reader import read_log
from clickpen.core.record import CallState, Record, RecordedCall
from clickpen.core.sequence import Seq
from clickpen.flows.doubts import NOT_RUN, UNKNOWN
from clickpen.llm.messages import ToolCall

_FAILURE = re.compile(r"\w*(Error|Exception)\b")
_NOT_RUN = NOT_RUN, "InvalidArguments: "  # how clickpen's own results begin
_NONE: Seq[Any] = Seq()


@dataclass(slots=True)
class _Call:
    message: int
    id: Any
    name: str
    arguments: str
    result: str | None = None


_Event = str | list[_Call] | _Call  # the user's text, the calls of a message, or the end of a call


def audit_log(auditor: Auditor, file: io.BufferedReader, context: object) -> Iterator[Finding]:
    """Yield the findings in order. A conversation with no id has its number, as in "#3"."""
    for number, item in enumerate(read_log(file), 1):
        if isinstance(item, Unread):
            yield item
            continue
        line, value = item
        messages = value.get("messages") if isinstance(value, dict) else value
        try:
            events = _read_events(messages)
        except ValueError as error:
            yield Unread(f"line {line}", str(error))
            continue
        id = value.get("id") if isinstance(value, dict) else None
        auditor.histories += 1
        yield from _judge(auditor, f"#{number}" if id is None else id, line, events, context)


def _judge(
    auditor: Auditor, id: Any, line: int, events: list[_Event], context: object
) -> Iterator[Finding]:
    last = -1
    for index, event in enumerate(events):
        if type(event) is list:
            auditor.calls += len(event)
            for call in event:
                last = index if auditor.rules_for(call.name) else last
    said, count = _NONE, 0
    ended: dict[str, Seq[RecordedCall]] = {}
    open: list[_Call] = []
    for event in events[: last + 1]:
        if isinstance(event, str):
            said = said.append(event)
        elif isinstance(event, _Call):
            if _ran(event):
                open, count = [call for call in open if call is not event], count + 1
                recorded = RecordedCall(
                    event.name, event.arguments, _status(event.result), None, event.result, count
                )
                ended[event.name] = ended.get(event.name, _NONE).append(recorded)
        else:
            for call in filter(_ran, event):
                if auditor.rules_for(call.name):
                    made = ToolCall(str(call.id or ""), call.name, call.arguments)
                    running = [RecordedCall(other.name, other.arguments) for other in open]
                    record = Record(ended, said=said, count=count)
                    arguments = partial(auditor.arguments, made)
                    try:
                        verdicts = auditor.judge(made, arguments, record, context, (), running)
                    except ValueError:
                        where = f"line {line}, message {call.message}"
                        yield Unread(where, f"the arguments of {call.name} are no JSON object")
                    else:
                        for verdict in verdicts:
                            yield auditor.breach(id, call.message, verdict)
                open.append(call)


def _ran(call: _Call) -> bool:
    return call.result is None or not call.result.startswith(_NOT_RUN)


def _status(result: str | None) -> CallState:
    if result is None or result.endswith(UNKNOWN):
        return "unknown"
    return "failed" if _FAILURE.match(result) else "done"


def _read_events(messages: Any) -> list[_Event]:
    """Pair each result with its call, or raise `ValueError` if this is no conversation."""
    if not isinstance(messages, list):
        raise ValueError('it is no conversation: expected an object with a list of "messages"')
    events: list[_Event] = []
    open: list[_Call] = []  # the latest message's first, because ids can repeat
    for index, message in enumerate(messages):
        try:
            role, content = message["role"], message.get("content")
            if role == "assistant":
                if type(content) is list:
                    _text(content)  # This refuses calls in another provider's form.
                if listed := message.get("tool_calls"):
                    calls = [_read_call(index, call.get("id"), call) for call in listed]
                elif legacy := message.get("function_call"):
                    calls = [_read_call(index, None, {"function": legacy})]
                else:
                    continue
                events.append(calls)
                open = calls + open
            elif role == "user":
                events += open  # These have ended without a result.
                events.append(content if type(content) is str else _text(content))
                open = []
            elif role in ("tool", "function"):
                id, name = message.get("tool_call_id"), message.get("name")
                for at, call in enumerate(open):
                    if call.id == id if id and call.id else name in (None, call.name):
                        call.result = content if type(content) is str else _result_text(content)
                        events.append(call)
                        open = open[:at] + open[at + 1 :]
                        break
            elif role not in ("system", "developer"):
                raise ValueError(f"Chat Completions has no role {role!r:.40}")
        except KeyError as error:
            raise ValueError(f"message {index} cannot be read: it lacks {error}") from None
        except (TypeError, AttributeError):
            why = "it is not in the form of Chat Completions"
            raise ValueError(f"message {index} cannot be read: {why}") from None
        except ValueError as error:
            raise ValueError(f"message {index} cannot be read: {error}") from None
    return events


def _read_call(index: int, id: Any, call: Any) -> _Call:
    if call.get("type") == "custom":  # Its input is free text.
        return _Call(index, id, str(call["custom"]["name"]), json.dumps(call["custom"]))
    name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
    if type(name) is not str:
        raise ValueError("a call has no name")
    return _Call(index, id, name, arguments if type(arguments) is str else json.dumps(arguments))


def _text(content: Any) -> str:
    """Return the text of content that is in parts. Images, audio and files are left out."""
    if isinstance(content, dict) or not isinstance(content, list | None):
        raise ValueError("its content is neither text nor a list of parts")
    texts = []
    for part in content or ():
        if isinstance(part, str) or "text" in part:
            texts.append(part if isinstance(part, str) else part["text"])
        elif part["type"] in ("tool_use", "tool_result", "tool-call", "tool-result", "tool_call"):
            raise ValueError(f"Chat Completions has no part of the type {part['type']!r}")
    return "\n".join(texts)


def _result_text(content: Any) -> str:
    """Some frameworks log a result as the value itself, and not as its JSON."""
    parts = content if isinstance(content, list) else []
    if content is None or any(isinstance(p, dict) and p.get("type") == "text" for p in parts):
        return _text(content)
    return json.dumps(content)
