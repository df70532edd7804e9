"""What is sent, and how connections live and end."""

import asyncio
import gc

import pytest

from clickpen.llm.chain import Chain, UnsendableChain
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import Assistant, Reply, ToolCall, ToolResult, Usage
from clickpen.llm.names import load_model
from clickpen.llm.tools import Tool
from tests.fake_openai import FakeOpenAI, Response, calls, chunk, stream

pytestmark = pytest.mark.real_time

HELLO = Chain().user("Hello")


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)


def model_of(server, **options):
    return load_model("openai-chat:fake", base_url=server.url, **options)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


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
    tool = Tool(add)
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


async def test_an_unsendable_chain_is_not_sent():
    with FakeOpenAI() as server, pytest.raises(UnsendableChain):
        await model_of(server).complete(HELLO.add(Assistant("", (ToolCall("1", "add"),))))
    assert server.requests == []


async def test_none_removes_a_field_and_options_for_tools_go_only_with_tools():
    with FakeOpenAI("a", "b") as server:
        model = model_of(server, stream_options=None, parallel_tool_calls=False)
        await model.complete(HELLO)
        await model.complete(HELLO, [Tool(add)])
    assert server.requests[0].keys() == {"model", "messages", "stream"}
    assert server.requests[1]["parallel_tool_calls"] is False


async def test_text_that_is_not_valid_unicode_is_still_sent():
    with FakeOpenAI("ok") as server:
        await model_of(server).complete(Chain().user("caf\udce9 é"))
    assert server.requests[0]["messages"][0]["content"] == "caf? é"


async def test_a_server_of_ones_own_needs_no_key():
    with FakeOpenAI("ok") as server:
        await model_of(server).complete(HELLO)
    assert "authorization" not in server.headers[0]


async def test_the_hosted_service_needs_a_key():
    with pytest.raises(ModelError, match="set OPENAI_API_KEY"):
        await load_model("openai-chat:m").complete(HELLO)


async def test_key_and_url_are_read_from_the_environment_at_use(monkeypatch):
    model = load_model("openai-chat:m")
    with FakeOpenAI("ok", key="sk-from-a-file") as server:
        monkeypatch.setenv("OPENAI_API_KEY", "sk-from-a-file\n")
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        assert (await model.complete(HELLO)).message.text == "ok"


async def test_models_that_share_connections_share_no_key_or_cookie():
    welcome = stream(chunk("stop", content="ok"))
    welcome = Response(welcome.body, 200, welcome.content_type, {"Set-Cookie": "who=first"})
    with FakeOpenAI(welcome, "ok") as server:
        await model_of(server, api_key="first").complete(HELLO)
        await model_of(server, api_key="second").complete(HELLO)
    assert server.headers[1]["authorization"] == "Bearer second"
    assert "cookie" not in server.headers[1]


def test_a_model_keeps_one_connection_for_each_event_loop_and_closes_it():
    async def twice():
        return [(await model.complete(HELLO)).message.text for _ in range(2)]

    with FakeOpenAI("a", "b", "c", "d") as server:
        model = model_of(server)
        assert asyncio.run(twice()) == ["a", "b"]
        assert server.disconnected()
        assert asyncio.run(twice()) == ["c", "d"]
        assert server.disconnected()
        assert server.connections == 2
    gc.collect()  # an unclosed socket would warn here


async def test_requests_run_side_by_side():
    with FakeOpenAI(*map(str, range(20))) as server:
        model = model_of(server)
        replies = await asyncio.gather(*(model.complete(HELLO) for _ in range(20)))
    assert sorted(int(reply.message.text) for reply in replies) == list(range(20))


async def test_cancelling_closes_the_connection_and_leaves_no_task():
    started = asyncio.Event()
    with FakeOpenAI(stream(chunk(content="Once"), then="hang"), "again") as server:
        model = model_of(server)
        task = asyncio.create_task(model.complete(HELLO, on_text=lambda _: started.set()))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert await asyncio.to_thread(server.disconnected)
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert (await model.complete(HELLO)).message.text == "again"


async def test_an_error_in_on_text_is_the_callers_own_and_ends_the_request():
    def closed(text):
        raise BrokenPipeError

    with FakeOpenAI(stream(chunk(content="Once"), then="hang")) as server:
        with pytest.raises(BrokenPipeError):
            await model_of(server).complete(HELLO, on_text=closed)
        assert await asyncio.to_thread(server.disconnected)
