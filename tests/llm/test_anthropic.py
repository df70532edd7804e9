"""Anthropic's Messages, beyond the contract: thinking, caching, stop reasons and errors."""

import json
from dataclasses import dataclass, replace

import pytest

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Assistant, ToolCall, ToolResult, Usage
from clickpen.llm.names import load_model
from clickpen.llm.providers import encoding
from clickpen.llm.tools import Tool
from tests.fake_anthropic import START, USAGE, FakeAnthropic, block, ending, text
from tests.fake_server import Response, Say, events
from tests.llm.providers import ADD, CLAUDE, HELLO, NOW, failure_of

pytestmark = pytest.mark.real_time

TOOLS = [ADD, NOW]


def blocks(server, kind):
    turns = server.requests[-1]["messages"]
    return [each for turn in turns for each in turn["content"] if each["type"] == kind]


def thoughts(server):
    return [each["thinking"] for each in blocks(server, "thinking")]


async def think(server, chain, thought, tools=TOOLS, name=CLAUDE.name):
    server.replies.append(Say("Let me see.", (("now", {}),), thinking=thought))
    reply = await load_model(name, base_url=server.url).complete(chain, tools)
    return chain.after(reply).add(ToolResult(reply.message.calls[0].id, "noon"))


async def test_thinking_goes_back_unaltered_and_in_order_to_any_claude():
    with FakeAnthropic() as server:
        chain = await think(server, await think(server, HELLO, "one"), "two", TOOLS[::-1])
        await think(server, chain, "three", name="anthropic:claude-opus-5-5")
        assert thoughts(server) == ["one", "two"]
        kinds = [each["type"] for each in server.requests[-1]["messages"][1]["content"]]
        assert kinds == ["thinking", "text", "redacted_thinking", "tool_use"]
        await think(server, chain, "three", name="anthropic:another-vendor")
        assert thoughts(server) == []


async def test_an_edit_leaves_out_the_thinking_after_it_but_not_what_is_thought_later():
    with FakeAnthropic() as server:
        chain = await think(server, await think(server, HELLO, "one"), "two")
        edited = Chain().add(*chain[:2], replace(chain[2], text="midnight"), *chain[3:])
        later = await think(server, await think(server, edited, "three"), "four")
        assert thoughts(server) == ["one", "three"]
        await think(server, later.with_system("Be brief."), "five")
        assert thoughts(server) == []
        await think(server, later, "five", [ADD])
        assert thoughts(server) == []
        await think(server, later, "five")
        assert thoughts(server) == ["one", "three", "four"]


async def test_a_replaced_text_is_what_is_sent_after_the_thinking_that_came_first():
    with FakeAnthropic() as server:
        chain = await think(server, HELLO, "one")
        await think(server, HELLO.add(replace(chain[1], text="[removed]"), chain[2]), "two")
    turn = server.requests[-1]["messages"][1]["content"]
    assert [each["type"] for each in turn] == ["thinking", "text", "tool_use"]
    assert turn[1]["text"] == "[removed]" and "Let me see" not in chain[1].native.json


async def test_the_fake_refuses_thinking_that_is_sent_regardless(monkeypatch):
    monkeypatch.setattr(encoding.Fingerprint, "__str__", lambda self: "always the same")
    with FakeAnthropic() as server, pytest.raises(ModelError, match="invalid signature"):
        await think(server, (await think(server, HELLO, "one")).with_system("New"), "two")


async def test_a_loop_of_calls_fingerprints_each_block_once(monkeypatch):
    add, added = encoding.Fingerprint.add, []
    monkeypatch.setattr(encoding.Fingerprint, "add", lambda s, *v: (added.extend(v), add(s, *v)))
    with FakeAnthropic() as server:
        chain = Chain().user("A rare question")
        for turn in range(10):
            chain = await think(server, chain, f"thought {turn}")
    assert len(thoughts(server)) == 9
    assert json.dumps(added).count("A rare question") == 1


async def test_thinking_without_a_signature_is_not_kept():
    thinking = block(0, {"type": "thinking", "thinking": "Hm", "signature": ""})
    reply = await CLAUDE.reply_to(events(START, *thinking, *text(1, "Hi"), *ending("end_turn")))
    assert reply.message == Assistant("Hi")


