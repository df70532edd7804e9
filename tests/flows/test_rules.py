"""Rules under a Guardrail. tests/behaviour and tests/durable have them on stores and Temporal."""

import asyncio
import math
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import pytest

from clickpen import (
    Answer,
    Chain,
    Context,
    Conversation,
    Decision,
    Done,
    Failed,
    Guardrail,
    Live,
    Machine,
    Memory,
    ReAct,
    Runtime,
    Team,
    ToolReturn,
    approval,
    ask_user,
    goto,
    keep,
    run,
    state,
    task,
    tool,
)
from clickpen.flows import Blocked, CancelTurn, FlowTool, Rewrite
from clickpen.llm import Assistant, Tool, ToolCall, ToolResult
from clickpen.rules import Ask, Block, Past, SendBack, Verdict, rule
from clickpen.runtime import Emitted
from clickpen.testing import Driver, ScriptedModel, calls
from tests.flows.shop import Obedient, Restarting, Shop, results
from tests.released.v0_1.copied.react import ReAct as CopiedReAct


def total(past, name="pay"):
    return sum(call.args["n"] for call in past.calls(name))


def limit(verdict=SendBack, name="pay"):
    @rule(name)
    def within_limit(n: int, past: Past):
        return verdict("over 100 in all") if n + total(past, name) > 100 else None

    return within_limit


def watching(seen, *tools):
    @rule(*tools)
    def watch(past: Past):
        seen[:] = [past]

    return watch


def statuses(past):
    return [(call.name, call.status) for call in past.calls()]


@pytest.mark.parametrize("options", [{}, {"max_parallel": 1}, {"start_early": True}])
async def test_three_calls_in_one_reply_cannot_pass_a_limit_together(options):
    agent = Guardrail((shop := Shop()).agent(tool_timeout=None, **options), rules=[limit()])
    outcome = await run(agent, "pay 40; pay 40; pay 40; pay 20", full=True)
    assert shop.started == ["pay 40", "pay 40", "pay 20"]
    assert results(outcome.chain)[2] == "Not run: over 100 in all"


@pytest.mark.parametrize("inside", [False, True])
async def test_three_children_side_by_side_cannot_either_wherever_the_guard_sits(inside):
    shop, rules = Shop(), [limit()]
    child = Guardrail(shop.agent(), rules=rules) if inside else shop.agent()
    agent = ReAct(Obedient(), tools=[FlowTool(child, "child", "Works.")])
    await run(agent if inside else Guardrail(agent, rules=rules), "; ".join(["child pay 40"] * 3))
    assert shop.started == ["pay 40", "pay 40"]


@pytest.mark.parametrize("inside", [False, True])
async def test_the_past_spans_turns_summaries_and_restarts(inside):
    shop, rules, writer = Shop(), [limit()], ScriptedModel(*["A summary."] * 9)
    agent = Guardrail(shop.agent(), rules=rules) if inside else shop.agent()
    chat = Conversation(agent, summarize_at=1, keep=1, model=writer)
    async with Restarting().running(chat if inside else Guardrail(chat, rules=rules)) as world:
        answers = []
        for message in ("pay 50", "pay 45", "pay 10", "pay 5"):
            answers.append(await world.ref.call(message))
            await world.restart()
    assert answers == ["paid 50", "paid 45", "Not run: over 100 in all", "paid 5"]


async def test_the_past_spans_a_handoff_whose_filter_hides_it():
    shop = Shop()
    first = ScriptedModel(calls(("pay", {"n": 50})), calls(("transfer_to_b", {})))
    agents = {"a": shop.agent(first), "b": Guardrail(shop.agent(), rules=[limit()])}
    team = Team(agents, {"a": ["b"]}, filter=lambda chain: Chain().user("pay 51"))
    assert await run(team, "Go") == "Not run: over 100 in all"


@pytest.mark.parametrize("how", ["restart", "timeout", "cancel", "idempotent"])
async def test_a_call_of_unknown_outcome_counts(how):
    shop, seen = Shop(), []
    tools = [tool(shop.pay, idempotent=how == "idempotent")]
    agent = ReAct(
        Obedient(), tools=tools, tool_timeout=None if how in ("restart", "cancel") else 10
    )
    chat = Conversation(Guardrail(agent, rules=[watching(seen), limit()]))
    async with Restarting().running(chat) as world:
        await world.ref.cast("pay 60")
        await world.settle()
        if how == "restart":
            await world.restart()
        if how == "cancel":
            await world.ref.call(CancelTurn())
        assert (await world.ref.call("pay 50")).endswith("Not run: over 100 in all")
    assert statuses(seen[0]) == [("pay", "unknown")]


