"""`Store`: the runs in a database, for a process that need not have their machines."""

from __future__ import annotations

import asyncio
import os
import re
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, get_args

from clickpen.core.actions import checked_name, seconds
from clickpen.core.approvals import Approval, Decision, select_approval
from clickpen.core.blueprint import blueprint
from clickpen.core.engine import checked_id
from clickpen.core.events import Cast
from clickpen.core.machine import AnyMachine
from clickpen.core.signals import Decide
from clickpen.core.snapshot import Snapshot, root_of
from clickpen.core.step_state import work_id_of
from clickpen.store import commits, history, inbox, listing, schema
from clickpen.store.codec import codec_of, reading
from clickpen.store.connection import Connection
from clickpen.store.db_thread import DbThread
from clickpen.store.errors import StoreError
from clickpen.store.history import RunInfo, Status, Step
from clickpen.store.listing import Overview, RunQuery
from clickpen.store.load import load_tree, read_rows
from clickpen.store.row_reader import Row, RowReader


class Store:
    """Use as `async with Store("runs.db") as store`, or through `runtime.store`. It runs nothing.

    Args:
        where: A SQLite file, or a `postgresql://` URL.
        create: Whether to make the store if there is none. Else that is a `StoreError`.
    """

    def __init__(self, where: str | os.PathLike[str] = "runs.db", *, create: bool = False) -> None:
        self._db, self._create = _connection(where, create), create
        self._label = self._db.label
        self._open: DbThread | None = None
        self._on_change: Callable[[], None] = lambda: None  # so that a runtime can look at once

    async def __aenter__(self) -> Self:
        if self._open:
            raise RuntimeError("this Store is open already")
        db_thread = self._open = DbThread(self._db)
        try:
            if not await db_thread.read(schema.exists):
                if not self._create:
                    raise StoreError(f"there is no store in {self._db.label}")
                await db_thread.write("", schema.create)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        db_thread, self._open = self._db_thread, None
        await db_thread.close()

    @property
    def _db_thread(self) -> DbThread:
        if self._open is None:
            raise RuntimeError("this Store is not open: write `async with Store(...) as store`")
        return self._open

    async def runs(
        self,
        *,
        status: Status | None = None,
        state: str | None = None,
        machine: str | None = None,
        prefix: str = "",
        limit: int = 100,
        offset: int = 0,
    ) -> list[RunInfo]:
        """Runs, the newest first. `state` and `machine` are names; `prefix` begins an id."""
        if status not in (None, *get_args(Status)):
            raise ValueError(f"status is one of {get_args(Status)}, not {status!r}")
        if limit < 0 or offset < 0:
            raise ValueError("limit and offset cannot be negative")
        wanted = RunQuery(
            prefix=prefix and checked_id(prefix),
            machine=history.state_column(machine or ""),
            state=history.state_column(state or ""),
            status=status or "",
        )
        return await self._list(wanted, limit, offset)

    async def run(self, id: str) -> RunInfo:
        """One run. Here and below, an id that is not in the store is a `LookupError`."""
        return await self._info(checked_id(id))

    async def history(self, id: str, first: int = 1, last: int | None = None) -> list[Step]:
        """The run's steps, with those of its children. They are numbered from 1."""
        rows = await self._rows(checked_id(id), first, last)
        return await asyncio.to_thread(history.steps, rows, first)

    async def snapshot(self, id: str, machine: AnyMachine, step: int | None = None) -> Snapshot:
        """A run, or a child of one, as it was after a step; by default the latest."""
        reader = await self._reader_at(root_of(id), step)
        if (found := load_tree(machine, root_of(id), reader).runs.get(id)) is None:
            raise LookupError(f"there is no child {id!r} at step {reader.step}")
        return found

    async def dump(self, id: str, step: int | None = None) -> dict[str, Any]:
        """The snapshots of a run and its children by id, as the codec's JSON."""
        reader = await self._reader_at(id, step)
        with reading():
            return {
                id + suffix: reader.expand(tree) for suffix, tree in reader.document["runs"].items()
            }

    async def send(
        self, run: str, message: object, *, id: str | None = None, machine: AnyMachine | None = None
    ) -> None:
        """Cast to a run. A message that is not made of built-in types needs the run's `machine`."""
        if machine is not None:
            blueprint(machine).check_message(message, "")
        body = (inbox.builtin_codec() if machine is None else codec_of(machine)).dumps(
            Cast(message)
        )
        id = None if id is None else checked_name(id, "a message's id")
        # If it fits the run's own machine, a worker that cannot read it leaves it to newer code.
        name = (await self.run(run)).machine
        checked = machine is not None and type(machine).__name__ == name
        await self._post(
            inbox.InboxMessage(_now(), run, "signal", id, None if checked else "", body)
        )
        self._on_change()

    async def decide(self, id: str, decision: Decision, which: str | None = None) -> Approval:
        """Record a decision for a worker to act on, and give what it is about.

        Args:
            which: An approval's id or key. It may be left out if only one waits.
        """
        approval = select_approval(list((await self.run(id)).approvals), which)
        await self._decide(id, approval, decision)
        self._on_change()
        return approval

    async def fork(self, run: str, step: int | None = None, *, id: str | None = None) -> str:
        """Copy a run as it was after a step, and give the copy's id. A worker carries it on."""
        id = os.urandom(16).hex() if id is None else checked_id(id)
        body, summary = history.forked(await self._reader_at(run, step), run, id)
        await self._fork(run, id, Row(1, _now(), 1, body), summary)
        self._on_change()
        return id

    async def delete(self, id: str) -> None:
        """Remove a run with all its rows. A live one takes no more steps, not even a last."""
        if not await self._db_thread.write(id, history.delete, _now(), checked_id(id)):
            raise history.no_such_run(self._db, id)
        self._on_change()

    async def prune(self, older_than: float | timedelta) -> int:
        """Delete the runs that ended this long ago, and give their number.

        Other runs lose such old steps as they can be loaded without, and such old message ids.
        """
        before, after, deleted = _now() - seconds(older_than), "", 0
        while page := await self._db_thread.read(history.older, before, after):
            jobs = [self._db_thread.write(id, history.prune, id, before) for id in page]
            deleted, after = deleted + sum(await asyncio.gather(*jobs)), page[-1]
        return deleted

    async def _reader_at(self, id: str, step: int | None) -> RowReader:
        return await asyncio.to_thread(read_rows, id, await self._rows_at(checked_id(id), step))

    # Temporal's counterpart has its own of each of these.

    async def _list(self, wanted: RunQuery, limit: int, offset: int) -> list[RunInfo]:
        return await self._db_thread.read(listing.runs, wanted, limit, offset)

    async def _overview(self, wanted: RunQuery, limit: int, offset: int) -> Overview:
        return await self._db_thread.read(listing.overview, wanted, limit, offset)

    async def _info(self, id: str) -> RunInfo:
        if not (found := await self._list(RunQuery(id=id), 1, 0)):
            raise history.no_such_run(self._db, id)
        return found[0]

    async def _step_range(self, id: str) -> tuple[int, int]:
        return await self._db_thread.read(history.kept, id)

    async def _rows(self, id: str, first: int, last: int | None) -> list[Row]:
        return await self._db_thread.read(history.rows, id, first, last)

    async def _steps(self, id: str, first: int, last: int) -> list[Row]:
        """Without the earlier rows that they build on."""
        return await self._db_thread.read(commits.steps, id, first, last)

    async def _rows_at(self, id: str, step: int | None) -> list[Row]:
        return await self._db_thread.read(history.rows_at, id, step)

    async def _post(self, message: inbox.InboxMessage) -> None:
        posted = await self._db_thread.write(message.target, inbox.post, message)
        if isinstance(posted, Exception):
            raise posted

    async def _decide(self, id: str, approval: Approval, decision: Decision) -> None:
        signal = Decide(work_id_of(approval.id), decision)
        posted = await self._db_thread.write(id, inbox.decide, _now(), approval.id, signal)
        if isinstance(posted, Exception):
            raise posted

    async def _fork(self, run: str, id: str, row: Row, summary: commits.Summary) -> None:
        commit = commits.Commit(id, "", 0, 0, 0, row.time, summary, [row])
        await self._db_thread.write(id, history.fork, run, commit)


def _now() -> float:
    return float(getattr(asyncio.get_running_loop(), "wall_time", time.time)())  # virtual time


def _connection(where: str | os.PathLike[str], create: bool) -> Connection:
    text = os.fspath(where)
    if text.startswith(("postgresql://", "postgres://")):
        from clickpen.store.postgres import Postgres

        return Postgres(text)
    if re.match(r"[\w+]{2,}:/|\w+=", text) or text.strip() in ("", ":memory:"):
        raise ValueError("a store is the path of a SQLite file, or a postgresql:// URL")
    from clickpen.store.sqlite import SQLite

    if not (path := Path(text).expanduser()).exists() and not create:
        raise StoreError(f"there is no store {path}")
    return SQLite(path)
