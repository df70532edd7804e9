"""Conversations over AG-UI. Each event is read back through that package's own types."""

import asyncio
import json

import pytest
from ag_ui import core as ag
from pydantic import TypeAdapter

from clickpen import Answer, Budget, Conversation, Retry, Runtime
from clickpen.llm import Image, ModelError, ModelUnavailable, User
from clickpen.serve import Access, agui, sse
from clickpen.testing import ScriptedModel
from tests.serve.served import (
    REFUND,
    Till,
    chat,
    echo,
    events_of,
    key,
    listening,
    ok,
    refused,
    serving,
    settled,
    start,
)
from tests.streamer import Thinker, streamer

pytestmark = pytest.mark.real_time

EVENT = TypeAdapter(ag.Event)


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(agui, "POLL", 0.02)


class Thread:
    """Keeps the messages as a front end does, and holds the server to the order of events."""

    def __init__(self, client):
        self.client, self.messages, self.custom = client, [], []

    def body(self, text=None, **more):
        if text is not None:
            self.messages.append(ag.UserMessage(id=f"u{len(self.messages)}", content=text))
        asked = ag.RunAgentInput(thread_id="a", run_id="r", messages=self.messages, **more)
        return asked.model_dump(mode="json", by_alias=True)

    async def turn(self, text=None, **more):
        response = await self.client.post("/ag-ui", json=self.body(text, **more))
        first, *events, last = [EVENT.validate_python(e) async for _, _, e in events_of(response)]
        assert isinstance(first, ag.RunStartedEvent)
        open = {}
        for event in events:
            match event:
                case ag.TextMessageStartEvent(message_id=id):
                    open[id] = ag.AssistantMessage(id=id, content="", name=event.name)
                    self.messages.append(open[id])
                case ag.ReasoningStartEvent(message_id=id):
                    open["span", id] = None
                case ag.ReasoningMessageStartEvent(message_id=id):
                    open[id] = ag.ReasoningMessage(id=id, content="")
                    self.messages.append(open[id])
                case ag.ReasoningMessageContentEvent(message_id=id, delta=delta):
                    open[id].content += delta
                case ag.ReasoningMessageEndEvent(message_id=id):
                    del open[id]
                case ag.ReasoningEndEvent(message_id=id):
                    del open["span", id]
                case ag.CustomEvent(name=name, value=value):
                    self.custom.append((name, value))
                case ag.TextMessageContentEvent(message_id=id, delta=delta):
                    open[id].content += delta
                case ag.ToolCallStartEvent(tool_call_id=id, tool_call_name=name):
                    open[id] = ag.ToolCall(id=id, function={"name": name, "arguments": ""})
                    message = ag.AssistantMessage(id=event.parent_message_id, tool_calls=[open[id]])
                    self.messages.append(message)
                case ag.ToolCallArgsEvent(tool_call_id=id, delta=delta):
                    open[id].function.arguments += delta
                case ag.TextMessageEndEvent(message_id=id) | ag.ToolCallEndEvent(tool_call_id=id):
                    del open[id]
                case ag.ToolCallResultEvent(message_id=id, tool_call_id=call, content=content):
                    self.messages.append(ag.ToolMessage(id=id, tool_call_id=call, content=content))
                case _:
                    self.messages = event.messages
        assert not open
        return last

    @property
    def shown(self):
        return [m.content or m.tool_calls[0].function.name + "()" for m in self.messages]


def resume(end, status="resolved", **payload):
    (interrupt,) = end.outcome.interrupts
    return [{"interruptId": interrupt.id, "status": status, "payload": payload}]


async def test_a_thread_is_a_conversation_and_a_resend_joins_its_turn(file):
    async with serving([chat("Hello, Ada.", "You are Ada."), Till()], file) as client:
        thread = Thread(client)
        assert (await thread.turn("I am Ada.")).outcome.type == "success"
        await thread.turn("Who am I?")
        thread.messages.pop()  # as if the connection had dropped
        for _ in range(2):
            await thread.turn()
            assert thread.shown == ["I am Ada.", "Hello, Ada.", "Who am I?", "You are Ada."]
        assert len(ok(await client.post("/runs/a/call", json={"type": "GetChain"}))["reply"]) == 4
        why = refused(await client.post("/ag-ui?machine=Till", json=thread.body()), 422)
        assert "no Conversation" in why


async def test_a_thread_goes_on_when_a_budget_is_put_around_its_conversation(file):
    async with serving(chat("Hello."), file) as client:
        await (thread := Thread(client)).turn("Hi")
    async with serving(Budget(chat(REFUND, "Paid."), requests=2), file) as thread.client:
        end = await thread.turn("Refund")
        end = await thread.turn(resume=resume(end, approved=True))
        assert (end.outcome.type, thread.shown[-1]) == ("success", "Paid.")
        assert (await thread.turn("More")).code == "NotRunning"  # The budget ends the whole run.
        assert "BudgetExceeded" in str(ok(await thread.client.get("/runs/a"))["error"])


