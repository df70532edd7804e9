"""Lists of runs. Each query has one form in SQL, and one over `RunInfo`s for Temporal."""

import json
import re
import sys
from collections import Counter
from typing import NamedTuple

from clickpen.store import last_errors
from clickpen.store.codec import as_unreadable
from clickpen.store.commits import IS_UNREADABLE, UNREADABLE
from clickpen.store.database import Connection
from clickpen.store.history import RunInfo, by_kind, with_last_error
from clickpen.store.inbox import ENDED, builtin_codec

MAX_SORTED = 10_000  # With more matches of a prefix, a listing walks from the newest run instead.

STATUS = f"CASE WHEN {IS_UNREADABLE} THEN 'unreadable' ELSE status END"
# A run that someone has stopped is `failed` there, and only its error tells it from the others.
_STOPPED = re.compile("Stopped: .* was stopped", re.DOTALL)
# A run that waits for an approval is `running` in the store for as long as it also has a task.
_SHOWN_STATUS = (
    f"CASE WHEN approvals <> '[]' AND NOT {IS_UNREADABLE} THEN 'waiting' "
    "WHEN status = 'failed' AND substr(error, 2, 9) = 'Stopped: ' "
    "AND substr(error, length(error) - 12) = ' was stopped\"' THEN 'stopped' "
    f"ELSE {STATUS} END"
)
# As a shown status, each of these selects and counts a part of the idle and done runs.
ERROR_LABELS = {"turn failed": "turn", "call failed": "call"}
_URGENCY = (
    f"CASE WHEN approvals <> '[]' THEN 0 WHEN status = 'parked' OR {IS_UNREADABLE} THEN 1 "
    "ELSE 2 END"
)
_ERROR = (
    f"CASE WHEN {IS_UNREADABLE} THEN '\"' || substr(error, {len(UNREADABLE) + 2}) ELSE error END"
)


def shown_status(run: RunInfo) -> str:
    """Return the status for a person, which is "waiting" or "stopped" wherever that is true."""
    if run.status == "failed" and _STOPPED.fullmatch(run.error or ""):
        return "stopped"
    waits = (run.approvals or run.questions) and run.status != "unreadable"
    return "waiting" if waits else run.status


def error_label(run: RunInfo) -> str:
    return "turn failed" if run.turn_error else "call failed" if run.call_error else ""


def _urgency(run: RunInfo) -> int:
    if run.approvals or run.questions:
        return 0
    return 1 if run.status in ("parked", "unreadable") else 2


class RunQuery(NamedTuple):
    """The conditions on a list of runs. An empty field matches every run."""

    id: str = ""
    prefix: str = ""  # the start of the id
    search: str = ""  # a part of the id or name, in any case
    machine: str = ""
    state: str = ""
    status: str = ""
    shown_status: str = ""  # what `shown_status()` returns, or one of `ERROR_LABELS`
    unended: bool = False
    among: tuple[str, ...] = ()  # ids
    started_by: float = 0

    def matches(self, run: RunInfo) -> bool:
        return (
            self.id in ("", run.id)
            and (not self.among or run.id in self.among)
            and (not self.started_by or run.started <= self.started_by)
            and run.id.startswith(self.prefix)
            and self.search.lower() in f"{run.id} {run.name or ''}".lower()
            and self.machine in ("", run.machine)
            and self.state in ("", run.state)
            and self.status in ("", run.status)
            and self.shown_status in ("", shown_status(run), error_label(run))
            and not (self.unended and run.status in ENDED)
        )

    def sql(self) -> tuple[str, list[object]]:
        """Return a WHERE condition and its parameters."""
        escaped = self.search.replace("!", "!!").replace("%", "!%").replace("_", "!_")
        pattern = f"%{escaped}%" if escaped else ""
        error_kind = ERROR_LABELS.get(self.shown_status, "")
        conditions = {
            "id = ?": self.id,
            "started <= ?": self.started_by,
            # PostgreSQL would take an equality to be rare, and so sort the table.
            f"CASE WHEN substr(id, 1, {len(self.prefix)}) = ? THEN 1 ELSE 0 END <> 0": self.prefix,
            "lower(id || ' ' || coalesce(name, '')) LIKE lower(?) ESCAPE '!'": pattern,
            "machine = ?": self.machine,
            "state = ?": self.state,
            f"{STATUS} = ?": self.status,
            f"{_SHOWN_STATUS} = ?": "" if error_kind else self.shown_status,
            f"{STATUS} IN {last_errors.STATUSES} AND {last_errors.HAS_KIND}": error_kind,
            "status NOT IN ('done', ?)": "failed" if self.unended else "",
        }
        given = {condition: value for condition, value in conditions.items() if value}
        clauses = [*given]
        if self.among:
            clauses.append(f"id IN ({','.join('?' * len(self.among))})")
        return " AND ".join(clauses) or "1 = 1", [*given.values(), *self.among]


