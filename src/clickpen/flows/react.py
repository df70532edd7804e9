"""ReAct: reasoning -> calling_tools -> waiting -> observing -> reasoning or done.

To make it your own, copy this file, import these names from `clickpen`, and add a state. However
a run ends, each tool call gets exactly one result, so the chain stays sendable.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from typing import Any, ClassVar, Generic

from typing_extensions import TypeForm, TypeVar

from clickpen.core.actions import (
    cancel,
    consult,
    delegate,
    emit,
    internal,
    postpone,
    reply,
    spawn,
    state_timeout,
    task,
)
from clickpen.core.errors import Crashed, Raised
from clickpen.core.events import Call, Done, Event, Failed, Internal, Timeout
from clickpen.core.machine import Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.orders import Action
from clickpen.core.retry import Retry
from clickpen.core.states import state
from clickpen.flows.answer import Answer
from clickpen.flows.flow_tool import FlowTool
from clickpen.flows.protocol import (
    AfterModel,
    BeforeModel,
    BeforeTool,
    GetAnswer,
    Outcome,
    TurnLimit,
)
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ModelError, ModelRefused, ModelUnavailable
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult, Usage
from clickpen.llm.model import Model
from clickpen.llm.names import load_model
from clickpen.llm.output import represent
from clickpen.llm.tools import Tool, toolbox

T = TypeVar("T", covariant=True, default=str)

DEFAULT_TURNS = 10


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
    budgeted: bool = False
    answer: Any = None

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


class ReAct(Machine[str | Chain, Turn, Outcome[T], Any], Generic[T]):
    """An agent that calls tools until it can answer. docs/react.md explains each field."""

    accepts: ClassVar[Any] = GetAnswer
    intercepts: ClassVar[Any] = GetAnswer
    answers: ClassVar[Any] = AfterModel
    events: ClassVar[Any] = BeforeModel | AfterModel | BeforeTool
    raises: ClassVar[Any] = TurnLimit | ModelError | UnsendableChain

    model: Model | str | None = None
    _: KW_ONLY
    tools: Sequence[Callable[..., Any] | Tool | Machine[Any, Any, Any, Any]] = ()
    output: TypeForm[T] = str  # type: ignore[assignment]
    system: str | None = None
    reasoning_prompt: str | None = None
    observing_prompt: str | None = None
    output_prompt: str = "Now give your answer in the required form."
    nudge: str = "That was not a complete answer. Call a tool, or give your whole answer briefly."
    stop_condition: Callable[[Turn], str | None] = plain_answer
    max_turns: int | None = None
    max_parallel: int = 8
    max_result: int = 20_000
    tool_timeout: float | timedelta | None = 60
    retry: Retry = Retry(4, on=ModelUnavailable)
    flows: dict[str, Machine[Any, Any, Any, Any]] = field(init=False, repr=False)
    formatter: Answer[T] | None = field(init=False, repr=False)
    _tools: dict[str, Tool] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("max_turns", "max_parallel", "max_result"):
            if getattr(self, name) is not None and not getattr(self, name) >= 1:
                raise ValueError(f"{name} is at least 1, not {getattr(self, name)}")
        state_timeout(self.tool_timeout)  # refuses a bad time now, not at the first tool call
        task(self.ask_model, Chain(), True, retry=self.retry, idempotent=True)  # and a bad policy
        if not isinstance(self.tools, Iterable):
            raise TypeError("tools is a list: write tools=[function]")
        model = self.model if isinstance(self.model, Model) else load_model(self.model)
        tools = toolbox(FlowTool(t) if isinstance(t, Machine) else t for t in self.tools)
        flows = {name: t.flow for name, t in tools.items() if isinstance(t, FlowTool)}
        typed = self.output is not str
        formatter = Answer(model, output=self.output, retry=self.retry) if typed else None
        made = {"model": model, "tools": tuple(tools.values()), "_tools": tools}
        for name, value in (made | {"flows": flows, "formatter": formatter}).items():
            object.__setattr__(self, name, value)

    def init(self, input: str | Chain) -> Next[Turn]:
        chain = Chain().user(input) if isinstance(input, str) else input
        try:
            chain.check()
        except UnsendableChain as error:
            return fail(error)
        chain = chain if self.system is None else chain.with_system(self.system)
        return goto(self.reasoning, internal(), data=Turn(chain))

    @state(to=["calling_tools", "observing"])
    def reasoning(self, event: Event, turn: Turn) -> Next[Turn]:
        """Ask the model what to do next."""
        match event:
            case Internal():
                return self._take_turn(turn)
            case Done(budgeted, "BeforeModel"):
                silent = turn.number and not turn.results  # an empty reply is not in the chain
                unanswered = silent or isinstance(turn.chain[-1], Assistant)
                prompt = self.reasoning_prompt or (self.nudge if unanswered else None)
                return self._request(replace(turn, budgeted=bool(budgeted)), prompt, True)
            case Done(Reply() as said):
                return _heard(replace(turn, reply=said, results=(), observation=None), said)
            case Done(key="AfterModel") if turn.reply.message.calls and turn.reply.finish == "stop":
                return goto(self.calling_tools, internal("ask"))
            case Done(key="AfterModel"):
                turn = turn.having(self._cut_off(turn, "was cut off")).closed()
                return goto(self.observing, *map(emit, turn.results), internal(), data=turn)
        return self._otherwise(event, turn)

    @state(to=["waiting"])
    def calling_tools(self, event: Event, turn: Turn) -> Next[Turn]:
        """Let the flows around this one rule on each call. The tools' clock has not started."""
        calls = {call.id: call for call in turn.reply.message.calls}
        match event:
            case Internal("ask"):
                faults = {id: self._fault(call) for id, call in calls.items()}
                asks = [consult(BeforeTool(calls[id]), key=id) for id in calls if not faults[id]]
                refused = [self._result(id, why, error=True) for id, why in faults.items() if why]
                return _record(turn, refused, *asks)
            case Done(None | ToolCall() as call, id):  # a guard may have changed its arguments
                cleared = {each.id: each for each in (*turn.allowed, call or calls[id])}
                allowed = tuple(cleared[id] for id in calls if id in cleared)
                return keep(internal(), data=replace(turn, allowed=allowed))
            case Failed(error, id):
                return _record(turn, [self._result(id, f"Not run: {error}", error=True)])
            case Internal() if len(turn.allowed) + len(turn.results) < len(calls):
                return keep()
            case Internal():
                return goto(self.waiting, state_timeout(self.tool_timeout), internal())
        return self._otherwise(event, turn)

    @state(to=["observing"], runs=["flows"])
    def waiting(self, event: Event, turn: Turn) -> Next[Turn]:
        """Run the tools side by side. The timeout is for functions: a flow has its own limits."""
        match event:
            case Internal() if call := self._next_call(turn):
                return self._start(turn, call)
            case Internal() if turn.running:
                return keep()
            case Done(ToolResult() as result, id) if result.call_id == id:
                return _record(turn, [self._noted(turn, result)])
            case Done(result, id):  # of a flow
                text = represent(result.output if isinstance(result, Outcome) else result)
                return _record(turn, [self._noted(turn, self._result(id, text))])
            case Failed(error, id):
                return _record(turn, [self._result(id, _explain(error), error=True)])
            case Timeout():
                flows = {call.id for call in turn.chain.open_calls if call.name in self.flows}
                late = [r for r in self._cut_off(turn, "timed out") if r.call_id not in flows]
                return _record(turn, late, *(cancel(result.call_id) for result in late))
            case Internal():
                return goto(self.observing, internal(), data=turn.closed())
        return self._otherwise(event, turn)

    @state(to=["reasoning", "formatting", "done"])
    def observing(self, event: Event, turn: Turn) -> Next[Turn]:
        """Have the model remark on the results, if there is a prompt for that. Then: stop?"""
        match event:
            case Internal() if self.observing_prompt and turn.results:
                return self._take_turn(turn)
            case Done(key="BeforeModel"):
                return self._request(turn, self.observing_prompt, False)
            case Done(Reply() as said):
                said = replace(said, message=replace(said.message, calls=()))
                return _heard(replace(turn, observation=said.message.text), said)
            case Internal() | Done(key="AfterModel"):
                answer = self.stop_condition(turn)
            case _:
                return self._otherwise(event, turn)
        if answer is None:
            return goto(self.reasoning, internal())
        if not isinstance(answer, str):
            raise TypeError(f"a stop condition returns the answer's text or None, not {answer!r}")
        if self.formatter:
            return goto(
                self.formatting, delegate(self.formatter, turn.chain.note(self.output_prompt))
            )
        # Postponed calls come back before a zero timeout does, so each gets its reply first.
        return goto(self.done, state_timeout(0), data=replace(turn, answer=answer))

    @state(to=["done"], runs=["formatter"])
    def formatting(self, event: Event, turn: Turn) -> Next[Turn]:
        """Ask for the output's type only now: on many servers a schema rules tool calls out."""
        match event:
            case Done(Outcome(output, chain)):
                turn = replace(turn, chain=chain, answer=output)
                return goto(self.done, state_timeout(0), data=turn)
        return self._otherwise(event, turn)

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
        assert isinstance(self.model, Model)
        tools = list(self._tools.values()) if with_tools else []
        return await self.model.complete(chain, tools, on_text=self.progress)

    async def run_tool(self, call: ToolCall) -> ToolResult:
        tool = self._tools[call.name]
        try:
            text = await tool.run(call.arguments, context=self.context, key=self.idempotency_key)
        except (Exception, SystemExit) as error:
            logging.getLogger("clickpen").info("the tool %s failed", tool.name, exc_info=True)
            return self._result(call.id, _explain(error), error=True)
        return self._result(call.id, text)

    def _take_turn(self, turn: Turn) -> Next[Turn]:
        limit = self.max_turns or (None if turn.budgeted else DEFAULT_TURNS)
        if limit and turn.number >= limit:
            why = f"no answer within the limit of {limit} turn{'s' * (limit != 1)}"
            return fail(TurnLimit(why, turn.chain, turn.usage))
        return keep(consult(BeforeModel()))

    def _request(self, turn: Turn, prompt: str | None, with_tools: bool) -> Next[Turn]:
        chain = turn.chain.note(prompt) if prompt else turn.chain
        ask = task(self.ask_model, chain, with_tools, retry=self.retry, idempotent=True)
        return keep(ask, data=replace(turn, chain=chain))

    def _otherwise(self, event: Event, turn: Turn) -> Next[Turn]:
        """What every state before `done` does with the events that it has no case for."""
        match event:
            case Call(AfterModel(usage) as request):  # from a flow inside this one
                return keep(reply(request, None), data=replace(turn, usage=turn.usage + usage))
            case Call():
                return keep(postpone())
            case Done(key="refusal"):
                return fail(ModelRefused(f"the model refused. {turn.reply.message.text}".strip()))
            case Failed(error):
                return fail(error)
        return None

    def _fault(self, call: ToolCall) -> str | None:
        """Why a call cannot even be ruled on."""
        if call.name not in self._tools:
            names = ", ".join(self._tools) or "none"
            return f"There is no tool called {call.name!r}. The tools are: {names}."
        try:
            _ = call.args
        except ValueError as error:
            return f"{call.name} did not run. arguments: Invalid JSON: {error}"
        return None

    def _next_call(self, turn: Turn) -> ToolCall | None:
        """Flows have places of their own, so that no function's time runs out behind one."""
        busy = Counter(call.name in self.flows for call in turn.running)
        return next(
            (c for c in turn.allowed if busy[c.name in self.flows] < self.max_parallel), None
        )

    def _start(self, turn: Turn, call: ToolCall) -> Next[Turn]:
        tool = self._tools[call.name]
        if isinstance(tool, FlowTool):
            try:
                begin = spawn(tool.flow, tool.input(call.arguments), key=call.id)
            except ValueError as error:
                return _record(turn, [self._result(call.id, _explain(error), error=True)])
        else:
            begin = task(self.run_tool, call, key=call.id, idempotent=tool.idempotent)
        allowed = tuple(each for each in turn.allowed if each is not call)
        turn = replace(turn, allowed=allowed, running=(*turn.running, call))
        return keep(emit(call), begin, *[internal()] * bool(turn.allowed), data=turn)

    def _result(self, id: str, text: str, *, error: bool = False) -> ToolResult:
        if len(text) > self.max_result:
            text = f"{text[: self.max_result]}\n[cut off: {len(text):,} characters in all]"
        # A file name can hold a lone surrogate, which no request could be encoded with.
        return ToolResult(id, text.encode(errors="replace").decode(), error)

    def _noted(self, turn: Turn, result: ToolResult) -> ToolResult:
        """The model must not believe that a call which a guard changed ran as it was written."""
        call = next(call for call in turn.running if call.id == result.call_id)
        if call in turn.reply.message.calls:
            return result
        return replace(result, text=f"[ran with the arguments {call.arguments}]\n{result.text}")

    def _cut_off(self, turn: Turn, how: str) -> list[ToolResult]:
        """A truthful result for each call that has none."""

        def explain(call: ToolCall) -> str:
            if not any(each.id == call.id for each in turn.running):
                return f"Not run: the call {how} before it started."
            if self._tools[call.name].idempotent:
                return f"The call {how}. It is safe to repeat."
            return f"The call {how}. Its outcome is unknown: it may or may not have taken effect."

        over = {result.call_id for result in turn.results}
        calls = [call for call in turn.chain.open_calls if call.id not in over]
        return [ToolResult(call.id, explain(call), error=True) for call in calls]


def _heard(turn: Turn, said: Reply) -> Next[Turn]:
    """Take in a reply, and tell the flows around this one what it cost."""
    turn = replace(turn, usage=turn.usage + said.usage, number=turn.number + 1)
    if said.finish == "refusal":
        return keep(consult(AfterModel(said.usage), key="refusal"), data=replace(turn, reply=said))
    return keep(consult(AfterModel(said.usage)), data=replace(turn, chain=turn.chain.after(said)))


def _record(turn: Turn, results: list[ToolResult], *actions: Action) -> Next[Turn]:
    """Keep and publish results, then have the state look at what is left to do."""
    return keep(*map(emit, results), *actions, internal(), data=turn.having(results))


def _explain(error: BaseException) -> str:
    error = error.error if isinstance(error, Crashed) else error
    return str(error) if isinstance(error, Raised) else f"{type(error).__name__}: {error}"
