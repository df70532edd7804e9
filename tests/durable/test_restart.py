"""Everything comes back after a restart, on either store."""

import asyncio

import pytest

from clickpen import Cast, Crashed, Done, NotRunning, Runtime, Stopped, keep, run, task
from clickpen.core import Unstorable
from clickpen.runtime import Emitted, Transition
from clickpen.store import Store
from tests.durable.machines import Add, Alarm, Book, Read, Work, doomed, status_is, until
from tests.machines import Probe
from tests.stores import everything

DAY = 86_400


async def test_state_data_and_postponed_events_come_back(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book(), "first", id="b")
        for message in (Add(1), "close", Add(2), Add(3)):
            await book.cast(message)
        assert await book.call(Read()) == ("first", 1)
    async with Runtime(store=store) as runtime:
        book = await runtime.get("b", Book())
        assert book.state == "closed"
        await book.cast("open")
        assert await book.call(Read()) == ("first", 1, 2, 3)


async def test_a_stream_sees_a_new_run_from_its_first_transition(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book())
        stream = book.stream()
        await book.cast(Add("x"))
        await book.cast("end")
        seen = [update async for update in stream]
    assert str(seen[0]) == "Book: init -> open"
    assert [each for each in seen if not isinstance(each, Transition)] == [
        Emitted("x"),
        Done(("x",)),
    ]


async def test_a_timer_keeps_its_remaining_time(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book(), id="b")
        await book.cast(Alarm("ring", 3 * DAY))
        await asyncio.sleep(DAY)
    await asyncio.sleep(DAY)
    async with Runtime(store=store, machines=[Book()]) as runtime:
        await asyncio.sleep(2 * DAY)
        assert (await runtime.store.snapshot("b", Book())).data.items == (("ring", 3 * DAY),)


async def test_timers_and_messages_that_came_due_while_nothing_ran_keep_their_order(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book(), id="b")
        await book.cast(Alarm("ring", 100))
    async with Store(store) as runs:
        await runs.send("b", Add("early"), machine=Book())
        await asyncio.sleep(200)
        await runs.send("b", Add("late"), machine=Book())
    async with Runtime(store=store) as runtime:
        book = await runtime.get("b", Book())
        assert await book.call(Read()) == ("early", ("ring", 200), "late")


async def test_a_run_that_only_waits_is_not_in_memory_and_wakes_for_a_message_or_timer(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book())
        await book.cast(Alarm("ring", 600))
        await asyncio.sleep(60)
        assert not runtime._backend.host.processes
        assert await book.call(Add("woken")) == 1
        await asyncio.sleep(DAY)
        assert not runtime._backend.host.processes
        assert await book.call(Read()) == ("woken", ("ring", 600))


async def test_p6_p7_cut_off_work_is_repeated_with_its_key_only_if_that_is_safe(store):
    started = []

    async def body(self, name):
        started.append((name, self.idempotency_key))
        if name != "finished" and len(started) <= 3:
            await asyncio.Event().wait()
        return name

    async with doomed(store) as runtime:
        book = await runtime.spawn(Book(body), id="b")
        for work in (Work("finished"), Work("charge"), Work("read", safe=True)):
            await book.cast(work)
        await until(lambda: book.call(Read()))
    async with Runtime(store=store, machines=[Book(body)], lease=0.2) as runtime:
        await status_is(runtime, "b", "idle")
        book = await runtime.get("b")
        assert await book.call(Read()) == ("finished", "OutcomeUnknown", "read")
    assert [name for name, _ in started] == ["finished", "charge", "read", "read"]
    assert started[2] == started[3]
    assert len({key for _, key in started}) == 3


async def test_leaving_waits_for_unsafe_work_and_cuts_off_the_rest(store):
    started = []

    async def body(self, name):
        started.append(name)
        await asyncio.sleep(10)
        return name

    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book(body), id="b")
        await book.cast(Work("charge"))
        await book.cast(Work("read", safe=True))
        await book.call(Read())
    async with Runtime(store=store, machines=[Book(body)]) as runtime:
        await asyncio.sleep(60)
        assert await (await runtime.get("b")).call(Read()) == ("charge", "read")
    assert started == ["charge", "read", "read"]


async def test_unsafe_work_that_outlasts_the_grace_has_an_unknown_outcome(store):
    machine = Book(lambda self, name: asyncio.sleep(DAY))
    async with Runtime(store=store, grace=5) as runtime:
        await (await runtime.spawn(machine, id="b")).cast(Work("charge"))
    assert asyncio.get_running_loop().time() == pytest.approx(5, abs=2)
    async with Runtime(store=store) as runtime:
        assert await (await runtime.get("b", machine)).call(Read()) == ("OutcomeUnknown",)


async def test_unsafe_work_of_the_first_step_is_done_even_if_the_runtime_is_left_at_once(store):
    async def body(self):
        return "paid"

    machine = Probe(lambda m, s, e, d: m.stop(e.value), lambda m: [task(m.work)], body=body)
    async with Runtime(store=store) as runtime:
        await runtime.spawn(machine, id="p")
    assert await run(machine, None, store=store, id="p") == "paid"


