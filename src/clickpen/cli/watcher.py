"""Watches a run: shows its updates, prompts for what waits, and detects when it has settled.

A run has settled when nothing more happens until someone acts. Its status alone does not show that:
a waiting run may have a decision in its inbox, or a deadline that passed while no process owned it.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Coroutine
from typing import Any, NamedTuple, TypeVar

from clickpen.cli.output import notice
from clickpen.cli.stores import store_errors
from clickpen.cli.terminal import Display, Keyboard
from clickpen.core.approvals import Approval, Decision
from clickpen.core.errors import NotRunning
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.snapshot import Timer
from clickpen.runtime.durable import StoreAddress
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Runtime
from clickpen.runtime.stream import Stream
from clickpen.store.records import find_all, view
from clickpen.store.summary import SummaryBuilder

T = TypeVar("T")

_POLL_SECONDS = 0.2  # Polls start faster, and back off to this interval.
_PARKED_SECONDS = 0.5  # A run with a parked child has settled after this long with no step.


class ObservedRun(NamedTuple):
    status: str  # This is "running" until the run has settled and its updates are published.
    waiting: tuple[Approval | Question, ...] = ()
    error: str | None = None


class RunWatcher:
    """Create the watcher before the first `await` after a spawn, or it misses updates."""

    def __init__(
        self, runtime: Runtime, ref: Ref[Any], display: Display, keyboard: Keyboard | None
    ) -> None:
        self.ref, self._runtime, self._display = ref, runtime, display
        self._keyboard = keyboard  # This is None if there is nobody to ask.
        self._output_lock = asyncio.Lock()  # A prompt holds it, so that no update overwrites it.
        self._prompted: set[str] = set()  # The user is asked about each request only once.
        self._relay = asyncio.create_task(self._relay_updates(ref.stream()))

    async def aclose(self) -> None:
        await _cancel(self._relay)
        self._display.end_line()

    @property
    def has_ended(self) -> bool:
        return self._relay.done()

    async def wait_for(self, *statuses: str) -> ObservedRun | None:
        """Wait until the run settles in one of `statuses`. Return None if it ends normally."""
        self._last_step, self._last_step_at, delay = 0, 0.0, _POLL_SECONDS / 64
        while not (await asyncio.wait([self._relay], timeout=delay))[0]:
            run, delay = await self._poll(statuses), min(delay * 2, _POLL_SECONDS)
            await asyncio.sleep(0)  # Let the relay show the updates that led here.
            new = [request for request in run.waiting if request.id not in self._prompted]
            if new and self._keyboard:
                await self._prompt(new[0], self._keyboard)
            elif run.status in statuses:
                return run
        self._relay.result()
        return None

    async def unless_ended(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Return the result of `work`, or None if the run ends first."""
        return await _unless(asyncio.shield(self._relay), work)

    async def respond(
        self, request: Approval | Question, response: Decision | UserAnswer | None
    ) -> None:
        """Give the run a person's response, if any. Tell them if the request no longer waits."""
        with contextlib.suppress(LookupError, NotRunning):
            if response:
                return await self.ref._address.decide(request.id, response)
            if request in await self.ref._address.waiting():
                return None
        what, how = (
            ("call", "decided") if isinstance(request, Approval) else ("question", "answered")
        )
        notice(f"that {what} no longer waits: it was {how} elsewhere, or its time is up")

    async def _relay_updates(self, stream: Stream) -> None:
        async for update in stream:
            async with self._output_lock:
                self._display.show(update)

    async def _prompt(self, request: Approval | Question, keyboard: Keyboard) -> None:
        async def no_longer_waiting() -> None:
            while request in await self.ref._address.waiting():
                await asyncio.sleep(_POLL_SECONDS)

        async with self._output_lock:
            self._display.end_line()
            stored = isinstance(self.ref._address, StoreAddress)
            asking = (
                keyboard.ask_answer(request, stored)
                if isinstance(request, Question)
                else keyboard.ask_decision(request, stored)
            )
            decision = await _unless(no_longer_waiting(), asking)
            self._prompted.add(request.id)
            await self.respond(request, decision)

    async def _poll(self, statuses: tuple[str, ...]) -> ObservedRun:
        """Return the run's status. A status outside `statuses` may be reported as "running"."""
        if not isinstance(address := self.ref._address, StoreAddress):
            return await self._poll_memory(statuses)
        with store_errors():
            store = self._runtime.store
            info = await store.run(self.ref.id)
            waiting: tuple[Approval | Question, ...] = (*info.approvals, *info.questions)
            if info.step != self._last_step:
                self._last_step, self._last_step_at = info.step, time.monotonic()
            if info.unread or address._view.step < info.step:
                return ObservedRun("running", () if info.unread else waiting)
            if info.status == "parked":  # This status hides other work, so watch for new steps.
                settled = time.monotonic() - self._last_step_at > _PARKED_SECONDS
            elif settled := info.status in statuses:
                timers = find_all(Timer, *(await store.dump(info.id, info.step)).values())
                if any(view(Timer, timer).due <= time.time() for timer in timers):
                    return ObservedRun("running")
        return ObservedRun(info.status if settled else "running", waiting, info.error)

    async def _poll_memory(self, statuses: tuple[str, ...]) -> ObservedRun:
        host = self._runtime._backend.host
        if (process := host.processes.get(self.ref.id)) is None or process.can_advance():
            return ObservedRun("running")
        waiting, scheduler = tuple(await self.ref._address.waiting()), process.scheduler
        timer_due = any(timer.when() <= host.loop.time() for timer in scheduler.timers.values())
        if timer_due or not (waiting or "idle" in statuses):
            return ObservedRun("running")
        return ObservedRun(SummaryBuilder(process.tree).summary().status, waiting)


async def _unless(stop: Awaitable[object], work: Coroutine[Any, Any, T]) -> T | None:
    """Return the result of `work`, or None if `stop` finishes first. The slower is cancelled."""
    stop_task, work_task = asyncio.ensure_future(stop), asyncio.create_task(work)
    try:
        await asyncio.wait([stop_task, work_task], return_when=asyncio.FIRST_COMPLETED)
        if work_task.done():
            return work_task.result()
        stop_task.result()
        return None
    finally:
        await _cancel(stop_task, work_task)


async def _cancel(*futures: asyncio.Future[Any]) -> None:
    for future in futures:
        future.cancel()
    await asyncio.gather(*futures, return_exceptions=True)
