"""A user's verbatim copy of the released `flows/react.py` works. test_store.py has its old runs."""

import hashlib
from pathlib import Path

from clickpen import Budget, Conversation, Runtime, run, tool
from clickpen.flows import GetChain
from clickpen.testing import explore
from tests.released.v0_1.cases import approve, approved, guarded, parent
from tests.released.v0_1.copied import react
from tests.released.v0_1.program import Receipt, Shop


def test_the_copy_is_verbatim():
    source = Path(react.__file__).read_text("utf-8").encode()
    digest = "1063f944fe322848e74916e96068b5d05dddfc3e3ee91073f78b5586fb758377"
    assert hashlib.sha256(source).hexdigest() == digest


async def test_it_calls_tools_and_gives_typed_output():
    shop = Shop()
    receipt = await run(shop.agent(react.ReAct, output=Receipt), "pay 1; email 2 then refund 3")
    assert receipt == Receipt(text="pay 1 ok, email 2 ok, refund 3 ok")


async def test_it_waits_for_approval_as_the_tool_of_another_copy():
    async with Runtime() as runtime:
        ref = await runtime.spawn(parent(Shop(), react.ReAct), "helper refund 200")
        assert (await approved(runtime, ref)).output == "refund 200 ok"


async def test_it_runs_inside_the_wrapping_flows():
    shop = Shop()
    flow = Budget(guarded(shop, shop.agent(react.ReAct)), requests=2)
    async with Runtime() as runtime:
        ref = await runtime.spawn(Conversation(flow))
        await ref.cast("pay 1; refund 200")
        await approve(runtime, ref)
        await ref.cast("email 1 then email 2 then email 3")  # the budget ends this turn
        assert await ref.call("a secret") == "RE: A ***"
        assert (await ref.call(GetChain()))[4].text == "NOT RUN: NO PAYMENTS, REFUND 200 OK"
    assert shop.tools_run == ["refund 200", "email 1", "email 2"]


def test_the_explorer_finds_its_tools_and_a_seeded_fault():
    def pay(n: int) -> str: ...

    @tool(approval=True)
    def refund(n: int) -> str: ...

    def search(invariant):
        bounds = {"max_messages": 0, "max_failures": 0, "max_restarts": 0, "walks": 0}
        return explore(react.ReAct(Shop(), tools=[pay, refund]), invariants=[invariant], **bounds)

    sound = search(lambda run: run.started("refund") <= run.approved("refund"))
    sound.verify(complete=True)
    assert sound.untaken == ("ReAct: observing -> formatting", "ReAct: formatting -> done")

    (unapproved,) = search(lambda run: run.started("pay") <= run.approved("pay")).findings
    assert (unapproved.kind, unapproved.steps) == ("invariant", ("the model calls pay",))

    (refunded,) = search(lambda run: not run.finished("refund")).findings
    assert refunded.steps == (
        "the model calls refund",
        "the call of refund needs approval",
        "a person approves refund",
        "the tool refund returns 'ok'",
    )
