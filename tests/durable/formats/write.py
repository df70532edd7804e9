"""Writes the sample store of the current format: `python -m tests.durable.formats.write`.

Once a format is released, its file is never written again. It has a run of each of the library's
machines, stopped in mid-flight, since their data is part of the format too.
"""

import asyncio
import enum
import tempfile
from pathlib import Path

from pydantic import BaseModel

from clickpen import (
    Answer,
    Budget,
    Conversation,
    Guardrail,
    Orchestrate,
    Reflect,
    Router,
    Runtime,
    Table,
    keep,
)
from clickpen.flows import ByPattern
from clickpen.stateless import Agent, Command, Pause, Server
from clickpen.store.database import VERSION
from clickpen.supervision import Supervisor, monitor
from clickpen.testing import ScriptedModel, run_virtual
from tests.durable.machines import Add, Alarm, Book, Work
from tests.flows.shop import Obedient, Shop
from tests.machines import Probe
from tests.stores import connect


class Light(enum.Enum):
    OFF, ON, PRESS = range(3)


class Count(BaseModel):
    total: int = 0


def add(amount: int) -> dict[str, int]:
    return {"total": amount}


class Counter(Agent[Count], actions=[add]):
    pass


def machines(seconds, shop):
    """Work that takes `seconds` is cut off when the store is written."""
    routes = {"shop": shop.parent(), "chat": Answer(Obedient())}
    router = Router(routes, ByPattern({"shop": "^child"}), fallback="chat")
    guarded = Guardrail(router, input=[lambda text: None], output=[lambda text: None])
    critic = ScriptedModel(lambda chain: '{"accepted": true, "feedback": "good"}')
    planner = ScriptedModel('{"value": ["a", "b"]}' if seconds else "merged")
    return {
        "book": Book(lambda self, name: asyncio.sleep(seconds, name), lambda x: seconds and x == 0),
        "desk": Conversation(Budget(guarded, requests=20)),
        "essay": Reflect(Answer(Obedient(seconds)), critic=critic),
        "plan": Orchestrate(planner, Answer(Obedient(seconds))),
        "tree": Supervisor({"leaf": Book(poison=lambda item: seconds and item == 0)}),
        "watcher": Probe(lambda m, s, e, d: keep(data=e.value.name), lambda m: [monitor("named")]),
        "switch": Table({(Light.OFF, Light.PRESS): Light.ON}, initial=Light.OFF),
        "server": Server(Counter()),
    }


async def fill(store):
    kinds = machines(1e6, Shop())
    async with Runtime(store=store, machines=kinds, grace=0) as runtime:

        async def start(kind, id, *messages, input=None, name=None):
            ref = await runtime.spawn(kinds[kind], input, id=id, name=name)
            for message in messages:
                await ref.cast(message)
            return ref

        odd = {"$": b"\0" * 100, 1: {2.5, None}}
        work = Work("safe", True), Work("unsafe"), Alarm("ring", 1000)
        book = await start("book", "open", *work, input=odd, name="named")
        await book.call(Add("x" * 200), id="m1")
        await book.cast("close"), await book.cast(Add("postponed"))
        await start("book", "done", Add(1), "end")
        await start("book", "failed", Add(0))
        await start("desk", "desk", "hello", "child refund 500", "bye")
        await start("essay", "essay", input="Write")
        await start("plan", "plan", input="Plan")
        await start("tree", "tree")
        await (await runtime.whereis("leaf")).cast(Add(0))
        await start("watcher", "watcher")
        await start("switch", "switch", Light.PRESS)
        await start("server", "server", Pause(), Command((add, {"amount": 7})))
        await asyncio.sleep(10)
    async with Runtime(store=store) as runtime:
        await runtime.store.send("open", "open", id="m2")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        run_virtual(fill(path := f"{folder}/runs.db"))
        with connect(path) as db:
            dump = "\n".join(db.iterdump())
    Path(__file__).with_name(f"{VERSION}.sql").write_text(dump + "\n", "utf-8")
