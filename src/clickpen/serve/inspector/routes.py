"""The inspector's page and the routes that it calls. They are not part of the public API.

Every route requires `may_inspect`, and looks up runs only through the `RequestContext`.
"""

import asyncio
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict
from enum import Enum
from functools import cache, cached_property
from importlib.resources import files
from typing import Annotated, Any, Literal, TypeVar, get_origin

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from pydantic import BaseModel

from clickpen.core import events
from clickpen.core.blueprint import blueprint
from clickpen.core.machine import AnyMachine
from clickpen.serve.context import Ctx, no_machine
from clickpen.serve.decisions import MAX_SEARCHED, describe_decision, find_decision
from clickpen.serve.errors import ApiError, redact
from clickpen.serve.inspector import run_list
from clickpen.serve.inspector.approval_cards import approval_cards, edit_problem, tool_of
from clickpen.serve.inspector.chain_view import ChainPane, MachineTraits
from clickpen.serve.inspector.diagram import Chart, declared_chart
from clickpen.serve.inspector.message_view import file_response
from clickpen.serve.inspector.question_cards import question_card
from clickpen.serve.inspector.run_list import Text
from clickpen.serve.inspector.stats import RunStats
from clickpen.serve.inspector.step_summary import timeline_entry
from clickpen.serve.inspector.step_view import StepView
from clickpen.serve.inspector.timeline import Bookmarks, CachingReader, apply_step, truncate
from clickpen.serve.inspector.turn_log import TurnLog
from clickpen.serve.routes import MAX_STEP, Key, Send
from clickpen.serve.schemas import JsonResponse, ServedMachine, jsonable
from clickpen.store import RunInfo, Store, Unreadable
from clickpen.store.codec import codec_of
from clickpen.store.inbox import ENDED
from clickpen.store.listing import shown_status
from clickpen.store.row_reader import Row
from clickpen.testing.explorer.samples import samples
from clickpen.testing.explorer.scenario import names_used_by

PAGE_SIZE = 100  # steps, approvals or messages
MAX_MESSAGES = 10**6  # of a chain
MAX_CACHED_RUNS = 64

K = TypeVar("K")
V = TypeVar("V")

_CSP = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'self'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}

StepNumber = Annotated[int, Query(ge=1, le=MAX_STEP)]
MessageCount = Annotated[int, Query(ge=1, le=MAX_MESSAGES)]
Limit = Annotated[int, Query(ge=1, le=PAGE_SIZE)]


class Inspector:
    """An app's caches, and the machines that its page can draw, even if the app does not run them.

    With `traces`, the runs are the explorer's findings, and the page is read-only.
    """

    def __init__(self, machines: Mapping[str, ServedMachine], traces: bool = False) -> None:
        self.machines, self.traces, self.bookmarks = machines, traces, Bookmarks()
        # These are LRU caches. A run's key has its start, because an id can be deleted and reused.
        self._stats: dict[tuple[str, float], RunStats] = {}
        self._logs: dict[tuple[str, float], TurnLog] = {}
        self._cards: dict[tuple[tuple[str, float], ...], list[dict[str, Any]]] = {}

    @cached_property
    def charts(self) -> dict[str, dict[str, Chart]]:
        """Each machine's charts, keyed by the names that snapshots use for flows and modules."""
        charts = {}
        for name, served in self.machines.items():
            members, codec = blueprint(served.machine).machines, codec_of(served.machine)
            charts[name] = {flow: declared_chart(member, codec) for flow, member in members.items()}
        return charts

    @cached_property
    def traits(self) -> dict[str, MachineTraits]:
        return {name: MachineTraits.of(served.machine) for name, served in self.machines.items()}

    @cached_property
    def forms(self) -> list[dict[str, Any]]:
        return [_form(served) for served in self.machines.values()]

    async def stats(self, store: Store, run: RunInfo) -> RunStats:
        new = RunStats(self.bookmarks, draws=run.machine not in self.machines)
        stats = _most_recent(self._stats, (run.id, run.started), new)
        await stats.catch_up(store, run)
        return stats

    async def pane(
        self, store: Store, run: RunInfo, step: int, chain: str, max_messages: int
    ) -> ChainPane:
        traits = self.traits.get(run.machine, MachineTraits())
        log = _most_recent(self._logs, (run.id, run.started), TurnLog())
        if traits.has_turns:
            await log.catch_up(store, run, self.bookmarks, step)
        unread = await store._unread(run.id) if run.unread and step == run.step else []
        return ChainPane(traits, log, [message for _, message in unread], chain, max_messages)

    async def seek(self, store: Store, run: RunInfo, step: int) -> tuple[CachingReader, Row]:
        reader, rows = await self.bookmarks.seek(store, run, step, step)
        if not rows:
            raise ApiError(404, "NotFound", f"the run has no step {step}")
        return reader, rows[0]

    async def cards(self, store: Store, run: RunInfo) -> list[dict[str, Any]]:
        """Return the cards of a run's approvals. They are cached, since they need its history."""
        approvals = run.approvals[:PAGE_SIZE]
        key = tuple((approval.id, approval.since) for approval in approvals)
        cards = self._cards.get(key) or await approval_cards(store, run, approvals)
        return _most_recent(self._cards, key, cards)


