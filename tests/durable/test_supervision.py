"""Names, monitors and supervisors with a store, and trying a failed run again."""

import asyncio

import pytest

from clickpen import Crashed, Done, Info, NotRunning, Runtime, keep, send, task
from clickpen.supervision import (
    AddChild,
    Child,
    Down,
    ListChildren,
    Name,
    NameTaken,
    Supervisor,
    Undelivered,
    monitor,
)
from tests.durable.machines import Add, Book, Read, Work, status_is, until
from tests.machines import Probe


class Sender(Probe):
    accepts = str | Undelivered


def noting(heard, first):
    return Sender(lambda m, s, event, d: heard.append(event) or keep(), first)


async def test_a_name_outlasts_a_restart_and_ends_with_its_run(store):
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Book(), "first", name="book")
    async with Runtime(store=store, machines=[Book()]) as runtime:
        with pytest.raises(NameTaken):
            await runtime.spawn(Book(), name="book")
        with pytest.raises(NameTaken, match="taken by a Book"):
            await runtime.get_or_spawn("book", Probe(), None)
        book = await runtime.whereis("book")
        assert await book.call(Read()) == ("first",)
        await book.stop()
        assert await runtime.whereis("book") is None
        await runtime.spawn(Book(), "second", name="book")
        assert await book.call(Read()) == ("second",)
        assert len(await runtime.store.runs()) == 2


async def test_what_is_sent_by_name_reaches_a_run_that_nobody_has_loaded(store):
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Book(), id="b", name="book")
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Probe(first=lambda m: [send(Name("book"), "close")]), None)
    async with Runtime(store=store, machines=[Book()]) as runtime:
        await asyncio.sleep(1)
        assert (await runtime.store.run("b")).state == "closed"


@pytest.mark.parametrize(
    ("name", "messages", "reason"),
    [("nobody", ["x"], "no run has"), ("book", [7], "accept"), ("book", ["end", "x"], "is over")],
)
async def test_a_sender_hears_what_did_not_arrive(store, name, messages, reason):
    heard = []
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Book(), name="book")
        await runtime.spawn(noting(heard, lambda m: [send(Name(name), x) for x in messages]), None)
        await asyncio.sleep(60)
    (notice,) = heard
    assert (type(notice), notice.message.name) == (Info, name)
    assert reason in notice.message.reason


async def test_a_monitor_outlasts_a_restart(store):
    heard = []
    watcher = noting(heard, lambda m: [monitor("book", key="m")])
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Book(), name="book")
        await runtime.spawn(watcher, None)
    async with Runtime(store=store, machines=[Book()]) as runtime:
        book = await runtime.whereis("book")
        await book.cast("end")
        await book.result()
    async with Runtime(store=store, machines=[watcher]):
        await asyncio.sleep(60)
    assert heard == [Done(Down("book", None), "m")]


async def test_children_come_back_and_one_that_crashes_goes_on_from_its_last_step(store):
    top = Supervisor({"a": Book(), "b": Book()})
    async with Runtime(store=store) as runtime:
        await runtime.spawn(top, id="top")
        await (await runtime.whereis("a")).call(Add(1))
    async with Runtime(store=store) as runtime:
        await runtime.spawn(top, id="top")
        a = await runtime.whereis("a")
        with pytest.raises(NotRunning, match="poison"):
            await a.call(Add("poison"))
        assert await a.call(Read()) == (1,)


@pytest.mark.parametrize(("skip", "items"), [(False, (1, "poison", 2)), (True, (1, 2))])
async def test_an_event_that_crashes_a_child_every_time_parks_it_until_a_retry(store, skip, items):
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Supervisor({"a": Book()}), id="top")
        a = await runtime.whereis("a")
        for item in (1, "poison", 2):
            await a.cast(Add(item))
        await status_is(runtime, "top", "parked")
        assert "a: Book.open crashed on Cast(Add)" in (await runtime.store.run("top")).error
    mended = Supervisor({"a": Book(poison=lambda item: False)})
    async with Runtime(store=store, machines=[mended]) as runtime:
        top = await runtime.retry("top", skip=skip)
        await status_is(runtime, "top", "idle")
        assert await (await runtime.whereis("a")).call(Read()) == items
        assert await top.call(ListChildren()) == {"a": "running"}


@pytest.mark.parametrize(("skip", "items"), [(False, (1, "poison", 2)), (True, (1, 2))])
async def test_a_failed_run_is_retried_with_its_name_and_its_unread_messages(store, skip, items):
    async with Runtime(store=store) as runtime:
        book = await runtime.spawn(Book(), id="b", name="book")
        await asyncio.gather(*(book.cast(Add(item)) for item in (1, "poison", 2)))
        with pytest.raises(Crashed):
            await book.result()
        info = await runtime.store.run("b")
        assert (info.status, info.state) == ("failed", "open")
        assert "that is poison" in info.error
    async with Runtime(store=store, machines=[Book(poison=lambda item: False)]) as runtime:
        await runtime.retry("b", skip=skip)
        assert await (await runtime.whereis("book")).call(Read()) == items
        with pytest.raises(ValueError, match="not failed or parked"):
            await runtime.retry("b")


@pytest.mark.parametrize("safe", [True, False])
async def test_a_retry_runs_the_task_that_failed_again_only_if_that_is_safe(store, safe):
    calls = []

    async def body(self, name):
        calls.append(self.idempotency_key)
        if len(calls) == 1:
            raise ConnectionError("the service is down")
        return name

    machine = Book(body)
    async with Runtime(store=store, machines=[machine]) as runtime:
        book = await runtime.spawn(machine, id="b")
        await book.cast(Work("job", safe))
        with pytest.raises(Crashed):
            await book.result()
        with pytest.raises(ValueError, match="none to skip"):
            await runtime.retry("b", skip=True)
        book = await runtime.retry("b")
        if safe:
            assert await until(lambda: book.call(Read())) == ("job",)
        else:
            with pytest.raises(Crashed, match="the service is down"):
                await book.result()
    assert calls == calls[:1] * (2 if safe else 1)


@pytest.mark.parametrize("behind", [(), ("innocent",)])
async def test_a_message_that_fails_a_retry_too_can_still_be_skipped(store, behind):
    async with Runtime(store=store, machines=[book := Book()]) as runtime:
        ref = await runtime.spawn(book, id="b")
        await asyncio.gather(*(ref.cast(Add(item)) for item in ("poison", *behind)))
        for skip in (False, False, True):
            with pytest.raises(Crashed, match="that is poison"):
                await ref.result()
            ref = await runtime.retry("b", skip=skip)
        assert await ref.call(Read()) == behind


async def test_a_child_whose_name_is_taken_is_refused_before_it_does_any_work(store):
    started = []

    async def body(self):
        started.append(True)

    worker = Probe(first=lambda m: [task(m.work)], body=body)
    async with Runtime(store=store) as runtime:
        await runtime.spawn(Book(), name="taken")
        top = await runtime.spawn(Supervisor(kinds={"worker": Child(worker)}))
        with pytest.raises(NameTaken):
            await top.call(AddChild("taken", "worker"))
        assert await top.call(ListChildren()) == {}
    assert not started


@pytest.mark.real_time
async def test_a_named_child_is_followed_from_another_runtime(store):
    top = Supervisor({"a": Child(Book(), restart="temporary")})
    async with Runtime(store=store) as first, Runtime(store=store, machines=[top]) as second:
        await first.spawn(top)
        a = await second.whereis("a")
        assert await a.call(Add(1)) == 1
        await a.cast("end")
        assert await a.result() == (1,)