async def test_a_call_that_was_denied_sent_back_or_invalid_does_not_count_but_a_failed_one_does():
    @tool(approval=lambda n: n == 70)
    async def pay(n: int):
        if n == 10:
            raise ConnectionError("reset")

    seen = []
    wanted = [calls(("pay", {"n": n})) for n in (70, 101, "many", 10, 90, 1)]
    agent = ReAct(ScriptedModel(*wanted, "ok"), tools=[pay])
    guarded = Guardrail(agent, rules=[watching(seen), limit()])
    texts = results((await run(guarded, "Go", approve=lambda a: False, full=True)).chain)
    assert [(call.args, call.status, call.result) for call in seen[0].calls(pay)] == [
        ({"n": 10}, "failed", "ConnectionError: reset"),
        ({"n": 90}, "done", "null"),
    ]
    assert ("valid integer" in texts[2], texts[5]) == (True, "Not run: over 100 in all")


async def test_ask_needs_an_approval_of_those_very_arguments_and_it_is_used_once():
    shop, seen = Shop(), []
    chat = Conversation(Guardrail(shop.agent(), rules=[watching(seen), limit(Ask, "email")]))
    async with Restarting().running(chat) as world:
        for decide in (world.ref.approve, world.ref.deny):
            await world.ref.cast("email 150")
            (asked,) = await world.approvals()
            assert (asked.arguments, asked.why) == ({"n": 150}, "within_limit: over 100 in all")
            await world.restart()
            await decide(by="ann")
        await world.settle()
    assert shop.started == ["email 150"]
    assert [call.approval for call in seen[0].calls()] == [Decision(True, by="ann")]


async def test_rules_are_asked_again_after_an_edit():
    agent = Guardrail((shop := Shop()).agent(), rules=[limit(name="refund")])
    edit = Decision(True, arguments={"n": 900})
    model = ScriptedModel(calls(("refund", {"n": 5})), lambda chain: chain[-1].text)
    asking = Guardrail(ReAct(model, tools=[tool(shop.refund, approval=True)]), rules=agent.rules)
    assert (await run(asking, "Go", approve=lambda asked: edit)).endswith("over 100 in all")
    assert not shop.started


async def test_the_model_is_told_which_edited_arguments_a_rule_sent_back():
    @rule("email")
    def not_13(n: int) -> SendBack | None:
        return SendBack("It is unlucky.") if n == 13 else None

    guarded = Guardrail(Shop().agent(), rules=[limit(Ask, "email"), not_13])
    told = await run(guarded, "email 150", approve=lambda _: Decision(True, arguments={"n": 13}))
    assert told.endswith('Not run: with the arguments {"n": 13}: It is unlucky.')


async def test_an_invalid_edit_of_a_call_that_a_rule_held_goes_back_to_the_person():
    shop, asked = Shop(), []

    def decide(request):
        asked.append(request.why)
        return Decision(True, arguments={"n": "$120" if len(asked) == 1 else 120})

    await run(Guardrail(shop.agent(), rules=[limit(Ask, "email")]), "email 150", approve=decide)
    assert asked[1].startswith("the edit is not valid")
    assert (len(asked), shop.started) == (2, ["email 120"])


async def test_an_edit_that_a_guard_then_changes_is_not_what_was_approved():
    shop, asked = Shop(), []

    def decide(request):
        asked.append(request.arguments["n"])
        return Decision(True, arguments={"n": 200}) if len(asked) == 1 else False

    def double(call):
        return Rewrite({"n": call.args["n"] * 2})

    agent = Guardrail(shop.agent(), tools=[double], rules=[limit(Ask, "email")])
    await run(agent, "email 75", approve=decide)
    assert (asked, shop.started) == ([150, 400], [])


