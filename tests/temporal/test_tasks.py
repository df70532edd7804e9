"""No task is forgotten, left running or kept waiting for good, whatever happens to its workflow."""

import asyncio
from collections import Counter

import pytest

from clickpen import (
    Call,
    Cast,
    Crashed,
    Done,
    Failed,
    keep,
    reply,
    send,
    spawn,
    task,
)
from clickpen.supervision import Child, Name, Supervisor
from clickpen.temporal import workflows
from clickpen.temporal.history import HistoryReader
from tests.durable.machines import Add, Book, Read, Work, until
from tests.machines import Probe
from tests.temporal.histories import histories, size

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


class Endless:
    """A task's body that never ends if its name is "endless"."""

    def __init__(self):
        self.began, self.ended = asyncio.Event(), asyncio.Event()

    async def __call__(self, machine, name="endless"):
        if name == "endless":
            self.began.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.ended.set()
        return name


def stop_with_outcome(self, state, event, data):
    match event:
        case Failed(error):
            return self.stop(type(error).__name__)
        case Done(value):
            return self.stop(value)
        case Call(_, caller):
            return keep(reply(caller, None))
    return keep()


def tree(body):
    child = Probe(stop_with_outcome, lambda self: [task(self.work)], body=body)
    return Probe(stop_with_outcome, lambda self: [spawn(child, None)], child)


def workflow(runtime, id):
    return runtime._durable.client.sdk.get_workflow_handle(id)


@pytest.mark.parametrize(("how", "later"), [("terminate", 0), ("cancel", 0), ("terminate", 1)])
async def test_a_childs_task_is_cut_off_if_its_workflow_is_closed(on, id, how, later):
    async with on(parent := tree(body := Endless()), lease=1) as runtime:
        ref = await runtime.spawn(parent, id=id)
        await body.began.wait()
        while len(await histories(runtime, id)) <= later:
            await asyncio.gather(*(ref.cast(n) for n in range(30)))
        await getattr(workflow(runtime, f"{id}~1"), how)()
        assert await asyncio.wait_for(ref.result(), 20) == "OutcomeUnknown"


async def test_terminating_a_run_cancels_its_childrens_tasks(on, id):
    async with on(parent := tree(body := Endless()), grace=0) as runtime:
        await runtime.spawn(parent, id=id)
        await body.began.wait()
        await workflow(runtime, id).terminate()
        await asyncio.wait_for(body.ended.wait(), 20)


async def test_a_child_whose_workflow_has_idled_out_works_again(on, id, monkeypatch):
    monkeypatch.setattr(workflows, "IDLE_TIMEOUT", 0.05)

    async def idled_out():
        return (await workflow(runtime, f"{id}~1").describe()).close_time

    async with on(tree := Supervisor({id: Child(Book())})) as runtime:
        await runtime.spawn(tree, id=id)
        ref = await runtime.whereis(id)
        for count in (1, 2):
            await ref.cast(Work("job"))
            await has(ref, ("job",) * count)
            await until(idled_out)


async def has(ref, items):
    async def check():
        return await ref.call(Read()) == items

    await until(check, within=20)


@pytest.mark.parametrize(("full", "then"), [(0.7, ("short",)), (0, ("OutcomeUnknown", "short"))])
async def test_an_endless_task_keeps_others_waiting_only_a_while(on, monkeypatch, full, then):
    monkeypatch.setattr(workflows, "LONG", 20 / workflows.MAX_EVENTS)
    monkeypatch.setattr(workflows, "NEARLY_FULL", full)
    monkeypatch.setattr(workflows, "DRAIN_TIMEOUT", 0.2)
    async with on(book := Book(body := Endless()), grace=0) as runtime:
        ref = await runtime.spawn(book)
        await ref.cast(Work("endless"))
        await body.began.wait()
        for _ in range(4):
            await ref.call(Read())
        await ref.cast(Work("short"))
        await has(ref, then)