async def test_a_resend_is_harmless_and_gets_the_same_reply(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book(), id="b")
        assert await asyncio.gather(*(book.call(Add("a"), id="m1") for _ in "123")) == [1, 1, 1]
        await book.cast(Add("b"), id="m2")
    async with Runtime(store=store) as runtime:
        book = await runtime.get("b", Book())
        await book.cast(Add("b"), id="m2")
        await book.cast("end")
        assert await book.result() == ("a", "b")
        assert await book.call(Add("a"), id="m1") == 1
        with pytest.raises(NotRunning, match="is over"):
            await book.call(Add("c"), id="m3")


async def test_a_call_that_was_postponed_before_a_restart_is_answered_on_its_resend(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book(), id="b")
        await book.cast("close")
        call = asyncio.create_task(book.call(Add("a"), id="m"))
        await asyncio.sleep(1)
    with pytest.raises(NotRunning, match="stays in the store"):
        await call
    async with Runtime(store=store) as runtime:
        book = await runtime.get("b", Book())
        call = asyncio.create_task(book.call(Add("a"), id="m"))
        await asyncio.sleep(60)
        await book.cast("open")
        assert (await call, await book.call(Read())) == (1, ("a",))


async def test_the_same_id_goes_on_with_the_run_or_gives_its_result(store):
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(Book(), "x", id="b")).call(Add(1))
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(Book(), "x", id="b")).cast("end")
    assert await run(Book(), "x", store=store, id="b") == ("x", 1)


async def test_the_same_id_with_another_input_context_or_machine_is_refused(store):
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Book(), "x", id="b", context="tenant 1")
        with pytest.raises(ValueError, match="another input"):
            await runtime.spawn(Book(), "y", id="b", context="tenant 1")
        with pytest.raises(ValueError, match="another context"):
            await runtime.spawn(Book(), "x", id="b", context="tenant 2")
        with pytest.raises(ValueError, match="as a Book, not a Probe"):
            await runtime.spawn(Probe(), "x", id="b")


async def test_a_run_is_left_alone_by_a_runtime_that_was_not_given_it(store):
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(Book(), id="b")).cast(Alarm("ring", 10))
    before = everything(store)
    async with Runtime(store=store) as runtime:
        await asyncio.sleep(60)
        with pytest.raises(LookupError, match=r"is a Book, and this Runtime has no machine"):
            await runtime.get("b")
        with pytest.raises(LookupError, match="no run 'c'"):
            await runtime.get("c", Book())
    assert everything(store) == before


async def test_a_stopped_run_stays_stopped(store):
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(Book(), id="b")).stop()
    with pytest.raises(Stopped):
        await run(Book(), None, store=store, id="b")


async def test_a_ref_says_that_its_runtime_has_closed(store):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book())
        stream = book.stream()
    for attempt in (book.call(Read()), book.cast("end"), book.result(), book.approvals()):
        with pytest.raises(NotRunning, match="Runtime has closed"):
            await attempt
    with pytest.raises(NotRunning, match="Runtime has closed"):
        _ = [update async for update in stream]


def appends(m, state, event, data):
    data["items"].append(event.message)
    return keep()


@pytest.mark.in_memory
async def test_data_that_a_state_changes_in_place_is_stored(store):
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(Probe(appends), {"items": []}, id="p")
        await ref.cast("a")
        await ref.cast("b")
    async with Store(store) as runs:
        assert (await runs.snapshot("p", Probe())).data == {"items": ["a", "b"]}


@pytest.mark.in_memory
async def test_data_that_is_changed_in_place_after_the_last_step_is_stored(store):
    data = {"items": []}
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Probe(), data, id="p")
        data["items"].append("late")
    async with Store(store) as runs:
        assert (await runs.snapshot("p", Probe())).data == {"items": ["late"]}


@pytest.mark.in_memory
async def test_a_change_in_place_that_cannot_be_stored_fails_the_run_at_its_last_step(store):
    def on(m, state, event, data):
        data["items"].append(object() if event == Cast("bad") else event.message)
        return keep()

    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(Probe(on), {"items": []}, id="p")
        await asyncio.gather(ref.cast("good"), ref.cast("bad"), ref.cast("unread"))
        with pytest.raises(Crashed) as crash:
            await ref.result()
        assert isinstance(crash.value.error, Unstorable)
        assert (await runtime.store.snapshot("p", Probe())).data == {"items": ["good"]}
        await runtime.retry("p", Probe(on), skip=True)
        await status_is(runtime, "p", "idle")
        assert (await runtime.store.snapshot("p", Probe())).data == {"items": ["good", "unread"]}


@pytest.mark.parametrize(
    "item", ["a\x00b", "\ud800", {"$": 1}, {"Notes": {"items": []}}, "%s ? '", float("inf")]
)
async def test_p15_p16_any_text_and_any_dict_comes_back_as_it_was(store, item):
    async with Runtime(store=store) as runtime:
        await (await runtime.spawn(Book(), id="b")).call(Add(item))
    async with Runtime(store=store) as runtime:
        assert await (await runtime.get("b", Book())).call(Read()) == (item,)
