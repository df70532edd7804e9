"""One state transition, by the rules of gen_statem.

A number in brackets is a rule in tests/conformance/README.md, whose traces were recorded from
gen_statem itself. `engine` picks the event, and `handle` takes it through these stages (2):

1. The state callback of the top module runs, and returns a state, data and actions. Only a `goto`
   to a different state is a state change (3).
2. The actions run from left to right. Replies, emits and edits of the module stack take effect at
   once (9, 23). The other actions are collected as transition options.
3. After a state change or a `repeat`, the state enter call runs, if the module has `state_enter`
   (10). Its actions are treated as in stage 2, but it may not change the state, postpone, insert
   events or edit the module stack (13, 14).
4. The options are applied in the state that was reached. The event is postponed if that was asked
   for (5). A state change retries all postponed events (6), and inserted events go ahead of them
   (7). The event timeout is cancelled (17), and so is the state timeout after a state change (18).
   Then the new timers start.

clickpen adds three rules. A `goto` must follow a declared edge. A state change cancels the work of
scope "state", before new work starts at the end of stage 4. A callback that returns None leaves its
event unhandled: a message goes on to the enclosing flow, and the flow's own event is a crash.
"""

from dataclasses import replace
from typing import Any

from clickpen.core import orders, routing, work
from clickpen.core.blueprint import MachineInfo
from clickpen.core.errors import InvalidAction, InvalidTransition, Stopped, Unhandled
from clickpen.core.events import (
    Call,
    Cast,
    Done,
    Enter,
    Event,
    Failed,
    Info,
    Internal,
    Poll,
    Shutdown,
    Timeout,
    describe,
    state_name,
)
from clickpen.core.machine import transition_observers
from clickpen.core.moves import SAME, Move, fail, keep
from clickpen.core.signals import Begin
from clickpen.core.snapshot import Routed
from clickpen.core.states import State, suggest
from clickpen.core.step_state import StepState, WorkingFrame
from clickpen.core.storable import undeclared_error
from clickpen.core.typecheck import format_type
from clickpen.core.updates import Transition

MAX_CALLBACKS = 100_000  # per step
_OPTION_ACTIONS = {orders.InsertEvent, orders.Postpone, orders.SetTimer, orders.EditModules}


class CallbackLimit(BaseException):
    """A step made too many callbacks. It is a BaseException so that no flow can handle it."""


class _Options:
    """The transition options that the actions have set so far."""

    __slots__ = ("floor", "inserted", "postpone", "timers", "work")

    def __init__(self, floor: int | None) -> None:
        self.floor = floor  # as in `handle`
        self.postpone = False
        self.inserted: list[Event | Routed] = []
        self.timers: dict[str, orders.SetTimer] = {}
        self.work: list[orders.Action] = []


_NO_OPTIONS = _Options(None)  # A transition with no actions shares these, and sets none.


def handle(
    run: StepState, flow: WorkingFrame, event: Event | Begin, floor: int | None = None
) -> None:
    """Run the transition for one event, and end the flow if it stops or crashes.

    A message has the `floor` of its `Routed`, and a flow's own event has none.
    """
    if type(event) is Call:
        if routing.is_abandoned(run, event):
            return
        if flow.place.via or event.caller.consults:
            flow.owed = flow.owed or {}
            flow.owed[event.caller] = event.message if isinstance(event.message, Poll) else None
    run.flow = flow
    try:
        outcome = _transition(run, flow, event, floor)
    except Exception as error:
        outcome = work.crash(run, flow, describe(run.event), error)
    if outcome is not None:
        work.end(run, flow, outcome)


