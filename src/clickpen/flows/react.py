"""ReAct: reasoning -> calling_tools -> waiting -> observing -> reasoning or done.

To make it your own, copy this file, import these names from `clickpen`, and add a state. However
a run ends, each tool call gets exactly one result, so the chain stays sendable.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from typing import Any

from clickpen.core.actions import (
    Action,
    consult,
    emit,
    internal,
    postpone,
    reply,
    state_timeout,
    task,
)
from clickpen.core.events import Call, Done, Event, Failed, Internal, Timeout
from clickpen.core.machine import Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.retry import Retry
from clickpen.core.states import state
from clickpen.flows.agent import BeforeModel, BeforeTool, GetAnswer, Outcome, TurnLimit
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ModelError, ModelRefused, ModelUnavailable
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult, Usage
from clickpen.llm.model import Model
from clickpen.llm.names import load_model
from clickpen.llm.tools import Tool, toolbox


@dataclass(frozen=True, slots=True)
class Turn:
    """ReAct's data, and what a stop condition looks at."""

    chain: Chain
    usage: Usage = field(default_factory=Usage)
    number: int = 0  # of the model's replies so far
    reply: Reply = field(default_factory=lambda: Reply(Assistant()))  # the latest from reasoning
    results: tuple[ToolResult, ...] = ()  # of that reply's calls
    observation: str | None = None  # what the model said to the observing prompt
    allowed: tuple[ToolCall, ...] = ()  # calls that may run, and have not started
    running: tuple[ToolCall, ...] = ()
    answer: str = ""

    def having(self, results: Sequence[ToolResult]) -> Turn:
        """With these results, whose calls no longer wait or run."""
        over = {result.call_id for result in results}
        return replace(
            self,
            results=(*self.results, *results),
            allowed=tuple(call for call in self.allowed if call.id not in over),
            running=tuple(call for call in self.running if call.id not in over),
        )

    def closed(self) -> Turn:
        """With the results in the chain, in the order of their calls."""
        found = {result.call_id: result for result in self.results}
        results = tuple(found[call.id] for call in self.chain.open_calls)
        return replace(self, chain=self.chain.add(*results), results=results)


def plain_answer(turn: Turn) -> str | None:
    """The default stop condition: a whole reply with text and no calls is the answer."""
    message = turn.reply.message
    if message.calls or turn.reply.finish != "stop":
        return None
    return message.text if message.text.strip() else None


