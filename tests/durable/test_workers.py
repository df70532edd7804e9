"""Several runtimes on one store. They share a loop here, and are processes in test_kills.py."""

import asyncio
import threading

import pytest

from clickpen import Approval, Decision, Done, NotRunning, Runtime, run
from clickpen.runtime import Emitted, Overloaded
from clickpen.store import Store
from tests.durable.machines import Add, Book, Read, Work, doomed, status_is, until
from tests.stores import sql

pytestmark = pytest.mark.real_time


async def test_a_second_runtime_follows_a_live_run_to_its_result(store):
    async with Runtime(store=store) as first, Runtime(store=store) as second:
        ours = await first.spawn(Book(), id="b")
        theirs = await second.spawn(Book(), id="b")
        stream = theirs.stream()
        assert await theirs.call(Add("a")) == 1
        await ours.cast(Add("b"))
        assert not second._backend.host.processes
        await theirs.cast("end")
        seen = [update async for update in stream]
        assert await theirs.result() == await ours.result() == ("a", "b")
    assert [each for each in seen if isinstance(each, Emitted | Done)] == [
        Emitted("a"),
        Emitted("b"),
        Done(("a", "b")),
    ]
    assert str(seen[0]) == "Book.open: Call(Add)"


async def test_a_follower_gets_the_error_that_the_run_failed_with(store):
    async with Runtime(store=store) as first, Runtime(store=store) as second:
        await first.spawn(Book(), id="b")
        theirs = await second.get("b", Book())
        with pytest.raises(NotRunning, match="that is poison"):
            await theirs.call(Add("poison"))
        with pytest.raises(Exception, match=r"Book\.open crashed on Call\(Add\)"):
            await theirs.result()


async def test_p8_messages_from_two_runtimes_are_each_handled_once_and_in_order(store):
    async def send(ref, who):
        return [await ref.call(Add((who, n))) for n in range(10)]

    async with Runtime(store=store) as first, Runtime(store=store) as second:
        refs = [await runtime.spawn(Book(), id="b") for runtime in (first, second)]
        places = await asyncio.gather(*map(send, refs, "AB"))
        items = await refs[0].call(Read())
    assert sorted(places[0] + places[1]) == list(range(1, 21))
    assert [[n for who, n in items if who == each] for each in "AB"] == [list(range(10))] * 2


async def test_p9_ten_runtimes_write_first_to_one_run_in_an_empty_database(store):
    async def write(n):
        async with Runtime(store=store) as runtime:
            await (await runtime.get_or_spawn("chat", Book())).cast(Add(n))

    await asyncio.gather(*map(write, range(10)))
    async with Runtime(store=store, machines=[Book()]) as runtime:
        assert sorted(await (await runtime.whereis("chat")).call(Read())) == list(range(10))
        assert len(await runtime.store.runs()) == 1


async def test_p10_a_live_owner_keeps_its_run_however_long_the_work_takes(store):
    started = []

    async def body(self, name):
        started.append(name)
        await asyncio.sleep(2)
        return name

    options = {"store": store, "machines": [Book(body)], "lease": 0.5}
    async with Runtime(**options) as first, Runtime(**options):
        book = await first.spawn(options["machines"][0])
        await book.cast(Work("charge"))
        assert await until(lambda: book.call(Read())) == ("charge",)
    assert started == ["charge"]


async def test_p10_an_owner_that_was_taken_for_dead_cannot_commit(store, caplog):
    finish = asyncio.Event()

    async def body(self, name):
        await finish.wait()
        return "too late"

    async with Runtime(store=store, lease=0.2) as slow:
        book = await slow.spawn(Book(body), id="b")
        await book.cast(Work("charge"))
        await book.call(Read())
        slow._durable.worker._heartbeat.stop()
        async with Runtime(store=store, machines=[Book()], lease=0.2) as heir:
            await status_is(heir, "b", "idle")
            finish.set()
            await until(lambda: not slow._backend.host.processes)
            assert await (await heir.get("b")).call(Read()) == ("OutcomeUnknown",)
    assert "was taken over" in caplog.text


