"""Finds the stored runs whose machine's name has changed with its outermost wrapper.

A run is looked at only if it is due at two searches in a row with no step between them. So a worker
that still serves the old name always comes first.
"""

import asyncio
import contextlib
from collections.abc import Callable

from clickpen.runtime.catalog import MachineCatalog
from clickpen.runtime.process import Host
from clickpen.store import commits, history
from clickpen.store.commits import DueRun
from clickpen.store.database import PAGE, DbThread
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.load import read_rows


class Adoption:
    def __init__(
        self,
        host: Host,
        db_thread: DbThread,
        catalog: MachineCatalog,
        claim: Callable[[DueRun], None],
    ) -> None:
        self._host, self._db_thread, self._catalog, self._claim = host, db_thread, catalog, claim
        self._judged: dict[DueRun, bool] = {}  # False for a run that has been seen only once
        self._search: asyncio.Task[None] | None = None

    def search(self) -> None:
        if self._catalog.adopts and (self._search is None or self._search.done()):
            self._search = asyncio.create_task(self._run())

    def stop(self) -> None:
        if self._search:
            self._search.cancel()

    async def _run(self) -> None:
        names, judged, after = list(self._catalog.served), {}, ""
        with contextlib.suppress(StoreError):  # Polling reports it.
            while True:
                now = self._host.now()
                page = await self._db_thread.read(commits.unserved_runs, names, now, after)
                for due in page:
                    if self._judged.get(due) is False:
                        await self._judge(due)
                    judged[due] = due in self._judged
                if len(page) < PAGE:
                    break
                after = page[-1].id
            self._judged = judged

    async def _judge(self, due: DueRun) -> None:
        catalog = self._catalog
        if catalog.find(due.id, due.machine):
            return
        with contextlib.suppress(LookupError, Unreadable):
            reader = read_rows(due.id, await self._db_thread.read(history.rows_at, due.id, None))
            catalog.attach(due.id, catalog.choose(due.id, due.machine, None, reader))
            self._claim(due)
