"""The system prompt's function, `when=`, and the hooks around requests and results."""

import asyncio
import logging
from dataclasses import dataclass, replace

import pytest

from clickpen import (
    Answer,
    Budget,
    Context,
    Conversation,
    Crashed,
    OutcomeUnknown,
    ReAct,
    Router,
    Runtime,
    run,
    tool,
)
from clickpen.flows import BudgetExceeded, FlowTool, GetChain, ReplyCutOff, TurnLimit
from clickpen.llm import Assistant, Reply, ToolResult, Usage
from clickpen.llm.model import request_settings
from clickpen.runtime import Transition
from clickpen.testing import ScriptedModel, calls
from tests.durable.machines import until
from tests.flows.shop import results
from tests.stores import everything


@dataclass(frozen=True)
class Tenant:
    name: str
    admin: bool = False


class Watched(ScriptedModel):
    """Also records the tools and settings of each request."""

    def __init__(self, *lines):
        super().__init__(*lines)
        self.tools, self.settings = [], []

    async def request(self, chain, tools, schema, on_text):
        self.tools.append([each.name for each in tools])
        self.settings.append(dict(request_settings()))
        return await super().request(chain, tools, schema, on_text)


async def add(a: int, b: int) -> int:
    return a + b


ADD = ("add", {"a": 1, "b": 2})


def prompt(who: Context[Tenant]) -> str:
    return f"You work for {who.name}."


def is_admin(who: Context[Tenant]) -> bool:
    return who.admin


@pytest.mark.parametrize("flow", [ReAct, Answer])
async def test_each_run_gets_its_own_system_prompt(flow):
    agent = flow(model := ScriptedModel("a", "b"), system=prompt)
    outcome = await run(agent, "Hi", context=Tenant("Acme"), full=True)
    await run(agent, "Hi", context=Tenant("Bolt"))
    assert [chain.system for chain in model.chains] == ["You work for Acme.", "You work for Bolt."]
    assert outcome.chain.system == "You work for Acme."


async def test_a_prompt_that_needs_a_context_is_an_error_at_the_start_without_one():
    with pytest.raises(TypeError, match="Tenant"):
        await run(ReAct(model := ScriptedModel("a"), system=prompt), "Hi")
    assert not model.chains


@pytest.mark.parametrize("flow", [ReAct, Answer])
@pytest.mark.parametrize("system", [["Be brief."], 7, {"role": "system"}, lambda name: name])
def test_a_bad_system_prompt_is_refused_when_the_agent_is_made(flow, system):
    with pytest.raises(TypeError, match="system"):
        flow(ScriptedModel(), system=system)


@pytest.mark.parametrize("admin", [True, False])
async def test_a_hidden_tool_is_not_offered_and_does_not_run_if_called(admin):
    ran = []

    @tool(when=is_admin, approval=not admin)
    async def restart() -> str:
        ran.append(1)
        return "restarted"

    model = Watched(calls(("restart", {})), "ok")
    agent = ReAct(model, tools=[add, restart])
    outcome = await run(agent, "Go", context=Tenant("Acme", admin), full=True)
    assert model.tools[0] == (["add", "restart"] if admin else ["add"])
    assert bool(ran) is admin
    refusal = "There is no tool called 'restart'. The tools are: add."
    assert results(outcome.chain) == ["restarted" if admin else refusal]


async def test_a_tool_that_is_hidden_while_its_call_waits_does_not_run():
    enabled, ran = [True], []

    @tool(when=lambda: enabled[0], approval=True)
    async def restart() -> None:
        ran.append(1)

    agent = ReAct(ScriptedModel(calls(("restart", {})), lambda c: c[-1].text), tools=[restart])
    async with Runtime() as runtime:
        ref = await runtime.spawn(agent, "Go")
        await until(ref.approvals)
        enabled[0] = False
        await ref.approve()
        assert (await ref.result()).output == "Not run: restart is not available now."
    assert not ran


