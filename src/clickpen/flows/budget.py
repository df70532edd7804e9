"""Budget: one limit on requests, tokens, dollars and time, for a flow and all that it starts.

A request is counted when it is allowed, so concurrent flows cannot overshoot the limit together.
The budget ends the run itself, so no inner flow can mistake a refusal for a transient failure.
The clock stops during a wait for approval, except for the time of other flows' model requests.
"""

import math
from dataclasses import KW_ONLY, dataclass, replace
from datetime import timedelta
from types import NoneType
from typing import TYPE_CHECKING, Any, Generic, TypeAlias

from clickpen.core.actions import delegate, internal, reply, seconds, state_timeout
from clickpen.core.blueprint import blueprint
from clickpen.core.events import Call, Done, Dropped, Event, Internal, Timeout
from clickpen.core.joining import RunningFlow
from clickpen.core.machine import InnerFlow
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.orders import Action
from clickpen.core.snapshot import lineage, parent_of, root_of
from clickpen.core.states import state
from clickpen.core.typecheck import alternatives
from clickpen.flows.protocol import AfterModel, BeforeModel, LimitReached, Outcome, Paused
from clickpen.flows.wrapper import T, Wrapper, as_chain, check_flow, input_for, input_so_far
from clickpen.llm.chain import Chain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import Usage
from clickpen.llm.model import Model
from clickpen.llm.prices import format_dollars, require_price

_INPUT_OR_NONE = str | Chain | None

if TYPE_CHECKING:
    _Input: TypeAlias = str | Chain | None  # A budget around a conversation takes no input.
else:
    _Input = str | Chain


class BudgetExceeded(LimitReached):
    """The budget ran out before the work was done."""


@dataclass(frozen=True)
class BudgetData(Outcome[Any]):
    replies: int = 0  # `usage.requests` differs, because it counts a request when it is allowed.
    left: float = math.inf  # the seconds that were left at the time `since`
    since: float = 0
    paused: frozenset[str] = frozenset()  # the ids of the runs that wait for a person
    dollars: float = 0  # the known cost, which `usage.dollars` loses at the first unpriced reply
    unpriced: str = ""  # under a limit in dollars, the model of a reply that had no cost
    earlier: Usage | None = None  # the part of `usage` from before a deploy added the budget


