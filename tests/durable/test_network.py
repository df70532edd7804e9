"""PostgreSQL at a distance: slow, silent, or behind a pooler."""

import asyncio

import pytest

from benchmarks.proxy import delayed
from clickpen import Runtime
from clickpen.core.errors import NameTaken
from clickpen.store import Store, StoreError
from tests.durable.machines import Add, Book, Read, Work
from tests.stores import behind_pgbouncer, sql

pytestmark = pytest.mark.real_time


async def test_many_runs_share_their_round_trips(postgres):
    with delayed(postgres.new_store(), 0.005) as proxy:
        async with Runtime(store=proxy.url) as runtime:

            async def one():
                book = await runtime.spawn(Book())
                await book.call(Add(1))
                await book.cast("end")
                return await book.result()

            before = proxy.round_trips
            assert await asyncio.gather(*(one() for _ in range(200))) == [(1,)] * 200
            assert proxy.round_trips - before < 400


async def test_a_backlog_is_written_in_few_round_trips(postgres):
    store = postgres.new_store()
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Book(), id="b")
    async with Store(store) as runs:
        await asyncio.gather(*(runs.send("b", "hello") for _ in range(500)))
    with delayed(store, 0.005) as proxy:
        async with Runtime(store=proxy.url) as runtime:
            assert await (await runtime.get("b", Book())).call(Read()) == ()
        assert proxy.round_trips < 250


async def test_a_job_that_fails_harms_none_that_share_its_round_trip(store):
    async with Runtime(store=store) as runtime:

        def broken(db):
            db.queue("INSERT INTO clickpen_workers VALUES ('w', NULL)")
            yield

        starts = [runtime.spawn(Book(), id=f"r{n:02}", name=f"n{n % 20}") for n in range(30)]
        starts = list(map(asyncio.ensure_future, starts))
        await asyncio.sleep(0)
        job = runtime.store._db_thread.write("r10x", broken)
        error, *results = await asyncio.gather(job, *starts, return_exceptions=True)
    assert isinstance(error, StoreError)
    assert [isinstance(each, NameTaken) for each in results] == [False] * 20 + [True] * 10
    assert sql(store, "SELECT count(*), sum(step) FROM clickpen_runs") == [(20, 20)]


async def test_a_silent_connection_is_named_and_replaced(postgres, monkeypatch):
    with delayed(postgres.new_store(), 0) as proxy:
        async with Runtime(store=proxy.url) as runtime:
            await runtime.spawn(Book(), id="b")
        async with Store(proxy.url) as runs:
            monkeypatch.setattr("clickpen.store.database.DB_TIMEOUT", 0.5)
            proxy.silent_up_to = proxy.connections
            with pytest.raises(StoreError, match=r"127\.0\.0\.1.* did not answer within 0\.5 s"):
                await runs.run("b")
            monkeypatch.undo()
            assert (await runs.run("b")).status == "idle"


async def test_a_worker_whose_connections_go_silent_keeps_its_runs(postgres, monkeypatch):
    store, finish = postgres.new_store(), asyncio.Event()

    async def body(self, name):
        await finish.wait()
        return name

    with delayed(store, 0) as proxy:
        async with Runtime(store=proxy.url) as runtime, Runtime(store=store, machines=[Book()]):
            book = await runtime.spawn(Book(body))
            await book.cast(Work("charge"))
            await book.call(Read())
            while proxy.connections < 2:  # the lease's own
                await asyncio.sleep(0.05)
            monkeypatch.setattr("clickpen.store.database.DB_TIMEOUT", 5)
            proxy.silent_up_to = proxy.connections
            await asyncio.sleep(5.5)
            finish.set()
            await asyncio.sleep(0.1)
            assert await book.call(Read()) == ("charge",)


async def test_it_works_behind_a_transaction_pooler(postgres, caplog):
    with behind_pgbouncer(postgres) as store:
        for _ in range(2):
            async with Runtime(store=store) as a, Runtime(store=store) as b:
                books = [await each.spawn(Book()) for each in (a, b) * 6]
                for count in 1, 2:
                    calls = [book.call(Add(f"{count}" * 50_000)) for book in books]
                    assert await asyncio.gather(*calls) == [count] * 12
    assert not caplog.records
