"""The benchmarks run, and do the work that they claim. How fast is not a matter for tests."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import crowd, explore, idle, rules, soak, sse, waiting
from benchmarks.durable import ours, trial
from benchmarks.peers.durable import sqlite_full
from benchmarks.peers.react_http import sdk_post
from benchmarks.react import ours as adder
from benchmarks.react.trial import checked
from benchmarks.react_http import ours as over_http
from benchmarks.react_http.server import serving
from benchmarks.steps import ours as counter
from benchmarks.steps import trial as counting
from clickpen import Runtime
from clickpen.runtime import Transition
from tests.stores import sql

pytestmark = [pytest.mark.benchmark, pytest.mark.real_time, pytest.mark.in_memory]
linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def figures(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments, "--json"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parent.parent)
    return json.loads(printed.splitlines()[-1])


def test_clickpen_is_measured_alone_and_with_cached_bytecode(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    found = figures("imports", "1", "--peer", "none")
    assert list(found) == ["clickpen"]
    assert list(found["clickpen"]) == ["workload", "peer", "cpu_ms", "wall_ms"]


def test_each_request_of_a_backlog_is_answered():
    found = figures("backlog", "150")["clickpen"]
    assert found["answered"] == 150 and found["cpu_ms"] > 0 < found["cpu_ms_at_100"]


async def test_each_of_the_steps_is_a_message_and_a_change_of_state():
    async with Runtime() as runtime:
        ref = await runtime.spawn(counter.Counter(4))
        stream = ref.stream()
        for _ in range(4):
            await ref.cast("step")
        moves = [each async for each in stream if isinstance(each, Transition)]
    assert [each.source for each in moves[1:]] == ["a", "b", "a", "b"]
    await counting.checked(counter.clickpen(10), 10)
    with pytest.raises(AssertionError, match="12 steps have counted to 10"):
        await counting.checked(counter.clickpen(10), 12)


async def test_an_agent_has_figures_only_if_it_runs_its_tools_and_quotes_the_last():
    async def guess():
        return "done 5"

    await checked(adder.clickpen(4, 0), 4)
    with pytest.raises(AssertionError, match="answered 'done 4'"):
        await checked(adder.clickpen(3, 0), 4)
    with pytest.raises(AssertionError, match="run 0 times, not 12"):
        await checked(guess, 4)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # the floor leaves its client open
@pytest.mark.parametrize("contender", [over_http.clickpen, sdk_post])
async def test_the_mock_asks_for_the_same_calls_streamed_or_whole(contender):
    with serving(3) as url:
        await checked(contender(url, 3), 3)


@linux
async def test_a_crowd_waits_for_its_replies_side_by_side(monkeypatch):
    everyone, request = asyncio.Barrier(20), adder.Scripted.request
    asked = []

    async def meet(self, *arguments):
        asked.append(None)
        if len(asked) > 1 + crowd.TURNS:  # after the warm-up
            await everyone.wait()
        return await request(self, *arguments)

    monkeypatch.setattr(crowd, "DELAY", 0)
    monkeypatch.setattr(adder.Scripted, "request", meet)
    await asyncio.wait_for(crowd.timed("benchmarks.react.ours:clickpen", 20), 30)
    assert len(asked) == 21 * (1 + crowd.TURNS)


@linux
async def test_idle_has_no_figures_if_a_machine_forgets():
    async def forgetful(id):
        return 1

    assert list(await idle.clickpen(50)) == ["bytes_each"]
    with pytest.raises(AssertionError, match="lost its count"):
        await idle._weighed(5, forgetful, forgetful)


@linux
async def test_soak_fails_if_ended_runs_are_kept(monkeypatch):
    kept, spawn = [], Runtime.spawn

    async def keeping(*arguments, **options):
        kept.append(await spawn(*arguments, **options))
        return kept[-1]

    monkeypatch.setattr(soak, "CLIENTS", 5)
    assert (await soak.soak(1_000))["steps"] >= 1_000
    monkeypatch.setattr(Runtime, "spawn", keeping)
    with pytest.raises(AssertionError, match="blocks of memory behind"):
        await soak.soak(2_500)


def test_durable_has_the_same_figures_and_sync_level_for_each_contender():
    found = figures("durable", "20", "--peer", "sqlite-full")
    assert list(found) == ["clickpen", "sqlite-full"]
    assert found["clickpen"].keys() == found["sqlite-full"].keys()
    for each in found.values():
        assert (each["steps"], each["journal_mode"], each["synchronous"]) == (20, "wal", "FULL")


def test_remote_runs_wait_for_each_of_their_commits():
    ours = figures("remote", "20", "--peer", "none")["clickpen"]
    assert (ours["runs"], ours["connections"] <= 2) == (20, True)
    assert ours["alone_ms"] >= 4 * 5  # the start, two replies and a tool, at 5 ms each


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


@linux
async def test_waiting_wakes_one_of_its_runs_and_counts_them_all(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "IDLE", 0.01)
    await waiting.fill(path := str(tmp_path / "runs.db"), 150)
    assert (await waiting.start(path, 150))["rss_mb"] > 0
    assert sql(path, "SELECT count(*) FROM clickpen_runs WHERE due > started + 1e6") == [(150,)]
    with pytest.raises(AssertionError, match="does not have 151 runs"):
        await waiting.start(path, 151)


@linux
async def test_explore_says_whether_its_search_closed():
    assert not (await explore.search(20, "ten-tools"))["complete"]
    assert (await explore.search(explore.SIZE, "help-desk"))["complete"]


@linux
async def test_sse_has_every_client_resume_and_hear_everything(monkeypatch):
    monkeypatch.setattr(sse, "STEPS", 10)
    found = await sse.follow("clickpen", 20)
    assert (found["events"], found["resumed"]) == (200, 20)


@pytest.mark.parametrize("heard", [[0, 2], [0, 2, 1], [0, 1, 1, 2]])
def test_sse_has_no_figures_if_an_event_is_lost_out_of_order_or_repeated(heard):
    with pytest.raises(AssertionError, match="1 of 2 clients"):
        sse.check([[0, 1, 2], heard], 3)


def test_the_audit_has_figures_only_if_it_finds_each_breach():
    found = figures("audit", "1")
    assert list(found) == ["clickpen", "json"]
    assert found["clickpen"]["peak_mib"] > 0


async def test_rules_are_measured_in_a_run_and_an_agent_with_none_calls_none_of_their_code(
    monkeypatch,
):
    for name in ("FEW", "TIMED", "ROUNDS"):
        monkeypatch.setattr(rules, name, 1)
    assert list(await rules.measure(60, None)) == [
        f"memory_{key}_us" for key in ("many", "few", "no_rules")
    ]
    assert await rules.calls_into_rules(True) > 0 == await rules.calls_into_rules(False)
