"""A limit on requests in flight. It is imported on first use, because it needs asyncio."""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future


class ConcurrencyLimit:
    """A first-in, first-out semaphore that works across event loops and threads.

    `asyncio.Semaphore` belongs to one loop, and `run_sync` makes a loop for each call.
    """

    def __init__(self, limit: int) -> None:
        if not isinstance(limit, int) or limit < 1:
            raise ValueError(f"max_concurrent is a whole number from 1, not {limit!r}")
        self._free = limit
        self._waiters: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._waiters.append(waiter := Future[None]())
        try:
            await asyncio.wrap_future(waiter)
        except BaseException:
            if not waiter.cancel():  # The slot had just been granted, so pass it on.
                self._release()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self._release()

    def _release(self) -> None:
        with self._lock:
            while self._waiters:
                if (waiter := self._waiters.popleft()).set_running_or_notify_cancel():
                    waiter.set_result(None)
                    return
            self._free += 1
