"""What a guarded call costs after this many earlier calls, and after 100, in a real run.

Each message has the model call `refund`, whose rule asks for the number of its earlier calls and
for the latest of them. Every turn starts a new chain, so that only the record grows.
"""

import asyncio
import cProfile
import pstats
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.timing import Figures, Timer
from clickpen import (
    Call,
    Done,
    Event,
    Guardrail,
    Machine,
    Model,
    Next,
    ReAct,
    Runtime,
    delegate,
    goto,
    keep,
    reply,
    state,
)
from clickpen.llm import Assistant, Reply, ToolCall, Usage, User
from clickpen.rules import Past, SendBack, rule

SIZE, PEERS, DEFAULT_PEERS = 10_000, (), ()
FEW, TIMED, ROUNDS, BATCH = 100, 20, 15, 50

_RULE_FILES = ("core/record.py", "flows/enforcer.py", "flows/past.py", "flows/rule.py")


async def refund(n: int) -> str:
    return f"refunded {n}"


@rule(refund)
def in_order(n: int, past: Past) -> SendBack | None:
    calls = past.calls(refund)
    follows = len(calls) == n and (n == 0 or calls[-1].args["n"] == n - 1)
    return None if follows else SendBack("out of order")


class Caller(Model):
    """For the message "3 5", it calls `refund` with 3 and 4, and then repeats the last result."""

    async def request(self, chain: Any, *_: Any) -> Reply:
        if not isinstance(chain[-1], User):
            return Reply(Assistant(chain[-1].text), Usage(1))
        numbers = range(*map(int, chain[-1].text.split()))
        calls = tuple(ToolCall(f"c{n}", "refund", f'{{"n": {n}}}') for n in numbers)
        return Reply(Assistant("", calls), Usage(1))


class Desk(Machine[None, Any, None, Any]):
    accepts = str

    flow: Any

    def init(self, input: None) -> Next[Any]:
        return goto(self.serving, data=None)

    @state(runs=["flow"])
    def serving(self, event: Event, caller: Any) -> Next[Any]:
        match event:
            case Call(text, who):
                return keep(delegate(self.flow, text), data=who)
            case Done(outcome):
                return keep(reply(caller, outcome.output), data=None)
        return None


class Run:
    def __init__(self, ref: Any) -> None:
        self._ref, self.count = ref, 0

    async def refund(self, calls: int) -> None:
        first, self.count = self.count, self.count + calls
        answer = await self._ref.call(f"{first} {self.count}")
        assert answer == f"refunded {self.count - 1}", answer

    async def timed(self) -> float:
        """Return the CPU of a turn with one call, in microseconds."""
        with Timer() as timer:
            for _ in range(TIMED):
                await self.refund(1)
        return timer.cpu / TIMED * 1e6


async def started(runtime: Runtime, desk: Desk, calls: int) -> Run:
    run = Run(await runtime.spawn(desk))
    while run.count < calls:
        await run.refund(min(BATCH, calls - run.count))
    return run


async def measure(size: int, store: Path | None) -> Figures:
    """The three take turns. Each round has new short runs, so that they stay short."""
    agent = ReAct(Caller(), tools=[refund])
    plain, guarded = Desk(agent), Desk(Guardrail(agent, rules=[in_order]))
    times: dict[str, list[float]] = {"many": [], "few": [], "no_rules": []}
    machines = {"plain": plain, "guarded": guarded} if store else {}
    async with Runtime(store=store, machines=machines) as runtime:
        many = await started(runtime, guarded, size)
        for _ in range(ROUNDS):
            times["many"].append(await many.timed())
            times["few"].append(await (await started(runtime, guarded, FEW)).timed())
            times["no_rules"].append(await (await started(runtime, plain, FEW)).timed())
    where = "sqlite" if store else "memory"
    return {f"{where}_{key}_us": round(statistics.mean(each)) for key, each in times.items()}


async def calls_into_rules(guarded: bool) -> int:
    """Count the calls of functions that keep a record or apply a rule, in 20 turns."""
    agent = ReAct(Caller(), tools=[refund])
    async with Runtime() as runtime:
        run = await started(runtime, Desk(Guardrail(agent, rules=[in_order] if guarded else [])), 0)
        with cProfile.Profile() as profile:
            await run.timed()
    stats = pstats.Stats(profile).stats.items()  # type: ignore[attr-defined]
    return sum(row[0] for (file, *_), row in stats if Path(file).as_posix().endswith(_RULE_FILES))


def run(size: int, peers: Sequence[str]) -> list[Figures]:
    figures = {"workload": "rules", "peer": "clickpen"} | asyncio.run(measure(size, None))
    with tempfile.TemporaryDirectory(prefix="clickpen-") as folder:
        figures |= asyncio.run(measure(size, Path(folder, "runs.db")))
    for key, guarded in (("rule_calls", True), ("rule_calls_if_none", False)):
        figures[key] = asyncio.run(calls_into_rules(guarded))
    return [figures]


def ratios(figures: dict[str, Figures]) -> Iterator[str]:
    ours = figures["clickpen"]
    for where in ("memory", "sqlite"):
        ratio = ours[f"{where}_many_us"] / ours[f"{where}_few_us"]
        yield f"{where}: a turn of the long run takes {ratio:.2f} times the CPU of one after {FEW}"
