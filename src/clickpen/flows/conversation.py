"""Conversation: idle -> working -> (summarizing) -> idle, once for each message.

A waiting message is a postponed event, so the engine keeps the order and the data needs no queue.
Each message that a turn takes is answered once, when that turn ends. The chain in the data comes
from the last finished turn, so it is sendable and has passed any guardrail.
"""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from typing import Any, ClassVar, Literal, get_args

from clickpen.core.actions import (
    cancel,
    consult,
    delegate,
    emit,
    internal,
    postpone,
    refuse,
    reply,
    state_timeout,
    task,
)
from clickpen.core.blueprint import blueprint
from clickpen.core.current_step import current_step, is_heard, waiting_inside
from clickpen.core.errors import Failure, Overloaded, Stopped, format_error
from clickpen.core.events import (
    Call,
    Caller,
    Cast,
    Done,
    Dropped,
    Event,
    Failed,
    Internal,
    Request,
    Timeout,
)
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Next, goto, keep
from clickpen.core.orders import Action, GiveAnswer, ReplyAction
from clickpen.core.questions import TEXT, Question, UserAnswer, checked_answer
from clickpen.core.routing import rejection
from clickpen.core.states import state
from clickpen.flows.client import (
    MAX_RECEIPTS,
    ClientMessage,
    ClientTools,
    MessageTaken,
    before_edit,
    receipt_for,
)
from clickpen.flows.doubts import MAX_DOUBTS, doubts_in
from clickpen.flows.protocol import AfterModel, BeforeModel, Outcome, Steering, builtin_task
from clickpen.flows.request import ModelRequest, Requester, SummaryModel
from clickpen.flows.summary import chain_tokens
from clickpen.flows.wrapper import as_model, check_flow, gets_text, input_for, memory_types_in
from clickpen.llm.chain import Chain
from clickpen.llm.errors import UNKNOWN_CAUSE, ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import DERIVED, Assistant, Reply, Usage, User
from clickpen.llm.model import SUMMARY, SUMMARY_LEAD, Model
from clickpen.llm.output import represent

MidTurn = Literal["queue", "steer", "interrupt", "refuse"]

FITS_ANY_CONTEXT = 2_000  # tokens: half of the smallest context in common use
SUMMARY_SECONDS = 300  # Messages wait while a summary is written, so it needs a timeout.


@dataclass(frozen=True)
class CancelTurn(Request[bool]):
    """End the running turn. The reply is False if no turn runs. Waiting messages still run."""


@dataclass(frozen=True)
class GetChain(Request[Chain]):
    """Ask for the chain as of the last finished turn. The reply comes at once."""


@dataclass(frozen=True)
class Answered:
    """The event that a Conversation emits for these messages, with the output or the error."""

    messages: tuple[str, ...]
    output: Any = None
    error: Exception | None = None

    def __str__(self) -> str:
        return f"not answered: {format_error(self.error)}" if self.error else "answered"


@dataclass(frozen=True)
class UserMessage:
    message: User
    caller: Caller | None  # A cast has no caller.


@dataclass(frozen=True)
class ConversationData:
    chain: Chain
    asked: Chain  # `chain` plus the user's messages that no turn has added to it yet
    usage: Usage = field(default_factory=Usage)
    output: Any = None  # the output of the last successful turn
    taken: tuple[UserMessage, ...] = ()  # the messages that the running turn answers
    receipts: tuple[MessageTaken, ...] = field(default=(), repr=False, metadata=DERIVED)


