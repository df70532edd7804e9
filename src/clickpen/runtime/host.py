"""What the runs of one runtime share: the loop, the clock, the table of runs, and their tasks."""

from __future__ import annotations

import asyncio
import gc
import itertools
import threading
import time
from collections.abc import Callable, Collection, Coroutine
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, TypeVar

from clickpen.core.approvals import Approval
from clickpen.core.events import state_name
from clickpen.core.scope import SCOPE
from clickpen.core.snapshot import SEPARATOR, root_of
from clickpen.runtime.logs import about, log

if TYPE_CHECKING:
    from clickpen.runtime.process import Process

T = TypeVar("T")

GRACE = 5.0  # seconds that a cancelled task has to clean up, before it is cancelled once more
SLOW = 0.25  # seconds that a state function may take before it is named in a warning

_sweep = {"start": 0.0, "stop": 0.0}  # of the latest full garbage collection


def _note_sweep(phase: str, info: dict[str, int]) -> None:
    if info["generation"] == 2:
        _sweep[phase] = time.perf_counter()


def _swept(since: float) -> float:
    """The seconds that the collector has taken, which are no state function's fault."""
    return _sweep["stop"] - _sweep["start"] if _sweep["start"] >= since else 0


# A full collection takes 0.3 s with 100,000 idle runs, which is over `SLOW`. The callback costs a
# step nothing, whereas polling `gc.get_stats()` would add 1.5 microseconds to a step of 11.
gc.callbacks.append(_note_sweep)


class Host:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.now: Callable[[], float] = getattr(self.loop, "wall_time", time.time)  # virtual time
        self.calls = itertools.count(1)
        self.processes: dict[str, Process] = {}  # by the id of the root
        self.tasks: set[asyncio.Task[None]] = set()
        self.asked: Callable[[Approval], object] | None = None
        self._door = threading.Lock()
        self._visits: set[Future[Any]] | None = set()  # None once it has closed
        self._timed: tuple[str, object, float, Any] | None = None
        self._named: set[str] = set()

    def observe(self, machine: str = "", state: object = None) -> None:
        """Time a callback, until the next begins. With no arguments, only end the last."""
        now, last = time.perf_counter(), self._timed
        self._timed = (machine, state, now, SCOPE.get()) if machine else None
        if last is None or now - last[2] <= SLOW or now - last[2] - _swept(last[2]) <= SLOW:
            return
        if (name := f"{last[0]}.{state_name(last[1])}") not in self._named:
            self._named.add(name)
            log.warning(
                "%s blocked the event loop for %.1f s, and so every other run. "
                "Move its slow work into a task.",
                name,
                now - last[2],
                extra=about(last[3].run_id, last[0], last[1]),
            )

    def visit(self, work: Coroutine[Any, Any, T]) -> Future[T] | None:
        """From another thread: start this on the loop, unless the runtime has closed."""
        with self._door:
            if (visits := self._visits) is None:
                return None
            visits.add(future := asyncio.run_coroutine_threadsafe(work, self.loop))
        future.add_done_callback(visits.discard)
        return future

    async def close(self) -> None:
        """Once every run has ended: see other threads off, and wait for cancelled tasks."""
        with self._door:
            visits, self._visits = set(self._visits or ()), None
        try:
            await asyncio.gather(*map(asyncio.wrap_future, visits), return_exceptions=True)
        finally:
            await outlast(self.tasks)


async def outlast(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Wait until cancelled tasks have finished, even if the waiter is cancelled meanwhile."""
    pending = set(tasks) - {asyncio.current_task()}
    interrupted: asyncio.CancelledError | None = None
    for _ in range(2):
        deadline = asyncio.get_running_loop().time() + GRACE
        while pending and (left := deadline - asyncio.get_running_loop().time()) > 0:
            try:
                _, pending = await asyncio.wait(pending, timeout=left)
                break
            except asyncio.CancelledError as error:
                interrupted = error
        for task in pending:
            task.cancel()
    for task in pending:
        name = task.get_name()  # which begins with its run's id
        extra = about(root_of(name) if SEPARATOR in name else None)
        log.error("the task %s ignores cancellation, and is left running", name, extra=extra)
    if interrupted:
        raise interrupted
