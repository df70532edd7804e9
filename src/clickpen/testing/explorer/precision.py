"""What a search tells apart. It starts coarse, and only ever gets finer.

A part of a situation is left out of its identity until one of two things happens. Either code of
the user's looks at that part, or a finding needs a step that only the reduction made possible.
The search then starts again with that part exact. So a finding is always a trace of the real
engine, and nothing that some code could tell apart stays merged.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields
from typing import Any, Literal, TypeAlias, get_args

from clickpen.flows.budget import BudgetData
from clickpen.flows.team import TeamData, TeamMemory
from clickpen.flows.turn import Turn
from clickpen.llm.chain import Chain
from clickpen.llm.messages import ToolCall, Usage
from clickpen.testing.explorer.copied_loop import only_passes_arguments_on

Part: TypeAlias = Literal[
    "chain",  # the words of a chain
    "usage",
    "turn",  # an agent's earlier replies and results
    "limits",  # how much of a limit on turns or handoffs, or of a budget, is used
    "times",
    "counts",  # how often something has happened, beyond what invariants compare
    "doubts",  # the arguments of the calls whose outcome is unknown
    "contracts",  # what built-in flows do unseen, such as queue a message or send a reminder
    "rules",  # the past, as the guards' rules that read a part of it see it
    "loops",  # the past, as the guards' rules that loop over it see it
]


class Refine(Exception):
    """The identity of situations has become finer, so the search must start again."""


class Precision:
    """`version` changes whenever situations that were merged may have to be told apart."""

    def __init__(self, *, reduce: bool) -> None:
        self.exact: set[Part] = set() if reduce else set(get_args(Part))
        self.read_arguments: set[str] = set()  # the tools whose arguments the user's code reads
        self.reduces, self.version = reduce, 0

    def require(self, *parts: Part) -> None:
        if not self.exact.issuperset(parts):
            self.exact.update(parts)
            self.version += 1

    def vary(self, tool: str) -> None:
        if tool not in self.read_arguments:
            self.read_arguments.add(tool)
            self.version += 1


_CURRENT: ContextVar[Precision | None] = ContextVar("clickpen precision", default=None)
_WATCHED: dict[tuple[type, str], tuple[Part, ...]] = {
    (Chain, "messages"): ("chain", "doubts"),
    (ToolCall, "arguments"): (),
    **{(BudgetData, name): ("limits",) for name in ("replies", "dollars")},
    **{(BudgetData, name): ("times",) for name in ("left", "since")},
    (TeamData, "handoffs"): ("limits",),
    (TeamMemory, "holders"): ("chain",),
    (Turn, "number"): ("limits",),
    (Turn, "doubts"): ("doubts",),
    **{(Turn, name): ("turn",) for name in ("reply", "results", "edits")},
    **{(Usage, field.name): ("usage", "limits") for field in fields(Usage)},
}
# A read in one of these modules, or in the standard library, is made on behalf of the caller.
_PASSED_OVER = ("clickpen.llm.", "clickpen.functions", "clickpen.flows.past")
# These methods tell their caller no more than a reduced identity still has.
_BLIND = {
    *("user", "note", "assistant", "add", "after", "with_system", "prefill", "with_memory"),
    *("check", "open_calls", "question", "__add__", "__post_init__", "__init__"),
}
_OWN_CODE: dict[int, object] = {}  # the library's code that is known to read only for itself
_MISSING = object()
_lock, _depth = threading.Lock(), 0


class _Watch:
    """Stands in for a field during a search, and notes when the user's code reads it."""

    def __init__(self, cls: type, name: str) -> None:
        self.name, self.parts = name, _WATCHED[cls, name]
        self.original: Any = vars(cls).get(name, _MISSING)
        self.is_slot = hasattr(self.original, "__set__")

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self.original
        if id((frame := sys._getframe(1)).f_code) not in _OWN_CODE:
            self._note(instance, frame)
        if self.is_slot:
            return self.original.__get__(instance)
        return instance.__dict__.get(self.name, self.original)

    def _note(self, instance: Any, frame: Any) -> None:
        method = ""
        while frame.f_back and (
            (module := frame.f_globals.get("__name__", "")).startswith(_PASSED_OVER)
            or module.partition(".")[0] in sys.stdlib_module_names
            or frame.f_code.co_name in ("__eq__", "__repr__", "__hash__")
        ):
            method, frame = frame.f_code.co_name, frame.f_back
        if module.startswith("clickpen."):
            if not method:
                _OWN_CODE[id(frame.f_code)] = frame.f_code
        elif method not in _BLIND and (precision := _CURRENT.get()):
            if self.parts:
                precision.require(*self.parts)
            elif not only_passes_arguments_on(frame.f_code):
                precision.vary(instance.name)

    def __set__(self, instance: Any, value: object) -> None:
        if self.is_slot:
            self.original.__set__(instance, value)
        else:
            instance.__dict__[self.name] = value


@contextmanager
def watching_reads(precision: Precision) -> Iterator[None]:
    """In the block, make a part exact as soon as the user's code reads it."""
    global _depth
    with _lock:
        if (_depth := _depth + 1) == 1:
            for cls, name in _WATCHED:
                setattr(cls, name, _Watch(cls, name))
    token = _CURRENT.set(precision)
    try:
        yield
    finally:
        _CURRENT.reset(token)
        with _lock:
            if (_depth := _depth - 1) == 0:
                for cls, name in _WATCHED:
                    if (original := vars(cls)[name].original) is _MISSING:
                        delattr(cls, name)
                    else:
                        setattr(cls, name, original)
