"""Ways to break the runtime on purpose, in a worker, to see that the crash test notices.

Each makes this fail: `pytest tests/durable/test_kills.py -k random -s --fault NAME`.
"""

import os
from dataclasses import replace

from clickpen.core import effects, tasks
from clickpen.core.run_tree import RunTree
from clickpen.flows.turn import Turn
from clickpen.runtime.durable_process import DurableProcess
from clickpen.runtime.process import TaskScheduler
from clickpen.runtime.stream import Publisher
from clickpen.runtime.worker import Worker
from clickpen.store import commits, inbox
from clickpen.store.load import load_tree
from clickpen.store.row_reader import RowReader

FAULTS = {}


def instead_of(owner, name):
    """The fault gets the function that it replaces as its first argument."""
    real = getattr(owner, name)  # so that a renamed target fails at import

    def register(fault):
        def apply():
            setattr(owner, name, lambda *args, **kwargs: fault(real, *args, **kwargs))

        FAULTS[fault.__name__] = apply
        return fault

    return register


@instead_of(DurableProcess, "_commit")
def effects_before_the_commit(send, process, commit, run_effects, confirming=False):
    process.execute(run_effects)
    process._in_flight = process.host.loop.call_soon(send, process, commit, [], confirming)


@instead_of(commits, "_append")
def no_fence(append, db, commit):
    mine = "UPDATE clickpen_runs SET owner = ?, step = ?, taken = ? WHERE id = ?"
    db.run(mine, commit.worker, commit.step, commit.consumed_before, commit.run)
    db.run("DELETE FROM clickpen_steps WHERE run = ? AND number > ?", commit.run, commit.step)
    return append(db, commit)


@instead_of(inbox, "post")
def message_ids_ignored(post, db, message, *more):
    return post(db, message._replace(id=None) if message.kind != "decision" else message, *more)


@instead_of(DurableProcess, "resume")
def casts_lost_at_a_takeover(resume, process, messages):
    resume(process, [(n, m._replace(body=None) if m.kind == "signal" else m) for n, m in messages])


@instead_of(Worker, "_load")
def steps_replayed_at_a_takeover(load, worker, id, machine, claimed):
    earlier = load_tree(machine, id, RowReader(claimed.rows[:-3] or claimed.rows))
    for run, effect in earlier.restart(worker.host.now()):
        if isinstance(effect, effects.StartTask):
            TaskScheduler(worker.host, lambda run, signal: None).start_task(
                run, effect, Publisher(run), None
            )
    load(worker, id, machine, claimed)


@instead_of(tasks, "restarted")
def unsafe_work_repeated(restarted, run, flow, id, task):
    restarted(run, flow, id, replace(task, idempotent=True))


@instead_of(TaskScheduler, "start_task")
def new_key_at_each_attempt(start_task, scheduler, run, effect, *more):
    start_task(scheduler, run, replace(effect, idempotency_key=os.urandom(8).hex()), *more)


@instead_of(Turn, "closed")
def cut_off_calls_left_open(closed, turn):
    return turn if any("cut off" in result.text for result in turn.results) else closed(turn)


@instead_of(RunTree, "restart")
def timers_lost_at_a_takeover(restart, tree, now):
    return [item for item in restart(tree, now) if not isinstance(item[1], effects.StartTimer)]


@instead_of(Turn, "decided")
def denials_ignored(decided, turn, id, decision, shown):
    return decided(turn, id, replace(decision, approved=True), shown)
