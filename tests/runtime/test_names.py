import asyncio

import pytest

from clickpen import (
    Call,
    Cast,
    Done,
    Failed,
    Info,
    NotRunning,
    Runtime,
    Stopped,
    cancel,
    keep,
    reply,
    send,
    spawn,
)
from clickpen.supervision import Child, Down, Name, NameTaken, Supervisor, Undelivered, monitor
from tests.machines import Probe, Question
from tests.runtime.workers import Notes, Worker, quiet, tell, total


class Sender(Probe):
    accepts = str | Undelivered


def noting(heard, first, kind=Probe, inner=None):
    """Starts with these actions, notes every event, and cancels the key that it is sent."""

    def on(self, state, event, data):
        if isinstance(event, Cast):
            return keep(cancel(event.message))
        heard.append(event)
        return keep()

    return kind(on, first, inner)


async def test_name_belongs_to_one_run_until_it_ends():
    async with Runtime() as runtime:
        assert await runtime.whereis("a") is None
        first = await runtime.spawn(Worker(), 1, name="a")
        assert (await runtime.whereis("a")).id == first.id
        with pytest.raises(NameTaken, match="'a' is taken"):
            await runtime.spawn(Worker(), name="a")
        await first.stop()
        assert await runtime.whereis("a") is None
        await runtime.spawn(Worker(), 2, name="a")
        assert await total(runtime, "a") == 2


@pytest.mark.parametrize("name", ["", "a\nb", "a" * 501, 7])
async def test_bad_name_is_refused(name):
    async with Runtime() as runtime:
        for asking in (runtime.whereis(name), runtime.spawn(Worker(), name=name)):
            with pytest.raises(ValueError, match="a name is 1 to 500 printable"):
                await asking


async def test_only_a_ref_got_by_name_goes_on_to_the_next_run_of_that_name():
    async with Runtime() as runtime:
        made, found = await runtime.get_or_spawn("a", Worker()), await runtime.whereis("a")
        await made.stop()
        with pytest.raises(NotRunning):
            await found.call(0)
        second = await runtime.spawn(Worker(), 2, name="a")
        assert [await made.call(0), await found.call(0)] == [2, 2]
        await second.stop()
        await runtime.spawn(Worker(), name="a")
        with pytest.raises(NotRunning):
            await second.call(0)


async def test_many_who_get_or_spawn_at_once_share_one_run():
    notes = Notes()
    async with Runtime() as runtime:
        asking = [runtime.get_or_spawn("a", Worker("a", notes.append), n) for n in range(50)]
        refs = await asyncio.gather(*asking)
        assert (len({ref.id for ref in refs}), notes.take()) == (1, "+a")
        with pytest.raises(NameTaken, match="by a Worker"):
            await runtime.get_or_spawn("a", Probe())


async def test_tree_with_a_name_that_is_taken_does_not_start():
    twice = Supervisor({"a": Worker(), "in": Supervisor({"a": Worker()})})
    async with Runtime() as runtime:
        await runtime.spawn(Worker(), name="b")
        for machine in (twice, Supervisor({"a": Worker(), "b": Worker()})):
            with pytest.raises(NameTaken):
                await runtime.spawn(machine)
        assert await runtime.whereis("a") is None


async def test_child_whose_name_is_taken_fails_and_its_holder_is_left_alone():
    def on(self, state, event, data):
        if isinstance(event, Failed):
            return self.stop(type(event.error).__name__)
        return keep(spawn(self.inner, None, name="a"))

    async with Runtime() as runtime:
        await runtime.spawn(Worker(), 3, name="a")
        parent = await runtime.spawn(Probe(on, inner=Worker()))
        await parent.cast("go")
        assert (await parent.result(), await total(runtime, "a")) == ("NameTaken", 3)


async def test_name_passes_from_child_to_child_within_the_start():
    def first(self):
        return [spawn(self.inner, -1, name="a")]

    def on(self, state, event, data):
        return keep(spawn(self.inner, 2, name="a"))

    async with Runtime() as runtime:
        await runtime.spawn(Probe(on, first, Worker()))
        await quiet()
        assert await total(runtime, "a") == 2


@pytest.mark.parametrize("end", ["stop", "crash"])
async def test_named_child_ends_with_its_parent(end):
    def first(self):
        return [spawn(self.inner, None, name="a")]

    notes = Notes()
    async with Runtime() as runtime:
        parent = await runtime.spawn(Probe(lambda *_: 1 / 0, first, Worker("a", notes.append)))
        a = await runtime.whereis("a")
        waiting = asyncio.gather(a.call("hold"), a.result(), return_exceptions=True)
        await quiet()
        await (parent.stop() if end == "stop" else parent.cast("crash"))
        assert [type(each) for each in await waiting] == [NotRunning, Stopped]
        await quiet()
        assert (notes.take(), await runtime.whereis("a")) == ("+a -a", None)
        assert len(asyncio.all_tasks()) == 1


