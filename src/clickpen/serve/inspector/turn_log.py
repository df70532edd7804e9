"""What only a run's history knows of its chat: who spoke, and what went unanswered.

A chain has no trace of a message that was refused or cancelled, or of a turn's failure. Each of
those is kept here with the message that it followed, so that it finds its place in later chains.
"""

import asyncio
import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from clickpen.core.errors import Stopped
from clickpen.core.updates import Emitted
from clickpen.flows.conversation import Answered, ConversationData
from clickpen.flows.team import Speaker
from clickpen.flows.verdicts import Blocked
from clickpen.llm.messages import Assistant, Message, ToolResult, User
from clickpen.serve.inspector import timeline
from clickpen.serve.inspector.highlights import error_text
from clickpen.serve.inspector.stats import BATCH_SIZE
from clickpen.serve.inspector.timeline import Bookmarks, CachingReader, FlowNode, FlowTree
from clickpen.store import RunInfo, Store, records
from clickpen.store.codec import as_unreadable
from clickpen.store.records import Json, StepRecord, UpdateRecord, fields_in, is_a, view, view_as
from clickpen.store.row_reader import Row

Via = tuple[str, ...]
Ending = Literal["refused", "cancelled", "interrupted", "blocked", "failed"]


class Anchor(NamedTuple):
    """A place in a chain: the number of messages before it, and the last of those."""

    length: int
    fingerprint: int

    @classmethod
    def after(cls, messages: Sequence[Json], length: int) -> "Anchor":
        return cls(length, fingerprint(messages[length - 1]) if length else 0)


class Unanswered(NamedTuple):
    """A message that was refused, or a turn that ended with no answer."""

    step: int
    run: str
    ending: Ending
    cause: str
    lost: tuple[str, ...]  # the texts of its messages that the chain does not keep
    anchors: tuple[Anchor, ...]  # The first that a chain still has is its place.
    during: Via | None = None  # the turn that was running, if the message was refused


class Steered(NamedTuple):
    """A message that joined a running turn. The anchor is just after it."""

    step: int
    run: str
    anchor: Anchor


@dataclass
class Speakers:
    """The agents of a team that have held one run's conversation."""

    steps: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    of_reply: dict[int, str] = field(default_factory=dict)  # by `reply_key`; "" is not known

    def holder(self, step: int) -> str:
        return self.names[index - 1] if (index := bisect_right(self.steps, step)) else ""

    def take_over(self, name: str, step: int, messages: Sequence[Json]) -> None:
        """Give the chain's new replies to the agent that has held the conversation until now."""
        for index in reversed(range(len(messages))):
            if is_a(messages[index], Assistant):
                if (key := reply_key(messages, index)) in self.of_reply:
                    break
                self.of_reply[key] = self.holder(step)
        self.names.append(name)
        self.steps.append(step)


