"""Machines to supervise, which do as they are told and note down what happens to them."""

import asyncio
from collections.abc import Callable

from clickpen import (
    Call,
    Cast,
    Done,
    Info,
    Machine,
    Timeout,
    fail,
    goto,
    keep,
    postpone,
    reply,
    state,
    state_timeout,
    task,
)
from clickpen.supervision import ListChildren, Shutdown
from tests.machines import nothing


class Worker(Machine[int | None, int, int]):
    """Adds up the numbers that it is sent. Its task takes `cleanup` seconds to be cancelled."""

    accepts = str | int

    name: str = ""
    note: Callable = nothing
    cleanup: float = 0
    broken: Callable = nothing  # whether "shaky" crashes it now

    def init(self, total):
        if total == -1:
            raise ValueError("cannot start")
        self.note(f"+{self.name}")
        return goto(self.working, task(self.idle), data=total or 0)

    async def idle(self):
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(self.cleanup)

    @state
    def working(self, event, total):
        match event:
            case Cast(int(number)):
                return keep(data=total + number)
            case Call(int(number), caller):
                return keep(reply(caller, total + number), data=total + number)
            case Call("hold"):
                return keep()
            case Call("later") | Cast("later"):
                return keep(postpone())
            case Call("crash") | Cast("crash"):
                raise ValueError("boom")
            case Cast("shaky"):
                return keep(data=total + 100 // (not self.broken()))
            case Cast("fail"):
                return fail("gave up")
            case Cast("finish"):
                return self.stop(total)
        return None

    def terminate(self, outcome, state, total):
        self.note(f"-{self.name}")


class Tidy(Worker):
    """Takes `needs` seconds to end by itself when it is asked to."""

    accepts = str | int | Shutdown

    needs: float = 1

    @state
    def working(self, event, total):
        match event:
            case Info(Shutdown()):
                return keep(state_timeout(self.needs))
            case Timeout():
                return self.stop(total)
        return Worker.working.function(self, event, total)

    def terminate(self, outcome, state, total):
        self.note(f"-{self.name} {'done' if isinstance(outcome, Done) else 'cut'} at {self.now:g}")


class Notes(list):
    def workers(self, names, kind=Worker, **fields):
        return {name: kind(name, self.append, **fields) for name in names}

    def take(self):
        taken = " ".join(self)
        self.clear()
        return taken


def now():
    return round(asyncio.get_running_loop().time(), 6)


async def quiet():
    """Let all happen that needs no time."""
    for _ in range(100):
        await asyncio.sleep(0)


async def tell(runtime, name, message):
    await (await runtime.whereis(name)).cast(message)
    await quiet()


async def total(runtime, name):
    return await (await runtime.whereis(name)).call(0)


async def statuses(supervisor):
    return await supervisor.call(ListChildren())
