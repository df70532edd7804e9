"""Runs in flight meet new code, in both stores and on Temporal."""

import asyncio
from dataclasses import dataclass, make_dataclass, replace

import pytest

from clickpen import (
    Budget,
    Call,
    Cast,
    Conversation,
    Decision,
    Done,
    Guardrail,
    Machine,
    ReAct,
    Request,
    Runtime,
    goto,
    keep,
    postpone,
    reply,
    state,
    task,
)
from clickpen.flows import BudgetExceeded, SendBack
from clickpen.store import Unreadable
from tests.behaviour.conftest import opener
from tests.durable.machines import Read, until
from tests.durable.operators import Operator, boss

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


@pytest.fixture(params=["sqlite", "postgres", "temporal"])
def deploy(request, tmp_path):
    """Returns a function that makes a worker of the same store or cluster."""
    return opener(request, tmp_path, lease=0.5)


async def waiting(deploy, machine, id):
    async with deploy(machine) as runtime:
        ref = await runtime.spawn(machine, "go", id=id)
        return (await until(ref.approvals))[0]


async def reaches(runtime, id, status):
    async def listed():
        return [run for run in await runtime.store.runs(status=status) if run.id == id]

    return (await until(listed, within=30))[0]


@pytest.mark.parametrize("added", [True, False])
async def test_a_worker_takes_a_run_whose_root_and_child_have_other_wrappers(deploy, name, added):
    ops = Operator()
    plain = boss(ops.agent())
    wrapped = Budget(boss(Guardrail(Budget(ops.agent(), requests=9), output=[print])), seconds=99)
    old, new = (plain, wrapped) if added else (wrapped, plain)
    approval = await waiting(deploy, old, name)
    async with deploy() as client:
        await reaches(client, name, "waiting")
    async with deploy(new) as runtime:
        await runtime.store.decide(name, Decision(True), approval.id)
        await reaches(runtime, name, "done")
        outcome = await (await runtime.get(name)).result()
    assert (outcome.output, outcome.usage.requests, len(ops.keys)) == ("restarted", 4, 1)


async def test_a_new_guard_checks_a_call_that_was_waiting_for_approval(deploy, name):
    ops = Operator()
    approval = await waiting(deploy, ops.agent(), name)
    guarded = Guardrail(ops.agent(), tools=[lambda call: SendBack("not today")])
    async with deploy(new := guarded) as runtime:
        ref = await runtime.get(name, new)
        await ref.approve(approval.id)
        assert "not today" in (await ref.result()).output
    assert ops.keys == []


async def test_a_new_budget_of_seconds_starts_its_clock(deploy, name):
    ops = Operator(seconds=60)
    async with deploy(old := ops.agent(approval=False, idempotent=True)) as runtime:
        await runtime.spawn(old, "go", id=name)
        await until(lambda: ops.keys)
    async with deploy(new := Budget(old, seconds=0.3)) as runtime:
        with pytest.raises(BudgetExceeded):
            await asyncio.wait_for((await runtime.get(name, new)).result(), 30)
    assert len(set(ops.keys)) == 1


async def test_an_old_worker_leaves_an_approved_call_to_the_code_that_has_its_tool(
    deploy, name, caplog
):
    ops = Operator()
    await waiting(deploy, ops.agent(), name)
    async with deploy(ops.agent(restart=False)) as old:
        deciding = asyncio.create_task(old.store.decide(name, Decision(True)))
        await until(lambda: "lacks the tool restart" in caplog.text)
        async with deploy(ops.agent()) as new:
            await reaches(new, name, "done")
            assert (await (await new.get(name)).result()).output == "restarted"
        await deciding
    assert len(ops.keys) == 1


async def test_the_model_is_told_that_a_removed_tool_did_not_run(deploy, name, monkeypatch):
    for module in ("catalog", "worker"):
        monkeypatch.setattr(f"clickpen.runtime.{module}.TOOL_WAIT", 0.2)
    ops = Operator()
    await waiting(deploy, ops.agent(), name)
    async with deploy(ops.agent(restart=False)) as runtime:
        await runtime.store.decide(name, Decision(True))
        result = (await asyncio.wait_for((await runtime.get(name)).result(), 30)).chain[-2]
    assert (result.status, ops.keys) == ("not_run", [])
    assert "restart is not available" in result.text


def shop(*fields):
    Cart = make_dataclass("Cart", [("items", int), *fields], frozen=True)

    class Shop(Machine[None, Cart, None]):
        accepts = Read | str

        def init(self, input):
            return goto(self.open, data=Cart(0))

        @state
        def open(self, event, cart):
            match event:
                case Call(Read() as request):
                    return keep(reply(request, tuple(vars(cart).values())))
                case Cast("add"):
                    return keep(data=replace(cart, items=cart.items + 1))
                case Cast(coupon):
                    return keep(data=replace(cart, coupon=coupon))

    return Shop()


