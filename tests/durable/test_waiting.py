"""Whoever waits for a stored run gets the right answer, and costs the others little."""

import asyncio

import pytest

from clickpen import Runtime, approval, keep, run
from clickpen.runtime import Overloaded
from clickpen.store import Store
from tests.durable.machines import Add, Book, Read, Work, until
from tests.machines import Probe
from tests.stores import sql

pytestmark = pytest.mark.real_time


async def test_a_decision_that_ends_the_run_is_no_error(store):
    asker = Probe(lambda self, _, done, __: self.stop(done.value.by), lambda _: [approval("pay")])
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(asker)
        await ref.approve(by="ann")
        assert await ref.result() == "ann"


async def test_an_approver_hears_of_an_approval_that_a_whole_step_has_followed(store):
    def on(self, state, event, data):
        match getattr(event, "message", None):
            case None:
                return self.stop("approved")
            case "ask":
                return keep(approval("pay"))
        return keep()

    async with Runtime(store=store) as owner:
        ref = await owner.spawn(Probe(on), id="p")
        follower = asyncio.create_task(
            run(Probe(on), None, store=store, id="p", approve=lambda _: True)
        )
        await asyncio.sleep(0.3)
        await asyncio.gather(*map(ref.cast, ["ask", *(f"{n:5000}" for n in range(20))]))
        assert await asyncio.wait_for(follower, 5) == "approved"
    assert len(sql(store, "SELECT 1 FROM clickpen_steps WHERE whole = 1")) > 1


@pytest.mark.parametrize("how", ["call", "cast"])
async def test_a_run_with_too_much_postponed_takes_what_it_need_not_postpone(
    store, how, monkeypatch
):
    monkeypatch.setattr("clickpen.store.inbox.MAX_POSTPONED", 3)
    monkeypatch.setattr("clickpen.core.routing.MAX_POSTPONED", 3)
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book())
        await book.cast("close")
        await book.call(Read())
        for n in range(3):
            await book.cast(Add(n))
        assert await book.call(Read()) == ()
        with pytest.raises(Overloaded, match="postponed 3 events"):
            await getattr(book, how)(Add(3), id="m")
        await book.cast("open", id="o")
        for _ in range(2):
            await book.cast("open", id="o")
            await getattr(book, how)(Add(3), id="m")
        assert await book.call(Read()) == (0, 1, 2, 3)


async def test_prune_counts_the_age_of_a_calls_id_from_its_reply(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book())
        await book.cast("close")
        call = asyncio.create_task(book.call(Add("a"), id="m"))
        await until(lambda: sql(store, "SELECT 1 FROM clickpen_runs WHERE aside = 1"))
        sql(store, "UPDATE clickpen_messages SET time = time - 7200")
        await book.cast("open")
        assert await call == 1
    sql(store, "UPDATE clickpen_runs SET started = started - 7200")
    async with Runtime(store=store) as runtime:
        await runtime.store.prune(3600)
        assert await (await runtime.get(book.id, Book())).call(Add("a"), id="m") == 1


async def test_a_caller_whose_reply_was_pruned_before_it_was_read_is_told(store, monkeypatch):
    async with Runtime(store=store) as owner, Runtime(store=store) as other, Store(store) as runs:
        book = await owner.spawn(Book(), id="b")
        await book.cast("close")
        call = asyncio.create_task((await other.get("b", Book())).call(Add("a")))
        await until(lambda: sql(store, "SELECT 1 FROM clickpen_runs WHERE aside = 1"))
        worker = other._durable.worker
        monkeypatch.setattr(worker, "poll_now", lambda: None)
        await until(lambda: not worker._polling)
        await book.cast("open")
        await book.call(Read())
        await runs.prune(0)
        monkeypatch.undo()
        with pytest.raises(LookupError, match="its reply was pruned"):
            await asyncio.wait_for(call, 3)


async def test_a_poll_takes_few_queries_however_many_callers_wait(store, monkeypatch):
    async with Runtime(store=store) as runtime:
        books = await asyncio.gather(*(runtime.spawn(Book()) for _ in range(100)))
        await asyncio.gather(*(book.cast("close") for book in books))
        calls = asyncio.gather(*(book.call(Add(1)) for book in books))
        await until(lambda: sql(store, "SELECT sum(aside) FROM clickpen_runs") == [(100,)])
        db, queries = runtime.store._db_thread.db, []
        queue = db.queue
        monkeypatch.setattr(db, "queue", lambda q, *values: queries.append(q) or queue(q, *values))
        await until(lambda: sum("min(due)" in each for each in queries) >= 3)
        assert 0 < sum("reply" in each for each in queries) < 20
        await asyncio.gather(*(book.cast("open") for book in books))
        assert await calls == [1] * 100


async def test_a_message_that_has_been_taken_leaves_nothing_due(store):
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(Book())).call(Add(1))
        assert sql(store, "SELECT due FROM clickpen_runs") == [(None,)]


async def test_stop_waits_for_the_tasks_of_that_run_and_no_other(store):
    cleaned = []

    async def body(self, name):
        try:
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.1)
            cleaned.append(name)

    async with Runtime(store=store) as runtime:
        books = {id: await runtime.spawn(Book(body), id=id) for id in "ab"}
        for id, book in books.items():
            await book.cast(Work(id, safe=True))
            await book.call(Read())
        await books["a"].stop()
        assert cleaned == ["a"]
