"""Tools: functions that a model may call, and whose results go back to it as text."""

from __future__ import annotations

import inspect
import json
import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar, overload

from clickpen import tracing
from clickpen.functions import (
    TOOL_MARK,
    Function,
    InvalidArguments,
    context_parameters,
    mark,
    marks_of,
    to_text,
)
from clickpen.threads import invoke

F = TypeVar("F", bound=Callable[..., Any])

ApprovalRule: TypeAlias = bool | Callable[..., Any]

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # the strictest provider's rule
_RENAME = "rename one with tool(function, name=...)"


@overload
def tool(
    function: F,
    /,
    *,
    name: str | None = None,
    idempotent: bool = False,
    approval: ApprovalRule | None = None,
) -> F: ...
@overload
def tool(
    *, name: str | None = None, idempotent: bool = False, approval: ApprovalRule | None = None
) -> Callable[[F], F]: ...
def tool(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    idempotent: bool = False,
    approval: ApprovalRule | None = None,
) -> F | Callable[[F], F]:
    """Mark a function or method as a tool. It can still be called as before.

    Args:
        name: The name that the model sees, if not the function's own.
        idempotent: True if running the tool twice is harmless. Otherwise a call that is cut off
            is reported to the model as having an unknown outcome.
        approval: True if a person must approve each call, or a function that decides from some
            of the tool's parameters, by name, as in `lambda amount: amount > 100`. If the function
            returns text, the person sees it. By default, a tool marked again keeps its rule.
    """
    if function is None:
        return lambda function: tool(function, name=name, idempotent=idempotent, approval=approval)
    if not callable(function):
        raise TypeError(f"@tool takes its options by name, as in @tool(name={function!r})")
    if approval is None:
        approval = marks_of(function, TOOL_MARK).get("approval", False)
    if not (isinstance(approval, bool) or callable(approval)):
        raise TypeError(f"approval is True, False or a function of the arguments, not {approval!r}")
    return mark(function, TOOL_MARK, {"name": name, "idempotent": idempotent, "approval": approval})


def is_tool(value: object) -> bool:
    return inspect.isroutine(value) and hasattr(value, TOOL_MARK)


class Tool(Function):
    """A function as a model sees it: `name`, `description` and `parameters`, a JSON schema."""

    _rename_advice = ""  # A subclass's advice for a name clash, if `tool(name=...)` does not apply.

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        options = marks_of(function, TOOL_MARK)
        self.name = options.get("name") or self.name
        self.idempotent: bool = options.get("idempotent", False)
        if not _NAME.fullmatch(self.name):
            raise ValueError(
                f"a tool cannot be called {self.name!r}: providers allow up to 64 ASCII letters, "
                "digits, '_' and '-'. Rename it with tool(function, name=...)."
            )
        self.approval: ApprovalRule = options.get("approval", False)
        if callable(self.approval):
            rule_contexts = context_parameters(self.approval)
            self.context_types += tuple(rule_contexts.values())
            self._context_names = [*context_parameters(function), *rule_contexts]
            self._rule_params = self._check_rule(self.approval)

    async def why_ask(
        self, arguments: str, *, context: object = None, in_doubt: Sequence[str] = ()
    ) -> str | None:
        """Return why a person must approve this call, or None if no approval is needed.

        `in_doubt` has the arguments of earlier calls whose outcome is unknown. Raises
        `InvalidArguments` if `arguments` do not fit the tool.
        """
        values, reasons = self.validate(arguments), []
        for earlier in () if self.idempotent else in_doubt:
            with suppress(InvalidArguments):
                if earlier == arguments or self.validate(earlier) == values:
                    reasons = ["it repeats a call that may already have taken effect"]
        verdict: object = self.approval
        if callable(self.approval):
            values |= dict.fromkeys(self._context_names, context)
            try:
                verdict = await invoke(self.approval, **{n: values[n] for n in self._rule_params})
            except Exception as error:
                logging.getLogger("clickpen").exception("%s's approval rule failed", self.name)
                verdict = f"its approval rule failed: {type(error).__name__}: {error}"
        if verdict:
            reasons.append(verdict if isinstance(verdict, str) else "")
        return "; ".join(filter(None, reasons)) if reasons else None

    def shown(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return a call's arguments for display, with the defaults that it leaves out."""
        from pydantic_core import to_json

        properties = self.parameters.get("properties", {})
        defaults = {name: prop["default"] for name, prop in properties.items() if "default" in prop}
        rest = {name: value for name, value in defaults.items() if name not in arguments}
        return dict(json.loads(to_json(arguments | rest, inf_nan_mode="strings")))

    async def run(self, arguments: str, *, context: object = None, key: str = "") -> str:
        """Call the function and return its result as text: a string as it is, the rest as JSON."""
        if tracing.tracer:
            return await tracing.tracer.tool(self, arguments, context, key)
        return to_text(await self.call(arguments, context=context, key=key))

    def _parameter_names(self) -> list[str]:
        """Return the names of the parameters that the model supplies."""
        return list(self._fields)

    def _check_rule(self, rule: Callable[..., Any]) -> list[str]:
        """Check an approval rule's signature, and return the names of the parameters it takes."""
        known = [*self._parameter_names(), *self._context_names]
        params = inspect.signature(rule).parameters
        for name, param in params.items():
            by_name = param.kind not in (param.POSITIONAL_ONLY, param.VAR_POSITIONAL)
            optional = param.default is not param.empty or param.kind is param.VAR_KEYWORD
            if not (by_name and (name in known or optional)):
                raise TypeError(
                    f"the approval rule of {self.name} takes {name!r}, but it gets the tool's "
                    f"parameters, by name: {', '.join(known) or 'there are none'}"
                )
        takes_all = any(param.kind is param.VAR_KEYWORD for param in params.values())
        return [name for name in known if takes_all or name in params]

    def __repr__(self) -> str:
        return f"Tool({self.name})"


def toolbox(functions: Iterable[Callable[..., Any] | Tool]) -> dict[str, Tool]:
    """Return the tools by name. Raises `ValueError` if two have the same name."""
    if callable(functions):
        raise TypeError("tools is a list: write tools=[function]")
    tools: dict[str, Tool] = {}
    for function in functions:
        if isinstance(function, Mapping):
            raise TypeError(
                "a tool is a function, not its JSON schema: pass the function itself, "
                "and the schema is made from its annotations and docstring"
            )
        if isinstance(function, Iterable) and not (callable(function) or isinstance(function, str)):
            raise TypeError(f"{function!r:.60} is several tools: unpack it, as in tools=[*them]")
        new = function if isinstance(function, Tool) else Tool(function)
        if (first := tools.setdefault(new.name, new)) is not new:
            advice = new._rename_advice or first._rename_advice or _RENAME
            raise ValueError(f"two tools are called {new.name!r}: {advice}")
    return tools
