"""One-tool runs, from one process, on a PostgreSQL that is 5 ms away."""

import shutil
import statistics
import uuid
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.processes import contender, measure
from benchmarks.timing import Figures

SIZE = 500  # runs
PEERS = DEFAULT_PEERS = ("langgraph", "dbos")
DELAY = 0.005  # seconds that each round trip gains
ROUNDS = 3


def run(runs: int, peers: Sequence[str]) -> Iterator[Figures]:
    """The contenders take turns, each time with a new database."""
    from benchmarks.proxy import delayed
    from tests.stores import new_server, sql  # The peers' environment lacks what this imports.

    done: dict[str, list[Figures]] = {name: [] for name in ("clickpen", *peers)}
    server = new_server()
    try:
        for name in list(done) * ROUNDS:
            function, python = contender("remote", name)
            url, database = f"postgresql://postgres@/{{}}?host={server.folder}", uuid.uuid4().hex
            sql(url.format("postgres"), f"CREATE DATABASE d{database}")
            with delayed(url.format(f"d{database}"), DELAY) as proxy:
                timed = "benchmarks.remote.trial:timed"
                figures = measure(timed, function, proxy.url, runs, python=python)
            done[name].append(figures | {"connections": proxy.connections})
    finally:
        server.stop()
        shutil.rmtree(server.folder)
    for name, trials in done.items():
        medians = {key: statistics.median(each[key] for each in trials) for key in trials[0]}
        yield {"workload": "remote", "peer": name, "runs": runs} | medians


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    ours = figures["clickpen"]
    for name, peer in figures.items():
        if peer is not ours:
            speed, wait = (ours[key] / peer[key] for key in ("runs_per_s", "alone_ms"))
            yield f"{speed:.2f} times the runs a second of {name}, and {wait:.2f} of its time alone"
