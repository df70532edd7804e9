"""The figures of a store that metrics report: its runs by status, and how late the latest is."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar, get_args

from clickpen.store.database import Connection
from clickpen.store.history import Status
from clickpen.store.listing import STATUS

T = TypeVar("T")

SLOW = 0.1  # seconds
AGE_FACTOR = 100  # A slow count is reused for this many times as long as it took.
MAX_AGE = 300.0  # seconds
TIMEOUT = 5.0  # seconds after which a store counts as down
MAX_COUNTED = 2_000  # runs of a status that are counted afresh each time
MAX_DUE = 1_000  # runs whose unread messages are looked at


class StoreStats(NamedTuple):
    runs: dict[str, int]  # by status
    overdue: float | None  # seconds. Temporal does not tell.


class Cached(Generic[T]):
    """Runs one query at a time for all its callers, and reuses the result of a slow one."""

    def __init__(self, query: Callable[[], Awaitable[T]], age_factor: float = 0) -> None:
        self._query, self._age_factor, self._fresh_until = query, age_factor, 0.0
        self._task: asyncio.Task[T] | None = None

    async def get(self) -> T:
        if self._task is None or (self._task.done() and time.monotonic() >= self._fresh_until):
            self._task = asyncio.create_task(self._run())
            self._task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._task)

    async def _run(self) -> T:
        began = time.monotonic()
        result = await self._query()
        if (took := time.monotonic() - began) > SLOW:
            self._fresh_until = began + min(MAX_AGE, self._age_factor * took)
        return result

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()


def count_by_status(db: Connection) -> dict[str, int]:
    """Count every run, which takes time in proportion to the store's size."""
    counts = db.rows(f"SELECT {STATUS}, count(*) FROM clickpen_runs GROUP BY 1")
    return dict.fromkeys(get_args(Status), 0) | dict(counts)


def count_up_to_limit(db: Connection) -> dict[str, int]:
    """Count each status as far as `MAX_COUNTED`. The order keeps the planner on the index."""
    where = f"WHERE {STATUS} = ? ORDER BY started DESC, id LIMIT {MAX_COUNTED}"
    sql = f"SELECT count(*) FROM (SELECT 1 FROM clickpen_runs {where}) AS r"
    counts = {status: db.queue(sql, status) for status in get_args(Status)}
    return {status: result.row[0] for status, result in counts.items()}


def overdue(db: Connection, now: float) -> float:
    """Return the longest that a run has waited for a worker to act.

    That is since its timer fell due, since its first unread message or else its last step if it is
    due at once, or since its owner's lease ended.
    """
    unread = "SELECT time FROM clickpen_messages WHERE run = due_now.id AND number = taken + 1"
    # Each order, with a range in place of an equality, keeps the planner on that index. So does a
    # limit that it cannot see, where stale statistics would tell it that few rows match.
    first = f"WHERE due <= 0 ORDER BY due LIMIT (SELECT {MAX_DUE})"
    due_now = f"SELECT id, taken, changed FROM clickpen_runs {first}"
    owner = "SELECT owner FROM clickpen_runs WHERE owner >= w.id ORDER BY owner LIMIT 1"
    *times, lease_age = db.row(
        "SELECT (SELECT min(due) FROM clickpen_runs WHERE due > 0), "
        f"(SELECT min(coalesce(({unread}), changed)) FROM ({due_now}) AS due_now), "
        f"(SELECT {db.clock} - min(lease) FROM clickpen_workers AS w WHERE id = ({owner}))"
    )
    return float(max(0, lease_age or 0, *(now - since for since in times if since is not None)))
