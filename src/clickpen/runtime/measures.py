"""What the durable runtimes of this process record for metrics. Any thread may read it."""

import bisect
import threading
from collections.abc import Callable
from itertools import accumulate
from typing import Any
from weakref import WeakSet

BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0)  # seconds


class Histogram:
    def __init__(self) -> None:
        self.listener: Callable[[float], None] | None = None  # set by `clickpen.otel`
        self._counts, self._sum, self._lock = [0] * (len(BUCKETS) + 1), 0.0, threading.Lock()

    def record(self, seconds: float) -> None:
        with self._lock:
            self._counts[bisect.bisect_left(BUCKETS, seconds)] += 1
            self._sum += seconds
        if listener := self.listener:
            listener(seconds)

    def read(self) -> tuple[list[int], float]:
        """Return how many values are up to each bucket's bound and in all, and their sum."""
        with self._lock:
            return list(accumulate(self._counts)), self._sum


COMMIT_SECONDS = Histogram()
OPEN_BACKENDS: WeakSet[Any] = WeakSet()  # each has a `host` and a `store`
