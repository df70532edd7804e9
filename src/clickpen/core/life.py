"""How a whole run stops, and how a supervised one goes down and comes up again.

A supervised run keeps its id, its counter and its name across restarts, and holds what is sent to
it meanwhile. It is down in one of two ways. *Closed*: it has ended like any run, and restarts from
`init`. *Suspended*: the step that crashed is thrown away, its work goes on, and it restarts by
taking that step again. What to do about either is its supervisor's decision.
"""

from __future__ import annotations

import math
from dataclasses import replace

from clickpen.core import routing, tasks, work
from clickpen.core.draft import Draft, Flow, number
from clickpen.core.effects import Deliver, End, Fall, Gate, Log, Register, StartTimer, Watch, WindUp
from clickpen.core.errors import (
    Crashed,
    NameTaken,
    NotRunning,
    Overloaded,
    Stopped,
    Suspended,
    explain,
)
from clickpen.core.events import Call, Cast, Done, Failed, Info, Shutdown
from clickpen.core.hints import alternatives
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
from clickpen.core.snapshot import Job, Life, Routed, Snapshot, Task, Timer, parent_of, unstarted

MAX_CRASHES = 3  # on one event, before the run is parked


def stop(run: Draft) -> None:
    work.end(run, run.flows[0], Failed(Stopped(f"{run.flows[0].member.label} was stopped")))


def leave(run: Draft, within: float) -> None:
    """Begin to stop. A second request can only bring the deadline nearer."""
    asked = run.deadline
    if asked and asked.due <= run.now + within:
        return
    run.cancel_timer(asked)
    run.deadline = Timer(0, math.inf) if within == math.inf else run.start_timer(within)
    root = run.flows[0]
    listens = root.modules and Shutdown in alternatives(root.member.machine.accepts)
    if not (listens and within) or suspension(run.life):
        stop(run)
    elif not asked:
        root.queue.append(Info(Shutdown()))


def restarted(run: Draft, finished: tuple[int, ...]) -> None:
    if run.deadline and run.deadline.due < math.inf:
        run.effects.append(StartTimer(run.deadline.id, run.deadline.due))
    for flow in run.flows:
        run.effects += [Gate(run.name_of(id), kind) for id, (_, kind) in flow.gates.items()]
        run.effects += [StartTimer(timer.id, timer.due) for timer in flow.timers.values()]
        for id, each in list(flow.work.items()):
            if id in finished:
                continue
            if isinstance(each, Task):
                tasks.restarted(run, flow, id, each)
            elif each.kind == "monitor":
                run.effects.append(Watch(id, each.flow))
    if run.life and run.life.resume and not run.life.down:
        # Each lost task gets a step of its own, so that a crash on it can be thrown away.
        run.effects += [Deliver(run.id, each) for each in run.inbox if isinstance(each, Finished)]
        run.inbox.clear()


def resumable(run: Snapshot, signal: Signal) -> bool:
    """Whether a run that is up could take this signal again after a crash."""
    if not (run.life and run.life.resume) or run.deadline:
        return False
    return not isinstance(signal, Begin | Revive | Restarted | Stop | Leave)


def suspension(life: Life | None) -> Suspended | None:
    """Why a run is suspended, if it is."""
    if life and isinstance(life.down, Failed) and isinstance(life.down.error, Suspended):
        return life.down.error
    return None


def settled(snapshot: Snapshot, signals: list[Signal]) -> tuple[int, ...]:
    """The work whose results are among these signals, so that a restart must leave it alone."""
    found = [(signal, _work(snapshot, signal)) for signal in signals]
    return tuple(signal.id for signal, each in found if each and isinstance(signal, Finished))


def _failed_task(run: Draft, signal: Signal) -> tuple[Flow, int, Task] | None:
    """The task that this signal fails, by an error or by its timeout."""
    for flow in run.flows:
        for id, task in flow.work.items():
            if isinstance(task, Task) and task.running:
                if isinstance(signal, Finished) and isinstance(signal.outcome, Failed):
                    if (signal.id, signal.attempt) == (id, task.attempt):
                        return flow, id, task
                elif task.timer and signal == Expired(task.timer.id):
                    return flow, id, task
    return None


