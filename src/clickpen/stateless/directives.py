"""Directives: the effects that an action requests by returning them with its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from clickpen.stateless.actions import ActionRef
from clickpen.stateless.errors import AgentError
from clickpen.stateless.values import deep_copy, plain_copy, require_fields


@dataclass(frozen=True, slots=True)
class Enqueue:
    """Append an instruction to the queue, with the context of the action that returned this."""

    action: ActionRef
    params: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Register:
    """Allow an action."""

    action: ActionRef


@dataclass(frozen=True, slots=True)
class Deregister:
    """Stop allowing an action."""

    action: ActionRef


@dataclass(frozen=True, slots=True)
class Spawn:
    """Start the machine that has this name among the server's `children`."""

    child: str
    input: Any = None


@dataclass(frozen=True, slots=True)
class Stop:
    """End the run after this step, and also its server if it has one."""

    reason: str = ""


Directive: TypeAlias = Enqueue | Register | Deregister | Spawn | Stop


def split(returned: Any) -> tuple[Any, list[Directive]]:
    """Split an action's return value into copies of its result and its directives."""
    items = returned if type(returned) in (tuple, list) else [returned]
    directives = [_copy_directive(item) for item in items if isinstance(item, Directive)]
    others = [item for item in items if not isinstance(item, Directive)]
    results = others if directives else [returned]
    nested = [inner for item in items if type(item) in (tuple, list) for inner in item]
    if len(results) > 1 or any(isinstance(inner, Directive) for inner in nested):
        reason = "return one result and then the directives, as in `return result, *directives`"
        raise AgentError("validation", reason)
    return plain_copy(results[0] if results else None, "the result", keep_models=True), directives


def _copy_directive(directive: Directive) -> Directive:
    match directive:
        case Enqueue(_, params):
            return replace(directive, params=require_fields(params, "the parameters"))
        case Spawn(child, input):
            if not isinstance(child, str):
                reason = "Spawn takes the name that a machine has among the server's `children`"
                raise AgentError("planning", reason)
            return Spawn(child, deep_copy(input, "the input of a child"))
    return directive
