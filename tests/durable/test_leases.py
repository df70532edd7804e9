"""A live worker keeps its lease whatever else it does, and one whose loop is blocked does not."""

import asyncio
import threading
import time

import pytest

from clickpen import Runtime
from tests.durable.machines import Book, Read, Work, until

pytestmark = pytest.mark.real_time

LEASE = 0.6


@pytest.mark.parametrize("work", ["one long read", "one long write", "writes without a gap"])
async def test_other_work_in_the_process_costs_no_lease(store, work):
    finish = asyncio.Event()

    async def body(self, name):
        await finish.wait()
        return name

    async with (
        Runtime(store=store, lease=LEASE) as runtime,
        Runtime(store=store, machines=[Book()], lease=LEASE),
    ):
        book, jobs = await runtime.spawn(Book(body)), runtime.store._db_thread
        await book.cast(Work("charge"))
        await book.call(Read())
        if work == "one long read":
            await jobs.read(lambda db: time.sleep(3 * LEASE))
        elif work == "one long write":
            await jobs.write("", lambda db: time.sleep(3 * LEASE))
        else:
            await asyncio.gather(*(jobs.write("", lambda db: time.sleep(0.06)) for _ in range(30)))
        finish.set()
        assert await until(lambda: book.call(Read())) == ("charge",)


async def test_a_blocked_loop_gives_its_runs_up_and_says_where_it_is(store, monkeypatch, caplog):
    monkeypatch.setattr("clickpen.runtime.lease.MAX_BLOCKED", 0.5)
    blocked, unblock = threading.Event(), threading.Event()

    async def fetch_without_a_timeout(self, name):
        blocked.set()
        unblock.wait(20)
        return name

    async def stuck_worker():
        async with Runtime(store=store, lease=LEASE) as runtime:
            await runtime.spawn(Book(), "intact", id="innocent")
            book = await runtime.spawn(Book(fetch_without_a_timeout))
            await book.cast(Work("fetch"))
            return await until(lambda: book.call(Read()), within=30)

    stuck = asyncio.create_task(asyncio.to_thread(asyncio.run, stuck_worker()))
    await until(blocked.is_set)
    async with Runtime(store=store, machines=[Book()], lease=LEASE) as runtime:
        try:
            assert await (await runtime.get("innocent")).call(Read(), timeout=10) == ("intact",)
        finally:
            unblock.set()
        assert await stuck == ("OutcomeUnknown",)
    assert "blocked for 0.5 s, so this worker gives its runs up" in caplog.text
    assert "in fetch_without_a_timeout" in caplog.text
