"""A worker's writes: taking a run, committing its steps, and letting it go.

A run has at most one owner. A commit names the owner and the step that it follows, so a worker that
has lost a run can write nothing more to it. A worker's one lease covers all that it owns.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from clickpen.store import inbox
from clickpen.store.connection import Connection
from clickpen.store.inbox import ENDED, InboxMessage
from clickpen.store.row_reader import Row

# Hides the owner from PostgreSQL's planner, which would go through all the worker's runs for one.
OURS = "id = ? AND coalesce(owner, '-') = ?"


class Summary(NamedTuple):
    """What can be said of a run without its machine. `error` and `approvals` are JSON."""

    versions: str
    status: str
    state: str
    error: str | None
    approvals: str
    aside: int  # the messages that it has taken and set aside


@dataclass(slots=True)
class Commit:
    """Turns of one run. Only `reopen` runs `errands`, which are calls of `inbox` functions."""

    run: str
    worker: str
    step: int  # before these turns
    consumed_before: int  # the number of the last message, before these turns
    consumed_after: int  # and after them
    time: float = 0
    summary: Summary | None = None
    rows: list[Row] = field(default_factory=list)
    outbox: list[inbox.OutboxItem] = field(default_factory=list)
    errands: list[tuple[Callable[..., None], tuple[Any, ...]]] = field(default_factory=list)


class ClaimRequest(NamedTuple):
    worker: str
    run: str
    machine: str
    after: int | None  # the last message that the worker has, if it has the run loaded


class ClaimResult(NamedTuple):
    """What an owner needs. With `rows` it must load the run, whatever it had before."""

    started: float
    consumed: int
    rows: list[Row]
    messages: list[tuple[int, InboxMessage]]
    replies: dict[int, str]


def create(db: Connection, commit: Commit, machine: str, name: str | None) -> bool:
    """False if the id exists."""
    columns = "id, machine, name, started, changed, owner, keeper"
    values = commit.run, machine, name, commit.time, commit.time, commit.worker, commit.worker
    insert = f"INSERT INTO clickpen_runs ({columns}) VALUES (?,?,?,?,?,?,?) ON CONFLICT DO NOTHING"
    return bool(db.run(insert, *values)) and append(db, commit)


def reopen(db: Connection, commit: Commit) -> None:
    """Give a failed run another step, and leave it due, unless another has just done so."""
    run, worker, still = commit.run, commit.worker, "id = ? AND status = 'failed' AND step = ?"
    if row := db.row(f"SELECT taken FROM clickpen_runs WHERE {still}{db.lock}", run, commit.step):
        db.run("UPDATE clickpen_runs SET owner = ?, keeper = ? WHERE id = ?", worker, worker, run)
        release(db, worker, run, replace(commit, consumed_before=row[0], consumed_after=row[0]), 0)
        for errand, arguments in commit.errands:
            errand(db, commit.time, *arguments)


def append(db: Connection, commit: Commit) -> bool:
    """False if the run is no longer this worker's."""
    run, summary = commit.run, commit.summary
    assert summary
    if not db.run(
        "UPDATE clickpen_runs SET versions = ?, status = ?, state = ?, error = ?, approvals = ?, "
        "aside = ?, changed = coalesce(?, changed), step = step + ?, taken = ?, "
        "due = CASE WHEN posted > ? THEN due END "
        f"WHERE {OURS} AND step = ? AND taken = ?",
        *summary,
        *(
            commit.time if commit.rows else None,
            len(commit.rows),
            commit.consumed_after,
            commit.consumed_after,
        ),
        *(run, commit.worker, commit.step, commit.consumed_before),
    ):
        return _is_there(db, commit)
    for row in commit.rows:
        db.run("INSERT INTO clickpen_steps VALUES (?,?,?,?,?)", run, *row)
    if commit.consumed_after > commit.consumed_before:
        inbox.consume(db, run, commit.consumed_before, commit.consumed_after)
    for item in commit.outbox:
        inbox.apply(db, commit.time, item)
    if summary.status in ENDED:
        db.run("UPDATE clickpen_runs SET owner = NULL, keeper = NULL, due = NULL WHERE id = ?", run)
    return True


def append_and_fetch(
    db: Connection, commit: Commit, after: int
) -> list[tuple[int, InboxMessage]] | None:
    """`append`, and the mail past `after` if the commit may have caused some. None if it failed."""
    if not append(db, commit):
        return None
    return inbox.unread(db, commit.run, after) if reaches_others(commit) else []


def reaches_others(commit: Commit) -> bool:
    return any(not isinstance(item, inbox.StoreReply) for item in commit.outbox)


