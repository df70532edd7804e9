"""Another try for a run that has failed: from the step before, with the signal that ended it."""

from __future__ import annotations

from clickpen.core.errors import NotRunning
from clickpen.core.events import Call, Cast, Failed, Info
from clickpen.core.lifecycle import suspension
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import RunTree
from clickpen.core.signals import Expired, Finished, Leave, Signal, Stop
from clickpen.core.snapshot import Snapshot, Task, parent_of
from clickpen.core.step_state import work_id_of
from clickpen.store import inbox
from clickpen.store.codec import codec_of
from clickpen.store.commits import Commit
from clickpen.store.load import load_tree
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.row_writer import RowWriter
from clickpen.store.summary import SummaryBuilder


def retry_commit(
    machine: AnyMachine, id: str, rows: list[Row], skip: bool, worker: str, now: float
) -> Commit:
    if len(rows) < 2:
        raise ValueError(f"the run {id!r} has no step before its failure: start a new one")
    reader = RowReader(rows[:-1])
    tree, body = load_tree(machine, id, reader), reader.apply(rows[-1])
    commit = Commit(id, worker, rows[-1].number, 0, 0, now)
    envelopes = list(tree.pending)  # what an earlier retry or a handover left, and then the signal
    if "event" in body:
        envelopes.append((id + body["event"][0], reader.read(codec_of(machine), body["event"][1])))
    if skip:
        suspects = range(len(envelopes))[-1 if "event" in body else 0 :]
        messages = [at for at in suspects if isinstance(envelopes[at][1], Call | Cast | Info)]
        if not messages:
            raise ValueError(f"the run {id!r} did not fail on a message, so there is none to skip")
        if isinstance(call := envelopes.pop(messages[-1])[1], Call):
            skipped = inbox.builtin_codec().dumps(Failed(NotRunning("the run failed on this call")))
            commit.errands.append((inbox.answer, (id, call.caller.id, skipped, True)))
    elif "event" in body and isinstance(envelopes[-1][1], Stop | Leave):
        envelopes.pop()
    tree.pending.clear()
    tree.pending += [
        (to, s) for to, s in envelopes if not _is_worth_repeating(tree.runs.get(to), s)
    ]
    commit.errands += [(inbox.claim, (r.id, r.name)) for r in tree.runs.values() if r.name]
    writer = RowWriter(tree)
    writer.step, writer.trace = commit.step, reader.trace
    commit.rows += filter(None, [writer.row(None, now, note="Retried")])
    commit.summary = SummaryBuilder(tree).summary()._replace(status="running")
    return commit


def _is_worth_repeating(run: Snapshot | None, signal: Signal) -> bool:
    """Whether this is the failure of a task that may run again, and then may not fail."""
    for frame in run.frames if run else ():
        for id, task in frame.work.items():
            if isinstance(task, Task) and task.idempotent and task.running:
                match signal:
                    case Finished(ended, Failed()) if ended == id:
                        return True
                    case Expired(timer) if task.timer and timer == task.timer.id:
                        return True
    return False


def parked_children(tree: RunTree) -> list[tuple[str, str]]:
    """The id of each parked child's supervisor, and the child's key there."""
    found = []
    for run in tree.runs.values():
        if (down := suspension(run.life)) and down.parked:
            parent, work = tree.runs[parent_of(run.id)], work_id_of(run.id)
            found += [(parent.id, f.work[work].key) for f in parent.frames if work in f.work]
    return found
