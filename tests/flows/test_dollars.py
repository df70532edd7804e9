"""A budget in dollars."""

from dataclasses import replace

import pytest

from clickpen import Answer, Budget, ReAct, Runtime, load_model, run, tool
from clickpen.flows import BudgetExceeded, FlowTool
from clickpen.llm import Assistant, ModelError, ModelWrapper, Price, Reply, Usage
from clickpen.testing import ScriptedModel, calls, crash_test, explore
from tests.durable.machines import status_is

PRICE = Price(input=1, output=0)
DIME = Usage(1, 100_000, 5)


@tool(idempotent=True)
def look() -> str:
    """Look around."""
    return "nothing"


LOOK = Reply(calls(("look", {})), DIME)
DONE = Reply(Assistant("Done."), DIME)


def paid(*lines, **options):
    return ScriptedModel(*lines, price=PRICE, **options)


def looker(model, **fields):
    return ReAct(model, tools=[look], **fields)


async def test_ten_dimes_spend_a_dollar():
    with pytest.raises(BudgetExceeded, match=r"the budget of \$1\.00 is spent") as caught:
        await run(Budget(looker(model := paid(*[LOOK] * 20)), dollars=1), "Go")
    assert len(model.chains) == 10 and caught.value.usage.dollars == pytest.approx(1)
    caught.value.chain.check()


async def test_an_answer_that_passes_the_limit_is_kept_and_zero_allows_no_request():
    outcome = await run(Budget(Answer(paid(DONE)), dollars=0.01), "Go", full=True)
    assert (outcome.output, outcome.usage.dollars) == ("Done.", 0.1)
    with pytest.raises(BudgetExceeded):
        await run(Budget(Answer(paid()), dollars=0), "Go")


@pytest.mark.parametrize("dollars", [-1, float("nan"), "2", True])
def test_a_bad_limit_is_refused(dollars):
    with pytest.raises((TypeError, ValueError), match="a Budget's"):
        Budget(Answer(paid()), dollars=dollars)


@pytest.mark.parametrize(
    "flow",
    [
        Answer(ScriptedModel()),
        Answer(paid(fallback=ScriptedModel())),
        ReAct(paid(), tools=[FlowTool(Answer(ScriptedModel()), "clerk", "Helps.")]),
    ],
)
def test_a_model_with_no_price_is_refused_when_the_budget_is_made(flow):
    with pytest.raises(ModelError, match="needs a price for ScriptedModel"):
        Budget(flow, dollars=1)


def test_listed_and_free_models_need_no_price():
    for name in ("openai:gpt-4o", "anthropic:claude-sonnet-4-5", "ollama:qwen3", "local"):
        assert Budget(Answer(name), dollars=1).dollars == 1
    with pytest.raises(ModelError, match=r"load_model\('openai:mine', price=Price"):
        Budget(Answer("openai:mine"), dollars=1)
    Budget(Answer(load_model("openai:mine", price=PRICE)), dollars=1)


@pytest.mark.parametrize("kind", [Answer, ReAct])
async def test_an_unpriced_model_that_a_hook_chooses_gets_no_request(kind):
    other = ScriptedModel(DONE)
    flow = kind(paid(), before_model=[lambda request: replace(request, model=other)])
    with pytest.raises(ModelError, match="needs a price"):
        await run(Budget(Budget(flow, requests=5), dollars=1), "Go")
    assert not other.chains


async def test_a_reply_with_no_tokens_is_not_taken_as_free():
    model = paid(LOOK, calls(("look", {})), DONE)
    with pytest.raises(ModelError, match="a reply of ScriptedModel has no cost"):
        await run(Budget(looker(model), dollars=1), "Go")
    assert len(model.chains) == 2


def test_the_cost_survives_a_crash_at_any_commit():
    machine = Budget(looker(paid(LOOK, LOOK, DONE)), dollars=0.2)

    async def scenario(runtime: Runtime):
        ref = await runtime.spawn(machine, "Go", id="a")
        try:
            await ref.result()
        except BudgetExceeded as error:
            return error.usage.requests, error.usage.dollars

    assert crash_test(scenario) == (2, 0.2)


def test_the_explorer_spends_the_budget():
    def at_most_one_request(now):
        return now.data.usage.requests <= 1

    def findings(dollars):
        machine = Budget(looker(paid()), dollars=dollars)
        report = explore(machine, invariants=[at_most_one_request], walks=0)
        return report.cut, [finding.kind for finding in report.findings]

    assert findings(0.01) == (None, [])
    assert findings(0.02) == (None, ["invariant"])


async def test_a_wrapped_model_is_charged_once_at_the_inner_price():
    outcome = await run(Budget(Answer(ModelWrapper(paid(DONE))), dollars=1), "Go", full=True)
    assert outcome.usage.dollars == 0.1
    with pytest.raises(ModelError, match="needs a price"):
        Budget(Answer(ModelWrapper(ScriptedModel())), dollars=1)


async def test_a_limit_that_a_deploy_adds_ignores_earlier_unpriced_replies(tmp_path):
    @tool(approval=True)
    def gated() -> str:
        return "ok"

    first = ScriptedModel(Reply(calls(("gated", {})), DIME))
    async with Runtime(store=tmp_path / "runs.db") as runtime:
        await runtime.spawn(Budget(ReAct(first, tools=[gated]), requests=9), "Go", id="a")
        await status_is(runtime, "a", "waiting")
    model = paid(*[LOOK] * 9)
    async with Runtime(store=tmp_path / "runs.db") as runtime:
        ref = await runtime.get("a", Budget(ReAct(model, tools=[gated, look]), dollars=0.2))
        await ref.approve()
        with pytest.raises(BudgetExceeded, match=r"\$0\.20"):
            await ref.result()
    assert len(model.chains) == 2
