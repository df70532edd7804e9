"""ReAct: reasoning -> calling_tools (-> approving) -> waiting -> observing -> reasoning or done.

To make it your own, copy this file and add a state: each name that it imports is public. However
a run ends, each tool call gets exactly one result, so the chain stays sendable.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, field, replace
from datetime import timedelta
from typing import Any, ClassVar, Generic

from typing_extensions import TypeForm, TypeVar

from clickpen.core.actions import (
    approval,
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
from clickpen.core.approvals import Decision
from clickpen.core.errors import Crashed, OutcomeUnknown, Raised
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
    Paused,
    Steering,
    TurnLimit,
)
from clickpen.flows.turn import Turn, plain_answer
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ModelError, ModelRefused, ModelUnavailable
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult
from clickpen.llm.model import Model
from clickpen.llm.names import load_model
from clickpen.llm.output import represent
from clickpen.llm.tools import Tool, toolbox

T = TypeVar("T", covariant=True, default=str)

DEFAULT_TURNS = 10
_BEFORE_MODEL, _STEERING = consult(BeforeModel()), consult(Steering())


class ReAct(Machine[str | Chain, Turn, Outcome[T], Any], Generic[T]):
    """An agent that calls tools until it can answer. docs/react.md explains each field."""

    accepts: ClassVar[Any] = GetAnswer
    intercepts: ClassVar[Any] = GetAnswer
    answers: ClassVar[Any] = AfterModel
    events: ClassVar[Any] = BeforeModel | AfterModel | BeforeTool | Paused | Steering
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
    approval_timeout: float | timedelta | None = None
    retry: Retry = Retry(4, on=ModelUnavailable)
    flows: dict[str, Machine[Any, Any, Any, Any]] = field(init=False, repr=False)
    formatter: Answer[T] | None = field(init=False, repr=False)
    _tools: dict[str, Tool] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("max_turns", "max_parallel", "max_result"):
            if getattr(self, name) is not None and not getattr(self, name) >= 1:
                raise ValueError(f"{name} is at least 1, not {getattr(self, name)}")
        state_timeout(self.tool_timeout)  # refuses a bad time now, not at the first tool call
        state_timeout(self.approval_timeout)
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
        return goto(self.reasoning, internal(), data=Turn.on(chain))

    @state(to=["calling_tools", "observing"])
    def reasoning(self, event: Event, turn: Turn) -> Next[Turn]:
        """Ask the model what to do next."""
        match event:
            case Internal():
                return self._take_turn(turn)
            case Done(budgeted, "BeforeModel"):
                return keep(_STEERING, data=turn.but(budgeted=bool(budgeted)))
            case Done(messages, "Steering"):  # what the user has said meanwhile
                turn = turn.but(chain=turn.chain.add(*messages)) if messages else turn
                # An empty reply is left out of the chain.
                silent = turn.number and not (turn.results or messages)
                unanswered = silent or isinstance(turn.chain[-1], Assistant)
                prompt = self.reasoning_prompt or (self.nudge if unanswered else None)
                return self._request(turn, prompt, True)
            case Done(Reply() as said):
                return _heard(turn.replied(said), said)
            case Done(key="AfterModel") if turn.reply.message.calls and turn.reply.finish == "stop":
                return goto(self.calling_tools, internal("ask"))
            case Done(key="AfterModel"):
                turn = turn.cut_off(turn.open, "was cut off").closed()
                return goto(self.observing, *map(emit, turn.results), internal(), data=turn)
        return self._otherwise(event, turn)

    @state(to=["approving", "waiting"])
    def calling_tools(self, event: Event, turn: Turn) -> Next[Turn]:
        """Let the flows around this one rule on each call, then see whether it needs a person."""
        match event:
            case Internal("ask"):
                faults = filter(None, map(self._fault, turn.pending.values()))
                sound = turn.having(list(faults))
                asks = [consult(BeforeTool(call), key=id) for id, call in sound.pending.items()]
                return _record(turn, sound, *asks)
            case Done(None | ToolCall() as ruled, id):  # a guard may have changed its arguments
                turn = turn.changing(id, ruled.arguments) if ruled else turn
                call = turn.pending[id]
                in_doubt = turn.in_doubt(call.name)
                if not (self._tools[call.name].approval or in_doubt):
                    return _record(turn, turn.allowing(id))
                edited, limit = id in turn.edits, self.tool_timeout
                screen = task(
                    self.screen, call, in_doubt, edited, key=id, timeout=limit, idempotent=True
                )
                return keep(screen, data=turn)
            case Done(False, id):
                return _record(turn, turn.allowing(id))
            case Done(str(why), id):
                return _record(turn, turn.but(held=turn.held | {id: why}))
            case Done(ToolResult() as invalid):
                return _record(turn, turn.having([invalid]))
            case Failed(error, id):
                return _record(turn, turn.not_run({id: self._capped(str(error))}))
            case Internal() if len(turn.held) < len(turn.pending):
                return keep()
            case Internal() if turn.held:
                return goto(self.approving, state_timeout(self.approval_timeout), internal("ask"))
            case Internal():
                return goto(self.waiting, state_timeout(self.tool_timeout), internal())
        return self._otherwise(event, turn)

    @state(to=["calling_tools"])
    def approving(self, event: Event, turn: Turn) -> Next[Turn]:
        """Wait for people. No tool of this reply has started, and nor has their clock."""
        match event:
            case Internal("ask"):
                calls = tuple(turn.pending.values())
                asks = [
                    approval(c.name, self._shown(c), why=turn.held[c.id], key=c.id) for c in calls
                ]
                return keep(*asks, consult(Paused(calls)))
            case Done(Decision() as decision, id):
                return _record(turn, turn.decided(id, decision, self._shown(turn.pending[id])))
            case Timeout():
                late = turn.not_run(dict.fromkeys(turn.held, "nobody approved it in time."))
                return _record(turn, late, *map(cancel, turn.held))
            case Internal() if not turn.held:
                return keep(consult(Paused(), key="resumed"))
            case Internal() | Done(key="Paused"):
                return keep()
            case Done(key="resumed"):  # what was edited goes past the guards again
                return goto(self.calling_tools, internal("ask"))
        return self._otherwise(event, turn)

    @state(to=["observing"], runs=["flows"])
    def waiting(self, event: Event, turn: Turn) -> Next[Turn]:
        """Run the tools side by side. The timeout is for functions: a flow has its own limits."""
        match event:
            case Internal() if turn.allowed and (calls := self._next_calls(turn)):
                return self._start(turn, calls)
            case Internal() if turn.running:
                return keep()
            case Done(ToolResult() as result, id) if result.call_id == id:
                return _record(turn, turn.having([result]))
            case Done(result, id):  # of a flow
                text = represent(result.output if isinstance(result, Outcome) else result)
                return _record(turn, turn.having([ToolResult(id, self._capped(text))]))
            case Failed(OutcomeUnknown() | Crashed(error=OutcomeUnknown()), id):  # as by a restart
                return _record(turn, turn.cut_off([id], "was cut off", self._safe))
            case Failed(error, id):
                return _record(turn, turn.having([self._failure(id, error)]))
            case Timeout():
                late = [id for id, call in turn.open.items() if call.name not in self.flows]
                after = turn.cut_off(late, "timed out", self._safe)
                return _record(turn, after, *map(cancel, late))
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
                return _heard(turn.but(observation=said.message.text), said)
            case Internal() | Done(key="AfterModel"):
                answer = self.stop_condition(turn)
            case _:
                return self._otherwise(event, turn)
        if answer is None:
            return goto(self.reasoning, internal())
        if not isinstance(answer, str):
            raise TypeError(f"a stop condition returns the answer's text or None, not {answer!r}")
        if self.formatter:
            asked = turn.chain.note(self.output_prompt)
            return goto(self.formatting, delegate(self.formatter, asked))
        # Postponed calls come back before a zero timeout does, so each gets its reply first.
        return goto(self.done, state_timeout(0), data=turn.but(answer=answer))

    @state(to=["done"], runs=["formatter"])
    def formatting(self, event: Event, turn: Turn) -> Next[Turn]:
        """Ask for the output's type only now: on many servers a schema rules tool calls out."""
        match event:
            case Done(Outcome(output, chain)):
                turn = turn.but(chain=chain, answer=output)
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
        turn = turn.cut_off(turn.open, "was cancelled", self._safe).closed()
        return Outcome(None, turn.chain, turn.usage)

    def context_types(self) -> Iterable[Any]:
        return [hint for tool in self._tools.values() for hint in tool.context_types]

    async def ask_model(self, chain: Chain, with_tools: bool) -> Reply:
        assert isinstance(self.model, Model)
        tools = list(self._tools.values()) if with_tools else []
        return await self.model.complete(chain, tools, on_text=self.progress)

    async def screen(
        self, call: ToolCall, in_doubt: tuple[str, ...], approved: bool
    ) -> str | bool | ToolResult:
        """Why a person must approve a call, or False; or its result, if it is not valid."""
        tool = self._tools[call.name]
        try:
            tool.validate(call.arguments)
        except Exception as error:
            invalid = self._failure(call.id, error)
            return f"the edit is not valid: {invalid.text}" if approved else invalid
        if approved:
            return False
        why = await tool.why_ask(call.arguments, context=self.context, in_doubt=in_doubt)
        return False if why is None else why

    async def run_tool(self, call: ToolCall) -> ToolResult:
        tool = self._tools[call.name]
        try:
            text = await tool.run(call.arguments, context=self.context, key=self.idempotency_key)
        except (Exception, SystemExit) as error:
            logging.getLogger("clickpen").info("the tool %s failed", tool.name, exc_info=True)
            if isinstance(error, OutcomeUnknown):
                raise
            return self._failure(call.id, error)
        return ToolResult(call.id, self._capped(text))

    def _take_turn(self, turn: Turn) -> Next[Turn]:
        limit = self.max_turns or (None if turn.budgeted else DEFAULT_TURNS)
        if limit and turn.number >= limit:
            why = f"no answer within the limit of {limit} turn{'s' * (limit != 1)}"
            return fail(TurnLimit(why, turn.chain, turn.usage))
        return keep(_BEFORE_MODEL)

    def _request(self, turn: Turn, prompt: str | None, with_tools: bool) -> Next[Turn]:
        chain = turn.chain.note(prompt) if prompt else turn.chain
        ask = task(self.ask_model, chain, with_tools, retry=self.retry, idempotent=True)
        return keep(ask, data=turn.but(chain=chain))

    def _otherwise(self, event: Event, turn: Turn) -> Next[Turn]:
        """What every state before `done` does with the events that it has no case for."""
        match event:
            case Call(AfterModel(usage) as request):  # from a flow inside this one
                return keep(reply(request, None), data=turn.but(usage=turn.usage + usage))
            case Call():
                return keep(postpone())
            case Done(key="refusal"):
                return fail(ModelRefused(f"the model refused. {turn.reply.message.text}".strip()))
            case Failed(error):
                return fail(error)
        return None

    def _fault(self, call: ToolCall) -> ToolResult | None:
        """The result of a call that cannot even be ruled on."""
        try:
            _ = self._tools[call.name], call.args
        except KeyError:
            names = ", ".join(self._tools) or "none"
            why = f"There is no tool called {call.name!r}. The tools are: {names}."
        except ValueError as error:
            why = f"{call.name} did not run. arguments: Invalid JSON: {error}"
        else:
            return None
        return ToolResult(call.id, self._capped(why), error=True)

    def _shown(self, call: ToolCall) -> dict[str, Any]:
        return self._tools[call.name].shown(call.args)

    def _next_calls(self, turn: Turn) -> list[ToolCall]:
        """Flows have places of their own, so that no function's time runs out behind one."""
        busy, calls = [0, 0], []
        for call in (*turn.running, *turn.allowed):
            busy[kind := call.name in self.flows] += 1
            calls += [call] * (busy[kind] <= self.max_parallel)
        return calls[len(turn.running) :]

    def _start(self, turn: Turn, calls: list[ToolCall]) -> Next[Turn]:
        actions: list[Action] = []
        for call in calls:
            tool = self._tools[call.name]
            if isinstance(tool, FlowTool):
                try:
                    begin = spawn(tool.flow, tool.input(call.arguments), key=call.id)
                except ValueError as error:
                    return _record(turn, turn.having([self._failure(call.id, error)]))
            else:
                begin = task(self.run_tool, call, key=call.id, idempotent=tool.idempotent)
            actions += emit(call), begin
        return keep(*actions, data=turn.starting(calls))

    def _failure(self, id: str, error: BaseException) -> ToolResult:
        error = error.error if isinstance(error, Crashed) else error
        text = str(error) if isinstance(error, Raised) else f"{type(error).__name__}: {error}"
        return ToolResult(id, self._capped(text), error=True)

    def _capped(self, text: str) -> str:
        if len(text) <= self.max_result:
            return text
        return f"{text[: self.max_result]}\n[cut off: {len(text):,} characters in all]"

    @property
    def _safe(self) -> list[str]:
        return [name for name, tool in self._tools.items() if tool.idempotent]


def _heard(turn: Turn, said: Reply) -> Next[Turn]:
    """Take in a reply, and tell the flows around this one what it cost."""
    counts = {"usage": turn.usage + said.usage, "number": turn.number + 1}
    told = AfterModel(said.usage)
    if said.finish == "refusal":
        return keep(consult(told, key="refusal"), data=turn.but(reply=said, **counts))
    return keep(consult(told), data=turn.but(chain=turn.chain.after(said), **counts))


def _record(turn: Turn, after: Turn, *actions: Action) -> Next[Turn]:
    """Go on to `after`, publish its new results, and have the state see to what can now be done."""
    ruled = not after.pending or after.pending.keys() <= after.held.keys() | after.edits.keys()
    then = [internal()] if ruled and (after.allowed or not after.running) else []
    return keep(*map(emit, after.results[len(turn.results) :]), *actions, *then, data=after)
