"""Flows in flows, flows as tools, and one budget over them all."""

import asyncio
import itertools
from dataclasses import dataclass

import pytest

from clickpen import (
    Answer,
    Budget,
    Chain,
    Guardrail,
    Machine,
    Model,
    Orchestrate,
    ReAct,
    Reflect,
    Router,
    Runtime,
    delegate,
    diagram,
    goto,
    run,
    state,
)
from clickpen.flows import BudgetExceeded, Critique, FlowTool, GetAnswer, TurnLimit
from clickpen.llm import (
    Assistant,
    InvalidOutput,
    ModelError,
    ModelRefused,
    Reply,
    ToolCall,
    ToolResult,
    Usage,
)
from clickpen.testing import ScriptedModel, calls
from tests.flows.watching import Shout


class Obliging(Model):
    """Takes a second over each reply. It splits tasks, and calls a flow if it is offered one."""

    def __init__(self):
        self.count = 0

    async def request(self, chain, tools, schema, on_text):
        await asyncio.sleep(1)
        self.count += 1
        said = Assistant('{"value": ["a", "b"]}' if schema else chain[-1].text)
        if tools and not isinstance(chain[-1], ToolResult):
            said = Assistant(calls=(ToolCall("1", tools[0].name, '{"input": "help"}'),))
        return Reply(said, Usage(1, 10, 1))


async def passes(value):
    return None


async def accepts(draft):
    return Critique("", True)


WRAPPERS = {
    "router": lambda model, flow: Router({"only": flow}, passes, fallback="only"),
    "guardrail": lambda model, flow: Guardrail(flow, output=[passes], tools=[passes]),
    "reflect": lambda model, flow: Reflect(flow, accepts),
    "orchestrate": lambda model, flow: Orchestrate(model, flow),
    "budget": lambda model, flow: Budget(flow, requests=99),
    "tool": lambda model, flow: ReAct(model, tools=[FlowTool(flow, "inner", "Helps.")]),
}


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product(WRAPPERS, repeat=2)))
async def test_any_flow_nests_in_any_other_and_usage_adds_up(outer, inner):
    for leaf in (Answer, ReAct, lambda model: Shout()):
        model = Obliging()
        flow = WRAPPERS[outer](model, WRAPPERS[inner](model, leaf(model)))
        async with Runtime() as runtime:
            ref = await runtime.spawn(flow, "hello")
            answer, outcome = await ref.call(GetAnswer()), await ref.result()
            assert answer == outcome.output == outcome.chain[-1].text
            assert outcome.usage == Usage(model.count, 10 * model.count, model.count)
            assert outcome.chain.question == "hello"
            for moment in (0.5, 1.5, 2.5):
                ref = await runtime.spawn(flow, "hello")
                await asyncio.sleep(moment)
                await ref.stop()
                (ref.partial or outcome).chain.check()
        assert diagram(flow).count("{") == diagram(flow).count("}") >= 2


@dataclass(frozen=True)
class Order:
    number: int


