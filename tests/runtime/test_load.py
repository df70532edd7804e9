"""Bounds, fairness, threads and state functions that block."""

import asyncio
import gc
import threading
from types import SimpleNamespace

import pytest

from clickpen import (
    Call,
    Cast,
    Crashed,
    Info,
    NotRunning,
    Runtime,
    goto,
    internal,
    keep,
    postpone,
    reply,
    send,
    spawn,
    state_timeout,
    task,
)
from clickpen.core.registry import MAX_UNREAD
from clickpen.core.run_tree import MAX_STEPS
from clickpen.runtime import Overloaded
from clickpen.runtime.memory import BACKPRESSURE
from clickpen.runtime.process import DRAIN_BUDGET
from clickpen.supervision import AddChild, Child, Name, NameTaken, Supervisor, Undelivered
from tests.machines import Probe
from tests.runtime.workers import Worker, quiet, tell, total

pytestmark = pytest.mark.in_memory  # JSON would cost as much at each step as there is waiting


class Sender(Probe):
    accepts = str | Undelivered


def gate(heard):
    """Postpones numbers until it is told to open."""

    def on(self, state, event, data):
        if event.message == "open":
            return goto(self.b)
        if state == "a":
            return keep(postpone())
        heard.append(event.message)
        return keep(reply(event.caller, None)) if isinstance(event, Call) else keep()

    return Probe(on)


async def start(runtime, machine, supervised):
    if supervised:
        await runtime.spawn(Supervisor({"a": machine}))
    else:
        await runtime.spawn(machine, name="a")
    return await runtime.whereis("a")


either = pytest.mark.parametrize("supervised", [False, True])


@either
async def test_fast_sender_is_slowed_and_loses_nothing(supervised):
    heard, ahead = [], 0
    async with Runtime() as runtime:
        ref = await start(runtime, gate(heard), supervised)
        await ref.cast("open")
        for number in range(3 * BACKPRESSURE):
            await ref.cast(number)
            ahead = max(ahead, number - len(heard))
        await ref.call(-1)
    assert heard == [*range(3 * BACKPRESSURE), -1] and BACKPRESSURE // 2 < ahead <= BACKPRESSURE


async def test_machine_that_sends_to_a_full_mailbox_is_told():
    def flood(self):
        return [send(Name("a"), 1)] * (MAX_UNREAD + 2)

    told = []
    async with Runtime() as runtime:
        ref = await runtime.spawn(Worker(), name="a")
        await quiet()
        await runtime.spawn(Sender(lambda s, _, event, data: told.append(event) or keep(), flood))
        await asyncio.sleep(1)
        assert await ref.call(0) == MAX_UNREAD
    assert told == [Info(Undelivered("a", "10,000 messages wait in its mailbox"))] * 2


@either
async def test_message_past_the_postponed_limit_is_refused_and_the_rest_are_kept(supervised):
    heard = []
    async with Runtime() as runtime:
        ref = await start(runtime, gate(heard), supervised)
        for number in range(10_000):
            await ref.cast(number)
        for sending in (ref.cast, ref.info, ref.call):
            with pytest.raises(Overloaded, match=r"Probe\.a has postponed 10,000 events"):
                await sending(-1)
        await ref.cast("open")
        await ref.call(10_000)
    assert heard == list(range(10_001))


async def test_machine_that_postpones_its_own_events_without_end_crashes():
    machine = Probe(lambda *_: keep(postpone(), internal()), lambda self: [internal()])
    async with Runtime() as runtime:
        with pytest.raises(Crashed, match="has postponed 20,000 events"):
            await (await runtime.spawn(machine)).result()


async def test_child_that_is_down_holds_as_many_messages_and_refuses_more():
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor({"a": Worker()}, backoff=1))
        await tell(runtime, "a", "crash")
        ref = await runtime.whereis("a")
        for _ in range(10_000):
            await ref.cast(1)
        for sending in (ref.cast, ref.call):
            with pytest.raises(Overloaded, match="10,000 messages wait for Worker to restart"):
                await sending(1)
        await asyncio.sleep(2)
        assert await ref.call(0) == 10_000


