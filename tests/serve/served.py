"""Machines to serve, and ways to be their client."""

import asyncio
import contextlib
import enum
import json
import socket
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any

import httpx2
import uvicorn
from pydantic import BaseModel, Field

from clickpen import (
    Call,
    Cast,
    Conversation,
    Done,
    Event,
    Failed,
    Machine,
    Next,
    ReAct,
    Request,
    emit,
    fail,
    goto,
    keep,
    postpone,
    refuse,
    reply,
    state,
    task,
    tool,
)
from clickpen.serve import create_app
from clickpen.serve.protocol import DeadlineProtocol
from clickpen.testing import ScriptedModel, calls

TOKEN = "a-token-for-these-tests"


class Coin(enum.Enum):
    COPPER = "copper"
    GOLD = "gold"


class Opening(BaseModel):
    total: Annotated[int, Field(ge=0)] = 0


@dataclass(frozen=True)
class Receipt:
    total: int
    coin: Coin = Coin.COPPER
    day: date = date(2030, 1, 2)


@dataclass(frozen=True)
class Add(Request[Receipt]):
    amount: int


@dataclass(frozen=True)
class Later(Request[int]):
    """Is answered once the till is locked."""


@dataclass(frozen=True)
class Whose(Request[Any]):
    pass


@dataclass(frozen=True)
class Break:
    why: str


class Till(Machine[Opening | None, int, Receipt, Any]):
    accepts = Add | Later | Whose | Break | str
    events = Receipt

    def init(self, opening: Opening | None) -> Next[int]:
        if opening and opening.total == 13:
            return fail("that is unlucky")
        return goto(self.open, data=opening.total if opening else 0)

    async def chatter(self, count: int) -> None:
        for number in range(count):
            self.progress(number)
            await asyncio.sleep(0)

    @state(to=["locked"])
    def open(self, event: Event, total: int) -> Next[int]:
        match event:
            case Call(Add(amount) as add) if amount < 0:
                return keep(refuse(add, "no refunds"))
            case Call(Add(amount) as add):
                receipt = Receipt(total + amount)
                return keep(reply(add, receipt), emit(receipt), data=receipt.total)
            case Cast(Add(amount)):
                return keep(emit(Receipt(total + amount)), data=total + amount)
            case Call(Later()):
                return keep(postpone())
            case Call(Whose() as whose):
                return keep(reply(whose, self.context))
            case Call(Break(why)):
                raise RuntimeError(why)
            case Call("lock", caller):
                return goto(self.locked, reply(caller, None))
            case Cast("chatter") | Done(key="chatter") if total > 0:
                return keep(task(self.chatter, 3), data=total - 1)
            case Done() | Failed() | Cast("close"):
                return self.stop(Receipt(total, Coin.GOLD))
        return None

    @state
    def locked(self, event: Event, total: int) -> Next[int]:
        match event:
            case Call(Later() as later):
                return keep(reply(later, total))
        return None


@tool(approval=True)
def refund(order: int) -> str:
    """Pay an order back."""
    return f"paid {order}"


REFUND = calls(("refund", {"order": 1}))
PAINT = {  # a tool of a front end
    "name": "paint",
    "description": "Change the page's colour.",
    "parameters": {"type": "object", "properties": {"colour": {"type": "string"}}},
}


def echo(chain):
    return chain[-1].text


def agent(*lines, **fields):
    return ReAct(ScriptedModel(*lines), tools=[refund], **fields)


def chat(*lines, **fields):
    return Conversation(agent(*lines), **fields)


def client_of(app, **options):
    """Return a client with no socket. It receives a response only when that is complete."""
    transport = httpx2.ASGITransport(app, client=options.pop("client", ("127.0.0.1", 1)))
    return httpx2.AsyncClient(transport=transport, **{"base_url": "http://localhost"} | options)


@contextlib.asynccontextmanager
async def serving(machines, store, **options):
    app = create_app(machines, store=store, **options)
    async with app.lifespan(), client_of(app) as client:
        yield client


@contextlib.asynccontextmanager
async def listening(machines, store, **options):
    """Serve on a real socket, and yield a client."""
    app, listener = create_app(machines, store=store, **options), socket.socket()
    listener.bind(("127.0.0.1", 0))
    listener.listen()
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(
        uvicorn.Config(app, lifespan="off", log_config=None, ws="none", http=DeadlineProtocol)
    )
    server.capture_signals = contextlib.nullcontext
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    running = asyncio.create_task(server.serve([listener]))
    try:
        async with app.lifespan(), httpx2.AsyncClient(base_url=url, verify=False) as client:
            yield client
    finally:
        server.should_exit = True
        await running


def ok(response, status=200):
    assert response.status_code == status, response.text
    return response.json() if response.content else None


def refused(response, status):
    return ok(response, status)["error"]["message"]


def key(text):
    return {"Idempotency-Key": text}


def add(amount):
    return {"type": "Add", "message": {"amount": amount}}


async def start(client, id="a", headers=None, **body):
    return ok(await client.post("/runs", json={"id": id, **body}, headers=headers), 201)


async def settled(client, id="a", headers=None):
    return ok(await client.get(f"/runs/{id}", params={"wait": 30}, headers=headers))


async def events_of(response):
    """Each server-sent event, as its id, its name and its data."""
    assert response.status_code == 200
    fields = {}
    async for line in response.aiter_lines():
        if line:
            name, _, fields[name] = line.partition(": ")
            continue
        if "data" in fields:
            yield fields.get("id"), fields.get("event"), json.loads(fields["data"])
        fields = {}