def _transition(
    run: StepState, flow: WorkingFrame, event: Any, floor: int | None
) -> Done | Failed | None:
    """Run the four stages. Return the flow's outcome if it ends."""
    source, data = flow.state, flow.data
    top = run.blueprint.machines[flow.modules[-1]] if flow.modules else flow.info
    if starting := type(event) is Begin:
        move = _call_init(run, flow, event.input)
    else:
        move = _call_state(run, flow, top, event) or _unhandled(run, flow, event, floor)
    options = _Options(floor) if move.actions or top.state_enter else _NO_OPTIONS
    top = _apply_move(run, flow, top, move, options)
    if move.kind == "end":
        return move.target  # type: ignore[no-any-return]
    changed = flow.state != source  # (3)
    entering = changed or move.kind == "repeat"
    if starting:  # (4)
        source, data, entering = flow.state, flow.data, True
    while entering and top.state_enter:  # (10, 12)
        try:
            move = _call_state(run, flow, top, Enter(source)) or keep()  # (11)
        except Exception as error:
            crashed = work.crash(run, flow, describe(run.event), error)
            flow.state, flow.data = source, data  # (27)
            return crashed
        _apply_move(run, flow, top, move, options)
        if move.kind == "end":
            return move.target  # type: ignore[no-any-return]
        entering = move.kind == "repeat"
    if options.postpone and not starting:  # (4, 5)
        routing.postpone_event(run, flow, event if floor is None else Routed(event, floor))
        if not changed:  # Postponing many waiting calls is not a loop, so each counts a tenth.
            run.callbacks -= 0.9
    _apply_options(run, flow, options, changed)
    return None


def _call_init(run: StepState, flow: WorkingFrame, input: object) -> Move[Any]:
    _before_callback(run, flow.info, "init", None)
    move = flow.info.machine.init(input)
    if not isinstance(move, Move) or move.kind not in ("goto", "end"):
        raise InvalidTransition(f"{flow.info.label}.init must return goto, self.stop or fail")
    if move.kind == "goto" and move.data is SAME and not flow.info.fits_data(None):
        raise TypeError(
            f"{flow.info.label}.init gives no data: write goto(..., data=...) "
            f"with a value of type {format_type(flow.info.data_type)}"
        )
    return move


def _call_state(
    run: StepState, flow: WorkingFrame, top: MachineInfo, event: Event
) -> Move[Any] | None:
    _before_callback(run, top, flow.state, event)
    if top.graph.functions:
        move = top.graph.functions[flow.state].function(top.machine, event, flow.data)
    else:
        move = top.machine.handle_event(flow.state, event, flow.data)
    if type(move) is not Move and move is not None:
        raise InvalidTransition(
            "a state function returns goto, keep, repeat, self.stop, fail or None, "
            + _bad_return_hint(move)
        )
    return move


def _bad_return_hint(value: object) -> str:
    if isinstance(value, orders.Action):
        return "not an action: put an action inside one, as in keep(action)"
    if isinstance(function := getattr(value, "__func__", None), State):
        return f"not a state: write goto(self.{function.name})"
    return f"not {type(value).__name__}: to end with a result, return self.stop(result)"


def _before_callback(run: StepState, info: MachineInfo, state: object, event: Event | None) -> None:
    run.at, run.event = (info.label, state), event
    if run.observe:
        run.observe(info.label, state)
    run.callbacks += 1.0
    if run.callbacks > MAX_CALLBACKS:
        raise CallbackLimit


def _unhandled(run: StepState, flow: WorkingFrame, event: Event, floor: int | None) -> Move[Any]:
    """Return the move that stands in for a callback's None."""
    match event:
        case Info(Shutdown()) if run.deadline and not flow.depth:
            return fail(Stopped(f"{flow.info.label} was stopped"))
        case Call() | Cast() | Info() if floor is not None:
            if isinstance(event, Call):
                flow.owed.pop(event.caller, None)
            routing.offer(run, Routed(event, floor), flow.depth, flow)
        case Call() | Cast() | Info():
            routing.report_unhandled(run, flow, event)
        case Failed(error):
            return Move("end", work.crash(run, flow, describe(event), error), (), SAME)
        case Internal() | Timeout() | Done():
            raise Unhandled("the state returned None, but a machine must handle its own events")
    return keep()


