"""The one error of a stateless operation. It is plain data, so a server can store and send it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from clickpen.core.errors import Failure

Kind: TypeAlias = Literal["validation", "planning", "execution", "timeout"]


@dataclass(eq=False)
class AgentError(Failure):
    """An operation failed, and its agent is as it was. `__cause__` is what an action raised."""

    kind: Kind
    reason: str
    agent: str = ""
    action: str | None = None
    attempts: int = 0  # how many times the action was called
    results: tuple[tuple[str, Any], ...] = ()  # each finished action and its result, in order
    compensated: tuple[str, ...] = ()  # the actions that were undone, in the order of undoing
    uncompensated: tuple[tuple[str, str], ...] = ()  # those whose undoing failed, and why

    def __str__(self) -> str:
        where = ".".join(filter(None, (self.agent, self.action)))
        tries = f" after {self.attempts} attempt{'s' * (self.attempts > 1)}" * bool(self.attempts)
        lines = [f"{self.kind} error{f' in {where}' * bool(where)}{tries}: {self.reason}"]
        if self.compensated:
            lines.append(f"Compensated: {', '.join(self.compensated)}")
        lines += [f"Could not compensate {name}: {why}" for name, why in self.uncompensated]
        return "\n".join(lines)


@contextmanager
def blaming(agent: str, action: str | None = None, attempts: int = 0) -> Iterator[None]:
    """Say where an `AgentError` happened, for the code inside that cannot know."""
    try:
        yield
    except AgentError as error:
        if action and error.action not in (None, action):  # it is about one that a directive names
            error.reason = f"its directive for {error.action!r} was refused: {error.reason}"
        error.agent, error.action = agent, action or error.action
        error.attempts = attempts or error.attempts
        raise
