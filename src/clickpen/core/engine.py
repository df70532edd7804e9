"""`step`: one signal in, the next snapshot and its effects out.

It does no I/O, reads no clock or random source, and changes nothing that it was given. It handles
events until every flow is idle. An outer flow always goes before an inner one, and a waiting signal
after both, so that whatever cancels some work is handled before that work's result is looked at.
"""

from __future__ import annotations

from typing import Any

from clickpen.core import life, routing, tasks, transition, work
from clickpen.core.actions import MAX_NAME, checked_name
from clickpen.core.blueprint import blueprint
from clickpen.core.draft import Draft, Observer
from clickpen.core.effects import Effect, Respond
from clickpen.core.errors import NameTaken, NotRunning
from clickpen.core.events import Call, Cast, Failed, Info
from clickpen.core.machine import AnyMachine
from clickpen.core.scope import SCOPE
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
    Withdrawn,
    WoundUp,
)
from clickpen.core.snapshot import SEPARATOR, Place, Routed, Snapshot, Task, unstarted
from clickpen.core.updates import Transition

_ROOT = Place("")


def start(
    machine: AnyMachine, input: Any = None, *, id: str, now: float, context: Any = None
) -> tuple[Snapshot, list[Effect]]:
    """The first step of a run. Raises if the machine, the input or the context is wrong."""
    return step(machine, unborn(machine, id, context), Begin(input), now)


def unborn(
    machine: AnyMachine, id: str, context: Any, name: str | None = None, durable: bool = False
) -> Snapshot:
    """A run that waits for its `Begin`."""
    blueprint(machine).check_context(context)
    name = None if name is None else checked_name(name)
    return Snapshot(checked_id(id), context, (), 0, (unstarted(_ROOT),), None, name, durable)


def checked_id(id: str) -> str:
    if (
        not (isinstance(id, str) and id.isprintable() and 0 < len(id) <= MAX_NAME)
        or SEPARATOR in id
    ):
        raise ValueError(
            f"a run's id is 1 to {MAX_NAME} printable characters without {SEPARATOR!r}, "
            f"not {id!r:.80}"
        )
    return id


def step(
    machine: AnyMachine,
    snapshot: Snapshot,
    signal: Signal,
    now: float,
    observe: Observer | None = None,
) -> tuple[Snapshot, list[Effect]]:
    """The run after one signal, and what to do about it. A crash is an outcome, never raised.

    `observe` is told the machine and the state before each callback, so that it can time them.
    """
    if snapshot.outcome is not None:
        if isinstance(signal, Call) and not signal.caller.consults:
            return snapshot, [Respond(signal.caller, Failed(NotRunning("the run has ended")))]
        return snapshot, []
    run = Draft(blueprint(machine), snapshot, now, observe)
    token = SCOPE.set(run.scope)
    try:
        if run.life and run.life.down:
            life.while_down(run, signal)
        else:
            run.resumable = run.life is not None and life.resumable(snapshot, signal)
            _receive(run, signal)
        _advance(run)
    except transition.Endless:
        error = RecursionError(
            f"{transition.MAX_CALLBACKS:,} events in one step, with no wait between them. "
            f"The cycle is: {_cycle(run.effects)}"
        )
        work.end(run, run.flows[0], work.crash(run, run.flows[0], "its own events", error))
    finally:
        SCOPE.reset(token)
    if run.outcome or run.life:
        run = life.conclude(run, signal)
    return run.sealed(), run.effects


def _advance(run: Draft) -> None:
    """Handle the next thing, for as long as there is one."""
    while run.outcome is None:
        for flow in run.flows:
            if flow.queue:
                transition.handle(run, flow, flow.queue.popleft())
                break
            if flow.ready:
                transition.handle(run, flow, flow.ready.pop(next(iter(flow.ready))))
                break
        else:
            if not run.inbox:
                return
            _receive(run, run.inbox.popleft())


def _receive(run: Draft, signal: Signal | Routed) -> None:
    if type(signal) is Finished:  # the commonest, so ahead of the `match`
        work.finished(run, signal)
        return
    root = run.flows[0]
    match signal:
        case Cast() | Call() | Info():
            routing.route(run, Routed(signal))
        case Routed():
            routing.route(run, signal)
        case Withdrawn(caller):
            routing.withdraw(run, caller)
        case Decide():
            work.decided(run, signal)
        case Expired(id):
            _expired(run, id)
        case Begin(input):
            work.check_input(run, root.member, input)
            root.queue.append(signal)
        case Stop(NameTaken() as error):
            work.end(run, root, Failed(error))
        case Stop(Exception() as error):
            work.end(run, root, work.crash(run, root, "a step", error))
        case Stop():
            life.stop(run)
        case Leave(within):
            life.leave(run, within)
        case Restarted(finished):
            life.restarted(run, finished)
        case Revive() | WoundUp():
            pass  # it is up already
        case _:
            raise TypeError(f"{type(signal).__name__} cannot come from outside a machine")


def _expired(run: Draft, id: int) -> None:
    if run.deadline and run.deadline.id == id:
        life.stop(run)
        return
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


def _cycle(effects: list[Effect]) -> str:
    """The shortest run of transitions that the last ones repeat."""
    tail = [str(effect) for effect in effects[-1000:] if isinstance(effect, Transition)]
    period = next((n for n in range(1, len(tail) // 2) if tail[n:] == tail[:-n]), None)
    return "; ".join(tail[-period:]) if period else "...; " + "; ".join(tail[-8:])
