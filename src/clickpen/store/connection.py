"""The interface that SQLite and PostgreSQL implement. The rest of the store uses common SQL."""

import contextlib
from typing import Any, ClassVar

DB_TIMEOUT = 10.0  # seconds to wait for a lock or a server
PAGE = 500  # the most runs or calls that one query names or returns


class Connection:
    """Connects on first use, and again after a loss. Only a `DbThread` may use it."""

    for_update: ClassVar[str]  # the suffix of a SELECT whose rows are about to be changed
    clock: ClassVar[str]  # SQL for the database's time, in seconds since the epoch
    label: str  # where the database is, without any password
    errors: type[Exception]
    _driver: Any = None

    def rows(self, sql: str, *values: object) -> list[Any]:
        return list(self._execute(sql, values).fetchall())

    def row(self, sql: str, *values: object) -> Any:
        return next(iter(self.rows(sql, *values)), None)

    def run(self, sql: str, *values: object) -> int:
        """Execute a statement, and return the number of rows that it changed."""
        return int(self._execute(sql, values).rowcount)

    def commit(self) -> None:
        self._driver.commit()

    def rollback(self) -> None:
        """Roll back, or close the connection if that fails."""
        try:
            if self._driver:
                self._driver.rollback()
        except self.errors:
            self.close()

    def close(self) -> None:
        driver, self._driver = self._driver, None
        if driver:
            with contextlib.suppress(self.errors):
                driver.close()

    def _execute(self, sql: str, values: tuple[object, ...]) -> Any:
        return self._driver.execute(sql, values)

    def begin(self, write: bool) -> None:
        raise NotImplementedError

    def has_table(self, name: str) -> bool:
        raise NotImplementedError

    def lock_schema(self) -> None:
        """Make any other process that calls this wait until this transaction ends."""

    def is_retryable(self, error: Exception, committing: bool) -> bool:
        """Return True if the transaction certainly did not commit, and is worth another try."""
        raise NotImplementedError

    def explain(self, error: Exception) -> str:
        raise NotImplementedError
