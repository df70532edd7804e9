"""What the flows around other flows have in common, and how any machine fits inside one.

A flow that takes a chain gets the chain, and one that takes only text gets the question. A flow
that ends with an `Outcome` is believed, and any other result is written into the chain as a reply.
"""

from __future__ import annotations

import re
from dataclasses import replace
from itertools import takewhile
from typing import Any, ClassVar, Generic

from typing_extensions import TypeVar

from clickpen.core.actions import postpone, reply, state_timeout
from clickpen.core.events import Call, Event, Failed, Request, Timeout
from clickpen.core.hints import checker, spell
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
)
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import Usage, User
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
            case Failed(error, _, partial):
                return fail(error, data=self.absorb(state, data, partial))
        return None

    def absorb(self, state: str, data: D, inner: object) -> D:  # type: ignore[misc]
        """The data, with what a flow inside this one has said and spent."""
        if not isinstance(inner, Outcome):
            return data
        chain = inner.chain if state == self.leading else data.chain
        return replace(data, chain=chain, usage=data.usage + inner.usage)

    def settle(self, state: str, data: D, inner: Any) -> Outcome[None] | None:  # type: ignore[misc]
        data = self.absorb(state, data, inner)
        return Outcome(None, data.chain, data.usage)


def as_chain(input: str | Chain, system: str | None = None) -> Chain:
    """A flow's input as a chain, under the flow's system prompt if it has one."""
    chain = Chain().user(input) if isinstance(input, str) else input
    return chain if system is None else chain.with_system(system)


def as_model(model: Model | str | None) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def takes(flow: AnyMachine, value: object) -> bool:
    """Whether a value is of the flow's input type."""
    return checker(flow._types[0])(value)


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
    if takes(flow, chain) and not takes(flow, object()):
        return chain
    said = (message for message in reversed(chain.messages) if isinstance(message, User))
    notes = [message.text for message in takewhile(lambda message: message.note, said)]
    return "\n\n".join([chain.question, *reversed(notes)]).strip()


def outcome_of(result: object, chain: Chain) -> Outcome[Any]:
    """Any flow's result, given the chain that it was asked about."""
    if isinstance(result, Outcome):
        return result
    return Outcome(result, chain.assistant(represent(result)), Usage())


def ticket(request: Request[Any]) -> str:
    """A key for the work that a flow does about one request."""
    return repr(request.caller)


def fill(template: str, **values: object) -> str:
    """A prompt with its `{names}` filled in. Any other braces, there or in a value, stay."""
    return re.sub(r"\{(\w+)\}", lambda found: str(values.get(found[1], found[0])), template)
