"""The chain of messages: an immutable value that is cheap to extend, cut and keep at every stage.

A chain is sendable when each tool call has exactly one result and each result has its call. `add`
refuses a message that would make that impossible, and no cut separates a call from its result. So
these methods build an unsendable chain only while its last calls still wait for results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, overload

from clickpen.core.fast_init import fast_init
from clickpen.core.sequence import Seq
from clickpen.llm import openai_dicts, text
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

M = TypeVar("M")

_MESSAGE_TYPES = Assistant, ToolResult, User


class UnsendableChain(ValueError):
    """A tool call does not have exactly one result, or a result has no call."""


@fast_init
@dataclass(frozen=True, slots=True)
class Chain:
    """A system prompt and the messages after it: `Chain("Be brief.").user("Hello")`.

    `opening` is the prefill: the text that the next reply must begin with. `usage` is the cost of
    every reply that led to this chain, including replies that were cut from it. `memory` has the
    values of `Memory[...]`, one of each class. No model sees them, and no cut changes them.
    """

    system: str | None = None
    messages: Seq[Message] = field(default=Seq())
    opening: str = ""
    usage: Usage = field(default=Usage(), compare=False)
    memory: tuple[Any, ...] = ()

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
        """Return this chain with a user message added."""
        return self.add(User(text, attachments))

    def note(self, text: str) -> Chain:
        """Like `user`, but for a prompt or feedback that is not the user's question."""
        return self.add(User(text, note=True))

    def assistant(self, text: str) -> Chain:
        """Return this chain with an assistant message added."""
        return self.add(Assistant(text))

    def add(self, *messages: Message) -> Chain:
        """Return this chain with messages added. Raises `UnsendableChain` if one is misplaced."""
        pending, opening = self._pending_calls(), self.opening
        for message in messages:
            _track_calls(pending, message)
            if isinstance(message, Assistant):
                opening = ""
        return Chain(self.system, self.messages.extend(messages), opening, self.usage, self.memory)

    def after(self, reply: Reply) -> Chain:
        """Add a reply and its usage. An empty message is left out, because providers refuse it."""
        message, usage = reply.message, self.usage + reply.usage
        if not (message.text.strip() or message.calls):
            return Chain(self.system, self.messages, self.opening, usage, self.memory)
        _track_calls(self._pending_calls(), message)
        return Chain(self.system, self.messages.append(message), "", usage, self.memory)

    def with_system(self, system: str | None) -> Chain:
        """Return this chain with another system prompt."""
        return Chain(system, self.messages, self.opening, self.usage, self.memory)

    def prefill(self, opening: str) -> Chain:
        """Return this chain with the text that the model's next reply must begin with."""
        return Chain(self.system, self.messages, opening, self.usage, self.memory)

    def with_memory(self, *values: object) -> Chain:
        """Return this chain with these values in its memory, in place of others of their class."""
        if cls := next((value for value in values if isinstance(value, type)), None):
            raise TypeError(f"with_memory takes a value, as in with_memory({cls.__name__}())")
        memory = {type(value): value for value in (*self.memory, *values)}
        return replace(self, memory=tuple(memory.values()))

    def memory_of(self, cls: type[M]) -> M:
        """Return the value of this class in the chain's memory. It starts as `cls()`."""
        for value in self.memory:
            if type(value) is cls:
                return value
        return cls()

    def fork(self, length: int) -> Chain:
        """Return the first `length` messages, or fewer if a call would lose its result."""
        messages = self.messages[:length]
        while (chain := Chain(self.system, messages, "", self.usage, self.memory)).open_calls:
            messages = messages[:-1]
        return chain

    def last(self, count: int) -> Chain:
        """Keep at most `count` messages: the latest ones, led by the user message they follow.

        The last message is always kept, with its call or results and that user message, even if
        together they exceed `count`.
        """
        if count < 1:
            raise ValueError(f"keep at least 1 message, not {count}")
        return replace(self, messages=Seq(self._window(count, lambda message: 1)))

    def within(self, tokens: int, count: Callable[[str], int] = text.estimate_tokens) -> Chain:
        """Like `last`, but limited to a number of tokens, which includes the system prompt.

        `count` returns the number of tokens in a text; the default is a rough estimate. Raises
        `ValueError` if even the messages that `last` always keeps do not fit.
        """
        budget = tokens - count(self.system or "") - count(self.opening)
        kept = self._window(budget, lambda message: text.message_tokens(message, count))
        if (excess := sum(text.message_tokens(message, count) for message in kept) - budget) > 0:
            raise ValueError(
                f"the system prompt and the last turn take {tokens + excess:,} tokens, "
                f"which is over the budget of {tokens:,}"
            )
        return replace(self, messages=Seq(kept))

    def _window(self, budget: int, size: Callable[[Message], int]) -> list[Message]:
        """Return the longest suffix that fits and splits no call, led by its user message."""
        messages = list(self.messages)
        questions: list[int | None] = []  # for each message, the index of the question it follows
        question = None
        for index, message in enumerate(messages):
            if isinstance(message, User) and (question is None or not message.note):
                question = index
            questions.append(question)
        best, used, sizes = None, 0, dict[int, int]()
        for start in reversed(range(len(messages))):
            used += size(messages[start])
            if isinstance(messages[start], ToolResult):
                continue
            question = questions[start] if questions[start] != start else None
            if question is not None and question not in sizes:
                sizes[question] = size(messages[question])
            if best is not None and used + (0 if question is None else sizes[question]) > budget:
                break
            best = start, question
        if best is None:
            return []
        start, question = best
        return messages[start:] if question is None else [messages[question], *messages[start:]]

    @property
    def question(self) -> str:
        """The text of the last user message that is not a note."""
        texts = (m.text for m in reversed(self.messages) if isinstance(m, User) and not m.note)
        return next(texts, "")

    @property
    def open_calls(self) -> tuple[ToolCall, ...]:
        """The calls of the last reply that have no result yet."""
        return tuple(self._pending_calls().values())

    def _pending_calls(self) -> dict[str, ToolCall]:
        answered = set()
        for message in reversed(self.messages):
            if not isinstance(message, ToolResult):
                calls = message.calls if isinstance(message, Assistant) else ()
                return {call.id: call for call in calls if call.id not in answered}
            answered.add(message.call_id)
        return {}

    def check(self) -> None:
        """Raise `UnsendableChain` unless each call has exactly one result."""
        if not self.messages:
            raise UnsendableChain("the chain has no messages: add one with chain.user(text)")
        pending: dict[str, ToolCall] = {}
        unchecked, prefix = [], self.messages
        while not prefix.validated:
            unchecked.append(prefix._last)
            prefix = prefix._before
        for message in reversed(unchecked):
            _track_calls(pending, message)
        _require_results(pending)
        self.messages.validated = True

    def to_openai(self) -> list[Any]:
        """Return the chain as the `messages` of Chat Completions, without `Native` parts."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        opening = [{"role": "assistant", "content": self.opening}] if self.opening else []
        return [*system, *(entry for _, entry in openai_dicts.to_dicts(self)), *opening]

    @staticmethod
    def from_openai(messages: Iterable[Any]) -> Chain:
        """Build a chain from Chat Completions `messages`: dictionaries, or the SDK's objects."""
        system, parsed = openai_dicts.from_dicts(messages)
        chain = Chain(system)
        for index, message in parsed:
            try:
                chain = chain.add(message)
            except UnsendableChain as error:
                raise UnsendableChain(f"cannot read message {index}: {error}") from None
        return chain

    def __str__(self) -> str:
        return text.transcript(self.system, self, self.opening)

    def __iter__(self) -> Iterator[Message]:
        return iter(self.messages)

    def __len__(self) -> int:
        return len(self.messages)

    @overload
    def __getitem__(self, index: int) -> Message: ...
    @overload
    def __getitem__(self, index: slice) -> list[Message]: ...
    def __getitem__(self, index: int | slice) -> Message | list[Message]:
        """Return a message or a list of them. To cut a chain, use `fork`, `last` or `within`."""
        return list(self.messages[index]) if isinstance(index, slice) else self.messages[index]


def _track_calls(pending: dict[str, ToolCall], message: Message) -> None:
    """Update the calls that wait for a result with the next message, or raise if it is invalid."""
    if not isinstance(message, _MESSAGE_TYPES) or not isinstance(message.text, str):
        raise TypeError(f"a chain holds User, Assistant and ToolResult with text, not {message!r}")
    if isinstance(message, ToolResult):
        if pending.pop(message.call_id, None) is None:
            raise UnsendableChain(f"no call with the id {message.call_id!r} waits for a result")
    else:
        _require_results(pending)
    if isinstance(message, Assistant):
        for call in message.calls:
            pending[call.id] = call
        if len(pending) != len(message.calls):
            raise UnsendableChain("two calls of one reply have the same id")
    elif message.attachments and not all(
        isinstance(item, Image | Document) for item in message.attachments
    ):
        raise TypeError("an attachment is an Image or a Document, as in Image.read(path)")


def _require_results(pending: dict[str, ToolCall]) -> None:
    if pending:
        calls = ", ".join(f"{call.name} ({call.id!r})" for call in pending.values())
        raise UnsendableChain(f"no result yet for {calls}: add a ToolResult for each call first")
