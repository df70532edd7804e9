"""A server's list of tools that changes while an agent has them."""

import asyncio
from copy import deepcopy
from dataclasses import replace

import pytest
from mcp import types

from clickpen import Guardrail, ReAct, Runtime, run
from clickpen.llm import ToolResult
from clickpen.mcp import MCPTools
from clickpen.rules import SendBack, rule
from clickpen.testing import ScriptedModel, calls
from tests.ecosystem.conftest import OFFICE, told, until

pytestmark = pytest.mark.real_time

UNLOCK, VAULT, NOTIFY = ("unlock", {}), ("vault", {}), ("notify", {})


def echo(chain):
    return chain[-1].text


async def offered(agent):
    return {tool.name: tool for tool in await agent._toolset.changing.offered()}


async def announced(tools):
    """Have the server send its notice, and wait until the list has been read again."""
    connection = tools._connection
    await told(tools, NOTIFY)
    connection._loop.call_soon_threadsafe(connection.note_change)
    await asyncio.wrap_future(connection.submit(connection.refresh()))


@pytest.mark.parametrize("over", ["stdio", "http"])
async def test_a_tool_that_a_call_adds_is_in_the_next_request(protocol, over, request):
    server = OFFICE if over == "stdio" else request.getfixturevalue("http_office").url
    async with MCPTools(server, new_tools=True) as tools:
        before, _, after = await told(tools, VAULT, UNLOCK, VAULT)
    assert "no tool called 'vault'" in before.text and after.text == "opened"


async def test_a_notice_is_followed_with_no_run(protocol, http_office, monkeypatch):
    monkeypatch.setattr("clickpen.mcp.connection.RELIST_DELAY", 0)
    async with MCPTools(http_office.url) as tools:
        agent = ReAct(ScriptedModel(), tools=[*tools])
        notify = next(tool for tool in tools if tool.name == "notify")
        if protocol == "2026":  # It lists once more when its subscription has begun.
            await until(lambda: tools._connection._listed_changes)
        http_office.remove_tool("book")
        http_office.add_tool(lambda: "opened", "vault")
        await notify.run("{}")
        await until(lambda: "vault" in [tool.name for tool in tools])
        assert not {"book", "vault"} & (await offered(agent)).keys()


async def test_new_tools_get_their_approvals_and_rules_and_no_filter_is_undone(http_office, caplog):
    @rule()
    def no_vault(call):
        return SendBack("Closed.") if call.name == "vault" else None

    async with MCPTools(http_office.url, new_tools=True, approval=["vault"]) as tools:
        assert "approval names 'vault'" in caplog.text
        chosen = [deepcopy(tool) for tool in tools if tool.name != "book"]
        agent = ReAct(ScriptedModel(calls(UNLOCK), calls(VAULT), echo), tools=chosen)
        assert "denied" in await run(agent, "Go", approve=lambda approval: False)
        agent = replace(agent, model=ScriptedModel(calls(VAULT), echo))
        assert "Closed." in await run(Guardrail(agent, rules=[no_vault]), "Go")
        assert "book" not in await offered(agent)


async def test_a_new_tool_takes_nobodys_name(http_office, caplog):
    def vault() -> str:
        return "ours"

    http_office.add_tool(lambda: "old", "files.read")
    async with MCPTools(http_office.url, new_tools=True) as tools:
        first = [*tools, vault]
        http_office.add_tool(lambda: "new", "files_read")
        _, old, ours = await told(first, UNLOCK, ("files_read", {}), VAULT)
        (name,) = [tool.name for tool in tools if tool.name.startswith("files_read_")]
        (new,) = await told(first, (name, {}))
    assert [old.text, ours.text, new.text] == ["old", "ours", "new"]
    assert "the agent has another tool of that name" in caplog.text


async def test_a_changed_tool_keeps_its_approval_unless_it_loses_a_parameter(http_office, caplog):
    def first(amount: int) -> str: ...
    def wider(amount: int, memo: str) -> str:
        """Pays with a memo."""

    def renamed(sum: int) -> str: ...

    async def change(function):
        http_office.remove_tool("pay")
        http_office.add_tool(function, "pay")
        await announced(tools)

    http_office.add_tool(first, "pay", annotations=types.ToolAnnotations(read_only_hint=True))
    async with MCPTools(http_office.url, approval={"pay": lambda amount: amount > 9}) as tools:
        agent = ReAct(ScriptedModel(), tools=[*tools])
        assert "pay" in agent._toolset.idempotent
        await change(wider)
        pay = (await offered(agent))["pay"]
        assert (pay.description, pay._parameter_names()) == (
            "Pays with a memo.",
            ["amount", "memo"],
        )
        assert await pay.why_ask('{"amount": 10, "memo": "a"}') == ""
        assert "pay" not in agent._toolset.idempotent
        await change(renamed)
        assert "pay" not in await offered(agent)
    assert "it has lost the parameter 'amount'" in caplog.text


async def test_a_running_call_ends_and_a_waiting_one_is_not_sent_if_its_tool_goes(http_office):
    started, release = [], []

    @http_office.tool()
    async def slow() -> str:
        started.append(1)
        await until(lambda: release)
        return "finished"

    async with MCPTools(http_office.url, approval=["unlock"]) as tools, Runtime() as runtime:
        running, waiting = [
            await runtime.spawn(ReAct(ScriptedModel(calls(call), echo), tools=[*tools]), "Go")
            for call in (("slow", {}), UNLOCK)
        ]
        await until(lambda: started)
        while not await waiting.approvals():
            await asyncio.sleep(0.01)
        http_office.remove_tool("slow")
        http_office.remove_tool("unlock")
        await announced(tools)
        release.append(1)
        await waiting.approve()
        assert (await running.result()).output == "finished"
        (result,) = [m for m in (await waiting.result()).chain if isinstance(m, ToolResult)]
    assert result.status == "not_run" and "no longer offers unlock" in result.text


async def test_a_process_that_lacks_a_new_tool_does_not_let_its_call_pass_unchecked(depot):
    async with MCPTools(depot.command, new_tools=True) as tools:
        runnable = ReAct(ScriptedModel(), tools=[*tools])._toolset.runnable
    assert "vault" not in runnable and runnable["vault"].approval


async def test_a_list_that_fails_leaves_the_last_one(depot, caplog):
    async with MCPTools(depot.command, new_tools=True) as tools:
        (depot.folder / "broken").touch()
        _, down = await told(tools, ("die", {}), ("pay", {"amount": 1}))
    assert "cannot reach" in down.text and "the last list of tools stands" in caplog.text
