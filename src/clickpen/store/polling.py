"""A worker's SQL reads: which runs are due, and what has happened to the runs that it follows."""

import sys
import time
from typing import NamedTuple

from clickpen.store import commits, inbox
from clickpen.store.connection import PAGE, Connection
from clickpen.store.row_reader import Row

LATEST = sys.maxsize  # the `step` of a subscription that wants no rows


class PollFilter(NamedTuple):
    machines: list[str]
    newer: list[str]  # a machine's name joined to each `versions` that this worker cannot read
    limit: int


class Subscription(NamedTuple):
    step: int  # the last step that the subscriber has seen
    current: bool  # True if it can continue from that step without a checkpoint
    every_step: bool  # False if it wants only the latest step
    calls: list[int]


class DueRun(NamedTuple):
    id: str
    machine: str
    versions: str
    step: int
    ours: bool = False


class RunUpdate(NamedTuple):
    machine: str
    started: float
    ended: bool
    due: DueRun | None  # set if the run is due and has no owner
    rows: list[Row]
    replies: dict[int, str]


class PollResult(NamedTuple):
    due: list[DueRun]
    next_due: float | None  # the next time at which any run is due
    updates: dict[str, RunUpdate]
    seconds: float  # how long the poll took


def poll(
    db: Connection, worker: str, wanted: PollFilter, now: float, followed: dict[str, Subscription]
) -> PollResult:
    began, (machines, newer, limit) = time.monotonic(), wanted
    select = "SELECT id, machine, versions, step FROM clickpen_runs WHERE due <= ?"
    # The concatenation makes the planner use the index of due runs, and not that of owners.
    owned = db.rows(f"{select} AND owner || '' = ?", now, worker)
    served = f"(keeper = ? OR machine IN ({_placeholders(machines)}))"
    readable = f"AND machine || versions NOT IN ({_placeholders(newer)})" if newer else ""
    sql = f"{select} AND owner IS NULL AND {served} {readable} ORDER BY due LIMIT ?"
    free = db.rows(sql, now, worker, *machines, *newer, limit)
    (next_due,) = db.row("SELECT min(due) FROM clickpen_runs WHERE due > ?", now)
    due = [DueRun(*row)._replace(ours=True) for row in owned] + [DueRun(*row) for row in free]
    return PollResult(due, next_due, run_updates(db, followed, now), time.monotonic() - began)


def run_updates(
    db: Connection, followed: dict[str, Subscription], now: float
) -> dict[str, RunUpdate]:
    """Return an update for each of these runs that is in the store."""
    ids, updates = list(followed), {}
    replies = inbox.fetch_replies(db, [(id, call) for id in ids for call in followed[id].calls])
    select = "SELECT id, machine, versions, step, started, status, owner, due FROM clickpen_runs"
    for start in range(0, len(ids), PAGE):
        page = ids[start : start + PAGE]
        runs = db.rows(f"{select} WHERE id IN ({_placeholders(page)})", *page)
        for id, machine, versions, step, started, status, owner, due_at in runs:
            seen, current, every_step, _ = followed[id]
            if step <= seen:
                rows = []
            elif current:
                rows = commits.steps(db, id, seen + 1, step)
            else:
                rows = commits.rows_from_checkpoint(db, id, seen + 1 if every_step else step, step)
            claimable = owner is None and due_at is not None and due_at <= now
            due = DueRun(id, machine, versions, step) if claimable else None
            ended = status in inbox.ENDED
            updates[id] = RunUpdate(machine, started, ended, due, rows, replies.get(id, {}))
    return updates


def _placeholders(values: list[str]) -> str:
    """Return the inside of `IN (...)`. Both databases accept NULL there, which matches nothing."""
    return ",".join("?" * len(values)) or "NULL"
