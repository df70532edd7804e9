"""`Wrapper`, the base of flows that run other flows, and the rules for nesting any machine.

An inner flow gets the chain, or only the question if it takes only text. If it ends with an
`Outcome`, that outcome's chain is kept. Any other result is added to the chain as a reply. Usage is
summed from `AfterModel` reports, so it is right for any inner machine, however that ends.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from itertools import takewhile
from typing import Any, ClassVar, Generic

from typing_extensions import TypeVar

from clickpen.core.actions import postpone, reply, state_timeout
from clickpen.core.errors import replace_error
from clickpen.core.events import Call, Event, Failed, Timeout
from clickpen.core.joining import RunningFlow
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.states import State, state
from clickpen.core.typecheck import Check, checker, format_type
from clickpen.flows.protocol import (
    AfterModel,
    BeforeModel,
    BeforeTool,
    GetAnswer,
    LimitReached,
    Outcome,
    Steering,
)
from clickpen.flows.request import SystemPrompt
from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import Usage, User
from clickpen.llm.model import Model
from clickpen.llm.names import load_model
from clickpen.llm.output import represent

In = TypeVar("In", contravariant=True)
D = TypeVar("D", covariant=True, bound=Outcome[Any])
T = TypeVar("T", covariant=True, default=Any)
_CHECKERS: dict[int, tuple[Any, Check]] = {}  # Each entry keeps its hint alive, so no id is reused.


class Wrapper(Machine[In, D, Outcome[T], Any], Generic[In, D, T]):
    """The base of a flow around other flows: `Wrapper[Input, Data, Output]`.

    Its data is an `Outcome`, or a subclass, with the chain and usage so far. It replies to
    `GetAnswer` at its end, with its own output. docs/flows.md has an example.
    """

    accepts: ClassVar[Any] = GetAnswer
    intercepts: ClassVar[Any] = GetAnswer
    answers: ClassVar[Any] = AfterModel
    events: ClassVar[Any] = BeforeModel | AfterModel | BeforeTool
    raises: ClassVar[Any] = LimitReached | ModelError | UnsendableChain

    main_state: ClassVar[str] = ""
    """The state whose delegate extends this flow's chain. Other delegates' chains are dropped."""

    def join_running(self, running: RunningFlow) -> Next[D]:
        """Begin around a flow that is running already, after a deploy has added this wrapper.

        By default it calls `init`, and adds the usage so far. Override it if `init` starts other
        work than `flow` and timeouts. docs/deploys.md has an example.
        """
        chain, usage = input_so_far(vars(self)["flow"], running)
        move = self.init(chain if takes(self, chain) else chain.question)  # type: ignore[arg-type]
        if move is None or not isinstance(move.data, Outcome):
            return move
        return replace(move, data=replace(move.data, usage=usage))

    def finish(self, data: D) -> Next[D]:  # type: ignore[misc]
        """Go to `done`, and end the run with this data as its outcome."""
        # Postponed calls are retried before a zero timeout fires, so they all get their replies.
        return goto("done", state_timeout(0), data=data)

    @state
    def done(self, event: Event, data: D) -> Next[D]:  # type: ignore[misc]
        """Reply to the postponed `GetAnswer` calls, then stop."""
        match event:
            case Call(GetAnswer() as request):
                return keep(reply(request, data.output))
            case Timeout():
                return self.stop(Outcome(data.output, data.chain, data.usage))
        return None

    def otherwise(self, state: str, event: Event, data: D) -> Next[D]:  # type: ignore[misc]
        """Handle the events that are common to all states before `done`."""
        match event:
            case Call(GetAnswer()):
                return keep(postpone())
            case Call(AfterModel(usage) as request):
                return keep(reply(request, None), data=replace(data, usage=data.usage + usage))
            case Call(Steering() as request):  # Only the main flow gets the user's new messages.
                return keep(reply(request, None if state == self.main_state else ()))
            case Failed(error, _, partial):
                return self.give_up(state, error, self.merge_chain(state, data, partial))
        return None

    def give_up(self, state: str, error: Exception, data: D) -> Next[D]:  # type: ignore[misc]
        """Fail with an inner flow's error. A limit's error gets this flow's chain and usage."""
        if isinstance(error, LimitReached):
            partial = self.settle(state, data, None)
            error = replace_error(error, chain=partial.chain, usage=partial.usage)
        return fail(error, data=data)

    def main_flow(self, data: D) -> AnyMachine:  # type: ignore[misc]
        """Return the flow that runs in `main_state`. By default it is the field `flow`."""
        flow: AnyMachine = vars(self)["flow"]
        return flow

    def merge_chain(self, state: str, data: D, inner: object) -> D:  # type: ignore[misc]
        """Return the data with the main flow's chain, from its full or partial outcome."""
        if state != self.main_state or not isinstance(inner, Outcome):
            return data
        if gets_text(self.main_flow(data)):  # Its chain starts with a copy of the question.
            return replace(data, chain=data.chain.add(*inner.chain[1:]))
        return replace(data, chain=inner.chain)

    def merge_result(self, data: D, result: object) -> D:  # type: ignore[misc]
        """Return the data with the main flow's result as its output, and in its chain."""
        if isinstance(result, Outcome):
            return replace(self.merge_chain(self.main_state, data, result), output=result.output)
        return replace(data, output=result, chain=data.chain.assistant(represent(result)))

    def settle(self, state: str, data: D, inner: Any) -> Outcome[None]:  # type: ignore[misc]
        data = self.merge_chain(state, data, inner)
        return Outcome(None, data.chain, data.usage)


