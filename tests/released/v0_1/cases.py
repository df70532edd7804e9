"""The stored runs: how the release left each one, and how it is carried on to its result."""

import asyncio
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from clickpen import (
    Answer,
    Budget,
    Chain,
    Conversation,
    Failure,
    Guardrail,
    Orchestrate,
    Outcome,
    ReAct,
    Reflect,
    Router,
    Runtime,
    stateless,
)
from clickpen.core import signals
from clickpen.flows import ByModel, CancelTurn, FlowTool, GetAnswer, GetChain
from clickpen.llm import Image
from clickpen.stateless import Command, GetAgent, Pause, Resume
from clickpen.supervision import AddChild, Child, ListChildren, RemoveChild, Supervisor
from tests.released.v0_1.copied import react as copied
from tests.released.v0_1.program import (
    SWITCH,
    Button,
    Follow,
    Holder,
    Notebook,
    Read,
    Receipt,
    Shop,
    Tell,
)

DATA = Path(__file__).with_name("data")
WRITTEN_BY = 30  # seconds of virtual time, which starts at 0 in each test


async def result(runtime, ref):
    return await ref.result()


@dataclass(frozen=True)
class Case:
    machine: Callable[[Shop], Any]
    input: Any = None
    _: KW_ONLY
    output: Any  # of `finish`, in the form that `plain` gives it
    stall: str | None = None  # the work that was under way when the store was written
    before: tuple[Any, ...] = ()  # messages to cast, and functions of the runtime and the ref
    calls: tuple[Any, ...] = ()  # unanswered when the store was written; the id is the index
    unread: tuple[Any, ...] = ()  # cast while no runtime had the run
    finish: Callable[..., Any] = result


async def settle(*_):
    await asyncio.sleep(2)


async def approve(runtime, ref):
    while not await ref.approvals():
        await asyncio.sleep(0.05)
    await ref.approve(by="ann")


async def approved(runtime, ref):
    await approve(runtime, ref)
    return await ref.result()


async def edit_and_deny(runtime, ref):
    await settle()
    first, second, _ = await ref.approvals()
    await ref.approve(first.id, by="ann", arguments={"n": 150})
    await ref.deny(second.id, by="bob", why="too much")


def resend(message):
    async def finish(runtime, ref):
        return await ref.call(message, id="0")

    return finish


def last_turn(*, approving=False):
    async def finish(runtime, ref):
        if approving:
            await approve(runtime, ref)
        while ref.state != "idle":
            await asyncio.sleep(1)
        await ref.call("bye")
        return await ref.call(GetChain())

    return finish


def to(name, *messages):
    async def cast(runtime, ref):
        for message in messages:
            await (await runtime.whereis(name)).cast(message)
        await settle()

    return cast


def children(*names, retry=False):
    async def finish(runtime, ref):
        if retry:
            await runtime.retry(ref.id)
        await asyncio.sleep(100)
        noted = [await (await runtime.whereis(name)).call(Read()) for name in names]
        return [await ref.call(ListChildren()), *noted]

    return finish


async def notes(runtime, ref):
    await asyncio.sleep(100)
    return await ref.call(Read())


async def retried(runtime, ref):
    return await (await runtime.retry(ref.id)).call(Read())


async def pressed(runtime, ref):
    return (await ref.call(Button.PRESS)).name


async def added(runtime, ref):
    await ref.call(Resume())
    await asyncio.sleep(60)  # for a child to end
    await ref.call(Command("add", {"n": 100}))
    return await ref.call(GetAgent())


async def resumed(runtime, ref):
    await ref.call(Resume())
    return await ref.result()


async def namesakes(runtime, ref):
    return await ref.result() == NAMESAKES


def parent(shop, cls):
    return shop.agent(cls, tools=[FlowTool(shop.agent(cls), "helper", "Does a job.")])


def guarded(shop, flow):
    checks = {"input": [shop.check_input], "output": [shop.check_output]}
    return Guardrail(flow, tools=[shop.check_call], **checks)


def router(shop, classify):
    return Router({"shop": shop.agent(), "chat": Answer(shop)}, classify, fallback="chat")


