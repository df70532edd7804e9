"""Questions to the user, telling people what waits, and calls that start while a sibling waits."""

import asyncio
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator

from clickpen import (
    Approval,
    Budget,
    Context,
    Conversation,
    Decision,
    Done,
    Guardrail,
    IdempotencyKey,
    Machine,
    Notify,
    ReAct,
    Runtime,
    approval,
    ask_user,
    goto,
    question,
    run,
    state,
    tool,
)
from clickpen.flows import Block, Blocked, FlowTool, Rewrite, question_tool
from clickpen.llm import Image, User
from clickpen.testing import Driver, ScriptedModel, calls, explore
from tests.flows.shop import Restarting, Shop, now, results

DAY = 86_400


def last(chain):
    return chain[-1].text


def asker(asking=ask_user, name="ask_user", **arguments):
    ask = calls((name, {"question": "Which one?", **arguments}))
    return ReAct(ScriptedModel(ask, last), tools=[asking])


def parent(child):
    model = ScriptedModel(calls(("child", {"input": "Go"})), last)
    return ReAct(model, tools=[FlowTool(child, "child", "Works.")])


async def questions(world):
    await world.settle()
    return await world.ref.questions()


@pytest.mark.parametrize(
    "wrap", [lambda agent: agent, parent, lambda a: Budget(Guardrail(a), seconds=5)]
)
async def test_a_question_waits_for_days_and_restarts_and_its_answer_is_the_result(wrap):
    async with Restarting().running(wrap(asker()), "Go") as world:
        (asked,) = await questions(world)
        assert (asked.name, asked.text, asked.choices) == ("ask_user", "Which one?", [])
        await asyncio.sleep(3 * DAY)
        await world.restart()
        assert await questions(world) == [asked]
        await world.ref.answer("The blue one.")
        assert (await world.ref.result()).output == "The blue one."


async def test_a_question_cannot_be_approved_and_an_approval_cannot_be_answered():
    model = ScriptedModel(calls(("ask_user", {"question": "Sure?"}), ("refund", {"n": 500})), "ok")
    agent = ReAct(model, tools=[ask_user, (shop := Shop()).refund])
    async with Restarting().running(agent, "Go") as world:
        (asked,), (held,), ref = await questions(world), await world.approvals(), world.ref
        with pytest.raises(LookupError):
            await ref.approve(asked.id)
        with pytest.raises(LookupError):
            await ref.answer("yes", held.id)
        with pytest.raises(LookupError):  # The engine refuses it too.
            await ref._address.decide(asked.id, Decision(True))
        await ref.answer("yes")
        assert (await world.approvals(), shop.started) == ([held], [])


class Window(BaseModel):
    hours: int

    @field_validator("hours")
    @classmethod
    def even(cls, hours):
        assert hours % 2 == 0, "it must be even"
        return hours


@pytest.mark.parametrize(
    ("answer", "bad", "good", "result"),
    [
        (Literal["staging", "production"], "prod", " Production ", "production"),
        (bool, "maybe", "Yes", "true"),
        (int, "three", "3", "3"),
        (int, 2.5, 3, "3"),
        (date, "tomorrow", "2027-01-05", "2027-01-05"),
        (Window, '{"hours": "two"}', {"hours": 2}, '{"hours":2}'),
        (str, "  ", "42", "42"),
    ],
)
async def test_a_bad_answer_is_refused_and_leaves_the_question_waiting(answer, bad, good, result):
    agent = asker(question_tool("ask", answer=answer), "ask")
    async with Restarting().running(agent, "Go") as world:
        waiting = await questions(world)
        with pytest.raises(ValueError, match="answer"):
            await world.ref.answer(bad)
        assert await questions(world) == waiting
        await world.ref.answer(good)
        assert (await world.ref.result()).output.strip('"') == result


async def test_an_answer_that_only_a_validator_rejects_is_asked_for_again_with_the_reason():
    async with Restarting().running(asker(question_tool("ask", answer=Window), "ask"), "Go") as w:
        await questions(w)
        await w.ref.answer({"hours": 3})
        (again,) = await questions(w)
        assert "it must be even" in again.why
        await w.ref.answer({"hours": 4})
        assert (await w.ref.result()).output == '{"hours":4}'


async def test_the_model_can_list_the_choices():
    agent = asker(question_tool("choose", choices=True), "choose", choices=["Tea", "Coffee"])
    assert await run(agent, "Go", answer=lambda asked: asked.choices[1].lower()) == "Coffee"


async def test_the_model_is_told_of_a_timeout_and_of_a_refusal_to_answer():
    async with Runtime() as runtime:
        ref = await runtime.spawn(asker(tool(ask_user, timeout=timedelta(days=2))), "Go")
        assert ((await ref.result()).output, now()) == ("The user did not answer in time.", 2 * DAY)
        with pytest.raises(LookupError):
            await ref.answer("Too late.")
    assert await run(asker(), "Go", answer=lambda asked: None) == "The user declined to answer."


