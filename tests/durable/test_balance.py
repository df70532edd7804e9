"""A cap on a worker's runs, and the sharing of runs among workers."""

import asyncio
import contextlib
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import pytest

from clickpen import Done, Machine, Runtime, goto, keep, state, task
from clickpen.runtime import balance
from clickpen.store import reports
from clickpen.testing import replay_run, save_run
from tests.durable.machines import until

pytestmark = pytest.mark.real_time


class Payer(Machine[int, int, int]):
    """Does this many tasks, one after another. Any that fails or is cut off crashes the run."""

    body: Callable
    safe: bool = False

    def init(self, input):
        return goto(self.paying, self._next(), data=input)

    @state
    def paying(self, event, left):
        if isinstance(event, Done):
            return keep(self._next(), data=left - 1) if left > 1 else self.stop(0)
        return None

    def _next(self):
        return task(self.pay, idempotent=self.safe, timeout=60)

    async def pay(self) -> Any:
        await self.body(self.idempotency_key)


@pytest.fixture
def brisk(monkeypatch):
    for name, seconds in {"INTERVAL": 0.2, "SETTLE": 0.2, "CUT_AFTER": 1}.items():
        monkeypatch.setattr(balance, name, seconds)


def held(runtime):
    return len(runtime._backend.host.processes)


@pytest.mark.parametrize(
    ("runs", "room", "share"),
    [
        ([100, 0, 0, 0], [math.inf] * 4, 25),
        ([10, 0, 0], [math.inf] * 3, 4),
        ([100, 0, 0], [math.inf, 10, math.inf], 45),
        ([7, 3], [0, 0], 7),
    ],
)
def test_a_share_allows_for_workers_with_little_room(runs, room, share):
    assert balance.fair_share(runs, room) == share


async def test_a_worker_keeps_to_its_cap_and_the_other_runs_wait_unharmed(store):
    running, most, keys = set(), 0, []

    async def body(key):
        nonlocal most
        running.add(key)
        keys.append(key)
        most = max(most, len(running))
        await asyncio.sleep(0.03)
        running.remove(key)

    async with Runtime(store=store, machines=[payer := Payer(body)], max_runs=3) as runtime:
        refs = await asyncio.gather(*(runtime.spawn(payer, 2, id=f"r{n}") for n in range(12)))
        assert await asyncio.gather(*(ref.result() for ref in refs)) == [0] * 12
    assert (most, len(keys), len(set(keys))) == (3, 24, 24)


async def test_with_a_cap_of_0_a_run_is_left_to_a_worker_and_replays(store, tmp_path):
    keys = []

    async def body(key):
        keys.append(key)

    async with Runtime(store=store, max_runs=0) as client:
        ref = await client.spawn(Payer(None), 2, id="a")
        async with Runtime(store=store, machines=[payer := Payer(body)]):
            assert await ref.result() == 0
    assert len(keys) == 2
    await asyncio.to_thread(save_run, store, "a", tmp_path / "a.json")
    assert replay_run(tmp_path / "a.json", payer).outcome == Done(0)


async def test_new_workers_get_their_share_and_no_task_is_cut_off_or_repeated(store, brisk):
    begun, ended = Counter(), Counter()

    async def body(key):
        begun[key] += 1
        await asyncio.sleep(0.1)
        ended[key] += 1

    async with contextlib.AsyncExitStack() as stack:
        payer = Payer(body)
        workers = [await stack.enter_async_context(Runtime(store=store, machines=[payer]))]
        for _ in range(24):
            await workers[0].spawn(payer, 10**6)
        for _ in range(3):
            workers.append(await stack.enter_async_context(Runtime(store=store, machines=[payer])))
        await until(lambda: all(3 <= held(worker) <= 7 for worker in workers), 30)
        listed = await workers[0].store._db_thread.read(reports.list_workers)
        assert [worker.alive for worker in listed] == [True] * 4
        assert len(await workers[0].store.runs(status="running")) == 24
    assert begun == ended and set(begun.values()) == {1}


@pytest.mark.parametrize("safe", [True, False])
async def test_a_long_task_is_moved_only_if_it_is_idempotent(store, brisk, safe):
    keys, finish = [], asyncio.Event()

    async def body(key):
        keys.append(key)
        await finish.wait()

    async with Runtime(store=store, machines=[payer := Payer(body, safe)]) as first:
        refs = [await first.spawn(payer, 1) for _ in range(6)]
        async with Runtime(store=store, machines=[payer]) as second:
            await until(lambda: first._durable.worker.balancer.may_cut(payer))
            if safe:
                await until(lambda: len(keys) == 9)
            else:
                await asyncio.sleep(0.3)
            assert (held(first), held(second)) == ((3, 3) if safe else (6, 0))
            finish.set()
            assert await asyncio.gather(*(ref.result() for ref in refs)) == [0] * 6


async def test_a_busy_server_leaves_new_runs_to_idle_workers(store, brisk):
    finish, where = asyncio.Event(), []

    def payer(name):
        async def body(key):
            where.append(name)
            await finish.wait()

        return Payer(body)

    async with (
        Runtime(store=store, machines=[own := payer("server")]) as server,
        Runtime(store=store, machines=[payer("worker")]),
    ):
        refs = [await server.spawn(own, 1) for _ in range(8)]
        await until(lambda: server._durable.worker.balancer.surplus)
        refs += [await server.spawn(own, 1) for _ in range(4)]
        await until(lambda: len(where) == 12)
        finish.set()
        await asyncio.gather(*(ref.result() for ref in refs))
    assert where == ["server"] * 8 + ["worker"] * 4


@pytest.mark.parametrize("cap", [-1, 1.5, True, "3"])
def test_a_cap_is_a_whole_number_and_needs_a_store(cap):
    with pytest.raises(ValueError, match="whole number"):
        Runtime(store="runs.db", max_runs=cap)
    with pytest.raises(ValueError, match="give store="):
        Runtime(max_runs=1)
