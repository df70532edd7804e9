import asyncio
import contextvars
import gc
import sys
import threading
import time
import traceback
import weakref
from datetime import timedelta

import pytest

from clickpen import (
    Call,
    Cast,
    Crashed,
    Done,
    Failed,
    NotRunning,
    OutcomeUnknown,
    Runtime,
    Stopped,
    Timeout,
    Unhandled,
    emit,
    fail,
    goto,
    internal,
    keep,
    postpone,
    reply,
    run,
    run_sync,
    spawn,
    state_timeout,
    task,
)
from clickpen.runtime import Emitted
from clickpen.runtime.process import Process
from tests.machines import OutOfStock, Probe, Question


def finish(self, state, event, data):
    return self.stop(event.value) if isinstance(event, Done) else fail(event.error)


def working(body, on=finish, **options):
    method = "work" if asyncio.iscoroutinefunction(body) else "blocking"
    return Probe(on, lambda self: [task(getattr(self, method), **options)], body=body)


def waits(self, state, event, data):
    match state, event:
        case "a", Call():
            return keep(postpone())
        case "a", _:
            return goto(self.b)
        case "b", Call(question):
            return keep(reply(question, f"{question.text} at {self.now:g}"))


async def test_postponed_call_is_answered_after_the_state_changes():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe(waits, lambda self: [state_timeout(timedelta(days=400))]))
        answers = await asyncio.gather(*(ref.call(Question(text)) for text in "ab"))
    assert answers == ["a at 3.456e+07", "b at 3.456e+07"]


async def test_call_times_out_and_its_late_reply_harms_nobody():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe(waits, lambda self: [state_timeout(10)]), id="me")
        with pytest.raises(TimeoutError, match="<Probe 'me' in a> did not answer Question in 2 s"):
            await ref.call(Question("first"), timeout=2)
        assert await ref.call(Question("second")) == "second at 10"


async def test_unhandled_messages_leave_the_machine_running(caplog):
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe(), id="me")
        await ref.info("ping")
        with pytest.raises(Unhandled):
            await ref.call("ping")
        with pytest.raises(TypeError, match=r"does not accept float: it accepts str \| int"):
            await ref.cast(1.5)
    assert caplog.messages == ["Probe.a does not handle Info('ping') (run 'me')"]


async def test_callers_of_a_run_that_ends_get_an_error_at_once():
    def on(self, state, event, data):
        return keep(postpone()) if isinstance(event, Call) else fail(OutOfStock("tea", 0))

    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe(on, lambda self: [state_timeout(1)]))
        for send in (ref.call, ref.call, ref.cast):
            with pytest.raises(NotRunning, match="failed with OutOfStock: only 0 of tea"):
                await send("hello")
        with pytest.raises(OutOfStock):
            await ref.result()


async def test_stop_comes_after_earlier_messages_and_waits_for_cleanup():
    cleaned = []

    async def body(self):
        try:
            await asyncio.sleep(3600)
        finally:
            await asyncio.sleep(2)
            cleaned.append(True)

    def first(self):
        return [task(self.work)]

    machine = Probe(lambda s, _, e, n: keep(data=n + 1), first, body=body, keeps=lambda n, _: n)
    async with Runtime() as runtime:
        ref = await runtime.spawn(machine, 0)
        await asyncio.sleep(1)
        await ref.cast("one")
        await ref.stop()
        assert (cleaned, ref.partial) == ([True], 1)
        with pytest.raises(Stopped):
            await ref.result()
        await ref.stop()


