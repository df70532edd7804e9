"""The inspector's list of runs. `routes.py` puts it behind the same guards as its own routes."""

import time
from collections import Counter
from typing import Annotated, Any

from fastapi import Query, Response

from clickpen.serve.auth import id_prefix
from clickpen.serve.context import Ctx
from clickpen.serve.errors import redacted_line
from clickpen.serve.inspector.timeline import truncate
from clickpen.serve.routes import Offset
from clickpen.serve.schemas import JsonResponse
from clickpen.store import RunInfo
from clickpen.store.listing import ERROR_LABELS, RunQuery, error_label, shown_status

PAGE_SIZE = 100
MAX_STATE_FILTERS = 200

_NO_NUL = r"^[^\x00]*$"
Text = Annotated[str, Query(max_length=2_000, pattern=_NO_NUL)]


async def runs(
    ctx: Ctx,
    search: Text = "",
    status: Text = "",
    state: Text = "",
    ids: Annotated[str, Query(pattern=_NO_NUL)] = "",
    until: Annotated[float, Query(ge=0, allow_inf_nan=False)] = 0,
    offset: Offset = 0,
    limit: Annotated[int, Query(ge=1, le=PAGE_SIZE)] = PAGE_SIZE,
) -> Response:
    """List runs, with those that need a person first. Each count ignores only its own filter.

    A page that holds its rows in place asks for them again by `ids`, one to a line. It gets further
    rows by giving the `time` of its first answer as `until`, which leaves out the newer runs.
    """
    among = tuple(ids.split("\n")[:PAGE_SIZE]) if ids else ()
    query = RunQuery(prefix=id_prefix(ctx.access), search=search, state=state, shown_status=status)
    query, now = query._replace(among=among, started_by=until), time.time()
    infos, counts = await ctx.store._overview(query, limit, offset)
    statuses, states = Counter[str](), Counter[str]()
    for (run_status, run_state), count in counts.items():
        is_selected = run_status == status if status else run_status not in ERROR_LABELS
        statuses[run_status] += count if state in ("", run_state) else 0
        states[run_state] += count if is_selected else 0
    total = states[state] if state else states.total()
    filters = {"statuses": +statuses, "states": (+states).most_common(MAX_STATE_FILTERS)}
    items = list(map(_list_item, infos))
    return JsonResponse({"total": total, "time": now, **filters, "runs": items})


def _list_item(info: RunInfo) -> dict[str, Any]:
    error = info.error or info.turn_error or info.call_error
    return {name: getattr(info, name) for name in ("id", "name", "machine", "state", "changed")} | {
        "status": error_label(info) or shown_status(info),
        "error": error and truncate(redacted_line(error)),
        "waits": truncate(", ".join(dict.fromkeys(approval.name for approval in info.approvals))),
        "asks": truncate(f"Asks: {info.questions[0].text}") if info.questions else "",
    }
