"""The error of every stateless operation. It is plain data, so a server can store and send it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from clickpen.core.errors import Failure

ErrorKind: TypeAlias = Literal["validation", "planning", "execution", "timeout"]


@dataclass(eq=False)
class AgentError(Failure):
    """An operation failed and left the agent unchanged. `__cause__` is the action's exception."""

    kind: ErrorKind
    reason: str
    agent: str = ""
    action: str | None = None
    attempts: int = 0  # how many times the action was called
    results: tuple[tuple[str, Any], ...] = ()  # (name, result) of each finished action, in order
    compensated: tuple[str, ...] = ()  # the actions that were undone, in the order of undoing
    uncompensated: tuple[tuple[str, str], ...] = ()  # (name, reason) of each failed compensation

    def __str__(self) -> str:
        heading = f"{self.kind} error"
        if location := ".".join(filter(None, (self.agent, self.action))):
            heading += f" in {location}"
        if self.attempts:
            heading += f" after {self.attempts} {'attempts' if self.attempts > 1 else 'attempt'}"
        lines = [f"{heading}: {self.reason}"]
        if self.compensated:
            lines.append(f"Compensated: {', '.join(self.compensated)}")
        lines += [f"Could not compensate {name}: {reason}" for name, reason in self.uncompensated]
        return "\n".join(lines)


@contextmanager
def error_location(agent: str, action: str | None = None, attempts: int = 0) -> Iterator[None]:
    """Record the agent, action and attempt count on any `AgentError` that the block raises."""
    try:
        yield
    except AgentError as error:
        if action and error.action not in (None, action):  # A directive named that other action.
            error.reason = f"its directive for {error.action!r} was refused: {error.reason}"
        error.agent, error.action = agent, action or error.action
        error.attempts = attempts or error.attempts
        raise
