"""A worker's reads: which runs are due, and what has become of those that it follows."""

from __future__ import annotations

import sys
import time
from typing import NamedTuple

from clickpen.store import commits, inbox
from clickpen.store.connection import Connection, marks
from clickpen.store.row_reader import Row

LATEST = sys.maxsize  # as the step of an `Subscription` that wants no rows


class PollFilter(NamedTuple):
    machines: list[str]
    newer: list[str]  # machines' names, each followed by versions that this worker cannot read
    limit: int


class Subscription(NamedTuple):
    """How far a follower has come with one run."""

    step: int
    current: bool  # whether it can go on from that step, with no earlier rows
    every_step: bool  # whether it wants each step since, or only the latest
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
    due: DueRun | None  # if it is due, and has no owner
    rows: list[Row]
    replies: dict[int, str]


class PollResult(NamedTuple):
    due: list[DueRun]
    next_due: float | None  # when the next run of any is due
    updates: dict[str, RunUpdate]
    seconds: float  # that the look took


def poll(
    db: Connection, worker: str, search: PollFilter, now: float, interests: dict[str, Subscription]
) -> PollResult:
    began, (machines, newer, limit) = time.monotonic(), search
    columns = "SELECT id, machine, versions, step FROM clickpen_runs WHERE due <= ?"
    shunned = f"AND machine || versions NOT IN ({marks(newer)})" if newer else ""
    ours = db.rows(f"{columns} AND owner || '' = ?", now, worker)  # not by the index of owners
    free = db.rows(
        f"{columns} AND owner IS NULL AND (keeper = ? OR machine IN ({marks(machines)})) "
        f"{shunned} ORDER BY due LIMIT ?",
        *(now, worker, *machines, *newer, limit),
    )
    (soon,) = db.row("SELECT min(due) FROM clickpen_runs WHERE due > ?", now)
    due = [DueRun(*row)._replace(ours=True) for row in ours] + [DueRun(*row) for row in free]
    return PollResult(due, soon, run_updates(db, interests, now), time.monotonic() - began)


def run_updates(
    db: Connection, interests: dict[str, Subscription], now: float
) -> dict[str, RunUpdate]:
    """A run that is not in the store is left out."""
    ids, found = list(interests), {}
    replies = inbox.replies(db, [(id, call) for id in ids for call in interests[id].calls])
    columns = "id, machine, versions, step, started, status, owner, due"
    for at in range(0, len(ids), 500):
        some = ids[at : at + 500]
        these = db.rows(f"SELECT {columns} FROM clickpen_runs WHERE id IN ({marks(some)})", *some)
        for id, machine, versions, step, started, status, owner, when in these:
            seen, current, every, _ = interests[id]
            if step <= seen:
                rows = []
            elif current:
                rows = commits.steps(db, id, seen + 1, step)
            else:
                rows = commits.rows_from_checkpoint(db, id, seen + 1 if every else step, step)
            free = owner is None and when is not None and when <= now
            due = DueRun(id, machine, versions, step) if free else None
            found[id] = RunUpdate(
                machine, started, status in inbox.ENDED, due, rows, replies.get(id, {})
            )
    return found
