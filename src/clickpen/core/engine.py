"""`step`: one signal in, the next snapshot and its effects out.

It does no I/O, reads no clock or random source, and changes nothing that it was given. It handles
events until every flow is idle. An outer flow always goes before an inner one, and a waiting signal
after both, so that whatever cancels some work is handled before that work's result is looked at.
"""

from __future__ import annotations

from typing import Any

from clickpen.core import routing, tasks, transition, work
from clickpen.core.blueprint import blueprint
from clickpen.core.draft import Draft
from clickpen.core.effects import Effect, Gate, Respond, StartTimer
from clickpen.core.errors import NotRunning, Stopped
from clickpen.core.events import Call, Cast, Failed, Info
from clickpen.core.machine import AnyMachine
from clickpen.core.scope import SCOPE, InStep
from clickpen.core.signals import Begin, Expired, Finished, Restarted, Signal, Stop, Withdrawn
from clickpen.core.snapshot import SEPARATOR, Place, Routed, Snapshot, Task, unstarted
from clickpen.core.updates import Transition


def start(
    machine: AnyMachine, input: Any = None, *, id: str, now: float, context: Any = None
) -> tuple[Snapshot, list[Effect]]:
    """The first step of a run. Raises if the machine, the input or the context is wrong."""
    if not isinstance(id, str) or not id or SEPARATOR in id:
        raise ValueError(f"a run's id is some text without {SEPARATOR!r}, not {id!r}")
    blueprint(machine).check_context(context)
    return step(machine, Snapshot(id, context, (), 0, (unstarted(Place("")),)), Begin(input), now)


def step(
    machine: AnyMachine, snapshot: Snapshot, signal: Signal, now: float
) -> tuple[Snapshot, list[Effect]]:
    """The run after one signal, and what to do about it. A crash is an outcome, never raised."""
    if snapshot.outcome is not None:
        if isinstance(signal, Call) and not signal.caller.consults:
            return snapshot, [Respond(signal.caller, Failed(NotRunning("the run has ended")))]
        return snapshot, []
    run = Draft(blueprint(machine), snapshot, now)
    token = SCOPE.set(InStep(snapshot.id, snapshot.context, now))
    try:
        _receive(run, signal)
        while run.outcome is None and _advance(run):
            pass
    except transition.Endless:
        error = RecursionError(
            f"{transition.MAX_CALLBACKS:,} events in one step, with no wait between them. "
            f"The cycle is: {_cycle(run.effects)}"
        )
        work.end(run, run.flows[0], work.crash(run, run.flows[0], "its own events", error))
    finally:
        SCOPE.reset(token)
    return run.sealed(), run.effects


def _advance(run: Draft) -> bool:
    """Handle the next thing, if there is one."""
    for flow in run.flows:
        if flow.queue:
            transition.handle(run, flow, flow.queue.popleft())
            return True
        if flow.ready:
            transition.handle(run, flow, flow.ready.pop(next(iter(flow.ready))))
            return True
    if run.inbox:
        _receive(run, run.inbox.popleft())
        return True
    return False


def _receive(run: Draft, signal: Signal | Routed) -> None:
    root = run.flows[0]
    match signal:
        case Call() | Cast() | Info():
            routing.route(run, Routed(signal))
        case Routed():
            routing.route(run, signal)
        case Withdrawn(caller):
            routing.withdraw(run, caller)
        case Finished():
            work.finished(run, signal)
        case Expired(id):
            _expired(run, id)
        case Begin(input):
            work.check_input(run, root.member, input)
            root.queue.append(signal)
        case Stop(Exception() as error):
            work.end(run, root, work.crash(run, root, "a step", error))
        case Stop():
            work.end(run, root, Failed(Stopped(f"{root.member.label} was stopped")))
        case Restarted():
            _restarted(run)
        case _:
            raise TypeError(f"{type(signal).__name__} cannot come from outside a machine")


def _expired(run: Draft, id: int) -> None:
    for flow in run.flows:
        for slot, timer in flow.timers.items():
            if timer.id == id and timer.event:
                del flow.timers[slot]
                flow.queue.append(timer.event)
                return
        for task_id, task in flow.work.items():
            if isinstance(task, Task) and task.timer and task.timer.id == id:
                tasks.expired(run, flow, task_id, task)
                return


def _restarted(run: Draft) -> None:
    for flow in run.flows:
        run.effects += [Gate(run.name_of(id), kind) for id, (_, kind) in flow.gates.items()]
        run.effects += [StartTimer(timer.id, timer.due) for timer in flow.timers.values()]
        for id, task in list(flow.work.items()):
            if isinstance(task, Task):
                tasks.restarted(run, flow, id, task)


def _cycle(effects: list[Effect]) -> str:
    """The shortest run of transitions that the last ones repeat."""
    tail = [str(effect) for effect in effects[-1000:] if isinstance(effect, Transition)]
    period = next((n for n in range(1, len(tail) // 2) if tail[n:] == tail[:-n]), None)
    return "; ".join(tail[-period:]) if period else "...; " + "; ".join(tail[-8:])
