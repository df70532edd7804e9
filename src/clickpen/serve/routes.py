"""The routes under /runs. An id may contain a slash, so the route with no suffix comes last."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from fastapi.sse import EventSourceResponse
from pydantic import AfterValidator, BaseModel, ConfigDict, Field
from pydantic_core import PydanticCustomError

from clickpen.core.approvals import Decision
from clickpen.llm.messages import Usage
from clickpen.runtime.ref import Ref
from clickpen.serve import schemas
from clickpen.serve.auth import id_prefix
from clickpen.serve.context import Ctx, RequestContext
from clickpen.serve.errors import ApiError, invalid_request
from clickpen.serve.schemas import JsonResponse, Run, Step
from clickpen.serve.sse import SSE_HEADERS
from clickpen.store import RunInfo, Unreadable
from clickpen.store.history import Status
from clickpen.store.inbox import ENDED
from clickpen.store.records import SnapshotRecord, view_as
from clickpen.store.store import StepReader

MAX_PAGE = 1_000
MAX_WAIT = 3_600  # seconds
MAX_STEP = 2**53

_KEY_HEADER = Header(
    alias="Idempotency-Key", min_length=1, max_length=255, description="Makes a resend harmless."
)
Key = Annotated[str | None, _KEY_HEADER]
_ID_PATTERN = r"^[^/~.][^/~]*$"


def _checked_id(id: str) -> str:
    if not re.fullmatch(_ID_PATTERN, id):
        advice = 'an id cannot be empty, begin with ".", or contain "/" or "~"'
        raise PydanticCustomError("run_id", advice)
    return id


_ID_FIELD = Field(max_length=200, json_schema_extra={"pattern": _ID_PATTERN})
NewId = Annotated[str, _ID_FIELD, AfterValidator(_checked_id)] | None
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Offset = Annotated[int, Query(ge=0, le=10**9)]

router = APIRouter(prefix="/runs")


class _StrictBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Start(_StrictBody):
    machine: str | None = None
    id: NewId = None
    input: Any = None


class Send(_StrictBody):
    type: str | None = None
    message: Any = {}


class Deny(_StrictBody):
    approval: str = Field(description="The `id` or `key` of one of the run's `approvals`.")
    why: str = ""


class Approve(Deny):
    arguments: dict[str, Any] | None = Field(
        None, description="Replaces all of the arguments. Null approves them as they are."
    )


class AnswerQuestion(_StrictBody):
    question: str = Field(description="The `id` or `key` of one of the run's `questions`.")
    answer: Any = Field(description="Text, or a value that fits its `schema`. Null declines.")


class Fork(_StrictBody):
    step: int | None = Field(default=None, ge=1, le=MAX_STEP, description="By default the latest.")
    id: NewId = None


@router.get("", response_model=list[Run])
async def list_runs(
    ctx: Ctx,
    status: Status | None = None,
    state: str | None = None,
    machine: str | None = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Response:
    """The caller's runs, the newest first."""
    prefix = id_prefix(ctx.access)
    runs = await ctx.store.runs(
        status=status, state=state, machine=machine, prefix=prefix, limit=limit, offset=offset
    )
    return JsonResponse([schemas.run_json(info, ctx.access.may_inspect) for info in runs])


@router.post("", status_code=201, response_model=Run)
async def start(ctx: Ctx, body: Start | None = None, key: Key = None) -> Response:
    """Start a run. The same id or key, with the same input, gives the same run."""
    body = body or Start()
    served, id = ctx.select_machine(body.machine), ctx.new_run_id(body.id, key)
    await ctx.start(served, served.parse_input(body.input), id)
    return await _run_response(ctx, id, 201)


@router.post("/{id:path}/call")
async def call(
    ctx: Ctx,
    id: str,
    body: Send,
    key: Key = None,
    timeout: Annotated[float, Query(gt=0, le=MAX_WAIT, description="In seconds.")] = 60,
) -> Response:
    """Send a message and wait for its reply. After a 202, send it again with that key."""
    ref, message = await _ref_and_message(ctx, id, body)
    key = key or os.urandom(16).hex()
    try:  # With `ref.call(timeout=)`, a timeout would look like the machine's own TimeoutError.
        async with asyncio.timeout(timeout):
            reply = await ctx.map_errors(ref.call(message, id=ctx.scoped_key(key)))
    except TimeoutError:
        return JsonResponse({"key": key}, 202)
    return JsonResponse({"reply": schemas.jsonable(reply)})


@router.post("/{id:path}/cast", status_code=202, response_class=Response)
async def cast(ctx: Ctx, id: str, body: Send, key: Key = None) -> Response:
    """Send a message. It is in the run's inbox when this returns."""
    ref, message = await _ref_and_message(ctx, id, body)
    await ctx.map_errors(ref.cast(message, id=ctx.scoped_key(key)))
    return Response(status_code=202)


async def _ref_and_message(ctx: RequestContext, id: str, body: Send) -> tuple[Ref[Any], Any]:
    ref = await ctx.ref(info := await ctx.get_run(id))
    if not body.model_fields_set:
        raise invalid_request('give a "message", a "type", or both')
    return ref, ctx.served[info.machine].parse_message(body.message, body.type)


@router.post("/{id:path}/approve", response_model=Run)
async def approve(ctx: Ctx, id: str, body: Approve) -> Response:
    """Grant a pending approval. An edit that its tool rejects comes back as a new approval."""
    try:
        decision = Decision(True, by=ctx.access.user, why=body.why, arguments=body.arguments)
    except TypeError:
        raise invalid_request("arguments: each number must be finite") from None
    await ctx.decide(await ctx.get_run(id), body.approval, decision)
    return await _run_response(ctx, id)


