"""Two states take turns, and each adds 1 to a counter. Nothing is stored.

clickpen is driven as `transitions` is, by a loop outside that sends one event for each step. So
each step is a message through the asyncio runtime's mailbox, and a change of state. The graph
libraries drive themselves. clickpen could too, with internal events, but those skip the runtime.
"""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.processes import contender, in_turns, measure
from benchmarks.timing import Figures, compared, summary

SIZE = 5_000  # steps
PEERS = DEFAULT_PEERS = (
    *("langgraph", "langgraph-sync", "pydantic-graph", "burr", "burr-sync"),
    *("transitions", "transitions-sync"),
)


def run(steps: int, peers: Sequence[str]) -> Iterator[Figures]:
    steps += steps % 2  # so that only the second state needs to test for the end

    def once(name: str) -> Figures:
        function, python = contender("steps", name)
        return measure("benchmarks.steps.trial:timed", function, steps, python=python)

    for name, done in in_turns(peers, once).items():
        yield {"workload": "steps", "peer": name} | summary(done, "us", 1e6 / steps)


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    return compared(figures, "cpu_us", "CPU")
