"""One transition, by gen_statem's rules. The numbers are those of tests/conformance/README.md.

The callback runs; then its actions, from left to right; then any enter calls, with theirs. Replies
and changes of module take effect as they are reached. All else is collected in a `_Plan` and
settled at the end, in the state that the transition has reached (2).
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from clickpen.core import orders, routing, work
from clickpen.core.blueprint import Member
from clickpen.core.declared import unknown
from clickpen.core.draft import Draft, Flow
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
from clickpen.core.hints import spell
from clickpen.core.moves import SAME, Move, fail, keep
from clickpen.core.signals import Begin
from clickpen.core.snapshot import Routed
from clickpen.core.states import State, suggest
from clickpen.core.updates import Transition

MAX_CALLBACKS = 100_000  # in one step


class Endless(BaseException):
    """A step has made too many callbacks. No flow may catch this and start over."""


class _Plan:
    __slots__ = ("event", "inserted", "item", "postpone", "timers", "work")

    def __init__(self, event: Event | None, item: Event | Routed | Begin) -> None:
        self.item = item
        self.event = event  # that of the latest callback, for a crash to name
        self.postpone = False
        self.inserted: list[Event | Routed] = []
        self.timers: dict[str, orders.SetTimer] = {}
        self.work: list[orders.Action] = []


def handle(run: Draft, flow: Flow, item: Event | Routed | Begin) -> None:
    """Give a flow the next thing in its queue. If that ends or crashes the flow, end it."""
    event: Any = item.event if type(item) is Routed else None if type(item) is Begin else item
    if type(event) is Call:
        if routing.is_abandoned(run, event):
            return
        if flow.place.via or event.caller.consults:
            flow.owed[event.caller] = event.message if isinstance(event.message, Poll) else None
    plan = _Plan(event, item)
    try:
        outcome = _transition(run, flow, item, plan)
    except Exception as error:
        outcome = work.crash(run, flow, describe(plan.event), error)
    if outcome is not None:
        work.end(run, flow, outcome)


def _transition(
    run: Draft, flow: Flow, item: Event | Routed | Begin, plan: _Plan
) -> Done | Failed | None:
    source, data, event = flow.state, flow.data, plan.event
    top = run.blueprint.members[flow.modules[-1]] if flow.modules else flow.member
    if event is None:
        move = _init(run, flow, item.input)  # type: ignore[union-attr]
    else:
        move = _callback(run, flow, top, event) or _unhandled(run, flow, item, event)  # type: ignore[arg-type]
    top = _apply(run, flow, top, move, plan)
    if move.kind == "end":
        return move.target  # type: ignore[no-any-return]
    changed = flow.state != source  # (3)
    entering = changed or move.kind == "repeat"
    if event is None:  # (4)
        source, data, entering, plan.postpone = flow.state, flow.data, True, False
    while entering and top.machine.state_enter:  # (10, 12)
        plan.event = Enter(source)  # (11)
        try:
            move = _callback(run, flow, top, plan.event) or keep()
        except Exception as error:
            crashed = work.crash(run, flow, describe(plan.event), error)
            flow.state, flow.data = source, data  # (27)
            return crashed
        _apply(run, flow, top, move, plan)
        if move.kind == "end":
            return move.target  # type: ignore[no-any-return]
        entering = move.kind == "repeat"
    if plan.postpone and not isinstance(item, Begin):  # (5)
        routing.set_aside(run, flow, item)
        run.cost -= 0.9 * (not changed)  # a long line of waiting calls is no endless loop
    _settle(run, flow, plan, changed)
    return None


def _init(run: Draft, flow: Flow, input: object) -> Move[Any]:
    _count(run, flow.member, "init")
    move = flow.member.machine.init(input)
    if not isinstance(move, Move) or move.kind not in ("goto", "end"):
        raise InvalidTransition(f"{flow.member.label}.init must return goto, self.stop or fail")
    if move.kind == "goto" and move.data is SAME and not flow.member.fits_data(None):
        raise TypeError(
            f"{flow.member.label}.init gives no data: write goto(..., data=...) "
            f"with a value of type {spell(flow.member.data_type)}"
        )
    return move


def _callback(run: Draft, flow: Flow, top: Member, event: Event) -> Move[Any] | None:
    _count(run, top, flow.state)
    if top.graph.functions:
        move = top.graph.functions[flow.state].function(top.machine, event, flow.data)
    else:
        move = top.machine.handle_event(flow.state, event, flow.data)
    if type(move) is not Move and move is not None:
        raise InvalidTransition(
            "a state function returns goto, keep, repeat, self.stop, fail or None, "
            + _no_move(move)
        )
    return move


def _no_move(value: object) -> str:
    if isinstance(value, orders.Action):
        return "not an action: put an action inside one, as in keep(action)"
    if isinstance(named := getattr(value, "__func__", None), State):
        return f"not a state: write goto(self.{named.name})"
    return f"not {type(value).__name__}: to end with a result, return self.stop(result)"


def _count(run: Draft, member: Member, state: object) -> None:
    run.scope.at = member.label, state
    if run.observe:
        run.observe(member.label, state)
    run.cost += 1
    if run.cost > MAX_CALLBACKS:
        raise Endless


def _unhandled(run: Draft, flow: Flow, item: Event | Routed, event: Event) -> Move[Any]:
    match event:
        case Info(Shutdown()) if run.deadline and not flow.depth:
            return fail(Stopped(f"{flow.member.label} was stopped"))
        case Call() | Cast() | Info() if isinstance(item, Routed):
            if isinstance(event, Call):
                flow.owed.pop(event.caller, None)
            routing.offer(run, item, flow.depth, flow)
        case Call() | Cast() | Info():
            routing.give_up(run, flow, event)
        case Failed(error):
            return Move("end", work.crash(run, flow, describe(event), error), (), SAME)
        case Internal() | Timeout() | Done():
            raise Unhandled("the state returned None, but a machine must handle its own events")
    return keep()


def _apply(run: Draft, flow: Flow, top: Member, move: Move[Any], plan: _Plan) -> Member:
    """Take a callback's state and data, go through its actions (28), and give the top module."""
    kind, source, modules = move.kind, flow.state, flow.modules
    target = _target(run, flow, top, move, plan.event) if kind == "goto" else source
    if (data := move.data) is not SAME:
        if type(data) is not flow.member.passed:
            _check_data(run, flow.member, data)
        flow.data = data
    flow.state = target
    run.effects.append(Transition(source, target, top.label, flow.place.path, plan.event))
    if kind == "end":
        _check_outcome(run, flow.member, move.target)
    elif plan.event is None:
        flow.modules = (flow.place.flow,)
    for action in move.actions:
        if type(action) in work.AT_ONCE:
            work.announce(run, flow, action)
        elif not isinstance(action, orders.Action):
            raise _no_action(action)
        elif kind == "end":
            raise InvalidAction("a machine that ends may only reply, refuse, emit and release")
        elif type(action) in _OWN:
            _collect(run, flow, action, plan)
        else:
            plan.work.append(action)
    if flow.modules is not modules:
        top = run.top(flow)
    elif kind != "goto":
        return top
    if kind != "end" and not top.graph.has(target):
        raise InvalidTransition(
            f"{top.label}, the module on top, has no state {state_name(target)!r}. "
            + suggest(target, top.graph.edges)
        )
    return top


