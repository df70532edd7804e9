"""Shortens the chain of a running agent. Everything here is pure, and the agent sends the requests.

The older messages are summarised in order, a part for each request, so that a chain of any length
fits any model. The chain changes once, after the last part. These always stay as they are: the
user's messages of this run, and the calls of unknown outcome. Sizes are estimated tokens.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from clickpen.flows.doubts import MAX_DOUBTS, doubts_in
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, Message, ToolResult, User
from clickpen.llm.text import estimate_tokens, fill_prompt, message_tokens, transcript

MIN_PART = 1_000  # A request gets at least this much, unless the model has refused that.
SMALLEST_PART = 100
MIN_RESULT = 200  # No result is cut to less than this.


@dataclass(frozen=True)
class SummaryJob:
    """A summary in progress, of the messages before `end`. `text` covers those before `start`."""

    room: int  # the most that the messages which may be shortened should take
    end: int
    part: int  # the most that one request may hold
    forced: bool  # True if the model has refused the chain as too long
    start: int = 0
    text: str = ""

    def next_part(self, chain: Chain, prompt: str, lead: str) -> tuple[Chain, int]:
        """Return the next request, and the index of the first message that it leaves out."""
        parts = [_cut(fill_prompt(lead, summary=self.text), self.part // 2)] if self.text else []
        room = left = self.part - sum(map(estimate_tokens, parts))
        index = self.start
        for message in chain.messages[self.start : self.end]:
            text = _cut(transcript(None, [message]), room)
            if (left := left - estimate_tokens(text)) < 0 and index > self.start:
                break
            parts.append(text)
            index += 1
        request = fill_prompt(prompt, conversation="\n".join(parts))
        return Chain(memory=chain.memory).user(request), index

    def halved(self, request: Chain) -> SummaryJob | None:
        """Return the job with parts of half this request's size, or None if that is too small."""
        part = min(self.part, chain_tokens(request)) // 2
        return replace(self, part=part) if part >= SMALLEST_PART else None

    def applied(self, chain: Chain, steered: int, lead: str) -> Chain:
        """Return the chain with the finished summary in place of the older messages."""
        messages = list(chain)
        recent = _cut_results(messages[self.end :], self.room * 2 // 3)
        start = replace(chain, messages=chain.messages[:0])
        if not self.end:
            return start.add(*recent).prefill(chain.opening)
        pinned = _pinned(messages, steered)
        first = next((n for n, message in enumerate(messages) if _is_question(message)), None)
        if first is not None and chain_tokens([messages[first]]) <= self.room // 4:
            pinned.add(first)  # In a long conversation, the first message often states the task.
        start = start.add(*(messages[index] for index in sorted(pinned) if index < self.end))
        if _has_reply(messages) and not _has_reply([*start, *recent]):
            start = start.add(Assistant())  # This marks the reply, and providers leave it out.
        start = start.note(fill_prompt(lead, summary=self.text))
        kept = doubts_in(messages[self.end :])
        for doubt in [doubt for doubt in doubts_in(messages) if doubt not in kept][-MAX_DOUBTS:]:
            start = start.add(Assistant(calls=(doubt.call,)), doubt.result)
        return start.add(*recent).prefill(chain.opening)


def plan_summary(
    chain: Chain, limit: int, steered: int, *, measured: int = 0, forced: bool = False
) -> SummaryJob | None:
    """Return the job that brings a chain under a limit, or None if none is needed or would help.

    Args:
        steered: How many messages the user has added since the question.
        measured: The chain's size by the provider's count, if that is known.
        forced: True to halve the chain whatever its size, because the model has refused it.
    """
    messages = list(chain)
    sizes = [message_tokens(message, estimate_tokens) for message in messages]
    total = sum(sizes) + estimate_tokens(chain.system or "")
    if measured > total:  # The estimate is too low for this text, so lower the limit to match.
        limit = limit * total // measured
    if total <= limit and not forced:
        return None
    pinned = _pinned(messages, steered)
    sizes = [0 if index in pinned else size for index, size in enumerate(sizes)]
    # A task that is itself over the limit must not cause a summary at every turn.
    room = max(limit - (total - sum(sizes)), limit // 2)
    if forced:
        room = min(room, sum(sizes) // 2)
    elif sum(sizes) <= room:
        return None
    last_round, after_round = _last_round(messages)
    end = min(last_round, _start_of_recent(messages, sizes, room // 3))
    if last_round < after_round and sizes[last_round] > max(room, MIN_PART):
        end = after_round  # Huge arguments cannot be cut, as a result can.
    if not any(sizes[:end]):
        end = 0
        if _cut_results(messages, room * 2 // 3) == messages:
            if not (forced and any(sizes[:after_round])):
                return None
            end = after_round
    return SummaryJob(room, end, max(room, MIN_PART), forced)


def with_history(chain: Chain, asked: Chain) -> Chain:
    """Return a run's chain with its input `asked` whole, if a summary has replaced a part of it."""
    question, messages = next(filter(_is_question, reversed(asked.messages)), None), list(chain)
    if messages[: len(asked)] == list(asked) or question is None or question not in messages:
        return chain
    before = set(asked)
    if not any(isinstance(m, User) and m.note and m not in before for m in messages):
        return chain
    since = messages[len(messages) - messages[::-1].index(question) :]
    return replace(chain, messages=asked.messages).add(*since)


def chain_tokens(messages: Iterable[Message]) -> int:
    return sum(message_tokens(message, estimate_tokens) for message in messages)


def _is_question(message: Message) -> bool:
    return isinstance(message, User) and not message.note


def _has_reply(messages: Sequence[Message]) -> bool:
    """Return True if the model has spoken since the user last did."""
    since = takewhile(lambda message: not _is_question(message), reversed(messages))
    return any(isinstance(message, Assistant) for message in since)


def _pinned(messages: Sequence[Message], steered: int) -> set[int]:
    """Return the indexes of the steering messages, and of the question, which may be several."""
    pinned: set[int] = set()
    for index in reversed(range(len(messages))):
        if _is_question(messages[index]):
            pinned.add(index)
        elif len(pinned) > steered and not isinstance(messages[index], User):
            break
    return pinned


def _last_round(messages: Sequence[Message]) -> tuple[int, int]:
    """Return the start and end of the latest calls and results, which the model has yet to read."""
    end = len(messages)
    while end and isinstance(messages[end - 1], User):
        end -= 1
    start = end
    while start and isinstance(messages[start - 1], ToolResult):
        start -= 1
    return (start - 1 if start < end else end), end


def _start_of_recent(messages: Sequence[Message], sizes: Sequence[int], room: int) -> int:
    """Return the start of the longest suffix that fits, and parts no result from its call."""
    start = len(messages)
    for index in reversed(range(len(messages))):
        if (room := room - sizes[index]) < 0:
            break
        if not isinstance(messages[index], ToolResult):
            start = index
    return start


def _cut_results(messages: list[Message], room: int) -> list[Message]:
    """Cut the largest results to one size, so that all the results together fit."""
    sizes = sorted(chain_tokens([m]) for m in messages if isinstance(m, ToolResult))
    for count, size in zip(range(len(sizes), 0, -1), sizes, strict=True):
        if size * count > room:
            limit = max(room // count, MIN_RESULT)
            return [_cut_result(m, limit) if isinstance(m, ToolResult) else m for m in messages]
        room -= size
    return messages


def _cut_result(result: ToolResult, limit: int) -> ToolResult:
    """Cut a result's text. An image or a PDF stays, because the model asked to see it."""
    texts = [
        file for file in result.attachments if file.media_type.startswith("text/") and file.data
    ]
    if texts and chain_tokens([result]) > limit:
        text = "\n".join([result.text, *(file.data.decode(errors="replace") for file in texts)])
        others = tuple(file for file in result.attachments if file not in texts)
        result = replace(result, text=text, attachments=others)
    text = _cut(result.text, limit)
    return result if text is result.text else replace(result, text=text)


def _cut(text: str, tokens: int) -> str:
    """Return a text that is within a size, by leaving out its middle."""
    if (size := estimate_tokens(text)) <= tokens:
        return text
    data, half = text.encode(errors="replace"), max(0, tokens * 3 - 80) // 2
    head, tail = (part.decode(errors="ignore") for part in (data[:half], data[len(data) - half :]))
    return f"{head}\n[cut to fit: about {size - tokens:,} tokens are left out here]\n{tail}"