async def test_a_caller_has_its_reply_from_whoever_takes_the_run_over(store):
    async with Runtime(store=store, lease=0.2) as heir:
        async with doomed(store) as first:
            await (await first.spawn(Book(), id="b")).cast("close")
            book = await heir.get("b", Book())
            call = asyncio.create_task(book.call(Add("a")))
            await until(lambda: sql(store, "SELECT 1 FROM clickpen_runs WHERE aside = 1"))
        await book.cast("open")
        assert await call == 1


async def test_a_decision_comes_from_a_process_without_the_machine_and_counts_once(store):
    async with Runtime(store=store) as runtime, Store(store) as runs:
        book = await runtime.spawn(Book(), id="b")
        await book.cast("ask")
        await status_is(runtime, "b", "waiting")
        (waiting,) = (await runs.run("b")).approvals
        assert isinstance(waiting, Approval)
        decisions = [runs.decide("b", Decision(True, by=who, why="ok")) for who in ("ann", "bob")]
        first, second = await asyncio.gather(*decisions, return_exceptions=True)
        assert (first, type(second)) == (waiting, LookupError)
        assert await until(lambda: book.call(Read())) == (
            Decision(True, by="ann", why="ok", id=waiting.id),
        )


async def test_run_puts_an_approval_from_before_the_restart_to_its_approver(store):
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(Book(), id="b")).cast("ask")

    def absent(approval):
        raise ConnectionError("nobody is there")

    with pytest.raises(ConnectionError):
        await run(Book(), None, store=store, id="b", approve=absent)
    async with Store(store) as runs:
        assert (await runs.run("b")).status == "waiting"


async def test_a_deleted_run_stops_and_frees_its_id_and_name(store):
    cancelled = asyncio.Event()

    async def body(self, name):
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    async with Runtime(store=store, lease=0.4) as runtime, Store(store) as runs:
        book = await runtime.spawn(Book(body), id="b", name="book")
        await book.cast(Work("charge"))
        await book.call(Read(), id="m")
        await runs.delete("b")
        await asyncio.wait_for(cancelled.wait(), 5)
        with pytest.raises(NotRunning, match="deleted"):
            await book.result()
        assert await (await runtime.spawn(Book(), id="b", name="book")).call(Read()) == ()
        with pytest.raises(NotRunning, match="deleted"):
            await book.cast(Add("for the old one"), id="m")


async def test_an_inbox_has_a_bound(store, monkeypatch):
    monkeypatch.setattr("clickpen.store.inbox.MAX_POSTPONED", 3)
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Book(), id="b")
    async with Store(store) as runs:
        for _ in range(3):
            await runs.send("b", "hello")
        with pytest.raises(Overloaded, match="3 messages wait for the run 'b'"):
            await runs.send("b", "hello")


async def test_steps_of_many_runs_share_commits(store, monkeypatch):
    async with Runtime(store=store) as runtime:
        db, commits, synced = runtime.store._db_thread.db, [], threading.Event()
        commit = db.commit
        monkeypatch.setattr(db, "commit", lambda: commits.append(commit()))
        slow = runtime.store._db_thread.write("", lambda db: synced.wait())
        starting = asyncio.gather(*(runtime.spawn(Book()) for _ in range(200)))
        await asyncio.sleep(0)
        synced.set()
        await asyncio.gather(slow, starting)
        assert len(commits) < 50


async def test_only_so_many_idle_runs_stay_loaded(store, monkeypatch):
    monkeypatch.setattr("clickpen.runtime.worker.MAX_IDLE", 5)
    async with Runtime(store=store) as runtime:
        books = [await runtime.spawn(Book(), n) for n in range(20)]
        await until(lambda: len(runtime._backend.host.processes) == 5)
        assert [await book.call(Read()) for book in books] == [(n,) for n in range(20)]


async def test_calls_without_an_id_leave_nothing_in_the_inbox(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book())
        await book.cast(Add(1))
        await book.call(Read())
    assert sql(store, "SELECT * FROM clickpen_messages") == []


async def test_a_plain_thread_can_call(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book())
        assert await asyncio.to_thread(book.call_sync, Add("a")) == 1
    with pytest.raises(NotRunning, match="closed"):
        await asyncio.to_thread(book.call_sync, Read())
