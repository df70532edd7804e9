"""examples/support_desk.py, with a scripted model, a real database and virtual time."""

import asyncio
import runpy
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from clickpen import Runtime, diagram
from clickpen.flows import GetChain
from clickpen.llm import ModelError
from clickpen.testing import ScriptedModel, calls
from tests.flows.shop import results

DAY = 86_400


def echo(chain):
    return chain[-1].text


def refund(order, amount):
    return calls(("refund", {"order": order, "amount": amount}))


@pytest.fixture
def clients():
    return {}


@pytest.fixture
def load(monkeypatch, tmp_path, clients):
    def load(*lines):
        model = ScriptedModel(*lines)
        monkeypatch.setattr("clickpen.flows.wrapper.load_model", lambda name: model)
        names = runpy.run_path(str(Path(__file__).parent.parent / "examples/support_desk.py"))
        clients.update(names["provide"]())
        return names

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SHOP_DB", raising=False)
    return load


def rows(query):
    with closing(sqlite3.connect("shop.db")) as db:
        return db.execute(query).fetchall()


def told():
    return [who for (who,) in rows("SELECT recipient FROM notices ORDER BY rowid")]


async def test_each_message_is_routed_and_a_small_refund_needs_nobody(load, clients):
    look_up = calls(("order_status", {"order": 1043}))
    desk = load("Hi!", refund(1043, 18.5), echo, look_up, echo, refund(1043, 1), echo)["desk"]
    async with Runtime(provide=clients) as runtime:
        ref = await runtime.spawn(desk)
        assert await ref.call("Hello") == "Hi!"
        assert await ref.call("Refund my jug") == "Refunded $18.50 on order 1043."
        assert (await ref.call("Its status?")).endswith("It cost $18.50; $18.50 is refunded.")
        assert "more than the price" in await ref.call("And a dollar more")
    assert rows("SELECT order_id, cents FROM refunds") == [(1043, 1850)]
    assert "(Notify)" in diagram(desk)


async def test_large_refund_gets_a_reminder_after_a_day_and_is_escalated_after_three(load, clients):
    desk = load(refund(1042, 249), echo)["desk"]
    async with Runtime(provide=clients) as runtime:
        ref = await runtime.spawn(desk, id="ada")
        answer = asyncio.create_task(ref.call("I want my money back for 1042"))
        seen = []
        for seconds in (DAY - 1, 2, 2 * DAY - 2, 2, DAY):
            await asyncio.sleep(seconds)
            seen.append(told())
        reminded = ["manager", "manager"]
        assert seen == [["manager"], reminded, reminded, *[[*reminded, "director"]] * 2]
        assert rows("SELECT * FROM refunds") == []
        await ref.approve(by="director")
        assert await answer == "Refunded $249.00 on order 1042."
    assert all("1042" in text and "ada" in text for (text,) in rows("SELECT text FROM notices"))


async def test_worker_that_was_down_for_days_sends_both_reminders_at_once(load, clients):
    desk = load(refund(1042, 249))["desk"]
    async with Runtime(provide=clients) as runtime:
        ref = await runtime.spawn(desk)
        await ref.cast("Refund 1042")
        await asyncio.sleep(60)
        asyncio.get_running_loop()._virtual.now += 4 * DAY  # no timer fires on the way
        await asyncio.sleep(60)
        assert sorted(told()) == ["director", "manager", "manager"]


async def test_decision_ends_the_chase(load, clients):
    desk = load(refund(1042, 120), echo)["desk"]
    async with Runtime(provide=clients) as runtime:
        ref = await runtime.spawn(desk)
        answer = asyncio.create_task(ref.call("Refund 1042"))
        await asyncio.sleep(60)
        (asked,) = await ref.approvals()
        await ref.deny(by="mo", why="it works")
        assert await answer == "Not run: denied by mo: it works"
        await asyncio.sleep(9 * DAY)
    assert (asked.why, told()) == ("within_limit: it is above $100 in all", ["manager"])


async def test_large_refund_cannot_pass_in_parts(load, clients):
    parts = calls(*[("refund", {"order": 1042, "amount": 83})] * 3)
    desk = load(parts, echo, refund(1042, 10), refund(1042, 10))["desk"]
    async with Runtime(provide=clients) as runtime:
        ref = await runtime.spawn(desk)
        await ref.cast("Refund 1042")
        await asyncio.sleep(60)
        for asked in await ref.approvals():
            await ref.deny(asked.id)
        await ref.cast("Refund it")
        await asyncio.sleep(60)
        assert [asked.arguments["amount"] for asked in await ref.approvals()] == [10]
    assert rows("SELECT order_id, cents FROM refunds") == [(1042, 8300), (1042, 1000)]


async def test_turn_that_fails_after_a_refund_does_not_forget_it(load, clients):
    desk = load(refund(1042, 5), ModelError("no quota"))["desk"]
    async with Runtime(provide=clients) as runtime:
        ref = await runtime.spawn(desk)
        with pytest.raises(ModelError):
            await ref.call("Refund 1042")
        assert results(await ref.call(GetChain())) == ["Refunded $5.00 on order 1042."]


def test_refund_that_is_repeated_with_its_key_is_paid_once(load, clients):
    names = load()
    refund = partial(names["refund"], shop=clients[names["Shop"]])
    assert refund(1043, 18.5, "key") == refund(1043, 18.5, "key")
    with pytest.raises(LookupError, match="no order 7"):
        refund(7, 1, "other")
    with pytest.raises(ValueError, match="more than the price"):
        refund(1044, 90, "third")
    assert rows("SELECT * FROM refunds") == [("key", 1043, 1850)]
