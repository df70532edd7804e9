"""Real processes on one store: killed, frozen, and racing each other.

The crash test at full length, with its figures:

    pytest tests/durable/test_kills.py -k random -s --kills 1000 --kill-seed 1

To put it under load, add `--kill-latency 5 --kill-backlog 1000 --kill-rate 20`.
"""

import asyncio
import json
import signal
import time

import pytest

from clickpen import Runtime, task
from clickpen.llm import Assistant, User
from clickpen.store import Store
from clickpen.store.database import Connection
from tests.durable.kills import LEASE, storm
from tests.durable.kills_audit import UNKNOWN, Audit
from tests.durable.kills_desk import Journal, desk
from tests.durable.kills_worker import worker_pool
from tests.durable.machines import until
from tests.machines import Probe
from tests.stores import sql

pytestmark = pytest.mark.real_time


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


def starts(journal, name):
    return [line for line in journal.lines("start") if line["name"] == name]


def open_the_gate(journal):
    (journal.folder / "gate").touch()


def result_in(answer):
    (result,) = json.loads(answer).values()
    return result


async def chain_of(store, run):
    async with Store(store) as runs:
        return (await runs.snapshot(run, desk)).data.chain


async def at_work(worker, journal, tool):
    """Gives the call, once its tool has started."""
    call = asyncio.create_task(worker.ask("call", "c", f"m1: {tool}"))
    await until(lambda: starts(journal, tool))
    return call


async def freeze(worker, journal, moment):
    """At this moment of the step that takes the tool's result."""
    await worker.ask("trap", moment, 1, signal.SIGSTOP)
    open_the_gate(journal)
    await until(lambda: journal.lines("trap"))


@pytest.mark.timeout(0)  # its length is an option, and it gives up on what is stuck
async def test_workers_that_are_killed_at_random_lose_and_repeat_nothing(store, tmp_path, request):
    kills, seed, fault = map(request.config.getoption, ("--kills", "--kill-seed", "--fault"))
    load = map(request.config.getoption, ("--kill-latency", "--kill-backlog", "--kill-rate"))
    audit = await Audit(await storm(store, tmp_path, kills, seed, fault, *load)).run(store)
    figures = audit.figures
    print("", *(f"{count:>8,} {what}" for what, count in figures.items()), sep="\n")
    for kind, cases in audit.findings.items():
        print(f"{len(cases):>8,} FOUND {kind}, such as {cases[0]}")
    assert not audit.findings
    assert figures["kills during a tool or a model request"] >= kills / 4


async def test_the_crash_test_notices_a_broken_runtime(tmp_path):
    store = str(tmp_path / "runs.db")
    audit = await Audit(await storm(store, tmp_path, 3, 1, "message_ids_ignored")).run(store)
    assert "message handled twice" in audit.findings


async def test_a_killed_worker_is_taken_over_with_the_default_lease(store, journal):
    async with worker_pool(journal) as start:
        first = await start(store)
        await first.ask("cast", "c", "m1: look_slowly")
        await until(lambda: starts(journal, "look_slowly"))
        second, killed = await start(store), time.time()
        await first.kill()
        (again,) = await until(lambda: starts(journal, "look_slowly")[1:], within=60)
    print(f"taken over after {again['time'] - killed:.2f} s")
    assert again["pid"] == second.pid


async def test_p10_a_live_owner_keeps_a_run_whose_tool_takes_many_leases(store, journal):
    lease = 1
    async with worker_pool(journal) as start:
        call = await at_work(await start(store, lease=lease), journal, "pay_slowly")
        other = await start(store, lease=lease)
        resend = asyncio.create_task(other.ask("call", "c", "m1: pay_slowly"))
        await asyncio.sleep(4 * lease)
        open_the_gate(journal)
        answers = await asyncio.gather(call, resend)
    (only,) = starts(journal, "pay_slowly")
    assert list(map(result_in, answers)) == [only["receipt"]] * 2
    assert other.pid not in {line["pid"] for line in journal.lines()}


async def test_p10_a_worker_that_is_frozen_past_its_lease_cannot_commit(store, journal):
    async with worker_pool(journal) as start:
        frozen = await start(store, lease=LEASE)
        call = await at_work(frozen, journal, "pay_slowly")
        await freeze(frozen, journal, "a step waits")
        answer = await (await start(store, lease=LEASE)).ask("call", "c", "m1: pay_slowly")
        steps = sql(store, "SELECT * FROM clickpen_steps ORDER BY number")
        frozen.signal(signal.SIGCONT)
        assert await call == answer  # its own caller has what was committed
        assert sql(store, "SELECT * FROM clickpen_steps ORDER BY number") == steps
    assert result_in(answer).startswith(UNKNOWN)
    assert len(starts(journal, "pay_slowly")) == 1
    assert any("was taken over" in line["text"] for line in journal.lines("warning"))


