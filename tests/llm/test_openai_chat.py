"""Chat Completions, beyond the contract: what is sent, and how replies and failures are read."""

import json
import time
from email.utils import formatdate

import pytest

from clickpen.llm.chain import Chain
from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult, Usage
from clickpen.llm.names import load_model
from tests.fake_openai import USAGE, FakeOpenAI, Response, calls, chunk, error, stream
from tests.llm.providers import ADD, HELLO, KEY, failure_of

pytestmark = pytest.mark.real_time


def model_of(server, **options):
    return load_model("openai-chat:fake", base_url=server.url, **options)


async def test_text_is_streamed_and_usage_is_counted():
    pieces = []
    with FakeOpenAI("Hi there") as server:
        chain = Chain("Be brief.").user("Hello")
        reply = await model_of(server, temperature=0.5).complete(chain, on_text=pieces.append)
    assert pieces == ["Hi ", "there"]
    assert reply == Reply(Assistant("Hi there"), Usage(1, 10, 5, 4), "stop")
    assert server.requests == [
        {
            "model": "fake",
            "messages": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": "Hello"},
            ],
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": 0.5,
        }
    ]


async def test_a_call_and_its_result_make_a_round_trip():
    tool = ADD
    with FakeOpenAI(calls(("add", {"a": 1, "b": 2})), "3") as server:
        model = model_of(server)
        first = await model.complete(HELLO, [tool])
        (call,) = first.message.calls
        result = ToolResult(call.id, await tool.run(call.arguments))
        second = await model.complete(HELLO.add(first.message, result), [tool])
    assert second.message == Assistant("3")
    described = {"name": "add", "description": "Add two numbers.", "parameters": tool.parameters}
    assert server.requests[0]["tools"] == [{"type": "function", "function": described}]
    _, asked, answered = server.requests[1]["messages"]
    assert asked["tool_calls"][0]["function"] == {"name": "add", "arguments": '{"a": 1, "b": 2}'}
    assert answered == {"role": "tool", "tool_call_id": call.id, "content": "3"}


