"""`Turn`, the data of a `ToolLoop`: the chain, and the status of each call of the latest reply.

A call is `pending`, then `allowed`, then `running`, and can get its one result at any stage.
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from clickpen.core.approvals import Decision
from clickpen.flows.doubts import NOT_RUN, RAN_WITH, UNKNOWN, InDoubtCall, as_run, doubts_in
from clickpen.flows.question_tools import ToolQuestion
from clickpen.flows.request import TypedReply
from clickpen.flows.summary import SummaryJob
from clickpen.llm.chain import Chain
from clickpen.llm.messages import DERIVED, Assistant, Reply, ToolCall, ToolResult, Usage


@dataclass(frozen=True)
class RequestState:
    """What `ToolLoop` keeps between its requests. A plain agent never changes it."""

    offered: tuple[str, ...] | None = None  # the tools of the latest request, if not all
    priced: bool = False  # True under a budget in dollars
    steered: int = 0  # the user's messages since the question, counted only for summaries
    summary: SummaryJob | None = None
    overflows: int = 0  # the times in a row that the model has refused the chain as too long
    cut_offs: int = 0  # the replies in a row that have ended at the token limit
    guards: tuple[str, ...] = ()  # the enclosing guards, as of the latest check of calls
    cleared: tuple[ToolCall, ...] = ()  # calls as they were allowed, while new guards check them
    asking: tuple[ToolQuestion, ...] = ()  # the questions of running calls that wait for answers


@dataclass(frozen=True)
class Turn:
    """The data of `ReAct` and any other `ToolLoop`. A stop condition gets it as its argument."""

    chain: Chain
    usage: Usage = field(default_factory=Usage)
    number: int = 0  # how many replies the model has given
    reply: Reply = field(default_factory=lambda: Reply(Assistant()))  # the latest with tools on
    results: tuple[ToolResult, ...] = ()  # the results of the calls of `reply`
    observation: str | None = None  # the text of a later reply to a request without tools
    pending: dict[str, ToolCall] = field(default_factory=dict)  # calls not yet allowed, by id
    held: dict[str, str] = field(default_factory=dict)  # why a pending call waits for a person
    edits: dict[str, Decision] = field(default_factory=dict)  # decisions that changed arguments
    allowed: tuple[ToolCall, ...] = ()  # calls that may run and have not started
    running: tuple[ToolCall, ...] = ()
    doubts: tuple[InDoubtCall, ...] = ()  # the calls of unknown outcome in the whole chain
    budgeted: bool = False
    answer: Any = None
    typed_reply: TypedReply | None = field(default=None, kw_only=True)  # `reply` as the output type
    request_state: RequestState = field(
        default=RequestState(), kw_only=True, repr=False, metadata=DERIVED
    )

    @classmethod
    def on(cls, chain: Chain) -> Self:
        """Return the first turn of a run."""
        return cls(chain, doubts=doubts_in(chain))

    def but(self, **changes: Any) -> Self:
        """Return a copy with these fields changed."""
        # Setting `__dict__` takes 1.3 µs and `dataclasses.replace` 8.9 µs, and most steps copy.
        turn = object.__new__(type(self))
        object.__setattr__(turn, "__dict__", fields := self.__dict__ | changes)
        if len(fields) != len(self.__dict__):
            raise TypeError(f"not all of {list(changes)} are fields of {type(self).__name__}")
        return turn

    def _noting(self, **changes: Any) -> Self:
        """Return a copy with these fields of `request_state` changed, if they differ."""
        if all(getattr(self.request_state, name) == value for name, value in changes.items()):
            return self
        return self.but(request_state=replace(self.request_state, **changes))

    def replied(self, said: Reply) -> Self:
        """Record a new reply, with all its calls pending."""
        pending = {call.id: call for call in said.message.calls}
        turn = self._noting(cleared=()) if self.request_state.cleared else self
        return turn.but(reply=said, results=(), observation=None, pending=pending, edits={})

    def in_doubt(self, tool: str) -> tuple[str, ...]:
        """Return the arguments, as written and as run, of a tool's calls of unknown outcome."""
        if not (doubts := self.doubts and [d for d in self.doubts if d.call.name == tool]):
            return ()
        ran = (json.dumps(as_run(doubt.call, doubt.result)[1]) for doubt in doubts)
        return tuple(dict.fromkeys([*(doubt.call.arguments for doubt in doubts), *ran]))

    def changing(self, id: str, arguments: str) -> Self:
        """Replace the arguments of a pending call."""
        call = replace(self.pending[id], arguments=arguments)
        return self.but(pending=self.pending | {id: call})

    def allowing(self, id: str) -> Self:
        """Allow a pending call. Calls start in the order in which the model made them."""
        return self._allowing_all([id])

    def _allowing_all(self, ids: Sequence[str]) -> Self:
        cleared = {call.id: call for call in self.allowed} | {id: self.pending[id] for id in ids}
        allowed = tuple([cleared[c.id] for c in self.reply.message.calls if c.id in cleared])
        pending, held = _without(self.pending, cleared), _without(self.held, cleared)
        return self.but(allowed=allowed, pending=pending, held=held)

    def _checking_again(self) -> Self:
        """Make the allowed calls pending again, as they were before any guard changed them."""
        written = {call.id: call for call in self.reply.message.calls}
        for id, edit in self.edits.items():
            arguments = json.dumps(edit.arguments, ensure_ascii=False)
            written[id] = replace(written[id], arguments=arguments)
        pending = self.pending | {call.id: written[call.id] for call in self.allowed}
        return self.but(pending=pending, allowed=())._noting(cleared=self.allowed)

    def _holding(self, call: ToolCall, why: str) -> Self:
        """Make a call wait for a person, for this reason as well as any that it has."""
        held = self.held | {call.id: "; ".join(filter(None, (self.held.get(call.id), why)))}
        allowed = tuple([other for other in self.allowed if other.id != call.id])
        return self.but(allowed=allowed, pending=self.pending | {call.id: call}, held=held)

    def starting(self, calls: Sequence[ToolCall]) -> Self:
        ids = {call.id for call in calls}
        allowed = tuple([call for call in self.allowed if call.id not in ids])
        return self.but(allowed=allowed, running=(*self.running, *calls))

    def decided(self, id: str, decision: Decision, shown: dict[str, Any]) -> Self:
        """Apply a person's decision to a held call. An edited call is pending again."""
        if not decision.approved:
            return self.not_run({id: _describe_decision("denied", decision)})
        earlier = self.edits[id].arguments if id in self.edits else None
        # Repeating an edit counts as plain approval, so an invalid edit cannot loop for ever.
        if decision.arguments in (None, shown, earlier):
            return self.allowing(id)
        turn = self.changing(id, json.dumps(decision.arguments, ensure_ascii=False))
        return turn.but(held=_without(self.held, [id]), edits=self.edits | {id: decision})

    def not_run(self, reasons: Mapping[str, str]) -> Self:
        """Give each of these calls, by id, a result that says why it did not run."""
        return self.having([_not_run(id, why) for id, why in reasons.items()])

    def cut_off(self, ids: Iterable[str], how: str, safe: Container[str] = ()) -> Self:
        """Give each call a result that says if it may have run. `safe` names idempotent tools."""
        started = {call.id: call.name for call in self.running}

        def result(id: str) -> ToolResult:
            if id not in started:
                return _not_run(id, f"the call {how} before it started.")
            if started[id] in safe:
                return ToolResult(id, f"The call {how}. It is safe to repeat.", True, (), "failed")
            return ToolResult(id, f"The call {how}. {UNKNOWN}", True, (), "unknown")

        return self.having(list(map(result, ids)))

    def having(self, results: Sequence[ToolResult]) -> Self:
        """Record these results. Their calls no longer wait or run."""
        if not results:
            return self
        ended = {result.call_id for result in results}
        return self.but(
            results=(*self.results, *map(self._note_changes, results)),
            pending=_without(self.pending, ended),
            held=_without(self.held, ended),
            allowed=self.allowed and tuple([c for c in self.allowed if c.id not in ended]),
            running=self.running and tuple([c for c in self.running if c.id not in ended]),
        )

    @property
    def open(self) -> dict[str, ToolCall]:
        """The calls in the chain that have no result yet, by id."""
        calls = {call.id: call for call in self.chain.open_calls}
        return _without(calls, {result.call_id for result in self.results})

    def closed(self) -> Self:
        """Add the results to the chain, in the order of their calls."""
        found = {result.call_id: result for result in self.results}
        results = tuple([found[call.id] for call in self.chain.open_calls])
        doubts = doubts_in((self.reply.message, *results), self.doubts)
        return self.but(chain=self.chain.add(*results), results=results, doubts=doubts)

    def _note_changes(self, result: ToolResult) -> ToolResult:
        """Tell the model, in the result, if the call ran with other arguments than it wrote."""
        id, lines, written = result.call_id, [], self.reply.message.calls
        if result.status is None:
            result = replace(result, status="failed" if result.error else "done")
        for call in self.running:
            if call.id == id and call not in written:
                result = replace(result, ran_with=call.arguments)
                lines.append(f"{RAN_WITH}{call.arguments}]")
        if id in self.edits:
            lines.append(f"[{_describe_decision('the arguments were edited', self.edits[id])}]")
        if not lines and result.text.isascii():
            return result
        # A file name can hold a lone surrogate, which no request could be encoded with.
        text = "\n".join([*lines, result.text]).encode(errors="replace").decode()
        return replace(result, text=text)


def plain_answer(turn: Turn) -> str | None:
    """Return the text of a complete reply with no calls. This is the default stop condition."""
    message = turn.reply.message
    if message.calls or turn.reply.finish != "stop":
        return None
    return message.text if message.text.strip() else None


def _not_run(id: str, why: str) -> ToolResult:
    return ToolResult(id, NOT_RUN + why, True, (), "not_run")


def _without(items: dict[str, Any], ids: Container[str]) -> dict[str, Any]:
    return items and {id: item for id, item in items.items() if id not in ids}


def _describe_decision(what: str, decision: Decision) -> str:
    text = f"{what} by {decision.by or 'a person'}"
    return f"{text}: {decision.why}" if decision.why else text