async def test_results_come_first_in_the_next_turn_and_failures_are_flagged():
    calls = Assistant("", (ToolCall("a", "add"), ToolCall("b", "now")))
    chain = HELLO.add(calls, ToolResult("b", ""), ToolResult("a", "oops", True)).user("And?")
    with FakeAnthropic("ok") as server:
        await CLAUDE.model(server, cache_control=None).complete(chain)
    assert server.requests[0]["messages"][2]["content"] == [
        {"type": "tool_result", "tool_use_id": "b"},
        {"type": "tool_result", "tool_use_id": "a", "content": "oops", "is_error": True},
        {"type": "text", "text": "And?"},
    ]
    assert server.requests[0]["tool_choice"] == {"type": "none"}


HOUR = {"type": "ephemeral", "ttl": "1h"}


@pytest.mark.parametrize(
    ("options", "mark"),
    [({}, {"type": "ephemeral"}), ({"cache_control": HOUR}, HOUR), ({"cache_control": None}, None)],
)
async def test_caching_marks_the_system_prompt_and_the_last_two_questions(options, mark):
    chain = Chain("Be brief.").user("1").assistant("a").user("2").assistant("b").user("3")
    with FakeAnthropic("ok", "ok") as server:
        model = CLAUDE.model(server, **options)
        await model.complete(chain.with_system(None), TOOLS)
        await model.complete(chain, TOOLS)
    assert [b.get("cache_control") for b in blocks(server, "text")] == [
        None,
        None,
        mark,
        None,
        mark,
    ]
    assert server.requests[0]["tools"][-1].get("cache_control") == mark
    assert server.requests[1]["system"][0].get("cache_control") == mark


@dataclass
class Point:
    x: int
    y: int = 0


async def test_a_type_uses_the_native_format_beside_the_users_settings():
    with FakeAnthropic('{"x": 1}') as server:
        model = CLAUDE.model(server, output_config={"effort": "low"}, max_tokens=64_000)
        assert (await model.ask("Where?", Point))[0] == Point(1)
    (request,) = server.requests
    assert (request["output_config"]["effort"], request["max_tokens"]) == ("low", 64_000)
    assert request["output_config"]["format"]["schema"]["required"] == ["x"]
    assert [each["text"] for each in blocks(server, "text")] == ["Where?"]


@pytest.mark.parametrize(
    ("name", "continues"),
    [
        ("claude-haiku-4-5-20251001", True),
        ("claude-sonnet-4-20250514", True),
        ("us.anthropic.claude-opus-4-1-20250805-v1:0", True),
        ("claude-sonnet-4-5@20250929", True),
        ("claude-sonnet-4-6", False),
        ("claude-opus-4-10", False),
        ("claude-haiku-5-5", False),
        ("another-vendor", False),
    ],
)
async def test_a_prefill_is_sent_only_to_models_before_4_6(name, continues):
    with FakeAnthropic(" so") as server:
        server.check = lambda body: None
        request = load_model(f"anthropic:{name}", base_url=server.url).complete(HELLO.prefill("It"))
        if continues:
            assert (await request).message.text == "It so"
        else:
            assert "not known to continue a prefill" in str(await failure_of(request))


@pytest.mark.parametrize(
    ("reason", "finish"), [("stop_sequence", "stop"), ("model_context_window_exceeded", "length")]
)
async def test_other_stop_reasons_are_understood(reason, finish):
    assert (await CLAUDE.reply_to(events(START, *text(0, "Hi"), *ending(reason)))).finish == finish


SEARCH = {"type": "server_tool_use", "id": "srv_1", "name": "web_search", "input": {}}
QUERY = {"type": "input_json_delta", "partial_json": '{"query": "tides"}'}
PAUSED = events(START, *text(0, "Looking. "), *block(1, SEARCH, QUERY), *ending("pause_turn"))


async def test_a_paused_turn_is_sent_back_untouched_and_is_one_reply():
    found = {"type": "web_search_tool_result", "tool_use_id": "srv_1", "content": []}
    said = (
        {"type": "text_delta", "text": "High."},
        {"type": "citations_delta", "citation": {"n": 1}},
    )
    rest = *block(0, found), *block(1, {"type": "text", "text": ""}, *said), *ending("end_turn")
    with FakeAnthropic(PAUSED, events(START, *rest), "ok") as server:
        reply = await CLAUDE.model(server).complete(HELLO)
        await CLAUDE.model(server).complete(HELLO.after(reply).user("Thanks"))
    begun = [{"type": "text", "text": "Looking. "}, SEARCH | {"input": {"query": "tides"}}]
    assert server.requests[1]["messages"][1:] == [{"role": "assistant", "content": begun}]
    assert (reply.message.text, reply.usage) == ("Looking. High.", Usage(2, 20, 10, 8))
    cited = {"type": "text", "text": "High.", "citations": [{"n": 1}]}
    assert server.requests[2]["messages"][1]["content"] == [*begun, found, cited]


