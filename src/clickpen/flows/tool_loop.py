"""`ToolLoop`: the base of agents that call tools. It requests a reply and runs that reply's calls.

However a run ends, each tool call gets exactly one result, so the chain stays sendable. No tool of
a reply starts until every call of that reply has been allowed or refused.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Sequence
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
    postpone,
    reply,
    spawn,
    state_timeout,
    task,
)
from clickpen.core.approvals import Decision
from clickpen.core.errors import Crashed, OutcomeUnknown, Raised
from clickpen.core.events import Call, Done, Event, Failed, Internal, Timeout
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.orders import Action
from clickpen.core.retry import Retry
from clickpen.core.states import state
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
    task_kind,
)
from clickpen.flows.turn import Turn
from clickpen.flows.wrapper import as_model
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ModelError, ModelRefused
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult
from clickpen.llm.model import RETRY, Model
from clickpen.llm.output import represent
from clickpen.llm.tools import Tool, toolbox

T = TypeVar("T", covariant=True, default=str)

_BEFORE_MODEL, _STEERING = consult(BeforeModel()), consult(Steering())


class ToolLoop(Machine[str | Chain, Turn, Outcome[T], Any], Generic[T]):
    """The base of `ReAct` and of your own agents, with guards, approvals and timeouts for tools.

    A subclass defines `init`, and the state `observing`. docs/react.md has an example.
    """

    accepts: ClassVar[Any] = GetAnswer
    intercepts: ClassVar[Any] = GetAnswer
    answers: ClassVar[Any] = AfterModel
    events: ClassVar[Any] = BeforeModel | AfterModel | BeforeTool | Paused | Steering
    raises: ClassVar[Any] = TurnLimit | ModelError | UnsendableChain

    model: Model | str | None = None
    _: KW_ONLY
    tools: Sequence[Callable[..., Any] | Tool | AnyMachine] = ()
    nudge: str = "That was not a complete answer. Call a tool, or give your whole answer briefly."
    max_parallel: int = 8
    max_result: int = 20_000
    tool_timeout: float | timedelta | None = 60
    approval_timeout: float | timedelta | None = None
    retry: Retry = RETRY
    flows: dict[str, AnyMachine] = field(init=False, repr=False)
    _tools: dict[str, Tool] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        for name, limit in ("max_parallel", self.max_parallel), ("max_result", self.max_result):
            if limit is not None and not limit >= 1:
                raise ValueError(f"{name} is at least 1, not {limit}")
        # Building these actions rejects a bad duration or retry policy before any run starts.
        state_timeout(self.tool_timeout)
        state_timeout(self.approval_timeout)
        task(self.ask_model, Chain(), True, retry=self.retry, idempotent=True)
        if not isinstance(self.tools, Iterable):
            raise TypeError("tools is a list: write tools=[function]")
        model = as_model(self.model)
        tools = toolbox(FlowTool(t) if isinstance(t, Machine) else t for t in self.tools)
        flows = {name: tool.flow for name, tool in tools.items() if isinstance(tool, FlowTool)}
        vars(self).update(model=model, tools=tuple(tools.values()), _tools=tools, flows=flows)

    def query_model(
        self,
        event: Event,
        turn: Turn,
        prompt: str | None = None,
        *,
        with_tools: bool = True,
        then: Callable[[Turn], Next[Turn]],
    ) -> Next[Turn]:
        """Handle the events of one model request, and end with the transition `then(turn)`.

        A state passes all its events here, and an `Internal` event starts the request. Enclosing
        flows may refuse the request, and are told its cost. `prompt` is added to the chain as a
        note. With tools, the user's new messages are added too, and the reply is `turn.reply`.
        Without tools, the reply's text is `turn.observation`.
        """
        match event:
            case Internal():
                return keep(_BEFORE_MODEL)
            case Done(budgeted, "BeforeModel") if with_tools:
                return keep(_STEERING, data=turn.but(budgeted=bool(budgeted)))
            case Done(key="BeforeModel"):
                return self._send_request(turn, prompt, with_tools)
            case Done(messages, "Steering"):
                if messages:
                    turn = turn.but(chain=turn.chain.add(*messages))
                elif not prompt and _needs_nudge(turn):
                    prompt = self.nudge
                return self._send_request(turn, prompt, with_tools)
            case Done(Reply() as response) if with_tools:
                return _report_reply(turn.replied(response), response)
            case Done(Reply() as response):
                response = replace(response, message=replace(response.message, calls=()))
                return _report_reply(turn.but(observation=response.message.text), response)
            case Done(key="AfterModel"):
                return then(turn)
            case Done(key="refusal"):
                return fail(ModelRefused(f"the model refused. {turn.reply.message.text}".strip()))
        return self.otherwise(event, turn)

    def call_tools(self, turn: Turn) -> Next[Turn]:
        """Run the calls of `turn.reply`, if there are any, and then go to `observing`.

        The calls of a reply that was cut off get an error as their result, and do not run. The
        calling state declares `to=["calling_tools", "observing"]`.
        """
        if turn.reply.message.calls and turn.reply.finish == "stop":
            return goto(self.calling_tools, internal("ask"), data=turn)
        turn = turn.cut_off(turn.open, "was cut off").closed()
        return goto(self.observing, *map(emit, turn.results), internal(), data=turn)

    def end_with(self, answer: object, turn: Turn) -> Next[Turn]:
        """Go to `done`, and end the run with this answer as its output."""
        # Postponed calls are retried before a zero timeout fires, so they all get their replies.
        return goto(self.done, state_timeout(0), data=turn.but(answer=answer))

    def otherwise(self, event: Event, turn: Turn) -> Next[Turn]:
        """Handle the events that are common to all states before `done`."""
        match event:
            case Call(AfterModel(usage) as request):  # An inner flow reports a reply's cost.
                return keep(reply(request, None), data=turn.but(usage=turn.usage + usage))
            case Call():
                return keep(postpone())
            case Failed(error):
                return fail(error)
        return None

    @state(to=["calling_tools", "observing"])
    def reasoning(self, event: Event, turn: Turn) -> Next[Turn]:
        """Ask the model what to do next. Enter this state with `internal()`."""
        return self.query_model(event, turn, then=self.call_tools)

    @state(to=["approving", "waiting"])
    def calling_tools(self, event: Event, turn: Turn) -> Next[Turn]:
        """Ask the enclosing guards about each call, then check whether it needs approval."""
        actions: list[Action] = []
        match event:
            case Internal("ask"):
                after = turn.having(list(filter(None, map(self._reject, turn.pending.values()))))
                actions += [consult(BeforeTool(call), key=id) for id, call in after.pending.items()]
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
                after = turn.not_run({id: self._truncate(str(error))})
            case Internal() if len(turn.held) < len(turn.pending):  # An edit is still unchecked.
                return keep()
            case Internal() if turn.held:
                return goto(self.approving, state_timeout(self.approval_timeout), internal("ask"))
            case Internal():
                return goto(self.waiting, state_timeout(self.tool_timeout), internal())
            case _:
                return self.otherwise(event, turn)
        if all(id in after.held or id in after.edits for id in after.pending):
            actions.append(internal())  # Every call has been checked once, so try to move on.
        return _emit_results(turn, after, *actions)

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
                return _emit_results(turn, after, internal())
            case Timeout():
                after = turn.not_run(dict.fromkeys(turn.held, "nobody approved it in time."))
                return _emit_results(turn, after, *map(cancel, turn.held), internal())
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
        match event:
            case Internal() if turn.allowed and (calls := self._startable(turn)):
                return self._start_calls(turn, calls)
            case Internal() if turn.running:
                return keep()
            case Internal():
                return goto(self.observing, internal(), data=turn.closed())
            case Done(ToolResult() as result, id) if result.call_id == id:
                return _calls_ended(turn, turn.having([result]))
            case Done(result, id):  # A flow has ended.
                text = represent(result.output if isinstance(result, Outcome) else result)
                return _calls_ended(turn, turn.having([ToolResult(id, self._truncate(text))]))
            case Failed(OutcomeUnknown() | Crashed(error=OutcomeUnknown()), id):
                return _calls_ended(turn, turn.cut_off([id], "was cut off", self._idempotent))
            case Failed(error, id):
                return _calls_ended(turn, turn.having([self._error_result(id, error)]))
            case Timeout():
                late = [id for id, call in turn.open.items() if call.name not in self.flows]
                after = turn.cut_off(late, "timed out", self._idempotent)
                return _calls_ended(turn, after, *map(cancel, late))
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
        turn = turn.cut_off(turn.open, "was cancelled", self._idempotent).closed()
        return Outcome(None, turn.chain, turn.usage)

    def context_types(self) -> Iterable[Any]:
        return [hint for tool in self._tools.values() for hint in tool.context_types]

    def live_types(self) -> Iterable[Any]:
        return [cls for tool in self._tools.values() for cls in tool.live_types]

    @task_kind("model")
    async def ask_model(self, chain: Chain, with_tools: bool) -> Reply:
        """Send one request, and publish its text as it arrives."""
        assert isinstance(self.model, Model)
        tools = list(self._tools.values()) if with_tools else []
        return await self.model.complete(chain, tools, on_text=self.progress)

    @task_kind("screen")
    async def screen(
        self, call: ToolCall, in_doubt: tuple[str, ...], approved: bool
    ) -> str | bool | ToolResult:
        """Return why the call needs approval, False if it needs none, or an error if it is invalid.

        `in_doubt` has the arguments of this tool's earlier calls whose outcome is unknown.
        `approved` is True if a person has edited and approved the call.
        """
        tool = self._tools[call.name]
        try:
            tool.validate(call.arguments)
        except Exception as error:
            invalid = self._error_result(call.id, error)
            return f"the edit is not valid: {invalid.text}" if approved else invalid
        if approved:
            return False
        why = await tool.why_ask(call.arguments, context=self.context, in_doubt=in_doubt)
        return False if why is None else why

    @task_kind("tool")
    async def run_tool(self, call: ToolCall) -> ToolResult:
        """Run one function. Its exception, other than `OutcomeUnknown`, becomes the result."""
        tool = self._tools[call.name]
        try:
            text = await tool.run(call.arguments, context=self.context, key=self.idempotency_key)
        except (Exception, SystemExit) as error:
            logging.getLogger("clickpen").info("the tool %s failed", tool.name, exc_info=True)
            if isinstance(error, OutcomeUnknown):
                raise
            return self._error_result(call.id, error)
        return ToolResult(call.id, self._truncate(text))

    def _send_request(self, turn: Turn, prompt: str | None, with_tools: bool) -> Next[Turn]:
        chain = turn.chain.note(prompt) if prompt else turn.chain
        request = task(self.ask_model, chain, with_tools, retry=self.retry, idempotent=True)
        return keep(request, data=turn.but(chain=chain))

    def _reject(self, call: ToolCall) -> ToolResult | None:
        """Return an error for an unknown tool or invalid JSON, which no guard could check."""
        try:
            _ = self._tools[call.name], call.args
        except KeyError:
            names = ", ".join(self._tools) or "none"
            why = f"There is no tool called {call.name!r}. The tools are: {names}."
        except ValueError as error:
            why = f"{call.name} did not run. arguments: Invalid JSON: {error}"
        else:
            return None
        return ToolResult(call.id, self._truncate(why), error=True)

    def _screening(self, turn: Turn, id: str) -> Action | None:
        """Return the task that screens a pending call, unless the call cannot need approval."""
        call = turn.pending[id]
        in_doubt = turn.in_doubt(call.name)
        if not (self._tools[call.name].approval or in_doubt):
            return None
        edited, limit = id in turn.edits, self.tool_timeout
        return task(self.screen, call, in_doubt, edited, key=id, timeout=limit, idempotent=True)

    def _shown(self, call: ToolCall) -> dict[str, Any]:
        return self._tools[call.name].shown(call.args)

    def _startable(self, turn: Turn) -> list[ToolCall]:
        """Return the allowed calls that fit under `max_parallel`.

        Flows and functions are counted apart, so that no function times out queued behind a flow.
        """
        counts, calls = {"flow": 0, "function": 0}, []
        for call in (*turn.running, *turn.allowed):
            kind = "flow" if call.name in self.flows else "function"
            counts[kind] += 1
            if counts[kind] <= self.max_parallel:
                calls.append(call)
        return calls[len(turn.running) :]

    def _start_calls(self, turn: Turn, calls: list[ToolCall]) -> Next[Turn]:
        actions: list[Action] = []
        for call in calls:
            tool = self._tools[call.name]
            if isinstance(tool, FlowTool):
                try:
                    start = spawn(tool.flow, tool.input(call.arguments), key=call.id)
                except ValueError as error:
                    return _calls_ended(turn, turn.having([self._error_result(call.id, error)]))
            else:
                start = task(self.run_tool, call, key=call.id, idempotent=tool.idempotent)
            actions += emit(call), start
        return keep(*actions, data=turn.starting(calls))

    def _error_result(self, id: str, error: BaseException) -> ToolResult:
        error = error.error if isinstance(error, Crashed) else error
        text = str(error) if isinstance(error, Raised) else f"{type(error).__name__}: {error}"
        return ToolResult(id, self._truncate(text), error=True)

    def _truncate(self, text: str) -> str:
        if len(text) <= self.max_result:
            return text
        return f"{text[: self.max_result]}\n[cut off: {len(text):,} characters in all]"

    @property
    def _idempotent(self) -> list[str]:
        return [name for name, tool in self._tools.items() if tool.idempotent]


def _needs_nudge(turn: Turn) -> bool:
    """Return True if nothing follows the last reply. An empty reply is not even in the chain."""
    return (turn.number > 0 and not turn.results) or isinstance(turn.chain[-1], Assistant)


def _report_reply(turn: Turn, response: Reply) -> Next[Turn]:
    """Add a reply to the chain unless it is a refusal, and tell the enclosing flows its cost."""
    usage, number, report = turn.usage + response.usage, turn.number + 1, AfterModel(response.usage)
    if response.finish == "refusal":
        turn = turn.but(reply=response, usage=usage, number=number)
        return keep(consult(report, key="refusal"), data=turn)
    turn = turn.but(chain=turn.chain.after(response), usage=usage, number=number)
    return keep(consult(report), data=turn)


def _emit_results(before: Turn, after: Turn, *actions: Action) -> Next[Turn]:
    """Stay in the state with `after` as its data, and emit the results that are new."""
    return keep(*map(emit, after.results[len(before.results) :]), *actions, data=after)


def _calls_ended(before: Turn, after: Turn, *actions: Action) -> Next[Turn]:
    if after.running and not after.allowed:  # There is nothing to do until another call ends.
        return _emit_results(before, after, *actions)
    return _emit_results(before, after, *actions, internal())
