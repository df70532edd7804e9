"""Answer: one call to a model, and another only if the reply is not valid."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Generic, Literal

from typing_extensions import TypeForm, TypeVar

from clickpen.core.actions import consult, task
from clickpen.core.current_step import skip_consult
from clickpen.core.events import Done, Event, Request
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.orders import Action
from clickpen.core.retry import Retry
from clickpen.core.states import state
from clickpen.flows.protocol import AfterModel, BeforeModel, Outcome, builtin_task
from clickpen.flows.request import (
    DetailedReply,
    ModelRequest,
    Requester,
    SystemPrompt,
    complete,
    plain,
)
from clickpen.flows.wrapper import Wrapper, as_chain, as_model, redefines_a_state
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Reply, Usage
from clickpen.llm.model import RETRY, Model
from clickpen.llm.output import CORRECTION, Attempt, parser_for

T = TypeVar("T", covariant=True, default=str)


@dataclass(frozen=True)
class AnswerData(Outcome[Any]):
    attempt: Attempt | None = None
    corrected: int = 0


class Answer(Wrapper[str | Chain, AnswerData, T], Generic[T]):
    """`model.ask` as a flow, so that it can be routed to, guarded, budgeted and streamed."""

    initial = ("asking",)

    model: Model | str | None = None
    _: KW_ONLY
    system: SystemPrompt = None
    output: TypeForm[T] = str  # type: ignore[assignment]
    corrections: int = 2
    correction: str = CORRECTION
    retry: Retry = RETRY
    before_model: Sequence[Callable[..., Any]] = ()
    after_model: Sequence[Callable[..., Any]] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", as_model(self.model))
        # These reject a bad hook, and a type that no model can be asked for.
        _ = self._requester, parser_for(self.output)

    def init(self, input: str | Chain) -> Next[AnswerData]:
        data = AnswerData(None, as_chain(input, self.system), Usage())
        return goto(self.asking, self._ask_budgets(data), data=data)

    @state(to=["done"])
    def asking(self, event: Event, data: AnswerData) -> Next[AnswerData]:
        match event, data.attempt:
            case Done(budget, "BeforeModel"), _:
                return keep(self._send(data, budget))
            case Done(Attempt(chain, response) as attempt), _:
                attempt = replace(attempt, reply=plain(response))
                data = replace(
                    data, chain=chain, usage=data.usage + response.usage, attempt=attempt
                )
                if self._skips(report := AfterModel(response.usage)):
                    return self._finish_or_correct(data, attempt)
                return keep(consult(report), data=data)
            case Done(key="AfterModel"), Attempt() as attempt:
                return self._finish_or_correct(data, attempt)
        return self.otherwise("asking", event, data)

    @builtin_task
    async def ask_model(self, chain: Chain, budget: Literal["dollars"] | None = None) -> Attempt:
        expected, model, requester = parser_for(self.output), as_model(self.model), self._requester
        if requester.hooks:
            request, schema = ModelRequest(chain, (), model), expected.schema
            response: Reply = await requester.send(
                request, self.context, self.progress, schema=schema, priced=bool(budget)
            )
            if isinstance(response, DetailedReply) and response.system is not None:
                chain = chain.with_system(response.system or None)
        else:
            response = await complete(model, chain, (), expected.schema, self.progress)
        return expected.parse(chain, response)  # Validators may be impure, so they run here.

    @cached_property
    def _requester(self) -> Requester:
        return Requester(self.system, self.before_model, self.after_model)

    @cached_property
    def _direct(self) -> bool:
        """A subclass that wraps a state may count on each consultation."""
        return not redefines_a_state(type(self))

    def _skips(self, request: Request[Any]) -> bool:
        return self._direct and skip_consult(request)

    def _ask_budgets(self, data: AnswerData) -> Action:
        # A subclass's `init` may change the data that this one returns, so the request waits.
        first = not data.corrected and type(self).init is not Answer.init
        if not first and self._skips(BeforeModel()):
            return self._send(data, None)
        return consult(BeforeModel())

    def _send(self, data: AnswerData, budget: object) -> Action:
        priced = budget == "dollars" and self._requester.may_change_model
        args: tuple[Any, ...] = (data.chain, budget) if priced else (data.chain,)
        return task(self.ask_model, *args, retry=self.retry, idempotent=True)

    def _finish_or_correct(self, data: AnswerData, attempt: Attempt) -> Next[AnswerData]:
        if attempt.problem is None:
            return self.finish(replace(data, output=attempt.value))
        if error := attempt.final_error(self.corrections - data.corrected):
            return fail(error, data=data)
        chain, corrected = attempt.with_correction(self.correction), data.corrected + 1
        data = AnswerData(None, chain, data.usage, corrected=corrected)
        return keep(self._ask_budgets(data), data=data)

    def context_types(self) -> Iterable[Any]:
        return [hint for hook in self._requester.hooks for hint in hook.context_types]

    def live_types(self) -> Iterable[Any]:
        """Return the classes that its prompt and hooks take as `Live[...]`."""
        return [cls for hook in self._requester.hooks for cls in hook.live_types]

    def memory_types(self) -> Iterable[Any]:
        """Return the classes that its prompt and hooks take as `Memory[...]`."""
        return [cls for hook in self._requester.hooks for cls in hook.memory_types]

    def extra_types(self) -> Iterable[Any]:
        return [self.output, *self.memory_types()]
