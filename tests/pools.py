"""A client, and an agent whose tool needs it."""

import asyncio

from clickpen import Live, ReAct
from clickpen.testing import ScriptedModel, calls


class Pool:
    def __init__(self, name="main"):
        self.name, self.password = name, "hunter2"

    def __repr__(self):
        return f"Pool({self.password})"


def query(sql: str, db: Live[Pool]) -> str:
    return f"{db.name}: {sql}"


def echo(chain):
    return chain[-1].text


def line(chain):
    return echo(chain) if len(chain) > 1 else calls(("query", {"sql": "SELECT 1"}))


def agent(function=query, **options):
    return ReAct(ScriptedModel(*[line] * 20), tools=[function], **options)


async def until_waiting(ref):
    async with asyncio.timeout(20):
        while not await ref.approvals():
            await asyncio.sleep(0.01)
