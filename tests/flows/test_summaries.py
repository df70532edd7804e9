"""Summaries inside the loop, and typed answers beside tools."""

import asyncio
from dataclasses import dataclass

import pytest

from clickpen import Answer, Budget, Chain, Conversation, Guardrail, Model, ReAct, Runtime, run
from clickpen.flows import BudgetExceeded
from clickpen.flows.summary import chain_tokens
from clickpen.llm import Assistant, ChainTooLong, ModelError, Reply, ToolCall, ToolResult, Usage
from clickpen.runtime import PartialOutput
from clickpen.testing import ScriptedModel, calls, explore

TASK = "Read every page, and keep this  exact wording."


class Reader(Model):
    """Reads `pages` pages, and refuses any chain of more than `window` tokens."""

    def __init__(self, pages, window=10**9, summary="So far, so good."):
        self.pages, self.window, self.summary = pages, window, summary
        self.chains, self.summaries = [], []

    async def request(self, chain, tools, schema, on_text):
        await asyncio.sleep(1)
        if chain_tokens(chain) > self.window:
            raise ChainTooLong("too long")
        if not tools:
            self.summaries.append(chain)
            if isinstance(self.summary, Exception):
                raise self.summary
            return Reply(Assistant(self.summary), Usage(1, 1, 1))
        self.chains.append(chain)
        call = ToolCall(f"c{len(self.chains)}", "read", "{}")
        done = len(self.chains) > self.pages
        return Reply(Assistant("done") if done else Assistant(calls=(call,)), Usage(1, 1, 1))


