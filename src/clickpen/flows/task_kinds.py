"""Finds the kind of a task and the tools of a machine, for rules and the test kit.

The `task_kind` mark decides. The two `_guess` functions are the only fallback for unmarked tasks.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from clickpen.core.blueprint import Blueprint, MachineInfo
from clickpen.core.states import suggest
from clickpen.flows.protocol import marked_kind
from clickpen.llm.chain import Chain
from clickpen.llm.hosted import HostedTool
from clickpen.llm.messages import Reply, ToolCall, ToolResult
from clickpen.llm.tools import Tool, toolbox

_ARGUMENTS = {"model": Chain, "tool": ToolCall, "screen": ToolCall}


def kind_of(member: MachineInfo, method: str, args: tuple[Any, ...]) -> str | None:
    """Return "model", "tool", "screen" or None. An override inherits its base method's mark."""
    kind = _inherited_mark(member, method)
    if kind == "builtin":
        return None
    if kind not in _ARGUMENTS:
        return _guess_kind(member, method, args)
    if first_of(_ARGUMENTS[kind], args) is None:
        raise TypeError(
            f"{member.label}.{method} is marked as a {kind} task, so one of its arguments must be "
            f"a {_ARGUMENTS[kind].__name__}"
        )
    return kind


def task_name(member: MachineInfo, method: str, args: tuple[Any, ...]) -> str:
    """Return the tool's name for a tool task, and the method's name for any other."""
    call: ToolCall | None = first_of(ToolCall, args)
    return call.name if call and kind_of(member, method, args) == "tool" else method


def tools_of(member: MachineInfo) -> Mapping[str, Tool]:
    """Return the machine's `tools` by name, if it has a marked task. Else guess."""
    marked = any(_inherited_mark(member, method) in _ARGUMENTS for method in member.tasks)
    tools = getattr(member.machine, "tools", None) if marked else None
    if tools is None:
        return _guess_tools(member)
    named = toolbox(tools.values() if isinstance(tools, Mapping) else tools)
    return {name: tool for name, tool in named.items() if not isinstance(tool, HostedTool)}


def own_tasks(member: MachineInfo) -> dict[str, inspect.Signature]:
    """Return the methods of the user's that may be tasks, other than those of a known kind."""
    found = {}
    for name, (returns, _) in member.tasks.items():
        method = getattr(member.machine, name)
        guessed = returns in (Reply, ToolResult) or (name == "screen" and _guess_tools(member))
        known = _inherited_mark(member, name) or guessed
        if not (known or name.startswith("__") or method.__module__.startswith("clickpen.")):
            found[name] = inspect.signature(method)
    return found


def check_task_name(plan: Blueprint, name: str) -> None:
    members = plan.machines.values()
    names = {method for member in members for method in member.tasks if method[0] != "_"}
    names |= {tool for member in members for tool in tools_of(member)}
    if name not in names and not any(name in member.tasks for member in members):
        hint = suggest(name, sorted(names)).replace("Its states", "They")
        raise LookupError(f"no task or tool is called {name!r}. {hint}")


def first_of(cls: type, args: tuple[Any, ...]) -> Any:
    return next((arg for arg in args if isinstance(arg, cls)), None)


def _inherited_mark(member: MachineInfo, method: str) -> str:
    marks = (marked_kind(vars(cls).get(method)) for cls in type(member.machine).__mro__)
    return next(filter(None, marks), "")


def _guess_kind(member: MachineInfo, method: str, args: tuple[Any, ...]) -> str | None:
    """Recognise an unmarked task by its signature, as in a standalone copy of the ReAct loop."""
    returns = member.tasks[method][0]
    if returns is Reply and first_of(Chain, args) is not None:
        return "model"
    if returns is ToolResult and first_of(ToolCall, args):
        return "tool"
    if method == "screen" and _guess_tools(member) and first_of(ToolCall, args):
        return "screen"
    return None


def _guess_tools(member: MachineInfo) -> Mapping[str, Tool]:
    return getattr(member.machine, "_tools", {})
