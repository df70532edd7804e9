import asyncio
from dataclasses import dataclass, replace

import pytest

from clickpen import (
    Answer,
    Budget,
    Chain,
    Conversation,
    Guardrail,
    Memory,
    ReAct,
    Runtime,
    Team,
    ToolReturn,
    diagram,
    run,
)
from clickpen.flows import BudgetExceeded, HandoffLimit, SendBack, Speaker
from clickpen.llm import Assistant, ToolCall, ToolResult
from clickpen.runtime import Emitted
from clickpen.testing import ScriptedModel, calls, explore
from tests.flows.shop import Restarting, results


def to(*names):
    return calls(*[(f"transfer_to_{name}", {}) for name in names])


def team(triage, billing, **options):
    agents = {"triage": ReAct(triage, system="Triage."), "billing": ReAct(billing, tools=[invoice])}
    return Team(agents, {"triage": ["billing"], "billing": ["triage"]}, **options)


async def invoice() -> str:
    return "It is $5."


async def test_each_agent_has_its_own_prompt_and_tools_and_the_stream_says_who_speaks():
    triage, billing = ScriptedModel(to("billing")), ScriptedModel("It is $5.")
    async with Runtime() as runtime:
        machine = team(triage, billing, descriptions={"billing": "It knows invoices."})
        ref = await runtime.spawn(machine, Chain("Be kind.").user("My bill?"))
        emitted = [update.value async for update in ref.stream() if isinstance(update, Emitted)]
        outcome = await ref.result()
    assert (outcome.output, outcome.chain.system, len(outcome.chain)) == (
        "It is $5.",
        "Be kind.",
        4,
    )
    assert [chain.system for chain in (*triage.chains, *billing.chains)] == ["Triage.", "Be kind."]
    assert [tool.name for tool in billing.tools[0]] == ["invoice", "transfer_to_triage"]
    assert triage.tools[0][0].description.endswith("billing. It knows invoices.")
    speakers = [value for value in emitted if isinstance(value, Speaker)]
    assert speakers == [Speaker("triage"), Speaker("billing", "triage")]


async def test_the_next_agent_keeps_the_conversation_across_turns_summaries_and_restarts():
    triage = ScriptedModel(to("billing"), "Hello again.")
    billing = ScriptedModel("One.", "Two.", to("triage"))
    writer = ScriptedModel(*["A summary."] * 9)
    chat = Conversation(team(triage, billing), summarize_at=1, keep=1, model=writer)
    async with Restarting().running(chat) as world:
        for expected in ("One.", "Two.", "Hello again."):
            assert await world.ref.call("Go on.") == expected
            await world.restart()
    assert "transfer_to" not in repr(list(billing.chains[1]))


async def test_a_turn_that_fails_after_a_handoff_leaves_the_conversation_with_the_next_agent():
    billing = ScriptedModel(ValueError("no"), "Here.")
    async with Restarting().running(Conversation(team(ScriptedModel(to("billing")), billing))) as w:
        with pytest.raises(ValueError, match="no"):
            await w.ref.call("My bill?")
        assert await w.ref.call("Hello?") == "Here."


@dataclass(frozen=True)
class Case:
    id: int = 0


async def test_memory_is_shared_and_the_other_calls_of_the_reply_finish_first():
    async def open_case(case: Memory[Case]) -> ToolReturn:
        await asyncio.sleep(5)
        return ToolReturn("opened", memory=Case(7))

    def prompt(case: Memory[Case]) -> str:
        return f"Case {case.id}."

    wanted = calls(("transfer_to_b", {}), ("open_case", {}), ("transfer_to_c", {}))
    agents = {
        "a": ReAct(ScriptedModel(wanted), tools=[open_case]),
        "b": Answer(ScriptedModel(lambda chain: chain.system), system=prompt),
        "c": Answer(ScriptedModel()),
    }
    outcome = await run(Team(agents, {"a": ["b", "c"]}), "Go", full=True)
    assert outcome.output == "Case 7."
    assert results(outcome.chain)[1:] == ["opened", "Not run: a reply can hand off only once."]


