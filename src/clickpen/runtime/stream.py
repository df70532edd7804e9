"""Delivery of updates from a run and its children to subscribers.

Publishing never waits. Each subscriber, and each gate that holds back a flow's progress, has a
bounded backlog that drops its oldest updates and counts them.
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
ReplyFuture: TypeAlias = asyncio.Future[Done | Failed]  # the reply that a sender waits for

BACKLOG = 10_000

# Most publishers never have a gate or a waiter, so they share these, which stay empty.
_NO_GATES: dict[str, Any] = {}
_NO_WAITERS: set[asyncio.Future[None]] = set()


class _Backlog(Generic[T]):
    def __init__(self, size: int) -> None:
        self.items: deque[T] = deque(maxlen=size)
        self.missed = 0

    def add(self, item: T) -> None:
        if len(self.items) == self.items.maxlen:
            self.missed += 1
        self.items.append(item)


class Publisher:
    """The subscribers, latest snapshot and outcome of a root run or a named child."""

    __slots__ = (
        "__weakref__",
        "_end_waiters",
        "_gates",
        "_parent",
        "_streams",
        "_update_waiters",
        "outcome",
        "snapshot",
        "tap",
    )

    def __init__(self, snapshot: Snapshot, parent: Publisher | None = None) -> None:
        self.snapshot, self._parent = snapshot, parent
        self.outcome: Done | Failed | None = None
        self._gates: dict[str, _Backlog[tuple[Update, tuple[str, ...]]] | None] = _NO_GATES
        self._streams: WeakSet[Stream] | None = None  # weak: an abandoned stream costs nothing
        self._update_waiters = self._end_waiters = _NO_WAITERS
        self.tap: Callable[[str, Update], None] | None = None  # also gets what passes the gates

    @property
    def outcome_is_awaited(self) -> bool:
        return bool(self._streams or self._end_waiters)

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    @property
    def has_waiters(self) -> bool:
        return self.outcome_is_awaited or bool(self._update_waiters)

    def subscribe(self, backlog: int) -> Stream:
        if self._streams is None:
            self._streams = WeakSet()
        self._streams.add(stream := Stream(self, backlog))
        return stream

    def publish(self, update: Update, via: tuple[str, ...] = (), source: str = "") -> None:
        for depth in reversed(range(len(via))) if self._gates else ():
            if via[depth] in self._gates:
                if (backlog := self._gates[via[depth]]) is not None:
                    backlog.add((update, via[:depth]))
                return
        if self._streams:
            for stream in self._streams:
                stream._backlog.add(update)
            _wake(self._update_waiters)
        if self._parent:
            self._parent.publish(update, via, source or self.snapshot.id)
        elif self.tap:
            self.tap(source or self.snapshot.id, update)

    def apply_gate(self, gate: Gate) -> None:
        if gate.change in ("hold", "mute"):
            self._gates = self._gates or {}
            backlog = self._gates.get(gate.id)  # a reloaded run repeats its gates
            hold = gate.change == "hold"
            self._gates[gate.id] = (backlog or _Backlog(BACKLOG)) if hold else None
        elif (backlog := self._gates.pop(gate.id, None)) and gate.change == "release":
            if backlog.missed:
                self.publish(Gap(backlog.missed), backlog.items[0][1])
            for update, via in backlog.items:
                self.publish(update, via)

    def close(self, outcome: Done | Failed) -> None:
        self.outcome = outcome
        _wake(self._update_waiters)
        _wake(self._end_waiters)

    def interrupt(self, error: Exception) -> None:
        """Raise an error in every current waiter."""
        for waiter in (*self._update_waiters, *self._end_waiters):
            if not waiter.done():
                waiter.set_exception(error)

    async def ended(self, *, reports_error: bool = True) -> Done | Failed:
        """Wait for the outcome. A crash is logged unless some waiter `reports_error`."""
        while self.outcome is None:
            await self._wait(for_end=reports_error)
        return self.outcome

    async def _wait(self, for_end: bool) -> None:
        if for_end:
            waiters = self._end_waiters = self._end_waiters or set()
        else:
            waiters = self._update_waiters = self._update_waiters or set()
        waiters.add(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        finally:
            waiters.discard(waiter)


class Stream:
    """A run's updates from now on. The last is `Done(result)`, and a failed run raises instead."""

    def __init__(self, publisher: Publisher, backlog: int) -> None:
        self._publisher = publisher
        self._backlog: _Backlog[Update] = _Backlog(backlog)
        self._finished = False
        self._before_wait: Callable[[], None] | None = None  # raises if no update can come

    def __aiter__(self) -> Stream:
        return self

    async def __anext__(self) -> Update:
        backlog = self._backlog
        while not backlog.items and self._publisher.outcome is None:
            if self._before_wait:
                self._before_wait()
            await self._publisher._wait(for_end=False)
        if backlog.missed:
            gap, backlog.missed = Gap(backlog.missed), 0
            return gap
        if backlog.items:
            return backlog.items.popleft()
        if self._finished or self._publisher.outcome is None:
            raise StopAsyncIteration
        self._finished = True
        return Done(unwrap(self._publisher.outcome))


def nearest_publisher(publishers: dict[str, Publisher], run: str) -> Publisher:
    """Return the publisher of this run, or else of its nearest ancestor with a publisher."""
    while run not in publishers:
        run = parent_of(run)
    return publishers[run]


def unwrap(outcome: Done | Failed) -> object:
    if isinstance(outcome, Failed):
        raise outcome.error
    return outcome.value


def settle(answer: ReplyFuture, outcome: Done | Failed) -> None:
    if not answer.done():  # the caller may have given up, or have its answer already
        answer.set_result(outcome)


def fail_all(answers: Iterable[ReplyFuture], error: Exception) -> bool:
    """Fail the callers that still wait, and return True if there were any."""
    waiting = [answer for answer in answers if not answer.done()]
    for answer in waiting:
        answer.set_result(Failed(error))
    return bool(waiting)


def _wake(waiters: set[asyncio.Future[None]]) -> None:
    while waiters:
        if not (waiter := waiters.pop()).done():
            waiter.set_result(None)
