"""What agent flows share: their outcome and errors, the polls that they send, and task marks."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeVar, get_args

from clickpen.core.errors import Failure
from clickpen.core.events import Poll, Request
from clickpen.core.machine import HasOutput
from clickpen.llm.chain import Chain
from clickpen.llm.messages import ToolCall, Usage, User

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Outcome(HasOutput[T]):
    """An agent's output, the sendable chain that led to it, and what this run of it cost.

    The output is None in the partial outcome of an agent that is stopped or fails.
    """

    chain: Chain
    usage: Usage


class LimitReached(Failure):
    """A limit ended the run. `chain` and `usage` are those of the outermost flow."""

    def __init__(self, message: str, chain: Chain, usage: Usage) -> None:
        super().__init__(message)
        self.chain, self.usage = chain, usage


class TurnLimit(LimitReached):
    """An agent used all its turns without an answer. Run it on `chain` to carry on."""


class ReplyCutOff(TurnLimit):
    """Several replies in a row ended at the model's token limit, so more turns would not help."""


@dataclass(frozen=True)
class GetAnswer(Request[Any]):
    """A call that a running agent answers with its output, once it has an output."""


@dataclass(frozen=True)
class BeforeModel(Poll[bool | Literal["dollars"] | None]):
    """A poll before each model request. A refusal ends the flow that sent it.

    The reply `True` means that a budget bounds this work, so the flow's default limits are lifted.
    `"dollars"` means the same, and that the model must have a price.
    """

    budgeted: bool = False
    priced: bool = False

    def after(
        self, answer: bool | Literal["dollars"] | None
    ) -> tuple[Self, bool | Literal["dollars"]]:
        budgeted, priced = self.budgeted or bool(answer), self.priced or answer == "dollars"
        return replace(self, budgeted=budgeted, priced=priced), "dollars" if priced else budgeted


@dataclass(frozen=True)
class AfterModel(Poll[None]):
    """A report of one reply's cost. The usage of every enclosing flow is the sum of these."""

    usage: Usage


@dataclass(frozen=True)
class BeforeTool(Poll[ToolCall | None]):
    """A poll before each tool call. Reply with None to let it run, or with a changed call.

    A refusal goes to the model as that call's result.
    """

    call: ToolCall

    def after(self, answer: ToolCall | None) -> tuple[Self, ToolCall]:
        call = replace(self.call, arguments=answer.arguments) if answer else self.call
        return replace(self, call=call), call


@dataclass(frozen=True)
class Paused(Poll[None]):
    """A report that these calls wait for a person. With no calls, the wait is over."""

    calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class Steering(Poll[tuple[User, ...] | None]):
    """A poll for the user's messages since the turn began. The sender must add them to its chain.

    Reply with None to pass it on. The first other reply is the answer, so `()` withholds the
    messages from a helper flow such as a critic.
    """

    messages: tuple[User, ...] | None = None

    def after(self, answer: tuple[User, ...] | None) -> tuple[Self, tuple[User, ...] | None]:
        messages = answer if self.messages is None else self.messages
        return replace(self, messages=messages), messages

    def is_open(self, run: str) -> bool:
        """Return True if the poll is unanswered and from this run. Children are not steered."""
        return self.messages is None and self.caller is not None and self.caller.run == run


@dataclass(frozen=True)
class BeforeAnswer(Poll[User | None]):
    """A poll before the user's answer to a question goes to the model. A reply may change it."""

    message: User

    def after(self, answer: User | None) -> tuple[Self, User]:
        return replace(self, message=answer or self.message), answer or self.message


@dataclass(frozen=True)
class Handoff(Request[None]):
    """An agent's report to its team that it has handed the conversation to the agent `to`."""

    to: str


@dataclass(frozen=True)
class RuleBlocked(Poll[None]):
    """A report that a rule has returned `Block`. The guardrail that has this rule ends its flow."""

    rule: str
    reason: str


F = TypeVar("F", bound=Callable[..., Any])

TaskKind = Literal["model", "tool", "screen"]


def task_kind(kind: TaskKind) -> Callable[[F], F]:
    """Mark a task method, so that the explorer simulates it and it gets no `task` span.

    - `"model"` takes a `Chain` and returns a `Reply`. The model may call the machine's `tools`,
      unless the task's last argument that is a bool is False.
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
