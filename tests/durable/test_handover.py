"""Runs on their way into a runtime and out of it."""

import asyncio
import contextlib
import threading

import pytest

from clickpen import NotRunning, Runtime, goto, task
from clickpen.store import Store
from clickpen.supervision import Supervisor
from tests.durable.machines import Add, Alarm, Book, Notes, Read, Work, status_is, until
from tests.stores import sql

pytestmark = pytest.mark.real_time


class Eager(Book):
    """Its first step starts work that is not safe to repeat."""

    def init(self, input):
        return goto(self.open, task(self.work, "charge"), data=Notes())


@contextlib.asynccontextmanager
async def slow_commit(runtime, monkeypatch):
    """Gives an event that is set when a new run is about to be committed. That then waits."""
    db, loop = runtime.store._db_thread.db, asyncio.get_running_loop()
    commit, reached, go = db.commit, asyncio.Event(), threading.Event()

    def slow():
        if db.row("SELECT 1 FROM clickpen_runs"):
            loop.call_soon_threadsafe(reached.set)
            go.wait(5)
        commit()

    monkeypatch.setattr(db, "commit", slow)
    try:
        yield reached
    finally:
        loop.call_later(0.05, go.set)


async def test_a_spawn_that_is_cancelled_as_it_commits_still_does_its_work(store, monkeypatch):
    async with Runtime(store=store) as runtime:
        async with slow_commit(runtime, monkeypatch) as reached:
            spawning = asyncio.create_task(runtime.spawn(Eager(), id="b"))
            await reached.wait()
            spawning.cancel()
        await status_is(runtime, "b", "idle")
        assert await (await runtime.get("b")).call(Read()) == ("charge",)


async def test_a_spawn_that_commits_as_the_runtime_is_left_still_does_its_work(store, monkeypatch):
    async with Runtime(store=store) as runtime, slow_commit(runtime, monkeypatch) as reached:
        spawning = asyncio.create_task(runtime.spawn(Eager(), id="b"))
        await reached.wait()
    await spawning
    async with Runtime(store=store) as runtime:
        assert await (await runtime.get("b", Eager())).call(Read()) == ("charge",)


async def test_one_slow_task_holds_up_the_handover_of_no_other_run(store):
    finish = asyncio.Event()

    async def body(self, name):
        await finish.wait()
        return name

    async with Runtime(store=store, machines=[Book()]) as heir:
        first = await Runtime(store=store).__aenter__()
        slow, idle, safe = [await first.spawn(Book(body), id=id) for id in "abc"]
        await slow.cast(Work("charge"))
        await safe.cast(Work("think", safe=True))
        await slow.call(Read()), await safe.call(Read())
        waiting = asyncio.create_task(idle.result())
        await asyncio.sleep(0)
        leaving = asyncio.create_task(first.__aexit__())
        try:
            with pytest.raises(NotRunning, match="has closed"):
                await asyncio.wait_for(waiting, 3)
            assert await (await heir.get("b")).call(Add(1), timeout=3) == 1
            await status_is(heir, "c", "idle")
            assert not leaving.done()
        finally:
            finish.set()
            await leaving
        assert await (await heir.get("a")).call(Read()) == ("charge",)


async def test_a_run_that_is_claimed_as_the_runtime_is_left_needs_no_lease_to_end(store):
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Book(), id="b")
    async with Runtime(store=store) as runtime:
        busy, go = threading.Event(), threading.Event()
        runtime.store._db_thread.write("", lambda db: (busy.set(), go.wait(5)))
        await until(busy.is_set)
        runtime._durable.worker.claim("b", Book())
        asyncio.get_running_loop().call_later(0.05, go.set)
    assert sql(store, "SELECT owner FROM clickpen_runs") == [(None,)]


