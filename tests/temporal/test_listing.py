"""Lists of runs come from the visibility search, with and without our search attributes."""

import asyncio

import pytest
from temporalio.client import Client

from clickpen.flows import GetChain
from clickpen.store.listing import RunQuery
from clickpen.temporal import TemporalRuntime, visibility
from clickpen.temporal.store import TemporalStore
from tests.durable.machines import Book, Read, until
from tests.store.test_last_errors import desk, say

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


async def test_the_server_filters_and_runs_from_before_the_attributes_are_found(
    cluster, id, monkeypatch
):
    async def run(*arguments):
        done = await asyncio.to_thread(cluster.run, "operator", *arguments, "--namespace", id)
        assert not done.returncode, done.stderr

    await run("namespace", "create")
    client = await Client.connect(cluster.address, namespace=id)
    machines = {"a": Book(), "b": Book()}
    async with TemporalRuntime(client, machines=machines) as runtime:
        await (await runtime.spawn(machines["a"], id="old")).cast("close")
    names = "--name", "ClickpenStatus", "--name", "ClickpenState"
    await run("search-attribute", "create", *names, "--type", "Keyword", "--type", "Keyword")
    await until(lambda: visibility.has_search_attributes(client))
    looked_at, from_memo = [], TemporalStore._info_from_memo

    async def noting(self, workflow):
        looked_at.append(workflow.id)
        return await from_memo(self, workflow)

    monkeypatch.setattr(TemporalStore, "_info_from_memo", noting)
    async with TemporalRuntime(client, machines=machines) as runtime:
        messages = {"closed": "close", "asks": "ask", "done": "end", 'it\'s "50%"': "end"}
        for run_id, message in messages.items():
            await (await runtime.spawn(machines["a"], id=run_id)).cast(message)
        ref = await runtime.spawn(machines["b"], id="other")
        for _ in range(15):  # It continues as new, and keeps its attributes.
            await ref.call(Read())
        await ref.cast("close")

        async def counted():
            counts = await visibility.count_by_status(runtime._durable.client)
            return {s: n for s, n in counts.items() if n} == {
                "done": 2,
                "open": 1,
                "waiting": 1,
                "idle": 2,
            }

        async def finds(expected, scanned=(), **filters):
            async def check():
                looked_at.clear()
                return {run.id for run in await runtime.store.runs(**filters)} == expected

            await until(check)
            assert set(looked_at) == {*expected, *scanned}

        await until(counted)
        await finds({"old", "closed", "other"}, state="closed")
        await finds({"asks"}, ["old"], status="waiting")
        await finds({"done", 'it\'s "50%"'}, status="done")
        await finds({"other"}, machine="b")
        await finds({'it\'s "50%"'}, prefix="it's \"50%")
        await finds(set(), status="unreadable")
        monkeypatch.setattr(runtime._durable.client, "describe", None)  # No run costs a request.
        assert len(await runtime.store.runs(status="idle", limit=3, offset=1)) == 2


async def test_the_overview_has_the_cause_while_a_last_turn_has_failed(on, id):
    machine = desk()
    async with on(machine) as runtime:

        async def lists(cause):
            async def check():
                page = await runtime.store._overview(RunQuery(), 9, 0)
                is_idle = [run.status for run in page.runs] == ["idle"]
                return is_idle and all(
                    cause in (run.turn_error or "no failure")
                    for run in (page.runs[0], await runtime.store.run(id))
                )

            await until(check)

        await say(ref := await runtime.spawn(machine, id=id), "error", GetChain())
        await lists("the model is gone")
        await say(ref, "a secret")
        await lists("it has a secret")
        await say(ref, "hello")
        await lists("no failure")
