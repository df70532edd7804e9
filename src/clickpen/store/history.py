"""Reads, forks, deletes and prunes a run's history, without its machine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from clickpen.core.approvals import Approval, Decision
from clickpen.core.events import Caller
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.snapshot import FlowPath, Snapshot, root_of
from clickpen.core.updates import Transition
from clickpen.store import commits, crash_counts, inbox, last_errors
from clickpen.store.codec import as_unreadable, compact_json
from clickpen.store.database import PAGE, Connection, finish
from clickpen.store.records import SnapshotRecord, StepRecord, UpdateRecord, stored_state, tag_of
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.tags import class_name, short_tag

Status = Literal["running", "idle", "waiting", "parked", "unreadable", "done", "failed"]

_RUN_ID_FIELDS = {Snapshot: "id", Caller: "run", Approval: "id", Decision: "id"}
_RUN_ID_FIELDS |= {Question: "id", UserAnswer: "id"}


@dataclass(frozen=True, slots=True)
class RunInfo:
    """A run as of its last step. Times are seconds since the epoch."""

    id: str
    machine: str
    name: str | None
    status: Status
    state: str
    step: int
    started: float
    changed: float
    unread: int  # messages and decisions in its inbox, which `status` does not yet reflect
    error: str | None
    approvals: tuple[Approval, ...]
    questions: tuple[Question, ...] = ()
    turn_error: str | None = None  # why an idle conversation's last turn has no answer
    call_error: str | None = None  # how a tool or rule failed on the way to the last answer


def with_last_error(run: RunInfo, error: Sequence[Any] | None) -> RunInfo:
    """Add a `LastError`, or its stored list, if the run's status is to show it."""
    if not error or run.status not in last_errors.STATUSES:
        return run
    kind, cause, *_ = error
    return replace(run, turn_error=cause) if kind == "turn" else replace(run, call_error=cause)


def by_kind(waiting: Iterable[object]) -> tuple[tuple[Approval, ...], tuple[Question, ...]]:
    """Return the approvals and the questions of a run, which are stored as one list."""
    items = list(waiting)
    approvals = tuple(item for item in items if isinstance(item, Approval))
    return approvals, tuple(item for item in items if isinstance(item, Question))


@dataclass(frozen=True, slots=True)
class Step:
    """One signal and all that followed from it, as it was committed."""

    number: int
    time: float
    event: str  # its kind, such as "Cast" or "Finished"
    content: Any  # the signal as the codec's JSON, or None
    transitions: tuple[str, ...]
    updates: tuple[Any, ...] = ()  # each a `Transition`, or another update as the codec's JSON


def step_range(db: Connection, run: str) -> tuple[int, int]:
    """Return the numbers of the first step that is not pruned, and of the last step."""
    oldest = "SELECT coalesce(min(number), 1) FROM clickpen_steps WHERE run = ?"
    if row := db.row(f"SELECT ({oldest}), step FROM clickpen_runs WHERE id = ?", run, run):
        return row[0], row[1]
    raise no_such_run(db, run)


def fetch_rows(db: Connection, run: str, first: int | None, last: int | None) -> list[Row]:
    """Return the rows needed to read these steps, less pruned ones. None means the latest step."""
    low, high = step_range(db, run)
    first, last = (high if step is None else step for step in (first, last))
    return commits.rows_from_checkpoint(db, run, first, min(last, high)) if last >= low else []


def rows_at(db: Connection, run: str, step: int | None) -> list[Row]:
    check_in_range(run, step, *step_range(db, run))
    return fetch_rows(db, run, step, step)


def check_in_range(run: str, step: int | None, low: int, high: int) -> None:
    if step is not None and not low <= step <= high:
        raise LookupError(f"the run {run!r} has no step {step}: it has {low} to {high}")


def run_named(db: Connection, name: str) -> tuple[str, str] | None:
    """Return the id of the run that has this name, and the machine at the root of its tree."""
    joined = "clickpen_names AS n JOIN clickpen_runs AS r ON r.id = n.run"
    row = db.row(f"SELECT n.target, r.machine FROM {joined} WHERE n.name = ?", name)
    return (row[0], row[1]) if row else None


def no_such_run(db: Connection, run: str) -> LookupError:
    return LookupError(f"there is no run {run!r} in the store {db.label}")


def read_steps(
    rows: list[Row],
    first: int,
    reader: RowReader | None = None,
    shorten: Callable[[RowReader, Any], Any] = lambda reader, signal: signal,
) -> list[Step]:
    """Return the steps from `first` on. A `reader` must be at the step before these rows."""
    reader, result = reader or RowReader(), []
    for row in rows:
        body = reader.apply(row)
        if row.number >= first:
            with as_unreadable():
                step = StepRecord(body)
                content = reader.expand(shorten(reader, step.signal))
                event = class_name(tag_of(content)) if content else step.note
                updates = tuple(_read_update(reader, update) for update in step.updates)
            transitions = tuple(str(item) for item in updates if isinstance(item, Transition))
            result.append(Step(row.number, row.time, event, content, transitions, updates))
    return result


