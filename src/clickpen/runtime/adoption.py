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
from clickpen.store import commits, history
from clickpen.store.commits import DueRun
from clickpen.store.database import PAGE, DbThread
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.load import read_rows

HEAD_START = 0.5  # seconds, or ten polls of another worker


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
                runs, now = await self._unserved(), self._host.loop.time()
                self._look_at = {due: self._look_at.get(due, now + HEAD_START) for due in runs}
                for due in runs:
                    if self._look_at[due] <= now:
                        await self._judge(due)
                        self._look_at[due] = math.inf
                if min(self._look_at.values(), default=math.inf) == math.inf:
                    return
                await asyncio.sleep(HEAD_START)

    async def _unserved(self) -> list[DueRun]:
        names, now = list(self._catalog.served), self._host.now()
        runs: list[DueRun] = []
        page = await self._db_thread.read(commits.unserved_runs, names, now, "")
        while len(page) == PAGE:
            runs += page
            page = await self._db_thread.read(commits.unserved_runs, names, now, page[-1].id)
        return runs + page

    async def _judge(self, due: DueRun) -> None:
        catalog = self._catalog
        if catalog.find(due.id, due.machine):
            return
        with contextlib.suppress(LookupError, Unreadable):
            reader = read_rows(due.id, await self._db_thread.read(history.rows_at, due.id, None))
            catalog.attach(due.id, catalog.choose(due.id, due.machine, None, reader))
            self._claim(due)
