"""`Past`, a rule's view of the run's record. It reads only as much as the rule asks for."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from heapq import merge
from itertools import chain as join
from itertools import islice, repeat
from operator import attrgetter
from typing import Any, overload

from clickpen.core.approvals import Decision
from clickpen.core.record import CallState, Record, RecordedCall
from clickpen.core.sequence import Seq
from clickpen.core.states import suggest
from clickpen.flows.doubts import as_run, status_of
from clickpen.functions import TOOL_MARK, InvalidArguments, marks_of
from clickpen.injection import unwrap
from clickpen.llm.messages import Assistant, Message, ToolCall, ToolResult, User
from clickpen.llm.tools import Tool

_NO_CALLS: Seq[RecordedCall] = Seq()


class PastCall:
    """A call that has taken effect, or still may."""

    __slots__ = ("_call", "_tools")

    def __init__(self, call: RecordedCall, tools: Mapping[str, Sequence[Tool]]) -> None:
        self._call, self._tools = call, tools

    @property
    def name(self) -> str:
        return self._call.name

    @property
    def args(self) -> dict[str, Any]:
        """The arguments, validated. They are plain JSON if the tool no longer accepts them."""
        if not isinstance(arguments := self._call.arguments, str):
            return dict(arguments)
        for tool in self._tools.get(self.name, ()):
            with suppress(InvalidArguments):
                return tool.validate(arguments)
        with suppress(ValueError):
            return ToolCall("", "", arguments).args
        return {}

    @property
    def status(self) -> CallState:
        """One of `"allowed"`, `"running"`, `"done"`, `"failed"` and `"unknown"`."""
        return self._call.status

    @property
    def result(self) -> Any:
        """A tool's result or error as the model got it, or a task's value. None until it ends."""
        return self._call.result

    @property
    def json(self) -> Any:
        """The result parsed as JSON, or None if it is not JSON."""
        import pydantic_core

        try:
            return pydantic_core.from_json(text := self._call.result)
        except (TypeError, ValueError):  # It is twice as fast, but refuses half of an emoji.
            if isinstance(text, str) and text.lstrip().startswith(("{", "[", '"')):
                with suppress(ValueError, RecursionError):
                    return json.loads(text)
        return None

    @property
    def approval(self) -> Decision | None:
        """The decision of the person who approved these arguments, if one did."""
        return self._call.approval

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self.args.items())
        return f"<{self.name}({arguments}), {self.status}>"


class PastCalls(Sequence[PastCall]):
    """Calls in the order in which they ended, and then those that have not. The end is cheap."""

    def __init__(
        self,
        ended: Sequence[Sequence[RecordedCall]],
        open: list[RecordedCall],
        tools: Mapping[str, Sequence[Tool]],
    ) -> None:
        self._ended, self._open, self._tools = ended, open, tools

    def __len__(self) -> int:
        return sum(map(len, self._ended)) + len(self._open)

    def __reversed__(self) -> Iterator[PastCall]:
        each = [reversed(calls) for calls in self._ended]
        ended = each[0] if len(each) == 1 else merge(*each, key=attrgetter("number"), reverse=True)
        return map(PastCall, join(reversed(self._open), ended), repeat(self._tools))

    def __iter__(self) -> Iterator[PastCall]:
        return reversed(list(reversed(self)))

    @overload
    def __getitem__(self, index: int) -> PastCall: ...
    @overload
    def __getitem__(self, index: slice) -> list[PastCall]: ...
    def __getitem__(self, index: int | slice) -> PastCall | list[PastCall]:
        length = len(self)
        if isinstance(index, slice):
            wanted = range(length)[index]
            latest = list(islice(reversed(self), length - min(wanted, default=length)))
            return [latest[length - 1 - position] for position in wanted]
        if not -length <= index < length:
            raise IndexError(f"there is no call {index}: there are {length}")
        return next(islice(reversed(self), length - 1 - index % length, None))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        theirs = (getattr(call, "_call", None) for call in other)
        return len(self) == len(other) and [call._call for call in self] == list(theirs)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return repr(list(self))


class Past:
    """What a run has done so far, in every turn, handoff and child."""

    def __init__(
        self,
        record: Record | None = None,
        tools: Mapping[str, Sequence[Tool]] | None = None,
        allowed: Sequence[RecordedCall] = (),
        *,
        strict: bool = False,
    ) -> None:
        """If `strict`, `tools` has every name that the run could call, and others are errors."""
        self._record, self._tools = record or Record(), tools or {}
        self._allowed, self._strict = allowed, strict

    @classmethod
    def of(cls, messages: Iterable[Message]) -> Past:
        """Return the past that a chain shows, to try a rule on it in a test."""
        return cls(record_of(messages))

    def calls(self, *tools: Callable[..., Any] | Tool | str) -> Sequence[PastCall]:
        """Return the calls of these tools or tasks, or of all, that have taken effect or may.

        A call that was denied or sent back is not among them.
        """
        record = self._record
        open = [*record.running.values(), *self._allowed]
        if not tools:
            return PastCalls(list(record.ended.values()), open, self._tools)
        names = dict.fromkeys(map(name_of, tools))
        for name in names:
            if self._strict and name not in self._tools and name not in record.ended:
                hint = suggest(name, self._tools).replace("Its states", "They")
                raise LookupError(f"no tool or task is called {name!r}. {hint}")
        ended = [record.ended.get(name, _NO_CALLS) for name in names]
        return PastCalls(ended, [call for call in open if call.name in names], self._tools)

    @property
    def said(self) -> Sequence[str]:
        """The texts of the user's messages and answers, oldest first."""
        return Texts(self._record.said)


class Texts(Sequence[str]):
    """A `Seq` that compares equal to a list or a tuple."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = texts

    def __len__(self) -> int:
        return len(self._texts)

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._texts)

    def __getitem__(self, index: Any) -> Any:
        return list(self._texts[index]) if isinstance(index, slice) else self._texts[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple | Texts) and list(self) == list(other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return repr(list(self))


def name_of(tool: object) -> str:
    """Return the name under which the calls of a tool or a task are recorded."""
    if isinstance(tool, str):
        return tool
    if isinstance(tool, Tool):
        return tool.name
    if not callable(tool):
        raise TypeError(f"a tool is given as its function or its name, not as {tool!r:.60}")
    source = unwrap(tool)
    name = marks_of(tool, TOOL_MARK).get("name")
    return str(name or getattr(source, "__name__", type(source).__name__))


def user_texts(messages: Iterable[Message]) -> list[str]:
    return [message.text for message in messages if isinstance(message, User) and not message.note]


def record_of(messages: Iterable[Message], record: Record | None = None) -> Record:
    """Add a chain's calls that have results to a record. A new record also gets what was said."""
    messages = list(messages)
    record = record or Record().saying(*user_texts(messages))
    calls: dict[str, ToolCall] = {}
    for message in messages:
        if isinstance(message, Assistant):
            calls = {call.id: call for call in message.calls}
        elif isinstance(message, ToolResult) and message.call_id in calls:
            call, status = calls[message.call_id], status_of(message)
            if status != "not_run":
                arguments = json.dumps(as_run(call, message)[1])
                record = record.adding(
                    RecordedCall(call.name, arguments, status, None, message.text)
                )
    return record
