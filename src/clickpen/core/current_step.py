"""What the state functions of built-in flows may ask of the step that calls them.

This module imports no part of the engine, so that importing an agent stays quick.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from clickpen.core.machine import CURRENT_SCOPE
from clickpen.core.orders import Action, Emit

if TYPE_CHECKING:
    from clickpen.core.approvals import Approval
    from clickpen.core.blueprint import MachineInfo
    from clickpen.core.questions import Question
    from clickpen.core.step_state import StepState


def current_step() -> StepState:
    return CURRENT_SCOPE.get().step  # type: ignore[union-attr, no-any-return]


def is_heard(request: object) -> bool:
    """Return True if a flow would answer a consultation from the state function that calls this."""
    run = current_step()
    return run.has_responder(run.flow, request)


def skip_consult(request: object) -> bool:
    """Return True unless the request `is_heard`.

    The function then goes on as if it had got `Done(None)`, which saves a transition. The skipped
    consultation still uses up its work id, so ids and idempotency keys are the same either way.
    """
    run = current_step()
    if (run.flow.depth or run.before.enclosing) and run.has_responder(run.flow, request):
        return False
    run.counter += 1
    return True


def enclosing_flows() -> list[MachineInfo]:
    """Return the flows around the one whose state function calls this, outermost first."""
    run = current_step()
    if not (run.flow.depth or run.before.enclosing):
        return []
    outer = [run.blueprint.machines[name] for name in run.before.enclosing]
    return outer + [flow.info for flow in run.flows[: run.flow.depth]]


def waiting_inside() -> list[Approval | Question]:
    """Return what waits for a person in this flow's delegates and children, oldest first."""
    from clickpen.core.snapshot import SEPARATOR, waiting_in

    run = current_step()
    inside, below = run.flows[run.flow.depth :], run.id + SEPARATOR
    found, own = waiting_in(inside[1:]), {str(id) for flow in inside for id in flow.work}
    for id, child in (run.tree or {}).items():
        if id.startswith(below) and id.removeprefix(below).partition(SEPARATOR)[0] in own:
            found += waiting_in(child.frames)
    return sorted(found, key=lambda request: request.since)


def emit_first(actions: Iterable[Action]) -> list[Action]:
    """Carry out the emits among these actions before their transition, and return the others.

    Subscribers then get what happened in a state before they hear that the state was left.
    """
    run = current_step()
    others = []
    for action in actions:
        if type(action) is Emit:
            run.emit(run.flow, action.value)
        else:
            others.append(action)
    return others
