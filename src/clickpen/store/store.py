"""The public interface to stored runs, for a process that need not have their machines."""

import asyncio
import os
import re
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, get_args

from clickpen.core.actions import checked_name, seconds
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.engine import checked_id
from clickpen.core.events import Cast
from clickpen.core.machine import AnyMachine
from clickpen.core.questions import Question, UserAnswer, select_request, user_answer
from clickpen.core.signals import Decide
from clickpen.core.snapshot import Snapshot, root_of
from clickpen.core.step_state import work_id_of
from clickpen.store import commits, database, history, inbox, listing, records, stats, upgrade
from clickpen.store.codec import REF, as_unreadable, codec_of
from clickpen.store.database import Connection, DbThread
from clickpen.store.errors import StoreError
from clickpen.store.history import RunInfo, Status, Step
from clickpen.store.listing import Overview, RunQuery
from clickpen.store.load import load_tree, read_rows
from clickpen.store.row_reader import Row, RowReader


class Store:
    """The runs in a database. It reads them and posts to them, but executes nothing.

    Use it as `async with Store("runs.db") as store`, or through `runtime.store`. `where` is a
    SQLite file or a `postgresql://` URL. A missing store raises `StoreError`, unless `create`.
    """

    def __init__(self, where: str | os.PathLike[str] = "runs.db", *, create: bool = False) -> None:
        self._db, self._create = _connection(where, create), create
        self._label = self._db.label
        self._thread: DbThread | None = None
        self._on_change: Callable[[], None] = lambda: None  # lets a runtime poll at once
        self._where = where if "://" in os.fspath(where) else Path(where).expanduser().absolute()
        self._counts = stats.Cached(self._count_by_status, stats.AGE_FACTOR)
        self._overdue = stats.Cached(self._read_overdue)

    async def __aenter__(self) -> Self:
        if self._thread:
            raise RuntimeError("this Store is open already")
        db_thread = self._thread = DbThread(self._db)
        try:
            if not await db_thread.read(database.schema_exists):
                if not self._create:
                    raise StoreError(f"there is no store in {self._db.label}")
                await db_thread.write("", database.create_schema)
            if self._create:
                await upgrade.add_missing(db_thread)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        db_thread, self._thread = self._db_thread, None
        self._counts.cancel()
        await db_thread.close()

    @property
    def _db_thread(self) -> DbThread:
        if self._thread is None:
            raise RuntimeError("this Store is not open: write `async with Store(...) as store`")
        return self._thread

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
        """List runs, newest first. `state` and `machine` are names, and `prefix` starts an id."""
        if status not in (None, *get_args(Status)):
            raise ValueError(f"status is one of {get_args(Status)}, not {status!r}")
        if limit < 0 or offset < 0:
            raise ValueError("limit and offset cannot be negative")
        query = RunQuery(
            prefix=checked_id(prefix) if prefix else "",
            machine=history.state_column(machine or ""),
            state=history.state_column(state or ""),
            status=status or "",
        )
        return await self._list(query, limit, offset)

    async def run(self, id: str) -> RunInfo:
        """Return one run. In every method, an id that is not in the store raises `LookupError`."""
        return await self._info(checked_id(id))

    async def history(self, id: str, first: int = 1, last: int | None = None) -> list[Step]:
        """Return the steps of a run and its children, which are numbered from 1."""
        rows = await self._rows(checked_id(id), first, last)
        return await asyncio.to_thread(history.read_steps, rows, first)

    async def snapshot(self, id: str, machine: AnyMachine, step: int | None = None) -> Snapshot:
        """Return a run or a child as it was after a step, by default the latest."""
        reader = await self._reader_at(root_of(id), step)
        if (run := load_tree(machine, root_of(id), reader).runs.get(id)) is None:
            raise LookupError(f"there is no child {id!r} at step {reader.step}")
        return run

    async def dump(self, id: str, step: int | None = None) -> dict[str, Any]:
        """Return the snapshots of a run and its children by id, as the codec's JSON."""
        reader = await self._reader_at(id, step)
        with as_unreadable():
            runs = reader.document["runs"].items()
            return {id + suffix: reader.expand(node) for suffix, node in runs}

    async def send(
        self, run: str, message: object, *, id: str | None = None, machine: AnyMachine | None = None
    ) -> None:
        """Cast to a run. A message that is not made of built-in types needs the run's `machine`."""
        if machine is not None:
            blueprint(machine).check_message(message, "")
        codec = inbox.builtin_codec() if machine is None else codec_of(machine)
        body = codec.dumps(Cast(message))
        id = None if id is None else checked_name(id, "a message's id")
        name = (await self.run(run)).machine
        # A worker leaves an unreadable message for newer code only if it was type-checked here.
        checked = machine is not None and type(machine).__name__ == name
        sender = None if checked else ""
        await self._post(inbox.InboxMessage(_now(), run, "signal", id, sender, body))
        self._on_change()

    async def decide(self, id: str, decision: Decision, which: str | None = None) -> Approval:
        """Record a decision for a worker to act on, and return the approval that it decides.

        `which` is an approval's id or key. It may be omitted if only one approval waits.
        """
        approval = select_request(Approval, (await self.run(id)).approvals, which)
        await self._decide(id, approval, decision)
        self._on_change()
        return approval

    async def answer(
        self, id: str, answer: object, which: str | None = None, *, by: str = ""
    ) -> Question:
        """Record an answer for a worker to act on, as `Ref.answer` does. Return its question."""
        question = select_request(Question, (await self.run(id)).questions, which)
        await self._decide(id, question, user_answer(question, answer, by))
        self._on_change()
        return question

    async def fork(self, run: str, step: int | None = None, *, id: str | None = None) -> str:
        """Copy a run as it was after a step, and return the copy's id. A worker continues it."""
        id = os.urandom(16).hex() if id is None else checked_id(id)
        body, summary = history.fork_body(await self._reader_at(run, step), run, id)
        await self._fork(run, id, Row(1, _now(), 1, body), summary)
        self._on_change()
        return id

    async def delete(self, id: str) -> None:
        """Remove a run with all its rows. A live run stops without a last step."""
        if not await self._db_thread.write(id, history.delete, _now(), checked_id(id)):
            raise history.no_such_run(self._db, id)
        self._on_change()

    async def prune(self, older_than: float | timedelta) -> int:
        """Delete the runs that ended at least this long ago, and return their number.

        Other runs lose their message ids of that age, and the old steps that loading does not need.
        """
        before, after, deleted = _now() - seconds(older_than), "", 0
        while page := await self._db_thread.read(history.started_before, before, after):
            jobs = [self._db_thread.write(id, history.prune, id, before) for id in page]
            deleted, after = deleted + sum(await asyncio.gather(*jobs)), page[-1]
        return deleted

    async def _reader_at(self, id: str, step: int | None) -> RowReader:
        return await asyncio.to_thread(read_rows, id, await self._rows_at(checked_id(id), step))

    async def _ping(self) -> float | None:
        """Raise unless the store answers in time. Return how overdue its runs are."""
        return await asyncio.wait_for(self._overdue.get(), stats.TIMEOUT)

    async def _stats(self) -> stats.StoreStats:
        overdue = await self._ping()
        return stats.StoreStats(await self._fresh_counts(), overdue)

    # The Temporal subclass overrides every method below.

    async def _read_overdue(self) -> float | None:
        return await self._db_thread.read(stats.overdue, _now())

    async def _fresh_counts(self) -> dict[str, int]:
        """Count the runs by status. Only a large count may be from an earlier call."""
        counts = await self._db_thread.read(stats.count_up_to_limit)
        if large := [status for status, count in counts.items() if count == stats.MAX_COUNTED]:
            full = await self._counts.get()
            counts |= {status: max(counts[status], full[status]) for status in large}
        return counts

    async def _count_by_status(self) -> dict[str, int]:
        async with Store(self._where) as other:  # A long count must not delay this one's commits.
            return await other._db_thread.read(stats.count_by_status)

    async def _list(self, query: RunQuery, limit: int, offset: int) -> list[RunInfo]:
        return await self._db_thread.read(listing.runs, query, limit, offset)

    async def _overview(self, query: RunQuery, limit: int, offset: int) -> Overview:
        async with Store(self._where) as other:  # Its counts must not delay this one's commits.
            return await other._db_thread.read(listing.overview, query, limit, offset)

    async def _info(self, id: str) -> RunInfo:
        if not (runs := await self._list(RunQuery(id=id), 1, 0)):
            raise history.no_such_run(self._db, id)
        return runs[0]

    async def _step_range(self, id: str) -> tuple[int, int]:
        return await self._db_thread.read(history.step_range, id)

    async def _rows(self, id: str, first: int, last: int | None) -> list[Row]:
        return await self._db_thread.read(history.fetch_rows, id, first, last)

    async def _steps(self, id: str, first: int, last: int) -> list[Row]:
        """Return only these rows, without the earlier rows that they build on."""
        return await self._db_thread.read(commits.fetch_steps, id, first, last)

    async def _rows_at(self, id: str, step: int | None) -> list[Row]:
        return await self._db_thread.read(history.rows_at, id, step)

    async def _unread(self, id: str) -> list[tuple[int, inbox.InboxMessage]]:
        """Return a run's stored messages. Those that it has consumed have no body."""
        return await self._db_thread.read(inbox.fetch_unread, id, 0)

    async def _post(self, message: inbox.InboxMessage) -> None:
        posted = await self._db_thread.write(message.target, inbox.post, message)
        if isinstance(posted, Exception):
            raise posted

    async def _decide(
        self, id: str, approval: Approval | Question, decision: Decision | UserAnswer
    ) -> None:
        signal = Decide(work_id_of(approval.id), decision)
        posted = await self._db_thread.write(id, inbox.decide, _now(), approval.id, signal)
        if isinstance(posted, Exception):
            raise posted

    async def _fork(self, run: str, id: str, row: Row, summary: commits.Summary) -> None:
        commit = commits.Commit(id, "", 0, 0, 0, row.time, summary, [row])
        await self._db_thread.write(id, history.fork, run, commit)