async def test_handing_back_and_forth_is_bounded_and_counts_against_a_shared_budget():
    def endless(**options):
        models = ScriptedModel(*[to("billing")] * 9), ScriptedModel(*[to("triage")] * 9)
        return team(*models, **options)

    with pytest.raises(
        HandoffLimit, match="2 handoffs: triage -> billing -> triage -> billing"
    ) as e:
        await run(endless(max_handoffs=2), "Go")
    e.value.chain.check()
    with pytest.raises(BudgetExceeded) as spent:
        await run(Budget(endless(), requests=3), "Go")
    assert spent.value.usage.requests == 3


async def test_an_agent_inside_wrappers_hands_off_and_a_guard_can_refuse_that():
    answers = iter([SendBack("Not yet."), None])
    model = ScriptedModel(to("b"), to("b"))
    guarded = Guardrail(ReAct(model), tools=[lambda call: next(answers)], output=[pytest.fail])
    agents = {"a": Budget(guarded, requests=5), "b": Answer(ScriptedModel("Here."))}
    outcome = await run(Team(agents, {"a": ["b"]}), "Go", full=True)
    assert results(outcome.chain) == ["Not run: Not yet.", "The conversation is now with b."]


async def test_a_filter_decides_what_the_next_agent_sees_but_not_what_is_in_doubt():
    def question_only(chain, source, target):
        return Chain().user(f"{source} to {target}: {chain.question}")

    unknown = ToolResult("p", "The call timed out.", True, (), "unknown")
    chain = Chain().user("Pay.").add(Assistant(calls=(ToolCall("p", "pay", "{}"),)), unknown)
    billing = ScriptedModel("ok")
    machine = team(ScriptedModel(to("billing")), billing, filter=question_only)
    await run(machine, chain.user("Well?"))
    assert [m.text for m in billing.chains[0]] == ["triage to billing: Well?", "", unknown.text]


async def test_an_agent_never_gets_a_chain_whose_filter_failed():
    triage, billing = ScriptedModel(to("billing"), "Still here."), ScriptedModel()
    async with Restarting().running(Conversation(team(triage, billing, filter=len))) as world:
        with pytest.raises(TypeError, match="returns a Chain, not int"):
            await world.ref.call("My bill?")
        assert await world.ref.call("Hello?") == "Still here."


@pytest.mark.parametrize(
    ("handoffs", "error", "message"),
    [
        ({"a": ["bb"]}, ValueError, "no agent 'bb'"),
        ({"a": "b"}, TypeError, "has a list for each agent"),
        ({"a": ["a"]}, ValueError, "to itself"),
        ({"b": ["a"]}, TypeError, "'b' cannot hand off"),
    ],
)
def test_a_bad_team_is_refused_when_it_is_made(handoffs, error, message):
    with pytest.raises(error, match=message):
        Team({"a": ReAct(ScriptedModel()), "b": Answer(ScriptedModel())}, handoffs)


def test_a_copy_of_a_team_has_only_its_own_handoffs():
    copy = replace(team(ScriptedModel(), ScriptedModel()), handoffs={"triage": ["billing"]})
    assert [tool.name for tool in copy.agents["billing"].tools] == ["invoice"]


def test_the_diagram_draws_who_may_hand_to_whom():
    agents = dict.fromkeys("abc", ReAct(ScriptedModel()))
    lines = diagram(Team(agents, {"a": ["b", "c"], "b": ["a"]})).splitlines()
    edges = [line.split() for line in lines if line.count("working_agents_") == 2]
    assert [(a[-1], b[-1]) for a, _, b in edges if len(a) == 16] == [
        ("a", "b"),
        ("a", "c"),
        ("b", "a"),
    ]


def test_the_explorer_finds_no_fault_in_a_team():
    machine = team(ScriptedModel(), ScriptedModel(), filter=lambda chain: chain)
    report = explore(machine, walks=0, calls=[])
    report.verify(complete=True)
    assert not [edge for edge in report.untaken if edge.startswith("Team")]


def test_an_agents_name_must_fit_in_a_tools():
    def named(name):
        return Team({"a": ReAct(ScriptedModel()), name: Answer(ScriptedModel())}, {"a": [name]})

    named("b" * 52)
    for name in "front desk", "b" * 53:
        with pytest.raises(ValueError, match=f"rename the agent '{name}'"):
            named(name)
