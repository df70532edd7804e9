"""A store in one SQLite file, with a write-ahead log that is synced at every commit."""

import sqlite3
import threading
from pathlib import Path

from clickpen.store.database import DB_TIMEOUT, Connection, StatementResult

_GAP = 0.25  # the most seconds that a write waits for a lease renewal to go first
_ADVICE = {
    sqlite3.SQLITE_BUSY: f"is locked: another process has held it for {DB_TIMEOUT:g} s",
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full",
    sqlite3.SQLITE_IOERR: "cannot be read or written: the disk may be full or failing",
    sqlite3.SQLITE_CORRUPT: "is damaged: restore a backup, or try `.recover` in sqlite3",
    sqlite3.SQLITE_NOTADB: "is damaged, or is no SQLite file",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened: check that its folder exists and can be written",
    sqlite3.SQLITE_READONLY: "cannot be written: check its permissions, and its folder's",
}


class SQLite(Connection):
    for_update = ""  # a writer locks the whole file
    pipelines = False
    bytewise = "COLLATE BINARY"
    clock = "((julianday('now') - 2440587.5) * 86400)"
    errors = sqlite3.Error
    _synchronous = "FULL"

    def __init__(self, path: Path) -> None:
        self.label, self._configured = str(path), False
        self._path, self._is_for_lease = path.absolute(), False
        self._no_renewal_waits = threading.Event()
        self._no_renewal_waits.set()

    def for_lease(self, timeout: float) -> "SQLite":
        other = SQLite(self._path)
        other.label, other._is_for_lease = self.label, True
        other._no_renewal_waits = self._no_renewal_waits
        return other

    def queue(self, sql: str, *values: object) -> StatementResult:
        cursor = self._driver.execute(sql, values)
        return StatementResult(self, (cursor.fetchall(), cursor.rowcount))

    def begin(self, write: bool) -> None:
        if self._driver is None:
            # `DbThread` retries. SQLite's own backoff would let a busy process starve this one.
            self._driver = sqlite3.connect(self._path, timeout=0.02, isolation_level=None)
            self._configured = False
        if write and not self._configured:  # a read must not change a file that we may refuse
            self.rows("PRAGMA journal_mode = WAL")
            self.rows(f"PRAGMA synchronous = {self._synchronous}")
            self._configured = True
        if self._is_for_lease:
            self._no_renewal_waits.clear()
        elif write:  # Back-to-back writes would leave the lease no gap in which to take the lock.
            self._no_renewal_waits.wait(_GAP)
        self._driver.execute("BEGIN IMMEDIATE" if write else "BEGIN")
        if self._is_for_lease:
            self._no_renewal_waits.set()

    def _end(self, command: str) -> None:
        if self._driver.in_transaction:
            self._driver.execute(command)

    def stop_syncing(self) -> None:
        """Skip fsync, for a test's throwaway store."""
        self._synchronous, self._configured = "OFF", False

    def has_table(self, name: str) -> bool:
        return bool(self.rows("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def relations(self) -> set[str]:
        return {name for (name,) in self.rows("SELECT name FROM sqlite_master")}

    def is_retryable(self, error: Exception, committing: bool) -> bool:
        return _primary_code(error) == sqlite3.SQLITE_BUSY

    def explain(self, error: Exception) -> str:
        return f"{_ADVICE.get(_primary_code(error), 'failed')} ({error})"


def _primary_code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