async def test_a_worker_that_thaws_starts_no_tool_of_a_run_that_it_has_lost(store, journal):
    async with worker_pool(journal) as start:
        frozen = await start(store, lease=LEASE)
        call = asyncio.create_task(frozen.ask("call", "c", "m1: look_slowly, charge"))
        await until(lambda: starts(journal, "look_slowly"))
        await frozen.ask("trap", "a step is committed", 2, signal.SIGSTOP)  # that starts `charge`
        open_the_gate(journal)
        await until(lambda: journal.lines("trap"))
        answer = await (await start(store, lease=LEASE)).ask("call", "c", "m1: look_slowly, charge")
        frozen.signal(signal.SIGCONT)
        assert await call == answer
        await frozen.ask("call", "c", "m2: look")  # by now a thread would have started
    assert json.loads(answer)["m1-10"].startswith(UNKNOWN)
    assert not starts(journal, "charge")


async def test_nor_does_it_start_the_tasks_of_a_first_step(store, monkeypatch):
    started, commit = [], Connection.commit

    async def body(self):
        started.append(self)

    def commit_and_lose_the_run(db):
        commit(db)
        if sql(store, "UPDATE clickpen_runs SET owner = 'w' WHERE owner <> 'w' RETURNING id"):
            time.sleep(LEASE)

    async with Runtime(store=store, lease=LEASE) as runtime:
        sql(store, "INSERT INTO clickpen_workers VALUES ('w', 1e12)")
        db = runtime.store._db_thread.db
        monkeypatch.setattr(db, "commit", lambda: commit_and_lose_the_run(db))
        await runtime.spawn(Probe(None, lambda m: [task(m.work)], body=body))
        await until(lambda: not runtime._backend.host.processes)
    assert not started


async def test_postgres_undoes_the_transaction_of_a_frozen_worker(postgres, journal):
    store = postgres.new_store()
    async with worker_pool(journal) as start:
        frozen = await start(store, lease=LEASE)
        call = await at_work(frozen, journal, "pay_slowly")
        await freeze(frozen, journal, "a step is written")
        answer = await (await start(store, lease=LEASE)).ask("call", "c", "m1: pay_slowly")
        frozen.signal(signal.SIGCONT)
        assert await call == answer
    assert result_in(answer).startswith(UNKNOWN)


async def test_a_worker_that_is_frozen_with_sqlites_lock_stalls_all_and_loses_nothing(journal):
    store = str(journal.folder / "runs.db")
    async with worker_pool(journal) as start:
        frozen = await start(store, lease=1)
        call = await at_work(frozen, journal, "pay_slowly")
        other = await start(store, lease=1)
        await freeze(frozen, journal, "a step is written")
        stalled = asyncio.create_task(other.ask("call", "another", "m2: look"))
        assert not (await asyncio.wait([stalled], timeout=2))[0]
        frozen.signal(signal.SIGCONT)
        answers = await asyncio.gather(call, stalled)
    receipts = [
        line["receipt"] for name in ("pay_slowly", "look") for line in starts(journal, name)
    ]
    assert list(map(result_in, answers)) == receipts


async def test_p8_two_processes_send_to_one_conversation_at_once(store, journal):
    async def talk(worker, name):
        texts = [f"{name}{number}: look charge" for number in range(8)]
        return {text: await worker.ask("call", "c", text) for text in texts}

    async with worker_pool(journal) as start:
        workers = [await start(store), await start(store)]
        a, b = await asyncio.gather(*map(talk, workers, "ab"))
    chain = list(await chain_of(store, "c"))
    turns = [(chain[at], chain[at + 4]) for at in range(0, len(chain), 5)]
    assert len(turns) == 16
    assert set(turns) == {(User(text), Assistant(answer)) for text, answer in (a | b).items()}
    assert len(starts(journal, "charge")) == 16


async def test_p9_ten_processes_write_first_to_an_empty_database(store, journal):
    async def write(worker, text):
        assert await worker.ask("open", store) is None
        return await worker.ask("call", "c", text)

    texts = [f"m{number}: look" for number in range(10)]
    async with worker_pool(journal) as start:
        workers = [await start() for _ in texts]
        await asyncio.gather(*(worker.ask("ping") for worker in workers))
        answers = await asyncio.gather(*map(write, workers, texts))
    chain = await chain_of(store, "c")
    assert sorted(each.text for each in chain if isinstance(each, User)) == texts
    assert all(Assistant(answer) in chain for answer in answers)
    assert not journal.lines("error")