class Conversation(Machine[Chain | None, ConversationData, Outcome[Any], Any]):
    """Pass each message, with the chain so far, to a new run of `flow`.

    Call it with text for the answer, or cast. docs/conversation.md explains each field.
    """

    accepts: ClassVar[Any] = str | User | CancelTurn | GetChain
    intercepts: ClassVar[Any] = accepts
    answers: ClassVar[Any] = AfterModel | Steering
    events: ClassVar[Any] = Answered | BeforeModel | AfterModel | MessageTaken
    raises: ClassVar[Any] = ModelError
    rests = ("idle",)

    flow: AnyMachine
    _: KW_ONLY
    mid_turn: MidTurn = "queue"
    idle_timeout: float | timedelta | None = None
    summarize_at: int | None = 32_000
    keep: int = 6
    model: Model | str | None = None
    summary_prompt: str = SUMMARY
    summary_lead: str = SUMMARY_LEAD
    shared_state: type | None = None

    def __post_init__(self) -> None:
        check_flow(self.flow, "a Conversation's flow")
        if self.mid_turn not in get_args(MidTurn):
            raise ValueError(f"mid_turn is one of {get_args(MidTurn)}, not {self.mid_turn!r}")
        for name, value in (("summarize_at", self.summarize_at), ("keep", self.keep)):
            if value is not None and not value >= 1:
                raise ValueError(f"{name} is at least 1, not {value}")
        state_timeout(self.idle_timeout)  # This rejects a bad duration before any run starts.
        if self.shared_state is not None and self.shared_state not in memory_types_in(self.flow):
            raise TypeError(
                "shared_state is a class that a tool, prompt or hook of the flow takes as "
                f"Memory[...], but none takes {self.shared_state!r:.80}"
            )
        model = _first_model(self.flow) if self.model is None else as_model(self.model)
        object.__setattr__(self, "model", model)

    def extra_types(self) -> Iterable[Any]:
        return ClientMessage, ClientTools

    def init(self, input: Chain | None) -> Next[ConversationData]:
        chain = Chain() if input is None else input
        if len(chain):
            chain.check()
        return self._go_idle(ConversationData(chain, chain))

    @state(to=["working"])
    def idle(self, event: Event, data: ConversationData) -> Next[ConversationData]:
        match event:
            case Timeout():
                return self.stop(Outcome(data.output, data.chain, data.usage))
            case _ if incoming := _user_message(event):
                data, receipt = _with_receipt(_ready_for(event, data), event, starts_turn=True)
                data = replace(data, asked=data.asked.add(incoming.message), taken=(incoming,))
                _record_said(incoming)
                input = input_for(self.flow, data.asked)
                start = delegate(self.flow, input, key="turn", scope="machine")
                return goto(self.working, *receipt, start, data=data)
            case Call(CancelTurn() as request):
                return keep(reply(request, False))
            case Cast(CancelTurn()):
                return keep()
        return self._otherwise(event, data)

    @state(to=["steering", "stopping", "summarizing", "idle"], runs=["flow"])
    def working(self, event: Event, data: ConversationData) -> Next[ConversationData]:
        match event:
            case Done(Outcome(output) as outcome):
                chain = self._chain_after(data, outcome)
                return self._end_turn(replace(data, output=output), chain)
            case Done(output):
                chain = data.asked.add(*(item.message for item in data.taken[1:]))
                chain = chain.after(Reply(Assistant(represent(output)), Usage()))
                return self._end_turn(replace(data, output=output), chain)
            case Failed(error, _, partial):
                chain = self._chain_after(data, partial)
                # A question that the model rejects would fail later turns too.
                if isinstance(error, ModelError) and not isinstance(error, ModelUnavailable):
                    chain = _drop_unanswered(chain)
                return self._end_turn(data, chain, error)
            case Call(Steering() as request) if self.mid_turn == "steer":
                if request.is_open(self.run_id):
                    return goto(self.steering, state_timeout(0, (request, len(data.taken))))
            case Call(CancelTurn() as request):
                stop = cancel("turn"), internal("cancelled")
                return goto(self.stopping, reply(request, True), *stop)
            case Cast(CancelTurn()):
                return goto(self.stopping, cancel("turn"), internal("cancelled"))
            case _ if (incoming := _user_message(event)) and (question := _oldest_question()):
                return _answer_question(question, incoming, *_with_receipt(data, event))
            case _ if incoming and self.mid_turn == "refuse":
                busy = Overloaded("a turn is running: send this again when it has ended")
                return _turn_away(incoming, busy)
            case _ if incoming and self.mid_turn == "interrupt":
                return goto(self.stopping, cancel("turn"), internal("interrupted"), postpone())
        return self._otherwise(event, data)

    @state(to=["working"])
    def steering(self, event: Event, data: ConversationData) -> Next[ConversationData]:
        """Collect the postponed messages, which are retried before the zero timeout fires."""
        match event:
            case Timeout((request, delivered)):
                messages = tuple(item.message for item in data.taken[delivered:])
                return goto(self.working, reply(request, messages))
            case _ if incoming := _user_message(event):
                _record_said(incoming)
                data, receipt = _with_receipt(data, event)
                return keep(*receipt, data=replace(data, taken=(*data.taken, incoming)))
        return self._otherwise(event, data)

    @state(to=["summarizing", "idle"])
    def stopping(self, event: Event, data: ConversationData) -> Next[ConversationData]:
        """Keep the turn's partial chain. An interruption also keeps an unanswered question."""
        match event:
            case Dropped(partial):
                chain = self._chain_after(data, partial)
                if not _adds_nothing(chain, data.chain):
                    return keep(data=replace(data, chain=chain, asked=chain))
            case Internal("interrupted"):
                error = Stopped("a later message interrupted the turn")
                return self._go_idle(replace(data, taken=()), *_answer_all(data.taken, None, error))
            case Internal():  # The next turn must not act on a question that was cancelled.
                error = Stopped("the turn was cancelled")
                return self._end_turn(data, _drop_unanswered(data.chain), error)
        return self._otherwise(event, data)

    @state(to=["idle"])
    def summarizing(self, event: Event, data: ConversationData) -> Next[ConversationData]:
        match event:
            case Done(key="BeforeModel" | "overflow" as key):
                return keep(self._summary_task(data.chain, too_long=key == "overflow"))
            case Done(Outcome(_, chain, cost)):
                data = replace(data, chain=chain, asked=chain, usage=data.usage + cost)
                if cost.requests and is_heard(report := AfterModel(cost)):
                    return keep(consult(report), data=data)
                return self._go_idle(data)
            case Done(key="AfterModel"):
                return self._go_idle(data)
            case Failed(error):
                why = f"the summary failed, so the chain stays whole: {format_error(error)}"
                return self._go_idle(data, emit(Failure(why)))
            case Call(CancelTurn()) | Cast(CancelTurn()):  # It may target a waiting message.
                return self._go_idle(data, postpone())
        return self._otherwise(event, data)

    @builtin_task
    async def summarize(self, chain: Chain, count: int) -> Outcome[None]:
        """Shorten the chain. Calls of unknown outcome stay, so that a repeat is still noticed."""
        model = self.model
        assert isinstance(model, Model)
        requester = _with_every_hook(self.flow)
        if requester.hooks:  # Any agent's hook may keep something from the provider.
            request = ModelRequest(chain, (), model, purpose="summary")
            model = SummaryModel(requester, request, self.context)
        short = await model.summarize(
            replace(chain, usage=Usage()),
            keep=count,
            prompt=self.summary_prompt,
            lead=self.summary_lead,
        )
        if not short.usage.requests:  # The chain was already short enough.
            return Outcome(None, chain, Usage())
        kept = doubts_in(short)
        left_out = [doubt for doubt in doubts_in(chain) if doubt not in kept]
        start = Chain(chain.system, usage=chain.usage + short.usage, memory=chain.memory)
        start = start.add(short[0])
        for doubt in left_out[-MAX_DOUBTS:]:
            start = start.add(Assistant(calls=(doubt.call,)), doubt.result)
        return Outcome(None, start.add(*short[1:]), short.usage)

    def settle(self, state: str, data: ConversationData, inner: Any) -> Outcome[None]:
        chain = self._chain_after(data, inner)
        return Outcome(None, data.chain if _adds_nothing(chain, data.chain) else chain, data.usage)

    def _chain_after(self, data: ConversationData, outcome: object) -> Chain:
        """Return the chain after a turn. It is unchanged unless the flow left an `Outcome`."""
        if not isinstance(outcome, Outcome):
            return data.chain
        chain = outcome.chain
        if gets_text(self.flow):
            chain = data.asked.add(*chain[1:]) if len(chain) else data.chain
        return chain.fork(len(chain))  # This drops any call that a user's machine left open.

    def _otherwise(self, event: Event, data: ConversationData) -> Next[ConversationData]:
        match event:
            case Call(GetChain() as request):
                return keep(reply(request, data.chain))
            case Call(AfterModel(cost) as request):
                return keep(reply(request, None), data=replace(data, usage=data.usage + cost))
            case Call(Steering() as request):
                return keep(reply(request, ()))
            case Call(str() | User()) | Cast(str() | User()) if not _user_message(event):
                blank = UserMessage(User(""), event.caller if isinstance(event, Call) else None)
                return keep(*_answer_all([blank], None, ValueError("the message is empty")))
            case Call(str() | User() | CancelTurn()) | Cast(str() | User() | CancelTurn()):
                return keep(postpone())
        return None

    def _end_turn(
        self, data: ConversationData, chain: Chain, error: Exception | None = None
    ) -> Next[ConversationData]:
        answers = _answer_all(data.taken, None if error else data.output, error)
        # Without a summary, later turns would fail too.
        too_long = isinstance(error, ChainTooLong) or _may_be_too_long(error, chain, data.taken)
        data = replace(data, chain=chain, asked=chain, taken=())
        if (
            self.model
            and self.summarize_at
            and (too_long or chain_tokens(chain) > self.summarize_at)
        ):
            shorten = self._summary_task(chain, too_long)
            needs_request = len(chain.last(1 if too_long else self.keep)) < len(chain)
            if needs_request and is_heard(BeforeModel()):
                shorten = consult(BeforeModel(), key="overflow" if too_long else "BeforeModel")
            return goto(self.summarizing, *answers, shorten, data=data)
        return self._go_idle(data, *answers)

    def _summary_task(self, chain: Chain, too_long: bool) -> Action:
        count = 1 if too_long else self.keep
        return task(self.summarize, chain, count, timeout=SUMMARY_SECONDS, idempotent=True)

    def _go_idle(self, data: ConversationData, *actions: Action) -> Next[ConversationData]:
        return goto(self.idle, *actions, state_timeout(self.idle_timeout), data=data)