class ReAct(Machine[str | Chain, Turn, Outcome[str], Any]):
    """An agent that calls tools until it can answer. docs/react.md explains each field."""

    accepts = GetAnswer
    events = BeforeModel | BeforeTool
    raises = TurnLimit | ModelError | UnsendableChain

    model: Model | str | None = None
    _: KW_ONLY
    tools: Sequence[Callable[..., Any] | Tool] = ()
    system: str | None = None
    reasoning_prompt: str | None = None
    observing_prompt: str | None = None
    nudge: str = "That was not a complete answer. Call a tool, or give your whole answer briefly."
    stop_condition: Callable[[Turn], str | None] = plain_answer
    max_turns: int = 10
    max_parallel: int = 8
    max_result: int = 20_000
    tool_timeout: float | timedelta | None = 60
    retry: Retry = Retry(4, on=ModelUnavailable)
    _model: Model = field(init=False, repr=False)
    _tools: dict[str, Tool] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("max_turns", "max_parallel", "max_result"):
            if not getattr(self, name) >= 1:
                raise ValueError(f"{name} is at least 1, not {getattr(self, name)}")
        state_timeout(self.tool_timeout)  # refuses a bad time now, not at the first tool call
        model = self.model if isinstance(self.model, Model) else load_model(self.model)
        object.__setattr__(self, "_model", model)
        object.__setattr__(self, "_tools", toolbox(self.tools))

    def init(self, input: str | Chain) -> Next[Turn]:
        chain = Chain().user(input) if isinstance(input, str) else input
        try:
            chain.check()
        except UnsendableChain as error:
            return fail(error)
        if self.system is not None:
            chain = replace(chain, system=self.system)
        return goto(self.reasoning, internal(), data=Turn(chain))

    @state(to=["calling_tools", "observing"])
    def reasoning(self, event: Event, turn: Turn) -> Next[Turn]:
        """Ask the model what to do next."""
        match event:
            case Internal():
                return self._take_turn(turn)
            case Done(key="BeforeModel"):
                unanswered = turn.number and (turn.observation is not None or not turn.results)
                prompt = self.reasoning_prompt or (self.nudge if unanswered else None)
                return self._request(turn, prompt, with_tools=True)
            case Done(Reply() as said) if said.finish != "refusal":
                turn = replace(_heard(turn, said), reply=said, results=(), observation=None)
                if said.message.calls and said.finish == "stop":
                    return goto(self.calling_tools, internal("ask"), data=turn)
                turn = turn.having(self._cut_off(turn, "was cut off")).closed()
                return goto(self.observing, *map(emit, turn.results), internal(), data=turn)
        return self._otherwise(event, turn)

    @state(to=["waiting"])
    def calling_tools(self, event: Event, turn: Turn) -> Next[Turn]:
        """Let the flows around this one rule on each call. The tools' clock has not started."""
        calls = turn.reply.message.calls
        match event:
            case Internal("ask"):
                unknown = [self._unknown(call) for call in calls if call.name not in self._tools]
                asks = [consult(BeforeTool(c), key=c.id) for c in calls if c.name in self._tools]
                return _record(turn, unknown, *asks)
            case Done(key=id):
                cleared = {id, *(call.id for call in turn.allowed)}
                allowed = tuple(call for call in calls if call.id in cleared)
                return keep(internal(), data=replace(turn, allowed=allowed))
            case Failed(error, id):
                return _record(turn, [self._result(id, f"Not run: {error}", error=True)])
            case Internal() if len(turn.allowed) + len(turn.results) < len(calls):
                return keep()
            case Internal():
                return goto(self.waiting, state_timeout(self.tool_timeout), internal())
        return self._otherwise(event, turn)

    @state(to=["observing"])
    def waiting(self, event: Event, turn: Turn) -> Next[Turn]:
        """Run the tools side by side. Leaving this state cancels those that still run."""
        match event:
            case Internal() if turn.allowed or turn.running:
                free = self.max_parallel - len(turn.running)
                now, later = turn.allowed[:free], turn.allowed[free:]
                starts = [action for call in now for action in self._start(call)]
                return keep(*starts, data=replace(turn, allowed=later, running=turn.running + now))
            case Done(ToolResult() as result):
                return _record(turn, [result])
            case Failed(error, id):
                return _record(turn, [self._result(id, _explain(error), error=True)])
            case Timeout():
                return _record(turn, self._cut_off(turn, "timed out"))
            case Internal():
                return goto(self.observing, internal(), data=turn.closed())
        return self._otherwise(event, turn)

    @state(to=["reasoning", "done"])
    def observing(self, event: Event, turn: Turn) -> Next[Turn]:
        """Have the model remark on the results, if there is a prompt for that. Then: stop?"""
        match event:
            case Internal() if self.observing_prompt and turn.results:
                return self._take_turn(turn)
            case Done(key="BeforeModel"):
                return self._request(turn, self.observing_prompt, with_tools=False)
            case Done(Reply() as said) if said.finish != "refusal":
                said = replace(said, message=Assistant(said.message.text))
                turn = replace(_heard(turn, said), observation=said.message.text)
            case Internal():
                pass
            case _:
                return self._otherwise(event, turn)
        answer = self.stop_condition(turn)
        if answer is None:
            return goto(self.reasoning, internal(), data=turn)
        if not isinstance(answer, str):
            raise TypeError(f"a stop condition returns the answer's text or None, not {answer!r}")
        # Postponed calls come back before a zero timeout does, so each gets its reply first.
        return goto(self.done, state_timeout(0), data=replace(turn, answer=answer))

    @state
    def done(self, event: Event, turn: Turn) -> Next[Turn]:
        """Answer those who waited, and end."""
        match event:
            case Call(GetAnswer() as request):
                return keep(reply(request, turn.answer))
            case Timeout():
                return self.stop(Outcome(turn.answer, turn.chain, turn.usage))
        return None

    def settle(self, state: str, turn: Turn, inner: Any) -> Outcome[None]:
        turn = turn.having(self._cut_off(turn, "was cancelled")).closed()
        return Outcome(None, turn.chain, turn.usage)

    def context_types(self) -> Iterable[Any]:
        return [hint for tool in self._tools.values() for hint in tool.context_types]

    async def ask_model(self, chain: Chain, with_tools: bool) -> Reply:
        tools = list(self._tools.values()) if with_tools else []
        return await self._model.complete(chain, tools, on_text=self.progress)

    async def run_tool(self, call: ToolCall) -> ToolResult:
        tool = self._tools[call.name]
        try:
            text = await tool.run(call.arguments, context=self.context, key=self.idempotency_key)
        except (Exception, SystemExit) as error:
            logging.getLogger("clickpen").info("the tool %s failed", tool.name, exc_info=True)
            return self._result(call.id, _explain(error), error=True)
        return self._result(call.id, text)

    def _take_turn(self, turn: Turn) -> Next[Turn]:
        if turn.number >= self.max_turns:
            return fail(TurnLimit(turn.chain, turn.usage, turn.number))
        return keep(consult(BeforeModel(turn.usage)))

    def _request(self, turn: Turn, prompt: str | None, *, with_tools: bool) -> Next[Turn]:
        chain = turn.chain.user(prompt) if prompt else turn.chain
        ask = task(self.ask_model, chain, with_tools, retry=self.retry, idempotent=True)
        return keep(ask, data=replace(turn, chain=chain))

    def _otherwise(self, event: Event, turn: Turn) -> Next[Turn]:
        """What every state before `done` does with the events that it has no case for."""
        match event:
            case Call():
                return keep(postpone())
            case Failed(error):
                return fail(error)
            case Done(Reply(message, usage, "refusal")):
                error = ModelRefused(f"the model refused to answer. {message.text}".strip())
                return fail(error, data=replace(turn, usage=turn.usage + usage))
        return None

    def _result(self, id: str, text: str, *, error: bool = False) -> ToolResult:
        if len(text) > self.max_result:
            text = f"{text[: self.max_result]}\n[cut off: {len(text):,} characters in all]"
        # A file name can hold a lone surrogate, which no request could be encoded with.
        return ToolResult(id, text.encode(errors="replace").decode(), error)

    def _start(self, call: ToolCall) -> list[Action]:
        safe = self._tools[call.name].idempotent
        return [emit(call), task(self.run_tool, call, key=call.id, idempotent=safe)]

    def _unknown(self, call: ToolCall) -> ToolResult:
        names = ", ".join(self._tools) or "none"
        text = f"There is no tool called {call.name!r}. The tools are: {names}."
        return self._result(call.id, text, error=True)

    def _cut_off(self, turn: Turn, how: str) -> list[ToolResult]:
        """A truthful result for each call that has none."""

        def explain(call: ToolCall) -> str:
            if call not in turn.running:
                return f"Not run: the call {how} before it started."
            if self._tools[call.name].idempotent:
                return f"The call {how}. It is safe to repeat."
            return f"The call {how}. Its outcome is unknown: it may or may not have taken effect."

        over = {result.call_id for result in turn.results}
        calls = [call for call in turn.chain.open_calls if call.id not in over]
        return [ToolResult(call.id, explain(call), error=True) for call in calls]


def _heard(turn: Turn, said: Reply) -> Turn:
    """The turn after a reply. An empty one stays out of the chain, since providers refuse it."""
    empty = not (said.message.text.strip() or said.message.calls)
    chain = turn.chain if empty else turn.chain.add(said.message)
    return replace(turn, chain=chain, usage=turn.usage + said.usage, number=turn.number + 1)


def _record(turn: Turn, results: list[ToolResult], *actions: Action) -> Next[Turn]:
    """Keep and publish results, then have the state look at what is left to do."""
    return keep(*map(emit, results), *actions, internal(), data=turn.having(results))


def _explain(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
