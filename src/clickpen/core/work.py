"""Starting and cancelling work, and ending a flow with all that it owns.

Work exists only as an entry in its flow's `work`. Cancelling removes the entry, and a result that
finds no entry is dropped: that is the whole reason why cancelled work never delivers.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, Literal

from clickpen.core import orders, routing, tasks
from clickpen.core.approvals import Approval
from clickpen.core.blueprint import Member, field_of, not_accepted
from clickpen.core.draft import Draft, Flow, number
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
from clickpen.core.hints import reply_type, spell
from clickpen.core.signals import Begin, Decide, Finished
from clickpen.core.snapshot import SEPARATOR, Job, Life, Place, Routed, Snapshot, Task, unstarted
from clickpen.core.updates import Emitted

MAX_DEPTH = 100  # flows within flows, by delegate and spawn together
MAX_WORK = 10_000  # tasks, children and consultations of one flow at one time
AT_ONCE = {orders.Answer, orders.Emit, orders.Release}
_FLOWS = ("delegate", "child")
_UNHEARD = Done()


def announce(run: Draft, flow: Flow, action: object) -> bool:
    """Carry out an action if it is one that takes effect the moment it is reached."""
    require = run.blueprint.declared.require
    match action:
        case orders.Emit():
            require(action.value, "the emitted value")
            run.effects.append(Publish(Emitted(action.value, flow.place.path), flow.place.via))
        case orders.Answer(caller, outcome, request):
            if isinstance(outcome, Done):
                poll = flow.owed.get(caller)
                _check_reply(request if poll is None else type(poll), outcome.value)
                require(outcome.value, "the reply")
            else:
                require(outcome.error, "the error", "raises")
            routing.respond(run, caller, outcome)
        case orders.Release(key):
            held = [id for id, gate in flow.gates.items() if gate == (key, "hold")]
            _end_gates(run, flow, held, "release")
        case _:
            return False
    return True


def _check_reply(request: type, value: object) -> None:
    hint, fits = reply_type(request)
    if not fits(value):
        raise InvalidAction(
            f"the reply to {request.__name__} is {spell(hint)}, not {spell(type(value))}. "
            "To say no, use refuse(request, why)."
        )


def perform(run: Draft, flow: Flow, action: orders.Action) -> None:
    """Carry out an action on work, once its transition has reached the state that will own it."""
    match action:
        case orders.Consult():
            _consult(run, flow, action)
        case orders.RunTask():
            tasks.begin(run, flow, action)
        case orders.RunFlow():
            _begin_flow(run, flow, action)
        case orders.Send(orders.Name(name), message):
            run.blueprint.declared.require(message, "the message")
            run.effects.append(SendTo(name, message))
        case orders.Send(str(key), message):
            _send(run, flow, key, message)
        case orders.Monitor(name, key, scope):
            flow.work[id := run.new_id()] = Job(key, scope, "monitor", name)
            run.effects.append(Watch(id, name))
        case orders.AskPerson(name, arguments, why, key, scope):
            id = run.new_id()
            asked = Approval(run.name_of(id), name, arguments, why, key, flow.place.path, run.now)
            flow.work[id] = Job(key, scope, "approval", approval=asked)
            run.effects.append(Publish(asked, ()))  # no flow may hide it
        case orders.Steer(signals):
            under = _under(flow, signals)
            run.effects += [Deliver(run.name_of(id), signals[flow.work[id].key]) for id in under]
        case orders.Cancel(key):
            routing.forget(flow, lambda e: isinstance(e, Done | Failed) and e.key == key)
            cancel(run, flow, _under(flow, {key}))
            _end_gates(run, flow, [id for id, (k, _) in flow.gates.items() if k == key], "discard")
    if len(flow.work) > MAX_WORK:
        raise InvalidAction(f"a flow may have {MAX_WORK:,} pieces of work at once: start fewer")


def _consult(run: Draft, flow: Flow, action: orders.Consult) -> None:
    request = action.request
    run.blueprint.declared.require(request, "the request")
    flow.work[id := run.new_id()] = Job(action.key, action.scope, "consult")
    if (flow.depth or run.before.enclosing) and routing.is_heard(run, flow, request):
        run.inbox.append(Call(request, Caller(id, run.id, consults=True)))
    else:
        run.inbox.append(Finished(id, _UNHEARD))


def _under(flow: Flow, keys: Collection[str]) -> list[int]:
    """The work under these keys. A supervised child shares its key with none, and the last goes
    first, so a supervisor that stops thousands does not look at them all for each."""
    found: list[int] = []
    for id, each in reversed(flow.work.items()):
        if each.key in keys:
            found.append(id)
            if isinstance(each, Job) and each.supervised and len(found) == len(keys):
                break
    return found[::-1]


def _begin_flow(run: Draft, flow: Flow, action: orders.RunFlow) -> None:
    verb = "delegate" if action.kind == "delegate" else "spawn"
    member, top = run.blueprint.member(action.flow, verb), run.top(flow)
    fields = top.paths.get(member, [])
    _check_runs(top, flow.state, fields)
    check_input(run, member, action.input)
    if len(flow.place.path) >= MAX_DEPTH:
        raise InvalidAction(f"flows are nested {MAX_DEPTH} deep, which is the limit")
    if action.kind == "delegate" and flow is not run.flows[-1]:
        raise InvalidAction(
            f"{top.label} already has the delegate {run.flows[flow.depth + 1].place.path[-1]!r}: "
            "cancel it first, or use spawn to run flows side by side"
        )
    if action.key is None and len(fields) > 1:
        raise InvalidAction(f"{fields} hold one and the same machine: tell them apart with key=...")
    key = action.key if action.key is not None else fields[0] if fields else member.label
    over = [id for id, (k, _) in flow.gates.items() if k == key and id not in flow.work]
    _end_gates(run, flow, over, "discard")
    flow.work[id := run.new_id()] = Job(
        key, action.scope, action.kind, member.name, action.supervised
    )
    name = run.name_of(id)
    if action.progress != "live":
        flow.gates[id] = key, action.progress
        run.effects.append(Gate(name, action.progress))
    frame = unstarted(Place(member.name, (*flow.place.path, key), (*flow.place.via, name)))
    if action.kind == "delegate":
        run.flows.append(Flow(frame, flow.depth + 1, run.blueprint))
        run.flows[-1].queue.append(Begin(action.input))
    else:
        around = (*run.before.enclosing, *(f.place.flow for f in run.flows[: flow.depth + 1]))
        context, durable = run.before.context, run.before.durable
        resume = durable if action.resume is None else action.resume
        life = Life(resume) if action.supervised else None
        child = Snapshot(name, context, around, 0, (frame,), None, action.name, durable, life)
        run.effects.append(StartChild(child, Begin(action.input)))


def _check_runs(top: Member, state: Any, paths: list[str]) -> None:
    fields = set(map(field_of, paths))
    allowed = [name for name, each in top.graph.functions.items() if fields & set(each.runs)]
    if allowed and state not in allowed:
        raise InvalidAction(
            f"{top.label}.{state} starts {paths[0]!r}, which only {allowed} declare: "
            f"add runs={sorted(fields)} to its @state"
        )


def check_input(run: Draft, member: Member, input: object) -> None:
    if not member.fits_input(input):
        raise TypeError(
            f"{member.label} takes {spell(member.input_type)} as input, not {spell(type(input))}"
        )
    run.blueprint.declared.require(input, f"the input of {member.label}")


def _send(run: Draft, flow: Flow, key: str, message: object) -> None:
    under = [(id, job) for id, job in flow.work.items() if job.key == key]
    jobs = [(id, job) for id, job in under if isinstance(job, Job) and job.kind in _FLOWS]
    if not jobs:
        keys = sorted({job.key for job in flow.work.values()})
        raise InvalidAction(
            f"no delegate or child runs under the key {key!r}: there are {keys}. "
            f"To reach a run by its name, write send(Name({key!r}), ...)"
        )
    run.blueprint.declared.require(message, "the message", "accepts")
    for id, job in jobs:
        member = run.blueprint.members[job.flow]
        if not any(each.accepts(message) for each in member.family()):
            raise InvalidAction(not_accepted(member, message))
        if job.kind == "child":
            run.effects.append(Deliver(run.name_of(id), Cast(message)))
        else:
            routing.route(run, Routed(Cast(message), floor=flow.depth + 1))


def finished(run: Draft, signal: Finished) -> None:
    """Queue the `Done` or `Failed` of some work, unless it was cancelled."""
    if (found := run.find(signal.id)) is None:
        return
    (flow, work), outcome = found, signal.outcome
    if isinstance(work, Task):
        tasks.finished(run, flow, work, signal)
        return
    if not work.supervised:
        _forget(run, flow, signal.id)
    if isinstance(outcome, Done):
        flow.queue.append(Done(outcome.value, work.key))
    else:
        flow.queue.append(Failed(outcome.error, work.key, outcome.partial))


def decided(run: Draft, signal: Decide) -> None:
    match run.find(signal.id):
        case (_, Job(approval=Approval(id))):
            decision = replace(signal.decision, id=id)
            run.effects.append(Publish(decision, ()))
            finished(run, Finished(signal.id, Done(decision)))
        case _:
            run.effects.append(too_late(run.id, signal))


def too_late(run: str, signal: Decide) -> Refuse:
    return Refuse(LookupError(f"'{run}{SEPARATOR}{signal.id}' no longer waits for approval"))


def cancel(run: Draft, flow: Flow, ids: Iterable[int]) -> None:
    """Cancel work. If a delegate had something to show, its `Dropped` is the next event."""
    for id in ids:
        match work := flow.work[id]:
            case Task():
                tasks.cancel(run, id, work)
            case Job(kind="consult"):
                routing.withdraw(run, Caller(id, run.id, consults=True))
            case Job(kind="monitor", flow=name):
                run.effects.append(Unwatch(id, name))
            case Job(kind="child"):
                run.effects.append(CancelChild(run.name_of(id)))
            case Job(kind="delegate"):
                if (partial := _drop_delegate(run, flow)) is not None:
                    flow.queue.appendleft(Dropped(partial, work.key))
        _forget(run, flow, id)


def _forget(run: Draft, flow: Flow, id: int) -> None:
    key = flow.work.pop(id).key
    if flow.gates and flow.gates.get(id) == (key, "mute"):  # a hold waits for its verdict
        _end_gates(run, flow, [id], "discard")


def _end_gates(run: Draft, flow: Flow, ids: list[int], how: Literal["release", "discard"]) -> None:
    for id in ids:
        del flow.gates[id]
        run.effects.append(Gate(run.name_of(id), how))


def end(run: Draft, flow: Flow, outcome: Done | Failed) -> None:
    """End a flow. A delegate's parent is told here, and the end of a run is `life.conclude`."""
    if flow.depth:
        outcome = _close(run, flow, outcome)
        finished(run, Finished(number(flow.place.via[-1]), outcome))
    else:
        run.outcome = outcome if suspends(run, outcome) else _close(run, flow, outcome)


