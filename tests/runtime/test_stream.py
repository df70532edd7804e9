import asyncio

import pytest

from clickpen import (
    Cast,
    Crashed,
    Done,
    OutcomeUnknown,
    Runtime,
    cancel,
    delegate,
    emit,
    goto,
    keep,
    release,
    spawn,
    state_timeout,
    task,
)
from clickpen.runtime import Emitted, Gap, Progress, Transition
from tests.machines import Deaf, Probe
from tests.runtime.test_runtime import working


async def collect(stream):
    return [update async for update in stream]


def said(updates):
    return [update.value for update in updates if isinstance(update, Progress | Emitted)]


def echo(self, state, event, data):
    return self.stop("end") if event == Cast("stop") else goto(self.b, emit(event.message))


async def test_every_subscriber_sees_transitions_and_values_in_order():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe(echo))
        streams = [ref.stream(), ref.stream()]
        await ref.cast("hi")
        await ref.cast("stop")
        first, second = await asyncio.gather(*map(collect, streams))
    assert first == second
    assert [str(u) if isinstance(u, Transition) else u for u in first] == [
        "Probe: init -> a",
        "Probe.a: Cast('hi') -> b",
        Emitted("hi"),
        "Probe.b: Cast('stop')",
        Done("end"),
    ]


async def test_subscriber_that_comes_after_the_end_gets_the_result():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe(echo))
        await ref.cast("stop")
        await ref.result()
    assert await collect(ref.stream()) == [Done("end")]


async def test_slow_subscriber_stalls_nothing_and_sees_a_gap():
    async def body(self):
        for token in range(1000):
            self.progress(token)
            await asyncio.sleep(0)

    async with Runtime() as runtime:
        ref = await runtime.spawn(working(body))
        slow, quick = ref.stream(backlog=3), asyncio.create_task(collect(ref.stream(backlog=3)))
        await ref.result()
        late = await collect(slow)
    assert (late[0], said(late), late[-1]) == (Gap(999), [998, 999], Done(None))
    assert said(await quick) == list(range(1000))


async def hour(self):
    await asyncio.sleep(3600)


@pytest.mark.parametrize(
    ("machine", "error"),
    [
        (Probe(lambda *_: 1 / 0, lambda self: [state_timeout(5)]), Crashed),
        (working(hour, timeout=5), OutcomeUnknown),
    ],
)
async def test_p22_iteration_ends_promptly_with_the_failure(machine, error):
    async with Runtime() as runtime:
        ref = await runtime.spawn(machine)
        for _ in ("in time", "too late"):
            with pytest.raises(error):
                await collect(ref.stream())
    assert asyncio.get_running_loop().time() == 5


async def test_progress_from_a_thread_comes_before_the_result_and_names_its_task():
    async with Runtime() as runtime:
        ref = await runtime.spawn(working(lambda self: self.progress("half"), key="job"))
        updates = await collect(ref.stream())
    assert updates[1] == Progress("half", "job", 1, ())


async def test_cancelled_task_publishes_nothing():
    async def body(self):
        try:
            await asyncio.sleep(9)
        finally:
            self.progress("too late")

    def on(self, state, event, data):
        return goto(self.b, state_timeout(1)) if state == "a" else self.stop(None)

    async with Runtime() as runtime:
        machine = Probe(on, lambda self: [task(self.work), state_timeout(1)], body=body)
        assert said(await collect((await runtime.spawn(machine)).stream())) == []


async def talk(self):
    self.progress("one")
    await asyncio.sleep(10)
    self.progress("two")


def talker():
    def on(self, state, event, data):
        return self.stop(None, emit("three"))

    return Deaf(on, lambda self: [task(self.work)], body=talk, last=lambda *_: [emit("bye")])


def guard(begin, progress, inner):
    def on(self, state, event, data):
        match event:
            case Cast("pass"):
                return keep(emit("checked"), release("inner"))
            case Cast("block"):
                return keep(cancel("inner"))
            case Cast("stop"):
                return self.stop(None)
        return keep()

    return Probe(on, lambda self: [begin(self.inner, None, progress=progress)], inner)


ALL = ["one", "two", "three", "bye"]


@pytest.mark.parametrize("begin", [delegate, spawn])
@pytest.mark.parametrize("inside", [None, delegate, spawn])
@pytest.mark.parametrize(
    ("progress", "at", "verdict", "seen"),
    [
        ("live", 20, "pass", [*ALL, "checked"]),
        ("mute", 5, "pass", ["checked"]),
        ("hold", 5, "pass", ["checked", *ALL]),
        ("hold", 20, "pass", ["checked", *ALL]),
        ("hold", 5, "block", []),
        ("hold", 20, "block", []),
        ("hold", 5, "stop", []),
    ],
)
async def test_enclosing_flow_mutes_or_holds_progress(begin, inside, progress, at, verdict, seen):
    inner = talker()
    if inside:
        inner = Deaf(lambda *_: keep(), lambda self: [inside(self.inner, None)], inner)
    async with Runtime() as runtime:
        ref = await runtime.spawn(guard(begin, progress, inner))
        stream = ref.stream()
        await asyncio.sleep(at)
        await ref.cast(verdict)
        await asyncio.sleep(30)
        if verdict != "stop":
            await ref.cast("stop")
        updates = await collect(stream)
    assert said(updates) == seen
    paths = {update.path for update in updates if isinstance(update, Progress)}
    assert paths <= {("inner", "inner") if inside else ("inner",)}
