"""Another try for a run that has failed: from the step before, with the signal that ended it."""

from __future__ import annotations

from clickpen.core.draft import number
from clickpen.core.errors import NotRunning
from clickpen.core.events import Call, Cast, Failed, Info
from clickpen.core.family import Family
from clickpen.core.life import suspension
from clickpen.core.machine import AnyMachine
from clickpen.core.signals import Expired, Finished, Leave, Signal, Stop
from clickpen.core.snapshot import Snapshot, Task, parent_of
from clickpen.store import inbox
from clickpen.store.codec import codec_of
from clickpen.store.ledger import Commit
from clickpen.store.reel import Reel, Row
from clickpen.store.revival import revive
from clickpen.store.scribe import Scribe
from clickpen.store.summary import Tally


def second_try(
    machine: AnyMachine, id: str, rows: list[Row], skip: bool, worker: str, now: float
) -> Commit:
    if len(rows) < 2:
        raise ValueError(f"the run {id!r} has no step before its failure: start a new one")
    reel = Reel(rows[:-1])
    family, body = revive(machine, id, reel), reel.play(rows[-1])
    commit = Commit(id, worker, rows[-1].number, 0, 0, now)
    signal = reel.read(codec_of(machine), body["event"][1]) if "event" in body else None
    if skip and not isinstance(signal, Call | Cast | Info):
        raise ValueError(f"the run {id!r} did not fail on a message, so there is none to skip")
    if skip and isinstance(signal, Call):
        skipped = inbox.plain().dumps(Failed(NotRunning("the run failed on this call")))
        commit.errands.append((inbox.answer, (id, signal.caller.id, skipped, True)))
    elif signal and not skip and not isinstance(signal, Stop | Leave):
        target = id + body["event"][0]
        if not _is_worth_repeating(family.runs.get(target), signal):
            family.mail.append((target, signal))
    commit.errands += [(inbox.claim, (r.id, r.name)) for r in family.runs.values() if r.name]
    scribe = Scribe(family)
    scribe.step = commit.step
    commit.rows += filter(None, [scribe.row(None, now, note="Retried")])
    commit.summary = Tally(family).summary()._replace(status="running")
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


def parked(family: Family) -> list[tuple[str, str]]:
    """The id of each parked child's supervisor, and the child's key there."""
    found = []
    for run in family.runs.values():
        if (down := suspension(run.life)) and down.parked:
            parent, work = family.runs[parent_of(run.id)], number(run.id)
            found += [(parent.id, f.work[work].key) for f in parent.frames if work in f.work]
    return found
