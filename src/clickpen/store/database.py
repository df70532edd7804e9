"""The database: the interface of SQLite and PostgreSQL, the schema, and the thread that uses them.

The rest of the store uses SQL that both understand. docs/store-format.md explains the columns.

Only `DbThread` touches a connection, and jobs that wait together share a transaction. A job is a
function of the connection and touches nothing else, so it can run again after a rollback. Its
future resolves only after the commit. The writes to one run keep their order.

Statements are pipelined: `Connection.queue` sends nothing until a result is needed. A job that is a
generator yields before it needs one, so that the jobs of other runs share the round trip. Those
jobs may meanwhile post to its run, but nothing else changes that run's row.
"""

import asyncio
import contextlib
import inspect
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, ClassVar, TypeAlias, TypeVar, TypeVarTuple, overload

from clickpen.store.errors import StoreError

DB_TIMEOUT = 10.0  # seconds to wait for a lock or a server
PAGE = 500  # the most runs or calls that one query names or returns
LAST_KEY = chr(sys.maxunicode)  # a write to this "run" follows all others in its transaction

T = TypeVar("T")
Args = TypeVarTuple("Args")
Pipelined: TypeAlias = Generator[None, None, T]


def finish(steps: Pipelined[T]) -> T:
    """Run a pipelined job to its end, with round trips of its own."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            value: T = end.value
            return value


class StatementResult:
    """The result of a queued statement. Reading it sends all that is queued, if need be."""

    __slots__ = ("_db", "outcome")

    def __init__(self, db: "Connection", outcome: tuple[list[Any], int] | None = None) -> None:
        self._db, self.outcome = db, outcome

    @property
    def rows(self) -> list[Any]:
        return self._wait()[0]

    @property
    def row(self) -> Any:
        return next(iter(self.rows), None)

    @property
    def changed(self) -> int:
        return self._wait()[1]

    def _wait(self) -> tuple[list[Any], int]:
        if self.outcome is None:
            self._db.flush()
        assert self.outcome is not None
        return self.outcome


class Connection:
    """Connects on first use, and again after a loss. Only a `DbThread` may use it."""

    for_update: ClassVar[str]  # the suffix of a SELECT whose rows are about to be changed
    pipelines: ClassVar[bool]  # True if a round trip is slow, so that jobs should share them
    bytewise: ClassVar[str]  # the suffix that makes text compare by its bytes
    clock: ClassVar[str]  # SQL for the database's time, in seconds since the epoch
    label: str  # where the database is, without any password
    errors: type[Exception]
    timeout: float | None = None  # seconds that a server may be silent, if not `DB_TIMEOUT`
    job: int | None = None  # who is queueing. After an error, it is whose statement has failed.
    known_tables: frozenset[str] = frozenset()  # optional tables that have been found
    _driver: Any = None

    def queue(self, sql: str, *values: object) -> StatementResult:
        """Add a statement to the transaction. A later statement or the commit may raise for it."""
        raise NotImplementedError

    def flush(self) -> None:
        """Wait for the results of all queued statements."""

    def rows(self, sql: str, *values: object) -> list[Any]:
        return self.queue(sql, *values).rows

    def row(self, sql: str, *values: object) -> Any:
        return next(iter(self.rows(sql, *values)), None)

    def run(self, sql: str, *values: object) -> int:
        """Execute a statement, and return the number of rows that it changed."""
        return self.queue(sql, *values).changed

    def commit(self) -> None:
        self._end("COMMIT")

    def rollback(self) -> None:
        """Roll back, or close the connection if that fails."""
        try:
            if self._driver:
                self._end("ROLLBACK")
        except self.errors:
            self.close()

    def close(self) -> None:
        driver, self._driver = self._driver, None
        if driver:
            with contextlib.suppress(self.errors):
                driver.close()

    def for_lease(self, timeout: float) -> "Connection":
        """Return a second connection to the database, whose writes this one cannot hold up."""
        raise NotImplementedError

    def _end(self, command: str) -> None:
        raise NotImplementedError

    def begin(self, write: bool) -> None:
        raise NotImplementedError

    def has_table(self, name: str) -> bool:
        raise NotImplementedError

    def relations(self) -> set[str]:
        """Return the names of the store's tables and indexes."""
        raise NotImplementedError

    def lock_schema(self) -> None:
        """Make any other process that calls this wait until this transaction ends."""

    def is_retryable(self, error: Exception, committing: bool) -> bool:
        """Return True if the transaction certainly did not commit, and is worth another try."""
        raise NotImplementedError

    def explain(self, error: Exception) -> str:
        raise NotImplementedError


VERSION = 1
_VERSION_QUERY = "SELECT version FROM clickpen_format"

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
        check_schema(db, db.rows(_VERSION_QUERY))
    return found


def check_schema(db: Connection, rows: list[Any]) -> None:
    if rows == [(VERSION,)]:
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
            db.queue(statement)
        db.run("INSERT INTO clickpen_format VALUES (?)", VERSION)


MAX_BATCH = 500  # jobs in a transaction
MAX_SECONDS = 0.1  # a transaction then starts no more jobs, so that its locks are soon free


