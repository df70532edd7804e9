"""Rules: say what must never happen, and then enforce, audit or check it. See docs/rules.md."""

from clickpen.core.record import Verdict
from clickpen.flows.past import Past, PastCall
from clickpen.flows.rule import Rule, rule
from clickpen.flows.verdicts import Ask, Block, SendBack

__all__ = ["Ask", "Block", "Past", "PastCall", "Rule", "SendBack", "Verdict", "rule"]