def _apply_move(
    run: StepState, flow: WorkingFrame, top: MachineInfo, move: Move[Any], options: _Options
) -> MachineInfo:
    """Set a callback's state and data, then run its actions (28). Return the new top module."""
    kind, source, modules, event = move.kind, flow.state, flow.modules, run.event
    target = _checked_target(run, flow, top, move, event) if kind == "goto" else source
    if (data := move.data) is not SAME:
        if type(data) is not flow.info.checked_data_class:
            _check_data(run, flow.info, data)
        flow.data = data
    flow.state = target
    run.effects.append(Transition(source, target, top.label, flow.place.path, event))
    if kind == "end":
        _check_outcome(run, flow.info, move.target)
    elif event is None:
        flow.modules = (flow.place.flow,)
    for action in move.actions:
        if type(action) is orders.Emit:
            run.emit(flow, action.value)
        elif type(action) in work.IMMEDIATE_ACTIONS:
            work.apply_immediate(run, flow, action)
        elif not isinstance(action, orders.Action):
            raise _bad_action_error(action)
        elif kind == "end":
            raise InvalidAction("a machine that ends may only reply, refuse, emit and release")
        elif type(action) in _OPTION_ACTIONS:
            _set_option(run, flow, action, options)
        else:
            options.work.append(action)
    modules_changed = flow.modules is not modules
    new_top = run.top(flow) if modules_changed else top
    if (kind == "goto" or (modules_changed and kind != "end")) and not new_top.graph.has(target):
        raise InvalidTransition(
            f"{new_top.label}, the module on top, has no state {state_name(target)!r}. "
            + suggest(target, new_top.graph.edges)
        )
    if transition_observers:
        for observer in transition_observers:
            if event is not None and kind in ("goto", "repeat"):
                observer.on_edge(top.machine, source, target)
            if event is not None or kind != "end":  # An `init` that ends has no state.
                observer.on_state(new_top.machine, target)
    return new_top


def _bad_action_error(value: object) -> InvalidAction:
    hint = "new data goes in data=..."
    if callable(value):
        hint = f"write {getattr(value, '__name__', 'action')}()"
    elif isinstance(value, list | tuple) and all(isinstance(v, orders.Action) for v in value):
        hint = "write *actions"
    return InvalidAction(f"expected an action, not {type(value).__name__}: {hint}")


def _checked_target(
    run: StepState, flow: WorkingFrame, top: MachineInfo, move: Move[Any], event: Event | None
) -> Any:
    """Return the state that a `goto` names, or raise if the flow may not go there."""
    target = getattr(move.target, "__func__", move.target)
    if type(target) is State:
        target = target.name
    elif target is not move.target:
        raise InvalidTransition(f"{top.label}.{target.__name__} is no state: mark it with @state")
    else:
        run.blueprint.storable.require(target, "the state")
    if event is None:
        if not top.graph.starts_at(target):
            declared = [state_name(state) for state in top.graph.initial]
            raise InvalidTransition(
                f"{top.label}.init cannot go to {state_name(target)!r}: it starts in {declared}. "
                "Define that state first, or list it in `initial`."
            )
    elif target != flow.state and (
        type(event) is Enter or not top.graph.allows(flow.state, target)
    ):
        to = [state_name(state) for state in top.graph.targets(flow.state)]
        why = f"it declares to={to}. Add {state_name(target)!r} there."
        if type(event) is Enter:  # (13)
            why = "an enter call may not change the state. Use state_timeout(0)."
        raise InvalidTransition(
            f"{top.label}.{state_name(flow.state)} cannot go to {state_name(target)!r}: {why}"
        )
    return target


def _check_data(run: StepState, info: MachineInfo, data: object) -> None:
    if not info.fits_data(data):
        expected, actual = format_type(info.data_type), format_type(type(data))
        raise TypeError(f"the data of {info.label} is {expected}, not {actual}")
    if not run.blueprint.storable.knows(type(data)):
        raise undeclared_error(type(data), "the data", "Machine[Input, Data, Result]")
    if not run.blueprint.storable.sample(data, f"the data of {info.label}") and info.fits_by_class:
        info.checked_data_class = type(data)


