"""The two standing checks of the explorer, over generated machines and agents.

It must allow whatever the real runtime does, and its reductions must change no finding.
"""

import asyncio
import contextlib
import json
import random
from typing import Any, Literal

import pytest

from clickpen import (
    Budget,
    Call,
    Conversation,
    Done,
    Failed,
    Guardrail,
    Machine,
    Model,
    Notify,
    OutcomeUnknown,
    ReAct,
    Retry,
    Runtime,
    Team,
    approval,
    goto,
    keep,
    postpone,
    state_timeout,
    task,
    tool,
)
from clickpen.core import signals
from clickpen.core.run_tree import RunTree
from clickpen.flows import CancelTurn, FlowTool
from clickpen.llm import Assistant, ModelUnavailable, Reply, ToolCall, Usage
from clickpen.rules import Ask, Block, SendBack, rule
from clickpen.runtime import Transition
from clickpen.testing import Scenario, ScriptedModel, explore
from clickpen.testing.explorer.choices import Choice, apply_choice, max_wait
from clickpen.testing.explorer.explore import Explorer

pytestmark = pytest.mark.in_memory

STATES = "a", "b", "c"
EVENTS = "Cast", "Done", "Failed", "Timeout"
ACTIONS = "none", "pay", "look", "timer", "ask", "postpone", "stop"


class World:
    """Decides how real tasks end. At most one of them fails, as in the explorer's bounds."""

    def __init__(self):
        self.dice, self.failures = random.Random(), 0

    async def work(self, *errors):
        await asyncio.sleep(self.dice.choice([0.1, 2, 7, 90]))
        if self.failures and self.dice.random() < 0.2:
            self.failures -= 1
            raise self.dice.choice(errors)


WORLD = World()


class Generated(Machine[None, None, None]):
    accepts = Literal["go"]
    edges = {state: list(STATES) for state in STATES}
    rests = STATES

    table: Any

    def init(self, input):
        return goto("a", task(self.pay, timeout=5))

    def handle_event(self, state, event, data):
        target, action = self.table[state, type(event).__name__]
        if action == "stop":
            return self.stop(None)
        if action == "postpone" and type(event).__name__ == "Cast":
            return keep(postpone())
        actions = {
            "pay": [task(self.pay, timeout=5)],
            "look": [task(self.look, idempotent=True, retry=Retry(2, backoff=4))],
            "timer": [state_timeout(3.5)],
            "ask": [approval("pay", {})],
        }
        return goto(target, *actions.get(action, [])) if target != state else keep()

    async def pay(self) -> None:
        await WORLD.work(RuntimeError("a sample failure"))

    async def look(self) -> bool:
        await WORLD.work(RuntimeError("a sample failure"))
        return WORLD.dice.random() < 0.5


def generated_machine(seed):
    dice = random.Random(seed)
    return Generated(
        {(s, e): (dice.choice(STATES), dice.choice(ACTIONS)) for s in STATES for e in EVENTS}
    )


async def look() -> str:
    await WORLD.work(RuntimeError("a sample failure"))
    return "ok"


async def pay(big: bool) -> str:
    await WORLD.work(RuntimeError("a sample failure"), OutcomeUnknown("a sample failure"))
    return "ok"


class RandomModel(Model):
    async def request(self, chain, tools, schema, on_text):
        await WORLD.work(ModelUnavailable("overloaded"))
        dice, wanted = WORLD.dice, []
        for number in range(dice.choice([0, 1, 1, 2]) if tools else 0):
            name = dice.choice(tools).name
            arguments = {"pay": {"big": dice.random() < 0.5}, "child": {"input": "text"}}.get(
                name, {}
            )
            wanted.append(
                ToolCall(
                    f"call_{len(chain)}_{number}",
                    name,
                    json.dumps(arguments, separators=(",", ":")),
                )
            )
        return Reply(Assistant("" if wanted else "An answer.", tuple(wanted)), Usage(1, 100, 10))


