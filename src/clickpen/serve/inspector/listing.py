"""The list of runs: those that need a person first, and how many there are of each kind."""

from __future__ import annotations

from collections import Counter
from typing import Any

from clickpen.serve.inspector.scene import cut
from clickpen.serve.problems import one_line
from clickpen.store import RunInfo, Store
from clickpen.store.listing import RunQuery

MAX_STATES = 200  # that are offered as a filter

_FIELDS = ("id", "name", "machine", "status", "state", "changed")


async def listing(store: Store, wanted: RunQuery, offset: int, limit: int) -> dict[str, Any]:
    """Each count heeds every filter but its own."""
    runs, counts = await store._overview(wanted, limit, offset)
    statuses, states = Counter[str](), Counter[str]()
    for (status, state), count in counts.items():
        statuses[status] += count if wanted.state in ("", state) else 0
        states[state] += count if wanted.shown_status in ("", status) else 0
    return {
        "total": statuses[wanted.shown_status] if wanted.shown_status else statuses.total(),
        "statuses": +statuses,
        "states": (+states).most_common(MAX_STATES),
        "runs": [_run(run) for run in runs],
    }


def _run(run: RunInfo) -> dict[str, Any]:
    waits = ", ".join(dict.fromkeys(approval.name for approval in run.approvals))
    error = run.error and cut(one_line(run.error), 200)
    fields = {name: getattr(run, name) for name in _FIELDS}
    return fields | {"error": error, "waits": cut(waits, 200)}
