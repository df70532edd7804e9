"""The mark that tells the explorer and the tracer what a task method does."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

F = TypeVar("F", bound=Callable[..., Any])

TaskKind = Literal["model", "tool", "screen"]


def task_kind(kind: TaskKind) -> Callable[[F], F]:
    """Mark a task method, so that the explorer simulates it and it gets no `task` span.

    - `"model"` takes a `Chain` and returns a `Reply`. The model may call the machine's `tools`,
      unless the task's last argument is False.
    - `"tool"` takes a `ToolCall` and returns a `ToolResult`.
    - `"screen"` takes and returns the same values as `ToolLoop.screen`.
    """
    if kind not in get_args(TaskKind):
        raise ValueError(f"a task's kind is one of {get_args(TaskKind)}, not {kind!r}")
    return lambda method: _mark(method, kind)


def builtin_task(method: F) -> F:
    """Mark any other task of a built-in flow. It gets no `task` span either."""
    return _mark(method, "builtin")


def marked_kind(method: object) -> str | None:
    return getattr(method, "_clickpen_task_kind", None)


def _mark(method: F, kind: str) -> F:
    vars(method)["_clickpen_task_kind"] = kind
    return method
