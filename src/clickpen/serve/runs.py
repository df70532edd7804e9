"""The routes under /runs. An id may have a slash, so the route with no ending comes last."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Body, Header, Query
from fastapi.sse import EventSourceResponse
from pydantic import BaseModel, ConfigDict, Field
from starlette.responses import Response

from clickpen.core.approvals import Decision
from clickpen.runtime.ref import Ref
from clickpen.serve import wire
from clickpen.serve.auth import prefix
from clickpen.serve.following import STREAMING
from clickpen.serve.problems import Problem, invalid
from clickpen.serve.visit import Visit, Visiting
from clickpen.serve.wire import Json
from clickpen.store import RunInfo, Unreadable
from clickpen.store.history import Status
from clickpen.store.inbox import ENDED
from clickpen.store.reader import Reader
from clickpen.store.records import SnapshotRecord

MAX_PAGE = 1_000
MAX_WAIT = 3_600  # seconds
MAX_STEP = 2**53

Key = Annotated[
    str | None,
    Header(
        alias="Idempotency-Key",
        min_length=1,
        max_length=255,
        description="Makes a resend harmless.",
    ),
]
NewId = Annotated[str | None, Field(pattern=r"^[^/~.][^/~]*$", max_length=200)]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]

router = APIRouter(prefix="/runs")


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Start(_Body):
    machine: str | None = None
    id: NewId = None
    input: Any = None


class Send(_Body):
    type: str | None = None
    message: Any = {}


class Deny(_Body):
    approval: str = Field(description="The id of one of the run's `approvals`.")
    why: str = ""


class Approve(Deny):
    arguments: dict[str, Any] | None = Field(
        default=None, description="In place of all those shown."
    )


class Fork(_Body):
    step: int | None = Field(default=None, ge=1, le=MAX_STEP, description="By default the latest.")
    id: NewId = None


@router.get("", response_model=list[wire.Run])
async def list_runs(
    visit: Visiting,
    status: Status | None = None,
    state: str | None = None,
    machine: str | None = None,
    limit: Limit = 100,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Response:
    """The caller's runs, the newest first."""
    found = await visit.store.runs(
        status=status,
        state=state,
        machine=machine,
        prefix=prefix(visit.access),
        limit=limit,
        offset=offset,
    )
    return Json([wire.run(info, inside=visit.access.may_inspect) for info in found])


@router.post("", status_code=201, response_model=wire.Run)
async def start(
    visit: Visiting, body: Annotated[Start | None, Body()] = None, key: Key = None
) -> Response:
    """Start a run. The same id or key, with the same input, gives the same run."""
    body = body or Start()
    served, id = visit.chosen(body.machine), visit.new_id(body.id, key)
    await visit.start(served, served.read_input(body.input), id)
    return await _shown(visit, id, 201)


@router.post("/{id:path}/call")
async def call(
    visit: Visiting,
    id: str,
    body: Send,
    key: Key = None,
    timeout: Annotated[float, Query(gt=0, le=MAX_WAIT, description="In seconds.")] = 60,
) -> Response:
    """Send a message and wait for its reply. After a 202, send it again with that key."""
    ref, message = await _addressed(visit, id, body)
    key = key or os.urandom(16).hex()
    try:  # and not the call's own timeout, which a machine's refusal could pass for
        async with asyncio.timeout(timeout):
            reply = await visit.outcome(ref.call(message, id=visit.key(key)))
    except TimeoutError:
        return Json({"key": key}, 202)
    return Json({"reply": wire.jsonable(reply)})


@router.post("/{id:path}/cast", status_code=202, response_class=Response)
async def cast(visit: Visiting, id: str, body: Send, key: Key = None) -> Response:
    """Send a message. It is in the run's inbox when this returns."""
    ref, message = await _addressed(visit, id, body)
    await visit.outcome(ref.cast(message, id=visit.key(key)))
    return Response(status_code=202)


async def _addressed(visit: Visit, id: str, body: Send) -> tuple[Ref[Any], Any]:
    ref = await visit.ref(info := await visit.run(id))
    if not body.model_fields_set:
        raise invalid('give a "message", a "type", or both')
    return ref, visit.served[info.machine].read_message(body.message, body.type)


@router.post("/{id:path}/approve", response_model=wire.Run)
async def approve(visit: Visiting, id: str, body: Approve) -> Response:
    """Let what waits go ahead."""
    decision = Decision(True, by=visit.access.user, why=body.why, arguments=body.arguments)
    await visit.decide(await visit.run(id), body.approval, decision)
    return await _shown(visit, id)


