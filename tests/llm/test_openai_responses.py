"""OpenAI's Responses, beyond the contract: reasoning, phases, and how a response ends."""

import json
from dataclasses import replace

import pytest

from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Assistant, ToolResult
from clickpen.llm.names import load_model
from tests.fake_responses import FakeResponses, delta, done, ending, message
from tests.fake_server import Response, Say, events
from tests.llm.providers import ADD, HELLO, RESPONSES, failure_of

pytestmark = pytest.mark.real_time

THOUGHT = Say("Let me see.", (("add", {"a": 1}),), thinking="encrypted")


async def replayed(first, change=lambda message: message, name=RESPONSES.name):
    """The items that a reply goes back as."""
    with FakeResponses(first, "ok") as server:
        said = change((await RESPONSES.model(server).complete(HELLO, [ADD])).message)
        chain = HELLO.add(said, *(ToolResult(call.id, "2") for call in said.calls)).user("And?")
        await load_model(name, base_url=server.url).complete(chain, [ADD])
    assert all(request["store"] is False for request in server.requests)
    return server.requests[1]["input"][1:-1]


async def test_reasoning_goes_back_whole_with_the_items_that_followed_it():
    reasoning, said, call, output = await replayed(THOUGHT)
    assert (reasoning["id"], reasoning["encrypted_content"]) == ("rs_1", "encrypted")
    assert said == message("Let me see.", id="msg_1", phase="commentary", status="completed")
    assert (call["id"], call["call_id"], output["call_id"]) == ("fc_1_0", "fake_0", "fake_0")


async def test_another_model_gets_the_phase_but_neither_reasoning_nor_ids():
    said, call, _ = await replayed(THOUGHT, name="openai:other")
    assert (said["content"], said["phase"]) == ("Let me see.", "commentary")
    assert "id" not in said | call


async def test_a_replaced_text_is_what_is_sent():
    said, call, _ = await replayed(THOUGHT, lambda message: replace(message, text="[removed]"))
    assert (said["content"], said["phase"]) == ("[removed]", "commentary")
    assert "id" not in said | call


BARE = {"type": "reasoning", "id": "rs_9", "summary": []}


@pytest.mark.parametrize(
    "items",
    [[BARE, message("Hi", id="m")], [message("Hi", id="m"), BARE | {"encrypted_content": "e"}]],
)
async def test_reasoning_that_is_a_bare_id_or_has_nothing_after_it_stays_out(items):
    sent = await replayed(events(*map(done, items), ending()))
    assert sent == [{"type": "message", "role": "assistant", "content": "Hi"}]


async def test_plain_reasoning_goes_back():
    plain = BARE | {"content": [{"type": "reasoning_text", "text": "Hm."}]}
    with FakeResponses(events(done(plain), done(message("Hi", id="m")), ending()), "ok") as server:
        server.check = lambda body: None  # OpenAI's own reasoning is never plain.
        model = RESPONSES.model(server)
        await model.complete(HELLO.after(await model.complete(HELLO)).user("And?"))
    assert server.requests[1]["input"][1] == plain


def two_messages(answer):
    first, second = (
        message("One moment.", phase="commentary"),
        message(answer, phase="final_answer"),
    )
    added = {"type": "response.output_item.added", "item": first}
    return events(added, delta("One moment."), done(first), delta(answer), done(second), ending())


async def test_two_messages_are_one_text_and_go_back_as_two():
    pieces = []
    reply = await RESPONSES.reply_to(two_messages("Done."), on_text=pieces.append)
    assert reply.message.text == "".join(pieces) == "One moment.\n\nDone."
    assert [(item["content"], item["phase"]) for item in await replayed(two_messages("Done."))] == [
        ("One moment.", "commentary"),
        ("Done.", "final_answer"),
    ]


async def test_a_type_goes_in_text_format_and_commentary_is_no_part_of_it():
    pieces = []
    with FakeResponses(two_messages('{"value": 3}')) as server:
        model = RESPONSES.model(server, text={"verbosity": "low"})
        assert (await model.ask("How many?", int, on_text=pieces.append))[0] == 3
    assert pieces == ['{"value": 3}']
    text = server.requests[0]["text"]
    assert (text["verbosity"], text["format"]["strict"]) == ("low", True)


@pytest.mark.parametrize(
    ("response", "finish"),
    [
        (events(done(message("Hi")), ending()), "stop"),
        (events(delta("H"), ending(output=[message("Hi")])), "stop"),
        (Response(json.dumps({"status": "completed", "output": [message("Hi")]})), "stop"),
        (events(delta("Hi"), ending("max_output_tokens")), "length"),
        (events(delta("Hi"), ending("content_filter")), "refusal"),
        (events(done(message("Hi", status="incomplete")), ending()), "length"),
    ],
)
async def test_text_is_understood_and_streamed_however_it_comes(response, finish):
    pieces = []
    reply = await RESPONSES.reply_to(response, on_text=pieces.append)
    assert (reply.message, "".join(pieces), reply.finish) == (Assistant("Hi"), "Hi", finish)


def failed(code):
    return events(
        {"type": "response.failed", "response": {"error": {"code": code, "message": "m"}}}
    )


@pytest.mark.parametrize(
    ("response", "passing", "said"),
    [
        (failed("server_error"), True, "(m): try again"),
        (failed("invalid_prompt"), False, "(m): check"),
        (failed("image_too_large"), False, "(m): check"),
        (failed("context_length_exceeded"), False, "shorten the chain"),
        (events({"type": "error", "code": "rate_limit_exceeded", "message": "m"}), True, "(m)"),
        (events({"type": "error", "code": "insufficient_quota"}), False, "billing"),
        (events(delta("Hi"), ending("steered")), True, "gave up on its reply (steered)"),
        (events(ending(status="cancelled")), True, "'cancelled'"),
        (events(done({"type": "computer_call"}), ending()), False, "'computer_call'"),
        (events(done(message("", content=[{"type": "audio"}]))), False, "'audio'"),
        (FakeResponses().error(404), False, "needs openai-chat:gpt"),
    ],
)
async def test_a_failure_says_whether_it_may_pass(response, passing, said):
    failure = await failure_of(RESPONSES.reply_to(response))
    lasting = ChainTooLong if "shorten" in said else ModelError
    assert type(failure) is (ModelUnavailable if passing else lasting)
    assert said in str(failure)
