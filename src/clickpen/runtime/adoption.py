"""Finds the stored runs whose machine's name has changed with its outermost wrapper.

A run is looked at once it has been due for `HEAD_START` with no step. So a worker that still serves
the old name comes first.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable

from clickpen.runtime.catalog import MachineCatalog
from clickpen.runtime.process import Host
from clickpen.store import history, polling
from clickpen.store.commits import DueRun
from clickpen.store.database import DbThread
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.load import read_rows

HEAD_START = 0.5  # seconds, or ten polls of another worker
PAGE_PAUSE = 30.0  # seconds before the next page of a group whose last page had nothing to adopt


class Adoption:
    def __init__(
        self,
        host: Host,
        db_thread: DbThread,
        catalog: MachineCatalog,
        claim: Callable[[DueRun], None],
    ) -> None:
        self._host, self._db_thread, self._catalog, self._claim = host, db_thread, catalog, claim
        self._look_at: dict[
            DueRun, float
        ] = {}  # when each is to be looked at, or inf if it has been
        self._cursors: dict[str, polling.Cursor] = {}
        self._turn_at: dict[str, float] = {}  # when each group moves on to its next page
        self._search: asyncio.Task[None] | None = None
        self._stopped = False

    def search(self) -> None:
        idle = self._search is None or self._search.done()
        if self._catalog.adopts and idle and not self._stopped:
            self._search = asyncio.create_task(self._run())

    def stop(self) -> None:
        self._stopped = True
        if self._search:
            self._search.cancel()

    async def _run(self) -> None:
        with contextlib.suppress(StoreError):  # Polling reports it.
            while True:
                names, cursors = list(self._catalog.served), dict(self._cursors)
                args = names, self._host.now(), cursors
                pages = await self._db_thread.read(polling.unserved_runs, *args)
                now, runs = self._host.loop.time(), [d for page, _ in pages.values() for d in page]
                self._look_at = {due: self._look_at.get(due, now + HEAD_START) for due in runs}
                adopted = set()
                for due in runs:
                    if self._look_at[due] <= now:
                        if await self._judge(due):
                            adopted.add(due)
                        self._look_at[due] = math.inf
                for group, (page, cursor) in pages.items():
                    turn_at = self._turn_at.setdefault(group, now + PAGE_PAUSE)
                    if now >= turn_at or not page or adopted.intersection(page):
                        del self._turn_at[group]
                        self._cursors.pop(group, None)
                        self._cursors |= {group: cursor} if cursor else {}
                if min(self._look_at.values(), default=math.inf) == math.inf:
                    return
                await asyncio.sleep(HEAD_START)

    async def _judge(self, due: DueRun) -> bool:
        """Return True if the run is adopted."""
        catalog = self._catalog
        if catalog.find(due.id, due.machine):
            return False
        with contextlib.suppress(LookupError, Unreadable):
            reader = read_rows(due.id, await self._db_thread.read(history.rows_at, due.id, None))
            catalog.attach(due.id, catalog.choose(due.id, due.machine, None, reader))
            self._claim(due)
            return True
        return False
