"""One run of a crash test's scenario, as the models in it see that.

A crash makes a task repeat its requests, and a scenario runs many times. A model that gave its next
reply regardless would make every outcome differ, so prepared replies go through `Handouts`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from contextvars import ContextVar
from typing import Any

from clickpen.core.machine import CURRENT_SCOPE, TaskScope


class Trial:
    """`tries` tells a task's attempts apart, but not one that a crash cut off from its repeat."""

    def __init__(self, tries: Callable[[TaskScope], Hashable]) -> None:
        self._tries = tries
        self._asked: dict[int, tuple[TaskScope, Hashable, int]] = {}  # by the id of each scope

    def request(self) -> Hashable:
        """A name for the request that is being made. Only its repeats after a crash share that."""
        if not isinstance(scope := CURRENT_SCOPE.get(), TaskScope):
            return object()
        _, attempt, number = self._asked.get(id(scope)) or (scope, self._tries(scope), 0)
        self._asked[id(scope)] = scope, attempt, number + 1
        return scope.idempotency_key, attempt, number


TRIAL: ContextVar[Trial | None] = ContextVar("clickpen trial", default=None)


class Handouts:
    """Which of a model's replies have been given. Each trial starts where the first one did.

    `logs` are lists that grow with each request, and are cut back then too.
    """

    def __init__(self, *logs: list[Any]) -> None:
        self._logs = logs
        self._given: dict[int, None] = {}
        self._trial: Trial | None = None
        self._before: tuple[dict[int, None], list[int]] = {}, []
        self._requests: dict[Hashable, int] = {}

    def take(self, choose: Callable[[Collection[int]], int]) -> int:
        """The number of this request's reply. `choose` picks a new one, given those taken."""
        if (trial := TRIAL.get()) and trial is not self._trial:
            self._rewind()
        self._trial = trial
        request = trial.request() if trial else None
        if (number := self._requests.get(request)) is None:
            number = choose(self._given)
        if trial:
            self._requests[request] = number
        self._given[number] = None
        return number

    def _rewind(self) -> None:
        if self._trial is None:
            self._before = self._given, [len(log) for log in self._logs]
        self._given, self._requests = dict(self._before[0]), {}
        for log, length in zip(self._logs, self._before[1], strict=True):
            del log[length:]
