"""What a guardrail's check or a rule may return, and the error of a run that one has blocked."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from clickpen.core.errors import Failure


@dataclass(frozen=True)
class Rewrite:
    """A check's verdict: continue with this value. For a tool call, it is the new arguments."""

    value: Any


@dataclass(frozen=True)
class Block:
    """A verdict: end the run with `Blocked`."""

    reason: str


@dataclass(frozen=True)
class SendBack:
    """A verdict: tell the model what is wrong, and have it try again."""

    feedback: str


@dataclass(frozen=True)
class Ask:
    """A rule's verdict: the call runs only if a person approves these very arguments."""

    reason: str = ""


Stage: TypeAlias = Literal["input", "output", "tool"]


class Blocked(Failure):
    """A check or a rule stopped the run, at the `stage` of its input, its output or a tool call."""

    def __init__(self, stage: Stage, reason: str) -> None:
        super().__init__(f"the {'tool call' if stage == 'tool' else stage} was blocked: {reason}")
        self.stage, self.reason = stage, reason
