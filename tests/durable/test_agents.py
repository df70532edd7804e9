"""Agents on a store. The tests of pauses and cancellations run here with real restarts."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from clickpen import Answer, Budget, Conversation, Guardrail, Runtime
from clickpen.flows import BudgetExceeded, GetChain, Rewrite, SendBack
from clickpen.runtime import Overloaded
from tests.durable.machines import doomed, status_is, until
from tests.flows.shop import Obedient, Shop, World, results
from tests.flows.test_pitfalls import (  # noqa: F401
    UNKNOWN,
    test_deadline_of_an_approval_keeps_its_remaining_time,
    test_p1_cancelled_call_gets_a_result_and_is_not_started_again,
    test_p4_sibling_of_a_paused_call_runs_once,
    test_p5_two_paused_calls_are_decided_apart,
    test_p11_interruption_withdraws_the_approval,
    test_p11_message_during_a_pause_follows_the_rule_and_the_pause_goes_on,
    test_p26_childs_tool_is_approved_through_the_parent,
)
from tests.stores import everything, sql


class Stored(World):
    def __init__(self, store):
        self.store, self.open = store, AsyncExitStack()

    @asynccontextmanager
    async def running(self, machine, input=None):
        async with self.open:
            self.runtime = await self.open.enter_async_context(Runtime(store=self.store, grace=0))
            self.machine, self.ref = machine, await self.runtime.spawn(machine, input)
            yield self

    async def restart(self):
        await self.settle()
        await self.open.aclose()
        self.runtime = await self.open.enter_async_context(Runtime(store=self.store, grace=0))
        self.ref = await self.runtime.get(self.ref.id, self.machine)

    async def settle(self):
        """Time passes at its real speed while the store works, and jumps only when it is done."""
        await asyncio.sleep(1)
        await self.runtime.store.run(self.ref.id)


@pytest.fixture
def world(store):
    return Stored(store)


async def test_p2_a_call_that_a_death_cut_off_is_settled_before_the_next_message(store):
    shop = Shop()
    chat = Conversation(shop.agent(tool_timeout=None))
    async with doomed(store) as runtime:
        await (await runtime.spawn(chat, id="c")).cast("pay 3600")
        await until(lambda: shop.started)
    async with Runtime(store=store, lease=0.2) as runtime:
        ref = await runtime.get("c", chat)
        assert [await ref.call(text) for text in ("hello", "email 1")] == ["hello", "sent 1"]
        chain = await ref.call(GetChain())
    chain.check()
    assert results(chain) == [f"The call was cut off. {UNKNOWN}", "sent 1"]
    assert shop.started == ["pay 3600", "email 1"]


async def test_a_budget_counts_across_restarts(store):
    machine = Budget(Shop().agent(), requests=1)
    async with Runtime(store=store) as runtime:
        await runtime.spawn(machine, "refund 500", id="b")
        await status_is(runtime, "b", "waiting")
    async with Runtime(store=store) as runtime:
        ref = await runtime.get("b", machine)
        await ref.approve()
        with pytest.raises(BudgetExceeded):
            await ref.result()


async def test_a_message_that_was_refused_can_come_again_under_its_id(store):
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(Conversation(Shop().agent(), mid_turn="refuse"), id="c")
        await ref.cast("refund 500")
        await status_is(runtime, "c", "waiting")
        with pytest.raises(Overloaded):
            await ref.call("hello", id="m")
        await ref.deny()
        await status_is(runtime, "c", "idle")
        assert await ref.call("hello", id="m") == "hello"


@pytest.mark.in_memory
async def test_p12_twice_the_turns_take_twice_the_bytes_and_delete_takes_them_all(tmp_path):
    store, sizes = str(tmp_path / "runs.db"), []
    chat = Conversation(Answer(Obedient()), summarize_at=None)
    for half in range(2):
        async with Runtime(store=store) as runtime:
            ref = await runtime.spawn(chat, id="c")
            for turn in range(200):
                await ref.call(f"{half}{turn:01023}")
        sizes += sql(store, "SELECT sum(length(body)) FROM clickpen_steps")[0]
    assert sizes[1] < 2.1 * sizes[0]
    async with Runtime(store=store) as runtime:
        assert len(await (await runtime.get("c", chat)).call(GetChain())) == 800
        await runtime.store.delete("c")
    assert not any(everything(store).values())


@pytest.mark.parametrize("queued", [False, True])
async def test_a_guard_that_a_deploy_adds_applies_to_calls_that_have_not_started(store, queued):
    seen = []

    def double(call):
        return Rewrite({"n": call.args["n"] * 2})

    def no_email(call):
        seen.append(call.args)
        return SendBack("no mail today") if call.name == "email" else None

    def guarded(*checks):
        return Guardrail(shop.agent(max_parallel=1, tool_timeout=None), tools=checks)

    shop, message = Shop(), "pay 5000; email 1" if queued else "refund 500; email 1"
    async with Runtime(store=store, grace=0) as runtime:
        ref = await runtime.spawn(guarded(double), message, id="g")
        await until((lambda: shop.started) if queued else ref.approvals)
    async with Runtime(store=store) as runtime:
        ref = await runtime.get("g", guarded(double, no_email))
        if not queued:
            await ref.approve()
        assert results((await ref.result()).chain)[1] == "Not run: no mail today"
    assert shop.started == ["pay 10000" if queued else "refund 1000"]
    assert seen[-1] == {"n": 2}