def suspends(run: Draft, outcome: Done | Failed) -> Crashed | None:
    """The crash, if this is one that the run will go on from. That is no end: nothing closes."""
    error = outcome.error if run.resumable and isinstance(outcome, Failed) else None
    return error if isinstance(error, Crashed) else None


def crash(run: Draft, flow: Flow, event: str, error: Exception) -> Failed:
    kind = OffEdge if isinstance(error, InvalidTransition) else Crashed
    state = state_name(flow.state) if flow.modules else ""
    first, origin = error, ""
    if isinstance(error, Crashed):
        first, origin = error.error, error.origin or error.headline
    crashed = kind(run.top(flow).label, state, event, run.blueprint.declared.plain(first), origin)
    crashed.__cause__ = error
    return Failed(crashed)


def _drop_delegate(run: Draft, flow: Flow) -> Any:
    """End a flow's delegate, if it has one, and give what that had."""
    if flow is run.flows[-1]:
        return None
    inner = run.flows[flow.depth + 1]
    outcome = _close(run, inner, Failed(Stopped(f"{inner.member.label} was dropped")))
    assert isinstance(outcome, Failed)
    if isinstance(outcome.error, Crashed):  # in settle or terminate; no error may go unheard
        run.effects.append(Log(str(outcome.error), outcome.error))
    return outcome.partial


