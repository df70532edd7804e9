"""Temporal's limits on updates, payloads and histories do not reach a machine."""

import asyncio
from itertools import groupby

import pytest

from clickpen import (
    Answer,
    Cast,
    Chain,
    Conversation,
    Crashed,
    Done,
    ReAct,
    Timeout,
    keep,
    spawn,
    task,
    timeout,
    tool,
)
from clickpen.core import Unstorable
from clickpen.llm import Assistant, User
from clickpen.runtime import Progress
from clickpen.store import StoreError, Unreadable
from clickpen.temporal import TemporalRuntime
from clickpen.temporal.client import BlobStore
from clickpen.testing import ScriptedModel, calls
from tests.clusters import BRISK, running
from tests.durable.machines import Add, Book, Read, Work, until
from tests.machines import Probe
from tests.stores import sql
from tests.temporal.histories import events, histories, size

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]

BIG = "0123456789" * 500_000


async def test_200_postponed_calls_are_answered_after_continuing_as_new(on, id):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.cast("close")
        waiting = [asyncio.create_task(ref.call(Add(n))) for n in range(200)]

        async def all_postponed():
            return len((await runtime.store.snapshot(id, book)).frames[0].postponed) == 200

        await until(all_postponed, within=60)
        assert len(await histories(runtime, id)) > 1
        await ref.cast("open")
        places, items = await asyncio.gather(*waiting), await ref.call(Read())
    assert [items[place - 1] for place in places] == list(range(200))


async def test_ids_are_remembered_after_continuing_as_new_and_after_the_end(on, id):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.call(Add("called"), id="1")
        await ref.cast(Add("cast"), id="2")
        while len(await histories(runtime, id)) < 2:
            await asyncio.gather(*(ref.call(Read()) for _ in range(30)))
        await ref.cast(Add("cast"), id="2")
        await ref.cast("end")
        assert await ref.result() == ("called", "cast")
    async with on() as runtime:
        assert await (await runtime.get(id, book)).call(Add("called"), id="1") == 1


async def test_a_timer_and_a_childs_task_outlast_continuing_as_new(on, id):
    go, starts = asyncio.Event(), []

    async def body(self):
        starts.append(self.idempotency_key)
        await go.wait()
        return "worked"

    def note(self, state, event, data):
        if isinstance(event, Cast):
            return keep()
        data = {*data, event.value if isinstance(event, Done) else type(event).__name__}
        return self.stop(data) if len(data) == 2 else keep(data=data)

    child = Probe(lambda self, s, e, d: self.stop(e.value), lambda s: [task(s.work)], body=body)
    parent = Probe(note, lambda self: [spawn(child, None), timeout("slow", 3)], child)
    async with on(parent) as runtime:
        ref = await runtime.spawn(parent, set(), id=id)
        await until(lambda: starts)
        while len(await histories(runtime, id)) < 2:
            await asyncio.gather(*(ref.cast(n) for n in range(60)))
        go.set()
        assert await ref.result() == {"worked", Timeout.__name__}
    assert len(starts) == 1


async def test_a_chain_that_a_task_hands_back_is_not_written_again(on, id):
    earlier = Chain().add(*[User("an early word " * 20), Assistant("indeed")] * 50)
    async with on(chat := Conversation(Answer(ScriptedModel("one", "two")))) as runtime:
        ref = await runtime.spawn(chat, earlier, id=id)
        assert [await ref.call("Hello") for _ in range(2)] == ["one", "two"]
        _, *later = await events(runtime, id)
        assert not any(b"an early word" in each.SerializeToString() for each in later)
        chain = (await runtime.store.snapshot(id, chat)).data.chain
    assert chain.messages[:100] == earlier.messages
    assert [each.text for each in chain[100:]] == ["Hello", "one", "Hello", "two"]


@pytest.mark.timeout(600)
async def test_a_conversation_of_2000_turns_costs_the_same_for_each(id):
    model = ScriptedModel(*[lambda chain: f"You said {chain[-1].text}"] * 2000)
    chat = Conversation(Answer(model), summarize_at=None)
    with running(**BRISK) as cluster:  # with Temporal's own thresholds
        async with TemporalRuntime(cluster.address, machines=[chat], store=None) as runtime:
            ref = await runtime.spawn(chat, id=id)
            for first in range(0, 2000, 10):
                said = [f"hello {number}" for number in range(first, first + 10)]
                answers = await asyncio.gather(*map(ref.call, said))
                assert answers == [f"You said {each}" for each in said]
            parts = await histories(runtime, id)
            assert len((await runtime.store.snapshot(id, chat)).data.chain) == 4000
    assert len(model.chains[-1]) == 3999
    assert max(len(each.events) for each in parts) < 5_000
    costs = [cost_of_a_turn(each.events) for each in parts[:-1]]
    assert sum(costs) / len(costs) < 10_000
    assert max(costs) < 1.25 * costs[0]


def cost_of_a_turn(events):
    """Return the bytes per turn, without the checkpoints that start and end the history."""
    last = [each for each in events if each.HasField("marker_recorded_event_attributes")][-1]
    turns = sum(each.HasField("activity_task_completed_event_attributes") for each in events)
    return (sum(each.ByteSize() for each in events[1:]) - last.ByteSize()) / turns


