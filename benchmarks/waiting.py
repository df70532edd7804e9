"""Runs that wait for far timers: what they add to a worker's memory, and to its start."""

import asyncio
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta

from benchmarks.processes import measure, peak_mb
from benchmarks.timing import Figures, Timer
from clickpen import Call, Event, Machine, Next, Runtime, goto, keep, reply, state, state_timeout

SIZE = 100_000  # runs
PEERS = DEFAULT_PEERS = ("one-run",)  # the same worker, on a store that has a single run
STARTS = 5
IDLE = 2  # seconds


class Waiter(Machine[str, str, None]):
    accepts = str

    def init(self, input: str) -> Next[str]:
        return goto(self.waiting, state_timeout(timedelta(days=30)), data=input)

    @state
    def waiting(self, event: Event, note: str) -> Next[str]:
        return keep(reply(event.caller, note)) if isinstance(event, Call) else self.stop(None)


def run(runs: int, peers: Sequence[str]) -> Iterator[Figures]:
    for name, count in {"clickpen": runs, **dict.fromkeys(peers, 1)}.items():
        with tempfile.TemporaryDirectory() as folder:
            path = f"{folder}/runs.db"
            filled = measure(f"{__name__}:fill", path, count)
            starts = [measure(f"{__name__}:start", path, count) for _ in range(STARTS)]
        medians = {key: statistics.median(each[key] for each in starts) for key in starts[0]}
        yield {"workload": "waiting", "peer": name, "waiting": count} | medians | filled


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    many, one = figures["clickpen"], figures["one-run"]
    for key, what in (("rss_mb", "a new worker"), ("fill_rss_mb", "the worker that started them")):
        yield f"{many['waiting']:,} runs add {many[key] - one[key]:.1f} MB to {what}"
    yield f"its start takes {many['start_ms'] / one['start_ms']:.2f} times as long as with one"


async def fill(path: str, count: int) -> Figures:
    """Start the runs, from a hundred clients at once."""
    machine, numbers = Waiter(), iter(range(count))

    async def client() -> None:
        for number in numbers:
            await runtime.spawn(machine, _note(number), id=f"run-{number}")

    with Timer() as timer:
        async with Runtime(store=path, machines=[machine]) as runtime:
            await asyncio.gather(*(client() for _ in range(100)))
    return {"fill_s": round(timer.wall, 2), "fill_rss_mb": peak_mb()}


async def start(path: str, count: int) -> Figures:
    """A worker has started when it has woken a run, and that has answered."""
    began = time.perf_counter()
    async with Runtime(store=path, machines=[Waiter()]) as runtime:
        note = await (await runtime.get(f"run-{count // 2}")).call("Are you there?")
        started = time.perf_counter() - began
        with Timer() as idle:
            await asyncio.sleep(IDLE)
        peak, found = peak_mb(), await runtime.store.runs(status="idle", offset=count - 1)
    if note != _note(count // 2) or len(found) != 1:
        raise AssertionError(f"the store does not have {count:,} runs that wait")
    return {
        "start_ms": round(started * 1000, 1),
        "rss_mb": peak,
        "idle_cpu_percent": round(idle.cpu / idle.wall * 100, 2),
    }


def _note(number: int) -> str:
    return f"{number:08d}" * 128