async def test_a_rollback_goes_on_without_new_fields_and_loses_no_value(deploy, name):
    fields = ("coupon", str, ""), ("gift", bool, False)
    async with deploy(new := shop(*fields)) as runtime:
        await (ref := await runtime.spawn(new, id=name)).cast("TEN" * 50)
        await ref.call(Read())
    for count in 1, 2:
        async with deploy(shop()) as runtime:
            await (ref := await runtime.get(name)).cast("add")
            assert await ref.call(Read()) == (count,)
    async with deploy(shop(*fields)) as runtime:
        assert await (await runtime.get(name)).call(Read()) == (2, "TEN" * 50, False)


async def test_an_unreadable_run_is_listed_with_the_reason_and_goes_on_by_itself(deploy, name):
    async with deploy(old := shop()) as runtime:
        await runtime.spawn(old, id=name)
    async with deploy(shop(("owner", str))) as runtime:
        await runtime.store.send(name, "add")
        info = await reaches(runtime, name, "unreadable")
        assert info.error == "Cart.owner is not stored, and has no default"
        listed = await until(lambda: runtime.store.runs(status="unreadable", prefix=name))
        assert [(run.id, run.error) for run in listed] == [(name, info.error)]
        assert await runtime.store.runs(status="idle", prefix=name) == []
    async with deploy(shop()) as runtime:
        assert (await reaches(runtime, name, "idle")).error is None
        assert await (await runtime.get(name)).call(Read()) == (1,)


@dataclass(frozen=True)
class Payment(Request[int]):
    dollars: int


@dataclass(frozen=True)
class Pay(Request[int]):
    cents: int


def till(kind, opens):
    class Till(Machine[None, tuple, None]):
        accepts = Read | kind

        def init(self, input):
            return goto(self.closed, task(self.count, kind(1), idempotent=True), data=())

        async def count(self, payment):
            await opens.wait()
            return payment

        @state(to=["open"])
        def closed(self, event, data):
            if isinstance(event, Done):
                return goto(self.open, data=(event.value.cents,))
            return keep(postpone())

        @state
        def open(self, event, data):
            if isinstance(event.message, Read):
                return keep(reply(event.message, data))
            answer = [reply(event.message, 0)] if isinstance(event, Call) else []
            return keep(*answer, data=(*data, event.message.cents))

        def migrate_value(self, name, fields):
            return Pay(fields["dollars"] * 100) if name == "Payment" else None

    return Till()


async def test_arguments_and_postponed_and_unread_messages_are_migrated(deploy, name):
    opens = asyncio.Event()
    async with deploy(old := till(Payment, asyncio.Event())) as runtime:
        ref = await runtime.spawn(old, id=name)
        with pytest.raises(TimeoutError):
            await ref.call(Payment(2), timeout=0.5)
    async with deploy() as client:
        await client.store.send(name, Payment(3), machine=old)
    opens.set()
    async with deploy(till(Pay, opens)) as runtime:
        assert await (await runtime.get(name)).call(Read(), timeout=30) == (100, 200, 300)


async def test_another_agent_of_the_same_class_refuses_a_run(deploy, name):
    def route() -> str:
        """Pick a team."""

    ops = Operator()
    await waiting(deploy, ops.agent(), name)
    async with deploy(ReAct(ops.model, system="You are triage.", tools=[route])) as runtime:
        with pytest.raises(Unreadable, match=r"belongs to another ReAct, with the tools .*name"):
            await runtime.get(name)
        deciding = asyncio.create_task(runtime.store.decide(name, Decision(True)))
        assert "another ReAct" in (await reaches(runtime, name, "unreadable")).error
        async with deploy(ops.agent(system="A new prompt.", max_turns=5)) as own:
            await reaches(own, name, "done")
        await deciding
    assert len(ops.keys) == 1


async def test_a_flow_that_is_moved_into_a_conversation_is_told_to_keep_its_old_machine(tmp_path):
    ops, store = Operator(), tmp_path / "runs.db"
    async with Runtime(store=store, machines={"desk": (old := ops.agent())}) as runtime:
        await until((await runtime.spawn(old, "go", id="a")).approvals)
    async with Runtime(store=store, machines={"desk": Conversation(old)}) as runtime:
        with pytest.raises(Unreadable, match="keep serving the old one until its runs end"):
            await runtime.get("a")
