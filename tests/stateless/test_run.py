import asyncio
import threading
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field

from clickpen import Context, IdempotencyKey, OutcomeUnknown, ReAct, Retry, run, tool
from clickpen.llm import Tool
from clickpen.stateless import (
    Agent,
    AgentError,
    Deregister,
    Enqueue,
    Register,
    Spawn,
    State,
    Stop,
    action,
    one,
)
from clickpen.testing import ScriptedModel, calls
from tests.stateless.shop import Address, Clerk, Order, add, boom, double, giving, names, nap, sign

ADD = (add, {"price": 3})


async def failure(running):
    with pytest.raises(AgentError) as caught:
        await running
    return caught.value


def using(*actions, **options):
    return Clerk().register(actions).cmd(actions, **options)


def now():
    return asyncio.get_running_loop().time()


async def test_chain_feeds_results_onward_and_planned_parameters_win():
    agent, directives = await Clerk().cmd([ADD, sign, double], context="me")
    assert (agent.state["cents"], agent.state["signed"], agent.result) == (6, "me", {"cents": 6})
    assert (agent.pending, agent.dirty, directives) == ((), True, ())
    agent, _ = await Clerk().cmd([ADD, (double, {"cents": "10"})])
    assert agent.result == {"cents": 20}


async def test_classs_runner_is_the_default():
    class Slow(Clerk, runner=one): ...

    for running in (Slow().cmd([ADD, sign]), Clerk().cmd([ADD, sign], runner=one)):
        agent, _ = await running
        assert (agent.state["cents"], names(agent)) == (3, ["sign"])
    assert await Slow("a").run() == (Slow("a"), ())


async def test_without_apply_state_only_the_result_is_kept():
    agent, _ = await Clerk().cmd([ADD, double], apply_state=False)
    assert (agent.state["cents"], agent.result, agent.dirty) == (0, {"cents": 6}, False)


async def test_results_merge_as_set_does():
    @dataclass
    class Price:
        cents: str

    home = giving({"address": Address(city="Oslo")}, name="home")
    parts = home, giving({"address": {"zip": "1"}}), giving(Price("4"), name="price")
    agent, _ = await using(*parts, giving("text", name="say"))
    assert (agent.state["address"], agent.state["cents"]) == ({"city": "Oslo", "zip": "1"}, 4)
    assert agent.result == "text"
    error = await failure(using(giving({"status": "lost"})))
    assert (error.kind, error.action, error.attempts) == ("validation", "give", 1)
    assert "colour: Extra" in str(await failure(using(giving({"colour": 1}), strict=True)))
    assert "colour: Extra" in str(await failure(using(state={"colour": 1}, strict=True)))


async def test_model_reaches_an_action_as_itself():
    class Card(BaseModel):
        number: str = Field(alias="Number")

    def charge(card: Card):
        return card.number, threading.current_thread() is threading.main_thread()

    agent, _ = await Agent().register(charge).cmd(charge, {"card": Card(Number="1")})
    assert agent.result == ("1", False)
    assert (await using(giving({"card": Card(Number="2")}), charge))[0].result[0] == "2"


async def test_what_does_not_fit_an_action_is_a_validation_error_and_is_not_retried():
    async def greet(order: State[Order]): ...

    async def unmarked(state): ...

    for running, why in [
        (Clerk().cmd(add, {"price": "x"}, retry=True), "price: Input should be a valid integer"),
        (Clerk().cmd(add, {"price": 1, "state": {}}), "state: Extra inputs"),
        (Clerk().cmd(sign), "needs a context of type str, but got None"),
        (using(unmarked), "annotate that as State[...]"),
        (using(greet), "does not fit its parameter 'order'. customer: Field required"),
    ]:
        error = await failure(running)
        assert (error.kind, error.attempts, why in str(error)) == ("validation", 0, True)
    assert now() == 0


async def test_directives_are_applied_and_returned():
    later = giving(1, name="later")
    asked = Register(later), Enqueue(later), Enqueue("add", {"price": 1}), Deregister(boom)
    agent, directives = await using(giving({"cents": 2}, *asked, Spawn("a", 1)), context="me")
    assert directives == (*asked, Spawn("a", 1))
    assert (names(agent), agent.pending[0].context) == (["later", "add"], "me")
    assert (agent.result, "boom" in agent.actions) == ({"cents": 2}, False)
    assert (await agent.run())[0].state["cents"] == 3


async def test_stop_leaves_the_rest_pending():
    agent, directives = await using(giving(Stop("enough")), boom)
    assert (names(agent), agent.result, directives) == (["boom"], None, (Stop("enough"),))


@pytest.mark.parametrize(
    ("returned", "kind", "why"),
    [
        (Enqueue("nope"), "planning", "give after 1 attempt: its directive for 'nope' was refused"),
        (Deregister(boom), "planning", "Clerk.boom: it is not registered"),
        (Spawn(Clerk), "planning", "Spawn takes the name"),
        (({}, [Stop()]), "validation", "return result, *directives"),
        (({}, {}, Stop()), "validation", "return one result"),
    ],
)
async def test_bad_directive_fails_the_run(returned, kind, why):
    error = await failure(using(giving(returned), boom))
    assert error.kind == kind
    assert why in str(error)


@pytest.mark.parametrize(
    ("options", "attempts", "wait"),
    [
        ({}, 1, 0),
        ({"retry": True}, 3, 1.5),
        ({"max_retries": 3, "backoff": 10}, 4, 70),
        ({"retry": False, "max_retries": 3}, 1, 0),
        ({"retry": Retry(2, backoff=4)}, 2, 4),
        ({"retry": Retry(on=KeyError), "max_retries": 5}, 1, 0),
    ],
)
async def test_retries_follow_the_options(options, attempts, wait):
    error = await failure(Clerk().cmd(boom, **options))
    assert (error.kind, error.action, error.attempts) == ("execution", "boom", attempts)
    assert isinstance(error.__cause__, ConnectionError)
    assert 0.75 * wait <= now() <= wait