def react_cases(prefix, cls):
    """The built-in ReAct and a user's copy of it are pinned in the same states."""

    def agent(**options):
        return lambda shop: shop.agent(cls, **options)

    cases = {
        "reasoning": Case(
            agent(system="Be brief."),
            Chain().user("email 1", Image(b"\x89PNG", "image/png")),
            stall="model: email 1 ok",
            calls=(GetAnswer(),),
            finish=resend(GetAnswer()),
            output="email 1 ok",
        ),
        "backoff": Case(agent(), "hi", stall="outage", output="re: hi"),
        "calling_tools": Case(
            agent(), "pay 1; refund 5", stall="rule", output="pay 1 ok, refund 5 ok"
        ),
        "approving": Case(
            agent(),
            "refund 200; refund 300; refund 400",
            before=(edit_and_deny,),
            finish=approved,
            output='[ran with the arguments {"n": 150}]\n[the arguments were edited by ann]\n'
            "refund 150 ok, Not run: denied by bob: too much, refund 400 ok",
        ),
        "approval-timeout": Case(
            agent(approval_timeout=60), "refund 200", output="Not run: nobody approved it in time."
        ),
        "waiting": Case(
            agent(max_parallel=2),
            "pay 1; email 2; pay 3",
            stall="tool",
            output=f"The call was cut off. {UNKNOWN}, email 2 ok, pay 3 ok",
        ),
        "doubt": Case(
            agent(tool_timeout=5),
            "pay 1 then pay 1",
            stall="tool",
            finish=approved,
            output=f"The call timed out. {UNKNOWN}, pay 1 ok",
        ),
        "flow-tool": Case(
            lambda shop: parent(shop, cls),
            "helper refund 200",
            finish=approved,
            output="refund 200 ok",
        ),
        "observing": Case(
            agent(observing_prompt="Remark."), "pay 1", stall="model: Remark", output="pay 1 ok"
        ),
        "formatting": Case(
            agent(output=Receipt), "pay 1", stall="model: Now", output={"text": "pay 1 ok"}
        ),
    }
    return {f"{prefix}-{name}": case for name, case in cases.items()}


UNKNOWN = "Its outcome is unknown: it may or may not have taken effect."
NAMESAKES = stateless.Stop("a"), signals.Stop()
SLOW = Child(Notebook(linger=60), shutdown=600)

