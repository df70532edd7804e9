"""The one thread that talks to the database. Whatever waits for it shares a transaction.

A job is a function of the connection, and touches nothing else, so it can be run again after a
rollback. Its result is given out only once its transaction has committed. Writes about one run
keep their order.
"""

from __future__ import annotations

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

BATCH = 500  # jobs in a transaction
TURN = 0.1  # seconds, after which a transaction takes on no more, so that no lease waits long


@dataclass(slots=True)
class _Job:
    work: Callable[..., Any]
    args: tuple[Any, ...]
    about: str | None  # the run that it writes, or None if it only reads
    future: asyncio.Future[Any] | Future[Any]


class DbThread:
    def __init__(self, db: Connection) -> None:
        self.db = db
        self._jobs: deque[_Job] = deque()
        self._lock = threading.Lock()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._asleep = False
        self._closing: _Job | None = None
        threading.Thread(target=self._serve, name="clickpen store", daemon=True).start()

    def read(self, work: Callable[[Connection, *Args], T], *args: *Args) -> asyncio.Future[T]:
        self._add(_Job(work, args, None, future := _future()))
        return future

    def write(
        self, about: str, work: Callable[[Connection, *Args], T], *args: *Args
    ) -> asyncio.Future[T]:
        self._add(_Job(work, args, about, future := _future()))
        return future

    def close(self) -> asyncio.Future[None]:
        """After the jobs that wait."""
        return self.read(Connection.close)

    def submit(
        self, work: Callable[..., T], about: str | None, *args: Any, first: bool = False
    ) -> Future[T]:
        """From any thread."""
        future: Future[T] = Future()
        self._add(_Job(work, args, about, future), first)
        return future

    def _add(self, job: _Job, first: bool = False) -> None:
        with self._lock:
            if self._closing:
                job.future.set_exception(StoreError(f"the store {self.db.label} is closed"))
            elif job.work is Connection.close:
                self._closing = job
            else:
                (self._jobs.appendleft if first else self._jobs.append)(job)
            if self._asleep:
                self._asleep = False
                self._bell.put(None)

    def _serve(self) -> None:
        while batch := self._next():
            if left := self._transact(batch):
                with self._lock:
                    self._jobs.extendleft(reversed(left))
        self.db.close()
        if self._closing:
            _hand_out([self._closing], [None])

    def _next(self) -> list[_Job]:
        """Jobs that all read, or all write."""
        batch: list[_Job] = []
        others: list[_Job] = []
        while True:
            with self._lock:
                while self._jobs and len(batch) + len(others) < BATCH:
                    job = self._jobs.popleft()
                    if not job.future.cancelled():
                        alike = not batch or (job.about is None) == (batch[0].about is None)
                        (batch if alike else others).append(job)
                self._jobs.extendleft(reversed(others))
                if batch or self._closing:
                    break
                self._asleep = True
            self._bell.get()
        # Workers that lock rows in one order seldom deadlock.
        return sorted(batch, key=lambda job: job.about or "")

    def _transact(self, jobs: list[_Job]) -> list[_Job]:
        """Settle the first of these jobs, and give those that are left."""
        db, write, upto = self.db, jobs[0].about is not None, len(jobs)
        give_up = time.monotonic() + DB_TIMEOUT
        while True:
            results, stage = [], "begin"
            try:
                db.begin(write)
                if write and jobs[0].work is not schema.create:
                    schema.check(db)  # newer code may have upgraded it since it was opened
                stage, enough = "work", time.monotonic() + TURN
                for job in jobs[:upto]:
                    results.append(job.work(db, *job.args))
                    if time.monotonic() > enough:
                        break
                stage = "commit"
                db.commit()
            except Exception as error:
                db.abandon()
                ours = isinstance(error, db.errors)
                if (
                    ours
                    and db.is_retryable(error, stage == "commit")
                    and time.monotonic() < give_up
                ):
                    time.sleep(0.001)
                elif stage == "work" and results:  # those before the one that failed go on
                    upto = len(results)
                else:
                    why = f"the store {db.label} {db.explain(error)}" if ours else ""
                    failed = 1 if stage == "work" else len(jobs)
                    errors = [StoreError(why) if ours else error for _ in range(failed)]
                    _hand_out(jobs, errors, failed=True)
                    return jobs[failed:]
            else:
                _hand_out(jobs, results)
                return jobs[len(results) :]


def _future() -> asyncio.Future[Any]:
    loop = asyncio.get_running_loop()
    future = loop.create_future()
    if expect := getattr(loop, "expect_from_thread", None):  # virtual time
        expect(future)
    return future


def _hand_out(jobs: list[_Job], results: list[Any], failed: bool = False) -> None:
    """A loop is woken once for all of its jobs, which costs far less than chained futures do."""
    homes: dict[asyncio.AbstractEventLoop, list[Any]] = {}
    for job, result in zip(jobs, results, strict=False):
        if isinstance(job.future, Future):
            _settle([(job.future, result)], failed)
        else:
            homes.setdefault(job.future.get_loop(), []).append((job.future, result))
    for loop, settled in homes.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_settle, settled, failed)


def _settle(settled: list[Any], failed: bool) -> None:
    for future, result in settled:
        if not future.cancelled():
            (future.set_exception if failed else future.set_result)(result)
