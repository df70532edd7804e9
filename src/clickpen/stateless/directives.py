"""Directives: what an action asks for, by returning them beside its result."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from clickpen.stateless.actions import Named
from clickpen.stateless.errors import AgentError
from clickpen.stateless.values import copied, named, plain


@dataclass(frozen=True, slots=True)
class Enqueue:
    """Add an instruction to the end of the queue. It has the context of the action that asks."""

    action: Named
    params: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Register:
    """Allow an action."""

    action: Named


@dataclass(frozen=True, slots=True)
class Deregister:
    """Allow an action no longer."""

    action: Named


@dataclass(frozen=True, slots=True)
class Spawn:
    """Start the machine that has this name among the server's `children`."""

    child: str
    input: Any = None


@dataclass(frozen=True, slots=True)
class Stop:
    """End the run here, and the server if there is one."""

    reason: str = ""


Directive: TypeAlias = Enqueue | Register | Deregister | Spawn | Stop


def split(returned: Any) -> tuple[Any, list[Directive]]:
    """Copies of the result and the directives in what an action returned."""
    items = returned if type(returned) in (tuple, list) else [returned]
    directives = [_owned(item) for item in items if isinstance(item, Directive)]
    if directives:
        results = [item for item in items if not isinstance(item, Directive)]
        returned = results[0] if results else None
    else:
        results = [returned]
    inside = [item for each in items if type(each) in (tuple, list) for item in each]
    if len(results) > 1 or any(isinstance(item, Directive) for item in inside):
        why = "return one result and then the directives, as in `return result, *directives`"
        raise AgentError("validation", why)
    return plain(returned, "the result", models=True), directives


def _owned(directive: Directive) -> Directive:
    match directive:
        case Enqueue(_, params):
            return replace(directive, params=named(params, "the parameters"))
        case Spawn(child, input):
            if not isinstance(child, str):
                why = "Spawn takes the name that a machine has among the server's `children`"
                raise AgentError("planning", why)
            return Spawn(child, copied(input, "the input of a child"))
    return directive
