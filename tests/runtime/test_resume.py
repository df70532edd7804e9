"""Children that go on from their last step, and machines of other makes under a supervisor."""

import asyncio
from enum import Enum

import pytest

from clickpen import (
    Call,
    Cast,
    Done,
    Failed,
    NotRunning,
    Retry,
    Runtime,
    Table,
    consult,
    keep,
    reply,
    spawn,
    task,
)
from clickpen.stateless import Agent, Command, GetAgent, Server, Stop
from clickpen.supervision import Child, RemoveChild, RetryChild, Supervisor
from tests.machines import Deaf, Listener, Permit, Probe
from tests.runtime.workers import Notes, Worker, now, quiet, statuses, tell, total


def resuming(machine, input=None, siblings=(), **options):
    children = {"a": Child(machine, input, resume=True), **dict(siblings)}
    return Supervisor(children, strategy="one_for_all", max_restarts=0, **options)


async def test_crash_is_retried_in_order_with_the_data_and_callers_and_siblings_kept():
    notes, faults = Notes(), [False, True, True]
    machine = resuming(Worker(broken=faults.pop), 1, notes.workers("b"), backoff=1)
    async with Runtime() as runtime:
        boss = await runtime.spawn(machine)
        a = await runtime.whereis("a")
        waiting = asyncio.create_task(a.call("hold"))
        await quiet()
        await tell(runtime, "a", "shaky")
        assert await statuses(boss) == {"a": "resuming", "b": "running"}
        assert await a.call(10) == 111
        assert 2.25 <= now() <= 3 and notes.take() == "+b" and not waiting.done()
        waiting.cancel()


async def test_call_that_crashes_it_fails_alone_and_is_not_retried():
    async with Runtime() as runtime:
        await runtime.spawn(resuming(Worker(), 1))
        a = await runtime.whereis("a")
        for _ in range(5):
            with pytest.raises(NotRunning, match="boom"):
                await a.call("crash")
        assert await a.call(1) == 2


@pytest.mark.parametrize(("skip", "then"), [(False, 111), (True, 11)])
async def test_three_crashes_park_it_until_the_event_is_retried_or_skipped(skip, then):
    faults = [False] + [True] * 6
    async with Runtime() as runtime:
        boss = await runtime.spawn(resuming(Worker(broken=faults.pop), 1))
        a = await runtime.whereis("a")
        taken = asyncio.gather(a.call("hold"), a.call("later"), return_exceptions=True)
        await quiet()
        await a.cast("shaky")
        await a.cast(10)
        assert [type(each) for each in await taken] == [NotRunning] * 2
        with pytest.raises(NotRunning, match="ZeroDivisionError"):
            await a.call(1000)
        assert (await statuses(boss), len(faults)) == ({"a": "parked"}, 4)
        await boss.call(RetryChild("a"))
        assert (await statuses(boss), len(faults)) == ({"a": "parked"}, 1)
        await boss.call(RetryChild("a", skip=skip))
        assert (await a.call(0), await statuses(boss)) == (then, {"a": "running"})


async def test_crash_that_it_goes_on_from_does_not_call_terminate():
    notes = Notes()
    async with Runtime() as runtime:
        await runtime.spawn(resuming(Worker("a", notes.append)))
        await tell(runtime, "a", "crash")
        assert notes.take() == "+a"
    assert notes.take() == "-a"


async def test_crashes_on_different_events_do_not_add_up():
    async with Runtime() as runtime:
        await runtime.spawn(resuming(Worker(broken=([False, True, True] * 3).pop)))
        for _ in range(3):
            await tell(runtime, "a", "shaky")
        assert await total(runtime, "a") == 300


async def test_fail_is_no_crash_so_it_restarts_from_init():
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor({"a": Child(Worker(), resume=True)}))
        await tell(runtime, "a", 5)
        await tell(runtime, "a", "fail")
        assert await total(runtime, "a") == 0


async def test_parked_child_can_be_removed(caplog):
    async with Runtime() as runtime:
        boss = await runtime.spawn(resuming(Worker()))
        await tell(runtime, "a", "crash")
        await boss.call(RemoveChild("a"))
        assert (await statuses(boss), len(asyncio.all_tasks())) == ({}, 1)
    assert "Worker has ended with 1 unread" in caplog.text


def fetcher(attempts, failures, hangs=False, **options):
    """Its task fails so many times, and it does not handle that."""

    async def body(self):
        attempts.append(self.idempotency_key)
        await asyncio.sleep(9 if hangs and len(attempts) <= failures else 1)
        return 7 // (len(attempts) > failures)

    def on(self, state, event, data):
        match event:
            case Done(value):
                return keep(data=value)
            case Call(_, caller):
                return keep(reply(caller, data))
            case Cast():
                return keep()

    return Probe(on, lambda self: [task(self.work, timeout=2, **options)], body=body)


@pytest.mark.parametrize("hangs", [False, True])
async def test_idempotent_task_whose_failure_crashed_it_runs_again_with_the_same_key(hangs):
    attempts = []
    async with Runtime() as runtime:
        await runtime.spawn(resuming(fetcher(attempts, 2, hangs, idempotent=True)))
        await asyncio.sleep(20)
        assert (await total(runtime, "a"), attempts) == (7, attempts[:1] * 3)


@pytest.mark.parametrize(
    ("options", "tries"),
    [({}, 1), ({"idempotent": True}, 3), ({"idempotent": True, "retry": Retry(2)}, 4)],
)
async def test_task_that_keeps_failing_parks_it_whatever_comes_in_between(options, tries):
    attempts = []
    async with Runtime() as runtime:
        boss = await runtime.spawn(resuming(fetcher(attempts, 99, **options)))
        for _ in range(20):
            await asyncio.sleep(0.4)
            await tell(runtime, "a", "hello")
        assert (await statuses(boss), len(attempts)) == ({"a": "parked"}, tries)
        await boss.call(RetryChild("a", skip=True))
        await asyncio.sleep(20)
        assert (await statuses(boss), len(attempts)) == ({"a": "running"}, tries)


async def test_skipped_consultation_fails_its_asker():
    def on(self, state, event, data):
        match event:
            case Failed(error):
                return keep(data=type(error.error).__name__)
            case Call(0, caller):
                return keep(reply(caller, data))
        raise ValueError("boom")

    asker = Deaf(first=lambda self: [consult(Permit())])
    async with Runtime() as runtime:
        boss = await runtime.spawn(resuming(Listener(on, lambda s: [spawn(s.inner, None)], asker)))
        await quiet()
        await boss.call(RetryChild("a", skip=True))
        assert await total(runtime, "a") == "NotRunning"


def add(cents: int) -> dict[str, int]:
    return {"cents": cents}


def resign() -> Stop:
    return Stop()


async def test_stateless_server_restarts_with_its_first_agent():
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor({"a": Server(Agent().register([add, resign]))}))
        a = await runtime.whereis("a")
        assert (await a.call(Command(add, {"cents": 5}))).state == {"cents": 5}
        await a.call(Command(resign))
        assert (await a.call(GetAgent())).state == {}


class Door(Enum):
    SHUT = 1
    OPEN = 2


class Push(Enum):
    IN = 1


async def test_table_restarts_with_its_group():
    door = Table({(Door.SHUT, Push.IN): Door.OPEN}, initial=Door.SHUT)
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor({"a": Worker(), "door": door}, strategy="rest_for_one"))
        ref = await runtime.whereis("door")
        assert await ref.call(Push.IN) is Door.OPEN
        await tell(runtime, "a", "crash")
        assert ref.state is Door.SHUT
        assert await ref.call(Push.IN) is Door.OPEN