CASES = {
    **react_cases("react", ReAct),
    **react_cases("copy", copied.ReAct),
    "react-done": Case(Shop.agent, "pay 1", output="pay 1 ok"),
    "react-failed": Case(lambda shop: shop.agent(max_turns=1), "pay 1", output="TurnLimit"),
    "answer-asking": Case(lambda shop: Answer(shop), "hi", stall="model", output="re: hi"),
    "answer-correcting": Case(
        lambda shop: Answer(shop, output=Receipt),
        "hi",
        stall="model: That",
        output={"text": "no JSON"},
    ),
    "router-function": Case(
        lambda shop: router(shop, shop.classify), "pay 1", stall="classify", output="pay 1 ok"
    ),
    "router-model": Case(
        lambda shop: router(shop, ByModel(shop, {"shop": "orders", "chat": "the rest"})),
        "pay 1",
        stall="model",
        output="pay 1 ok",
    ),
    "router-answering": Case(
        lambda shop: router(shop, shop.classify),
        "refund 200",
        finish=approved,
        output="refund 200 ok",
    ),
    "router-done": Case(lambda shop: router(shop, shop.classify), "hi", output="re: hi"),
    "guardrail-input": Case(
        lambda shop: guarded(shop, Answer(shop)), "a secret", stall="input", output="RE: A ***"
    ),
    "guardrail-call": Case(
        lambda shop: guarded(shop, shop.agent()),
        "pay 1; email 2",
        stall="call",
        output="NOT RUN: NO PAYMENTS, EMAIL 2 OK",
    ),
    "guardrail-output": Case(
        lambda shop: guarded(shop, Answer(shop)),
        "rude",
        stall="output: revised",
        output="REVISED: RUDE",
    ),
    "guardrail-done": Case(lambda shop: guarded(shop, Answer(shop)), "hi", output="RE: HI"),
    "budget-paused": Case(
        lambda shop: Budget(shop.agent(), seconds=15),
        "refund 200",
        finish=approved,
        output="refund 200 ok",
    ),
    "budget-spending": Case(
        lambda shop: Budget(shop.agent(), requests=2, seconds=600),
        "email 1 then email 2",
        stall="tool",
        output="BudgetExceeded",
    ),
    "budget-spent": Case(
        lambda shop: Budget(shop.agent(), requests=1), "pay 1", output="BudgetExceeded"
    ),
    "budget-done": Case(lambda shop: Budget(Answer(shop), tokens=99), "hi", output="re: hi"),
    "reflect-drafting": Case(
        lambda shop: Reflect(Answer(shop)), "hi", stall="model: A reviewer", output="revised: hi"
    ),
    "reflect-model": Case(
        lambda shop: Reflect(Answer(shop)), "hi", stall="model: Review", output="revised: hi"
    ),
    "reflect-function": Case(
        lambda shop: Reflect(Answer(shop), shop.critic), "hi", stall="critic", output="revised: hi"
    ),
    "reflect-done": Case(
        lambda shop: Reflect(Answer(shop), shop.critic), "hi", output="revised: hi"
    ),
    "orchestrate-planning": Case(Orchestrate, "a, b", stall="model", output="(re: a + re: b)"),
    "orchestrate-recursing": Case(
        lambda shop: Orchestrate(shop, max_depth=2),
        "a, b and c",
        stall="model: b",
        output="((re: a + re: b) + re: c)",
    ),
    "orchestrate-merging": Case(Orchestrate, "a, b", stall="model: Some", output="(re: a + re: b)"),
    "conversation-idle": Case(
        lambda shop: Conversation(Answer(shop), idle_timeout=90),
        before=("hi",),
        unread=("again",),
        output="re: again",
    ),
    "conversation-queued": Case(
        lambda shop: Conversation(Budget(guarded(shop, shop.agent()), requests=9)),
        before=("refund 200", "queued"),
        calls=("called",),
        unread=("unread",),
        finish=last_turn(approving=True),
        output="RE: BYE",
    ),
    "conversation-called": Case(
        lambda shop: Conversation(Answer(shop)),
        stall="model",
        calls=("hi",),
        finish=resend("hi"),
        output="re: hi",
    ),
    "conversation-steered": Case(
        lambda shop: Conversation(guarded(shop, shop.agent()), mid_turn="steer"),
        stall="input: also",
        before=("refund 200", settle, "also this", approve),
        finish=last_turn(),
        output="RE: BYE",
    ),
    "conversation-stopped": Case(
        lambda shop: Conversation(shop.agent(), mid_turn="interrupt"),
        stall="tool",
        before=("pay 1", settle, CancelTurn(), "email 2", settle, "email 3"),
        finish=last_turn(),
        output="re: bye",
    ),
    "conversation-summarizing": Case(
        lambda shop: Conversation(Answer(shop), summarize_at=12, keep=2),
        stall="model: Summarise",
        before=("one", "two", "three", "four"),
        finish=last_turn(),
        output="re: bye",
    ),
    "conversation-summarized": Case(
        lambda shop: Conversation(Answer(shop), summarize_at=12, keep=2),
        before=("one", "two"),
        finish=lambda runtime, ref: ref.call(GetChain()),
        output="re: two",
    ),
    "supervisor-running": Case(
        lambda shop: Supervisor(
            {"ann": Notebook(), "bob": SLOW, "cy": Notebook()},
            kinds={"notebook": Notebook()},
            backoff=80,
            max_wait=80,
        ),
        before=(
            AddChild("dee", "notebook"),
            settle,
            to("ann", Follow("bob"), Tell("dee", "hello"), Tell("zed", "hello"), "work"),
            to("cy", "lost", "end", "held"),
        ),
        calls=(RemoveChild("bob"),),
        finish=children("ann", "cy", "dee"),
        output=[
            {"ann": "running", "cy": "running", "dee": "running"},
            ["no zed", "worked", "bob is down"],
            ["held"],
            ["hello"],
        ],
    ),
    "supervisor-parked": Case(
        lambda shop: Supervisor({"eve": Notebook(buggy=bool(shop.stall))}),
        stall="bug",
        before=(to("eve", "kept", "bug", "held"),),
        finish=children("eve", retry=True),
        output=[{"eve": "running"}, ["kept", "bug", "held"]],
    ),
    "supervisor-restarting": Case(
        lambda shop: Supervisor(
            {"fay": Notebook(), "gus": Notebook(), "hal": SLOW},
            kinds={"notebook": Notebook()},
            strategy="rest_for_one",
        ),
        before=(to("fay", "kept"), to("gus", "lost", "end"), AddChild("ivy", "notebook")),
        finish=children("fay", "gus"),
        output=[dict.fromkeys(["fay", "gus", "hal", "ivy"], "running"), ["kept"], []],
    ),
    "supervisor-stopping": Case(
        lambda shop: Supervisor({"jo": Notebook(), "kim": SLOW}, max_restarts=0),
        before=(to("jo", "end"),),
        output="TooManyRestarts",
    ),
    "monitor": Case(
        lambda shop: Notebook(),
        before=(settle, Follow("kim")),
        finish=notes,
        output=["kim is down"],
    ),
    "crashed": Case(
        lambda shop: Notebook(buggy=bool(shop.stall)),
        stall="bug",
        before=("kept", "bug"),
        finish=retried,
        output=["kept", "bug"],
    ),
    "table": Case(
        lambda shop: SWITCH,
        before=(Button.PRESS,),
        unread=(Button.PRESS,),
        finish=pressed,
        output="ON",
    ),
    "server-idle": Case(
        Shop.server,
        stall="tool: email",
        before=(Command("add", {"n": 2}), Command("grow"), Command("hire")),
        finish=added,
        output={"total": 104},
    ),
    "server-running": Case(
        Shop.server,
        stall="tool: add 1",
        before=(Command("add", {"n": 1}), Command("add", {"n": 2}, max_retries=1, timeout=60)),
        finish=added,
        output={"total": 102},
    ),
    "server-paused": Case(
        Shop.server,
        before=(Pause(), Command("add", {"n": 3})),
        unread=(Command("grow"), Command("close")),
        finish=resumed,
        output={"total": 6},
    ),
    "server-stopped": Case(
        Shop.server, before=(Command("close", state={"total": 7}),), output={"total": 7}
    ),
    "namesakes": Case(
        lambda shop: Holder(), NAMESAKES, unread=("end",), finish=namesakes, output=True
    ),
}


