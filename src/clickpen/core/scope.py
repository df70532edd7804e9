"""What `self.now`, `self.context` and their kin read.

One machine serves many runs, so these cannot live on it. `step` sets them from its own arguments
while it calls state functions, and a runtime sets them around each task.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class InStep:
    run_id: str
    context: Any
    now: float
    at: tuple[str | None, Any] = (None, None)  # the machine and the state, for the log


@dataclass(slots=True)
class InTask:
    run_id: str
    context: Any
    idempotency_key: str
    progress: Callable[[object], None]
    at: tuple[str | None, Any] = (None, None)


SCOPE: ContextVar[InStep | InTask | None] = ContextVar("clickpen", default=None)


def read(name: str, where: str) -> Any:
    """One of the scope's values, or an error that says where it exists."""
    scope = SCOPE.get()
    if not hasattr(scope, name):
        raise RuntimeError(f"self.{name} exists only while {where} runs")
    return getattr(scope, name)
