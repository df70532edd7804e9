"""From a run, and all its children, to its subscribers.

Publishing never waits. Each subscriber, and each flow whose progress is held, has a bounded backlog
that drops its oldest updates and says how many.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeAlias, TypeVar
from weakref import WeakSet

from clickpen.core.effects import Gate
from clickpen.core.events import Done, Failed
from clickpen.core.snapshot import Snapshot, parent_of
from clickpen.core.updates import Gap, Update

T = TypeVar("T")
Answer: TypeAlias = asyncio.Future[Done | Failed]

BACKLOG = 10_000

# Most feeds never have a gate or a waiter, so these stand in until one does. They stay empty.
_NO_GATES: dict[str, Any] = {}
_NOBODY: set[asyncio.Future[None]] = set()


class _Backlog(Generic[T]):
    def __init__(self, size: int) -> None:
        self.items: deque[T] = deque(maxlen=size)
        self.missed = 0

    def add(self, item: T) -> None:
        self.missed += len(self.items) == self.items.maxlen
        self.items.append(item)


class Publisher:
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

    def __init__(self, snapshot: Snapshot, parent: Publisher | None = None) -> None:
        self.snapshot, self._parent = snapshot, parent
        self.outcome: Done | Failed | None = None
        self._gates: dict[str, _Backlog[tuple[Update, tuple[str, ...]]] | None] = _NO_GATES
        self._streams: WeakSet[Stream] | None = None  # weak, so an abandoned one costs nothing
        self._readers = self._watchers = _NOBODY  # woken by any update; and by the end

    @property
    def heard(self) -> bool:
        """Whether anyone would learn of the run's end."""
        return bool(self._streams or self._watchers)

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    @property
    def awaited(self) -> bool:
        return self.heard or bool(self._readers)

    def subscribe(self, backlog: int) -> Stream:
        if self._streams is None:
            self._streams = WeakSet()
        self._streams.add(stream := Stream(self, backlog))
        return stream

    def publish(self, update: Update, via: tuple[str, ...] = ()) -> None:
        for depth in reversed(range(len(via))) if self._gates else ():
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

    def apply_gate(self, gate: Gate) -> None:
        if gate.change in ("hold", "mute"):
            self._gates = self._gates or {}
            held = self._gates.get(gate.id)  # a run that is loaded again says so again
            self._gates[gate.id] = (held or _Backlog(BACKLOG)) if gate.change == "hold" else None
        elif (held := self._gates.pop(gate.id, None)) and gate.change == "release":
            if held.missed:
                self.publish(Gap(held.missed), held.items[0][1])
            for update, via in held.items:
                self.publish(update, via)

    def close(self, outcome: Done | Failed) -> None:
        self.outcome = outcome
        _wake(self._readers)
        _wake(self._watchers)

    def interrupt(self, error: Exception) -> None:
        """Raise this in all who wait now."""
        for waiter in (*self._readers, *self._watchers):
            if not waiter.done():
                waiter.set_exception(error)

    async def ended(self, *, heeding: bool = True) -> Done | Failed:
        """The outcome. A waiter that is not `heeding` it does not keep a crash out of the log."""
        while self.outcome is None:
            await self._wait(heeding)
        return self.outcome

    async def _wait(self, for_the_end: bool) -> None:
        if for_the_end:
            waiters = self._watchers = self._watchers or set()
        else:
            waiters = self._readers = self._readers or set()
        waiters.add(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        finally:
            waiters.discard(waiter)


class Stream:
    """A run's updates from now on. The last is `Done(result)`; if the run fails, it raises."""

    def __init__(self, publisher: Publisher, backlog: int) -> None:
        self._publisher = publisher
        self._backlog: _Backlog[Update] = _Backlog(backlog)
        self._over = False
        self._check: Callable[[], None] | None = None  # raises if there is no point in waiting

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> Update:
        backlog = self._backlog
        while not backlog.items and self._publisher.outcome is None:
            if self._check:
                self._check()
            await self._publisher._wait(False)
        if backlog.missed:
            gap, backlog.missed = Gap(backlog.missed), 0
            return gap
        if backlog.items:
            return backlog.items.popleft()
        if self._over or self._publisher.outcome is None:
            raise StopAsyncIteration
        self._over = True
        return Done(unwrap(self._publisher.outcome))


def nearest_publisher(publishers: dict[str, Publisher], run: str) -> Publisher:
    """The feed of this run, or else of the nearest above it that has one."""
    while run not in publishers:
        run = parent_of(run)
    return publishers[run]


def unwrap(outcome: Done | Failed) -> object:
    if isinstance(outcome, Failed):
        raise outcome.error
    return outcome.value


def settle(answer: Answer, outcome: Done | Failed) -> None:
    if not answer.done():  # else its caller gave up, or has had it
        answer.set_result(outcome)


def fail_all(answers: Iterable[Answer], error: Exception) -> bool:
    """Fail the callers that still wait, and return True if there were any."""
    waiting = [answer for answer in answers if not answer.done()]
    for answer in waiting:
        answer.set_result(Failed(error))
    return bool(waiting)


def _wake(waiters: set[asyncio.Future[None]]) -> None:
    while waiters:
        if not (waiter := waiters.pop()).done():
            waiter.set_result(None)
