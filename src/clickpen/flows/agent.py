"""What agent flows have in common: how they end, and what they ask and are asked."""

from dataclasses import dataclass
from typing import TypeVar

from clickpen.core.errors import Failure
from clickpen.core.events import Request
from clickpen.core.machine import HasOutput
from clickpen.llm.chain import Chain
from clickpen.llm.messages import ToolCall, Usage

T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class Outcome(HasOutput[T]):
    """An agent's output, the sendable chain that led to it, and what that cost.

    The output is None in what an agent leaves behind when it is stopped or fails.
    """

    chain: Chain
    usage: Usage


@dataclass(eq=False, repr=False)
class TurnLimit(Failure):
    """The agent used all its turns without an answer. Run it on `chain` to carry on."""

    chain: Chain
    usage: Usage
    turns: int

    def __str__(self) -> str:
        return f"no answer within the limit of {self.turns} turn{'s' * (self.turns != 1)}"

    def __repr__(self) -> str:
        return f"TurnLimit({str(self)!r})"


@dataclass(frozen=True)
class GetAnswer(Request[str]):
    """A call that a running agent answers once it has its answer."""


@dataclass(frozen=True)
class BeforeModel(Request[None]):
    """Asked of enclosing flows before each request, with the usage so far. A refusal is final."""

    usage: Usage


@dataclass(frozen=True)
class BeforeTool(Request[None]):
    """Asked of enclosing flows before each tool call. A refusal becomes that call's result."""

    call: ToolCall
