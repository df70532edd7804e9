"""The application whose workers are killed: conversations with an agent, its tools and its flows.

A message is its own plan. `m1: look charge, refund` has the model call `look` and `charge` side by
side, then `refund`, and then answer with all their results. Each call has a tag of its own, and
each execution a receipt of its own, so a result shows which execution it came from.
"""

import asyncio
import json
import os
import time
import zlib
from pathlib import Path

from clickpen import (
    Conversation,
    IdempotencyKey,
    Machine,
    Model,
    ReAct,
    Timeout,
    goto,
    keep,
    state,
    state_timeout,
    tool,
)
from clickpen.flows import FlowTool
from clickpen.llm import Assistant, ModelUnavailable, Reply, ToolCall, ToolResult, User

DEADLINE = 0.15  # seconds: shorter than a takeover, so it comes due while nobody has the run
UNSAFE = ("charge", "refund", "pay_slowly")


class Journal:
    """An append-only file that every process writes. A line is one write, so no kill tears it."""

    def __init__(self, folder):
        self.folder, self._path = Path(folder), Path(folder) / "journal"
        self._lines, self._read = [], 0
        self._path.touch()

    def write(self, what, **facts):
        line = json.dumps({"what": what, "pid": os.getpid(), "time": time.time()} | facts)
        with self._path.open("ab", buffering=0) as file:
            file.write(line.encode() + b"\n")

    def lines(self, what=None):
        with self._path.open("rb") as file:
            file.seek(self._read)
            whole, end, _ = file.read().rpartition(b"\n")
        self._read += len(whole + end)
        self._lines += map(json.loads, whole.splitlines())
        return [line for line in self._lines if line["what"] == what] if what else self._lines


journal = None  # a worker sets it


async def work(name, tag, key, wait=None):
    receipt = f"receipt-{os.urandom(6).hex()}"
    journal.write("start", name=name, tag=tag, key=key, receipt=receipt)
    await (wait or asyncio.sleep(zlib.crc32(tag.encode()) % 40 / 1000))
    journal.write("end", name=name, tag=tag, receipt=receipt)
    return receipt


async def gate():
    while not (journal.folder / "gate").exists():
        await asyncio.sleep(0.01)


@tool(idempotent=True)
async def look(tag: str, key: IdempotencyKey) -> str:
    return await work("look", tag, key)


@tool
def charge(tag: str, key: IdempotencyKey) -> str:  # on a thread
    return asyncio.run(work("charge", tag, key))


@tool(approval=True)
async def refund(tag: str, key: IdempotencyKey) -> str:
    return await work("refund", tag, key)


@tool(approval=True)
async def waive(tag: str, key: IdempotencyKey) -> str:
    """Nobody ever decides on this one, so its deadline must pass."""
    return await work("waive", tag, key)


@tool(idempotent=True)
async def look_slowly(tag: str, key: IdempotencyKey) -> str:
    return await work("look_slowly", tag, key, gate())


@tool
async def pay_slowly(tag: str, key: IdempotencyKey) -> str:
    return await work("pay_slowly", tag, key, gate())


def pause_for(tag):
    """Some outlast a takeover, so the next worker must set them again."""
    return 0.2 if zlib.crc32(tag.encode()) % 3 else 2.5


class Remind(Machine[str, float, str]):
    """Waits, and says for how long."""

    def init(self, input):
        return goto(self.waiting, state_timeout(pause_for(input)), data=self.now)

    @state
    def waiting(self, event, since):
        return self.stop(f"waited {self.now - since}") if isinstance(event, Timeout) else None


HELPER_PLAN = "look charge waive"


def calls_for(text):
    """A message's calls, reply by reply. A call's id is its tag."""
    id, _, plan = text.partition(": ")
    rounds = [names.split() for names in plan.split(",")]
    return [
        tuple(_call(f"{id}-{round}{place}", name) for place, name in enumerate(names))
        for round, names in enumerate(rounds)
    ]


def _call(tag, name):
    flows = {"helper": {"input": f"{tag}: {HELPER_PLAN}"}, "remind": {"input": tag}}
    return ToolCall(tag, name, json.dumps(flows.get(name, {"tag": tag})))


def answer_to(results):
    return json.dumps({result.call_id: result.text for result in results})


def keep_to_the_rate():
    """Refuse as a provider does, past the requests a second that the file `rate` allows to all."""
    if (rate := journal.folder / "rate").exists():
        with (journal.folder / f"requests-{int(now := time.time())}").open("ab", 0) as second:
            second.write(b".")
            if second.tell() > int(rate.read_text()):
                journal.write("refused")
                raise ModelUnavailable("429: too many requests", retry_after=1 - now % 1)


class Tally(Machine[None, int, None]):
    """Takes a backlog of the numbers from 1 up, and fails on any that is lost or repeated."""

    accepts = int

    def init(self, input):
        return goto(self.counting, data=0)

    @state
    def counting(self, event, last):
        assert event.message == last + 1
        return keep(data=last + 1)


class Planner(Model):
    """Its reply is a function of the chain, so it is the same in every process."""

    async def request(self, chain, tools, schema, on_text):
        keep_to_the_rate()
        messages = list(chain)
        asked = max(at for at, each in enumerate(messages) if isinstance(each, User))
        rounds, since = calls_for(messages[asked].text), messages[asked:]
        round = sum(isinstance(each, Assistant) for each in since)
        await work("model", f"{rounds[0][0].id} reply {round}", None)
        if round < len(rounds):
            return Reply(Assistant(calls=rounds[round]))
        return Reply(Assistant(answer_to(each for each in since if isinstance(each, ToolResult))))


helper = ReAct(Planner(), tools=[look, charge, waive], approval_timeout=DEADLINE)
flows = [FlowTool(helper, "helper", "Does a part of the job."), Remind()]
agent = ReAct(
    Planner(), tools=[look, charge, refund, look_slowly, pay_slowly, *flows], tool_timeout=None
)
desk = Conversation(agent, summarize_at=None)
tally = Tally()
