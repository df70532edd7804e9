"""Which flow gets a message, and where its answer goes.

A message from outside goes to the innermost flow that accepts its type, and outward for as long as
it is unhandled. A consultation does the same among the flows that enclose its asker, across runs.
A flow's own events go nowhere else.
"""

from __future__ import annotations

from clickpen.core.draft import Draft, Flow
from clickpen.core.effects import Deliver, Log, Respond
from clickpen.core.errors import Unhandled
from clickpen.core.events import Call, Caller, Cast, Done, Failed, Info, describe, state_name
from clickpen.core.signals import Finished
from clickpen.core.snapshot import SEPARATOR, Routed


def route(run: Draft, event: Call | Cast | Info) -> None:
    """Queue a message that has just arrived."""
    if not is_consultation(event):
        offer(run, event, len(run.flows), run.flows[0])
    elif isinstance(event, Call) and (asker := _asker(run, event.caller)):
        own = event.caller.run == run.id  # else it is a child's, and the flow encloses that
        offer(run, event, asker.depth + (not own), asker)


def offer(run: Draft, event: Call | Cast | Info, below: int, last: Flow) -> None:
    """Queue a message for the innermost willing flow among the first `below`."""
    consultation, members = is_consultation(event), run.blueprint.members
    for flow in reversed(run.flows[:below]):
        if consultation:
            willing = flow.member.answers(event.message)
        else:
            names = (flow.place.flow, *flow.modules)
            willing = any(members[name].accepts(event.message) for name in names)
        if willing:
            flow.queue.append(Routed(event, outside=True) if flow.depth else event)
            return
    if consultation and heard_beyond(run, event.message):
        run.effects.append(Deliver(run.id.rpartition(SEPARATOR)[0], event))
    else:
        give_up(run, last, event)


def give_up(run: Draft, flow: Flow, event: Call | Cast | Info) -> None:
    """Fail a call's caller, or log a cast or info."""
    message = f"{run.top(flow).label}.{state_name(flow.state)} does not handle {describe(event)}"
    if isinstance(event, Call):
        respond(run, event.caller, Failed(Unhandled(message)))
    else:
        run.effects.append(Log(message))


def respond(run: Draft, caller: Caller, outcome: Done | Failed) -> None:
    if caller.run is None:
        run.effects.append(Respond(caller, outcome))
    elif caller.run == run.id:
        run.inbox.append(Finished(caller.id, outcome))
    else:
        run.effects.append(Deliver(caller.run, Finished(caller.id, outcome)))


def heard_beyond(run: Draft, request: object) -> bool:
    """Whether a flow around this child, in another run, answers such a request."""
    members = run.blueprint.members
    return any(members[name].answers(request) for name in run.before.enclosing)


def is_consultation(event: object) -> bool:
    return isinstance(event, Call) and event.caller.run is not None


def is_abandoned(run: Draft, event: object) -> bool:
    """Whether this is a consultation whose asker has been cancelled since."""
    return isinstance(event, Call) and is_consultation(event) and not _asker(run, event.caller)


def _asker(run: Draft, caller: Caller) -> Flow | None:
    """The flow that consults, or that owns the child from which the consultation comes."""
    child = (caller.run or "").removeprefix(run.id).split(SEPARATOR)[1:2]
    found = run.find(int(child[0]) if child else caller.id)
    return found[0] if found else None