def _close(run: Draft, flow: Flow, outcome: Done | Failed) -> Done | Failed:
    """Settle a flow, cancel what it owns, call `terminate`, and pass on its unread messages."""
    inner = _drop_delegate(run, flow)
    if flow.modules:
        outcome = _last_words(run, flow, outcome, inner)
    cancel(run, flow, list(reversed(flow.work)))
    _end_gates(run, flow, list(flow.gates), "discard")
    for timer in flow.timers.values():
        run.cancel_timer(timer)
    if flow.depth:
        routing.bequeath(run, flow)
    elif flow.postponed and isinstance(outcome, Done):
        _mourn(run, flow)
    flow.timers, flow.postponed = {}, flow.postponed[:0]
    if flow.depth:
        run.flows.pop()
    return outcome


def _mourn(run: Draft, flow: Flow) -> None:
    """Callers will be told. Others who have sent something would never know."""
    events = [item.event for item in flow.postponed if isinstance(item, Routed)]
    if lost := [event for event in events if not isinstance(event, Call)]:
        more = f" and {len(lost) - 1:,} more" * (len(lost) > 1)
        where = f"{run.top(flow).label}.{state_name(flow.state)}"
        run.effects.append(Unread(f"{where} ends with {describe(lost[0])}{more} still postponed"))


def _last_words(run: Draft, flow: Flow, outcome: Done | Failed, inner: Any) -> Done | Failed:
    partial = None
    run.scope.at = flow.member.label, flow.state
    if run.observe:
        run.observe(flow.member.label, "terminate")
    if isinstance(outcome, Failed):
        try:
            partial = flow.member.machine.settle(flow.state, flow.data, inner)
            run.blueprint.declared.require(partial, "what settle returned")
            outcome = Failed(outcome.error, partial=partial)
        except Exception as error:
            partial, outcome = None, _crash_at_end(run, flow, "settle", error, outcome)
    try:
        for action in run.top(flow).machine.terminate(outcome, flow.state, flow.data) or ():
            if not announce(run, flow, action):
                raise InvalidAction("terminate may only reply, refuse, emit and release")
    except Exception as error:
        return Failed(_crash_at_end(run, flow, "terminate", error, outcome).error, partial=partial)
    return outcome


def _crash_at_end(
    run: Draft, flow: Flow, hook: str, error: Exception, outcome: Done | Failed
) -> Failed:
    if isinstance(outcome, Failed) and error.__context__ is None:
        error.__context__ = outcome.error  # so that the traceback shows the first failure too
    return crash(run, flow, hook, error)
