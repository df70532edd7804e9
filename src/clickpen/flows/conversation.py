"""Conversation: idle -> working -> (summarizing) -> idle, for as long as someone talks.

A message that must wait is a postponed event, never a list in the data, so the engine keeps it in
order and hands it back. Each message that a turn takes is answered once, when that turn ends. The
chain in the data is that of the last turn that ended: sendable, and past any guardrail.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from typing import Any, ClassVar, Literal, get_args

from clickpen.core.actions import (
    cancel,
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
from clickpen.core.errors import Failure, Overloaded, Stopped, explain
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
from clickpen.core.orders import Action, Answer
from clickpen.core.routing import turned_away
from clickpen.core.states import state
from clickpen.flows.agent import as_model, check_flow, gets_text, input_for
from clickpen.flows.protocol import AfterModel, Outcome, Steering
from clickpen.flows.turn import doubts_in
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Assistant, Reply, Usage, User
from clickpen.llm.model import SUMMARY, SUMMARY_LEAD, Model
from clickpen.llm.output import represent
from clickpen.llm.reading import estimate, tokens

MidTurn = Literal["queue", "steer", "interrupt", "refuse"]

SUMMARY_SECONDS = 300  # messages wait for a summary, so it cannot take for ever
MAX_DOUBTS = 20  # calls of unknown outcome that are kept through a summary


@dataclass(frozen=True)
class CancelTurn(Request[bool]):
    """Ends the running turn, and replies whether there was one. Messages that wait go on."""


@dataclass(frozen=True)
class GetChain(Request[Chain]):
    """Replies at once, with the chain as the last turn that ended has left it."""


@dataclass(frozen=True)
class Answered:
    """What a Conversation emits for these messages: the output, or else why there is none."""

    messages: tuple[str, ...]
    output: Any = None
    error: Exception | None = None


@dataclass(frozen=True)
class Said:
    message: User
    caller: Caller | None  # None if it was cast


@dataclass(frozen=True)
class Talk:
    chain: Chain
    asked: Chain  # that chain, and the messages that it has not yet taken in
    usage: Usage = field(default_factory=Usage)
    output: Any = None  # of the last turn that had one
    taken: tuple[Said, ...] = ()  # by the running turn


class Conversation(Machine[Chain | None, Talk, Outcome[Any], Any]):
    """Gives each message, with the chain so far, to a new run of `flow`.

    Call it with text for the answer, or cast. docs/conversation.md explains each field.
    """

    accepts: ClassVar[Any] = str | User | CancelTurn | GetChain
    intercepts: ClassVar[Any] = accepts
    answers: ClassVar[Any] = AfterModel | Steering
    events: ClassVar[Any] = Answered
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

    def __post_init__(self) -> None:
        check_flow(self.flow, "a Conversation's flow")
        if self.mid_turn not in get_args(MidTurn):
            raise ValueError(f"mid_turn is one of {get_args(MidTurn)}, not {self.mid_turn!r}")
        for name, value in (("summarize_at", self.summarize_at), ("keep", self.keep)):
            if value is not None and not value >= 1:
                raise ValueError(f"{name} is at least 1, not {value}")
        state_timeout(self.idle_timeout)  # refuses a bad time now
        model = _first_model(self.flow) if self.model is None else as_model(self.model)
        object.__setattr__(self, "model", model)

    def init(self, input: Chain | None) -> Next[Talk]:
        chain = Chain() if input is None else input
        if len(chain):
            chain.check()
        return self._rest(Talk(chain, chain))

    @state(to=["working"])
    def idle(self, event: Event, talk: Talk) -> Next[Talk]:
        match event:
            case Timeout():
                return self.stop(Outcome(talk.output, talk.chain, talk.usage))
            case _ if said := _said(event):
                talk = replace(talk, asked=talk.asked.add(said.message), taken=(said,))
                input = input_for(self.flow, talk.asked)
                begin = delegate(self.flow, input, key="turn", scope="machine")
                return goto(self.working, begin, data=talk)
            case Call(CancelTurn() as request):
                return keep(reply(request, False))
            case Cast(CancelTurn()):
                return keep()
        return self._otherwise(event, talk)

    @state(to=["steering", "stopping", "summarizing", "idle"], runs=["flow"])
    def working(self, event: Event, talk: Talk) -> Next[Talk]:
        match event:
            case Done(Outcome(output) as outcome):
                return self._end_turn(replace(talk, output=output), self._chain(talk, outcome))
            case Done(output):
                chain = talk.asked.add(*(said.message for said in talk.taken[1:]))
                chain = chain.after(Reply(Assistant(represent(output)), Usage()))
                return self._end_turn(replace(talk, output=output), chain)
            case Failed(error, _, partial):
                chain = self._chain(talk, partial)
                if _would_fail_again(error):
                    chain = _replied(chain)  # what no model takes must not spoil later turns
                return self._end_turn(talk, chain, error)
            case Call(Steering() as request) if self.mid_turn == "steer":
                if request.is_open(self.run_id):
                    return goto(self.steering, state_timeout(0, (request, len(talk.taken))))
            case Call(CancelTurn() as request):
                stop = cancel("turn"), internal("cancelled")
                return goto(self.stopping, reply(request, True), *stop)
            case Cast(CancelTurn()):
                return goto(self.stopping, cancel("turn"), internal("cancelled"))
            case _ if (said := _said(event)) and self.mid_turn == "refuse":
                busy = Overloaded("a turn is running: send this again when it has ended")
                # Turned away, and so not remembered by its id, which the resend may have too.
                unread = [Answer(said.caller, turned_away(busy))] if said.caller else []
                return keep(emit(Answered((said.message.text,), None, busy)), *unread)
            case _ if said and self.mid_turn == "interrupt":
                return goto(self.stopping, cancel("turn"), internal("interrupted"), postpone())
        return self._otherwise(event, talk)

    @state(to=["working"])
    def steering(self, event: Event, talk: Talk) -> Next[Talk]:
        """Hand over the postponed messages, which come back before the zero timeout does."""
        match event:
            case Timeout((request, known)):
                messages = tuple(said.message for said in talk.taken[known:])
                return goto(self.working, reply(request, messages))
            case _ if said := _said(event):
                return keep(data=replace(talk, taken=(*talk.taken, said)))
        return self._otherwise(event, talk)

    @state(to=["summarizing", "idle"])
    def stopping(self, event: Event, talk: Talk) -> Next[Talk]:
        """Keep what the turn had. After an interruption, that includes an unanswered question."""
        match event:
            case Dropped(partial) if not _adds_nothing(self._chain(talk, partial), talk.chain):
                chain = self._chain(talk, partial)
                return keep(data=replace(talk, chain=chain, asked=chain))
            case Internal("interrupted"):
                answers = _answer(talk.taken, None, Stopped("a later message interrupted the turn"))
                return self._rest(replace(talk, taken=()), *answers)
            case Internal():  # the next turn must not carry out a request that was taken back
                return self._end_turn(talk, _replied(talk.chain), Stopped("the turn was cancelled"))
        return self._otherwise(event, talk)

    @state(to=["idle"])
    def summarizing(self, event: Event, talk: Talk) -> Next[Talk]:
        match event:
            case Done(Outcome(_, chain, cost)):
                return self._rest(replace(talk, chain=chain, asked=chain, usage=talk.usage + cost))
            case Failed(error):
                why = Failure(f"the summary failed, so the chain stays whole: {explain(error)}")
                return self._rest(talk, emit(why))
            case Call(CancelTurn()) | Cast(CancelTurn()):  # it may be for a message that waits
                return self._rest(talk, postpone())
        return self._otherwise(event, talk)

    async def summarize(self, chain: Chain, count: int) -> Outcome[None]:
        """The shorter chain. Calls of unknown outcome stay, so that a repeat is still noticed."""
        assert isinstance(self.model, Model)
        short = await self.model.summarize(
            replace(chain, usage=Usage()),
            keep=count,
            prompt=self.summary_prompt,
            lead=self.summary_lead,
        )
        if not short.usage.requests:  # there was nothing to leave out
            return Outcome(None, chain, Usage())
        kept = doubts_in(short)
        left_out = [doubt for doubt in doubts_in(chain) if doubt not in kept]
        start = Chain(chain.system, usage=chain.usage + short.usage).add(short[0])
        for doubt in left_out[-MAX_DOUBTS:]:
            start = start.add(Assistant(calls=(doubt.call,)), doubt.result)
        return Outcome(None, start.add(*short[1:]), short.usage)

    def settle(self, state: str, talk: Talk, inner: Any) -> Outcome[None]:
        chain = self._chain(talk, inner)
        return Outcome(None, talk.chain if _adds_nothing(chain, talk.chain) else chain, talk.usage)

    def _chain(self, talk: Talk, left: object) -> Chain:
        """The chain as a turn has left it. A flow that shows none has added nothing."""
        if not isinstance(left, Outcome):
            return talk.chain
        chain = left.chain
        if gets_text(self.flow):
            chain = talk.asked.add(*chain[1:]) if len(chain) else talk.chain
        return chain.fork(len(chain))  # less any call that a machine of the user's has left open

    def _otherwise(self, event: Event, talk: Talk) -> Next[Talk]:
        match event:
            case Call(GetChain() as request):
                return keep(reply(request, talk.chain))
            case Call(AfterModel(cost) as request):
                return keep(reply(request, None), data=replace(talk, usage=talk.usage + cost))
            case Call(Steering() as request):
                return keep(reply(request, ()))
            case Call(str() | User()) | Cast(str() | User()) if not _said(event):
                blank = Said(User(""), event.caller if isinstance(event, Call) else None)
                return keep(*_answer([blank], None, ValueError("the message is empty")))
            case Call(str() | User() | CancelTurn()) | Cast(str() | User() | CancelTurn()):
                return keep(postpone())
        return None

    def _end_turn(self, talk: Talk, chain: Chain, error: Exception | None = None) -> Next[Talk]:
        answers = _answer(talk.taken, None if error else talk.output, error)
        talk = replace(talk, chain=chain, asked=chain, taken=())
        full = isinstance(error, ChainTooLong)  # or else every later turn would fail too
        if self.model and self.summarize_at and (full or _size(chain) > self.summarize_at):
            count = 1 if full else self.keep
            shorten = task(self.summarize, chain, count, timeout=SUMMARY_SECONDS, idempotent=True)
            return goto(self.summarizing, *answers, shorten, data=talk)
        return self._rest(talk, *answers)

    def _rest(self, talk: Talk, *actions: Action) -> Next[Talk]:
        return goto(self.idle, *actions, state_timeout(self.idle_timeout), data=talk)


def _said(event: Event) -> Said | None:
    """The user's message in an event, unless it is empty."""
    if not (isinstance(event, Call | Cast) and isinstance(event.message, str | User)):
        return None
    message = User(event.message) if isinstance(event.message, str) else event.message
    if not (message.text.strip() or message.attachments):
        return None
    return Said(message, event.caller if isinstance(event, Call) else None)


def _answer(taken: Sequence[Said], output: Any, error: Exception | None) -> list[Action]:
    """Reply to those who called, and emit for all: a caller may have gone with its process."""
    told = emit(Answered(tuple(said.message.text for said in taken), output, error))
    callers = [said.caller for said in taken if said.caller]
    return [told, *(refuse(to, error) if error else reply(to, output) for to in callers)]


def _adds_nothing(chain: Chain, before: Chain) -> bool:
    return chain.messages == before.messages[: len(chain)]


def _replied(chain: Chain) -> Chain:
    """A chain up to the first question that the model has not replied to. Earlier notes stay."""
    length = len(chain)
    for back, message in enumerate(reversed(chain.messages), 1):
        if not isinstance(message, User):
            break
        if not message.note:
            length = len(chain) - back
    return chain.fork(length)


def _would_fail_again(error: Exception) -> bool:
    return isinstance(error, ModelError) and not isinstance(error, ModelUnavailable)


def _size(chain: Chain) -> int:
    return sum(tokens(message, estimate) for message in chain)


def _first_model(flow: AnyMachine) -> Model | None:
    models = (getattr(each.machine, "model", None) for each in blueprint(flow).root.family())
    return next((model for model in models if isinstance(model, Model)), None)