async def test_rules_are_asked_again_after_days_of_waiting_for_approval():
    shop = Shop()

    @rule("refund")
    def not_after_mail(past):
        return SendBack("mail has gone out") if past.calls("email") else None

    model = ScriptedModel(
        calls(("child", {"input": "refund 500"}), ("slow", {"input": "Go"})), "ok"
    )
    mailer = ScriptedModel(calls(("pay", {"n": 50})), calls(("email", {"n": 1})), "sent")
    tools = [FlowTool(shop.agent(), "child", "Go."), FlowTool(shop.agent(mailer), "slow", "Go.")]
    agent = Guardrail(ReAct(model, tools=tools), rules=[not_after_mail])
    async with Restarting().running(agent, "Go") as world:
        await asyncio.sleep(200_000)
        await world.ref.approve()
        assert results((await world.ref.result()).chain)[0] == "Not run: mail has gone out"
    assert shop.started == ["pay 50", "email 1"]


async def test_a_queued_call_is_judged_on_the_results_before_it():
    @rule("email")
    def not_after_a_payment(past):
        return Ask("it was paid") if any(c.status == "done" for c in past.calls("pay")) else None

    agent = Guardrail((shop := Shop()).agent(max_parallel=1), rules=[not_after_a_payment])
    assert "denied" in await run(agent, "pay 1; email 1", approve=lambda asked: False)
    assert shop.started == ["pay 1"]


@pytest.mark.parametrize("depth", [0, 1])
async def test_block_ends_the_guardrail_that_has_the_rule_before_any_call_of_the_reply_starts(
    depth,
):
    shop = Shop()
    inner = Guardrail(shop.agent(), rules=[rule("email")(lambda: None)])
    flow = ReAct(Obedient(), tools=[FlowTool(inner, "child", "Works.")]) if depth else inner
    model = ScriptedModel(calls(("email", {"n": 1}), ("pay", {"n": 500})))
    if not depth:
        flow = Guardrail(shop.agent(model), rules=inner.rules)
    with pytest.raises(Blocked, match="over 100 in all"):
        await run(Guardrail(flow, rules=[limit(Block)]), "child pay 500")
    assert not shop.started


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda n: 1 / 0, "ZeroDivisionError"),
        (lambda n: n > 5, "a rule returns None to pass"),
        (lambda past: past.calls("pya"), "no tool or task is called 'pya'"),
    ],
)
async def test_a_rule_that_fails_stops_the_call_and_says_so(function, problem):
    answer = await run(Guardrail((shop := Shop()).agent(), rules=[rule("pay")(function)]), "pay 1")
    assert answer.startswith("Not run: the rule <lambda> failed, so the call was stopped: ")
    assert problem in answer
    assert not shop.started


async def test_each_verdict_is_in_the_stream_even_from_a_muted_flow():
    agent = Guardrail(Shop().agent(), rules=[limit()], output=[lambda text: None])
    async with Runtime() as runtime:
        ref = await runtime.spawn(agent, "pay 1; pay 100")
        emitted = [update.value async for update in ref.stream() if isinstance(update, Emitted)]
    assert emitted == [Verdict("within_limit", "send_back", "over 100 in all", "pay", "c1_1")]


@dataclass(frozen=True)
class Customer:
    limit: Decimal


@dataclass(frozen=True)
class Verified:
    yes: bool = False


async def test_a_rule_takes_validated_arguments_the_call_the_context_and_the_callers_memory():
    got = []

    async def verify(verified: Memory[Verified]) -> ToolReturn:
        return ToolReturn("ok", memory=Verified(True))

    async def refund(amount: Decimal, note: str = "none") -> None: ...

    @rule(refund)
    def everything(amount, call: ToolCall, who: Context[Customer], v: Memory[Verified], **rest):
        got[:] = amount, call.arguments, who.limit, v.yes, rest

    child = ReAct(ScriptedModel(calls(("refund", {"amount": "1.10"})), "ok"), tools=[refund])
    model = ScriptedModel(calls(("verify", {})), calls(("child", {"input": "Go"})), "ok")
    agent = ReAct(model, tools=[verify, FlowTool(child, "child", "Works.")])
    await run(Guardrail(agent, rules=[everything]), "Go", context=Customer(Decimal(5)))
    assert got == [Decimal("1.10"), '{"amount": "1.10"}', Decimal(5), True, {"note": "none"}]


