"""The flows, with tools, approvals and streamed text."""

import asyncio
import contextlib

import pytest

from clickpen import Answer, Budget, Conversation, Guardrail, ReAct, tool
from clickpen.flows import Block, Blocked, FlowTool
from clickpen.runtime import Progress
from clickpen.testing import ScriptedModel, calls
from tests.durable.machines import until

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
