"""Stops a whole run, and takes a supervised run down and up again.

A supervised run keeps its id, counter and name across restarts, and holds the signals that arrive
while it is down. Its supervisor decides whether to restart it. It can be down in two ways:

- Closed: it has ended like any other run, and restarts from `init`.
- Suspended: the step that crashed is discarded, and its work continues. It restarts by taking that
  step again.
"""

import math
from dataclasses import replace

from clickpen.core import routing, tasks, work
from clickpen.core.effects import Deliver, End, Fall, Gate, Log, Register, StartTimer, Watch, WindUp
from clickpen.core.errors import (
    Crashed,
    NameTaken,
    NotRunning,
    Overloaded,
    Stopped,
    Suspended,
    format_error,
)
from clickpen.core.events import Call, Cast, Done, Failed, Info, Shutdown
from clickpen.core.sequence import Seq
from clickpen.core.signals import (
    Begin,
    Decide,
    Expired,
    Finished,
    Leave,
    Restarted,
    Revive,
    Signal,
    Stop,
    WoundUp,
)
from clickpen.core.snapshot import (
    Routed,
    Snapshot,
    SupervisionState,
    Task,
    Timer,
    initial_frame,
    parent_of,
)
from clickpen.core.step_state import StepState, WorkingFrame, work_id_of
from clickpen.core.typecheck import alternatives

MAX_CRASHES = 3  # crashes on one event, after which the run is parked


def stop(run: StepState) -> None:
    work.end(run, run.flows[0], Failed(Stopped(f"{run.flows[0].info.label} was stopped")))


def begin_shutdown(run: StepState, within: float) -> None:
    """Start a graceful stop. A second request can only move the deadline earlier."""
    previous = run.deadline
    if previous and previous.due <= run.now + within:
        return
    run.cancel_timer(previous)
    run.deadline = Timer(0, math.inf) if within == math.inf else run.start_timer(within)
    root = run.flows[0]
    accepts_shutdown = root.modules and Shutdown in alternatives(root.info.machine.accepts)
    if not (accepts_shutdown and within) or suspension(run.supervision):
        stop(run)
    elif not previous:
        root.queue.append(Info(Shutdown()))


def restarted(run: StepState, finished: tuple[int, ...]) -> None:
    """Start a run's gates, timers, tasks and monitors again, after its process was lost."""
    if run.deadline and run.deadline.due < math.inf:
        run.effects.append(StartTimer(run.deadline.id, run.deadline.due))
    for flow in run.flows:
        run.effects += [Gate(run.work_name(id), kind) for id, (_, kind) in flow.gates.items()]
        run.effects += [StartTimer(timer.id, timer.due) for timer in flow.timers.values()]
        for id, entry in list(flow.work.items()):
            if id in finished:
                continue
            if isinstance(entry, Task):
                tasks.restarted(run, flow, id, entry)
            elif entry.kind == "monitor":
                run.effects.append(Watch(id, entry.flow))
    if run.supervision and run.supervision.resume and not run.supervision.down:
        # Each lost task gets a step of its own, so that a crash on it can be discarded.
        run.effects += [Deliver(run.id, item) for item in run.inbox if isinstance(item, Finished)]
        run.inbox.clear()


def is_resumable(run: Snapshot, signal: Signal) -> bool:
    """Return True if a run that is up could take this signal again after a crash."""
    if not (run.life and run.life.resume) or run.deadline:
        return False
    return not isinstance(signal, Begin | Revive | Restarted | Stop | Leave)


def suspension(life: SupervisionState | None) -> Suspended | None:
    """Return the reason why a run is suspended, or None if it is not."""
    if life and isinstance(life.down, Failed) and isinstance(life.down.error, Suspended):
        return life.down.error
    return None


def finished_work_ids(snapshot: Snapshot, signals: list[Signal]) -> tuple[int, ...]:
    """Return the ids of the work whose results are among these signals. A restart skips them."""
    entries = {id: entry for frame in snapshot.frames for id, entry in frame.work.items()}

    def is_awaited(signal: Finished) -> bool:
        if isinstance(entry := entries.get(signal.id), Task):
            return entry.running and entry.attempt == signal.attempt
        return entry is not None

    return tuple(s.id for s in signals if isinstance(s, Finished) and is_awaited(s))