def conversation_path(machine: object) -> tuple[str, ...] | None:
    """Return the path of the conversation that a machine is or wraps, or None if there is none."""
    path: tuple[str, ...] = ()
    while hasattr(machine, "join_running") and hasattr(machine, "flow"):
        machine, path = machine.flow, (*path, "flow")
    return path if isinstance(machine, Conversation) else None


def _may_be_too_long(error: Exception | None, chain: Chain, taken: Sequence[UserMessage]) -> bool:
    """Return True if the chain's size is the likely cause of a refusal that names no known one."""
    if not (isinstance(error, ModelError) and str(error).endswith(UNKNOWN_CAUSE)):
        return False
    has_files = any(item.message.attachments for item in taken)
    return not has_files and chain_tokens(chain) > FITS_ANY_CONTEXT


def _user_message(event: Event) -> UserMessage | None:
    """Return the user's message in an event, unless it is empty."""
    if not (isinstance(event, Call | Cast) and isinstance(event.message, str | User)):
        return None
    message = User(event.message) if isinstance(event.message, str) else event.message
    if not (message.text.strip() or message.attachments):
        return None
    if isinstance(message, ClientMessage):
        message = User(message.text, message.attachments)
    return UserMessage(message, event.caller if isinstance(event, Call) else None)


def _ready_for(event: Any, data: ConversationData) -> ConversationData:
    """Apply a front end's edit, tools and state. Any other message has no front end's tools."""
    message, chain, asked = event.message, data.chain, data.asked
    memory = tuple(value for value in asked.memory if not isinstance(value, ClientTools))
    if isinstance(message, ClientMessage):
        for receipt in data.receipts:
            if receipt.id == message.id and (earlier := before_edit(asked, receipt)) is not asked:
                chain = asked = earlier
        brought = ClientTools(message.tools) if message.tools else None, message.state
        memory = Chain(memory=memory).with_memory(*(v for v in brought if v is not None)).memory
    elif len(memory) == len(asked.memory):
        return data
    return replace(data, chain=replace(chain, memory=memory), asked=replace(asked, memory=memory))


