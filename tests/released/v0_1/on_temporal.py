"""The runs on Temporal: how the release recorded them, and how they are carried on."""

import asyncio

from temporalio.client import Client

from clickpen import Conversation, Decision
from clickpen.flows import GetChain
from clickpen.supervision import ListChildren, Supervisor
from clickpen.temporal import TemporalRuntime
from tests.released.v0_1 import cases
from tests.released.v0_1.program import Follow, Herald, Notebook, Read, Shop, Tell

CENTURY = 100 * 365 * 86_400  # timers are on the real clock, and this one must never be due

RESULTS = {
    "agent": "email 1 ok, refund 200 ok",
    "chat": ["hi", "re: hi", "refund 200", "", *["refund 200 ok"] * 2, "queued", "re: queued"],
    "ann": ["bob is down", "hello", "kept", "no zed", "unread", "worked"],
    "bob": ["reborn"],
    "watcher": ["bob is down"],
    "herald": ["bob is down", "no zed", "worked"],
    "helper": [],
    "tree": {"ann": "running", "bob": "running"},
}


def machines():
    return {
        "agent": Shop().agent(),
        "chat": Conversation(Shop().agent(), idle_timeout=CENTURY),
        "tree": Supervisor({"ann": Notebook(), "bob": Notebook()}),
        "watcher": Notebook(),
        "herald": Herald(),
    }


def runtime_on(client, served, **options):
    return TemporalRuntime(client, machines=served, task_queue="released", **options)


async def notes(ref, count):
    """Wait until a notebook has this many notes. Their order depends on timing."""
    while len(found := await ref.call(Read())) < count:
        await asyncio.sleep(0.05)
    return sorted(found)


async def finish(runtime):
    """Carry the runs on from where `record` left them, and return what RESULTS lists."""
    agent, chat, tree, watcher, herald = [await runtime.get(id) for id in machines()]
    await cases.approve(runtime, chat)
    while len(chain := await chat.call(GetChain())) < len(RESULTS["chat"]):
        await asyncio.sleep(0.05)
    await notes(herald, 2)  # its task has run, so its monitor is in place
    ann, bob, helper = [await runtime.whereis(name) for name in ("ann", "bob", "helper")]
    await bob.cast("end")
    await notes(watcher, 1)
    await watcher.cast(Tell("bob", "reborn"))
    books = {"ann": ann, "bob": bob, "watcher": watcher, "herald": herald, "helper": helper}
    return {name: await notes(ref, len(RESULTS[name])) for name, ref in books.items()} | {
        "agent": (await agent.result()).output,
        "chat": [message.text for message in chain],
        "tree": await tree.call(ListChildren()),
    }


async def record(address):
    """Return the histories of runs that were in flight, and all histories once they had ended.

    Each run in flight has just started or continued as new, so its input is all that it knows.
    """
    client, served = await Client.connect(address, identity="released"), machines()
    async with runtime_on(client, served) as runtime:
        agent = await runtime.spawn(served["agent"], "email 1 then refund 200", id="agent")
        chat, tree, watcher = [
            await runtime.spawn(served[id], id=id) for id in ("chat", "tree", "watcher")
        ]
        for message in ("hi", "refund 200", "queued"):
            await chat.cast(message)
        ann = await runtime.whereis("ann")
        for message in ("kept", Follow("bob"), Tell("zed", "hello"), "work"):
            await ann.cast(message)
        await watcher.cast(Follow("bob"))
        await notes(ann, 3)
        await asyncio.sleep(5)
        assert await agent.approvals() and await chat.approvals()
        for ref in (agent, chat, tree, watcher):
            await _continue_as_new(client, ref.id)
    async with runtime_on(client, served, work=False) as runtime:
        await runtime.store.decide("agent", Decision(True, by="ann"))
        await (await runtime.whereis("ann")).cast("unread")
        await runtime.spawn(served["herald"], id="herald")
    ids = "~ann", "~bob", "~helper", *served  # a name is a workflow too
    in_flight = [[id, (await _history(client, id)).to_json_dict()] for id in ids]

    async with runtime_on(client, served) as runtime:
        assert (found := await finish(runtime)) == RESULTS, found
        for id in served:
            if id != "agent":
                await (await runtime.get(id)).stop()
        await asyncio.sleep(5)
        read = {id: await summary(runtime.store, id, served[id]) for id in served}
    ended = [
        [each.id, each.run_id, (await _history(client, each.id, each.run_id)).to_json_dict()]
        for each in sorted([w async for w in client.list_workflows()], key=lambda w: w.start_time)
    ]
    return {"in_flight": in_flight, "ended": ended, "read": read}


async def summary(store, id, machine):
    """Return the run's status and history, and the state of its snapshot after each step."""
    steps = await cases.history(store, id)
    states = [(await store.snapshot(id, machine, n + 1)).state for n in range(len(steps))]
    return {"status": (await store.run(id)).status, "history": steps, "states": states}


async def _history(client, id, run_id=None):
    return await client.get_workflow_handle(id, run_id=run_id).fetch_history()


async def _continue_as_new(client, id):
    """Lengthen the history with signals that hold no message."""
    handle = client.get_workflow_handle(id)
    first = (await handle.describe()).run_id
    while (await handle.describe()).run_id == first:
        await handle.signal("post", [])
        await asyncio.sleep(0.5)
