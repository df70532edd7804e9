"""A proxy that puts a network's delay between a client and a PostgreSQL on this machine."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlencode, urlsplit


@dataclass
class Proxy:
    delay: float  # seconds that each round trip gains. Packets in flight do not delay each other.
    url: str = ""
    round_trips: int = 0  # the times that a client has sent after the server had
    connections: int = 0
    silent_up_to: int = 0  # this many of the first connections stay open, and deliver nothing


@contextlib.contextmanager
def delayed(store: str, delay: float) -> Iterator[Proxy]:
    """`store` is a URL whose `host` parameter is the folder of the server's socket."""
    proxy, parts = Proxy(delay), urlsplit(store)
    options = dict(parse_qsl(parts.query))
    path = f"{options.pop('host')}/.s.PGSQL.5432"
    started: Future[tuple[int, asyncio.Future[None]]] = Future()

    async def connect(client: asyncio.StreamReader, back: asyncio.StreamWriter) -> None:
        proxy.connections += 1
        number, answered, loop = proxy.connections, True, asyncio.get_running_loop()
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def read_requests() -> None:
            nonlocal answered
            with contextlib.suppress(OSError):
                while data := await client.read(1 << 16):
                    proxy.round_trips, answered = proxy.round_trips + answered, False
                    in_flight.put_nowait((loop.time() + proxy.delay, data))
            in_flight.put_nowait((0, b""))

        async def deliver_requests() -> None:
            while (packet := await in_flight.get())[1]:
                await asyncio.sleep(packet[0] - loop.time())
                if number > proxy.silent_up_to and not forth.is_closing():
                    forth.write(packet[1])
            forth.close()

        async def deliver_answers() -> None:
            nonlocal answered
            with contextlib.suppress(OSError):
                while data := await server.read(1 << 16):
                    answered = True
                    if number > proxy.silent_up_to and not back.is_closing():
                        back.write(data)
            if number > proxy.silent_up_to:
                back.close()

        server, forth = await asyncio.open_unix_connection(path)
        stopped = contextlib.suppress(asyncio.CancelledError)
        with contextlib.closing(back), contextlib.closing(forth), stopped:
            await asyncio.gather(read_requests(), deliver_requests(), deliver_answers())

    async def serve() -> None:
        with contextlib.closing(await asyncio.start_server(connect, "127.0.0.1", 0)) as server:
            stop = asyncio.get_running_loop().create_future()
            started.set_result((server.sockets[0].getsockname()[1], stop))
            await stop

    (thread := threading.Thread(target=asyncio.run, args=[serve()], daemon=True)).start()
    port, stop = started.result()
    netloc = f"{parts.username}@127.0.0.1:{port}"
    proxy.url = parts._replace(netloc=netloc, query=urlencode(options)).geturl()
    try:
        yield proxy
    finally:
        stop.get_loop().call_soon_threadsafe(stop.set_result, None)
        thread.join()
