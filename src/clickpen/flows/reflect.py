"""Reflect: drafting -> critiquing, and back to drafting until the draft is accepted."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Generic

from clickpen.core.actions import delegate, emit, internal, task
from clickpen.core.events import Done, Event, Internal
from clickpen.core.machine import AnyMachine, InnerFlow, Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.states import state
from clickpen.flows.answer import Answer
from clickpen.flows.protocol import AfterModel, LimitReached, Outcome, Steering, builtin_task
from clickpen.flows.wrapper import T, Wrapper, as_chain, check_flow, input_for, memory_for
from clickpen.injection import call_with_context, without_memory
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Usage
from clickpen.llm.model import Model
from clickpen.llm.output import represent
from clickpen.llm.text import fill_prompt


# A model that acts as the critic reads this docstring, in the schema of its reply.
@dataclass(frozen=True)
class Critique:
    """What is wrong with a draft, if anything, and whether it is good enough."""

    feedback: str
    accepted: bool

    def __str__(self) -> str:
        verdict = "accepts the draft" if self.accepted else "sends the draft back"
        return (
            f"the critic {verdict}: {self.feedback}" if self.feedback else f"the critic {verdict}"
        )


class NotAccepted(LimitReached):
    """The last draft, which ends `chain`, was not accepted either."""


@dataclass(frozen=True)
class ReflectData(Outcome[Any]):
    count: int = 0


class Reflect(Wrapper[str | Chain, ReflectData, T], Generic[T]):
    """Have a flow revise its output until a critic accepts it, and emit each `Critique`.

    The critic is a model, a flow that ends with a `Critique`, or a function of the output that
    returns a `Critique`. The default critic is the flow's own model.
    """

    initial = ("drafting",)
    main_state = "drafting"
    answers = AfterModel | Steering

    flow: InnerFlow[T]
    critic: Model | str | AnyMachine | Callable[..., Any] | None = None
    _: KW_ONLY
    max_drafts: int = 3
    must_accept: bool = False
    review: str = (
        "Review this answer. Accept it if it is correct and complete. If not, say what to change."
        "\n\nRequest: {question}\n\nAnswer: {draft}"
    )
    revise: str = "A reviewer says: {feedback}\n\nGive your whole answer again, revised."

    def __post_init__(self) -> None:
        check_flow(self.flow, "Reflect's flow")
        if not self.max_drafts >= 1:
            raise ValueError(f"max_drafts is at least 1, not {self.max_drafts}")
        critic = getattr(self.flow, "model", None) if self.critic is None else self.critic
        if critic is None:
            raise TypeError(f"{type(self.flow).__name__} has no model of its own: give critic=")
        if isinstance(critic, Model | str):
            object.__setattr__(self, "critic", Answer(critic, output=Critique))
        elif not callable(critic):
            check_flow(critic, "a critic, unless it is a model or a function,")

    def init(self, input: str | Chain) -> Next[ReflectData]:
        return self._start_draft(ReflectData(None, as_chain(input), Usage()))

    @state(to=["critiquing"], runs=["flow"])
    def drafting(self, event: Event, data: ReflectData) -> Next[ReflectData]:
        if not isinstance(event, Done):
            return self.otherwise("drafting", event, data)
        data, critic = self.merge_result(data, event.value), self.critic
        draft = represent(data.output)
        prompt = fill_prompt(self.review, question=data.chain.question, draft=draft)
        if isinstance(critic, Machine):
            input = input_for(critic, as_chain(prompt).with_memory(*memory_for(critic, data.chain)))
            review = delegate(critic, input, key="critic", progress="mute")
        else:
            review = task(self.criticise, data.output, idempotent=True)
        return goto(self.critiquing, review, data=data)

    @state(to=["drafting", "done"], runs=["critic"])
    def critiquing(self, event: Event, data: ReflectData) -> Next[ReflectData]:
        match event:
            case Done(Outcome(Critique() as critique) | (Critique() as critique)):
                return keep(emit(critique), internal(critique))
            case Done(other):
                return fail(TypeError(f"a critic ends with a Critique, not {type(other).__name__}"))
            case Internal(Critique(feedback, accepted)):
                if not accepted and data.count < self.max_drafts:
                    chain = data.chain.note(fill_prompt(self.revise, feedback=feedback))
                    return self._start_draft(replace(data, chain=chain))
                if not accepted and self.must_accept:
                    why = f"draft {data.count} of {self.max_drafts} was not accepted: {feedback}"
                    return fail(NotAccepted(why, data.chain, data.usage))
                return self.finish(data)
        return self.otherwise("critiquing", event, data)

    @builtin_task
    async def criticise(self, output: Any) -> Critique:
        assert callable(self.critic)
        critique: Critique = await call_with_context(self.critic, output, self.context)
        return critique

    def context_types(self) -> Iterable[Any]:
        return without_memory(self.critic).context_types if callable(self.critic) else ()

    def live_types(self) -> Iterable[Any]:
        return without_memory(self.critic).live_types if callable(self.critic) else ()

    def _start_draft(self, data: ReflectData) -> Next[ReflectData]:
        start = delegate(self.flow, input_for(self.flow, data.chain), key="flow")
        return goto(self.drafting, start, data=replace(data, count=data.count + 1))