async def test_a_hook_changes_the_chain_tools_model_and_settings_of_one_request():
    cheap, main = Watched(calls(ADD)), Watched("3")

    async def sub(a: int) -> int: ...

    def cheap_first(request):
        if request.first:
            chain, settings = request.chain.note("Use a tool."), {"tool_choice": "add"}
            tools = request.tools[:1]
            return replace(request, model=cheap, chain=chain, tools=tools, settings=settings)

    agent = ReAct(main, tools=[add, sub], before_model=[cheap_first])
    outcome = await run(agent, "1 + 2?", full=True)
    assert (cheap.tools, cheap.settings) == ([["add"]], [{"tool_choice": "add"}])
    assert (main.tools, main.settings) == ([["add", "sub"]], [{}])
    assert cheap.chains[0][-1].text == "Use a tool."
    assert [message.text for message in outcome.chain] == ["1 + 2?", "", "3", "3"]


async def test_a_tool_that_a_hook_withheld_does_not_run():
    agent = ReAct(
        ScriptedModel(calls(ADD), "ok"), tools=[add], before_model=[lambda r: replace(r, tools=[])]
    )
    (result,) = results((await run(agent, "Go", full=True)).chain)
    assert result.startswith("There is no tool called 'add'")


async def test_history_has_the_request_as_it_was_sent(tmp_path):
    def mask(request):
        return replace(request, chain=request.chain.fork(0).user("[masked]"))

    agent = ReAct(ScriptedModel("ok"), tools=[add], before_model=[mask])
    async with Runtime(store=tmp_path / "runs.db") as runtime:
        await (await runtime.spawn(agent, "card 4111", id="a")).result()
        steps = await runtime.store.history("a")
    (reply,) = [str(step.content) for step in steps if step.event == "Finished"]
    assert "[masked]" in reply
    assert "4111" not in reply


async def test_a_hook_changes_a_reply_but_not_what_it_cost():
    def shout(reply):
        return Reply(replace(reply.message, text=reply.message.text.upper()), Usage())

    model = ScriptedModel(Reply(Assistant("hello"), Usage(1, 10, 2)))
    outcome = await run(ReAct(model, after_model=[shout]), "Hi", full=True)
    assert (outcome.output, outcome.chain[-1].text, outcome.usage.tokens) == ("HELLO", "HELLO", 12)


def hide(result):
    return replace(result, text=result.text.replace("hunter" + "2", "***"))


@pytest.mark.parametrize("how", ["returns", "raises", "unknown", "flow", "failing flow", "long"])
async def test_a_secret_that_a_hook_removes_reaches_neither_model_nor_chain(how):
    async def connect() -> str:
        if how == "raises":
            raise ConnectionError("postgres://app:hunter2@db")
        if how == "unknown":
            raise OutcomeUnknown("hunter2")
        return "x" * 95 * (how == "long") + "hunter2"

    inner = ScriptedModel("hunter2" if how == "flow" else ValueError("hunter2"))
    used = FlowTool(Answer(inner), "connect", "Connects.") if "flow" in how else connect
    model = ScriptedModel(calls(("connect", {"input": "go"} if "flow" in how else {})), "ok")
    agent = ReAct(model, tools=[used], after_tool=[hide], max_result=100)
    outcome = await run(agent, "Go", full=True)
    assert outcome.output == "ok"
    assert "hunt" not in repr([list(chain) for chain in (*model.chains, outcome.chain)])


@pytest.mark.real_time
async def test_a_secret_that_a_hook_removes_is_not_stored(store):
    def connect() -> str:
        raise ConnectionError("postgres://app:hunter2@db")

    agent = ReAct(ScriptedModel(calls(("connect", {})), "ok"), tools=[connect], after_tool=[hide])
    await run(agent, "Go", store=store)
    stored = repr(everything(store))
    assert "app:***@db" in stored
    assert "hunter2" not in stored


@pytest.mark.parametrize("level", [logging.INFO, logging.DEBUG])
async def test_a_secret_that_a_hook_removes_is_logged_only_to_debug(caplog, level):
    async def connect() -> str:
        raise ConnectionError("postgres://app:hunter2@db")

    agent = ReAct(ScriptedModel(calls(("connect", {})), "ok"), tools=[connect], after_tool=[hide])
    with caplog.at_level(level, "clickpen"):
        await run(agent, "Go")
    assert "connect failed: ConnectionError: postgres://app:***@db" in caplog.text
    assert ("hunter2" in caplog.text) == (level == logging.DEBUG)


