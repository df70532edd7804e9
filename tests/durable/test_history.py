import asyncio

import pytest

from clickpen import Decision, Runtime
from clickpen.store import Store
from tests.durable.machines import Add, Alarm, Book, Read, Work, status_is, until
from tests.stores import TABLES, everything, sql

DAY = 86_400


async def test_each_step_has_its_event_its_transitions_and_its_time(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book(), id="b")
        await book.cast(Alarm("ring", 100))
        await book.cast("close")
        await asyncio.sleep(200)
        steps = await runtime.store.history("b")
        assert await runtime.store.history("b", 2, 3) == steps[1:3]
    assert [(s.number, round(s.time, -1), s.event, s.transitions) for s in steps] == [
        (1, 0, "Begin", ("Book: init -> open",)),
        (2, 0, "Cast", ("Book.open: Cast(Alarm)",)),
        (3, 0, "Cast", ("Book.open: Cast('close') -> closed",)),
        (4, 100, "Expired", ("Book.closed: Timeout(ring)",)),
    ]
    assert steps[1].content == {"@Cast": {"message": {"Alarm": {"name": "ring", "after": 100}}}}


async def test_the_snapshot_at_any_step(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book(), id="b")
        for n in range(3):
            await book.call(Add(n))
        found = [await runtime.store.snapshot("b", Book(), step) for step in (1, 3, None)]
        with pytest.raises(LookupError, match="no step 9: it has 1 to 4"):
            await runtime.store.snapshot("b", Book(), 9)
    assert [each.data.items for each in found] == [(), (0, 1), (0, 1, 2)]


async def test_a_fork_goes_its_own_way_with_new_keys(store):
    keys = []

    async def body(self, name):
        keys.append(self.idempotency_key)
        return name

    machine = Book(body)
    async with Runtime(store=store, machines=[machine]) as runtime:
        book = await runtime.spawn(machine, "a", id="b", name="book")
        await book.cast(Work("read", safe=True))
        await asyncio.sleep(10)
        await book.call(Add("only here"))
        assert await runtime.store.fork("b", 2, id="copy") == "copy"
        copy = await runtime.get("copy")
        await status_is(runtime, "copy", "idle")
        await copy.call(Add("only there"))
        assert await copy.call(Read()) == ("a", "read", "only there")
        assert await book.call(Read()) == ("a", "read", "only here")
        assert (await runtime.whereis("book")).id == "b"
        with pytest.raises(ValueError, match="a run 'copy' already"):
            await runtime.store.fork("b", id="copy")
    assert keys == ["b~1", "copy~1"]


async def test_a_fork_waits_for_an_approval_of_its_own(store):
    async with Runtime(store=store, machines=[Book()]) as runtime:
        book = await runtime.spawn(Book(), id="b")
        await book.cast("ask")
        await status_is(runtime, "b", "waiting")
        copy = await runtime.get(await runtime.store.fork("b", id="copy"))
        await status_is(runtime, "copy", "waiting")
        await copy.deny(by="ann")
        assert await until(lambda: copy.call(Read())) == (Decision(False, by="ann", id="copy~1"),)
        assert len(await book.approvals()) == 1


async def test_runs_are_listed_by_status_and_state(store):
    async with Runtime(store=store) as runtime:
        for id, message in (("a", "close"), ("b", "ask"), ("c", "end"), ("d", Add("poison"))):
            await (await runtime.spawn(Book(), id=id)).cast(message)
            await asyncio.sleep(1)

    async with Store(store) as runs:

        async def ids(**filters):
            return "".join(each.id for each in await runs.runs(**filters))

        assert [each.status for each in await runs.runs()] == ["failed", "done", "waiting", "idle"]
        assert await ids(status="waiting") == "b"
        assert await ids(state="open") == "dcb"
        assert await ids(state="open' OR '1' = '1") == ""
        assert await ids(machine="Book", limit=2, offset=1) == "cb"


async def test_prune_deletes_only_runs_that_ended_long_enough_ago(store):
    async with Runtime(store=store) as runtime:
        books = [await runtime.spawn(Book(), id=id) for id in ("old", "new", "live")]
        for book in books[:2]:
            await book.cast("end")
            await asyncio.sleep(2 * DAY)
        assert await runtime.store.prune(3 * DAY) == 1
        assert {each.id for each in await runtime.store.runs()} == {"new", "live"}
        assert await books[2].call(Add(1)) == 1


async def test_a_long_lived_run_loads_from_few_rows_and_prune_drops_the_others(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book(), "kept", id="b")
        await asyncio.gather(*(book.cast(Alarm("n" * 400, 1e6 + n)) for n in range(400)))
        await asyncio.sleep(DAY)
        await runtime.store.prune(60)
        assert 0 < len(await runtime.store.history("b")) < 150
        assert await book.call(Read()) == ("kept",)
        with pytest.raises(LookupError, match="no step 1"):
            await runtime.store.fork("b", 1)


async def test_delete_removes_all_rows_of_that_run_and_no_others(store):
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(Book(), id="other", name="other")).call(Add(1), id="m")
    before = everything(store)
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(Book(), id="b", name="b")).call(Add(1), id="m")
        await runtime.store.delete("b")
        with pytest.raises(LookupError, match="no run 'b'"):
            await runtime.store.delete("b")
    assert everything(store) == before
    assert all(sql(store, f"SELECT 1 FROM {table}") for table in TABLES[:4])
