"""Recognises a user's copy of release 0.1's `flows/react.py`, so that its search still closes."""

import hashlib
import inspect
from dataclasses import fields
from functools import cache
from types import CodeType

from clickpen.core.blueprint import blueprint
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.states import State
from clickpen.flows.react import ReAct
from clickpen.flows.tool_loop import ToolLoop
from clickpen.flows.turn import Turn
from clickpen.testing.explorer.user_code import is_users

# These are the digests of two methods' sources. Neither branches on the value of an argument.
_UNCHANGED = {"_fault": "7d8312771c59a7a5", "_shown": "f2f411ca41b8dd39"}


def has_copied_loop(machine: AnyMachine) -> bool:
    return any(_is_copy(info.machine) for info in blueprint(machine).machines.values())


def without_settings(code: object) -> list[object]:
    """Return a copy's methods and its own fields, and any other code as it is.

    Nothing is compared with the settings that every ReAct has, such as its model and its prompts.
    """
    if not _is_copy(code):
        return [code]
    members = {name: value for name, value in vars(code).items() if not name.startswith("_")}
    for cls in filter(is_users, type(code).__mro__[:-1]):
        members = {name: each for name, each in vars(cls).items() if name[:2] != "__"} | members
    settings = {field.name for field in fields(ReAct)} | {"_tools"}
    kept = (member for name, member in members.items() if name not in settings)
    return [member.function if isinstance(member, State) else member for member in kept]


def _is_copy(code: object) -> bool:
    return isinstance(code, Machine) and not isinstance(code, ToolLoop) and code._types[1] is Turn


def only_passes_arguments_on(code: CodeType) -> bool:
    """Return True for a method of the copy that parses or shows arguments, if it is unchanged."""
    return code.co_name in _UNCHANGED and _digest(code) == _UNCHANGED[code.co_name]


@cache
def _digest(code: CodeType) -> str | None:
    try:
        return hashlib.sha256(inspect.getsource(code).encode()).hexdigest()[:16]
    except OSError:
        return None
