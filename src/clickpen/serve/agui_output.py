"""Translates a conversation's server-sent events to AG-UI's events."""

import contextlib
import json
import os
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import Any

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder

from clickpen.core.approvals import Approval
from clickpen.core.questions import Question
from clickpen.serve.errors import ErrorBody
from clickpen.serve.sse import SseEvent

Events = Iterator[ag.BaseEvent]

_RESUME_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "why": {"type": "string"},
        "editedArgs": {"type": "object"},
    },
    "required": ["approved"],
}


class AgUiTranslator:
    """Translates a conversation's events to AG-UI's, and closes every message before the end.

    AG-UI cannot retract text, so a failed attempt is undone by a snapshot of the other messages.

    Args:
        path: The path of the conversation, which wrappers may enclose.
        speaker: The agent of a team that has the running turn. It names its messages.
        awaited: The ids of the messages whose turns this response shows.
        is_shown: False if the running turn is an earlier one, which the client has stopped reading.
    """

    def __init__(
        self,
        request: ag.RunAgentInput,
        path: Sequence[str],
        speaker: str | None,
        awaited: Collection[str],
        is_shown: bool,
    ) -> None:
        self._ids: dict[str, Any] = {"thread_id": request.thread_id, "run_id": request.run_id}
        self.answer: Any = None
        self.error: ErrorBody | None = None  # of the last turn that ended
        self._path, self._speaker = list(path), speaker and _utf8(speaker)
        self._awaited, self._is_shown = awaited, is_shown
        self._client_state = request.state if isinstance(request.state, dict) else {}
        self._messages = list(request.messages)  # mirrors the client's list
        self._open_texts: dict[Any, tuple[str, list[str]]] = {}  # message id and deltas, by task
        self._open_reasoning: dict[Any, tuple[str, list[str]]] = {}  # the same, by attempt
        self._reasoning_ids: dict[Any, list[str]] = {}  # all such messages of each open attempt
        self._last_text: ag.AssistantMessage | None = None
        self._open_calls: set[str] = set()  # tool calls that the client has no result for
        for message in request.messages:
            if isinstance(message, ag.AssistantMessage):
                self._open_calls |= {call.id for call in message.tool_calls or ()}
            elif isinstance(message, ag.ToolMessage):
                self._open_calls.discard(message.tool_call_id)

    def start(self) -> Events:
        yield ag.RunStartedEvent(**self._ids, protocol_version=ag.PROTOCOL_VERSION)

    def share_state(self, fields: dict[str, Any]) -> Events:
        """Send the shared state, unless the client has it. The client's other fields stay."""
        if (state := self._client_state | _utf8_json(fields)) != self._client_state:
            self._client_state = state
            yield ag.StateSnapshotEvent(snapshot=state)

    def translate(self, event: SseEvent) -> Events:
        if event.kind != "step" and not self._is_shown:
            return
        match event.kind, event.data:
            case "progress", {"value": str(text), "key": key, "path": path} if text:
                if self._open_calls.isdisjoint(path):  # Skip the text of a flow used as a tool.
                    yield from self._close_reasoning(_attempt_of(event.data))
                    yield from self._append_text((key, *path), text)
            case "reasoning", {"value": str(text), "path": path} if text:
                if self._open_calls.isdisjoint(path):
                    yield from self._append_reasoning(_attempt_of(event.data), text)
            case "partial_output", {"value": value, "path": path}:
                if self._open_calls.isdisjoint(path):
                    yield _custom_event(event.kind, value)
            case "tool_progress", {"value": value, "key": key}:
                yield _custom_event(event.kind, {"toolCallId": key, "value": value})
            case "step", {"event": signal, "updates": updates}:
                retries = [update for update in updates if update["kind"] == "retrying"]
                for update in retries:
                    yield from self._retract(update)
                if signal == "Finished":
                    yield from self._close_texts()
                    if not retries:  # The next request has the same key and attempt.
                        self._reasoning_ids.clear()
                for update in updates:
                    yield from self._translate_update(update)

    def _translate_update(self, update: dict[str, Any]) -> Events:
        match update:
            case {"type": "MessageTaken", "path": self._path, "value": taken} if self._awaited:
                joins_shown_turn = self._is_shown and taken["position"] is None
                self._is_shown = joins_shown_turn or taken["id"] in self._awaited
            case {"kind": "approval", "key": id, "name": name, "arguments": arguments}:
                if self._is_shown:
                    yield from self._tool_call(id, name, json.dumps(arguments))
            case {"type": "ToolCall", "value": {"id": id, "name": name, "arguments": arguments}}:
                if self._is_shown:
                    yield from self._tool_call(id, name, arguments)
            case {"type": "ToolResult", "value": {"call_id": id, "text": text} as value}:
                if id in self._open_calls:
                    files = value.get("attachments", ())
                    names = (file["name"] or file["url"] or file["media_type"] for file in files)
                    text = " ".join([text, *(f"[{name}]" for name in names if name not in text)])
                    self._open_calls.remove(id)
                    result = ag.ToolMessage(id=_new_id(), tool_call_id=id, content=_utf8(text))
                    self._messages.append(result)
                    yield ag.ToolCallResultEvent(
                        message_id=result.id, tool_call_id=id, content=result.content, role="tool"
                    )
            case {"type": "Speaker", "path": path, "value": {"name": str(name), "after": after}}:
                if self._open_calls.isdisjoint(path):
                    yield from self._close_texts()
                    self._speaker = _utf8(name)
                    if self._is_shown:
                        yield _custom_event("speaker", {"name": name, "after": after})
            case {"kind": "transition", "source": None, "path": [*path, "turn"]} if (
                path == self._path
            ):
                self._last_text = self._speaker = None  # They belong to an earlier turn.
            case {"type": "Answered", "path": self._path, "value": answered}:
                self.answer, self.error = answered["output"], answered["error"]

    def finish(
        self,
        approvals: Sequence[Approval],
        questions: Sequence[Question],
        client_tools: Container[str],
    ) -> Events:
        """End with what waits for the client, or else with the answer."""
        yield from self._close_texts()
        calls = [question for question in questions if question.name in client_tools]
        questions = [question for question in questions if question not in calls]
        for call in calls:
            yield from self._tool_call(call.key, call.name, call.text.removeprefix(call.name + " "))
        for approval in approvals:
            yield from self._tool_call(approval.key, approval.name, json.dumps(approval.arguments))
        if interrupts := [*map(_interrupt, approvals), *map(self._question_interrupt, questions)]:
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
            yield ag.RunFinishedEvent(**self._ids, outcome=outcome)
        elif calls:
            success = ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[c.key for c in calls])
            yield ag.RunFinishedEvent(**self._ids, outcome=success)
        elif self.error:
            yield from self.fail(self.error)
        else:
            yield from self._send_answer(self.answer)
            yield ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedSuccessOutcome())

    def fail(self, error: ErrorBody) -> Events:
        yield from self._close_texts()
        if error["type"] == "Stopped":
            yield ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedCancelledOutcome())
        else:
            yield ag.RunErrorEvent(message=_utf8(error["message"]), code=error["type"])

    def take_back(self, message_id: str) -> Events:
        """Remove a refused answer, or the client's next request would send it as a new message."""
        yield from self._close_texts()
        yield self._snapshot_without(message_id)

    def _question_interrupt(self, question: Question) -> ag.Interrupt:
        again = f" (asked again: {question.why})" if question.why else ""
        return ag.Interrupt(
            id=question.id,
            reason="input_required",
            message=_utf8(question.text + again),
            tool_call_id=question.key if question.key in self._open_calls else None,
            response_schema=_utf8_json(question.schema),
        )

    def _send_answer(self, answer: Any) -> Events:
        """Send the answer if the client lacks it, as when it joined late or at another server."""
        text = _utf8(answer if isinstance(answer, str) else json.dumps(answer))
        last = self._last_text or next(reversed(self._messages), None)
        shown = (last.content or "").strip() if isinstance(last, ag.AssistantMessage) else ""
        if answer is None or shown == text.strip() or _is_json_of(answer, shown):
            return
        if self._last_text and shown in text:
            yield self._snapshot_without(self._last_text.id)
        yield from self._append_text("answer", text)
        yield from self._close_texts()

    def _append_text(self, task: Any, text: str) -> Events:
        if task not in self._open_texts:
            self._open_texts[task] = _new_id(), []
            yield ag.TextMessageStartEvent(
                message_id=self._open_texts[task][0], role="assistant", name=self._speaker
            )
        id, deltas = self._open_texts[task]
        deltas.append(_utf8(text))
        yield ag.TextMessageContentEvent(message_id=id, delta=deltas[-1])

    def _append_reasoning(self, task: Any, text: str) -> Events:
        if task not in self._open_reasoning:
            self._open_reasoning[task] = (id := _new_id()), []
            self._reasoning_ids.setdefault(task, []).append(id)
            yield ag.ReasoningStartEvent(message_id=id)
            yield ag.ReasoningMessageStartEvent(message_id=id, role="reasoning")
        id, deltas = self._open_reasoning[task]
        deltas.append(_utf8(text))
        yield ag.ReasoningMessageContentEvent(message_id=id, delta=deltas[-1])

    def _close_reasoning(self, task: Any) -> Events:
        if task in self._open_reasoning:
            id, deltas = self._open_reasoning.pop(task)
            self._messages.append(ag.ReasoningMessage(id=id, content="".join(deltas)))
            yield ag.ReasoningMessageEndEvent(message_id=id)
            yield ag.ReasoningEndEvent(message_id=id)

    def _close_texts(self) -> Events:
        for task in list(self._open_reasoning):
            yield from self._close_reasoning(task)
        for id, deltas in self._open_texts.values():
            self._last_text = ag.AssistantMessage(
                id=id, content="".join(deltas), name=self._speaker
            )
            self._messages.append(self._last_text)
            yield ag.TextMessageEndEvent(message_id=id)
        self._open_texts.clear()

    def _retract(self, retrying: dict[str, Any]) -> Events:
        ids = self._reasoning_ids.pop(_attempt_of(retrying), [])
        if (task := (retrying["key"], *retrying["path"])) in self._open_texts:
            ids = [*ids, self._open_texts[task][0]]
        if ids:
            yield from self._close_texts()
            yield self._snapshot_without(*ids)

    def _snapshot_without(self, *ids: str) -> ag.BaseEvent:
        self._messages = [message for message in self._messages if message.id not in ids]
        self._last_text = None
        return ag.MessagesSnapshotEvent(messages=self._messages)

    def _tool_call(self, id: str, name: str, arguments: str) -> Events:
        if id in self._open_calls:
            return
        self._open_calls.add(id)
        function = ag.FunctionCall(name=_utf8(name), arguments=_utf8(arguments))
        call = ag.ToolCall(id=id, function=function)
        self._messages.append(ag.AssistantMessage(id=_new_id(), tool_calls=[call]))
        self._last_text = None
        yield ag.ToolCallStartEvent(
            tool_call_id=id, tool_call_name=function.name, parent_message_id=self._messages[-1].id
        )
        yield ag.ToolCallArgsEvent(tool_call_id=id, delta=function.arguments)
        yield ag.ToolCallEndEvent(tool_call_id=id)


