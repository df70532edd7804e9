"""Append a 1 KB message at each step, with a synced SQLite commit after every step."""

import statistics
from collections.abc import Iterator, Mapping, Sequence

from benchmarks.processes import contender, measure
from benchmarks.timing import Figures, summary

SIZE = 1_000  # steps
RUNS = 5
BUDGET = 30  # seconds, after which a contender begins no further run
FLOOR = "sqlite-full"
PEERS = ("langgraph-delta", FLOOR, "langgraph", "burr")
DEFAULT_PEERS = PEERS[:2]  # the others are slower, and write half a gigabyte in 1,000 steps


def run(steps: int, peers: Sequence[str]) -> Iterator[Figures]:
    """The contenders take turns, so that a change in the machine's load falls on all alike."""
    runs: dict[str, list[Figures]] = {name: [] for name in ("clickpen", *peers)}
    for _ in range(RUNS):
        for name, done in runs.items():
            if sum(each["wall"] for each in done) < BUDGET:
                done.append(_once(name, steps))
    for name, done in runs.items():
        journal_mode, synchronous = done[-1]["pragmas"]
        yield {
            "workload": "durable",
            "peer": name,
            "steps": steps,
            "steps_per_s": round(steps / statistics.median(each["wall"] for each in done)),
            "bytes": done[-1]["bytes"],
            "journal_mode": journal_mode,
            "synchronous": ["OFF", "NORMAL", "FULL", "EXTRA"][synchronous],
            **summary(done, "us", 1e6 / steps),
        }


def _once(name: str, steps: int) -> Figures:
    function, python = contender("durable", name, [FLOOR])
    return measure("benchmarks.durable.trial:timed", function, steps, python=python)


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    ours = figures["clickpen"]
    for name, peer in figures.items():
        if peer is not ours:
            speed, size = (ours[key] / peer[key] for key in ("steps_per_s", "bytes"))
            yield f"{speed:.2f} times the steps a second of {name}, in {size:.2f} times the bytes"
