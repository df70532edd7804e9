import asyncio

import pytest

from clickpen.llm import NoMajority, StageFailed, parallel, stage, vote


async def nap(seconds):
    await asyncio.sleep(abs(seconds))
    if seconds < 0:
        raise OSError(seconds)
    return seconds


def now():
    return asyncio.get_running_loop().time()


def test_error_names_its_stage_and_keeps_its_cause():
    with (
        pytest.raises(StageFailed, match="'article/outline' failed: KeyError: 'x'") as caught,
        stage("article"),
        stage("outline"),
    ):
        raise KeyError("x")
    assert caught.value.__cause__ is caught.value.error


async def test_results_keep_their_order_under_the_limit():
    assert await parallel(nap, iter([9, 1, 5, 2]), limit=2) == [9, 1, 5, 2]
    assert now() == 9
    assert await parallel(nap, []) == []


async def test_first_failure_cancels_the_rest_and_leaves_no_task():
    with pytest.raises(OSError, match="-1"):
        await parallel(nap, [100, -1, 100, 100], limit=3)
    assert (now(), len(asyncio.all_tasks())) == (1, 1)


async def test_tolerated_failures_stand_in_their_places():
    results = await parallel(nap, [-1, 2], may_fail=1)
    assert (type(results[0]), results[1]) == (OSError, 2)
    with pytest.raises(OSError, match="-2"):
        await parallel(nap, [-1, -2, 3], may_fail=1)


def ballots(*votes):
    left = iter(votes)
    return lambda: nap(next(left))


async def test_winner_needs_more_than_half_of_all_ballots():
    assert await vote(ballots(1, 2, 1)) == 1
    assert await vote(ballots(1, -1, 1)) == 1
    for votes in ((1, 2, 3), (1, -1, 2), (1, 1, 2, 2)):
        with pytest.raises(NoMajority):
            await vote(ballots(*votes), len(votes))
    with pytest.raises(OSError):
        await vote(ballots(-1, -1, 1))


async def test_answers_need_not_be_hashable():
    async def ballot():
        return ["yes"]

    assert await vote(ballot) == ["yes"]
