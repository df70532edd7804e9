"""A run's workflow: a mailbox, an alarm, and a loop that carries out what each step has ordered.

It knows no machine. Steps are taken in a local activity, and a replay reads their recorded results,
so a user's code can change under an open run. A change to the commands that this file gives needs
`workflow.patched`.
"""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from clickpen.core.snapshot import parent_of
from clickpen.store.errors import Unreadable
from clickpen.temporal.children import Children, fitting
from clickpen.temporal.crew import Crew
from clickpen.temporal.wire import (
    ASIDE,
    COLD,
    ERRANDS,
    NAME,
    POST,
    RUN,
    STEP,
    Batch,
    Post,
    Start,
    Turned,
    posts_in,
)

BATCH = 100  # posts
UNSENT = 1_000_000  # characters of records. A workflow task must end before it has 4 MB
STEPS = 4  # in one workflow task, whose work is thrown away if 100 events come during it
WIND_UP = 15  # seconds that a run which is over waits for each of its cancelled tasks
YEAR = 365 * 86_400

_PATIENT: dict[str, Any] = {
    "start_to_close_timeout": timedelta(minutes=10),
    "retry_policy": RetryPolicy(maximum_interval=timedelta(seconds=10)),
}


@workflow.defn(name=RUN)
class RunWorkflow:
    @workflow.init
    def __init__(self, start: Start) -> None:
        self._id, self._lease, self._mail = workflow.info().workflow_id, start.lease, start.mail
        self._scheduler = Crew(start.lease, self._mail.append)
        self._children = Children(start.lease, start.owed, self._mail.append, self._is_paused)
        self._last, self._memo = start.turned, start.turned.memo or {}
        self._records: list[str] = []
        self._warm = False  # whether this process should have the run loaded
        self._unsent = 0
        self._alarm: tuple[float, asyncio.Task[None]] | None = None
        self._rung: float | None = None

    @workflow.signal(name=POST)
    def post(self, *arguments: Any) -> None:
        """With a type to convert to, the SDK is too slow for a backlog of thousands."""
        self._scheduler.signals += 1
        for post in posts_in(arguments):
            self._mail.append(post)
            if post.kind in ("finished", "lost"):
                self._children.heard(post.key)

    @workflow.run
    async def run(self, start: Start) -> None:
        driving = asyncio.create_task(self._drive())
        while not driving.done():
            try:
                await asyncio.shield(driving)
            except asyncio.CancelledError:
                self._mail.append(Post("cancel"))
        if again := driving.result():
            workflow.continue_as_new(again, memo=self._memo)
        if self._memo["status"] == "failed":
            raise ApplicationError(self._memo["error"], type="clickpen", non_retryable=True)

    async def _drive(self) -> Start | None:
        await self._apply(self._last)
        while True:
            if self._may_continue():
                await self._step(whole=True)
                if self._may_continue():
                    return self._carried()
            self._scheduler.launch()
            self._children.launch()
            if not self._mail:
                await self._wait()
            if self._mail or self._rung is not None:
                await self._step()
            elif self._last.over:
                return None

    async def _wait(self) -> None:
        def has_news() -> bool:
            if self._last.over and not (self._last.busy or self._children.sending):
                return True
            return bool(self._mail) or self._rung is not None or self._may_continue()

        if not has_news():
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(has_news, timeout=self._last.over * WIND_UP or None)
            self._unsent = 0

    def _is_paused(self) -> bool:
        """Whether orders to children wait, so that this history can end."""
        scheduler = self._scheduler
        if self._mail and self._mail[0].kind == "clash":  # or so that this child does no work
            return True
        return not self._last.over and (
            scheduler.is_full or (scheduler.is_long and not scheduler.running)
        )

    def _may_continue(self) -> bool:
        return (
            self._scheduler.should_continue
            and not (self._last.over or self._children.sending)
            and fitting(self._mail) == len(self._mail)
        )

    def _carried(self) -> Start:
        theirs = [order for orders in self._children.queued.values() for order in orders]
        turned = replace(self._last, orders=[*self._scheduler.queued.values(), *theirs])
        owed = [key for keys in self._children.owed.values() for key in keys]
        return Start(turned, self._lease, self._mail, owed)

    async def _step(self, whole: bool = False) -> None:
        if self._unsent >= UNSENT:
            await self._run_errands("[]")  # only to commit. The shortest timer takes a second
        rung, self._rung = self._rung or 0, None
        batch = Batch(self._id, self._mail[: BATCH * (not whole)], self._last.mark, [], rung, whole)
        while True:
            batch.records = [] if self._warm else self._records
            turned: Turned = await workflow.execute_local_activity(
                STEP, batch, result_type=Turned, **_PATIENT
            )
            self._warm = not turned.problem
            if not turned.problem:
                break
            if turned.problem != COLD and not workflow.unsafe.is_replaying():
                raise Unreadable(turned.problem)  # fails only this task, so another worker tries
        del self._mail[: turned.took]
        self._unsent += max(UNSENT // STEPS, len(turned.body) + 2 * len(turned.errands))
        if turned.memo and turned.memo != self._memo:
            self._memo = turned.memo
            workflow.upsert_memo(turned.memo)
        await self._apply(turned)

    async def _apply(self, turned: Turned) -> None:
        self._last = turned
        self._records.append(turned.body)
        if turned.errands:
            await self._run_errands(turned.errands)
        for order in turned.orders:
            (self._scheduler if parent_of(order.key) == self._id else self._children).order(order)
        self._set_alarm()

    async def _run_errands(self, errands: str) -> None:
        self._unsent = 0
        self._mail[:0] = await workflow.execute_activity(
            ERRANDS,
            args=[self._id, errands],
            result_type=list[Post],
            task_queue=workflow.info().task_queue + ASIDE,
            heartbeat_timeout=timedelta(seconds=self._lease),
            **_PATIENT,
        )

    def _set_alarm(self) -> None:
        """One timer stands for all, and is not cancelled: most timeouts are then no events."""
        if (wake := self._last.wake) is None or (self._alarm and self._alarm[0] <= wake):
            return
        if wake <= workflow.time():
            self._rung = wake
            return
        if self._alarm:
            self._alarm[1].cancel()
        wake = min(wake, workflow.time() + YEAR)
        self._alarm = wake, asyncio.create_task(self._ring(wake, wake - workflow.time()))

    async def _ring(self, at: float, seconds: float) -> None:
        await workflow.sleep(max(seconds, 0.001))
        self._alarm = None
        if self._last.wake is not None and self._last.wake <= at:
            self._rung = at
        else:
            self._set_alarm()


@workflow.defn(name=NAME)
class NameWorkflow:
    """Temporal lets one workflow at a time have an id, and that is all that this is for."""

    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: False)
