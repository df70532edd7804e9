"""Machines that wait in memory: the bytes that each adds to its process, its id included.

Each has answered a call before it is weighed, and answers another after. The runtime is all that
holds them.
"""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence

from benchmarks.processes import measure, mib
from benchmarks.timing import Figures, compared
from clickpen import Call, Event, Machine, Next, Runtime, goto, keep, reply, state

SIZE = 100_000  # machines
PEERS = DEFAULT_PEERS = ("asyncio-task",)  # the usual actor: a task that waits on a queue


class Tally(Machine[None, int, None]):
    accepts = str

    def init(self, input: None) -> Next[int]:
        return goto(self.counting, data=0)

    @state
    def counting(self, event: Event, calls: int) -> Next[int]:
        if isinstance(event, Call):
            return keep(reply(event.caller, calls + 1), data=calls + 1)
        return None


def run(machines: int, peers: Sequence[str]) -> Iterator[Figures]:
    for name in ("clickpen", *peers):
        found = measure(f"{__name__}:{name.replace('-', '_')}", machines)
        yield {"workload": "idle", "peer": name, "machines": machines} | found


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    return compared(figures, "bytes_each", "memory")


async def clickpen(machines: int) -> Figures:
    tally = Tally()

    async def call(id: str) -> object:
        return await (await runtime.get(id)).call("count")

    async with Runtime() as runtime:
        return await _weighed(machines, lambda id: runtime.spawn(tally, id=id), call)


async def asyncio_task(machines: int) -> Figures:
    actors: dict[str, tuple[asyncio.Queue[asyncio.Future[int]], asyncio.Task[None]]] = {}

    async def tally(mailbox: asyncio.Queue[asyncio.Future[int]]) -> None:
        calls = 0
        while True:
            calls += 1
            (await mailbox.get()).set_result(calls)

    async def start(id: str) -> None:
        mailbox = asyncio.Queue[asyncio.Future[int]]()
        actors[id] = mailbox, asyncio.create_task(tally(mailbox))

    async def call(id: str) -> object:
        actors[id][0].put_nowait(answer := asyncio.Future[int]())
        return await answer

    return await _weighed(machines, start, call)


async def _weighed(
    machines: int,
    start: Callable[[str], Awaitable[object]],
    call: Callable[[str], Awaitable[object]],
) -> Figures:
    await start("warm-up")
    await call("warm-up")
    gc.collect()
    before = mib("VmRSS")
    for number in range(machines):
        await start(f"run-{number}")
        await call(f"run-{number}")
    gc.collect()
    grown = mib("VmRSS") - before
    if {await call(f"run-{number}") for number in range(machines)} != {2}:
        raise AssertionError("a machine has lost its count")
    return {"bytes_each": round(grown * 2**20 / machines)}
