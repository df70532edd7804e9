"""An order that can be cancelled while its card is being charged. Ordinary tests pass.

clickpen check examples/find_a_race.py:buggy
clickpen check examples/find_a_race.py:fixed
"""

from typing import Literal

from clickpen import Cast, Done, Event, Failed, Machine, Next, goto, keep, state, task
from clickpen.testing import Scenario, Situation


class Order(Machine[None, None, str]):
    accepts = Literal["cancel"]

    def init(self, input: None) -> Next[None]:
        return goto(self.charging, task(self.charge, idempotent=True, scope="machine"))

    @state(to=["cancelling"])
    def charging(self, event: Event, data: None) -> Next[None]:
        match event:
            case Done():
                return self.stop("paid")
            case Failed():
                return self.stop("declined")
            case Cast("cancel"):
                return goto(self.cancelling, task(self.restock, idempotent=True))
        return None

    @state
    def cancelling(self, event: Event, data: None) -> Next[None]:
        match event:
            case Done(key="restock") | Failed(key="restock"):
                return self.stop("cancelled")
        return keep()

    async def charge(self) -> None: ...
    async def restock(self) -> None: ...
    async def refund(self) -> None: ...


class MendedOrder(Order):
    """Waits for the charge to end, and pays it back. A charge that fails may have gone through."""

    @state(to=["undoing"])
    def charging(self, event: Event, data: None) -> Next[None]:
        return goto(self.undoing) if event == Cast("cancel") else super().charging(event, data)

    @state(to=["cancelling"])
    def undoing(self, event: Event, data: None) -> Next[None]:
        match event:
            case Done(key="charge") | Failed(key="charge"):
                return keep(task(self.refund, idempotent=True))
            case Failed(key="refund"):
                return self.stop("refund by hand")
            case Done() | Failed():
                return goto(self.cancelling, task(self.restock, idempotent=True))
        return keep()


def cancelled_orders_cost_nothing(run: Situation) -> bool:
    return run.outcome != Done("cancelled") or run.finished("charge") <= run.finished("refund")


buggy = Scenario(Order(), invariants=[cancelled_orders_cost_nothing])
fixed = Scenario(MendedOrder(), invariants=[cancelled_orders_cost_nothing])
