"""What every contender is asked to do, and how that is checked and timed."""

import pkgutil
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from benchmarks.timing import Figures, repeated

Count: TypeAlias = Callable[[], Awaitable[int]]


async def timed(function: str, steps: int) -> Figures:
    count = pkgutil.resolve_name(function)(steps)
    return await repeated(lambda: checked(count, steps))


async def checked(count: Count, steps: int) -> None:
    if (counted := await count()) != steps:
        raise AssertionError(f"{steps} steps have counted to {counted}")
