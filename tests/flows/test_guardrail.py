import asyncio

import pytest

from clickpen import (
    Answer,
    Assistant,
    Block,
    Blocked,
    Chain,
    Context,
    FlowTool,
    GetAnswer,
    Guardrail,
    ReAct,
    Rewrite,
    Runtime,
    SendBack,
    ToolCall,
    run,
)
from clickpen.testing import ScriptedModel, calls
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
    assert (seen.said, bank.paid, seen.partial) == ([], [], None)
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
