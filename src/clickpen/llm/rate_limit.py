"""The queue in which a model's requests wait for their turn, at the pace that `pacing` decides.

All who share a provider's limit in this process share one `RateLimiter`, on any thread or loop.
The first request in the queue keeps the timer, so the limiter has no task of its own.

A refused request is sent again from here only if it had company, because then the refusal says
nothing about that request. One that was alone fails, and its caller's retry policy decides.
"""

import asyncio
import math
import os
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass

from clickpen.core.errors import retry_after_seconds
from clickpen.llm.counters import count_rate_limit_error, count_rate_limit_wait
from clickpen.llm.errors import ModelUnavailable
from clickpen.llm.messages import Reply
from clickpen.llm.pacing import AdaptivePace, RequestAttempt, StatedPace

MAX_WAIT = 120.0  # seconds of nothing but refusals, or of one `retry_after`, before requests fail
MAX_REFUSALS = 8  # of one request, in one call of `complete`
_FORGET_AFTER = 300.0  # seconds without a request


@dataclass(slots=True, eq=False)
class Ticket:
    """One call of `complete`: the limits that apply to it, and its place in the queue."""

    label: str
    requests_per_minute: float | None
    tokens_per_minute: float | None
    chain_tokens: int  # 0 without `tokens_per_minute`
    max_in_flight: float
    has_fallback: bool
    refusals: int = 0
    loop: asyncio.AbstractEventLoop | None = None
    wakeup: asyncio.Event | None = None
    outcome: RequestAttempt | ModelUnavailable | None = None

    def wake(self) -> None:
        if self.loop is None or self.wakeup is None:
            return
        if self.loop is asyncio._get_running_loop():
            self.wakeup.set()
        else:
            with suppress(RuntimeError):  # Its loop has closed.
                self.loop.call_soon_threadsafe(self.wakeup.set)


