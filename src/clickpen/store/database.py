"""The database: the interface of SQLite and PostgreSQL, the schema, and the thread that uses them.

The rest of the store uses SQL that both understand. docs/store-format.md explains the columns.

Only `DbThread` touches a connection, and jobs that wait together share a transaction. A job is a
function of the connection and touches nothing else, so it can run again after a rollback. Its
future resolves only after the commit. The writes to one run keep their order.
"""

import asyncio
import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, ClassVar, TypeVar, TypeVarTuple

from clickpen.store.errors import StoreError

DB_TIMEOUT = 10.0  # seconds to wait for a lock or a server
PAGE = 500  # the most runs or calls that one query names or returns


class Connection:
    """Connects on first use, and again after a loss. Only a `DbThread` may use it."""

    for_update: ClassVar[str]  # the suffix of a SELECT whose rows are about to be changed
    clock: ClassVar[str]  # SQL for the database's time, in seconds since the epoch
    label: str  # where the database is, without any password
    errors: type[Exception]
    _driver: Any = None

    def rows(self, sql: str, *values: object) -> list[Any]:
        return list(self._execute(sql, values).fetchall())

    def row(self, sql: str, *values: object) -> Any:
        return next(iter(self.rows(sql, *values)), None)

    def run(self, sql: str, *values: object) -> int:
        """Execute a statement, and return the number of rows that it changed."""
        return int(self._execute(sql, values).rowcount)

    def commit(self) -> None:
        self._driver.commit()

    def rollback(self) -> None:
        """Roll back, or close the connection if that fails."""
        try:
            if self._driver:
                self._driver.rollback()
        except self.errors:
            self.close()

    def close(self) -> None:
        driver, self._driver = self._driver, None
        if driver:
            with contextlib.suppress(self.errors):
                driver.close()

    def _execute(self, sql: str, values: tuple[object, ...]) -> Any:
        return self._driver.execute(sql, values)

    def begin(self, write: bool) -> None:
        raise NotImplementedError

    def has_table(self, name: str) -> bool:
        raise NotImplementedError

    def lock_schema(self) -> None:
        """Make any other process that calls this wait until this transaction ends."""

    def is_retryable(self, error: Exception, committing: bool) -> bool:
        """Return True if the transaction certainly did not commit, and is worth another try."""
        raise NotImplementedError

    def explain(self, error: Exception) -> str:
        raise NotImplementedError


VERSION = 1

_TABLES = """
CREATE TABLE clickpen_format (version BIGINT NOT NULL);
CREATE TABLE clickpen_runs (
    id TEXT PRIMARY KEY,
    machine TEXT NOT NULL,
    name TEXT,
    started DOUBLE PRECISION NOT NULL,
    changed DOUBLE PRECISION NOT NULL,
    step BIGINT NOT NULL DEFAULT 0,
    versions TEXT NOT NULL DEFAULT '{}',
    status TEXT NOT NULL DEFAULT 'running',
    state TEXT NOT NULL DEFAULT '',
    error TEXT,
    approvals TEXT NOT NULL DEFAULT '[]',
    aside BIGINT NOT NULL DEFAULT 0,
    posted BIGINT NOT NULL DEFAULT 0,
    taken BIGINT NOT NULL DEFAULT 0,
    owner TEXT,
    keeper TEXT,
    due DOUBLE PRECISION
);
CREATE INDEX clickpen_runs_due ON clickpen_runs (due) WHERE due IS NOT NULL;
CREATE INDEX clickpen_runs_owner ON clickpen_runs (owner) WHERE owner IS NOT NULL;
CREATE TABLE clickpen_steps (
    run TEXT NOT NULL,
    number BIGINT NOT NULL,
    time DOUBLE PRECISION NOT NULL,
    whole BIGINT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (run, number)
);
CREATE TABLE clickpen_messages (
    run TEXT NOT NULL,
    number BIGINT NOT NULL,
    time DOUBLE PRECISION NOT NULL,
    target TEXT NOT NULL,
    kind TEXT NOT NULL,
    id TEXT,
    sender TEXT,
    body TEXT,
    reply TEXT,
    PRIMARY KEY (run, number)
);
CREATE INDEX clickpen_messages_id ON clickpen_messages (id) WHERE id IS NOT NULL;
CREATE TABLE clickpen_names (name TEXT PRIMARY KEY, run TEXT NOT NULL, target TEXT NOT NULL);
CREATE INDEX clickpen_names_run ON clickpen_names (run);
CREATE TABLE clickpen_watches (
    run TEXT NOT NULL,
    work TEXT NOT NULL,
    name TEXT NOT NULL,
    PRIMARY KEY (run, work)
);
CREATE INDEX clickpen_watches_name ON clickpen_watches (name);
CREATE TABLE clickpen_values (
    run TEXT NOT NULL,
    digest TEXT NOT NULL,
    time DOUBLE PRECISION NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (run, digest)
);
CREATE TABLE clickpen_workers (id TEXT PRIMARY KEY, lease DOUBLE PRECISION NOT NULL)
"""


def schema_exists(db: Connection) -> bool:
    """Return True if the database has a store. Raise if this code cannot use its format."""
    if found := db.has_table("clickpen_format"):
        check_schema(db)
    return found


def check_schema(db: Connection) -> None:
    if (rows := db.rows("SELECT version FROM clickpen_format")) == [(VERSION,)]:
        return
    if len(rows) != 1 or not isinstance(rows[0][0], int) or rows[0][0] < VERSION:
        raise StoreError(f"the store {db.label} is damaged: it does not say which format it has")
    raise StoreError(
        f"the store {db.label} has format {rows[0][0]}, and this clickpen reads up to "
        f"{VERSION}: upgrade clickpen. Nothing was changed"
    )


