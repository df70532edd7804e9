"""What the chain's pane says, tested without a browser."""

import asyncio

import pytest

from clickpen import Chain, Conversation, Guardrail, ReAct, Runtime, load_model
from clickpen.flows import CancelTurn
from clickpen.llm import Document, Image, User
from clickpen.serve import Access
from clickpen.testing import ScriptedModel
from tests.fake_openai import FakeOpenAI
from tests.inspector.fetching import cast, get, inspecting, latest
from tests.inspector.troubles import agent, no_kettles, ruled
from tests.serve.served import ok, serving, start

pytestmark = pytest.mark.real_time

NOT_RUN = "error [not run]: Not run: the call was cancelled before it started."
CHATS = {
    "ask": ["user: Go", "assistant: look_up_order", "user [queued]: And this"],
    "refused": [
        "user: Go",
        "assistant: look_up_order",
        "user [refused]: More",
        "ending [refused]: a turn is running: send this again when it has ended",
    ],
    "interrupted": [
        "user: Go",
        "assistant: look_up_order",
        NOT_RUN,
        "ending [interrupted]: a later message interrupted the turn",
        "user: More",
        "assistant: Sorry.",
    ],
    "model": ["user [failed]: Go", "ending [failed]: bad"],
    "budget": [
        "user: Go",
        "assistant: look_up_order",
        "result: a kettle",
        "ending [failed]: the budget of 1 requests is spent",
    ],
    "blocked_input": [
        "user: Hi",
        "assistant: Hello",
        "user [blocked]: A kettle",
        "ending [blocked]: the input was blocked: it names a kettle",
        "user: Thanks",
        "assistant: Bye",
    ],
    "send_back": [
        "user: Go",
        "assistant: look_up_order",
        "error [sent back]: Not run: Ask first.",
        "assistant: Sorry.",
    ],
    "team": [
        "user: Go",
        "triage: transfer_to_billing",
        "result: The conversation is now with billing.",
        "billing: $5.",
    ],
    "question": ["user: Go", "assistant: ask_user", "result: Red", "assistant: Ok"],
    "crash": ["ending [run_failed]: ZeroDivisionError: integer division or modulo by zero"],
}


def chat_of(step):
    lines, chain = [], step["chain"] or {"messages": [], "reply": None}
    reply = [chain["reply"]] if chain["reply"] else []
    for entry in [*chain["messages"], *reply, *step["outside"]]:
        tag = entry.get("status") or entry.get("fate")
        who = (entry.get("speaker") or entry["role"]) + (f" [{tag}]" if tag else "")
        lines.append(f"{who}: {entry['text'] or entry['calls'][0]['name']}")
    return lines


@pytest.mark.parametrize("name", CHATS)
async def test_each_message_is_in_the_chat_with_what_became_of_it(run, name):
    async with await run(name) as client:
        assert chat_of(await latest(client)) == CHATS[name]


async def test_an_earlier_step_shows_no_later_refusal(run):
    async with await run("refused") as client:
        last = await latest(client)
        earlier = await get(client, "step", run="a", step=last["number"] - 1)
    assert chat_of(earlier) == CHATS["refused"][:2]


async def test_the_message_of_a_cancelled_turn_is_shown(file):
    model = ScriptedModel(lambda chain: asyncio.Event().wait())
    async with serving(Conversation(ReAct(model)), file) as client:
        await start(client)
        ok(await client.post("/runs/a/cast", json={"message": "Go"}), 202)
        ok(await client.post("/runs/a/call", json={"type": CancelTurn.__name__}))
        assert chat_of(await latest(client)) == [
            "user [cancelled]: Go",
            "ending [cancelled]: the turn was cancelled",
        ]


async def test_a_queued_message_that_a_stop_has_dropped_is_shown(file):
    async with serving(ruled(7), file) as client:
        await start(client)
        await cast(client, "Go")
        await cast(client, "And this")
        await client.post("/runs/a/cancel")
        assert chat_of(await latest(client))[-1] == "user [dropped]: And this"


async def test_a_message_that_no_worker_has_read_is_shown_in_the_inbox(file):
    machine = Conversation(agent())
    async with Runtime(store=file) as runtime:
        await runtime.spawn(machine, id="a")
    async with inspecting(file, Conversation=machine) as client:
        ok(await client.post("/inspector/cast?run=a", json={"message": "Hello?"}), 202)
        assert chat_of(await get(client, "step", run="a", step=1)) == ["user [inbox]: Hello?"]


async def test_the_chain_as_received_is_the_one_that_the_provider_got(file):
    with FakeOpenAI("A kettle.", "Fine.") as server:
        model = load_model("openai-chat:fake", base_url=server.url)
        machine = Conversation(Guardrail(ReAct(model), output=[no_kettles]))
        async with serving(machine, file) as client:
            await start(client)
            await cast(client, "One")
            await cast(client, "Two")
            rows = await get(client, "steps", run="a", first=1)
            number = [row["number"] for row in rows if row["kind"] == "model"][-1]
            step = await get(client, "step", run="a", step=number)
    assert step["chains"][0] == "As the model received it"
    (shown,) = step["chain"]["messages"]
    assert [{"role": shown["role"], "content": shown["text"]}] == server.requests[1]["messages"]
    assert shown["parts"] == ["user", "user"]


async def test_memory_is_shown_as_an_outline(run):
    async with await run("memory") as client:
        assert (await latest(client))["chain"]["memory"] == [{"title": "Cart", "text": "items: 1"}]


async def test_the_holder_of_a_teams_conversation_follows_the_step(run):
    async with await run("team") as client:
        last = await latest(client)
        earlier = await get(client, "step", run="a", step=2)
    assert (earlier["chain"]["holder"], last["chain"]["holder"]) == ("triage", "billing")


async def test_a_summary_is_told_from_a_users_message(run):
    async with await run("summary") as client:
        step = await latest(client, chain=" Kept by the run")
    assert chat_of(step)[0] == "summary: A summary of the conversation so far:\nShort."


async def test_a_file_is_served_to_its_owner_alone_and_never_as_a_page(file):
    def who(request):
        return Access(request.headers["x-user"], may_inspect=True)

    page = b"<script>alert(1)</script>"
    attachments = Image(b"pixels", "image/png", "a.png"), Document(page, "text/html", "a.html")
    machine = ReAct(ScriptedModel("Seen."))
    async with Runtime(store=file) as runtime:
        await (
            await runtime.spawn(machine, Chain().add(User("Look", attachments)), id="ann:a")
        ).result()
    async with serving(machine, file, authenticate=who) as client:

        async def fetch(number, user="ann"):
            query = {"run": "ann:a", "step": 1, "number": number}
            return await client.get("/inspector/file", params=query, headers={"x-user": user})

        image, document = await fetch(0), await fetch(1)
        assert [(await fetch(2)).status_code, (await fetch(0, "bob")).status_code] == [404, 404]
    assert (image.content, image.headers["content-type"]) == (b"pixels", "image/png")
    assert document.content == page
    assert document.headers["content-type"] == "application/octet-stream"
    assert document.headers["content-disposition"] == "attachment"
    assert "sandbox" in document.headers["content-security-policy"]
