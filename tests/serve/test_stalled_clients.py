"""A client that stops sending or reading holds its socket, and little memory, for a stated time."""

import asyncio
import socket
from contextlib import aclosing, asynccontextmanager

import pytest

from clickpen import Machine, Runtime, emit, goto, keep, reply, state
from clickpen.serve import auth, protocol, sse
from tests.serve.served import Till, listening, ok, start

pytestmark = pytest.mark.real_time

GET = b"GET /runs HTTP/1.1\r\nHost: localhost\r\n\r\n"
POST = b"POST /runs HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


class Echo(Machine[None, None, None]):
    accepts = str

    def init(self, _):
        return goto(self.on)

    @state
    def on(self, event, _):
        return keep(reply(event.caller, 1), emit(event.message))


@pytest.fixture(autouse=True)
def short_deadlines(monkeypatch):
    monkeypatch.setattr(protocol, "HEAD_SECONDS", 0.3)
    monkeypatch.setattr(protocol, "WRITE_SECONDS", 0.3)
    monkeypatch.setattr(auth, "BODY_SECONDS", 0.3)


@asynccontextmanager
async def connected(client):
    raw = socket.socket()
    raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    raw.connect(("127.0.0.1", client.base_url.port))
    reader, writer = await asyncio.open_connection(sock=raw)
    try:
        async with asyncio.timeout(20):
            yield reader, writer
    finally:
        writer.close()


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (b"", b"headers"),
        (POST, b"headers"),
        (GET + POST, b"headers"),
        (POST + b"Content-Length: 10\r\n\r\n{", b"the body stalled after 1 bytes"),
    ],
)
async def test_a_request_that_stalls_gets_a_408_and_is_closed(file, sent, cause):
    async with listening(Till(), file) as client, connected(client) as (reader, writer):
        writer.write(sent)
        received = await reader.read()
    assert b"HTTP/1.1 408" in received and cause in received


async def test_a_body_that_trickles_is_given_up_but_a_slow_steady_one_is_not(file):
    async def response(piece):
        async with connected(client) as (reader, writer):
            writer.write(POST + b"Content-Length: %d\r\n\r\n{}" % (2 + 25 * len(piece)))
            answer = asyncio.ensure_future(reader.readline())
            for _ in range(25):
                if not answer.done():
                    writer.write(piece)
                    await asyncio.sleep(0.03)
            return await answer

    async with listening(Till(), file) as client:
        assert b" 408 " in await response(b" ")
        assert b" 201 " in await response(b" " * 1_000)


async def test_a_response_may_take_longer_than_any_deadline(file):
    async with listening(Till(), file) as client:
        await start(client)
        ok(await client.post("/runs/a/call?timeout=0.8", json={"type": "Later"}), 202)


async def test_a_client_that_does_not_read_is_disconnected(file, monkeypatch):
    lost, lose = asyncio.Event(), protocol.DeadlineProtocol.connection_lost
    async with listening(Echo(), file) as client:
        await start(client)
        for number in range(12):
            ok(await client.post("/runs/a/call", json={"message": str(number % 10) * 500_000}))
        async with connected(client) as (_, writer):

            def connection_lost(self, error):
                if self.client == writer.get_extra_info("sockname"):
                    lost.set()
                lose(self, error)

            monkeypatch.setattr(protocol.DeadlineProtocol, "connection_lost", connection_lost)
            writer.write(b"GET /runs/a/events HTTP/1.1\r\nHost: localhost\r\n\r\n")
            await lost.wait()


async def steps_within(batches, last, most_bytes):
    numbers = []
    async with aclosing(batches):
        async for batch in batches:
            assert sum(len(event.frame) for event in batch[:-1]) <= most_bytes
            numbers += [event.data["number"] for event in batch if event.kind == "step"]
            if last in numbers:
                return numbers


async def test_batches_buffer_and_readers_are_bounded_and_no_step_is_lost(file, monkeypatch):
    monkeypatch.setattr(sse, "BATCH_BYTES", 10_000)
    monkeypatch.setattr(sse, "BUFFER_BYTES", 50_000)
    async with Runtime(store=file, machines=[echo := Echo()]) as runtime:
        ref = await runtime.spawn(echo, id="a")
        streams = sse.EventStreams(runtime.store, runtime, {"Echo": echo})
        info = await runtime.store.run("a")
        behind, near, quick = (streams.events(info, 1) for _ in range(3))
        await anext(behind), await anext(quick)
        for number in range(60):  # Small steps make the pages large, and large steps follow.
            await ref.call("x" * (3_000 if number >= 30 else 1))
        assert await steps_within(quick, 61, 10_000) == [*range(2, 62)]
        (stream,) = streams._streams.values()
        assert sum(len(event.frame) for event in [*stream._buffer][:-1]) <= 50_000
        stalled = [streams.events(info, 0) for _ in range(sse.KEPT_READERS + 3)]
        for batches in stalled:
            await anext(batches)
        assert len(streams._catch_up.readers) == sse.KEPT_READERS
        for batches in (behind, near):
            assert await steps_within(batches, 61, 10_000) == [*range(2, 62)]
        for batches in stalled:
            assert (await steps_within(batches, 61, 10_000))[-2:] == [60, 61]
        assert not streams._catch_up.readers
