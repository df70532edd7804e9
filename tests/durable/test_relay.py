"""Progress reaches the streams of a process that does not hold the run."""

import asyncio

import pytest

from clickpen import Conversation, Done, Guardrail, Runtime
from clickpen.core.updates import Gap, Progress, Transition
from clickpen.store import transient
from tests.durable.machines import Book, Read, Work, until
from tests.serve.served import events_of, listening
from tests.stores import behind_pgbouncer
from tests.streamer import ANSWER, streamer

pytestmark = pytest.mark.real_time


async def count(runtime, table):
    query = f"SELECT count(*) FROM clickpen_{table}"
    return (await runtime.store._db_thread.read(lambda db: db.row(query)))[0]


async def test_a_stream_has_the_same_updates_whoever_holds_the_run(store):
    async def updates(runtime, id):
        stream = (await runtime.spawn(streamer(), "Where?", id=id)).stream()
        return [
            str(u) if isinstance(u, Transition) else (type(u), u.value)
            async for u in stream
            if isinstance(u, Transition) or hasattr(u, "attempt")
        ]

    async with Runtime(store=store) as alone:
        local = await updates(alone, "local")
        assert not await count(alone, "progress")
    async with (
        Runtime(store=store, machines=[streamer()]),
        Runtime(store=store, max_runs=0) as front,
    ):
        remote = await updates(front, "remote")
    kinds = {update[0].__name__ for update in local if isinstance(update, tuple)}
    assert kinds == {"Progress", "Reasoning", "PartialOutput", "ToolProgress"}
    assert remote == local


async def test_progress_comes_while_the_task_runs_and_only_while_someone_listens(
    store, monkeypatch
):
    go = asyncio.Queue()

    async def body(self, name):
        while (value := await go.get()) is not None:
            self.progress(value)
        return name

    async with Runtime(store=store) as owner, Runtime(store=store) as other:
        await (ref := await owner.spawn(book := Book(body), id="a")).cast(Work("job"))
        own = ref.stream()
        go.put_nowait("unheard")
        await until(go.empty)
        await ref.call(Read())
        assert not await count(owner, "progress")
        stream = (await other.get("a", book)).stream()
        tapped = lambda: owner._durable.worker.views.get("a").publishers["a"].tap  # noqa: E731
        await until(tapped)
        for value in ("one\n", object(), "x" * 1_000_000, "two"):
            go.put_nowait(value)
        seen = [await anext(stream) for _ in range(3)]
        assert seen == [Progress("one\n", "work", 1), Gap(2), Progress("two", "work", 1)]
        del stream
        monkeypatch.setattr(transient, "PROGRESS_LIFE", 0)
        other._durable.worker.relay._next_sweep = 0
        await until(lambda: not tapped())
        go.put_nowait("unheard too")
        go.put_nowait(None)
        await until(lambda: ref.call(Read()))
        await ref.cast("end")
        assert [update async for update in own][-1] == Done(("job",))
        assert not await count(owner, "progress")


async def test_tokens_reach_the_client_of_a_server_that_does_not_hold_the_run(store):
    def talk():
        return Conversation(streamer())

    async with Runtime(store=store) as owner, listening(talk(), store) as client:
        ref = await owner.spawn(talk(), id="a")
        async with client.stream("GET", "/runs/a/events") as response:
            await until(lambda: owner._durable.worker.views.get("a").publishers["a"].tap)
            await ref.cast("Where?")
            async for _, kind, data in events_of(response):
                if kind == "progress":
                    assert data["value"] == ANSWER
                    break
        assert owner._durable.worker.loaded("a")


async def test_tokens_that_a_guardrail_withholds_are_not_relayed(store):
    def guarded():
        return Guardrail(streamer(), output=[lambda output: None])

    async with (
        Runtime(store=store, machines=[guarded()]),
        Runtime(store=store, max_runs=0) as front,
    ):
        updates = [u async for u in (await front.spawn(guarded(), "Where?")).stream()]
        assert isinstance(updates[-1], Done) and await count(front, "listeners")
        assert not [update for update in updates if isinstance(update, Progress)]
        assert not await count(front, "progress")


async def test_progress_and_reports_pass_through_pgbouncer(postgres):
    with behind_pgbouncer(postgres) as store:
        async with (
            Runtime(store=store, machines=[streamer()]),
            Runtime(store=store, max_runs=0) as front,
        ):
            stream = (await front.spawn(streamer(), "Where?")).stream()
            assert [u.value async for u in stream if isinstance(u, Progress)] == [ANSWER]
            assert await until(lambda: count(front, "reports")) == 1
            assert (await front.store._stats()).runs["done"] == 1
