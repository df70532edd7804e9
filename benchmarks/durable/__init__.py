"""Append a 1 KB message at each step, with a synced SQLite commit after every step."""

import sys
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.processes import measure, peers_python
from benchmarks.timing import Figures

SIZE = 1_000  # steps
FLOOR = "sqlite-full"
PEERS = ("langgraph-delta", FLOOR, "langgraph", "burr")
DEFAULT_PEERS = PEERS[:2]  # the others are slower, and write half a gigabyte in 1,000 steps


def run(steps: int, peers: Sequence[str]) -> Iterator[Figures]:
    trial = "benchmarks.durable.trial:figures"
    yield measure(trial, "clickpen", "benchmarks.durable.ours:append", steps)
    for peer in peers:
        python = sys.executable if peer == FLOOR else peers_python()
        function = f"benchmarks.peers.durable:{peer.replace('-', '_')}"
        yield measure(trial, peer, function, steps, python=python)


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    ours = figures["clickpen"]
    for name, peer in figures.items():
        if peer is not ours:
            speed, size = (ours[key] / peer[key] for key in ("steps_per_s", "bytes"))
            yield f"{speed:.2f} times the steps a second of {name}, in {size:.2f} times the bytes"
