"""An audit of a store sees the past that a guardrail would have seen, in runs that had no rules."""

import asyncio
import json
from dataclasses import dataclass
from enum import Enum
from importlib import import_module
from inspect import getmembers, iscoroutinefunction

import pytest

import clickpen
from clickpen import (
    Context,
    Conversation,
    Crashed,
    Guardrail,
    Machine,
    Memory,
    ReAct,
    Runtime,
    ToolReturn,
    ask_user,
    state,
)
from clickpen.audit.auditor import Auditor, Breach
from clickpen.audit.stored import LIBRARY_TASKS, StoreAudit, list_runs
from clickpen.core.storable import descendants
from clickpen.flows import CancelTurn, FlowTool, Rewrite
from clickpen.rules import Ask, SendBack, rule
from clickpen.store import Store
from clickpen.testing import ScriptedModel, calls
from tests.durable.machines import until
from tests.flows.shop import Obedient, Shop
from tests.flows.test_rules import CopiedReAct, Payer, limit
from tests.released.v0_1.cases import CASES
from tests.released.v0_1.test_store import released  # noqa: F401


async def findings(store, rules):
    audit = StoreAudit(Auditor(rules), store)
    return [each for id in await list_runs(store, None) async for each in audit.findings(id)]


async def reasons(store, rules):
    found = await findings(store, rules)
    return [each.verdict.reason if isinstance(each, Breach) else each for each in found]


@rule()
def anything(call):
    return SendBack(f"{call.name} {json.dumps(call.args)}")


def watcher(seen):
    @rule("email")
    def watch(n, past):
        calls = [(c.name, c.args, c.status, c.result, c.approval) for c in past.calls()]
        seen[n] = calls, list(past.said)

    return watch


async def test_the_past_is_the_guardrails_across_turns_summaries_children_and_questions(store):
    shop = Shop()
    child = FlowTool(shop.agent(), "child", "Works.")
    asking = ScriptedModel(calls(("ask_user", {"question": "Which?"})), "asked")
    asker = FlowTool(ReAct(asking, tools=[ask_user]), "asker", "Asks.")

    class Caller(Obedient):
        async def request(self, chain, *rest):
            if chain[-1].text == "ask":
                return await ScriptedModel(calls(("asker", {"input": "Go"}))).request(chain, *rest)
            return await super().request(chain, *rest)

    agent = ReAct(Caller(), tools=[child, asker, shop.email, shop.refund, shop.pay])
    live, audited = {}, {}
    muted = Guardrail(agent, output=[lambda text: None], rules=[watcher(live)])
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(Conversation(muted, summarize_at=20, keep=1))
        await ref.call("email 1; email 2")
        await ref.call("child email 3")
        await ref.call('email "many"')
        for decide in (ref.deny, lambda: ref.approve(by="ann", arguments={"n": 150})):
            answer = asyncio.create_task(ref.call("refund 500"))
            await until(ref.approvals)
            await decide()
            await answer
        await ref.cast("ask")
        await until(ref.questions)
        await ref.call("this one")
        await ref.cast("pay 50")
        await until(lambda: asyncio.sleep(0, "pay 50" in shop.started))
        await ref.cast("email 4")
        await ref.cast("email 5")
        await ref.call(CancelTurn())
        await ref.call("email 6")
        assert await reasons(runtime.store, [watcher(audited)]) == []
    assert list(live) == [1, 2, 3, 4, 5, 6]
    assert [call[2] for call in live[4][0]] == [*["done"] * 7, "unknown"]
    assert audited == live


@pytest.mark.parametrize("agent_class", [ReAct, CopiedReAct])
async def test_only_calls_that_ran_are_judged_with_the_arguments_they_ran_with(store, agent_class):
    def check(call):
        return {1: SendBack("no"), 2: Rewrite({"n": 20})}.get(call.args["n"])

    agent = Guardrail(agent_class(Obedient(), tools=[Shop().email]), tools=[check])
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(agent, 'email 1; email 2; email "x"; email 3')).result()
        assert await reasons(runtime.store, [anything]) == ['email {"n": 20}', 'email {"n": 3}']


async def test_ask_is_no_breach_if_those_very_arguments_were_approved(store):
    @rule("refund")
    def ask(n):
        return Ask(f"{n}")

    def lower(call):
        return Rewrite({"n": 7}) if call.args["n"] == 700 else None

    chat = Conversation(Guardrail(Shop().agent(), tools=[lower]))
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(chat)
        for edit in (None, {"n": 600}, {"n": 700}):
            answer = asyncio.create_task(ref.call("refund 500"))
            await until(ref.approvals)
            await ref.approve(arguments=edit)
            await answer
        await ref.call("refund 5")
        assert await reasons(runtime.store, [ask]) == ["7", "5"]