@pytest.mark.parametrize("arguments", ['{"a": ', "", "[1]", '{"a": NaN}'])
async def test_invalid_arguments_are_replayed_as_an_empty_object(arguments):
    call = ToolCall("1", "add", arguments)
    with FakeOpenAI("Sorry") as server:
        await model_of(server).complete(HELLO.add(Assistant("", (call,)), ToolResult("1", "bad")))
    assert server.requests[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == "{}"


async def test_none_removes_a_field_and_options_for_tools_go_only_with_tools():
    with FakeOpenAI("a", "b") as server:
        model = model_of(server, stream_options=None, parallel_tool_calls=False)
        await model.complete(HELLO)
        await model.complete(HELLO, [ADD])
    assert server.requests[0].keys() == {"model", "messages", "stream"}
    assert server.requests[1]["parallel_tool_calls"] is False


async def test_models_that_share_connections_share_no_key_or_cookie():
    welcome = stream(chunk("stop", content="ok"))
    welcome = Response(welcome.body, 200, welcome.content_type, {"Set-Cookie": "who=first"})
    with FakeOpenAI(welcome, "ok") as server:
        await model_of(server, api_key="first").complete(HELLO)
        await model_of(server, api_key="second").complete(HELLO)
    assert server.headers[1]["authorization"] == "Bearer second"
    assert "cookie" not in server.headers[1]


async def reply_to(response, chain=HELLO, **arguments):
    with FakeOpenAI(response) as server:
        model = load_model("openai-chat:fake", base_url=server.url, api_key=KEY)
        try:
            return await model.complete(chain, **arguments)
        finally:
            assert len(server.requests) == 1


def part(index=None, id=None, name=None, arguments=None):
    function = {"name": name, "arguments": arguments}
    return chunk(tool_calls=[{"index": index, "id": id, "function": function}])


F, G = ("f", '{"a": 1}'), ("g", '{"b": 2}')
WAYS_TO_SEND_CALLS = {
    "interleaved": (
        [
            part(0, "x", "f", '{"a"'),
            part(1, "y", "g", '{"b"'),
            part(0, arguments=": 1}"),
            part(1, arguments=": 2}"),
        ],
        [F, G],
    ),
    "no index": ([part(None, "x", *F), part(None, "y", *F)], [F, F]),
    "no index or id": ([part(None, "", *F), part(None, "", *F)], [F, F]),
    "no index, in pieces": ([part(None, "x", "f", '{"a"'), part(arguments=": 1}")], [F]),
    "one index for all": ([part(0, "x", *F), part(0, "y", *F)], [F, F]),
    "one index and no id": ([part(0, None, *F), part(0, None, *G)], [F, G]),
    "one id for all": ([part(0, "x", *F), part(1, "x", *G)], [F, G]),
    "name repeated": ([part(0, "x", "f", '{"a"'), part(0, "x", "f", ": 1}")], [F]),
    "name in pieces": ([part(0, "x", "f"), part(0, None, "g", "{}")], [("fg", "{}")]),
    "new id for each piece": ([part(0, "x", "f", '{"a"'), part(0, "y", None, ": 1}")], [F]),
    "arguments as an object": ([part(0, "x", "f", {"a": 1})], [F]),
    "no arguments": ([part(0, "x", "f", "")], [("f", "{}")]),
    "invalid arguments": ([part(0, "x", "f", "{a")], [("f", "{a")]),
    "legacy": ([chunk(function_call={"name": "f", "arguments": '{"a": 1}'})], [F]),
}


@pytest.mark.parametrize("way", WAYS_TO_SEND_CALLS)
@pytest.mark.parametrize("finish", ["tool_calls", "stop"])
async def test_calls_are_put_together_with_ids_of_their_own(way, finish):
    chunks, expected = WAYS_TO_SEND_CALLS[way]
    made = (await reply_to(stream(*chunks, chunk(finish)))).message.calls
    assert [(call.name, call.arguments) for call in made] == expected
    assert len({call.id for call in made} - {""}) == len(made)


async def test_an_id_is_kept_unless_the_chain_has_used_it():
    chain = HELLO.add(Assistant("", (ToolCall("x", "f"),)), ToolResult("x", ""))
    response = stream(part(0, "x", *F), part(1, "y", *G), chunk("tool_calls"))
    first, second = (await reply_to(response, chain)).message.calls
    assert first.id not in ("x", "y", "")
    assert second.id == "y"


async def test_a_call_that_was_cut_off_is_not_made_to_look_whole():
    reply = await reply_to(stream(part(0, "x", "f", ""), chunk("length")))
    assert (reply.finish, reply.message.calls) == ("length", (ToolCall("x", "f", ""),))


@pytest.mark.parametrize(
    ("chunks", "text"),
    [
        ([chunk(refusal="I can"), chunk(refusal="not."), chunk("stop")], "I cannot."),
        ([part(0, "x", *F), chunk("content_filter")], ""),
    ],
)
async def test_a_refusal_is_marked_and_calls_nothing(chunks, text):
    assert await reply_to(stream(*chunks)) == Reply(Assistant(text), finish="refusal")


@pytest.mark.parametrize(
    "response",
    [
        stream({"choices": []}, chunk(content="Hi 😀", tool_calls=[]), chunk("stop", content=None)),
        stream(chunk(content="Hi \ud83d"), chunk("stop", content="\ude00")),
        stream(chunk("stop", content=[{"type": "text", "text": "Hi 😀"}])),
        stream(chunk("stop", content="Hi 😀"), then="cut"),
        Response(stream(chunk("stop", content="Hi 😀")).body, content_type="text/plain"),
    ],
)
async def test_text_is_understood_however_it_comes(response):
    assert await reply_to(response) == Reply(Assistant("Hi 😀"), Usage(requests=1))


async def test_a_server_that_ignores_stream_is_understood():
    call = {"function": {"name": "f", "arguments": "{}"}, "id": "x"}
    message = {"content": "Twice", "tool_calls": [call, call]}
    body = {"choices": [{"message": message, "finish_reason": "tool_calls"}], "usage": USAGE}
    pieces = []
    reply = await reply_to(Response(json.dumps(body)), on_text=pieces.append)
    assert pieces == ["Twice"]
    assert [(call.name, call.arguments) for call in reply.message.calls] == [("f", "{}")] * 2
    assert reply.usage == Usage(1, 10, 5, 4)


@pytest.mark.parametrize(
    ("response", "said"),
    [
        *[(error(status), f"answered {status}") for status in (408, 409, 429, 500, 503, 529)],
        (error(400, x_should_retry="true"), "try again"),
        (Response("<html>\nBad gateway</html>", 502, "text/html"), "answered 502: try again"),
        (Response("{", 500, then="cut"), "cannot reach"),
        (stream(chunk(content="Hal")), "before it was complete"),
        (stream(chunk(content="Hal"), then="cut"), "cannot reach"),
        (stream(chunk(content="Hal"), chunk("error")), "gave up"),
        (stream(chunk("tool_calls", content="Let me see")), "announced tool calls and sent none"),
        (stream(chunk(content="Hal"), {"error": {"message": f"oops {KEY}"}}), "(oops ***)"),
    ],
)
async def test_a_failure_that_may_pass_is_marked(response, said):
    failure = await failure_of(reply_to(response))
    assert isinstance(failure, ModelUnavailable)
    assert said in str(failure)


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (error(400, f"bad\nfield for {KEY}"), "(bad field for ***): check the model's options"),
        (error(400, "x" * 295 + KEY), "check the model's options"),
        (error(400, code="context_length_exceeded"), "shorten the chain"),
        (error(401, f"Incorrect key: {KEY}"), "check the key in OPENAI_API_KEY"),
        (error(403), "may use this model"),
        (error(404), "check the model's name"),
        (error(429, code="insufficient_quota"), "billing"),
        (error(500, x_should_retry="false"), "answered 500"),
        (stream({"error": {"message": "no", "type": "invalid_request_error"}}), "(no)"),
        (stream({"error": {"message": "no", "code": 400}}), "answered 400"),
        (Response('{"error": {"message": "no", "code": 401}}'), "check the key"),
        (Response("<html>Welcome</html>", content_type="text/html"), "check the base URL"),
        (Response('{"status": "ok"}'), "other than a chat completion"),
        (Response("data: {oops\n\n", content_type="text/event-stream"), "not JSON"),
        (stream([1]), "in place of an object"),
        (stream(chunk("stop", content=7)), "as 'content'"),
        (stream(chunk("stop", content=[{"type": "image"}])), "content of type 'image'"),
        (stream(chunk(KEY, content="Hal")), "unknown finish reason"),
        (stream(part(0, "x", None, "{}"), chunk("tool_calls")), "without a name"),
    ],
)
async def test_a_failure_that_will_last_says_what_is_wrong(response, said):
    failure = await failure_of(reply_to(response))
    assert type(failure) is (ChainTooLong if "shorten" in said else ModelError)
    assert said in str(failure)
    assert "sk-" not in str(failure)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, None),
        ({"retry_after": "7"}, 7),
        ({"retry_after": "7", "retry_after_ms": "250"}, 0.25),
        ({"retry_after": formatdate(0, usegmt=True)}, 0),
        *[({"retry_after": nonsense}, None) for nonsense in ("soon", "-1", "nan", "inf")],
    ],
)
async def test_the_servers_delay_is_passed_on(headers, seconds):
    assert (await failure_of(reply_to(error(429, **headers)))).retry_after == seconds


async def test_a_delay_may_be_a_date():
    date = formatdate(time.time() + 86400, usegmt=True)
    failure = await failure_of(reply_to(error(429, retry_after=date)))
    assert failure.retry_after == pytest.approx(86400, rel=0.01)
