"""A shop's support desk: orders in SQLite, routing, and refunds that a manager may have to approve.

clickpen chat examples/support_desk.py:desk --store runs.db --id ada
clickpen approve ada --store runs.db
clickpen worker examples/support_desk.py:desk --store runs.db

The orders are in shop.db, or where SHOP_DB says. A refund that waits for a day gets a reminder, and
after three it is escalated: both are rows in the table `notices`, for the shop's mailer to send.
There is no log-in: a real shop would give its tools the customer, as `Context[Customer]`.
"""

import asyncio
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field

from clickpen import (
    Action,
    Answer,
    Budget,
    Call,
    Chain,
    Conversation,
    Done,
    Event,
    Failed,
    IdempotencyKey,
    Live,
    Machine,
    Next,
    Outcome,
    ReAct,
    Retry,
    Router,
    Timeout,
    delegate,
    emit,
    fail,
    get_client,
    goto,
    keep,
    reply,
    state,
    state_timeout,
    task,
    tool,
)
from clickpen.flows import ByPattern, Paused

LIMIT = 100  # dollars; a manager approves a refund above this
REMIND, ESCALATE = timedelta(days=1), timedelta(days=3)

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item TEXT, cents INTEGER, status TEXT);
CREATE TABLE IF NOT EXISTS refunds (key TEXT, order_id INTEGER PRIMARY KEY, cents INTEGER);
CREATE TABLE IF NOT EXISTS notices (key TEXT PRIMARY KEY, recipient TEXT, text TEXT);
INSERT OR IGNORE INTO orders VALUES
    (1042, 'an espresso machine', 24900, 'delivered'),
    (1043, 'a milk jug', 1850, 'delivered'),
    (1044, 'a coffee grinder', 8900, 'on its way');
"""


class Shop:
    """The shop's database. Tools get it as `Live[Shop]`, so a test can give them another."""

    def __init__(self, path: str) -> None:
        self.path = path
        with closing(sqlite3.connect(path)) as db:
            db.executescript(SCHEMA)

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Tools run on threads and in many processes, so each has its own connection."""
        with closing(sqlite3.connect(self.path)) as db, db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    def add_notice(self, key: str, recipient: str, text: str) -> None:
        with self.transaction() as db:
            db.execute("INSERT OR IGNORE INTO notices VALUES (?, ?, ?)", (key, recipient, text))


def provide() -> dict[type, Shop]:
    """The command calls this at its start. In code, write `Runtime(provide=provide)`."""
    return {Shop: Shop(os.environ.get("SHOP_DB", "shop.db"))}


def find(db: sqlite3.Connection, order: int) -> tuple[str, str, Decimal, Decimal]:
    """An order's item, status and price, and how much of that has been refunded."""
    refunded = "SELECT coalesce(sum(cents), 0) FROM refunds WHERE order_id = orders.id"
    query = f"SELECT item, status, cents, ({refunded}) FROM orders WHERE id = ?"
    if (row := db.execute(query, (order,)).fetchone()) is None:
        raise LookupError(f"there is no order {order}")
    return row[0], row[1], Decimal(row[2]) / 100, Decimal(row[3]) / 100


@tool(idempotent=True)
def order_status(order: int, shop: Live[Shop]) -> str:
    """Find out what an order is, where it is and what it cost.

    Args:
        order: The order's number.
    """
    with shop.transaction() as db:
        item, status, price, refunded = find(db, order)
    return f"Order {order}, {item}, is {status}. It cost ${price:.2f}; ${refunded:.2f} is refunded."


def over_limit(amount: float) -> str | None:
    """An order is refunded once, so a large refund cannot pass in parts."""
    return f"it is above ${LIMIT}" if amount > LIMIT else None


@tool(idempotent=True, approval=over_limit)  # the key makes a repeat after a crash harmless
def refund(
    order: int, amount: Annotated[float, Field(ge=0.01)], key: IdempotencyKey, shop: Live[Shop]
) -> str:
    """Give the customer money back.

    Args:
        order: The order's number.
        amount: In dollars.
    """
    cents = round(amount * 100)
    with shop.transaction() as db:
        db.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?)", (key, order, cents))
        _, _, price, refunded = find(db, order)
        if not db.execute("SELECT 1 FROM refunds WHERE key = ?", (key,)).fetchone():
            raise ValueError(f"order {order} has had its one refund, of ${refunded:.2f}")
        if refunded > price:  # raising rolls the refund back
            raise ValueError(f"that is more than the price, ${price:.2f}")
    return f"Refunded ${amount:.2f} on order {order}."