def _most_recent(cache: dict[K, V], key: K, new: V) -> V:
    """Return the key's value in an LRU cache, which is `new` if it had none."""
    value = cache[key] = cache.pop(key, new)
    if len(cache) > MAX_CACHED_RUNS:
        del cache[next(iter(cache))]
    return value


def register_machines(
    app: FastAPI, machines: Mapping[str, AnyMachine], *, traces: bool = False
) -> None:
    """Let the inspector draw these machines, in an app that does not run them."""
    served = {name: ServedMachine(name, machine) for name, machine in machines.items()}
    app.state.inspector = Inspector(served, traces)


async def _get_inspector(request: Request, ctx: Ctx) -> Any:
    ctx.require(ctx.access.may_inspect, "inspect runs")
    if not hasattr(state := request.app.state, "inspector"):
        state.inspector = Inspector(ctx.served)
    return state.inspector


InspectorDep = Annotated[Inspector, Depends(_get_inspector)]

router = APIRouter(include_in_schema=False, dependencies=[Depends(_get_inspector)])


@cache
def _static_files() -> dict[str, bytes]:
    folder = files(__package__) / "static"
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@router.get("/")
async def page() -> Response:
    return await static("index.html")


@router.get("/inspector/static/{name}")
async def static(name: str) -> Response:
    content, media_type = _static_files().get(name), _TYPES.get(name.rpartition(".")[2])
    if content is None or not media_type:
        raise ApiError(404, "NotFound", f"the page has no file {name!r:.100}")
    return Response(content, media_type=media_type, headers={"Content-Security-Policy": _CSP})


@router.get("/inspector/about")
async def about(ctx: Ctx, inspector: InspectorDep) -> Response:
    machines = [form | {"served": form["name"] in ctx.served} for form in inspector.forms]
    may_decide = ctx.access.may_decide and not inspector.traces
    return JsonResponse(
        {"machines": machines, "may_decide": may_decide, "traces": inspector.traces}
    )


def _form(served: ServedMachine) -> dict[str, Any]:
    """Return example JSON for a machine's input and messages. None means plain text."""
    if served.input.name == "None":
        input: str | None = "null"
    elif served.input.accepts("any text"):
        input = None
    else:
        values = samples(blueprint(served.machine).root.input_type)
        input = _example([value for value in values if value is not None])
    return {"name": served.name, "input": input, "messages": list(_message_forms(served))}


def _message_forms(served: ServedMachine) -> Iterator[dict[str, Any]]:
    """A message is sent as a call if it is a request, or if the machine never matches `Cast`."""
    names = names_used_by(type(served.machine))
    only_calls = "Call" in names and "Cast" not in names
    for name, message in served.messages.items():
        hint = message.hint
        is_request = isinstance(hint, type) and issubclass(hint, events.Request)
        form = {"type": name, "call": is_request or only_calls, "fixed": False}
        if hint is str:
            yield form | {"label": "text", "example": None}
        elif get_origin(hint) is Literal or (isinstance(hint, type) and issubclass(hint, Enum)):
            for value in hint.__args__ if get_origin(hint) else hint:
                label = value.name if isinstance(value, Enum) else str(value)
                yield form | {"label": label, "example": _example([value]), "fixed": True}
        else:
            yield form | {"label": name, "example": _example(samples(hint))}


def _example(values: list[Any]) -> str:
    return json.dumps(jsonable(values[0]), ensure_ascii=False) if values else "{}"


router.add_api_route("/inspector/runs", run_list.runs)


@router.get("/inspector/run")
async def one_run(ctx: Ctx, inspector: InspectorDep, run: str) -> Response:
    info = await ctx.get_run(run)
    first, _ = await ctx.store._step_range(info.id)
    return JsonResponse(
        _pick(info, "id", "machine", "status", "step", "started", "unread")
        | {"first": first, "ended": info.status in ENDED}
        | {"shown_status": "turn failed" if info.turn_error else shown_status(info)}
        | {"error": info.error and redact(truncate(info.error, 10_000))}
        | {"approvals": await inspector.cards(ctx.store, info)}
        | {"questions": list(map(question_card, info.questions[:PAGE_SIZE]))}
    )


class Edit(BaseModel):
    approval: str
    text: str


