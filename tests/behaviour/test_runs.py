"""Messages, timers, tasks and streams."""

import asyncio
from enum import Enum

import pytest

from clickpen import (
    Call,
    Cast,
    Crashed,
    Done,
    Failed,
    InvalidTransition,
    NotRunning,
    Retry,
    Stopped,
    Table,
    Timeout,
    Unhandled,
    goto,
    keep,
    reply,
    spawn,
    state_timeout,
    task,
)
from clickpen.core import Unstorable
from clickpen.runtime import Emitted, Progress, Transition
from clickpen.stateless import Agent, Command, Server
from tests.durable.machines import Add, Alarm, Book, Read, Work, until
from tests.machines import OutOfStock, Probe

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


async def test_messages_are_handled_in_order_and_give_the_result(opened):
    async with opened(book := Book()) as runtime:
        ref = await runtime.spawn(book, "first")
        for item in range(30):
            await ref.cast(Add(item))
        assert await ref.call(Add("last")) == 32
        await ref.cast("end")
        assert await ref.result() == ("first", *range(30), "last")
        with pytest.raises(NotRunning):
            await ref.call(Read())


async def test_postponed_calls_are_answered_after_the_state_changes(opened):
    async with opened(book := Book()) as runtime:
        ref = await runtime.spawn(book)
        await ref.cast("close")
        calls = [asyncio.create_task(ref.call(Add(item))) for item in range(20)]
        assert await ref.call(Read()) == ()
        assert ref.state == "closed"
        await ref.cast("open")
        assert sorted(await asyncio.gather(*calls)) == list(range(1, 21))


async def test_a_resend_is_handled_once_and_gets_the_same_reply(opened):
    async with opened(book := Book()) as runtime:
        ref = await runtime.spawn(book)
        assert await asyncio.gather(*(ref.call(Add("a"), id="1") for _ in "ab")) == [1, 1]
        await ref.cast(Add("b"), id="2")
        await ref.cast(Add("b"), id="2")
        assert await ref.call(Add("a"), id="1") == 1
        await ref.cast("end")
        assert await ref.result() == ("a", "b")
        assert await ref.call(Add("a"), id="1") == 1


async def test_an_unhandled_or_foreign_message_fails_only_its_sender(opened):
    async with opened(book := Book()) as runtime:
        ref = await runtime.spawn(book)
        with pytest.raises(Unhandled, match=r"Book\.open"):
            await ref.call("nonsense")
        with pytest.raises(TypeError):
            await ref.cast(3.5)
        assert await ref.call(Read()) == ()


async def test_a_crash_names_its_place_and_fails_those_who_wait(opened):
    async with opened(book := Book()) as runtime:
        ref = await runtime.spawn(book)
        with pytest.raises(NotRunning):
            await ref.call(Add("poison"))
        with pytest.raises(Crashed, match=r"Book\.open crashed on Call\(Add\).*poison"):
            await ref.result()


async def test_an_init_that_fails_fails_the_spawn(opened):
    async with opened(probe := Probe(first=lambda self: 1 / 0)) as runtime:
        with pytest.raises(Crashed, match="ZeroDivisionError"):
            await runtime.spawn(probe)


async def test_timers_fire_in_order_and_a_replaced_one_does_not(opened):
    async with opened(book := Book()) as runtime:
        ref = await runtime.spawn(book)
        for name, after in [("never", 3600), ("late", 3600), ("early", 0), ("late", 0.2)]:
            await ref.cast(Alarm(name, after))

        async def fired():
            return [name for name, _ in await ref.call(Read())] == ["early", "late"]

        await until(fired)


async def test_leaving_a_state_cancels_its_task(opened):
    began, cancelled = asyncio.Event(), asyncio.Event()

    async def body(self):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    def on(self, state, event, data):
        if isinstance(event, Cast):
            return goto(self.b, state_timeout(0.05))
        return self.stop(type(event).__name__)

    async with opened(probe := Probe(on, lambda self: [task(self.work)], body=body)) as runtime:
        ref = await runtime.spawn(probe)
        await began.wait()
        await ref.cast("go")
        assert await ref.result() == Timeout.__name__
        await cancelled.wait()


@pytest.mark.parametrize(("safe", "error"), [(True, "TimedOut"), (False, "OutcomeUnknown")])
async def test_a_task_that_is_late_fails_as_its_kind_does(opened, safe, error):
    def first(self):
        return [task(self.work, timeout=0.1, idempotent=safe)]

    def on(self, state, event, data):
        return self.stop(type(event.error).__name__)

    async with opened(probe := Probe(on, first, body=lambda self: asyncio.sleep(60))) as runtime:
        assert await (await runtime.spawn(probe)).result() == error