@dataclass(frozen=True)
class Case:
    what: str = ""  # waits for a decision
    escalate_at: float = 0  # by the clock, so that a worker that was down does not put it off
    left: Outcome[Any] | None = None  # by an agent that failed


class Chase(Machine[Chain, Case, Outcome[Any]]):
    """Runs an agent, and chases the people whom it waits for."""

    answers = Paused

    agent: Machine[Chain, Any, Outcome[Any], Any]

    def init(self, chain: Chain) -> Next[Case]:
        return goto(self.working, delegate(self.agent, chain, scope="machine"), data=Case())

    @state(to=["waiting"], runs=["agent"])
    def working(self, event: Event, case: Case) -> Next[Case]:
        match event:
            case Call(Paused(calls) as notice):
                what = ", ".join(f"{call.name}({call.arguments})" for call in calls)
                wait = reply(notice, None), state_timeout(REMIND)
                due = self.now + ESCALATE.total_seconds()
                return goto(self.waiting, *wait, data=Case(what, due))
        return self._otherwise(event)

    @state(to=["reminded", "working"])
    def waiting(self, event: Event, case: Case) -> Next[Case]:
        if isinstance(event, Timeout):
            remind = self._tell("manager", f"Reminder: {case.what} has waited for a day.")
            return goto(self.reminded, *remind, state_timeout(max(0, case.escalate_at - self.now)))
        return self._otherwise(event)

    @state(to=["escalated", "working"])
    def reminded(self, event: Event, case: Case) -> Next[Case]:
        if isinstance(event, Timeout):
            escalate = self._tell("director", f"Escalated: {case.what} has waited for three days.")
            return goto(self.escalated, *escalate)
        return self._otherwise(event)

    @state(to=["working"])
    def escalated(self, event: Event, case: Case) -> Next[Case]:
        return self._otherwise(event)

    def settle(self, state: str, case: Case, inner: Any) -> Any:
        return inner or case.left  # so that a turn which fails does not forget a finished refund

    def live_types(self) -> list[type]:
        return [Shop]

    async def notify(self, recipient: str, text: str) -> None:
        shop, text = await get_client(Shop), f"{text} Conversation: {self.run_id}"
        await asyncio.to_thread(shop.add_notice, self.idempotency_key, recipient, text)

    def _tell(self, recipient: str, text: str) -> list[Action]:
        write = task(self.notify, recipient, text, idempotent=True, retry=Retry(5), scope="machine")
        return [emit(text), write]

    def _otherwise(self, event: Event) -> Next[Case]:
        match event:
            case Call(Paused() as notice):  # the wait is over, and leaving ends its timer
                return goto(self.working, reply(notice, None))
            case Done(key="notify"):
                return keep()
            case Failed(error, "notify"):  # the refund can still be decided
                return keep(emit(f"A notice could not be written: {error}"))
            case Done(Outcome() as outcome):
                return self.stop(outcome)
            case Failed(error, _, partial):
                return fail(error, data=Case(left=partial))
        return None


SYSTEM = "You work at the support desk of a shop for coffee gear. Be brief."

refunds = ReAct(tools=[order_status, refund], system=SYSTEM, approval_timeout=timedelta(days=7))
routes = {
    "refunds": Chase(Budget(refunds, requests=10, seconds=600)),
    "orders": ReAct(tools=[order_status], system=SYSTEM),
    "chat": Answer(system=SYSTEM),
}
patterns = {
    "refunds": r"refund|money back",
    "orders": r"\b(where|when|status|track)",
    "chat": r"^\W*(hello|hi|thanks|thank you|bye)\W*$",
}
router = Router(routes, ByPattern(patterns), fallback="refunds")  # which has every tool
desk = Conversation(router, idle_timeout=timedelta(days=30), summarize_at=4_000)