async def test_the_timeout_of_approvals_leaves_a_question_waiting():
    model = ScriptedModel(calls(("ask_user", {"question": "Sure?"}), ("refund", {"n": 500})), "ok")
    agent = ReAct(model, tools=[ask_user, Shop().refund], approval_timeout=10)
    async with Restarting().running(agent, "Go") as world:
        await asyncio.sleep(60)
        assert (len(await questions(world)), await world.approvals()) == (1, [])


async def test_a_question_with_nobody_to_answer_it_is_an_error_that_says_what_to_do():
    with pytest.raises(RuntimeError, match="pass answer=function"):
        await run(asker(), "Go")


@pytest.mark.parametrize("mid_turn", ["queue", "steer", "interrupt", "refuse"])
@pytest.mark.parametrize("wrap", [lambda agent: agent, parent])
async def test_in_a_conversation_the_next_message_is_the_answer(mid_turn, wrap):
    agent = wrap(asker(question_tool("ask", answer=Literal["red", "blue"]), "ask"))
    async with Restarting().running(Conversation(agent, mid_turn=mid_turn)) as world:
        first = asyncio.create_task(world.ref.call("Paint it."))
        await questions(world)
        with pytest.raises(ValueError, match="answer with one of: red, blue"):
            await world.ref.call("Green.")
        await world.restart()
        assert (await world.ref.call("Blue"), await first) == ("blue", "blue")
        assert [m.text for m in await world.chain() if isinstance(m, User)] == ["Paint it."]


async def test_a_message_from_before_the_question_is_not_its_answer():
    agent = asker()
    agent.model.say("Hello.")
    async with Restarting().running(Conversation(agent)) as world:
        await world.ref.cast("Paint it."), await world.ref.cast("And say hello.")
        assert len(await questions(world)) == 1
        photo = Image(b"\x89PNG\r\n\x1a\n", "image/png")
        assert await world.ref.call(User("This blue.", (photo,))) == "This blue."
        chain = await world.chain()
    assert (chain[2].attachments, chain[-1].text) == ((photo,), "Hello.")


async def test_an_answer_passes_the_input_checks_and_the_hooks():
    def check(text):
        return Block("no") if "password" in text else Rewrite(text.replace("4111", "[card]"))

    def guarded():
        agent = replace(
            asker(), after_tool=[lambda result: replace(result, text=result.text + "!")]
        )
        return Guardrail(parent(agent), input=[check])

    assert await run(guarded(), "Go", answer=lambda asked: "It is 4111") == "It is [card]!"
    with pytest.raises(Blocked):
        await run(guarded(), "Go", answer=lambda asked: "My password is pen")


class Survey(Machine[None, None, object]):
    """Asks for an age, and then for leave to publish it."""

    def init(self, input):
        return goto(self.asking, question("How old?", {"type": "integer", "minimum": 0}))

    @state(to=["confirming"])
    def asking(self, event, data):
        return goto(self.confirming, approval("publish", {"age": event.value.value}))

    @state
    def confirming(self, event, data):
        return self.stop(event.value.approved) if isinstance(event, Done) else None


def test_a_machine_of_ones_own_can_ask():
    driver = Driver(Survey())
    with pytest.raises(ValueError, match="it must be at least 0"):
        driver.answer("-1")
    driver.answer("30")
    assert ([a.arguments for a in driver.approvals], driver.questions) == ([{"age": 30}], [])


@pytest.mark.parametrize(
    "wrap", [lambda a: a, Conversation, lambda a: Notify(a, print, remind=[9])]
)
def test_the_explorer_finds_no_fault_in_an_agent_that_asks(wrap):
    asking = tool(question_tool("ask", answer=bool), timeout=60)
    machine = wrap(ReAct(ScriptedModel(), tools=[asking]))
    explore(machine, walks=0, max_messages=2, max_states=1_500).verify()


@dataclass(frozen=True)
class Team:
    channel: str


