"""A worker's SQL: claiming a run, committing its steps, releasing it, and following others' runs.

A run has at most one owner. A commit names the owner and the step that it follows, so a worker that
has lost a run cannot write to it. A worker has one lease, which covers all the runs that it owns.
"""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from clickpen.store import crash_counts, inbox, last_errors, progress
from clickpen.store.database import PAGE, Connection, Pipelined, StatementResult, finish
from clickpen.store.inbox import ENDED, InboxMessage
from clickpen.store.row_reader import Row

# `coalesce` keeps PostgreSQL off the index of owners, where it would scan all the worker's runs.
OWNED_BY = "id = ? AND coalesce(owner, '-') = ?"
_FENCE = f"{OWNED_BY} AND step = ? AND taken = ?"
_STEPS = "SELECT number, time, whole, body FROM clickpen_steps WHERE run = ? AND number <= ?"

# An unreadable run keeps its `status`, which 0.1 must still understand. Its `error` starts so.
UNREADABLE = "unreadable: "
IS_UNREADABLE = (
    f"(substr(coalesce(error, ''), 2, {len(UNREADABLE)}) = '{UNREADABLE}' AND status <> 'failed')"
)


class Summary(NamedTuple):
    """The columns that describe a run to a reader without its machine."""

    versions: str  # JSON, as are `error` and `approvals`
    status: str
    state: str
    error: str | None
    approvals: str
    aside: int  # the number of messages that are consumed but postponed


@dataclass(slots=True)
class Commit:
    """Consecutive steps of one run tree, which are written in one transaction with their outbox."""

    run: str
    worker: str
    step: int  # the number of the step that these rows follow
    consumed_before: int  # the number of the last consumed message, before and after these steps
    consumed_after: int
    time: float = 0
    summary: Summary | None = None
    rows: list[Row] = field(default_factory=list)
    outbox: list[inbox.OutboxItem] = field(default_factory=list)
    last_error: last_errors.LastError | None = None  # if the run's status is to show it


class ClaimRequest(NamedTuple):
    worker: str
    run: str
    machine: str
    former: str  # the machine's name in the store, if its wrappers have changed since
    after: int | None  # the last message that the worker has fetched, if it has the run loaded
    admitted: bool = False  # True if it is the run's turn to resume after crashes


class ClaimResult(NamedTuple):
    started: float
    consumed: int
    rows: list[Row]  # if there are any, the worker must load the run from them
    messages: list[tuple[int, InboxMessage]]
    replies: dict[int, str]
    versions: str = ""
    crashes: int = 0  # With no rows, this means that the run must wait for its turn.


def create(db: Connection, commit: Commit, machine: str, name: str | None) -> Pipelined[bool]:
    """Insert a run with its first commit. Return False if its id is taken."""
    columns = "id, machine, name, started, changed, owner, keeper"
    values = commit.run, machine, name, commit.time, commit.time, commit.worker, commit.worker
    sql = f"INSERT INTO clickpen_runs ({columns}) VALUES (?,?,?,?,?,?,?) ON CONFLICT DO NOTHING"
    inserted = db.queue(sql, *values)
    return (yield from _append(db, commit)) and bool(inserted.changed)


def claim_run(
    db: Connection, claim: ClaimRequest, seen: int | None, calls: list[int]
) -> Pipelined[ClaimResult | None]:
    """Take a run and fetch its messages. Return None if it is owned, parked or over.

    The result also has the replies to `calls`, and the rows after step `seen` for any subscribers.
    """
    worker, run, machine, former, after, admitted = claim
    columns = f"owner, status, started, taken, step, versions, {crash_counts.IS_PARKED}"
    sql = f"SELECT {columns} FROM clickpen_runs"
    where = "WHERE id = ? AND machine IN (?,?)"
    locked = db.queue(f"{sql} {where}{db.for_update}", run, machine, former)
    counted = crash_counts.queue_count(db, run)
    yield
    if (row := locked.row) is None or row[0] not in (None, worker) or row[1] in ENDED:
        return None
    owner, _, started, consumed, step, versions, is_parked = row
    if is_parked:  # Its messages wait for a retry.
        db.queue("UPDATE clickpen_runs SET due = NULL WHERE id = ?", run)
        return None
    sql = "UPDATE clickpen_runs SET owner = ?, keeper = ?, machine = ?, due = NULL WHERE id = ?"
    db.queue(sql, worker, worker, machine, run)
    if after is not None and owner:
        unread = inbox.queue_unread(db, run, after)
        yield
        return ClaimResult(started, consumed, [], inbox.messages_in(unread), {})
    if crashes := counted.row[0] if counted.row else 0:
        waits = crashes >= crash_counts.LIMITED and not admitted
        crash_counts.set_waiting(db, run, waits)
        if waits:
            return ClaimResult(started, consumed, [], [], {}, versions, crashes)
    steps = _queue_from_checkpoint(db, run, step if seen is None else min(seen + 1, step), step)
    unread = inbox.queue_unread(db, run, consumed)
    yield
    replies = inbox.fetch_replies(db, [(run, call) for call in calls]).get(run, {})
    rows, messages = _rows_up_to(steps, step), inbox.messages_in(unread)
    return ClaimResult(started, consumed, rows, messages, replies, versions, crashes)