class Overview(NamedTuple):
    """A page of runs, with those that need a person first, and then the newest."""

    runs: list[RunInfo]
    counts: dict[tuple[str, str], int]  # by shown status and state, without those two conditions


def runs(
    db: Connection, query: RunQuery, limit: int, offset: int, order: str = "started DESC, id"
) -> list[RunInfo]:
    where, values = query.sql()
    table = "clickpen_runs"
    if query.id:  # A subquery with a limit keeps the planner on the subquery's index.
        table, values = f"(SELECT * FROM {table} WHERE id = ? LIMIT 1) AS r", [query.id, *values]
    elif query.prefix and (bounds := _bounds_if_rare(db, query.prefix)):
        table, values = f"(SELECT * {_with_prefix(db)}) AS r", [*bounds, *values]
    columns = f"id, machine, name, {STATUS}, state, step, started, changed, posted - taken"
    sql = f"SELECT {columns}, {_ERROR}, approvals FROM {table} WHERE {where} ORDER BY {order}"
    rows, loads = db.rows(f"{sql} LIMIT ? OFFSET ?", *values, limit, offset), builtin_codec().loads
    with as_unreadable():
        found = [
            RunInfo(*head, error and json.loads(error), *by_kind(loads(approvals)))  # type: ignore[call-arg]
            for *head, error, approvals in rows
        ]
        errors = last_errors.fetch(db, [r.id for r in found if r.status in last_errors.STATUSES])
    return [with_last_error(run, errors.get((run.id, run.started, run.step))) for run in found]


def _with_prefix(db: Connection) -> str:
    id = f"(id || '') {db.bytewise}"
    return f"FROM clickpen_runs WHERE {id} >= ? AND {id} < ? ORDER BY {id} LIMIT {MAX_SORTED}"


def _bounds_if_rare(db: Connection, prefix: str) -> list[str]:
    """Return the range of ids with this prefix, if it has so few runs that sorting is cheapest."""
    bounds = [prefix, prefix + chr(sys.maxunicode)]  # No id has that unprintable character.
    (count,) = db.row(f"SELECT count(*) FROM (SELECT 1 {_with_prefix(db)}) AS r", *bounds)
    return bounds if count < MAX_SORTED else []


def overview(db: Connection, query: RunQuery, limit: int, offset: int) -> Overview:
    counted, order = query._replace(shown_status="", state=""), f"{_URGENCY}, started DESC, id"
    counts = _counts(db, counted)
    if last_errors.has_table(db):
        for label in ERROR_LABELS:
            for (_, state), count in _counts(db, counted._replace(shown_status=label)).items():
                counts[label, state] = counts.get((label, state), 0) + count
    elif query.shown_status in ERROR_LABELS:
        return Overview([], counts)
    return Overview(runs(db, query, limit, offset, order), counts)


def _counts(db: Connection, query: RunQuery) -> dict[tuple[str, str], int]:
    where, values = query.sql()
    sql = f"SELECT {_SHOWN_STATUS}, state, count(*) FROM clickpen_runs WHERE {where} GROUP BY 1, 2"
    return {(status, state): count for status, state, count in db.rows(sql, *values)}


def overview_of(listed: list[RunInfo], query: RunQuery, limit: int, offset: int) -> Overview:
    """Return the overview of these runs, as `overview` does for a table."""
    counted = list(filter(query._replace(shown_status="", state="").matches, listed))
    counts = Counter(sorted((shown_status(run), run.state) for run in counted))
    counts.update((label, run.state) for run in counted if (label := error_label(run)))
    runs = sorted(filter(query.matches, counted), key=lambda r: (_urgency(r), -r.started, r.id))
    return Overview(runs[offset : offset + limit], counts)
