"""Audits a log of conversations in the form of Chat Completions.

A log says less than a run's record: it has no approvals, and only a result's text tells a failure.
Most calls concern no rule, so the past is built only as far as the last call that does.
"""

import io
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from clickpen.audit.auditor import Auditor, Finding, Unaudited
from clickpen.audit.log_reader import read_log
from clickpen.core.record import CallState, RecordedCall
from clickpen.flows.doubts import NOT_RUN, UNKNOWN
from clickpen.flows.past import Past, PastCall, PastCalls, Texts, name_of
from clickpen.llm.messages import ToolCall
from clickpen.llm.tools import Tool

_FAILURE = re.compile(r"\w*(Error|Exception)\b")
_NOT_RUN = NOT_RUN, "InvalidArguments: "  # how clickpen's own results begin


@dataclass(slots=True, eq=False)
class _LoggedCall:
    message: int
    id: Any
    name: str
    arguments: str
    result: str | None = None


# An event is the user's text, the calls of a message, or the end of a call.
_Event = str | list[_LoggedCall] | _LoggedCall


def audit_log(auditor: Auditor, file: io.BufferedReader, context: object) -> Iterator[Finding]:
    """Yield the findings in order. A conversation with no id has its number, as in "#3"."""
    for number, item in enumerate(read_log(file), 1):
        if isinstance(item, Unaudited):
            yield item
            continue
        line, value = item
        messages = value.get("messages") if isinstance(value, dict) else value
        try:
            events = _read_events(messages)
        except ValueError as error:
            yield Unaudited(f"line {line}", str(error))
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
    past = _LogPast(auditor)
    for event in events[: last + 1]:
        if isinstance(event, str):
            past.texts.append(event)
        elif isinstance(event, _LoggedCall):
            past.end(event)
        else:
            for call in event:
                if call.result and call.result.startswith(_NOT_RUN):
                    continue
                if auditor.rules_for(call.name):
                    made = ToolCall(str(call.id or ""), call.name, call.arguments)
                    arguments = partial(auditor.arguments, made)
                    try:
                        verdicts = auditor.judge(made, arguments, past, context)
                    except ValueError:
                        where = f"line {line}, message {call.message}"
                        yield Unaudited(where, f"the arguments of {call.name} are no JSON object")
                    else:
                        for verdict in verdicts:
                            yield auditor.breach(id, call.message, verdict)
                past.open.append(call)


class _LogPast(Past):
    """A past that grows in place, which takes half the time that a `Record` does."""

    def __init__(self, auditor: Auditor) -> None:
        self._auditor = auditor
        self.texts: list[str] = []
        self.open: list[_LoggedCall] = []
        self._ended: list[RecordedCall] = []
        self._by_name: dict[str, list[RecordedCall]] = defaultdict(list)

    def end(self, call: _LoggedCall) -> None:
        if call in self.open:
            self.open.remove(call)
            status, number = _status(call.result), len(self._ended) + 1
            recorded = RecordedCall(call.name, call.arguments, status, None, call.result, number)
            self._ended.append(recorded)
            self._by_name[call.name].append(recorded)

    def calls(self, *tools: Callable[..., Any] | Tool | str) -> Sequence[PastCall]:
        ended, open = [self._ended], self.open
        if tools:
            self._auditor.learn(tools)
            names = dict.fromkeys(map(name_of, tools))
            ended = [self._by_name[name] for name in names]
            open = [call for call in open if call.name in names]
        allowed = [RecordedCall(call.name, call.arguments, "allowed") for call in open]
        return PastCalls(ended, allowed, self._auditor.tools)

    @property
    def said(self) -> Sequence[str]:
        return Texts(self.texts)


def _status(result: str | None) -> CallState:
    if result is None or result.endswith(UNKNOWN):
        return "unknown"
    return "failed" if _FAILURE.match(result) else "done"


def _read_events(messages: Any) -> list[_Event]:
    """Pair each result with its call, or raise `ValueError` if this is no conversation."""
    if not isinstance(messages, list):
        raise ValueError('it is no conversation: expected an object with a list of "messages"')
    events: list[_Event] = []
    open: list[_LoggedCall] = []  # the latest message's first, because ids can repeat
    for index, message in enumerate(messages):
        try:
            role, content = message["role"].lower(), message.get("content")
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


def _read_call(index: int, id: Any, call: Any) -> _LoggedCall:
    if call.get("type") == "custom":  # Its input is free text.
        return _LoggedCall(index, id, str(call["custom"]["name"]), json.dumps(call["custom"]))
    name, arguments = call["function"]["name"], call["function"].get("arguments") or "{}"
    if type(name) is not str:
        raise ValueError("a call has no name")
    return _LoggedCall(
        index, id, name, arguments if type(arguments) is str else json.dumps(arguments)
    )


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