def _read_update(reader: RowReader, update: Any) -> Any:
    if isinstance(update, UpdateRecord):
        return reader.expand(update.value)
    source, target = map(stored_state, reader.expand([update.source, update.target]))
    return Transition(source, target, update.machine, tuple(update.path), update.event)


def fork_body(reader: RowReader, old: str, new: str) -> tuple[str, commits.Summary]:
    """Return a fork's first row body and its summary. A fork has new work keys, and no names."""
    snapshot_tag, path_tag = short_tag(Snapshot), short_tag(FlowPath)
    id_fields = {short_tag(cls): name for cls, name in _RUN_ID_FIELDS.items()}

    def new_id(id: str) -> str:
        return new + id.removeprefix(old) if root_of(id) == old else id

    def edit(tag: str, contents: Any) -> Any:
        if tag in id_fields:
            contents[id_fields[tag]] = new_id(contents[id_fields[tag]])
        if tag == snapshot_tag:
            contents["name"] = None
        if tag == path_tag:
            contents["via"]["tuple"] = list(map(new_id, contents["via"]["tuple"]))
        return contents

    with as_unreadable():
        source = reader.document
        runs = {suffix: reader.expand(node, edit) for suffix, node in source["runs"].items()}
        document = source | {"runs": runs, "mail": reader.expand(source["mail"], edit)}
        root = SnapshotRecord(runs[""])
        state = state_column(stored_state(root.frames[0].state))
    if root.outcome:
        raise ValueError(f"the run {old!r} had ended at step {reader.step}: fork an earlier one")
    note = f"Forked from {old} at step {reader.step}"
    summary = commits.Summary(compact_json(source["versions"]), "running", state, None, "[]", 0)
    return compact_json({"all": document, "updates": [], "note": note}), summary


def fork(db: Connection, old: str, commit: commits.Commit) -> None:
    if (row := db.row("SELECT machine, posted FROM clickpen_runs WHERE id = ?", old)) is None:
        raise no_such_run(db, old)
    machine, last = row
    if not finish(commits.create(db, commit, machine, None)):
        raise ValueError(f"there is a run {commit.run!r} already")
    # Message numbers continue from the source's, so that no old reply reaches a new caller.
    db.run("UPDATE clickpen_runs SET posted = ?, taken = ? WHERE id = ?", last, last, commit.run)
    finish(commits.release(db, commit.worker, commit.run, None, 0))


def delete(db: Connection, now: float, run: str) -> bool:
    if not db.run("DELETE FROM clickpen_runs WHERE id = ?", run):
        return False
    inbox.unregister(db, now, run, "it was deleted")
    for table in ("clickpen_steps", "clickpen_messages"):
        db.queue(f"DELETE FROM {table} WHERE run = ?", run)
    if db.has_table("clickpen_crashes"):  # A worker adds it to an older store.
        crash_counts.clear(db, run)
    if last_errors.has_table(db):
        db.queue(f"DELETE FROM {last_errors.TABLE} WHERE run = ?", run)
    return True


def started_before(db: Connection, before: float, after: str) -> list[str]:
    """Return the page of ids that follows the id `after`."""
    sql = f"SELECT id FROM clickpen_runs WHERE started < ? AND id > ? ORDER BY id LIMIT {PAGE}"
    return [id for (id,) in db.rows(sql, before, after)]


def prune(db: Connection, run: str, before: float) -> bool:
    """Delete a run's old steps and messages. Return True if the whole run was deleted."""
    row = db.row(f"SELECT status, changed FROM clickpen_runs WHERE id = ?{db.for_update}", run)
    if row and row[0] in inbox.ENDED and row[1] < before:
        return delete(db, before, run)
    newest = "SELECT max(number) FROM clickpen_steps WHERE run = ? AND whole = 1 AND time < ?"
    db.queue(f"DELETE FROM clickpen_steps WHERE run = ? AND number < ({newest})", run, run, before)
    handled = "body IS NULL AND (kind = 'signal' OR reply IS NOT NULL)"
    db.queue(f"DELETE FROM clickpen_messages WHERE run = ? AND time < ? AND {handled}", run, before)
    return False


def state_column(state: str) -> str:
    """Return a state's name as the `state` column holds it: printable, and of bounded length."""
    return (state if state.isprintable() else ascii(state))[:200]
