"""The inspector's list of runs. `routes.py` puts it behind the same guards as its own routes."""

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
from clickpen.store.listing import RunQuery

PAGE_SIZE = 100
MAX_STATE_FILTERS = 200

Filter = Annotated[str, Query(max_length=2_000, pattern=r"^[^\x00]*$")]


async def runs(
    ctx: Ctx,
    search: Filter = "",
    status: Filter = "",
    state: Filter = "",
    offset: Offset = 0,
    limit: Annotated[int, Query(ge=1, le=PAGE_SIZE)] = PAGE_SIZE,
) -> Response:
    """List runs, with those that need a person first. Each count ignores only its own filter."""
    query = RunQuery(prefix=id_prefix(ctx.access), search=search, state=state, shown_status=status)
    infos, counts = await ctx.store._overview(query, limit, offset)
    statuses, states = Counter[str](), Counter[str]()
    for (run_status, run_state), count in counts.items():
        statuses[run_status] += count if state in ("", run_state) else 0
        states[run_state] += count if status in ("", run_status) else 0
    total = statuses[status] if status else statuses.total()
    filters = {"statuses": +statuses, "states": (+states).most_common(MAX_STATE_FILTERS)}
    return JsonResponse({"total": total, **filters, "runs": list(map(_list_item, infos))})


def _list_item(info: RunInfo) -> dict[str, Any]:
    waits = truncate(", ".join(dict.fromkeys(approval.name for approval in info.approvals)))
    item = {
        name: getattr(info, name)
        for name in ("id", "name", "machine", "status", "state", "changed")
    }
    item["asks"] = truncate(f"Asks: {info.questions[0].text}") if info.questions else ""
    return item | {"error": info.error and truncate(redacted_line(info.error)), "waits": waits}
