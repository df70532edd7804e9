"""A run that kills each worker is parked, and those that shared its workers go on."""

import asyncio

import pytest

from clickpen import Runtime
from clickpen.core.errors import Suspended
from tests.durable.machines import Add, Book, Read, Work, doomed, status_is, until
from tests.stores import sql

pytestmark = pytest.mark.real_time


async def start(store, works):
    """Store runs whose idempotent tasks are yet to finish."""
    async with Runtime(store=store) as runtime:
        for id, name in works.items():
            book = await runtime.spawn(Book(lambda self, name: asyncio.Future()), id=id)
            await book.cast(Work(name, safe=True))
            await book.call(Read())


async def lose_workers(store, until_parked):
    """Each worker dies when the task `fatal` starts. Return the number of deaths."""
    deaths = 0
    while True:
        fatal = asyncio.Event()

        async def body(self, name, fatal=fatal):
            if name == "fatal":
                await asyncio.sleep(0.05)
                fatal.set()
            await asyncio.Future()  # No neighbour finishes, so none shows itself harmless so.

        async with doomed(store, machines=[Book(body)]) as runtime:

            async def is_over(fatal=fatal, runtime=runtime):
                return fatal.is_set() or (await runtime.store.run(until_parked)).status == "parked"

            await until(is_over, within=20)
            if not fatal.is_set():
                return deaths
        deaths += 1


async def test_a_run_that_kills_its_workers_is_parked_until_it_is_retried(store, caplog):
    await start(store, {"p": "fatal"})
    assert await lose_workers(store, "p") == 5
    async with Runtime(store=store, machines=[Book()]) as runtime:
        book = await runtime.get("p")
        await book.cast(Add("kept"))
        with pytest.raises(Suspended, match="died or hung 5 times in a row"):
            await book.result()
        info = await runtime.store.run("p")
        assert (info.status, info.unread) == ("parked", 1)
        assert "in the state open" in info.error
        with pytest.raises(ValueError, match="none can be skipped"):
            await runtime.retry("p", skip=True)
        await runtime.retry("p")
        await status_is(runtime, "p", "idle")
        assert set(await book.call(Read())) == {"kept", "fatal"}
        await until(lambda: not sql(store, "SELECT * FROM clickpen_crashes"))
    assert "the run 'p' is parked: crash loop" in caplog.text


async def test_the_runs_that_shared_its_workers_are_not_parked(store, monkeypatch):
    monkeypatch.setattr("clickpen.runtime.crash_recovery.TURN", 0.15)
    neighbours = {f"z{n}": "slow" for n in range(20)}
    await start(store, {"p": "fatal"} | neighbours)
    assert await lose_workers(store, "p") <= 6
    async with Runtime(store=store, machines=[Book()], lease=0.2) as runtime:
        for id in neighbours:
            await status_is(runtime, id, "idle")
            assert await (await runtime.get(id)).call(Read()) == ("slow",)
        assert [run.id for run in await runtime.store.runs(status="parked")] == ["p"]
        await runtime.store.delete("p")
        await until(lambda: not sql(store, "SELECT * FROM clickpen_crashes"))


async def test_deaths_between_which_a_run_has_rested_do_not_add_up(store):
    for number in range(4):
        async with doomed(store, machines=[book := Book()]) as runtime:
            assert await (await runtime.spawn(book, id="b")).call(Add(0)) == number + 1
            await until(lambda: not sql(store, "SELECT * FROM clickpen_crashes"))


async def test_nor_do_deaths_between_which_a_busy_run_has_got_on(store):
    await start(store, {"b": "0"})
    for number in range(1, 5):
        finish = asyncio.Event()

        async def body(self, name, next_name=str(number), finish=finish):
            await (asyncio.Future() if name == next_name else finish.wait())
            return name

        async with doomed(store, machines=[Book(body)]) as runtime:
            book = await runtime.get("b")
            await book.cast(Work(str(number), safe=True))
            await book.call(Read())
            finish.set()
            await until(lambda: not sql(store, "SELECT * FROM clickpen_crashes"))
            assert len(await book.call(Read())) == number
            assert (await runtime.store.run("b")).status == "running"
