"""A user's program: the model, tools and machines that the fixtures were written with.

The fixtures hold the names of these classes, fields, states and methods, so none may change.
"""

import asyncio
import json
from dataclasses import dataclass
from enum import Enum
from typing import Any

from pydantic import BaseModel

from clickpen import (
    Call,
    Cast,
    Done,
    Info,
    Machine,
    Model,
    ReAct,
    Request,
    Table,
    Timeout,
    goto,
    keep,
    reply,
    send,
    spawn,
    state,
    state_timeout,
    stateless,
    task,
    tool,
)
from clickpen.core import signals
from clickpen.flows import Critique, Rewrite, SendBack
from clickpen.llm import Assistant, ModelUnavailable, Reply, ToolCall, ToolResult, Usage, User
from clickpen.supervision import Down, Name, Shutdown, Undelivered, monitor


class Receipt(BaseModel):
    text: str


class Shop(Model):
    """A model with its tools and checks. Work whose label starts with `stall` never ends.

    A reply depends on the chain alone, so it is the same after a restart. The question
    "email 1; pay 2 then email 3" gets a reply with two calls, a reply with one, and an answer.
    """

    def __init__(self, stall=None):
        super().__init__()
        self.stall, self.tools_run = stall, []

    async def reach(self, label):
        if self.stall and label.startswith(self.stall):
            await asyncio.Event().wait()

    async def request(self, chain, tools, schema, on_text):
        if self.stall == "outage":
            raise ModelUnavailable("overloaded", retry_after=50)
        await self.reach(f"model: {chain[-1].text}")
        message = Assistant(_typed(chain, schema)) if schema else _reply(chain, tools)
        if on_text and message.text:
            on_text(message.text)
        return Reply(message, Usage(1, 10, 2))

    def agent(self, cls=ReAct, **options):
        async def is_large(n):
            await self.reach(f"rule: {n}")
            return n > 100

        @tool(idempotent=True)
        async def email(n: int) -> str:
            """Send an email."""
            return await self._run("email", n)

        async def pay(n: int) -> str:
            """Pay a bill."""
            return await self._run("pay", n)

        @tool(approval=is_large)
        async def refund(n: int) -> str:
            """Refund an order."""
            return await self._run("refund", n)

        return cls(self, **{"tools": [email, pay, refund], "tool_timeout": 600} | options)

    async def _run(self, name, n):
        self.tools_run.append(f"{name} {n}")
        await self.reach(f"tool: {name} {n}")
        return f"{name} {n} ok"

    async def check_input(self, text):
        await self.reach(f"input: {text}")
        return Rewrite(text.replace("secret", "***"))

    async def check_call(self, call):
        await self.reach(f"call: {call.name}")
        return SendBack("no payments") if call.name == "pay" else None

    async def check_output(self, text):
        await self.reach(f"output: {text}")
        return SendBack("Be polite.") if text == "re: rude" else Rewrite(text.upper())

    async def classify(self, question):
        await self.reach("classify")
        return "shop"

    async def critic(self, draft):
        await self.reach("critic")
        return Critique("Say more.", draft.startswith("revised"))

    def server(self):
        async def add(n: int, tally: stateless.State[Tally]) -> dict[str, int]:
            await self._run("add", n)
            return {"total": tally.total + n}

        async def double(tally: stateless.State[Tally]) -> dict[str, int]:
            return {"total": tally.total * 2}

        async def grow() -> Any:
            return {}, stateless.Register("double"), stateless.Enqueue("double")

        async def hire() -> Any:
            return {}, stateless.Spawn("helper", "email 1"), stateless.Deregister("hire")

        async def close() -> Any:
            return {}, stateless.Stop("closed")

        agent = Counter("counter").register(add, grow, hire, close)
        return stateless.Server(agent, actions=[double], children={"helper": self.agent()})


