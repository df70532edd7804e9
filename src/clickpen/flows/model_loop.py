"""`ModelLoop`: the half of `ToolLoop` that makes model requests, and summaries before them.

Each request, a summary's too, lies between a `BeforeModel` and an `AfterModel` consultation. One
that no enclosing flow would answer is skipped, and the loop goes on in the same transition.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, field, replace
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from clickpen.core.actions import consult, emit, internal, postpone, reply, task
from clickpen.core.current_step import skip_consult
from clickpen.core.errors import Failure, format_error, replace_error
from clickpen.core.events import Call, Done, Event, Failed, Internal, Request
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import SAME, Next, fail, goto, keep
from clickpen.core.orders import Action
from clickpen.core.retry import Retry
from clickpen.flows.protocol import (
    AfterModel,
    BeforeModel,
    Outcome,
    ReplyCutOff,
    Steering,
    TurnLimit,
    task_kind,
)
from clickpen.flows.request import (
    DetailedReply,
    ModelRequest,
    Requester,
    SystemPrompt,
    complete,
    plain,
)
from clickpen.flows.summary import SummaryJob, chain_tokens, plan_summary
from clickpen.flows.toolset import Toolset
from clickpen.flows.turn import Turn
from clickpen.flows.wrapper import as_model, redefines_a_state
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelRefused
from clickpen.llm.messages import Assistant, Reply, Usage, User
from clickpen.llm.model import RETRY, SUMMARY, SUMMARY_LEAD, Model, length_advice
from clickpen.llm.output import parser_for
from clickpen.llm.tools import Tool

T = TypeVar("T", covariant=True, default=str)

MAX_CUT_OFFS = 3  # replies in a row that end at the token limit
MAX_OVERFLOWS = 5  # summaries in a row after `ChainTooLong`; each at least halves the chain
_BEFORE_MODEL, _STEERING, _AFTER_MODEL = BeforeModel(), Steering(), AfterModel(Usage())
_SUMMARY_ADVICE = "To have the agent summarise its chain, give it summarize_at=TOKENS."
_RESEND = consult(_BEFORE_MODEL, key="resend")


class ModelLoop(Machine[str | Chain, Turn, Outcome[T], Any], Generic[T]):
    """The fields and methods of `ToolLoop` that concern the model. It has no states."""

    model: Model | str | None = None
    _: KW_ONLY
    tools: Sequence[Callable[..., Any] | Tool | AnyMachine] = ()
    system: SystemPrompt = None
    reasoning_prompt: str | None = None
    nudge: str = "That was not a complete answer. Call a tool, or give your whole answer briefly."
    before_model: Sequence[Callable[..., Any]] = ()
    after_model: Sequence[Callable[..., Any]] = ()
    after_tool: Sequence[Callable[..., Any]] = ()
    summarize_at: int | None = None
    summary_prompt: str = SUMMARY
    summary_lead: str = SUMMARY_LEAD
    max_result: int = 20_000
    retry: Retry = RETRY
    _requester: Requester = field(init=False, repr=False)
    _toolset: Toolset = field(init=False, repr=False)
    _direct: bool = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.summarize_at, bool | str):
            raise TypeError(f"summarize_at is a number of tokens, not {self.summarize_at!r}")
        for name, limit in ("max_result", self.max_result), ("summarize_at", self.summarize_at):
            if limit is not None and not limit >= 1:
                raise ValueError(f"{name} is at least 1, not {limit}")
        # Building this action rejects a bad retry policy before any run starts.
        task(self.ask_model, Chain(), True, retry=self.retry, idempotent=True)
        requester = Requester(self.system, self.before_model, self.after_model)
        toolset = Toolset(self.tools, self.after_tool, self.max_result, requester.hooks)
        # A subclass that wraps a state may count on its `Internal` event and on each consultation.
        direct = not redefines_a_state(type(self), abstract="observing")
        made = {"_requester": requester, "_toolset": toolset, "_direct": direct}
        vars(self).update(made, model=as_model(self.model), tools=toolset.all)

    def next_turn(self, turn: Turn) -> Next[Turn]:
        """Go to `reasoning`, and ask the model what to do next."""
        if not self._direct or self._stop_reason(turn):
            return goto("reasoning", internal(), data=turn)
        action, turn = self._ask_budgets(turn, self.reasoning_prompt, True)
        return goto("reasoning", action, data=turn)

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
            case Done(Reply() as response, key) if key != "summary":
                return self._take_reply(turn, response, with_tools, then)
            case Internal():
                if error := self._stop_reason(turn):
                    return fail(error)
                action, turn = self._ask_budgets(turn, prompt, with_tools)
            case Done(answer, "BeforeModel"):
                action, turn = self._ask_steering(turn, answer, prompt, with_tools)
            case Done(messages, "Steering"):
                action, turn = self._finish_chain(turn, messages, prompt, with_tools)
            case Done(key="AfterModel"):
                return then(turn)
            case Done(key="refusal"):
                return fail(ModelRefused(f"the model refused. {turn.reply.message.text}".strip()))
            case _ if self.summarize_at or turn.request_state.summary:
                return self._summarize_event(event, turn, with_tools) or self.otherwise(event, turn)
            case _:
                return self.otherwise(event, turn)
        return keep(action, data=turn)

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

    def limit_error(self, turn: Turn) -> TurnLimit | None:
        """Override this to return an error once the agent may make no more requests."""
        return None

    def typed_output(self) -> Any:
        """Override this to ask for a type beside the tools. The result is `turn.typed_reply`."""
        return str

    def context_types(self) -> Iterable[Any]:
        return [hint for user in self._toolset.injectors for hint in user.context_types]

    def live_types(self) -> Iterable[Any]:
        """Return the classes that its tools, prompt and hooks take as `Live[...]`."""
        return [cls for user in self._toolset.injectors for cls in user.live_types]

    def memory_types(self) -> Iterable[Any]:
        """Return the classes that its tools, prompt and hooks take as `Memory[...]`."""
        return list(self._toolset.memory_types)

    def extra_types(self) -> Iterable[Any]:
        return [*self.memory_types(), self.typed_output()]

    @task_kind("model")
    async def ask_model(
        self, chain: Chain, with_tools: bool, budget: Literal["dollars"] | None = None
    ) -> Reply:
        """Send one request, and publish its text as it arrives."""
        model, output = as_model(self.model), self.typed_output()
        toolset = self._toolset.with_client_tools(chain.memory)
        tools = toolset.all if with_tools else ()
        if with_tools and toolset.changing:
            tools = await toolset.changing.offered()
        if with_tools and toolset.of_client:
            tools += tuple(toolset.of_client.values())
        typed = output is not str and with_tools and self._direct
        try:
            if not (self._requester.hooks or toolset.hides_some or typed):
                return await complete(model, chain, list(tools), None, self.progress)
            offer = parser_for(output) if typed else None
            request = ModelRequest(chain, tools, model)
            return await self._requester.send(
                request, self.context, self.progress, offer=offer, priced=bool(budget)
            )
        except ChainTooLong as error:
            if self.summarize_at:
                raise
            advised = replace_error(error)  # A script may raise the same error again.
            advised.args = (f"{str(error).rstrip('.')}. {_SUMMARY_ADVICE}",)
        raise advised

    @task_kind("model")
    async def ask_summary(
        self, chain: Chain, with_tools: bool, budget: Literal["dollars"] | None = None
    ) -> Reply:
        """Send one request for a summary. Its text is not published."""
        request = ModelRequest(chain, (), as_model(self.model), purpose="summary")
        return await self._requester.send(request, self.context, None, priced=bool(budget))

    def _toolset_in(self, turn: Turn) -> Toolset:
        return self._toolset.with_client_tools(turn.chain.memory)

    def _skips(self, request: Request[Any]) -> bool:
        return self._direct and skip_consult(request)

    def _stop_reason(self, turn: Turn) -> TurnLimit | None:
        error, count = self.limit_error(turn), turn.request_state.cut_offs
        if count < (1 if error else MAX_CUT_OFFS):
            return error
        replies = "last reply was" if count == 1 else f"last {count} replies were"
        why = f"the model's {replies} cut off at its limit on output tokens"
        return ReplyCutOff(f"{why}: {length_advice(as_model(self.model))}", turn.chain, turn.usage)

    # The next four methods are the stages of a request. Each returns the action to wait for.

    def _ask_budgets(self, turn: Turn, prompt: str | None, with_tools: bool) -> tuple[Action, Turn]:
        if not self._skips(_BEFORE_MODEL):
            return consult(_BEFORE_MODEL), turn
        return self._ask_steering(turn, None, prompt, with_tools)

    def _ask_steering(
        self, turn: Turn, budget: object, prompt: str | None, with_tools: bool
    ) -> tuple[Action, Turn]:
        if self._requester.may_change_model:
            turn = turn._noting(priced=budget == "dollars")
        if with_tools and turn.budgeted != bool(budget):
            turn = turn.but(budgeted=bool(budget))
        if with_tools and not self._skips(_STEERING):
            return consult(_STEERING), turn
        return self._finish_chain(turn, None, prompt, with_tools)

    def _finish_chain(
        self, turn: Turn, steering: Sequence[User] | None, prompt: str | None, with_tools: bool
    ) -> tuple[Action, Turn]:
        if steering:
            turn = turn.but(chain=turn.chain.add(*steering))
            if self.summarize_at:
                turn = turn._noting(steered=turn.request_state.steered + len(steering))
        elif with_tools and not prompt and _needs_nudge(turn):
            prompt = self.nudge
        if prompt:
            turn = turn.but(chain=turn.chain.note(prompt))
        if self.summarize_at:
            # The provider's count is that of the latest request with tools.
            known = turn.reply.usage.tokens if turn.observation is None else 0
            measured = known and known + chain_tokens(turn.results)
            steered = turn.request_state.steered
            job = plan_summary(turn.chain, self.summarize_at, steered, measured=measured)
            turn = self._with_summary(turn, job)
        return self._send(turn, with_tools), turn

    def _send(self, turn: Turn, with_tools: bool) -> Action:
        """Start the request that the budgets have allowed: a part of a summary, if one is due."""
        state, retry = turn.request_state, self.retry
        budget: tuple[Any, ...] = ("dollars",) if state.priced else ()
        if not state.summary:
            return task(
                self.ask_model, turn.chain, with_tools, *budget, retry=retry, idempotent=True
            )
        part, _ = state.summary.next_part(turn.chain, self.summary_prompt, self.summary_lead)
        return task(
            self.ask_summary, part, False, *budget, key="summary", retry=retry, idempotent=True
        )

    def _take_reply(
        self, turn: Turn, response: Reply, with_tools: bool, then: Callable[[Turn], Next[Turn]]
    ) -> Next[Turn]:
        """Add a reply to the chain unless it is a refusal, and report its cost."""
        state, chain, typed = turn.request_state, turn.chain, None
        offered = None if with_tools else state.offered
        if isinstance(response, DetailedReply):
            if response.system is not None:
                chain = chain.with_system(response.system or None)
            if with_tools and response.sent:
                names = response.sent.tools
                offered = None if self._toolset_in(turn).runnable.keys() <= set(names) else names
            typed, response = response.typed, plain(response)
        cut_offs = state.cut_offs
        if with_tools:
            turn = turn.replied(response)
            cut_offs = cut_offs + 1 if response.finish == "length" else 0
        else:
            response = replace(response, message=replace(response.message, calls=()))
            turn = turn.but(observation=response.message.text)
        if (offered, cut_offs, 0) != (state.offered, state.cut_offs, state.overflows):
            turn = turn._noting(offered=offered, cut_offs=cut_offs, overflows=0)
        usage, number = turn.usage + response.usage, turn.number + 1
        if response.finish == "refusal":
            turn = turn.but(reply=response, usage=usage, number=number)
            return keep(consult(AfterModel(response.usage), key="refusal"), data=turn)
        turn = turn.but(chain=chain.after(response), usage=usage, number=number, typed_reply=typed)
        if not self._skips(_AFTER_MODEL):
            return keep(consult(AfterModel(response.usage)), data=turn)
        move = then(turn)
        return replace(move, data=turn) if move and move.data is SAME else move

    def _summarize_event(self, event: Event, turn: Turn, with_tools: bool) -> Next[Turn]:
        """Handle the events between a chain being too long and the request going out."""
        state, prompts = turn.request_state, (self.summary_prompt, self.summary_lead)
        match event, state.summary:
            case Failed(ChainTooLong(), "ask_model"), None if state.overflows < MAX_OVERFLOWS:
                job = plan_summary(turn.chain, self.summarize_at or 0, state.steered, forced=True)
                if job is None:
                    return None
                turn = self._with_summary(turn._noting(overflows=state.overflows + 1), job)
            case Done(Reply() as response, "summary"), SummaryJob() as job:
                cost, text = response.usage, response.message.text
                chain = replace(turn.chain, usage=turn.chain.usage + cost)
                turn = turn.but(chain=chain, usage=turn.usage + cost)
                if text.strip() and response.finish != "refusal":
                    job = replace(job, start=job.next_part(chain, *prompts)[1], text=text)
                    turn = self._with_summary(turn, job)
                    return keep(consult(AfterModel(cost), key="summarized"), data=turn)
                return keep(consult(AfterModel(cost), key="no summary"), data=turn)
            case Done(key="no summary"), SummaryJob() as job:
                return _without_summary(turn, job, ModelError("the model wrote no summary"))
            case Failed(error, "summary"), SummaryJob() as job:
                too_long = isinstance(error, ChainTooLong)
                if not (smaller := too_long and job.halved(job.next_part(turn.chain, *prompts)[0])):
                    return _without_summary(turn, job, error)
                turn = turn._noting(summary=smaller)
            case Done(key="summarized"), _:
                pass
            case Done(key="resend"), _:
                return keep(self._send(turn, with_tools))
            case _:
                return None
        return keep(_RESEND, data=turn)

    def _with_summary(self, turn: Turn, job: SummaryJob | None) -> Turn:
        """Record a job that needs a request, or shorten the chain if the job needs no more."""
        if job is None or job.start < job.end:
            return turn._noting(summary=job)
        chain = job.applied(turn.chain, turn.request_state.steered, self.summary_lead)
        return turn.but(chain=chain)._noting(summary=None)


def _without_summary(turn: Turn, job: SummaryJob, error: Exception) -> Next[Turn]:
    """Send the whole chain after all, unless the model has refused it already."""
    if job.forced:
        return fail(error)
    notice = Failure(f"the summary failed, so the chain stays whole: {format_error(error)}")
    return keep(emit(notice), _RESEND, data=turn._noting(summary=None))


def _needs_nudge(turn: Turn) -> bool:
    """Return True if nothing follows the last reply. An empty reply is not even in the chain."""
    return (turn.number > 0 and not turn.results) or isinstance(turn.chain[-1], Assistant)
