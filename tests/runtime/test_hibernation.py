"""A hibernating run behaves like any other."""

import asyncio

import pytest

from clickpen import Crashed, Runtime, Stopped, send
from clickpen.runtime import Emitted
from clickpen.runtime.memory import MAX_AWAKE
from clickpen.supervision import Down, Name, Undelivered, monitor
from tests.durable.machines import Add, Alarm, Book, Read, Work
from tests.machines import Probe
from tests.runtime.test_names import Sender, noting

book = Book()


async def hibernates(runtime, ref):
    await asyncio.sleep(0.001)
    for _ in range(MAX_AWAKE):
        await runtime.spawn(book)
    await asyncio.sleep(0.001)
    return runtime._backend.host.processes[ref.id]._hibernated is not None


async def test_it_keeps_its_data_timers_subscribers_message_ids_and_name():
    async with Runtime() as runtime:
        ref = await runtime.spawn(book, name="sleeper")
        assert await ref.call(Add("a"), id="1") == 1
        await ref.cast(Alarm("bell", 10))
        result = asyncio.create_task(ref.result())
        assert await hibernates(runtime, ref)
        stream = ref.stream()
        await asyncio.sleep(10)
        assert await hibernates(runtime, ref)
        assert await ref.call(Add("a"), id="1") == 1
        await (await runtime.whereis("sleeper")).cast(Add("b"))
        assert await hibernates(runtime, ref)
        assert await asyncio.to_thread(repr, ref) == f"<Book {ref.id!r} in open>"
        await ref.cast("end")
        assert await result == ("a", ("bell", 10), "b")
        assert Emitted("b") in [update async for update in stream]


async def test_a_crash_reports_the_transitions_from_before():
    async with Runtime() as runtime:
        ref = await runtime.spawn(book)
        await ref.cast("close")
        await ref.cast(Add("poison"))
        assert await hibernates(runtime, ref)
        await ref.cast("open")
        with pytest.raises(Crashed) as raised:
            await ref.result()
    assert raised.value.recent[:2] == ("Book: init -> open", "Book.open: Cast('close') -> closed")


async def test_one_with_a_caller_or_a_task_stays_awake():
    async with Runtime() as runtime:
        called = await runtime.spawn(book)
        await called.cast("close")
        waiting = asyncio.create_task(called.call(Add("a")))
        busy = await runtime.spawn(Book(lambda self, name: asyncio.sleep(5, name)))
        await busy.cast(Work("job"))
        assert not await hibernates(runtime, called)
        assert not await hibernates(runtime, busy)
        await called.cast("open")
        await asyncio.sleep(5)
        assert (await waiting, await busy.call(Read())) == (1, ("job",))


async def test_a_send_by_name_and_a_monitor_wake_it():
    events = []
    async with Runtime() as runtime:
        target = await runtime.spawn(book, name="target")
        watcher = await runtime.spawn(noting(events, lambda self: [monitor("target")]))
        assert await hibernates(runtime, target) and await hibernates(runtime, watcher)
        await runtime.spawn(Probe(first=lambda self: [send(Name("target"), "end")]))
        await asyncio.sleep(0.001)
        assert [event.value for event in events] == [Down("target", None)]


async def test_a_sender_that_hibernates_before_its_message_is_refused_gets_the_bounce():
    events = []
    async with Runtime() as runtime:
        target = await runtime.spawn(book, name="target")
        await asyncio.sleep(0.001)
        await runtime.spawn(noting(events, lambda self: [send(Name("target"), "close")], Sender))
        for _ in range(MAX_AWAKE):  # these drain after the sender, and before the target
            await runtime.spawn(book)
        await target.cast("end")
        await asyncio.sleep(0.001)
        assert [type(event.message) for event in events] == [Undelivered]


async def test_reading_a_ref_from_another_thread_does_not_wake_it():
    async with Runtime() as runtime:
        await runtime.spawn(book, name="sleeper")
        ref = await runtime.whereis("sleeper")
        assert await hibernates(runtime, ref)
        await asyncio.to_thread(lambda: (repr(ref), ref.state, ref.partial))
        assert runtime._backend.host.processes[ref.id]._hibernated
    with pytest.raises(Stopped):
        await ref.result()
