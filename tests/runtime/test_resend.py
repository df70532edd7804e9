"""A message with an id is handled once, however often it is sent."""

import asyncio

import pytest

from clickpen import (
    Call,
    NotRunning,
    Runtime,
    Timeout,
    Unhandled,
    goto,
    keep,
    postpone,
    reply,
    state_timeout,
)
from clickpen.runtime import Overloaded
from clickpen.supervision import Child, RetryChild, Supervisor
from tests.machines import Probe
from tests.runtime.workers import Worker, tell


def sleeper(heard):
    """Postpones everything for five seconds, and then counts what it hears."""

    def on(self, state, event, data):
        if state == "a":
            return goto(self.b) if isinstance(event, Timeout) else keep(postpone())
        heard.append(event.message)
        return keep(reply(event.caller, len(heard))) if isinstance(event, Call) else keep()

    return Probe(on, lambda self: [state_timeout(5)])


async def test_resends_share_one_handling_and_one_reply():
    async with Runtime() as runtime:
        ref, other = await runtime.spawn(Worker()), await runtime.spawn(Worker())
        assert await asyncio.gather(ref.call(1, id="x"), ref.call(1, id="x")) == [1, 1]
        await asyncio.gather(ref.cast(10, id="y"), ref.cast(10, id="y"))
        await asyncio.to_thread(ref.cast_sync, 10, id="y")
        assert [await ref.call(1, id="x"), await ref.call(0)] == [1, 11]
        assert await other.call(7, id="x") == 7


async def test_call_that_timed_out_is_joined_by_its_resend():
    heard = []
    async with Runtime() as runtime:
        ref = await runtime.spawn(sleeper(heard))
        with pytest.raises(TimeoutError):
            await ref.call("pay", id="x", timeout=1)
        assert (await ref.call("pay", id="x"), heard) == (1, ["pay"])


async def test_resend_gets_the_same_error_and_the_same_reply_after_the_end():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Worker())
        await ref.call(1, id="x")
        with pytest.raises(Unhandled):
            await ref.call("what", id="y")
        await ref.stop()
        assert await ref.call(1, id="x") == 1
        with pytest.raises(Unhandled):
            await ref.call("what", id="y")


async def test_ids_outlast_a_restart():
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor({"a": Worker()}))
        await (await runtime.whereis("a")).cast(5, id="x")
        await tell(runtime, "a", "crash")
        ref = await runtime.whereis("a")
        await ref.cast(5, id="x")
        assert await ref.call(0) == 0


@pytest.mark.parametrize("how", ["call", "cast"])
async def test_message_that_was_turned_away_may_come_again(how, monkeypatch):
    monkeypatch.setattr("clickpen.core.routing.MAX_POSTPONED", 1)
    heard = []
    async with Runtime() as runtime:
        ref = await runtime.spawn(sleeper(heard))
        await ref.cast("first")
        with pytest.raises(Overloaded):
            await getattr(ref, how)("second", id="x")
        await asyncio.sleep(6)
        await getattr(ref, how)("second", id="x")
    assert heard == ["first", "second"]


async def test_call_to_a_parked_child_may_come_again():
    async with Runtime() as runtime:
        boss = await runtime.spawn(Supervisor({"a": Child(Worker(), resume=True)}))
        await tell(runtime, "a", "crash")
        ref = await runtime.whereis("a")
        with pytest.raises(NotRunning):
            await ref.call(1, id="x")
        await boss.call(RetryChild("a", skip=True))
        assert await ref.call(1, id="x") == 1


@pytest.mark.in_memory
async def test_the_latest_ten_thousand_ids_are_remembered():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Worker())
        await asyncio.gather(*(ref.call(1, id=str(n)) for n in range(10_001)))
        assert [await ref.call(1, id="1"), await ref.call(1, id="0")] == [2, 10_002]


async def test_call_with_the_id_of_a_cast_is_a_resend_with_no_reply():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Worker())
        await ref.cast(1, id="x")
        assert (await ref.call(1, id="x"), await ref.call(0)) == (None, 1)


@pytest.mark.parametrize("id", ["", 7, "a" * 501])
async def test_bad_id_is_refused(id):
    async with Runtime() as runtime:
        ref = await runtime.spawn(Worker())
        for sending in (ref.call, ref.cast):
            with pytest.raises(ValueError, match="a message's id is 1 to 500"):
                await sending(1, id=id)