def _check_outcome(run: StepState, info: MachineInfo, outcome: Done | Failed) -> None:
    if isinstance(outcome, Failed):
        run.blueprint.storable.require(outcome.error, "the error", "raises")
        return
    if not info.fits_result(outcome.value):
        expected, actual = format_type(info.result_type), format_type(type(outcome.value))
        raise TypeError(f"the result of {info.label} is {expected}, not {actual}")
    run.blueprint.storable.require(outcome.value, "the result", "Machine[Input, Data, Result]")


def _set_option(
    run: StepState, flow: WorkingFrame, action: orders.Action, options: _Options
) -> None:
    entering = type(run.event) is Enter
    # The most frequent actions are tested first, because a class pattern is slower than `is`.
    if type(action) is orders.InsertEvent and not entering:
        event = action.event
        if (content := getattr(event, event.__match_args__[0])) is not None:
            run.blueprint.storable.require(content, "the event's content")
        if event is run.event and options.floor is not None:  # It can still go outward.
            options.inserted.append(Routed(event, options.floor))  # type: ignore[arg-type]
        else:
            options.inserted.append(event)
        return
    if type(action) is orders.SetTimer:
        timeout = action.event
        run.blueprint.storable.require(timeout.content, "the timeout's content")
        slot = timeout.kind if timeout.name is None else f"named {timeout.name}"
        options.timers.pop(slot, None)  # (15)
        options.timers[slot] = action
        return
    match action:
        case orders.EditModules(pop=True, push=None) if len(flow.modules) == 1:  # (25)
            raise InvalidAction("pop_module cannot remove the only module")
        case orders.Postpone(True) | orders.InsertEvent() | orders.EditModules() if entering:
            raise InvalidAction("an enter call may not postpone, insert events or change modules")
        case orders.Postpone(yes):
            options.postpone = yes
        case orders.EditModules(pop, push):  # (23)
            pushed = () if push is None else (run.blueprint.module(flow.info, push).name,)
            flow.modules = (*flow.modules[: -1 if pop else None], *pushed)


def _apply_options(run: StepState, flow: WorkingFrame, options: _Options, changed: bool) -> None:
    retried = changed and flow.postponed._length
    if retried:  # (6)
        flow.queue.extendleft(reversed(flow.postponed))
        flow.postponed = flow.postponed[:0]
    if options.inserted:
        flow.queue.extendleft(options.inserted[::-1])  # (7)
    if flow.timers or flow.ready:
        if "event" in flow.timers or flow.ready:
            _cancel_timer(run, flow, "event")  # (17)
        if changed:
            _cancel_timer(run, flow, "state")  # (18)
    if changed and flow.work:
        work.cancel(run, flow, [id for id, entry in flow.work.items() if entry.scope == "state"])
    if options.timers:
        for slot, timer in options.timers.items():
            _set_timer(run, flow, slot, timer)
    for action in options.work:
        work.perform(run, flow, action)
    if retried and flow is not run.flows[-1]:
        routing.pass_inward(run, flow)


def _cancel_timer(run: StepState, flow: WorkingFrame, slot: str) -> None:
    flow.ready.pop(slot, None)  # (21)
    run.cancel_timer(flow.timers.pop(slot, None))


def _set_timer(run: StepState, flow: WorkingFrame, slot: str, action: orders.SetTimer) -> None:
    if action.after == "update":  # (22)
        if slot in flow.timers:
            flow.timers[slot] = replace(flow.timers[slot], event=action.event)
        else:
            flow.ready[slot] = action.event
        return
    _cancel_timer(run, flow, slot)  # (16)
    if action.after == 0:  # (20)
        flow.ready[slot] = action.event
    elif action.after is not None:
        flow.timers = flow.timers or {}
        flow.timers[slot] = run.start_timer(action.after, action.event)