def rules_of(verdict):
    def done(calls):
        return [call for call in calls if call.status == "done"]

    functions = [
        lambda big: verdict("big") if big else None,
        lambda past: None if past.calls(look) else verdict("look first"),
        lambda past: verdict("twice") if len(past.calls(pay)) >= 2 else None,
        lambda big, past: (
            verdict("again") if any(c.args["big"] == big for c in done(past.calls(pay))) else None
        ),
        lambda past: (
            verdict("lost") if past.calls() and past.calls()[-1].status == "unknown" else None
        ),
    ]
    for number, function in enumerate(functions):
        function.__name__ = f"{verdict.__name__}_{number}"
    return [rule(pay)(function) for function in functions]


RULES = [each for verdict in (SendBack, Ask, Block) for each in rules_of(verdict)]


def generated_agent(seed, model, people=True, **options):
    dice = random.Random(seed)
    paying = tool(
        pay,
        approval=dice.choice([False, False, True, lambda big: big]) if people else False,
        alone=dice.random() < 0.2,
    )
    options |= {"max_turns": dice.choice([2, 3]), "start_early": dice.random() < 0.3}
    flow = ReAct(model, tools=[tool(look, idempotent=True), paying], **options)
    enforced = dice.sample(RULES, dice.choice([0, 1, 2]))
    enforced = [each for each in enforced if people or not each.name.startswith("Ask")]
    flow = Guardrail(flow, rules=enforced) if enforced else flow
    wrappers = [
        lambda: flow,
        lambda: Budget(flow, requests=2),
        lambda: Notify(Budget(flow, seconds=50), lambda notice: None),
        lambda: Conversation(flow),
        lambda: Team({"a": ReAct(model, max_turns=1), "b": flow}, {"a": ["b"]}),
        lambda: ReAct(model, tools=[FlowTool(flow, "child", "Works.", alone=True)], max_turns=1),
    ]
    return wrappers[seed % len(wrappers)](), [*enforced[:1], dice.choice(RULES)]


async def real_trace(machine, messages, dice, monkeypatch):
    """Run a machine on the real runtime, and return each signal with its time and transitions."""
    trace, advance, restart = [], RunTree.advance, RunTree.restart

    def recording(step):
        def recorded(tree, *args):
            effects = step(tree, *args)
            envelope, now = args[:2] if step is advance else (None, args[0])
            trace.append((envelope, now, [e for _, e in effects if isinstance(e, Transition)]))
            return effects

        return recorded

    WORLD.dice, WORLD.failures, restarts, sends, waiting = dice, 1, 1, 2, []
    with monkeypatch.context() as patch:
        patch.setattr(RunTree, "advance", recording(advance))
        patch.setattr(RunTree, "restart", recording(restart))
        async with Runtime() as runtime:
            takes_text = not isinstance(machine, Generated | Conversation)
            ref = await runtime.spawn(machine, "hello" if takes_text else None, id="run")
            for _ in range(25):
                await asyncio.sleep(dice.choice([0.35, 1.3, 6.1, 45]))
                process, roll = ref._address.process, dice.random()
                if process.tree.root.outcome:
                    break
                if roll < 0.3 and messages and sends:
                    message, sends = dice.choice(messages), sends - 1
                    waiting.append(
                        asyncio.create_task((ref.cast if message == "go" else ref.call)(message))
                    )
                elif roll < 0.4 and restarts:
                    restarts -= 1
                    process.scheduler.cancel_all()
                    process.execute(process.tree.restart(process.host.now()))
                    process.schedule()
                elif asked := await ref.approvals():
                    await dice.choice([ref.approve, ref.deny])(dice.choice(asked).id)
        for each in waiting:
            with contextlib.suppress(Exception):
                await each
    return trace


def kind(signal):
    """Return all of a signal but its sample text, and what only the real runtime fills in."""
    match signal:
        case signals.Finished(id, Done(Reply(message=message))):
            return id, message.calls
        case signals.Finished(id, Done(value)):
            return id, getattr(value, "status", value if isinstance(value, bool) else type(value))
        case signals.Finished(id, Failed(error)):
            return id, type(error)
        case signals.Decide(id, decision):
            return id, decision.approved, decision.arguments
        case Call(message):
            return type(message)
        case signals.Stop() | signals.Leave():
            return "stop"
    return signal