def _failed_task(run: StepState, signal: Signal) -> tuple[WorkingFrame, int, Task] | None:
    """Return the task that this signal fails, by an error or by a timeout."""
    for flow in run.flows:
        for id, task in flow.work.items():
            if isinstance(task, Task) and task.running:
                if isinstance(signal, Finished) and isinstance(signal.outcome, Failed):
                    if (signal.id, signal.attempt) == (id, task.attempt):
                        return flow, id, task
                elif task.timer and signal == Expired(task.timer.id):
                    return flow, id, task
    return None


def receive_while_down(run: StepState, signal: Signal) -> None:
    life, suspended = run.supervision, suspension(run.supervision)
    assert life
    match signal:
        case Revive() if signal.resume == bool(suspended):
            _revive(run, life, signal)
        case Stop(None) if suspended:
            stop(run)
        case Stop(None):
            run.outcome = life.down
        case Stop(NameTaken() as error) if suspended:
            work.end(run, run.flows[0], Failed(error))
        case Stop(Exception() as error) if suspended or not isinstance(error, NameTaken):
            crashed = work.crash(run, run.flows[0], "a step", error)
            if suspended:
                work.end(run, run.flows[0], crashed)
            else:  # The step that was to restart it has crashed.
                run.outcome = crashed
        case Leave(within) if suspended:
            begin_shutdown(run, within)
        case Restarted(finished) if suspended:
            restarted(run, (*finished, *finished_work_ids(run.before, list(life.held))))
            lost = [item for item in run.inbox if isinstance(item, Finished)]
            run.supervision = replace(life, held=life.held.extend(lost))
            run.inbox.clear()
        case WoundUp() | Restarted() if not life.reported:
            _report_down(run)
        case Expired(id) if run.deadline and run.deadline.id == id:
            _report_down(run)
        case Call(_, caller) if caller.consults and not suspended:
            pass  # Its sender went down with this run.
        case Call() if suspended and suspended.parked and not signal.caller.consults:
            routing.reject(run, signal, _not_running(run, life.down))
        case Call() | Cast() | Info() if len(life.held) >= routing.MAX_POSTPONED:
            full = f"{len(life.held):,} messages wait for {run.flows[0].info.label} to restart"
            routing.reject(run, signal, Overloaded(full))
        case Decide(id) if not suspended or not run.find(id) or _has_decision(life, id):
            run.effects.append(work.refuse_late_decision(run.id, signal))
        case Revive() | WoundUp():
            pass
        case _ if suspended or isinstance(signal, Call | Cast | Info):
            run.supervision = replace(life, held=life.held.append(signal))


def _has_decision(life: SupervisionState, id: int) -> bool:
    return any(isinstance(item, Decide) and item.id == id for item in life.held)


def _revive(run: StepState, life: SupervisionState, signal: Revive) -> None:
    held, suspended = list(life.held), suspension(life)
    crashes = 0
    if suspended is None:
        run.flows = [WorkingFrame(initial_frame(run.flows[0].place), 0, run.blueprint)]
        run.flows[0].queue.append(Begin(signal.input))
        if run.before.name:
            run.effects.append(Register(run.before.name))
    elif life.crashes and signal.skip:
        _skip(run, held.pop(0), life.down)
    elif life.crashes:
        crashes = 0 if suspended.parked else life.crashes
        if (failed := _failed_task(run, held[0])) and failed[2].idempotent:
            # Replaying the failure would crash the run again, so make a new attempt. The task
            # carries the crash count, because other events may be handled before it ends.
            flow, id, task = failed
            tasks.cancel(run, id, task)
            tasks.restarted(run, flow, id, replace(task, crashes=crashes))
            held, crashes = held[1:], 0
    run.supervision = SupervisionState(life.resume, crashes=crashes)
    run.effects += [Deliver(run.id, item) for item in held]


def _skip(run: StepState, signal: Signal, down: Done | Failed | None) -> None:
    """Drop a signal, together with the call, work or timer that it belongs to."""
    if isinstance(signal, Call):
        routing.reject(run, signal, _not_running(run, down))
    elif failed := _failed_task(run, signal):
        work.cancel(run, failed[0], [failed[1]])
    elif isinstance(signal, Finished) and (found := run.find(signal.id)):
        work.cancel(run, found[0], [signal.id])
    elif isinstance(signal, Expired):
        for flow in run.flows:
            flow.timers = {slot: t for slot, t in flow.timers.items() if t.id != signal.id}


