"""Starts and cancels work, and ends a flow together with everything that it owns.

Work is a task, delegate, child, consultation, monitor, approval or question. It exists only as an
entry in its flow's `work`. Cancelling removes the entry, and a result with no entry is dropped, so
cancelled work never delivers an event. A gate holds or mutes what a delegate or child publishes.
"""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, Literal

from clickpen.core import orders, routing, tasks
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import MachineInfo, field_of, not_accepted
from clickpen.core.effects import (
    CancelChild,
    Deliver,
    Gate,
    Log,
    Publish,
    Refuse,
    SendTo,
    StartChild,
    Unread,
    Unwatch,
    Watch,
)
from clickpen.core.errors import Crashed, InvalidAction, InvalidTransition, OffEdge, Stopped
from clickpen.core.events import Call, Caller, Cast, Done, Dropped, Failed, describe, state_name
from clickpen.core.questions import Question, UserAnswer, Waiting
from clickpen.core.signals import Begin, Decide, Finished
from clickpen.core.snapshot import (
    SEPARATOR,
    FlowPath,
    PendingWork,
    Routed,
    Snapshot,
    SupervisionState,
    Task,
    initial_frame,
    parent_of,
)
from clickpen.core.step_state import StepState, WorkingFrame, work_id_of
from clickpen.core.typecheck import format_type, reply_type

MAX_DEPTH = 100  # nested flows, by delegate and spawn together
MAX_WORK = 10_000  # entries in one flow's `work`
IMMEDIATE_ACTIONS = {orders.ReplyAction, orders.Emit, orders.Release}
_NO_RESPONDER = Done()  # the answer to a consultation that no flow takes


def apply_immediate(run: StepState, flow: WorkingFrame, action: object) -> bool:
    """Carry out a reply, emit or release. Return False for any other action."""
    storable = run.blueprint.storable
    if isinstance(action, orders.Emit):
        run.emit(flow, action.value)
    elif isinstance(action, orders.ReplyAction):
        if isinstance(outcome := action.outcome, Done):
            poll = flow.owed.get(action.caller)
            _check_reply(action.request if poll is None else type(poll), outcome.value)
            storable.require(outcome.value, "the reply")
        else:
            storable.require(outcome.error, "the error", "raises")
        routing.respond(run, action.caller, outcome)
    elif isinstance(action, orders.Release):
        held = [id for id, gate in flow.gates.items() if gate == (action.key, "hold")]
        _end_gates(run, flow, held, "release")
    else:
        return False
    return True


def _check_reply(request: type, value: object) -> None:
    hint, fits = reply_type(request)
    if not fits(value):
        raise InvalidAction(
            f"the reply to {request.__name__} is {format_type(hint)}, not "
            f"{format_type(type(value))}. To say no, use refuse(request, why)."
        )


def perform(run: StepState, flow: WorkingFrame, action: orders.Action) -> None:
    """Carry out an action on work, after its transition has reached the state that will own it."""
    if type(action) is orders.RunTask:
        tasks.begin(run, flow, action)
    elif type(action) is orders.Consult:
        _consult(run, flow, action)
    elif type(action) is orders.RunFlow:
        _begin_flow(run, flow, action)
    elif type(action) is orders.SendMessage and action.to is not None:
        _send(run, flow, action.to, action.message)
    elif type(action) is orders.Monitor:
        id = run.new_id()
        flow.work[id] = PendingWork(action.key, action.scope, "monitor", action.name)
        run.effects.append(Watch(id, action.name))
    elif isinstance(action, orders.RequestApproval | orders.AskQuestion):
        _wait_for_person(run, flow, action)
    elif type(action) is orders.GiveAnswer:
        signal = Decide(work_id_of(action.question), action.answer)
        run.effects.append(Deliver(parent_of(action.question), signal))
    elif type(action) is orders.SignalChildren:
        for id in _ids_by_key(flow, action.signals):
            run.effects.append(Deliver(run.work_name(id), action.signals[flow.work[id].key]))
    elif type(action) is orders.Cancel:
        _cancel_key(run, flow, action.key)
    if len(flow.work) > MAX_WORK:
        raise InvalidAction(f"a flow may have {MAX_WORK:,} pieces of work at once: start fewer")