_OWN = {orders.Insert, orders.Postpone, orders.SetTimer, orders.EditModules}


def _no_action(value: object) -> InvalidAction:
    hint = "new data goes in data=..."
    if callable(value):
        hint = f"write {getattr(value, '__name__', 'action')}()"
    elif isinstance(value, list | tuple) and all(isinstance(v, orders.Action) for v in value):
        hint = "write *actions"
    return InvalidAction(f"expected an action, not {type(value).__name__}: {hint}")


def _target(run: Draft, flow: Flow, top: Member, move: Move[Any], event: Event | None) -> Any:
    """The state that a `goto` names, if it may go there."""
    target = getattr(move.target, "__func__", move.target)
    if type(target) is State:
        target = target.name
    elif target is not move.target:
        raise InvalidTransition(f"{top.label}.{target.__name__} is no state: mark it with @state")
    else:
        run.blueprint.declared.require(target, "the state")
    if event is None:
        if not top.graph.starts_at(target):
            declared = [state_name(state) for state in top.graph.initial]
            raise InvalidTransition(
                f"{top.label}.init cannot go to {state_name(target)!r}: it starts in {declared}. "
                "Define that state first, or list it in `initial`."
            )
    elif target != flow.state and (
        isinstance(event, Enter) or not top.graph.allows(flow.state, target)
    ):
        to = [state_name(state) for state in top.graph.targets(flow.state)]
        why = f"it declares to={to}. Add {state_name(target)!r} there."
        if isinstance(event, Enter):  # (13)
            why = "an enter call may not change the state. Use state_timeout(0)."
        raise InvalidTransition(
            f"{top.label}.{state_name(flow.state)} cannot go to {state_name(target)!r}: {why}"
        )
    return target