async def test_parent_that_floods_its_child_is_stopped(monkeypatch):
    def flood(self):
        return [spawn(self.inner, None), *[send("inner", 1)] * 2_000]

    monkeypatch.setattr("clickpen.core.run_tree.MAX_PENDING", 1_000)
    async with Runtime() as runtime:
        with pytest.raises(Crashed, match="over 1,000 messages wait"):
            await (await runtime.spawn(Probe(first=flood, inner=Worker()))).result()


def spinner(steps, again):
    """Keeps itself busy for ever."""
    return Probe(lambda *_: steps.append(1) or keep(*again), lambda self: again)


@either
@pytest.mark.parametrize("again", [[send(Name("a"), 1)], [state_timeout(1e-9)]])
async def test_machine_that_never_rests_starves_no_other_run(supervised, again):
    steps = []
    async with Runtime() as runtime:
        other = await runtime.spawn(Worker())
        await start(runtime, spinner(steps, again), supervised)
        await quiet()
        before = len(steps)
        assert await other.call(1) == 1
        assert before > 10 and len(steps) - before <= 3 * DRAIN_BUDGET


async def test_child_that_never_rests_starves_neither_its_sibling_nor_its_supervisor():
    steps = []
    async with Runtime() as runtime:
        busy = spinner(steps, [send(Name("a"), 1)])
        await runtime.spawn(Supervisor({"a": busy, "b": Worker()}))
        await tell(runtime, "b", 5)
        before = len(steps)
        await (await runtime.whereis("b")).cast("crash")
        assert await total(runtime, "b") == 0  # a restart takes several rounds of the loop
        assert before > 10 and len(steps) - before <= 10 * DRAIN_BUDGET


async def test_children_that_never_rest_let_their_parent_and_other_runs_answer():
    def on(self, state, event, data):
        if isinstance(event, Call):
            return keep(reply(event.caller, "here"))
        steps.append(1)
        return keep(spawn(self.inner, None))

    class Brief(Probe):
        def init(self, input):
            return self.stop(None)

    steps = []
    async with Runtime() as runtime:
        other = await runtime.spawn(Worker())
        busy = await runtime.spawn(Probe(on, inner=Brief()))
        await busy.cast("go")
        assert [await other.call(1), await busy.call("there?")] == [1, "here"]
        assert 10 < len(steps) <= 5 * MAX_STEPS


@pytest.mark.parametrize(
    ("order", "error"), [(AddChild("x", "sum", -1), Crashed), (AddChild("taken", "sum"), NameTaken)]
)
async def test_child_that_cannot_be_added_is_refused_however_busy_its_siblings_are(order, error):
    def flood(self, state, event, data):
        return keep(spawn(self.inner, None), *[send("inner", 1)] * 20 * MAX_STEPS)

    async with Runtime() as runtime:
        await runtime.spawn(Worker(), name="taken")
        children = {"a": Probe(flood, inner=Worker())}
        boss = await runtime.spawn(Supervisor(children, kinds={"sum": Worker()}))
        a = await runtime.whereis("a")
        with pytest.raises(error):
            await asyncio.gather(a.cast("go"), boss.call(order), a.cast("go"))


async def test_threads_call_and_cast_each_in_its_own_order():
    def client(ref, first):
        for number in range(first, first + 200, 2):
            ref.cast_sync(number)
            ref.call_sync(number + 1)

    heard = []
    async with Runtime() as runtime:
        ref = await start(runtime, gate(heard), supervised=True)
        await ref.cast("open")
        await asyncio.gather(*(asyncio.to_thread(client, ref, 200 * n) for n in range(4)))
    assert sorted(heard, key=lambda number: number // 200) == list(range(800))


async def test_thread_gets_the_errors_that_a_coroutine_would():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Worker())
        with pytest.raises(TypeError, match="does not accept float"):
            await asyncio.to_thread(ref.cast_sync, 1.5)
        with pytest.raises(TimeoutError):
            await asyncio.to_thread(ref.call_sync, "hold", timeout=0.01)
        with pytest.raises(RuntimeError, match=r"use `await ref\.call`"):
            ref.call_sync(1)
        with pytest.raises(NotRunning, match="boom"):
            await asyncio.to_thread(ref.call_sync, "crash")


