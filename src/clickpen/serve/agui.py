"""The AG-UI endpoint. An AG-UI thread is a conversation's run, and an AG-UI run is one turn.

The stored chain is authoritative, so only the latest user messages of a request are read. Each is
sent with its id as the idempotency key, so a resent request joins the turn that it started.
"""

import asyncio
import base64
import contextlib
import json
import os
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter, Response
from fastapi.sse import EventSourceResponse

from clickpen.core.approvals import Approval, Decision
from clickpen.core.questions import Question
from clickpen.flows.conversation import conversation_path
from clickpen.flows.team import TeamData
from clickpen.llm.messages import Document, Image, User
from clickpen.runtime.ref import Ref
from clickpen.serve.context import Ctx, NotWaiting, RequestContext, check_answer
from clickpen.serve.errors import ApiError, invalid_request, server_stopping, to_api_error
from clickpen.serve.schemas import jsonable
from clickpen.serve.sse import SSE_HEADERS, SseEvent
from clickpen.store import RunInfo
from clickpen.store.inbox import ENDED
from clickpen.store.records import SnapshotRecord, view_as

POLL = 0.25  # seconds between checks for a pending approval or question
ANSWER_POLLS = 8  # the checks that a message has to reach a question that was already waiting

Events = Iterator[ag.BaseEvent]

_ATTACHMENTS: dict[str, type[Image | Document]] = {"image": Image, "document": Document}
_RESUME_SCHEMA = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "why": {"type": "string"},
        "editedArgs": {"type": "object"},
    },
    "required": ["approved"],
}

router = APIRouter()


@router.post(
    "/ag-ui", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}}
)
async def ag_ui(ctx: Ctx, body: ag.RunAgentInput, machine: str | None = None) -> Response:
    """Run one turn of the conversation `threadId`, starting it if new, and stream AG-UI events."""
    paths = {name: conversation_path(item.machine) for name, item in ctx.served.items()}
    chats = [name for name, path in paths.items() if path is not None]
    if not chats:
        raise ApiError(404, "NotFound", "AG-UI needs a conversation: serve Conversation(flow)")
    served = ctx.select_machine(chats[0] if machine is None and len(chats) == 1 else machine)
    if (path := paths[served.name]) is None:
        reason = f"{served.name} is no Conversation: serve Conversation(flow) for AG-UI"
        raise invalid_request(reason)
    messages = {message.id: _to_user(message) for message in _latest_user_messages(body.messages)}
    if not await ctx.find_run(id := ctx.new_run_id(body.thread_id, None)):
        await ctx.start(served, None, id)
    if (info := await ctx.get_run(id)).machine != served.name:
        raise ApiError(409, "Conflict", f"the run {id!r} is a {info.machine}")
    # An entry for anything that does not wait is a resend, or someone else was quicker.
    entries = {entry.interrupt_id: entry for entry in body.resume or ()}
    decisions = {a.id: _to_decision(entries[a.id], ctx) for a in info.approvals if a.id in entries}
    answers = {q.id: _to_answer(entries[q.id], q) for q in info.questions if q.id in entries}
    turn = _AgUiTurn(ctx, await ctx.ref(info), info, messages, decisions, answers)
    translator = AgUiTranslator(body, await _current_speaker(ctx, info), path)
    return EventSourceResponse(turn.frames(translator), headers=SSE_HEADERS)


async def _current_speaker(ctx: RequestContext, info: RunInfo) -> str | None:
    """Return the agent of a team that has the turn, if a turn began before this request."""
    if info.status == "idle":
        return None
    frames = SnapshotRecord((await ctx.store.dump(info.id, info.step))[info.id]).frames
    teams = [team for frame in frames if (team := view_as(TeamData, frame.data))]
    return _utf8(teams[-1].speaker) if teams else None


def _latest_user_messages(messages: list[Any]) -> list[ag.UserMessage]:
    """Return the last unbroken sequence of user messages."""
    earlier = dropwhile(lambda message: message.role != "user", reversed(messages))
    return list(takewhile(lambda message: message.role == "user", earlier))[::-1]


