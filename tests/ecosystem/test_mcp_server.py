import asyncio
import json
import socket
import sys
from dataclasses import dataclass

import pytest
import uvicorn
from mcp import Client, MCPError

from clickpen import (
    Answer,
    Context,
    Conversation,
    Decision,
    Machine,
    ReAct,
    ask_user,
    fail,
    goto,
    internal,
    report_progress,
    state,
    tool,
)
from clickpen.flows import FlowTool
from clickpen.mcp import MCPTools, mcp_server
from clickpen.store import Store
from clickpen.testing import ScriptedModel, calls
from tests.ecosystem.conftest import told, until

pytestmark = pytest.mark.real_time


@dataclass(frozen=True)
class Parcel:
    kilos: int


class QuotePrice(Machine[Parcel, int, dict[str, int]]):
    """Quote the price of a parcel."""

    def init(self, parcel):
        return goto(self.quoting, internal(), data=parcel.kilos)

    @state
    def quoting(self, event, kilos):
        if kilos == 0:
            raise KeyError("a secret")
        return fail("too heavy") if kilos > 30 else self.stop({"cents": kilos * 100})


@tool(approval=True)
def refund(customer: Context[str]) -> str:
    return f"paid {customer}"


def refunder():
    model = ScriptedModel(calls(("refund", {})), lambda chain: chain[-1].text)
    return FlowTool(ReAct(model, tools=[refund]), "desk", "Refunds.")


def said(result):
    return result.is_error, result.content[0].text


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_any_machine_is_a_tool_whose_failures_are_error_results(mode, caplog):
    async with Client(mcp_server(QuotePrice()), mode=mode) as client:
        (listed,) = (await client.list_tools()).tools
        good, heavy, wrong, crashed = [
            said(await client.call_tool("quote_price", {"input": {"kilos": kilos}}))
            for kilos in (2, 31, "many", 0)
        ]
        with pytest.raises(MCPError, match="no tool called 'other'"):
            await client.call_tool("other")
    assert (listed.name, listed.description) == ("quote_price", "Quote the price of a parcel.")
    assert "kilos" in json.dumps(listed.input_schema)
    assert (good, heavy) == ((False, '{"cents":200}'), (True, "too heavy"))
    assert wrong[0] and "input.kilos" in wrong[1]
    assert crashed[0] and "secret" not in crashed[1] and "a secret" in caplog.text


async def test_error_of_a_library_inside_the_flow_is_for_the_log_alone(caplog):
    class DriverError(Exception):
        pass

    flow = FlowTool(Answer(ScriptedModel(DriverError("a secret"))), "atlas", "Knows.")
    async with Client(mcp_server(flow)) as client:
        failed, why = said(await client.call_tool("atlas", {"input": "Go"}))
    assert failed and "secret" not in why and "a secret" in caplog.text


async def test_approval_goes_to_the_approver_and_fails_without_one():
    async with Client(mcp_server(refunder(), context="Ada", approve=lambda _: True)) as client:
        assert said(await client.call_tool("desk", {"input": "Go"})) == (False, "paid Ada")
    async with Client(mcp_server(refunder(), context="Ada")) as client:
        failed, why = said(await client.call_tool("desk", {"input": "Go"}))
    assert failed and "refund needs approval" in why


@pytest.mark.parametrize("cancelled", [False, True])
async def test_stored_call_waits_for_a_person_and_ends_with_its_caller(tmp_path, cancelled):
    async def run_with(status):
        while not (found := await store.runs(status=status)):
            await asyncio.sleep(0.01)
        return found[0]

    server = mcp_server(refunder(), context="Ada", store=tmp_path / "runs.db")
    async with (
        Store(tmp_path / "runs.db", create=True) as store,
        Client(server, mode="legacy") as client,
    ):
        call = asyncio.create_task(client.call_tool("desk", {"input": "Go"}))
        run = await run_with("waiting")
        assert run.machine == "mcp:desk"
        if cancelled:
            call.cancel()
            assert "stopped" in (await run_with("failed")).error
        else:
            await store.decide(run.id, Decision(True))
            assert said(await call) == (False, "paid Ada")


