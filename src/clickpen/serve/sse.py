"""A run's server-sent events: its committed steps from any point, and the progress between them.

Steps are read only from the store, so none is lost or repeated, whichever process ran it. The run's
update stream only says when to poll, and where progress belongs among the steps. So a step is not
published before that stream has reached it. One task reads for all of a run's clients, and a client
that falls behind catches up from the store.

A client that does not read holds one batch, which is bounded in bytes, and nothing else.
"""

import asyncio
import contextlib
import contextvars
import time
from collections import OrderedDict, deque
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal

from clickpen.core.machine import AnyMachine
from clickpen.core.updates import (
    Gap,
    PartialOutput,
    Progress,
    Reasoning,
    ToolProgress,
    Transition,
    Update,
)
from clickpen.runtime.logs import log
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Runtime
from clickpen.runtime.stream import Stream
from clickpen.runtime.view import ViewAddress
from clickpen.serve.schemas import jsonable, run_json, step_json
from clickpen.store import RunInfo, Step, Store, StoreError, Unreadable
from clickpen.store.codec import compact_json
from clickpen.store.inbox import ENDED
from clickpen.store.store import StepReader

BUFFER_SIZE = 1_000  # events kept for a run's clients
BUFFER_BYTES = 4_000_000  # of those events, besides the latest
BATCH_BYTES = 256_000  # of a client's batch, besides its last event or step
PAGE_SIZE = 1_000  # steps in one read
FIRST_PAGE_SIZE = 8  # The size of the steps so far decides how many are in each later page.
KEPT_READERS = 4  # Each holds a whole run in memory, so only the latest clients keep theirs.
POLL, SUBSCRIBED_POLL = 0.1, 1.0  # seconds between polls, without and with an update stream
PING_SECONDS = 15.0  # A proxy may drop a connection that is silent for longer.
SSE_HEADERS = {"X-Accel-Buffering": "no"}  # Otherwise nginx buffers the events.


TaskEventKind = Literal["progress", "reasoning", "partial_output", "tool_progress"]

_TASK_EVENTS: dict[type, TaskEventKind] = {
    Progress: "progress",
    Reasoning: "reasoning",
    PartialOutput: "partial_output",
    ToolProgress: "tool_progress",
}


@dataclass(frozen=True)
class SseEvent:
    kind: Literal["step", "gap", "status", "end", "ping"] | TaskEventKind
    data: Any = None
    id: str | None = None

    @cached_property
    def frame(self) -> bytes:
        if self.kind == "ping":
            return b": ping\n\n"
        id = "" if self.id is None else f"id: {self.id}\n"
        return f"{id}event: {self.kind}\ndata: {compact_json(self.data)}\n\n".encode()


_MISSED_PROGRESS = SseEvent("gap", {"steps": 0})


class _CatchUp:
    """Reads pages for all the clients that are behind, a few at a time."""

    def __init__(self) -> None:
        self.turn = asyncio.Semaphore(KEPT_READERS)
        self.readers: OrderedDict[object, StepReader] = OrderedDict()

    def keep(self, client: object, reader: StepReader) -> None:
        self.readers[client] = reader
        if len(self.readers) > KEPT_READERS:
            self.readers.popitem(last=False)


