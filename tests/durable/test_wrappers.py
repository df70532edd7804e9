"""A deploy adds or removes wrappers. tests/behaviour/test_new_code.py covers every backend."""

import asyncio
from dataclasses import replace
from itertools import permutations
from typing import Any

import pytest

from clickpen import (
    Budget,
    Chain,
    Conversation,
    Decision,
    Done,
    Guardrail,
    Machine,
    Notify,
    Outcome,
    ReAct,
    Runtime,
    approval,
    delegate,
    goto,
    run,
    state,
    task,
)
from clickpen.flows import BudgetExceeded, GetAnswer, GetChain, Rewrite, SendBack, Wrapper, as_chain
from clickpen.llm import Usage
from clickpen.rules import rule
from clickpen.store import Unreadable
from clickpen.supervision import Child, Supervisor
from tests.durable.operators import Operator, boss
from tests.stores import sql


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "runs.db")


class Signed(Wrapper[str | Chain, Outcome[Any], str]):
    initial = ("working",)
    main_state = "working"
    flow: Machine

    def init(self, input):
        data = Outcome(None, as_chain(input), Usage())
        return goto(self.working, delegate(self.flow, input), data=data)

    @state(to=["done"], runs=["flow"])
    def working(self, event, data):
        if not isinstance(event, Done):
            return self.otherwise("working", event, data)
        data = self.merge_result(data, event.value)
        return self.finish(replace(data, output=f"{data.output}!"))


STACKS = {
    "none": lambda flow: flow,
    "budget": lambda flow: Budget(flow, requests=9, seconds=100),
    "own": Signed,
    "three": lambda flow: Notify(Guardrail(Budget(flow, requests=9), output=[ignore]), ignore),
}
PLACES = {
    "root": lambda flow: flow,
    "child": boss,
    "grandchild": lambda flow: Budget(boss(boss(flow)), requests=50),
}


def ignore(value):
    return None


async def stored(store, machine, input="go"):
    async with Runtime(store=store) as runtime:
        await runtime.spawn(machine, input, id="r")
        await asyncio.sleep(1000)
        return (await runtime.store.run("r")).approvals


async def approved(store, machine):
    async with Runtime(store=store) as runtime:
        ref = await runtime.get("r", machine)
        await asyncio.sleep(1000)
        await ref.approve()
        return await asyncio.wait_for(ref.result(), 1000)


def as_released(store):
    """Take the layout out of the checkpoints, since 0.1 wrote none."""
    sql(store, "UPDATE clickpen_steps SET body = json_remove(body, '$.all.layout')")


CHANGES = [(old, new, False) for old, new in permutations(STACKS, 2)]
CHANGES += [("none", "three", True), ("budget", "own", True), ("own", "none", True)]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("old", "new", "released"), CHANGES)
async def test_a_run_goes_on_as_if_it_had_begun_with_the_new_wrappers(
    store, old, new, place, released
):
    ops = Operator()
    machine = PLACES[place](STACKS[new](ops.agent()))
    expected = await run(machine, "go", approve=lambda _: True, full=True)
    (before,) = await stored(store, PLACES[place](STACKS[old](ops.agent())))
    if released:
        as_released(store)
    outcome = await approved(store, machine)
    assert (outcome.output, outcome.usage.requests) == (expected.output, expected.usage.requests)
    assert [m.text for m in outcome.chain] == [m.text for m in expected.chain]
    assert len(ops.keys) == 2
    async with Runtime(store=store) as runtime:
        assert before.id in str((await runtime.store.history("r"))[-9:])


@pytest.mark.parametrize(("old", "new"), list(permutations(["none", "three"], 2)))
async def test_a_conversation_and_a_supervised_child_keep_their_history(store, old, new):
    def tree(stack):
        return Supervisor({"chat": Child(Conversation(STACKS[stack](Operator().agent())))})

    async with Runtime(store=store) as runtime:
        await runtime.spawn(tree(old), id="r")
        chat = await runtime.whereis("chat")
        for text in "one", "two":
            await chat.cast(text)
        await asyncio.sleep(1)
        await chat.approve()
        await asyncio.sleep(1)
    async with Runtime(store=store, machines=[tree(new)]) as runtime:
        await (chat := await runtime.whereis("chat")).approve()
        await asyncio.sleep(1)
        texts = [message.text for message in await chat.call(GetChain())]
    assert texts == ["one", "", "restarted", "restarted", "two", "", "restarted", "restarted"]


class Asker(Machine[str, None, str]):
    def init(self, input):
        return goto(self.asking, approval("say", {}))

    @state
    def asking(self, event, data):
        return self.stop("said")


async def test_a_wrapper_around_a_flow_of_text_keeps_the_conversation(store):
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(Conversation(Asker()), Chain().user("hi").assistant("ho"), id="r")
        await ref.cast("speak")
    async with Runtime(store=store) as runtime:
        ref = await runtime.get("r", Conversation(Budget(Asker(), requests=1)))
        await asyncio.sleep(1)
        await ref.approve()
        assert [m.text for m in await ref.call(GetChain())] == ["hi", "ho", "speak", "said"]


async def test_a_new_budget_counts_from_zero_and_its_clock_waits_for_the_person(store):
    await stored(store, Operator().agent())
    async with Runtime(store=store) as runtime:
        await runtime.store.fork("r", id="slow")
    assert (await approved(store, Budget(Operator(9).agent(), seconds=10, requests=1))).output
    async with Runtime(store=store) as runtime:
        ref = await runtime.get("slow", Budget(Operator(11).agent(), seconds=10))
        await asyncio.sleep(1000)
        await ref.approve()
        with pytest.raises(BudgetExceeded):
            await ref.result()


