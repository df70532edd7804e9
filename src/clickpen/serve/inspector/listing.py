"""The list of runs: those that need a person first, and how many there are of each kind."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any, NamedTuple

from clickpen.serve.inspector.scene import cut
from clickpen.serve.problems import one_line
from clickpen.store.codec import reading
from clickpen.store.connection import Connection

MAX_STATES = 200  # that are offered as a filter

# A run that waits for an approval is `running` in the store for as long as it also has a task.
_STATUS = "CASE WHEN approvals <> '[]' THEN 'waiting' ELSE status END"
_ORDER = "CASE WHEN approvals <> '[]' THEN 0 WHEN status = 'parked' THEN 1 ELSE 2 END"
_COLUMNS = ("id", "name", "machine", "status", "state", "changed", "error", "approvals")


class Filter(NamedTuple):
    """`prefix` is the caller's. An empty part lets every run by."""

    prefix: str
    search: str
    status: str
    state: str


def listing(db: Connection, wanted: Filter, offset: int, limit: int) -> dict[str, Any]:
    """Each count heeds every filter but its own."""
    where, values = "substr(id, 1, ?) = ?", [len(wanted.prefix), wanted.prefix]
    if wanted.search:
        pattern = wanted.search.replace("!", "!!").replace("%", "!%").replace("_", "!_")
        where += " AND lower(id || ' ' || coalesce(name, '')) LIKE lower(?) ESCAPE '!'"
        values.append(f"%{pattern}%")
    statuses, states = Counter[str](), Counter[str]()
    groups = f"SELECT {_STATUS}, state, count(*) FROM clickpen_runs WHERE {where} GROUP BY 1, 2"
    for status, state, count in db.rows(groups, *values):
        statuses[status] += count * (wanted.state in ("", state))
        states[state] += count * (wanted.status in ("", status))
    for column, value in ((_STATUS, wanted.status), ("state", wanted.state)):
        if value:
            where, values = f"{where} AND {column} = ?", [*values, value]
    rows = db.rows(
        f"SELECT {', '.join(_COLUMNS)} FROM clickpen_runs WHERE {where} "
        f"ORDER BY {_ORDER}, started DESC, id LIMIT ? OFFSET ?",
        *(*values, limit, offset),
    )
    with reading():
        return {
            "total": statuses[wanted.status] if wanted.status else statuses.total(),
            "statuses": +statuses,
            "states": (+states).most_common(MAX_STATES),
            "runs": [_run(dict(zip(_COLUMNS, row, strict=True))) for row in rows],
        }


def _run(run: dict[str, Any]) -> dict[str, Any]:
    names = dict.fromkeys(each["@Approval"]["name"] for each in json.loads(run.pop("approvals")))
    error = run["error"] and cut(one_line(json.loads(run["error"])), 200)
    return run | {"waits": cut(", ".join(names), 200), "error": error}