SAVED_RUNS = [
    "react-waiting",
    "react-approving",
    "react-flow-tool",
    "react-formatting",
    "copy-doubt",
    "answer-correcting",
    "router-model",
    "guardrail-output",
    "budget-spending",
    "reflect-function",
    "orchestrate-recursing",
    "conversation-steered",
    "conversation-summarizing",
    "supervisor-restarting",
    "server-running",
    "server-paused",
    "table",
]


def machine(id):
    return CASES[id].machine(Shop())


async def carry_on(store):
    """Finish every run. Return each one's output, chain and usage, and the tools that it ran."""
    shops = {id: Shop() for id in CASES}
    served = {id: case.machine(shops[id]) for id, case in CASES.items()}

    async def finish(id):
        try:
            async with asyncio.timeout(300):
                end = await CASES[id].finish(runtime, await runtime.get(id))
        except Exception as error:  # so that one unreadable run does not hide the others
            end = error
        return describe(end) | {"tools_run": sorted(shops[id].tools_run)}

    await asyncio.sleep(WRITTEN_BY)
    async with Runtime(store=store, machines=served, lease=600) as runtime:
        return dict(zip(CASES, await asyncio.gather(*map(finish, CASES)), strict=True))


def describe(end):
    match end:
        case Outcome(output, chain, usage):
            return describe(chain) | {"output": plain(output), "tokens": usage.tokens}
        case Chain():
            return {"output": end[-1].text, "chain": [message.text for message in end]}
        case Failure() if hasattr(end, "chain"):
            return describe(end.chain) | {"output": type(end).__name__, "error": str(end)}
        case Exception():
            return {"output": type(end).__name__, "error": str(end)}
    return {"output": plain(end)}


def plain(value):
    match value:
        case Receipt():
            return value.model_dump()
        case stateless.Agent():
            return value.state
        case list() | tuple():
            return [plain(item) for item in value]
    return value


async def states(store, id):
    """Return "ID: STATE/STATE" for the run and each child, with a state for each nested flow."""
    root = machine(id)
    snapshots = [await store.snapshot(run, root) for run in await store.dump(id)]
    return [f"{s.id}: " + "/".join(str(frame.state) for frame in s.frames) for s in snapshots]


async def history(store, id):
    return [" | ".join([step.event, *step.transitions]) for step in await store.history(id)]
