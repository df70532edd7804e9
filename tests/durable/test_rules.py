"""Rules on a store: forks, deploys, crashes at every commit, and the size of the record."""

import asyncio

import pytest

from clickpen import Conversation, Guardrail, ReAct, Runtime
from clickpen.flows import FlowTool
from clickpen.rules import SendBack, rule
from clickpen.testing import ScriptedModel, calls, crash_test
from tests.durable.machines import until
from tests.flows.shop import Obedient, Shop, results
from tests.flows.test_rules import limit
from tests.stores import sql

LIMIT = limit(name="email")


async def test_a_fork_has_the_past_of_its_source_and_goes_its_own_way(store):
    chat = Conversation(Guardrail(Shop().parent(), rules=[LIMIT]))
    async with Runtime(store=store, machines=[chat]) as runtime:
        source = await runtime.spawn(chat, id="source")
        await source.call("child email 60")
        fork = await runtime.get(await runtime.store.fork("source"))
        for ref in (source, fork):
            assert await ref.call("child email 50") == "Not run: over 100 in all"
            assert await ref.call("child email 40") == "sent 40"


@pytest.mark.parametrize("had_rules", [False, True])
async def test_a_deploy_applies_its_rules_to_a_waiting_call_and_to_what_came_before(
    store, had_rules
):
    @rule("refund")
    def not_after_mail(past):
        return SendBack(f"{past.said[0]} came first") if past.calls("email") else None

    def chat(*rules):
        return Conversation(Guardrail(shop.agent(), rules=rules))

    shop = Shop()
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(chat(LIMIT) if had_rules else chat(), id="c")
        await ref.call("email 1")
        await ref.cast("refund 500")
        await until(ref.approvals)
    async with Runtime(store=store) as runtime:
        ref = await runtime.get("c", chat(not_after_mail))
        await ref.approve()
        assert await ref.call("refund 5") == "Not run: email 1 came first"
    assert shop.started == ["email 1"]


def test_a_crash_at_any_commit_changes_no_verdict():
    async def email(n: int) -> str:
        await asyncio.sleep(1)
        return "sent"

    child = FlowTool(ReAct(Obedient(), tools=[email]), "child", "Works.")
    wanted = calls(*[("child", {"input": "email 40"})] * 2), calls(("email", {"n": 40}))
    agent = Guardrail(ReAct(ScriptedModel(*wanted, "ok"), tools=[child, email]), rules=[LIMIT])

    async def scenario(runtime):
        outcome = await (await runtime.spawn(agent, "Go")).result()
        assert results(outcome.chain)[-1] == "Not run: over 100 in all"

    crash_test(scenario)


async def test_the_store_holds_a_large_result_once(store):
    async def read() -> str:
        return "x" * 10_000

    agent = ReAct(ScriptedModel(*[calls(("read", {}))] * 3, "ok"), tools=[read])
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(Guardrail(agent, rules=[rule()(lambda: None)]), "Go")).result()
    rows = "".join(body for (body,) in sql(store, "SELECT body FROM clickpen_steps"))
    assert rows.count("x" * 10_000) == 1
