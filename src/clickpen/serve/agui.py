"""The AG-UI endpoint. An AG-UI thread is a conversation's run, and an AG-UI run is one turn.

The stored chain is authoritative, so only the latest user messages of a request are read. Each is
sent with an idempotency key made from its id, so a resent request joins the turn that it started.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ag_ui import core as ag
from fastapi import APIRouter, Response
from fastapi.sse import EventSourceResponse

from clickpen.core.approvals import Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.machine import AnyMachine
from clickpen.flows.conversation import conversation_path
from clickpen.flows.enforcer import call_parameters
from clickpen.flows.team import TeamData
from clickpen.runtime.ref import Ref
from clickpen.serve import agui_input
from clickpen.serve.agui_input import Incoming
from clickpen.serve.agui_output import AgUiTranslator, encode
from clickpen.serve.context import Ctx, NotWaiting, RequestContext
from clickpen.serve.errors import ApiError, invalid_request, server_stopping, to_api_error
from clickpen.serve.schemas import jsonable
from clickpen.serve.sse import SSE_HEADERS, SseEvent
from clickpen.store import RunInfo
from clickpen.store.codec import codec_of, compact_json
from clickpen.store.inbox import ENDED
from clickpen.store.records import FrameRecord, SnapshotRecord, chains_in, view_as

POLL = 0.25  # seconds between checks for a pending approval or question
REPLY_LAG = 0.1  # seconds by which a refusal may trail the step that a check has seen
ANSWER_POLLS = 8  # the checks that a message has to reach a question that was already waiting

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
    own_tools = call_parameters(blueprint(served.machine).machines.values())
    tools = agui_input.client_tools(body.tools or (), own_tools)
    if not await ctx.find_run(id := ctx.new_run_id(body.thread_id, None)):
        await ctx.start(served, None, id)
    if (info := await ctx.get_run(id)).machine != served.name:
        raise ApiError(409, "Conflict", f"the run {id!r} is a {info.machine}")

    frames = await _frames_at(ctx, id, info.step)
    state = _shared_state(served.machine, frames)
    messages = agui_input.latest_messages(body.messages, frames)
    for index, (message, is_new) in enumerate(messages):
        if is_new:
            message = agui_input.with_state(replace(message, tools=tools), body.state, state)
            messages[index] = Incoming(message, True)
    # An entry for anything that does not wait is a resend, or someone else was quicker.
    entries = {entry.interrupt_id: entry for entry in body.resume or ()}
    decisions = {
        a.id: agui_input.to_decision(entries[a.id], ctx) for a in info.approvals if a.id in entries
    }
    answers = agui_input.tool_results(body.messages, info.questions) | {
        q.id: agui_input.to_answer(entries[q.id], q) for q in info.questions if q.id in entries
    }
    is_new = bool(messages) and messages[-1].is_new
    # A turn that began before the conversation kept receipts has none, and must still be shown.
    is_shown = not is_new or bool(decisions or answers) or not agui_input.has_receipts(frames)
    names = {tool.name for tool in tools}
    if is_new:  # The user has moved on, so the message must not pass for a tool's result.
        answers = {q.id: None for q in info.questions if q.name in names} | answers

    teams = [team for frame in frames if (team := view_as(TeamData, frame.data))]
    awaited = [item.message.id for item in messages if item.is_new or item is messages[-1]]
    translator = AgUiTranslator(body, path, teams[-1].speaker if teams else None, awaited, is_shown)
    turn = _AgUiTurn(ctx, await ctx.ref(info), info, messages, decisions, answers, names, state)
    return EventSourceResponse(turn.frames(translator), headers=SSE_HEADERS)


async def _frames_at(ctx: RequestContext, id: str, step: int) -> list[FrameRecord]:
    return SnapshotRecord((await ctx.store.dump(id, step))[id]).frames


def _shared_state(machine: AnyMachine, frames: Sequence[FrameRecord]) -> Any:
    """Return the conversation's `shared_state` as its innermost flow has it, or None."""
    conversation: Any = machine
    for field in conversation_path(machine) or ():
        conversation = getattr(conversation, field)
    if (cls := conversation.shared_state) is None:
        return None
    for chain in (chain for frame in reversed(frames) for chain in chains_in(frame.data)[::-1]):
        for value in codec_of(machine).loads(compact_json(chain.memory)):
            if type(value) is cls:
                return value
    return cls()


