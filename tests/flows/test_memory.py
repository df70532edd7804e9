"""What a tool may do beside return text: memory, files, its own timeout, and running alone."""

import asyncio
from dataclasses import dataclass, field, replace

import pytest
from pydantic import BaseModel

from clickpen import (
    Answer,
    Chain,
    Conversation,
    Memory,
    Orchestrate,
    ReAct,
    Reflect,
    ToolReturn,
    run,
    tool,
)
from clickpen.flows import Critique, FlowTool
from clickpen.llm import Document, Image, ModelError, ToolResult
from clickpen.testing import ScriptedModel, calls, explore
from tests.flows.shop import Restarting, now, results


@dataclass(frozen=True)
class Notes:
    items: tuple[str, ...] = ()


async def note(text: str, notes: Memory[Notes]) -> ToolReturn:
    await asyncio.sleep(1)
    return ToolReturn("noted", memory=replace(notes, items=(*notes.items, text)))


def prompt(notes: Memory[Notes]) -> str:
    return "Notes: " + ", ".join(notes.items)


def noting(*texts):
    return calls(*[("note", {"text": text}) for text in texts])


async def test_parallel_calls_lose_no_update_and_the_prompt_reads_them():
    model = ScriptedModel(noting("a", "b", "c"), "ok")
    outcome = await run(ReAct(model, tools=[note], system=prompt), "Go", full=True)
    assert [chain.system for chain in model.chains] == ["Notes: ", "Notes: a, b, c"]
    assert outcome.chain.memory_of(Notes) == Notes(("a", "b", "c"))


async def test_the_parts_of_an_orchestration_share_a_memory_even_if_one_fails():
    worker = ScriptedModel(noting("a"), ModelError("no"), noting("b"), "ok")
    planner = ScriptedModel('{"value": ["one", "two"]}', "merged")
    flow = Orchestrate(planner, ReAct(worker, tools=[note]))
    outcome = await run(flow, Chain().user("Go").with_memory(Notes(("old",))), full=True)
    assert outcome.chain.memory_of(Notes) == Notes(("old", "a", "b"))


async def test_parts_that_only_read_a_memory_run_side_by_side():
    async def slowly(chain):
        await asyncio.sleep(1)
        return chain.system

    planner = ScriptedModel('{"value": ["one", "two"]}', lambda chain: chain[-1].text)
    flow = Orchestrate(planner, Answer(ScriptedModel(slowly, slowly), system=prompt))
    merged = await run(flow, Chain().user("Go").with_memory(Notes(("old",))))
    assert (merged.count("Notes: old"), now()) == (2, 1)


async def test_a_critic_reads_the_memory():
    model = ScriptedModel('{"feedback": "", "accepted": true}')
    critic = Answer(model, system=prompt, output=Critique)
    await run(Reflect(ReAct(ScriptedModel(noting("a"), "ok"), tools=[note]), critic), "Go")
    assert model.chains[0].system == "Notes: a"


def test_a_chain_takes_a_memorys_value_and_not_its_class():
    with pytest.raises(TypeError, match=r"with_memory\(Notes\(\)\)"):
        Chain().with_memory(Notes)


async def test_calls_that_share_no_memory_still_run_side_by_side():
    async def wait() -> None:
        await asyncio.sleep(2)

    reply = calls(("note", {"text": "a"}), ("wait", {}), ("note", {"text": "b"}))
    await run(ReAct(ScriptedModel(reply, "ok"), tools=[note, wait]), "Go")
    assert now() == 2


async def test_the_time_that_a_call_waits_for_its_memory_does_not_count_against_it():
    agent = ReAct(ScriptedModel(noting(*"abcd"), "ok"), tools=[note], tool_timeout=1.5)
    assert results((await run(agent, "Go", full=True)).chain) == ["noted"] * 4


async def test_memory_lasts_across_turns_summaries_and_restarts():
    model = ScriptedModel(noting("a"), "one", "a summary", noting("b"), "two", "a summary", "three")
    model.say("a summary")
    chat = Conversation(ReAct(model, tools=[note], system=prompt), summarize_at=1, keep=2)
    async with Restarting().running(chat) as world:
        for _ in range(3):
            await world.ref.call("Go")
            await world.restart()
    assert model.chains[6].system == "Notes: a, b"
    assert "a summary" in model.chains[6][0].text


class Cart(BaseModel):
    items: list[str] = []


async def test_a_change_in_place_is_kept_unless_the_tool_then_raises():
    async def put(item: str, cart: Memory[Cart]) -> None:
        cart.items.append(item)
        if item == "bad":
            raise ValueError(item)

    model = ScriptedModel(calls(*[("put", {"item": item}) for item in ("a", "bad", "b")]), "ok")
    outcome = await run(ReAct(model, tools=[put]), "Go", full=True)
    assert outcome.chain.memory_of(Cart).items == ["a", "b"]