def _interrupt(approval: Approval) -> ag.Interrupt:
    reason = f": {approval.why}" if approval.why else ""
    return ag.Interrupt(
        id=approval.id,
        reason="tool_call",
        message=_utf8(f"{approval.name} needs approval{reason}"),
        tool_call_id=approval.key,
        response_schema=_RESUME_SCHEMA,
    )


def _attempt_of(update: dict[str, Any]) -> tuple[Any, ...]:
    """Identify an attempt, whose progress may arrive before the step that failed the last one."""
    return update["attempt"], update["key"], *update["path"]


def _is_json_of(answer: Any, text: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return not isinstance(answer, str) and bool(json.loads(text) == answer)
    return False


def _custom_event(name: str, value: Any) -> ag.CustomEvent:
    return ag.CustomEvent(name=name, value=_utf8_json(value))


def _utf8_json(value: Any) -> Any:
    return json.loads(_utf8(json.dumps(value, ensure_ascii=False)))


def encode(events: Iterable[ag.BaseEvent]) -> str:
    return "".join(map(EventEncoder().encode, events))


def _utf8(text: str) -> str:
    """Replace lone surrogates, which a file name can contain and AG-UI's encoder refuses."""
    return text.encode(errors="replace").decode()


def _new_id() -> str:
    return os.urandom(16).hex()