async def test_a_new_notify_tells_of_what_waits(store):
    told = []

    def tell(notice):
        told.append(notice.request.id)

    (waiting,) = await stored(store, boss(Operator().agent()))
    async with Runtime(store=store) as runtime:
        ref = await runtime.get("r", Notify(boss(Operator().agent()), tell))
        asking = asyncio.create_task(ref.call(GetAnswer()))
        await asyncio.sleep(10)
        asking.cancel()
    assert told == [waiting.id]


@pytest.mark.parametrize("added", [True, False])
async def test_a_postponed_call_is_answered_by_the_outermost_flow_that_is_left(store, added):
    plain = Operator().agent()
    guarded = Guardrail(plain, output=[lambda text: Rewrite("checked")])
    old, new = (plain, guarded) if added else (guarded, plain)
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(old, "go", id="r")
        with pytest.raises(TimeoutError):
            await ref.call(GetAnswer(), id="m", timeout=5)
    await approved(store, new)
    async with Runtime(store=store) as runtime:
        answer = await (await runtime.get("r", new)).call(GetAnswer(), id="m")
    assert answer == ("checked" if added else "restarted")


async def never(value):
    await asyncio.Event().wait()


@pytest.mark.parametrize("outer", [False, True])
async def test_a_call_that_a_removed_guard_was_checking_goes_to_the_next(store, outer):
    seen, agent = [], Operator().agent()

    def around(flow):
        return Guardrail(boss(flow), tools=[lambda call: seen.append(call.name)] if outer else [])

    old = around(Guardrail(agent, tools=[never]))
    await stored(store, old if outer else old.flow)
    async with Runtime(store=store) as runtime:
        ref = await runtime.get("r", around(agent) if outer else around(agent).flow)
        await asyncio.sleep(10)
        await ref.approve()
        assert (await ref.result()).output == "restarted"
    assert seen == (["helper", "restart"] if outer else [])


class Slow(Signed):
    def init(self, input):
        return replace(move := super().init(input), actions=(*move.actions, task(self.wait)))

    async def wait(self):
        pass


def budget(flow):
    return Budget(flow, requests=9)


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        (budget, lambda flow: budget(budget(flow)), "Budget around ReAct, .* in more than one way"),
        (lambda f: budget(Guardrail(f)), lambda f: Guardrail(budget(f)), "more than one way"),
        (
            lambda flow: Guardrail(flow, input=[never]),
            budget,
            "Guardrail is gone, .*checking_input",
        ),
        (STACKS["none"], Slow, "Slow.join_running failed: .* Define it if init starts other work"),
    ],
)
async def test_a_change_that_needs_a_guess_is_refused(store, old, new, why):
    await stored(store, old(Operator().agent()))
    async with Runtime(store=store) as runtime:
        with pytest.raises(Unreadable, match=why):
            await runtime.get("r", new(Operator().agent()))


async def test_an_ended_run_still_gives_its_result(store):
    agent = Operator().agent(approval=False)
    for machine in agent, budget(agent):
        assert await run(machine, "go", store=store, id="a") == "restarted"
    for machine in budget(agent), agent:
        assert await run(machine, "go", store=store, id="b") == "restarted"


class Versioned(ReAct):
    data_version = 2


async def test_a_flow_keeps_its_version_when_its_path_changes(store):
    agent = Versioned(Operator().model, tools=Operator().agent().tools)
    await stored(store, agent)
    assert (await approved(store, budget(agent))).output == "restarted"


async def test_a_helper_that_is_removed_while_it_waits_has_an_unknown_outcome(store):
    await stored(store, boss(Operator().agent()))
    async with Runtime(store=store, machines=[boss()]) as runtime:
        await runtime.store.decide("r", Decision(True))
        await asyncio.sleep(29)
        assert (await runtime.store.run("r")).unread == 1
        assert (await (await runtime.get("r")).result()).chain[-2].status == "unknown"


async def test_a_served_agent_refuses_the_run_of_one_that_was_started_beside_it(store):
    ops = Operator()
    served, other = ops.agent(system="Be brief."), ops.agent(system="Be kind.")
    async with Runtime(store=store, machines=[served]) as runtime:
        await runtime.spawn(other, "go", id="r")
        await asyncio.sleep(1)
    async with Runtime(store=store, machines=[served]) as runtime:
        with pytest.raises(Unreadable, match="another ReAct, with another prompt"):
            await runtime.get("r")
    async with Runtime(store=store, machines={"ReAct": served}) as runtime:
        assert await (await runtime.get("r")).approvals()


async def test_a_new_rule_judges_a_call_that_was_waiting(store):
    @rule("restart")
    def frozen():
        return SendBack("not today")

    await stored(store, boss((ops := Operator()).agent()))
    outcome = await approved(store, Guardrail(boss(ops.agent()), rules=[frozen]))
    assert ("not today" in outcome.output, ops.keys) == (True, [])


async def test_rules_can_be_removed(store):
    @rule("restart")
    def anything():
        return None

    await stored(store, Guardrail(boss(Operator().agent()), rules=[anything]))
    assert (await approved(store, boss(Operator().agent()))).output == "restarted"


async def test_a_worker_adopts_only_a_rewrapped_run_that_is_clearly_its_own(store):
    await stored(store, (ops := Operator()).agent(system="Be brief."))
    async with Runtime(store=store) as runtime:
        await runtime.store.decide("r", Decision(True))
    other = budget(ops.agent(restart=False, system="Be kind."))
    for machine, listed in (other, ("ReAct", "running")), (budget(ops.agent()), ("Budget", "done")):
        async with Runtime(store=store, machines=[machine]) as runtime:
            await asyncio.sleep(100)
            info = await runtime.store.run("r")
        assert (info.machine, info.status) == listed
