"""`ToolLoop`: the base of agents that call tools. It runs the calls of each reply.

However a run ends, each tool call gets exactly one result, so the chain stays sendable. No tool of
a reply starts until every call of that reply has been checked. Unless `start_early` is set, it also
waits until people have decided or answered all of them.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, field, replace
from datetime import timedelta
from typing import Any, ClassVar, Generic, TypeAlias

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
from clickpen.core.current_step import current_step, emit_first, enclosing_flows, is_heard
from clickpen.core.errors import Crashed, OutcomeUnknown
from clickpen.core.events import Call, Done, Event, Failed, Internal, Timeout
from clickpen.core.machine import AnyMachine
from clickpen.core.moves import Next, goto, keep
from clickpen.core.orders import Action, AskQuestion, Scope
from clickpen.core.questions import Question, UserAnswer, checked_answer
from clickpen.core.states import state
from clickpen.flows.flow_tool import FlowTool
from clickpen.flows.model_loop import ModelLoop
from clickpen.flows.protocol import (
    AfterModel,
    BeforeAnswer,
    BeforeModel,
    BeforeTool,
    GetAnswer,
    Handoff,
    Outcome,
    Paused,
    Steering,
    TurnLimit,
    builtin_task,
    task_kind,
)
from clickpen.flows.question_tools import DIALOGUE, ToolDialogue, ToolQuestion
from clickpen.flows.toolset import DetailedResult, error_result
from clickpen.flows.turn import Turn
from clickpen.injection import MemoryScope
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import ToolCall, ToolResult, User
from clickpen.llm.output import represent
from clickpen.llm.tools import Tool

T = TypeVar("T", covariant=True, default=str)

INVALID_EDIT = "the edit is not valid: "  # begins the `why` of the approval that is asked again
_BEFORE_TOOL = BeforeTool(ToolCall("", ""))
_CHECK_CALLS = internal("ask")
_PAUSE_KEY = "a running call asks"
_Continuation: TypeAlias = Callable[[Turn, list[Action]], Next[Turn]]


class ToolLoop(ModelLoop[T], Generic[T]):
    """The base of `ReAct` and of your own agents, with guards, approvals and timeouts for tools.

    A subclass defines `init`, and the state `observing`. docs/react.md has an example.
    """

    accepts: ClassVar[Any] = GetAnswer
    intercepts: ClassVar[Any] = GetAnswer
    answers: ClassVar[Any] = AfterModel
    events: ClassVar[Any] = (
        BeforeModel | AfterModel | BeforeTool | Paused | Steering | BeforeAnswer | Handoff
    )
    raises: ClassVar[Any] = TurnLimit | ModelError | UnsendableChain
    _starts_flows_in: ClassVar[tuple[str, ...]] = "calling_tools", "approving"  # for `start_early`

    # `model`, `tools`, the prompts and the hooks are fields of ModelLoop.
    _: KW_ONLY
    max_parallel: int = 8
    tool_timeout: float | timedelta | None = 60
    approval_timeout: float | timedelta | None = None
    start_early: bool = False
    flows: dict[str, AnyMachine] = field(init=False, repr=False)
    _tools: Mapping[str, Tool] = field(init=False, repr=False)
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
        if move := self._call_event(event, turn, self._go_on_early):
            return move
        actions: list[Action] = []
        match event:
            case Internal("ask"):
                after = self._check_calls(turn, actions)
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
        """Wait for people's decisions and answers. The waiting calls' timeouts are not running."""
        if move := self._call_event(event, turn, self._go_on_early):
            return move
        match event:
            case Internal("ask"):
                calls = tuple(turn.pending.values())
                requests = [action for call in calls for action in self._ask_person(call, turn)]
                return keep(*requests, consult(Paused((*calls, *_asking(turn)))))
            case Done(Decision() as decision, id):
                after = turn.decided(id, decision, self._shown(turn.pending[id]))
                return keep(*_new_results(turn, after), internal(), data=after)
            case Timeout(name=None):
                questions = self._toolset_in(turn).questions
                late = [id for id in turn.held if turn.pending[id].name not in questions]
                after = turn.not_run(dict.fromkeys(late, "nobody approved it in time."))
                return keep(*_new_results(turn, after), *map(cancel, late), internal(), data=after)
            case Internal() if not turn.held:
                return keep(consult(Paused(_asking(turn)), key="resumed"))
            case Internal() if self.start_early:
                return self._go_on_early(turn, [])
            case Internal() | Done(key="Paused"):
                return keep()
            case Done(key="resumed"):  # Edited calls must pass the guards again.
                return goto(self.calling_tools, internal("ask"))
            case Done(key=id) | Failed(key=id) | Timeout(content=id) if id in turn.held:
                return self._question_event(event, turn, turn.pending[id])
        return self.otherwise(event, turn)

    @state(to=["observing", "calling_tools"], runs=["flows"])
    def waiting(self, event: Event, turn: Turn) -> Next[Turn]:
        """Run the tools concurrently. The timeout is for functions: a flow has its own limits."""
        if move := self._call_event(event, turn, self._go_on):
            return move
        match event:
            case Internal():
                return self._start_or_finish(turn, [])
            case Timeout():
                late = [id for id, call in turn.open.items() if call.name not in self.flows]
                after = self._cut_off(turn, late, "timed out")
                return self._go_on(after, [*_new_results(turn, after), *map(cancel, late)])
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
        tool = self._toolset.with_client_tools(memory).runnable[call.name]
        try:
            tool.validate(call.arguments)
        except Exception as error:
            invalid = replace(error_result(call.id, error), status="not_run")
            invalid = await self._toolset.review(call, invalid, self.context, memory)
            return INVALID_EDIT + invalid.text if approved else invalid
        if approved or tool._answer:
            return "" if tool._answer else False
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

    @builtin_task
    async def read_answer(
        self, call: ToolCall, answer: User, memory: tuple[Any, ...] = ()
    ) -> ToolResult | str:
        """Return the user's answer to a question as its call's result, or why it is not valid."""
        tools = self._toolset.with_client_tools(memory).runnable
        if call.name not in tools:  # A deploy has removed it.
            return await self.run_tool(call, memory)
        try:
            text = tools[call.name]._answer.read(answer.text)
        except ValueError as error:
            return str(error)
        result = ToolResult(call.id, text, False, answer.attachments, "done")
        return await self._toolset.review(call, result, self.context, memory)

    @builtin_task
    async def resume_tool(
        self, call: ToolCall, state: str, answer: UserAnswer | None, memory: tuple[Any, ...] = ()
    ) -> ToolResult:
        """Run a tool again, with the answer to the question that it has asked."""
        token = DIALOGUE.set(ToolDialogue(call.id, state, answer))
        try:
            return await self.run_tool(call, *([memory] if memory else []))
        finally:
            DIALOGUE.reset(token)

    def _missing_tools(self, turn: Turn) -> dict[str, str]:
        """Return the tool's name by call id, for each stored call whose tool this code lacks."""
        calls = *turn.pending.values(), *turn.allowed, *turn.running
        tools = self._toolset_in(turn).runnable
        return {call.id: call.name for call in calls if call.name not in tools}

    def _check_calls(self, turn: Turn, actions: list[Action]) -> Turn:
        """Add the actions that check each pending call, and allow the calls that need none."""
        toolset, free = self._toolset_in(turn), []
        if guards := _guard_names():
            if turn.allowed and _has_new_guard(turn):
                turn = turn._checking_again()
            turn = turn._noting(guards=guards)
        offered = turn.request_state.offered
        turn = turn.having([r for c in turn.pending.values() if (r := toolset.reject(c, offered))])
        if toolset.handoffs:
            extra = toolset.extra_handoffs(turn.pending.values())
            turn = turn.not_run(dict.fromkeys(extra, "a reply can hand off only once."))
        for id, call in turn.pending.items():
            if not self._skips(_BEFORE_TOOL):
                actions.append(consult(BeforeTool(call), key=id))
            elif screening := self._screening(turn, id):
                actions.append(screening)
            else:
                free.append(id)
        return turn._allowing_all(free)

    def _ask_person(self, call: ToolCall, turn: Turn) -> list[Action]:
        """Return the actions that ask for a call's approval, or put its question."""
        if call.name not in (toolset := self._toolset_in(turn)).questions:
            return [approval(call.name, self._shown(call), why=turn.held[call.id], key=call.id)]
        if (step := current_step()).blueprint.enforcer:
            candidate = step.blueprint.enforcer.candidate(step, call, toolset.runnable[call.name])
            step.blueprint.enforcer.start(step, step.flow, candidate, turn.chain)
        return [emit(call), *self._put_question(call, turn, "")]

    def _put_question(self, call: ToolCall, turn: Turn, why: str) -> list[Action]:
        toolset = self._toolset_in(turn)
        tool, arguments = toolset.runnable[call.name], call.args
        if call.name in toolset.of_client:
            arguments = {"question": f"{call.name} {call.arguments}"}
        schema = tool._answer.schema
        if "choices" in arguments:
            schema = schema | {"enum": list(dict.fromkeys(arguments["choices"]))}
        ask = AskQuestion(call.name, arguments["question"], schema, why, call.id, "state")
        return [ask, timeout(_timer_name(call.id), tool._timeout, call.id)]

    def _question_event(self, event: Event, turn: Turn, call: ToolCall) -> Next[Turn]:
        """Take an answer past the guards, its type and the hooks, to the call's result."""
        stop_timer, memory = timeout(_timer_name(call.id), None), self._memory_argument(turn)
        match event:
            case Done(UserAnswer(declined=True)):
                result = ToolResult(call.id, "The user declined to answer.", True)
            case Done(UserAnswer(value, attachments=files)):
                if is_heard(poll := BeforeAnswer(User(_answer_text(value), files))):
                    return keep(stop_timer, consult(poll, key=call.id))
                return self._question_event(Done(poll.message), turn, call)
            case Done(User() as message):
                args: tuple[Any, ...] = call, message, *memory
                return keep(stop_timer, task(self.read_answer, *args, key=call.id, idempotent=True))
            case Done(str(problem)):
                return keep(*self._put_question(call, turn, problem))
            case Done(ToolResult() as result):
                pass
            case Failed(error):
                result = self._toolset.finished(error_result(call.id, error))
            case _:
                result = ToolResult(call.id, "The user did not answer in time.", True)
        after = _ended(turn, result)
        ends = *_new_results(turn, after), stop_timer, cancel(call.id)
        return keep(*ends, internal(), data=after)

    def _ask_for_tool(self, call: ToolCall, asked: ToolQuestion, why: str) -> list[Action]:
        """Put a running call's question. Its deadline takes the place of the call's timeout."""
        ask = AskQuestion(call.name, asked.text, asked.schema, why, call.id, self._call_scope)
        return [ask, timeout(_timer_name(call.id), asked.timeout, call.id)]

    def _tool_question_event(
        self, event: Event, turn: Turn, call: ToolCall, asked: ToolQuestion
    ) -> Next[Turn]:
        """Take the answer to a running call's question past the guards, and back to its tool."""
        answer: UserAnswer | None = None
        timer = _timer_name(call.id)
        match event:
            case Done(UserAnswer(value, declined=declined)):
                poll = BeforeAnswer(User(_answer_text(value)))
                if not declined and is_heard(poll):
                    check = consult(poll, key=call.id, scope=self._call_scope)
                    return keep(timeout(timer, None), check)
                answer = UserAnswer(value, declined=declined)
            case Done(User(text)):
                question = Question("", call.name, asked.text, asked.schema, "", call.id, (), 0)
                try:
                    answer = UserAnswer(checked_answer(question, text))
                except ValueError as error:  # A guard has changed it.
                    return keep(*self._ask_for_tool(call, asked, str(error)))
        turn = turn._noting(asking=tuple(q for q in turn.request_state.asking if q is not asked))
        args: tuple[Any, ...] = call, asked.state, answer, *self._memory_argument(turn)
        tool, scope = self._tools[call.name], self._call_scope
        return keep(
            cancel(call.id),
            timeout(timer, tool._timeout or self.tool_timeout, call.id),
            _report_pause(turn),
            task(self.resume_tool, *args, key=call.id, idempotent=tool.idempotent, scope=scope),
            data=turn,
        )

    @property
    def _call_scope(self) -> Scope:
        return "machine" if self.start_early else "state"

    def _memory_argument(self, turn: Turn) -> tuple[Any, ...]:
        """Return the last argument of a task. It has none in an agent that uses no memory."""
        toolset = self._toolset_in(turn)
        return (turn.chain.memory,) if toolset.memory_types or toolset.of_client else ()

    def _screening(self, turn: Turn, id: str) -> Action | None:
        """Return the task that screens a pending call, unless the call cannot need approval."""
        call = turn.pending[id]
        in_doubt, toolset = turn.in_doubt(call.name), self._toolset_in(turn)
        may_ask = toolset.runnable[call.name].approval or in_doubt or call.name in toolset.questions
        if not (may_ask or id in turn.edits):  # A rule may have asked for the edited approval.
            return None
        if call in turn.request_state.cleared:  # No new guard has changed it.
            return None
        args: tuple[Any, ...] = call, in_doubt, id in turn.edits, *self._memory_argument(turn)
        return task(self.screen, *args, key=id, timeout=self.tool_timeout, idempotent=True)

    def _shown(self, call: ToolCall) -> dict[str, Any]:
        return self._tools[call.name].shown(call.args)

    def _leave_calling_tools(self, turn: Turn, actions: list[Action]) -> Next[Turn]:
        if len(turn.held) < len(turn.pending):  # Some call is still being checked.
            return keep(*actions, data=turn)
        if not turn.held and turn.allowed and _has_new_guard(turn):
            return keep(*actions, _CHECK_CALLS, data=turn)
        if (step := current_step()).blueprint.enforcer:
            cleared = step.blueprint.enforcer.clear(step, turn, self._toolset_in(turn).runnable)
            if not isinstance(cleared, Turn):  # The guardrail that is told will drop this flow.
                return keep(*actions, consult(cleared), data=turn)
            turn, actions = cleared, [*actions, *_new_results(turn, cleared)]
        actions = actions and emit_first(actions)
        if turn.held:
            actions += state_timeout(self.approval_timeout), internal("ask")
            if self.start_early:
                actions.append(internal())
            return goto(self.approving, *actions, data=turn)
        if not self._times_each(turn):
            actions.append(self._tool_timer)
        if self._direct:
            turn = self._start_calls(turn, actions)
        if not (self._direct and turn.running):
            actions.append(internal())
        return goto(self.waiting, *actions, data=turn)

    def _start_or_finish(self, turn: Turn, actions: list[Action]) -> Next[Turn]:
        if turn.allowed and not _has_new_guard(turn):
            turn = self._start_calls(turn, actions)
        if turn.running:
            return keep(*actions, data=turn)
        if turn.allowed:  # A rule or a new guard has a say on these calls, which were queued.
            return goto(self.calling_tools, *emit_first(actions), _CHECK_CALLS, data=turn)
        turn, toolset = turn.closed(), self._toolset
        if (step := current_step()).blueprint.enforcer:
            step.blueprint.enforcer.end_reply(step)
        to = toolset.handoffs and toolset.handoff_in(turn.reply.message.calls, turn.results)
        if to and is_heard(handoff := Handoff(to)):
            return keep(*actions, consult(handoff), data=turn)
        return goto(self.observing, *emit_first(actions), internal(), data=turn)

    def _times_each(self, turn: Turn) -> bool:
        return self.start_early or self._toolset.times_each(turn.reply.message.calls)

    def _start_calls(self, turn: Turn, actions: list[Action]) -> Turn:
        """Add the actions that start each call that can start, and return the turn after that."""
        toolset, step, started = self._toolset, current_step(), list[ToolCall]()
        calls = toolset.startable(turn.running, turn.allowed, turn.chain, self.max_parallel)
        if turn.pending:
            unordered = toolset.unordered(turn.reply.message.calls, turn.pending)
            calls = [call for call in calls if call.id in unordered]
        enforcer, own_timers = step.blueprint.enforcer, self._times_each(turn)
        for call in calls:
            tool = self._tools[call.name]
            try:
                start = self._start_action(tool, call, turn)
            except ValueError as error:  # The input of a flow is not valid.
                after = turn.starting(started).having(
                    [toolset.finished(error_result(call.id, error))]
                )
                actions += _new_results(turn, after)
                return self._start_calls(after, actions)
            if enforcer and not enforcer.admits(step, call, tool, turn.chain):
                break
            if own_timers and call.name not in self.flows:
                limit = tool._timeout or self.tool_timeout
                actions.append(timeout(_timer_name(call.id), limit, call.id))
            actions += emit(call), start
            started.append(call)
        return turn.starting(started)

    def _start_action(self, tool: Tool, call: ToolCall, turn: Turn) -> Action:
        scope = self._call_scope
        if isinstance(tool, FlowTool):
            input = self._flow_input(tool, call, turn.chain)
            return spawn(tool.flow, input, key=call.id, scope=scope)
        args: tuple[Any, ...] = call, *self._memory_argument(turn)
        return task(self.run_tool, *args, key=call.id, idempotent=tool.idempotent, scope=scope)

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

    def _call_event(self, event: Event, turn: Turn, then: _Continuation) -> Next[Turn]:
        """Handle the end or the timeout of one running call. Return None for any other event."""
        id = event.key if isinstance(event, Done | Failed) else None
        if isinstance(event, Timeout) and event.name == _timer_name(event.content):
            id = event.content
        for call in turn.running:
            if call.id == id:
                break
        else:
            return keep() if id == _PAUSE_KEY else None
        for asked in turn.request_state.asking:
            if asked.call_id == id:
                return self._tool_question_event(event, turn, call, asked)
        toolset, actions = self._toolset, list[Action]()
        match event:
            case Done(ToolQuestion() as asked):
                turn = turn._noting(asking=(*turn.request_state.asking, asked))
                return keep(*self._ask_for_tool(call, asked, ""), _report_pause(turn), data=turn)
            case Done(ToolResult() as result) if result.call_id == id:
                if isinstance(result, DetailedResult):
                    if result.memory:
                        turn = turn.but(chain=turn.chain.with_memory(*result.memory))
                    result = result.plain()
                after = _ended(turn, result)
            case Failed(OutcomeUnknown() | Crashed(error=OutcomeUnknown()), _, partial):
                turn = self._with_flow_memory(turn, call.id, partial)
                after = self._cut_off(turn, [call.id], "was cut off")
            case Done(outcome) | Failed(partial=outcome):  # This has not passed the hooks.
                turn, result = self._with_flow_memory(turn, call.id, outcome), _result_of(event)
                if toolset.hooks:
                    args: tuple[Any, ...] = call, result, *self._memory_argument(turn)
                    review = task(
                        self.review_result, *args, key=id, idempotent=True, scope="machine"
                    )
                    return keep(review, data=turn)
                after = _ended(turn, toolset.finished(result))
            case _:
                after = self._cut_off(turn, [call.id], "timed out")
                actions.append(cancel(call.id))
        if self._times_each(turn):
            actions.append(timeout(_timer_name(id), None))
        return then(after, [*_new_results(turn, after), *actions])

    def _cut_off(self, turn: Turn, ids: list[str], how: str) -> Turn:
        after = turn.cut_off(ids, how, self._toolset.idempotent)
        if (step := current_step()).blueprint.enforcer:
            for result in after.results[len(turn.results) :]:
                step.blueprint.enforcer.end_call(step, result, "unknown")
        return after

    def _go_on(self, turn: Turn, actions: list[Action]) -> Next[Turn]:
        if turn.running and not turn.allowed:  # There is nothing to do until another call ends.
            return keep(*actions, data=turn)
        if self._direct:
            return self._start_or_finish(turn, actions)
        return keep(*actions, internal(), data=turn)

    def _go_on_early(self, turn: Turn, actions: list[Action]) -> Next[Turn]:
        """Start what may start while other calls wait for people."""
        if self.start_early and turn.held and not _has_new_guard(turn):
            turn = self._start_calls(turn, actions)
        return keep(*actions, data=turn)


