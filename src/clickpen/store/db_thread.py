"""The one thread that talks to the database. Jobs that wait together share a transaction.

A job is a function of the connection, and touches nothing else, so it can run again after a
rollback. Its future resolves only after the commit. The writes to one run keep their order.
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
from typing import Any, TypeVar, TypeVarTuple

from clickpen.store import schema
from clickpen.store.connection import DB_TIMEOUT, Connection
from clickpen.store.errors import StoreError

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
                if write and jobs[0].work is not schema.create:
                    schema.check(db)  # newer code may have upgraded the store since it was opened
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
