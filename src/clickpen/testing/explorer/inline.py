"""Runs a built-in task with no event loop, so that the user's pure functions really run.

Any other function of the user's is never called. An `Oracle` chooses one of its sample results
instead, and the task is run again for each choice.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, TypeVar

from clickpen.core.events import Done, Failed
from clickpen.core.machine import CURRENT_SCOPE, TaskScope
from clickpen.testing.explorer.user_code import are_harmless, attributes_in, is_pure
from clickpen.threads import STAND_IN

T = TypeVar("T")


class Oracle:
    """Makes the choices of one attempt: first those in `prefix`, and then always the first."""

    def __init__(self, prefix: tuple[int, ...] = ()) -> None:
        self.prefix, self.sizes = prefix, list[int]()

    def pick(self, options: Sequence[T]) -> T:
        index = len(self.sizes)
        self.sizes.append(len(options))
        return options[self.prefix[index] if index < len(self.prefix) else 0]

    def alternatives(self) -> Iterator[tuple[int, ...]]:
        """Yield the prefixes that first differ from this attempt after its own prefix."""
        for index in range(len(self.prefix), len(self.sizes)):
            same = (*self.prefix, *[0] * (index - len(self.prefix)))
            yield from ((*same, other) for other in range(1, self.sizes[index]))


class _NoClients:
    async def get(self, cls: type, context: object) -> None:
        """Only a function that is not run can take a client."""


class InlineRunner:
    """`ran` and `sampled` have the functions that were really run, and those that were not."""

    def __init__(self, pure: Sequence[object], impure: Sequence[object]) -> None:
        self._verdicts = {id(f): (f, True) for f in pure} | {id(f): (f, False) for f in impure}
        self._given = [(function, verdict) for function, verdict in self._verdicts.values()]
        self._attributes: dict[int, set[str]] = {}
        self.ran: dict[int, object] = {}
        self.sampled: dict[int, object] = {}

    def may_run(self, function: object) -> bool:
        if id(function) not in self._verdicts:  # A bound method is equal, and not identical.
            given = next((verdict for other, verdict in self._given if other == function), None)
            self._verdicts[id(function)] = function, is_pure(function) if given is None else given
        return self._verdicts[id(function)][1]

    def _may_run_on(self, function: object, arguments: Iterable[object]) -> bool:
        if not self.may_run(function):
            return False
        if id(function) not in self._attributes:
            declared = any(other == function for other, _ in self._given)
            self._attributes[id(function)] = set() if declared else attributes_in([function])
        return are_harmless(arguments, self._attributes[id(function)])

    def outcomes(
        self,
        work: Callable[[], Coroutine[Any, Any, Any]],
        context: object,
        samples: Callable[[object], Sequence[Any]],
    ) -> Iterator[tuple[Done | Failed, bool, bool]]:
        """Yield each outcome of some work, whether a sample raised, and whether none was needed."""
        prefixes: list[tuple[int, ...]] = [()]
        for prefix in prefixes:
            outcome, raised = self._attempt(work, context, samples, oracle := Oracle(prefix))
            yield outcome, raised, not oracle.sizes
            prefixes += oracle.alternatives()

    def _attempt(
        self,
        work: Callable[[], Coroutine[Any, Any, Any]],
        context: object,
        samples: Callable[[object], Sequence[Any]],
        oracle: Oracle,
    ) -> tuple[Done | Failed, bool]:
        raised = []

        async def stand_in(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            if self._may_run_on(function, (*args, *kwargs.values())):
                self.ran[id(function)] = function
                result = function(*args, **kwargs)
                return await result if inspect.isawaitable(result) else result
            self.sampled[id(function)] = function
            if isinstance(result := oracle.pick(samples(function)), Exception):
                raised.append(result)
                raise result.with_traceback(None)
            return result

        scope = TaskScope("run", context, "", lambda value: None, clients=_NoClients())
        tokens = CURRENT_SCOPE.set(scope), STAND_IN.set(stand_in)
        try:
            with closing(work()) as coroutine:
                try:
                    coroutine.send(None)
                except StopIteration as stop:
                    return Done(stop.value), bool(raised)
                except Exception as error:
                    return Failed(error.with_traceback(None)), bool(raised)
        finally:
            CURRENT_SCOPE.reset(tokens[0])
            STAND_IN.reset(tokens[1])
        raise TypeError("a function in pure=[...] waits for something, so it is not pure")
