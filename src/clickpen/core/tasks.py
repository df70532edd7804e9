"""The attempts, timeouts and retries of a task.

These rules are in the step so that every driver shares them and they survive a restart. A task that
is not idempotent is never started twice.
"""

from dataclasses import replace

from clickpen.core.blueprint import Blueprint
from clickpen.core.effects import CancelTask, Publish, StartTask, StartTimer
from clickpen.core.errors import OutcomeUnknown, TimedOut
from clickpen.core.events import Done, Failed
from clickpen.core.orders import RunTask
from clickpen.core.signals import Finished
from clickpen.core.snapshot import Frame, Task
from clickpen.core.step_state import StepState, WorkingFrame
from clickpen.core.typecheck import format_type
from clickpen.core.updates import Retrying


def begin(run: StepState, flow: WorkingFrame, action: RunTask) -> None:
    info, method = run.blueprint.task(action.method)
    for argument in action.args:
        if not run.blueprint.storable.is_simple(type(argument)):
            run.blueprint.storable.require(argument, f"an argument of the task {method}")
    if run.blueprint.enforcer and not run.blueprint.enforcer.allows_task(run, flow, action):
        return
    key, id = method if action.key is None else action.key, run.new_id()
    timer = None if action.timeout is None else run.start_timer(action.timeout)
    args, timeout, retry, idempotent = action.args, action.timeout, action.retry, action.idempotent
    # This is attempt 1, with no failures, and running. Keyword arguments would slow every task.
    task = Task(
        key, action.scope, info.name, method, args, timeout, retry, idempotent, 1, 0, True, timer
    )
    _start(run, flow, id, task)


def cancel(run: StepState, id: int, task: Task) -> None:
    run.cancel_timer(task.timer)
    if task.running:
        run.effects.append(CancelTask(id))


def finished(run: StepState, flow: WorkingFrame, task: Task, signal: Finished) -> None:
    if not task.running or signal.attempt != task.attempt:
        return  # That attempt has timed out.
    run.cancel_timer(task.timer)
    if isinstance(signal.outcome, Failed):
        error = run.blueprint.storable.storable_error(signal.outcome.error)
        _retry_or_fail(run, flow, signal.id, task, error)
        return
    del flow.work[signal.id]
    info, value = run.blueprint.machines[task.module], signal.outcome.value
    hint, fits = info.tasks[task.method]
    try:
        if not fits(value):
            raise TypeError(
                f"{info.label}.{task.method} ran, but what it returned "
                f"({format_type(type(value))}) is not the {format_type(hint)} that it declares"
            )
        if not run.blueprint.storable.is_simple(type(value)):
            run.blueprint.storable.require(value, f"the result of {info.label}.{task.method}")
    except (TypeError, RecursionError) as invalid:
        flow.queue.append(Failed(invalid, task.key))
    else:
        flow.queue.append(Done(value, task.key))
    if run.blueprint.enforcer:
        run.blueprint.enforcer.on_work_end(run, signal.id, flow.queue[-1])


def expired(run: StepState, flow: WorkingFrame, id: int, task: Task) -> None:
    """Handle a task's timer: either its backoff is over, or its attempt has timed out."""
    if not task.running:
        _next_attempt(run, flow, id, task)
        return
    run.effects.append(CancelTask(id))
    message = f"{task.method} did not finish in {task.timeout:g} s"
    error = TimedOut(message) if task.idempotent else _outcome_unknown(message)
    _retry_or_fail(run, flow, id, task, error)


def restarted(run: StepState, flow: WorkingFrame, id: int, task: Task) -> None:
    """Recover a task after its process was lost: run it again, or fail it if that is unsafe."""
    if not task.running and task.timer:
        run.effects.append(StartTimer(task.timer.id, task.timer.due))
    elif task.idempotent:
        _next_attempt(run, flow, id, task)
    else:
        lost = Failed(_outcome_unknown(f"{task.method} was cut off by a restart"))
        run.inbox.append(Finished(id, lost, task.attempt))


def _outcome_unknown(why: str) -> OutcomeUnknown:
    return OutcomeUnknown(f"{why}, and may or may not have taken effect")


def _next_attempt(run: StepState, flow: WorkingFrame, id: int, task: Task) -> None:
    timer = None if task.timeout is None else run.start_timer(task.timeout)
    _start(run, flow, id, replace(task, attempt=task.attempt + 1, running=True, timer=timer))


def _start(run: StepState, flow: WorkingFrame, id: int, task: Task) -> None:
    flow.work[id] = task
    run.effects.append(start_effect(run.blueprint, flow, id, run.work_name(id), task))


def start_effect(blueprint: Blueprint, frame: Frame, id: int, name: str, task: Task) -> StartTask:
    """Return the effect that starts a task's current attempt. `name` is its idempotency key."""
    info = blueprint.machines[task.module]
    method, at = getattr(info.machine, task.method), (info.label, frame.state)
    return StartTask(id, task.attempt, method, task.args, task.key, name, frame.place, at)


def _retry_or_fail(
    run: StepState, flow: WorkingFrame, id: int, task: Task, error: Exception
) -> None:
    failures = task.failures + 1
    wait = task.retry.wait(error, failures, run.work_name(id)) if task.retry else None
    if wait is None:
        del flow.work[id]
        flow.queue.append(Failed(error, task.key))
        if run.blueprint.enforcer:
            run.blueprint.enforcer.on_work_end(run, id, Failed(error))
        return
    flow.work[id] = replace(task, failures=failures, running=False, timer=run.start_timer(wait))
    notice = Retrying(error, task.key, task.attempt, wait, flow.place.path)
    run.effects.append(Publish(notice, flow.place.via))