async def test_a_task_is_retried_with_one_key_and_sees_the_context(opened, name):
    keys = []

    def body(self, item):
        keys.append(self.idempotency_key)
        raise OutOfStock(f"{item} for {self.context}", len(keys))

    def first(self):
        return [task(self.blocking, "tea", idempotent=True, retry=Retry(3, backoff=0.01))]

    def on(self, state, event, data):
        assert isinstance(event, Failed)
        return self.stop((str(event.error), event.error.left))

    async with opened(probe := Probe(on, first, body=body)) as runtime:
        ref = await runtime.spawn(probe, id=name, context="a tenant")
        assert await ref.result() == ("only 3 of tea for a tenant", 3)
    assert keys == [f"{name}~1"] * 3


async def test_a_result_that_cannot_be_stored_fails_its_task(opened):
    async def body(self):
        return object()

    def on(self, state, event, data):
        return self.stop(isinstance(event.error, Unstorable))

    async with opened(probe := Probe(on, lambda self: [task(self.work)], body=body)) as runtime:
        assert await (await runtime.spawn(probe)).result() is True


async def test_a_stream_has_transitions_values_progress_and_the_result(opened):
    seen_first = asyncio.Event()

    async def body(self, name):
        self.progress("one")
        await seen_first.wait()  # so it came while the task ran
        self.progress("two")
        return name

    async with opened(book := Book(body)) as runtime:
        ref = await runtime.spawn(book)
        stream, seen = ref.stream(), []
        await ref.cast(Add("x"))
        await ref.cast(Work("job"))
        async for update in stream:
            seen.append(str(update) if isinstance(update, Transition) else update)
            if isinstance(update, Progress):
                seen_first.set()
            elif seen[-1] == "Book.open: Done(work)":
                await ref.cast("end")
    assert seen[:-2] == [
        "Book: init -> open",
        "Book.open: Cast(Add)",
        Emitted("x"),
        "Book.open: Cast(Work)",
        Progress("one", "work", 1),
        Progress("two", "work", 1),
        "Book.open: Done(work)",
    ]
    assert seen[-1] == Done(("x", "job"))


async def test_stop_runs_terminate_and_waits_for_tasks(opened):
    began, order = asyncio.Event(), []

    async def body(self):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            order.append("task")

    def last(outcome, state, data):
        order.append(type(outcome.error))

    probe = Probe(first=lambda self: [task(self.work)], body=body, last=last)
    async with opened(probe) as runtime:
        ref = await runtime.spawn(probe)
        await began.wait()
        await ref.stop()
        assert order == [Stopped, "task"]
        with pytest.raises(Stopped):
            await ref.result()


async def test_a_call_can_time_out_and_get_finds_the_run(opened, name):
    def on(self, state, event, data):
        return keep(reply(event.caller, data)) if event == Call("now", event.caller) else keep()

    async with opened(probe := Probe(on)) as runtime:
        ref = await runtime.spawn(probe, "here", id=name)
        with pytest.raises(TimeoutError):
            await ref.call("never", timeout=0.1)
        assert await (await runtime.get(name)).call("now") == "here"
        with pytest.raises(LookupError, match="no run"):
            await runtime.get(name + "-other")


@pytest.mark.parametrize("opened", ["sqlite", "postgres", "temporal"], indirect=True)
async def test_each_step_is_stored_with_the_time_that_it_saw(opened, monkeypatch):
    monkeypatch.setattr("clickpen.core.run_tree.MAX_STEPS", 2)
    seen = []

    def first(self):
        seen.append(self.now)
        return [spawn(child, None) for _ in range(3)] + [state_timeout(0.01)]

    def on(self, state, event, data):
        seen.append(self.now)
        return keep(task(self.blocking)) if isinstance(event, Timeout) else self.stop(None)

    births = set()
    child = Probe(first=lambda self: births.add(self.now) or ())
    async with opened(probe := Probe(on, first, child)) as runtime:
        await (ref := await runtime.spawn(probe)).result()
        steps = await runtime.store.history(ref.id)
    assert births == {seen[0]}  # although they take more than one advance to start
    assert [step.time for step in steps if step.transitions][:3] == seen


Door, Push = Enum("Door", "SHUT OPEN"), Enum("Push", "IN OUT")


def rename(to: str) -> dict[str, str]:
    return {"name": to}


class Badge(Agent, actions=[rename]):
    pass


async def test_a_table_and_a_stateless_server_are_machines_too(opened):
    door, server = Table({(Door.SHUT, Push.IN): Door.OPEN}, initial=Door.SHUT), Server(Badge())
    async with opened(door, server) as runtime:
        ref = await runtime.spawn(door)
        with pytest.raises(InvalidTransition):
            await ref.call(Push.OUT)
        assert await ref.call(Push.IN) is Door.OPEN
        agent = await (await runtime.spawn(server)).call(Command(rename, {"to": "Ada"}))
    assert agent.state == {"name": "Ada"}