def create_schema(db: Connection) -> None:
    db.lock_schema()
    if not schema_exists(db):
        for statement in _TABLES.split(";"):
            db.run(statement)
        db.run("INSERT INTO clickpen_format VALUES (?)", VERSION)


T = TypeVar("T")
Args = TypeVarTuple("Args")

MAX_BATCH = 500  # jobs in a transaction
MAX_SECONDS = 0.1  # a transaction then starts no more jobs, so that no lease renewal waits long


@dataclass(slots=True)
class _Job:
    work: Callable[..., Any]
    args: tuple[Any, ...]
    run: str | None  # the run that it writes, "" for no single run, or None if it only reads
    future: asyncio.Future[Any] | Future[Any]


class DbThread:
    def __init__(self, db: Connection) -> None:
        self.db = db
        self._jobs: deque[_Job] = deque()
        self._lock = threading.Lock()
        self._wakeup: SimpleQueue[None] = SimpleQueue()
        self._asleep = False
        self._closing: _Job | None = None
        threading.Thread(target=self._serve, name="clickpen store", daemon=True).start()

    def read(self, work: Callable[[Connection, *Args], T], *args: *Args) -> asyncio.Future[T]:
        self._add(_Job(work, args, None, future := _new_future()))
        return future

    def write(
        self, run: str, work: Callable[[Connection, *Args], T], *args: *Args
    ) -> asyncio.Future[T]:
        self._add(_Job(work, args, run, future := _new_future()))
        return future

    def close(self) -> asyncio.Future[None]:
        """Close the connection once the queued jobs are done."""
        return self.read(Connection.close)

    def submit(
        self, work: Callable[..., T], run: str | None, *args: Any, first: bool = False
    ) -> Future[T]:
        """Queue a job from any thread. `first` puts it at the front of the queue."""
        future: Future[T] = Future()
        self._add(_Job(work, args, run, future), first)
        return future

    def _add(self, job: _Job, first: bool = False) -> None:
        with self._lock:
            if self._closing:
                job.future.set_exception(StoreError(f"the store {self.db.label} is closed"))
            elif job.work is Connection.close:
                self._closing = job
            elif first:
                self._jobs.appendleft(job)
            else:
                self._jobs.append(job)
            if self._asleep:
                self._asleep = False
                self._wakeup.put(None)

    def _serve(self) -> None:
        while batch := self._next_batch():
            if left := self._transact(batch):
                with self._lock:
                    self._jobs.extendleft(reversed(left))
        self.db.close()
        if self._closing:
            _resolve_jobs([self._closing], [None])

    def _next_batch(self) -> list[_Job]:
        """Wait for jobs, and return a batch of only reads or only writes. It is empty on close."""
        batch: list[_Job] = []
        others: list[_Job] = []
        while True:
            with self._lock:
                while self._jobs and len(batch) + len(others) < MAX_BATCH:
                    job = self._jobs.popleft()
                    if not job.future.cancelled():
                        same_kind = not batch or (job.run is None) == (batch[0].run is None)
                        (batch if same_kind else others).append(job)
                self._jobs.extendleft(reversed(others))
                if batch or self._closing:
                    break
                self._asleep = True
            self._wakeup.get()
        # Workers seldom deadlock if they all lock rows in the same order.
        return sorted(batch, key=lambda job: job.run or "")

    def _transact(self, jobs: list[_Job]) -> list[_Job]:
        """Run at least the first job in a transaction, and return the jobs that are left."""
        db, write, limit = self.db, jobs[0].run is not None, len(jobs)
        deadline = time.monotonic() + DB_TIMEOUT
        while True:
            results, stage = [], "begin"
            try:
                db.begin(write)
                if write and jobs[0].work is not create_schema:
                    check_schema(db)  # newer code may have upgraded the store since it was opened
                stage, cutoff = "work", time.monotonic() + MAX_SECONDS
                for job in jobs[:limit]:
                    results.append(job.work(db, *job.args))
                    if time.monotonic() > cutoff:
                        break
                stage = "commit"
                db.commit()
            except Exception as error:
                db.rollback()
                from_db, in_time = isinstance(error, db.errors), time.monotonic() < deadline
                if from_db and in_time and db.is_retryable(error, stage == "commit"):
                    time.sleep(0.001)
                elif stage == "work" and results:  # commit the jobs before the one that failed
                    limit = len(results)
                else:
                    why = f"the store {db.label} {db.explain(error)}" if from_db else ""
                    failed = 1 if stage == "work" else len(jobs)
                    errors = [StoreError(why) if from_db else error for _ in range(failed)]
                    _resolve_jobs(jobs, errors, failed=True)
                    return jobs[failed:]
            else:
                _resolve_jobs(jobs, results)
                return jobs[len(results) :]


def _new_future() -> asyncio.Future[Any]:
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    if expect := getattr(loop, "expect_from_thread", None):  # a virtual-time loop must wait
        expect(future)
    return future


def _resolve_jobs(jobs: list[_Job], results: list[Any], failed: bool = False) -> None:
    """Wake each event loop once for all its jobs, which is far cheaper than chained futures."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Any]] = {}
    for job, result in zip(jobs, results, strict=False):
        if isinstance(job.future, Future):
            _resolve([(job.future, result)], failed)
        else:
            by_loop.setdefault(job.future.get_loop(), []).append((job.future, result))
    for loop, pairs in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_resolve, pairs, failed)


def _resolve(pairs: list[Any], failed: bool) -> None:
    for future, result in pairs:
        if not future.cancelled():
            resolve = future.set_exception if failed else future.set_result
            resolve(result)
