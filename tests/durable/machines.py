"""Machines for the tests of stores, and a way to lose a runtime as if its process had died."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from clickpen import (
    Call,
    Cast,
    Done,
    Failed,
    Machine,
    Request,
    Runtime,
    Timeout,
    approval,
    emit,
    goto,
    keep,
    postpone,
    reply,
    state,
    task,
    timeout,
)
from clickpen.runtime.process import GC_TIMER


@dataclass(frozen=True)
class Read(Request[Any]):
    pass


@dataclass(frozen=True)
class Add(Request[int]):
    item: Any


@dataclass(frozen=True)
class Work:
    name: str
    safe: bool = False


@dataclass(frozen=True)
class Alarm:
    name: str
    after: float


@dataclass(frozen=True)
class Notes:
    items: tuple[Any, ...] = ()


async def no_work(self, name):
    return name


class Book(Machine[Any, Notes, Any, Any]):
    """Notes what happens to it. While `closed`, it postpones what it is to add."""

    accepts = Read | Add | Work | Alarm | str

    body: Callable = no_work
    poison: Callable = lambda item: item == "poison"

    def init(self, input):
        return goto(self.open, data=Notes(() if input is None else (input,)))

    @state(to=["closed"])
    def open(self, event, data):
        match event:
            case Call(Add(item) as asked) | Cast(Add(item) as asked):
                if self.poison(item):
                    raise ValueError("that is poison")
                answer = [reply(asked, len(data.items) + 1)] if asked.caller else []
                return keep(*answer, emit(item), data=noted(data, item))
            case Cast("close"):
                return goto(self.closed)
            case Cast("end"):
                return self.stop(data.items)
            case Cast("ask"):
                return keep(approval("pay", {"amount": 5}))
            case Cast(Work(name, safe)):
                return keep(task(self.work, name, idempotent=safe, scope="machine"))
            case Cast(Alarm(name, after)):
                return keep(timeout(name, after))
        return self._anywhere(event, data)

    @state(to=["open"])
    def closed(self, event, data):
        match event:
            case Call(Add()) | Cast(Add()):
                return keep(postpone())
            case Cast("open"):
                return goto(self.open)
        return self._anywhere(event, data)

    def _anywhere(self, event, data):
        match event:
            case Call(Read() as asked):
                return keep(reply(asked, data.items))
            case Done(value):
                return keep(data=noted(data, value))
            case Failed(ConnectionError()):
                return None
            case Failed(error):
                return keep(data=noted(data, type(error).__name__))
            case Timeout(name):
                return keep(data=noted(data, (name, round(self.now))))
        return None

    async def work(self, name: str) -> str:
        return await self.body(self, name)


def noted(data, item):
    return replace(data, items=(*data.items, item))


async def until(condition, within=10):
    """Wait for what another runtime or a thread will bring about."""
    async with asyncio.timeout(within):
        while not (found := await _value(condition())):
            await asyncio.to_thread(time.sleep, 0.005)
    return found


async def _value(found):
    return await found if asyncio.iscoroutine(found) else found


async def status_is(runtime, id, status):
    async def check():
        return (await runtime.store.run(id)).status == status

    await until(check)


@contextlib.asynccontextmanager
async def doomed(store, **options):
    """A runtime that writes nothing as it ends. Real processes are killed in test_kills.py."""
    runtime = await Runtime(store=store, **{"lease": 0.2} | options).__aenter__()
    try:
        yield runtime
    finally:
        backend = runtime._durable
        backend.worker.closing = True
        backend.worker._heartbeat.stop()
        for process in list(backend.host.processes.values()):
            process.unload()
        GC_TIMER.release()
        await backend.store.__aexit__()
        await backend.host.close()
