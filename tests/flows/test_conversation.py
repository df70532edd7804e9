import asyncio

import pytest

from clickpen import (
    Answer,
    Budget,
    Chain,
    Conversation,
    Crashed,
    Guardrail,
    Machine,
    Orchestrate,
    Outcome,
    ReAct,
    Reflect,
    Router,
    Stopped,
    delegate,
    goto,
    state,
)
from clickpen.flows import Answered, Block, Blocked, ByPattern, CancelTurn, Critique, Rewrite
from clickpen.llm import ChainTooLong, Image, ModelError, ModelUnavailable, Usage, User
from clickpen.llm.errors import UNKNOWN_CAUSE
from clickpen.runtime import Emitted, Overloaded
from clickpen.testing import ScriptedModel
from tests.flows.shop import Obedient, Shop, World, now, results, texts
from tests.flows.watching import Shout


def talking(flow, input=None, **options):
    return World().running(Conversation(flow, **options), input)


async def overlap(ref, *messages, gap=0.5):
    """Call with each message, `gap` seconds apart, and give each answer or error."""
    started = []
    for message in messages:
        started.append(asyncio.create_task(ref.call(message)))
        await asyncio.sleep(gap)
    return await asyncio.gather(*started, return_exceptions=True)


async def emitted(world, stream):
    await world.settle()
    await world.ref.stop()
    values = []
    with pytest.raises(Stopped):
        async for update in stream:
            values += [update.value] if isinstance(update, Emitted) and not update.path else []
    return values


async def passes(value):
    return None


async def clean(text):
    await asyncio.sleep(0.7)
    return Block("rude") if "rude" in text else Rewrite(text.replace("secret", "***"))


async def test_each_turn_is_routed_afresh_and_sees_the_whole_chain():
    chat, work = Obedient(), Obedient()
    routes = {"chat": Answer(chat, system="Chat."), "work": Shop().agent(work)}
    router = Router(routes, ByPattern({"work": "email"}), fallback="chat")
    async with talking(router, Chain("Mine.")) as world:
        answers = [await world.ref.call(text) for text in ("hi", "email 1", "bye")]
        chain = await world.chain()
    assert answers == ["hi", "sent 1", "bye"]
    assert texts(chain) == ["hi", "hi", "email 1", "sent 1", "sent 1", "bye", "bye"]
    assert (chat.chains[1], work.chains[0].system) == (chain.fork(7).with_system("Chat."), "Mine.")


async def test_cast_is_answered_by_emitting_and_a_message_may_have_attachments():
    model, picture = Obedient(), User("look", (Image(b"x", "image/png"),))
    async with talking(Answer(model)) as world:
        stream = world.ref.stream()
        await world.ref.cast(picture)
        await world.ref.cast("break")
        good, bad = await emitted(world, stream)
    assert (good, model.chains[0][0]) == (Answered(("look",), "look"), picture)
    assert (bad.messages, bad.output, str(bad.error)) == (("break",), None, "bad request")


async def test_machine_that_takes_and_gives_text_has_a_history_too():
    async with talking(Shout()) as world:
        assert await overlap(world.ref, "a", "b", gap=0) == ["A", "B"]
        assert texts(await world.chain()) == ["a", "A", "b", "B"]


@pytest.mark.parametrize(
    ("rule", "answers", "chain"),
    [
        ("queue", ["paid 2", "b", "c"], "pay 2,paid 2,paid 2,b,b,c,c"),
        ("steer", ["paid 2 | b | c"] * 3, "pay 2,paid 2,b,c,paid 2 | b | c"),
        ("refuse", ["paid 2", Overloaded, Overloaded], "pay 2,paid 2,paid 2"),
    ],
)
async def test_mid_turn_rules(rule, answers, chain):
    async with talking(Shop().agent(), mid_turn=rule) as world:
        got = await overlap(world.ref, "pay 2", "b", "c")
        assert [each if isinstance(each, str) else type(each) for each in got] == answers
        assert ",".join(texts(await world.chain())) == chain


