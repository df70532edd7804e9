"""Agents and wrappers of a user's own, as the docs write them, behave like the built-in ones."""

import inspect
import sys
from dataclasses import dataclass
from types import ModuleType

import pytest

from clickpen import (
    Budget,
    Chain,
    Conversation,
    Crashed,
    Done,
    Failed,
    Guardrail,
    Machine,
    ReAct,
    Runtime,
    fail,
    goto,
    internal,
    run,
    state,
    task,
    tool,
)
from clickpen.flows import (
    BudgetExceeded,
    GetAnswer,
    SendBack,
    ToolLoop,
    Turn,
    task_kind,
)
from clickpen.llm import Assistant, Reply, ToolCall, ToolResult
from clickpen.testing import Driver, ScriptedModel, calls, explore
from tests.ecosystem.test_spans import traces  # noqa: F401
from tests.test_docs import ROOT, code_of

LOOK = calls(("look", {}))


def look() -> str:
    return "seen"


@tool(approval=lambda order: order > 0)
def refund(order: int) -> str:
    return "paid"


def load(name, source):
    module = sys.modules[name] = ModuleType(name)
    exec(source, vars(module))
    return module


Researcher = load("react_page", code_of(ROOT / "docs/react.md")).Researcher
Signed = load("flows_page", code_of(ROOT / "docs/flows.md")).Signed
Copied = load("copied_react", inspect.getsource(inspect.getmodule(ReAct))).ReAct


class Widened(Researcher):
    async def ask_model(self, chain: Chain, with_tools: bool) -> Reply | None:
        return await super().ask_model(chain, with_tools)

    async def run_tool(self, call: ToolCall) -> ToolResult | None:
        return await super().run_tool(call)


class Bare(Machine[str, None, str]):
    """Runs one call with tasks of its own, on no base class."""

    tools: tuple = (look,)

    def init(self, question):
        return goto(self.working, task(self.think, Chain().user(question), idempotent=True))

    @state
    def working(self, event, data):
        match event:
            case Done(Reply(message=Assistant(calls=(call, *_)))):
                return (
                    goto(self.working, task(self.act, call)) if call.name == "look" else fail("?")
                )
            case Done(Reply(message=result) | result):
                return self.stop(result.text)
            case Failed(error):
                return fail(error)

    @task_kind("model")
    async def think(self, chain: Chain) -> Reply | None:
        return await ScriptedModel(LOOK).complete(chain, self.tools)

    @task_kind("tool")
    async def act(self, call: ToolCall) -> ToolResult:
        return ToolResult(call.id, look())


def results(chain):
    return [message.text for message in chain if isinstance(message, ToolResult)]


async def test_own_agent_concludes_without_tools_when_its_turns_are_used():
    model = ScriptedModel(LOOK, LOOK, "Enough.")
    outcome = await run(Researcher(model, tools=[look], turns=2), "Go", full=True)
    assert (outcome.output, outcome.usage.requests) == ("Enough.", 3)
    assert results(outcome.chain) == ["seen", "seen"]
    assert model.chains[2][-1].text == "Answer now, with what you have found."


async def test_own_agent_nudges_after_a_reply_that_was_cut_off():
    model = ScriptedModel(Reply(Assistant("It"), finish="length"), "It is 3.")
    agent = Researcher(model)
    assert (await run(agent, "Go"), model.chains[1][-1].text) == ("It is 3.", agent.nudge)


@pytest.mark.parametrize("turns", [1, 5])
async def test_budget_stops_own_agent_before_either_kind_of_request(turns):
    model = ScriptedModel(LOOK, "Unpaid.")
    with pytest.raises(BudgetExceeded) as caught:
        await run(Budget(Researcher(model, tools=[look], turns=turns), requests=1), "Go")
    assert (len(model.chains), results(caught.value.chain)) == (1, ["seen"])


async def test_guardrail_and_approval_rule_on_own_agents_calls():
    def no_looking(call):
        return SendBack("not that") if call.name == "look" else None

    model = ScriptedModel(calls(("look", {}), ("refund", {"order": 1})), "Done.")
    agent = Guardrail(Researcher(model, tools=[look, refund]), tools=[no_looking])
    outcome = await run(agent, "Go", full=True, approve=lambda approval: False)
    assert results(outcome.chain) == ["Not run: not that", "Not run: denied by a person"]


