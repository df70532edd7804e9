import asyncio
import itertools
from collections.abc import Callable

import pytest

from clickpen import (
    Done,
    Failed,
    Machine,
    OutcomeUnknown,
    ReAct,
    Retry,
    Timeout,
    goto,
    keep,
    state,
    state_timeout,
    task,
    tool,
)
from clickpen.llm import ModelUnavailable
from clickpen.supervision import Supervisor
from clickpen.testing import ScriptedModel, calls, crash_test, crashes
from tests.durable.machines import Add, Book, Read

DAY = 86_400


class Till(Machine[None, None, str]):
    """Charges once. Told to `forget`, it waits for ever after a charge that was cut off."""

    bank: Callable
    safe: bool = False
    forget: bool = False

    def init(self, input):
        return goto(self.charging, task(self.charge, idempotent=self.safe))

    async def charge(self) -> None:
        self.bank(self.idempotency_key)

    @state(to=["cooling"])
    def charging(self, event, data):
        match event:
            case Done():
                return goto(self.cooling, state_timeout(3 * DAY))
            case Failed(OutcomeUnknown()):
                return keep() if self.forget else self.stop("unknown")

    @state
    def cooling(self, event, data):
        return self.stop("paid") if isinstance(event, Timeout) else None


def charging(seen, **options):
    async def scenario(runtime):
        seen.append(keys := [])
        ref = await runtime.spawn(Till(keys.append, **options), id="t")
        return await ref.result()

    return scenario


def failure_of(scenario, **options):
    with pytest.raises(AssertionError) as raised:
        crash_test(scenario, **options)
    return str(raised.value)


def test_crash_comes_before_a_commit_or_between_it_and_its_effects():
    seen = []
    assert failure_of(charging(seen)) == (
        "2 crashes change the outcome of this scenario, which has 3 commits.\n"
        "\n"
        "A crash after commit 1, before its effects (run 't')\n"
        "  stored: Till: init -> charging\n"
        "  then:   Till.charging: Failed(charge)\n"
        "A crash just before commit 2 (run 't')\n"
        "  lost:   Till.charging: Done(charge) -> cooling\n"
        "  then:   Till.charging: Failed(charge)\n"
        "Outcome: its result\n"
        "  no crash: 'paid'\n"
        "  crash:    'unknown'"
    )
    # Twice with no crash; then the five crashes, of which only the first is ahead of the charge.
    assert [len(keys) for keys in seen] == [1, 1, 0, 1, 1, 1, 1]


def test_safe_task_is_repeated_with_its_key_and_the_outcome_is_given():
    seen = []
    assert crash_test(charging(seen, safe=True)) == "paid"
    assert sorted(seen)[-2:] == [["t~1"], ["t~1", "t~1"]]


def test_assertion_in_the_scenario_finds_a_task_that_is_wrongly_called_safe():
    async def scenario(runtime):
        keys = []
        await (await runtime.spawn(Till(keys.append, safe=True), id="t")).result()
        assert len(keys) == 1

    told = failure_of(scenario)
    assert told.startswith("1 crash changes") and "just before commit 2" in told
    assert "test_crashes.py:" in told and ": assert len(keys) == 1" in told


@pytest.mark.parametrize("polls", [False, True])
def test_scenario_that_a_crash_leaves_waiting_is_reported(polls):
    async def scenario(runtime):
        ref = await runtime.spawn(Till(print, forget=True), id="t")
        while polls and ref.state != "cooling":
            await asyncio.sleep(0.1)
        return await ref.result()

    assert "never ends: the run 't' is idle in charging" in failure_of(scenario)


def test_calls_casts_and_streams_outlive_each_crash_and_nothing_is_handled_twice():
    async def scenario(runtime):
        ref = await runtime.spawn(Book(), id="b")
        stream = ref.stream()
        await ref.cast("close")
        waiting = asyncio.create_task(ref.call(Add("a")))
        await asyncio.sleep(DAY)  # it is unloaded meanwhile
        await ref.cast("open")
        answers = [await waiting, await ref.call(Add("b")), await ref.call(Read())]
        await ref.cast("end")
        return answers, [update.value async for update in stream if hasattr(update, "value")]

    assert crash_test(scenario) == ([1, 2, ("a", "b")], ["a", "b", ("a", "b")])


def test_all_runs_and_children_go_down_together():
    async def scenario(runtime):
        await runtime.spawn(tree, id="tree")
        other = await runtime.spawn(Book(), id="other")
        child = await runtime.whereis("book")
        return await asyncio.gather(*(ref.call(Add(n)) for n in "ab" for ref in (child, other)))

    tree = Supervisor({"book": Book()})
    assert crash_test(scenario, machines=iter([tree])) == [1, 1, 2, 2]


@tool(idempotent=True, approval=True)
def refund(order: int) -> str:
    return f"refunded {order}"


def test_one_script_serves_every_run_and_repeats_only_what_a_crash_cut_off():
    busy = ModelUnavailable("busy")
    model = ScriptedModel("earlier", busy, calls(("refund", {"order": 7})), lambda c: c[-1].text)
    agent = ReAct("openai:any", tools=[refund], retry=Retry(2, on=ModelUnavailable))
    asyncio.run(model.ask("Before the test"))

    async def scenario(runtime):
        ref = await runtime.spawn(agent, "Refund 7", id="r")
        while not await ref.approvals():
            await asyncio.sleep(1)
        await ref.approve()
        result = await ref.result()
        assert len(model.chains) in (4, 5)
        return result

    with model.standing_in():
        assert crash_test(scenario).output == "refunded 7"


def test_difference_in_a_large_outcome_is_shown_by_its_path():
    async def pay() -> str:
        return "paid"

    async def scenario(runtime):
        model = ScriptedModel(calls(("pay", {})), "Done.")
        return await (await runtime.spawn(ReAct(model, tools=[pay]), "Pay", id="r")).result()

    assert "its result.chain.messages[2].text\n  no crash: 'paid'" in failure_of(scenario)


def test_scenario_that_differs_without_a_crash_is_refused():
    numbers = itertools.count()

    async def scenario(runtime):
        await runtime.spawn(Book())
        return next(numbers)

    assert "two outcomes with no crash at all" in failure_of(scenario)


def test_search_stops_after_many_failures_and_says_so():
    async def scenario(runtime):
        handled = []
        ref = await runtime.spawn(Book(poison=handled.append), id="b")
        for number in range(30):
            await ref.call(Add(number))
        return len(handled)

    assert failure_of(scenario).endswith("Commits after 11 were not tried.")


def test_misuse_is_named(monkeypatch):
    async def idle(runtime):
        return 1

    async def broken(runtime):
        raise KeyError("mine")

    async def inside():
        crash_test(idle)

    with pytest.raises(ValueError, match="commits nothing"):
        crash_test(idle)
    with pytest.raises(KeyError, match="run with no crash"):
        crash_test(broken)
    with pytest.raises(RuntimeError, match="plain `def` test"):
        asyncio.run(inside())
    monkeypatch.setattr(crashes, "MAX_COMMITS", 2)
    with pytest.raises(ValueError, match="has 3 commits, over 2"):
        crash_test(charging([]))