async def test_send_reaches_a_root_or_a_child_by_name_in_order():
    def first(self):
        return [send(Name(name), each) for name in "ab" for each in (1, "finish")]

    async with Runtime() as runtime:
        await runtime.spawn(Worker(), name="a")
        await runtime.spawn(Supervisor({"b": Child(Worker(), 5, restart="transient")}))
        refs = [await runtime.whereis(name) for name in "ab"]
        await runtime.spawn(Probe(first=first))
        assert [await ref.result() for ref in refs] == [1, 6]


@pytest.mark.parametrize(
    ("name", "messages", "why"),
    [
        ("nobody", [1], "no run has that name"),
        ("root", [1.5], "does not accept float"),
        ("root", ["finish", 1], "is over"),
        ("child", ["finish", 1], "is over"),
    ],
)
@pytest.mark.parametrize("kind", [Sender, Probe])
async def test_send_that_does_not_arrive_comes_back_or_is_logged(name, messages, why, kind, caplog):
    heard = []
    async with Runtime() as runtime:
        await runtime.spawn(Worker(), name="root")
        await runtime.spawn(noting([], lambda s: [spawn(s.inner, 0, name="child")], inner=Worker()))
        await runtime.spawn(noting(heard, lambda s: [send(Name(name), m) for m in messages], kind))
        await quiet()
    if kind is Sender:
        assert heard == [Info(Undelivered(name, heard[0].message.reason))]
        assert why in heard[0].message.reason and "not delivered" not in caplog.text
    else:
        assert heard == [] and why in caplog.text


@pytest.mark.parametrize("supervised", [False, True])
@pytest.mark.parametrize(("end", "reason"), [("finish", None), ("fail", "gave up")])
async def test_monitor_hears_of_one_end(supervised, end, reason):
    heard = []
    async with Runtime() as runtime:
        machine, name = (Supervisor({"a": Worker()}), None) if supervised else (Worker(), "a")
        await runtime.spawn(machine, name=name)
        await runtime.spawn(noting(heard, lambda self: [monitor("a"), monitor("x", key="k")]))
        await quiet()
        assert heard == [Done(Down("x", "no run has that name"), "k")]
        for _ in range(1 + supervised):
            await tell(runtime, "a", end)
        assert heard[1:] == [Done(Down("a", reason), "a")]


async def test_monitor_in_init_is_in_place_when_spawn_returns():
    heard = []
    async with Runtime() as runtime:
        a = await runtime.spawn(Worker(), name="a")
        await runtime.spawn(noting(heard, lambda self: [monitor("a")]))
        await a.cast("finish")
        await quiet()
        assert heard == [Done(Down("a", None), "a")]


async def test_cancelled_monitor_hears_nothing():
    heard = []
    async with Runtime() as runtime:
        await runtime.spawn(Worker(), name="a")
        watcher = await runtime.spawn(noting(heard, lambda self: [monitor("a")]))
        await watcher.cast("a")
        await tell(runtime, "a", "finish")
        assert heard == []


async def test_monitor_hears_of_a_child_that_resumes_only_once_it_is_parked():
    heard = []
    worker = Worker(broken=[False, True].pop)
    async with Runtime() as runtime:
        await runtime.spawn(Supervisor({"a": Child(worker, resume=True)}))
        await runtime.spawn(noting(heard, lambda self: [monitor("a")]))
        await quiet()
        await tell(runtime, "a", "shaky")
        assert heard == []
        await tell(runtime, "a", "crash")
        assert len(heard) == 1 and "boom" in heard[0].value.reason


async def test_child_that_passes_calls_on_does_not_keep_them_once_they_are_answered():
    def forward(self, state, event, data):
        assert isinstance(event, Call)
        return keep(send(Name("back"), event.message))

    def answer(self, state, event, data):
        return keep(reply(event.message, event.message.text.upper()))

    async with Runtime() as runtime:
        await runtime.spawn(Probe(answer), name="back")
        await runtime.spawn(Supervisor({"front": Probe(forward)}))
        front = await runtime.whereis("front")
        assert [await front.call(Question(text)) for text in "ab"] == ["A", "B"]
        await quiet()
        assert front._address.process.tree.runs[front.id].frames[0].owed == {}


async def test_a_reference_shows_the_machine_that_has_taken_over_its_name():
    async with Runtime() as runtime:
        await runtime.spawn(Sender(lambda *_: keep()), name="a")
        ref = await runtime.whereis("a")
        await ref.stop()
        await runtime.spawn(Supervisor({"a": Worker()}))
        assert repr(ref).startswith("<Worker ")
