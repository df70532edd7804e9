"""Temporal's own tools, the list and history of runs, and a cluster that cannot be used."""

import asyncio
import json
import zlib

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec

from clickpen import Budget, Decision, NotRunning, Stopped
from clickpen.flows import BudgetExceeded
from clickpen.store import StoreError
from clickpen.temporal import TemporalRuntime
from clickpen.temporal.client import TemporalClient
from tests.clusters import free_port
from tests.durable.machines import Add, Book, Read, Work, status_is, until
from tests.durable.test_forks import operator
from tests.temporal.histories import events, histories

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


async def test_state_and_status_are_in_the_workflows_memo(on, id, cluster):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.cast("ask")
        await until(ref.approvals)
        await ref.call(Read())
    shown = json.loads(cluster.run("workflow", "describe", "-w", id, "-o", "json").stdout)
    memo = shown["workflowExecutionInfo"]["memo"]["fields"]
    assert (memo["state"], memo["status"]) == ("open", "waiting")


async def test_cancelling_the_workflow_stops_the_run(on, id, cluster):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.call(Read())
        await asyncio.to_thread(cluster.run, "workflow", "cancel", "-w", id)
        with pytest.raises(Stopped):
            await ref.result()


async def test_terminating_the_workflow_fails_who_waits_and_frees_the_name(on, id, cluster):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id, name=id)
        await ref.cast("close")
        waiting = asyncio.create_task(ref.call(Add(1)))
        await asyncio.to_thread(cluster.run, "workflow", "terminate", "-w", id)
        with pytest.raises(NotRunning, match="terminated"):
            await waiting
        assert (await runtime.store.run(id)).status == "failed"
        assert (await runtime.get_or_spawn(id, book)).id != id


async def test_a_run_that_failed_goes_on_after_a_reset(on, id, cluster):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.call(Add("fine"))
        with pytest.raises(NotRunning):
            await ref.call(Add("poison"))
    async with on(Book(poison=lambda item: False)) as runtime:
        reset = "workflow", "reset", "-w", id, "--type", "LastWorkflowTask", "--reason", "mended"
        assert not (await asyncio.to_thread(cluster.run, *reset)).returncode
        ref = await runtime.get(id)
        await ref.cast(Work("again"))

        async def mended():
            return await ref.call(Read()) == ("fine", "poison", "again")

        await until(mended)


async def test_the_same_id_gives_the_same_run_unless_its_input_differs(on, id):
    async with on(book := Book()) as runtime:
        await (await runtime.spawn(book, "a", id=id)).cast("end")
        assert await (await runtime.spawn(book, "a", id=id)).result() == ("a",)
        with pytest.raises(ValueError, match="another input"):
            await runtime.spawn(book, "b", id=id)


async def test_history_and_fork_reach_back_through_earlier_histories(on, id):
    async with on(book := Book()) as runtime:
        ref, store = await runtime.spawn(book, id=id), runtime.store
        for item in range(40):
            await ref.call(Add(item))
        assert len(await histories(runtime, id)) > 2
        steps = await store.history(id)
        assert [step.number for step in steps] == list(range(1, len(steps) + 1))
        assert sum(step.event == "Call" for step in steps) == 40
        assert (await store.snapshot(id, book, 3)).data.items == (0, 1)
        with pytest.raises(LookupError, match="has no step 99"):
            await store.dump(id, 99)
        copy = await runtime.get(await store.fork(id, 3))
        assert await copy.call(Add("other")) == 3


async def test_with_no_worker_runs_are_listed_and_the_first_decision_stands(on, id):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id)
        await runtime.spawn(book)
        await ref.cast("ask")
        await until(ref.approvals)
    async with on() as runtime:
        (info,) = await until(lambda: runtime.store.runs(status="waiting"))
        assert (info.id, info.machine, info.approvals[0].name) == (id, "Book", "pay")
        assert len(await runtime.store.runs()) == 2
        both = [runtime.store.decide(id, Decision(said)) for said in (True, False)]
        told = await asyncio.gather(*both, return_exceptions=True)
        assert [isinstance(each, LookupError) for each in told].count(True) == 1
    async with on(book) as runtime:
        (decision,) = await (await runtime.get(id)).call(Read())
    assert decision.approved == isinstance(told[1], LookupError)


