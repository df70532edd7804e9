"""What the rest of the store asks of a database. Its SQL is that which both databases speak."""

from __future__ import annotations

import contextlib
from typing import Any, ClassVar

DB_TIMEOUT = 10.0  # seconds to wait for a lock or a server


class Connection:
    """Connects on use, and again after a loss. Only the clerk's thread touches one."""

    lock: ClassVar[str]  # ends a SELECT whose rows are about to be changed
    clock: ClassVar[str]  # the database's time, in seconds since the epoch
    label: str  # where the database is, without any password
    errors: type[Exception]
    _driver: Any = None

    def rows(self, sql: str, *values: object) -> list[Any]:
        return list(self._execute(sql, values).fetchall())

    def row(self, sql: str, *values: object) -> Any:
        return next(iter(self.rows(sql, *values)), None)

    def run(self, sql: str, *values: object) -> int:
        """Gives the number of rows that were changed."""
        return int(self._execute(sql, values).rowcount)

    def commit(self) -> None:
        self._driver.commit()

    def abandon(self) -> None:
        """Roll back, or else let go of the connection."""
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

    def exclude_others(self) -> None:
        """Until this transaction ends, make any other process that does this wait."""

    def is_retryable(self, error: Exception, committing: bool) -> bool:
        """Whether the transaction has certainly not happened, and is worth trying again."""
        raise NotImplementedError

    def explain(self, error: Exception) -> str:
        raise NotImplementedError


def marks(values: object) -> str:
    """The inside of `IN (...)`. Both databases take NULL there, and it matches nothing."""
    return ",".join("?" * len(values)) or "NULL"  # type: ignore[arg-type]
