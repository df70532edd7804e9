"""Router: classifying -> answering, by the one route that was chosen."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from enum import Enum
from typing import Any, Generic, TypeVar

from clickpen.core.actions import delegate, emit, task
from clickpen.core.events import Done, Event, Failed
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Next, fail, goto
from clickpen.core.states import state
from clickpen.flows.protocol import AfterModel, Outcome, Steering, builtin_task
from clickpen.flows.wrapper import Wrapper, as_chain, check_flow, input_for, takes
from clickpen.functions import to_text
from clickpen.injection import call_with_context, hints_of, without_memory
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Usage
from clickpen.llm.output import InvalidOutput
from clickpen.llm.text import fill_prompt

C = TypeVar("C", covariant=True)


@dataclass(frozen=True)
class Chosen(Generic[C]):
    """A route, the classifier's whole answer, and the chain. A route may take this as its input."""

    route: str
    choice: C
    chain: Chain


@dataclass(frozen=True)
class Route:
    """The event that a Router emits when it has chosen a route."""

    name: str

    def __str__(self) -> str:
        return f"routed to {self.name}"


@dataclass(frozen=True)
class RouterData(Outcome[Any]):
    system: str | None = None  # the input's system prompt, which is restored after the route
    route: str = ""


class Router(Wrapper[str | Chain, RouterData, Any]):
    """Pass the chain to one of several flows.

    `classify` is a function of the question, or a flow. It returns a route's name, an enum member,
    a value with a `route` field, or None for the fallback.
    """

    initial = ("classifying",)
    main_state = "answering"
    answers = AfterModel | Steering
    events = Wrapper.events | Route | Chosen

    routes: Mapping[str, Any]  # The values are machines, but mypy infers `object` for a mix.
    classify: Callable[..., Any] | AnyMachine
    _: KW_ONLY
    fallback: str
    note: str = "Notes on this request: {fields}"

    def __post_init__(self) -> None:
        for name, flow in self.routes.items():
            if not isinstance(name, str):
                raise TypeError(f"a route's name is text, not {name!r}: use the member's value")
            check_flow(flow, f"the route {name!r}", also=Chosen("", None, Chain()))
        if not callable(self.classify):
            check_flow(self.classify, "classify, unless it is a function,")
        for name in (self.fallback, *getattr(self.classify, "routes", ())):
            if name not in self.routes:
                raise ValueError(f"there is no route {name!r}: the routes are {list(self.routes)}")

    def init(self, input: str | Chain) -> Next[RouterData]:
        chain, classify = as_chain(input), self.classify
        if isinstance(classify, Machine):
            question = input_for(classify, chain.prefill(""))
            start = delegate(classify, question, key="classify", progress="mute")
        else:
            start = task(self.choose, chain.question, idempotent=True)
        return goto(self.classifying, start, data=RouterData(None, chain, Usage(), chain.system))

    @state(to=["answering"], runs=["classify"])
    def classifying(self, event: Event, data: RouterData) -> Next[RouterData]:
        match event:
            case Done(Outcome(choice) | choice):
                return self._start_route(choice, data)
            case Failed(InvalidOutput()):
                return self._start_route(None, data)
        return self.otherwise("classifying", event, data)

    @state(to=["done"], runs=["routes"])
    def answering(self, event: Event, data: RouterData) -> Next[RouterData]:
        if isinstance(event, Done):
            return self.finish(self.merge_result(data, event.value))
        return self.otherwise("answering", event, data)

    def main_flow(self, data: RouterData) -> Any:
        return self.routes[data.route]

    def merge_chain(self, state: str, data: RouterData, inner: object) -> RouterData:
        data = super().merge_chain(state, data, inner)
        return replace(data, chain=data.chain.with_system(data.system))

    @builtin_task
    async def choose(self, question: str) -> Any:
        assert callable(self.classify)
        choice = await call_with_context(self.classify, question, self.context)
        return self._route_name(choice) if isinstance(choice, Enum) else choice

    def extra_types(self) -> Iterable[Any]:
        hints = {} if isinstance(self.classify, Machine) else hints_of(self.classify)
        return [hints.get("return")]

    def context_types(self) -> Iterable[Any]:
        if isinstance(self.classify, Machine):
            return ()
        return without_memory(self.classify).context_types

    def live_types(self) -> Iterable[Any]:
        if isinstance(self.classify, Machine):
            return ()
        return without_memory(self.classify).live_types

    def _route_name(self, choice: object) -> Any:
        name = getattr(choice, "route", choice)
        if isinstance(name, Enum):
            return name.value if name.value in self.routes else name.name
        return name

    def _start_route(self, choice: object, data: RouterData) -> Next[RouterData]:
        name = self._route_name(choice)
        if not (isinstance(name, str) and name in self.routes):
            # A model may guess wrong, but a function that names no route has a bug.
            if name is not None and not isinstance(self.classify, Machine):
                why = f"classify gave {name!r}: the routes are {list(self.routes)}"
                return fail(ValueError(why))
            name = self.fallback
        flow, chain = self.routes[name], data.chain
        input: object = Chosen(name, choice, chain)
        if takes(flow, "") or takes(flow, chain):
            fields = json.loads(to_text(choice)) if hasattr(choice, "route") else {}
            if fields := {key: value for key, value in fields.items() if key != "route"}:
                notes = json.dumps(fields, ensure_ascii=False)
                chain = chain.note(fill_prompt(self.note, fields=notes))
            input = input_for(flow, chain)
        start = delegate(flow, input, key=name)
        data = replace(data, chain=chain, route=name)
        return goto(self.answering, emit(Route(name)), start, data=data)
