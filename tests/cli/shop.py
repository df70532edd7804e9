"""The tools and machines that the command's tests load. They work in the current folder."""

import asyncio
import time
from dataclasses import dataclass
from pathlib import Path

from clickpen import (
    Budget,
    Cast,
    Conversation,
    Done,
    Machine,
    ReAct,
    Team,
    Timeout,
    approval,
    goto,
    keep,
    state,
    state_timeout,
    task,
    tool,
)
from clickpen.flows import question_tool
from clickpen.llm import ModelError, ToolResult
from clickpen.supervision import Child, Supervisor
from clickpen.testing import ScriptedModel, calls


def note(line):
    with Path("ledger").open("a", encoding="utf-8") as file:
        print(line, file=file)


@tool(approval=lambda amount: amount > 100 and "it is above $100")
def refund(amount: int, to: str = "ada") -> str:
    note(f"refund {amount} {to}")
    return f"Refunded {amount} to {to}."


@tool
def ship() -> str:
    """Takes until there is a file called `go`."""
    note("ship")
    print("shipping", flush=True)
    while not Path("go").exists():
        time.sleep(0.02)
    return "Shipped."


def obey(chain):
    """Makes the calls that a message names, and repeats their results or the message."""
    if isinstance(chain[-1], ToolResult):
        return chain[-1].text
    match chain[-1].text.split():
        case ["refund", *amounts]:
            return calls(*(("refund", {"amount": int(each)}) for each in amounts))
        case ["ship"]:
            return calls(("ship", {}))
        case ["choose", *topics]:
            return calls(*(("choose", {"question": f"{t}?", "choices": COLOURS}) for t in topics))
        case ["fail"]:
            return ModelError("the model is down")
    return f"{len(chain)}: {chain[-1].text}"


COLOURS = ["red", "blue"]
model = ScriptedModel(*[obey] * 50)
team = Team(
    {
        "door": ReAct(ScriptedModel(calls(("transfer_to_painter", {})))),
        "painter": ReAct(model, tools=[question_tool("choose", choices=True)]),
    },
    handoffs={"door": ["painter"]},
)
painter = team.agents["painter"]
studio = Conversation(painter)
agent = ReAct(model, tools=[refund, ship])
hasty = ReAct(model, tools=[refund], approval_timeout=0.5)
desk = Conversation(agent)
capped = Budget(desk, requests=2)
brief = Conversation(agent, idle_timeout=0)


@dataclass(frozen=True)
class Add:
    count: int


@dataclass(frozen=True)
class Take:
    count: int


@dataclass(frozen=True)
class Close:
    after: float = 0


class Till(Machine[None, int, int]):
    accepts = Add | Take | Close | dict[str, list[int]]

    def init(self, input):
        return goto(self.open, data=0)

    @state(to=["closing"])
    def open(self, event, total):
        match event:
            case Cast(Add(count)):
                return keep(data=total + count)
            case Cast(Take(count)) if count > total and not Path("overdraft").exists():
                raise ValueError("the till is short\x07")
            case Cast(Take(count)):
                return keep(data=total - count)
            case Cast({"coins": coins}):
                return keep(data=total + sum(coins))
            case Cast(Close(after)):
                return goto(self.closing, state_timeout(after))

    @state
    def closing(self, event, total):
        return self.stop(total) if isinstance(event, Timeout) else keep()


class Order(Machine[None, int, str]):
    """Packs while it waits for a person."""

    def init(self, input):
        return goto(self.working, approval("send", {}), task(self.pack), data=0)

    async def pack(self) -> None:
        await asyncio.sleep(0.3)
        note("packed")

    @state
    def working(self, event, count):
        assert isinstance(event, Done)
        return self.stop("sent") if count else keep(data=1)


tills = Supervisor({"till": Child(Till(), resume=True)}, max_restarts=50)
