"""The SQL that finds due runs, at a cost that does not grow with the runs that are not wanted.

Runs without an owner are indexed in groups: by machine and data versions, with the unreadable ones
apart. A poll steps from group to group, and reads only a page of each group that it serves.

Each condition is the very expression of an index in `upgrade.py`. A plain `due <= ?` would let a
planner with stale statistics choose the index of all due runs.
"""

import json
import time
from typing import Any, NamedTuple, TypeAlias

from clickpen.store.commits import (
    IS_UNREADABLE,
    UNREADABLE,
    DueRun,
    RunUpdate,
    Subscription,
    run_updates,
)
from clickpen.store.database import PAGE, Connection, StatementResult

FREE_AT = "(CASE WHEN owner IS NULL THEN due END)"
GROUP = f"(machine || versions || CASE WHEN {IS_UNREADABLE} THEN '!' ELSE '' END)"
DUE_OWNER = "(CASE WHEN due IS NOT NULL THEN owner END)"  # An owned run is due only for a message.

Cursor: TypeAlias = tuple[float, float, str]  # the `due`, `changed` and `id` of a page's last run

_SELECT = f"SELECT id, machine, versions, step, {FREE_AT}, changed FROM clickpen_runs"
_FREE = f"FROM clickpen_runs WHERE {FREE_AT} IS NOT NULL"
_FIRST = f"{_FREE} AND {GROUP} = g.label ORDER BY {FREE_AT} LIMIT 1"
_GROUPS = f"""
WITH RECURSIVE g (label) AS (
    SELECT (SELECT {GROUP} {_FREE} ORDER BY {GROUP} LIMIT 1)
    UNION ALL
    SELECT (SELECT {GROUP} {_FREE} AND {GROUP} > g.label ORDER BY {GROUP} LIMIT 1)
    FROM g WHERE g.label IS NOT NULL
)
SELECT label, (SELECT machine {_FIRST}), (SELECT due {_FIRST}) FROM g WHERE label IS NOT NULL"""


class PollFilter(NamedTuple):
    machines: list[str]
    newer: list[str]  # the `machine + versions` of runs to skip, because newer code wrote them
    limit: int


class PollResult(NamedTuple):
    due: list[DueRun]
    next_due: float | None  # the next time at which any run is due
    updates: dict[str, RunUpdate]
    seconds: float  # how long the poll took
    cursors: dict[str, Cursor]  # where the next poll goes on in each group of unreadable runs


def poll(
    db: Connection,
    worker: str,
    wanted: PollFilter,
    now: float,
    followed: dict[str, Subscription],
    cursors: dict[str, Cursor],
) -> PollResult:
    """Find due runs, oldest first. Unreadable runs get the room that is left, and take turns."""
    began, (machines, newer, limit) = time.monotonic(), wanted
    # Given an equality, SQLite would scan the table if its statistics had seen only one owner.
    owned = db.queue(f"{_SELECT} WHERE {DUE_OWNER} >= ? AND {DUE_OWNER} <= ?", worker, worker)
    where = f"keeper = ? AND {FREE_AT} <= ? ORDER BY {FREE_AT} LIMIT ?"
    pages = [db.queue(f"{_SELECT} WHERE {where}", worker, now, limit)]
    next_due = db.queue("SELECT min(due) FROM clickpen_runs WHERE due > ?", now)
    groups = [
        group
        for group, machine in _due_groups(db, now)
        if machine in machines and group.removesuffix("!") not in newer
    ]
    for group in groups:
        if not group.endswith("!"):
            pages += _queue_page(db, group, now, None, limit)
    found = {row[0]: row for page in pages for row in page.rows if row[1] + row[2] not in newer}
    free = sorted(found.values(), key=lambda row: row[4:])[:limit]
    next_cursors: dict[str, Cursor] = {}
    for group in groups:
        if group.endswith("!"):
            rows, cursor = _read_page(db, group, now, cursors.get(group), limit - len(free))
            free += [row for row in rows if row[0] not in found]
            next_cursors |= {group: cursor} if cursor else {}
    due = [DueRun(*row[:4])._replace(owned=True) for row in owned.rows]
    due += [DueRun(*row[:4]) for row in free]
    updates = run_updates(db, followed, now)
    return PollResult(due, next_due.row[0], updates, time.monotonic() - began, next_cursors)


def unserved_runs(
    db: Connection, machines: list[str], now: float, cursors: dict[str, Cursor]
) -> dict[str, tuple[list[DueRun], Cursor | None]]:
    """Return a page of each group of due runs of other machines, and the cursor of its next."""
    pages = {}
    for group, machine in _due_groups(db, now):
        if machine not in machines:
            rows, cursor = _read_page(db, group, now, cursors.get(group), PAGE)
            pages[group] = [DueRun(*row[:4]) for row in rows], cursor
    return pages


def mark_newer(db: Connection, reasons: dict[str, str], now: float) -> None:
    """Give a reason to a page of the due runs that are not polled for, by `machine + versions`."""
    for group, reason in reasons.items():
        error = json.dumps(UNREADABLE + reason)
        for id, *_ in sorted(_read_page(db, group, now, None, PAGE)[0]):
            sql = f"UPDATE clickpen_runs SET error = ? WHERE id = ? AND {FREE_AT} + 0 <= ?"
            db.queue(sql, error, id, now)


def _due_groups(db: Connection, now: float) -> list[tuple[str, str]]:
    """Return each group that has a due run, with its machine."""
    return [(group, machine) for group, machine, due in db.rows(_GROUPS) if due <= now]


def _read_page(
    db: Connection, group: str, now: float, after: Cursor | None, limit: int
) -> tuple[list[Any], Cursor | None]:
    """Return a page of a group's due runs, and the next page's cursor, or None after the last."""
    if limit <= 0:
        return [], after
    rows = [row for part in _queue_page(db, group, now, after, limit) for row in part.rows][:limit]
    return rows, (rows[-1][4], rows[-1][5], rows[-1][0]) if len(rows) == limit else None


def _queue_page(
    db: Connection, group: str, now: float, after: Cursor | None, limit: int
) -> list[StatementResult]:
    """SQLite cannot seek to a row value in an index of expressions, so a cursor takes three."""

    def select(where: str, order: str, *values: object) -> StatementResult:
        sql = f"{_SELECT} WHERE {GROUP} = ? AND {where} ORDER BY {order} LIMIT ?"
        return db.queue(sql, group, *values, limit)

    if after is None:
        return [select(f"{FREE_AT} <= ?", f"{FREE_AT}, changed, id || ''", now)]
    due, changed, id = after
    return [
        select(f"{FREE_AT} = ? AND changed = ? AND id || '' > ?", "id || ''", due, changed, id),
        select(f"{FREE_AT} = ? AND changed > ?", "changed, id || ''", due, changed),
        select(f"{FREE_AT} > ? AND {FREE_AT} <= ?", f"{FREE_AT}, changed, id || ''", due, now),
    ]
