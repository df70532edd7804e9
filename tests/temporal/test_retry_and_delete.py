"""A failed run is retried, and any run deleted, as in a store."""

import asyncio

import pytest

from clickpen import Crashed, NotRunning
from clickpen.core.errors import NameTaken
from clickpen.supervision import Supervisor
from tests.durable.machines import Add, Book, Read, Work, status_is, until

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


def mended():
    return Book(poison=lambda item: False)


async def listed(runtime, expected, **filters):
    async def check():
        return [(run.id, run.status) for run in await runtime.store.runs(**filters)] == expected

    await until(check)


@pytest.mark.parametrize(("skip", "items"), [(False, (1, "poison", 2)), (True, (1, 2))])
async def test_a_failed_run_goes_on_with_its_name_messages_and_history(on, id, skip, items):
    async with on(book := Book(), work=False) as client:
        ref = await client.spawn(book, id=id, name=id)
        for item in (1, "poison", 2):
            await ref.cast(Add(item), id=f"add {item}")
        async with on(book) as runtime:
            await listed(runtime, [(id, "failed")], status="failed")
    async with on(mended()) as runtime:
        await asyncio.gather(runtime.retry(id, skip=skip), runtime.retry(id, skip=skip))
        ref = await runtime.whereis(id)
        await ref.cast(Add(1), id="add 1")
        assert await ref.call(Read()) == items
        steps = await runtime.store.history(id)
        assert [step.number for step in steps] == list(range(1, len(steps) + 1))
        assert [step.event for step in steps].count("Retried") == 1
        await listed(runtime, [], status="failed")
        await listed(runtime, [(id, "idle")])
        with pytest.raises(ValueError, match="not failed or parked"):
            await runtime.retry(id)


@pytest.mark.parametrize("safe", [True, False])
async def test_the_task_that_failed_runs_again_only_if_that_is_safe(on, id, safe):
    calls = []

    async def body(self, name):
        calls.append(self.idempotency_key)
        if len(calls) == 1:
            raise ConnectionError("the service is down")
        return name

    async with on(book := Book(body)) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.cast(Work("job", safe))
        with pytest.raises(Crashed):
            await ref.result()
        ref = await runtime.retry(id)
        if safe:
            assert await until(lambda: ref.call(Read())) == ("job",)
        else:
            with pytest.raises(Crashed, match="the service is down"):
                await ref.result()
    assert calls == calls[:1] * (2 if safe else 1)


async def test_a_message_that_fails_a_retry_too_can_still_be_skipped(on, id):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.cast(Add("poison"))
        for skip in (False, False, True):
            with pytest.raises(Crashed, match="that is poison"):
                await ref.result()
            ref = await runtime.retry(id, skip=skip)
        assert await ref.call(Read()) == ()


async def test_a_terminated_run_goes_on_and_its_unsafe_task_is_not_repeated(on, id):
    calls = []

    async def body(self, name):
        calls.append(name)
        await asyncio.Event().wait()

    async with on(book := Book(body), grace=0) as runtime:
        await (await runtime.spawn(book, "kept", id=id, name=id)).cast(Work("pay"))
        await until(lambda: calls)
        await runtime._durable.client.sdk.get_workflow_handle(id).terminate()
        other = await runtime.spawn(book, name=id)
        with pytest.raises(NameTaken):
            await runtime.retry(id)
        await other.stop()
        assert await (await runtime.retry(id)).call(Read()) == ("kept", "OutcomeUnknown")
    assert calls == ["pay"]


async def test_a_parked_child_is_retried(on, id):
    async with on(top := Supervisor({id: Book()})) as runtime:
        await runtime.spawn(top, id=id)
        await (await runtime.whereis(id)).cast(Add("poison"))
        await status_is(runtime, id, "parked")
    async with on(Supervisor({id: mended()})) as runtime:
        await runtime.retry(id)
        await status_is(runtime, id, "idle")
        assert await (await runtime.whereis(id)).call(Read()) == ("poison",)


async def test_delete_removes_every_history_and_large_value_and_frees_the_name(on, id, tmp_path):
    async with on(book := Book(), store=tmp_path / "values.db") as runtime:
        client = runtime._durable.client
        ref = await runtime.spawn(book, "x" * 100_000, id=id, name=id)
        neighbour = await runtime.spawn(book, id=id + "2")
        for item in range(20):
            await ref.call(Add(item))

        async def histories():
            return (await client.sdk.count_workflows(f"WorkflowId = '{id}'")).count

        async def values():
            return await client.blobs.store._db_thread.read(
                lambda db: db.rows("SELECT 1 FROM clickpen_values")
            )

        async def none_left():
            return not await histories()

        assert await histories() > 1
        assert await values()
        waiting = asyncio.create_task(ref.result())
        await runtime.store.delete(id)
        with pytest.raises(NotRunning):
            await waiting
        with pytest.raises(LookupError):
            await runtime.store.delete(id)
        await until(none_left)
        assert not await values()
        assert await neighbour.call(Read()) == ()
        assert await (await runtime.spawn(book, "new", id=id, name=id)).call(Read()) == ("new",)