def append_and_fetch(
    db: Connection, commit: Commit, after: int
) -> Pipelined[list[tuple[int, InboxMessage]] | None]:
    """Write a commit. Return the messages past `after`, if the commit may have caused any.

    Return None if the worker no longer owns the run.
    """
    if not (yield from _append(db, commit)):
        return None
    if not may_post(commit) or (commit.summary and commit.summary.status in ENDED):
        return []
    unread = inbox.queue_unread(db, commit.run, after)
    yield
    return inbox.messages_in(unread)


def may_post(commit: Commit) -> bool:
    """Return True if the commit may post to an inbox."""
    return any(not isinstance(item, inbox.StoreReply) for item in commit.outbox)


def _append(db: Connection, commit: Commit) -> Pipelined[bool]:
    """Write a commit. Return False if the worker no longer owns the run."""
    run, summary, consumed = commit.run, commit.summary, commit.consumed_after
    assert summary
    sql = (
        "UPDATE clickpen_runs SET versions = ?, status = ?, state = ?, error = ?, approvals = ?, "
        "aside = ?, changed = coalesce(?, changed), step = step + ?, taken = ?, "
        f"due = CASE WHEN posted > ? THEN due END WHERE {_FENCE}"
    )
    changed = commit.time if commit.rows else None
    fence = run, commit.worker, commit.step, commit.consumed_before
    fenced = db.queue(sql, *summary, changed, len(commit.rows), consumed, consumed, *fence)
    ends = summary.status in ENDED
    posted = db.queue("SELECT posted FROM clickpen_runs WHERE id = ?", run) if ends else None
    yield
    if not fenced.changed:
        return _is_committed(db, commit)
    for row in commit.rows:
        db.queue("INSERT INTO clickpen_steps VALUES (?,?,?,?,?)", run, *row)
    if commit.last_error:
        last_errors.save(db, run, commit.last_error)
    if consumed > commit.consumed_before:
        inbox.consume(db, run, commit.consumed_before, consumed)
    all_read = posted is not None and posted.row[0] == consumed
    for item in commit.outbox:
        if not (all_read and isinstance(item, inbox.BounceUnread)):
            inbox.apply(db, commit.time, item)
    if ends:
        sql = "UPDATE clickpen_runs SET owner = NULL, keeper = NULL, due = NULL WHERE id = ?"
        db.queue(sql, run)
    return True


def _is_committed(db: Connection, commit: Commit) -> bool:
    """Return True if an earlier attempt committed, and then lost its connection."""
    if not commit.rows or not commit.summary:
        fence = commit.run, commit.worker, commit.step, commit.consumed_after
        return bool(db.row(f"SELECT 1 FROM clickpen_runs WHERE {_FENCE}", *fence))
    last = commit.rows[-1]
    owner = db.row("SELECT owner FROM clickpen_runs WHERE id = ? AND step = ?", commit.run, last[0])
    expected = None if commit.summary.status in ENDED else commit.worker
    return owner == (expected,) and fetch_steps(db, commit.run, last.number, last.number) == [last]


def release(
    db: Connection, worker: str, run: str, last: Commit | None, due: float | None
) -> Pipelined[None]:
    """Give up a run until `due`. Unless the commit `last` is written, the run is due at once."""
    if last is None or not (yield from _append(db, last)):
        due = 0
    when = "CASE WHEN posted > taken THEN 0 ELSE CAST(? AS DOUBLE PRECISION) END"
    db.queue(
        f"UPDATE clickpen_runs SET owner = NULL, due = {when} WHERE {OWNED_BY}", due, run, worker
    )


def release_unreadable(db: Connection, worker: str, run: str, reason: str) -> Pipelined[None]:
    """Give up a run that this worker cannot read. The next commit to it clears the reason."""
    sql = f"UPDATE clickpen_runs SET error = ? WHERE {OWNED_BY}"
    db.queue(sql, json.dumps(UNREADABLE + reason), run, worker)
    yield from release(db, worker, run, None, 0)


