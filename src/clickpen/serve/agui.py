"""AG-UI for conversations. A thread is a run, and one of AG-UI's runs is a turn of it.

The stored chain is the truth, so of a client's messages only the user's latest are read. Each goes
in under its own id, and so a request that is sent again joins the turn that it began.
"""

import asyncio
import base64
import contextlib
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any

from ag_ui import core as ag
from ag_ui.encoder import EventEncoder
from fastapi import APIRouter
from fastapi.sse import EventSourceResponse
from starlette.responses import Response

from clickpen.core.approvals import Decision
from clickpen.flows.conversation import Conversation
from clickpen.llm.messages import Document, Image, User
from clickpen.runtime.ref import Ref
from clickpen.serve import wire
from clickpen.serve.auth import as_problem
from clickpen.serve.following import STREAMING, Event
from clickpen.serve.narration import Narrator
from clickpen.serve.problems import Error, Problem, closing, invalid
from clickpen.serve.visit import NotWaiting, Visit, Visiting
from clickpen.store import RunInfo
from clickpen.store.inbox import ENDED

LOOK = 0.25  # seconds between looks at whether the turn waits for a person

_ATTACHMENTS: dict[str, type[Image | Document]] = {"image": Image, "document": Document}

router = APIRouter()


@router.post(
    "/ag-ui", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}}
)
async def ag_ui(visit: Visiting, body: ag.RunAgentInput, machine: str | None = None) -> Response:
    """A turn of the conversation `threadId`, which is started if it is new, as AG-UI's events."""
    talkers = [k for k, each in visit.served.items() if isinstance(each.machine, Conversation)]
    if not talkers:
        raise Problem(404, "NotFound", "AG-UI needs a conversation: serve Conversation(flow)")
    served = visit.chosen(talkers[0] if machine is None and len(talkers) == 1 else machine)
    if served.name not in talkers:
        raise invalid(f"{served.name} is no Conversation: serve Conversation(flow) for AG-UI")
    said = {each.id: _user(each) for each in _latest(body.messages)}
    decisions = {each.interrupt_id: _decision(each, visit) for each in body.resume or ()}
    if not await visit.find(id := visit.new_id(body.thread_id, None)):
        await visit.start(served, None, id)
    if (info := await visit.run(id)).machine != served.name:
        raise Problem(409, "Conflict", f"the run {id!r} is a {info.machine}")
    turn = _Turn(visit, await visit.ref(info), info, body)
    return EventSourceResponse(turn.frames(said, decisions), headers=STREAMING)


def _latest(messages: list[Any]) -> list[ag.UserMessage]:
    """The user's last message, and any that stand directly before it."""
    found: list[ag.UserMessage] = []
    for message in reversed(messages):
        if isinstance(message, ag.UserMessage):
            found.append(message)
        elif found:
            break
    return found[::-1]


def _user(message: ag.UserMessage) -> User:
    if isinstance(message.content, str):
        return User(message.content)
    texts = [part.text for part in message.content if isinstance(part, ag.TextPart)]
    others = [_attachment(part) for part in message.content if not isinstance(part, ag.TextPart)]
    return User("\n".join(texts), tuple(others))


def _attachment(part: Any) -> Image | Document:
    kind = _ATTACHMENTS.get(part.type)
    try:
        if kind and isinstance(part.source, ag.DataSource):
            return kind(base64.b64decode(part.source.value), part.source.mime_type)
        if kind and isinstance(part.source, ag.UrlSource):
            return kind(url=part.source.value, media_type=part.source.mime_type or "")
    except ValueError as error:
        raise invalid(f"the {part.type} cannot be read: {error}") from None
    raise invalid("a message may have text, images and documents, as data or by URL")


def _decision(entry: ag.ResumeEntry, visit: Visit) -> Decision:
    visit.require(visit.access.may_decide, "approve or deny")
    said: Any = {"approved": False} if entry.status == "cancelled" else entry.payload
    with contextlib.suppress(TypeError, KeyError):
        return Decision(
            said["approved"],
            by=visit.access.user,
            why=said.get("why", ""),
            arguments=said.get("editedArgs"),
        )
    raise invalid('the payload that resumes an approval is {"approved": true} or false')