@router.post("/inspector/check-edit")
async def check_edit(ctx: Ctx, inspector: InspectorDep, run: str, body: Edit) -> Response:
    """Say what is wrong with edited arguments. Only the machine's code knows a tool's types."""
    ctx.require(ctx.access.may_decide, "approve or deny")
    info, tool = await ctx.get_run(run), None
    approval = next((item for item in info.approvals if item.id == body.approval), None)
    if approval and (served := inspector.machines.get(info.machine)):
        with suppress(LookupError, Unreadable):  # The agent checks the edit in any case.
            tool = await tool_of(ctx.store, served.machine, approval)
    return JsonResponse({"problem": await asyncio.to_thread(edit_problem, body.text, tool)})


@router.get("/inspector/outcome")
async def outcome(ctx: Ctx, run: str, request: Text, step: StepNumber) -> Response:
    """Say how an approval or question ended, which still waited after `step`."""
    info = await ctx.get_run(run)
    if decision := await find_decision(ctx.store, info, request, step):
        return JsonResponse({"dropped": False, "text": describe_decision(decision)})
    if info.step > step + MAX_SEARCHED:
        return JsonResponse({"dropped": False, "text": "the timeline shows what became of it"})
    text = "the run ended first" if info.status in ENDED else "it timed out or was cancelled first"
    return JsonResponse({"dropped": True, "text": text})


def _pick(value: object, *names: str) -> dict[str, Any]:
    return {name: getattr(value, name) for name in names}


@router.get("/inspector/steps")
async def steps(
    ctx: Ctx, inspector: InspectorDep, run: str, first: StepNumber, limit: Limit = PAGE_SIZE
) -> Response:
    info = await ctx.get_run(run)
    reader, rows = await inspector.bookmarks.seek(ctx.store, info, first, first + limit - 1)
    entries = await asyncio.to_thread(lambda: [timeline_entry(apply_step(reader, r)) for r in rows])
    return JsonResponse(entries)


@router.get("/inspector/spent")
async def spent(ctx: Ctx, inspector: InspectorDep, run: str, step: StepNumber) -> Response:
    """Usage has its own route, so that showing a step need not wait for a long history."""
    stats = await inspector.stats(ctx.store, await ctx.get_run(run))
    failed = {"failed_requests": stats.failed_requests_until(step)}
    return JsonResponse(asdict(stats.usage_until(step)) | failed)


@router.get("/inspector/failures")
async def failures(ctx: Ctx, inspector: InspectorDep, run: str, step: StepNumber) -> Response:
    stats = await inspector.stats(ctx.store, await ctx.get_run(run))
    return JsonResponse(stats.failures_around(step))


@router.get("/inspector/step")
async def one_step(
    ctx: Ctx,
    inspector: InspectorDep,
    run: str,
    step: StepNumber,
    open: Text = "",
    closed: Text = "",
    aspect: Annotated[float, Query(ge=0.1, le=10)] = 2,
    width: Annotated[int, Query(ge=0, le=100_000)] = 0,
    chain: Text = "",
    messages: MessageCount = PAGE_SIZE,
) -> Response:
    info = await ctx.get_run(run)
    reader, row = await inspector.seek(ctx.store, info, step)
    declared = inspector.charts.get(info.machine, {})
    stats = RunStats(inspector.bookmarks) if declared else await inspector.stats(ctx.store, info)
    expanded = dict.fromkeys(open.split(","), True) | dict.fromkeys(closed.split(","), False)
    pane = await inspector.pane(ctx.store, info, step, chain, messages)
    view = StepView(info.machine, declared, stats, expanded, aspect, pane, width)
    return JsonResponse(await asyncio.to_thread(view.render, reader, row))


@router.get("/inspector/file")
async def one_file(
    ctx: Ctx,
    inspector: InspectorDep,
    run: str,
    step: StepNumber,
    number: Annotated[int, Query(ge=0)],
    chain: Text = "",
    messages: MessageCount = PAGE_SIZE,
) -> Response:
    """Return an attachment, by its number in the step's pane for this `chain` and `messages`."""
    info = await ctx.get_run(run)
    reader, row = await inspector.seek(ctx.store, info, step)
    pane = await inspector.pane(ctx.store, info, step, chain, messages)
    attachments = await asyncio.to_thread(pane.files, reader, row)
    if number >= len(attachments):
        raise ApiError(404, "NotFound", f"step {step} has no file {number}")
    return await asyncio.to_thread(file_response, attachments[number])


@router.post("/inspector/cast", status_code=202)
async def cast(
    ctx: Ctx, inspector: InspectorDep, run: str, body: Send, key: Key = None
) -> Response:
    """Send a message to a run whose machine this server knows but leaves to a worker to run."""
    info = await ctx.get_run(run)
    if (served := inspector.machines.get(info.machine)) is None:
        raise no_machine(info)
    message, key = served.parse_message(body.message, body.type), ctx.scoped_key(key)
    await ctx.map_errors(ctx.store.send(info.id, message, id=key, machine=served.machine))
    return Response(status_code=202)
