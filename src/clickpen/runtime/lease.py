"""A worker's lease. A thread renews it, so a loop that is busy for a while loses no run."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from clickpen.store import commits
from clickpen.store.db_thread import DbThread

TICK = 0.05  # seconds between two looks for what other processes have done
BEATS = 4  # in one lease
LAST = chr(sys.maxunicode)  # sorts behind every id, so no claim in the same commit comes later


class LeaseHeartbeat:
    """Calls `tick` on the loop all the time, and `owns` with the worker's runs at each beat."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        db_thread: DbThread,
        worker: str,
        lease: float,
        tick: Callable[[], None],
        owns: Callable[[set[str]], None],
    ) -> None:
        self._loop, self._db_thread, self._worker, self._lease = loop, db_thread, worker, lease
        self._tick, self._owns = tick, owns
        self._suspects: set[str] = set()
        self._stopped = threading.Event()

    async def start(self) -> None:
        first = self._db_thread.write(
            "", commits.renew_lease, self._worker, self._lease, self._suspects
        )
        _, self._suspects = await first
        threading.Thread(target=self._run, name="clickpen lease", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    async def retire(self) -> None:
        self.stop()
        await self._db_thread.write(LAST, commits.remove_worker, self._worker)

    def _run(self) -> None:
        beat: Future[tuple[set[str], set[str]]] | None = None
        last = time.monotonic()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while not self._stopped.wait(min(TICK, self._lease / BEATS)):
                if beat and beat.done():
                    self._suspects = set()
                    if not beat.exception():
                        owned, self._suspects = beat.result()
                        self._loop.call_soon_threadsafe(self._owns, owned)
                    beat, last = None, time.monotonic()
                elif beat is None and time.monotonic() - last >= self._lease / BEATS:
                    terms = self._worker, self._lease, self._suspects
                    beat = self._db_thread.submit(commits.renew_lease, "", *terms, first=True)
                self._loop.call_soon_threadsafe(self._tick)
