"""Many runs of `react`'s agent, started together. Each has 3 turns, and a reply takes 100 ms."""

import pkgutil
from collections.abc import Iterator, Mapping, Sequence

from benchmarks import react
from benchmarks.processes import contender, measure, mib
from benchmarks.react.trial import checked
from benchmarks.timing import Figures, Timer, compared

SIZE = 1_000  # agents
PEERS = DEFAULT_PEERS = react.PEERS
TURNS = 3
DELAY = 0.1  # seconds


def run(agents: int, peers: Sequence[str]) -> Iterator[Figures]:
    for name in ("clickpen", *peers):
        function, python = contender("react", name)
        found = measure(f"{__name__}:timed", function, agents, python=python)
        yield {"workload": "crowd", "peer": name, "agents": agents} | found


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    yield from compared(figures, "cpu_s", "CPU")
    yield from compared(figures, "peak_above_baseline_mib", "memory")


async def timed(function: str, agents: int) -> Figures:
    agent = pkgutil.resolve_name(function)(TURNS, DELAY)
    await checked(agent, TURNS)  # so that lazy imports count towards the baseline
    baseline = mib("VmRSS")
    with Timer() as timer:
        await checked(agent, TURNS, agents)
    return {
        "cpu_s": round(timer.cpu, 3),
        "wall_s": round(timer.wall, 3),
        "baseline_mib": round(baseline, 1),
        "peak_above_baseline_mib": round(mib("VmHWM") - baseline, 1),
    }
