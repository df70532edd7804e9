"""The commands for a fleet: a worker's options, `workers`, and `retry --all`."""

import asyncio
import re
import signal
import socket
import time
import uuid
from pathlib import Path

import httpx2
import pytest

from clickpen import Crashed, Runtime
from tests.cli.command import one_line, posix, started
from tests.durable.machines import Add, Book, Read, Work, doomed, until
from tests.serve.served import TOKEN
from tests.stores import sql

ROOT = Path(__file__).parents[2]
BOOKS = f"""
import sys
sys.path.append({str(ROOT)!r})
from tests.durable.machines import Book

book = Book(poison=lambda item: False)
"""

pytestmark = pytest.mark.real_time


@pytest.fixture(autouse=True)
def books(cli):
    Path("books.py").write_text(BOOKS)


@pytest.fixture(params=["sqlite", "temporal"])
def place(request, monkeypatch):
    """The command's options for where the runs are, and a function that opens a runtime there."""
    if request.param == "sqlite":
        return [], lambda *machines: Runtime(store="runs.db", machines=machines)
    from clickpen.temporal import TemporalRuntime

    monkeypatch.setenv("CLICKPEN_TASK_QUEUE", uuid.uuid4().hex)
    address = request.getfixturevalue("cluster").address
    return ["--temporal", address], lambda *machines: TemporalRuntime(address, machines=machines)


@pytest.mark.in_memory
def test_retry_all_reopens_the_runs_that_match_and_leaves_them_to_workers(cli, place):
    (where, opened), tag = place, uuid.uuid4().hex
    a, b, outage = ids = [f"{name}-{tag}" for name in ("a", "b", "outage")]

    async def down(self, name):
        raise ConnectionError("the service is down")

    async def fail():
        async with opened(book := Book(down)) as runtime:
            for id, message in zip(
                ids, [Add("poison"), Add("poison"), Work("job", True)], strict=True
            ):
                await (ref := await runtime.spawn(book, id=id)).cast(message)
                with pytest.raises(Crashed):
                    await ref.result()

            async def listed():
                return len(await runtime.store.runs(status="failed")) == 3

            await until(listed)

    async def items(id):
        async with opened(Book(poison=lambda item: False)) as runtime:
            ref = await runtime.get(id)
            return await until(lambda: ref.call(Read()))

    def retry(*options):
        return cli("retry", "--all", "books.py:book", *where, *options, "--json")

    asyncio.run(fail())
    assert retry("--dry-run", "--since", "1h").json["output"]["retried"] == ids
    for none in (["--since", "0s"], ["--status", "parked"], ["--state", "closed"]):
        assert retry(*none).json["output"]["retried"] == []
    refused = retry("--error", "service is down", "--skip")
    assert refused.returncode == 1 and "none to skip" in refused.json["output"]["refused"][outage]
    assert retry("--error", "POISON").json["output"]["retried"] == [a, b]
    assert cli("show", a, *where, "--json").json["output"]["status"] == "running"
    assert asyncio.run(items(b)) == ("poison",)
    assert cli("retry", outage, "books.py:book", *where).returncode == 0
    assert asyncio.run(items(outage)) == ("job",)
    assert cli("delete", a, *where).returncode == 0
    assert "there is no run" in one_line(cli("show", a, *where), 1)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("retry", "either a run's id, or --all"),
        ("retry a --all books.py:book", "either a run's id, or --all"),
        ("retry a books.py:book --dry-run", "go with --all"),
        ("retry --all books.py:book --since 2", "--since is a number and s, m, h or d"),
        ("worker books.py:book --lease 0", "--lease is a number of seconds"),
        ("serve books.py:book --lease nan", "--lease is a number of seconds"),
        ("worker books.py:book --max-runs 1 --temporal {own}", "--max-runs is for a store"),
        ("workers --temporal {own}", "temporal task-queue describe"),
        ("worker books.py:book --port 0 --host 0.0.0.0", "could read the metrics"),
    ],
)
def test_wrong_usage_is_explained(cli, arguments, error):
    with socket.create_server(("127.0.0.1", 0)) as own:
        arguments = arguments.format(own=f"127.0.0.1:{own.getsockname()[1]}")
        assert error in one_line(cli(*arguments.split()), 2)


@posix
def test_a_worker_serves_health_and_metrics_and_is_listed(cli):
    options = "--port", "0", "--token", TOKEN, "--lease", "30", "--max-runs", "7"
    with started("worker", "books.py:book", *options) as process:
        assert "serving Book" in process.stderr.readline()
        url = re.search(r"(http\S+)/health", process.stderr.readline())[1]
        with httpx2.Client(base_url=url, verify=False) as client:
            assert client.get("/health").json() == {"status": "ok"}
            assert client.get("/metrics").status_code == 401
            client.headers["Authorization"] = f"Bearer {TOKEN}"
            assert 'clickpen_runs{status="done"} 0' in client.get("/metrics").text
            assert {client.get(path).status_code for path in ("/", "/runs", "/openapi.json")} == {
                404
            }
        while not (worker := cli("workers", "--json").json["output"][0])["pid"]:
            time.sleep(0.05)
        assert (worker["pid"], worker["status"], worker["max_runs"]) == (process.pid, "alive", 7)
        assert sql("runs.db", "SELECT lease FROM clickpen_workers")[0][0] > time.time() + 15
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 0
    assert "there are no workers" in cli("workers").stderr


def test_a_dead_worker_is_listed_with_what_it_holds(cli):
    async def die():
        async with doomed("runs.db") as runtime:
            for id in "ba":
                await runtime.spawn(Book(), id=id)
            return runtime._durable.worker.id

    id = asyncio.run(die())
    while "silent" not in (listed := cli("workers").stdout):
        time.sleep(0.05)
    assert listed.splitlines()[1].split() == [id, "silent", *"---2--", "Book:", "2"]
    assert cli("workers", id).stdout == "a\nb\n"
    assert "no worker 'other'" in one_line(cli("workers", "other"), 1)
