"""Names, sends, bounces and monitors follow one set of rules in every runtime and in `Driver`."""

import asyncio

import pytest

from clickpen import Cast, Done, Failed, Info, keep, postpone, send, spawn
from clickpen.supervision import Child, Down, Name, NameTaken, Supervisor, Undelivered, monitor
from clickpen.testing import Driver
from tests.machines import Probe

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]

NOBODY = "no run has that name"


class Parent(Probe):
    accepts = str | Undelivered


class Worker(Probe):
    accepts = str


def obey(self, state, event, data):
    match event:
        case Cast("crash"):
            raise ValueError("told to crash")
        case Cast("wait"):
            return keep(postpone())
        case Cast(message):
            return self.stop(message)


worker = Worker(obey)


@pytest.fixture
def result_of(opened_or_driver):
    """Run a machine, cast "go" to it once it has started, and return its result."""

    async def result_of(machine):
        if opened_or_driver is Driver:
            driver = Driver(machine, ())
            driver.cast("go")
            return driver.result
        async with opened_or_driver(machine) as runtime, asyncio.timeout(60):
            ref = await runtime.spawn(machine, ())
            await ref.cast("go")
            return await ref.result()

    return result_of


def script(first, *steps, inner=worker, kind=Parent):
    """Return a machine that takes the next list of actions at each event, starting with "go".

    After the last list it takes one more event, and ends with the events that followed "go".
    """

    def on(self, state, event, seen):
        match event:
            case Cast(value) | Info(value) | Done(value):
                seen = (*seen, value)
            case Failed(error):
                seen = (*seen, f"{type(error).__name__}: {error}")
        if len(seen) > len(steps):
            return self.stop(seen[1:])
        return keep(*steps[len(seen) - 1], data=seen)

    return kind(on, lambda self: first, inner)


def named(name, machine=worker):
    return spawn(machine, None, name=name)


async def test_a_send_reaches_the_holder(result_of, name):
    assert await result_of(script([named(name)], [send(Name(name), "one")])) == ("one",)


async def test_a_freed_name_can_be_claimed_again_after_the_step_that_spawns(result_of, name):
    to = Name(name)
    steps = [send(to, "one")], [named(name), send(to, "too early")], [send(to, "two")]
    assert await result_of(script([named(name)], *steps)) == (
        "one",
        Undelivered(name, NOBODY),
        "two",
    )


async def test_a_send_to_a_free_name_bounces(result_of, name):
    machine = script([], [send(Name(name), "hello")])
    assert await result_of(machine) == (Undelivered(name, NOBODY),)


async def test_a_send_to_a_child_that_has_ended_bounces(result_of, name):
    machine = script([named(name)], [send(Name(name), "end")], [send(Name(name), "late")])
    assert await result_of(machine) == ("end", Undelivered(name, NOBODY))


async def test_a_send_that_the_holder_does_not_accept_bounces(result_of, name):
    (notice,) = await result_of(script([named(name)], [send(Name(name), 42)]))
    assert notice.name == name and notice.reason.startswith("Worker does not accept")


async def test_a_send_that_the_holder_refuses_bounces(result_of, name, monkeypatch):
    monkeypatch.setattr("clickpen.core.routing.MAX_POSTPONED", 1)
    (notice,) = await result_of(script([named(name)], [send(Name(name), "wait")] * 2))
    assert notice == Undelivered(name, "Worker.a has postponed 1 events, which is the limit")


async def test_a_send_that_is_unread_when_the_holder_ends_bounces(result_of, name):
    sends = [send(Name(name), "end"), send(Name(name), "unread")]
    result, notice = await result_of(script([named(name)], sends, []))
    assert (result, type(notice), notice.name) == ("end", Undelivered, name)


async def test_a_send_that_is_unread_when_another_root_ends_bounces(opened, name):
    sender = script([], [send(Name(name), "end"), send(Name(name), "unread")])
    async with opened(worker, sender) as runtime, asyncio.timeout(60):
        await runtime.spawn(worker, name=name)
        ref = await runtime.spawn(sender, ())
        await ref.cast("go")
        (notice,) = await ref.result()
    assert (type(notice), notice.name) == (Undelivered, name)


async def test_a_sender_that_does_not_accept_bounces_gets_none(result_of, name):
    sends = [send(Name(name + "?"), "lost"), send(Name(name), "end")]
    assert await result_of(script([named(name)], sends, kind=Worker)) == ("end",)


async def test_a_monitor_of_a_free_name_ends_at_once(result_of, name):
    assert await result_of(script([], [monitor(name)])) == (Down(name, NOBODY),)


async def test_a_monitor_of_a_child_that_returns_has_no_reason(result_of, name):
    machine = script([monitor(name), named(name)], [send(Name(name), "end")], [])
    assert await result_of(machine) == ("end", Down(name, None))


async def test_a_supervised_child_is_reported_down_and_keeps_its_name(result_of, name):
    tree, to = Supervisor({name: Child(worker, resume=False)}), Name(name)
    rounds = [monitor(name), send(to, "crash")], [monitor(name), send(to, "end")]
    crashed, ended = await result_of(script([spawn(tree, None)], *rounds, inner=tree))
    assert "told to crash" in crashed.reason and ended == Down(name, None)


async def test_a_child_that_resumes_is_not_reported_down_until_it_is_parked(result_of, name):
    crashes = []

    def crash(self, state, event, data):
        crashes.append(event)
        raise ValueError(f"crash {len(crashes)}")

    tree = Supervisor({name: Child(Worker(crash), resume=True)})
    machine = script([spawn(tree, None)], [monitor(name), send(Name(name), "x")], inner=tree)
    (down,) = await result_of(machine)
    assert f"crash {len(crashes)}" in down.reason and len(crashes) >= 3


async def test_a_child_that_loses_a_clash_fails_and_the_holder_is_unaffected(result_of, name):
    machine = script([named(name), monitor(name)], [named(name)], [send(Name(name), "end")], [])
    clash, *rest = await result_of(machine)
    assert f"the name {name!r} is taken" in clash and rest == ["end", Down(name, None)]


async def test_a_run_whose_first_children_clash_does_not_start(result_of, name):
    with pytest.raises(NameTaken, match=name):
        await result_of(script([named(name), named(name)]))