def _to_user(message: ag.UserMessage) -> User:
    if isinstance(message.content, str):
        return User(message.content)
    texts = [part.text for part in message.content if isinstance(part, ag.TextPart)]
    files = [_to_attachment(part) for part in message.content if not isinstance(part, ag.TextPart)]
    return User("\n".join(texts), tuple(files))


def _to_attachment(part: Any) -> Image | Document:
    cls = _ATTACHMENTS.get(part.type)
    try:
        if cls and isinstance(part.source, ag.DataSource):
            return cls(base64.b64decode(part.source.value), part.source.mime_type)
        if cls and isinstance(part.source, ag.UrlSource):
            return cls(url=part.source.value, media_type=part.source.mime_type or "")
    except ValueError as error:
        raise invalid_request(f"the {part.type} cannot be read: {error}") from None
    raise invalid_request("a message may have text, images and documents, as data or by URL")


def _to_decision(entry: ag.ResumeEntry, ctx: RequestContext) -> Decision:
    ctx.require(ctx.access.may_decide, "approve or deny")
    payload: Any = {"approved": False} if entry.status == "cancelled" else entry.payload
    with contextlib.suppress(TypeError, KeyError):
        approved, why = payload["approved"], payload.get("why", "")
        return Decision(approved, by=ctx.access.user, why=why, arguments=payload.get("editedArgs"))
    raise invalid_request('the payload that resumes an approval is {"approved": true} or false')


def _to_answer(entry: ag.ResumeEntry, question: Question) -> Any:
    """Return the answer, or None to decline."""
    if entry.status == "cancelled":
        return None
    if entry.payload is None:
        raise invalid_request("the payload that resumes a question is its answer")
    check_answer(question, entry.payload)
    return entry.payload


class AgUiTranslator:
    """Translates a conversation's events to AG-UI's, and closes every message before the end.

    AG-UI cannot retract text, so a failed attempt is undone by a snapshot of the other messages.
    """

    def __init__(
        self, request: ag.RunAgentInput, speaker: str | None = None, path: Sequence[str] = ()
    ) -> None:
        self.ids: dict[str, Any] = {"thread_id": request.thread_id, "run_id": request.run_id}
        self.answer: Any = None
        self._path = list(path)  # of the conversation, which wrappers may enclose
        self._speaker = speaker  # the agent of a team, which names its messages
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

    def translate(self, event: SseEvent) -> Events:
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
            case {"kind": "approval", "key": id, "name": name, "arguments": arguments}:
                yield from self._tool_call(id, name, json.dumps(arguments))
            case {"type": "ToolCall", "value": {"id": id, "name": name, "arguments": arguments}}:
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
                    yield _custom_event("speaker", {"name": name, "after": after})
            case {"kind": "transition", "source": None, "path": [*path, "turn"]} if (
                path == self._path
            ):
                self._last_text = self._speaker = None  # They belong to an earlier turn.
            case {"type": "Answered", "path": path, "value": {"output": output, "error": None}}:
                if path == self._path:
                    self.answer = output

    def finish(self, approvals: Sequence[Approval], questions: Sequence[Question]) -> Events:
        yield from self._close_texts()
        for approval in approvals:
            yield from self._tool_call(approval.key, approval.name, json.dumps(approval.arguments))
        if interrupts := [*map(_interrupt, approvals), *map(self._question_interrupt, questions)]:
            outcome = ag.RunFinishedInterruptOutcome(interrupts=interrupts)
            yield ag.RunFinishedEvent(**self.ids, outcome=outcome)
        else:
            yield from self._send_answer(self.answer)
            yield ag.RunFinishedEvent(**self.ids, outcome=ag.RunFinishedSuccessOutcome())

    def fail(self, error: ApiError) -> Events:
        yield from self._close_texts()
        yield ag.RunErrorEvent(message=_utf8(error.body["message"]), code=error.body["type"])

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


class _TurnEnd(NamedTuple):
    """How the response ends, once the steps up to `info.step` have been streamed."""

    info: RunInfo
    replied: bool = False
    reply: Any = None
    error: ApiError | None = None


