"""The explorer on real agents: whether each search closes, and its CPU time and memory."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.processes import measure, peak_mb
from benchmarks.timing import Figures, Timer
from clickpen import Guardrail, ReAct, tool
from clickpen.cli.loading import load_file
from clickpen.rules import Past, SendBack, rule
from clickpen.testing import Scenario, ScriptedModel, explore

SIZE = 20_000  # situations, at which a search is cut
TARGETS = {
    "clickpen": "support_desk.py:desk",
    "help-desk": "help_desk.py:desk",
    "airline": "airline.py:scenario",
    "ten-tools": "",
}
PEERS = DEFAULT_PEERS = tuple(TARGETS)[1:]  # The other agents stand in the place of peers.
EXAMPLES = Path(__file__).parents[1] / "examples"


def work(item: int) -> str:
    """Do some work."""
    raise AssertionError("the explorer has run a tool")


@rule("tool_9")
def not_after_the_first(past: Past) -> SendBack | None:
    return SendBack("It is too late for that.") if past.calls("tool_0") else None


def run(situations: int, peers: Sequence[str]) -> Iterator[Figures]:
    for name in ("clickpen", *peers):
        found = measure(f"{__name__}:search", situations, name)
        yield {"workload": "explore", "peer": name} | found


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    for name, found in figures.items():
        closes = "closes" if found["complete"] else "is CUT"
        shares = f"{found['cpu_s'] / 60:.0%} of 60 s and {found['rss_mb'] / 1000:.0%} of 1 GB"
        yield f"{TARGETS[name] or name} {closes}, in {shares}"


async def search(bound: int, name: str) -> Figures:
    if TARGETS[name]:
        file, _, attribute = TARGETS[name].partition(":")
        sys.path.insert(0, str(EXAMPLES))
        target = getattr(load_file(EXAMPLES / file), attribute)
    else:
        agent = ReAct(ScriptedModel(), tools=[tool(work, name=f"tool_{n}") for n in range(10)])
        rules = [not_after_the_first]
        target = Scenario(Guardrail(agent, rules=rules), rules=rules)
    with Timer() as timer:
        report = explore(target, max_states=bound)
    report.verify()
    return {
        "complete": report.cut is None,
        "situations": report.states,
        "steps": report.steps,
        "cpu_s": round(timer.cpu, 1),
        "rss_mb": peak_mb(),
    }
