"""The record of a run's calls, which rules read. A run whose machine has no rules has none.

The root run's snapshot holds it for the whole tree, so one step can both check a call and record
it. It holds no run ids, only their suffixes, so a fork can copy it as it is.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from clickpen.core.approvals import Decision
from clickpen.core.fast_init import fast_init
from clickpen.core.sequence import Seq

CallState: TypeAlias = Literal["allowed", "running", "done", "failed", "unknown"]


@fast_init
@dataclass(frozen=True, slots=True)
class RecordedCall:
    """A tool's `arguments` are JSON text, and a task's are pairs of a name and a value."""

    name: str
    arguments: str | tuple[tuple[str, Any], ...]
    status: CallState = "running"
    approval: Decision | None = None
    result: Any = None
    number: int = 0  # its place among the calls that have ended, from 1


@dataclass(frozen=True, slots=True)
class Grant:
    """An approval that no call has used yet. With a `place`, it is for that one call alone."""

    name: str
    arguments: dict[str, Any]
    decision: Decision
    place: str = ""


@dataclass(frozen=True, slots=True)
class Record:
    """Each change costs the same however many calls have ended."""

    ended: dict[str, Seq[RecordedCall]] = field(default_factory=dict)  # by name, as they ended
    running: dict[str, RecordedCall] = field(default_factory=dict)  # by place in the tree
    said: Seq[str] = field(default=Seq())
    grants: tuple[Grant, ...] = ()
    held: dict[str, Any] = field(default_factory=dict)  # tasks that wait for approval, by place
    count: int = 0  # the calls in `ended`

    def starting(self, place: str, call: RecordedCall) -> Record:
        return replace(self, running=self.running | {place: call})

    def ending(self, place: str, status: CallState | None, result: Any = None) -> Record:
        """End a running call. With no status it turned out not to run, and is forgotten."""
        if (call := self.running.get(place)) is None:
            return self
        record = replace(self, running={at: c for at, c in self.running.items() if at != place})
        return record.adding(replace(call, status=status, result=result)) if status else record

    def adding(self, call: RecordedCall) -> Record:
        """Add a call that has ended."""
        calls = self.ended.get(call.name, Seq()).append(replace(call, number=self.count + 1))
        return replace(self, ended=self.ended | {call.name: calls}, count=self.count + 1)

    def saying(self, *texts: str) -> Record:
        return replace(self, said=self.said.extend(texts))


@dataclass(frozen=True, slots=True)
class Verdict:
    """The event for a rule's objection to a call. With `"error"`, the rule itself has failed."""

    rule: str
    action: Literal["ask", "send_back", "block", "error"]
    reason: str
    tool: str
    call_id: str

    def __str__(self) -> str:
        does = {"ask": "asks for approval of", "send_back": "sends back", "block": "blocks"}
        return (
            f"the rule {self.rule} {does.get(self.action, 'failed on')} {self.tool}: {self.reason}"
        )
