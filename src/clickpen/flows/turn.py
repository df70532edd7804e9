"""`Turn`, ReAct's data: where each call of the latest reply stands, and what the model is told.

A call is `pending`, then `allowed`, then `running`, and can get its one result at any of these.
Which calls have an unknown outcome is read from the results in the chain, so it is known to any
later run that gets the chain, and is exactly what the model was told.
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from clickpen.core.approvals import Decision
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, Message, Reply, ToolCall, ToolResult, Usage

_UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."
_RAN_WITH = "[ran with the arguments "
_NOT_RUN = "Not run: "


@dataclass(frozen=True, slots=True)
class Doubt:
    """A call that may or may not have taken effect, and the result that says so."""

    call: ToolCall
    result: ToolResult


@dataclass(frozen=True)
class Turn:
    """ReAct's data, and what a stop condition looks at."""

    chain: Chain
    usage: Usage = field(default_factory=Usage)
    number: int = 0  # of the model's replies so far
    reply: Reply = field(default_factory=lambda: Reply(Assistant()))  # the latest from reasoning
    results: tuple[ToolResult, ...] = ()  # of that reply's calls
    observation: str | None = None  # what the model said to the observing prompt
    pending: dict[str, ToolCall] = field(default_factory=dict)  # not yet allowed, by id
    held: dict[str, str] = field(default_factory=dict)  # why some of those wait for a person
    edits: dict[str, Decision] = field(default_factory=dict)  # that approved other arguments
    allowed: tuple[ToolCall, ...] = ()  # calls that may run, and have not started
    running: tuple[ToolCall, ...] = ()
    doubts: tuple[Doubt, ...] = ()  # of the whole chain
    budgeted: bool = False
    answer: Any = None

    @staticmethod
    def on(chain: Chain) -> Turn:
        """The first turn of a run."""
        return Turn(chain, doubts=doubts_in(chain))

    def but(self, **changes: Any) -> Turn:
        """`dataclasses.replace`, in a tenth of the time."""
        turn = object.__new__(type(self))
        object.__setattr__(turn, "__dict__", fields := self.__dict__ | changes)
        if len(fields) != len(self.__dict__):
            raise TypeError(f"not all of {list(changes)} are fields of {type(self).__name__}")
        return turn

    def replied(self, said: Reply) -> Turn:
        """With a new reply from reasoning, all of whose calls are pending."""
        pending = {call.id: call for call in said.message.calls}
        return self.but(reply=said, results=(), observation=None, pending=pending, edits={})

    def in_doubt(self, tool: str) -> tuple[str, ...]:
        """The arguments, as written and as run, of this tool's calls whose outcome is unknown."""
        if not (doubts := self.doubts and [d for d in self.doubts if d.call.name == tool]):
            return ()
        ran = (json.dumps(_as_run(each.call, each.result)[1]) for each in doubts)
        return tuple(dict.fromkeys([*(each.call.arguments for each in doubts), *ran]))

    def changing(self, id: str, arguments: str) -> Turn:
        """With other arguments for a pending call."""
        call = replace(self.pending[id], arguments=arguments)
        return self.but(pending=self.pending | {id: call})

    def allowing(self, id: str) -> Turn:
        """With this pending call allowed. Calls start in the order in which they were made."""
        cleared = {call.id: call for call in (*self.allowed, self.pending[id])}
        allowed = tuple(cleared[c.id] for c in self.reply.message.calls if c.id in cleared)
        pending, held = _without(self.pending, [id]), _without(self.held, [id])
        return self.but(allowed=allowed, pending=pending, held=held)

    def starting(self, calls: Sequence[ToolCall]) -> Turn:
        ids = {call.id for call in calls}
        allowed = tuple([call for call in self.allowed if call.id not in ids])
        return self.but(allowed=allowed, running=(*self.running, *calls))

    def decided(self, id: str, decision: Decision, shown: dict[str, Any]) -> Turn:
        """With a person's decision on a held call. One that they edited is pending again."""
        if not decision.approved:
            return self.not_run({id: _signed("denied", decision)})
        earlier = self.edits[id].arguments if id in self.edits else None
        if decision.arguments in (None, shown, earlier):  # or a bad edit could loop for ever
            return self.allowing(id)
        turn = self.changing(id, json.dumps(decision.arguments, ensure_ascii=False))
        return turn.but(held=_without(self.held, [id]), edits=self.edits | {id: decision})

    def not_run(self, reasons: Mapping[str, str]) -> Turn:
        """With the reason why each of these calls does not run as its result."""
        return self.having([ToolResult(id, _NOT_RUN + why, True) for id, why in reasons.items()])

    def cut_off(self, ids: Iterable[str], how: str, safe: Container[str] = ()) -> Turn:
        """With a truthful result for each of these calls. `safe` names the idempotent tools."""
        started = {call.id: call.name for call in self.running}

        def explain(id: str) -> str:
            if id not in started:
                return f"{_NOT_RUN}the call {how} before it started."
            verdict = "It is safe to repeat." if started[id] in safe else _UNKNOWN
            return f"The call {how}. {verdict}"

        return self.having([ToolResult(id, explain(id), error=True) for id in ids])

    def having(self, results: Sequence[ToolResult]) -> Turn:
        """With these results, whose calls no longer wait or run."""
        if not results:
            return self
        over = {result.call_id for result in results}
        return self.but(
            results=(*self.results, *map(self._noted, results)),
            pending=_without(self.pending, over),
            held=_without(self.held, over),
            allowed=self.allowed and tuple([c for c in self.allowed if c.id not in over]),
            running=self.running and tuple([c for c in self.running if c.id not in over]),
        )

    @property
    def open(self) -> dict[str, ToolCall]:
        """The calls in the chain that have no result yet, by id."""
        calls = {call.id: call for call in self.chain.open_calls}
        return _without(calls, {result.call_id for result in self.results})

    def closed(self) -> Turn:
        """With the results in the chain, in the order of their calls."""
        found = {result.call_id: result for result in self.results}
        results = tuple([found[call.id] for call in self.chain.open_calls])
        doubts = doubts_in((self.reply.message, *results), self.doubts)
        return self.but(chain=self.chain.add(*results), results=results, doubts=doubts)

    def _noted(self, result: ToolResult) -> ToolResult:
        """The model must not believe that a call which was changed ran as it was written."""
        id, lines, asked = result.call_id, [], self.reply.message.calls
        for call in self.running:
            if call.id == id and call not in asked:
                lines.append(f"{_RAN_WITH}{call.arguments}]")
        if id in self.edits:
            lines.append(f"[{_signed('the arguments were edited', self.edits[id])}]")
        if not lines and result.text.isascii():
            return result
        # A file name can hold a lone surrogate, which no request could be encoded with.
        text = "\n".join([*lines, result.text]).encode(errors="replace").decode()
        return replace(result, text=text)


