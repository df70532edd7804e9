"""Three helpers for workflows that are plain async functions, with no machine."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, overload

T = TypeVar("T")
R = TypeVar("R")


class StageFailed(Exception):
    """Something went wrong in the named `stage`. `error` is what."""

    def __init__(self, stage: str, error: Exception) -> None:
        super().__init__(f"the stage {stage!r} failed: {type(error).__name__}: {error}")
        self.stage, self.error = stage, error


class NoMajority(Exception):
    """No answer had more than half of the votes. `votes` has each, and `errors` abstained."""

    def __init__(self, votes: list[Any], errors: list[Exception]) -> None:
        failed = f", and {len(errors)} failed ({errors[0]})" if errors else ""
        super().__init__(f"no answer has a majority: {votes}{failed}")
        self.votes, self.errors = votes, errors


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Make any error in this block a `StageFailed` that names it."""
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
    """The function's result for each item, in order, with at most `limit` running at once.

    Up to `may_fail` errors stand in the list in place of their results. One more cancels the rest
    and is raised.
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

    workers = [asyncio.create_task(worker()) for _ in range(min(limit, len(work)))]
    try:
        await asyncio.gather(*workers)
    finally:
        for each in workers:
            each.cancel()
        await asyncio.gather(*workers, return_exceptions=True)
    return results


async def vote(ballot: Callable[[], Awaitable[R]], times: int = 3, *, limit: int = 8) -> R:
    """The answer that more than half of `times` calls give, or else `NoMajority`.

    A call that fails abstains. Once so many have failed that no majority is possible, that error
    is raised.
    """
    if times < 1:
        raise ValueError("a vote needs at least one ballot")
    cast = await parallel(lambda _: ballot(), range(times), limit=limit, may_fail=(times - 1) // 2)
    errors = [each for each in cast if isinstance(each, Exception)]
    votes = [each for each in cast if not isinstance(each, Exception)]
    winner = max(votes, key=votes.count)  # by equality, since a model's answer need not be hashable
    if votes.count(winner) * 2 <= times:
        raise NoMajority(votes, errors)
    return winner
