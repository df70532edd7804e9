"""`Turn`, the data of a `ToolLoop`: the chain, and the status of each call of the latest reply.

A call is `pending`, then `allowed`, then `running`, and can get its one result at any stage.
Calls of unknown outcome are read from the results in the chain. So any later run that gets the
chain knows them, and knows exactly what the model was told.
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from clickpen.core.approvals import Decision
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, Message, Reply, ToolCall, ToolResult, Usage

_UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."
_RAN_WITH = "[ran with the arguments "
_NOT_RUN = "Not run: "


@dataclass(frozen=True, slots=True)
class InDoubtCall:
    """A call that may or may not have taken effect, and the result that says so."""

    call: ToolCall
    result: ToolResult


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
    held: dict[str, str] = field(default_factory=dict)  # why a pending call needs approval, by id
    edits: dict[str, Decision] = field(default_factory=dict)  # decisions that changed arguments
    allowed: tuple[ToolCall, ...] = ()  # calls that may run and have not started
    running: tuple[ToolCall, ...] = ()
    doubts: tuple[InDoubtCall, ...] = ()  # the calls of unknown outcome in the whole chain
    budgeted: bool = False
    answer: Any = None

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

    def replied(self, said: Reply) -> Self:
        """Record a new reply, with all its calls pending."""
        pending = {call.id: call for call in said.message.calls}
        return self.but(reply=said, results=(), observation=None, pending=pending, edits={})

    def in_doubt(self, tool: str) -> tuple[str, ...]:
        """Return the arguments, as written and as run, of a tool's calls of unknown outcome."""
        if not (doubts := self.doubts and [d for d in self.doubts if d.call.name == tool]):
            return ()
        ran = (json.dumps(_as_run(doubt.call, doubt.result)[1]) for doubt in doubts)
        return tuple(dict.fromkeys([*(doubt.call.arguments for doubt in doubts), *ran]))

    def changing(self, id: str, arguments: str) -> Self:
        """Replace the arguments of a pending call."""
        call = replace(self.pending[id], arguments=arguments)
        return self.but(pending=self.pending | {id: call})

    def allowing(self, id: str) -> Self:
        """Allow a pending call. Calls start in the order in which the model made them."""
        cleared = {call.id: call for call in (*self.allowed, self.pending[id])}
        allowed = tuple(cleared[c.id] for c in self.reply.message.calls if c.id in cleared)
        pending, held = _without(self.pending, [id]), _without(self.held, [id])
        return self.but(allowed=allowed, pending=pending, held=held)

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
        return self.having([ToolResult(id, _NOT_RUN + why, True) for id, why in reasons.items()])

    def cut_off(self, ids: Iterable[str], how: str, safe: Container[str] = ()) -> Self:
        """Give each call a result that says if it may have run. `safe` names idempotent tools."""
        started = {call.id: call.name for call in self.running}

        def explain(id: str) -> str:
            if id not in started:
                return f"{_NOT_RUN}the call {how} before it started."
            verdict = "It is safe to repeat." if started[id] in safe else _UNKNOWN
            return f"The call {how}. {verdict}"

        return self.having([ToolResult(id, explain(id), error=True) for id in ids])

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
        for call in self.running:
            if call.id == id and call not in written:
                lines.append(f"{_RAN_WITH}{call.arguments}]")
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


def doubts_in(
    messages: Iterable[Message], earlier: Iterable[InDoubtCall] = ()
) -> tuple[InDoubtCall, ...]:
    """Return the calls of unknown outcome that have not since been repeated with success."""
    doubts, calls = list(earlier), dict[str, ToolCall]()
    for message in messages:
        if isinstance(message, Assistant):
            calls = {call.id: call for call in message.calls}
        elif not isinstance(message, ToolResult):
            continue
        elif message.text.endswith(_UNKNOWN):
            doubts.append(InDoubtCall(calls[message.call_id], message))
        elif doubts and not (message.error or message.text.startswith(_NOT_RUN)):
            repeated = _as_run(calls[message.call_id], message)
            doubts = [doubt for doubt in doubts if _as_run(doubt.call, doubt.result) != repeated]
    return tuple(doubts)


def _as_run(call: ToolCall, result: ToolResult) -> tuple[str, Any]:
    """Return a call's tool and the parsed arguments that it ran with, even if they were changed."""
    changed = result.text.startswith(_RAN_WITH)
    text = result.text.removeprefix(_RAN_WITH) if changed else call.arguments
    try:
        return call.name, json.JSONDecoder().raw_decode(text.lstrip())[0]
    except ValueError:  # An imported chain may hold any text.
        return call.name, text


def _without(items: dict[str, Any], ids: Container[str]) -> dict[str, Any]:
    return items and {id: item for id, item in items.items() if id not in ids}


def _describe_decision(what: str, decision: Decision) -> str:
    text = f"{what} by {decision.by or 'a person'}"
    return f"{text}: {decision.why}" if decision.why else text
