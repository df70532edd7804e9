"""`react` through each contender's Chat Completions client. Only the client's CPU counts.

The server is a mock in another process, on loopback, with keep-alive and no TLS. clickpen always
streams, so it reads six chunks for a turn, where the others read one whole reply.
"""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.processes import contender, in_turns, measure
from benchmarks.react_http.server import serving
from benchmarks.timing import Figures, compared, summary

SIZE = 100  # turns
FLOORS = ("sdk-create", "sdk-post", "sdk-post-dict")
PEERS = DEFAULT_PEERS = ("langchain", "pydantic-ai", "openai-agents", *FLOORS)


def run(turns: int, peers: Sequence[str]) -> Iterator[Figures]:
    def once(name: str) -> Figures:
        function, python = contender("react_http", name, FLOORS)
        return measure("benchmarks.react_http.trial:timed", function, url, turns, python=python)

    with serving(turns) as url:
        runs = in_turns(peers, once)
    for name, done in runs.items():
        yield {"workload": "react_http", "peer": name, "turns": turns} | summary(done, "ms", 1e3)


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    return compared(figures, "cpu_ms", "CPU")