class OrderDesk(Machine[Order, None, Order]):
    """Finds the next order."""

    def init(self, input):
        return self.stop(Order(1 // input.number + 1))

    @state
    def never(self, event, data): ...


async def test_users_machine_is_a_tool_with_its_own_input_type():
    wanted = [("order_desk", {"input": {"number": n}}) for n in (1, "x", 0)]
    agent = ReAct(ScriptedModel(calls(*wanted), "ok"), tools=[OrderDesk()])
    chain = (await run(agent, "go", full=True)).chain
    assert agent.tools[0].description == "Finds the next order."
    assert chain[2].text == '{"number":2}'
    assert "input.number: Input should be a valid integer" in chain[3].text
    assert chain[4].text == "ZeroDivisionError: integer division or modulo by zero"


def test_built_in_flow_needs_a_description_to_be_a_tool():
    with pytest.raises(TypeError, match="tell the model what this Answer is for"):
        ReAct(ScriptedModel(), tools=[Answer(ScriptedModel())])


async def step():
    await asyncio.sleep(5)


def family(children=1):
    """A parent whose every child needs 60 requests, and longer than a tool's default timeout."""

    def child(chain):
        return calls(("step", {})) if len(chain) < 2 * 59 else "child done"

    models = (
        ScriptedModel(*[child] * 999),
        ScriptedModel(
            calls(*[("child", {"input": "go"})] * children), lambda chain: chain[-1].text
        ),
    )
    helper = FlowTool(ReAct(models[0], tools=[step]), "child", "Works.")
    return ReAct(models[1], tools=[helper]), lambda: sum(len(m.chains) for m in models)


@pytest.mark.in_memory
async def test_p27_no_default_of_a_child_interferes_with_the_budget():
    parent, requests = family()
    outcome = await run(Budget(parent, requests=200), "go", full=True)
    assert (outcome.output, outcome.usage.requests, requests()) == ("child done", 62, 62)


@pytest.mark.parametrize("children", [1, 3])
async def test_p27_budget_stops_the_whole_family_at_its_limit(children):
    parent, requests = family(children)
    with pytest.raises(BudgetExceeded, match="10 requests") as caught:
        await run(Budget(parent, requests=10), "go")
    assert requests() == caught.value.usage.requests == 10
    caught.value.chain.check()
    assert "was cancelled" in caught.value.chain[-1].text


async def test_without_a_budget_the_default_limit_holds_and_a_chosen_one_always_does():
    parent, _ = family()
    assert await run(parent, "go") == "TurnLimit: no answer within the limit of 10 turns"
    looping = ReAct(ScriptedModel(*[calls(("step", {}))] * 9), tools=[step], max_turns=2)
    with pytest.raises(TurnLimit):
        await run(Budget(looping, requests=99), "go")


@pytest.mark.parametrize(
    ("limit", "message", "requests"),
    [({"tokens": 25}, "25 tokens", 3), ({"seconds": 12}, "12 seconds", 3)],
)
async def test_tokens_and_time_are_limits_too(limit, message, requests):
    model = ScriptedModel(*[Reply(calls(("step", {})), Usage(1, 9, 1))] * 9)
    with pytest.raises(BudgetExceeded, match=message) as caught:
        await run(Budget(ReAct(model, tools=[step]), **limit), "go")
    assert caught.value.usage == Usage(requests, 9 * requests, requests)


@pytest.mark.parametrize(("outer", "inner"), [(3, 9), (9, 3)])
async def test_the_tighter_of_two_budgets_holds(outer, inner):
    parent, requests = family()
    with pytest.raises(BudgetExceeded, match="3 requests"):
        await run(Budget(Budget(parent, requests=inner), requests=outer), "go")
    assert requests() == 3


async def test_answer_makes_one_call_and_corrects_a_bounded_number_of_times():
    model = ScriptedModel('{"number": 1}', "no", "no", Reply(Assistant(), finish="refusal"))
    answer = Answer(model, system="Be exact.", output=Order, corrections=1)
    assert await run(answer, "Which?") == Order(1)
    assert model.chains == [Chain("Be exact.").user("Which?")]
    with pytest.raises(InvalidOutput, match="Invalid JSON") as caught:
        await run(answer, "Which?")
    assert len(caught.value.chain) == 4
    with pytest.raises(ModelRefused):
        await run(answer, "Which?")


class Own(Machine[str, None, object]):
    agent: Answer
    whole: bool

    def init(self, input):
        return goto(self.waiting, delegate(self.agent, input))

    @state
    def waiting(self, event, data):
        return self.stop(event.value if self.whole else event.value.output)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("wrapper", ["router", "guardrail", "reflect", "budget"])
async def test_own_machine_that_takes_text_loses_neither_history_nor_usage(wrapper, whole):
    chain = Chain("Mine.").user("Hi").assistant("Hello").user("More")
    outcome = await run(WRAPPERS[wrapper](None, Own(Answer(Obliging()), whole)), chain, full=True)
    assert (outcome.chain, outcome.usage) == (chain.assistant("More"), Usage(1, 10, 1))


async def test_limit_from_inside_tells_the_whole_runs_chain_and_usage():
    agent = ReAct(ScriptedModel(calls(("step", {}))), tools=[step], max_turns=1, system="Route's.")
    with pytest.raises(TurnLimit) as caught:
        await run(Router({"a": agent}, Answer(ScriptedModel("a")), fallback="a"), "go")
    assert (caught.value.usage.requests, caught.value.chain.system) == (2, None)


async def test_token_budget_that_cannot_be_counted_is_an_error():
    looping = ReAct(ScriptedModel(*[calls(("step", {}))] * 99), tools=[step])
    with pytest.raises(ModelError, match="reports no tokens"):
        await run(Budget(looping, tokens=100), "go")


async def test_function_does_not_time_out_behind_a_flow():
    async def quick():
        return "quick"

    model = ScriptedModel(calls(("slow", {"input": "x"}), ("quick", {})), "ok")
    tools = [FlowTool(Answer(Obliging()), "slow", "Slow."), quick]
    await run(ReAct(model, tools=tools, max_parallel=1, tool_timeout=0.5), "go")
    assert [message.text for message in model.chains[1][2:]] == ["x", "quick"]