@pytest.mark.parametrize("seed", range(18))
async def test_the_explorer_allows_every_trace_of_the_real_runtime(seed, monkeypatch):
    machine = generated_agent(seed, RandomModel())[0] if seed < 6 else generated_machine(seed)
    messages = {Generated: ["go"], Conversation: ["hello", CancelTurn()]}.get(type(machine), [])
    ignore = ["postponed", "stuck", "endless"]
    scenario = Scenario(machine, max_messages=2, walks=0, ignore=ignore)
    (explorer := Explorer(scenario)).run(()).verify(complete=True)
    searched, steps = set(explorer.checker.taken), 0
    for attempt in range(8):
        (_, began, _), *trace = await real_trace(
            machine, messages, random.Random(attempt), monkeypatch
        )
        sim, _ = apply_choice(explorer.origin, explorer.begin)
        for envelope, now, transitions in trace:
            if sim.root.outcome or not (envelope or transitions or list(sim.tasks())):
                continue
            wait = now - began - (sim.now - explorer.origin.now)
            assert wait < max_wait(sim) + 0.01, "a timer that the explorer would fire was late"
            reply = getattr(getattr(envelope and envelope[1], "outcome", None), "value", None)
            made = reply.message.calls if isinstance(reply, Reply) else ()
            label = "the model calls " + " and ".join(f"{c.name}({c.arguments})" for c in made)
            wanted = envelope and (envelope[0], kind(envelope[1]))
            offered = explorer.walk_choices.of(sim, label)
            same = [
                c
                for c in offered
                if (c.envelope and (c.envelope[0], kind(c.envelope[1]))) == wanted
            ]
            assert same or not transitions, f"the explorer does not offer {envelope}"
            real = Choice("", envelope, wait=max(0, wait))
            sim, effects = apply_choice(sim, real)
            assert [str(e) for _, e in effects if isinstance(e, Transition)] == list(
                map(str, transitions)
            )
            taken = {((t.machine, t.source, t.target), type(t._event)) for t in transitions}
            assert taken <= searched, "the reduced search never took this transition"
            steps += 1
    assert steps >= 8


def findings(scenario, **options):
    report = explore(scenario, walks=0, **options)
    assert report.cut in (None, "findings")
    return sorted({(f.kind, f.message.split(" is broken")[0]) for f in report.findings})


@pytest.mark.parametrize("seed", [0, 1, 2, 3, 4, 5, 6, 10])  # The others take too long unreduced.
def test_reductions_change_no_finding_about_an_agent(seed):
    # With no reduction, there is time for either a second round, or people, failures and timeouts.
    rounds = 1 if seed % 6 in (2, 3, 5) or seed in (6, 7) else 2
    timeout = 60 if rounds == 1 else None
    machine, rules = generated_agent(seed, ScriptedModel(), rounds == 1, tool_timeout=timeout)
    bounds = {"max_failures": 2 - rounds, "max_restarts": 0, "max_messages": 1}
    messages = {"calls": []} if not isinstance(machine, Conversation) else {}
    scenario = Scenario(machine, rules=rules, max_tool_rounds=rounds, **bounds, **messages)
    assert findings(scenario) == findings(scenario, reduce=False)


INVARIANTS = [
    lambda run: run.started("pay") <= 2,
    lambda run: run.finished("pay") <= 1 + run.approved("pay"),
    lambda run: run.started("pay") - run.finished("pay") != 2,
    lambda run: run.state != "c" or run.started("pay") % 2 == 1,
]


def test_reductions_change_no_finding_about_a_machine():
    found = []
    for seed in range(40):
        options = {"invariants": [INVARIANTS[seed % 4]], "ignore": ["postponed"], "max_messages": 2}
        scenario = Scenario(generated_machine(seed), max_depth=7, **options)
        reports = [explore(scenario, walks=0, reduce=reduce) for reduce in (True, False)]
        lengths = [[len(finding.trace) for finding in report.findings] for report in reports]
        assert lengths[0] == lengths[1], seed
        found.append(bool(lengths[0]))
    assert 5 < sum(found) < 35
