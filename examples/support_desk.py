"""A shop's support desk: orders in SQLite, routing, and refunds that a manager may have to approve.

clickpen chat examples/support_desk.py:desk --store runs.db --id ada
clickpen approve ada --store runs.db
clickpen worker examples/support_desk.py:desk --store runs.db

The orders are in shop.db, or where SHOP_DB says. A refund that waits gets a notice, a reminder
after a day and an escalation after three: all are rows in the table `notices`, for a mailer.
There is no log-in: a real shop would give its tools the customer, as `Context[Customer]`.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import timedelta
from decimal import Decimal
from typing import Annotated

from pydantic import Field

from clickpen import (
    Answer,
    Budget,
    Conversation,
    Guardrail,
    IdempotencyKey,
    Live,
    Notice,
    Notify,
    ReAct,
    Router,
    tool,
)
from clickpen.flows import ByPattern
from clickpen.rules import Ask, Past, rule

LIMIT = 100  # dollars; a manager approves what takes a conversation's refunds above this
REMINDERS = timedelta(days=1), timedelta(days=3)

SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, item TEXT, cents INTEGER, status TEXT);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, order_id INTEGER, cents INTEGER);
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


@tool(idempotent=True)  # the key makes a repeat after a crash harmless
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
        if refunded > price:  # raising rolls the refund back
            raise ValueError(f"that is more than the price, ${price:.2f}")
    return f"Refunded ${amount:.2f} on order {order}."


@rule(refund)
def within_limit(amount: float, past: Past) -> Ask | None:
    total = amount + sum(call.args["amount"] for call in past.calls(refund))
    return Ask(f"it is above ${LIMIT} in all") if total > LIMIT else None


def chase(notice: Notice, key: IdempotencyKey, shop: Live[Shop]) -> None:
    """Tell the manager at once and after a day, and the director after three."""
    recipient = "director" if notice.reminder == 2 else "manager"
    shop.add_notice(key, recipient, f"In conversation {notice.run}, this waits: {notice.request}")


SYSTEM = "You work at the support desk of a shop for coffee gear. Be brief."

refunds = ReAct(tools=[order_status, refund], system=SYSTEM, approval_timeout=timedelta(days=7))
guarded = Guardrail(refunds, rules=[within_limit])
routes = {
    "refunds": Notify(Budget(guarded, requests=10, seconds=600), chase, remind=REMINDERS),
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