@router.post("/{id:path}/deny", response_model=wire.Run)
async def deny(visit: Visiting, id: str, body: Deny) -> Response:
    """Refuse what waits."""
    decision = Decision(False, by=visit.access.user, why=body.why)
    await visit.decide(await visit.run(id), body.approval, decision)
    return await _shown(visit, id)


@router.post("/{id:path}/cancel", response_model=wire.Run)
async def cancel(visit: Visiting, id: str) -> Response:
    """End the run after the messages already sent. A conversation's turn ends by `CancelTurn`."""
    if (info := await visit.run(id)).status not in ENDED:
        await visit.outcome((await visit.ref(info)).stop())
    return await _shown(visit, id)


@router.post("/{id:path}/fork", status_code=201, response_model=wire.Run)
async def fork(
    visit: Visiting, id: str, body: Annotated[Fork | None, Body()] = None, key: Key = None
) -> Response:
    """Copy a run as it was after a step. The copy goes on by itself, with new idempotency keys."""
    info, body = await visit.run(id), body or Fork()
    visit.require(visit.access.may_decide, "fork a run")
    copy = visit.new_id(body.id, key and f"fork {info.id} {key}")
    try:
        await visit.store.fork(info.id, body.step, id=copy)
    except Unreadable:
        raise
    except (LookupError, ValueError) as error:
        if not (key and await _is_copy(visit, copy, info)):
            raise Problem(409, "Conflict", str(error)) from None
    return await _shown(visit, copy, 201)


async def _is_copy(visit: Visit, id: str, source: RunInfo) -> bool:
    first = await visit.store.history(id, 1, 1) if await visit.find(id) else []
    return any(step.event.startswith(f"Forked from {source.id} at step ") for step in first)


@router.get("/{id:path}/history", response_model=list[wire.Step])
async def history(
    visit: Visiting,
    id: str,
    after: Annotated[int, Query(ge=0, le=MAX_STEP)] = 0,
    limit: Limit = 100,
) -> Response:
    """The steps after this one, the oldest first."""
    info = await visit.run(id)
    machine, inside = visit.machine(info), visit.access.may_inspect
    steps = await Reader(visit.store, info.id).read(after, limit)
    return Json([wire.step(step, machine, inside=inside) for step in steps])


@router.get(
    "/{id:path}/events",
    response_class=Response,
    responses={
        200: {"content": {"text/event-stream": {}}},
        204: {"description": "The client has had the end."},
    },
)
async def events(
    visit: Visiting,
    id: str,
    after: Annotated[int, Query(ge=0, le=MAX_STEP, description="The last step to skip.")] = 0,
    last: Annotated[str, Header(alias="Last-Event-ID", pattern=r"^([0-9]{1,15}(-end)?)?$")] = "",
) -> Response:
    """Server-sent events: `step`, `progress`, `gap`, `status` and `end`."""
    info = await visit.run(id)
    if last == f"{info.step}-end":
        return Response(status_code=204)  # at which a browser stops connecting again
    if (after := int(last.removesuffix("-end")) if last else after) > info.step:
        raise Problem(409, "Conflict", f"the run has no step {after}: its last is {info.step}")

    async def frames() -> AsyncIterator[bytes]:
        yield b"retry: 1000\n\n"
        async with contextlib.aclosing(visit.followers.events(info, after)) as batches:
            async for batch in batches:
                yield b"".join(event.frame for event in batch)

    return EventSourceResponse(frames(), headers=STREAMING)


@router.get("/{id:path}", response_model=wire.Run)
async def read(
    visit: Visiting,
    id: str,
    wait: Annotated[
        float, Query(ge=0, le=MAX_WAIT, description="Seconds to wait while it is running.")
    ] = 0,
) -> Response:
    """One run, with its output if it is done."""
    if wait and _is_busy(wire.run(info := await visit.run(id))):
        with contextlib.suppress(TimeoutError):
            batches = visit.followers.events(info, info.step)
            async with asyncio.timeout(wait), contextlib.aclosing(batches):
                async for batch in batches:
                    runs = [each.data for each in batch if each.kind == "status"]
                    if runs and runs[-1]["step"] >= info.step and not _is_busy(runs[-1]):
                        break
    return await _shown(visit, id)


def _is_busy(run: dict[str, Any]) -> bool:
    return run["status"] == "running" or (run["unread"] > 0 and run["status"] not in ENDED)


async def _shown(visit: Visit, id: str, status: int = 200) -> Response:
    info = await visit.run(id)
    shown = wire.run(info, inside=visit.access.may_inspect)
    if info.status == "done":
        root = SnapshotRecord((await visit.store.dump(info.id))[info.id])
        shown["output"] = wire.output(root.result, visit.machine(info))
    return Json(shown, status)