async def test_one_agent_calls_another_over_http():
    server = mcp_server(
        FlowTool(Answer(ScriptedModel("Paris.")), "atlas", "Knows.", idempotent=True)
    )
    web = uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        serving = asyncio.create_task(web.serve([listener]))
        try:
            await until(lambda: web.started)
            async with MCPTools(url) as tools:
                (result,) = await told(tools, ("atlas", {"input": "Capital of France?"}))
                assert result.text == "Paris." and next(iter(tools)).idempotent
        finally:
            web.should_exit = True
            await serving


async def test_command_serves_a_file_whose_prints_stay_off_the_wire(tmp_path, caplog):
    (file := tmp_path / "flows.py").write_text(
        "from clickpen import Answer\n"
        "from clickpen.testing import ScriptedModel\n"
        "print('loading')\n"
        "atlas = Answer(ScriptedModel(lambda chain: print('asked') or chain.question.upper()))\n",
        "utf-8",
    )
    command = [sys.executable, "-m", "clickpen", "mcp", f"{file}:atlas", "--description", "Knows."]
    path = ":".join(sys.path)
    async with MCPTools(command, env={"PYTHONPATH": path}) as tools:
        assert [(each.name, each.description) for each in tools] == [("atlas", "Knows.")]
        (result,) = await told(tools, ("atlas", {"input": "où?"}))
    assert result.text == "OÙ?" and not caplog.records


@pytest.mark.parametrize(
    ("flows", "message"),
    [
        ([], "needs a flow"),
        ([FlowTool(Conversation(Answer(ScriptedModel())), "chat", "Chats.")], "never ends"),
        ([FlowTool(QuotePrice(), approval=True)], "up to the client"),
        ([QuotePrice(), QuotePrice()], "two tools are called"),
        ([refunder()], "context"),
    ],
)
def test_what_cannot_be_served_is_refused_at_once(flows, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mcp_server(*flows)


@pytest.mark.parametrize("stored", [False, True])
async def test_a_question_is_an_error_that_quotes_it(tmp_path, stored):
    agent = ReAct(ScriptedModel(calls(("ask_user", {"question": "Which one?"}))), tools=[ask_user])
    store = tmp_path / "runs.db" if stored else None
    async with Client(mcp_server(FlowTool(agent, "desk", "Asks."), store=store)) as client:
        failed, why = said(await client.call_tool("desk", {"input": "Go"}))
    assert failed and "cannot be answered over MCP" in why and why.endswith("Which one?")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_client_hears_what_a_flow_is_doing_even_while_it_is_silent(mode, monkeypatch):
    monkeypatch.setattr("clickpen.mcp.server.PROGRESS_GAP", 0)
    monkeypatch.setattr("clickpen.mcp.server.PROGRESS_HEARTBEAT", 0.01)
    counts, messages = [], []

    async def hear(progress, total, message):
        counts.append(progress)
        messages.append(message)

    async def approve(approval):
        await until(lambda: "Waiting for approval of pack" in messages)
        return True

    @tool(approval=True)
    async def pack(code: str) -> str:
        await until(lambda: "Calling pack" in messages)
        report_progress("1 of 2 boxes")
        await until(lambda: messages.count("1 of 2 boxes") > 2)
        return "a secret"

    model = ScriptedModel(calls(("pack", {"code": "a secret"})), "Packed.")
    served = mcp_server(FlowTool(ReAct(model, tools=[pack]), "desk", "Packs."), approve=approve)
    async with Client(served, mode=mode) as client:
        result = await client.call_tool("desk", {"input": "Go"}, progress_callback=hear)
    assert said(result) == (False, "Packed.")
    assert counts == list(range(1, len(counts) + 1))
    wanted = {"Waiting for approval of pack", "Calling pack", "1 of 2 boxes"}
    assert set(messages) - {None} == wanted
