"""A conversation's events, told as AG-UI's.

Whatever it opens it closes, before the event that ends the request. AG-UI cannot take text back, so
an attempt that failed is undone by a snapshot of the messages without it.
"""

import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from ag_ui import core as ag

from clickpen.core.approvals import Approval
from clickpen.serve.following import Event
from clickpen.serve.problems import Error

Events = Iterator[ag.BaseEvent]

_PAYLOAD = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "why": {"type": "string"},
        "editedArgs": {"type": "object"},
    },
    "required": ["approved"],
}


class Narrator:
    def __init__(self, request: ag.RunAgentInput) -> None:
        self._ids: dict[str, Any] = {"thread_id": request.thread_id, "run_id": request.run_id}
        self._messages = list(request.messages)  # as the client has them now
        self._open: dict[Any, tuple[str, list[str]]] = {}  # text by task: its id and its pieces
        self._said: ag.AssistantMessage | None = None  # the last text that was closed
        self._answers: list[Any] = []
        self._calls: set[str] = set()  # that the client knows of, and that have no result
        for message in request.messages:
            if isinstance(message, ag.AssistantMessage):
                self._calls |= {call.id for call in message.tool_calls or ()}
            elif isinstance(message, ag.ToolMessage):
                self._calls.discard(message.tool_call_id)

    def started(self) -> ag.BaseEvent:
        return ag.RunStartedEvent(**self._ids)

    def tell(self, event: Event) -> Events:
        match event.kind, event.data:
            case "progress", {"value": str(text), "key": key, "path": path} if text:
                if self._calls.isdisjoint(path):  # else it is of a flow that is used as a tool
                    yield from self._say((key, *path), text)
            case "step", {"event": signal, "updates": updates}:
                for update in updates:
                    if update["kind"] == "retrying":
                        yield from self._void((update["key"], *update["path"]))
                if signal == "Finished":
                    yield from self._close()
                for update in updates:
                    yield from self._update(update)

    def _update(self, update: dict[str, Any]) -> Events:
        match update:
            case {"kind": "approval", "key": id, "name": name, "arguments": arguments}:
                yield from self._call(id, name, json.dumps(arguments))
            case {"type": "ToolCall", "value": {"id": id, "name": name, "arguments": arguments}}:
                yield from self._call(id, name, arguments)
            case {"type": "ToolResult", "value": {"call_id": id, "text": text}} if (
                id in self._calls
            ):
                self._calls.remove(id)
                result = ag.ToolMessage(id=_id(), tool_call_id=id, content=_sendable(text))
                self._messages.append(result)
                yield ag.ToolCallResultEvent(
                    message_id=result.id, tool_call_id=id, content=result.content, role="tool"
                )
            case {"kind": "transition", "source": None, "path": ["turn"]}:
                self._said = None  # that was an earlier turn's
            case {"type": "Answered", "path": [], "value": {"output": output, "error": None}}:
                self._answers = [output]

    def answered(self, output: Any) -> Events:
        self._answers = [output]
        return self.finished(())

    def finished(self, waiting: Sequence[Approval]) -> Events:
        yield from self._close()
        for each in waiting:
            yield from self._call(each.key, each.name, json.dumps(each.arguments))
        if waiting:
            interrupts = [_interrupt(each) for each in waiting]
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
            yield ag.RunFinishedEvent(**self._ids, outcome=outcome)
            return
        for output in self._answers:
            yield from self._answer(output)
        yield ag.RunFinishedEvent(**self._ids, outcome=ag.RunFinishedSuccessOutcome())

    def failed(self, error: Error) -> Events:
        yield from self._close()
        yield ag.RunErrorEvent(message=_sendable(error["message"]), code=error["type"])

    def _answer(self, output: Any) -> Events:
        """Unless the client has it. Tokens miss one that came late, or is on another server."""
        text = _sendable(output if isinstance(output, str) else json.dumps(output))
        said = self._said or next(iter(self._messages[::-1]), None)
        shown = (said.content or "").strip() if isinstance(said, ag.AssistantMessage) else ""
        if output is None or shown == text.strip():
            return
        if self._said and shown in text:
            yield self._without(self._said.id)
        yield from self._say("answer", text)
        yield from self._close()

    def _say(self, task: Any, text: str) -> Events:
        if task not in self._open:
            self._open[task] = _id(), []
            yield ag.TextMessageStartEvent(message_id=self._open[task][0], role="assistant")
        id, pieces = self._open[task]
        pieces.append(_sendable(text))
        yield ag.TextMessageContentEvent(message_id=id, delta=pieces[-1])

    def _close(self) -> Events:
        for id, pieces in self._open.values():
            self._said = ag.AssistantMessage(id=id, content="".join(pieces))
            self._messages.append(self._said)
            yield ag.TextMessageEndEvent(message_id=id)
        self._open.clear()

    def _void(self, task: Any) -> Events:
        if task in self._open:
            id = self._open[task][0]
            yield from self._close()
            yield self._without(id)

    def _without(self, id: str) -> ag.BaseEvent:
        self._messages, self._said = [each for each in self._messages if each.id != id], None
        return ag.MessagesSnapshotEvent(messages=self._messages)

    def _call(self, id: str, name: str, arguments: str) -> Events:
        if id in self._calls:
            return
        self._calls.add(id)
        function = ag.FunctionCall(name=_sendable(name), arguments=_sendable(arguments))
        message = ag.AssistantMessage(id=_id(), tool_calls=[ag.ToolCall(id=id, function=function)])
        self._messages.append(message)
        self._said = None
        yield ag.ToolCallStartEvent(
            tool_call_id=id, tool_call_name=function.name, parent_message_id=message.id
        )
        yield ag.ToolCallArgsEvent(tool_call_id=id, delta=function.arguments)
        yield ag.ToolCallEndEvent(tool_call_id=id)


def _interrupt(approval: Approval) -> ag.Interrupt:
    why = f"{approval.name} needs approval" + f": {approval.why}" * bool(approval.why)
    return ag.Interrupt(
        id=approval.id,
        reason="tool_call",
        message=_sendable(why),
        tool_call_id=approval.key,
        response_schema=_PAYLOAD,
    )


def _sendable(text: str) -> str:
    """AG-UI's encoder refuses a lone surrogate, which a file's name can have."""
    return text.encode(errors="replace").decode()


def _id() -> str:
    return os.urandom(16).hex()