@pytest.mark.real_time
async def test_timer_and_task_that_fired_while_the_machine_was_busy_never_deliver(monkeypatch):
    seen, posted, post = [], [], Process.post

    def spy(process, run, signal, *receipt):
        posted.append(type(signal).__name__)
        post(process, run, signal, *receipt)

    monkeypatch.setattr(Process, "post", spy)
    go = asyncio.Event()

    def on(self, state, event, data):
        seen.append(event)
        if event == Cast("leave"):
            assert {"Expired", "Finished"} <= set(posted)  # both are in the mailbox behind this
            return goto(self.b)
        return keep(reply(event.caller, state))

    async def body(self):
        await go.wait()

    def first(self):
        return [state_timeout(0.2), task(self.work)]

    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe(on, first, body=body))
        for _ in range(3):
            await asyncio.sleep(0)
        sending = asyncio.create_task(ref.cast("leave"))
        go.set()
        time.sleep(0.25)  # the loop is busy past the deadline
        await sending
        assert await ref.call("where") == "b"
    assert not any(isinstance(event, Timeout | Done) for event in seen)


async def test_crash_reports_machine_state_event_transitions_and_traceback():
    def buggy(self, state, event, count):
        return goto("b" if state == "a" else "a", internal("tick"), data=count - 1 + 0 // count)

    with pytest.raises(Crashed) as caught:
        await run(Probe(buggy, lambda self: [internal("tick")]), 21)
    crash = caught.value
    assert str(crash).startswith("Probe.b crashed on Internal('tick'): ZeroDivisionError")
    assert str(crash).endswith("b: Internal('tick') -> a\n  Probe.a: Internal('tick') -> b")
    assert len(crash.recent) == 8
    assert traceback.extract_tb(crash.__cause__.__traceback__)[-1].name == "buggy"


async def test_unhandled_failure_of_a_task_keeps_the_tasks_traceback():
    class Private(Exception): ...

    async def broken_kettle(self):
        raise Private("no water")

    with pytest.raises(Crashed, match=r"crashed on Failed\(work\): Private: no water") as caught:
        await run(working(broken_kettle, lambda *_: None))
    assert "in broken_kettle" in "".join(traceback.format_exception(caught.value))


async def test_crash_that_nobody_waits_for_is_logged(caplog):
    async with Runtime() as runtime:
        await runtime.spawn(Probe(first=lambda self: [state_timeout(1)]), id="alone")
        await asyncio.sleep(2)
    (record,) = caplog.records
    assert "'alone'" in record.message and isinstance(record.exc_info[1], Crashed)


async def test_failing_init_fails_spawn_and_frees_the_id():
    async with Runtime() as runtime:
        with pytest.raises(Crashed, match="Probe crashed on init"):
            await runtime.spawn(Probe(first=lambda self: 1 / 0), id="x")
        await runtime.spawn(Probe(), id="x")
        with pytest.raises(ValueError, match="running already"):
            await runtime.spawn(Probe(), id="x")


async def test_misuse_says_the_right_spelling():
    with pytest.raises(RuntimeError, match="async with"):
        await Runtime().spawn(Probe())
    with pytest.raises(TypeError, match=r"write Probe\(\.\.\.\)"):
        await run(Probe)
    with pytest.raises(RuntimeError, match="await run"):
        run_sync(Probe())


def test_run_sync_runs_a_plain_task_on_a_thread_with_its_scope():
    def body(self):
        return [threading.current_thread() is threading.main_thread(), self.context]

    assert run_sync(working(body), context="acme") == [False, "acme"]


async def test_hung_thread_times_out_and_does_not_hold_up_the_runtime():
    hang = threading.Event()
    with pytest.raises(OutcomeUnknown):
        await run(working(lambda self: hang.wait(), timeout=0.05))
    hang.set()


async def cancelled_inside(self):
    raise asyncio.CancelledError


@pytest.mark.parametrize(
    ("body", "name"),
    [
        (cancelled_inside, "CancelledError"),
        (lambda self: sys.exit(3), "SystemExit"),
        (lambda self: next(iter(())), "StopIteration"),
    ],
)
async def test_task_always_ends_as_done_or_failed(body, name):
    def on(self, state, event, data):
        assert isinstance(event, Failed)
        return self.stop(str(event.error))

    assert name in await run(working(body, on))


async def test_p24_wait_for_around_a_run_cancels_its_work_and_leaves_no_task(caplog):
    cancelled = []

    async def body(self):
        try:
            await asyncio.sleep(3600)
        except asyncio.CancelledError:
            cancelled.append(asyncio.get_running_loop().time())
            return "a late result"

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(run(working(body)), 1)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    await asyncio.sleep(7200)
    assert (cancelled, caplog.records) == ([1], [])


async def test_run_that_is_cancelled_twice_still_waits_for_a_stubborn_task():
    async def body(self):
        try:
            await asyncio.sleep(3600)
        except asyncio.CancelledError:
            await asyncio.sleep(3600)

    running = asyncio.create_task(run(working(body)))
    for _ in range(2):
        await asyncio.sleep(1)
        running.cancel()
    await asyncio.wait([running])
    assert running.cancelled()
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_leaving_the_runtime_terminates_runs_and_fails_their_callers():
    endings = []
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe(waits, last=lambda end, *_: endings.append(end.error)))
        waiting = asyncio.create_task(ref.call(Question()))
        await asyncio.sleep(1)
    assert [type(error) for error in endings] == [Stopped]
    with pytest.raises(NotRunning):
        await waiting


