"""Code that has changed since a run was stored, and a store from newer code."""

import asyncio
import re
from dataclasses import dataclass, make_dataclass

import pytest

from clickpen import Call, Cast, Machine, Runtime, goto, keep, reply, state, timeout
from clickpen.store import Store, StoreError, Unreadable
from tests.durable.machines import Read
from tests.stores import everything, sql


@dataclass(frozen=True)
class Order:
    dollars: int


@dataclass(frozen=True)
class Priced:
    cents: int


@dataclass(frozen=True)
class Discount:
    percent: int


def shop(kind=Order, version=1, state_name="waiting", more=str, **methods):
    """The same machine, as some release of it had it."""

    def handle(self, event, data):
        match event:
            case Call(Read() as asked):
                return keep(reply(asked, data))
            case Cast("ring"):
                return keep(timeout("ring", 100))
        return keep()

    def init(self, input):
        return goto(state_name, data=kind(input))

    handle.__name__ = state_name
    body = {"accepts": Read | str | more, "data_version": version, "init": init}
    base = Machine[int, kind, None]
    return type(Machine)(
        "Shop", (Machine,), body | {state_name: state(handle), "__orig_bases__": (base,)} | methods
    )()


async def stored(store, machine):
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(machine, 5, id="s")).cast("ring")
    return everything(store)


def same_but_for_the_keeper_and_error(store, before):
    after = everything(store)
    for tables in (before, after):
        tables["clickpen_runs"] = [(*row[:9], *row[10:-2]) for row in tables["clickpen_runs"]]
    return after == before


async def test_migrate_turns_old_data_and_states_into_todays(store):
    def migrate(self, version, state, data):
        assert (version, state, data) == (1, "waiting", {"dollars": 5})
        return "pending", Priced(data["dollars"] * 100)

    await stored(store, shop())
    async with Runtime(store=store) as runtime:
        ref = await runtime.get("s", shop(Priced, 2, "pending", migrate=migrate))
        assert (await ref.call(Read()), ref.state) == (Priced(500), "pending")
    async with Runtime(store=store) as runtime:  # and it is stored so
        assert await (await runtime.get("s", shop(Priced, 2, "pending"))).call(Read()) == Priced(
            500
        )


async def test_p14_a_class_that_has_moved_or_has_a_new_default_is_restored(store):
    await stored(store, shop())
    fields = [("dollars", int), ("note", str, "none")]
    moved = make_dataclass("Order", fields, namespace={"__module__": "elsewhere"}, frozen=True)
    async with Runtime(store=store) as runtime:
        assert await (await runtime.get("s", shop(moved))).call(Read()) == moved(5, "none")


def broken(self, version, state, data):
    raise KeyError("euros")


@pytest.mark.parametrize(
    ("machine", "why"),
    [
        (shop(Priced), "a Order is stored, but the machine declares no such class"),
        (
            shop(make_dataclass("Order", [("euros", int)], frozen=True)),
            r"Order\.dollars is stored, but",
        ),
        (shop(state_name="pending"), "'waiting', a state that Shop no longer has"),
        (shop(version=2), "Shop has no migrate"),
        (shop(version=2, migrate=broken), "from version 1 failed: KeyError: 'euros'"),
    ],
)
async def test_p14_a_run_that_no_longer_fits_is_refused_by_name_and_left_whole(
    store, machine, why, caplog
):
    before = await stored(store, shop())
    async with Runtime(store=store, machines=[machine]) as runtime:
        with pytest.raises(Unreadable, match=f"cannot open the run 's': .*{why}"):
            await runtime.get("s")
        await asyncio.sleep(1000)  # its timer comes due
        (info,) = await runtime.store.runs(status="unreadable")
        assert re.search(why, info.error)
    assert caplog.text.count("the run 's' is left as it is") == 1
    assert same_but_for_the_keeper_and_error(store, before)
    async with Runtime(store=store, machines=[shop()]) as runtime:
        await asyncio.sleep(1)
        assert (await runtime.store.history("s"))[-1].event == "Expired"


async def test_an_old_worker_leaves_newer_runs_alone_and_goes_on_with_its_own(store, caplog):
    await stored(store, shop(version=2))
    async with Runtime(store=store, machines=[old := shop()]) as runtime:
        await (await runtime.spawn(old, 1, id="old")).cast("ring")
        await asyncio.sleep(1000)
        assert [(await runtime.store.run(id)).step for id in ("s", "old")] == [2, 3]
        assert "data_version 2" in (await runtime.store.runs(status="unreadable"))[0].error
        with pytest.raises(Unreadable, match="stored with data_version 2, and here is 1"):
            await runtime.get("s")
    assert caplog.text.count("left to newer code") == 1


async def test_an_old_worker_leaves_a_message_of_a_new_type_to_a_new_one(store):
    async with Runtime(store=store, machines=[old := shop()]) as first:
        await first.spawn(old, 1, id="s")
        async with Runtime(store=store) as second:
            ref = await second.get("s", shop(more=Discount))
            await ref.cast(Discount(10))
            first._durable.worker.poll_now()
            await asyncio.sleep(60)
            assert await ref.call(Read()) == Order(1)
            assert "Shop.waiting: Cast(Discount)" in str(await second.store.history("s"))


async def test_an_old_worker_leaves_what_the_store_sends_for_newer_code_too(store):
    await stored(store, shop())
    async with Runtime(store=store, machines=[shop()]) as old:
        await old.store.send("s", Discount(10), machine=shop(more=Discount))
        await asyncio.sleep(60)
    async with Runtime(store=store, machines=[shop(more=Discount)]) as new:
        await (await new.get("s")).call(Read())
        assert "Shop.waiting: Cast(Discount)" in str(await new.store.history("s"))


async def test_an_old_process_is_told_each_time_that_it_cannot_read_a_result(store):
    await stored(store, shop())
    newer = shop(version=2, migrate=lambda self, version, state, data: (state, Order(**data)))
    async with Runtime(store=store) as old:
        ref = await old.get("s", shop())
        await asyncio.sleep(10)  # so that it is let go
        async with Runtime(store=store) as new:
            await (await new.get("s", newer)).stop()
        for _ in range(2):
            with pytest.raises(Unreadable, match="stored with data_version 2"):
                await ref.result()


async def test_a_store_of_a_newer_format_is_refused_and_left_whole(store):
    before = await stored(store, shop())
    sql(store, "UPDATE clickpen_format SET version = 2")
    for opener in (Runtime(store=store), Store(store)):
        with pytest.raises(StoreError, match="has format 2, and this clickpen reads up to 1"):
            await opener.__aenter__()
    assert everything(store) == before


async def test_a_worker_writes_nothing_more_once_newer_code_has_upgraded_the_store(store):
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(shop(), 1)
        sql(store, "UPDATE clickpen_format SET version = 2")
        before = everything(store)
        with pytest.raises(StoreError, match="upgrade clickpen"):
            await ref.cast("ring")
    assert everything(store) == before
