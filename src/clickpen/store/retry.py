"""Retries a failed run: from the step before its failure, with the signal that ended it."""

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
from clickpen.store.records import StepRecord
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.row_writer import RowWriter
from clickpen.store.summary import SummaryBuilder


def retry_commit(
    machine: AnyMachine, id: str, rows: list[Row], skip: bool, worker: str, now: float
) -> Commit:
    """Return the commit for `commits.reopen`. `skip` drops the message that the run failed on."""
    if len(rows) < 2:
        raise ValueError(f"the run {id!r} has no step before its failure: start a new one")
    reader = RowReader(rows[:-1])
    tree, failure = load_tree(machine, id, reader, now), StepRecord(reader.apply(rows[-1]))
    commit = Commit(id, worker, rows[-1].number, 0, 0, now)
    envelopes = list(tree.pending)  # an earlier retry or a handover may have left some
    if failure.signal:
        envelopes.append((id + failure.run, reader.read(codec_of(machine), failure.signal)))
    if skip:
        suspects = range(len(envelopes) - 1 if failure.signal else 0, len(envelopes))
        messages = [i for i in suspects if isinstance(envelopes[i][1], Call | Cast | Info)]
        if not messages:
            raise ValueError(f"the run {id!r} did not fail on a message, so there is none to skip")
        if isinstance(call := envelopes.pop(messages[-1])[1], Call):
            reply = inbox.builtin_codec().dumps(Failed(NotRunning("the run failed on this call")))
            commit.outbox.append(inbox.StoreReply(id, call.caller.id, reply, True))
    elif failure.signal and isinstance(envelopes[-1][1], Stop | Leave):
        envelopes.pop()
    tree.pending.clear()
    tree.pending += [
        (to, s) for to, s in envelopes if not _fails_idempotent_task(tree.runs.get(to), s)
    ]
    commit.outbox += [inbox.RequireName(run.id, run.name) for run in tree.runs.values() if run.name]
    writer = RowWriter(tree)
    writer.step, writer.trace = commit.step, reader.trace
    writer.carried |= reader.carried
    commit.rows += filter(None, [writer.row(None, now, note="Retried")])
    commit.summary = SummaryBuilder(tree).summary()._replace(status="running")
    return commit


def _fails_idempotent_task(run: Snapshot | None, signal: Signal) -> bool:
    """Return True for the failure or timeout of an idempotent task, which a retry runs again."""
    for frame in run.frames if run else ():
        for id, task in frame.work.items():
            if isinstance(task, Task) and task.idempotent and task.running:
                match signal:
                    case Finished(work, Failed()) if work == id:
                        return True
                    case Expired(timer) if task.timer and timer == task.timer.id:
                        return True
    return False


def parked_children(tree: RunTree) -> list[tuple[str, str]]:
    """Return the supervisor's id and the child's key for each parked child."""
    parked = []
    for run in tree.runs.values():
        if (suspended := suspension(run.life)) and suspended.parked:
            parent, work = tree.runs[parent_of(run.id)], work_id_of(run.id)
            parked += [(parent.id, f.work[work].key) for f in parent.frames if work in f.work]
    return parked
