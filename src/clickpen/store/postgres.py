"""A store in PostgreSQL, over one connection: commits are shared, so more would only wait."""

from __future__ import annotations

from typing import Any

from clickpen.extras import requires_extra
from clickpen.store.connection import DB_TIMEOUT, Connection

with requires_extra("postgres", "a PostgreSQL store"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

_MILLISECONDS = int(DB_TIMEOUT * 1000)
_DEFAULTS = {
    "application_name": "clickpen",
    "connect_timeout": int(DB_TIMEOUT),
    "keepalives_idle": int(DB_TIMEOUT),
    "tcp_user_timeout": _MILLISECONDS,
}
# The first frees the rows of a worker that is frozen in the middle of a transaction. The second
# ends a deadlock, which the server would leave for a second; the transaction is then tried again.
_LIMITS = (
    f"SET LOCAL idle_in_transaction_session_timeout = {_MILLISECONDS // 3};"
    "SET LOCAL lock_timeout = 200"
)
_LOCKED = psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected


class Postgres(Connection):
    lock = " FOR UPDATE"
    clock = "extract(epoch FROM clock_timestamp())::float8"
    errors = psycopg.Error

    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:  # its message quotes the URL
            given = {"host": "@"}
        # A password with a bare @ or / spills into the parts that errors show.
        if "@" in "".join(str(given.get(part, "")) for part in ("host", "port", "dbname")):
            raise ValueError(
                "the store's URL is not valid. Its form is postgresql://USER:PASSWORD@HOST:PORT/"
                "DATABASE, with any special characters in the password percent-encoded"
            )
        self._settings: dict[str, Any] = _DEFAULTS | given
        server = ":".join(str(given[part]) for part in ("host", "port") if part in given)
        self.label = f"postgresql://{server}/{given.get('dbname', '')}"
        self._proven = False  # whether this connection has ended a transaction

    def begin(self, write: bool) -> None:
        if self._driver is None:
            self._proven = False
            self._driver = psycopg.connect(autocommit=True, **self._settings)
        level = "READ COMMITTED" if write else "REPEATABLE READ READ ONLY"
        self._driver.execute(f"BEGIN ISOLATION LEVEL {level}; {_LIMITS}", prepare=False)

    def commit(self) -> None:
        super().commit()
        self._proven = True

    def has_table(self, name: str) -> bool:
        found = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = current_schema()"
        return bool(self.rows(found, name))

    def exclude_others(self) -> None:
        self.rows("SELECT pg_advisory_xact_lock(?)", int.from_bytes(b"clickpen"))

    def is_retryable(self, error: Exception, committing: bool) -> bool:
        if isinstance(error, _LOCKED):
            return True
        return self._driver is None and self._proven and not committing

    def explain(self, error: Exception) -> str:
        if isinstance(error, _LOCKED):
            return f"is locked: another session has held what this needs for {DB_TIMEOUT:g} s"
        what = "cannot be reached" if self._driver is None else "failed"
        return f"{what} ({' '.join(str(error).partition('DETAIL:')[0].split())})"

    def _execute(self, sql: str, values: tuple[object, ...]) -> Any:
        return self._driver.execute(sql.replace("?", "%s"), values)