async def test_an_approval_is_an_interrupt_that_another_server_can_resume(file):
    machine = chat(REFUND, echo, REFUND, "Then not.")
    async with serving(machine, file) as one, serving(machine, file) as two:
        thread = Thread(one)
        end = await thread.turn("Refund")
        assert end.outcome.interrupts[0].tool_call_id == thread.messages[1].tool_calls[0].id
        assert (await thread.turn()).outcome == end.outcome
        refused(await two.post("/ag-ui", json=thread.body(resume=resume(end, approved="no"))), 422)
        thread.client = two
        await thread.turn(resume=resume(end, approved=True, editedArgs={"order": 2}))
        assert thread.shown[:2] == ["Refund", "refund()"]
        assert thread.shown[2].endswith("paid 2") and thread.shown[3:] == thread.shown[2:3]
        end, thread.messages = await thread.turn("Again"), []
        await thread.turn(resume=resume(end, "cancelled"))
        assert thread.shown == ["Then not."]


async def test_a_caller_who_may_not_decide_waits_for_someone_who_may(file):
    def hook(request):
        boss = "boss" in request.headers
        return Access("boss" if boss else "ada", all_runs=boss, may_decide=boss)

    async with serving(chat(REFUND, "Refunded."), file, authenticate=hook) as client:
        thread = Thread(client)
        turn = asyncio.create_task(thread.turn("Refund"))
        while not (waiting := ok(await client.get("/runs?status=waiting"))):
            await asyncio.sleep(0.01)
        id = waiting[0]["approvals"][0]["id"]
        own = [{"interruptId": id, "status": "resolved", "payload": {"approved": True}}]
        refused(await client.post("/ag-ui", json=thread.body(resume=own)), 403)
        ok(await client.post("/runs/ada:a/approve", json={"approval": id}, headers={"boss": "1"}))
        assert (await turn).outcome.type == "success"
        assert thread.shown == ["Refund", "refund()", "paid 1", "Refunded."]


class Stuttering(ScriptedModel):
    async def request(self, chain, tools, schema, on_text):
        if not self.chains:
            on_text("Hel")
        return await super().request(chain, tools, schema, on_text)


async def test_the_text_of_a_failed_attempt_is_taken_back_and_a_failed_turn_is_an_error(file):
    model = Stuttering(ModelUnavailable("busy"), "Hello \ud800", ValueError("no more"))
    machine = Conversation(Answer(model, retry=Retry(2, on=ModelUnavailable, backoff=0)))
    async with serving(machine, file) as client:
        thread = Thread(client)
        await thread.turn("Hi")
        assert thread.shown == ["Hi", "Hello ?"]
        error = await thread.turn("More")
        assert (error.code, error.message) == ("ValueError", "no more")


async def test_tokens_come_as_they_are_made_and_leaving_does_not_end_the_turn(file):
    go_on = asyncio.Event()

    async def slowly(chain):
        await go_on.wait()
        return "lo"

    async with listening(Conversation(Answer(Stuttering(slowly))), file) as client:
        async with client.stream("POST", "/ag-ui", json=Thread(client).body("Hi")) as response:
            async for _, _, event in events_of(response):
                if event.get("delta") == "Hel":
                    break
        assert ok(await client.get("/runs/a"))["status"] == "running"
        go_on.set()
        await settled(client)
        assert len(ok(await client.post("/runs/a/call", json={"type": "GetChain"}))["reply"]) == 2


async def test_pictures_reach_the_model(file):
    source = {"type": "data", "value": "AAE=", "mimeType": "image/png"}
    async with serving(Conversation(Answer(model := ScriptedModel("A dot."))), file) as client:
        await Thread(client).turn(
            [{"type": "text", "text": "What?"}, {"type": "image", "source": source}]
        )
        assert list(model.chains[0]) == [User("What?", (Image(b"\0\1", "image/png"),))]


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("audio", {"type": "data", "value": "AAE=", "mimeType": "audio/wav"}),
        ("video", {"type": "url", "value": "https://example.com/a.mp4"}),
        ("image", {"type": "file", "value": "file-123"}),
        ("image", {"type": "data", "value": "A", "mimeType": "image/png"}),
        ("document", {"type": "data", "value": "", "mimeType": "text/plain"}),
    ],
)
async def test_the_model_is_told_of_a_part_that_it_cannot_have(file, kind, source):
    async with serving(chat(echo), file) as client:
        thread = Thread(client)
        await thread.turn([{"type": "text", "text": "Hi"}, {"type": kind, "source": source}])
    assert thread.shown[-1] == f"Hi\n[The {kind} that was attached here cannot be read.]"


def asked(chain):
    return " ".join(message.text for message in chain if isinstance(message, User))


async def edit(thread, index, text):
    thread.messages[index:] = [ag.UserMessage(id=thread.messages[index].id, content=text)]
    return await thread.turn()


