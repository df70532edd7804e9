"""Timing, the same for every contender. Peers import this, so it needs nothing of clickpen."""

import gc
import statistics
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

Figures: TypeAlias = dict[str, Any]


class Timer:
    """The CPU seconds of all threads, and the wall seconds, of a `with` block."""

    def __enter__(self) -> Self:
        gc.collect()
        self._start = time.process_time(), time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.cpu = time.process_time() - self._start[0]
        self.wall = time.perf_counter() - self._start[1]


async def repeated(work: Callable[[], Awaitable[object]]) -> Figures:
    """Warm up once, then time the work up to ten times, as long as that takes under a second."""
    await work()
    runs: list[Figures] = []
    while len(runs) < 10 and sum(each["wall"] for each in runs) < 1:
        with Timer() as timer:
            await work()
        runs.append({"cpu": timer.cpu, "wall": timer.wall})
    return {"runs": runs}


def compared(figures: Mapping[str, Figures], key: str, what: str) -> Iterator[str]:
    """A line for each peer, of a figure in which less is better."""
    ours = figures["clickpen"]
    for name, peer in figures.items():
        if peer is not ours and ours[key]:
            yield f"{name} takes {peer[key] / ours[key]:.2f} times the {what} of clickpen"


def summary(runs: Sequence[Figures], unit: str, scale: float) -> Figures:
    """Of runs that each have `cpu` and `wall`, in seconds."""
    cpu = [each["cpu"] * scale for each in runs]
    return {
        f"cpu_{unit}": round(statistics.median(cpu), 2),
        f"cpu_{unit}_min": round(min(cpu), 2),
        f"cpu_{unit}_max": round(max(cpu), 2),
        f"wall_{unit}": round(statistics.median(each["wall"] for each in runs) * scale, 2),
        "runs": len(runs),
    }