@dataclass(frozen=True)
class _End:
    """How a request ends, once the steps up to that of `info` are told."""

    info: RunInfo
    answer: tuple[Any, ...] = ()  # the reply, if there is one
    error: Error | None = None


class _Turn:
    def __init__(self, visit: Visit, ref: Ref[Any], info: RunInfo, body: ag.RunAgentInput) -> None:
        self._visit, self._ref, self._info = visit, ref, info
        self._narrator = Narrator(body)
        self._step = info.step  # the last that has been told

    async def frames(
        self, said: dict[str, User], decisions: dict[str, Decision]
    ) -> AsyncIterator[str]:
        narrator, batches = self._narrator, self._visit.followers.events(self._info, self._step)
        yield _encoded([narrator.started()])
        hearing = asyncio.ensure_future(anext(batches, None))
        talking = asyncio.create_task(self._talk(hearing, said, decisions))
        try:
            while not (talking.done() and self._step >= talking.result().info.step):
                if not hearing.done():
                    either = [each for each in (hearing, talking) if not each.done()]
                    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
                elif (batch := hearing.result()) is not None:
                    hearing = asyncio.ensure_future(anext(batches, None))
                    yield "".join(map(self._told, batch))
                elif self._visit.followers.closed:
                    raise closing()
                else:  # the run has ended, or cannot be followed
                    break
            end = await talking
            if end.error:
                yield _encoded(narrator.failed(end.error))
            elif end.answer:
                yield _encoded(narrator.answered(wire.jsonable(end.answer[0])))
            else:
                waiting = end.info.approvals if self._visit.access.may_decide else ()
                yield _encoded(narrator.finished(waiting))
        except Exception as error:
            yield _encoded(narrator.failed(as_problem(error).error))
        finally:
            hearing.cancel()  # and with it `batches`. The turn itself goes on
            talking.cancel()

    def _told(self, event: Event) -> str:
        if event.kind == "step":
            self._step = event.data["number"]
        return (
            event.frame.decode() if event.kind == "ping" else _encoded(self._narrator.tell(event))
        )

    async def _talk(
        self, listening: asyncio.Future[Any], said: dict[str, User], decisions: dict[str, Decision]
    ) -> _End:
        await asyncio.wait([listening])  # or the first tokens could come before anyone hears them
        visit, messages = self._visit, [(self._visit.key(f"ag-ui {k}"), v) for k, v in said.items()]
        call = None
        try:
            for approval, decision in decisions.items():
                with contextlib.suppress(NotWaiting):  # it is a resend, or someone was quicker
                    await visit.decide(self._info, approval, decision)
            for key, message in messages[:-1]:
                await visit.outcome(self._ref.cast(message, id=key))
            for key, message in messages[-1:]:
                call = asyncio.create_task(visit.outcome(self._ref.call(message, id=key)))
            return await self._end(call)
        except Problem as problem:
            return _End(await visit.run(self._info.id), error=problem.error)
        finally:
            if call:
                call.cancel()

    async def _end(self, call: asyncio.Task[Any] | None) -> _End:
        """For a caller who cannot decide, a wait for approval is only a long turn."""
        stops = ("waiting",) if self._visit.access.may_decide else ()
        while True:
            await (asyncio.wait([call], timeout=LOOK) if call else asyncio.sleep(LOOK))
            if call and call.done():
                answer = (call.result(),)
                return _End(await self._visit.run(self._info.id), answer)
            if call and not stops:
                continue
            info = await self._visit.run(self._info.id)
            rests = stops if call else (*stops, "idle", "parked")
            if (info.status in rests and not info.unread) or (not call and info.status in ENDED):
                return _End(info)


def _encoded(events: Iterable[ag.BaseEvent]) -> str:
    return "".join(map(EventEncoder().encode, events))
