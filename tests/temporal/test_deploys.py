"""Workers come and go, and their code changes, while runs are open."""

import asyncio
import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from clickpen import Cast, NotRunning, goto, state, task
from clickpen.temporal.workflows import ChildWorkflow, RunWorkflow
from tests.durable.machines import Add, Book, Notes, Read, Work, noted, until
from tests.temporal.histories import events

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]

FAILED = "workflow_task_failed_event_attributes"


class Changed(Book):
    """To add an item now takes a task and a change of state, which no replay would agree with."""

    @state(to=["closed"])
    def open(self, event, data):
        match event:
            case Cast(Add(item)):
                return goto(self.closed, task(self.work, item.upper()))
        return self._anywhere(event, data)


class Newer(Book):
    data_version = 2

    def migrate(self, version, state, data):
        return state, noted(Notes(data["items"]), "migrated")


async def test_a_changed_state_function_takes_over_an_open_run(on, id):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.cast(Add("old"))
        assert await ref.call(Read()) == ("old",)
    async with on(machines={"Book": Changed()}) as runtime:
        ref = await runtime.get(id)
        await ref.cast(Add("new"))

        async def added():
            return await ref.call(Read()) == ("old", "NEW")

        await until(added)
        assert not [e for e in await events(runtime, id) if e.HasField(FAILED)]


async def test_an_old_worker_leaves_a_newer_run_whole_and_says_why(on, id):
    newer = {"Book": Newer()}
    async with on(book := Book()) as runtime:
        await runtime.spawn(book, "first", id=id)
    async with on(machines=newer) as runtime:
        await (await runtime.get(id)).call(Add("second"))
    async with on(machines=newer, work=False) as client:
        ref = await client.get(id)
        async with on(book):
            await ref.cast(Add("third"))

            async def refusals():
                return [str(e) for e in await events(client, id) if e.HasField(FAILED)]

            assert "data_version 2, and here is 1" in (await until(refusals))[0]
        async with on(machines=newer):
            assert await ref.call(Read()) == ("first", "migrated", "second", "third")


async def test_leaving_finishes_an_unsafe_task_and_hands_over_a_safe_one(on, id):
    started, leaving = [], asyncio.Event()

    async def body(self, name):
        started.append((name, self.idempotency_key))
        if name == "unsafe":
            await leaving.wait()
        elif not leaving.is_set():
            try:
                await asyncio.Event().wait()
            finally:
                leaving.set()
        return name

    async with on(book := Book(body)) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.cast(Work("unsafe"))
        await ref.cast(Work("safe", True))
        await until(lambda: len(started) == 2)
    async with on(book) as runtime:
        ref = await runtime.get(id)

        async def both():
            return set(await ref.call(Read())) == {"safe", "unsafe"}

        await until(both, within=30)
    assert sorted(started) == [("safe", f"{id}~2")] * 2 + [("unsafe", f"{id}~1")]


async def test_leaving_by_a_cancellation_fails_all_waiters(on):
    waiting, began, go, finished = [], asyncio.Event(), asyncio.Event(), []

    async def body(self, name):
        began.set()
        await go.wait()
        finished.append(name)

    async def stay():
        async with on(book := Book(body)) as runtime:
            ref = await runtime.spawn(book)
            await ref.cast(Work("unsafe"))
            await ref.cast("close")
            waits = ref.result(), ref.call(Add(1)), asyncio.to_thread(ref.call_sync, Add(2))
            waiting.extend(map(asyncio.create_task, waits))
            await asyncio.Event().wait()

    staying = asyncio.create_task(stay())
    await until(lambda: waiting and began.is_set())
    staying.cancel()
    asyncio.get_running_loop().call_later(0.2, go.set)
    await asyncio.wait([staying])
    told = await asyncio.gather(*waiting, return_exceptions=True)
    assert (finished, list(map(type, told))) == (["unsafe"], [NotRunning] * 3)


@pytest.mark.parametrize("path", sorted(Path(__file__).with_name("formats").glob("*.json")))
async def test_the_histories_of_each_release_replay(path):
    replayer = Replayer(
        workflows=[RunWorkflow, ChildWorkflow], workflow_runner=UnsandboxedWorkflowRunner()
    )
    saved = json.loads(path.read_text())
    assert len(saved) >= 3
    for id, history in saved:
        await replayer.replay_workflow(WorkflowHistory.from_json(id, history))
