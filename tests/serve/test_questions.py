"""Questions and teams, over the routes, the events and AG-UI."""

import asyncio
from typing import Literal

import pytest
from ag_ui import core as ag

from clickpen import Conversation, ReAct, Ref, Team, ask_user
from clickpen.flows import FlowTool, question_tool
from clickpen.serve import Access, agui
from clickpen.testing import ScriptedModel, calls
from tests.serve.served import (
    REFUND,
    agent,
    echo,
    events_of,
    ok,
    refund,
    refused,
    serving,
    settled,
    start,
)
from tests.serve.test_agui import Thread, quick_polls  # noqa: F401

pytestmark = pytest.mark.real_time

where = question_tool("where", answer=Literal["staging", "production"])
WHERE = "where", {"question": "Where?"}
BOSS = {"boss": "1"}


def hook(request):
    boss = "boss" in request.headers
    return Access("boss" if boss else "ada", all_runs=boss, may_decide=boss)


def team(*lines):
    triage = ReAct(ScriptedModel(calls(("transfer_to_ops", {}))))
    ops = ReAct(ScriptedModel(*lines), tools=[where, ask_user, refund])
    return Team({"triage": triage, "ops": ops}, handoffs={"triage": ["ops"]})


async def test_an_owner_may_answer_and_neither_route_stands_in_for_the_other(file):
    machine = team(calls(WHERE, ("refund", {"order": 1})), lambda chain: str(chain))
    async with serving(machine, file, authenticate=hook) as client:

        async def post(route, headers=None, **body):
            return await client.post(f"/runs/ada:a/{route}", json=body, headers=headers)

        await start(client, input="Go")
        run = await settled(client)
        (question,), (approval,) = run["questions"], run["approvals"]
        assert (run["status"], question["text"]) == ("waiting", "Where?")
        for name in ("id", "key"):
            refused(await post("answer", BOSS, question=approval[name], answer=True), 409)
            refused(await post("approve", BOSS, approval=question[name]), 409)
            refused(await post("deny", BOSS, approval=question[name]), 409)
        why = refused(await post("answer", question=question["id"], answer="moon"), 422)
        assert why == "answer with one of: staging, production"
        refused(await post("answer", question=question["id"]), 422)
        assert await settled(client) == run
        ok(await post("answer", question=question["key"], answer="Staging"))
        refused(await post("answer", question=question["id"], answer="production"), 409)
        refused(await post("approve", approval=approval["key"]), 403)
        ok(await post("approve", BOSS, approval=approval["key"]))
        output = (await settled(client))["output"]
        assert "staging" in output and "paid 1" in output
        events = [e async for e in events_of(await client.get("/runs/a/events"))]
        updates = [u for _, kind, step in events if kind == "step" for u in step["updates"]]
        assert {"kind": "question", **question} in updates
        (answer,) = [u for u in updates if u["kind"] == "answer"]
        assert (answer["id"], answer["value"], answer["by"]) == (question["id"], "staging", "ada")
        speakers = [u["value"]["name"] for u in updates if u.get("type") == "Speaker"]
        assert speakers == ["triage", "ops"]


async def test_a_key_that_two_flows_share_decides_neither(file):
    helpers = [FlowTool(agent(REFUND), name, "Helps.") for name in ("one", "two")]
    both = calls(("one", {"input": "Go"}), ("two", {"input": "Go"}))
    machine = ReAct(ScriptedModel(both), tools=helpers)
    async with serving(machine, file) as client:
        await start(client, input="Go")
        one, two = (await settled(client))["approvals"]
        assert one["key"] == two["key"]
        why = refused(await client.post("/runs/a/approve", json={"approval": one["key"]}), 422)
        assert one["id"] in why and two["id"] in why


async def test_a_message_answers_a_conversation_and_null_declines(file):
    async with serving(Conversation(team(*[calls(WHERE), echo] * 2)), file) as client:
        await start(client)
        ok(await client.post("/runs/a/cast", json={"message": "Go"}), 202)
        assert (await settled(client))["questions"]
        assert "one of" in refused(await client.post("/runs/a/call", json={"message": "no"}), 409)
        reply = ok(await client.post("/runs/a/call", json={"message": "production"}))
        assert reply == {"reply": "production"}
        turn = asyncio.create_task(client.post("/runs/a/call", json={"message": "Again"}))
        while not (questions := (await settled(client))["questions"]):
            await asyncio.sleep(0.01)
        ok(
            await client.post(
                "/runs/a/answer", json={"question": questions[0]["id"], "answer": None}
            )
        )
        assert "declined" in ok(await turn)["reply"]


def resume(end, payload=None, status="resolved"):
    (interrupt,) = end.outcome.interrupts
    return [{"interruptId": interrupt.id, "status": status, "payload": payload}]


async def test_a_question_is_an_interrupt_even_for_a_caller_who_may_not_decide(file):
    machine = Conversation(team(*[calls(WHERE), echo] * 2))
    async with serving(machine, file, authenticate=hook) as client:
        thread = Thread(client)
        end = await thread.turn("Go")
        (asked,) = end.outcome.interrupts
        assert (asked.reason, asked.message) == ("input_required", "Where?")
        assert asked.response_schema["enum"] == ["staging", "production"]
        assert asked.tool_call_id == thread.messages[-1].tool_calls[0].id
        assert [value for name, value in thread.custom if name == "speaker"] == [
            {"name": "triage", "after": None},
            {"name": "ops", "after": "triage"},
        ]
        assert (await thread.turn()).outcome == end.outcome
        for payload in ("moon", None, {"approved": True}):
            refused(await client.post("/ag-ui", json=thread.body(resume=resume(end, payload))), 422)
        for _ in range(2):
            assert (await thread.turn(resume=resume(end, "staging"))).outcome.type == "success"
            assert thread.shown[-3:] == ["where()", "staging", "staging"]
            assert thread.messages[-1].name == "ops"
        await thread.turn(resume=resume(await thread.turn("Again"), status="cancelled"))
        assert "declined" in thread.shown[-1]


async def test_a_refused_answer_is_an_error_though_its_reply_trails_its_step(file, monkeypatch):
    async def slow_call(*arguments, call=Ref.call, **options):
        try:
            return await call(*arguments, **options)
        except ValueError:
            await asyncio.sleep(2 * agui.POLL)
            raise

    monkeypatch.setattr(Ref, "call", slow_call)
    async with serving(Conversation(team(calls(WHERE))), file) as client:
        await (thread := Thread(client)).turn("Go")
        assert isinstance(await thread.turn("moon"), ag.RunErrorEvent)


async def test_the_next_user_message_answers_and_a_bad_one_is_taken_back(file):
    photo = calls(("ask_user", {"question": "Show me?"}))
    async with serving(Conversation(team(calls(WHERE), photo, "Seen.")), file) as client:
        thread = Thread(client)
        await thread.turn("Go")
        end = await thread.turn("moon")
        assert isinstance(end, ag.RunErrorEvent) and "one of" in end.message
        assert thread.shown[-1] == "where()"
        assert (await thread.turn("staging")).outcome.interrupts[0].message == "Show me?"
        source = {"type": "data", "value": "c2VjcmV0cGl4ZWxz", "mimeType": "image/png"}
        assert (await thread.turn([{"type": "image", "source": source}])).outcome.type == "success"
        assert thread.shown[-1] == "Seen."
        steps = ok(await client.get("/runs/a/history"))
        answers = [u for step in steps for u in step["updates"] if u["kind"] == "answer"]
        assert answers[1]["attachments"] == [{"media_type": "image/png", "name": "", "url": ""}]