class Budget(Wrapper[_Input, BudgetData, T], Generic[T]):
    """Run a flow until it ends, or has used up its `requests`, `tokens`, `dollars` or `seconds`.

    With `dollars`, making the budget raises `ModelError` if a model inside it has no price.
    """

    initial = ("spending",)
    main_state = "spending"
    answers = BeforeModel | AfterModel | Paused

    flow: InnerFlow[T]
    _: KW_ONLY
    requests: int | None = None
    tokens: int | None = None
    dollars: float | None = None
    seconds: float | timedelta | None = None

    def __post_init__(self) -> None:
        check_flow(self.flow, "a Budget's flow")
        if NoneType in alternatives(self.flow._types[0]):  # A conversation starts with no input.
            vars(self)["_types"] = _INPUT_OR_NONE, *self._types[1:]
        if not isinstance(self.dollars, int | float | None) or isinstance(self.dollars, bool):
            raise TypeError(f"a Budget's dollars is an int or float, not {self.dollars!r:.60}")
        limits = self.requests, self.tokens, self.dollars
        if limits == (None, None, None) and self.seconds is None:
            raise ValueError(
                "a Budget needs a limit: give requests=, tokens=, dollars= or seconds="
            )
        if not all(limit is None or limit >= 0 for limit in limits):
            raise ValueError("a Budget's limits cannot be negative")
        state_timeout(self.seconds)  # This rejects a bad duration before any run starts.
        if self.dollars is not None:
            for info in blueprint(self.flow).machines.values():
                for value in vars(info.machine).values():
                    if isinstance(value, Model):
                        require_price(value)

    def init(self, input: str | Chain | None) -> Next[BudgetData]:
        chain = Chain() if input is None else as_chain(input)
        start = delegate(self.flow, None if input is None else input_for(self.flow, chain))
        left = math.inf if self.seconds is None else seconds(self.seconds)
        data = BudgetData(None, chain, Usage(), left=left, since=self.now)
        return goto(self.spending, start, state_timeout(left), data=data)

    def join_running(self, running: RunningFlow) -> Next[BudgetData]:
        """Count from now on. The clock starts once nothing waits for a person."""
        chain, usage = input_so_far(self.flow, running)
        left = math.inf if self.seconds is None else seconds(self.seconds)
        paused = frozenset(parent_of(request.id) for request in running.waiting)
        data = BudgetData(None, chain, usage, 0, left, self.now, paused, earlier=usage)
        clock = state_timeout(None if paused else left)
        return goto(self.spending, delegate(self.flow, None), clock, data=data)

    @state(to=["stopping", "done"], runs=["flow"])
    def spending(self, event: Event, data: BudgetData) -> Next[BudgetData]:
        if data.paused:  # A fork copies the original's run ids, so put them under the current root.
            root = root_of(self.run_id)
            paused = frozenset(root + run.removeprefix(root_of(run)) for run in data.paused)
            data = replace(data, paused=paused)
        match event:
            case Call(BeforeModel() as request, caller):
                requests, tokens = data.usage.requests, data.usage.tokens
                if data.earlier:
                    requests, tokens = (
                        requests - data.earlier.requests,
                        tokens - data.earlier.tokens,
                    )
                if self.requests is not None and requests >= self.requests:
                    return goto(self.stopping, internal(f"{self.requests:,} requests"))
                if self.tokens is not None and tokens >= self.tokens:
                    return goto(self.stopping, internal(f"{self.tokens:,} tokens"))
                if self.dollars is not None and data.dollars >= self.dollars:
                    return goto(self.stopping, internal(format_dollars(self.dollars)))
                if self.dollars is not None and data.unpriced:
                    return fail(_unpriced_error(data.unpriced))
                if self.tokens is not None and data.replies and not data.usage.tokens:
                    return fail(ModelError("the model reports no tokens: budget requests= instead"))
                usage = data.usage + Usage(requests=1)
                # A flow that is dropped while paused never reports the end of its wait. Its
                # parent's next request shows that the wait is over.
                paused = frozenset(run for run in data.paused if caller.run not in lineage(run))
                allow = reply(request, True if self.dollars is None else "dollars")
                return self._update_clock(replace(data, usage=usage), allow, paused)
            case Call(AfterModel(cost) as request):
                data = self._count_reply(data, cost)
                return self._update_clock(data, reply(request, None), data.paused, worked=True)
            case Call(Paused(calls) as request, caller):
                paused = data.paused | {caller.run} if calls else data.paused - {caller.run}
                return self._update_clock(data, reply(request, None), paused)
            case Timeout():
                return goto(self.stopping, internal(f"{seconds(self.seconds):g} seconds"))
            case Done(result):
                return self.finish(self.merge_result(data, result))
        return self.otherwise("spending", event, data)

    @state
    def stopping(self, event: Event, data: BudgetData) -> Next[BudgetData]:
        match event:
            case Dropped(partial):
                return keep(data=self.merge_chain("spending", data, partial))
            case Internal(limit):
                why = f"the budget of {limit} is spent"
                return fail(BudgetExceeded(why, data.chain, data.usage))
        return self.otherwise("stopping", event, data)

    def _count_reply(self, data: BudgetData, cost: Usage) -> BudgetData:
        """An unpriced reply fails only the next request, so a paid-for answer is not discarded."""
        if cost.dollars is not None:  # Without rounding, ten dimes would be less than a dollar.
            data = replace(data, dollars=round(data.dollars + cost.dollars, 12))
        elif self.dollars is not None and (cost.requests or cost.tokens):
            data = replace(data, unpriced=", ".join(cost.models) or "a model")
        usage = data.usage + replace(cost, requests=0)
        return replace(data, usage=usage, replies=data.replies + 1)

    def _update_clock(
        self, data: BudgetData, answer: Action, paused: frozenset[str], *, worked: bool = False
    ) -> Next[BudgetData]:
        """Reply to a flow. Stop the clock if any run is paused, and else restart it."""
        if not (paused or data.paused):
            return keep(answer, data=data)
        spent = self.now - data.since if worked or not data.paused else 0
        left = max(0, data.left - max(0, spent))
        clock = state_timeout(None if paused and left else left)
        return keep(answer, clock, data=replace(data, left=left, since=self.now, paused=paused))


def _unpriced_error(model: str) -> ModelError:
    return ModelError(
        f"a reply of {model} has no cost, so the budget in dollars cannot hold: give the model "
        "price=Price(input=..., output=...), or budget requests= if it reports no tokens"
    )