class EventStream:
    """Reads one run, and buffers its latest events for all of its clients."""

    def __init__(
        self,
        store: Store,
        runtime: Runtime | None,
        info: RunInfo,
        machine: AnyMachine | None,
        catch_up: _CatchUp,
    ) -> None:
        self.clients, self.stopped, self._catch_up = 0, False, catch_up
        self._store, self._machine, self._info = store, machine, info
        self._reader, self._step = StepReader(store, info.id), info.step  # the last published step
        self._buffer: deque[SseEvent] = deque()
        self._buffered_bytes = 0
        self._published, self._published_at = 0, time.monotonic()  # a count, and the latest time
        self._status: SseEvent | None = None
        self._updates: deque[Update] = deque()  # from the run's update stream, not yet published
        self._subscribed: ViewAddress[Any, Any] | None = None  # set while that stream is open
        self._unmatched = 0  # transitions of a published step that the stream has yet to report
        self._ready = asyncio.Event()
        self._on_publish, self._on_update = asyncio.Event(), asyncio.Event()
        self._task = asyncio.create_task(self._run(runtime), context=contextvars.Context())

    def stop(self) -> None:
        self.stopped = True
        self._task.cancel()
        self._ready.set()
        self._on_publish.set()

    async def events(self, after: int) -> AsyncGenerator[list[SseEvent]]:
        """Yield one client's batches: the steps after `after`, the status, then live events."""
        await self._ready.wait()
        seen = -1
        while True:
            if seen < 0 or self._published - seen > len(self._buffer):
                batch = [_MISSED_PROGRESS] if seen >= 0 else []
                seen, last, status = self._published, self._step, self._status
                client, count = object(), FIRST_PAGE_SIZE
                try:
                    while after < last:
                        after, count = await self._fill(batch, client, after, last, count)
                        yield batch
                        batch = []
                finally:
                    self._catch_up.readers.pop(client, None)
                yield [*batch, status] if status else batch
            elif seen < self._published:
                unseen = self._unseen(seen)
                seen, batch = seen + len(unseen), []
                for event in unseen:
                    if event.kind == "step":
                        if event.data["number"] <= after:  # Another server already sent this.
                            continue
                        after = event.data["number"]
                    batch.append(event)
                yield batch
            elif self.stopped:
                return
            else:
                await self._on_publish.wait()

    async def _fill(
        self, batch: list[SseEvent], client: object, after: int, last: int, count: int
    ) -> tuple[int, int]:
        """Add stored steps to a batch. Return its last step, and how many to read next time."""
        async with self._catch_up.turn:
            reader = self._catch_up.readers.pop(client, None)
            reader = reader or StepReader(self._store, self._info.id)
            steps = await self._read_page(reader, after, min(last, after + count))
        size = taken = 0
        while steps and size < BATCH_BYTES:
            events = self._step_events(after, step := steps.popleft())
            batch += events
            after, size, taken = step.number, size + len(events[-1].frame), taken + 1
        if not steps:  # Otherwise it is ahead of the client.
            self._catch_up.keep(client, reader)
        return after, max(1, min(4 * count, PAGE_SIZE, taken * BATCH_BYTES // (2 * size)))

    def _unseen(self, seen: int) -> list[SseEvent]:
        """Return a batch of the buffered events that follow the first `seen` published ones."""
        events, size = [], 0
        for event in reversed([*islice(reversed(self._buffer), self._published - seen)]):
            events.append(event)
            if (size := size + len(event.frame)) >= BATCH_BYTES:
                break
        return events

    async def _run(self, runtime: Runtime | None) -> None:
        listener = None
        try:
            if runtime and self._machine and self._info.status not in ENDED:
                with contextlib.suppress(Unreadable):  # Another process has the run's code.
                    listener = await self._subscribe(await runtime.get(self._info.id))
            while await self._poll():
                self._ready.set()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(SUBSCRIBED_POLL if self._subscribed else POLL):
                        await self._relay_until_transition()
        except LookupError:  # The run was deleted. A client learns that when it reconnects.
            pass
        except (StoreError, Unreadable) as error:
            log.error("cannot follow the run %r: %s", self._info.id, error)
        finally:
            self.stop()
            if listener:
                listener.cancel()

    async def _subscribe(self, ref: Ref[Any]) -> asyncio.Task[None]:
        """Open the update stream, so that its first transition is that of the next step."""
        address = ref._address
        assert isinstance(address, ViewAddress)
        first = await address.catch_up(self._step)
        stream = ref.stream()
        while self._step < first:
            for step in await self._read_page(self._reader, self._step, first):
                self._publish_step(step)
        self._subscribed = address
        return asyncio.create_task(self._listen(stream))

    async def _listen(self, stream: Stream) -> None:
        with contextlib.suppress(Exception):  # The store records how the run ended.
            async for update in stream:
                if isinstance(update, Transition | Gap) or type(update) in _TASK_EVENTS:
                    self._updates.append(update)
                    self._on_update.set()
        self._subscribed = None
        self._on_update.set()

    async def _relay_until_transition(self) -> None:
        self._interleave(deque())
        while not self._updates:
            self._on_update.clear()
            await self._on_update.wait()
            if not self._updates:  # The stream has ended.
                return
            self._interleave(deque())

    async def _poll(self) -> bool:
        """Publish the new steps and the status. Return False if the run has ended."""
        stale, info = len(self._updates), await self._store.run(self._info.id)
        if info.started != self._info.started:
            raise LookupError(f"the run {info.id!r} was deleted")
        if self._subscribed:
            await self._subscribed.catch_up(info.step)
        while self._step < info.step:
            steps = await self._read_page(self._reader, self._step, info.step)
            stale -= self._interleave(steps)
            while steps:
                self._publish_step(steps.popleft())
            self._unmatched = 0
        for _ in range(stale):  # These updates arrived after their steps were published.
            self._publish_progress(self._updates.popleft())
        status = SseEvent("status", run_json(info))
        if info.status in ENDED:
            status = SseEvent("end", status.data, f"{info.step}-end")
        if status != self._status:
            self._status = status
            self._publish(status)
        elif time.monotonic() - self._published_at > PING_SECONDS:
            self._publish(SseEvent("ping"))
        return status.kind != "end"

    def _interleave(self, steps: deque[Step]) -> int:
        """Publish queued progress between these steps, and return the number of updates consumed.

        It stops at a transition whose step has not been read yet.
        """
        before = len(self._updates)
        while self._updates:
            if isinstance(self._updates[0], Transition):
                while steps and not self._unmatched:
                    self._unmatched = len(steps[0].transitions)
                    self._publish_step(steps.popleft())
                if not self._unmatched:
                    break
                self._unmatched -= 1
            self._publish_progress(self._updates.popleft())
        return before - len(self._updates)

    def _publish_progress(self, update: Update) -> None:
        if kind := _TASK_EVENTS.get(type(update)):
            try:
                self._publish(SseEvent(kind, jsonable(update)))
            except (ValueError, RecursionError):  # Progress is not stored, so it can be anything.
                self._publish(_MISSED_PROGRESS)
        elif isinstance(update, Gap):
            self._publish(_MISSED_PROGRESS)

    def _publish_step(self, step: Step) -> None:
        for event in self._step_events(self._step, step):
            self._publish(event)
        self._step = step.number

    def _publish(self, event: SseEvent) -> None:
        self._buffered_bytes += (size := len(event.frame))
        self._buffer.append(event)
        while len(self._buffer) > BUFFER_SIZE or self._buffered_bytes - size > BUFFER_BYTES:
            self._buffered_bytes -= len(self._buffer.popleft().frame)
        self._published, self._published_at = self._published + 1, time.monotonic()
        self._on_publish.set()
        self._on_publish.clear()

    async def _read_page(self, reader: StepReader, after: int, last: int) -> deque[Step]:
        if steps := await reader.read(after, min(PAGE_SIZE, last - after)):
            return deque(steps)
        raise LookupError(f"the run {self._info.id!r} no longer has step {last}")

    def _step_events(self, after: int, step: Step) -> list[SseEvent]:
        pruned = step.number - after - 1
        gap = [SseEvent("gap", {"steps": pruned})] if pruned else []
        return [*gap, SseEvent("step", step_json(step, self._machine), str(step.number))]


class EventStreams:
    """Keeps one `EventStream` for each run that has clients."""

    def __init__(
        self, store: Store, runtime: Runtime | None, machines: Mapping[str, AnyMachine]
    ) -> None:
        self._store, self._runtime, self._machines = store, runtime, machines
        self._streams: dict[tuple[str, float], EventStream] = {}
        self._catch_up = _CatchUp()
        self.closed = False

    async def events(self, info: RunInfo, after: int) -> AsyncGenerator[list[SseEvent]]:
        """Yield batches. They stop without an `end` event on shutdown or if the store fails."""
        if self.closed:
            return
        key = info.id, info.started
        if (stream := self._streams.get(key)) is None or stream.stopped:
            machine = self._machines.get(info.machine)
            stream = self._streams[key] = EventStream(
                self._store, self._runtime, info, machine, self._catch_up
            )
        stream.clients += 1
        try:
            async with contextlib.aclosing(stream.events(after)) as batches:
                async for batch in batches:
                    yield batch
                    if self.closed:
                        return
        except LookupError:  # The run was deleted while this client was catching up.
            return
        finally:
            stream.clients -= 1
            if not stream.clients:
                stream.stop()
                if self._streams.get(key) is stream:
                    del self._streams[key]

    def close(self) -> None:
        self.closed = True
        for stream in self._streams.values():
            stream.stop()
