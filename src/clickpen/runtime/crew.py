"""The timers and tasks of one family. Each ends by posting a signal to the run that asked."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any
from weakref import ref

from clickpen.core.effects import StartTask
from clickpen.core.events import Done, Failed
from clickpen.core.scope import SCOPE, InTask
from clickpen.core.signals import Expired, Finished, Signal, WoundUp
from clickpen.core.snapshot import Snapshot, lineage
from clickpen.core.updates import Progress
from clickpen.runtime.feed import Feed
from clickpen.runtime.host import Host, outlast
from clickpen.threads import invoke
from clickpen.tracing import Trail


async def run_task(
    run: str,
    context: Any,
    effect: StartTask,
    progress: Callable[[Any], None],
    traced: Callable[[], Awaitable[Any]] | None,
) -> Done | Failed:
    """Run one attempt. A cancellation or `sys.exit()` also becomes a `Failed`."""
    SCOPE.set(InTask(run, context, effect.idempotency_key, progress, effect.at))
    try:
        return Done(await (traced() if traced else invoke(effect.method, *effect.args)))
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        return Failed(error)  # type: ignore[arg-type]


class Crew:
    __slots__ = ("_host", "_post", "_tasks", "running", "timers")

    def __init__(self, host: Host, post: Callable[[str, Signal], None]) -> None:
        self._host, self._post = host, post
        self.running: dict[tuple[str, int], asyncio.Task[None]] = {}
        self.timers: dict[tuple[str, int], asyncio.TimerHandle] = {}
        # Under its run and each run above that. Cancelled ones too, until they finish.
        self._tasks: dict[str, set[asyncio.Task[None]]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def start_timer(self, run: str, id: int, due: float) -> None:
        self.cancel_timer(run, id)
        host = self._host
        self.timers[run, id] = host.loop.call_later(due - host.now(), self._expire, run, id)

    def cancel_timer(self, run: str, id: int) -> None:
        if timer := self.timers.pop((run, id), None):
            timer.cancel()

    def start_task(self, run: Snapshot, effect: StartTask, feed: Feed, trail: Trail | None) -> None:
        traced = trail.perform(effect) if trail else None
        work = self._work(run.id, run.context, effect, feed, traced)
        name = f"{effect.idempotency_key} {effect.key}"
        self.running[run.id, effect.id] = self._own(work, name, run.id)

    def cancel_task(self, run: str, id: int) -> None:
        if task := self.running.pop((run, id), None):
            task.add_done_callback(partial(self._forget, run))
            task.cancel()

    def tasks_of(self, run: str) -> list[asyncio.Task[None]]:
        """Of this run and its children."""
        return list(self._tasks.get(run, ()))

    def wind_up(self, run: str) -> None:
        async def wait() -> None:
            await outlast(tasks)
            self._post(run, WoundUp())

        if tasks := self.tasks_of(run):
            self._own(wait(), f"{run} winding up", run).add_done_callback(
                partial(self._forget, run)
            )
        else:
            self._post(run, WoundUp())

    def dismiss(self) -> None:
        """Cancel everything, and tell no run."""
        for key in list(self.timers):
            self.cancel_timer(*key)
        for key in list(self.running):
            self.cancel_task(*key)

    def disband(self) -> None:
        """The family has ended. Let go of its process, so that both are freed at once."""
        self._post = lambda run, signal: None

    def _expire(self, run: str, id: int) -> None:
        del self.timers[run, id]
        self._post(run, Expired(id))

    def _own(self, work: Coroutine[Any, Any, None], name: str, run: str) -> asyncio.Task[None]:
        """Until it is forgotten: by itself at its end, or after that if it is cancelled."""
        task = self._host.loop.create_task(work, name=name)
        for each in lineage(run):
            self._tasks.setdefault(each, set()).add(task)
        self._host.tasks.add(task)
        return task

    def _forget(self, run: str, task: asyncio.Task[None]) -> None:
        for each in lineage(run):
            self._tasks[each].remove(task)
            if not self._tasks[each]:
                del self._tasks[each]
        self._host.tasks.discard(task)

    async def _work(
        self,
        run: str,
        context: Any,
        effect: StartTask,
        feed: Feed,
        traced: Callable[[], Awaitable[Any]] | None,
    ) -> None:
        task, key = asyncio.current_task(), (run, effect.id)
        assert task
        progress = partial(self._progress, threading.get_ident(), key, ref(task), effect, feed)
        outcome = await run_task(run, context, effect, progress, traced)
        if self.running.get(key) is task:
            del self.running[key]
            self._forget(run, task)
            self._post(run, Finished(effect.id, outcome, effect.attempt))

    def _progress(
        self,
        home: int,
        key: tuple[str, int],
        task: ref[Any],
        effect: StartTask,
        feed: Feed,
        value: Any,
    ) -> None:
        """`task` is weak, since its own context holds this."""
        if threading.get_ident() != home:
            with contextlib.suppress(RuntimeError):  # the thread has outlived the loop
                again = partial(self._progress, home, key, task, effect, feed, value)
                self._host.loop.call_soon_threadsafe(again)
        elif key in self.running and self.running[key] is task():
            update = Progress(value, effect.key, effect.attempt, effect.place.path)
            feed.publish(update, effect.place.via)