def _now() -> float:
    return float(getattr(asyncio.get_running_loop(), "wall_time", time.time)())  # may be virtual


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


class StepReader:
    """A cursor for use by one task. In a step's content, a chain has only its last message."""

    def __init__(self, store: Store, run: str) -> None:
        self._store, self._run, self._reader = store, run, RowReader()

    async def read(self, after: int, limit: int) -> list[Step]:
        """Return up to `limit` steps after step `after`, skipping any that are pruned."""
        store, run, first = self._store, self._run, after + 1
        reader, self._reader = self._reader, RowReader()  # a cancelled read must not be resumed
        rows = await store._steps(run, first, after + limit) if 0 < after == reader.step else []
        if not rows or rows[0].number != first:
            low, high = await store._step_range(run)
            first = max(first, low)
            rows = await store._rows(run, first, first + limit - 1) if first <= high else []
        steps = await asyncio.to_thread(history.read_steps, rows, first, reader, _shorten_chains)
        self._reader = reader
        return steps


def _shorten_chains(reader: RowReader, node: Any) -> Any:
    match node:
        case list():
            return [_shorten_chains(reader, item) for item in node]
        case {records.CHAIN: {"messages": messages} as chain} if REF in messages:
            return {records.CHAIN: chain | {"messages": [reader.defined[messages[REF]][1]]}}
        case dict():
            return {key: _shorten_chains(reader, item) for key, item in node.items()}
    return node
