"""Many agents ask a healthy provider at once, with default settings. Only the client's CPU counts.

The provider is a mock in another process, on loopback, and answers at once.
"""

import asyncio
import multiprocessing
import socket
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress

from benchmarks.timing import Figures, Timer
from clickpen import ReAct, Runtime, load_model

SIZE = 10_000  # agents
PEERS = DEFAULT_PEERS = ()

_BODY = b'data: {"choices":[{"index":0,"delta":{"content":"hi"},"finish_reason":"stop"}]}\n\n'
_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: %d\r\n\r\n"


def run(agents: int, peers: Sequence[str]) -> Iterator[Figures]:
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        (server := multiprocessing.Process(target=_provide, args=[listener])).start()
        try:
            yield asyncio.run(_timed(f"http://127.0.0.1:{listener.getsockname()[1]}/v1", agents))
        finally:
            server.kill()
            server.join()


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    ours = figures["clickpen"]
    yield f"A request takes {ours['cpu_ms'] / ours['cpu_ms_at_100']:.2f} times its CPU at 100."


async def _timed(url: str, agents: int) -> Figures:
    agent = ReAct(load_model("openai-chat:mock", base_url=url, api_key="unused"))
    async with Runtime() as runtime:

        async def ask() -> bool:
            return bool((await (await runtime.spawn(agent, "hi")).result()).output == "hi")

        await ask()
        with Timer() as few:
            for _ in range(5):
                await asyncio.gather(*(ask() for _ in range(100)))
        with Timer() as many:
            answered = sum(await asyncio.gather(*(ask() for _ in range(agents))))
    return {
        "workload": "backlog",
        "peer": "clickpen",
        "answered": answered,
        "cpu_ms_at_100": round(few.cpu / 500 * 1e3, 2),
        "cpu_ms": round(many.cpu / agents * 1e3, 2),
    }


def _provide(listener: socket.socket) -> None:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
                writer.write(_HEAD % len(_BODY) + _BODY)

    async def serve() -> None:
        await (await asyncio.start_server(answer, sock=listener, backlog=4096)).serve_forever()

    asyncio.run(serve())
