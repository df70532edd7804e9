"""Which flow gets a message, and where its answer goes.

A message from outside goes to the innermost flow that accepts its type, and outward for as long as
it is unhandled. A consultation does the same among the flows that enclose its asker, across runs.
A flow's own events go nowhere else. A delegate or child keeps track of the calls that it has taken,
so that none is left waiting when it ends.
"""

from __future__ import annotations

from collections.abc import Callable

from clickpen.core.draft import Draft, Flow
from clickpen.core.effects import Deliver, Log, Refuse, Respond
from clickpen.core.errors import NotRunning, Overloaded, Unhandled
from clickpen.core.events import (
    Call,
    Caller,
    Cast,
    Done,
    Event,
    Failed,
    Info,
    Request,
    describe,
    state_name,
)
from clickpen.core.sequence import Seq
from clickpen.core.signals import Finished, Withdrawn
from clickpen.core.snapshot import SEPARATOR, Routed, parent_of

MAX_POSTPONED = 10_000  # messages from outside; the flow's own events have as many places again
_UNREAD = "unread"


def route(run: Draft, item: Routed) -> None:
    """Queue a message that has just arrived, or that is looking for a flow again."""
    event = item.event
    if isinstance(event, Call) and event.caller.consults:
        if asker := _asker(run, event.caller):
            own = event.caller.run == run.id  # else it is a child's, and the flow encloses that
            offer(run, item, asker.depth + (not own), asker)
    else:
        reach = 1 if len(run.flows) == 1 else _reach(run, item)
        offer(run, item, reach, run.flows[item.floor])


def _reach(run: Draft, item: Routed) -> int:
    """How many flows, counted from the outermost, a message may be offered to."""
    for flow in run.flows[item.floor : -1]:
        if flow.member.intercepts(item.event.message):
            return flow.depth + 1
    return len(run.flows)


def _willing(run: Draft, flow: Flow, event: Call | Cast | Info) -> bool:
    if type(event) is Call and event.caller.consults:
        return flow.member.answers(event.message)
    if flow.member.accepts(event.message):
        return True
    return any(run.blueprint.members[name].accepts(event.message) for name in flow.modules)


def offer(run: Draft, item: Routed, below: int, last: Flow) -> None:
    """Queue a message for the innermost willing flow among the first `below`."""
    event = item.event
    while below > item.floor:
        below -= 1
        if _willing(run, flow := run.flows[below], event):
            flow.queue.append(item)
            return
    if is_consultation(event) and _heard_beyond(run, event.message):
        run.effects.append(Deliver(parent_of(run.id), event))
    else:
        give_up(run, last, event)


def pass_inward(run: Draft, flow: Flow) -> None:
    """Let a new delegate have first say on the messages that its parent had postponed."""

    def wanted(item: Routed) -> bool:
        if is_consultation(item.event):
            return False
        inner = run.flows[flow.depth + 1 : _reach(run, item)]
        return any(_willing(run, each, item.event) for each in inner)

    for _ in range(len(flow.queue)):
        item = flow.queue.pop()
        if isinstance(item, Routed) and wanted(item):
            run.inbox.appendleft(item)
            if isinstance(item.event, Call):
                flow.owed.pop(item.event.caller, None)
        else:
            flow.queue.appendleft(item)


def bequeath(run: Draft, flow: Flow) -> None:
    """Pass on the messages that an ending delegate has not read, and fail the calls it took."""
    unread = []
    for item in (*flow.postponed, *flow.queue):
        if isinstance(item, Routed):
            unread.append(Routed(item.event, min(item.floor, flow.depth - 1)))
    run.inbox.extendleft(reversed(unread))  # they are older than any that wait there
    passed = {item.event.caller for item in unread if isinstance(item.event, Call)}
    for caller in [caller for caller in flow.owed if caller not in passed]:
        respond(run, caller, Failed(NotRunning(f"{flow.member.label} ended before it answered")))


