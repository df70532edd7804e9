"""The chain of messages: an immutable value that is cheap to extend, cut and keep at every stage.

A chain is sendable when each tool call is followed by exactly one result and no result lacks its
call. `add` refuses any message that would make that impossible, and a cut never parts a call from
its results. So the only unsendable chain that these methods build is one whose last calls are open.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, overload

from clickpen.core.sequence import Seq
from clickpen.core.values import quick
from clickpen.llm import dicts, reading
from clickpen.llm.messages import (
    Assistant,
    Document,
    Image,
    Message,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    User,
)

_MESSAGES = Assistant, ToolResult, User


class UnsendableChain(ValueError):
    """A tool call lacks its one result, or a result lacks its call."""


@quick
@dataclass(frozen=True, slots=True)
class Chain:
    """A system prompt and the messages after it: `Chain("Be brief.").user("Hello")`.

    `opening` is how the next reply must begin. `usage` is what all the replies that led to this
    chain have cost, those that were cut from it included.
    """

    system: str | None = None
    messages: Seq[Message] = field(default=Seq())
    opening: str = ""
    usage: Usage = field(default=Usage(), compare=False)

    def __post_init__(self) -> None:
        if (
            not (self.system is None or isinstance(self.system, str))
            or type(self.messages) is not Seq
        ):
            raise TypeError(
                "Chain takes a system prompt: add messages with Chain().add(*messages), "
                "or convert dictionaries with Chain.from_openai(messages)"
            )

    def user(self, text: str, *attachments: Image | Document) -> Chain:
        """This chain and a message from the user."""
        return self.add(User(text, attachments))

    def note(self, text: str) -> Chain:
        """Like `user`, for a prompt or feedback that must not be taken for the user's question."""
        return self.add(User(text, note=True))

    def assistant(self, text: str) -> Chain:
        """This chain and a message from the model."""
        return self.add(Assistant(text))

    def add(self, *messages: Message) -> Chain:
        """This chain and more messages. Raises `UnsendableChain` for one that is out of place."""
        waiting, opening = self._waiting(), self.opening
        for message in messages:
            _follow(waiting, message)
            opening = "" if isinstance(message, Assistant) else opening
        return Chain(self.system, self.messages.extend(messages), opening, self.usage)

    def after(self, reply: Reply) -> Chain:
        """This chain, a reply and its cost. An empty message is left out: providers refuse one."""
        said = reply.message.text.strip() or reply.message.calls
        chain = self.add(reply.message) if said else self
        return Chain(chain.system, chain.messages, chain.opening, chain.usage + reply.usage)

    def with_system(self, system: str | None) -> Chain:
        """The same messages under another system prompt."""
        return Chain(system, self.messages, self.opening, self.usage)

    def prefill(self, opening: str) -> Chain:
        """This chain, with the words that the model's next reply must begin with."""
        return Chain(self.system, self.messages, opening, self.usage)

    def fork(self, length: int) -> Chain:
        """The chain as it was at this length, or as much earlier as keeps calls with results."""
        messages = self.messages[:length]
        while (chain := Chain(self.system, messages, "", self.usage)).open_calls:
            messages = messages[:-1]
        return chain

    def last(self, count: int) -> Chain:
        """At most this many of the latest messages, led by the user's message that they follow.

        The last message is always kept, with its call or results and that user's message, even if
        those alone are more.
        """
        if count < 1:
            raise ValueError(f"keep at least 1 message, not {count}")
        return replace(self, messages=Seq(self._window(count, lambda message: 1)))

    def within(self, tokens: int, count: Callable[[str], int] = reading.estimate) -> Chain:
        """Like `last`, up to a number of tokens that includes the system prompt.

        `count` gives the tokens of some text; the default is a rough estimate. Raises `ValueError`
        if even the least that `last` keeps is too much.
        """
        room = tokens - count(self.system or "") - count(self.opening)
        kept = self._window(room, lambda message: reading.tokens(message, count))
        if (excess := sum(reading.tokens(message, count) for message in kept) - room) > 0:
            raise ValueError(
                f"the system prompt and the last turn take {tokens + excess:,} tokens, "
                f"which is over the budget of {tokens:,}"
            )
        return replace(self, messages=Seq(kept))

    def _window(self, room: int, size: Callable[[Message], int]) -> list[Message]:
        """The longest ending that fits, begins with a user's message and parts no call."""
        messages = list(self.messages)
        leaders: list[int | None] = []  # for each message, the user's question at or before it
        leader = None
        for index, message in enumerate(messages):
            if isinstance(message, User) and (leader is None or not message.note):
                leader = index
            leaders.append(leader)
        best, used, sizes = None, 0, dict[int, int]()
        for start in reversed(range(len(messages))):
            used += size(messages[start])
            if isinstance(messages[start], ToolResult):
                continue
            leader = leaders[start] if leaders[start] != start else None
            if leader is not None and leader not in sizes:
                sizes[leader] = size(messages[leader])
            if best is not None and used + (0 if leader is None else sizes[leader]) > room:
                break
            best = start, leader
        if best is None:
            return []
        return ([] if best[1] is None else [messages[best[1]]]) + messages[best[0] :]

    @property
    def question(self) -> str:
        """What the user said last, notes aside."""
        said = (m.text for m in reversed(self.messages) if isinstance(m, User) and not m.note)
        return next(said, "")

    @property
    def open_calls(self) -> tuple[ToolCall, ...]:
        """The calls of the last reply that have no result yet."""
        return tuple(self._waiting().values())

    def _waiting(self) -> dict[str, ToolCall]:
        answered = set()
        for message in reversed(self.messages):
            if not isinstance(message, ToolResult):
                calls = message.calls if isinstance(message, Assistant) else ()
                return {call.id: call for call in calls if call.id not in answered}
            answered.add(message.call_id)
        return {}

    def check(self) -> None:
        """Raise `UnsendableChain` unless each call has its one result."""
        if not self.messages:
            raise UnsendableChain("the chain has no messages: add one with chain.user(text)")
        waiting: dict[str, ToolCall] = {}
        fresh, before = [], self.messages
        while not before.sound:
            fresh.append(before._last)
            before = before._before
        for message in reversed(fresh):
            _follow(waiting, message)
        _refuse_open(waiting)
        self.messages.sound = True

    def to_openai(self) -> list[Any]:
        """The chain as the `messages` of Chat Completions, without any `Native` parts."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        opening = [{"role": "assistant", "content": self.opening}] if self.opening else []
        return [*system, *map(dicts.write, self), *opening]

    @staticmethod
    def from_openai(messages: Iterable[Any]) -> Chain:
        """A chain from the `messages` of Chat Completions: dictionaries, or the SDK's objects."""
        system, read = dicts.read_all(messages)
        chain = Chain(system)
        for index, message in read:
            try:
                chain = chain.add(message)
            except UnsendableChain as error:
                raise UnsendableChain(f"cannot read message {index}: {error}") from None
        return chain

    def __str__(self) -> str:
        return reading.transcript(self.system, self, self.opening)

    def __iter__(self) -> Iterator[Message]:
        return iter(self.messages)

    def __len__(self) -> int:
        return len(self.messages)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        """A message, or a list of them. To cut a chain, use `fork`, `last` or `within`."""
        return list(self.messages[index]) if isinstance(index, slice) else self.messages[index]


def _follow(waiting: dict[str, ToolCall], message: Message) -> None:
    """Update the calls that wait for a result, given the next message."""
    if not isinstance(message, _MESSAGES) or not isinstance(message.text, str):
        raise TypeError(f"a chain holds User, Assistant and ToolResult with text, not {message!r}")
    if isinstance(message, ToolResult):
        if waiting.pop(message.call_id, None) is None:
            raise UnsendableChain(f"no call with the id {message.call_id!r} waits for a result")
        return
    _refuse_open(waiting)
    if isinstance(message, Assistant):
        for call in message.calls:
            waiting[call.id] = call
        if len(waiting) != len(message.calls):
            raise UnsendableChain("two calls of one reply have the same id")
    elif not all(isinstance(each, Image | Document) for each in message.attachments):
        raise TypeError("an attachment is an Image or a Document, as in Image.read(path)")


def _refuse_open(waiting: dict[str, ToolCall]) -> None:
    if waiting:
        calls = ", ".join(f"{call.name} ({call.id!r})" for call in waiting.values())
        raise UnsendableChain(f"no result yet for {calls}: add a ToolResult for each call first")
