"""What every contender is asked to do, and how that is checked and timed."""

import pkgutil
import statistics
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import Figures, Timer, summary

PRAGMAS = "SELECT * FROM pragma_journal_mode, pragma_synchronous"
RUNS = 5
BUDGET = 15  # seconds, after which no further run begins


class Trial(NamedTuple):
    timer: Timer
    pragmas: tuple[str, int]  # of the connection that wrote
    saved: int  # the checkpoints in the file
    messages: list[str]  # as a new connection has loaded them


def message(number: int) -> str:
    return f"{number:08d}" * 128


async def figures(name: str, function: str, steps: int) -> Figures:
    contender = pkgutil.resolve_name(function)
    await _once(contender, 10)
    timers: list[Timer] = []
    while len(timers) < RUNS and sum(timer.wall for timer in timers) < BUDGET:
        trial, size = await _once(contender, steps)
        timers.append(trial.timer)
    return {
        "workload": "durable",
        "peer": name,
        "steps": steps,
        "steps_per_s": round(steps / statistics.median(timer.wall for timer in timers)),
        "bytes": size,
        "journal_mode": trial.pragmas[0],
        "synchronous": ["OFF", "NORMAL", "FULL", "EXTRA"][trial.pragmas[1]],
        **summary(timers, "us", 1e6 / steps),
    }


async def _once(contender: Callable[[str, int], Awaitable[Trial]], steps: int) -> tuple[Trial, int]:
    with tempfile.TemporaryDirectory() as folder:
        trial = await contender(f"{folder}/run.db", steps)
        if trial.saved < steps:
            raise AssertionError(f"{steps} steps have left {trial.saved} checkpoints")
        if trial.messages != list(map(message, range(steps))):
            raise AssertionError("the messages have not come back as they were written")
        return trial, sum(file.stat().st_size for file in Path(folder).iterdir())
