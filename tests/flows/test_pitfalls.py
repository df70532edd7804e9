"""Pauses and cancellations, with and without a restart. Override `world` to run them elsewhere."""

import asyncio

import pytest

from clickpen import Conversation
from clickpen.flows import CancelTurn
from clickpen.llm import User
from clickpen.runtime import Overloaded
from tests.flows.shop import Restarting, Shop, World, results, texts

UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."


@pytest.fixture(params=[World, Restarting])
def world(request):
    return request.param()


async def test_p1_cancelled_call_gets_a_result_and_is_not_started_again(world):
    shop = Shop()
    async with world.running(Conversation(shop.agent(tool_timeout=None))):
        await world.ref.cast("email 1; pay 3600")
        await world.settle()
        assert await world.ref.call(CancelTurn())
        await world.restart()
        assert (
            await world.ref.call("hello") == f"sent 1 | The call was cancelled. {UNKNOWN} | hello"
        )
        (await world.chain()).check()
    assert shop.started == ["email 1", "pay 3600"]


async def test_p4_sibling_of_a_paused_call_runs_once(world):
    shop = Shop()
    async with world.running(shop.agent(), "email 1; refund 500"):
        before = await world.approvals()
        await world.restart()
        assert await world.approvals() == before
        assert [(each.name, each.arguments) for each in before] == [("refund", {"n": 500})]
        await world.ref.approve()
        outcome = await world.ref.result()
    assert (shop.started, results(outcome.chain)) == (
        ["email 1", "refund 500"],
        ["sent 1", "refunded 500"],
    )


async def test_p5_two_paused_calls_are_decided_apart(world):
    shop = Shop()
    async with world.running(shop.agent(), "refund 200; refund 300"):
        first, second = sorted(await world.approvals(), key=lambda each: each.arguments["n"])
        assert first.id != second.id
        await world.ref.approve(second.id, by="ann")
        await world.restart()
        assert await world.approvals() == [first]
        await world.ref.deny(first.id, by="bob", why="paid before")
        outcome = await world.ref.result()
    assert results(outcome.chain) == ["Not run: denied by bob: paid before", "refunded 300"]
    assert shop.started == ["refund 300"]


@pytest.mark.parametrize(
    ("rule", "rest"),
    [
        ("queue", ["refunded 500", "refunded 500", "hello", "hello"]),
        ("steer", ["refunded 500", "hello", "refunded 500 | hello"]),
        ("refuse", ["refunded 500", "refunded 500"]),
    ],
)
async def test_p11_message_during_a_pause_follows_the_rule_and_the_pause_goes_on(world, rule, rest):
    shop = Shop()
    async with world.running(Conversation(shop.agent(), mid_turn=rule)):
        await world.ref.cast("refund 500")
        before = await world.approvals()
        await world.restart()
        if rule == "refuse":
            with pytest.raises(Overloaded, match="a turn is running"):
                await world.ref.call("hello")
        else:
            await world.ref.cast("hello")
        await world.restart()
        assert await world.approvals() == before
        await world.ref.approve()
        assert texts(await world.chain()) == ["refund 500", *rest]
    assert shop.started == ["refund 500"]


async def test_p11_interruption_withdraws_the_approval(world):
    shop = Shop()
    async with world.running(Conversation(shop.agent(), mid_turn="interrupt")):
        await world.ref.cast("refund 500")
        (paused,) = await world.approvals()
        await world.restart()
        answer = await world.ref.call("never mind")
        with pytest.raises(LookupError):
            await world.ref.approve(paused.id)
        assert (await world.chain())[0] == User("refund 500")
    assert answer == "Not run: the call was cancelled before it started. | never mind"
    assert shop.started == []


async def test_p26_childs_tool_is_approved_through_the_parent(world):
    shop = Shop()
    async with world.running(shop.parent(), "child refund 500"):
        (paused,) = await world.approvals()
        await world.restart()
        await world.ref.approve(paused.id)
        assert (await world.ref.result()).output == "refunded 500"
    assert (shop.started, len(paused.path)) == (["refund 500"], 1)


async def test_deadline_of_an_approval_keeps_its_remaining_time(world):
    shop = Shop()
    async with world.running(shop.agent(approval_timeout=10), "refund 500; email 1"):
        await asyncio.sleep(6)
        await world.restart()
        assert await world.approvals()
        outcome = await asyncio.wait_for(world.ref.result(), 5)
    assert results(outcome.chain) == ["Not run: nobody approved it in time.", "sent 1"]


async def test_unsafe_call_that_a_restart_cuts_off_is_repeated_only_with_approval():
    shop, world = Shop(), Restarting()
    async with world.running(Conversation(shop.agent())):
        await world.ref.cast("pay 5")
        await world.restart()
        assert results(await world.chain()) == [f"The call was cut off. {UNKNOWN}"]
        await world.ref.cast("pay 5")
        (paused,) = await world.approvals()
    assert paused.why == "it repeats a call that may already have taken effect"
    assert shop.started == ["pay 5"]