class TurnLog:
    """Reads each row once, and applies only the stretches that have something to record."""

    def __init__(self) -> None:
        self.unanswered: list[Unanswered] = []
        self.steered: list[Steered] = []
        self.speakers: dict[str, Speakers] = {}  # by the run in which they spoke
        self._step, self._lock = 0, asyncio.Lock()

    async def catch_up(self, store: Store, run: RunInfo, bookmarks: Bookmarks, step: int) -> None:
        async with self._lock:
            if self._step >= step:
                return
            self._step = max(self._step, (await store._step_range(run.id))[0] - 1)
            while (last := min(self._step + BATCH_SIZE, step)) > self._step:
                rows = await store._steps(run.id, self._step + 1, last)
                if numbers := await asyncio.to_thread(_notable_steps, rows):
                    reader, rows = await bookmarks.seek(store, run, min(numbers), max(numbers))
                    await asyncio.to_thread(self._add_rows, reader, rows, numbers)
                self._step = last

    def _add_rows(self, reader: CachingReader, rows: list[Row], numbers: set[int]) -> None:
        with as_unreadable():
            for row in rows:
                if row.number <= self._step or row.number not in numbers:
                    reader.apply(row)
                    continue
                before = timeline.flow_tree(reader)
                events = [reader.expand(node) for node in _events(StepRecord(reader.apply(row)))]
                self._add_step(row.number, before, timeline.flow_tree(reader), events)
                self._step = row.number

    def _add_step(self, step: int, before: FlowTree, after: FlowTree, events: list[Json]) -> None:
        emitted: list[Emitted] = [view(Emitted, node) for node in events]
        for via, flow in (before | after).items():
            own = [event.value for event in emitted if list(event.path) == flow.frame.path]
            if is_a(flow.frame.data, ConversationData):
                answers = [answer for node in own if (answer := view_as(Answered, node))]
                self._add_answers(step, before.get(via), flow, answers)
            for speaker in filter(None, (view_as(Speaker, node) for node in own)):
                chain = flow.snapshot.main_chain
                speakers = self.speakers.setdefault(flow.run, Speakers())
                speakers.take_over(speaker.name, step, chain.messages if chain else [])

    def _add_answers(
        self, step: int, before: FlowNode | None, after: FlowNode, answers: list[Answered]
    ) -> None:
        if not answers:
            return
        run, asked = after.run, _asked(after)
        if before and (turn := _turn(before)) and turn == _turn(after):
            chain = after.snapshot.main_chain
            places = (chain.messages if chain else asked), asked
            anchors = tuple(Anchor.after(messages, len(messages)) for messages in places)
            for answer in answers:
                cause = error_text(answer.error)
                refusal = Unanswered(step, run, "refused", cause, answer.messages, anchors, turn)
                self.unanswered.append(refusal)
            return
        # One step may end several turns. Each message is matched with the chain's next question.
        earlier = _asked(before) if before else []
        length = len(earlier) if asked[: len(earlier)] == earlier else 0
        new = list(enumerate((view(Message, node) for node in asked[length:]), length))
        questions = [(n, m.text) for n, m in new if isinstance(m, User) and not m.note]
        results = [message.text for _, message in new if isinstance(message, ToolResult)]
        texts = {text for answer in answers for text in answer.messages}
        if earlier and not length:  # A summary may have kept the questions of older turns.
            questions = [question for question in questions if question[1] in texts]
        for answer in answers:
            lost = []
            for order, text in enumerate(answer.messages):
                is_rewritten = questions and questions[0][1] not in texts  # by a guard
                if questions and (is_rewritten or questions[0][1] == text):
                    index, _ = questions.pop(0)
                    if order:
                        self.steered.append(Steered(step, run, Anchor.after(asked, index + 1)))
                elif not (order and any(text in result for result in results)):
                    lost.append(text)  # A result would have it if it had answered a question.
            if answer.error:
                anchor = Anchor.after(asked, questions[0][0] if questions else len(asked))
                ending, cause = _ending(answer), error_text(answer.error)
                self.unanswered.append(Unanswered(step, run, ending, cause, (*lost,), (anchor,)))


def _events(record: StepRecord) -> Iterator[Json]:
    """Yield the `Emitted` of each answer and speaker in a step."""
    for update in (*record.updates, *record.withheld):
        if isinstance(update, UpdateRecord):
            emitted = view_as(Emitted, update.value)
            if emitted and is_a(emitted.value, Answered, Speaker):
                yield update.value


def _notable_steps(rows: list[Row]) -> set[int]:
    """Return the steps with a speaker, or with an answer that is an error or has many messages."""
    numbers = set()
    with as_unreadable():
        for row in rows:
            if records.may_contain(row.body, Answered, Speaker):
                for node in _events(StepRecord(json.loads(row.body))):
                    answer = view_as(Answered, view(Emitted, node).value)
                    if not answer or answer.error or len(answer.messages) > 1:
                        numbers.add(row.number)
    return numbers


def _asked(conversation: FlowNode) -> list[Json]:
    """Return a conversation's messages, without the question of a turn that is running."""
    messages = records.chains_in(fields_in(conversation.frame.data)["asked"])[0].messages
    return messages[:-1] if _turn(conversation) else messages


def _turn(conversation: FlowNode) -> Via | None:
    return next((tuple(flow.frame.via) for flow in conversation.nested), None)


def _ending(answer: Answered) -> Ending:
    if is_a(answer.error, Stopped):
        return "interrupted" if "interrupted" in error_text(answer.error) else "cancelled"
    if is_a(answer.error, Blocked):
        return "blocked"
    return "refused" if error_text(answer.error).endswith("the message is empty") else "failed"


def fingerprint(message: Json) -> int:
    fields = fields_in(message)
    return hash((fields["text"], fields.get("call_id"), str(fields.get("calls"))))


def reply_key(messages: Sequence[Json], index: int) -> int:
    """Two agents may say the same words, so a reply is known by the message before it as well."""
    return hash(tuple(map(fingerprint, messages[max(0, index - 1) : index + 1])))


class Places:
    """Finds anchors in a chain. A summary moves a message toward the start, and never away."""

    def __init__(self, messages: Sequence[Json]) -> None:
        self._lengths: dict[int, list[int]] = {0: [0]}
        for length, message in enumerate(messages, 1):
            self._lengths.setdefault(fingerprint(message), []).append(length)

    def find(self, anchor: Anchor) -> int | None:
        lengths = self._lengths.get(anchor.fingerprint, [])
        return lengths[index - 1] if (index := bisect_right(lengths, anchor.length)) else None
