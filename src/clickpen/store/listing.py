"""Lists of runs. Each query has one form in SQL, and one over `RunInfo`s for Temporal."""

from __future__ import annotations

import json
from collections import Counter
from typing import NamedTuple

from clickpen.store import inbox
from clickpen.store.codec import reading
from clickpen.store.connection import Connection
from clickpen.store.history import RunInfo

# A run that waits for an approval is `running` in the store for as long as it also has a task.
_SHOWN_STATUS = "CASE WHEN approvals <> '[]' THEN 'waiting' ELSE status END"
_URGENCY = "CASE WHEN approvals <> '[]' THEN 0 WHEN status = 'parked' THEN 1 ELSE 2 END"


def _shown_status(run: RunInfo) -> str:
    return "waiting" if run.approvals else run.status


def _urgency(run: RunInfo) -> int:
    if run.approvals:
        return 0
    return 1 if run.status == "parked" else 2


class RunQuery(NamedTuple):
    """The conditions on a list of runs. An empty field matches every run."""

    id: str = ""
    prefix: str = ""  # of the id
    search: str = ""  # a part of the id or name, in any case
    machine: str = ""
    state: str = ""
    status: str = ""
    shown_status: str = ""  # like `status`, but any run with an approval is "waiting"

    def matches(self, run: RunInfo) -> bool:
        return (
            self.id in ("", run.id)
            and run.id.startswith(self.prefix)
            and self.search.lower() in f"{run.id} {run.name or ''}".lower()
            and self.machine in ("", run.machine)
            and self.state in ("", run.state)
            and self.status in ("", run.status)
            and self.shown_status in ("", _shown_status(run))
        )

    def sql(self) -> tuple[str, list[str]]:
        """Return a WHERE condition and its parameters."""
        escaped = self.search.replace("!", "!!").replace("%", "!%").replace("_", "!_")
        pattern = f"%{escaped}%" if escaped else ""
        conditions = {
            "id = ?": self.id,
            f"substr(id, 1, {len(self.prefix)}) = ?": self.prefix,
            "lower(id || ' ' || coalesce(name, '')) LIKE lower(?) ESCAPE '!'": pattern,
            "machine = ?": self.machine,
            "state = ?": self.state,
            "status = ?": self.status,
            f"{_SHOWN_STATUS} = ?": self.shown_status,
        }
        given = {condition: value for condition, value in conditions.items() if value}
        return " AND ".join(given) or "1 = 1", list(given.values())


class Overview(NamedTuple):
    """A page of runs, with those that need a person first, and then the newest."""

    runs: list[RunInfo]
    counts: dict[tuple[str, str], int]  # by shown status and state, without those two conditions


def runs(
    db: Connection, wanted: RunQuery, limit: int, offset: int, order: str = "started DESC, id"
) -> list[RunInfo]:
    where, values = wanted.sql()
    found = db.rows(
        "SELECT id, machine, name, status, state, step, started, changed, posted - taken, error, "
        f"approvals FROM clickpen_runs WHERE {where} ORDER BY {order} LIMIT ? OFFSET ?",
        *(*values, limit, offset),
    )
    with reading():
        return [
            RunInfo(
                *row[:9], row[9] and json.loads(row[9]), tuple(inbox.builtin_codec().loads(row[10]))
            )  # type: ignore[call-arg]
            for row in found
        ]


def overview(db: Connection, wanted: RunQuery, limit: int, offset: int) -> Overview:
    where, values = wanted._replace(shown_status="", state="").sql()
    sql = f"SELECT {_SHOWN_STATUS}, state, count(*) FROM clickpen_runs WHERE {where} GROUP BY 1, 2"
    counts = {(status, state): count for status, state, count in db.rows(sql, *values)}
    return Overview(runs(db, wanted, limit, offset, f"{_URGENCY}, started DESC, id"), counts)


def overview_of(listed: list[RunInfo], wanted: RunQuery, limit: int, offset: int) -> Overview:
    """Return the overview of these runs, as `overview` does for a table."""
    counted = filter(wanted._replace(shown_status="", state="").matches, listed)
    counts = Counter(sorted((_shown_status(run), run.state) for run in counted))
    found = sorted(filter(wanted.matches, listed), key=lambda r: (_urgency(r), -r.started, r.id))
    return Overview(found[offset : offset + limit], counts)
