"""The chain of messages: an immutable value that is cheap to extend and to keep at every stage.

A chain is sendable when each tool call is followed by exactly one result and no result lacks its
call. `add` refuses any message that would make that impossible, so the only unsendable chain that
it can build is one whose last calls are still open.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from clickpen.core.sequence import Seq


@dataclass(frozen=True, slots=True)
class User:
    """What the user said."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A model's request to run a tool. `arguments` is its JSON as written, valid or not."""

    id: str
    name: str
    arguments: str = "{}"


@dataclass(frozen=True, slots=True)
class Assistant:
    """What the model said, and the tools that it asked for."""

    text: str = ""
    calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True, slots=True)
class ToolResult:
    """What came of one tool call."""

    call_id: str
    text: str
    error: bool = False


Message: TypeAlias = User | Assistant | ToolResult


class UnsendableChain(ValueError):
    """A tool call lacks its one result, or a result lacks its call."""


@dataclass(frozen=True, slots=True)
class Chain:
    """A system prompt and the messages after it: `Chain("Be brief.").user("Hello")`."""

    system: str | None = None
    messages: Seq[Message] = field(default=Seq())

    def __post_init__(self) -> None:
        if not isinstance(self.system, str | None) or type(self.messages) is not Seq:
            raise TypeError("Chain takes a system prompt; add messages with Chain().add(*messages)")

    def user(self, text: str) -> Chain:
        """This chain and a message from the user."""
        return self.add(User(text))

    def assistant(self, text: str) -> Chain:
        """This chain and a message from the model."""
        return self.add(Assistant(text))

    def add(self, *messages: Message) -> Chain:
        """This chain and more messages. Raises `UnsendableChain` for one that is out of place."""
        waiting = {call.id: call for call in self.open_calls}
        for message in messages:
            _follow(waiting, message)
        return Chain(self.system, self.messages.extend(messages))

    @property
    def open_calls(self) -> tuple[ToolCall, ...]:
        """The calls of the last reply that have no result yet."""
        answered = set()
        for message in reversed(self.messages):
            if not isinstance(message, ToolResult):
                calls = message.calls if isinstance(message, Assistant) else ()
                return tuple(call for call in calls if call.id not in answered)
            answered.add(message.call_id)
        return ()

    def check(self) -> None:
        """Raise `UnsendableChain` unless a provider would take this chain."""
        if not self.messages:
            raise UnsendableChain("the chain has no messages: add one with chain.user(text)")
        waiting: dict[str, ToolCall] = {}
        for message in self.messages:
            _follow(waiting, message)
        _refuse_open(waiting)

    def __iter__(self) -> Iterator[Message]:
        return iter(self.messages)

    def __len__(self) -> int:
        return len(self.messages)

    def __getitem__(self, index: int) -> Message:
        return self.messages[index]


def _follow(waiting: dict[str, ToolCall], message: Message) -> None:
    """Update the calls that wait for a result, given the next message."""
    if isinstance(message, ToolResult):
        if waiting.pop(message.call_id, None) is None:
            raise UnsendableChain(f"no call with the id {message.call_id!r} waits for a result")
        return
    if not isinstance(message, User | Assistant) or not isinstance(message.text, str):
        raise TypeError(f"a chain holds User, Assistant and ToolResult with text, not {message!r}")
    _refuse_open(waiting)
    if isinstance(message, Assistant):
        waiting.update((call.id, call) for call in message.calls)
        if len(waiting) != len(message.calls):
            raise UnsendableChain("two calls of one reply have the same id")


def _refuse_open(waiting: dict[str, ToolCall]) -> None:
    if waiting:
        calls = ", ".join(f"{call.name} ({call.id!r})" for call in waiting.values())
        raise UnsendableChain(f"no result yet for {calls}: add a ToolResult for each call first")
