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


def summary(timers: Sequence[Timer], unit: str, scale: float) -> Figures:
    cpu = [timer.cpu * scale for timer in timers]
    return {
        f"cpu_{unit}": round(statistics.median(cpu), 2),
        f"cpu_{unit}_min": round(min(cpu), 2),
        f"cpu_{unit}_max": round(max(cpu), 2),
        f"wall_{unit}": round(statistics.median(timer.wall for timer in timers) * scale, 2),
        "runs": len(timers),
    }
