"""A run's past, read and rearranged without its machine."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from clickpen.core.approvals import Approval, Decision
from clickpen.core.events import Caller
from clickpen.core.snapshot import FlowPath, Snapshot, root_of
from clickpen.core.updates import Transition
from clickpen.store import commits, inbox
from clickpen.store.codec import compact_json, reading
from clickpen.store.connection import Connection
from clickpen.store.records import (
    SnapshotRecord,
    StepRecord,
    TransitionRecord,
    UpdateRecord,
    stored_state,
    tag_of,
)
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.tags import class_name, short_tag

Status = Literal["running", "idle", "waiting", "parked", "done", "failed"]

_RUN_ID_FIELDS = {Snapshot: "id", Caller: "run", Approval: "id", Decision: "id"}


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


@dataclass(frozen=True, slots=True)
class Step:
    """One signal and all that followed from it, as it was committed."""

    number: int
    time: float
    event: str  # its kind, such as "Cast" or "Finished"
    content: Any  # the signal as the codec's JSON, or None
    transitions: tuple[str, ...]
    updates: tuple[Any, ...] = ()  # each a `Transition`, or another update as the codec's JSON


def rows(db: Connection, run: str, first: int | None, last: int | None) -> list[Row]:
    """What it takes to read those of these steps that are kept. None stands for the latest."""
    low, high = kept(db, run)
    first, last = (high if each is None else each for each in (first, last))
    return commits.rows_from_checkpoint(db, run, first, min(last, high)) if last >= low else []


def rows_at(db: Connection, run: str, step: int | None) -> list[Row]:
    low, high = kept(db, run)
    check_kept(run, step, low, high)
    return rows(db, run, step, step)


def check_kept(run: str, step: int | None, low: int, high: int) -> None:
    if step is not None and not low <= step <= high:
        raise LookupError(f"the run {run!r} has no step {step}: it has {low} to {high}")


def kept(db: Connection, run: str) -> tuple[int, int]:
    """The first step that has not been pruned, and the last."""
    oldest = "SELECT coalesce(min(number), 1) FROM clickpen_steps WHERE run = ?"
    if found := db.row(f"SELECT ({oldest}), step FROM clickpen_runs WHERE id = ?", run, run):
        return found[0], found[1]
    raise no_such_run(db, run)


def run_named(db: Connection, name: str) -> tuple[str, str] | None:
    """The id of the run that has a name, and the machine of its family."""
    joined = "clickpen_names AS n JOIN clickpen_runs AS r ON r.id = n.run"
    found = db.row(f"SELECT n.target, r.machine FROM {joined} WHERE n.name = ?", name)
    return (found[0], found[1]) if found else None


def no_such_run(db: Connection, run: str) -> LookupError:
    return LookupError(f"there is no run {run!r} in the store {db.label}")


def steps(
    found: list[Row],
    first: int,
    reader: RowReader | None = None,
    cut: Callable[[RowReader, Any], Any] = lambda reader, content: content,
) -> list[Step]:
    """`reel` is at the step before these rows, and `cut` may shorten each signal."""
    reader, told = reader or RowReader(), []
    for row in found:
        body = reader.apply(row)
        if row.number >= first:
            with reading():
                step = StepRecord(body)
                content = reader.expand(cut(reader, step.signal))
                event = class_name(tag_of(content)) if content else step.note
                updates = tuple(_update(reader, update) for update in step.updates)
            moves = tuple(str(each) for each in updates if isinstance(each, Transition))
            told.append(Step(row.number, row.time, event, content, moves, updates))
    return told


def _update(reader: RowReader, update: TransitionRecord | UpdateRecord) -> Any:
    if isinstance(update, UpdateRecord):
        return reader.expand(update.value)
    source, target = map(stored_state, reader.expand([update.source, update.target]))
    return Transition(source, target, update.machine, tuple(update.path), update.event)


def forked(reader: RowReader, old: str, new: str) -> tuple[str, commits.Summary]:
    """The first row of a copy under another id, and so with other keys. Names stay behind."""
    snapshot, place = short_tag(Snapshot), short_tag(FlowPath)
    fields = {short_tag(cls): name for cls, name in _RUN_ID_FIELDS.items()}

    def moved(id: str) -> str:
        return new + id.removeprefix(old) if root_of(id) == old else id

    def edit(tag: str, contents: Any) -> Any:
        if tag in fields:
            contents[fields[tag]] = moved(contents[fields[tag]])
        if tag == snapshot:
            contents["name"] = None
        if tag == place:
            contents["via"]["tuple"] = list(map(moved, contents["via"]["tuple"]))
        return contents

    with reading():
        trees = {
            suffix: reader.expand(tree, edit) for suffix, tree in reader.document["runs"].items()
        }
        root = SnapshotRecord(trees[""])
        whole = reader.document | {
            "runs": trees,
            "mail": reader.expand(reader.document["mail"], edit),
        }
        state = state_column(stored_state(root.frames[0].state))
    if root.outcome:
        raise ValueError(f"the run {old!r} had ended at step {reader.step}: fork an earlier one")
    note = f"Forked from {old} at step {reader.step}"
    summary = commits.Summary(
        compact_json(reader.document["versions"]), "running", state, None, "[]", 0
    )
    return compact_json({"all": whole, "updates": [], "note": note}), summary


def fork(db: Connection, old: str, commit: commits.Commit) -> None:
    # Its messages are numbered on from the source's, so that no reply finds a new caller.
    if (found := db.row("SELECT machine, posted FROM clickpen_runs WHERE id = ?", old)) is None:
        raise no_such_run(db, old)
    if not commits.create(db, commit, found[0], None):
        raise ValueError(f"there is a run {commit.run!r} already")
    db.run(
        "UPDATE clickpen_runs SET posted = ?, taken = ? WHERE id = ?",
        found[1],
        found[1],
        commit.run,
    )
    commits.release(db, commit.worker, commit.run, None, 0)


def delete(db: Connection, now: float, run: str) -> bool:
    if not db.run("DELETE FROM clickpen_runs WHERE id = ?", run):
        return False
    inbox.vanish(db, now, run, "it was deleted")
    for table in ("clickpen_steps", "clickpen_messages"):
        db.run(f"DELETE FROM {table} WHERE run = ?", run)
    return True


def older(db: Connection, before: float, after: str) -> list[str]:
    """A page of the runs that started before this time."""
    page = "started < ? AND id > ? ORDER BY id LIMIT 500"
    return [id for (id,) in db.rows(f"SELECT id FROM clickpen_runs WHERE {page}", before, after)]


def prune(db: Connection, run: str, before: float) -> bool:
    """Gives whether the whole run has gone."""
    row = db.row(f"SELECT status, changed FROM clickpen_runs WHERE id = ?{db.lock}", run)
    if row and row[0] in inbox.ENDED and row[1] < before:
        return delete(db, before, run)
    db.run(
        "DELETE FROM clickpen_steps WHERE run = ? AND number < "
        "(SELECT max(number) FROM clickpen_steps WHERE run = ? AND whole = 1 AND time < ?)",
        *(run, run, before),
    )
    over = "body IS NULL AND (kind = 'signal' OR reply IS NOT NULL)"
    db.run(f"DELETE FROM clickpen_messages WHERE run = ? AND time < ? AND {over}", run, before)
    return False


def state_column(state: str) -> str:
    """A state's name as its column has it."""
    return (state if state.isprintable() else ascii(state))[:200]