def _asking(turn: Turn) -> tuple[ToolCall, ...]:
    ids = {asked.call_id for asked in turn.request_state.asking}
    return tuple([call for call in turn.running if call.id in ids])


def _report_pause(turn: Turn) -> Action:
    calls = *(turn.pending[id] for id in turn.held), *_asking(turn)
    return consult(Paused(calls), key=_PAUSE_KEY)


def _answer_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _ended(turn: Turn, result: ToolResult) -> Turn:
    if (step := current_step()).blueprint.enforcer:
        step.blueprint.enforcer.end_call(step, result)
    return turn.having([result])


def _result_of(event: Done | Failed) -> ToolResult:
    if isinstance(event, Failed):
        return error_result(event.key, event.error)
    value = event.value.output if isinstance(event.value, Outcome) else event.value
    return ToolResult(event.key, represent(value), status="done")


def _guard_names() -> tuple[str, ...]:
    """Name each check that an enclosing flow makes of tool calls."""
    guards = (flow for flow in enclosing_flows() if flow.answers(_BEFORE_TOOL))
    names: list[str] = []
    for guard in guards:
        own = getattr(guard.machine, "_guard_names", None)
        names += own() if own else [guard.label]
    return tuple(names)


def _has_new_guard(turn: Turn) -> bool:
    """Return True if a deploy has added a guard since this turn's calls were checked."""
    names, known = _guard_names(), turn.request_state.guards
    return names != known and bool(Counter(names) - Counter(known))


def _timer_name(id: object) -> str:
    return f"the call {id}"


def _new_results(before: Turn, after: Turn) -> Iterable[Action]:
    return map(emit, after.results[len(before.results) :])
