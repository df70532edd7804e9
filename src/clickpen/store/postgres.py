"""A store in PostgreSQL. One connection is enough, because runs share their transactions."""

from typing import Any

from clickpen.extras import requires_extra
from clickpen.store.database import DB_TIMEOUT, Connection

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
# The idle timeout frees the rows of a worker that freezes in a transaction. The lock timeout ends
# a deadlock, which the server would leave for a second, and the transaction is then retried.
_TIMEOUTS = (
    f"SET LOCAL idle_in_transaction_session_timeout = {_MILLISECONDS // 3};"
    "SET LOCAL lock_timeout = 200"
)
_LOCK_ERRORS = psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected


class Postgres(Connection):
    for_update = " FOR UPDATE"
    clock = "extract(epoch FROM clock_timestamp())::float8"
    errors = psycopg.Error

    def __init__(self, url: str) -> None:
        try:
            options = conninfo_to_dict(url)
        except psycopg.Error:  # its message would quote the password
            options = {"host": "@"}
        # A password with a bare @ or / would spill into the parts of the URL that errors show.
        if "@" in "".join(str(options.get(part, "")) for part in ("host", "port", "dbname")):
            raise ValueError(
                "the store's URL is not valid. Its form is postgresql://USER:PASSWORD@HOST:PORT/"
                "DATABASE, with any special characters in the password percent-encoded"
            )
        self._settings: dict[str, Any] = _DEFAULTS | options
        server = ":".join(str(options[part]) for part in ("host", "port") if part in options)
        self.label = f"postgresql://{server}/{options.get('dbname', '')}"
        self._has_committed = False  # only a connection that has worked is worth reopening

    def begin(self, write: bool) -> None:
        if self._driver is None:
            self._has_committed = False
            self._driver = psycopg.connect(autocommit=True, **self._settings)
        level = "READ COMMITTED" if write else "REPEATABLE READ READ ONLY"
        self._driver.execute(f"BEGIN ISOLATION LEVEL {level}; {_TIMEOUTS}", prepare=False)

    def commit(self) -> None:
        super().commit()
        self._has_committed = True

    def has_table(self, name: str) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = current_schema()"
        return bool(self.rows(sql, name))

    def lock_schema(self) -> None:
        self.rows("SELECT pg_advisory_xact_lock(?)", int.from_bytes(b"clickpen"))

    def is_retryable(self, error: Exception, committing: bool) -> bool:
        if isinstance(error, _LOCK_ERRORS):
            return True
        return self._driver is None and self._has_committed and not committing

    def explain(self, error: Exception) -> str:
        if isinstance(error, _LOCK_ERRORS):
            return f"is locked: another session has held what this needs for {DB_TIMEOUT:g} s"
        what = "cannot be reached" if self._driver is None else "failed"
        return f"{what} ({' '.join(str(error).partition('DETAIL:')[0].split())})"

    def _execute(self, sql: str, values: tuple[object, ...]) -> Any:
        return self._driver.execute(sql.replace("?", "%s"), values)
