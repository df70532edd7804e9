"""What every model is: one request in, one reply or one `ModelError` out.

A model makes exactly one attempt. Retrying belongs to whoever runs it, so that it happens in one
layer and is visible there.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from clickpen.llm.chain import Assistant, Chain
from clickpen.llm.tools import Tool


@dataclass(frozen=True, slots=True)
class Usage:
    """What was spent. `input_tokens` includes `cached_tokens`. Usages add up with `+`."""

    requests: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.requests + other.requests,
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
        )


@dataclass(frozen=True, slots=True)
class Reply:
    """A model's message, what it cost, and how it ended.

    After `"length"` the message is cut off, and its calls must not run. After `"refusal"` the model
    or a content filter declined, and the text says why if the provider did.
    """

    message: Assistant
    usage: Usage = Usage(requests=1)
    finish: Literal["stop", "length", "refusal"] = "stop"


class ModelError(Exception):
    """A request failed, and would fail again. The message is one line, and holds no key."""


class ModelUnavailable(ModelError):
    """A request failed in a way that may pass: a lost connection, a rate limit, an overload."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ModelRefused(ModelError):
    """The model, or a content filter, declined to answer."""


@runtime_checkable
class Model(Protocol):
    """Anything that can continue a chain."""

    async def complete(
        self,
        chain: Chain,
        tools: Sequence[Tool] = (),
        *,
        on_text: Callable[[str], None] | None = None,
    ) -> Reply:
        """Send the chain once. `on_text` gets each piece of the reply's text as it arrives."""
        ...
