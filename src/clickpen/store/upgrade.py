"""The tables and the indexes that were added to format 1. Code that lacks them ignores them.

Each is added in its own transaction, so an upgrade that is killed goes on at the next start, and
other workers can commit between two indexes.
"""

from clickpen.store import last_errors, transient
from clickpen.store.database import Connection, DbThread
from clickpen.store.errors import StoreError
from clickpen.store.listing import STATUS
from clickpen.store.polling import DUE_OWNER, FREE_AT, GROUP

BUILD_TIMEOUT = 600.0  # seconds for one index

_NEWEST = "started DESC, id"
_INDEXES = {
    "free": f"({GROUP}, {FREE_AT}, changed, (id || '')) WHERE {FREE_AT} IS NOT NULL",
    "kept": f"(keeper, {FREE_AT}) WHERE {FREE_AT} IS NOT NULL",
    "posted": f"({DUE_OWNER}) WHERE {DUE_OWNER} IS NOT NULL",
    "newest": f"({_NEWEST})",
    "status": f"(({STATUS}), {_NEWEST})",
    "machine": f"(machine, {_NEWEST})",
    "state": f"(state, {_NEWEST})",
    "prefix": "((id || '') {bytewise})",
}
_ADDITIONS = {
    "clickpen_crashes": "CREATE TABLE IF NOT EXISTS clickpen_crashes (run TEXT PRIMARY KEY, "
    "started DOUBLE PRECISION NOT NULL, crashes BIGINT NOT NULL, waiting BIGINT NOT NULL)"
} | {
    f"clickpen_runs_{key}": f"CREATE INDEX IF NOT EXISTS clickpen_runs_{key} ON clickpen_runs {on}"
    for key, on in _INDEXES.items()
}
_ADDITIONS |= transient.ADDITIONS | {last_errors.TABLE: last_errors.CREATE_TABLE}


async def add_missing(db_thread: DbThread) -> None:
    """Call this before any other job is queued, since it lengthens the connection's deadline."""
    missing, has_runs = await db_thread.read(_missing)
    batches = [[name] for name in missing] if has_runs else [missing]
    db_thread.db.timeout = BUILD_TIMEOUT if has_runs else None
    try:
        for names in filter(None, batches):
            await db_thread.write("", _add, names)
    except StoreError as error:
        advice = "Open it once as the owner of its tables, so that this clickpen can add to them"
        raise StoreError(f"{error}. {advice}") from None
    finally:
        db_thread.db.timeout = None


def _missing(db: Connection) -> tuple[list[str], bool]:
    has_runs, present = db.queue("SELECT 1 FROM clickpen_runs LIMIT 1"), db.relations()
    return [name for name in _ADDITIONS if name not in present], bool(has_runs.row)


def _add(db: Connection, names: list[str]) -> None:
    """Leases stand still meanwhile, since a worker of 0.1 cannot renew while its commit waits."""
    db.lock_schema()
    db.queue("UPDATE clickpen_workers SET lease = lease")  # No worker can end another's lease now.
    (began,) = db.row(f"SELECT {db.clock}")
    for name in names:
        db.queue(_ADDITIONS[name].format(bytewise=db.bytewise))
    db.queue(f"UPDATE clickpen_workers SET lease = lease + ({db.clock} - ?)", began)
