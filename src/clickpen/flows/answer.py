"""Answer: one call to a model, and another only if the reply is not valid."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Generic

from typing_extensions import TypeForm, TypeVar

from clickpen.core.actions import consult, task
from clickpen.core.events import Done, Event
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.retry import Retry
from clickpen.core.states import state
from clickpen.flows.protocol import AfterModel, BeforeModel, Outcome, builtin_task
from clickpen.flows.wrapper import Wrapper, as_chain, as_model
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Usage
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
    system: str | None = None
    output: TypeForm[T] = str  # type: ignore[assignment]
    corrections: int = 2
    correction: str = CORRECTION
    retry: Retry = RETRY

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", as_model(self.model))
        parser_for(self.output)  # This rejects a type that no model can be asked for.

    def init(self, input: str | Chain) -> Next[AnswerData]:
        data = AnswerData(None, as_chain(input, self.system), Usage())
        return goto(self.asking, consult(BeforeModel()), data=data)

    @state(to=["done"])
    def asking(self, event: Event, data: AnswerData) -> Next[AnswerData]:
        match event, data.attempt:
            case Done(key="BeforeModel"), _:
                return keep(task(self.ask_model, data.chain, retry=self.retry, idempotent=True))
            case Done(Attempt(chain, response) as attempt), _:
                usage = data.usage + response.usage
                data = replace(data, chain=chain, usage=usage, attempt=attempt)
                return keep(consult(AfterModel(response.usage)), data=data)
            case Done(key="AfterModel"), Attempt(value=value, problem=None):
                return self.finish(replace(data, output=value))
            case Done(key="AfterModel"), Attempt() as attempt:
                if error := attempt.final_error(self.corrections - data.corrected):
                    return fail(error)
                chain, corrected = attempt.with_correction(self.correction), data.corrected + 1
                data = AnswerData(None, chain, data.usage, corrected=corrected)
                return keep(consult(BeforeModel()), data=data)
        return self.otherwise("asking", event, data)

    @builtin_task
    async def ask_model(self, chain: Chain) -> Attempt:
        expected, model = parser_for(self.output), as_model(self.model)
        response = await model.complete(chain, schema=expected.schema, on_text=self.progress)
        return expected.parse(chain, response)  # Validators may be impure, so they run here.

    def extra_types(self) -> Iterable[Any]:
        return [self.output]
