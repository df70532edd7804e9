"""Tools that need a person's approval."""

import asyncio
import math
from dataclasses import dataclass
from datetime import date

import pytest

from clickpen import (
    Answer,
    Budget,
    Chain,
    Context,
    Decision,
    Guardrail,
    Orchestrate,
    OutcomeUnknown,
    ReAct,
    run,
    tool,
)
from clickpen.flows import Block, Blocked, BudgetExceeded, FlowTool, Rewrite, SendBack
from clickpen.llm import Tool
from clickpen.testing import ScriptedModel, calls
from tests.flows.shop import Obedient, Shop, now, results

REPEAT = "it repeats a call that may already have taken effect"


class Person:
    """Gives these decisions in turn, each after `seconds`."""

    def __init__(self, *decisions, seconds=0):
        self.decisions, self.seconds, self.asked = list(decisions), seconds, []

    async def decide(self, approval):
        self.asked.append(approval)
        await asyncio.sleep(self.seconds)
        return self.decisions.pop(0)


async def use(function, *arguments, person, **options):
    """The results of one reply that calls this tool with each of these arguments."""
    name = Tool(function).name
    model = ScriptedModel(calls(*((name, each) for each in arguments)), "ok")
    await run(ReAct(model, tools=[function]), "go", approve=person.decide, **options)
    return results(model.chains[1])


async def test_rule_gets_validated_arguments_and_the_person_sees_defaults():
    @tool(approval=lambda day: day.weekday() > 4 and "it is at the weekend")
    async def book(day: date, seats: int = 2, within: float = math.inf):
        return "booked"

    person = Person(False)
    told = await use(book, {"day": "2026-01-02"}, {"day": "2026-01-03"}, person=person)
    assert told == ["booked", "Not run: denied by a person"]
    assert [(each.name, each.arguments, each.why) for each in person.asked] == [
        ("book", {"day": "2026-01-03", "seats": 2, "within": "Infinity"}, "it is at the weekend")
    ]


@dataclass(frozen=True)
class Clerk:
    limit: int


async def test_rule_may_be_async_and_take_the_context_and_all_arguments():
    async def beyond(clerk: Context[Clerk], **arguments):
        return arguments["n"] > clerk.limit

    person, pay = Person(True), tool(Shop().email, approval=beyond)
    assert await use(pay, {"n": 5}, {"n": 6}, person=person, context=Clerk(5)) == [
        "sent 5",
        "sent 6",
    ]
    assert [each.arguments for each in person.asked] == [{"n": 6}]


def test_rule_that_cannot_work_is_refused_at_once():
    with pytest.raises(TypeError, match=r"rule of email takes 'args', .* by name: n$"):
        Tool(tool(Shop().email, approval=lambda args: True))
    with pytest.raises(TypeError, match="approval is True, False or a function"):
        tool(Shop().email, approval="yes")


def test_renaming_a_tool_keeps_its_rule():
    guarded = tool(Shop().email, approval=True)
    assert Tool(tool(guarded, name="post")).approval is True
    assert Tool(tool(guarded, approval=False)).approval is False


async def test_invalid_arguments_bother_nobody():
    shop, person = Shop(), Person()
    told = await use(tool(shop.email, approval=True), {"n": "x"}, {}, "{", person=person)
    assert all("email did not run" in text for text in told)
    assert (person.asked, shop.started, len(told)) == ([], [], 3)


async def test_rule_that_raises_asks_the_person():
    shop, person = Shop(), Person(False)
    await use(tool(shop.email, approval=lambda n: 1 / n), {"n": 0}, person=person)
    assert person.asked[0].why == "its approval rule failed: ZeroDivisionError: division by zero"
    assert shop.started == []


async def test_rule_that_hangs_does_not_let_the_call_through():
    async def hangs():
        await asyncio.Event().wait()

    shop = Shop()
    (told,) = await use(tool(shop.email, approval=hangs), {"n": 1}, person=Person())
    assert (told[:8], shop.started, now()) == ("Not run:", [], 60)