async def test_ref_works_on_another_threads_event_loop():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Worker())
        assert await asyncio.to_thread(asyncio.run, ref.call(2)) == 2


def test_threads_that_call_while_the_runtime_closes_and_afterwards_all_get_an_error():
    def client(ref, message):
        try:
            while True:
                ref.call_sync(message)
        except NotRunning:
            refused.append(message)

    async def main():
        async with Runtime() as runtime:
            ref = await runtime.spawn(Worker())
            for message in ("hold", "later", 1, 1):
                threads.append(threading.Thread(target=client, args=(ref, message), daemon=True))
                threads[-1].start()
            while await ref.call(0) < 50:
                pass
        return ref

    refused, threads = [], []
    ref = asyncio.run(main())
    for thread in threads:
        thread.join()
    client(ref, 2)
    assert sorted(refused, key=str) == [1, 1, 2, "hold", "later"]


@pytest.fixture
def block(monkeypatch):
    """Makes the clock that times state functions jump."""
    spent = []
    clock = SimpleNamespace(perf_counter=lambda: sum(spent), time=None)
    monkeypatch.setattr("clickpen.runtime.process.time", clock)
    return spent.append


@either
async def test_state_function_that_blocks_is_named_once(supervised, block, caplog):
    def on(self, state, event, data):
        if isinstance(event, Cast):
            return goto(self.b, internal(event.message))
        return block(event.content / 10) or goto(self.a)

    async with Runtime() as runtime:
        await start(runtime, Probe(on), supervised)
        await tell(runtime, "a", 2)
        assert caplog.messages == []
        await tell(runtime, "a", 3)
        await tell(runtime, "a", 9)
    (warning,) = caplog.messages
    assert warning.startswith("Probe.b blocked the event loop for 0.3 s")


@pytest.mark.parametrize("generation", [0, 2])
async def test_a_long_garbage_collection_is_blamed_on_no_state_function(block, caplog, generation):
    class Litter:
        def __del__(self):
            block(1)

    def first(self):
        litter = Litter()
        litter.itself = litter
        del litter
        gc.collect(generation)
        gc.collect(0)  # A short one must not hide it.
        return ()

    async with Runtime() as runtime:
        await runtime.spawn(Probe(first=first))
    assert not caplog.messages


async def test_garbage_collection_is_timed_only_while_a_runtime_is_open():
    before = list(gc.callbacks)
    async with Runtime():
        async with Runtime():  # A hook for each would make a crowd of runs quadratic.
            assert len(gc.callbacks) == len(before) + 1
        assert len(gc.callbacks) == len(before) + 1
    assert gc.callbacks == before


async def test_init_and_terminate_that_block_are_named(block, caplog):
    slow = Probe(first=lambda self: block(1) or (), last=lambda *_: block(1))
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor({"a": Child(slow)}))
    assert [each.split()[0] for each in caplog.messages] == ["Probe.init", "Probe.terminate"]


@pytest.mark.in_memory
async def test_a_run_that_has_ended_leaves_nothing_for_the_collector():
    async def body(self):
        self.progress("half")

    def on(self, state, event, data):
        return self.stop(None)

    probe = Probe(on, lambda self: [task(self.work)], body=body)
    async with Runtime() as runtime:
        await (await runtime.spawn(probe)).result()
        gc.collect()
        await (await runtime.spawn(probe)).result()
        assert gc.collect() == 0