def _with_receipt(
    data: ConversationData, event: Any, starts_turn: bool = False
) -> tuple[ConversationData, list[Action]]:
    """Keep a receipt for a front end's message, and return the action that emits it."""
    if not isinstance(event.message, ClientMessage):
        return data, []
    receipt = receipt_for(event.message, data.asked if starts_turn else None)
    others = [other for other in data.receipts if other.id != receipt.id]
    return replace(data, receipts=(*others, receipt)[-MAX_RECEIPTS:]), [emit(receipt)]


def _record_said(incoming: UserMessage) -> None:
    """Let rules know of a message that a turn has taken. One that still waits is not said yet."""
    if (step := current_step()).blueprint.enforcer:
        step.blueprint.enforcer.say(step, incoming.message.text)


def _oldest_question() -> Question | None:
    return next((request for request in waiting_inside() if isinstance(request, Question)), None)


def _answer_question(
    question: Question, incoming: UserMessage, data: ConversationData, receipt: list[Action]
) -> Next[ConversationData]:
    """Take a message as the answer, and then as one that the running turn must reply to."""
    text, files = incoming.message.text, incoming.message.attachments
    try:
        value = text if files and question.schema == TEXT else checked_answer(question, text)
    except ValueError as error:
        return _turn_away(incoming, error)
    answer = GiveAnswer(question.id, UserAnswer(value, attachments=files))
    return keep(*receipt, answer, data=replace(data, taken=(*data.taken, incoming)))


