"""The explorer on a conversation around ReAct: its steps a second, and its memory."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.processes import measure, peak_mb
from benchmarks.timing import Figures, Timer
from clickpen import Conversation, ReAct, tool
from clickpen.flows import CancelTurn
from clickpen.testing import ScriptedModel, explore

SIZE = 20_000  # situations, at which the search is cut
PEERS = DEFAULT_PEERS = ("a-quarter",)  # the same search, cut at a quarter as many


@tool(idempotent=True)
def lookup(order: int) -> str:
    """Find an order."""
    raise AssertionError("the explorer has run a tool")


@tool(approval=True)
def refund(order: int) -> str:
    """Pay an order back."""
    raise AssertionError("the explorer has run a tool")


def run(situations: int, peers: Sequence[str]) -> Iterator[Figures]:
    for name, bound in {"clickpen": situations, **dict.fromkeys(peers, situations // 4)}.items():
        yield {"workload": "explore", "peer": name} | measure(f"{__name__}:search", bound)


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    ours, fewer = figures["clickpen"], figures["a-quarter"]
    speed, memory = (ours[key] / fewer[key] for key in ("steps_per_s", "rss_mb"))
    yield f"four times the situations: {speed:.2f} times the speed, {memory:.2f} times the memory"


async def search(bound: int) -> Figures:
    chat = Conversation(ReAct(ScriptedModel(), tools=[lookup, refund]))
    with Timer() as timer:
        report = explore(chat, calls=["hello", CancelTurn()], max_states=bound, walks=0)
    if report.findings:
        raise AssertionError(str(report))
    return {
        "situations": report.states,
        "steps": report.steps,
        "steps_per_s": round(report.steps / timer.cpu),
        "rss_mb": peak_mb(),
    }
