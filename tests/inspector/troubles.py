"""Machines whose runs go wrong in each way that the timeline must show."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from clickpen import (
    Budget,
    Cast,
    Conversation,
    Event,
    Guardrail,
    Machine,
    Memory,
    Next,
    ReAct,
    Router,
    Team,
    ask_user,
    goto,
    keep,
    postpone,
    spawn,
    state,
    task,
)
from clickpen.flows import FlowTool
from clickpen.llm import ModelError, ModelUnavailable, Reply, Usage
from clickpen.rules import Ask, Block, SendBack, rule
from clickpen.testing import ScriptedModel, calls


def line_of(code):
    lines = Path(__file__).read_text().splitlines()
    return f"troubles.py:{next(n for n, line in enumerate(lines, 1) if code in line)}"


def look_up_order(order: int) -> str:
    """Find an order."""
    return {1: "a kettle"}[order]


def looks_up(order):
    usage = Usage(1, 1_200, 34, dollars=0.0012, models=("thinker",))
    return Reply(calls(("look_up_order", {"order": order})), usage)


def agent(*script, **options):
    return ReAct(ScriptedModel(*script), tools=[look_up_order], **options)


class Gate(Machine[None, None, None]):
    accepts = str

    def init(self, input: None) -> Next[None]:
        return goto(self.shut)

    @state(to=["open"])
    def shut(self, event: Event, data: None) -> Next[None]:
        match event:
            case Cast("open"):
                return goto(self.open)
            case Cast("walk"):
                return keep(postpone())
            case Cast("wave"):
                return keep()
            case Cast("kick"):
                return keep(data=1 // 0)
        return None

    @state
    def open(self, event: Event, data: None) -> Next[None]:
        return keep()


class Divider(Machine[int, None, int]):
    def init(self, input: int) -> Next[None]:
        return self.stop(6 // input)

    @state
    def never(self, event: Event, data: None) -> Next[None]:
        return None


class Tolerant(Machine[None, None, None]):
    """Carries on after its child has crashed, and keeps nothing of the error."""

    accepts = int
    child: Divider

    def init(self, input: None) -> Next[None]:
        return goto(self.ready)

    @state(runs=["child"])
    def ready(self, event: Event, data: None) -> Next[None]:
        if isinstance(event, Cast):
            return keep(spawn(self.child, event.message, key="halver"))
        return keep()


@dataclass
class Cart:
    items: int = 0


def add(cart: Memory[Cart]) -> str:
    """Add an item."""
    cart.items += 1
    return "added"


@rule(look_up_order)
def own_orders(order: int) -> Ask | Block | SendBack | None:
    return {7: Ask("it is old"), 8: SendBack("Ask first."), 9: Block("not theirs")}.get(order)


@rule(look_up_order)
def misspelt(order: int) -> None:
    return {}["limit"]


def no_kettles(output: str) -> Block | None:
    return Block("it names a kettle") if "kettle" in output else None


def routed():
    router = Router(
        {"orders": agent(looks_up(1), "A kettle.")}, lambda text: None, fallback="orders"
    )
    return Conversation(Guardrail(router, output=[lambda output: None]))


def team():
    triage = ReAct(ScriptedModel(calls(("transfer_to_billing", {}))))
    return Conversation(Team({"triage": triage, "billing": agent("$5.")}, {"triage": ["billing"]}))


def ruled(order, **options):
    return Conversation(Guardrail(agent(looks_up(order), "Sorry."), rules=[own_orders]), **options)


def using(tool, *script):
    return Conversation(ReAct(ScriptedModel(*script), tools=[tool]))


def helped():
    helper = FlowTool(agent(looks_up(1), ModelError("no")), "helper", "Helps.")
    return using(helper, calls(("helper", {"input": "Go"})), "Sorry.")


class Slow(Machine[None, None, None]):
    def init(self, input: None) -> Next[None]:
        return goto(self.waiting, task(self.fetch, timeout=0.001, idempotent=True))

    async def fetch(self) -> None:
        await asyncio.Event().wait()

    @state
    def waiting(self, event: Event, data: None) -> Next[None]:
        return keep()


# Each machine, and the messages that it is sent.
RUNS = {
    "budget": (lambda: Conversation(Budget(agent(looks_up(1), "Hi"), requests=1)), "Go"),
    "guard": (lambda: Conversation(Guardrail(agent("A kettle."), output=[no_kettles])), "Go"),
    "model": (lambda: Conversation(agent(ModelUnavailable("busy", 0), ModelError("bad"))), "Go"),
    "tool": (lambda: Conversation(agent(looks_up(2), calls(("nope", {})), "Sorry.")), "Go"),
    "child": (lambda: Tolerant(Divider()), 0),
    "helper": (helped, "Go"),
    "timeout": (Slow,),
    "crash": (Gate, "kick"),
    "unhandled": (Gate, "sing", "wave", "walk", "walk", "open"),
    "ask": (lambda: ruled(7), "Go", "And this"),
    "send_back": (lambda: ruled(8), "Go"),
    "block": (lambda: ruled(9), "Go"),
    "refused": (lambda: ruled(7, mid_turn="refuse"), "Go", "More"),
    "interrupted": (lambda: ruled(7, mid_turn="interrupt"), "Go", "More"),
    "blocked_input": (
        lambda: Conversation(Guardrail(agent("Hello", "Bye"), input=[no_kettles])),
        "Hi",
        "A kettle",
        "Thanks",
    ),
    "rule_crash": (
        lambda: Conversation(Guardrail(agent(looks_up(1), "Sorry."), rules=[misspelt])),
        "Go",
    ),
    "route": (routed, "Go"),
    "team": (team, "Go"),
    "memory": (lambda: using(add, calls(("add", {})), "Done."), "Go"),
    "question": (
        lambda: using(ask_user, calls(("ask_user", {"question": "Which?"})), "Ok"),
        "Go",
        "Red",
    ),
    "summary": (
        lambda: Conversation(agent("Hi " * 50, "Ho " * 50, "Short."), summarize_at=60, keep=2),
        "A",
        "B",
    ),
}