def reopen(db: Connection, commit: Commit) -> None:
    """Add a retry step to a failed run and make it due, unless another retry came first."""
    run, worker = commit.run, commit.worker
    sql = "SELECT taken FROM clickpen_runs WHERE id = ? AND status = 'failed' AND step = ?"
    if row := db.row(sql + db.for_update, run, commit.step):
        db.queue("UPDATE clickpen_runs SET owner = ?, keeper = ? WHERE id = ?", worker, worker, run)
        last = replace(commit, consumed_before=row[0], consumed_after=row[0])
        finish(release(db, worker, run, last, 0))


def set_keeper(db: Connection, worker: str, run: str) -> None:
    """Make this worker's polls find the run, even if the worker does not serve its machine."""
    db.queue("UPDATE clickpen_runs SET keeper = ? WHERE id = ?", worker, run)


def fetch_steps(db: Connection, run: str, first: int, last: int) -> list[Row]:
    return [Row(*row) for row in _queue_steps(db, run, first, last).rows]


def _queue_steps(db: Connection, run: str, first: int, last: int) -> StatementResult:
    return db.queue(f"{_STEPS} AND number >= ? ORDER BY number", run, last, first)


def rows_from_checkpoint(db: Connection, run: str, first: int, last: int) -> list[Row]:
    """Return these steps from the checkpoint before them, or from the oldest row if it is pruned.

    If step `last` is missing, an empty row stands for it, so that the run cannot silently go back.
    """
    return _rows_up_to(_queue_from_checkpoint(db, run, first, last), last)


def _queue_from_checkpoint(db: Connection, run: str, first: int, last: int) -> StatementResult:
    sql = "SELECT number FROM clickpen_steps WHERE run = ? AND number <= ? AND whole = 1"
    checkpoint = f"coalesce(({sql} ORDER BY number DESC LIMIT 1), 0)"
    return db.queue(f"{_STEPS} AND number >= {checkpoint} ORDER BY number", run, last, run, first)


def _rows_up_to(steps: StatementResult, last: int) -> list[Row]:
    rows = [Row(*row) for row in steps.rows]
    return rows if rows and rows[-1].number == last else [*rows, Row(last, 0, 0, "")]


LATEST = sys.maxsize  # the `step` of a subscription that wants no rows


class Subscription(NamedTuple):
    step: int  # the last step that the subscriber has seen
    current: bool  # True if it can continue from that step without a checkpoint
    every_step: bool  # False if it wants only the latest step
    calls: list[int]
    relayed: progress.Position | None = None  # the last progress that it has, if it wants more


class DueRun(NamedTuple):
    id: str
    machine: str
    versions: str
    step: int
    owned: bool = False


class RunUpdate(NamedTuple):
    machine: str
    started: float
    ended: bool
    due: DueRun | None  # set if the run is due and has no owner
    rows: list[Row]
    replies: dict[int, str]
    parked: str | None = None  # the reason, if it is parked for killing its workers
    batches: Sequence[progress.ProgressBatch] = ()


def run_updates(
    db: Connection, followed: dict[str, Subscription], now: float
) -> dict[str, RunUpdate]:
    """Return an update for each of these runs that is in the store."""
    ids, updates, queued, streaming = list(followed), {}, [], {}
    replies = inbox.fetch_replies(db, [(id, call) for id in ids for call in followed[id].calls])
    reason = f"CASE WHEN {crash_counts.IS_PARKED} THEN error END"
    columns = f"id, machine, versions, step, started, status, owner, due, {reason}"
    select = f"SELECT {columns} FROM clickpen_runs"
    for start in range(0, len(ids), PAGE):
        page = ids[start : start + PAGE]
        runs = db.rows(f"{select} WHERE id IN ({','.join('?' * len(page))})", *page)
        for id, machine, versions, step, started, status, owner, due_at, error in runs:
            seen, current, every_step, _, relayed = followed[id]
            if relayed and (step > seen or status in ("running", "parked")):
                streaming[id] = relayed
            if step > seen and current:
                queued.append((id, _queue_steps(db, id, seen + 1, step), None))
            elif step > seen:
                first = seen + 1 if every_step else step
                queued.append((id, _queue_from_checkpoint(db, id, first, step), step))
            claimable = owner is None and due_at is not None and due_at <= now
            due = DueRun(id, machine, versions, step) if claimable else None
            ended, parked = status in inbox.ENDED, error and json.loads(error)
            updates[id] = RunUpdate(machine, started, ended, due, [], replies.get(id, {}), parked)
    for id, batches in progress.batches_after(db, streaming).items():
        updates[id] = updates[id]._replace(batches=batches)
    for id, steps, last in queued:
        rows = _rows_up_to(steps, last) if last else [Row(*row) for row in steps.rows]
        updates[id].rows.extend(rows)
    return updates
