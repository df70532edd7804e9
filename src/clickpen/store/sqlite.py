"""A store in one SQLite file: a write-ahead log, synced at every commit."""

from __future__ import annotations

import sqlite3
from pathlib import Path

from clickpen.store.connection import DB_TIMEOUT, Connection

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
    lock = ""  # a writer has the whole file
    clock = "((julianday('now') - 2440587.5) * 86400)"
    errors = sqlite3.Error
    _synchronous = "FULL"

    def __init__(self, path: Path) -> None:
        self.label, self._logs = str(path), False
        self._path = path.absolute()

    def begin(self, write: bool) -> None:
        if self._driver is None:
            # SQLite's own waits grow so long that a busy neighbour would starve this process.
            self._driver = sqlite3.connect(self._path, timeout=0.02, isolation_level=None)
            self._logs = False
        if write and not self._logs:  # not before, so that a file which is refused stays as it was
            self.rows("PRAGMA journal_mode = WAL")
            self.rows(f"PRAGMA synchronous = {self._synchronous}")
            self._logs = True
        self._driver.execute("BEGIN IMMEDIATE" if write else "BEGIN")

    def stop_syncing(self) -> None:
        """For a test's store, which is thrown away."""
        self._synchronous, self._logs = "OFF", False

    def has_table(self, name: str) -> bool:
        return bool(self.rows("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def is_retryable(self, error: Exception, committing: bool) -> bool:
        return _code(error) == sqlite3.SQLITE_BUSY

    def explain(self, error: Exception) -> str:
        return f"{_ADVICE.get(_code(error), 'failed')} ({error})"


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF
