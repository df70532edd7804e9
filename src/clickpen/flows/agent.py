"""What the flows around other flows have in common, and how any machine fits inside one.

A flow that takes a chain gets the chain, and one that takes only text gets the question. A flow
that ends with an `Outcome` carries the chain on, and any other result is written into it as a
reply. Usage is counted from `AfterModel`, so it adds up through any machine and any ending.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import takewhile
from typing import Any, ClassVar, Generic

from typing_extensions import TypeVar

from clickpen.core.actions import postpone, reply, state_timeout
from clickpen.core.errors import altered
from clickpen.core.events import Call, Event, Failed, Timeout
from clickpen.core.hints import Check, checker, spell
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.states import state
from clickpen.flows.protocol import (
    AfterModel,
    BeforeModel,
    BeforeTool,
    GetAnswer,
    LimitReached,
    Outcome,
    Steering,
)
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import User
from clickpen.llm.model import Model
from clickpen.llm.names import load_model
from clickpen.llm.output import represent

In = TypeVar("In", contravariant=True)
D = TypeVar("D", covariant=True, bound=Outcome[Any])
T = TypeVar("T", covariant=True, default=Any)


class Agent(Machine[In, D, Outcome[T], Any], Generic[In, D, T]):
    """A flow whose data is its outcome so far, and which answers `GetAnswer` itself, at its end."""

    accepts: ClassVar[Any] = GetAnswer
    intercepts: ClassVar[Any] = GetAnswer
    answers: ClassVar[Any] = AfterModel
    events: ClassVar[Any] = BeforeModel | AfterModel | BeforeTool
    raises: ClassVar[Any] = LimitReached | ModelError | UnsendableChain

    leading: ClassVar[str] = ""
    """The state whose delegate carries this flow's own chain on. Others are side conversations."""

    def finish(self, data: D) -> Next[D]:  # type: ignore[misc]
        # Postponed calls come back before a zero timeout does, so each gets its reply first.
        return goto("done", state_timeout(0), data=data)

    @state
    def done(self, event: Event, data: D) -> Next[D]:  # type: ignore[misc]
        match event:
            case Call(GetAnswer() as request):
                return keep(reply(request, data.output))
            case Timeout():
                return self.stop(Outcome(data.output, data.chain, data.usage))
        return None

    def otherwise(self, state: str, event: Event, data: D) -> Next[D]:  # type: ignore[misc]
        """What every state before `done` does with the events that it has no case for."""
        match event:
            case Call(GetAnswer()):
                return keep(postpone())
            case Call(AfterModel(usage) as request):
                return keep(reply(request, None), data=replace(data, usage=data.usage + usage))
            case Call(Steering() as request):  # no classifier or critic takes the user's words
                return keep(reply(request, None if state == self.leading else ()))
            case Failed(error, _, partial):
                return self.give_up(state, error, self.absorb(state, data, partial))
        return None

    def give_up(self, state: str, error: Exception, data: D) -> Next[D]:  # type: ignore[misc]
        """Fail with an error from inside, which now tells how far this flow had come."""
        if isinstance(error, LimitReached):
            so_far = self.settle(state, data, None)
            error = altered(error, chain=so_far.chain, usage=so_far.usage)
        return fail(error, data=data)

    def leader(self, data: D) -> AnyMachine:  # type: ignore[misc]
        """The flow that runs in the leading state."""
        flow: AnyMachine = vars(self)["flow"]
        return flow

    def absorb(self, state: str, data: D, inner: object) -> D:  # type: ignore[misc]
        """The data, with the chain as the leading flow has left it."""
        if state != self.leading or not isinstance(inner, Outcome):
            return data
        if gets_text(self.leader(data)):  # its chain began afresh, with our question
            return replace(data, chain=data.chain.add(*inner.chain[1:]))
        return replace(data, chain=inner.chain)

    def received(self, data: D, result: object) -> D:  # type: ignore[misc]
        """The data, with the leading flow's result as its output."""
        if isinstance(result, Outcome):
            return replace(self.absorb(self.leading, data, result), output=result.output)
        return replace(data, output=result, chain=data.chain.assistant(represent(result)))

    def settle(self, state: str, data: D, inner: Any) -> Outcome[None]:  # type: ignore[misc]
        data = self.absorb(state, data, inner)
        return Outcome(None, data.chain, data.usage)


def as_chain(input: str | Chain, system: str | None = None) -> Chain:
    """A flow's input as a sendable chain, under the flow's system prompt if it has one."""
    chain = Chain().user(input) if isinstance(input, str) else input
    chain.check()
    return chain if system is None else chain.with_system(system)


def as_model(model: Model | str | None) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def takes(flow: AnyMachine, value: object) -> bool:
    """Whether a value is of the flow's input type."""
    return _checker_of(flow._types[0])(value)


def _checker_of(hint: Any) -> Check:
    if id(hint) not in _CHECKERS:
        _CHECKERS[id(hint)] = hint, checker(hint)
    return _CHECKERS[id(hint)][1]


_CHECKERS: dict[int, tuple[Any, Check]] = {}  # one for each class's input type


def check_flow(flow: object, role: str, *, also: object = "") -> None:
    """Raise unless this is a machine that takes text or a chain."""
    if not isinstance(flow, Machine):
        kind = f"the class {flow.__name__}" if isinstance(flow, type) else type(flow).__name__
        raise TypeError(f"{role} must be a machine, such as Answer(model), not {kind}")
    if not any(takes(flow, sample) for sample in ("", Chain(), also)):
        raise TypeError(
            f"{role} must take str or Chain, but {type(flow).__name__} takes "
            f"{spell(flow._types[0])}"
        )


def input_for(flow: AnyMachine, chain: Chain) -> str | Chain:
    """The chain if the flow asks for one; else the question, and the notes that follow it."""
    if not gets_text(flow):
        return chain
    said = (message for message in reversed(chain.messages) if isinstance(message, User))
    notes = [message.text for message in takewhile(lambda message: message.note, said)]
    return "\n\n".join([chain.question, *reversed(notes)]).strip()


def gets_text(flow: AnyMachine) -> bool:
    """Whether a flow is given the question alone, so that its own chain begins with that."""
    return takes(flow, "") and (not takes(flow, Chain()) or takes(flow, object()))