@dataclass(frozen=True)
class _AgUiTurn:
    """Sends one request's decisions, answers and messages, and streams the events that follow."""

    ctx: RequestContext
    ref: Ref[Any]
    info: RunInfo
    messages: dict[str, User]
    decisions: dict[str, Decision]
    answers: dict[str, Any]

    async def frames(self, translator: AgUiTranslator) -> AsyncIterator[str]:
        step, batches = self.info.step, self.ctx.streams.events(self.info, self.info.step)
        yield _encode([ag.RunStartedEvent(**translator.ids)])
        reading = asyncio.ensure_future(anext(batches, None))
        sending = asyncio.create_task(self._send(reading))
        try:
            while not (sending.done() and step >= sending.result().info.step):
                if not reading.done():
                    pending = [task for task in (reading, sending) if not task.done()]
                    await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                elif (batch := reading.result()) is not None:
                    reading = asyncio.ensure_future(anext(batches, None))
                    step = max((e.data["number"] for e in batch if e.kind == "step"), default=step)
                    yield "".join(
                        e.frame.decode() if e.kind == "ping" else _encode(translator.translate(e))
                        for e in batch
                    )
                elif self.ctx.streams.closed:
                    raise server_stopping()
                else:  # The run has ended, or cannot be read.
                    break
            if (end := await sending).error:
                if self.messages and end.error.body["type"] == "ValueError" and end.info.questions:
                    yield _encode(translator.take_back(list(self.messages)[-1]))
                raise end.error
            if end.replied:
                translator.answer = jsonable(end.reply)
            interrupted = not end.replied and self.ctx.access.may_decide
            approvals = end.info.approvals if interrupted else ()
            yield _encode(translator.finish(approvals, () if end.replied else end.info.questions))
        except Exception as error:
            yield _encode(translator.fail(to_api_error(error)))
        finally:
            reading.cancel()  # This also closes `batches`. The turn itself continues.
            sending.cancel()

    async def _send(self, first_batch: asyncio.Future[Any]) -> _TurnEnd:
        await asyncio.wait([first_batch])  # Subscribe first, so that no token is missed.
        ctx, call = self.ctx, None
        messages = [(ctx.scoped_key(f"ag-ui {id}"), user) for id, user in self.messages.items()]
        try:
            for approval_id, decision in self.decisions.items():
                with contextlib.suppress(NotWaiting):  # This is a resend, or someone else decided.
                    await ctx.decide(self.info, approval_id, decision)
            for question_id, answer in self.answers.items():
                with contextlib.suppress(NotWaiting):
                    await ctx.answer(self.info, question_id, answer)
            for key, message in messages[:-1]:
                await ctx.map_errors(self.ref.cast(message, id=key))
            for key, message in messages[-1:]:
                call = asyncio.create_task(ctx.map_errors(self.ref.call(message, id=key)))
            return await self._wait_for_end(call)
        except ApiError as error:
            return _TurnEnd(await ctx.get_run(self.info.id), error=error)
        finally:
            if call:
                call.cancel()

    async def _wait_for_end(self, call: asyncio.Task[Any] | None) -> _TurnEnd:
        """A question ends the response. So does an approval, if the caller may decide it."""
        polls = 0
        while True:
            await (asyncio.wait([call], timeout=POLL) if call else asyncio.sleep(POLL))
            if call and call.done():
                reply = call.result()
                return _TurnEnd(await self.ctx.get_run(self.info.id), True, reply)
            info, polls = await self.ctx.get_run(self.info.id), polls + 1
            # Temporal does not show a message that is on its way, and this one may be the answer.
            if call and info.questions and info.step == self.info.step and polls < ANSWER_POLLS:
                continue
            interrupts = info.status == "waiting" and (info.questions or self.ctx.access.may_decide)
            stops = interrupts or (not call and info.status in ("idle", "parked"))
            if (stops and not info.unread) or (not call and info.status in ENDED):
                return _TurnEnd(info)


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


def _encode(events: Iterable[ag.BaseEvent]) -> str:
    return "".join(map(EventEncoder().encode, events))


def _utf8(text: str) -> str:
    """Replace lone surrogates, which a file name can contain and AG-UI's encoder refuses."""
    return text.encode(errors="replace").decode()


def _new_id() -> str:
    return os.urandom(16).hex()
