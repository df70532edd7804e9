"""`ToolLoop`: the base of agents that call tools. It runs the calls of each reply.

However a run ends, each tool call gets exactly one result, so the chain stays sendable. No tool of
a reply starts until every call of that reply has been allowed or refused.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, field, replace
from datetime import timedelta
from typing import Any, ClassVar, Generic

from typing_extensions import TypeVar

from clickpen.core.actions import (
    approval,
    cancel,
    consult,
    emit,
    internal,
    reply,
    spawn,
    state_timeout,
    task,
    timeout,
)
from clickpen.core.approvals import Decision
from clickpen.core.current_step import emit_first
from clickpen.core.errors import Crashed, OutcomeUnknown
from clickpen.core.events import Call, Done, Event, Failed, Internal, Timeout
from clickpen.core.machine import AnyMachine
from clickpen.core.moves import Next, goto, keep
from clickpen.core.orders import Action
from clickpen.core.states import state
from clickpen.flows.flow_tool import FlowTool
from clickpen.flows.model_loop import ModelLoop
from clickpen.flows.protocol import (
    AfterModel,
    BeforeModel,
    BeforeTool,
    GetAnswer,
    Outcome,
    Paused,
    Steering,
    TurnLimit,
    builtin_task,
    task_kind,
)
from clickpen.flows.toolset import ResultWithMemory, error_result
from clickpen.flows.turn import Turn
from clickpen.injection import MemoryScope
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import ToolCall, ToolResult
from clickpen.llm.output import represent
from clickpen.llm.tools import Tool

T = TypeVar("T", covariant=True, default=str)

_BEFORE_TOOL = BeforeTool(ToolCall("", ""))
_CHECK_CALLS = internal("ask")


class ToolLoop(ModelLoop[T], Generic[T]):
    """The base of `ReAct` and of your own agents, with guards, approvals and timeouts for tools.

    A subclass defines `init`, and the state `observing`. docs/react.md has an example.
    """

    accepts: ClassVar[Any] = GetAnswer
    intercepts: ClassVar[Any] = GetAnswer
    answers: ClassVar[Any] = AfterModel
    events: ClassVar[Any] = BeforeModel | AfterModel | BeforeTool | Paused | Steering
    raises: ClassVar[Any] = TurnLimit | ModelError | UnsendableChain

    # `model`, `tools`, the prompts and the hooks are fields of ModelLoop.
    _: KW_ONLY
    max_parallel: int = 8
    tool_timeout: float | timedelta | None = 60
    approval_timeout: float | timedelta | None = None
    flows: dict[str, AnyMachine] = field(init=False, repr=False)
    _tools: dict[str, Tool] = field(init=False, repr=False)
    _tool_timer: Action = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not self.max_parallel >= 1:
            raise ValueError(f"max_parallel is at least 1, not {self.max_parallel}")
        state_timeout(self.approval_timeout)  # This rejects a bad duration before any run starts.
        super().__post_init__()
        toolset, timer = self._toolset, state_timeout(self.tool_timeout)
        vars(self).update(flows=toolset.flows, _tools=toolset.runnable, _tool_timer=timer)

    def call_tools(self, turn: Turn) -> Next[Turn]:
        """Run the calls of `turn.reply`, if there are any, and then go to `observing`.

        The calls of a reply that was cut off get an error as their result, and do not run. The
        calling state declares `to=["calling_tools", "observing"]`.
        """
        if turn.reply.message.calls and turn.reply.finish == "stop":
            return goto(self.calling_tools, _CHECK_CALLS, data=turn)
        turn = turn.cut_off(turn.open, "was cut off").closed()
        return goto(self.observing, *map(emit, turn.results), internal(), data=turn)

    def end_with(self, answer: object, turn: Turn) -> Next[Turn]:
        """Go to `done`, and end the run with this answer as its output."""
        # Postponed calls are retried before a zero timeout fires, so they all get their replies.
        return goto(self.done, state_timeout(0), data=turn.but(answer=answer))

    @state(to=["calling_tools", "observing"])
    def reasoning(self, event: Event, turn: Turn) -> Next[Turn]:
        """Ask the model what to do next. Enter this state with `next_turn`, or `internal()`."""
        return self.query_model(event, turn, self.reasoning_prompt, then=self.call_tools)

    @state(to=["approving", "waiting"])
    def calling_tools(self, event: Event, turn: Turn) -> Next[Turn]:
        """Ask the enclosing guards about each call, then check whether it needs approval."""
        actions: list[Action] = []
        match event:
            case Internal("ask"):
                reject, offered = self._toolset.reject, turn.request_state.offered
                after = turn.having([r for c in turn.pending.values() if (r := reject(c, offered))])
                free = []
                for id, call in after.pending.items():
                    if not self._skips(_BEFORE_TOOL):
                        actions.append(consult(BeforeTool(call), key=id))
                    elif screening := self._screening(after, id):
                        actions.append(screening)
                    else:
                        free.append(id)
                after = after._allowing_all(free)
            case Done(None | ToolCall() as guarded, id):  # A guard may have changed the arguments.
                after = turn.changing(id, guarded.arguments) if guarded else turn
                if screening := self._screening(after, id):
                    return keep(screening, data=after)
                after = after.allowing(id)
            case Done(False, id):  # This case and the next two are results of `screen`.
                after = turn.allowing(id)
            case Done(str(why), id):
                after = turn.but(held=turn.held | {id: why})
            case Done(ToolResult() as invalid):
                after = turn.having([invalid])
            case Failed(error, id):
                after = turn.not_run({id: self._toolset.truncate(str(error))})
            case Internal():
                return self._leave_calling_tools(turn, [])
            case _:
                return self.otherwise(event, turn)
        actions = [*_new_results(turn, after), *actions]
        if self._direct:
            return self._leave_calling_tools(after, actions)
        if all(id in after.held or id in after.edits for id in after.pending):
            actions.append(internal())  # Every call has been checked once, so try to move on.
        return keep(*actions, data=after)

    @state(to=["calling_tools"])
    def approving(self, event: Event, turn: Turn) -> Next[Turn]:
        """Wait for people's decisions. No tool has started, and `tool_timeout` is not running."""
        match event:
            case Internal("ask"):
                calls = tuple(turn.pending.values())
                requests = [
                    approval(call.name, self._shown(call), why=turn.held[call.id], key=call.id)
                    for call in calls
                ]
                return keep(*requests, consult(Paused(calls)))
            case Done(Decision() as decision, id):
                after = turn.decided(id, decision, self._shown(turn.pending[id]))
                return keep(*_new_results(turn, after), internal(), data=after)
            case Timeout():
                after = turn.not_run(dict.fromkeys(turn.held, "nobody approved it in time."))
                cancels = map(cancel, turn.held)
                return keep(*_new_results(turn, after), *cancels, internal(), data=after)
            case Internal() if not turn.held:
                return keep(consult(Paused(), key="resumed"))
            case Internal() | Done(key="Paused"):
                return keep()
            case Done(key="resumed"):  # Edited calls must pass the guards again.
                return goto(self.calling_tools, internal("ask"))
        return self.otherwise(event, turn)

    @state(to=["observing"], runs=["flows"])
    def waiting(self, event: Event, turn: Turn) -> Next[Turn]:
        """Run the tools concurrently. The timeout is for functions: a flow has its own limits."""
        idempotent = self._toolset.idempotent
        match event:
            case Done(ToolResult() as result, id) if result.call_id == id:
                if isinstance(result, ResultWithMemory):
                    turn = turn.but(chain=turn.chain.with_memory(*result.memory))
                    result = result.without_memory()
                return self._calls_ended(turn, turn.having([result]))
            case Internal():
                return self._start_or_finish(turn, [])
            case Done(outcome, id):
                text = represent(outcome.output if isinstance(outcome, Outcome) else outcome)
                return self._call_ended(turn, ToolResult(id, text, status="done"), outcome)
            case Failed(OutcomeUnknown() | Crashed(error=OutcomeUnknown()), id, partial):
                turn = self._with_flow_memory(turn, id, partial)
                return self._calls_ended(turn, turn.cut_off([id], "was cut off", idempotent))
            case Failed(error, id, partial):
                return self._call_ended(turn, error_result(id, error), partial)
            case Timeout(content, _, name):
                late = [id for id, call in turn.open.items() if call.name not in self.flows]
                if name == _timer_name(content):  # This timer is one call's own.
                    late = [content]
                after = turn.cut_off(late, "timed out", idempotent)
                return self._calls_ended(turn, after, *map(cancel, late))
        return self.otherwise(event, turn)

    @state(to=["reasoning", "done"])
    def observing(self, event: Event, turn: Turn) -> Next[Turn]:
        """Override this state. It gets `Internal()` once each call has its result in the chain."""
        raise NotImplementedError(
            f"{type(self).__name__} must define the state `observing`, which goes back to "
            "`reasoning` or returns self.end_with(answer, turn)"
        )

    @state
    def done(self, event: Event, turn: Turn) -> Next[Turn]:
        """Reply to the postponed `GetAnswer` calls, then stop."""
        match event:
            case Call(GetAnswer() as request):
                return keep(reply(request, turn.answer))
            case Timeout():
                return self.stop(Outcome(turn.answer, turn.chain, turn.usage))
        return None

    def settle(self, state: str, turn: Turn, inner: Any) -> Outcome[None]:
        turn = turn.cut_off(turn.open, "was cancelled", self._toolset.idempotent).closed()
        return Outcome(None, turn.chain, turn.usage)

    @task_kind("screen")
    async def screen(
        self,
        call: ToolCall,
        in_doubt: tuple[str, ...],
        approved: bool,
        memory: tuple[Any, ...] = (),
    ) -> str | bool | ToolResult:
        """Return why the call needs approval, False if it needs none, or an error if it is invalid.

        `in_doubt` has the arguments of this tool's earlier calls whose outcome is unknown.
        `approved` is True if a person has edited and approved the call.
        """
        tool = self._tools[call.name]
        try:
            tool.validate(call.arguments)
        except Exception as error:
            invalid = replace(error_result(call.id, error), status="not_run")
            invalid = await self._toolset.review(call, invalid, self.context, memory)
            return f"the edit is not valid: {invalid.text}" if approved else invalid
        if approved:
            return False
        with MemoryScope(memory):
            why = await tool.why_ask(call.arguments, context=self.context, in_doubt=in_doubt)
        return False if why is None else why

    @task_kind("tool")
    async def run_tool(self, call: ToolCall, memory: tuple[Any, ...] = ()) -> ToolResult:
        """Run one function. Its exception, other than `OutcomeUnknown`, becomes the result."""
        return await self._toolset.run(call, self.context, self.idempotency_key, memory)

    @builtin_task
    async def review_result(
        self, call: ToolCall, result: ToolResult, memory: tuple[Any, ...] = ()
    ) -> ToolResult:
        """Pass a result that did not come from `run_tool`, such as a flow's, through the hooks."""
        return await self._toolset.review(call, result, self.context, memory)

    def _memory_argument(self, turn: Turn) -> tuple[Any, ...]:
        """Return the last argument of a task. It has none in an agent that uses no memory."""
        return (turn.chain.memory,) if self._toolset.memory_types else ()

    def _screening(self, turn: Turn, id: str) -> Action | None:
        """Return the task that screens a pending call, unless the call cannot need approval."""
        call = turn.pending[id]
        in_doubt = turn.in_doubt(call.name)
        if not (self._tools[call.name].approval or in_doubt):
            return None
        args: tuple[Any, ...] = call, in_doubt, id in turn.edits, *self._memory_argument(turn)
        return task(self.screen, *args, key=id, timeout=self.tool_timeout, idempotent=True)

    def _shown(self, call: ToolCall) -> dict[str, Any]:
        return self._tools[call.name].shown(call.args)

    def _leave_calling_tools(self, turn: Turn, actions: list[Action]) -> Next[Turn]:
        if len(turn.held) < len(turn.pending):  # Some call is still being checked.
            return keep(*actions, data=turn)
        actions = actions and emit_first(actions)
        if turn.held:
            deadline = state_timeout(self.approval_timeout)
            return goto(self.approving, *actions, deadline, internal("ask"), data=turn)
        if not self._toolset.times_each(turn.reply.message.calls):
            actions.append(self._tool_timer)
        if self._direct:
            turn = self._start_calls(turn, actions)
        if not (self._direct and turn.running):
            actions.append(internal())
        return goto(self.waiting, *actions, data=turn)

    def _start_or_finish(self, turn: Turn, actions: list[Action]) -> Next[Turn]:
        turn = self._start_calls(turn, actions) if turn.allowed else turn
        if turn.running:
            return keep(*actions, data=turn)
        return goto(self.observing, *emit_first(actions), internal(), data=turn.closed())

    def _start_calls(self, turn: Turn, actions: list[Action]) -> Turn:
        """Add the actions that start each call that can start, and return the turn after that."""
        toolset, starts = self._toolset, list[Action]()
        calls = toolset.startable(turn.running, turn.allowed, turn.chain, self.max_parallel)
        own_timers, memory = (
            toolset.times_each(turn.reply.message.calls),
            self._memory_argument(turn),
        )
        for call in calls:
            tool = self._tools[call.name]
            if isinstance(tool, FlowTool):
                try:
                    start = spawn(tool.flow, self._flow_input(tool, call, turn.chain), key=call.id)
                except ValueError as error:
                    after = turn.having([toolset.finished(error_result(call.id, error))])
                    actions += _new_results(turn, after)
                    return self._start_calls(after, actions)
            else:
                start = task(self.run_tool, call, *memory, key=call.id, idempotent=tool.idempotent)
                if own_timers:
                    limit = tool._timeout or self.tool_timeout
                    starts.append(timeout(_timer_name(call.id), limit, call.id))
            starts += emit(call), start
        actions += starts
        return turn.starting(calls)

    def _flow_input(self, tool: FlowTool, call: ToolCall, chain: Chain) -> Any:
        input, shared = tool.input(call.arguments), self._toolset.shared_memory(call.name, chain)
        if shared and isinstance(input, Chain):
            return input.with_memory(*map(chain.memory_of, shared))
        return input

    def _with_flow_memory(self, turn: Turn, id: str, outcome: object) -> Turn:
        """Take back the memories that a flow shared, from its full or partial outcome."""
        name = next((call.name for call in turn.running if call.id == id), "")
        if not (isinstance(outcome, Outcome) and outcome.chain.memory and name in self.flows):
            return turn
        shared = self._toolset.shared_memory(name, turn.chain)
        values = [value for value in outcome.chain.memory if type(value) in shared]
        return turn.but(chain=turn.chain.with_memory(*values))

    def _call_ended(self, turn: Turn, result: ToolResult, outcome: object) -> Next[Turn]:
        """End a call whose result has not passed the hooks: a flow's, or a failed task's."""
        id, turn = result.call_id, self._with_flow_memory(turn, result.call_id, outcome)
        if not self._toolset.hooks:
            return self._calls_ended(turn, turn.having([self._toolset.finished(result)]))
        args: tuple[Any, ...] = turn.open[id], result, *self._memory_argument(turn)
        return keep(task(self.review_result, *args, key=id, idempotent=True), data=turn)

    def _calls_ended(self, before: Turn, after: Turn, *more: Action) -> Next[Turn]:
        actions = [*_new_results(before, after), *more]
        if self._toolset.times_each(after.reply.message.calls):
            ended = after.results[len(before.results) :]
            actions += [timeout(_timer_name(result.call_id), None) for result in ended]
        if after.running and not after.allowed:  # There is nothing to do until another call ends.
            return keep(*actions, data=after)
        if self._direct:
            return self._start_or_finish(after, actions)
        return keep(*actions, internal(), data=after)


def _timer_name(id: object) -> str:
    return f"the call {id}"


def _new_results(before: Turn, after: Turn) -> Iterable[Action]:
    return map(emit, after.results[len(before.results) :])
