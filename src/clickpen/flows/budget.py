"""Budget: one limit on requests, tokens and time, for a flow and all that it starts.

A request is counted when it is allowed, so flows that run side by side cannot overshoot together.
The budget ends the run itself, so no flow inside it can take its refusal for a passing failure.
"""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field, replace
from datetime import timedelta
from typing import Any

from clickpen.core.actions import consult, delegate, internal, refuse, reply, state_timeout
from clickpen.core.events import Call, Done, Dropped, Event, Failed, Internal, Request, Timeout
from clickpen.core.machine import AnyMachine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.states import state
from clickpen.flows.agent import Agent, as_chain, check_flow, input_for, outcome_of, ticket
from clickpen.flows.protocol import AfterModel, BeforeModel, LimitReached, Outcome
from clickpen.llm.chain import Chain
from clickpen.llm.messages import Usage


class BudgetExceeded(LimitReached):
    """The budget ran out before the work was done."""


@dataclass(frozen=True)
class Meter(Outcome[Any]):
    waiting: dict[str, Request[Any]] = field(default_factory=dict)  # for any budget further out


class Budget(Agent[str | Chain, Meter, Any]):
    """Runs a flow until it ends or one of these is used up. Its usage is all that it counted."""

    initial = ("spending",)
    answers = BeforeModel | AfterModel

    flow: AnyMachine
    _: KW_ONLY
    requests: int | None = None
    tokens: int | None = None
    seconds: float | timedelta | None = None

    def __post_init__(self) -> None:
        check_flow(self.flow, "a Budget's flow")
        if (self.requests, self.tokens, self.seconds) == (None, None, None):
            raise ValueError("a Budget needs a limit: give requests=, tokens= or seconds=")
        if not all(limit is None or limit >= 0 for limit in (self.requests, self.tokens)):
            raise ValueError("a Budget's limits cannot be negative")
        state_timeout(self.seconds)  # refuses a bad time now

    def init(self, input: str | Chain) -> Next[Meter]:
        chain = as_chain(input)
        begin = delegate(self.flow, input_for(self.flow, chain))
        return goto(
            self.spending, begin, state_timeout(self.seconds), data=Meter(None, chain, Usage())
        )

    @state(to=["stopping", "done"], runs=["flow"])
    def spending(self, event: Event, data: Meter) -> Next[Meter]:
        match event:
            case Call(BeforeModel() as request):
                if self.requests is not None and data.usage.requests >= self.requests:
                    return goto(self.stopping, internal(f"{self.requests:,} requests"))
                if self.tokens is not None and data.usage.tokens >= self.tokens:
                    return goto(self.stopping, internal(f"{self.tokens:,} tokens"))
                return self._count(data, request, Usage(requests=1))
            case Call(AfterModel(usage) as request):
                return self._count(data, request, replace(usage, requests=0))
            case Done(_, key) | Failed(_, key) if key in data.waiting:
                waiting = dict(data.waiting)
                asked = waiting.pop(key)
                go_on = reply(asked, isinstance(asked, BeforeModel) or None)
                answer = refuse(asked, event.error) if isinstance(event, Failed) else go_on
                return keep(answer, data=replace(data, waiting=waiting))
            case Timeout():
                time = (
                    self.seconds.total_seconds()
                    if isinstance(self.seconds, timedelta)
                    else self.seconds
                )
                return goto(self.stopping, internal(f"{time:g} seconds"))
            case Done(result):
                outcome = outcome_of(result, data.chain)
                return self.finish(Meter(outcome.output, outcome.chain, data.usage))
        return self.otherwise("spending", event, data)

    @state
    def stopping(self, event: Event, data: Meter) -> Next[Meter]:
        match event:
            case Dropped(partial):
                return keep(data=self.absorb("stopping", data, partial))
            case Internal(limit):
                return fail(
                    BudgetExceeded(f"the budget of {limit} is spent", data.chain, data.usage)
                )
        return self.otherwise("stopping", event, data)

    def absorb(self, state: str, data: Meter, inner: object) -> Meter:
        return replace(data, chain=inner.chain) if isinstance(inner, Outcome) else data

    def _count(self, data: Meter, request: Request[Any], usage: Usage) -> Next[Meter]:
        key = ticket(request)
        data = replace(data, usage=data.usage + usage, waiting=data.waiting | {key: request})
        return keep(consult(request, key=key), data=data)
