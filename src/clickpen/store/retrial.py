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
    letters = list(family.mail)  # what an earlier retry or a handover left, and then the signal
    if "event" in body:
        letters.append((id + body["event"][0], reel.read(codec_of(machine), body["event"][1])))
    if skip:
        suspects = range(len(letters))[-1 if "event" in body else 0 :]
        messages = [at for at in suspects if isinstance(letters[at][1], Call | Cast | Info)]
        if not messages:
            raise ValueError(f"the run {id!r} did not fail on a message, so there is none to skip")
        if isinstance(call := letters.pop(messages[-1])[1], Call):
            skipped = inbox.plain().dumps(Failed(NotRunning("the run failed on this call")))
            commit.errands.append((inbox.answer, (id, call.caller.id, skipped, True)))
    elif "event" in body and isinstance(letters[-1][1], Stop | Leave):
        letters.pop()
    family.mail.clear()
    family.mail += [(to, s) for to, s in letters if not _is_worth_repeating(family.runs.get(to), s)]
    commit.errands += [(inbox.claim, (r.id, r.name)) for r in family.runs.values() if r.name]
    scribe = Scribe(family)
    scribe.step, scribe.trace = commit.step, reel.trace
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
