"""The life of a task: attempts, timeouts and retries.

These rules are in the step, not in a runtime, so that they are the same everywhere and survive a
restart. A task that is not safe to repeat is started once, whatever happens.
"""

from __future__ import annotations

from dataclasses import replace

from clickpen.core.blueprint import Blueprint
from clickpen.core.draft import Draft, Flow
from clickpen.core.effects import CancelTask, Publish, StartTask, StartTimer
from clickpen.core.errors import OutcomeUnknown, TimedOut
from clickpen.core.events import Done, Failed
from clickpen.core.hints import spell
from clickpen.core.orders import RunTask
from clickpen.core.signals import Finished
from clickpen.core.snapshot import Frame, Task
from clickpen.core.updates import Retrying


def begin(run: Draft, flow: Flow, action: RunTask) -> None:
    member, method = run.blueprint.task(action.method)
    for argument in action.args:
        if not run.blueprint.declared.is_simple(type(argument)):
            run.blueprint.declared.require(argument, f"an argument of the task {method}")
    key, id = method if action.key is None else action.key, run.new_id()
    timer = None if action.timeout is None else run.start_timer(action.timeout)
    how = action.args, action.timeout, action.retry, action.idempotent
    _start(run, flow, id, Task(key, action.scope, member.name, method, *how, 1, 0, True, timer))


def cancel(run: Draft, id: int, task: Task) -> None:
    run.cancel_timer(task.timer)
    if task.running:
        run.effects.append(CancelTask(id))


def finished(run: Draft, flow: Flow, task: Task, signal: Finished) -> None:
    if not task.running or signal.attempt != task.attempt:
        return  # that attempt had timed out
    run.cancel_timer(task.timer)
    if isinstance(signal.outcome, Failed):
        _failed(run, flow, signal.id, task, run.blueprint.declared.plain(signal.outcome.error))
        return
    del flow.work[signal.id]
    member, value = run.blueprint.members[task.module], signal.outcome.value
    declared, fits = member.tasks[task.method]
    try:
        if not fits(value):
            raise TypeError(
                f"{member.label}.{task.method} ran, but what it returned "
                f"({spell(type(value))}) is not the {spell(declared)} that it declares"
            )
        run.blueprint.declared.require(value, f"the result of {member.label}.{task.method}")
    except (TypeError, RecursionError) as error:
        flow.queue.append(Failed(error, task.key))
    else:
        flow.queue.append(Done(value, task.key))


def expired(run: Draft, flow: Flow, id: int, task: Task) -> None:
    if not task.running:
        _attempt(run, flow, id, task)
        return
    run.effects.append(CancelTask(id))
    late = f"{task.method} did not finish in {task.timeout:g} s"
    _failed(run, flow, id, task, TimedOut(late) if task.idempotent else _unknown(late))


def restarted(run: Draft, flow: Flow, id: int, task: Task) -> None:
    if not task.running and task.timer:
        run.effects.append(StartTimer(task.timer.id, task.timer.due))
    elif task.idempotent:
        _attempt(run, flow, id, task)
    else:
        lost = Failed(_unknown(f"{task.method} was cut off by a restart"))
        run.inbox.append(Finished(id, lost, task.attempt))


def _unknown(why: str) -> OutcomeUnknown:
    return OutcomeUnknown(f"{why}, and may or may not have taken effect")


def _attempt(run: Draft, flow: Flow, id: int, task: Task) -> None:
    timer = None if task.timeout is None else run.start_timer(task.timeout)
    _start(run, flow, id, replace(task, attempt=task.attempt + 1, running=True, timer=timer))


def _start(run: Draft, flow: Flow, id: int, task: Task) -> None:
    flow.work[id] = task
    run.effects.append(starting(run.blueprint, flow, id, run.name_of(id), task))


def starting(plan: Blueprint, frame: Frame, id: int, name: str, task: Task) -> StartTask:
    """The effect that starts a task's present attempt. `name` is its idempotency key."""
    member = plan.members[task.module]
    method, at = getattr(member.machine, task.method), (member.label, frame.state)
    return StartTask(id, task.attempt, method, task.args, task.key, name, frame.place, at)


def _failed(run: Draft, flow: Flow, id: int, task: Task, error: Exception) -> None:
    failures = task.failures + 1
    wait = task.retry.wait(error, failures, run.name_of(id)) if task.retry else None
    if wait is None:
        del flow.work[id]
        flow.queue.append(Failed(error, task.key))
        return
    flow.work[id] = replace(task, failures=failures, running=False, timer=run.start_timer(wait))
    notice = Retrying(error, task.key, task.attempt, wait, flow.place.path)
    run.effects.append(Publish(notice, flow.place.via))