def reader():
    @tool(idempotent=True)
    def fetch() -> str:
        """Give a large page."""
        return BIG

    model = ScriptedModel(calls(("fetch", {})), lambda chain: chain[-1].text[-300:])
    return ReAct(model, tools=[fetch], max_result=len(BIG)), model


async def test_p13_a_5_mb_tool_result_goes_by_reference(on, id, store):
    agent, model = reader()
    async with on(agent, store=store) as runtime:
        await (await runtime.spawn(agent, "Read it", id=id)).result()
        assert model.chains[1][-1].text == BIG
        assert await size(runtime, id) < 100_000
    async with on() as runtime:
        with pytest.raises(Unreadable, match="keeps large values in a store"):
            await runtime.get(id, agent)


async def test_p13_with_no_store_a_large_result_or_message_fails_at_once_by_name(on):
    agent, _ = reader()
    async with on(agent, book := Book()) as runtime:
        told = (await (await runtime.spawn(agent, "Read it")).result()).output
        assert "the result of the task" in told
        assert "store=" in told
        ref = await runtime.spawn(book)
        with pytest.raises(Unstorable, match="the message has 5,000,"):
            await ref.call(Add(BIG))
        with pytest.raises(Unstorable, match="a step"):
            await runtime.spawn(book, BIG)
        assert await ref.call(Read()) == ()


async def test_with_no_store_a_step_that_is_too_large_ends_the_run_at_the_one_before(on, id):
    def grow(self, state, event, data):
        return keep(data=BIG if event.message == "big" else event.message)

    probe = Probe(grow)
    async with on(probe, work=False) as client:
        ref = await client.spawn(probe, id=id)
        for message in ("small", "big", "later"):  # These make one batch.
            await ref.cast(message)
        async with on(probe):
            with pytest.raises(Crashed, match="a step, with the data that it writes, has 5,000,"):
                await ref.result()
        assert (await client.store.snapshot(id, probe)).data == "small"


async def test_a_result_and_its_step_wait_for_a_store_that_is_away(on, tmp_path, monkeypatch):
    failed, put, starts = set(), BlobStore.put, []

    async def away_at_first(self, run, text, what="", tasks=1):
        if len(text) > 100_000 and what not in failed:
            failed.add(what)
            raise StoreError("the store is away")
        return await put(self, run, text, what, tasks)

    async def body(self, name):
        starts.append(name)
        return BIG[:100_000]

    monkeypatch.setattr(BlobStore, "put", away_at_first)
    async with on(book := Book(body), store=tmp_path / "values.db") as runtime:
        ref = await runtime.spawn(book)
        await ref.cast(Work("once"))
        assert await until(lambda: ref.call(Read()), within=30) == (BIG[:100_000],)
    assert (len(failed), starts) == (2, ["once"])


async def test_a_backlog_larger_than_a_workflow_task_is_worked_off(on, id, tmp_path):
    book, items = Book(), [f"{number:05}" * 9_000 for number in range(120)]
    async with on(book, work=False, store=tmp_path / "values.db") as client:
        ref = await client.spawn(book, id=id)
        for item in items:
            await ref.cast(Add(item))
        assert (await client.store.run(id)).unread == 120
        async with on(book, store=tmp_path / "values.db"):
            assert await ref.call(Read()) == tuple(items)
            assert await client.store.prune(0) == 0
    assert sql(str(tmp_path / "values.db"), "SELECT count(*) FROM clickpen_values") != [(0,)]


async def test_prune_deletes_the_values_of_a_run_that_temporal_does_not_have(on, id, tmp_path):
    async with on(store=(path := str(tmp_path / "values.db"))) as runtime:
        await runtime._durable.client.blobs.put(id, BIG[:100_000])
        assert [await runtime.store.prune(age) for age in (3600, 0)] == [0, 1]
    assert sql(path, "SELECT count(*) FROM clickpen_values") == [(0,)]


async def test_a_long_inbox_is_committed_every_few_steps(on, id, monkeypatch):
    monkeypatch.setattr("clickpen.temporal.workflows.BATCH_ITEMS", 1)
    async with on(book := Book(), work=False) as client:
        ref = await client.spawn(book, id=id)
        for item in range(12):
            await ref.cast(Add(item))
        async with on(book):
            assert await ref.call(Read()) == tuple(range(12))
        kinds = [each.WhichOneof("attributes") for each in await events(client, id)]
    assert max(len(list(run)) for kind, run in groupby(kinds) if "marker" in kind) <= 5


async def test_streamed_text_adds_no_events(on, id):
    heard = asyncio.Event()

    async def body(self, name):
        for batch in range(5):
            heard.clear()
            for number in range(100):
                self.progress(batch * 100 + number)
            await heard.wait()
        return name

    async with on(book := Book(body)) as runtime:
        ref, seen = await runtime.spawn(book, id=id), []
        stream = ref.stream()
        await ref.cast(Work("talk"))
        async for update in stream:
            if isinstance(update, Progress):
                seen.append(update.value)
                if len(seen) % 100 == 0:
                    heard.set()
            elif "Done(work)" in str(update):
                break
        assert seen == list(range(500))
        assert len(await events(runtime, id)) < 25
