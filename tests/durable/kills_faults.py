"""Ways to break the runtime on purpose, in a worker, to see that the crash test notices.

Each makes this fail: `pytest tests/durable/test_kills.py -k random -s --fault NAME`.
"""

import os
from dataclasses import replace

from clickpen.core import effects, tasks
from clickpen.flows.turn import Turn
from clickpen.runtime.process import TaskScheduler
from clickpen.runtime.stream import Publisher
from clickpen.runtime.worker import DurableProcess, Worker
from clickpen.store import commits, inbox
from clickpen.store.load import load_tree
from clickpen.store.row_reader import RowReader

FAULTS = {}


def instead_of(owner, name):
    """The fault gets the function that it replaces as its first argument."""

    def register(fault):
        def apply():
            real = getattr(owner, name)
            setattr(owner, name, lambda *arguments: fault(real, *arguments))

        FAULTS[fault.__name__] = apply
        return fault

    return register


@instead_of(DurableProcess, "_send")
def effects_before_the_commit(send, held, commit, run_effects, *more):
    held.execute(run_effects)
    held._flight = held.host.loop.call_soon(send, held, commit, [], *more)


@instead_of(commits, "append")
def no_fence(append, db, commit):
    mine = "UPDATE clickpen_runs SET owner = ?, step = ?, taken = ? WHERE id = ?"
    db.run(mine, commit.worker, commit.step, commit.consumed_before, commit.run)
    db.run("DELETE FROM clickpen_steps WHERE run = ? AND number > ?", commit.run, commit.step)
    return append(db, commit)


@instead_of(inbox, "post")
def message_ids_ignored(post, db, message, *more):
    return post(db, message._replace(id=None) if message.kind != "decision" else message, *more)


@instead_of(DurableProcess, "resume")
def casts_lost_at_a_takeover(resume, held, messages):
    resume(held, [(n, m._replace(body=None) if m.kind == "signal" else m) for n, m in messages])


@instead_of(Worker, "_load")
def steps_replayed_at_a_takeover(load, worker, id, machine, found):
    earlier = load_tree(machine, id, RowReader(found.rows[:-3] or found.rows))
    for run, effect in earlier.restart(worker.host.now()):
        if isinstance(effect, effects.StartTask):
            TaskScheduler(worker.host, lambda run, signal: None).start_task(
                run, effect, Publisher(run)
            )
    load(worker, id, machine, found)


@instead_of(tasks, "restarted")
def unsafe_work_repeated(restarted, run, flow, id, task):
    restarted(run, flow, id, replace(task, idempotent=True))


@instead_of(TaskScheduler, "start_task")
def new_key_at_each_attempt(start_task, scheduler, run, effect, feed):
    start_task(scheduler, run, replace(effect, idempotency_key=os.urandom(8).hex()), feed)


@instead_of(Turn, "closed")
def cut_off_calls_left_open(closed, turn):
    return turn if any("cut off" in result.text for result in turn.results) else closed(turn)


@instead_of(DurableProcess, "took")
def timers_lost_at_a_takeover(took, held, envelope, now, run_effects, receipt):
    kept = [deed for deed in run_effects if envelope or not isinstance(deed[1], effects.StartTimer)]
    took(held, envelope, now, kept, receipt)


@instead_of(Turn, "decided")
def denials_ignored(decided, turn, id, decision, shown):
    return decided(turn, id, replace(decision, approved=True), shown)
