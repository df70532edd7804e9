"""Declaring, planning and calling actions.

An action is a typed function. An instruction is plain data that names an action and its
parameters. Every attempt at a call gets fresh copies, so no attempt sees an earlier one's changes.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias, TypeVar, overload

from clickpen.core.errors import OutcomeUnknown, TimedOut, format_error
from clickpen.core.retry import Retry
from clickpen.core.typecheck import checker, format_type
from clickpen.functions import TOOL_MARK, Function, InvalidArguments, mark, marks_of
from clickpen.injection import unwrap
from clickpen.stateless.errors import AgentError, ErrorKind
from clickpen.stateless.values import deep_copy, require_fields
from clickpen.threads import invoke

F = TypeVar("F", bound=Callable[..., Any])

ActionRef: TypeAlias = Callable[..., Any] | str  # an action's function or its name
Params: TypeAlias = Mapping[str, Any]

MAX_INSTRUCTIONS = 10_000  # in a queue, and in one run

_ACTION_MARK = "_clickpen_action"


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
    """Set an action's options. Any typed function is an action, even without this decorator.

    Args:
        name: The action's name. It defaults to the `@tool` name, or else the function's name.
        compensate: A function that undoes the action, if it finished and the run then fails.
        idempotent: True if running the action twice is harmless, so a timeout may be retried.
            It defaults to the `@tool` setting.
    """
    if not (function is None or callable(function)):
        raise TypeError(f"@action takes its options by name, as in @action(name={function!r})")
    options = {"name": name, "compensate": compensate, "idempotent": idempotent}
    overrides = {key: value for key, value in options.items() if value is not None}

    def decorate(function: F) -> F:
        return mark(function, _ACTION_MARK, marks_of(function, _ACTION_MARK) | overrides)

    return decorate if function is None else decorate(function)


class ActionFunction(Function):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        options = _options_of(function)
        self.function, self.name = function, name_of(function)
        self.idempotent: bool = options.get("idempotent", False)
        compensate = options.get("compensate")
        self.compensation = None if compensate is None else ActionFunction(compensate)

    def select_params(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: values[name] for name in self.parameters["properties"] if name in values}

    def matches(self, ref: ActionRef) -> bool:
        """Return True if `ref` is a name, or this function under any decorators and partials."""
        return isinstance(ref, str) or unwrap(ref) == unwrap(self.function)


def _options_of(function: Callable[..., Any]) -> dict[str, Any]:
    return marks_of(function, TOOL_MARK) | marks_of(function, _ACTION_MARK)


def name_of(ref: ActionRef) -> str:
    if isinstance(ref, str):
        return ref
    if not callable(ref):
        kind = type(ref).__name__
        raise AgentError("planning", f"an action is a function or its name, not {kind}")
    source = unwrap(ref)
    return _options_of(ref).get("name") or getattr(source, "__name__", type(source).__name__)


def index_actions(
    functions: Iterable[Callable[..., Any]], known: Mapping[str, ActionFunction]
) -> dict[str, ActionFunction]:
    """Return `known` plus these functions, by name. Two functions cannot share a name."""
    if callable(functions) or isinstance(functions, str):
        raise TypeError("actions is a list: write actions=[function]")
    actions = dict(known)
    for function in functions:
        if (name := name_of(function)) not in actions:
            actions[name] = ActionFunction(function)
        elif actions[name].function != function:
            reason = "two functions have this name: rename one with action(function, name=...)"
            raise AgentError("planning", reason, action=name)
    return actions


@dataclass(frozen=True, slots=True)
class Instruction:
    """An entry in an agent's queue: the name of an action, with its parameters and context."""

    action: str
    params: Mapping[str, Any] = field(default_factory=dict)
    context: Any = None


PlanItem: TypeAlias = ActionRef | tuple[ActionRef, Params] | Instruction
Plan: TypeAlias = PlanItem | Sequence[PlanItem]


def parse_plan(
    plan: Plan, params: Params | None, context: object
) -> list[tuple[ActionRef, Instruction]]:
    """Return each instruction of a plan, paired with the function or name that the caller gave."""
    items: list[Any]
    if params is not None:
        if not (callable(plan) or isinstance(plan, str)):
            reason = "parameters go with one action: in a list, write [(action, {...}), ...]"
            raise AgentError("planning", reason)
        items = [(plan, params)]
    elif isinstance(plan, Sequence) and not isinstance(plan, str) and not _is_pair(plan):
        items = list(plan)
    else:
        items = [plan]
    check_queue_length(len(items))
    context = deep_copy(context, "the context")
    parsed = []
    for item in items:
        own = None  # An instruction's own context overrides the plan's.
        if isinstance(item, Instruction):
            own, item = deep_copy(item.context, "the context"), (item.action, item.params)
        ref, values = item if _is_pair(item) else (item, None)
        name, values = name_of(ref), require_fields(values, "the parameters")
        parsed.append((ref, Instruction(name, values, context if own is None else own)))
    return parsed


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[1], Mapping)


def check_queue_length(length: int) -> None:
    if length > MAX_INSTRUCTIONS:
        reason = f"a queue holds up to {MAX_INSTRUCTIONS:,} instructions: run some before the rest"
        raise AgentError("planning", reason)


@dataclass(frozen=True, slots=True)
class ActionCall:
    """One call of an action, with everything that the function can receive."""

    action: ActionFunction
    params: dict[str, Any]
    state: dict[str, Any]
    context: Any
    key: str  # the idempotency key

    async def run(self, timeout: float | None, retry: Retry | None) -> tuple[Any, int]:
        """Return the action's return value and the number of attempts, or raise `AgentError`."""
        for attempts in count(1):
            bound = self._bind()
            try:
                async with asyncio.timeout(timeout) as deadline:
                    return await invoke(bound), attempts
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise  # Any other CancelledError came from the action, and is its failure.
                cause = error
            kind: ErrorKind = "execution"
            reason = format_error(cause)
            if deadline.expired():
                kind, reason = "timeout", f"it did not finish in {timeout:g} s"
                if not self.action.idempotent:
                    reason += ", and may or may not have taken effect"
                    if retry:
                        reason += ". To retry that, mark it @action(idempotent=True)"
                    cause = OutcomeUnknown(reason)
                    break
                cause = TimedOut(reason)
            if not (retry and isinstance(cause, Exception)):
                break
            if (delay := retry.wait(cause, attempts, self.key)) is None:
                break
            await asyncio.sleep(delay)
        raise AgentError(kind, reason, attempts=attempts) from cause

    def _bind(self) -> Callable[[], Any]:
        action = self.action
        for hint in action.context_types:
            if not checker(hint)(self.context):
                expected, actual = format_type(hint), format_type(type(self.context))
                reason = f"it needs a context of type {expected}, but got {actual}"
                raise AgentError("validation", f"{reason}: plan it with context=...")
        state = deep_copy(self.state) if action.takes_state else None
        context = deep_copy(self.context) if action.context_types else None
        try:
            return action.bind(deep_copy(self.params), context=context, key=self.key, state=state)
        except InvalidArguments as error:
            reason = str(error)
            for name in ("state", "context"):
                if name in action.parameters.get("required", ()) and name not in self.params:
                    reason += f". To receive the {name}, annotate that as {name.title()}[...]"
            raise AgentError("validation", reason) from None
        except Exception as error:
            raise AgentError("validation", f"a validator raised {format_error(error)}") from error
