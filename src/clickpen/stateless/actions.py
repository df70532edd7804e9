"""Actions, which are typed functions, and instructions, which name one with its parameters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar, overload

from clickpen.functions import TOOL_MARK, Function, layers, mark, marks_of
from clickpen.stateless.errors import AgentError
from clickpen.stateless.values import copied, named

F = TypeVar("F", bound=Callable[..., Any])

Named: TypeAlias = Callable[..., Any] | str
Params: TypeAlias = Mapping[str, Any]
Step: TypeAlias = "Named | tuple[Named, Params] | Instruction"
Plan: TypeAlias = "Step | Sequence[Step]"

MAX_INSTRUCTIONS = 10_000  # in a queue, and in one run

_MARK = "_clickpen_action"


@overload
def action(
    function: F,
    /,
    *,
    name: str | None = None,
    compensate: Callable[..., Any] | None = None,
    idempotent: bool | None = None,
) -> F: ...
@overload
def action(
    *,
    name: str | None = None,
    compensate: Callable[..., Any] | None = None,
    idempotent: bool | None = None,
) -> Callable[[F], F]: ...
def action(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    compensate: Callable[..., Any] | None = None,
    idempotent: bool | None = None,
) -> F | Callable[[F], F]:
    """Give an action options. Any typed function is an action without this.

    Args:
        name: By default its name as a tool, or else the function's.
        compensate: Undoes it, if it has finished and the run then fails.
        idempotent: Whether running it twice is harmless, so that a timeout may be retried. By
            default, what `@tool` says.
    """
    if not (function is None or callable(function)):
        raise TypeError(f"@action takes its options by name, as in @action(name={function!r})")
    given = {"name": name, "compensate": compensate, "idempotent": idempotent}

    def decorate(function: F) -> F:
        options = {key: value for key, value in given.items() if value is not None}
        return mark(function, _MARK, marks_of(function, _MARK) | options)

    return decorate if function is None else decorate(function)


class Action(Function):
    """A function as an agent sees it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        options = _options(function)
        self.function, self.name = function, name_of(function)
        self.idempotent: bool = options.get("idempotent", False)
        self.compensation = Action(options["compensate"]) if "compensate" in options else None

    def wanted(self, offered: Mapping[str, Any]) -> dict[str, Any]:
        """Those of these values for which it has a parameter."""
        return {name: offered[name] for name in self.parameters["properties"] if name in offered}

    def answers_to(self, given: Named) -> bool:
        """Whether something of its name means it, decorators and partials aside."""
        return isinstance(given, str) or layers(given)[-1] == layers(self.function)[-1]


def _options(function: Callable[..., Any]) -> dict[str, Any]:
    return marks_of(function, TOOL_MARK) | marks_of(function, _MARK)


def name_of(given: Named) -> str:
    if isinstance(given, str):
        return given
    if not callable(given):
        kind = type(given).__name__
        raise AgentError("planning", f"an action is a function or its name, not {kind}")
    source = layers(given)[-1]
    return _options(given).get("name") or getattr(source, "__name__", type(source).__name__)


def catalogue(
    functions: Iterable[Callable[..., Any]], known: Mapping[str, Action]
) -> dict[str, Action]:
    """Those that are known and these too, by name. One name cannot mean two functions."""
    if callable(functions) or isinstance(functions, str):
        raise TypeError("actions is a list: write actions=[function]")
    found = dict(known)
    for function in functions:
        if (name := name_of(function)) not in found:
            found[name] = Action(function)
        elif found[name].function != function:
            why = "two functions have this name: rename one with action(function, name=...)"
            raise AgentError("planning", why, action=name)
    return found


@dataclass(frozen=True, slots=True)
class Instruction:
    """An action that waits in an agent's queue."""

    action: str
    params: Mapping[str, Any] = field(default_factory=dict)
    context: Any = None


def instructions(
    plan: Plan, params: Params | None, context: object
) -> list[tuple[Named, Instruction]]:
    """Any form of plan as instructions, each beside the function or name that was given for it."""
    steps: Sequence[Any]
    if params is not None:
        if not (callable(plan) or isinstance(plan, str)):
            why = "parameters go with one action: in a list, write [(action, {...}), ...]"
            raise AgentError("planning", why)
        steps = [(plan, params)]
    else:
        many = isinstance(plan, Sequence) and not isinstance(plan, str) and not _is_pair(plan)
        steps = plan if many else [plan]  # type: ignore[assignment]
    check_length(len(steps))
    shared = copied(context, "the context")
    found = []
    for step in steps:
        own = None
        if isinstance(step, Instruction):
            own, step = copied(step.context, "the context"), (step.action, step.params)
        given, values = step if _is_pair(step) else (step, None)
        name, values = name_of(given), named(values, "the parameters")
        found.append((given, Instruction(name, values, shared if own is None else own)))
    return found


def check_length(length: int) -> None:
    if length > MAX_INSTRUCTIONS:
        why = f"a queue holds up to {MAX_INSTRUCTIONS:,} instructions: run some before the rest"
        raise AgentError("planning", why)


def _is_pair(step: object) -> bool:
    return isinstance(step, tuple) and len(step) == 2 and isinstance(step[1], Mapping)
