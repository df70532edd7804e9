"""The library's own machines pass the explorer, and the explorer agrees with the real runtime."""

import asyncio
import random
from pathlib import Path

import pytest
from pydantic import BaseModel

from clickpen import (
    Answer,
    Budget,
    Call,
    Cast,
    Conversation,
    Guardrail,
    Orchestrate,
    ReAct,
    Reflect,
    Router,
    Runtime,
    tool,
)
from clickpen.cli.loading import load_file
from clickpen.core import signals
from clickpen.core.machine import CURRENT_SCOPE
from clickpen.flows import Answered, ByModel, CancelTurn, FlowTool
from clickpen.runtime import Transition
from clickpen.runtime.stream import unwrap
from clickpen.stateless import Agent, Server
from clickpen.supervision import Child, Supervisor
from clickpen.testing import Scenario, ScriptedModel, explore
from clickpen.testing.explorer.choices import apply_choice
from clickpen.testing.explorer.explore import Explorer
from tests.testing.bugs import BUGS, Cache, approved_first

pytestmark = pytest.mark.in_memory

EXAMPLES = Path(__file__).parents[2] / "examples"


@tool(idempotent=True)
def lookup(order: int) -> str: ...


@tool(approval=True)
def refund(order: int) -> str: ...


class Verdict(BaseModel):
    ok: bool = True


class Idle(Agent[Verdict]):
    pass


def check(value): ...


def within_budget(run):
    return run.started("ask_model") <= 2


def tools_wait_for_their_check(run):
    return run.started("lookup") <= run.finished("check_call")


def each_message_is_answered(run):
    unanswered = run.sent(str) - run.emitted(Answered)
    return unanswered == 0 or (unanswered > 0 and run.state != "idle")


model = ScriptedModel()
reader, payer = ReAct(model, tools=[lookup]), ReAct(model, tools=[refund])
routes = {"chat": Answer(model), "work": reader}
ONE = {"max_messages": 1}


def talk(rule, flow=reader, **options):
    chat = Conversation(flow, mid_turn=rule, idle_timeout=100, summarize_at=12, keep=1)
    invariants = [each_message_is_answered] * (rule != "steer")  # steered ones share an answer
    return Scenario(chat, calls=["hello", CancelTurn()], invariants=invariants, **options)


COMPLETE = {
    "Answer": Scenario(Answer(model, output=Verdict)),
    "ReAct": Scenario(ReAct(model, tools=[lookup, refund]), invariants=[approved_first], **ONE),
    "typed ReAct": Scenario(
        ReAct(model, tools=[lookup], output=Verdict, observing_prompt="?"), **ONE
    ),
    "Router": Scenario(
        Router(routes, ByModel(model, dict.fromkeys(routes, "")), fallback="chat"), **ONE
    ),
    "Guardrail": Scenario(
        Guardrail(reader, input=[check], output=[check], tools=[check], corrections=1),
        invariants=[tools_wait_for_their_check],
        **ONE,
    ),
    "Reflect": Scenario(Reflect(Answer(model))),
    "Orchestrate": Scenario(Orchestrate(model)),
    "Budget": Scenario(
        Budget(payer, requests=2, seconds=99), invariants=[within_budget], max_messages=0
    ),
    "Server": Scenario(Server(Idle(), children={"child": Answer(model)})),
    "Supervisor": Scenario(
        Supervisor(
            {"a": Cache(True), "b": Child(Answer(model), "hi", restart="transient")},
            strategy="one_for_all",
            max_restarts=1,
        ),
        max_messages=2,
    ),
    **{
        f"Conversation that does {rule}": talk(rule, Answer(model))
        for rule in ("queue", "interrupt", "refuse")
    },
}
LARGE = {
    "child": Scenario(
        ReAct(model, tools=[FlowTool(payer, "child", "Works.")]), invariants=[approved_first]
    ),
    "steering": talk("steer", Guardrail(payer, input=[check])),
    "interrupting": talk("interrupt", payer),
}


