"""The retry policy of a task. It is plain data, and computes its waits with no random source."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from types import UnionType

from clickpen.core.errors import class_names, retry_after_seconds
from clickpen.core.typecheck import alternatives


@dataclass(frozen=True, slots=True, init=False)
class Retry:
    """The policy for retrying a failed task.

    Args:
        attempts: The number of attempts, including the first.
        backoff: Seconds before the second attempt. The wait doubles each time, less a jitter of up
            to a quarter, so that runs which failed together do not retry together.
        max_wait: The longest wait. If an error has a `retry_after` attribute, the wait is at least
            that long. If that is more than `max_wait`, the task fails at once.
        on: The errors that are retried, subclasses included. A task's timeout is `TimedOut`.
    """

    attempts: int
    backoff: float
    max_wait: float
    on: tuple[str, ...]  # class names, so that a policy can be stored with its task

    def __init__(
        self,
        attempts: int = 3,
        *,
        backoff: float | timedelta = 0.5,
        max_wait: float | timedelta = 120,
        on: type[Exception] | UnionType | Sequence[type[Exception] | str] = Exception,
    ) -> None:
        backoff = backoff.total_seconds() if isinstance(backoff, timedelta) else backoff
        max_wait = max_wait.total_seconds() if isinstance(max_wait, timedelta) else max_wait
        if not (attempts >= 1 and backoff >= 0 and max_wait >= 0):
            raise ValueError("Retry needs at least one attempt, and waits that are not negative")
        errors = alternatives(on)
        names = tuple(error if isinstance(error, str) else error.__name__ for error in errors)
        for name, value in zip(self.__slots__, (attempts, backoff, max_wait, names), strict=True):
            object.__setattr__(self, name, value)

    def wait(self, error: Exception, failures: int, seed: str) -> float | None:
        """Return the seconds until the next attempt, or None if there should be none."""
        if failures >= self.attempts or not any(kind in self.on for kind in class_names(error)):
            return None
        if (retry_after_seconds(error) or 0) > self.max_wait:
            return None
        return self._backoff(error, failures, 1 - zlib.crc32(f"{seed} {failures}".encode()) / 2**34)

    def _backoff(self, error: Exception, failures: int, jitter: float) -> float:
        """`jitter` is from 0.75 to 1."""
        backoff = min(self.backoff * 2.0 ** min(failures - 1, 64), self.max_wait)
        return max(retry_after_seconds(error) or 0, backoff * jitter)