def finish_step(run: StepState, signal: Signal) -> StepState:
    """Finish a step that ended its run, or any step of a supervised run."""
    life, outcome = run.supervision, run.outcome
    if outcome is None:
        if life and life.crashes and not life.down and not isinstance(signal, Revive | Restarted):
            run.supervision = replace(life, crashes=0)
        return run
    if life is None or (isinstance(signal, Stop) and signal.error is None):
        _end(run, outcome)
        return run
    if crashed := work.suspends(run, outcome):
        return _suspend(StepState(run.blueprint, run.before, run.now, None), signal, crashed)
    _fail_callers(run, outcome)
    messages = Seq[Signal](item for item in life.held if isinstance(item, Call | Cast | Info))
    run.outcome, run.supervision = None, SupervisionState(life.resume, outcome, held=messages)
    run.effects.append(Fall(outcome))
    late = run.deadline and signal == Expired(run.deadline.id)
    if late or isinstance(signal, Begin) or is_name_clash(signal):
        _report_down(run)  # There is no time to wait for its tasks, or none has started.
    else:
        run.effects.append(WindUp())
    return run


def is_name_clash(signal: Signal) -> bool:
    return isinstance(signal, Stop) and isinstance(signal.error, NameTaken)


def _suspend(run: StepState, signal: Signal, error: Crashed) -> StepState:
    assert run.supervision
    held: Seq[Signal] = Seq()
    crashes = 0
    if isinstance(signal, Call) and not signal.caller.consults:  # The caller may retry.
        routing.reject(run, signal, _not_running(run, Failed(error)))
    else:
        failed = _failed_task(run, signal)
        held, crashes = (
            Seq([signal]),
            max(run.supervision.crashes, failed[2].crashes if failed else 0) + 1,
        )
    down = Failed(Suspended(error, parked=crashes >= MAX_CRASHES))
    run.supervision = SupervisionState(True, down, held=held, crashes=crashes)
    if crashes >= MAX_CRASHES:
        _fail_callers(run, down)
        for flow in run.flows:
            routing.drop_events(flow, _is_outside_call)
    run.effects.append(Fall(down))
    _report_down(run)
    return run


def _report_down(run: StepState) -> None:
    assert run.supervision and run.supervision.down
    down = run.supervision.down
    run.cancel_timer(run.deadline)
    run.supervision, run.deadline = replace(run.supervision, reported=True), None
    run.effects.append(Deliver(parent_of(run.id), Finished(work_id_of(run.id), down)))


def _end(run: StepState, outcome: Done | Failed) -> None:
    run.cancel_timer(run.deadline)
    held = list(run.supervision.held) if run.supervision else []
    run.supervision = run.deadline = None
    if run.before.enclosing:
        _fail_callers(run, outcome)
        run.effects.append(Deliver(parent_of(run.id), Finished(work_id_of(run.id), outcome)))
    for call in held:
        if isinstance(call, Call) and _is_outside_call(call):
            routing.reject(run, call, _not_running(run, outcome))
    if lost := sum(isinstance(item, Cast | Info) for item in held):
        run.effects.append(Log(f"{run.flows[0].info.label} has ended with {lost:,} unread"))
    run.effects.append(End(outcome))


def _fail_callers(run: StepState, outcome: Done | Failed) -> None:
    """Fail the calls that wait for a child. The runtime fails those that wait for a root run."""
    callers = dict.fromkeys(caller for flow in run.flows for caller in flow.owed)
    for item in (*run.flows[0].queue, *run.inbox):
        if isinstance(item, Routed) and isinstance(item.event, Call):
            callers[item.event.caller] = None
    for caller in callers:
        if not caller.consults:
            routing.respond(run, caller, Failed(_not_running(run, outcome)))


def _is_outside_call(event: object) -> bool:
    return isinstance(event, Call) and not event.caller.consults


def _not_running(run: StepState, outcome: Done | Failed | None) -> NotRunning:
    return not_running(run.before.name or run.id, outcome, "down" if run.supervision else "over")


def not_running(name: str, outcome: Done | Failed | None, status: str = "over") -> NotRunning:
    cause = outcome.error if isinstance(outcome, Failed) else None
    how = f"failed with {format_error(cause)}" if cause else "has its result"
    error = NotRunning(f"the run {name!r} is {status}: it {how}")
    error.__cause__ = cause
    return error
