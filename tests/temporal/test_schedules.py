import asyncio

import pytest

from clickpen import Schedule
from tests.runtime.test_schedules import every, job, three_runs

pytestmark = pytest.mark.real_time


async def test_each_firing_is_one_listed_run_however_many_workers(on, caplog):
    schedules = [every("* * * * * *", overlap=True)]
    async with on(job, schedules=schedules), on(job, schedules=schedules) as second:
        await three_runs(second.store)
    assert not [record for record in caplog.records if record.name == "clickpen"]


async def test_firings_are_skipped_across_a_restart_until_the_run_ends(on, id, caplog):
    async def wait_for(condition):
        async with asyncio.timeout(60):
            while not (found := await condition()):
                await asyncio.sleep(0.1)
        return found

    async def skipped():
        return "has not ended" in caplog.text

    schedule = Schedule(id, job, "* * * * * *", input=600.0)
    async with on(job, schedules=[schedule]) as runtime:
        (first,) = await wait_for(lambda: runtime.store.runs(prefix=id))
        await wait_for(skipped)
    caplog.clear()
    async with on(job, schedules=[schedule]) as runtime:
        await wait_for(skipped)
        assert len(await runtime.store.runs(prefix=id)) == 1
        await (await runtime.get(first.id)).cast("end")
        await wait_for(lambda: runtime.store.runs(prefix=id, offset=1))


def test_a_client_cannot_have_schedules(on):
    with pytest.raises(ValueError, match="schedules are for workers"):
        on(job, schedules=[every()], work=False)
