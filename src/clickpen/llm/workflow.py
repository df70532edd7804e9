"""Three helpers for workflows that are plain async functions, with no machine."""

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, overload

from clickpen.core.errors import reduce_error

T = TypeVar("T")
R = TypeVar("R")


class StageFailed(Exception):
    """A stage raised an error. `stage` is its name, and `error` is the error."""

    __reduce__ = reduce_error

    def __init__(self, stage: str, error: Exception) -> None:
        super().__init__(f"the stage {stage!r} failed: {type(error).__name__}: {error}")
        self.stage, self.error = stage, error


class NoMajority(Exception):
    """No answer won over half of the votes. `votes` has the answers, and `errors` the failures."""

    __reduce__ = reduce_error

    def __init__(self, votes: list[Any], errors: list[Exception]) -> None:
        failed = f", and {len(errors)} failed ({errors[0]})" if errors else ""
        super().__init__(f"no answer has a majority: {votes}{failed}")
        self.votes, self.errors = votes, errors


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Wrap any error raised in this block in a `StageFailed` that names the stage."""
    try:
        yield
    except StageFailed as inner:
        raise StageFailed(f"{name}/{inner.stage}", inner.error) from inner.error
    except Exception as error:
        raise StageFailed(name, error) from error


@overload
async def parallel(
    function: Callable[[T], Awaitable[R]], items: Iterable[T], *, limit: int = 8
) -> list[R]: ...
@overload
async def parallel(
    function: Callable[[T], Awaitable[R]], items: Iterable[T], *, limit: int = 8, may_fail: int
) -> list[R | Exception]: ...
async def parallel(
    function: Callable[[T], Awaitable[R]], items: Iterable[T], *, limit: int = 8, may_fail: int = 0
) -> list[Any]:
    """Return the function's result for each item, in order, with at most `limit` running at once.

    Up to `may_fail` errors are returned in place of their results. The next error cancels the
    remaining calls and is raised.
    """
    if not (limit >= 1 and may_fail >= 0):
        raise ValueError("limit is at least 1, and may_fail is not negative")
    work = list(items)
    pending, results = enumerate(work), list[Any]([None] * len(work))
    errors: list[Exception] = []

    async def worker() -> None:
        for index, item in pending:
            if len(errors) > may_fail:
                return
            try:
                results[index] = await function(item)
            except Exception as error:
                results[index] = error
                errors.append(error)
                if len(errors) > may_fail:
                    raise

    import asyncio  # Importing an agent loads this module, and need not load asyncio.

    workers = [asyncio.create_task(worker()) for _ in range(min(limit, len(work)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return results


async def vote(ballot: Callable[[], Awaitable[R]], times: int = 3, *, limit: int = 8) -> R:
    """Return the answer that more than half of `times` calls give, or raise `NoMajority`.

    A call that fails abstains. Once so many have failed that no majority is possible, the last
    error is raised.
    """
    if times < 1:
        raise ValueError("a vote needs at least one ballot")
    may_fail = (times - 1) // 2
    results = await parallel(lambda _: ballot(), range(times), limit=limit, may_fail=may_fail)
    errors = [result for result in results if isinstance(result, Exception)]
    votes = [result for result in results if not isinstance(result, Exception)]
    winner = max(votes, key=votes.count)  # An answer need not be hashable, so this uses equality.
    if votes.count(winner) * 2 <= times:
        raise NoMajority(votes, errors)
    return winner
