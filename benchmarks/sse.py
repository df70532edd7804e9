"""Clients that follow runs over server-sent events. Each hangs up once, and resumes."""

import asyncio
import contextlib
import json
import os
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.processes import HERE, measure, peak_mb
from benchmarks.timing import Figures
from clickpen import Cast, Event, Machine, Next, emit, goto, keep, state

SIZE = 1_000  # clients
PEERS = DEFAULT_PEERS = ("bare",)  # FastAPI and uvicorn, with a list in memory for each run
RUNS = 10
STEPS = 100  # of each run
PAUSE = 0.1  # seconds between a run's steps


class Ticker(Machine[None, None, None]):
    accepts = list[float]

    def init(self, input: None) -> Next[None]:
        return goto(self.ticking)

    @state
    def ticking(self, event: Event, data: None) -> Next[None]:
        return keep(emit(event.message)) if isinstance(event, Cast) else None


def run(clients: int, peers: Sequence[str]) -> Iterator[Figures]:
    for name in ("clickpen", *peers):
        found = measure(f"{__name__}:follow", name, clients)
        yield {"workload": "sse", "peer": name, "clients": clients} | found


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    ours, bare = figures["clickpen"], figures["bare"]
    yield f"all {ours['events']:,} events came, once each and in order"
    for key, what in (("server_cpu_s", "CPU"), ("server_rss_mb", "memory")):
        yield f"the server takes {ours[key] / bare[key]:.2f} times the {what} of the bare one"


async def follow(name: str, clients: int) -> Figures:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # the server inherits it
    with _server(name) as (pid, port):
        for number in range(RUNS):
            await _post(port, "/runs", {"id": f"r{number}"})
        chance, before = random.Random(1), _cpu(pid)
        crowd = [_Client(port, n % RUNS, chance.randrange(1, STEPS)) for n in range(clients)]
        async with asyncio.timeout(120 + STEPS * PAUSE), asyncio.TaskGroup() as group:
            for each in crowd:
                group.create_task(each.listen())
            for each in crowd:
                await each.connected.wait()
            for number in range(RUNS):
                group.create_task(_drive(port, number))
        cpu, memory = _cpu(pid) - before, peak_mb(pid)
    check([each.heard for each in crowd], STEPS)
    delays = sorted(delay for each in crowd for delay in each.delays)
    return {
        "events": len(delays),
        "resumed": sum(each.connections - 1 for each in crowd),
        "delay_ms": round(statistics.median(delays) * 1000, 1),
        "delay_ms_p99": round(delays[len(delays) * 99 // 100] * 1000, 1),
        "server_cpu_s": round(cpu, 2),
        "server_rss_mb": memory,
    }


def check(heard: list[list[int]], steps: int) -> None:
    if wrong := sum(each != list(range(steps)) for each in heard):
        raise AssertionError(f"{wrong} of {len(heard)} clients did not hear each event in order")


class _Client:
    """A client on a bare socket, so that a thousand clients leave the CPU to the server."""

    def __init__(self, port: int, run: int, hang_up_at: int) -> None:
        self._port, self._run, self._hang_up_at, self._last = port, run, hang_up_at, "0"
        self.heard: list[int] = []
        self.delays: list[float] = []
        self.connections, self.connected = 0, asyncio.Event()

    async def listen(self) -> None:
        await self._until(self._hang_up_at - 1)
        await asyncio.sleep(3 * PAUSE)  # Miss a few steps, to have some to catch up on.
        await self._until(STEPS - 1)

    async def _until(self, tick: int) -> None:
        path, resume = f"/runs/r{self._run}/events", f"Last-Event-ID: {self._last}\r\n"
        async with _request(self._port, f"GET {path}", resume) as lines:
            self.connections += 1
            self.connected.set()
            async for line in lines:
                if line.startswith(b"id: "):
                    self._last = line[4:].strip().decode()
                elif line.startswith(b'data: {"number"'):
                    for update in json.loads(line[6:])["updates"]:
                        if update["kind"] == "emitted":
                            self.heard.append(int(update["value"][0]))
                            self.delays.append(time.time() - update["value"][1])
                    if self.heard and self.heard[-1] >= tick:
                        return


async def _drive(port: int, run: int) -> None:
    for tick in range(STEPS):
        await _post(port, f"/runs/r{run}/cast", {"message": [tick, time.time()]})
        await asyncio.sleep(PAUSE)


async def _post(port: int, path: str, value: object) -> None:
    body = json.dumps(value)
    headers = f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    async with _request(port, f"POST {path}", headers, body):
        pass


@contextlib.asynccontextmanager
async def _request(
    port: int, line: str, headers: str, body: str = ""
) -> AsyncIterator[asyncio.StreamReader]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        writer.write(f"{line} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n{body}".encode())
        if not (status := await reader.readline()).startswith(b"HTTP/1.1 2"):
            raise AssertionError(f"{line} was answered with {status!r}")
        yield reader


@contextlib.contextmanager
def _server(name: str) -> Iterator[tuple[int, int]]:
    """Start a server, and yield its process id and port."""
    with tempfile.TemporaryDirectory() as folder:
        ours = ["clickpen", "serve", f"{__file__}:Ticker", "--store", f"{folder}/runs.db"]
        bare = ["uvicorn", "benchmarks.peers.sse:app", "--no-access-log"]
        command = [sys.executable, "-m", *(ours if name == "clickpen" else bare), "--port", "0"]
        with subprocess.Popen(command, cwd=HERE.parent, stderr=subprocess.PIPE) as server:
            try:
                said = (re.search(rb"http://[\d.]+:(\d+)", line) for line in server.stderr or ())
                yield server.pid, next(int(found[1]) for found in said if found)
            finally:
                server.kill()


def _cpu(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
