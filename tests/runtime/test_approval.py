"""The action `approval`, and the two ways to decide: through a `Ref`, and by a function."""

import asyncio

import pytest

from clickpen import (
    Approval,
    Crashed,
    Decision,
    Done,
    NotRunning,
    Runtime,
    Timeout,
    approval,
    cancel,
    delegate,
    keep,
    run,
    spawn,
    state_timeout,
)
from clickpen.runtime.runtime import result_with_approver
from tests.machines import Probe


def ends(self, state, event, data):
    return self.stop(event.value)


ASKER = Probe(ends, lambda self: [approval("wire", {"sum": 5}, why="it is a lot")])


@pytest.mark.parametrize("begin", [delegate, spawn])
@pytest.mark.parametrize("progress", ["live", "hold", "mute"])
async def test_no_flow_hides_an_approval_or_its_decision(begin, progress):
    outer = Probe(ends, lambda self: [begin(self.inner, None, progress=progress)], ASKER)
    async with Runtime() as runtime:
        ref = await runtime.spawn(outer)
        stream = ref.stream()
        (asked,) = await ref.approvals()
        await ref.approve(by="ann", why="fine", arguments={"sum": 4})
        seen = [update async for update in stream if isinstance(update, Approval | Decision | Done)]
    decision = Decision(True, by="ann", why="fine", arguments={"sum": 4}, id=asked.id)
    assert seen == [asked, decision, Done(decision)]
    assert (asked.name, asked.arguments, asked.why) == ("wire", {"sum": 5}, "it is a lot")
    assert asked.path == ("inner",)


async def test_one_of_several_is_named_by_id_or_key_and_decided_once():
    def collects(self, state, event, data):
        data = [*data, (event.key, event.value.approved)]
        return self.stop(data) if len(data) == 2 else keep(data=data)

    async with Runtime() as runtime:
        ref = await runtime.spawn(Probe(collects, lambda self: map(approval, "ab")), [])
        first, second = await ref.approvals()
        with pytest.raises(LookupError, match=f"say which you mean.*{first.id}.*{second.id}"):
            await ref.approve()
        race = await asyncio.gather(ref.deny("b"), ref.approve("b"), return_exceptions=True)
        assert [type(each) for each in race] == [type(None), LookupError]
        await ref.approve(first.id)
        assert await ref.result() == [("b", False), ("a", True)]
        with pytest.raises((LookupError, NotRunning)):
            await ref.approve(first.id)


async def test_approver_that_misses_a_deadline_is_cancelled_and_gets_the_next():
    def impatient(self, state, event, data):
        if isinstance(event, Timeout):
            return keep(cancel("first"), approval("second"))
        return self.stop(event.key)

    async def approve(asked):
        await asyncio.sleep(3600 if asked.name == "first" else 1)
        return True

    machine = Probe(impatient, lambda self: [approval("first"), state_timeout(5)])
    assert await run(machine, approve=approve) == "second"
    assert asyncio.get_running_loop().time() == 6


@pytest.mark.parametrize(
    ("approve", "error"),
    [(None, RuntimeError), (lambda asked: "no", TypeError), (lambda asked: {}[1], KeyError)],
)
async def test_approver_that_gives_no_decision_ends_the_run_with_its_error(approve, error):
    with pytest.raises(error):
        await run(ASKER, approve=approve)


@pytest.mark.parametrize("delay", range(8))
async def test_approval_that_is_announced_before_its_commit_is_asked_once(delay, monkeypatch):
    """A Temporal worker announces it as it takes the step, and again once that is committed."""
    committed, asked = [], []

    async def waiting(address):
        await asyncio.sleep(0)
        return [each for each in address.process.tree.waiting(address.id) if each in committed]

    async with Runtime() as runtime, asyncio.timeout(60):
        ref = await runtime.spawn(ASKER)
        (wire,) = await ref.approvals()
        monkeypatch.setattr(type(ref._address), "waiting", waiting)
        result = asyncio.create_task(result_with_approver(ref, lambda a: not asked.append(a)))
        await asyncio.sleep(1)
        ref._address.host.on_approval(wire)
        for _ in range(delay):
            await asyncio.sleep(0)
        committed.append(wire)
        ref._address.host.on_approval(wire)
        assert (await result).approved
    assert asked == [wire]


async def test_arguments_are_json_values():
    with pytest.raises(Crashed, match="arguments must be JSON values"):
        await run(Probe(ends, lambda self: [approval("wire", {"to": object()})]))
    with pytest.raises(TypeError, match="arguments must be JSON values"):
        Decision(True, arguments={"sum": float("nan")})
