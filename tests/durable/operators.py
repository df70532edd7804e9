"""An agent whose one call waits for a person, for tests of deploys."""

import asyncio

from clickpen import IdempotencyKey, ReAct, tool
from clickpen.flows import FlowTool
from clickpen.llm import ToolResult
from clickpen.testing import ScriptedModel, calls


def calling(name, arguments):
    """A model that makes one call for each question, and answers with its result."""

    def line(chain):
        return chain[-1].text if isinstance(chain[-1], ToolResult) else calls((name, arguments))

    return ScriptedModel(*[line] * 50)


class Operator:
    def __init__(self, seconds=0):
        self.seconds, self.keys, self.model = seconds, [], calling("restart", {})

    def agent(self, restart=True, approval=True, idempotent=False, **options):
        def look() -> str:
            """Read the log."""

        @tool(name="restart", approval=approval, idempotent=idempotent)
        async def restart_it(key: IdempotencyKey) -> str:
            """Restart production."""
            self.keys.append(key)
            await asyncio.sleep(self.seconds)
            return "restarted"

        return ReAct(self.model, tools=[look, restart_it] if restart else [look], **options)


def boss(*helper):
    tools = [FlowTool(flow, "helper", "Ask the helper.") for flow in helper]
    return ReAct(calling("helper", {"input": "go"}), system="Delegate.", tools=tools)
