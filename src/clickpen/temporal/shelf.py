"""Values that are too large for a history. They are kept in a store, under their digest."""

from __future__ import annotations

import hashlib
import time

from clickpen.core.errors import Unstorable
from clickpen.store.connection import Connection
from clickpen.store.errors import Unreadable
from clickpen.store.inbox import MAX_MESSAGE
from clickpen.store.store import Store

LARGE = 64_000  # characters
SHARED = 2_000_000  # characters, for each of many tasks to have a part of
MAX_INLINE = 500_000  # bytes of one value with no store. A step may have twice that
_REFERENCE = "@"  # no JSON begins so


def weight(text: str) -> int:
    """The bytes that ASCII takes as a JSON string."""
    return len(text) + text.count('"') + text.count("\\")


def too_large(what: str, size: int, limit: int) -> Unstorable:
    return Unstorable(
        f"{what} has {size:,} bytes, and Temporal's history takes {limit:,}: give every process "
        "one store for large values, as TemporalRuntime(store=...) or --store"
    )


class Shelf:
    def __init__(self, store: Store | None) -> None:
        self.store = store

    async def put(self, run: str, text: str, what: str = "", tasks: int = 1) -> str:
        """The text, or a reference to it. If it has a `what`, its size is checked.

        The results of `tasks` that are under way together must all fit the present history.
        """
        if len(text) < min(LARGE, SHARED // max(tasks, 1)):
            return text
        if self.store is None:
            if what and (size := weight(text)) > MAX_INLINE:
                raise too_large(what, size, MAX_INLINE)
            return text
        if what and len(text) > MAX_MESSAGE:
            raise Unstorable(f"{what} has {len(text):,} characters, over {MAX_MESSAGE:,}")
        return _REFERENCE + await self.store._db_thread.write(run, _put, run, text, time.time())

    async def get(self, run: str, text: str) -> str:
        if not text.startswith(_REFERENCE):
            return text
        if self.store is None:
            raise Unreadable(
                f"the run {run!r} keeps large values in a store: give that to this process too"
            )
        if (found := await self.store._db_thread.read(_get, run, text[1:])) is None:
            raise Unreadable(
                f"a value of the run {run!r} is not in the store {self.store._db.label}: "
                "every process needs the same store"
            )
        return found

    async def runs(self, before: float) -> list[str]:
        """Those that have put nothing here since this time."""
        return await self.store._db_thread.read(_runs, before) if self.store else []

    async def clear(self, run: str, before: float) -> None:
        if self.store:
            await self.store._db_thread.write(run, _clear, run, before)


def _put(db: Connection, run: str, text: str, now: float) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()
    again = "ON CONFLICT (run, digest) DO UPDATE SET time = excluded.time"
    db.run(f"INSERT INTO clickpen_values VALUES (?,?,?,?) {again}", run, digest, now, text)
    return digest


def _get(db: Connection, run: str, digest: str) -> str | None:
    row = db.row("SELECT body FROM clickpen_values WHERE run = ? AND digest = ?", run, digest)
    return row[0] if row else None


def _runs(db: Connection, before: float) -> list[str]:
    found = db.rows("SELECT run FROM clickpen_values GROUP BY run HAVING max(time) < ?", before)
    return [run for (run,) in found]


def _clear(db: Connection, run: str, before: float) -> None:
    db.run("DELETE FROM clickpen_values WHERE run = ? AND time < ?", run, before)
