"""A worker's lease: renewing it, and freeing the runs of workers that have not renewed theirs.

Renewals have their own thread and connection, so no other work in the process delays them. They
stop while the event loop has been blocked for `MAX_BLOCKED`, so that other workers take the runs.
"""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future

from clickpen.runtime.logs import log, log_fields
from clickpen.store import leases
from clickpen.store.database import DB_TIMEOUT, LAST_KEY, Connection, DbThread

TICK = 0.05  # seconds between polls for what other workers have done
RENEWALS = 4  # per lease
MAX_BLOCKED = 60.0  # seconds
STACK_FRAMES = 12  # in the report of a blocked loop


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
        self._loop, self._loop_thread = asyncio.get_running_loop(), threading.get_ident()
        self._db_thread, self._worker, self._lease = db_thread, worker, lease
        self._on_tick, self._on_renewed = on_tick, on_renewed
        self._stopped = threading.Event()
        self._tick_sent: float | None = None  # when the tick that the loop has yet to take was sent
        self._gave_up = False

    async def start(self) -> None:
        # A silent connection must be replaced while the lease still holds.
        db = self._db_thread.db.for_lease(min(DB_TIMEOUT, max(1, self._lease / RENEWALS)))
        await self._db_thread.write("", leases.renew, self._worker, self._lease)
        first = await self._db_thread.write("", leases.expire, self._worker, set())
        self._renewals = DbThread(db, "clickpen lease")
        threading.Thread(
            target=self._run, args=[first.suspects], name="clickpen heartbeat", daemon=True
        ).start()

    def _run(self, suspects: leases.Suspects) -> None:
        """Renew until stopped. `suspects` are the workers whose leases were last seen expired."""
        renewal: Future[None] | None = None
        check: Future[leases.Expiry] | None = None
        renewed_at = checked_at = time.monotonic()
        interval, worker = self._lease / RENEWALS, self._worker
        with contextlib.suppress(RuntimeError):  # the loop has closed
            while not self._stopped.wait(min(TICK, interval)):
                if not self._loop_is_alive(now := time.monotonic()):
                    continue
                if now - renewed_at >= interval and (renewal is None or renewal.done()):
                    renewal = self._renewals.submit(leases.renew, "", worker, self._lease)
                    renewed_at = now
                if check and check.done():
                    suspects = set()
                    if not check.exception():
                        owned, suspects, _ = check.result()
                        self._loop.call_soon_threadsafe(self._on_renewed, owned)
                    check, checked_at = None, now
                elif check is None and now - checked_at >= interval:
                    check = self._db_thread.submit(leases.expire, "", worker, suspects, first=True)
                    check.add_done_callback(_log_parked)
        self._renewals.submit(Connection.close, None)

    def _loop_is_alive(self, now: float) -> bool:
        """Send a tick, unless one waits. Return False if one has waited for too long."""
        if (sent := self._tick_sent) is None:
            self._tick_sent, self._gave_up = now, False
            self._loop.call_soon_threadsafe(self._tick)
        elif self._loop.is_closed():
            self._stopped.set()
        elif now - sent > MAX_BLOCKED and not self._gave_up:
            self._gave_up = True
            frame = sys._current_frames().get(self._loop_thread)
            log.error(
                "the event loop has been blocked for %g s, so this worker gives its runs up. "
                "Move the blocking call into a task that is not async. The loop is at:\n%s",
                MAX_BLOCKED,
                "".join(traceback.format_stack(frame, STACK_FRAMES)).rstrip() if frame else "",
            )
        return not self._gave_up

    def _tick(self) -> None:
        self._tick_sent = None
        self._on_tick()

    def stop(self) -> None:
        self._stopped.set()

    async def retire(self) -> None:
        self.stop()
        await self._renewals.close()  # A late renewal would bring the worker's row back.
        await self._db_thread.write(LAST_KEY, leases.remove_worker, self._worker)


def _log_parked(check: Future[leases.Expiry]) -> None:
    for id, why in () if check.exception() else check.result().parked:
        log.error("the run %r is parked: %s", id, why, extra=log_fields(id))
