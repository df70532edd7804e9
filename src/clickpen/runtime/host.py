"""What the runs of one runtime share: the loop, the clock, the table of runs, and their tasks."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from clickpen.runtime.process import Process

log = logging.getLogger("clickpen")

GRACE = 5.0  # seconds that a cancelled task has to clean up, before it is cancelled once more


class Host:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.now: Callable[[], float] = getattr(self.loop, "wall_time", time.time)  # virtual time
        self.calls = itertools.count(1)
        self.processes: dict[str, Process] = {}
        self.tasks: set[asyncio.Task[None]] = set()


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
        log.error("the task %s ignores cancellation, and is left running", task.get_name())
    if interrupted:
        raise interrupted
