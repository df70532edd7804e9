"""A store in PostgreSQL, through libpq's pipeline mode.

A connection keeps no state between transactions, not even a prepared statement, so it works behind
a transaction pooler. Every wait for the server has a deadline.
"""

import copy
import re
import selectors
from collections import deque
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

from clickpen.extras import requires_extra
from clickpen.store import database
from clickpen.store.database import DB_TIMEOUT, Connection, StatementResult

with requires_extra("postgres", "a PostgreSQL store"):
    import psycopg
    from psycopg.adapt import PyFormat, Transformer
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus

_MILLISECONDS = int(DB_TIMEOUT * 1000)
_DEFAULTS = {
    "application_name": "clickpen",
    "connect_timeout": int(DB_TIMEOUT),
    "keepalives_idle": int(DB_TIMEOUT),
    "tcp_user_timeout": _MILLISECONDS,
}
# The idle timeout frees the rows of a worker that freezes in a transaction. The lock timeout ends
# a deadlock, which the server would leave for a second, and the transaction is then retried.
# With stale statistics, a bitmap scan would read a whole backlog to find its first page.
_SETTINGS = (
    f"SELECT set_config('idle_in_transaction_session_timeout', '{_MILLISECONDS // 3}', true), "
    "set_config('lock_timeout', '200', true), set_config('statement_timeout', ?, true), "
    "set_config('enable_bitmapscan', 'off', true)"
)
_LOCK_ERRORS = psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected
# The idle timeout runs only after a sync. libpq sends at 64 KB, so each packet ends with one.
_SYNC_BYTES = 32_000


class _Silent(psycopg.OperationalError):
    """The server has neither sent nor taken a byte within the deadline."""


class _Statement(NamedTuple):
    sql: bytes
    values: Any
    types: Any
    result: StatementResult
    job: int | None


@lru_cache(maxsize=256)
def _numbered(sql: str) -> bytes:
    numbers = count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()


