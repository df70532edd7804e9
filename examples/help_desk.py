"""clickpen run examples/help_desk.py:desk "Where is order 1042?" (or: clickpen graph)."""

import re

from shop_tools import order_status

from clickpen import Answer, Guardrail, ReAct, Reflect, Router
from clickpen.flows import Block, ByPattern, Rewrite


def no_passwords(text: str) -> Block | None:
    return Block("never send us a password") if "password" in text.lower() else None


def hide_cards(text: str) -> Rewrite:
    return Rewrite(re.sub(r"\b\d(?:[ -]?\d){12,18}\b", "[card]", text))


routes = {"chat": Answer(), "orders": Reflect(ReAct(tools=[order_status]), max_drafts=2)}
router = Router(routes, ByPattern({"chat": r"^\W*(hello|hi|thanks)\W*$"}), fallback="orders")
desk = Guardrail(router, input=[no_passwords, hide_cards], output=[hide_cards])
