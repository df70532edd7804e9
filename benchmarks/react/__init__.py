"""A scripted model in the same process asks for 3 tool calls at each turn, and then answers."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.processes import contender, in_turns, measure
from benchmarks.timing import Figures, compared, summary

SIZE = 100  # turns
PEERS = DEFAULT_PEERS = ("langchain", "pydantic-ai", "openai-agents")


def run(turns: int, peers: Sequence[str]) -> Iterator[Figures]:
    def once(name: str) -> Figures:
        function, python = contender("react", name)
        return measure("benchmarks.react.trial:timed", function, turns, python=python)

    for name, done in in_turns(peers, once).items():
        yield {"workload": "react", "peer": name, "turns": turns} | summary(done, "ms", 1e3)


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    return compared(figures, "cpu_ms", "CPU")