async def test_a_task_is_cut_off_before_its_run_reaches_the_signal_limit(on, id, monkeypatch):
    monkeypatch.setattr(workflows, "MAX_SIGNALS", 20)
    async with on(book := Book(body := Endless()), grace=0) as runtime:
        ref = await runtime.spawn(book, id=id)
        await ref.cast(Work("endless"))
        await body.began.wait()
        await asyncio.gather(*(ref.cast(Add(0)) for _ in range(19)))
        await asyncio.wait_for(body.ended.wait(), 20)
        await has(ref, (*[0] * 19, "OutcomeUnknown"))


async def test_a_run_with_a_long_history_still_stops_its_childrens_tasks(on, monkeypatch):
    monkeypatch.setattr(workflows, "LONG", 20 / workflows.MAX_EVENTS)
    child = Probe(first=lambda self: [task(self.work)], body=(body := Endless()))
    parent = Probe(
        stop_with_outcome, lambda self: [spawn(child, None), task(self.work)], child, body=Endless()
    )
    async with on(parent, grace=0) as runtime:
        ref = await runtime.spawn(parent)
        await body.began.wait()
        for number in range(4):
            await ref.call(number)
        await asyncio.wait_for(ref.stop(), 10)
        assert body.ended.is_set()


async def test_a_task_that_is_cancelled_while_it_waits_its_turn_never_begins(on, monkeypatch):
    monkeypatch.setattr(workflows, "MAX_CONCURRENT", 1)
    body, begun = Endless(), []

    async def noted(self, name):
        begun.append(name)
        await body(self, name)

    async with on(book := Book(noted)) as runtime:
        ref = await runtime.spawn(book)
        await ref.cast(Work("endless"))
        await ref.cast(Work("queued"))
        await body.began.wait()
        await ref.stop()
    assert begun == ["endless"]


async def test_a_worker_that_is_full_of_tasks_still_sends_by_name(on, id, monkeypatch):
    monkeypatch.setattr("clickpen.temporal.runtime.MAX_CONCURRENT", 1)

    class Sender(Probe):
        accepts = str | Add

    def forward(self, state, event, data):
        return keep(send(Name(id), Add(event.message))) if isinstance(event, Cast) else keep()

    sender = Sender(forward, lambda self: [task(self.work)], body=(body := Endless()))
    async with on(sender, book := Book(), grace=0) as runtime:
        receiver, ref = await runtime.spawn(book, name=id), await runtime.spawn(sender)
        await body.began.wait()
        await ref.cast("through")
        await has(receiver, ("through",))


def fan(count, result=""):
    async def body(self):
        return f"{self.idempotency_key}{result}"

    def gather(self, state, event, data):
        assert isinstance(event, Done)
        return self.stop(count) if data + 1 == count else keep(data=data + 1)

    return Probe(gather, lambda s: [task(s.work, key=str(n)) for n in range(count)], body=body)


async def test_many_tasks_read_their_history_once_and_their_results_do_not_fill_it(
    on, id, tmp_path, monkeypatch
):
    opened, open = Counter(), HistoryReader.open

    def counted(client, id):
        opened[id] += 1
        return open(client, id)

    monkeypatch.setattr(HistoryReader, "open", counted)
    async with on(probe := fan(100, "x" * 50_000), store=tmp_path / "v.db", lease=10) as runtime:
        assert await (await runtime.spawn(probe, 0, id=id)).result() == 100
        assert (opened[id], await size(runtime, id) < 6_000_000) == (1, True)


async def test_more_tasks_than_a_payload_can_list_are_refused(on, tmp_path):
    def many(self, state, event, data):
        return keep(*(task(self.work, key=str(n)) for n in range(5_001)))

    async with on(probe := Probe(many), store=tmp_path / "values.db") as runtime:
        ref = await runtime.spawn(probe)
        await ref.cast("go")
        with pytest.raises(Crashed, match="5,001 tasks"):
            await asyncio.wait_for(ref.result(), 20)