def _wait_for_person(
    run: StepState, flow: WorkingFrame, action: orders.RequestApproval | orders.AskQuestion
) -> None:
    name = run.work_name(id := run.new_id())
    rest = action.why, action.key, flow.place.path, run.now
    request: Approval | Question
    if isinstance(action, orders.AskQuestion):
        request = Question(name, action.name, action.text, action.schema, *rest)
        flow.work[id] = PendingWork(action.key, action.scope, "question", approval=request)
    else:
        request = Approval(name, action.name, action.arguments, *rest)
        flow.work[id] = PendingWork(action.key, action.scope, "approval", approval=request)
    run.effects.append(Publish(request, ()))  # It bypasses the gates, so no flow can hide it.
    if run.has_responder(flow, report := Waiting(request)):
        run.inbox.append(Call(report, Caller(id, run.id, consults=True)))


def _cancel_key(run: StepState, flow: WorkingFrame, key: str) -> None:
    routing.drop_events(flow, lambda event: isinstance(event, Done | Failed) and event.key == key)
    cancel(run, flow, _ids_by_key(flow, {key}))
    _end_gates(run, flow, [id for id, gate in flow.gates.items() if gate[0] == key], "discard")


def _consult(run: StepState, flow: WorkingFrame, action: orders.Consult) -> None:
    request = action.request
    run.blueprint.storable.require(request, "the request")
    flow.work[id := run.new_id()] = PendingWork(action.key, action.scope, "consult")
    if run.has_responder(flow, request):
        run.inbox.append(Call(request, Caller(id, run.id, consults=True)))
    else:
        run.inbox.append(Finished(id, _NO_RESPONDER))


def _ids_by_key(flow: WorkingFrame, keys: Collection[str]) -> list[int]:
    """Return the ids of the work under these keys, oldest first.

    The search runs newest first and stops early for supervised children, whose keys are unique. A
    supervisor stops its children newest first, so its shutdown takes O(n) and not O(n²).
    """
    found: list[int] = []
    for id, entry in reversed(flow.work.items()):
        if entry.key in keys:
            found.append(id)
            if isinstance(entry, PendingWork) and entry.supervised and len(found) == len(keys):
                break
    return found[::-1]


def _begin_flow(run: StepState, flow: WorkingFrame, action: orders.RunFlow) -> None:
    verb = "delegate" if action.kind == "delegate" else "spawn"
    info, top = run.blueprint.info_of(action.flow, verb), run.top(flow)
    fields = top.paths.get(info, [])
    _check_runs(top, flow.state, fields)
    check_input(run, info, action.input)
    if len(flow.place.path) >= MAX_DEPTH:
        raise InvalidAction(f"flows are nested {MAX_DEPTH} deep, which is the limit")
    if action.kind == "delegate" and flow is not run.flows[-1]:
        raise InvalidAction(
            f"{top.label} already has the delegate {run.flows[flow.depth + 1].place.path[-1]!r}: "
            "cancel it first, or use spawn to run flows side by side"
        )
    if action.key is None and len(fields) > 1:
        raise InvalidAction(f"{fields} hold one and the same machine: tell them apart with key=...")
    key = action.key if action.key is not None else fields[0] if fields else info.label
    stale = [id for id, gate in flow.gates.items() if gate[0] == key and id not in flow.work]
    _end_gates(run, flow, stale, "discard")
    name = run.work_name(id := run.new_id())
    flow.work[id] = PendingWork(key, action.scope, action.kind, info.name, action.supervised)
    if action.progress != "live":
        flow.gates = flow.gates or {}
        flow.gates[id] = key, action.progress
        run.effects.append(Gate(name, action.progress))
    frame = initial_frame(FlowPath(info.name, (*flow.place.path, key), (*flow.place.via, name)))
    if action.kind == "delegate":
        run.flows.append(WorkingFrame(frame, flow.depth + 1, run.blueprint))
        run.flows[-1].queue.append(Begin(action.input))
    else:
        enclosing = (*run.before.enclosing, *(f.place.flow for f in run.flows[: flow.depth + 1]))
        context, durable = run.before.context, run.before.durable
        resume = durable if action.resume is None else action.resume
        life = SupervisionState(resume) if action.supervised else None
        child = Snapshot(name, context, enclosing, 0, (frame,), None, action.name, durable, life)
        run.effects.append(StartChild(child, Begin(action.input)))


def _check_runs(top: MachineInfo, state: Any, paths: list[str]) -> None:
    fields = set(map(field_of, paths))
    allowed = [name for name, node in top.graph.functions.items() if fields & set(node.runs)]
    if allowed and state not in allowed and state not in top.machine._starts_flows_in:
        raise InvalidAction(
            f"{top.label}.{state} starts {paths[0]!r}, which only {allowed} declare: "
            f"add runs={sorted(fields)} to its @state"
        )


def check_input(run: StepState, info: MachineInfo, input: object) -> None:
    if message := info.input_error(input):
        raise TypeError(message)
    run.blueprint.storable.require(input, f"the input of {info.label}")