@dataclass(slots=True)
class _Job:
    work: Callable[..., Any]
    args: tuple[Any, ...]
    run: str | None  # the run that it writes, "" for no single run, or None if it only reads
    future: asyncio.Future[Any] | Future[Any]


class DbThread:
    def __init__(self, db: Connection, name: str = "clickpen store") -> None:
        self.db = db
        self._width = MAX_BATCH  # jobs that share a round trip. It is less after a job has failed.
        self._jobs: deque[_Job] = deque()
        self._lock = threading.Lock()
        self._wakeup: SimpleQueue[None] = SimpleQueue()
        self._asleep = False
        self._closing: list[_Job] = []
        self._closed = False
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def read(self, work: Callable[[Connection, *Args], T], *args: *Args) -> asyncio.Future[T]:
        self._add(_Job(work, args, None, future := _new_future()))
        return future

    @overload
    def write(
        self, run: str, work: Callable[[Connection, *Args], Pipelined[T]], *args: *Args
    ) -> asyncio.Future[T]: ...
    @overload
    def write(
        self, run: str, work: Callable[[Connection, *Args], T], *args: *Args
    ) -> asyncio.Future[T]: ...
    def write(
        self, run: str, work: Callable[[Connection, *Args], Any], *args: *Args
    ) -> asyncio.Future[Any]:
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
            if job.work is Connection.close and not self._closed:
                self._closing.append(job)
            elif job.work is Connection.close:
                job.future.set_result(None)
            elif self._closing:
                job.future.set_exception(StoreError(f"the store {self.db.label} is closed"))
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
        with self._lock:
            self._closed = True
        _resolve_jobs(self._closing, [None] * len(self._closing))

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
        return batch if batch and batch[0].run is None else _in_lock_order(batch)

    def _transact(self, jobs: list[_Job]) -> list[_Job]:
        """Run at least the first job in a transaction, and return the jobs that are left."""
        db, write, limit = self.db, jobs[0].run is not None, len(jobs)
        deadline = time.monotonic() + (db.timeout or DB_TIMEOUT)
        while True:
            committing, version, db.job = False, None, None
            try:
                db.begin(write)
                if write and jobs[0].work is not create_schema:
                    version = db.queue(_VERSION_QUERY)  # newer code may have upgraded the store
                try:
                    results = self._run_jobs(jobs[:limit])
                    db.job = None
                    if version and not version.outcome:
                        db.flush()
                finally:  # A newer format may be the cause of a job's error.
                    if version and version.outcome:
                        culprit, db.job = db.job, None
                        check_schema(db, version.rows)
                        db.job = culprit
                committing = write
                db.commit()
            except Exception as error:
                culprit, db.job = db.job, None
                db.rollback()
                from_db, in_time = isinstance(error, db.errors), time.monotonic() < deadline
                if from_db and in_time and db.is_retryable(error, committing):
                    time.sleep(0.001)
                elif culprit:  # commit the jobs before the one that failed
                    limit = culprit
                else:
                    why = f"the store {db.label} {db.explain(error)}" if from_db else ""
                    failed, self._width = len(jobs) if culprit is None else 1, 1
                    errors = [StoreError(why) if from_db else error for _ in range(failed)]
                    _resolve_jobs(jobs, errors, failed=True)
                    return jobs[failed:]
            else:
                _resolve_jobs(jobs, results)
                return jobs[len(results) :]

    def _run_jobs(self, jobs: list[_Job]) -> list[Any]:
        """Run the first of these jobs until the time is up, and return their results."""
        db, cutoff = self.db, time.monotonic() + MAX_SECONDS
        results: list[Any] = []
        waiting: dict[str | None, tuple[int, Pipelined[Any]]] = {}  # by run

        def advance(run: str | None) -> None:
            db.job, steps = waiting[run]
            try:
                next(steps)
            except StopIteration as end:
                results[waiting.pop(run)[0]] = end.value

        def finish_waiting() -> None:
            while waiting:
                db.flush()
                for run in list(waiting):
                    advance(run)
            self._width = min(MAX_BATCH, self._width * 2)

        for index, job in enumerate(jobs):
            shares = db.pipelines and inspect.isgeneratorfunction(job.work)
            if not shares or job.run in waiting or len(waiting) >= self._width:
                finish_waiting()
            if index and time.monotonic() > cutoff:
                break
            db.job = index
            result = job.work(db, *job.args)
            alone = isinstance(result, Generator) and not shares
            results.append(finish(result) if alone else result)
            if shares:
                waiting[job.run] = index, result
                advance(job.run)
        finish_waiting()
        return results


def _in_lock_order(jobs: list[_Job]) -> list[_Job]:
    """Sort by run, since workers seldom deadlock if they all lock rows in the same order.

    Every run's first job comes before any run's second, so that they can share round trips.
    """
    seen: Counter[str | None] = Counter()

    def key(job: _Job) -> tuple[bool, int, str]:
        seen[job.run] += 1
        return job.run == LAST_KEY, seen[job.run], job.run or ""

    return sorted(jobs, key=key)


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
