"""Tools: functions that a model may call, and whose results go back to it as text."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

from clickpen.functions import TOOL_MARK, Function, mark, marks_of, to_text

F = TypeVar("F", bound=Callable[..., Any])

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # the strictest of the providers' rules


@overload
def tool(function: F, /, *, name: str | None = None, idempotent: bool = False) -> F: ...
@overload
def tool(*, name: str | None = None, idempotent: bool = False) -> Callable[[F], F]: ...
def tool(
    function: F | None = None, /, *, name: str | None = None, idempotent: bool = False
) -> F | Callable[[F], F]:
    """Mark a function or method as a tool. It can still be called as before.

    Args:
        name: What the model calls it, if not the function's own name.
        idempotent: Whether running it twice is harmless. If not, a call that is cut off is
            reported to the model as having an unknown outcome.
    """
    if function is None:
        return lambda function: tool(function, name=name, idempotent=idempotent)
    if not callable(function):
        raise TypeError(f"@tool takes its options by name, as in @tool(name={function!r})")
    return mark(function, TOOL_MARK, {"name": name, "idempotent": idempotent})


def is_tool(value: object) -> bool:
    """Whether `@tool` marked this value."""
    return inspect.isroutine(value) and hasattr(value, TOOL_MARK)


class Tool(Function):
    """A function as a model sees it: `name`, `description` and `parameters`, a JSON schema."""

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

    async def run(self, arguments: str, *, context: object = None, key: str = "") -> str:
        """Call the function, and give its result as text: a string as it is, the rest as JSON."""
        return to_text(await self.call(arguments, context=context, key=key))

    def __repr__(self) -> str:
        return f"Tool({self.name})"


def toolbox(functions: Iterable[Callable[..., Any] | Tool]) -> dict[str, Tool]:
    """Tools by name. Two of one name are refused."""
    if callable(functions):
        raise TypeError("tools is a list: write tools=[function]")
    tools: dict[str, Tool] = {}
    for function in functions:
        made = function if isinstance(function, Tool) else Tool(function)
        if tools.setdefault(made.name, made) is not made:
            raise ValueError(
                f"two tools are called {made.name!r}: rename one with tool(function, name=...)"
            )
    return tools