class Postgres(Connection):
    for_update = " FOR UPDATE"
    pipelines = True
    bytewise = 'COLLATE "C"'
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
        self._queued: deque[_Statement] = deque()

    def for_lease(self, timeout: float) -> "Postgres":
        other = copy.copy(self)
        other._driver, other._queued, other.timeout = None, deque(), timeout
        other._has_committed = False
        other._settings = self._settings | {"connect_timeout": max(2, round(timeout))}
        return other

    def begin(self, write: bool) -> None:
        if self._driver is None:
            self._has_committed = False
            self._driver = psycopg.connect(autocommit=True, **self._settings)
            self._driver.pgconn.enter_pipeline_mode()
            self._adapter = Transformer(self._driver)
        level = "READ COMMITTED" if write else "REPEATABLE READ READ ONLY"
        self.queue(f"BEGIN ISOLATION LEVEL {level}")
        # This ends a statement that we have given up on. A large row may take long to travel.
        self.queue(_SETTINGS, str(round(self._deadline * 30_000)))

    @property
    def _deadline(self) -> float:
        return self.timeout or database.DB_TIMEOUT

    def queue(self, sql: str, *values: object) -> StatementResult:
        dumped = self._adapter.dump_sequence(values, [PyFormat.TEXT] * len(values))
        result, types = StatementResult(self), self._adapter.types
        self._queued.append(_Statement(_numbered(sql), dumped, types, result, self.job))
        return result

    def flush(self) -> None:
        while self._queued:
            try:
                failure = self._receive(*self._send())
            except psycopg.Error:  # The connection is lost, which is no job's fault.
                self.job = None
                self.close()
                raise
            if failure:
                self.job, error = failure
                raise error

    def _send(self) -> tuple[deque[_Statement], int]:
        """Hand queued statements to libpq. Return them, and the number of syncs among them."""
        pgconn, sent, syncs, size = self._driver.pgconn, deque[_Statement](), 0, 0
        began = pgconn.transaction_status != TransactionStatus.IDLE
        while self._queued:
            sent.append(statement := self._queued.popleft())
            pgconn.send_query_params(statement.sql, statement.values, statement.types)
            size += len(statement.sql) + sum(len(value or b"") + 8 for value in statement.values)
            if size > _SYNC_BYTES or not self._queued:
                pgconn.pipeline_sync()
                syncs, size = syncs + 1, 0
                if not began:  # If BEGIN failed, what follows a sync would commit by itself.
                    break
        return sent, syncs

    def _receive(self, sent: deque[_Statement], syncs: int) -> tuple[int | None, Exception] | None:
        """Fill in the results. Return the first error, if any, after the job that caused it."""
        pgconn, adapter, failure = self._driver.pgconn, self._adapter, None
        while syncs:
            try:
                self._wait_for_result()
            except psycopg.Error as error:  # The server may have said why it hangs up.
                raise (failure[1] if failure else error) from None
            if (result := pgconn.get_result()) is None:
                continue
            if result.status == ExecStatus.PIPELINE_SYNC:
                syncs -= 1
            elif result.status == ExecStatus.FATAL_ERROR:
                if not sent or pgconn.status == psycopg.pq.ConnStatus.BAD:
                    raise _error_of(result)
                job = sent.popleft().job
                failure = failure or (job, _error_of(result))
            elif result.status == ExecStatus.PIPELINE_ABORTED:
                sent.popleft()
            else:
                rows = []
                if result.ntuples:
                    adapter.set_pgresult(result)
                    rows = adapter.load_rows(0, result.ntuples, tuple)
                sent.popleft().result.outcome = rows, result.command_tuples or 0
        return failure

    def _wait_for_result(self) -> None:
        pgconn = self._driver.pgconn
        while pgconn.is_busy():
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if pgconn.flush() else 0)
            if not pgconn.is_busy():  # A flush also reads.
                return
            with selectors.DefaultSelector() as selector:
                selector.register(pgconn.socket, events)
                if not selector.select(self._deadline):
                    raise _Silent
            pgconn.consume_input()

    def _end(self, command: str) -> None:
        if command == "ROLLBACK":
            self._queued.clear()
        self.queue(command)
        self.flush()
        self._has_committed |= command == "COMMIT"

    def close(self) -> None:
        self._queued.clear()
        super().close()

    def has_table(self, name: str) -> bool:
        sql = "SELECT 1 FROM pg_tables WHERE tablename = ? AND schemaname = current_schema()"
        return bool(self.rows(sql, name))

    def relations(self) -> set[str]:
        schema = "SELECT oid FROM pg_namespace WHERE nspname = current_schema()"
        sql = f"SELECT relname FROM pg_class WHERE relnamespace = ({schema}) AND relname LIKE ?"
        return {name for (name,) in self.rows(sql, "clickpen%")}

    def lock_schema(self) -> None:
        self.rows("SELECT pg_advisory_xact_lock(?)", int.from_bytes(b"clickpen"))

    def is_retryable(self, error: Exception, committing: bool) -> bool:
        if isinstance(error, _LOCK_ERRORS):
            return True
        return self._driver is None and self._has_committed and not committing

    def explain(self, error: Exception) -> str:
        if isinstance(error, _LOCK_ERRORS):
            return f"is locked: another session has held what this needs for {DB_TIMEOUT:g} s"
        if isinstance(error, _Silent):
            return f"did not answer within {self._deadline:g} s"
        what = "cannot be reached" if self._driver is None else "failed"
        return f"{what} ({' '.join(str(error).partition('DETAIL:')[0].split())})"


def _error_of(result: Any) -> Exception:
    """Return a result's error, without the details, which may quote a row."""
    code = (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()
    text = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message
    try:
        kind = psycopg.errors.lookup(code)
    except KeyError:
        kind = psycopg.OperationalError
    return kind(text.decode(errors="replace"))