async def test_without_anyone_to_ask_nothing_runs():
    shop = Shop()
    with pytest.raises(RuntimeError, match="refund needs approval, and there is nobody to ask"):
        await run(shop.agent(), "email 1; refund 500")
    assert shop.started == []


def guard(call):
    n = call.args["n"]
    verdicts = {666: SendBack("not that"), 667: Block("never"), 900: Rewrite({"n": 800})}
    return verdicts.get(n)


async def test_guards_rule_before_the_person():
    shop, person = Shop(), Person(True)
    guarded = Guardrail(shop.agent(), tools=[guard])
    await run(guarded, "refund 666; refund 900", approve=person.decide)
    assert ([each.arguments for each in person.asked], shop.started) == (
        [{"n": 800}],
        ["refund 800"],
    )


@pytest.mark.parametrize(
    ("edit", "told", "started"),
    [
        (500, "refunded 500", ["refund 500"]),
        (150, '[ran with the arguments {"n": 150}]\nEDITED\nrefunded 150', ["refund 150"]),
        (900, '[ran with the arguments {"n": 800}]\nEDITED\nrefunded 800', ["refund 800"]),
        (666, "EDITED\nNot run: not that", []),
    ],
)
async def test_edit_is_guarded_and_the_model_is_told(edit, told, started):
    shop, person = Shop(), Person(Decision(True, by="ann", why="less", arguments={"n": edit}))
    guarded = Guardrail(shop.agent(), tools=[guard])
    answer = await run(guarded, "refund 500", approve=person.decide)
    assert answer.startswith(told.replace("EDITED", "[the arguments were edited by ann: less]"))
    assert (shop.started, len(person.asked)) == (started, 1)


async def test_edit_that_is_not_valid_goes_back_to_the_person():
    shop = Shop()
    person = Person(Decision(True, arguments={"n": "x"}), Decision(True, arguments={"n": 150}))
    await run(shop.agent(), "email 1; refund 500", approve=person.decide)
    assert person.asked[1].why.startswith("the edit is not valid: InvalidArguments: refund did not")
    assert shop.started == ["email 1", "refund 150"]


async def test_edit_that_is_not_valid_and_is_made_again_ends_the_call():
    @tool(approval=True)
    async def book(day: date, seats: int = 2):
        return "booked"

    person = Person(*[Decision(True, arguments={"day": "soon"})] * 2)
    (told,) = await use(book, {"day": "2026-01-02"}, person=person)
    assert "book did not run. day: " in told


async def test_edit_that_a_guard_blocks_ends_the_run():
    shop, person = Shop(), Person(Decision(True, arguments={"n": 667}))
    with pytest.raises(Blocked, match="never"):
        await run(Guardrail(shop.agent(), tools=[guard]), "refund 500", approve=person.decide)
    assert shop.started == []


async def test_wait_is_not_on_the_clock_of_the_tools():
    agent, person = Shop().agent(tool_timeout=10), Person(True, seconds=3600)
    assert await run(agent, "pay 9; refund 500", approve=person.decide) == "paid 9 | refunded 500"


async def test_flow_as_a_tool_can_need_approval():
    model, person = Obedient(), Person(False)
    child = FlowTool(Answer(model), "child", "Works.", approval=lambda input: "secret" in input)
    answer = await run(ReAct(model, tools=[child]), "child hi; child secret", approve=person.decide)
    assert answer == "hi | Not run: denied by a person"


@pytest.mark.parametrize("kind", ["agent", "parent"])
async def test_budgets_clocks_stand_still_during_the_wait_and_then_go_on(kind):
    def budgeted(seconds):
        agent = getattr(Shop(), kind)(Obedient(1))
        return Budget(Budget(agent, seconds=seconds), seconds=seconds + 1)

    said, needs = ("child refund 500", 4) if kind == "parent" else ("refund 500", 2)
    person = Person(True, True, seconds=1000)
    assert await run(budgeted(needs + 0.5), said, approve=person.decide) == "refunded 500"
    with pytest.raises(BudgetExceeded, match="seconds"):
        await run(budgeted(needs - 0.5), said, approve=person.decide)
    assert now() == 2000 + needs + needs - 0.5


