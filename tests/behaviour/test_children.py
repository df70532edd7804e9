"""Children, supervision, names and monitors."""

import asyncio

import pytest

from clickpen import Call, Cast, Done, Info, NotRunning, keep, reply, send, spawn, task
from clickpen.runtime import Progress
from clickpen.supervision import Child, Down, Name, NameTaken, Supervisor, Undelivered, monitor
from tests.durable.machines import Add, Book, Read, until
from tests.machines import Probe, Question

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


class Sender(Probe):
    accepts = str | Question | Undelivered | Add


class Echo(Probe):
    pass


async def test_children_work_side_by_side(opened):
    together = asyncio.Barrier(3)

    async def body(self):
        await together.wait()
        return self.run_id

    def gather(self, state, event, data):
        data = (*data, event.value)
        return self.stop(sorted(data)) if len(data) == 3 else keep(data=data)

    child = Probe(lambda self, s, e, d: self.stop(e.value), lambda s: [task(s.work)], body=body)
    parent = Probe(gather, lambda self: [spawn(child, None, key=key) for key in "abc"], child)
    async with opened(parent) as runtime:
        ref = await runtime.spawn(parent, ())
        assert await ref.result() == [f"{ref.id}~{number}" for number in (1, 2, 3)]


async def test_a_stream_has_the_progress_of_a_childs_task(opened):
    heard = asyncio.Event()

    async def body(self):
        self.progress("one")
        await heard.wait()
        self.progress("two")

    def on(self, state, event, data):
        return keep(spawn(child, None, key="c")) if isinstance(event, Cast) else self.stop(0)

    child = Probe(lambda self, s, e, d: self.stop(0), lambda s: [task(s.work)], body=body)
    async with opened(parent := Probe(on, inner=child)) as runtime:
        ref, seen = await runtime.spawn(parent), []
        stream = ref.stream()
        await ref.cast("go")
        async for update in stream:
            if isinstance(update, Progress):
                seen.append((update.value, update.path))
                heard.set()
    assert seen == [("one", ("c",)), ("two", ("c",))]


async def test_a_childs_task_ends_with_its_parent(opened):
    began, ended = asyncio.Event(), []

    async def body(self):
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    child = Probe(first=lambda self: [task(self.work)], body=body)
    async with opened(
        parent := Probe(first=lambda s: [spawn(child, None)], inner=child)
    ) as runtime:
        ref = await runtime.spawn(parent)
        await began.wait()
        await ref.stop()
        assert ended


async def test_a_supervised_child_is_restarted_under_its_name(opened, name):
    tree = Supervisor({name: Child(Book(), resume=False)})
    async with opened(tree) as runtime:
        top = await runtime.spawn(tree)
        child = await runtime.whereis(name)
        assert await child.call(Add("a")) == 1
        with pytest.raises(NotRunning):
            await child.call(Add("poison"))
        assert await child.call(Add("b")) == 1
        await top.stop()
        assert await runtime.whereis(name) is None


async def test_a_name_has_one_run_at_a_time(opened, name):
    async with opened(book := Book()) as runtime:
        refs = await asyncio.gather(*(runtime.get_or_spawn(name, book) for _ in range(4)))
        assert len({ref.id for ref in refs}) == 1
        with pytest.raises(NameTaken):
            await runtime.spawn(book, name=name)
        await refs[0].cast("end")
        await refs[0].result()
        await runtime.spawn(book, "the heir", name=name)
        assert await refs[1].call(Read()) == ("the heir",)


async def test_a_child_whose_name_is_taken_fails_and_does_no_work(opened, name):
    worked = []

    def on(self, state, event, data):
        began = isinstance(event, Cast)
        return keep(spawn(child, None, name=name)) if began else self.stop(str(event.error))

    child = Probe(first=lambda self: [task(self.blocking)], body=worked.append)
    parent = Probe(on, inner=child)
    async with opened(book := Book(), parent) as runtime:
        await runtime.spawn(book, name=name)
        ref = await runtime.spawn(parent)
        await ref.cast("go")
        assert "is taken" in await ref.result()
    assert not worked


async def test_runs_send_by_name_and_hear_what_did_not_arrive(opened, name):
    def on(self, state, event, data):
        if isinstance(event, Info):
            return self.stop(event.message)
        return keep(*(send(Name(to), Add(n)) for n, to in enumerate([name, name, name + "?"])))

    async with opened(book := Book(), sender := Sender(on)) as runtime:
        receiver, ref = await runtime.spawn(book, name=name), await runtime.spawn(sender)
        await ref.cast("go")
        assert await ref.result() == Undelivered(name + "?", "no run has that name")
        assert await until(lambda: receiver.call(Read())) == (0, 1)


async def test_a_call_that_is_passed_on_is_answered_by_the_other_run(opened, name):
    def forward(self, state, event, data):
        return keep(send(Name(name), event.message)) if isinstance(event, Call) else None

    echo = Echo(lambda self, state, event, data: keep(reply(event.message, "from afar")))
    async with opened(echo, sender := Sender(forward)) as runtime:
        await runtime.spawn(echo, name=name)
        assert await (await runtime.spawn(sender)).call(Question()) == "from afar"


async def test_a_monitor_learns_why_a_run_has_ended(opened, name):
    def first(self):
        return [monitor(name), send(Name(name), Add("poison"))]

    def on(self, state, event, data):
        return self.stop(event.value) if isinstance(event, Done) else None

    async with opened(book := Book(), watcher := Sender(on, first)) as runtime:
        await runtime.spawn(book, name=name)
        down = await (await runtime.spawn(watcher)).result()
    assert isinstance(down, Down)
    assert "that is poison" in down.reason
