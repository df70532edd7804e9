"""What every contender is asked to do, and how that is checked and timed.

The scripted models keep no state: the turn follows from the length of the history.
"""

import asyncio
import pkgutil
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from benchmarks.timing import Figures, repeated

WIDTH = 3  # calls in a turn
PROMPT = "Add the numbers."

Run: TypeAlias = Callable[[], Awaitable[str]]

_tool_runs = 0


async def add(a: int, b: int) -> int:
    """Add two integers."""
    global _tool_runs
    _tool_runs += 1
    return a + b


def calls(turn: int) -> list[tuple[str, dict[str, int]]]:
    """The ids and arguments of the calls that the model asks for on this turn."""
    return [(f"call_{turn}_{i}", {"a": turn, "b": i}) for i in range(WIDTH)]


async def timed(function: str, turns: int) -> Figures:
    run = pkgutil.resolve_name(function)(turns, 0)
    return await repeated(lambda: checked(run, turns))


async def checked(run: Run, turns: int, agents: int = 1) -> None:
    """Run the agents at once. Each answer must quote its last tool result."""
    before = _tool_runs
    answers = await asyncio.gather(*(run() for _ in range(agents))) if agents > 1 else [await run()]
    if wrong := set(answers) - {f"done {turns - 1 + WIDTH - 1}"}:
        raise AssertionError(f"an agent has answered {wrong.pop()!r}")
    if (ran := _tool_runs - before) != agents * turns * WIDTH:
        raise AssertionError(f"the tool has run {ran} times, not {agents * turns * WIDTH}")
