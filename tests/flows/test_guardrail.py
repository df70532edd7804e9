import asyncio

import pytest

from clickpen import (
    Answer,
    Budget,
    Chain,
    Context,
    Guardrail,
    ReAct,
    Reflect,
    Runtime,
    keep,
    reply,
    run,
)
from clickpen.flows import (
    Block,
    Blocked,
    BudgetExceeded,
    FlowTool,
    GetAnswer,
    Rewrite,
    SendBack,
    TurnLimit,
)
from clickpen.llm import Assistant, Reply, ToolCall
from clickpen.testing import ScriptedModel, calls
from tests.flows.test_react import supervised
from tests.flows.watching import watch


class Bank:
    def __init__(self):
        self.paid = []

    def pay(self, amount: int):
        self.paid.append(amount)
        return "paid"

    def agent(self, *lines):
        return ReAct(ScriptedModel(*lines), tools=[self.pay])


def pay(*amounts):
    return calls(*(("pay", {"amount": amount}) for amount in amounts))


async def test_p21_slow_input_check_lets_no_text_out_and_no_tool_run():
    async def reject(text):
        await asyncio.sleep(1)
        return Block("off topic")

    bank = Bank()
    seen = await watch(
        Guardrail(bank.agent(Assistant("Sure", pay(5).calls)), input=[reject]), "Pay"
    )
    assert (seen.said, bank.paid, list(seen.partial.chain)) == ([], [], [])
    assert (type(seen.error), seen.error.stage, seen.error.reason) == (
        Blocked,
        "input",
        "off topic",
    )


async def test_input_is_rewritten_in_order_in_every_new_message():
    model = ScriptedModel("ok")
    checks = [lambda text: Rewrite(text.replace("4242", "#")), lambda text: Rewrite(text + "!")]
    earlier = Chain().user("old").assistant("fine")
    await run(Guardrail(Answer(model), input=checks), earlier.user("card 4242").user("yes 4242"))
    assert model.chains == [earlier.user("card #!").user("yes #!")]


def no_secret(text):
    return SendBack("Leave out the code.") if "4242" in text else None


async def test_output_is_sent_back_and_nothing_unchecked_reaches_anyone():
    bank = Bank()
    agent = bank.agent(Assistant("Using 4242", pay(5).calls), "Paid with 4242", "Paid.")
    seen = await watch(Guardrail(agent, output=[no_secret]), "Pay")
    assert (seen.said, seen.outcome.output, bank.paid) == (["Paid."], "Paid.", [5])
    assert "Leave out the code." in agent.model.chains[-1][-1].text
    assert str(seen.outcome.chain) == (
        'user: Pay\ncall: pay({"amount": 5})\nresult: paid\nassistant: Paid.'
    )
    assert seen.outcome.usage.requests == 3


async def test_output_that_stays_wrong_is_blocked_and_the_payment_is_not_forgotten():
    agent = Bank().agent(pay(5), *["4242"] * 9)
    seen = await watch(Guardrail(agent, output=[no_secret], corrections=1), "Pay")
    assert (seen.said, seen.error.stage, len(agent.model.chains)) == ([], "output", 3)
    assert str(seen.partial.chain) == 'user: Pay\ncall: pay({"amount": 5})\nresult: paid'


async def test_call_for_the_answer_gets_the_checked_one():
    guarded = Guardrail(Bank().agent("4242"), output=[lambda text: Rewrite("####")])
    async with Runtime() as runtime:
        ref = await runtime.spawn(guarded, "Code?")
        await asyncio.sleep(0)
        assert await ref.call(GetAnswer()) == "####"


def cap(call, most: Context[int]):
    amount = call.args["amount"]
    if amount < 0:
        return SendBack("No negative amounts.")
    return Rewrite({"amount": most}) if amount > most else None