def _is_there(db: Connection, commit: Commit) -> bool:
    """Whether an earlier try went through, though its answer was lost with the connection."""
    if not commit.rows or not commit.summary:
        same = f"{OURS} AND step = ? AND taken = ?"
        values = commit.run, commit.worker, commit.step, commit.consumed_after
        return bool(db.row(f"SELECT 1 FROM clickpen_runs WHERE {same}", *values))
    last = commit.rows[-1]
    owner = db.row("SELECT owner FROM clickpen_runs WHERE id = ? AND step = ?", commit.run, last[0])
    ours = owner == (None if commit.summary.status in ENDED else commit.worker,)
    return ours and steps(db, commit.run, last.number, last.number) == [last]


def claim_run(
    db: Connection, claim: ClaimRequest, seen: int | None, waiting: list[int]
) -> ClaimResult | None:
    """Take a run if nobody has it, and fetch its mail. None if another has it, or it is over.

    Args:
        seen: The last step that subscribers have been shown, if there are any.
        waiting: The calls whose replies are wanted.
    """
    worker, run, machine, after = claim
    columns, this = "owner, status, started, taken, step", "id = ? AND machine = ?"
    row = db.row(f"SELECT {columns} FROM clickpen_runs WHERE {this}{db.lock}", run, machine)
    if row is None or row[0] not in (None, worker) or row[1] in ENDED:
        return None
    owner, _, started, taken, step = row
    own = "UPDATE clickpen_runs SET owner = ?, keeper = ?, due = NULL WHERE id = ?"
    db.run(own, worker, worker, run)
    if after is not None and owner:
        return ClaimResult(started, taken, [], inbox.unread(db, run, after), {})
    rows = rows_from_checkpoint(db, run, step if seen is None else min(seen + 1, step), step)
    messages = inbox.unread(db, run, taken)
    replies = inbox.replies(db, [(run, call) for call in waiting]).get(run, {})
    return ClaimResult(started, taken, rows, messages, replies)


def release(db: Connection, worker: str, run: str, last: Commit | None, due: float | None) -> None:
    """Let go of a run until it is due. Only a `last` commit that fits shows that it can wait."""
    if last is None or not append(db, last):
        due = 0
    when = "CASE WHEN posted > taken THEN 0 ELSE CAST(? AS DOUBLE PRECISION) END"
    free = f"UPDATE clickpen_runs SET owner = NULL, due = {when} WHERE {OURS}"
    db.run(free, due, run, worker)


def set_keeper(db: Connection, worker: str, run: str) -> None:
    db.run("UPDATE clickpen_runs SET keeper = ? WHERE id = ?", worker, run)


def steps(db: Connection, run: str, first: int, last: int) -> list[Row]:
    these = "run = ? AND number >= ? AND number <= ? ORDER BY number"
    found = db.rows(
        f"SELECT number, time, whole, body FROM clickpen_steps WHERE {these}", run, first, last
    )
    return [Row(*row) for row in found]


def rows_from_checkpoint(db: Connection, run: str, first: int, last: int) -> list[Row]:
    """These steps, from the whole one that they build on. If that is pruned, from the oldest.

    `last` should exist. If it does not, an empty row stands for it, so no run slips back unseen.
    """
    these = "run = ? AND number <= ? AND whole = 1 ORDER BY number DESC LIMIT 1"
    whole = db.row(f"SELECT number FROM clickpen_steps WHERE {these}", run, first)
    found = steps(db, run, whole[0] if whole else 0, last)
    return found if found and found[-1].number == last else [*found, Row(last, 0, 0, "")]


def renew_lease(
    db: Connection, worker: str, lease: float, suspects: set[str]
) -> tuple[set[str], set[str]]:
    """Extend a lease, and free the runs of suspects whose leases are still out.

    Gives the runs that this worker still has, and the next suspects. A worker is suspected first,
    because a database that was stalled makes every lease look lost for a moment.
    """
    db.run(
        f"INSERT INTO clickpen_workers VALUES (?, {db.clock} + ?) "
        "ON CONFLICT (id) DO UPDATE SET lease = excluded.lease",
        *(worker, lease),
    )
    found = db.rows(
        "SELECT owner FROM clickpen_runs WHERE owner IS NOT NULL UNION SELECT id FROM "
        f"clickpen_workers EXCEPT SELECT id FROM clickpen_workers WHERE lease > {db.clock}"
    )
    silent = {id for (id,) in found}
    for id in sorted(silent & suspects):
        remove_worker(db, id)
    owned = db.rows("SELECT id FROM clickpen_runs WHERE owner = ?", worker)
    return {id for (id,) in owned}, silent - suspects


def remove_worker(db: Connection, worker: str) -> None:
    db.run("DELETE FROM clickpen_workers WHERE id = ?", worker)
    db.run("UPDATE clickpen_runs SET owner = NULL, due = 0 WHERE owner = ?", worker)