async def test_attempts_share_a_key_and_nothing_else():
    seen = []

    async def flaky(items: list, key: IdempotencyKey):
        seen.append((key, str(items)))
        items[0].append(1)
        if len(seen) % 2:
            raise OSError

    await Agent().register(flaky).cmd([(flaky, {"items": [[]]})] * 2, retry=True)
    assert seen[0] == seen[1] != seen[2] == seen[3]


async def test_timeout_is_retried_only_if_that_is_harmless():
    error = await failure(Clerk().cmd(nap, {"seconds": 9}, timeout=2, retry=True))
    assert (error.kind, error.attempts, now()) == ("timeout", 1, 2)
    assert isinstance(error.__cause__, OutcomeUnknown)
    for safe in (action(nap, idempotent=True), tool(nap, idempotent=True)):
        running = Agent().register(safe).cmd(nap, {"seconds": 9}, timeout=2, retry=True)
        assert (await failure(running)).attempts == 3


@pytest.mark.parametrize("raised", [TimeoutError, asyncio.CancelledError, SystemExit])
async def test_whatever_an_action_raises_is_an_execution_error(raised):
    async def odd():
        raise raised

    assert (await failure(using(odd, timeout=5))).kind == "execution"


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"retries": 1}, "no option 'retries'"),
        ({"retry": 3}, "use max_retries=3"),
        ({"max_retries": -1}, "whole number from 0"),
        ({"timeout": 0}, "above zero"),
        ({"runner": "one"}, "a runner is `one` or `chain`"),
    ],
)
async def test_bad_option_is_refused(options, why):
    with pytest.raises((TypeError, ValueError), match=why):
        await Clerk().run(**options)


def undoable(name, undone, returned=None, seconds=0):
    async def undo(result, size: int, who: Context[str | None]):
        if name == "stuck":
            raise OSError("no way back")
        undone.append((name, result, size, who))

    async def do(size: int = 7):
        await asyncio.sleep(seconds)
        return returned

    return action(do, name=name, compensate=undo)


async def test_finished_actions_are_compensated_in_reverse_past_one_that_fails():
    undone = []
    steps = [undoable(name, undone, name.upper()) for name in ("a", "stuck", "b")]
    failing = action(boom, name="last", compensate=lambda: undone.append("last"))
    error = await failure(using(*steps, failing, undoable("never", undone), context="me"))
    assert undone == [("b", "B", 7, "me"), ("a", "A", 7, "me")]
    assert error.results == (("a", "A"), ("stuck", "STUCK"), ("b", "B"))
    assert str(error).splitlines() == [
        "execution error in Clerk.last after 1 attempt: ConnectionError: down",
        "Compensated: b, a",
        "Could not compensate stuck: OSError: no way back",
    ]


@pytest.mark.parametrize("returned", [{"status": "lost"}, threading.Lock(), Enqueue("nope")])
async def test_action_whose_result_is_refused_is_compensated(returned):
    assert (await failure(using(undoable("a", [], returned)))).compensated == ("a",)


async def test_own_runner_may_reorder_and_bear_failures():
    async def backwards(run):
        while run.left:
            try:
                await run.step({"cents": run.agent.state["cents"]}, index=-1)
            except AgentError:
                continue

    agent, _ = await Clerk().cmd([double, boom, ADD], runner=backwards)
    assert agent.state["cents"] == 6


async def test_steps_that_a_failed_runner_leaves_behind_are_awaited_and_compensated():
    async def together(run):
        await asyncio.gather(*(run.step() for _ in range(run.left)))

    error = await failure(using(undoable("slow", [], seconds=5), boom, runner=together))
    assert (error.action, error.compensated, now()) == ("boom", ("slow",), 5)


async def test_runners_own_faults_are_compensated_too():
    async def faulty(run):
        await run.step()
        raise KeyError("x")

    async def greedy(run):
        await run.step()
        await run.step()

    for runner, why in [(faulty, "the runner raised KeyError"), (greedy, "check run.left")]:
        error = await failure(using(undoable("a", []), runner=runner))
        assert (why in str(error), error.compensated) == (True, ("a",))


async def test_endless_run_meets_the_limit():
    async def drain(run):
        while run.left:
            await run.step()

    error = await failure(using(giving(Enqueue("give")), runner=drain))
    assert ("up to 10,000 steps" in str(error), len(error.results)) == (True, 10_000)


async def test_cancelled_run_leaves_no_task():
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(Clerk().cmd(nap, {"seconds": 9}, retry=True), 1)
    assert (asyncio.all_tasks(), now()) == ({asyncio.current_task()}, 1)


async def test_one_function_is_an_action_and_a_tool():
    assert list(Tool(add).parameters["properties"]) == ["price"]

    async def quote(price: int, order: State[Order] = Order(customer="nobody")):  # noqa: B008
        return f"{order.customer} pays {price}"

    async def count(state: State[dict]):
        return len(state)

    async def greet(order: State[Order]): ...

    model = ScriptedModel(calls(("quote", {"price": 2}), ("count", {}), ("greet", {})), "Done")
    await run(ReAct(model, tools=[quote, count, greet]), "Go")
    quoted, counted, greeted = (message.text for message in model.chains[1][-3:])
    assert (quoted, counted) == ("nobody pays 2", "0")
    assert "A tool has no state: give 'order' a default" in greeted
    agent, _ = await Clerk().register(quote).cmd(quote, {"price": 2}, state={"customer": "c"})
    assert agent.result == "c pays 2"