async def test_tasks_see_the_variables_of_the_starter_and_not_of_a_caller():
    who = contextvars.ContextVar("who")

    async def body(self):
        return who.get()

    def on(self, state, event, data):
        return self.stop(event.value) if isinstance(event, Done) else keep(task(self.work))

    async with Runtime() as runtime:
        who.set("starter")
        ref = await runtime.spawn(Probe(on, body=body))
        await asyncio.sleep(1)
        who.set("caller")
        await ref.cast("go")
        assert await ref.result() == "starter"


@pytest.mark.in_memory
async def test_runtime_keeps_nothing_of_a_run_that_has_ended():
    async with Runtime() as runtime:
        machine = working(lambda self: 1)
        gone = weakref.ref(machine)
        await (await runtime.spawn(machine)).result()
        del machine
        await asyncio.sleep(1)
        gc.collect()
        assert gone() is None


@pytest.mark.in_memory
async def test_thousands_of_postponed_calls_are_answered_in_order():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe(waits, lambda self: [state_timeout(1)]))
        answers = await asyncio.gather(*(ref.call(Question(str(n))) for n in range(5000)))
    assert answers == [f"{n} at 1" for n in range(5000)]


async def test_reply_finds_its_own_caller_from_another_run():
    def holds(self, state, event, data):
        return keep(emit(event.message)) if isinstance(event, Call) else None

    def answers(self, state, event, data):
        return keep(reply(event.message, "for you")) if isinstance(event, Cast) else keep()

    async with Runtime() as runtime:
        one, other = await runtime.spawn(Probe(holds)), await runtime.spawn(Probe(answers))
        stream = one.stream()
        mine, theirs = (asyncio.create_task(ref.call(Question())) for ref in (one, other))
        await other.cast(await anext(u.value async for u in stream if isinstance(u, Emitted)))
        assert (await mine, theirs.done()) == ("for you", False)
        theirs.cancel()


async def test_whatever_escapes_a_step_ends_the_run_and_hangs_nobody():
    def on(*_):
        raise asyncio.CancelledError

    with pytest.raises(Crashed, match="CancelledError"):
        await run(Probe(on, lambda self: [state_timeout(1)]))


async def test_stopping_hides_no_crash(caplog):
    child = Probe(last=lambda *_: 1 / 0)
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe(lambda *_: [][0], lambda s: [spawn(s.inner, 0)], child))
        await asyncio.sleep(1)
        await ref.cast("crash")
        await ref.stop()
    logged = [type(record.exc_info[1].error) for record in caplog.records]
    assert logged == [ZeroDivisionError, IndexError]
