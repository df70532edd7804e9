"""How agent flows end, and what they ask of the flows around them."""

from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

from clickpen.core.errors import Failure
from clickpen.core.events import Poll, Request
from clickpen.core.machine import HasOutput
from clickpen.llm.chain import Chain
from clickpen.llm.messages import ToolCall, Usage, User

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Outcome(HasOutput[T]):
    """An agent's output, the sendable chain that led to it, and what this run of it cost.

    The output is None in what an agent leaves behind when it is stopped or fails.
    """

    chain: Chain
    usage: Usage


class LimitReached(Failure):
    """A limit ended the run. `chain` and `usage` are what the outermost flow had by then."""

    def __init__(self, message: str, chain: Chain, usage: Usage) -> None:
        super().__init__(message)
        self.chain, self.usage = chain, usage


class TurnLimit(LimitReached):
    """An agent used all its turns without an answer. Run it on `chain` to carry on."""


@dataclass(frozen=True)
class GetAnswer(Request[Any]):
    """A call that a running agent answers with its output, once it has that."""


@dataclass(frozen=True)
class BeforeModel(Poll[bool | None]):
    """Asked before each request. A refusal ends the flow that asks.

    `True` says that a budget bounds this work, so that the flow's default limits need not.
    """

    budgeted: bool = False

    def after(self, answer: bool | None) -> tuple[Self, bool]:
        budgeted = self.budgeted or bool(answer)
        return replace(self, budgeted=budgeted), budgeted


@dataclass(frozen=True)
class AfterModel(Poll[None]):
    """Tells what one reply cost. The usage of every enclosing flow is the sum of these."""

    usage: Usage


@dataclass(frozen=True)
class BeforeTool(Poll[ToolCall | None]):
    """Asked before each tool call. Reply with None to let it run, or with a changed call.

    A refusal goes to the model as that call's result.
    """

    call: ToolCall

    def after(self, answer: ToolCall | None) -> tuple[Self, ToolCall]:
        call = replace(self.call, arguments=answer.arguments) if answer else self.call
        return replace(self, call=call), call


@dataclass(frozen=True)
class Paused(Poll[None]):
    """Tells that these calls wait for a person; or, with no calls, that the wait is over."""

    calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True)
class Steering(Poll[tuple[User, ...] | None]):
    """Asks what the user has said since the turn began. The asker must add that to its chain.

    Reply with None to pass it on. The first other reply is the answer, so `()` keeps the user's
    words from a flow that only works on the side.
    """

    messages: tuple[User, ...] | None = None

    def after(self, answer: tuple[User, ...] | None) -> tuple[Self, tuple[User, ...] | None]:
        messages = answer if self.messages is None else self.messages
        return replace(self, messages=messages), messages

    def is_open(self, run: str) -> bool:
        """Whether it has no answer yet and comes from this run. A child works on the side."""
        return self.messages is None and self.caller is not None and self.caller.run == run
