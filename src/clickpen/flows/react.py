"""ReAct: reasoning -> calling_tools -> waiting -> observing -> reasoning or done.

To make it your own, copy this file, import these names from `clickpen`, and add a state. However
a run ends, `Turn.closed` gives each tool call exactly one result, so the chain stays sendable.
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
from clickpen.llm.chain import Assistant, Chain, ToolCall, ToolResult, UnsendableChain
from clickpen.llm.model import Model, ModelError, ModelRefused, ModelUnavailable, Reply, Usage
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

    def closed(self, fill: Callable[[ToolCall], str] = lambda call: "Not run.") -> Turn:
        """With one result for each call, in the calls' order. `fill` explains a missing one."""
        found = {result.call_id: result for result in self.results}
        results = tuple(
            found.get(call.id) or ToolResult(call.id, fill(call), error=True)
            for call in self.chain.open_calls
        )
        return replace(
            self, chain=self.chain.add(*results), results=results, allowed=(), running=()
        )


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
                    return goto(self.calling_tools, internal(), data=turn)
                turn = turn.closed(lambda call: "Not run: the reply was cut off.")
                return goto(self.observing, *map(emit, turn.results), internal(), data=turn)
        return self._otherwise(event, turn)

    @state(to=["waiting"])
    def calling_tools(self, event: Event, turn: Turn) -> Next[Turn]:
        """Let the flows around this one rule on each call. The tools' clock has not started."""
        calls = {call.id: call for call in turn.reply.message.calls}
        actions: list[Action] = []
        match event:
            case Internal():
                for call in calls.values():
                    if call.name in self._tools:
                        actions.append(consult(BeforeTool(call), key=call.id))
                    else:
                        names = ", ".join(self._tools) or "none"
                        text = f"There is no tool called {call.name!r}. The tools are: {names}."
                        turn = _with(turn, result := self._result(call.id, text, error=True))
                        actions.append(emit(result))
            case Done(key=id):
                turn = replace(turn, allowed=(*turn.allowed, calls[id]))
            case Failed(error, id):
                turn = _with(turn, result := self._result(id, f"Not run: {error}", error=True))
                actions.append(emit(result))
            case _:
                return self._otherwise(event, turn)
        if len(turn.allowed) + len(turn.results) < len(calls):
            return keep(*actions, data=turn)
        turn = replace(turn, allowed=tuple(c for c in calls.values() if c in turn.allowed))
        return goto(self.waiting, *actions, state_timeout(self.tool_timeout), internal(), data=turn)

    @state(to=["observing"])
    def waiting(self, event: Event, turn: Turn) -> Next[Turn]:
        """Run the tools side by side. Leaving this state cancels those that still run."""
        actions: list[Action] = []
        match event:
            case Internal():
                pass
            case Done(ToolResult() as result):
                turn, actions = _with(turn, result), [emit(result)]
            case Failed(error, id):
                result = self._result(id, f"{type(error).__name__}: {error}", error=True)
                turn, actions = _with(turn, result), [emit(result)]
            case Timeout():
                closed = turn.closed(lambda call: self._cut_off(turn, call, "timed out"))
                late = [emit(result) for result in closed.results if result not in turn.results]
                return goto(self.observing, *late, internal(), data=closed)
            case _:
                return self._otherwise(event, turn)
        if not turn.allowed and not turn.running:
            return goto(self.observing, *actions, internal(), data=turn.closed())
        starting = turn.allowed[: self.max_parallel - len(turn.running)]
        for call in starting:
            safe = self._tools[call.name].idempotent
            actions += [emit(call), task(self.run_tool, call, key=call.id, idempotent=safe)]
        allowed, running = turn.allowed[len(starting) :], turn.running + starting
        return keep(*actions, data=replace(turn, allowed=allowed, running=running))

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
        chain = turn.closed(lambda call: self._cut_off(turn, call, "was cancelled")).chain
        return Outcome(None, chain, turn.usage)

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
            return self._result(call.id, f"{type(error).__name__}: {error}", error=True)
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

    def _cut_off(self, turn: Turn, call: ToolCall, how: str) -> str:
        if call not in turn.running:
            return f"Not run: the call {how} before it started."
        if self._tools[call.name].idempotent:
            return f"The call {how}. It is safe to repeat."
        return f"The call {how}. Its outcome is unknown: it may or may not have taken effect."


def _heard(turn: Turn, said: Reply) -> Turn:
    """The turn after a reply. An empty one stays out of the chain, since providers refuse it."""
    empty = not (said.message.text.strip() or said.message.calls)
    chain = turn.chain if empty else turn.chain.add(said.message)
    return replace(turn, chain=chain, usage=turn.usage + said.usage, number=turn.number + 1)


def _with(turn: Turn, result: ToolResult) -> Turn:
    running = tuple(call for call in turn.running if call.id != result.call_id)
    return replace(turn, results=(*turn.results, result), running=running)