class Tier(Enum):
    FREE = 1


@dataclass(frozen=True)
class Tenant:
    tier: Tier


@dataclass(frozen=True)
class Notes:
    last: int = 0


async def test_rules_get_the_runs_context_and_the_memory_as_it_was(store):
    def note(n: int, notes: Memory[Notes], who: Context[Tenant]):
        return ToolReturn("ok", memory=Notes(n))

    @rule(note)
    def look(notes: Memory[Notes], who: Context[Tenant]):
        return SendBack(f"{notes.last} {who.tier.value}")

    async with Runtime(store=store) as runtime:
        agent = ReAct(Obedient(), tools=[note])
        await (await runtime.spawn(agent, "note 4; note 5", context=Tenant(Tier.FREE))).result()
        assert await reasons(runtime.store, [look]) == ["0 1", "4 1"]


async def test_tasks_of_ones_own_machine_are_judged(store):
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(Payer(), [60, 99, 60])
        await until(ref.approvals)
        await ref.approve()
        await ref.result()
        for rules in ([limit(Ask, Payer.pay)], Guardrail(Payer(), rules=[limit(Ask)])):
            assert [each.message for each in await findings(runtime.store, rules)] == [4]
        assert "name it by its method" in (await reasons(runtime.store, [limit()]))[0]


@pytest.mark.parametrize("guarded", [False, True])
async def test_a_fork_has_its_sources_past_and_its_breaches_are_not_counted_twice(store, guarded):
    agent = Guardrail(Shop().agent(), rules=[watcher({})] if guarded else [])
    async with Runtime(store=store, machines=[chat := Conversation(agent)]) as runtime:
        await (await runtime.spawn(chat, id="source")).call("email 60; email 60")
        await (await runtime.get(await runtime.store.fork("source", id="fork"))).call("email 1")
        found = await findings(runtime.store, [limit(name="email")])
    assert sorted(each.id for each in found) == ["fork", "source"]


async def test_a_run_that_failed_and_was_retried_has_each_call_once(store):
    class Flaky(Payer):
        @state
        def paying(self, event, data):
            if faults and len(data[0]) == 2:
                raise faults.pop()
            return Payer.paying(self, event, data)

    faults = [ValueError("a bug")]
    async with Runtime(store=store, machines=[machine := Flaky()]) as runtime:
        with pytest.raises(Crashed):
            await (await runtime.spawn(machine, [40, 40, 40], id="a")).result()
        await (await runtime.retry("a")).result()
        assert await reasons(runtime.store, [limit(name=Payer.pay)]) == ["over 100 in all"]


@pytest.mark.in_memory
async def test_pruned_steps_are_reported_and_the_rest_is_audited(store):
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(Conversation(Shop().agent(), summarize_at=None), id="a")
        for _ in range(40):
            await ref.call("email 2")
        await asyncio.sleep(10)
        await runtime.store.prune(5)
        await ref.call("email 20; email 1")
        unread, breach = await findings(runtime.store, [limit(name="email")])
    assert (unread.where, unread.why.endswith("were pruned")) == ("run a", True)
    assert breach.verdict.call_id.endswith("_1")


async def test_the_runs_of_the_release_are_audited(released):  # noqa: F811
    async with Store(released) as store:
        found = await findings(store, [anything])
    made = {id: [each.verdict.reason for each in found if each.id == id] for id in CASES}
    assert made["react-approving"] == made["guardrail-done"] == made["router-done"] == []
    assert made["conversation-stopped"] == ['pay {"n": 1}', 'email {"n": 2}', 'email {"n": 3}']
    assert made["conversation-steered"] == ['refund {"n": 200}']
    assert made["copy-waiting"] == made["react-waiting"] == ['pay {"n": 1}', 'email {"n": 2}']
    assert made["react-flow-tool"] == ['helper {"input": "refund 200"}']


def test_each_task_of_the_library_is_known_to_be_no_call():
    for name in clickpen.__all__:
        getattr(clickpen, name)
    import_module("clickpen.stateless.server")
    machines = (cls for cls in descendants(Machine) if cls.__module__.startswith("clickpen."))
    tasks = {name for cls in machines for name, _ in getmembers(cls, iscoroutinefunction)}
    assert {name for name in tasks if name[0] != "_"} == {*LIBRARY_TASKS, "run_tool"}