def _send(run: StepState, flow: WorkingFrame, key: str | orders.Name, message: object) -> None:
    if isinstance(key, orders.Name):
        run.blueprint.storable.require(message, "the message")
        run.effects.append(SendTo(key.text, message))
        return
    keyed = [(id, e) for id, e in flow.work.items() if isinstance(e, PendingWork) and e.key == key]
    targets = [(id, entry) for id, entry in keyed if entry.kind in ("delegate", "child")]
    if not targets:
        keys = sorted({entry.key for entry in flow.work.values()})
        raise InvalidAction(
            f"no delegate or child runs under the key {key!r}: there are {keys}. "
            f"To reach a run by its name, write send(Name({key!r}), ...)"
        )
    run.blueprint.storable.require(message, "the message", "accepts")
    for id, entry in targets:
        info = run.blueprint.machines[entry.flow]
        if not any(inner.accepts(message) for inner in info.subtree()):
            raise InvalidAction(not_accepted(info, message))
        if entry.kind == "child":
            run.effects.append(Deliver(run.work_name(id), Cast(message)))
        else:
            routing.route(run, Routed(Cast(message), floor=flow.depth + 1))


def finished(run: StepState, signal: Finished) -> None:
    """Queue the `Done` or `Failed` of some work, unless the work was cancelled."""
    if (found := run.find(signal.id)) is None:
        return
    (flow, work), outcome = found, signal.outcome
    if isinstance(work, Task):
        tasks.finished(run, flow, work, signal)
        return
    if work.approval:  # This is the reply to `Waiting`, and only a person ends the wait.
        return
    if not work.supervised:
        _remove_entry(run, flow, signal.id)
    if isinstance(outcome, Done):
        flow.queue.append(Done(outcome.value, work.key))
    else:
        flow.queue.append(Failed(outcome.error, work.key, outcome.partial))


def decided(run: StepState, signal: Decide) -> None:
    """End an approval with a decision, or a question with an answer, and never the other way."""
    match run.find(signal.id), signal.decision:
        case ((flow, PendingWork(key, approval=Approval(id) as request)), Decision()) | (
            (flow, PendingWork(key, approval=Question(id) as request)),
            UserAnswer(),
        ):
            decision = replace(signal.decision, id=id)
            run.effects.append(Publish(decision, ()))
            _remove_entry(run, flow, signal.id)
            enforcer = run.blueprint.enforcer
            if not (enforcer and enforcer.takes_decision(run, flow, signal.id, request, decision)):
                flow.queue.append(Done(decision, key))
        case _:
            run.effects.append(refuse_late_decision(run.id, signal))


def refuse_late_decision(run: str, signal: Decide) -> Refuse:
    return Refuse(too_late(f"{run}{SEPARATOR}{signal.id}", signal.decision))


def too_late(id: str, decision: Decision | UserAnswer) -> LookupError:
    what = "an answer" if isinstance(decision, UserAnswer) else "approval"
    return LookupError(f"{id!r} no longer waits for {what}")


def cancel(run: StepState, flow: WorkingFrame, ids: Iterable[int]) -> None:
    """Cancel work. If a delegate has a partial result, its `Dropped` is the flow's next event."""
    for id in ids:
        match work := flow.work[id]:
            case Task():
                tasks.cancel(run, id, work)
            case PendingWork(kind="consult"):
                routing.withdraw(run, Caller(id, run.id, consults=True))
            case PendingWork(kind="monitor", flow=name):
                run.effects.append(Unwatch(id, name))
            case PendingWork(kind="child"):
                run.effects.append(CancelChild(run.work_name(id)))
            case PendingWork(kind="delegate"):
                if (partial := _drop_delegate(run, flow)) is not None:
                    flow.queue.appendleft(Dropped(partial, work.key))
        if run.blueprint.enforcer:
            run.blueprint.enforcer.on_work_end(run, id, None)
        _remove_entry(run, flow, id)


def _remove_entry(run: StepState, flow: WorkingFrame, id: int) -> None:
    key = flow.work.pop(id).key
    if flow.gates and flow.gates.get(id) == (key, "mute"):  # A hold lasts until release or cancel.
        _end_gates(run, flow, [id], "discard")


def _end_gates(
    run: StepState, flow: WorkingFrame, ids: list[int], how: Literal["release", "discard"]
) -> None:
    for id in ids:
        del flow.gates[id]
        run.effects.append(Gate(run.work_name(id), how))


