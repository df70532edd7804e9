"""Following a run: its committed steps from any point on, and what is said between them.

Steps are only ever read from the store, so none is lost or repeated, whichever process took it.
The run's stream just says when to look, and where its tokens belong. However many clients follow a
run, one task reads for them, and a client that falls behind goes back to the store by itself.
"""

import asyncio
import contextlib
import contextvars
import time
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any

from clickpen.core.machine import AnyMachine
from clickpen.core.updates import Gap, Progress, Transition, Update
from clickpen.runtime.logs import log
from clickpen.runtime.runtime import Runtime
from clickpen.runtime.stream import Stream
from clickpen.serve import wire
from clickpen.store import RunInfo, Step, Store, StoreError, Unreadable
from clickpen.store.codec import compact_json
from clickpen.store.inbox import ENDED
from clickpen.store.reader import Reader

RECENT = 1_000  # events that are kept for a run's clients
PAGE = 1_000  # steps that are read at once
POLL, WOKEN_POLL = 0.1, 1.0  # seconds between looks, without and with a stream to wake it
PING = 15.0  # seconds of silence, after which a proxy might drop the connection
STREAMING = {"X-Accel-Buffering": "no"}  # or nginx holds events back


@dataclass(frozen=True)
class Event:
    """Its `kind` is step, progress, gap, status, end or ping."""

    kind: str
    data: Any = None
    id: str | None = None

    @cached_property
    def frame(self) -> bytes:
        if self.kind == "ping":
            return b": ping\n\n"
        id = "" if self.id is None else f"id: {self.id}\n"
        return f"{id}event: {self.kind}\ndata: {compact_json(self.data)}\n\n".encode()