@router.post("/{id:path}/deny", response_model=Run)
async def deny(ctx: Ctx, id: str, body: Deny) -> Response:
    """Deny a pending approval."""
    decision = Decision(False, by=ctx.access.user, why=body.why)
    await ctx.decide(await ctx.get_run(id), body.approval, decision)
    return await _run_response(ctx, id)


@router.post("/{id:path}/answer", response_model=Run)
async def answer(ctx: Ctx, id: str, body: AnswerQuestion) -> Response:
    """Answer a pending question. After a 422 it still waits."""
    await ctx.answer(await ctx.get_run(id), body.question, body.answer)
    return await _run_response(ctx, id)


@router.post("/{id:path}/cancel", response_model=Run)
async def cancel(ctx: Ctx, id: str) -> Response:
    """End the run for good, and cancel its tasks. Messages that it has postponed, such as those
    queued behind a conversation's turn, are never handled. To end only a turn, send `CancelTurn`.
    """
    if (info := await ctx.get_run(id)).status not in ENDED:
        await ctx.map_errors((await ctx.ref(info)).stop())
    return await _run_response(ctx, id)


@router.post("/{id:path}/fork", status_code=201, response_model=Run)
async def fork(ctx: Ctx, id: str, body: Fork | None = None, key: Key = None) -> Response:
    """Copy a run as it was after a step. The copy goes on by itself, with new idempotency keys."""
    info, body = await ctx.get_run(id), body or Fork()
    ctx.require(ctx.access.may_decide, "fork a run")
    fork_id = ctx.new_run_id(body.id, key and f"fork {info.id} {key}")
    try:
        await ctx.store.fork(info.id, body.step, id=fork_id)
    except Unreadable:
        raise
    except (LookupError, ValueError) as error:
        if not (key and await _is_fork_of(ctx, fork_id, info)):
            raise ApiError(409, "Conflict", str(error)) from None
    return await _run_response(ctx, fork_id, 201)


async def _is_fork_of(ctx: RequestContext, id: str, source: RunInfo) -> bool:
    first = await ctx.store.history(id, 1, 1) if await ctx.find_run(id) else []
    return any(step.event.startswith(f"Forked from {source.id} at step ") for step in first)


@router.get("/{id:path}/history", response_model=list[Step])
async def history(
    ctx: Ctx, id: str, after: Annotated[int, Query(ge=0, le=MAX_STEP)] = 0, limit: Limit = 100
) -> Response:
    """The steps after this one, the oldest first."""
    info = await ctx.get_run(id)
    steps, machine = await StepReader(ctx.store, info.id).read(after, limit), ctx.machine_of(info)
    return JsonResponse([schemas.step_json(s, machine, ctx.access.may_inspect) for s in steps])


@router.get(
    "/{id:path}/events",
    response_class=Response,
    responses={
        200: {"content": {"text/event-stream": {}}},
        204: {"description": "The client has already received the `end` event."},
    },
)
async def events(
    ctx: Ctx,
    id: str,
    after: Annotated[int, Query(ge=0, le=MAX_STEP, description="The last step to skip.")] = 0,
    last: Annotated[str, Header(alias="Last-Event-ID", pattern=r"^([0-9]{1,15}(-end)?)?$")] = "",
) -> Response:
    """Server-sent events: `step`, `gap`, `status` and `end`, and from tasks `progress`,
    `reasoning`, `partial_output` and `tool_progress`.
    """
    info = await ctx.get_run(id)
    if last == f"{info.step}-end":
        return Response(status_code=204)  # A browser stops reconnecting after a 204.
    if (after := int(last.removesuffix("-end")) if last else after) > info.step:
        raise ApiError(409, "Conflict", f"the run has no step {after}: its last is {info.step}")

    async def frames() -> AsyncIterator[bytes]:
        yield b"retry: 1000\n\n"
        async with contextlib.aclosing(ctx.streams.events(info, after)) as batches:
            async for batch in batches:
                yield b"".join(event.frame for event in batch)

    return EventSourceResponse(frames(), headers=SSE_HEADERS)


@router.get("/{id:path}", response_model=Run)
async def read(
    ctx: Ctx,
    id: str,
    wait: Annotated[
        float, Query(ge=0, le=MAX_WAIT, description="Seconds to wait while it is running.")
    ] = 0,
) -> Response:
    """One run, with its output if it is done."""
    if wait and _is_busy(schemas.run_json(info := await ctx.get_run(id))):
        with contextlib.suppress(TimeoutError):
            batches = ctx.streams.events(info, info.step)
            async with asyncio.timeout(wait), contextlib.aclosing(batches):
                async for batch in batches:
                    runs = [event.data for event in batch if event.kind == "status"]
                    if runs and runs[-1]["step"] >= info.step and not _is_busy(runs[-1]):
                        break
    return await _run_response(ctx, id)


def _is_busy(run: dict[str, Any]) -> bool:
    return run["status"] == "running" or (run["unread"] > 0 and run["status"] not in ENDED)


async def _run_response(ctx: RequestContext, id: str, status: int = 200) -> Response:
    info = await ctx.get_run(id)
    body = schemas.run_json(info, ctx.access.may_inspect)
    with_usage = ctx.access.may_inspect and info.status in ("done", "failed", "idle")
    if info.status == "done" or with_usage:
        root = SnapshotRecord((await ctx.store.dump(info.id))[info.id])
        if info.status == "done":
            body["output"] = schemas.stored_json(root.result, ctx.machine_of(info), as_output=True)
        if with_usage and (usage := view_as(Usage, root.usage)):
            body["usage"] = schemas.jsonable(usage)
    return JsonResponse(body, status)
