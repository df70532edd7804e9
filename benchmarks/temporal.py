"""A conversation on Temporal, beside a plain workflow that runs the same activities.

Each turn is a message, a model call that asks for a tool, the tool, and a model call that answers.
The plain workflow gives each activity only the latest text, so it is a floor: a real one would
have to send the chain.
"""

import statistics
import uuid
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.processes import measure
from benchmarks.timing import Figures, Timer
from clickpen import Conversation, ReAct, tool
from clickpen.temporal import TemporalRuntime
from clickpen.testing import ScriptedModel, calls
from tests.clusters import running
from tests.temporal.histories import histories

SIZE = 100  # turns
PEERS = DEFAULT_PEERS = ("plain",)
RUNS = 3
STEPS = 4  # in a turn


def run(turns: int, peers: Sequence[str]) -> Iterator[Figures]:
    runs: dict[str, list[Figures]] = {name: [] for name in ("clickpen", *peers)}
    with running() as cluster:
        for _ in range(RUNS):
            for name, done in runs.items():
                done.append(measure(f"{__name__}:{name}", cluster.address, turns))
    for name, done in runs.items():
        medians = {key: statistics.median(each[key] for each in done) for key in done[0]}
        yield {"workload": "temporal", "peer": name, "turns": turns} | medians


def ratios(figures: Mapping[str, Figures]) -> Iterator[str]:
    ours, floor = figures["clickpen"], figures["plain"]
    time, size = (ours[key] / floor[key] for key in ("turn_ms", "bytes_per_turn"))
    yield f"{time:.2f} times the plain workflow's time, and {size:.2f} times its history"


def text(kind: str, turn: int, length: int) -> str:
    return f"{kind} {turn:08} ".ljust(length, "x")


@tool(idempotent=True)
async def look_up(turn: int) -> str:
    """Find something."""
    return text("found", turn, 500)


async def clickpen(address: str, turns: int) -> Figures:
    lines = [(calls(("look_up", {"turn": n})), text("answer", n, 500)) for n in range(turns + 1)]
    model = ScriptedModel(*(line for pair in lines for line in pair))
    chat, client, id = (
        Conversation(ReAct(model, tools=[look_up]), summarize_at=None),
        await Client.connect(address),
        _id(),
    )
    async with TemporalRuntime(client, machines=[chat], task_queue=id) as runtime:
        figures = await _talk((await runtime.spawn(chat, id=id)).call, turns, client, id)
    if model.chains[-1][-1].text != text("found", turns, 500):
        raise AssertionError("the model was not given the tool's result")
    return figures


@activity.defn
async def work(kind: str, turn: int, length: int, latest: str) -> str:
    return text(kind, turn, length)


@workflow.defn
class Plain:
    def __init__(self) -> None:
        self.chain: list[str] = []

    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: False)

    @workflow.update
    async def say(self, message: str) -> str:
        turn = len(self.chain) // STEPS
        self.chain.append(message)
        for kind, length in (("call", 30), ("found", 500), ("answer", 500)):
            arguments, limit = [kind, turn, length, self.chain[-1]], timedelta(minutes=1)
            said = await workflow.execute_activity(
                work, args=arguments, start_to_close_timeout=limit
            )
            self.chain.append(said)
        return self.chain[-1]


async def plain(address: str, turns: int) -> Figures:
    client, id, runner = await Client.connect(address), _id(), UnsandboxedWorkflowRunner()
    async with Worker(
        client, task_queue=id, workflows=[Plain], activities=[work], workflow_runner=runner
    ):
        handle = await client.start_workflow(Plain.run, id=id, task_queue=id)
        return await _talk(lambda said: handle.execute_update(Plain.say, said), turns, client, id)


async def _talk(
    say: Callable[[str], Awaitable[str]], turns: int, client: Client, id: str
) -> Figures:
    async def turn(number: int) -> None:
        if await say(text("question", number, 200)) != text("answer", number, 500):
            raise AssertionError(f"turn {number} has the wrong answer")

    await turn(0)  # to warm up
    with Timer() as timer:
        for number in range(1, turns + 1):
            await turn(number)
    events = [event for each in await histories(client, id) for event in each.events]
    return {
        "steps_per_s": round(STEPS * turns / timer.wall, 1),
        "turn_ms": round(timer.wall / turns * 1000, 1),
        "cpu_ms_per_turn": round(timer.cpu / turns * 1000, 1),
        "events_per_turn": round(len(events) / (turns + 1), 1),
        "bytes_per_turn": sum(event.ByteSize() for event in events) // (turns + 1),
    }


def _id() -> str:
    return uuid.uuid4().hex