async def test_tool_calls_pass_are_rewritten_or_go_back_each_on_its_own():
    bank = Bank()
    agent = bank.agent(pay(5, 900, -1), "ok")
    seen = await watch(Guardrail(agent, tools=[cap]), "Pay", context=100)
    assert sorted(bank.paid) == [5, 100]
    assert [m.text for m in seen.outcome.chain[2:5]] == [
        "paid",
        '[ran with the arguments {"amount": 100}]\npaid',
        "Not run: No negative amounts.",
    ]
    assert [s.args["amount"] for s in seen.said if isinstance(s, ToolCall)] == [5, 100]


async def test_outer_guard_sees_the_rewritten_call_at_any_depth():
    bank, seen = Bank(), []
    inner = Guardrail(bank.agent(pay(900), "done"), tools=[cap])
    boss = ReAct(ScriptedModel(calls(("clerk", {"input": "pay"})), "ok"), tools=[clerk(inner)])
    await run(Guardrail(boss, tools=[lambda call: seen.append(call.args)]), "Pay", context=100)
    assert (seen, bank.paid) == ([{"input": "pay"}, {"amount": 100}], [100])


def clerk(flow):
    return FlowTool(flow, "clerk", "Pays.")


@pytest.mark.parametrize(
    ("check", "error"),
    [
        (lambda call: Block("no"), Blocked),
        (lambda call: 1 / 0, ZeroDivisionError),
        (lambda call: False, TypeError),
        (lambda call: Rewrite("100"), TypeError),
    ],
)
async def test_no_call_of_a_reply_runs_if_a_check_blocks_or_goes_wrong(check, error):
    bank = Bank()
    guarded = Guardrail(
        bank.agent(pay(1, 2), "ok"), tools=[lambda c: check(c) if c.args["amount"] == 2 else None]
    )
    seen = await watch(guarded, "Pay")
    assert (type(seen.error), bank.paid, seen.said) == (error, [], [])
    seen.partial.chain.check()


def redact(text):
    return Rewrite(text.replace("4242", "#"))


async def test_no_flow_around_a_guard_keeps_or_shows_the_raw_input():
    bank, critic = Bank(), ScriptedModel('{"feedback": "", "accepted": true}')
    inner = Guardrail(bank.agent(pay(5), "Paid."), input=[redact])
    flow = Guardrail(Reflect(inner, critic), output=[no_secret])
    chain = (await run(flow, "Card 4242", full=True)).chain
    assert "4242" not in f"{chain}{critic.chains}" and "result: paid" in str(chain)
    earlier = Chain().user("Hi").assistant("Hello")
    blocking = Budget(Guardrail(bank.agent(), input=[no_secret]), requests=9)
    assert (await watch(blocking, earlier.user("4242"))).partial.chain == earlier


async def test_question_is_checked_however_the_checks_and_the_history_are_given():
    guarded = Guardrail(Bank().agent("ok"), input=filter(None, [no_secret]))
    with pytest.raises(Blocked):
        await run(guarded, Chain().user("4242").assistant("Sure"))


async def test_listener_of_ones_own_cannot_wave_work_past_a_guard_or_budget():
    def logging(agent):
        return supervised(agent, lambda state, request: keep(reply(request, None)))

    bank = Bank()
    with pytest.raises(Blocked):
        await run(Guardrail(logging(bank.agent(pay(5))), tools=[lambda call: Block("no")]), "Pay")
    with pytest.raises(BudgetExceeded):
        await run(Budget(logging(bank.agent(pay(5))), requests=0), "Pay")
    assert bank.paid == []


@pytest.mark.parametrize(
    "said", [Reply(Assistant("4242"), finish="refusal"), Assistant("4242", pay(5).calls), "4242"]
)
async def test_error_carries_no_unchecked_words(said):
    model = ScriptedModel(*[said] * 9)
    agent = ReAct(model, tools=[Bank().pay], max_turns=1, output=int)
    seen = await watch(Guardrail(agent, output=[no_secret]), "Pay")
    assert "4242" not in f"{seen.error} {getattr(seen.error, 'chain', '')} {seen.partial.chain}"
    assert not isinstance(seen.error, TurnLimit) or "result: paid" in str(seen.error.chain)
