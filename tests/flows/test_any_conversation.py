"""Whatever happens to a conversation, and in whatever order."""

import asyncio
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickpen import Budget, Conversation, Guardrail, Router, Stopped
from clickpen.flows import CancelTurn
from clickpen.llm import ModelError, User
from clickpen.runtime import Overloaded
from clickpen.testing import run_virtual
from tests.flows.shop import Obedient, Restarting, Shop, results

# Each message has a number of its own, but for "pay 9", which always times out and so is repeated.
MESSAGES = [
    "hello N",
    "email N",
    "refund N",
    "refund N; email N",
    "pay 9",
    "email N; pay 9",
    "break",
]
OTHERS = ["cancel", "approve", "edit", "deny", "restart"]
PAUSES = [0, 0.3, 1, 4, 30]
SCRIPTS = st.lists(
    st.tuples(st.sampled_from(MESSAGES) | st.sampled_from(OTHERS), st.sampled_from(PAUSES)),
    min_size=3,
    max_size=10,
)


async def slowly(value):
    await asyncio.sleep(0.2)


def conversation(shop, rule, wrapped):
    flow = shop.agent(Obedient(1), tool_timeout=5, approval_timeout=20, max_turns=50)
    if wrapped:
        router = Router({"only": flow}, slowly, fallback="only")
        flow = Budget(Guardrail(router, input=[slowly], tools=[slowly]), seconds=999)
    return Conversation(flow, mid_turn=rule)


async def play(script, rule, wrapped):
    shop, world, sent, approved = Shop(), Restarting(), [], Counter()
    async with world.running(conversation(shop, rule, wrapped)):
        for number, (deed, pause) in enumerate(script, 200):
            waiting = await world.ref.approvals()
            if deed in MESSAGES:
                text = deed.replace("N", str(number))
                sent.append((text, asyncio.create_task(world.ref.call(text))))
            elif deed == "cancel":
                await world.ref.cast(CancelTurn())
            elif deed == "restart":
                await world.restart()
            elif waiting:
                which, edit = waiting[number % len(waiting)], {"n": 1000 + number}
                with suppress(LookupError):  # what was sent just before has ended the pause
                    if deed == "deny":
                        await world.ref.deny(which.id)
                    else:
                        arguments = edit if deed == "edit" else which.arguments
                        await world.ref.approve(which.id, arguments=arguments)
                        approved[f"{which.name} {arguments['n']}"] += 1
            await asyncio.sleep(pause)
        await asyncio.sleep(500)
        assert (world.ref.state, await world.approvals()) == ("idle", [])
        chain = await world.chain()
        if len(chain):
            chain.check()
        for text, call in sent:
            assert call.done()
            assert isinstance(call.exception(), Stopped | Overloaded | ModelError | None)
            assert call.exception() or User(text) in list(chain)
        assert (await world.ref.call("last")).endswith("last")
    at_once = max(
        sum(c.arguments == '{"n": 9}' for c in getattr(m, "calls", ())) for m in [0, *chain]
    )
    for started, times in Counter(shop.started).items():
        unasked = {"email": 1, "refund": 0, "pay": at_once}[started.split()[0]]
        assert times <= unasked + approved[started]
        if not started.startswith("pay"):
            assert sum(text.endswith(started.split()[1]) for text in results(chain)) >= 1


@pytest.mark.in_memory  # JSON at each restart; at each step it is ten times as slow
@pytest.mark.parametrize("rule", ["queue", "steer", "interrupt", "refuse"])
@settings(max_examples=40)
@given(script=SCRIPTS, wrapped=st.booleans())
def test_chain_is_sendable_every_caller_is_answered_and_no_tool_runs_twice(rule, script, wrapped):
    run_virtual(play(script, rule, wrapped))
