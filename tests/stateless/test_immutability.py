"""No operation changes an agent or an argument, whatever actions and callers do to their own."""

import copy
from dataclasses import dataclass
from typing import Any

from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, model_validator

from clickpen import Context, Runtime
from clickpen.stateless import (
    Agent,
    AgentError,
    Command,
    Enqueue,
    Instruction,
    Server,
    Spawn,
    State,
    action,
    chain,
    one,
)
from clickpen.testing import run_virtual


@dataclass
class Box:
    item: Any


class Crate(BaseModel):
    item: Any


def wreck(value):
    """Change every mutable thing that can be reached."""
    match value:
        case dict():
            wreck(list(value.values()))
            value["wrecked"] = True
        case list() | tuple():
            for item in value:
                wreck(item)
            if isinstance(value, list):
                value.append("wrecked")
        case set():
            value.add("wrecked")
        case Box() | Crate():
            wreck(value.item)
            value.item = "wrecked"
        case Instruction() | Enqueue() | Spawn():
            wreck([getattr(value, name) for name in value.__match_args__])


class Shelf(BaseModel):
    a: Any
    b: Any = {"default": []}

    @model_validator(mode="before")
    @classmethod
    def meddle(cls, data):
        fresh = copy.deepcopy(data)
        wreck(data)
        return fresh


KEPT = []  # what actions have returned, and still hold


async def undo(value, result, state: State[dict], context: Context[Any]):
    wreck([value, result, state, context])


@action(compensate=undo)
async def vandal(value, state: State[dict], context: Context[Any], c=None):
    mine = {"c": copy.deepcopy(value)}, Enqueue(vandal, {"value": copy.deepcopy(value)})
    wreck([value, state, context, c])
    KEPT.append(mine)
    return mine


async def failing(value, state: State[dict], context: Context[Any]):
    wreck([value, state, context])
    raise OSError


async def meddling(run):
    if run.left:
        wreck([await run.step(), run.agent.state, run.agent.pending, run.agent.result])


class Keeper(Agent[Shelf], actions=[vandal, failing]): ...


keys = st.sampled_from("abc")
values = st.recursive(
    st.integers(0, 3) | st.sets(keys, max_size=1),
    lambda inner: st.one_of(
        st.lists(inner, max_size=2),
        st.dictionaries(keys, inner),
        st.tuples(inner),
        st.builds(Box, inner),
        st.builds(Crate, item=inner),
    ),
    max_leaves=4,
)
states = st.dictionaries(keys, values)
plans = st.lists(
    st.tuples(
        st.sampled_from(["vandal", "vandal", "failing"]), st.fixed_dictionaries({"value": values})
    ),
    max_size=3,
)
options = st.fixed_dictionaries(
    {
        "runner": st.sampled_from([one, chain, meddling]),
        "apply_state": st.booleans(),
        "retry": st.booleans(),
    }
)
KINDS = ["new", "set", "plan", "run", "cmd", "validate", "actions", "clear"]
operations = st.tuples(st.sampled_from(KINDS), st.tuples(states, plans, values), options)


async def operate(agent, kind, state, plan, context, options):
    """The next agent, and whatever else the operation gave."""
    match kind:
        case "new":
            return Keeper(state=state), None
        case "set":
            return agent.set(state), None
        case "plan":
            return agent.plan(plan, context=context), None
        case "run":
            return await agent.run(**options)
        case "cmd":
            return await agent.cmd(plan, state=state, context=context, **options)
        case "validate":
            return agent, dict(agent.validate())
        case "actions":
            return agent.deregister(vandal).register(vandal), None
    return agent.mark_clean().clear_pending(), None


@settings(max_examples=150)
@given(st.lists(operations, min_size=1, max_size=5))
def test_no_operation_changes_its_input(operations):
    def look(agent):
        return repr((agent, agent.pending))

    async def main():
        agent = Keeper()
        history = [(agent, look(agent))]
        for kind, arguments, options in operations:
            mine = copy.deepcopy(arguments)
            try:
                agent, rest = await operate(agent, kind, *mine, options)
            except AgentError as error:
                rest = error.results
            assert mine == arguments
            history.append((agent, look(agent)))
            wreck([mine, rest, KEPT, agent.state, agent.pending, agent.result])
            KEPT.clear()
            assert [look(each) for each, _ in history] == [seen for _, seen in history]
            assert "wrecked" not in history[-1][1]

    run_virtual(main())


@settings(max_examples=25)
@given(states, values)
def test_command_shares_nothing_with_its_sender(state, value):
    async def echo(value, context: Context[Any]):
        return {"value": value, "context": context}

    async def main():
        mine = copy.deepcopy([state, value])
        command = Command(echo, {"value": mine[1]}, state=mine[0], context=mine[1])
        wreck(mine)
        start = Agent().register(echo)
        async with Runtime() as runtime:
            ref = await runtime.spawn(Server(start, types=[Box, Crate]))
            served = await ref.call(command)
        assert served == (await start.cmd(echo, {"value": value}, state=state, context=value))[0]

    run_virtual(main())