@pytest.mark.parametrize("gap", [0, 0.5])
async def test_interrupted_question_is_kept_even_if_it_had_not_passed_its_check(gap):
    guarded = Guardrail(Answer(Obedient(1)), input=[clean])
    async with talking(guarded, mid_turn="interrupt") as world:
        first, second, third = await overlap(world.ref, "a secret", "b", "c", gap=gap)
    assert (type(first), type(second), third) == (Stopped, Stopped, "a *** | b | c")


async def test_message_that_was_refused_can_be_sent_again_with_its_id():
    async with talking(Shop().agent(), mid_turn="refuse") as world:
        await world.ref.cast("pay 2")
        with pytest.raises(Overloaded):
            await world.ref.call("b", id="m1")
        await asyncio.sleep(3)
        assert [await world.ref.call("b", id="m1") for _ in range(2)] == ["b", "b"]
        assert texts(await world.chain())[3:] == ["b", "b"]


async def test_steering_that_comes_too_late_gets_the_next_turn():
    async with talking(ReAct(Obedient(1)), mid_turn="steer") as world:
        assert await overlap(world.ref, "a", "b") == ["a", "b"]


class Own(Machine[Chain, None, Outcome]):
    flow: Machine

    def init(self, input):
        return goto(self.waiting, delegate(self.flow, input))

    @state
    def waiting(self, event, data):
        return self.stop(event.value)


async def accepts(draft):
    return Critique("", True)


AROUND = {
    "router": lambda flow: Router({"only": flow}, passes, fallback="only"),
    "guardrail": lambda flow: Guardrail(flow, input=[passes], output=[passes]),
    "reflect": lambda flow: Reflect(flow, accepts),
    "orchestrate": lambda flow: Orchestrate(ScriptedModel('{"value": ["one"]}'), flow),
    "budget": lambda flow: Budget(flow, requests=9),
    "own": Own,
}


@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
@pytest.mark.parametrize("guarded", ["inside", "outside"])
async def test_steering_reaches_the_agent_through_any_flow_and_past_its_checks(around, guarded):
    agent = Shop().agent(model := Obedient())
    inside, outside = (
        around(Guardrail(agent, input=[clean])),
        Guardrail(around(agent), input=[clean]),
    )
    async with talking(inside if guarded == "inside" else outside, mid_turn="steer") as world:
        assert await overlap(world.ref, "pay 2", "a secret", gap=1) == ["paid 2 | a ***"] * 2
        assert texts(await world.chain()) == ["pay 2", "paid 2", "a ***", "paid 2 | a ***"]
    assert "secret" not in repr(model.chains)


async def test_steering_that_is_blocked_ends_the_turn_and_never_reaches_a_chain():
    guarded = Guardrail(Shop().agent(), input=[clean])
    async with talking(guarded, mid_turn="steer") as world:
        got = await overlap(world.ref, "pay 2", "rude", gap=1)
        assert [str(each) for each in got] == ["the input was blocked: rude"] * 2
        assert await world.ref.call("hello") == "paid 2 | hello"


@pytest.mark.parametrize("side", ["classifier", "critic", "child"])
async def test_flow_on_the_side_does_not_take_steering(side):
    model, aside = Obedient(), Obedient(1)
    flow = {
        "classifier": lambda: Router(
            {"a": ReAct(model)}, Guardrail(ReAct(aside), input=[clean]), fallback="a"
        ),
        "critic": lambda: Reflect(
            ReAct(model), Guardrail(ReAct(aside), input=[clean], output=[critique])
        ),
        "child": lambda: Shop().parent(model),
    }[side]()

    async with talking(flow, mid_turn="steer") as world:
        await overlap(world.ref, "child pay 2", "more")
        assert User("more") in list(await world.chain())
    assert not any(User("more") in list(chain) for chain in aside.chains[:1])
    assert all(chain[0].text == "child pay 2" for chain in model.chains if User("more") in chain)


