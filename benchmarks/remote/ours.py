"""The clickpen contender: a `ReAct` with its defaults."""

import contextlib
import json
from collections.abc import AsyncIterator, Sequence

from benchmarks.remote.trial import Run, add
from clickpen import Chain, Model, ReAct, Runtime
from clickpen.llm import Assistant, Reply, Tool, ToolCall


class Scripted(Model):
    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: object, on_text: object
    ) -> Reply:
        if len(chain) > 1:
            return Reply(Assistant(f"done {chain[-1].text}"))
        arguments = json.dumps({"a": int(chain[0].text), "b": 1})
        return Reply(Assistant(calls=(ToolCall("call", "add", arguments),)))


@contextlib.asynccontextmanager
async def clickpen(url: str) -> AsyncIterator[Run]:
    agent = ReAct(Scripted(), tools=[add])
    async with Runtime(store=url, machines=[agent]) as runtime:

        async def run(number: int) -> str:
            ref = await runtime.spawn(agent, str(number), id=f"run{number}")
            return str((await ref.result()).output)

        yield run
