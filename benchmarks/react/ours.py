"""clickpen's turn: `run` of a `ReAct`, whose only setting is its limit of turns."""

import asyncio
import json
from collections.abc import Sequence

from benchmarks.react.trial import PROMPT, WIDTH, Run, add, calls
from clickpen import Chain, Model, ReAct, run
from clickpen.llm import Assistant, Reply, Tool, ToolCall, Usage


class Scripted(Model):
    def __init__(self, turns: int, delay: float) -> None:
        super().__init__()
        self.turns, self.delay = turns, delay

    async def request(
        self, chain: Chain, tools: Sequence[Tool], schema: object, on_text: object
    ) -> Reply:
        if self.delay:
            await asyncio.sleep(self.delay)
        turn = (len(chain) - 1) // (1 + WIDTH)
        if turn < self.turns:
            asks = (ToolCall(id, "add", json.dumps(arguments)) for id, arguments in calls(turn))
            message = Assistant(calls=tuple(asks))
        else:
            message = Assistant(f"done {chain[-1].text}")
        return Reply(message, Usage(input_tokens=1, output_tokens=1, requests=1))


def clickpen(turns: int, delay: float) -> Run:
    return agent(Scripted(turns, delay), turns)


def agent(model: Model, turns: int) -> Run:
    adder = ReAct(model, tools=[add], max_turns=turns + 1)
    return lambda: run(adder, PROMPT)