async def critique(text):
    return Rewrite(Critique("", True))


async def test_cancel_ends_the_turn_alone():
    async with talking(Shop().agent()) as world:
        assert await world.ref.call(CancelTurn()) is False
        first, second, was_running = await overlap(world.ref, "pay 9", "b", CancelTurn())
    assert (str(first), second[-3:], was_running) == ("the turn was cancelled", "| b", True)


@pytest.mark.parametrize("rule", ["queue", "interrupt"])
async def test_request_that_is_cancelled_before_any_reply_is_not_carried_out_later(rule):
    shop, start = Shop(), Chain().note("Her name is Ada.")
    async with talking(shop.agent(Obedient(1)), start, mid_turn=rule) as world:
        requests = ["email 1", "email 2"] if rule == "interrupt" else ["email 1"]
        await overlap(world.ref, *requests, CancelTurn())
        assert await world.ref.call("hello") == "Her name is Ada. | hello"
    assert shop.started == []


async def test_idle_timeout_counts_from_the_last_turn_and_ends_with_the_whole_outcome():
    async with talking(Shop().agent(), idle_timeout=10) as world:
        await asyncio.sleep(9)
        await world.ref.call("pay 30")
        await asyncio.sleep(5)
        chain = await world.chain()
        assert await world.ref.result() == Outcome("paid 30", chain, Usage(2, 20, 2))
    assert now() == 49


async def test_stopped_mid_turn_it_leaves_all_that_was_done():
    async with talking(Shop().agent()) as world:
        await world.ref.cast("email 1; pay 9")
        await world.settle()
        await world.ref.stop()
    world.ref.partial.chain.check()
    assert results(world.ref.partial.chain)[0] == "sent 1"


@pytest.mark.parametrize(
    ("message", "error", "then"),
    [
        ("outage", ModelUnavailable, "outage | hello"),
        ("break", ModelError, "hello"),
        ("rude", Blocked, "hello"),
        (" \n", ValueError, "hello"),
        ("crash", Crashed, "crash | hello"),
    ],
)
async def test_failed_turn_does_not_end_or_spoil_the_conversation(message, error, then):
    def crashes(turn):
        return turn.reply.message.text if turn.chain.question != "crash" else 1 / 0

    guarded = Guardrail(Shop().agent(stop_condition=crashes), input=[clean], output=[passes])
    async with talking(guarded) as world:
        await world.ref.call("first")
        with pytest.raises(error):
            await world.ref.call(message)
        assert await world.ref.call("hello") == then
        assert texts(await world.chain())[:2] == ["first", "first"]


async def test_turn_that_fails_keeps_its_finished_tools():
    async with talking(Shop().agent(), mid_turn="steer") as world:
        await overlap(world.ref, "pay 1", "break")
        assert texts(await world.chain()) == ["pay 1", "paid 1"]


LONG = "x" * 300


async def test_long_chain_is_summarised_by_a_visible_prompt_while_messages_wait():
    async def slowly(chain):
        await asyncio.sleep(5)
        return "They met."

    writer = ScriptedModel(slowly)
    options = {"summary_prompt": "Shorten: {conversation}", "summary_lead": "Before: {summary}"}
    options |= {"model": writer, "summarize_at": 200, "keep": 2, "mid_turn": "refuse"}
    async with talking(Answer(Obedient()), idle_timeout=60, **options) as world:
        await world.ref.call(LONG[:250])
        await world.ref.call(LONG[:100])
        assert (await world.ref.call("hello"), now()) == ("hello", 5)
        outcome = await world.ref.result()
    assert texts(outcome.chain) == ["Before: They met.", *[LONG[:100]] * 2, "hello", "hello"]
    assert texts(writer.chains[0]) == [f"Shorten: user: {LONG[:250]}\nassistant: {LONG[:250]}"]
    assert outcome.usage.requests == outcome.chain.usage.requests == 4


