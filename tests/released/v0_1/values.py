"""Values that users may have stored or pickled, beyond those that the stored runs hold."""

import datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import clickpen as c
from clickpen import core, flows, llm, runtime, stateless, supervision
from clickpen.core import signals
from tests.released.v0_1.program import SWITCH, Light, Shop

USAGE = llm.Usage(1, 10, 2, 4)
CALL = llm.ToolCall("c1", "pay", '{"n": 1}')
CALLER = c.Caller("1", "run")
CHAIN = c.Chain("Be brief.", usage=USAGE).add(
    llm.User("Pay.", (llm.Image(b"\x89PNG", "image/png"), llm.Document(b"text", "text/plain"))),
    llm.Assistant("Paying.", (CALL,), llm.Native("anthropic", '[{"type": "thinking"}]')),
    llm.ToolResult("c1", "declined", True),
    llm.User("Try again.", note=True),
)

PICKLED = [
    CHAIN,
    llm.Reply(CHAIN[1], USAGE, "length"),
    c.Outcome("paid", CHAIN, USAGE),
    c.Decision(True, by="ann"),
    c.Retry(3, backoff=2),
]
PICKLED_TABLE = SWITCH, SWITCH.start(Light.ON)

STORED = [
    *PICKLED,
    {1: {2.5, None}, "$": (b"\0", float("inf"), Decimal("1.10"), UUID(int=1), frozenset("a"))},
    [datetime.datetime(2026, 1, 2, 3, tzinfo=datetime.UTC), datetime.timedelta(1, 2)],
    c.Enter("idle"),
    c.Internal("ask"),
    c.Dropped("so far", "turn"),
    flows.BeforeModel(True),
    flows.AfterModel(USAGE),
    flows.Paused((CALL,)),
    flows.Chosen("shop", "shop", CHAIN),
    flows.Block("no"),
    flows.GetChain(),
    signals.Withdrawn(CALLER),
    signals.Stop(),
    signals.Leave(5),
    signals.Revive("input", True, True),
    signals.Restarted(),
    supervision.RetryChild("ann", True),
    supervision.ListChildren(),
    supervision.Shutdown(),
    supervision.Down("ann"),
    stateless.GetAgent(),
    stateless.Resume(),
    c.Crashed("Notebook", "open", "Cast('bug')", ValueError("a bug")),
    c.Raised("HTTPError", "503", ("OSError",), 2.0),
    flows.Blocked("input", "no"),
    flows.NotAccepted("not accepted", CHAIN, USAGE),
    llm.InvalidOutput("no JSON", CHAIN),
    llm.ModelUnavailable("overloaded", 2.0),
    stateless.AgentError("planning", "no such action", "Counter"),
    *(
        error("why")
        for error in (
            *(c.Failure, c.InvalidTransition, c.NotRunning, c.OutcomeUnknown, c.TimedOut),
            *(c.Unhandled, core.InvalidAction, core.InvalidMachine, core.Unstorable),
            *(llm.ChainTooLong, llm.ModelError, llm.ModelRefused, llm.UnsendableChain),
            *(runtime.Overloaded, supervision.NameTaken),
        )
    ),
]


class Everything(c.Machine[None, None, None]):
    """Declares the classes of every built-in machine, so that one codec reads them all."""

    parts: dict[str, Any]

    def init(self, input):
        return c.goto(self.idle)

    @c.state(runs=["parts"])
    def idle(self, event, data):
        return None


def everything():
    shop = Shop()
    routed = c.Router({"shop": shop.agent()}, shop.classify, fallback="shop")
    parts = {
        "chat": c.Conversation(c.Guardrail(routed)),
        "plan": c.Orchestrate(shop),
        "tree": supervision.Supervisor(),
        "server": shop.server(),
    }
    return Everything(parts)
