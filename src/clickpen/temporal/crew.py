"""Tasks, inside a workflow: a run's own as activities, and each child's in a child workflow.

This code is replayed, so a change to the commands that it gives needs `workflow.patched`.
An activity cannot outlive its workflow's history, so new ones are held back as that fills up.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from itertools import islice

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import FailureError, WorkflowAlreadyStartedError

from clickpen.core.snapshot import SEPARATOR, parent_of, root_of
from clickpen.temporal.wire import CHILD, ORDERS, POST, TASK, Order, Post, Shift

AT_ONCE = 1_000  # activities, and child workflows. Temporal refuses more than 2,000 of either
HOLD, CUT = 0.3, 0.8  # of a full history: start no more tasks; give up on those under way
FOREVER = timedelta(days=3650)  # a task's timeout is one of its machine's timers
PAUSE = 2  # seconds before another try
IDLE = 60  # seconds, after which a child's workflow ends until there is work again
PARCEL = 500_000  # characters of posts in one payload


def fullness() -> float:
    """Of this workflow's history, by Temporal's default limits."""
    info = workflow.info()
    events, size = info.get_current_history_length(), info.get_current_history_size()
    return max(events / 51_200, size / 50e6)


def parcel(posts: list[Post]) -> list[Post]:
    """As many of these as fit one payload."""
    size = 0
    for count, post in enumerate(posts):
        size += 200 + len(post.body) + len(str(post.progress))
        if count and size > PARCEL:
            return posts[:count]
    return posts[:]


async def signalled(id: str, name: str, value: object) -> bool:
    """False if there is no such workflow."""
    while True:
        try:
            await workflow.get_external_workflow_handle(id).signal(name, value)
        except FailureError as error:
            if "not found" in error.message:
                return False
            await workflow.sleep(PAUSE)  # it has had all the signals that one history may
        else:
            return True


class Crew:
    """Each task that is ordered is reported once: as `finished`, or else as `lost`."""

    def __init__(self, lease: float, report: Callable[[Post], None]) -> None:
        self._lease, self._report = timedelta(seconds=lease), report
        self.queued: dict[str, Order] = {}
        self.running: dict[str, asyncio.Task[Post]] = {}
        self._stopping: set[str] = set()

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
        if (full := fullness()) > CUT:
            self.dismiss(list(self.running))
        for key in list(islice(self.queued, (AT_ONCE - len(self.running)) * (full < HOLD))):
            task = self.running[key] = asyncio.create_task(self._run(self.queued.pop(key)))
            task.add_done_callback(partial(self._ended, key))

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


class Children:
    """Takes orders to the children's workflows, and starts those as they are needed."""

    def __init__(self, lease: float, alive: list[str], report: Callable[[Post], None]) -> None:
        self._lease, self._report = lease, report
        self.alive = dict.fromkeys(alive)
        self.queued: dict[str, list[Order]] = {}
        self.sending: dict[str, asyncio.Task[None]] = {}
        self._pending = 0  # started by this history, and not ended

    def order(self, order: Order) -> None:
        self.queued.setdefault(parent_of(order.key), []).append(order)

    def launch(self) -> None:
        for run in list(self.queued) if fullness() < HOLD else ():
            load = len(self.sending) + self._pending * (run not in self.alive)
            if run not in self.sending and load < AT_ONCE:
                self.sending[run] = asyncio.create_task(self._send(run, self.queued.pop(run)))

    async def _send(self, run: str, orders: list[Order]) -> None:
        while not (run in self.alive and await signalled(run, ORDERS, orders)):
            if all(order.stop for order in orders):
                for order in orders:
                    if not order.key.endswith(SEPARATOR):
                        self._report(Post("lost", key=order.key))
                break
            self.alive[run] = None
            with contextlib.suppress(WorkflowAlreadyStartedError):
                await self._start(run, orders)
                break
        if orders[-1].key.endswith(SEPARATOR):
            self.alive.pop(run, None)
        del self.sending[run]
        self.launch()

    async def _start(self, run: str, orders: list[Order]) -> None:
        child = await workflow.start_child_workflow(
            CHILD,
            Shift(self._lease, orders),
            id=run,
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,  # we may continue as new
        )
        self._pending += 1
        child.add_done_callback(self._left)

    def _left(self, child: asyncio.Future[None]) -> None:
        if not child.cancelled():
            child.exception()
            self._pending -= 1
            self.launch()


@workflow.defn(name=CHILD)
class ChildWorkflow:
    @workflow.init
    def __init__(self, shift: Shift) -> None:
        self._reports: list[Post] = []
        self._crew = Crew(shift.lease, self._reports.append)
        self._ending = False
        self.orders(shift.orders)

    @workflow.signal(name=ORDERS)
    def orders(self, orders: list[Order]) -> None:
        for order in orders:
            self._ending = self._ending or order.key.endswith(SEPARATOR)
            self._crew.order(order)
        self._news = True

    @workflow.run
    async def run(self, shift: Shift) -> None:
        crew, info = self._crew, workflow.info()
        while True:
            self._news = False
            if not (crew.running or self._reports) and info.is_continue_as_new_suggested():
                if not crew.queued:
                    return
                workflow.continue_as_new(Shift(shift.lease, list(crew.queued.values())))
            crew.launch()
            if some := parcel(self._reports):
                del self._reports[: len(some)]
                if not await signalled(root_of(info.workflow_id), POST, some):
                    self._ending = True
                    crew.dismiss([*crew.queued, *crew.running])
            elif crew.running:
                await workflow.wait_condition(lambda: self._news or bool(self._reports))
            elif self._ending:
                return
            else:
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._news, timeout=IDLE)
                if not self._news:
                    return