async def test_failed_summary_loses_nothing_and_is_tried_again():
    writer = ScriptedModel(ModelError("no quota"), "They met.")
    async with talking(Answer(Obedient()), model=writer, summarize_at=200, keep=2) as world:
        stream = world.ref.stream()
        await overlap(world.ref, LONG, "b")
        assert texts(await world.chain()) == [LONG, LONG, "b", "b"]
        await world.ref.call("c")
        assert texts(await world.chain())[1:] == ["c", "c"]
        assert "the chain stays whole: ModelError: no quota" in str(await emitted(world, stream))


async def test_chain_that_outgrows_the_model_is_summarised_whatever_its_size():
    class Small(Obedient):
        async def request(self, chain, *rest):
            if len(str(chain)) > 1300:
                raise ChainTooLong("too long")
            return await super().request(chain, *rest)

    async with talking(Answer(Small()), model=ScriptedModel("They met.")) as world:
        got = await overlap(world.ref, LONG, LONG, LONG, LONG)
        assert (got[:2], type(got[2]), got[3]) == ([LONG] * 2, ChainTooLong, LONG)
        assert texts(await world.chain())[0].endswith("They met.")


async def test_a_refusal_in_unknown_words_does_not_break_every_later_turn():
    class Small(Obedient):
        async def request(self, chain, *rest):
            if len(str(chain)) > 8000 or chain[-1].text == "odd":
                raise ModelError(f"the server answered 400 (no): {UNKNOWN_CAUSE}")
            return await super().request(chain, *rest)

    writer, picture = ScriptedModel("They met."), User("odd", (Image(b"x", "image/png"),))
    async with talking(Answer(Small()), model=writer) as world:
        got = await overlap(world.ref, LONG, "odd", LONG * 12, picture)
        assert [type(each) for each in got] == [str, ModelError, str, ModelError]
        assert not writer.chains  # A short chain, or a file, has another likely cause.
        got = await overlap(world.ref, LONG, LONG)
        assert (type(got[0]), got[1], len(writer.chains)) == (ModelError, LONG, 1)


async def test_typed_output_is_the_reply_and_the_result():
    model = ScriptedModel("It is fine.", '{"feedback": "fine", "accepted": true}')
    async with talking(ReAct(model, output=Critique), idle_timeout=1) as world:
        assert await world.ref.call("Well?") == Critique("fine", True)
        assert (await world.ref.result()).output == Critique("fine", True)


async def test_summary_keeps_a_call_of_unknown_outcome():
    shop, writer = Shop(), ScriptedModel(*["They met."] * 9)
    async with talking(shop.agent(tool_timeout=1), model=writer, summarize_at=200, keep=2) as world:
        for text in ("pay 9", LONG, LONG):
            await world.ref.call(text)
        await world.ref.cast("pay 9")
        assert len(await world.approvals()) == 1
        assert len(await world.chain()) == 5
    assert (shop.started, len(writer.chains)) == (["pay 9"], 2)


def test_summary_is_by_default_written_by_the_flows_own_model():
    model = Obedient()
    assert Conversation(AROUND["router"](Budget(ReAct(model), requests=1))).model is model
    assert Conversation(Shout()).model is None


@pytest.mark.in_memory
@pytest.mark.parametrize("around", ["router", "guardrail", "reflect", "budget", "own"])
async def test_p12_each_turn_extends_the_chain_and_never_rebuilds_it(around):
    flow = Guardrail(AROUND[around](Shop().agent()), input=[clean], output=[clean])
    async with talking(flow) as world:
        before = await world.chain()
        for number in range(5):
            await world.ref.call(f"email {number}")
            chain = await world.chain()
            assert chain.messages[: len(before)] is before.messages
            before = chain
    assert len(chain) == 20


@pytest.mark.parametrize(
    ("options", "says"),
    [({"mid_turn": "wait"}, "one of"), ({"keep": 0}, "at least 1"), ({"idle_timeout": -1}, "time")],
)
def test_wrong_option_is_refused_at_once(options, says):
    with pytest.raises(ValueError, match=says):
        Conversation(Shout(), **options)
