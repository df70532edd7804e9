"""Lease renewal for a worker. A thread renews the lease, so a busy event loop loses no run."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from clickpen.store import commits
from clickpen.store.database import DbThread

TICK = 0.05  # seconds between polls for what other workers have done
RENEWALS = 4  # per lease
LAST_KEY = chr(sys.maxunicode)  # sorts after every id, so it follows all claims in a transaction


class LeaseHeartbeat:
    """Calls `on_tick` on the loop at each tick, and `on_renewed` with the ids of the owned runs."""

    def __init__(
        self,
        db_thread: DbThread,
        worker: str,
        lease: float,
        on_tick: Callable[[], None],
        on_renewed: Callable[[set[str]], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._db_thread, self._worker, self._lease = db_thread, worker, lease
        self._on_tick, self._on_renewed = on_tick, on_renewed
        self._stopped = threading.Event()

    async def start(self) -> None:
        first = self._db_thread.write("", commits.renew_lease, self._worker, self._lease, set())
        _, suspects = await first
        threading.Thread(
            target=self._run, args=[suspects], name="clickpen lease", daemon=True
        ).start()

    def _run(self, suspects: set[str]) -> None:
        """Renew until stopped. `suspects` are the workers whose leases were last seen expired."""
        renewal: Future[tuple[set[str], set[str]]] | None = None
        renewed_at, interval = time.monotonic(), self._lease / RENEWALS
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while not self._stopped.wait(min(TICK, interval)):
                if renewal and renewal.done():
                    suspects = set()
                    if not renewal.exception():
                        owned, suspects = renewal.result()
                        self._loop.call_soon_threadsafe(self._on_renewed, owned)
                    renewal, renewed_at = None, time.monotonic()
                elif renewal is None and time.monotonic() - renewed_at >= interval:
                    args = self._worker, self._lease, suspects
                    renewal = self._db_thread.submit(commits.renew_lease, "", *args, first=True)
                self._loop.call_soon_threadsafe(self._on_tick)

    def stop(self) -> None:
        self._stopped.set()

    async def retire(self) -> None:
        self.stop()
        await self._db_thread.write(LAST_KEY, commits.remove_worker, self._worker)