class Follower:
    """Reads one run. Its `recent` events are the last of `count`, and reach up to `step`."""

    def __init__(
        self, store: Store, runtime: Runtime | None, info: RunInfo, machine: AnyMachine | None
    ) -> None:
        self._store, self._machine, self._info = store, machine, info
        self.step, self.count, self.clients, self.over = info.step, 0, 0, False
        self._reader = Reader(store, info.id)
        self.recent: deque[Event] = deque(maxlen=RECENT)
        self.status: Event | None = None
        self.news, self._woken, self._ready = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._heard: deque[Update] = deque()
        self._owed = 0  # transitions that have gone out in a step, and are yet to be heard
        self._spoke = time.monotonic()
        self._task = asyncio.create_task(self._read(runtime), context=contextvars.Context())

    def stop(self) -> None:
        self.over = True
        self._task.cancel()
        self._ready.set()
        self.news.set()

    async def _read(self, runtime: Runtime | None) -> None:
        listener = None
        try:
            if runtime and self._machine and self._info.status not in ENDED:
                with contextlib.suppress(Unreadable):  # then another process has the code for it
                    stream = (await runtime.get(self._info.id)).stream()
                    listener = asyncio.create_task(self._listen(stream))
            while await self._look():
                self._ready.set()
                await self._pause(WOKEN_POLL if listener and not listener.done() else POLL)
        except LookupError:  # it was deleted, as a client that comes again will be told
            pass
        except (StoreError, Unreadable) as error:
            log.error("cannot follow the run %r: %s", self._info.id, error)
        finally:
            self.stop()
            if listener:
                listener.cancel()

    async def _listen(self, stream: Stream) -> None:
        with contextlib.suppress(Exception):  # the store says how the run has ended
            async for update in stream:
                if isinstance(update, Transition | Progress | Gap):
                    self._heard.append(update)
                    self._woken.set()
        self._woken.set()

    async def _pause(self, seconds: float) -> None:
        """Pass tokens on, until there may be a step."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    self._merge(deque())
                    if self._heard:
                        return
                    self._woken.clear()
                    await self._woken.wait()
                    if not self._heard:  # the stream has ended
                        return

    async def _look(self) -> bool:
        stale, info = len(self._heard), await self._store.run(self._info.id)
        if info.started != self._info.started:
            raise LookupError(f"the run {info.id!r} was deleted")
        while self.step < info.step:
            steps = await self._page(self._reader, self.step, info.step)
            stale -= self._merge(steps)
            while steps:
                self._release(steps.popleft())
            self._owed = 0
        for _ in range(stale):  # their steps went out before they were heard
            self._pass_on(self._heard.popleft())
        status = Event("status", wire.run(info))
        if info.status in ENDED:
            status = Event("end", status.data, f"{info.step}-end")
        if status != self.status:
            self.status = status
            self._publish(status)
        elif time.monotonic() - self._spoke > PING:
            self._publish(Event("ping"))
        return status.kind != "end"

    def _merge(self, steps: deque[Step]) -> int:
        """Publish what was heard, up to a transition with no step. Gives how much that was."""
        before = len(self._heard)
        while self._heard:
            if isinstance(self._heard[0], Transition):
                while steps and not self._owed:
                    self._owed = len(steps[0].transitions)
                    self._release(steps.popleft())
                if not self._owed:
                    break
                self._owed -= 1
            self._pass_on(self._heard.popleft())
        return before - len(self._heard)

    def _pass_on(self, update: Update) -> None:
        if isinstance(update, Progress):
            try:
                self._publish(Event("progress", wire.jsonable(update)))
            except (ValueError, RecursionError):  # it is never stored, so it can be anything
                self._publish(_MISSED_PROGRESS)
        elif isinstance(update, Gap):
            self._publish(_MISSED_PROGRESS)

    def _release(self, step: Step) -> None:
        for event in self._events(self.step, step):
            self._publish(event)
        self.step = step.number

    def _publish(self, event: Event) -> None:
        self.recent.append(event)
        self.count, self._spoke = self.count + 1, time.monotonic()
        self.news.set()
        self.news.clear()

    async def _page(self, reader: Reader, after: int, last: int) -> deque[Step]:
        if steps := await reader.read(after, min(PAGE, last - after)):
            return deque(steps)
        raise LookupError(f"the run {self._info.id!r} no longer has step {last}")

    def _events(self, after: int, step: Step) -> list[Event]:
        pruned = step.number - after - 1
        gap = [Event("gap", {"steps": pruned})] if pruned else []
        return [*gap, Event("step", wire.step(step, self._machine), str(step.number))]

    async def events(self, after: int) -> AsyncGenerator[list[Event]]:
        """For one client: the steps after this one, the status, and then all that happens."""
        await self._ready.wait()
        seen = -1
        while True:
            if seen < 0 or self.count - seen > len(self.recent):
                batch = [_MISSED_PROGRESS] * (seen >= 0)
                seen, last, status = self.count, self.step, self.status
                reader = Reader(self._store, self._info.id)
                while after < last:
                    for step in await self._page(reader, after, last):
                        batch += self._events(after, step)
                        after = step.number
                    yield batch
                    batch = []
                del reader  # which holds the whole run
                yield [*batch, *filter(None, [status])]
            elif seen < self.count:
                batch = list(islice(reversed(self.recent), self.count - seen))[::-1]
                seen, fresh = self.count, []
                for event in batch:
                    if event.kind == "step":
                        if event.data["number"] <= after:  # another server was ahead of this one
                            continue
                        after = event.data["number"]
                    fresh.append(event)
                yield fresh
            elif self.over:
                return
            else:
                await self.news.wait()


_MISSED_PROGRESS = Event("gap", {"steps": 0})


class Followers:
    def __init__(
        self, store: Store, runtime: Runtime | None, machines: Mapping[str, AnyMachine]
    ) -> None:
        self._store, self._runtime, self._machines = store, runtime, machines
        self._followers: dict[tuple[str, float], Follower] = {}
        self.closed = False

    async def events(self, info: RunInfo, after: int) -> AsyncGenerator[list[Event]]:
        """In batches. If it stops with no `end`, the server is stopping or the store has failed."""
        if self.closed:
            return
        key = info.id, info.started
        if (follower := self._followers.get(key)) is None or follower.over:
            machine = self._machines.get(info.machine)
            follower = self._followers[key] = Follower(self._store, self._runtime, info, machine)
        follower.clients += 1
        try:
            async with contextlib.aclosing(follower.events(after)) as events:
                async for batch in events:
                    yield batch
                    if self.closed:
                        return
        except LookupError:  # the run was deleted while this client caught up
            return
        finally:
            follower.clients -= 1
            if not follower.clients:
                follower.stop()
                if self._followers.get(key) is follower:
                    del self._followers[key]

    def close(self) -> None:
        self.closed = True
        for follower in self._followers.values():
            follower.stop()
