import asyncio

import pytest

from clickpen import NotRunning, Runtime, Stopped, run
from clickpen.supervision import AddChild, Child, RemoveChild, Shutdown, Supervisor
from tests.machines import Probe
from tests.runtime.workers import Notes, Tidy, Worker, now, quiet, statuses, tell


class Polite(Probe):
    accepts = Shutdown


@pytest.mark.parametrize(("within", "end"), [(None, "done at 3"), (2, "cut at 2"), (0, "cut at 0")])
async def test_machine_that_accepts_shutdown_has_until_the_deadline(within, end):
    notes = Notes()
    async with Runtime() as runtime:
        ref = await runtime.spawn(Tidy("a", notes.append, needs=3))
        await ref.stop(within)
        assert notes.take() == f"+a -a {end}"


async def test_second_stop_can_only_bring_the_deadline_nearer():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Tidy(needs=99))
        await asyncio.gather(ref.stop(9), ref.stop(4), ref.stop(7))
        assert now() == 4


@pytest.mark.parametrize("machine", [Probe(), Polite()])
async def test_shutdown_that_is_not_accepted_or_not_handled_stops_at_once(machine):
    async with Runtime() as runtime:
        ref = await runtime.spawn(machine)
        await ref.stop()
        with pytest.raises(Stopped):
            await ref.result()
        assert now() == 0


async def test_tree_stops_one_by_one_in_reverse_each_by_its_own_deadline():
    notes = Notes()
    tidy = notes.workers("abcd", Tidy, needs=4)
    inner = Supervisor({"b": tidy["b"], "c": tidy["c"]})
    async with Runtime() as runtime:
        await runtime.spawn(
            Supervisor({"a": tidy["a"], "in": inner, "d": Child(tidy["d"], shutdown=1)})
        )
        assert notes.take() == "+a +b +c +d"
    assert notes.take() == "-d cut at 1 -c done at 5 -b done at 9 -a done at 13"


async def test_deadline_for_the_whole_tree_cuts_off_what_is_left():
    notes = Notes()
    async with Runtime() as runtime:
        boss = await runtime.spawn(Supervisor(notes.workers("abc", Tidy, needs=2)))
        await boss.stop(3)
        assert notes.take() == "+a +b +c -c done at 2 -b cut at 3 -a cut at 3"
        assert len(asyncio.all_tasks()) == 1


@pytest.mark.parametrize(("cleanup", "then"), [(2, 2), (4, 3)])
async def test_next_child_stops_once_the_last_ones_tasks_are_over_or_out_of_time(cleanup, then):
    notes = Notes()
    slow = Child(Worker(cleanup=cleanup), shutdown=3)
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor({**notes.workers("a", Tidy, needs=0), "b": slow}))
        await quiet()
    assert (notes.take(), len(asyncio.all_tasks())) == (f"+a -a done at {then}", 1)


async def test_while_it_stops_nothing_restarts_and_nobody_waits_for_a_stopped_child():
    notes = Notes()
    children = {"a": Worker("a", notes.append), "b": Tidy(needs=2), "c": Worker()}
    async with Runtime() as runtime:
        boss = await runtime.spawn(Supervisor(children, kinds={"sum": Worker()}))
        c = await runtime.whereis("c")
        stopping = asyncio.create_task(boss.stop())
        await quiet()
        await tell(runtime, "a", "crash")
        for asking in (c.call(1), boss.call(AddChild("x", "sum"))):
            with pytest.raises(NotRunning):
                await asking
        assert (await statuses(boss), now()) == ({"b": "stopping"}, 0)
        await stopping
        assert notes.take() == "+a -a"


@pytest.mark.parametrize("strategy", ["one_for_one", "one_for_all"])
async def test_stop_does_not_wait_for_a_backoff(strategy):
    async with Runtime() as runtime:
        boss = await runtime.spawn(Supervisor({"a": Worker()}, strategy=strategy, backoff=60))
        await tell(runtime, "a", "crash")
        held = asyncio.create_task((await runtime.whereis("a")).call(1))
        await quiet()
        await boss.stop()
        with pytest.raises(NotRunning):
            await held
        assert now() == 0


async def test_all_who_remove_a_child_are_answered_even_if_the_supervisor_stops_meanwhile():
    async with Runtime() as runtime:
        boss = await runtime.spawn(Supervisor({"a": Tidy(needs=2)}))
        orders = boss.call(RemoveChild("a")), boss.call(RemoveChild("a")), boss.stop()
        assert (await asyncio.gather(*orders), now()) == ([None] * 3, 2)


async def test_supervised_child_is_stopped_only_through_its_supervisor():
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor({"a": Worker()}))
        with pytest.raises(ValueError, match="RemoveChild"):
            await (await runtime.whereis("a")).stop()


@pytest.mark.parametrize("patience", [1, 2])
async def test_terminate_runs_when_a_run_is_cancelled_even_during_its_shutdown(patience):
    notes = Notes()
    running = asyncio.create_task(run(Supervisor(notes.workers("ab", Tidy, needs=2))))
    for _ in range(patience):
        await asyncio.sleep(1)
        running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    ends = {1: "-b done at 3 -a done at 5", 2: "-b cut at 2 -a cut at 2"}
    assert (notes.take(), len(asyncio.all_tasks())) == (f"+a +b {ends[patience]}", 1)
