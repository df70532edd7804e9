"""A million steps in one runtime, with runs starting and ending. Memory must be flat.

A hundred clients each run jobs, one after another. A job has a task, timers, a postponed call and
a child. It then ends by itself, fails or is stopped. After each tenth of the steps come runs of
`react`'s agent, whose steps are not counted, and then memory is read.
"""

import asyncio
import gc
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from benchmarks.processes import measure, mib
from benchmarks.react.ours import Scripted
from benchmarks.react.trial import PROMPT, add, checked
from benchmarks.timing import Figures, Timer
from clickpen import (
    Call,
    Cast,
    Done,
    Event,
    Failure,
    Machine,
    Next,
    ReAct,
    Runtime,
    Stopped,
    Timeout,
    fail,
    goto,
    keep,
    postpone,
    reply,
    spawn,
    state,
    state_timeout,
    task,
    timeout,
)

SIZE = 1_000_000  # steps
PEERS = DEFAULT_PEERS = ()
CLIENTS = 100
SLACK = 2_000  # blocks of memory: a hundredth of one for each job of the full soak


class Child(Machine[None, None, None]):
    def init(self, input: None) -> Next[None]:
        return goto(self.ending, state_timeout(0))

    @state
    def ending(self, event: Event, data: None) -> Next[None]:
        return self.stop(None)


class Job(Machine[None, int, None]):
    """Its data is the number of its steps."""

    accepts = str
    child: Child = Child()

    def init(self, input: None) -> Next[int]:
        return goto(self.working, task(self.work), timeout("deadline", 3600), data=0)

    async def work(self) -> None:
        await asyncio.sleep(0)

    @state(to=["resting"], runs=["child"])
    def working(self, event: Event, steps: int) -> Next[int]:
        match event:
            case Call():
                return keep(postpone(), data=steps + 1)
            case Done(key="child"):
                return keep(state_timeout(0.001), data=steps + 1)
            case Done():
                return keep(spawn(self.child, None, key="child"), data=steps + 1)
            case Timeout():
                return goto(self.resting, data=steps + 1)
        return None

    @state
    def resting(self, event: Event, steps: int) -> Next[int]:
        match event:
            case Call(_, caller):
                return keep(reply(caller, steps + 1))
            case Cast("end"):
                return self.stop(None)
        return fail("as asked")


def run(steps: int, peers: Sequence[str]) -> Iterator[Figures]:
    yield {"workload": "soak", "peer": "clickpen"} | measure(f"{__name__}:soak", steps)


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    ours = figures["clickpen"]
    grown = ours["last_mib"] - ours["first_mib"]
    yield f"after the first tenth, memory has grown by {grown:.1f} MiB"


async def soak(steps: int) -> Figures:
    job, agent = Job(), ReAct(Scripted(1, 0), tools=[add])
    taken = runs = 0

    async def client(until: float) -> None:
        nonlocal taken, runs
        while taken < until:
            number = runs = runs + 1
            ref = await runtime.spawn(job, name=f"job-{number}")
            counted = await ref.call("how many steps?", timeout=60)
            taken += counted
            await (ref.cast("end" if number % 3 == 1 else "fail") if number % 3 else ref.stop())
            with suppress(Stopped, Failure):
                await ref.result()

    async def ask() -> str:
        return (await (await runtime.spawn(agent, PROMPT)).result()).output

    memory, blocks = [], []
    async with Runtime() as runtime:
        with Timer() as timer:
            for tenth in range(1, 11):
                await asyncio.gather(*(client(steps * tenth / 10) for _ in range(CLIENTS)))
                for _ in range(1 + steps // 50_000):
                    await checked(ask, 1, CLIENTS)
                gc.collect()
                memory.append(round(mib("VmRSS"), 1))
                blocks.append(sys.getallocatedblocks())
    if (grown := blocks[-1] - blocks[0]) > SLACK:
        raise AssertionError(f"{runs:,} runs have left {grown:,} blocks of memory behind: {blocks}")
    return {
        "steps": taken,
        "jobs": runs,
        "cpu_s": round(timer.cpu, 1),
        "first_mib": memory[0],
        "last_mib": memory[-1],
        "blocks_grown": grown,
    }