def _work(snapshot: Snapshot, signal: Signal) -> Task | Job | None:
    if isinstance(signal, Finished):
        for frame in snapshot.frames:
            each = frame.work.get(signal.id)
            if isinstance(each, Job) or (each and each.running and each.attempt == signal.attempt):
                return each
    return None


def while_down(run: Draft, signal: Signal) -> None:
    """Take a signal for a supervised run that is down."""
    life, suspended = run.life, suspension(run.life)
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
            else:  # in the step that was to restart it
                run.outcome = crashed
        case Leave(within) if suspended:
            leave(run, within)
        case Restarted(finished) if suspended:
            restarted(run, (*finished, *settled(run.before, list(life.held))))
            lost = [each for each in run.inbox if isinstance(each, Finished)]
            run.life = replace(life, held=life.held.extend(lost))
            run.inbox.clear()
        case WoundUp() | Restarted() if not life.reported:
            _report(run)
        case Expired(id) if run.deadline and run.deadline.id == id:
            _report(run)
        case Call(_, caller) if caller.consults and not suspended:
            pass  # its asker went down with this run
        case Call() if suspended and suspended.parked and not signal.caller.consults:
            routing.turn_away(run, signal, _not_running(run, life.down))
        case Call() | Cast() | Info() if len(life.held) >= routing.MAX_POSTPONED:
            full = f"{len(life.held):,} messages wait for {run.flows[0].member.label} to restart"
            routing.turn_away(run, signal, Overloaded(full))
        case Decide(id) if not suspended or not run.find(id) or _has_decision(life, id):
            run.effects.append(work.too_late(run.id, signal))
        case Revive() | WoundUp():
            pass
        case _ if suspended or isinstance(signal, Call | Cast | Info):
            run.life = replace(life, held=life.held.append(signal))


def _has_decision(life: Life, id: int) -> bool:
    return any(isinstance(each, Decide) and each.id == id for each in life.held)


def _revive(run: Draft, life: Life, signal: Revive) -> None:
    held, suspended = list(life.held), suspension(life)
    crashes = 0
    if suspended is None:
        run.flows = [Flow(unstarted(run.flows[0].place), 0, run.blueprint)]
        run.flows[0].queue.append(Begin(signal.input))
        if run.before.name:
            run.effects.append(Register(run.before.name))
    elif life.crashes and signal.skip:
        _skip(run, held.pop(0), life.down)
    elif life.crashes:
        crashes = 0 if suspended.parked else life.crashes
        if (failed := _failed_task(run, held[0])) and failed[2].idempotent:
            # The same failure would crash it again, but another attempt may not fail. The task
            # keeps the count, since other events can come before its end.
            flow, id, task = failed
            tasks.cancel(run, id, task)
            tasks.restarted(run, flow, id, replace(task, crashes=crashes))
            held, crashes = held[1:], 0
    run.life = Life(life.resume, crashes=crashes)
    run.effects += [Deliver(run.id, each) for each in held]


def _skip(run: Draft, signal: Signal, down: Done | Failed | None) -> None:
    """Go on without a signal, and without the work, timer or asker that it stood for."""
    if isinstance(signal, Call):
        routing.turn_away(run, signal, _not_running(run, down))
    elif failed := _failed_task(run, signal):
        work.cancel(run, failed[0], [failed[1]])
    elif isinstance(signal, Finished) and (found := run.find(signal.id)):
        work.cancel(run, found[0], [signal.id])
    elif isinstance(signal, Expired):
        for flow in run.flows:
            flow.timers = {slot: t for slot, t in flow.timers.items() if t.id != signal.id}