async def test_said_has_what_the_user_said_and_not_what_a_model_told_a_child():
    seen, shop = [], Shop()
    wanted = calls(("ask_user", {"question": "Sure?"})), calls(("child", {"input": "email 1"}))
    tools = [ask_user, FlowTool(shop.agent(), "child", "Works.")]
    agent = ReAct(ScriptedModel("Hi.", *wanted, "ok", "ok"), tools=tools)
    async with Restarting().running(Conversation(Guardrail(agent, rules=[watching(seen)]))) as w:
        for message in ("Hello.", "Send it.", "This one waits."):
            await w.ref.cast(message)
        await w.settle()
        await w.ref.call("Yes.")
    assert seen[0].said == ["Hello.", "Send it.", "Yes."]
    assert statuses(seen[0]) == [("ask_user", "done"), ("child", "running")]


async def test_a_rule_covers_a_flow_and_a_tool_from_a_schema():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    tools = [Tool.from_schema("pay", "Pays.", schema, lambda arguments: "paid")]
    tools.append(FlowTool(Answer(ScriptedModel()), "child", "Works."))
    secret = rule("child")(lambda input: SendBack("no secrets") if "secret" in input else None)
    agent = Guardrail(ReAct(Obedient(), tools=tools), rules=[limit(), secret])
    answer = await run(agent, "pay 70; pay 70; child a secret")
    assert answer == "paid | Not run: over 100 in all | Not run: no secrets"


async def test_rules_hold_for_a_copy_of_the_released_agent():
    shop = Shop()
    agent = Guardrail(CopiedReAct(Obedient(), tools=[shop.email]), rules=[limit(Ask, "email")])
    decisions = iter([False, True])
    await run(agent, "email 60; email 61; email 62", approve=lambda asked: next(decisions))
    assert shop.started == ["email 60", "email 62"]


class Payer(Machine[list[int], list[Any], list[Any]]):
    """Pays each amount in turn. It asks a person itself about an amount of 99."""

    def init(self, amounts):
        return goto(self.paying, self._next(amounts[0]), data=[amounts, []])

    @state
    def paying(self, event, data):
        amounts, log = data
        if isinstance(event, Done) and isinstance(event.value, Decision):
            return keep(task(self.pay, amounts[0]))
        log = [*log, str(event.error) if isinstance(event, Failed) else event.value]
        if len(amounts) == 1:
            return self.stop(log)
        return keep(self._next(amounts[1]), data=[amounts[1:], log])

    def _next(self, n):
        return approval("pay", {"n": n}) if n == 99 else task(self.pay, n)

    async def pay(self, n: int) -> str:
        return f"paid {n}"


async def test_a_rule_can_name_a_task_of_ones_own_machine():
    assert await run(Guardrail(Payer(), rules=[limit(name=Payer.pay)]), [60, 60, 40]) == [
        "paid 60",
        "the tool call was blocked: over 100 in all",
        "paid 40",
    ]
    with pytest.raises(Blocked):
        await run(Guardrail(Payer(), rules=[limit(Block)]), [60, 60])


def test_a_task_waits_for_the_approval_that_a_rule_asks_for_unless_its_machine_has_it():
    driver = Driver(Guardrail(Payer(), rules=[limit(Ask)]), [101, 102, 103, 99])
    driver.decide(Decision(False, by="mo", why="no"))
    driver.decide(Decision(True, arguments={"n": 1}))
    driver.restart()
    assert (driver.approvals[0].arguments, driver.tasks) == ({"n": 103}, [])
    for _ in range(2):
        driver.decide(True)
        driver.finish("pay", "paid")
    assert [text.rpartition("blocked: ")[2] for text in driver.result.output] == [
        "denied by mo: no",
        "a task's arguments cannot be edited",
        "paid",
        "paid",
    ]


def live(db: Live[Shop]): ...
async def waits(): ...


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: [rule("pya")(lambda: None)], ValueError, r"names 'pya'.*'pay'"),
        (lambda: [rule("pay")(lambda m: None)], TypeError, "takes 'm'.* of pay are n"),
        (lambda: [rule("pay")(lambda m=1: None)], TypeError, "takes 'm'"),
        (lambda: [lambda n: None], TypeError, "is no rule"),
        (lambda: [rule(lambda n: None)], TypeError, "a bare @rule"),
        (limit, TypeError, r"write rules=\[one_rule\]"),
        (lambda: [rule(["pay"])], TypeError, "its function or its name"),
        (lambda: [rule("pay")(live)], TypeError, "takes no client"),
        (lambda: [rule("pay")(waits)], TypeError, "is async"),
    ],
)
def test_a_mistake_in_a_rule_is_an_error_when_the_agent_is_made(make, error, message):
    with pytest.raises(error, match=message):
        Guardrail(Shop().agent(), rules=make())