@pytest.mark.parametrize("name", COMPLETE)
def test_a_built_in_machine_passes_a_complete_search(name):
    explore(COMPLETE[name], walks=20).verify(complete=True)


@pytest.mark.parametrize("name", LARGE)
def test_nested_flows_pass_as_far_as_there_is_time_for(name):
    explore(LARGE[name], max_states=1500, walks=20).verify()


def test_the_support_desk_passes():
    desk = load_file(EXAMPLES / "support_desk.py")
    report = explore(desk.desk, rules=[desk.within_limit], reachable=[desk.refund], walks=20)
    report.verify(complete=True)
    assert "ReAct: calling_tools -> approving" not in report.untaken


def walk(scenario, dice):
    """Random moves, up to where two timers are due at once: a real loop would fire both."""
    explorer = Explorer(scenario)
    world, run_effects = apply_choice(explorer.origin, explorer.begin)
    yield explorer.begin, world, run_effects
    for _ in range(40):
        moves = explorer.walk_choices.of(world)
        timers = [move for move in moves if move.due is not None]
        if not moves or len(timers) > 1:
            return
        prompt = [m for m in moves if m.label.endswith(("delivered", "wound up"))]
        prompt += [m for m in timers if m.due - world.now < 1e-6]
        move = prompt[0] if prompt else next(iter(explorer.random_walk(world, dice, 1)[0]))
        world, run_effects = apply_choice(world, move)
        yield move._replace(envelope=False) if prompt else move, world, run_effects


@pytest.mark.parametrize("name", [*COMPLETE, *LARGE, "stale timer", "lost caller", "double charge"])
async def test_random_traces_give_the_same_steps_on_the_real_runtime(name, monkeypatch):
    scenario = (COMPLETE | LARGE).get(name) or BUGS[name][0](False)
    gates, lengths = {}, []

    async def held_back(method, *args):
        gate = gates[CURRENT_SCOPE.get().idempotency_key] = (
            asyncio.get_running_loop().create_future()
        )
        return unwrap(await gate)

    monkeypatch.setattr("clickpen.runtime.process.invoke", held_back)
    for seed in range(15):
        trace = list(walk(scenario, random.Random(seed)))
        async with Runtime() as runtime:
            lengths.append(await play(runtime, scenario, trace, gates))
    assert sum(lengths) > 25


async def play(runtime, scenario, trace, gates):
    ref = await runtime.spawn(scenario.machine, scenario.input, id="run", context=scenario.context)
    stream, process, calls, expected = ref.stream(), ref._address.process, [], []
    now = trace[0][1].now
    for at, (move, world, run_effects) in enumerate(trace):
        await asyncio.sleep(world.now - now + 1e-5 * (move.due is not None))
        now = world.now
        run, signal = move.envelope or ("", None)
        name = run in process.tree.runs and process.tree.runs[run].name
        to = await runtime.whereis(name) if name else ref
        match signal:
            case signals.Finished(id, outcome):
                gates[f"{run}~{id}"].set_result(outcome)
            case signals.Decide(id, decision):
                await ref._address.decide(f"{run}~{id}", decision)
            case Cast(message):
                await to.cast(message)
            case Call(message):
                calls.append(asyncio.create_task(to.call(message)))
            case signals.Leave():
                calls.append(asyncio.create_task(ref.stop()))
            case None if move.envelope is None:
                process.scheduler.cancel_all()
                process.execute(process.tree.restart(process.host.now()))
                process.schedule()
        await asyncio.sleep(1e-6)
        expected += [str(each) for _, each in run_effects if isinstance(each, Transition)]
        if at + 1 < len(trace) and trace[at + 1][0].envelope is not False:
            assert states(process.tree.runs) == states(world.runs), move.label
            seen = [str(each) for each in stream._backlog.items if isinstance(each, Transition)]
            assert seen == expected
    for call in calls:
        call.cancel()
    await asyncio.gather(*calls, return_exceptions=True)
    return len(trace)


def states(runs):
    return {id: [frame.state for frame in run.frames] for id, run in runs.items()}
