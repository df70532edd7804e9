"""The task that every contender runs, and how it is checked and timed."""

import pkgutil
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import Figures, Timer

PRAGMAS = "SELECT * FROM pragma_journal_mode, pragma_synchronous"


class Trial(NamedTuple):
    timer: Timer
    pragmas: tuple[str, int]  # of the connection that wrote
    saved: int  # the checkpoints in the file
    messages: list[str]  # as a new connection has loaded them


def message(number: int) -> str:
    return f"{number:08d}" * 128


async def timed(function: str, steps: int) -> Figures:
    """One run, after a short one to warm up."""
    contender = pkgutil.resolve_name(function)
    await _once(contender, 10)
    return await _once(contender, steps)


async def _once(contender: Callable[[str, int], Awaitable[Trial]], steps: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        timer, pragmas, saved, messages = await contender(f"{folder}/run.db", steps)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
    if saved < steps:
        raise AssertionError(f"{steps} steps have left {saved} checkpoints")
    if messages != list(map(message, range(steps))):
        raise AssertionError("the messages have not come back as they were written")
    return {"cpu": timer.cpu, "wall": timer.wall, "bytes": size, "pragmas": pragmas}
