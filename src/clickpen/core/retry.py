"""The retry policy: plain data, and a pure answer to "again, and when?"."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from types import UnionType

from clickpen.core.errors import asked_wait, kinds
from clickpen.core.hints import alternatives


@dataclass(frozen=True, slots=True, init=False)
class Retry:
    """How a failed task is tried again.

    Args:
        attempts: How many tries in all, the first included.
        backoff: Seconds before the second try. The wait doubles each time, less up to a quarter
            so that runs which failed together do not return together.
        max_wait: The longest wait. An error whose `retry_after` attribute asks for a wait gets at
            least that; if it asks for more than `max_wait`, the task fails at once.
        on: The errors that are retried, subclasses included. A task's timeout is `TimedOut`.
    """

    attempts: int
    backoff: float
    max_wait: float
    on: tuple[str, ...]  # by name, so that a policy can be stored with its task

    def __init__(
        self,
        attempts: int = 3,
        *,
        backoff: float | timedelta = 0.5,
        max_wait: float | timedelta = 120,
        on: type[Exception] | UnionType | Sequence[type[Exception] | str] = Exception,
    ) -> None:
        backoff, max_wait = (
            wait.total_seconds() if isinstance(wait, timedelta) else wait
            for wait in (backoff, max_wait)
        )
        if not (attempts >= 1 and backoff >= 0 and max_wait >= 0):
            raise ValueError("Retry needs at least one attempt, and waits that are not negative")
        errors = alternatives(on)
        names = tuple(error if isinstance(error, str) else error.__name__ for error in errors)
        for name, value in zip(self.__slots__, (attempts, backoff, max_wait, names), strict=True):
            object.__setattr__(self, name, value)

    def wait(self, error: Exception, failures: int, seed: str) -> float | None:
        """Seconds until the next try, after this many failures; None if there is to be none."""
        if failures >= self.attempts or not any(kind in self.on for kind in kinds(error)):
            return None
        asked = asked_wait(error) or 0
        if asked > self.max_wait:
            return None
        jitter = 1 - zlib.crc32(f"{seed} {failures}".encode()) / 2**34
        return max(asked, min(self.backoff * 2.0 ** min(failures - 1, 64), self.max_wait) * jitter)
