"""The one thread that talks to the database. Whatever waits for it shares a transaction.

A job is a function of the connection, and touches nothing else, so it can be run again after a
rollback. Its result is given out only once its transaction has committed. Writes about one run
keep their order.
"""

from __future__ import annotations

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple

from clickpen.store import schema
from clickpen.store.connection import PATIENCE, Connection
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
    future: Future[Any]


class Clerk(Executor):
    def __init__(self, db: Connection) -> None:
        self.db = db
        self._jobs: deque[_Job] = deque()
        self._bell = threading.Condition()
        self._closing: Future[None] | None = None
        threading.Thread(target=self._serve, name="clickpen store", daemon=True).start()

    def read(self, work: Callable[[Connection, *Args], T], *args: *Args) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self, work, None, *args)  # type: ignore[arg-type]

    def write(
        self, about: str, work: Callable[[Connection, *Args], T], *args: *Args
    ) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self, work, about, *args)  # type: ignore[arg-type]

    def close(self) -> asyncio.Future[None]:
        """After the jobs that wait."""
        return asyncio.get_running_loop().run_in_executor(self, self.db.close, None)  # type: ignore[arg-type]

    def submit(  # type: ignore[override]
        self, work: Callable[..., T], about: str | None, *args: Any, first: bool = False
    ) -> Future[T]:
        future: Future[Any] = Future()
        with self._bell:
            if self._closing:
                future.set_exception(StoreError(f"the store {self.db.label} is closed"))
            elif work == self.db.close:
                self._closing = future
            else:
                (self._jobs.appendleft if first else self._jobs.append)(
                    _Job(work, args, about, future)
                )
            self._bell.notify()
        return future

    def _serve(self) -> None:
        while batch := self._next():
            if left := self._transact(batch):
                with self._bell:
                    self._jobs.extendleft(reversed(left))
        self.db.close()
        if self._closing and self._closing.set_running_or_notify_cancel():
            self._closing.set_result(None)

    def _next(self) -> list[_Job]:
        """Jobs that all read, or all write."""
        batch: list[_Job] = []
        others: list[_Job] = []
        with self._bell:
            while not batch and (self._jobs or not self._closing):
                if not self._jobs:
                    self._bell.wait()
                while self._jobs and len(batch) + len(others) < BATCH:
                    job = self._jobs.popleft()
                    if job.future.running() or job.future.set_running_or_notify_cancel():
                        alike = not batch or (job.about is None) == (batch[0].about is None)
                        (batch if alike else others).append(job)
            self._jobs.extendleft(reversed(others))
        # Workers that lock rows in one order seldom deadlock.
        return sorted(batch, key=lambda job: job.about or "")

    def _transact(self, jobs: list[_Job]) -> list[_Job]:
        """Settle the first of these jobs, and give those that are left."""
        db, write, upto = self.db, jobs[0].about is not None, len(jobs)
        give_up = time.monotonic() + PATIENCE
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
                if ours and db.may_pass(error, stage == "commit") and time.monotonic() < give_up:
                    time.sleep(0.001)
                elif stage == "work" and results:  # those before the one that failed go on
                    upto = len(results)
                else:
                    why = f"the store {db.label} {db.explain(error)}" if ours else ""
                    failed = 1 if stage == "work" else len(jobs)
                    for job in jobs[:failed]:
                        job.future.set_exception(StoreError(why) if ours else error)
                    return jobs[failed:]
            else:
                for job, result in zip(jobs, results, strict=False):
                    job.future.set_result(result)
                return jobs[len(results) :]