def set_aside(run: Draft, flow: Flow, item: Event | Routed) -> None:
    """Postpone an event. Past the limit a message is refused, and an own event is a crash."""
    outside = isinstance(item, Routed) and not is_consultation(item.event)
    if len(flow.postponed) < MAX_POSTPONED * (1 if outside else 2):
        flow.postponed = flow.postponed.append(item)
        return
    where = f"{run.top(flow).label}.{state_name(flow.state)}"
    error = Overloaded(f"{where} has postponed {len(flow.postponed):,} events, which is the limit")
    if not (outside and isinstance(item, Routed)):
        raise error
    turn_away(run, item.event, error)


def turn_away(run: Draft, event: Call | Cast | Info, error: Exception) -> None:
    """Refuse a message that has had no effect."""
    if isinstance(event, Call):
        respond(run, event.caller, turned_away(error))
    else:
        run.effects.append(Refuse(error))


def turned_away(error: Exception) -> Failed:
    return Failed(error, _UNREAD)


def was_turned_away(answer: Done | Failed) -> bool:
    """Whether a message with this answer left no trace in its machine, so it may come again."""
    return isinstance(answer, Failed) and answer.key == _UNREAD


def give_up(run: Draft, flow: Flow, event: Call | Cast | Info) -> None:
    """Fail a call's caller, or log a cast or info."""
    message = f"{run.top(flow).label}.{state_name(flow.state)} does not handle {describe(event)}"
    if isinstance(event, Call):
        respond(run, event.caller, Failed(Unhandled(message)))
    else:
        hint = ": a Request is sent with call" * isinstance(event.message, Request)
        run.effects.append(Log(message + hint))


def respond(run: Draft, caller: Caller, outcome: Done | Failed) -> None:
    for flow in run.flows:
        poll = flow.owed.pop(caller, None)
        if poll is not None and caller.consults and isinstance(outcome, Done):
            poll, answer = poll.after(outcome.value)
            if is_heard(run, flow, poll):
                offer(run, Routed(Call(poll, caller)), flow.depth, flow)
                return
            outcome = Done(answer)
    if not caller.consults:
        run.effects.append(Respond(caller, outcome))
    elif caller.run == run.id:
        run.inbox.append(Finished(caller.id, outcome))
    else:
        run.effects.append(Deliver(caller.run, Finished(caller.id, outcome)))


def withdraw(run: Draft, caller: Caller) -> None:
    """Forget a call that needs no answer any more; a consultation also further out."""
    for flow in run.flows:
        forget(flow, lambda event: isinstance(event, Call) and event.caller == caller)
        flow.owed.pop(caller, None)
    if caller.consults and run.before.enclosing:
        run.effects.append(Deliver(parent_of(run.id), Withdrawn(caller)))


def forget(flow: Flow, unwanted: Callable[[object], bool]) -> None:
    """Drop some of a flow's postponed and queued events."""

    def stays(item: object) -> bool:
        return not unwanted(item.event if isinstance(item, Routed) else item)

    if not all(map(stays, (*flow.postponed, *flow.queue))):
        flow.postponed = Seq[Event | Routed](filter(stays, flow.postponed))
        queued = list(filter(stays, flow.queue))
        flow.queue.clear()
        flow.queue.extend(queued)


def is_heard(run: Draft, flow: Flow, request: object) -> bool:
    """Whether any flow around this one answers such a request."""
    for outer in run.flows[: flow.depth]:
        if outer.member.answers(request):
            return True
    return bool(run.before.enclosing) and _heard_beyond(run, request)


def _heard_beyond(run: Draft, request: object) -> bool:
    """Whether a flow around this child, in another run, answers such a request."""
    members = run.blueprint.members
    return any(members[name].answers(request) for name in run.before.enclosing)


def is_consultation(event: object) -> bool:
    return isinstance(event, Call) and event.caller.consults


def is_abandoned(run: Draft, event: object) -> bool:
    """Whether this is a consultation whose asker has ended since."""
    return isinstance(event, Call) and event.caller.consults and not _asker(run, event.caller)


def _asker(run: Draft, caller: Caller) -> Flow | None:
    """The flow that consults, or that owns the child from which the consultation comes."""
    child = caller.run.removeprefix(run.id).split(SEPARATOR)[1:2]
    found = run.find(int(child[0]) if child else caller.id)
    return found[0] if found else None
