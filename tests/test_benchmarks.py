"""The benchmarks run, and do the work that they claim. How fast is not a matter for tests."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import explore, sse, waiting
from benchmarks.durable import ours, trial
from benchmarks.peers.durable import sqlite_full
from tests.stores import sql

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


def figures(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments, "--json"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
    return json.loads(printed.splitlines()[-1])


def test_durable_has_the_same_figures_and_sync_level_for_each_contender():
    found = figures("durable", "20", "--peer", "sqlite-full")
    assert list(found) == ["clickpen", "sqlite-full"]
    assert found["clickpen"].keys() == found["sqlite-full"].keys()
    for each in found.values():
        assert (each["steps"], each["journal_mode"], each["synchronous"]) == (20, "wal", "FULL")


async def test_each_durable_step_is_committed_before_the_next_begins(tmp_path, monkeypatch):
    path, committed = str(tmp_path / "run.db"), []

    def message(number):
        committed.append(sql(path, "SELECT count(*) FROM clickpen_steps")[0][0])
        return trial.message(number)

    monkeypatch.setattr(ours, "message", message)
    await ours.clickpen(path, 50)
    assert committed == list(range(1, 51))


async def test_a_contender_that_loses_a_message_has_no_figures():
    async def careless(path, steps):
        done = await sqlite_full(path, steps)
        return done._replace(messages=done.messages[1:])

    with pytest.raises(AssertionError, match="not come back"):
        await trial._once(careless, 5)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_waiting_wakes_one_of_its_runs_and_counts_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "IDLE", 0.01)
    await waiting.fill(path := str(tmp_path / "runs.db"), 150)
    assert (await waiting.start(path, 150))["rss_mb"] > 0
    assert sql(path, "SELECT count(*) FROM clickpen_runs WHERE due > started + 1e6") == [(150,)]
    with pytest.raises(AssertionError, match="does not have 151 runs"):
        await waiting.start(path, 151)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_explore_searches_as_far_as_it_is_asked():
    found = await explore.search(100)
    assert 100 <= found["situations"] < 150 < found["steps"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_sse_has_every_client_resume_and_hear_everything(monkeypatch):
    monkeypatch.setattr(sse, "STEPS", 10)
    found = await sse.follow("clickpen", 20)
    assert (found["events"], found["resumed"]) == (200, 20)


@pytest.mark.parametrize("heard", [[0, 2], [0, 2, 1], [0, 1, 1, 2]])
def test_sse_has_no_figures_if_an_event_is_lost_out_of_order_or_repeated(heard):
    with pytest.raises(AssertionError, match="1 of 2 clients"):
        sse.check([[0, 1, 2], heard], 3)
