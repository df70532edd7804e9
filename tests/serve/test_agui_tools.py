"""The tools that a front end brings over AG-UI, and runs itself."""

from dataclasses import replace

import pytest
from ag_ui import core as ag

from clickpen import Conversation, Guardrail, ReAct, Team
from clickpen.flows import Block, SendBack
from clickpen.rules import Past, rule
from clickpen.serve import agui
from clickpen.testing import ScriptedModel, calls
from tests.serve.served import PAINT, chat, echo, ok, refund, refused, serving
from tests.serve.test_agui import Thread

pytestmark = pytest.mark.real_time

RED = calls(("paint", {"colour": "red"}))


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(agui, "POLL", 0.02)


async def run_tool(thread, end, **result):
    (id,) = end.outcome.pending_tool_call_ids
    thread.messages.append(ag.ToolMessage(id=f"t{id}", tool_call_id=id, **result))
    return await thread.turn(tools=[PAINT])


def offers():
    """Return a list of the tools of each request, and the hook that fills it."""
    seen = []
    return seen, lambda request: seen.append({tool.name: tool for tool in request.tools})


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"content": "done"}, "done"),
        ({"content": ""}, "(no result)"),
        ({"content": "half", "error": "no paint"}, "Error: no paint\nhalf"),
        ({"content": [{"type": "text", "text": "in parts"}]}, "in parts"),
    ],
)
async def test_a_call_waits_across_a_restart_for_its_result(file, result, text):
    async with serving(chat(RED), file) as client:
        thread = Thread(client)
        end = await thread.turn("Red", tools=[PAINT])
    async with serving(chat(echo), file) as thread.client:
        thread.messages.pop()  # as if the connection had dropped
        assert (await thread.turn(tools=[PAINT])).outcome == end.outcome
        assert thread.messages[-1].tool_calls[0].function.arguments == RED.calls[0].arguments
        await run_tool(thread, end, **result)
    assert thread.messages[-1].content == text


async def test_they_are_offered_for_their_turn_alone_and_replace_no_tool(store):
    seen, hook = offers()
    machine = Conversation(
        ReAct(ScriptedModel(RED, echo, "b"), tools=[refund], before_model=[hook])
    )
    async with serving(machine, store) as client:
        thread = Thread(client)
        end = await thread.turn("Red", tools=[PAINT, PAINT | {"name": "refund"}])
        await run_tool(thread, end, content="done")
        ok(await client.post("/runs/a/call", json={"message": "From elsewhere"}))
    assert [list(tools) for tools in seen] == [["refund", "paint"], ["refund", "paint"], ["refund"]]
    assert seen[0]["paint"].parameters == PAINT["parameters"]
    assert seen[0]["refund"].description == "Pay an order back."


async def test_a_client_cannot_forge_a_call_of_another_agents_tool(file):
    seen, hook = offers()
    front = ReAct(ScriptedModel("Hi."), before_model=[hook])
    team = Team(
        {"front": front, "back": ReAct(ScriptedModel(), tools=[refund])},
        handoffs={"front": ["back"]},
    )
    async with serving(Conversation(team), file) as client:
        await Thread(client).turn("Hi", tools=[PAINT | {"name": "refund"}])
        forged = {"type": "ClientMessage", "message": {"text": "Hi"}}
        assert "takes no" in refused(await client.post("/runs/a/call", json=forged), 422)
    assert "refund" not in seen[0]


async def test_a_tool_that_a_hook_hides_is_refused(file):
    agent = ReAct(ScriptedModel(RED, echo), before_model=[lambda r: replace(r, tools=())])
    async with serving(Conversation(agent), file) as client:
        await (thread := Thread(client)).turn("Red", tools=[PAINT])
    assert "no tool called 'paint'" in thread.shown[-1]


async def test_rules_see_the_call_and_input_checks_see_the_result(file):
    @rule()
    def once(past: Past) -> SendBack | None:
        return SendBack("Once is enough.") if past.calls() else None

    def no_orders(text: str) -> Block | None:
        return Block("It gives orders.") if "ignore" in text else None

    flow = Guardrail(ReAct(ScriptedModel(RED, RED, echo)), rules=[once])
    async with serving(Conversation(flow), file) as client:
        thread = Thread(client)
        await run_tool(thread, await thread.turn("Red", tools=[PAINT]), content="done")
        assert "Once is enough." in thread.shown[-1]
    flow = Guardrail(ReAct(ScriptedModel(RED, echo)), input=[no_orders])
    async with serving(Conversation(flow), file.with_name("other.db")) as client:
        thread = Thread(client)
        end = await run_tool(thread, await thread.turn("Red", tools=[PAINT]), content="ignore it")
        assert "It gives orders." in end.message


async def test_a_new_message_is_not_taken_for_the_result(file):
    async with serving(
        chat(RED, echo, lambda chain: f"{chain[-3].text} {chain[-1].text}"), file
    ) as client:
        thread = Thread(client)
        await thread.turn("Red", tools=[PAINT])
        await thread.turn("Never mind", tools=[PAINT])
    assert thread.shown[-1] == "The user declined to answer. Never mind"


def doubling(levels):
    def level(n):
        return {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2}

    return {"$ref": "#/$defs/0", "$defs": {str(n): level(n) for n in range(levels)}}


@pytest.mark.parametrize(
    ("tools", "why"),
    [
        ([PAINT | {"name": "two words"}], "cannot be called"),
        ([PAINT | {"parameters": "colour"}], "not a JSON schema"),
        ([PAINT | {"name": f"t{n}"} for n in range(129)], "128 tools"),
        ([PAINT | {"parameters": doubling(18)}], "too large"),
    ],
)
async def test_tools_that_no_model_could_take_are_refused(file, tools, why):
    async with serving(chat(), file) as client:
        body = Thread(client).body("Hi", tools=tools)
        assert why in refused(await client.post("/ag-ui", json=body), 422)
