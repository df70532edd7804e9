"""The flows, with tools, approvals and streamed text."""

import asyncio
import contextlib
from typing import Literal

import pytest

from clickpen import Answer, Budget, Conversation, Guardrail, Notify, ReAct, Team, tool
from clickpen.flows import Block, Blocked, BudgetExceeded, FlowTool, question_tool
from clickpen.llm import Reply
from clickpen.rules import Ask
from clickpen.runtime import PartialOutput, Progress, Reasoning, ToolProgress
from clickpen.store.records import sent_request
from clickpen.testing import ScriptedModel, calls
from tests.durable.machines import until
from tests.flows.shop import Shop
from tests.flows.test_dollars import DIME, LOOK, looker
from tests.flows.test_dollars import paid as priced_model
from tests.flows.test_rules import limit
from tests.streamer import ANSWER, streamer

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


def last(chain):
    return chain[-1].text


def payer(paid):
    @tool(approval=True)
    def refund(order: int) -> str:
        """Pay an order back."""
        paid.append(order)
        return f"paid {order}"

    return ReAct(ScriptedModel(calls(("refund", {"order": 1})), last), tools=[refund])


async def test_an_approval_in_a_child_under_a_budget_is_edited_and_runs_once(opened):
    model = ScriptedModel(calls(("clerk", {"input": "refund it"})), last)
    agent = ReAct(model, tools=[FlowTool(payer(paid := []), "clerk", "Refunds.")])
    async with opened(limited := Budget(agent, requests=4)) as runtime:
        ref = await runtime.spawn(limited, "Refund")
        (asked,) = await until(ref.approvals)
        assert (asked.name, asked.arguments, paid) == ("refund", {"order": 1}, [])
        await ref.approve(arguments={"order": 2})
        with pytest.raises(LookupError):
            await ref.deny(asked.id)
        assert "paid 2" in (await ref.result()).output
    assert paid == [2]


async def test_a_denial_reaches_the_model(opened):
    async with opened(agent := payer(paid := [])) as runtime:
        ref = await runtime.spawn(agent, "Refund")
        await until(ref.approvals)
        await ref.deny(why="too late")
        assert "too late" in (await ref.result()).output
    assert not paid


async def test_a_conversation_queues_its_turns_and_keeps_its_chain(opened):
    model = ScriptedModel(*[lambda chain: f"{len(chain)} so far"] * 12)
    async with opened(chat := Conversation(Answer(model))) as runtime:
        ref = await runtime.spawn(chat)
        answers = await asyncio.gather(*(ref.call("Hello") for _ in range(12)))
    assert set(answers) == {f"{count} so far" for count in range(1, 24, 2)}


@pytest.mark.parametrize(("said", "shown"), [("all is well", "all is well"), ("a secret", "")])
async def test_text_is_streamed_only_once_its_guard_has_passed_it(opened, said, shown):
    def check(text):
        return Block("no") if "secret" in text else None

    guarded = Guardrail(Answer(ScriptedModel(said)), output=[check])
    async with opened(guarded) as runtime:
        ref, text = await runtime.spawn(guarded, "Well?"), ""
        with contextlib.nullcontext() if shown else pytest.raises(Blocked):
            async for update in ref.stream():
                text += update.value if isinstance(update, Progress) else ""
    assert text == shown


async def test_reasoning_partial_output_and_a_tools_progress_are_apart_from_the_text(opened):
    async with opened(agent := streamer()) as runtime:
        ref = await runtime.spawn(agent, "Where?")
        updates = [update async for update in ref.stream()]

    def values(kind):
        return [update.value for update in updates if isinstance(update, kind)]

    assert "".join(values(Progress)) == ANSWER
    assert "".join(values(Reasoning)) == "Let me see." * 2
    assert values(PartialOutput) == [{"city": "Oslo"}]
    (progress,) = (update for update in updates if isinstance(update, ToolProgress))
    assert (progress.call_id, progress.value) == ("call_1_1", {"percent": 50})


async def test_a_budget_in_dollars_counts_a_childs_replies(opened):
    inner = priced_model(*[LOOK] * 9)
    outer = priced_model(Reply(calls(("clerk", {"input": "look"})), DIME))
    agent = ReAct(outer, tools=[FlowTool(looker(inner), "clerk", "Looks.")])
    async with opened(limited := Budget(agent, dollars=0.25)) as runtime:
        with pytest.raises(BudgetExceeded, match=r"\$0\.25") as caught:
            await (await runtime.spawn(limited, "Go")).result()
    assert len(inner.chains) == 2 and caught.value.usage.dollars == pytest.approx(0.3)


@pytest.mark.parametrize("opened", ["sqlite", "postgres", "temporal"], indirect=True)
async def test_history_has_the_request_that_was_sent_after_hooks(opened, name):
    async with opened(agent := streamer()) as runtime:
        await (await runtime.spawn(agent, "Where?", id=name)).result()
        steps = await runtime.store.history(name)
    sent = [request for step in steps if (request := sent_request(step.content))]
    assert [(r.chain.system, len(r.chain.messages)) for r in sent] == [
        ("Be brief.", 1),
        ("Be brief.", 3),
    ]


async def test_a_team_hands_off_and_asks_and_somebody_is_told(opened):
    told, ask = [], calls(("ask", {"question": "Which?"}))
    asking = question_tool("ask", answer=Literal["red", "blue"])
    agents = {
        "triage": ReAct(ScriptedModel(calls(("transfer_to_painter", {})))),
        "painter": ReAct(ScriptedModel(ask, last, ask, last), tools=[asking]),
    }
    chat = Conversation(Notify(Team(agents, {"triage": ["painter"]}), lambda n: told.append(n)))
    async with opened(chat) as runtime:
        ref = await runtime.spawn(chat)
        first = asyncio.create_task(ref.call("Paint it."))
        (asked,) = await until(ref.questions)
        assert (await until(lambda: told))[0].request == asked
        assert await ref.approvals() == []
        with pytest.raises(ValueError, match="red, blue"):
            await ref.answer("green")
        await ref.answer("Red")
        with pytest.raises(LookupError):
            await ref.answer("blue", asked.id)
        assert await first == "red"
        await ref.cast("Again.")
        await until(ref.questions)
        assert await ref.call("blue") == "blue"


async def test_a_rule_holds_across_children_and_turns(opened):
    chat = Conversation(Guardrail((shop := Shop()).parent(), rules=[limit(Ask, "email")]))
    async with opened(chat) as runtime:
        ref = await runtime.spawn(chat)
        await ref.call("child email 30")
        answer = asyncio.create_task(ref.call("child email 40; child email 40"))
        (asked,) = await until(ref.approvals)
        await ref.deny()
        assert sorted((await answer).split(" | ")) == ["Not run: denied by a person", "sent 40"]
    assert (asked.why, shop.started) == ("within_limit: over 100 in all", ["email 30", "email 40"])
