"""A limit on concurrent requests that holds across event loops and threads, in order of arrival.

asyncio's own semaphore belongs to one loop, and `run_sync` makes a loop for each call.
"""

import asyncio
import threading
from collections import deque
from concurrent.futures import Future


class Limit:
    def __init__(self, places: int) -> None:
        if not isinstance(places, int) or places < 1:
            raise ValueError(f"max_concurrent is a whole number from 1, not {places!r}")
        self._free = places
        self._line: deque[Future[None]] = deque()
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            self._line.append(turn := Future[None]())
        try:
            await asyncio.wrap_future(turn)
        except BaseException:
            if not turn.cancel():  # the place had just been handed over
                self._release()
            raise

    async def __aexit__(self, *exception: object) -> None:
        self._release()

    def _release(self) -> None:
        with self._lock:
            while self._line:
                if (turn := self._line.popleft()).set_running_or_notify_cancel():
                    turn.set_result(None)
                    return
            self._free += 1