async def test_a_hook_that_sets_a_replys_message_to_text_is_told_what_to_write():
    agent = ReAct(ScriptedModel("ok"), after_model=[lambda reply: replace(reply, message="hi")])
    with pytest.raises(TypeError, match="message is an Assistant, not str"):
        await run(agent, "Go")


async def test_a_result_is_withheld_if_its_hook_fails(caplog):
    def broken(result, call):
        raise KeyError(call.name)

    agent = ReAct(ScriptedModel(calls(ADD), "ok"), tools=[add], after_tool=[broken])
    with caplog.at_level(logging.ERROR):
        chain = (await run(agent, "Go", full=True)).chain
    assert results(chain) == [
        "The call succeeded, but its result is withheld: a hook failed with KeyError."
    ]
    assert "after_tool hook failed" in caplog.text


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"before_model": hide}, r"write before_model=\[function\]"),
        ({"after_tool": [lambda: None]}, "takes the ToolResult"),
        ({"after_model": ["shout"]}, "is a function"),
    ],
)
def test_a_bad_hook_is_refused_when_the_agent_is_made(hooks, message):
    with pytest.raises(TypeError, match=message):
        ReAct(ScriptedModel(), **hooks)


async def test_a_hook_that_returns_the_wrong_thing_says_what_to_return():
    agent = ReAct(ScriptedModel("ok"), before_model=[lambda request: request.chain])
    with pytest.raises((TypeError, Crashed), match="returns a ModelRequest or None, not Chain"):
        await run(agent, "Go")


async def test_the_summary_of_a_conversation_passes_the_hooks_of_all_its_agents():
    def mask(request):
        if request.purpose == "summary":
            text = request.chain[-1].text.replace("4111", "####")
            return replace(request, chain=request.chain.fork(0).user(text))

    model = ScriptedModel("one", "two", "a summary")
    routes = {"chat": Answer(model), "cards": ReAct(model, before_model=[mask])}
    chat = Conversation(Router(routes, lambda text: None, fallback="cards"), summarize_at=1, keep=2)
    async with Runtime() as runtime:
        ref = await runtime.spawn(chat)
        await ref.call("card 4111"), await ref.call("thanks")
        await asyncio.sleep(1)
        assert "a summary" in (await ref.call(GetChain()))[0].text
    assert "card ####" in model.chains[-1][-1].text


CUT = Reply(Assistant("The total is"), finish="length")


async def test_replies_that_keep_being_cut_off_stop_the_run_early_and_say_why():
    model = ScriptedModel(*[CUT] * 10)
    with pytest.raises(ReplyCutOff, match=r"3 replies were cut off .* output tokens") as caught:
        await run(ReAct(model), "Go")
    assert len(model.chains) == 3
    assert isinstance(caught.value, TurnLimit)


async def test_a_whole_reply_resets_the_count_of_cut_off_replies():
    model = ScriptedModel(CUT, CUT, calls(ADD), CUT, CUT, "3")
    assert await run(ReAct(model, tools=[add]), "Go") == "3"


async def test_a_result_that_reads_like_an_unknown_outcome_is_not_in_doubt():
    async def log() -> str:
        return "The call timed out. Its outcome is unknown: it may or may not have taken effect."

    model = ScriptedModel(calls(("log", {})), calls(("log", {})), "done")
    outcome = await run(ReAct(model, tools=[log]), "Go", full=True)
    assert [m.status for m in outcome.chain if isinstance(m, ToolResult)] == ["done", "done"]


async def test_a_turn_takes_six_transitions_when_nothing_listens():
    async def transitions(rounds):
        model = ScriptedModel(*[calls(ADD, ADD, ADD)] * rounds, "ok")
        async with Runtime() as runtime:
            ref = await runtime.spawn(ReAct(model, tools=[add]), "Go")
            return len([u async for u in ref.stream() if isinstance(u, Transition)])

    assert await transitions(2) - await transitions(1) == 6


async def test_a_budget_hears_every_request_of_an_agent_with_hooks():
    model = ScriptedModel(*[calls(ADD)] * 5)
    agent = ReAct(model, tools=[add], before_model=[lambda request: None])
    with pytest.raises(BudgetExceeded):
        await run(Budget(agent, requests=2), "Go")
    assert len(model.chains) == 2
