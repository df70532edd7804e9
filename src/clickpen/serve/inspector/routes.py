"""The page, and what it reads. These routes are the page's own, and no part of the API.

Each is for a caller who `may_inspect`, and reaches a run only through the `Visit`.
"""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import cache, cached_property
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Query, Request
from starlette.responses import Response

from clickpen.core.approvals import Approval
from clickpen.core.machine import AnyMachine
from clickpen.serve.auth import prefix
from clickpen.serve.inspector import charts, timeline
from clickpen.serve.inspector.forms import form
from clickpen.serve.inspector.listing import listing
from clickpen.serve.inspector.player import Bookmarks
from clickpen.serve.inspector.portrait import Portrait, Wishes
from clickpen.serve.inspector.scene import cut
from clickpen.serve.inspector.survey import Survey, Surveys
from clickpen.serve.problems import Problem, scrubbed
from clickpen.serve.runs import MAX_STEP, Key, Send
from clickpen.serve.shapes import Served
from clickpen.serve.visit import Visiting
from clickpen.serve.wire import Json
from clickpen.store.inbox import ENDED
from clickpen.store.listing import RunQuery

PAGE = 100  # runs or steps
MAX_MESSAGES = 10**6  # of a chain

_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'self'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}

Text = Annotated[str, Query(max_length=2_000, pattern=r"^[^\x00]*$")]
Number = Annotated[int, Query(ge=1, le=MAX_STEP)]
Limit = Annotated[int, Query(ge=1, le=PAGE)]


class Inspector:
    """What an app's page knows. `known` are the machines to draw, whether or not the app runs them.

    With `traces`, the runs are the explorer's findings, and the page offers to change nothing.
    """

    def __init__(self, known: Mapping[str, Served], traces: bool = False) -> None:
        self.known, self.traces, self.bookmarks = known, traces, Bookmarks()
        self.surveys = Surveys(self.bookmarks, known)

    @cached_property
    def charts(self) -> dict[str, dict[str, charts.Chart]]:
        return {name: charts.declared(served.machine) for name, served in self.known.items()}

    @cached_property
    def forms(self) -> list[dict[str, Any]]:
        return [form(served) for served in self.known.values()]


def introduce(app: FastAPI, machines: Mapping[str, AnyMachine], *, traces: bool = False) -> None:
    """Tell the page of an app that runs nothing about these machines."""
    app.state.inspector = Inspector({n: Served(n, each) for n, each in machines.items()}, traces)


async def _inspector(request: Request, visit: Visiting) -> Inspector:
    visit.require(visit.access.may_inspect, "inspect runs")
    if not hasattr(state := request.app.state, "inspector"):
        state.inspector = Inspector(visit.served)
    inspector: Inspector = state.inspector
    return inspector


Inspecting = Annotated[Inspector, Depends(_inspector)]

router = APIRouter(include_in_schema=False, dependencies=[Depends(_inspector)])


@cache
def _static() -> dict[str, bytes]:
    folder = files(__package__) / "static"
    return {each.name: each.read_bytes() for each in folder.iterdir() if each.is_file()}


@router.get("/")
async def page() -> Response:
    return await static("index.html")


@router.get("/inspector/static/{name}")
async def static(name: str) -> Response:
    if name not in _static() or not (kind := _TYPES.get(name.rpartition(".")[2])):
        raise Problem(404, "NotFound", f"the page has no file {name!r:.100}")
    return Response(_static()[name], media_type=kind, headers={"Content-Security-Policy": _POLICY})


@router.get("/inspector/about")
async def about(visit: Visiting, inspector: Inspecting) -> Response:
    machines = [each | {"served": each["name"] in visit.served} for each in inspector.forms]
    may_decide = visit.access.may_decide and not inspector.traces
    return Json({"machines": machines, "may_decide": may_decide, "traces": inspector.traces})


@router.get("/inspector/runs")
async def runs(
    visit: Visiting,
    search: Text = "",
    status: Text = "",
    state: Text = "",
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Limit = PAGE,
) -> Response:
    wanted = RunQuery(prefix=prefix(visit.access), search=search, state=state, shown_status=status)
    return Json(await listing(visit.store, wanted, offset, limit))


@router.get("/inspector/run")
async def one_run(visit: Visiting, run: str) -> Response:
    info = await visit.run(run)
    first, _ = await visit.store._step_range(info.id)
    names = "id", "machine", "status", "step", "started", "unread"
    return Json(
        {name: getattr(info, name) for name in names}
        | {"first": first, "ended": info.status in ENDED}
        | {"error": info.error and scrubbed(cut(info.error, 10_000))}
        | {"approvals": list(map(_approval, info.approvals[:PAGE]))}
    )


def _approval(approval: Approval) -> dict[str, Any]:
    """Its arguments are text, which a browser cannot round, and in which nothing is invisible."""
    text = json.dumps(approval.arguments, indent=2, ensure_ascii=False)
    shown = "".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text)
    names = "id", "name", "why", "since"
    return {name: getattr(approval, name) for name in names} | {"arguments": shown}


@router.get("/inspector/steps")
async def steps(
    visit: Visiting, inspector: Inspecting, run: str, first: Number, limit: Limit = PAGE
) -> Response:
    info = await visit.run(run)
    reader, rows = await inspector.bookmarks.read(visit.store, info, first, first + limit - 1)
    return Json(await asyncio.to_thread(timeline.page, reader, rows))


@router.get("/inspector/spent")
async def spent(visit: Visiting, inspector: Inspecting, run: str, step: Number) -> Response:
    """Apart from the step, which need not wait while a long history is read."""
    survey = await inspector.surveys.of(visit.store, await visit.run(run))
    return Json(asdict(survey.spent(step)))


@router.get("/inspector/step")
async def one_step(
    visit: Visiting,
    inspector: Inspecting,
    run: str,
    step: Number,
    open: Text = "",
    closed: Text = "",
    aspect: Annotated[float, Query(ge=0.1, le=10)] = 2,
    chain: Annotated[int, Query(ge=0)] = 0,
    messages: Annotated[int, Query(ge=1, le=MAX_MESSAGES)] = PAGE,
) -> Response:
    info = await visit.run(run)
    reader, rows = await inspector.bookmarks.read(visit.store, info, step, step)
    if not rows:
        raise Problem(404, "NotFound", f"the run has no step {step}")
    declared = inspector.charts.get(info.machine, {})
    survey = Survey() if declared else await inspector.surveys.of(visit.store, info)
    chosen = dict.fromkeys(open.split(","), True) | dict.fromkeys(closed.split(","), False)
    portrait, wishes = (
        Portrait(info.machine, declared, survey),
        Wishes(chosen, aspect, chain, messages),
    )
    return Json(await asyncio.to_thread(portrait.of, reader, rows[0], wishes))


@router.post("/inspector/cast", status_code=202)
async def cast(
    visit: Visiting, inspector: Inspecting, run: str, body: Send, key: Key = None
) -> Response:
    """To a run that this server knows the machine of, and leaves to a worker."""
    info = await visit.run(run)
    if (served := inspector.known.get(info.machine)) is None:
        raise Problem(409, "NoMachine", f"this server does not have the machine {info.machine}")
    message = served.read_message(body.message, body.type)
    await visit.outcome(
        visit.store.send(info.id, message, id=visit.key(key), machine=served.machine)
    )
    return Response(status_code=202)