async def test_an_edit_replaces_its_message_and_all_that_followed(file):
    async with serving(chat(*[asked] * 5), file) as client:
        thread = Thread(client)
        for text in "Hi", "Paris", "When?":
            await thread.turn(text)
        for text in "Rome", "Rome", "Paris":  # The second is a resend, and the third an edit back.
            await edit(thread, 2, text)
            assert thread.shown == ["Hi", "Hi", text, f"Hi {text}"]
        assert len(ok(await client.post("/runs/a/call", json={"type": "GetChain"}))["reply"]) == 4


async def test_an_edit_does_not_make_the_model_forget_a_call(file):
    async with serving(chat(REFUND, "Paid.", asked), file) as client:
        thread = Thread(client)
        await thread.turn(resume=resume(await thread.turn("Refund 1"), approved=True))
        await edit(thread, 0, "Refund 2")
    assert thread.shown == ["Refund 2", "Refund 1 Refund 2"]


async def test_an_edit_after_a_summary_cuts_nothing(file):
    model = ScriptedModel("One", "Two", "Three", asked)
    summaries = ScriptedModel(*["Summary"] * 3)
    machine = Conversation(Answer(model), summarize_at=1, keep=4, model=summaries)
    async with serving(machine, file) as client:
        thread = Thread(client)
        for text in "a", "b", "c":
            await thread.turn(text)
        await edit(thread, 2, "B")
    assert "Summary" in thread.shown[-1] and thread.shown[-1].endswith("b c B")


async def test_a_message_that_failed_can_be_edited(file):
    async with serving(chat(ModelError("no"), asked), file) as client:
        thread = Thread(client)
        assert (await thread.turn("bad")).code == "ModelError"
        await edit(thread, 0, "good")
    assert thread.shown == ["good", "good"]


async def test_a_request_that_an_older_server_took_is_not_run_again(file):
    async with serving(chat("Once.", "Twice."), file) as client:
        await start(client)
        ok(await client.post("/runs/a/call", json={"message": "Hi"}, headers=key("ag-ui u0")))
        await (thread := Thread(client)).turn("Hi")
    assert thread.shown == ["Hi", "Once."]


async def test_a_resumed_turn_that_fails_is_an_error_without_its_message_too(file):
    async with serving(chat(REFUND, ModelError("no")), file) as client:
        thread = Thread(client)
        end, thread.messages = await thread.turn("Refund"), []
        assert (await thread.turn(resume=resume(end, approved=True))).code == "ModelError"


@pytest.mark.parametrize(("route", "body"), [("cast", {"type": "CancelTurn"}), ("cancel", None)])
async def test_a_turn_that_is_cancelled_or_stopped_has_not_failed(file, route, body):
    asking = asyncio.Event()

    async def never(chain):
        asking.set()
        await asyncio.Event().wait()

    async with serving(chat(never), file) as client:
        turn = asyncio.create_task(Thread(client).turn("Hi"))
        await asking.wait()
        assert (await client.post(f"/runs/a/{route}", json=body)).is_success
        assert (await turn).outcome.type == "cancelled"


async def test_reasoning_and_progress_are_no_part_of_the_answer(file):
    async with serving(Conversation(streamer()), file) as client:
        thread = Thread(client)
        await thread.turn("Where?")
    roles = [message.role for message in thread.messages]
    assert roles == ["user", "reasoning", "assistant", "tool", "reasoning", "assistant"]
    assert thread.shown[1] == "Let me see." and json.loads(thread.shown[-1]) == {"city": "Oslo"}
    assert "screen.png" in thread.shown[3]
    assert thread.custom == [
        ("tool_progress", {"toolCallId": "call_1_1", "value": {"percent": 50}}),
        ("partial_output", {"city": "Oslo"}),
    ]


async def test_the_reasoning_of_a_failed_attempt_is_taken_back(file):
    model = Thinker(ModelUnavailable("busy"), "Hello")
    machine = Conversation(Answer(model, retry=Retry(2, on=ModelUnavailable, backoff=0)))
    async with serving(machine, file) as client:
        await (thread := Thread(client)).turn("Hi")
    assert thread.shown == ["Hi", "Let me see.", "Hello"]


@pytest.mark.parametrize("poll", [sse.SUBSCRIBED_POLL, 0.001], ids=["usual", "store read first"])
async def test_a_turn_looks_the_same_from_a_server_that_holds_no_runs(
    file, tmp_path, monkeypatch, poll
):
    monkeypatch.setattr(sse, "SUBSCRIBED_POLL", poll)

    async def turn(app):
        async with serving(app, file) as client:
            await (thread := Thread(client)).turn("Where?")
            return thread.shown, thread.custom

    def talk(store, **options):
        return Runtime(store=store, machines=[Conversation(streamer())], **options)

    async with talk(file):
        remote = await turn(talk(file, max_runs=0))
    assert remote == await turn(talk(tmp_path / "other.db")) and "Let me see." in remote[0]