async def test_a_turn_is_not_resumed_for_ever():
    with FakeAnthropic(*[PAUSED] * 12) as server:
        assert "over 10 times" in str(await failure_of(CLAUDE.model(server).complete(HELLO)))
    assert len(server.requests) == 11


async def test_a_server_that_ignores_stream_is_understood():
    call = {"type": "tool_use", "id": "a", "name": "add", "input": {"a": 1}}
    content, pieces = [{"type": "text", "text": "Hi"}, call], []
    whole = {"type": "message", "content": content, "stop_reason": "tool_use", "usage": USAGE}
    reply = await CLAUDE.reply_to(Response(json.dumps(whole)), on_text=pieces.append)
    assert reply.message == Assistant("Hi", (ToolCall("a", "add", '{"a": 1}'),))
    assert (pieces, reply.usage.input_tokens) == (["Hi"], 10)


def error(kind, message="no", **more):
    return {"type": "error", "error": {"type": kind, "message": message, **more}}


SPENT = error("rate_limit_error", details={"error_code": "enforced_spend_limit_reached"})
CALL = block(0, {"type": "tool_use", "id": "a", "name": "now", "input": {}})


@pytest.mark.parametrize(
    ("response", "passing", "said"),
    [
        (events(START, *text(0, "Hal"), error("overloaded_error", "Busy")), True, "error (Busy)"),
        (events(START, error("invalid_request_error")), False, "check the model's options"),
        (events(START, error("validationException")), False, "check the model's options"),
        (Response(json.dumps(SPENT), 429), False, "billing"),
        (FakeAnthropic().error(400, "prompt is too long: 9 tokens"), False, "shorten the chain"),
        (FakeAnthropic().error(404), False, "no /v1 at its end"),
        (events(START, *text(0, "Hi"), ending("end_turn")[0]), True, "before it was complete"),
        (events(START, *CALL, *ending("schema_enforcement_failed")), True, "gave up"),
        (events(START, *ending("tool_use")), True, "sent none"),
        (events(START, *ending("novel")), False, "unknown stop reason"),
        (events(START, *block(0, {"type": "image"})), False, "block of type 'image'"),
        (events(START, *block(0, {"type": "text"}, {"type": "novel"})), False, "unknown type"),
        (events(START, text(0, "Hi")[1]), False, "had not started"),
    ],
)
async def test_a_failure_says_whether_it_may_pass(response, passing, said):
    failure = await failure_of(CLAUDE.reply_to(response))
    lasting = ChainTooLong if "shorten" in said else ModelError
    assert type(failure) is (ModelUnavailable if passing else lasting)
    assert said in str(failure)


async def test_a_parameter_whose_name_claude_refuses_is_renamed_there_and_back():
    names = ["sent<", "sent>", "城市", "plain"]
    schema = {"properties": {name: {"type": "integer"} for name in names}, "required": ["sent<"]}
    find = Tool.from_schema("find", "", schema, lambda given: given)
    with CLAUDE.fake("ok") as server:
        await CLAUDE.model(server).complete(HELLO, [find])
    shown = server.requests[0]["tools"][0]["input_schema"]
    sent = list(shown["properties"])
    assert (shown["required"], sent[3]) == (sent[:1], "plain")
    assert shown["properties"][sent[2]]["description"] == "(城市)"
    call = ("find", {name: number for number, name in enumerate(sent)})
    with CLAUDE.fake(Say(calls=[call], thinking="Hm."), "ok") as server:
        model = CLAUDE.model(server)
        reply = await model.complete(HELLO, [find])
        (made,) = reply.message.calls
        await model.complete(HELLO.after(reply).add(ToolResult(made.id, "1")), [find])
    assert made.args == {name: number for number, name in enumerate(names)}
    assert server.requests[1]["messages"][1]["content"][0]["thinking"] == "Hm."
    assert list(find.parameters["properties"]) == names
