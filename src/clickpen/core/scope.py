from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class InStep:
    run_id: str
    context: Any
    now: float
    at: tuple[str | None, Any] = (None, None)  # the machine and the state, for log records


@dataclass(slots=True)
class InTask:
    run_id: str
    context: Any
    idempotency_key: str
    progress: Callable[[object], None]
    at: tuple[str | None, Any] = (None, None)


SCOPE: ContextVar[InStep | InTask | None] = ContextVar("clickpen", default=None)


def read(name: str, where: str) -> Any:
    """Return a value of the current step or task, or raise an error that says where it exists."""
    try:
        return getattr(SCOPE.get(), name)
    except AttributeError:
        raise RuntimeError(f"self.{name} exists only while {where} runs") from None