class RateLimiter:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # The collector may close an abandoned `send` at any time.
        self._adaptive, self._stated = AdaptivePace(), StatedPace()
        self._queue: OrderedDict[Ticket, None] = OrderedDict()
        self._callers = self._arrivals = self._in_flight = 0
        self._refusing_since = math.inf  # the first refusal since the last reply
        self._last_used = math.inf

    def is_stale(self, now: float) -> bool:
        return not self._callers and now > self._last_used + _FORGET_AFTER

    async def send(
        self,
        ticket: Ticket,
        request: Callable[[], Awaitable[Reply]],
        may_resend: Callable[[], bool],
    ) -> Reply:
        """Call `request` when its turn comes, and again if the provider refuses it in a crowd."""
        loop = ticket.loop = asyncio.get_running_loop()
        with self._lock:
            was_alone, self._callers = not self._callers, self._callers + 1
            self._arrivals = arrival = self._arrivals + 1
        try:
            while True:
                attempt = self._enter(ticket, loop.time())
                attempt = attempt or await self._wait(ticket, loop)
                try:
                    reply = await request()
                except ModelUnavailable as error:
                    ticket.refusals += 1
                    resend_at = self._failed(ticket, attempt, loop.time(), error)
                    is_alone = was_alone and arrival == self._arrivals
                    is_final = is_alone or ticket.has_fallback or ticket.refusals == MAX_REFUSALS
                    if resend_at is None or is_final or not may_resend():
                        raise
                except BaseException:
                    self._finished(ticket, attempt, loop.time(), None)
                    raise
                else:
                    self._finished(ticket, attempt, loop.time(), reply)
                    return reply
                if resend_at > self._adaptive.paused_until:
                    count_rate_limit_wait(ticket.label, seconds := resend_at - loop.time())
                    await asyncio.sleep(seconds)
        finally:
            with self._lock:
                self._callers, self._last_used = self._callers - 1, loop.time()
                if not self._callers:
                    self._adaptive.idle()

    def _enter(self, ticket: Ticket, now: float) -> RequestAttempt | None:
        """Start the request if it may start now, and otherwise put it in the queue."""
        with self._lock:
            if ticket.has_fallback and (pause := self._adaptive.paused_until - now) > 0:
                raise ModelUnavailable(f"{ticket.label} is rate limited: try again later", pause)
            if not self._queue and self._due(ticket, now) <= now:
                return self._start(ticket, now)
            ticket.outcome, ticket.wakeup = None, asyncio.Event()
            self._queue[ticket] = None
            self._queue.move_to_end(ticket, last=not ticket.refusals)
            return None

    async def _wait(self, ticket: Ticket, loop: asyncio.AbstractEventLoop) -> RequestAttempt:
        wakeup = ticket.wakeup
        assert wakeup
        began = now = loop.time()
        try:
            while True:
                with self._lock:
                    wakeup.clear()
                    due = self._dispatch(now) if self._is_first(ticket) else math.inf
                    if isinstance(outcome := ticket.outcome, ModelUnavailable):
                        raise outcome
                    if outcome:
                        return outcome
                    is_timed = due < math.inf and self._is_first(ticket)
                # A loop may run a timer a little early.
                timer = loop.call_at(due + 1e-5, wakeup.set) if is_timed else None
                try:
                    await wakeup.wait()
                finally:
                    if timer:
                        timer.cancel()
                now = loop.time()
        except BaseException:
            with self._lock:
                self._queue.pop(ticket, None)
                if isinstance(
                    ticket.outcome, RequestAttempt
                ):  # It was cancelled just as its turn came.
                    self._in_flight -= 1
                    self._stated.settle(ticket.outcome, ticket.chain_tokens, 0)
                self._wake_first()
            raise
        finally:
            count_rate_limit_wait(ticket.label, loop.time() - began)

    def _is_first(self, ticket: Ticket) -> bool:
        return next(iter(self._queue), None) is ticket

    def _wake_first(self) -> None:
        if self._queue:
            next(iter(self._queue)).wake()

    def _dispatch(self, now: float) -> float:
        """Start the requests that are due, and return when the next one is."""
        has_started = False
        while self._queue:
            if (due := self._due(ticket := next(iter(self._queue)), now)) > now:
                if has_started:
                    ticket.wake()  # It keeps the timer from now on.
                return due
            del self._queue[ticket]
            ticket.outcome, has_started = self._start(ticket, now), True
            ticket.wake()
        return math.inf

    def _due(self, ticket: Ticket, now: float) -> float:
        if self._in_flight >= ticket.max_in_flight:
            return math.inf
        stated = self._stated.due(now, ticket.chain_tokens, ticket.tokens_per_minute)
        return max(stated, self._adaptive.due(now))

    def _start(self, ticket: Ticket, now: float) -> RequestAttempt:
        self._in_flight += 1
        self._adaptive.start(attempt := RequestAttempt(now))
        self._stated.start(attempt, ticket.chain_tokens, ticket.requests_per_minute)
        return attempt

    def _finished(
        self, ticket: Ticket, attempt: RequestAttempt, now: float, reply: Reply | None
    ) -> None:
        with self._lock:
            self._in_flight -= 1
            if reply is not None:
                self._refusing_since = math.inf
                self._adaptive.replied()
                if ticket.chain_tokens and reply.usage.tokens:
                    self._stated.settle(attempt, ticket.chain_tokens, reply.usage.tokens)
            if self._queue:
                self._dispatch(now)
                self._wake_first()

    def _failed(
        self, ticket: Ticket, attempt: RequestAttempt, now: float, error: ModelUnavailable
    ) -> float | None:
        """Return the time from which the request may be sent again, or None if it may not."""
        if not error._asks_to_slow_down():
            self._finished(ticket, attempt, now, None)
            return None
        count_rate_limit_error(ticket.label)
        asked = retry_after_seconds(error)
        with self._lock:
            self._in_flight -= 1
            self._stated.settle(attempt, ticket.chain_tokens, 0)
            if (asked or 0) > MAX_WAIT:
                self._fail_queue(str(error), asked)
                return None
            self._refusing_since = min(self._refusing_since, now)
            resend_at = self._adaptive.refused(attempt, now, asked, ticket.refusals)
            if (seconds := now - self._refusing_since) < MAX_WAIT or self._in_flight:
                self._wake_first()
                return resend_at
            message = f"{ticket.label} has refused every request for {seconds:.0f} s. {error}"
            self._fail_queue(message, asked)
        error.args = (message,)
        return None

    def _fail_queue(self, message: str, retry_after: float | None) -> None:
        while self._queue:
            ticket, _ = self._queue.popitem(last=False)
            ticket.outcome = ModelUnavailable(message, retry_after)
            ticket.wake()


class _Limiters:
    """The limiters on one clock. Those that have gone stale are dropped as the number doubles."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, RateLimiter] = {}
        self._lock, self._sweep_at = threading.RLock(), 64

    def get(self, model: object, shared_key: Hashable | None, now: float) -> RateLimiter:
        key = id(model) if shared_key is None else shared_key
        with self._lock:
            if (limiter := self._by_key.get(key)) and not limiter.is_stale(now):
                return limiter
            if len(self._by_key) >= self._sweep_at:
                for old_key, old in self._by_key.copy().items():
                    if old.is_stale(now):
                        self._by_key.pop(old_key, None)
                self._sweep_at = max(64, 2 * len(self._by_key))
            if shared_key is None:  # Another object may get this id.
                weakref.finalize(model, self._by_key.pop, key, None)
            limiter = self._by_key[key] = RateLimiter()
            return limiter


_on_real_time = _Limiters()
_on_virtual_time = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Limiters]()

if sys.platform != "win32":  # The parent's requests never end in a child.
    os.register_at_fork(after_in_child=lambda: _Limiters.__init__(_on_real_time))


def limiter_for(model: object, shared_key: Hashable | None) -> RateLimiter:
    """Return the limiter of all models with this key, or without a key the model's own."""
    loop, limiters = asyncio.get_running_loop(), _on_real_time
    if hasattr(loop, "wall_time"):  # Each virtual loop has a clock of its own.
        limiters = _on_virtual_time.get(loop) or _on_virtual_time.setdefault(loop, _Limiters())
    return limiters.get(model, shared_key, loop.time())
