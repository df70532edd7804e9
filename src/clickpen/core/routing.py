"""Chooses the flow that gets a message, and sends each reply to its caller.

A message from outside goes to the innermost flow that accepts its type, and moves outward for as
long as it is unhandled. A consultation does the same among the flows that enclose its sender,
across runs. A flow's own events are never routed. A delegate or child records its unanswered calls
in `owed`, so that no caller is left waiting when it ends.
"""

from collections import deque
from collections.abc import Callable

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
from clickpen.core.step_state import StepState, WorkingFrame

MAX_POSTPONED = 10_000  # for messages from outside; a flow's own events may fill twice as many
_REJECTED_KEY = "unread"


def route(run: StepState, item: Routed) -> None:
    """Queue a message that has just arrived, or that a flow has passed on."""
    event = item.event
    if isinstance(event, Call) and event.caller.consults:
        if sender := _find_sender(run, event.caller):
            # A flow encloses its child, so it may answer a child's consultation but not its own.
            own = event.caller.run == run.id
            offer(run, item, sender.depth if own else sender.depth + 1, sender)
    else:
        reach = 1 if len(run.flows) == 1 else _reach(run, item)
        offer(run, item, reach, run.flows[item.floor])


def _reach(run: StepState, item: Routed) -> int:
    """Return how many flows, counted from the outermost, may be offered a message."""
    for flow in run.flows[item.floor : -1]:
        if flow.info.intercepts(item.event.message):
            return flow.depth + 1
    return len(run.flows)


def _accepts(run: StepState, flow: WorkingFrame, event: Call | Cast | Info) -> bool:
    if type(event) is Call and event.caller.consults:
        return flow.info.answers(event.message)
    if flow.info.accepts(event.message):
        return True
    return any(run.blueprint.machines[name].accepts(event.message) for name in flow.modules)


def offer(run: StepState, item: Routed, below: int, last: WorkingFrame) -> None:
    """Queue a message for the innermost flow that accepts it, among the first `below`."""
    event = item.event
    while below > item.floor:
        below -= 1
        if _accepts(run, flow := run.flows[below], event):
            flow.queue.append(item)
            return
    if is_consultation(event) and run.has_outer_responder(event.message):
        run.effects.append(Deliver(parent_of(run.id), event))
    else:
        report_unhandled(run, last, event)


def pass_inward(run: StepState, flow: WorkingFrame) -> None:
    """Reroute a flow's retried messages that a delegate inside it accepts."""

    def wanted(item: Routed) -> bool:
        if is_consultation(item.event):
            return False
        inner = run.flows[flow.depth + 1 : _reach(run, item)]
        return any(_accepts(run, delegate, item.event) for delegate in inner)

    for _ in range(len(flow.queue)):
        item = flow.queue.pop()
        if isinstance(item, Routed) and wanted(item):
            run.inbox.insert(0, item)
            if isinstance(item.event, Call):
                flow.owed.pop(item.event.caller, None)
        else:
            flow.queue.appendleft(item)


def requeue_unread(run: StepState, flow: WorkingFrame) -> None:
    """Requeue an ending delegate's unread messages, and fail the calls that it has not answered."""
    messages = (item for item in (*flow.postponed, *flow.queue) if isinstance(item, Routed))
    unread = [Routed(item.event, min(item.floor, flow.depth - 1)) for item in messages]
    run.inbox[:0] = unread  # They are older than the signals in the inbox.
    requeued = {item.event.caller for item in unread if isinstance(item.event, Call)}
    for caller in [caller for caller in flow.owed if caller not in requeued]:
        respond(run, caller, Failed(NotRunning(f"{flow.info.label} ended before it answered")))


def postpone_event(run: StepState, flow: WorkingFrame, item: Event | Routed) -> None:
    """Postpone an event. At the limit, a message is rejected and a flow's own event is a crash."""
    outside = isinstance(item, Routed) and not is_consultation(item.event)
    if len(flow.postponed) < MAX_POSTPONED * (1 if outside else 2):
        flow.postponed = flow.postponed.append(item)
        return
    where = f"{run.top(flow).label}.{state_name(flow.state)}"
    error = Overloaded(f"{where} has postponed {len(flow.postponed):,} events, which is the limit")
    if not (outside and isinstance(item, Routed)):
        raise error
    reject(run, item.event, error)


def reject(run: StepState, event: Call | Cast | Info, error: Exception) -> None:
    """Refuse a message that has had no effect."""
    if isinstance(event, Call):
        respond(run, event.caller, rejection(error))
    else:
        run.effects.append(Refuse(error))


def rejection(error: Exception) -> Failed:
    return Failed(error, _REJECTED_KEY)


def is_rejection(answer: Done | Failed) -> bool:
    """Return True if the message with this answer had no effect, so that it may be sent again."""
    return isinstance(answer, Failed) and answer.key == _REJECTED_KEY


def report_unhandled(run: StepState, flow: WorkingFrame, event: Call | Cast | Info) -> None:
    """Fail the caller of an unhandled call, or log an unhandled cast or info."""
    message = f"{run.top(flow).label}.{state_name(flow.state)} does not handle {describe(event)}"
    if isinstance(event, Call):
        respond(run, event.caller, Failed(Unhandled(message)))
    else:
        hint = ": a Request is sent with call" if isinstance(event.message, Request) else ""
        run.effects.append(Log(message + hint, ignored=True))


def respond(run: StepState, caller: Caller, outcome: Done | Failed) -> None:
    """Send a reply. The reply to a `Poll` goes to the next flow outward that answers it, if any."""
    for flow in run.flows:
        poll = flow.owed.pop(caller, None)
        if poll is not None and caller.consults and isinstance(outcome, Done):
            poll, answer = poll.after(outcome.value)
            if run.has_responder(flow, poll):
                offer(run, Routed(Call(poll, caller)), flow.depth, flow)
                return
            outcome = Done(answer)
    if not caller.consults:
        run.effects.append(Respond(caller, outcome))
    elif caller.run == run.id:
        run.inbox.append(Finished(caller.id, outcome))
    else:
        run.effects.append(Deliver(caller.run, Finished(caller.id, outcome)))


def withdraw(run: StepState, caller: Caller) -> None:
    """Drop a call whose caller no longer waits. A consultation is dropped in enclosing runs too."""
    for flow in run.flows:
        drop_events(flow, lambda event: isinstance(event, Call) and event.caller == caller)
        flow.owed.pop(caller, None)
    if caller.consults and run.before.enclosing:
        run.effects.append(Deliver(parent_of(run.id), Withdrawn(caller)))


def drop_events(flow: WorkingFrame, unwanted: Callable[[object], bool]) -> None:
    def stays(item: object) -> bool:
        return not unwanted(item.event if isinstance(item, Routed) else item)

    if not all(map(stays, (*flow.postponed, *flow.queue))):
        flow.postponed = Seq[Event | Routed](filter(stays, flow.postponed))
        flow.queue = deque(filter(stays, flow.queue))


def is_consultation(event: object) -> bool:
    return isinstance(event, Call) and event.caller.consults


def is_abandoned(run: StepState, event: object) -> bool:
    """Return True if the event is a consultation that was cancelled after it was sent."""
    return isinstance(event, Call) and event.caller.consults and not _find_sender(run, event.caller)


def _find_sender(run: StepState, caller: Caller) -> WorkingFrame | None:
    """Return the flow that sent a consultation, or that owns the child that sent it."""
    child = caller.run.removeprefix(run.id).split(SEPARATOR)[1:2]
    found = run.find(int(child[0]) if child else caller.id)
    return found[0] if found else None