def end(run: StepState, flow: WorkingFrame, outcome: Done | Failed) -> None:
    """End a flow, and tell a delegate's parent. `lifecycle.finish_step` ends the whole run."""
    if flow.depth:
        outcome = _close(run, flow, outcome)
        finished(run, Finished(work_id_of(flow.place.via[-1]), outcome))
    else:
        run.outcome = outcome if suspends(run, outcome) else _close(run, flow, outcome)


def suspends(run: StepState, outcome: Done | Failed) -> Crashed | None:
    """Return the crash if the run can resume from it. Such a crash closes nothing."""
    error = outcome.error if run.resumable and isinstance(outcome, Failed) else None
    return error if isinstance(error, Crashed) else None


def crash(run: StepState, flow: WorkingFrame, event: str, error: Exception) -> Failed:
    kind = OffEdge if isinstance(error, InvalidTransition) else Crashed
    state = state_name(flow.state) if flow.modules else ""
    first, origin = error, ""
    if isinstance(error, Crashed):
        first, origin = error.error, error.origin or error.headline
    crashed = kind(
        run.top(flow).label, state, event, run.blueprint.storable.storable_error(first), origin
    )
    crashed.__cause__ = error
    return Failed(crashed)


def _drop_delegate(run: StepState, flow: WorkingFrame) -> Any:
    """End a flow's delegate, if there is one, and return the delegate's partial result."""
    if flow is run.flows[-1]:
        return None
    inner = run.flows[flow.depth + 1]
    outcome = _close(run, inner, Failed(Stopped(f"{inner.info.label} was dropped")))
    assert isinstance(outcome, Failed)
    if isinstance(outcome.error, Crashed):  # Its `settle` or `terminate` raised.
        run.effects.append(Log(str(outcome.error), outcome.error))
    return outcome.partial


def _close(run: StepState, flow: WorkingFrame, outcome: Done | Failed) -> Done | Failed:
    """Call a flow's end hooks, cancel all that it owns, and pass on its unread messages."""
    inner = _drop_delegate(run, flow)
    if flow.modules:
        outcome = _run_end_hooks(run, flow, outcome, inner)
    if run.blueprint.enforcer:
        run.blueprint.enforcer.on_flow_end(run, flow)
    cancel(run, flow, list(reversed(flow.work)))
    _end_gates(run, flow, list(flow.gates), "discard")
    for timer in flow.timers.values():
        run.cancel_timer(timer)
    if flow.depth:
        routing.requeue_unread(run, flow)
        run.flows.pop()
    elif flow.postponed and isinstance(outcome, Done):
        _warn_unread(run, flow)
    flow.timers, flow.postponed = {}, flow.postponed[:0]
    return outcome


def _warn_unread(run: StepState, flow: WorkingFrame) -> None:
    """Warn of casts and infos that are still postponed. A call's sender gets an error anyway."""
    events = [item.event for item in flow.postponed if isinstance(item, Routed)]
    if lost := [event for event in events if not isinstance(event, Call)]:
        more = f" and {len(lost) - 1:,} more" if len(lost) > 1 else ""
        where = f"{run.top(flow).label}.{state_name(flow.state)}"
        run.effects.append(Unread(f"{where} ends with {describe(lost[0])}{more} still postponed"))


def _run_end_hooks(
    run: StepState, flow: WorkingFrame, outcome: Done | Failed, inner: Any
) -> Done | Failed:
    """Call `settle` if the flow failed, and then `terminate`. Either can turn it into a crash."""
    partial = None
    run.at = flow.info.label, flow.state
    if run.observe:
        run.observe(flow.info.label, "terminate")
    if isinstance(outcome, Failed):
        try:
            partial = flow.info.machine.settle(flow.state, flow.data, inner)
            run.blueprint.storable.require(partial, "what settle returned")
            outcome = Failed(outcome.error, partial=partial)
        except Exception as error:
            partial, outcome = None, _crash_at_end(run, flow, "settle", error, outcome)
    try:
        for action in run.top(flow).machine.terminate(outcome, flow.state, flow.data) or ():
            if not apply_immediate(run, flow, action):
                raise InvalidAction("terminate may only reply, refuse, emit and release")
    except Exception as error:
        return Failed(_crash_at_end(run, flow, "terminate", error, outcome).error, partial=partial)
    return outcome


def _crash_at_end(
    run: StepState, flow: WorkingFrame, hook: str, error: Exception, outcome: Done | Failed
) -> Failed:
    if isinstance(outcome, Failed) and error.__context__ is None:
        error.__context__ = outcome.error  # The traceback then shows the first failure too.
    return crash(run, flow, hook, error)