async def test_a_run_that_two_runtimes_were_given_goes_on_in_whichever_is_left(store):
    async with Runtime(store=store, lease=0.4) as staying:
        async with Runtime(store=store) as leaving:
            book = await leaving.spawn(Book(), id="b")
            theirs = await staying.get("b", Book())
            await theirs.cast(Alarm("ring", 0.5))
            await book.call(Read())

        async def rung():
            return (await staying.store.history("b"))[-1].event == "Expired"

        await until(rung, within=5)


async def test_a_runtime_forgets_the_machines_of_runs_that_ended_elsewhere(store):
    async with Runtime(store=store, lease=0.4) as web, Runtime(store=store) as worker:
        for id in "ab":
            await worker.spawn(Book(), id=id)
            await web.get(id, Book())
        await (await worker.get("a")).stop()
        await worker.store.delete("b")
        await until(lambda: not web._durable.worker.catalog._attached, within=5)


async def test_a_parked_run_is_unloaded_for_good(store, monkeypatch):
    monkeypatch.setattr("clickpen.runtime.worker.LINGER", 0.05)

    async def body(self, name):
        raise ConnectionError("it is down")

    async with Runtime(store=store) as runtime:
        await runtime.spawn(Supervisor({"book": Book(body)}), id="s")
        await (await runtime.whereis("book")).cast(Work("charge"))
        await status_is(runtime, "s", "parked")
        await until(lambda: sql(store, "SELECT owner, due FROM clickpen_runs") == [(None, None)], 3)


@pytest.mark.parametrize("loaded", [True, False])
async def test_an_id_is_used_again_straight_after_a_delete(store, loaded, monkeypatch):
    monkeypatch.setattr("clickpen.runtime.worker.LINGER", 0.05)
    cancelled = asyncio.Event()

    async def body(self, name):
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async with Runtime(store=store, lease=60) as runtime, Store(store) as runs:
        old = await runtime.spawn(Book(body), id="b")
        if loaded:
            await old.cast(Work("think", safe=True))
            await old.call(Read())
        else:
            await until(lambda: sql(store, "SELECT owner FROM clickpen_runs") == [(None,)])
        await runs.delete("b")
        new = await runtime.spawn(Book(body), id="b")
        await new.cast(Work("think", safe=True))
        with pytest.raises(NotRunning, match="deleted"):
            await asyncio.wait_for(old.result(), 3)
        assert cancelled.is_set() == loaded


async def test_a_retry_repeats_a_task_whose_failure_was_handed_over(store):
    failing, finish = {"think"}, asyncio.Event()

    async def body(self, name):
        if name in failing:
            await finish.wait()
            raise ConnectionError("it is down")
        return name

    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book(body), id="b")
        await book.cast(Work("think", safe=True))
        await book.call(Read())
        process = runtime._durable.worker.loaded("b")
        process._paused = True  # as it is from the moment of leaving
        finish.set()
        await until(lambda: process.mailbox)
    failing.clear()
    async with Runtime(store=store, machines=[Book(body)]) as runtime:
        await status_is(runtime, "b", "failed")
        book = await runtime.retry("b")
        assert await until(lambda: book.call(Read())) == ("think",)


async def test_two_retries_at_once_are_one(store):
    poison = {"a"}
    machine = Book(poison=poison.__contains__)
    async with Runtime(store=store, machines=[machine]) as runtime:
        await (await runtime.spawn(machine, id="b")).cast(Add("a"))
        await status_is(runtime, "b", "failed")
        poison.clear()
        db_thread, second_may_write = runtime.store._db_thread, asyncio.Event()
        write, writers = db_thread.write, []

        def one_is_late(about, work, *args):
            async def late():
                await second_may_write.wait()
                return await write(about, work, *args)

            writers.append(work.__name__)
            second = work.__name__ == "reopen" and writers.count("reopen") == 2
            return late() if second else write(about, work, *args)

        db_thread.write = one_is_late
        retries = [asyncio.create_task(runtime.retry("b")) for _ in range(2)]
        first = await retries[0]
        second_may_write.set()
        await (await retries[1]).cast("end")
        assert await first.result() == ("a",)
