"""An agent with a hook, a memory, an attachment, a cost and every kind of progress."""

import asyncio
import base64
from dataclasses import dataclass, replace

from clickpen import Memory, ReAct, ToolReturn, report_progress
from clickpen.llm import Assistant, Image, Price, Reply, Usage, stream_reasoning
from clickpen.testing import ScriptedModel, calls

PICTURE = Image(b"pixels" * 50, "image/png", "screen.png")
PICTURE_DATA = base64.b64encode(PICTURE.data).decode()[:40]
ANSWER = '{"city":"Oslo"}'
USAGE = Usage(1, 100_000, 5, 0, 40)


@dataclass(frozen=True)
class Place:
    city: str


@dataclass(frozen=True)
class Shots:
    count: int = 0


async def screenshot(shots: Memory[Shots]) -> ToolReturn:
    """Take a picture."""
    report_progress({"percent": 50})
    await asyncio.sleep(0)
    return ToolReturn("taken", attachments=(PICTURE,), memory=Shots(shots.count + 1))


class Thinker(ScriptedModel):
    def takes_schema_with_tools(self):
        return True

    async def request(self, chain, tools, schema, on_text):
        stream_reasoning("Let me ")
        stream_reasoning("see.")
        return await super().request(chain, tools, schema, on_text)


def be_brief(request):
    chain = request.chain.with_system("Be brief.")
    return replace(request, chain=chain, settings={"temperature": 0.25})


def streamer():
    lines = Reply(calls(("screenshot", {})), USAGE), Reply(Assistant(ANSWER), USAGE)
    model = Thinker(*lines, price=Price(1, 0))
    return ReAct(model, tools=[screenshot], output=Place, before_model=[be_brief])
