"""The run that every contender makes: a model asks for `add`, and answers with its result."""

import asyncio
import pkgutil
import statistics
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from benchmarks.timing import Figures, Timer

AT_ONCE = 100
POOL = 20  # connections of a peer, which is the default of DBOS

Run: TypeAlias = Callable[[int], Awaitable[str]]


async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


async def timed(function: str, url: str, runs: int) -> Figures:
    slots, alone = asyncio.Semaphore(AT_ONCE), []
    async with pkgutil.resolve_name(function)(url) as run:

        async def checked(number: int) -> None:
            async with slots:
                if (answer := await run(number)) != f"done {number + 1}":
                    raise AssertionError(f"run {number} has answered {answer!r}")

        await asyncio.gather(*(checked(-n) for n in range(1, 2 * POOL)))  # This fills the pools.
        for number in range(runs, runs + 9):
            with Timer() as timer:
                await checked(number)
            alone.append(timer.wall)
        with Timer() as timer:
            await asyncio.gather(*map(checked, range(runs)))
    return {
        "runs_per_s": round(runs / timer.wall, 1),
        "cpu_ms": round(timer.cpu / runs * 1000, 2),
        "alone_ms": round(statistics.median(alone) * 1000, 1),
    }
