"""Timing, the same for every contender. Peers import this, so it needs nothing of clickpen."""

import gc
import statistics
import time
from collections.abc import Sequence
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