def conclude(run: Draft, signal: Signal) -> Draft:
    """Finish a step that has ended its run, or that a supervised run has taken."""
    life, outcome = run.life, run.outcome
    if outcome is None:
        if life and life.crashes and not life.down and not isinstance(signal, Revive | Restarted):
            run.life = replace(life, crashes=0)
        return run
    if life is None or (isinstance(signal, Stop) and signal.error is None):
        _end(run, outcome)
        return run
    if crashed := work.suspends(run, outcome):
        return _suspend(Draft(run.blueprint, run.before, run.now, None), signal, crashed)
    _fail_callers(run, outcome)
    kept = Seq[Signal](each for each in life.held if isinstance(each, Call | Cast | Info))
    run.outcome, run.life = None, Life(life.resume, outcome, held=kept)
    run.effects.append(Fall(outcome))
    late = run.deadline and signal == Expired(run.deadline.id)
    if late or isinstance(signal, Begin) or is_name_clash(signal):
        _report(run)  # there is no time to wait for its tasks, or they have not begun
    else:
        run.effects.append(WindUp())
    return run


def is_name_clash(signal: Signal) -> bool:
    return isinstance(signal, Stop) and isinstance(signal.error, NameTaken)


def _suspend(run: Draft, signal: Signal, error: Crashed) -> Draft:
    assert run.life
    held: Seq[Signal] = Seq()
    crashes = 0
    if isinstance(signal, Call) and not signal.caller.consults:  # its caller decides what next
        routing.turn_away(run, signal, _not_running(run, Failed(error)))
    else:
        failed = _failed_task(run, signal)
        held, crashes = Seq([signal]), max(run.life.crashes, failed[2].crashes if failed else 0) + 1
    down = Failed(Suspended(error, parked=crashes >= MAX_CRASHES))
    run.life = Life(True, down, held=held, crashes=crashes)
    if crashes >= MAX_CRASHES:
        _fail_callers(run, down)
        for flow in run.flows:
            routing.forget(flow, _is_outside_call)
    run.effects.append(Fall(down))
    _report(run)
    return run


def _report(run: Draft) -> None:
    assert run.life and run.life.down
    down = run.life.down
    run.cancel_timer(run.deadline)
    run.life, run.deadline = replace(run.life, reported=True), None
    run.effects.append(Deliver(parent_of(run.id), Finished(number(run.id), down)))


def _end(run: Draft, outcome: Done | Failed) -> None:
    run.cancel_timer(run.deadline)
    held = list(run.life.held) if run.life else []
    run.life = run.deadline = None
    if run.before.enclosing:
        _fail_callers(run, outcome)
        run.effects.append(Deliver(parent_of(run.id), Finished(number(run.id), outcome)))
    for call in held:
        if isinstance(call, Call) and _is_outside_call(call):
            routing.turn_away(run, call, _not_running(run, outcome))
    if lost := sum(isinstance(each, Cast | Info) for each in held):
        run.effects.append(Log(f"{run.flows[0].member.label} has ended with {lost:,} unread"))
    run.effects.append(End(outcome))


def _fail_callers(run: Draft, outcome: Done | Failed) -> None:
    """Answer all who wait for a child. Those of a root are known to the runtime."""
    callers = dict.fromkeys(caller for flow in run.flows for caller in flow.owed)
    for item in (*run.flows[0].queue, *run.inbox):
        if isinstance(item, Routed) and isinstance(item.event, Call):
            callers[item.event.caller] = None
    for caller in callers:
        if not caller.consults:
            routing.respond(run, caller, Failed(_not_running(run, outcome)))


def _is_outside_call(event: object) -> bool:
    return isinstance(event, Call) and not event.caller.consults


def _not_running(run: Draft, outcome: Done | Failed | None) -> NotRunning:
    return not_running(run.before.name or run.id, outcome, "down" if run.life else "over")


def not_running(name: str, outcome: Done | Failed | None, now: str = "over") -> NotRunning:
    """The error for a message that a run, having ended, will never answer."""
    cause = outcome.error if isinstance(outcome, Failed) else None
    how = f"failed with {explain(cause)}" if cause else "has its result"
    error = NotRunning(f"the run {name!r} is {now}: it {how}")
    error.__cause__ = cause
    return error