def reader(model, size=900, **options):
    async def read() -> str:
        return "word " * (size // 5)

    return ReAct(model, tools=[read], max_turns=100, max_result=10**7, **options)


async def test_a_long_run_stays_under_the_limit_and_keeps_its_task_word_for_word():
    model = Reader(40)
    outcome = await run(reader(model, summarize_at=2_000, system="Be brief."), TASK, full=True)
    assert max(map(chain_tokens, model.chains)) <= 2_000
    assert {(chain.system, chain[0].text) for chain in model.chains} == {("Be brief.", TASK)}
    assert 4 <= len(model.summaries) <= 12
    assert outcome.usage.requests == 41 + len(model.summaries)


async def test_steering_stays_word_for_word():
    model = Reader(30)
    chat = Conversation(reader(model, summarize_at=2_000), mid_turn="steer", summarize_at=None)
    async with Runtime() as runtime:
        ref = await runtime.spawn(chat)
        await ref.cast(TASK)
        await asyncio.sleep(2.5)
        await ref.cast("Skip page 7.")
        await asyncio.sleep(10)
        await ref.call("And page 9.")
    texts = [message.text for message in model.chains[-1]]
    assert texts[:3] == [TASK, "Skip page 7.", "And page 9."]


@pytest.mark.parametrize("summarize_at", [None, 100_000])
async def test_a_chain_that_the_model_refuses_is_summarised_if_summaries_are_on(summarize_at):
    agent = reader(Reader(30, window=3_000), summarize_at=summarize_at)
    if summarize_at:
        assert await run(agent, TASK) == "done"
    else:
        with pytest.raises(ChainTooLong, match=r"^too long\. .* give it summarize_at="):
            await run(agent, TASK)


@pytest.mark.parametrize("value", [True, "100k"])
def test_summarize_at_is_a_number(value):
    with pytest.raises(TypeError, match="a number of tokens"):
        reader(Reader(1), summarize_at=value)


async def test_a_request_after_a_summary_of_every_reply_is_not_the_first():
    async def write(text: str) -> None: ...

    seen = []
    model = ScriptedModel(calls(("write", {"text": "word " * 1_000})), "One.", "Two.", "done")
    hooks = [lambda request: seen.append((request.purpose, request.first))]
    assert (
        await run(ReAct(model, tools=[write], summarize_at=900, before_model=hooks), TASK) == "done"
    )
    assert [first for purpose, first in seen if purpose == "reply"] == [True, False]


async def test_a_guardrail_that_withholds_a_summary_keeps_the_earlier_turns():
    asked = Chain().user("Hi").assistant("Hello").user("I am Ada.").assistant("Noted.").user(TASK)
    model = Reader(12, summary="unchecked")
    guarded = Guardrail(reader(model, summarize_at=2_000), output=[lambda answer: None])
    chain = (await run(guarded, asked, full=True)).chain
    assert model.summaries and chain[:5] == list(asked)
    assert [type(message) for message in chain[5:7]] == [Assistant, ToolResult]
    assert chain[-1].text == "done" and "unchecked" not in repr(list(chain))


async def test_a_chain_far_over_the_window_is_summarised_in_parts_that_leave_nothing_out():
    chain = Chain().user("First.")
    for number in range(200):
        chain = chain.assistant(f"fact {number}. " + "word " * 100).user("Go on.")
    model = Reader(0, window=3_000)
    assert (
        await run(reader(model, summarize_at=20_000), chain.assistant("Yes.").user(TASK)) == "done"
    )
    seen = " ".join(message.text for sent in (*model.summaries, *model.chains) for message in sent)
    assert all(f"fact {number}. " in seen for number in range(200))
    assert model.chains[0][-1].text == TASK


async def test_one_huge_result_is_cut_and_says_so():
    model = Reader(1, window=3_000)
    assert await run(reader(model, size=500_000, summarize_at=2_000), TASK) == "done"
    assert "tokens are left out here" in model.chains[-1][-1].text


async def test_a_call_of_unknown_outcome_outlives_a_summary():
    unknown = ToolResult("p", "The call timed out.", True, (), "unknown")
    chain = Chain().user(TASK).add(Assistant(calls=(ToolCall("p", "pay", "{}"),)), unknown)
    model = Reader(20)
    await run(reader(model, summarize_at=2_000), chain)
    assert model.summaries
    assert unknown in list(model.chains[-1])


@pytest.mark.parametrize("summary", [ModelError("bad request"), ""])
async def test_a_summary_that_fails_leaves_the_chain_whole(summary):
    model = Reader(10, summary=summary)
    assert await run(reader(model, summarize_at=2_000), TASK) == "done"
    assert model.summaries
    assert len(model.chains[-1]) == 21


async def test_summaries_count_against_a_budget():
    model = Reader(40)
    with pytest.raises(BudgetExceeded):
        await run(Budget(reader(model, summarize_at=2_000), requests=20), TASK)
    assert model.summaries
    assert len(model.chains) + len(model.summaries) == 20


@pytest.mark.parametrize(("limit", "requests"), [({"requests": 3}, 3), ({"tokens": 44}, 4)])
async def test_the_summaries_of_a_conversation_count_against_a_budget(limit, requests):
    model = ScriptedModel(*[Reply(Assistant("Yes."), Usage(1, 10, 1))] * 10)
    chat = Budget(Conversation(Answer(model), summarize_at=1, keep=2), **limit)
    async with Runtime() as runtime:
        ref = await runtime.spawn(chat, "Hello.")
        for _ in range(5):
            await ref.cast("Again?")
        with pytest.raises(BudgetExceeded) as caught:
            await ref.result()
    assert "Again?" not in model.chains[1][-1].text[:6]  # The second request is a summary.
    assert len(model.chains) == caught.value.usage.requests == requests


async def test_a_budget_around_a_conversation_starts_with_no_input_as_that_does():
    async with Runtime() as runtime:
        with pytest.raises(TypeError, match="as input, not None"):
            await runtime.spawn(Budget(Answer(ScriptedModel()), requests=1))
        ref = await runtime.spawn(Budget(Conversation(Answer(ScriptedModel("Hi."))), requests=1))
        assert await ref.call("Hello.") == "Hi."
        await ref.cast("Again?")
        with pytest.raises(BudgetExceeded):
            await ref.result()


def test_the_explorer_finds_no_fault_in_an_agent_that_summarises():
    agent = ReAct(ScriptedModel(), tools=reader(Reader(0)).tools, summarize_at=5, max_turns=3)
    explore(agent, walks=0, calls=[], max_restarts=0).verify(complete=True)


@dataclass(frozen=True)
class Total:
    cents: int


class Structured(ScriptedModel):
    def takes_schema_with_tools(self):
        return True


async def add(a: int, b: int) -> int:
    return a + b


ADD = calls(("add", {"a": 1, "b": 2}))


async def test_a_typed_answer_takes_no_extra_request_where_the_model_takes_a_schema_beside_tools():
    model = Structured(ADD, '{"cents": 3}')
    async with Runtime() as runtime:
        ref = await runtime.spawn(ReAct(model, tools=[add], output=Total), "1 + 2?")
        partial = [u.value async for u in ref.stream() if isinstance(u, PartialOutput)]
        assert (await ref.result()).output == Total(3)
    assert [schema.name for schema in model.schemas] == ["Total", "Total"]
    assert partial[-1] == {"cents": 3}


async def test_a_typed_answer_that_is_not_valid_is_corrected():
    model = Structured('{"cents": "three"}', '{"cents": 3}')
    assert await run(ReAct(model, tools=[add], output=Total), "1 + 2?") == Total(3)
    assert "cents" in model.chains[1][-1].text


async def test_another_model_answers_in_prose_and_is_then_asked_for_the_type():
    model = ScriptedModel(ADD, "It is 3.", '{"cents": 3}')
    assert await run(ReAct(model, tools=[add], output=Total), "1 + 2?") == Total(3)
    assert [schema and schema.name for schema in model.schemas] == [None, None, "Total"]


def test_the_explorer_tries_both_ways_to_a_typed_answer():
    def formats_first(run):
        return run.state != "done" or len(run.data.chain) > 2

    agent = ReAct(ScriptedModel(), output=Total)
    assert not explore(agent, walks=0).findings
    assert explore(agent, invariants=[formats_first], walks=0).findings
