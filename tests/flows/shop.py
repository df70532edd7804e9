"""A shop, a model and a restart, for tests of approvals and conversations on any runtime.

The model has no memory but the chain, so it behaves the same in any process. The user says what it
is to do: "refund 500; email 1" is one reply with two calls, after which it repeats their results.
"""

import asyncio
import json
from contextlib import asynccontextmanager
from itertools import takewhile

from clickpen import Model, ReAct, Retry, Runtime, tool
from clickpen.flows import FlowTool, GetChain
from clickpen.llm import (
    Assistant,
    ModelError,
    ModelUnavailable,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
    User,
)
from clickpen.store import Codec

FAILURES = {"break": ModelError("bad request"), "outage": ModelUnavailable("overloaded")}


class Obedient(Model):
    """Takes `seconds` over each reply. `chains` has what it was sent."""

    def __init__(self, seconds=0):
        self.seconds, self.chains = seconds, []

    async def request(self, chain, tools, schema, on_text):
        self.chains.append(chain)
        await asyncio.sleep(self.seconds)
        unread = [*takewhile(lambda m: not isinstance(m, Assistant), reversed(chain.messages))][
            ::-1
        ]
        said = [m.text for m in unread if isinstance(m, User)]
        if said and said[-1] in FAILURES:
            raise FAILURES[said[-1]]
        names, wanted = [each.name for each in tools], []
        for order in (order.strip() for text in said for order in text.split(";")):
            name, _, rest = order.partition(" ")
            if name in names:
                arguments = {"input": rest} if name == "child" else {"n": json.loads(rest)}
                wanted.append(ToolCall(f"c{len(chain)}_{len(wanted)}", name, json.dumps(arguments)))
        text = "" if wanted else " | ".join(m.text for m in unread)
        return Reply(Assistant(text, tuple(wanted)), Usage(1, 10, 1))


class Shop:
    """Tools that are not safe to repeat. `started` has an entry for each run of one."""

    def __init__(self, started=None):
        self.started = [] if started is None else started

    async def email(self, n: int):
        self.started.append(f"email {n}")
        return f"sent {n}"

    @tool(approval=lambda n: n > 100)
    async def refund(self, n: int):
        self.started.append(f"refund {n}")
        return f"refunded {n}"

    async def pay(self, n: int):
        """Takes `n` seconds."""
        self.started.append(f"pay {n}")
        await asyncio.sleep(n)
        return f"paid {n}"

    def agent(self, model=None, **options):
        tools = [self.email, self.refund, self.pay]
        return ReAct(model or Obedient(), tools=tools, retry=Retry(1), **options)

    def parent(self, model=None, **options):
        """An agent whose one tool, as in "child refund 500", is the other agent."""
        child = FlowTool(self.agent(model, **options), "child", "Works.")
        return ReAct(model or Obedient(), tools=[child])


class World:
    """Where a test's runs live. This one never restarts; a subclass says how to."""

    @asynccontextmanager
    async def running(self, machine, input=None):
        async with Runtime() as runtime:
            self.machine, self.ref = machine, await runtime.spawn(machine, input)
            yield self

    async def restart(self):
        """Lose the process, and leave in `ref` the same run in a new one."""

    async def settle(self):
        """Let all happen that takes no time."""
        await asyncio.sleep(0.001)

    async def approvals(self):
        await self.settle()
        return await self.ref.approvals()

    async def chain(self):
        await self.settle()
        return await self.ref.call(GetChain())


class Restarting(World):
    """Loses every task and timer, and carries on from JSON, as a new process would."""

    async def restart(self):
        await self.settle()
        process, codec = self.ref._address.process, Codec(self.machine)
        process.scheduler.cancel_all()
        runs = process.tree.runs
        runs |= {id: codec.loads(codec.dumps(run)) for id, run in runs.items()}
        process.execute(process.tree.restart(process.host.now()))
        process.schedule()


def results(chain):
    return [message.text for message in chain if isinstance(message, ToolResult)]


def texts(chain):
    return [message.text for message in chain if message.text]


def now():
    return round(asyncio.get_running_loop().time(), 1)
