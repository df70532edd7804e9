"""The SQL for workers' leases. A worker has one lease, which covers all the runs that it owns."""

from typing import NamedTuple, TypeAlias

from clickpen.store import crash_counts
from clickpen.store.database import Connection

Suspects: TypeAlias = set[tuple[str, float | None]]  # each worker, and when its lease ended

# This steps through the index from owner to owner, so it costs nothing for each run.
_OWNERS = """
WITH RECURSIVE owners (id) AS (
    SELECT (SELECT owner FROM clickpen_runs WHERE owner IS NOT NULL ORDER BY owner LIMIT 1)
    UNION ALL
    SELECT (SELECT owner FROM clickpen_runs WHERE owner > owners.id ORDER BY owner LIMIT 1)
    FROM owners WHERE owners.id IS NOT NULL
)"""


class Expiry(NamedTuple):
    owned: set[str]  # the runs of the worker that has looked
    suspects: Suspects
    parked: list[tuple[str, str]]  # each run's id, and the reason


def renew(db: Connection, worker: str, lease: float) -> None:
    insert = f"INSERT INTO clickpen_workers VALUES (?, {db.clock} + ?)"
    db.queue(f"{insert} ON CONFLICT (id) DO UPDATE SET lease = excluded.lease", worker, lease)


def expire(db: Connection, worker: str, suspects: Suspects) -> Expiry:
    """Free the runs of each suspect that has not renewed its lease since.

    A worker is only suspected at first, because every lease looks expired for a moment after the
    database has stalled.
    """
    found = db.queue(
        f"{_OWNERS} SELECT id, lease FROM clickpen_workers WHERE lease <= {db.clock} UNION ALL "
        "SELECT id, NULL FROM owners WHERE id NOT IN (SELECT id FROM clickpen_workers)"
    )
    owned = db.queue("SELECT id FROM clickpen_runs WHERE owner = ?", worker)
    expired = {(id, lease) for id, lease in found.rows if id not in (None, worker)}
    parked = []
    for id, _ in sorted(expired & suspects):
        parked += crash_counts.count_death(db, id)
        remove_worker(db, id)
    return Expiry({id for (id,) in owned.rows}, expired - suspects, parked)


def remove_worker(db: Connection, worker: str) -> None:
    db.queue("DELETE FROM clickpen_workers WHERE id = ?", worker)
    db.queue("UPDATE clickpen_runs SET owner = NULL, due = 0 WHERE owner = ?", worker)