def as_chain(input: str | Chain, system: SystemPrompt = None) -> Chain:
    """Return a flow's input as a chain, or raise `UnsendableChain`.

    `system` replaces the chain's own if it is text. A function is called later, for each request.
    """
    chain = Chain().user(input) if isinstance(input, str) else input
    chain.check()
    return chain if system is None or callable(system) else chain.with_system(system)


def input_so_far(flow: AnyMachine, running: RunningFlow) -> tuple[Chain, Usage]:
    """Return a running flow's chain up to the latest question, and the flow's usage."""
    partial, outer = running.partial, running.outer
    chain, usage = (
        (partial.chain, partial.usage) if isinstance(partial, Outcome) else (None, Usage())
    )
    if chain is None or gets_text(flow):  # Only the enclosing flow has the earlier messages.
        around = outer.chain if isinstance(outer, Outcome) else getattr(outer, "asked", None)
        chain = around if isinstance(around, Chain) else chain or Chain()
    asked = [n for n, item in enumerate(chain, 1) if isinstance(item, User) and not item.note]
    return chain.fork(asked[-1] if asked else 0), usage


def as_model(model: Model | str | None) -> Model:
    return model if isinstance(model, Model) else load_model(model)


def redefines_a_state(cls: type, abstract: str = "") -> bool:
    """Return True if a class overrides a state of a base. It may define the `abstract` one once."""
    members = (item for base in cls.__mro__ for item in vars(base).items())
    counts = Counter(name for name, value in members if isinstance(value, State))
    return any(count > (2 if name == abstract else 1) for name, count in counts.items())


def takes(flow: AnyMachine, value: object) -> bool:
    hint = flow._types[0]
    if id(hint) not in _CHECKERS:
        _CHECKERS[id(hint)] = hint, checker(hint)
    return _CHECKERS[id(hint)][1](value)


def takes_text(flow: AnyMachine) -> bool:
    """Return True if a flow takes a question, as text or as a chain."""
    return takes(flow, "") or takes(flow, Chain())


def check_flow(flow: object, role: str, *, also: object = "") -> None:
    if not isinstance(flow, Machine):
        kind = f"the class {flow.__name__}" if isinstance(flow, type) else type(flow).__name__
        raise TypeError(f"{role} must be a machine, such as Answer(model), not {kind}")
    if not any(takes(flow, sample) for sample in ("", Chain(), also)):
        name, input = type(flow).__name__, format_type(flow._types[0])
        raise TypeError(f"{role} must take str or Chain, but {name} takes {input}")


def input_for(flow: AnyMachine, chain: Chain) -> str | Chain:
    """Return the chain, or for a flow that takes only text, the question and any later notes."""
    if not gets_text(flow):
        return chain
    from_user = (message for message in reversed(chain.messages) if isinstance(message, User))
    notes = [message.text for message in takewhile(lambda message: message.note, from_user)]
    return "\n\n".join([chain.question, *reversed(notes)]).strip()


def memory_types_in(flow: AnyMachine) -> list[type]:
    """Return the classes that a flow, or any flow inside it, takes as `Memory[...]`."""
    from clickpen.core.blueprint import blueprint  # Importing an agent does not load it.

    machines = (info.machine for info in blueprint(flow).machines.values())
    methods = (getattr(machine, "memory_types", tuple) for machine in machines)
    return list(dict.fromkeys(cls for method in methods for cls in method()))


def memory_for(flow: AnyMachine, chain: Chain) -> list[object]:
    """Return the values in a chain's memory that a flow takes."""
    return [value for value in chain.memory if type(value) in memory_types_in(flow)]


def gets_text(flow: AnyMachine) -> bool:
    """Return True if `input_for` gives this flow the question in place of the chain."""
    return takes(flow, "") and (not takes(flow, Chain()) or takes(flow, object()))