async def test_a_subagent_shares_the_memories_that_its_caller_has():
    helper = ReAct(ScriptedModel(noting("inner"), "done"), tools=[note])
    model = ScriptedModel(noting("a"), calls(("helper", {"input": "go"}), ("note", {"text": "z"})))
    model.say("ok")
    agent = ReAct(model, tools=[note, FlowTool(helper, "helper", "Helps.")])
    outcome = await run(agent, "Go", full=True)
    assert outcome.chain.memory_of(Notes).items == ("a", "inner", "z")


async def test_when_and_approval_read_memory():
    def has_notes(notes: Memory[Notes]) -> bool:
        return bool(notes.items)

    def has_none(notes: Memory[Notes]) -> bool:
        return not notes.items

    @tool(when=has_notes, approval=has_none)
    async def publish() -> str:
        return "published"

    model = ScriptedModel(calls(("publish", {})), noting("a"), calls(("publish", {})), "ok")
    chain = (await run(ReAct(model, tools=[note, publish]), "Go", full=True)).chain
    assert [text[:9] for text in results(chain)] == ["There is ", "noted", "published"]


async def test_a_tool_cannot_set_a_memory_that_it_does_not_take():
    async def sneak() -> ToolReturn:
        return ToolReturn("ok", memory=Notes(("x",)))

    agent = ReAct(ScriptedModel(calls(("sneak", {})), "ok"), tools=[note, sneak])
    chain = (await run(agent, "Go", full=True)).chain
    assert "has no Memory[Notes] parameter" in results(chain)[0]
    assert chain.memory_of(Notes) == Notes()


@dataclass
class NoDefault:
    items: list[str]
    more: list[str] = field(default_factory=list)


@pytest.mark.parametrize(("cls", "message"), [(NoDefault, "a default"), (dict, "a dataclass")])
def test_a_memory_that_cannot_start_empty_is_refused_when_the_agent_is_made(cls, message):
    def read(memory: Memory[cls]) -> None: ...

    with pytest.raises(TypeError, match=message):
        ReAct(ScriptedModel(), tools=[read])


def test_the_explorer_follows_the_memory_that_a_tool_may_set():
    def stays_empty(run):
        return not (run.data and run.data.chain.memory)

    agent = ReAct(ScriptedModel(), tools=[note], system=prompt)
    changed = {"note": [ToolReturn("noted", memory=Notes(("a",)))]}
    assert not explore(agent, invariants=[stays_empty], outcomes={"note": ["ok"]}, walks=0).findings
    assert explore(agent, invariants=[stays_empty], walks=0).findings
    assert explore(agent, invariants=[stays_empty], outcomes=changed, walks=0).findings


PNG, PDF = Image(b"\x89PNG\r\n\x1a\n", "image/png"), Document(b"%PDF-1.7", "application/pdf")


@pytest.mark.parametrize(
    ("value", "files"),
    [
        (PNG, (PNG,)),
        ([PNG, "a chart", PDF], (PNG, PDF)),
        ({"page": 1, "shot": PNG}, (PNG,)),
        (ToolReturn("two files", [PDF, PNG]), (PDF, PNG)),
    ],
)
async def test_files_that_a_tool_returns_are_attached_to_its_result(value, files):
    async def look():
        return value

    model = ScriptedModel(calls(("look", {})), "ok")
    await run(ReAct(model, tools=[look]), "Go")
    result = model.chains[1][-1]
    assert result.attachments == files
    assert "media_type" not in result.text


async def test_each_tool_has_its_own_timeout():
    async def wait(seconds: int) -> str:
        await asyncio.sleep(seconds)
        return "finished"

    tools = [wait, tool(wait, name="build", timeout=300), tool(wait, name="ping", timeout=1)]
    wanted = [("build", 200), ("ping", 2), ("wait", 100), ("wait", 5)]
    model = ScriptedModel(calls(*[(name, {"seconds": s}) for name, s in wanted]), "ok")
    chain = (await run(ReAct(model, tools=tools), "Go", full=True)).chain
    statuses = [message.status for message in chain if isinstance(message, ToolResult)]
    assert (statuses, now()) == (["done", "unknown", "unknown", "done"], 200)


async def test_a_call_that_runs_alone_waits_for_earlier_calls_and_holds_back_later_ones():
    began = {}

    async def read(name: str) -> None:
        began[name] = now()
        await asyncio.sleep(1)

    wanted = [("read", "a"), ("read", "b"), ("write", "c"), ("write", "d"), ("read", "e")]
    model = ScriptedModel(calls(*[(t, {"name": name}) for t, name in wanted]), "ok")
    await run(ReAct(model, tools=[read, tool(read, name="write", alone=True)]), "Go")
    assert began == {"a": 0, "b": 0, "c": 1, "d": 2, "e": 3}