def _check_data(run: Draft, member: Member, data: object) -> None:
    if not member.fits_data(data):
        raise TypeError(
            f"the data of {member.label} is {spell(member.data_type)}, not {spell(type(data))}"
        )
    if not run.blueprint.declared.knows(type(data)):
        raise unknown(type(data), "the data", "Machine[Input, Data, Result]")
    if member.fits_by_class:
        member.passed = type(data)


def _check_outcome(run: Draft, member: Member, outcome: Done | Failed) -> None:
    if isinstance(outcome, Failed):
        run.blueprint.declared.require(outcome.error, "the error", "raises")
        return
    if not member.fits_result(outcome.value):
        raise TypeError(
            f"the result of {member.label} is {spell(member.result_type)}, "
            f"not {spell(type(outcome.value))}"
        )
    run.blueprint.declared.require(outcome.value, "the result", "Machine[Input, Data, Result]")


def _collect(run: Draft, flow: Flow, action: orders.Action, plan: _Plan) -> None:
    entering, require = type(plan.event) is Enter, run.blueprint.declared.require
    if type(action) is orders.Insert and not entering:  # the commonest, so ahead of the `match`
        event = action.event
        if (content := getattr(event, event.__match_args__[0])) is not None:
            require(content, "the event's content")
        again = event is plan.event and isinstance(plan.item, Routed)  # it may still go outward
        plan.inserted.append(plan.item if again else event)  # type: ignore[arg-type]
        return
    match action:
        case orders.EditModules(pop=True, push=None) if len(flow.modules) == 1:  # (25)
            raise InvalidAction("pop_module cannot remove the only module")
        case orders.Postpone(True) | orders.Insert() | orders.EditModules() if entering:  # (14)
            raise InvalidAction("an enter call may not postpone, insert events or change modules")
        case orders.Postpone(yes):
            plan.postpone = yes
        case orders.SetTimer(_, event):
            require(event.content, "the timeout's content")
            slot = event.kind if event.name is None else f"named {event.name}"
            plan.timers.pop(slot, None)  # (15)
            plan.timers[slot] = action
        case orders.EditModules(pop, push):  # (23)
            pushed = () if push is None else (run.blueprint.module(flow.member, push).name,)
            flow.modules = (*flow.modules[: -1 if pop else None], *pushed)


def _settle(run: Draft, flow: Flow, plan: _Plan, changed: bool) -> None:
    retried = changed and flow.postponed._length
    if retried:  # (6)
        flow.queue.extendleft(reversed(flow.postponed))
        flow.postponed = flow.postponed[:0]
    if plan.inserted:
        flow.queue.extendleft(reversed(plan.inserted))  # (7)
    if flow.timers or flow.ready:
        if "event" in flow.timers or flow.ready:
            _cancel_timer(run, flow, "event")  # (17)
        if changed:
            _cancel_timer(run, flow, "state")  # (18)
    if changed and flow.work:
        work.cancel(run, flow, [id for id, each in flow.work.items() if each.scope == "state"])
    if plan.timers:
        for slot, timer in plan.timers.items():
            _set_timer(run, flow, slot, timer)
    for action in plan.work:
        work.perform(run, flow, action)
    if retried and flow is not run.flows[-1]:
        routing.pass_inward(run, flow)


def _cancel_timer(run: Draft, flow: Flow, slot: str) -> None:
    flow.ready.pop(slot, None)  # (21)
    run.cancel_timer(flow.timers.pop(slot, None))


def _set_timer(run: Draft, flow: Flow, slot: str, action: orders.SetTimer) -> None:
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
        flow.timers[slot] = run.start_timer(action.after, action.event)
