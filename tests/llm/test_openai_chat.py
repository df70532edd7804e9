"""What is sent to Chat Completions, beyond the contract."""

import pytest

from clickpen.llm.chain import Chain
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult, Usage
from clickpen.llm.names import load_model
from tests.fake_openai import FakeOpenAI, Response, calls, chunk, stream
from tests.llm.providers import ADD, HELLO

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
