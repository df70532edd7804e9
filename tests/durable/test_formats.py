"""Every format that was ever released opens, and each of its runs goes on."""

import asyncio
import json
import time
from pathlib import Path

import pytest

from clickpen import Runtime
from clickpen.flows import GetChain
from clickpen.stateless import Command, Resume
from clickpen.store import Store, upgrade
from clickpen.store.database import VERSION
from tests.durable.formats.write import Light, machines
from tests.durable.machines import Add, Book, Read
from tests.flows.shop import Shop, texts
from tests.stores import connect, everything, sql


@pytest.mark.parametrize("version", range(1, VERSION + 1))
async def test_a_stored_sample_goes_on(store, version):
    with connect(store) as db:
        script = (Path(__file__).parent / f"formats/{version}.sql").read_text("utf-8")
        getattr(db, "executescript", db.execute)(script)
    await asyncio.sleep(100)
    shop = Shop()
    async with Runtime(store=store, machines=machines(0, shop)) as runtime:
        ids = [info.id for info in await runtime.store.runs()]
        assert len(ids) == 10
        assert all([await runtime.store.history(id) for id in ids])
        await asyncio.sleep(1000)
        ref = {id: await runtime.get(id) for id in ids}

        assert await ref["open"].call(Add("x"), id="m1") == 2
        first, second, *rest = await ref["open"].call(Read())
        assert (first, second) == ({"$": b"\0" * 100, 1: {2.5, None}}, "x" * 200)
        assert set(rest) == {"OutcomeUnknown", "postponed", "safe", ("ring", 1000)}
        assert await ref["done"].result() == (1,)
        assert await (await runtime.retry("failed")).call(Read()) == (0,)

        await ref["desk"].approve()
        await asyncio.sleep(1)
        chain = await ref["desk"].call(GetChain())
        asked, refunded = ["child refund 500"], ["refunded 500"]
        assert texts(chain) == ["hello"] * 2 + asked + refunded * 2 + ["bye"] * 2
        assert shop.started == ["refund 500"]
        assert (await ref["essay"].result()).output == "Write"
        assert (await ref["plan"].result()).output == "merged"

        await runtime.retry("tree")
        await asyncio.sleep(1)
        assert await (await runtime.whereis("leaf")).call(Read()) == (0,)
        await (await runtime.whereis("named")).stop()
        await asyncio.sleep(1)
        watcher = await runtime.store.snapshot("watcher", machines(0, shop)["watcher"])
        assert (watcher.data, ref["switch"].state) == ("named", Light.ON)
        await ref["server"].call(Resume())
        assert (await ref["server"].call(Command([]))).state["total"] == 7


async def test_a_run_without_rules_has_only_the_fields_that_format_1_had(tmp_path):
    """A worker of that release refuses any other, and may be up during a deploy."""

    def fields(store):
        [(body,), *_] = sql(store, "SELECT body FROM clickpen_steps WHERE whole = 1")
        return list(json.loads(body)["all"]["runs"][""]["@Snapshot"])

    old, new = str(tmp_path / "old.db"), str(tmp_path / "new.db")
    with connect(old) as db:
        db.executescript((Path(__file__).parent / "formats/1.sql").read_text("utf-8"))
    async with Runtime(store=new) as runtime:
        await runtime.spawn(Book())
    assert fields(new) == fields(old)


async def test_an_upgrade_that_is_cut_short_goes_on_at_the_next_start(store, monkeypatch):
    with connect(store) as db:
        script = (Path(__file__).parent / "formats/1.sql").read_text("utf-8")
        getattr(db, "executescript", db.execute)(script)
    before, add, added = everything(store), upgrade._add, []

    def add_three(db, names):
        add(db, names)
        if len(added) == 3:
            raise RuntimeError("killed")
        added.extend(names)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        patch.setattr(upgrade, "_add", add_three)
        await Store(store, create=True).__aenter__()
    async with Store(store) as runs:  # A reader adds nothing, and needs nothing added.
        assert len(await runs.runs()) == 10
        assert (await runs._db_thread.read(upgrade._missing))[0] == list(upgrade._ADDITIONS)[3:]
    async with Store(store, create=True) as runs:
        assert (await runs._db_thread.read(upgrade._missing))[0] == []
    assert everything(store) == before
    assert sql(store, "SELECT version FROM clickpen_format") == [(1,)]


async def test_leases_are_extended_by_the_time_that_an_index_takes(store, monkeypatch):
    class Slow(str):
        def format(self, **names):
            time.sleep(0.2)
            return str(self)

    async with Store(store, create=True):
        sql(store, "INSERT INTO clickpen_workers VALUES ('old', 100)")
    slow = Slow("CREATE INDEX clickpen_slow ON clickpen_runs (step)")
    monkeypatch.setitem(upgrade._ADDITIONS, "clickpen_slow", slow)
    async with Store(store, create=True):
        [(lease,)] = sql(store, "SELECT lease FROM clickpen_workers")
    assert 100.19 < lease < 160