def plain_answer(turn: Turn) -> str | None:
    """The default stop condition: a whole reply with text and no calls is the answer."""
    message = turn.reply.message
    if message.calls or turn.reply.finish != "stop":
        return None
    return message.text if message.text.strip() else None


def doubts_in(messages: Iterable[Message], earlier: Iterable[Doubt] = ()) -> tuple[Doubt, ...]:
    """The calls whose outcome is unknown, less those that have since been repeated with success."""
    doubts, calls = list(earlier), dict[str, ToolCall]()
    for message in messages:
        if isinstance(message, Assistant):
            calls = {call.id: call for call in message.calls}
        elif not isinstance(message, ToolResult):
            continue
        elif message.text.endswith(_UNKNOWN):
            doubts.append(Doubt(calls[message.call_id], message))
        elif doubts and not (message.error or message.text.startswith(_NOT_RUN)):
            again = _as_run(calls[message.call_id], message)
            doubts = [each for each in doubts if _as_run(each.call, each.result) != again]
    return tuple(doubts)


def _as_run(call: ToolCall, result: ToolResult) -> tuple[str, Any]:
    """A call's tool and parsed arguments: those that its result names, if they were changed."""
    changed = result.text.startswith(_RAN_WITH)
    text = result.text.removeprefix(_RAN_WITH) if changed else call.arguments
    try:
        return call.name, json.JSONDecoder().raw_decode(text.lstrip())[0]
    except ValueError:  # a chain from elsewhere may hold anything
        return call.name, text


def _without(items: dict[str, Any], ids: Container[str]) -> dict[str, Any]:
    return items and {id: item for id, item in items.items() if id not in ids}


def _signed(what: str, decision: Decision) -> str:
    return f"{what} by {decision.by or 'a person'}" + f": {decision.why}" * bool(decision.why)
