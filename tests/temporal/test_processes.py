"""Real workers and commands, and a server that is killed."""

import asyncio
import contextlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from clickpen.temporal import TemporalRuntime
from tests.clusters import BRISK, free_port, running
from tests.durable.machines import Book, Read, Work, until
from tests.inspector.desk import desk
from tests.serve.served import events_of
from tests.stores import connect, sql

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]

ROOT = Path(__file__).parents[2]
DESK = f"{ROOT}/tests/inspector/desk.py:desk"


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_DB", path := str(tmp_path / "shop.db"))
    return path


@contextlib.contextmanager
def process(*arguments, cwd=ROOT):
    """Start a process, and yield it with the first line that it prints."""
    command = [sys.executable, "-m", *map(str, arguments)]
    how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=cwd, **how) as started:
        try:
            yield started, started.stdout.readline()
        finally:
            started.kill()


@contextlib.contextmanager
def two_workers(cluster, folder):
    worker = "tests.temporal.worker", cluster.address, folder
    with process(*worker) as (first, said), process(*worker) as (second, too):
        assert said == too == "ready\n"
        yield {first.pid: first, second.pid: second}


async def clickpen(*arguments, cwd):
    command = [sys.executable, "-m", "clickpen", *arguments, "--json"]
    done = await asyncio.to_thread(subprocess.run, command, capture_output=True, cwd=cwd)
    return done.returncode, json.loads(done.stdout)


async def test_the_desk_survives_a_server_restart_and_a_worker_killed_mid_tool(id, shop, tmp_path):
    with (
        running(tmp_path / "temporal.db", **BRISK) as cluster,
        two_workers(cluster, tmp_path) as workers,
    ):
        async with TemporalRuntime(cluster.address, work=False, lease=2) as client:
            ref = await client.spawn(desk, id=id)
            await ref.cast("Please refund order 1042", id="first")
            await ref.cast("thanks", id="second")
            (asked,) = await until(ref.approvals, within=60)

            cluster.kill()
            await asyncio.to_thread(cluster.start)
            assert await ref.approvals() == [asked]

            async def who_has_the_tool():
                found = await client._durable.client.describe(id)
                begun = [
                    each.last_worker_identity for each in found.raw_description.pending_activities
                ]
                return any(begun) and int(begun[0].partition("@")[0])

            with connect(shop) as db:
                db.execute("BEGIN EXCLUSIVE")  # This blocks the tool.
                await ref.approve(by="ops")
                workers[await until(who_has_the_tool, within=60)].kill()

            assert await ref.call("bye") == "Hello! How can I help?"
            await ref.cast("Please refund order 1042", id="first")
            await ref.call("hello")
            said = [each.text for each in (await client.store.snapshot(id, desk)).data.chain]
            events = [step.event for step in await client.store.history(id)]
    refunded = "Refunded $249.00 on order 1042."
    assert said[:5] == ["Please refund order 1042", "", refunded, f"All set. {refunded}", "thanks"]
    assert said[6::2] == ["bye", "hello"]
    assert events.count("Restarted") == 1
    assert sql(shop, "SELECT order_id, cents FROM refunds") == [(1042, 24900)]


async def test_an_unsafe_task_whose_worker_is_killed_is_not_run_again(
    on, id, shop, cluster, tmp_path
):
    charges = tmp_path / "charges"
    charges.touch()
    with two_workers(cluster, tmp_path) as workers:
        async with on(work=False) as client:
            ref = await client.spawn(Book(), id=id)
            await ref.cast(Work("charge"))
            workers[int(await until(charges.read_text, within=30))].kill()
            assert await until(lambda: ref.call(Read()), within=60) == ("OutcomeUnknown",)
    assert len(charges.read_text().split()) == 1


async def test_the_commands_serve_list_show_and_decide(id, shop, cluster, tmp_path):
    where = "--temporal", cluster.address
    with process("clickpen", "serve", DESK, "--port", 0, *where, cwd=tmp_path) as (server, said):
        url = re.search(r"http://\S+", said)[0]
        async with httpx2.AsyncClient(base_url=url, trust_env=False, timeout=30) as web:
            (await web.post("/runs", json={"id": id})).raise_for_status()
            for _ in range(2):
                asked = {"message": "Please refund order 1042"}
                (await web.post(f"/runs/{id}/cast", json=asked)).raise_for_status()

            async def listed():
                return (await web.get("/inspector/runs?status=waiting")).json()["runs"]

            assert (await until(listed, within=30))[0]["waits"] == "refund"
            (await web.get(f"/inspector/step?run={id}&step=2")).raise_for_status()
            steps = (await web.get(f"/runs/{id}/history?after=1&limit=2")).json()
            assert [step["number"] for step in steps] == [2, 3]
            heard = []
            async with web.stream("GET", f"/runs/{id}/events?after=1") as response:
                events = events_of(response)
                for _ in range(3):  # what it has missed, and then two steps as they are taken
                    async for number, kind, _ in events:
                        heard += [int(number)] if kind == "step" else []
                        if kind == "status":
                            break
                    await web.post(f"/runs/{id}/call", json={"type": "GetChain"})
            assert heard == list(range(2, heard[-1] + 1))
        server.send_signal(signal.SIGTERM)
        assert server.wait(30) == 0

    _, runs = await clickpen("runs", "--status", "waiting", *where, cwd=tmp_path)
    assert [run["id"] for run in runs["output"]] == [id]
    assert (await clickpen("deny", id, "--why", "not yet", *where, cwd=tmp_path))[0] == 0
    assert (await clickpen("approve", id, *where, cwd=tmp_path))[0] == 1  # no worker has acted
    with process("clickpen", "worker", DESK, *where, cwd=tmp_path) as (worker, said):
        assert f"Temporal at {cluster.address}" in said
        async with TemporalRuntime(cluster.address) as client:
            ref = await client.get(id, desk)
            await until(ref.approvals, within=30)
            assert (await clickpen("approve", id, *where, cwd=tmp_path))[0] == 0
            await ref.call("bye")
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(30) == 0
    _, shown = await clickpen("show", id, *where, cwd=tmp_path)
    assert re.search("not yet.*Refunded", json.dumps(shown["output"]["chain"]))
    assert [path.name for path in tmp_path.iterdir()] == ["shop.db"]


@pytest.mark.parametrize("command", [["runs"], ["worker", DESK], ["serve", DESK, "--port", "0"]])
async def test_a_cluster_that_is_out_of_reach_is_an_error_that_names_it(command, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    status, told = await clickpen(*command, "--temporal", address, cwd=tmp_path)
    assert status == 1
    assert f"cannot reach Temporal at {address}" in told["error"]
