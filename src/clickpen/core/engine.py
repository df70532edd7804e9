"""`step`: one signal goes in, and the next snapshot and its effects come out.

This is gen_statem's receive loop without the process. A driver owns the mailbox, the clock and all
I/O: it feeds in `signals` and carries out `effects`. `step` does no I/O, reads no clock or random
source, and mutates none of its arguments.

A run is a stack of flows: its own machine, then that machine's delegate, and so on. Each flow has
its own state, data, timers and postponed events. A step handles events until every flow is idle,
and always takes the first of these that exists:

1. An event of the outermost flow that has one: first from its queue (inserted and retried events),
   and then from its zero-length timeouts.
2. A signal that this step has produced for the run itself, such as a consultation or its answer.

So a queued event that cancels some work is handled before that work's result is looked at.

`transition` runs each event through its callback, and `routing` picks the flow that gets a message.
`work` and `tasks` start and cancel work, and `lifecycle` stops and restarts whole runs.
"""

from collections.abc import Mapping
from typing import Any

from clickpen.core import lifecycle, routing, tasks, transition, work
from clickpen.core.actions import MAX_NAME, checked_name
from clickpen.core.blueprint import blueprint
from clickpen.core.effects import Effect, Respond, SetRecord
from clickpen.core.errors import NameTaken, NotRunning
from clickpen.core.events import Call, Cast, Failed, Info
from clickpen.core.machine import CURRENT_SCOPE, AnyMachine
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
from clickpen.core.snapshot import (
    SEPARATOR,
    FlowPath,
    Routed,
    Snapshot,
    Task,
    initial_frame,
    root_of,
)
from clickpen.core.step_state import CallbackObserver, StepState
from clickpen.core.updates import Transition

_ROOT = FlowPath("")


def start(
    machine: AnyMachine, input: Any = None, *, id: str, now: float, context: Any = None
) -> tuple[Snapshot, list[Effect]]:
    """Take the first step of a run. Raises if the machine, the input or the context is wrong."""
    return step(machine, initial_snapshot(machine, id, context), Begin(input), now)


def initial_snapshot(
    machine: AnyMachine, id: str, context: Any, name: str | None = None, durable: bool = False
) -> Snapshot:
    """Return the snapshot of a run that has not had its `Begin` yet."""
    blueprint(machine).check_context(context)
    name = None if name is None else checked_name(name)
    return Snapshot(checked_id(id), context, (), 0, (initial_frame(_ROOT),), None, name, durable)


def checked_id(id: str) -> str:
    if isinstance(id, str) and id.isprintable() and 0 < len(id) <= MAX_NAME and SEPARATOR not in id:
        return id
    raise ValueError(
        f"a run's id is 1 to {MAX_NAME} printable characters without {SEPARATOR!r}, not {id!r:.80}"
    )


def step(
    machine: AnyMachine,
    snapshot: Snapshot,
    signal: Signal,
    now: float,
    observe: CallbackObserver | None = None,
    tree: Mapping[str, Snapshot] | None = None,
) -> tuple[Snapshot, list[Effect]]:
    """Return the run after one signal, and its effects. A crash is an outcome, and is not raised.

    `observe` is called with the machine and the state before each callback, to time the callbacks.
    `tree` has the root run and all its children by id, for their record and what waits in them.
    """
    if snapshot.outcome is not None:
        if isinstance(signal, Call) and not signal.caller.consults:
            return snapshot, [Respond(signal.caller, Failed(NotRunning("the run has ended")))]
        return snapshot, []
    run = StepState(blueprint(machine), snapshot, now, observe)
    run.step, run.tree, borrowed = run, tree, None
    if tree and snapshot.enclosing and run.blueprint.enforcer:
        run.record = borrowed = tree[root_of(snapshot.id)].record
    token = CURRENT_SCOPE.set(run)
    try:
        if run.supervision is None:
            _receive(run, signal)
        elif run.supervision.down:
            lifecycle.receive_while_down(run, signal)
        else:
            run.resumable = lifecycle.is_resumable(snapshot, signal)
            _receive(run, signal)
        _drain(run)
    except transition.CallbackLimit:
        error = RecursionError(
            f"{transition.MAX_CALLBACKS:,} events in one step, with no wait between them. "
            f"The cycle is: {_describe_cycle(run.effects)}"
        )
        work.end(run, run.flows[0], work.crash(run, run.flows[0], "its own events", error))
    finally:
        CURRENT_SCOPE.reset(token)
        run.step = None  # This breaks the reference cycle.
    if run.outcome or run.supervision:
        run = lifecycle.finish_step(run, signal)
    if run.record is not borrowed and run.record and snapshot.enclosing:
        run.effects.insert(0, SetRecord(run.record))
    return run.freeze(), run.effects


def _drain(run: StepState) -> None:
    """Handle events, in the order that the module's docstring gives, until none is left."""
    while run.outcome is None:
        for flow in run.flows:
            if flow.queue:
                if type(item := flow.queue.popleft()) is Routed:
                    transition.handle(run, flow, item.event, item.floor)
                else:
                    transition.handle(run, flow, item)  # type: ignore[arg-type]
                break
            if flow.ready:
                transition.handle(run, flow, flow.ready.pop(next(iter(flow.ready))))
                break
        else:
            if not run.inbox:
                return
            _receive(run, run.inbox.pop(0))


def _receive(run: StepState, signal: Signal | Routed) -> None:
    # The most frequent signals are tested first, because a class pattern is slower than `if`.
    if type(signal) is Finished:
        return work.finished(run, signal)
    root, enforcer = run.flows[0], run.blueprint.enforcer
    if enforcer and not run.before.enclosing:
        if isinstance(signal, Begin):
            enforcer.on_begin(run, signal.input)
        elif isinstance(signal, Cast | Call) and not routing.is_consultation(signal):
            enforcer.on_message(run, signal.message)
    if type(signal) is Cast and len(run.flows) == 1 and root.info.accepts(signal.message):
        return transition.handle(run, root, signal, 0)  # Routing it would add 12% to `steps`.
    if isinstance(signal, (Cast, Call, Info)):
        return routing.route(run, Routed(signal))
    match signal:
        case Routed():
            routing.route(run, signal)
        case Withdrawn(caller):
            routing.withdraw(run, caller)
        case Decide():
            work.decided(run, signal)
        case Expired(id):
            _expired(run, id)
        case Begin(input):
            work.check_input(run, root.info, input)
            root.queue.append(signal)
        case Stop(NameTaken() as error):
            work.end(run, root, Failed(error))
        case Stop(Exception() as error):
            work.end(run, root, work.crash(run, root, "a step", error))
        case Stop():
            lifecycle.stop(run)
        case Leave(within):
            lifecycle.begin_shutdown(run, within)
        case Restarted(finished):
            lifecycle.restarted(run, finished)
        case Revive() | WoundUp():
            pass  # The run is not down.
        case _:
            raise TypeError(f"{type(signal).__name__} cannot come from outside a machine")


def _expired(run: StepState, id: int) -> None:
    if run.deadline and run.deadline.id == id:
        lifecycle.stop(run)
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


def _describe_cycle(effects: list[Effect]) -> str:
    """Describe the shortest cycle that the latest transitions repeat."""
    tail = [str(effect) for effect in effects[-1000:] if isinstance(effect, Transition)]
    period = next((n for n in range(1, len(tail) // 2) if tail[n:] == tail[:-n]), None)
    return "; ".join(tail[-period:]) if period else "...; " + "; ".join(tail[-8:])
