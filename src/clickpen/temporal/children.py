"""Children's tasks: the root's side, which sends orders, and the workflow that carries them out.

This code is replayed, so a change to the commands that it gives needs `workflow.patched`.
A child's workflow ends by itself only once its root has all its reports. So whatever is still owed
by one that is gone, is lost.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial

from temporalio import workflow
from temporalio.exceptions import FailureError, WorkflowAlreadyStartedError

from clickpen.core.snapshot import SEPARATOR, parent_of, root_of
from clickpen.temporal.crew import AT_ONCE, PAUSE, Crew
from clickpen.temporal.wire import CHILD, ORDERS, POST, Order, Post, Shift

IDLE = 60  # seconds, after which a child's workflow ends until there is work again
SENDING = 50  # children at once. Each answers with an event, and 100 fail a workflow task
RARELY = 3_600  # seconds between checks on a workflow, at most
PARCEL = 200_000  # characters of posts in one payload


def fitting(posts: list[Post]) -> int:
    """How many of these fit a parcel."""
    size = 0
    for count, post in enumerate(posts):
        if (size := size + 200 + len(post.body) + len(str(post.progress))) > PARCEL:
            return count
    return len(posts)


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


class Children:
    """Takes orders to the children's workflows, and starts those as they are needed."""

    def __init__(
        self,
        lease: float,
        owed: list[str],
        report: Callable[[Post], None],
        paused: Callable[[], bool],
    ) -> None:
        self._lease, self._report, self._paused = lease, report, paused
        self.owed: dict[str, dict[str, None]] = {}  # each child's tasks, from order to report
        self.queued: dict[str, list[Order]] = {}  # with no orders, to see that it is still there
        self.sending: dict[str, asyncio.Task[None]] = {}
        self._started: dict[str, asyncio.Future[None]] = {}  # by this history, and not ended
        self._checking: asyncio.Task[None] | None = None
        for key in owed:
            self.owed.setdefault(parent_of(key), {})[key] = None

    def order(self, order: Order) -> None:
        run = parent_of(order.key)
        queued = self.queued.pop(run, [])
        if not order.stop or order.key in self.owed.get(run, ()):
            queued.append(order)
        elif not order.key.endswith(SEPARATOR):
            if unsent := [each for each in queued if each.key == order.key and not each.stop]:
                queued.remove(unsent[0])
                self._report(Post("lost", key=order.key))
        elif self._is_known(run):
            queued.append(order)
        if queued:
            self.queued[run] = queued

    def heard(self, key: str) -> None:
        """A task has been reported."""
        if key in (owed := self.owed.get(run := parent_of(key), {})):
            del owed[key]
            if not owed:
                del self.owed[run]

    def launch(self) -> None:
        if self._paused():
            return
        for run in list(self.queued):
            if len(self.sending) >= SENDING:
                break
            has_room = self._is_known(run) or len(self._started) + len(self.sending) < AT_ONCE
            if run not in self.sending and has_room:
                self._dispatch(run, self.queued.pop(run))
        if not self._checking and self._unwatched():
            self._checking = asyncio.create_task(self._check())

    def _is_known(self, run: str) -> bool:
        return run in self._started or run in self.owed or run in self.sending

    def _unwatched(self) -> list[str]:
        """Temporal tells only the history that started a workflow of its end."""
        return [run for run in self.owed if run not in self._started and run not in self.sending]

    async def _check(self) -> None:
        wait = self._lease
        while self._unwatched():
            await workflow.sleep(wait)
            wait = min(2 * wait, RARELY)
            for run in self._unwatched():
                self.queued.setdefault(run, [])
            self.launch()
            await workflow.wait_condition(lambda: not self.sending)
        self._checking = None

    def _dispatch(self, run: str, orders: list[Order]) -> None:
        known, earlier = self._is_known(run), list(self.owed.get(run, ()))
        for order in orders:
            if not order.stop:
                self.owed.setdefault(run, {})[order.key] = None
        self.sending[run] = asyncio.create_task(self._send(run, orders, known, earlier))

    async def _send(self, run: str, orders: list[Order], known: bool, earlier: list[str]) -> None:
        while not (known and await signalled(run, ORDERS, orders)):
            for key in earlier:
                if key in self.owed.get(run, ()):
                    self.heard(key)
                    self._report(Post("lost", key=key))
            if all(order.stop for order in orders):
                break
            known = True
            with contextlib.suppress(WorkflowAlreadyStartedError):
                await self._start(run, orders)
                break
        del self.sending[run]
        self.launch()

    async def _start(self, run: str, orders: list[Order]) -> None:
        child = self._started[run] = await workflow.start_child_workflow(
            CHILD,
            Shift(self._lease, orders),
            id=run,
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,  # we may continue as new
        )
        child.add_done_callback(partial(self._left, run))

    def _left(self, run: str, child: asyncio.Future[None]) -> None:
        if child.cancelled():
            return
        child.exception()
        if self._started.get(run) is child:
            del self._started[run]
            if run in self.owed:
                self.queued.setdefault(run, [])
            self.launch()


@workflow.defn(name=CHILD)
class ChildWorkflow:
    @workflow.init
    def __init__(self, shift: Shift) -> None:
        self._reports: list[Post] = []
        self._scheduler = Crew(shift.lease, self._reports.append)
        self._ending = False
        self.orders(shift.orders)

    @workflow.signal(name=ORDERS)
    def orders(self, orders: list[Order]) -> None:
        self._scheduler.signals += 1
        for order in orders:
            self._ending = self._ending or order.key.endswith(SEPARATOR)
            self._scheduler.order(order)
        self._news = True

    @workflow.run
    async def run(self, shift: Shift) -> None:
        scheduler, root = self._scheduler, root_of(workflow.info().workflow_id)
        while True:
            self._news = False
            if scheduler.should_continue and not self._reports:
                if not scheduler.queued:
                    return
                workflow.continue_as_new(Shift(shift.lease, list(scheduler.queued.values())))
            scheduler.launch()
            if some := self._reports[: fitting(self._reports) or 1]:
                del self._reports[: len(some)]
                if not await signalled(root, POST, some):
                    self._ending = True
                    scheduler.dismiss([*scheduler.queued, *scheduler.running])
            elif scheduler.running:
                await workflow.wait_condition(lambda: self._news or bool(self._reports))
            elif self._ending:
                return
            else:
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._news, timeout=IDLE)
                if not self._news:
                    return