def test_a_rule_can_be_called_on_the_past_of_a_chain():
    chain = Chain().user("Go")
    for n in range(5):
        call = ToolCall("c", "pay" if n % 2 else "look", f'{{"n": {n * 20}}}')
        chain = chain.add(Assistant(calls=(call,)), ToolResult("c", f'{{"id": {n}}}'))
    past = Past.of(chain)
    assert (limit()(20, past), limit()(21, past)) == (None, SendBack("over 100 in all"))
    every = past.calls("pay", "look")
    assert [call.json["id"] for call in every] == [0, 1, 2, 3, 4]
    for index in (0, -1, 3, slice(1, 3), slice(-2, None), slice(None, None, -2), slice(9, None)):
        assert repr(every[index]) == repr(list(every)[index])
    assert (past.calls("other") == [], past.said[-1]) == (True, "Go")


def test_an_agent_without_rules_keeps_no_record():
    assert Driver(Guardrail(Shop().agent()), "Go").snapshots[0].record is None


async def test_nan_cannot_slip_past_a_comparison_or_spoil_a_sum():
    paid = []

    def pay(n: float, parts: list[float] = (), ceiling: float = math.nan):
        paid.append(n)

    orders = ['{"n": "nan"}', '{"n": 1, "parts": ["NaN"]}', '{"n": 500}', '{"n": 5}']
    reply = Assistant("", tuple(ToolCall(f"c{at}", "pay", text) for at, text in enumerate(orders)))
    agent = Guardrail(ReAct(ScriptedModel(reply, "ok"), tools=[pay]), rules=[limit()])
    chain = (await run(agent, "Go", full=True)).chain
    assert paid == [5]
    assert "n: it is not a number" in results(chain)[0]


def test_a_tool_cannot_escape_its_rule_under_another_name():
    def pay(n: int): ...

    alias = tool(pay, name="send_money")
    agent = ReAct(Obedient(), tools=[pay, alias])
    with pytest.raises(ValueError, match="send_money is the same function"):
        Guardrail(agent, rules=[limit(name=pay)])
    Guardrail(agent, rules=[rule(pay, alias)(lambda: None), limit(name="pay")])


def test_the_approval_of_a_task_that_is_then_stopped_is_not_left_for_another():
    verdicts = iter([Ask("first"), SendBack("not now"), Ask("second")])
    driver = Driver(Guardrail(Payer(), rules=[rule("pay")(lambda: next(verdicts))]), [5, 5])
    driver.decide(True)
    assert (len(driver.approvals), driver.tasks) == (1, [])


async def test_a_handoff_that_a_rule_sends_back_does_not_happen():
    first = ReAct(ScriptedModel(calls(("transfer_to_second", {})), "first"))
    team = Team({"first": first, "second": ReAct(ScriptedModel("second"))}, {"first": ["second"]})
    stay = rule("transfer_to_second")(lambda: SendBack("no"))
    assert await run(Guardrail(team, rules=[stay]), "Go") == "first"


async def test_a_base_exception_from_a_rule_ends_the_child_and_does_not_hang_the_run():
    @rule("email")
    def cancelled(n):
        if n == 2:
            raise asyncio.CancelledError

    shop = Shop()
    agent = Guardrail(shop.parent(), rules=[cancelled])
    assert "CancelledError" in await run(agent, "child email 2")
    assert shop.started == []


@pytest.mark.parametrize("field", ["input", "tools", "output"])
def test_a_rule_is_refused_as_a_check(field):
    with pytest.raises(TypeError, match=f"within_limit is a rule: .* rules=, and not in {field}="):
        Guardrail(Shop().agent(), **{field: [limit()]})


def test_a_rule_around_a_flow_with_no_tools_says_so():
    with pytest.raises(ValueError, match=r"no such tool or task\. It has none\."):
        Guardrail(ReAct(ScriptedModel()), rules=[limit()])
