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
    context_of,
    mark,
    marks_of,
    to_text,
)
from clickpen.threads import invoke

F = TypeVar("F", bound=Callable[..., Any])

Rule: TypeAlias = bool | Callable[..., Any]

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # the strictest of the providers' rules


@overload
def tool(
    function: F,
    /,
    *,
    name: str | None = None,
    idempotent: bool = False,
    approval: Rule | None = None,
) -> F: ...
@overload
def tool(
    *, name: str | None = None, idempotent: bool = False, approval: Rule | None = None
) -> Callable[[F], F]: ...
def tool(
    function: F | None = None,
    /,
    *,
    name: str | None = None,
    idempotent: bool = False,
    approval: Rule | None = None,
) -> F | Callable[[F], F]:
    """Mark a function or method as a tool. It can still be called as before.

    Args:
        name: What the model calls it, if not the function's own name.
        idempotent: Whether running it twice is harmless. If not, a call that is cut off is
            reported to the model as having an unknown outcome.
        approval: Whether a person must approve each call: True, or a function of some of the
            tool's parameters, by name, as in `lambda amount: amount > 100`. If that returns
            text, the person is shown it. Marking a tool again keeps its rule, unless this is given.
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
    """Whether `@tool` marked this value."""
    return inspect.isroutine(value) and hasattr(value, TOOL_MARK)


class Tool(Function):
    """A function as a model sees it: `name`, `description` and `parameters`, a JSON schema."""

    _renaming = ""  # how one of its kind is renamed, if not as a function is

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
        self.approval: Rule = options.get("approval", False)
        if callable(self.approval):
            own = context_of(self.approval)
            self.context_types += tuple(own.values())
            self._contexts = [*context_of(function), *own]
            self._ruled_on = self._parameters_of(self.approval)

    async def why_ask(
        self, arguments: str, *, context: object = None, in_doubt: Sequence[str] = ()
    ) -> str | None:
        """Why a person must approve this call, if one must. Raises `InvalidArguments`.

        Args:
            in_doubt: The arguments of earlier calls whose outcome is unknown.
        """
        values, reasons = self.validate(arguments), []
        for earlier in () if self.idempotent else in_doubt:
            with suppress(InvalidArguments):
                if earlier == arguments or self.validate(earlier) == values:
                    reasons = ["it repeats a call that may already have taken effect"]
        said: object = self.approval
        if callable(self.approval):
            values |= dict.fromkeys(self._contexts, context)
            try:
                said = await invoke(self.approval, **{n: values[n] for n in self._ruled_on})
            except Exception as error:
                logging.getLogger("clickpen").exception("%s's approval rule failed", self.name)
                said = f"its approval rule failed: {type(error).__name__}: {error}"
        if said:
            reasons.append(said if isinstance(said, str) else "")
        return "; ".join(filter(None, reasons)) if reasons else None

    def shown(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments as a person should see them: with the defaults that it leaves out."""
        from pydantic_core import to_json

        properties = self.parameters.get("properties", {})
        implied = {name: each["default"] for name, each in properties.items() if "default" in each}
        rest = {name: value for name, value in implied.items() if name not in arguments}
        return dict(json.loads(to_json(arguments | rest, inf_nan_mode="strings")))

    async def run(self, arguments: str, *, context: object = None, key: str = "") -> str:
        """Call the function, and give its result as text: a string as it is, the rest as JSON."""
        if tracing.tracer:
            return await tracing.tracer.tool(self, arguments, context, key)
        return to_text(await self.call(arguments, context=context, key=key))

    def _names(self) -> list[str]:
        """Of the parameters that a model gives."""
        return list(self._fields)

    def _parameters_of(self, rule: Callable[..., Any]) -> list[str]:
        """Those of this tool's parameters that an approval rule takes."""
        known, wanted = [*self._names(), *self._contexts], inspect.signature(rule).parameters
        for name, each in wanted.items():
            by_name = each.kind not in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL)
            fits = name in known or each.default is not each.empty or each.kind is each.VAR_KEYWORD
            if not (by_name and fits):
                raise TypeError(
                    f"the approval rule of {self.name} takes {name!r}, but it gets the tool's "
                    f"parameters, by name: {', '.join(known) or 'there are none'}"
                )
        takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
        return [name for name in known if takes_all or name in wanted]

    def __repr__(self) -> str:
        return f"Tool({self.name})"


def toolbox(functions: Iterable[Callable[..., Any] | Tool]) -> dict[str, Tool]:
    """Tools by name. Two of one name are refused."""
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
        made = function if isinstance(function, Tool) else Tool(function)
        if (first := tools.setdefault(made.name, made)) is not made:
            how = made._renaming or first._renaming or "rename one with tool(function, name=...)"
            raise ValueError(f"two tools are called {made.name!r}: {how}")
    return tools