def _reply(chain, tools):
    if chain[-1].text.startswith("Summarise"):
        return Assistant("a summary")
    asked = max(i for i, m in enumerate(chain) if isinstance(m, User) and not m.note)
    question, since = chain[asked].text, chain[asked + 1 :]
    rounds = question.split(" then ")[sum(isinstance(m, Assistant) for m in since) :]
    calls = []
    for order in rounds[0].split("; ") if rounds else ():
        name, _, rest = order.partition(" ")
        if name in [tool.name for tool in tools]:
            arguments = {"input": rest} if name == "helper" else {"n": int(rest)}
            calls.append(ToolCall(f"c{len(chain)}_{len(calls)}", name, json.dumps(arguments)))
    if calls:
        return Assistant(calls=tuple(calls))
    if results := [m.text for m in since if isinstance(m, ToolResult)]:
        return Assistant(", ".join(results))
    if parts := [line[8:] for line in chain[-1].text.splitlines() if line.startswith("Result: ")]:
        return Assistant(f"({' + '.join(parts)})")
    return Assistant(f"revised: {question}" if since else f"re: {question}")


def _typed(chain, schema):
    fields, question = schema.json["properties"], chain.question
    if "accepted" in fields:
        return json.dumps({"feedback": "Say more.", "accepted": "revised" in question})
    if "text" in fields:
        answers = [m.text for m in chain if isinstance(m, Assistant)]
        return json.dumps({"text": answers[-1]}) if answers else "no JSON"
    if fields["value"].get("type") == "array":
        return json.dumps({"value": question.split(" and " if " and " in question else ", ")})
    return json.dumps({"value": "shop"})


class Tally(BaseModel):
    total: int = 0


class Counter(stateless.Agent[Tally]):
    pass


class Light(Enum):
    OFF, ON = range(2)


class Button(Enum):
    PRESS = 0


SWITCH = Table(
    {(Light.OFF, Button.PRESS): Light.ON, (Light.ON, Button.PRESS): Light.OFF}, Light.OFF
)


@dataclass(frozen=True)
class Read(Request[Any]):
    pass


@dataclass(frozen=True)
class Tell:
    name: str
    text: str


@dataclass(frozen=True)
class Follow:
    name: str


class Notebook(Machine[None, tuple[str, ...], tuple[str, ...]]):
    """Notes what it is sent, and what becomes of its sends and monitors."""

    accepts = str | Read | Tell | Follow | Shutdown | Undelivered

    linger: float = 0  # seconds that it takes to shut down
    buggy: bool = False

    def init(self, input):
        return goto(self.open, data=())

    @state(to=["leaving"])
    def open(self, event, notes):
        match event:
            case Cast("end"):
                return self.stop(notes)
            case Cast("bug") if self.buggy:
                raise ValueError("a bug")
            case Cast("work"):
                return keep(task(self.work, idempotent=True))
            case Cast(str(text)) | Info(str(text)) | Done(str(text)):
                return keep(data=(*notes, text))
            case Cast(Tell(name, text)):
                return keep(send(Name(name), text))
            case Cast(Follow(name)):
                return keep(monitor(name, key=name))
            case Done(Down(name)):
                return keep(data=(*notes, f"{name} is down"))
            case Info(Undelivered(name)):
                return keep(data=(*notes, f"no {name}"))
            case Call(Read() as request):
                return keep(reply(request, notes))
            case Info(Shutdown()):
                return goto(self.leaving, state_timeout(self.linger))
        return None

    @state
    def leaving(self, event, notes):
        return self.stop(notes) if isinstance(event, Timeout) else None

    async def work(self) -> str:
        return "worked"


class Herald(Notebook):
    """Its first step asks for everything that involves other runs."""

    helper: Notebook = Notebook()

    def init(self, input):
        sends = send(Name("ann"), "hello"), send(Name("zed"), "hello")
        child = spawn(self.helper, None, name="helper", scope="machine")
        work = task(self.work, idempotent=True)
        return goto(self.open, *sends, monitor("bob", key="bob"), child, work, data=())


Namesakes = tuple[stateless.Stop, signals.Stop]


class Holder(Machine[Namesakes, Namesakes, Namesakes]):
    """Declares library classes that share a name, so the store tags them with their modules."""

    accepts = str

    def init(self, input):
        return goto(self.holding, data=input)

    @state
    def holding(self, event, data):
        return self.stop(data)
