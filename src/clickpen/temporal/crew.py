"""Tasks, inside a workflow, as activities.

This code is replayed, so a change to the commands that it gives needs `workflow.patched`.
An activity cannot outlive its workflow's history, so new ones are held back as that fills up.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import islice

from temporalio import workflow
from temporalio.common import RetryPolicy

from clickpen.temporal.wire import TASK, Order, Post

AT_ONCE = 1_000  # activities, and child workflows. Temporal refuses more than 2,000 of either
EVENTS, BYTES, SIGNALS = 51_200, 50e6, 10_000  # in one history, by Temporal's default limits
# Parts of a full history. At the first two, new tasks wait for those under way, with PATIENCE.
# If that runs out, the new ones begin at HOLD, and the old ones are cut off at LAST.
HOLD, LAST, CUT = 0.3, 0.7, 0.8
PATIENCE = 60  # seconds
FOREVER = timedelta(days=3650)  # a task's timeout is one of its machine's timers
PAUSE = 2  # seconds before another try


class Crew:
    """Each task that is ordered is reported once: as `finished`, or else as `lost`."""

    def __init__(self, lease: float, report: Callable[[Post], None]) -> None:
        self._lease, self._report = timedelta(seconds=lease), report
        self.queued: dict[str, Order] = {}
        self.running: dict[str, asyncio.Task[Post]] = {}
        self.signals = 0  # that this history has had
        self._stopping: set[str] = set()
        self._waiting: asyncio.Task[None] | None = None
        self._has_waited = False

    @property
    def should_continue(self) -> bool:
        """Whether the history is long, and no task holds the workflow in it."""
        return not self.running and (workflow.info().is_continue_as_new_suggested() or self.is_long)

    @property
    def is_long(self) -> bool:
        return self._fullness() >= HOLD

    @property
    def is_full(self) -> bool:
        return self._fullness() >= CUT

    def _fullness(self) -> float:
        """To run out of signals does no harm but that senders are refused, so it counts as CUT."""
        info = workflow.info()
        events, size = info.get_current_history_length(), info.get_current_history_size()
        return max(events / EVENTS, size / BYTES, self.signals / SIGNALS * CUT)

    def order(self, order: Order) -> None:
        if not order.stop:
            self.queued[order.key] = order
        elif self.queued.pop(order.key, None):
            self._report(Post("lost", key=order.key))
        elif order.key in self.running and order.key not in self._stopping:
            self._stopping.add(order.key)
            self.running[order.key].cancel()

    def dismiss(self, keys: list[str]) -> None:
        for key in keys:
            self.order(Order(key, stop=True))

    def launch(self) -> None:
        if self.is_full:
            self.dismiss(list(self.running))
        if self._fullness() < (LAST if self._has_waited and self.running else HOLD):
            for key in list(islice(self.queued, AT_ONCE - len(self.running))):
                task = self.running[key] = asyncio.create_task(self._run(self.queued.pop(key)))
                task.add_done_callback(partial(self._ended, key))
        elif self.queued and self.running and not self._waiting:
            self._waiting = asyncio.create_task(self._wait())

    async def _wait(self) -> None:
        await workflow.sleep(PATIENCE)
        self._waiting = None
        if self._fullness() < LAST:
            self._has_waited = True
            self.launch()
        elif self.queued:
            self.dismiss(list(self.running))

    async def _run(self, order: Order) -> Post:
        while True:
            post: Post | None = await workflow.execute_activity(
                TASK,
                order,
                result_type=Post | None,  # type: ignore[arg-type]
                activity_id=order.key,
                summary=order.name,
                start_to_close_timeout=FOREVER,
                heartbeat_timeout=self._lease,
                retry_policy=RetryPolicy(maximum_attempts=1),  # the engine says what may repeat
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
            if post or order.key in self._stopping:
                return post or Post("lost", key=order.key)
            await workflow.sleep(PAUSE)  # that worker could not begin it

    def _ended(self, key: str, task: asyncio.Task[Post]) -> None:
        del self.running[key]
        self._stopping.discard(key)
        lost = task.cancelled() or task.exception()
        self._report(Post("lost", key=key) if lost else task.result())