async def test_a_function_is_told_of_all_that_waits_at_any_depth_and_is_reminded():
    told = []

    async def tell(notice, key: IdempotencyKey, team: Context[Team]):
        told.append((now() // DAY, notice, key, team))

    model = ScriptedModel(calls(("ask_user", {"question": "Sure?"}), ("refund", {"n": 500})), "ok")
    agent = parent(ReAct(model, tools=[ask_user, Shop().refund]))
    machine = Notify(agent, tell, remind=[timedelta(days=3), timedelta(days=1)])
    async with Runtime() as runtime:
        ref = await runtime.spawn(machine, "Go", id="r", context=Team("ops"))
        await asyncio.sleep(2 * DAY)
        await ref.answer("Yes.")
        await asyncio.sleep(2 * DAY)
        notice = told[-1][1]
        assert (notice.run, notice.request.arguments) == ("r", {"n": 500})
        await ref.approve(notice.request.id)
        assert (await ref.result()).output == "ok"
    assert sorted((day, n.request.name, n.reminder) for day, n, *_ in told) == [
        (0, "ask_user", 0),
        (0, "refund", 0),
        (1, "ask_user", 1),
        (1, "refund", 1),
        (3, "refund", 2),
    ]
    assert len({key for _, _, key, _ in told}) == 5
    assert {team for *_, team in told} == {Team("ops")}


async def test_a_telling_that_fails_or_is_cut_off_is_repeated_with_its_key_while_it_matters():
    keys = []

    async def tell(notice, key: IdempotencyKey):
        keys.append(key)
        await asyncio.sleep(1)
        raise ConnectionError("the chat is down")

    async with Restarting().running(Conversation(Notify(Shop().agent(), tell))) as world:
        await world.ref.cast("refund 500; pay 1000")
        await world.restart()
        await asyncio.sleep(20)
        assert (len(keys), len(set(keys))) == (5, 1)
        await world.ref.approve()
        await asyncio.sleep(50)
    assert len(keys) == 5


async def test_the_approvals_of_a_machine_of_ones_own_are_told_too():
    told = []

    async def tell(notice):
        told.append(type(notice.request))

    async def approve(request):
        await asyncio.sleep(1)
        return True

    assert await run(Notify(Survey(), tell), answer=lambda asked: 30, approve=approve) is True
    assert told[-1] is Approval


@pytest.mark.parametrize("restart", [False, True])
async def test_with_start_early_a_call_does_not_wait_for_its_siblings_approval(restart):
    agent = (shop := Shop()).agent(start_early=True)
    async with Restarting().running(agent, "refund 500; email 1; pay 30; refund 600") as world:
        first, second = await world.approvals()
        assert shop.started == ["email 1", "pay 30"]
        await world.ref.approve(second.id)
        await world.settle()
        assert shop.started[2:] == ["refund 600"]
        if restart:
            await world.restart()
        await world.ref.approve(first.id, arguments={"n": 400})
        texts = results((await world.ref.result()).chain)
    assert shop.started[3:] == ["refund 400"]
    assert (texts[1], texts[3]) == ("sent 1", "refunded 600")
    assert ("unknown" if restart else "paid 30") in texts[2]


async def test_an_early_start_keeps_timeouts_the_order_of_alone_and_subagents():
    shop, helper = Shop(), ReAct(ScriptedModel("helped"))
    tools = [shop.refund, shop.pay, tool(shop.email, alone=True), FlowTool(helper, "child", "Go.")]
    wanted = [("child", {"input": "Go"}), ("pay", {"n": 99}), ("refund", {"n": 500})]
    model = ScriptedModel(calls(*wanted, ("email", {"n": 1})), "ok")
    agent = ReAct(model, tools=tools, start_early=True, tool_timeout=10)
    async with Restarting().running(agent, "Go") as world:
        await asyncio.sleep(DAY)
        assert (shop.started, len(helper.model.chains)) == (["pay 99"], 1)
        await world.ref.approve()
        texts = results((await world.ref.result()).chain)
    assert (texts[0], texts[1][:19], texts[3]) == ("helped", "The call timed out.", "sent 1")


def test_the_explorer_finds_no_fault_in_an_early_start():
    shop = Shop()
    agent = ReAct(ScriptedModel(), tools=[shop.refund, shop.pay], start_early=True, max_turns=2)
    explore(agent, walks=0, calls=[]).verify(complete=True)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: question_tool("ask", choices=["red", "blue"]), "answer=Literal"),
        (lambda: question_tool("ask", answer=["red", "blue"]), "answer=Literal"),
        (lambda: question_tool(int), "write question_tool"),
        (lambda: question_tool("ask", int), "write question_tool"),
        (lambda: Notify(asker(), lambda notice, key: None), r"IdempotencyKey, .* or Live\[...\]:"),
    ],
)
def test_a_misuse_is_told_the_right_spelling(make, message):
    with pytest.raises(TypeError, match=message):
        make()


async def test_a_value_in_place_of_the_answering_or_approving_function_is_named():
    with pytest.raises(TypeError, match="answer= is a function of the Question, not 'red'"):
        await run(asker(), "Go", answer="red")
    with pytest.raises(TypeError, match="approve= is a function of the Approval, not True"):
        await run(
            asker(tool(lambda question: "", name="pay", approval=True), "pay"), "Go", approve=True
        )
