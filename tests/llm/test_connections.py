"""What a slow or crowded server does to requests, over real sockets."""

import asyncio
from contextlib import asynccontextmanager, suppress

import anthropic
import openai
import pytest

from clickpen import load_model
from clickpen.llm import ModelError, ModelUnavailable
from clickpen.llm.local import server as local_server
from clickpen.llm.providers import connections
from tests.llm.providers import CHAT, CLAUDE, HELLO, KEY, RESPONSES, failure_of

pytestmark = pytest.mark.real_time

HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n"
WORD = b'data: {"choices":[{"index":0,"delta":{"content":"a"}}]}\n\n'
END = b'data: {"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}\n\n'


@asynccontextmanager
async def serving(respond):
    handlers = []

    async def handle(reader, writer):
        handlers.append(asyncio.current_task())
        with suppress(OSError, EOFError, asyncio.CancelledError):
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            await respond(writer)
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0, backlog=512) as server:
        try:
            yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        finally:
            for handler in handlers:
                handler.cancel()
            await asyncio.gather(*handlers)


async def dripped(provider, pieces, then):
    """The reply of a server that sends a piece every 20 ms, to a client that waits 300 ms."""

    async def respond(writer):
        writer.write(HEAD + b"\r\n")
        for piece in [*pieces, *[then] * 500]:
            writer.write(piece)
            await writer.drain()
            await asyncio.sleep(0.02)
        writer.write(b"data: the client should have left by now\n\n")

    connect = anthropic.AsyncAnthropic if provider is CLAUDE else openai.AsyncOpenAI
    async with serving(respond) as url, connect(base_url=url, api_key=KEY, timeout=0.3) as client:
        return await load_model(provider.name, client=client).complete(HELLO)


@pytest.mark.parametrize(
    ("provider", "keep_alive"),
    [
        (CHAT, b": keep-alive\n\n"),
        (CHAT, b'data: {"choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}\n\n'),
        (RESPONSES, b'event: keepalive\ndata: {"type":"keepalive"}\n\n'),
        (CLAUDE, b'event: ping\ndata: {"type":"ping"}\n\n'),
    ],
)
async def test_a_stream_of_nothing_but_keep_alives_times_out(provider, keep_alive):
    failure = await failure_of(dripped(provider, [], keep_alive))
    assert isinstance(failure, ModelUnavailable) and "only keep-alives, for 0.3 s" in str(failure)


async def test_a_reply_may_take_longer_than_the_timeout_and_is_kept_if_only_its_end_stalls():
    reply = await dripped(CHAT, [*[WORD] * 25, END], b": keep-alive\n\n")
    assert reply.message.text == "a" * 25


async def test_no_pool_grows_with_the_requests_at_once_and_spare_pools_close():
    arrived, pools = asyncio.Barrier(151), await connections.pools(openai, False)

    async def respond(writer):
        await arrived.wait()
        writer.write(HEAD + b"\r\n" + WORD + END)

    async with serving(respond) as url:
        model = load_model(CHAT.name, base_url=url)
        replies = asyncio.gather(*(model.complete(HELLO) for _ in range(150)))
        await asyncio.wait_for(arrived.wait(), 30)
        in_use = list(pools._pools)
        assert [pool.requests for pool in in_use] == [20] * 7 + [10]
        await replies
    assert [pool.http.is_closed for pool in in_use] == [False] * 5 + [True] * 3


def test_an_embedded_server_that_never_loads_is_given_up(tmp_path, monkeypatch):
    (worker := tmp_path / "worker.py").write_text("import time; time.sleep(600)")
    monkeypatch.setattr(local_server, "_WORKER", worker)
    monkeypatch.setattr(local_server, "LOAD_SECONDS", 0.05)
    with pytest.raises(ModelError, match=r"did not load model\.gguf in 0\.05 s"):
        local_server.LlamaServer("model.gguf", 256, 1)