def _turn_away(incoming: UserMessage, error: Exception) -> Next[ConversationData]:
    """Refuse a message. It is not deduplicated, so a resend may reuse its id."""
    refusal = [ReplyAction(incoming.caller, rejection(error))] if incoming.caller else []
    return keep(emit(Answered((incoming.message.text,), None, error)), *refusal)


def _answer_all(taken: Sequence[UserMessage], output: Any, error: Exception | None) -> list[Action]:
    """Reply to each caller. Emit the answer too, because a caller's process may have died."""
    event = emit(Answered(tuple(item.message.text for item in taken), output, error))
    callers = [item.caller for item in taken if item.caller]
    return [event, *(refuse(to, error) if error else reply(to, output) for to in callers)]


def _adds_nothing(chain: Chain, before: Chain) -> bool:
    return chain.messages == before.messages[: len(chain)]


def _drop_unanswered(chain: Chain) -> Chain:
    """Cut the chain at the first question that the model has not replied to. Earlier notes stay."""
    length = len(chain)
    for back, message in enumerate(reversed(chain.messages), 1):
        if not isinstance(message, User):
            break
        if not message.note:
            length = len(chain) - back
    return chain.fork(length)


def _first_model(flow: AnyMachine) -> Model | None:
    models = (getattr(info.machine, "model", None) for info in blueprint(flow).root.subtree())
    return next((model for model in models if isinstance(model, Model)), None)


def _with_every_hook(flow: AnyMachine) -> Requester:
    """Return a requester with the request hooks of all the agents in a flow, each once."""
    machines = (info.machine for info in blueprint(flow).root.subtree())
    agents: list[Any] = [
        m for m in machines if isinstance(getattr(m, "_requester", None), Requester)
    ]
    before = {id(hook): hook for agent in agents for hook in agent.before_model}
    after = {id(hook): hook for agent in agents for hook in agent.after_model}
    return Requester(None, before.values(), after.values())