class Squeezed(PayloadCodec):
    async def encode(self, payloads):
        return [
            Payload(metadata={"encoding": b"z"}, data=zlib.compress(each.SerializeToString()))
            for each in payloads
        ]

    async def decode(self, payloads):
        return [Payload.FromString(zlib.decompress(each.data)) for each in payloads]


async def test_everything_passes_through_the_codec_of_a_users_client(cluster, id):
    converter = DataConverter(payload_codec=Squeezed())
    client = await Client.connect(cluster.address, data_converter=converter)
    async with TemporalRuntime(client, machines=[book := Book()]) as runtime:
        ref = await runtime.spawn(book, "a secret " * 20, id=id)
        await ref.cast(Work("a secret " * 20))
        assert await ref.call(Add("a secret " * 20)) > 1
        assert (await until(runtime.store.runs))[0].machine == "Book"
        raw = b"".join(each.SerializeToString() for each in await events(runtime, id))
    assert b"a secret a secret" not in raw


async def test_a_worker_starts_only_runs_of_its_listed_machines(on):
    async with on(Book()) as runtime:
        with pytest.raises(ValueError, match="list this Book"):
            await runtime.spawn(Book())


async def test_a_settings_file_that_is_broken_does_not_show_its_key(tmp_path, monkeypatch):
    (path := tmp_path / "temporal.toml").write_text('[profile.default]\napi_key = "not-for-logs\n')
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(path))
    with pytest.raises(StoreError, match="line 2") as raised:
        await TemporalRuntime(f"127.0.0.1:{free_port()}").__aenter__()
    assert "not-for-logs" not in str(raised.value)


async def test_a_signal_that_is_typed_by_hand_is_dropped(on, id):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id)
        handle = runtime._durable.client.sdk.get_workflow_handle(id)
        for args in [], ["hello"], [1, 2], [{"message": "hello"}]:
            await handle.signal("post", args=args)
        assert await ref.call(Add(1)) == 1


async def test_a_history_is_read_on_though_the_server_refuses_its_page_token(on, id):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.call(Add("before"))
        steps = len(await runtime.store.history(id))
        runtime.store._histories[id]._page_token = b"invalid"
        await ref.call(Add("after"))
        assert len(await runtime.store.history(id)) == steps + 1


async def test_a_spawn_that_is_cancelled_leaves_no_name_without_its_run(on, id, monkeypatch):
    async def cancelled(*arguments):
        spawning.cancel()
        await asyncio.sleep(0)
        return await start(*arguments)

    start = TemporalClient.start
    monkeypatch.setattr(TemporalClient, "start", cancelled)
    async with on(book := Book()) as runtime:
        await asyncio.wait([spawning := asyncio.create_task(runtime.spawn(book, name=id))])
        assert await asyncio.wait_for(runtime.whereis(id), 10)


async def test_a_run_that_was_done_is_read_anew_after_a_reset(on, id, cluster):
    async with on(book := Book()) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.call(Read())
        await ref.cast("end")
        await runtime._durable.client.sdk.get_workflow_handle(id).result()
        await status_is(runtime, id, "done")
        reset = "workflow", "reset", "-w", id, "--type", "FirstWorkflowTask", "--reason", "again"
        done = await asyncio.to_thread(cluster.run, *reset, "--reapply-exclude", "All")
        assert not done.returncode
        assert (await runtime.store.run(id)).status == "idle"


async def test_a_cluster_or_namespace_that_is_not_there_is_named(cluster, monkeypatch):
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "nowhere")
    with pytest.raises(StoreError, match="nowhere is not found"):
        await TemporalRuntime(cluster.address).__aenter__()
    monkeypatch.setenv("TEMPORAL_API_KEY", "not-for-any-log")
    monkeypatch.setenv("TEMPORAL_ADDRESS", address := f"127.0.0.1:{free_port()}")
    with pytest.raises(StoreError, match=f"cannot reach Temporal at {address}") as raised:
        await TemporalRuntime().__aenter__()
    assert "not-for-any-log" not in str(raised.value)


async def test_the_budget_of_a_fork_runs_again_after_an_approval(on, id):
    async with on(machine := Budget(operator(seconds=50), seconds=8)) as runtime:
        await until((await runtime.spawn(machine, "go", id=id)).approvals)
        fork = await runtime.get(await runtime.store.fork(id))
        await until(fork.approvals)
        await fork.approve()
        with pytest.raises(BudgetExceeded, match="8 seconds"):
            await fork.result()