def test_conversation_steers_own_agent_through_own_wrapper():
    agent = Signed(Researcher(ScriptedModel(), tools=[look]))
    chat = Driver(Conversation(agent, mid_turn="steer"))
    first = chat.call("Go")
    chat.finish("ask_model", Reply(Assistant(calls=(ToolCall("1", "look", "{}"),))))
    second = chat.call("Be brief")
    chat.finish("look", ToolResult("1", "seen"))
    assert chat.tasks[0].args[0][-1].text == "Be brief"
    chat.finish("ask_model", Reply(Assistant("Seen.")))
    assert first.value == second.value == "Seen. (written by an AI)"


async def test_own_wrapper_keeps_chain_and_usage_and_gives_its_own_answer():
    async with Runtime() as runtime:
        ref = await runtime.spawn(Signed(ReAct(ScriptedModel(LOOK, "Ok."), tools=[look])), "Go")
        assert await ref.call(GetAnswer()) == "Ok. (written by an AI)"
        outcome = await ref.result()
    assert (results(outcome.chain), outcome.usage.requests) == (["seen"], 2)


async def test_agent_without_observing_is_told_to_define_it():
    class Unfinished(ToolLoop[str]):
        def init(self, input):
            return goto(self.reasoning, internal(), data=Turn.on(Chain().user(input)))

    with pytest.raises(Crashed, match="Unfinished must define the state `observing`"):
        await run(Unfinished(ScriptedModel("Hi.")), "Go")


def test_subclass_of_turn_keeps_its_class():
    @dataclass(frozen=True)
    class Noted(Turn):
        notes: int = 0

    turn = Noted.on(Chain().user("Go")).but(notes=1).replied(Reply(Assistant("Hi.")))
    assert (type(turn), turn.notes) == (Noted, 1)


@pytest.mark.in_memory
@pytest.mark.parametrize("agent", [Researcher, Widened, Copied])
def test_explorer_reaches_the_tools_and_approvals_of_own_agent(agent):
    def never_runs(run):
        return not any(task.task.method == "run_tool" for task in run.tasks)

    def never_asks(run):
        return not run.approvals

    machine = agent(ScriptedModel(), tools=[refund])
    options = {"max_messages": 0, "max_restarts": 0, "walks": 0}
    explore(machine, **options).verify(complete=True)
    for invariant in never_runs, never_asks:
        report = explore(machine, invariants=[invariant], **options)
        assert [finding.kind for finding in report.findings] == ["invariant"]
        assert "the model calls refund" in str(report)


@pytest.mark.in_memory
def test_explorer_knows_marked_tasks_of_any_machine():
    report = explore(Bare(), invariants=[lambda run: not run.finished("look")], walks=0)
    assert "the model calls look" in str(report) and "the tool look returns 'ok'" in str(report)


def test_wrong_marks_are_explained():
    class Chainless(Bare):
        def init(self, question):
            return goto(self.working, task(self.think, question))

    with pytest.raises(TypeError, match="marked as a model task, so one of its arguments must be"):
        explore(Chainless())
    with pytest.raises(ValueError, match="not 'llm'"):
        task_kind("llm")


async def test_own_agents_get_the_spans_of_react(traces):  # noqa: F811
    for agent in ReAct, Researcher, Copied:
        model = ScriptedModel(calls(("refund", {"order": 0})), "Done.")
        await run(agent(model, tools=[refund]), "Go")
    names = [span.name.replace("Researcher", "ReAct") for span in traces.spans]
    assert "execute_tool refund" in names and not any(name.startswith("task") for name in names)
    assert names == names[: len(names) // 3] * 3


async def test_marked_tasks_have_no_span_of_their_own(traces):  # noqa: F811
    assert await run(Bare(), "Go") == "seen"
    assert traces.lines("task", "chat") == [
        "invoke_workflow Bare > state working > chat ScriptedModel"
    ]