def _may_change_memory(event: SseEvent) -> bool:
    updates = event.data["updates"] if event.kind == "step" else ()
    return any(u.get("type") in ("MessageTaken", "ToolResult", "Answered") for u in updates)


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
    messages: list[Incoming]
    decisions: dict[str, Decision]
    answers: dict[str, Any]
    client_tools: Collection[str]
    state: Any  # the shared state as of `info.step`, or None if the conversation has none

    async def frames(self, translator: AgUiTranslator) -> AsyncIterator[str]:
        step, batches = self.info.step, self.ctx.streams.events(self.info, self.info.step)
        yield encode(translator.start())
        # A client that resumes a turn may have changed its state, which the next message brings.
        known = self.state if self.decisions or self.answers else None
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
                        e.frame.decode() if e.kind == "ping" else encode(translator.translate(e))
                        for e in batch
                    )
                    may_differ = self.state is not None and any(map(_may_change_memory, batch))
                    if may_differ and (state := await self._state_at(step)) != known:
                        known = state
                        yield encode(translator.share_state(jsonable(state)))
                elif self.ctx.streams.closed:
                    raise server_stopping()
                else:  # The run has ended, or cannot be read.
                    break
            if self.state is not None and known is None:
                yield encode(translator.share_state(jsonable(self.state)))
            if (end := await sending).error:
                if self.messages and end.error.body["type"] == "ValueError" and end.info.questions:
                    yield encode(translator.take_back(self.messages[-1].message.id))
                raise end.error
            if end.replied:
                translator.answer, translator.error = jsonable(end.reply), None
            interrupted = not end.replied and self.ctx.access.may_decide
            approvals = end.info.approvals if interrupted else ()
            questions = () if end.replied else end.info.questions
            yield encode(translator.finish(approvals, questions, self.client_tools))
        except Exception as error:
            yield encode(translator.fail(to_api_error(error).body))
        finally:
            reading.cancel()  # This also closes `batches`. The turn itself continues.
            sending.cancel()

    async def _state_at(self, step: int) -> Any:
        frames = await _frames_at(self.ctx, self.info.id, step)
        return _shared_state(self.ctx.served[self.info.machine].machine, frames)

    async def _send(self, first_batch: asyncio.Future[Any]) -> _TurnEnd:
        await asyncio.wait([first_batch])  # Subscribe first, so that no token is missed.
        ctx, call = self.ctx, None
        messages = [(ctx.scoped_key(item.key), item.message) for item in self.messages]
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
            info = await ctx.get_run(self.info.id)
            if self.info.status not in ENDED and (info.error or "").startswith("Stopped"):
                return _TurnEnd(info, error=ApiError(409, "Stopped", "the run was stopped"))
            return _TurnEnd(info, error=error)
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
            # The message may be this question's answer. Temporal does not show one that is on its
            # way, and a refusal reaches the caller a little after its step is committed.
            still_waits = info.questions and info.questions[:1] == self.info.questions[:1]
            if call and still_waits and polls < ANSWER_POLLS:
                continue
            interrupts = info.status == "waiting" and (info.questions or self.ctx.access.may_decide)
            stops = interrupts or (not call and info.status in ("idle", "parked"))
            if (stops and not info.unread) or (not call and info.status in ENDED):
                if call and (await asyncio.wait([call], timeout=REPLY_LAG))[0]:
                    continue
                return _TurnEnd(info)