async def test_budget_counts_the_requests_of_others_during_a_wait():
    plan = ScriptedModel('{"value": ["refund 500", "loop"]}')

    class Looping(Obedient):
        async def request(self, chain, *rest):
            return await super().request(
                chain.user("email 1") if "loop" in chain.question else chain, *rest
            )

    flow = Budget(Orchestrate(plan, Shop().agent(Looping(1))), seconds=10)
    with pytest.raises(BudgetExceeded):
        await run(flow, "go", approve=Person(seconds=math.inf).decide)
    assert now() == 10


async def test_budgets_clock_goes_on_when_the_flow_that_waits_is_dropped():
    shop = Shop()
    plan = ScriptedModel('{"value": ["refund 500", "pay 5"]}')
    doomed = Budget(Orchestrate(plan, shop.agent()), requests=3)
    model = ScriptedModel(calls(("child", {"input": "go"})), calls(("pay", {"n": 50})))
    outer = ReAct(model, tools=[FlowTool(doomed, "child", "Works."), shop.pay])
    with pytest.raises(BudgetExceeded, match="10 seconds"):
        await run(Budget(outer, seconds=10), "go", approve=Person(seconds=math.inf).decide)
    assert (now(), shop.started) == (15, ["pay 5", "pay 50"])


async def repeats(function, *arguments, person, flow=lambda agent: agent):
    """The results of one reply for each of these arguments."""
    name = Tool(function).name
    model = ScriptedModel(*(calls((name, each)) for each in arguments), "ok")
    await run(flow(ReAct(model, tools=[function], tool_timeout=5)), "go", approve=person.decide)
    return results(model.chains[-1])


async def test_repeat_after_a_timeout_needs_approval_however_it_is_written():
    shop, person = Shop(), Person(False, False)
    await repeats(shop.pay, {"n": 9}, {"n": "9"}, {"n": 1}, '{ "n":9.0 }', person=person)
    assert (shop.started, [each.why for each in person.asked]) == (["pay 9", "pay 1"], [REPEAT] * 2)


async def test_repeat_of_a_safe_call_needs_none():
    shop = Shop()
    await repeats(tool(shop.pay, idempotent=True), {"n": 9}, {"n": 9}, person=Person())
    assert shop.started == ["pay 9", "pay 9"]


async def test_tool_can_say_that_its_outcome_is_unknown_and_a_success_ends_the_doubt():
    errors = [OutcomeUnknown("no reply from the bank")]

    async def charge():
        if errors:
            raise errors.pop()
        return "charged"

    person = Person(True)
    told = await repeats(charge, {}, {}, {}, person=person)
    assert told[0].endswith("it may or may not have taken effect.")
    assert (told[1:], len(person.asked)) == (["charged", "charged"], 1)


async def test_repeat_is_noticed_both_as_it_was_written_and_as_it_ran():
    def flow(agent):
        return Guardrail(agent, tools=[lambda call: Rewrite({"n": min(call.args["n"], 9)})])

    shop, person = Shop(), Person(False, False)
    await repeats(shop.pay, {"n": 20}, {"n": 20}, {"n": 9}, person=person, flow=flow)
    assert (shop.started, len(person.asked)) == (["pay 9"], 2)


async def test_doubt_is_known_from_a_chain_that_was_kept_as_dictionaries():
    shop, person = Shop(), Person(False, False)
    agent, chain = shop.agent(tool_timeout=5), Chain()
    for _ in range(3):
        outcome = await run(agent, chain.user("pay 9"), approve=person.decide, full=True)
        chain = Chain.from_openai(outcome.chain.to_openai())
    assert (shop.started, len(person.asked)) == (["pay 9"], 2)
