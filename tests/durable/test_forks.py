"""A fork has a new id, so whatever names the original run must name the fork."""

import asyncio
from dataclasses import dataclass

import pytest

from clickpen import Budget, Call, Caller, Machine, ReAct, Runtime, goto, keep, state, tool
from clickpen.flows import BudgetExceeded, FlowTool
from clickpen.llm import ToolResult
from clickpen.testing import ScriptedModel, calls
from tests.durable.machines import status_is, until


def calling(name, arguments, tools):
    def line(chain):
        return "ok" if isinstance(chain[-1], ToolResult) else calls((name, arguments))

    return ReAct(ScriptedModel(*[line] * 20), tools=tools)


def operator(seconds):
    @tool(approval=True)
    async def restart() -> str:
        """Restart the server."""
        await asyncio.sleep(seconds)
        return "restarted"

    return calling("restart", {}, [restart])


def lead(flow):
    return calling("operator", {"input": "go"}, [FlowTool(flow, "operator", "An operator.")])


SHAPES = {
    "the run waits": lambda flow: Budget(flow, seconds=10),
    "a child waits": lambda flow: Budget(lead(flow), seconds=10),
}


async def approved_fork_of_a_fork(runtime, machine):
    await runtime.spawn(machine, "go", id="original")
    for source, id in (("original", "first"), ("first", "second")):
        await status_is(runtime, source, "waiting")
        fork = await runtime.get(await runtime.store.fork(source, id=id))
    await asyncio.sleep(100)  # waiting for a person is free
    await until(fork.approvals)
    await fork.approve()
    return fork


@pytest.mark.parametrize("shape", SHAPES)
async def test_the_budget_of_a_fork_runs_again_after_an_approval(store, shape):
    machine = SHAPES[shape](operator(seconds=50))
    async with Runtime(store=store, machines=[machine]) as runtime:
        fork = await approved_fork_of_a_fork(runtime, machine)
        with pytest.raises(BudgetExceeded, match="10 seconds"):
            await fork.result()


@pytest.mark.parametrize("shape", SHAPES)
async def test_a_fork_within_its_budget_ends_with_a_result(store, shape):
    machine = SHAPES[shape](operator(seconds=5))
    async with Runtime(store=store, machines=[machine]) as runtime:
        fork = await approved_fork_of_a_fork(runtime, machine)
        assert (await fork.result()).output == "ok"


@dataclass(frozen=True)
class Notes:
    text: str
    callers: frozenset[Caller] = frozenset()


class Keeper(Machine[None, Notes, None]):
    accepts = str

    def init(self, input):
        return goto(self.idle, data=Notes(self.run_id))

    @state
    def idle(self, event, notes):
        if isinstance(event, Call):
            return keep(data=Notes(notes.text, notes.callers | {event.caller}))


async def test_a_fork_rewrites_callers_in_data_but_no_text(store):
    machine = Keeper()
    async with Runtime(store=store) as runtime:
        ref = await runtime.spawn(machine, id="original")
        with pytest.raises(TimeoutError):
            await ref.call("hello", timeout=1)
        await runtime.store.fork("original", id="fork")
        notes = (await runtime.store.snapshot("fork", machine)).data
    assert (notes.text, [caller.run for caller in notes.callers]) == ("original", ["fork"])
