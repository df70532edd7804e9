"""From a run, and all its children, to its subscribers.

Publishing never waits. Each subscriber, and each flow whose progress is held, has a bounded backlog
that drops its oldest updates and says how many.
"""

from __future__ import annotations

import asyncio
from collections import deque
from typing import Generic, TypeVar
from weakref import WeakSet

from clickpen.core.effects import Gate
from clickpen.core.events import Done, Failed
from clickpen.core.snapshot import Snapshot
from clickpen.core.updates import Gap, Update

T = TypeVar("T")

BACKLOG = 10_000


class _Backlog(Generic[T]):
    def __init__(self, size: int) -> None:
        self.items: deque[T] = deque(maxlen=size)
        self.missed = 0

    def add(self, item: T) -> None:
        self.missed += len(self.items) == self.items.maxlen
        self.items.append(item)


class Feed:
    """A root or a named child as it is seen: its subscribers, its latest snapshot, its outcome."""

    __slots__ = (
        "__weakref__",
        "_gates",
        "_parent",
        "_readers",
        "_streams",
        "_watchers",
        "outcome",
        "snapshot",
    )

    def __init__(self, snapshot: Snapshot, parent: Feed | None = None) -> None:
        self.snapshot, self._parent = snapshot, parent
        self.outcome: Done | Failed | None = None
        self._gates: dict[str, _Backlog[tuple[Update, tuple[str, ...]]] | None] = {}
        self._streams: WeakSet[Stream] | None = None  # weak, so an abandoned one costs nothing
        self._readers: set[asyncio.Future[None]] = set()  # woken by any update
        self._watchers: set[asyncio.Future[None]] = set()  # woken by the end

    @property
    def heard(self) -> bool:
        """Whether anyone would learn of the run's end."""
        return bool(self._streams or self._watchers)

    def subscribe(self, backlog: int) -> Stream:
        if self._streams is None:
            self._streams = WeakSet()
        self._streams.add(stream := Stream(self, backlog))
        return stream

    def publish(self, update: Update, via: tuple[str, ...] = ()) -> None:
        for depth in reversed(range(len(via))):
            if via[depth] in self._gates:
                if (held := self._gates[via[depth]]) is not None:
                    held.add((update, via[:depth]))
                return
        if self._streams:
            for stream in self._streams:
                stream._backlog.add(update)
            _wake(self._readers)
        if self._parent:
            self._parent.publish(update, via)

    def change(self, gate: Gate) -> None:
        if gate.change in ("hold", "mute"):
            self._gates[gate.id] = _Backlog(BACKLOG) if gate.change == "hold" else None
        elif (held := self._gates.pop(gate.id, None)) and gate.change == "release":
            if held.missed:
                self.publish(Gap(held.missed), held.items[0][1])
            for update, via in held.items:
                self.publish(update, via)

    def close(self, outcome: Done | Failed) -> None:
        self.outcome = outcome
        _wake(self._readers)
        _wake(self._watchers)

    async def ended(self, *, heeding: bool = True) -> Done | Failed:
        """The outcome. A waiter that is not `heeding` it does not keep a crash out of the log."""
        while self.outcome is None:
            await _wait(self._watchers if heeding else self._readers)
        return self.outcome


class Stream:
    """A run's updates from now on. The last is `Done(result)`; if the run fails, it raises."""

    def __init__(self, feed: Feed, backlog: int) -> None:
        self._feed = feed
        self._backlog: _Backlog[Update] = _Backlog(backlog)
        self._over = False

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> Update:
        backlog = self._backlog
        while not backlog.items and self._feed.outcome is None:
            await _wait(self._feed._readers)
        if backlog.missed:
            gap, backlog.missed = Gap(backlog.missed), 0
            return gap
        if backlog.items:
            return backlog.items.popleft()
        if self._over or self._feed.outcome is None:
            raise StopAsyncIteration
        self._over = True
        return Done(unwrap(self._feed.outcome))


def unwrap(outcome: Done | Failed) -> object:
    if isinstance(outcome, Failed):
        raise outcome.error
    return outcome.value


async def _wait(waiters: set[asyncio.Future[None]]) -> None:
    waiters.add(waiter := asyncio.get_running_loop().create_future())
    try:
        await waiter
    finally:
        waiters.discard(waiter)


def _wake(waiters: set[asyncio.Future[None]]) -> None:
    while waiters:
        if not (waiter := waiters.pop()).done():
            waiter.set_result(None)
