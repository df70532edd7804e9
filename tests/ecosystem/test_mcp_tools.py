import asyncio
import json
import logging
import os
import shlex
import signal
import subprocess
import sys

import pytest

from clickpen import Context, Decision, ReAct, Runtime, run, run_sync
from clickpen.llm import Document, Image
from clickpen.mcp import MCPTools
from clickpen.runtime import ToolProgress
from clickpen.testing import ScriptedModel, calls
from tests.ecosystem.conftest import told, until
from tests.fake_openai import FakeOllama
from tests.fake_server import Say
from tests.llm.providers import OLLAMA

pytestmark = pytest.mark.real_time

UNKNOWN = "may or may not"


async def test_tools_of_a_server_that_others_wrote():
    noon = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    async with MCPTools([sys.executable, "-m", "mcp_server_time"]) as tools:
        assert {t.name: t.idempotent for t in tools} == {
            "get_current_time": True,
            "convert_time": True,
        }
        good, bad, lacking = await told(
            tools,
            ("convert_time", noon),
            ("get_current_time", {"timezone": "Mars/Olympus"}),
            ("get_current_time", {}),
        )
    assert "T21:00:00+09:00" in json.loads(good.text)["target"]["datetime"] and not good.error
    assert bad.error and "Mars/Olympus" in bad.text
    assert lacking.error and "did not run. arguments: 'timezone' is a required" in lacking.text


@pytest.mark.parametrize("quirk", [[], ["circular"]])
async def test_every_page_is_read_and_every_name_reaches_its_own_tool(depot, quirk):
    async with MCPTools([*depot.command, *quirk], prefix="d_") as tools:
        names = [each.name for each in tools]
        assert len(set(names)) == 11 and names[8] == "d_files_read"
        await told(tools, *((name, {}) for name in names[7:10]))
    assert [name for name, _ in depot.calls] == ["files.read", "files_read", "x" * 100]


def test_two_servers_with_the_same_names_need_a_prefix(depot):
    with (
        MCPTools(depot.command) as one,
        MCPTools(depot.command) as same,
        MCPTools(depot.command, prefix="b_", only=["pay"]) as two,
    ):
        with pytest.raises(ValueError, match=r"two tools are called 'pay'.*prefix="):
            ReAct(ScriptedModel(), tools=[*one, *same])
        with pytest.raises(TypeError, match=r"MCPTools\(python.* depot.py\) is several tools"):
            ReAct(ScriptedModel(), tools=[one])
        assert len(ReAct(ScriptedModel(), tools=[*one, *two]).tools) == 12


async def test_results_of_every_kind_become_text(depot):
    content = [
        {"type": "text", "text": "Here:"},
        {"type": "image", "mimeType": "image/png", "data": "AAAAAA=="},
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "inside"}},
        {"type": "resource", "resource": {"uri": "file:///b.pdf", "blob": "AAAA"}},
        {"type": "resource_link", "uri": "file:///c", "name": "c"},
    ]
    async with MCPTools(depot.command) as tools:
        mixed, data, failed, refused, garbled = await told(
            tools,
            ("give", {"content": content, "structuredContent": {"order": 7}}),
            ("give", {"content": [], "structuredContent": {"left": 3}}),
            ("give", {"content": content[:1], "isError": True}),
            ("refuse", {}),
            ("give", {"content": "no list"}),
        )
    assert mixed.text.splitlines() == [
        "Here:",
        "[image image/png]",
        "[file:///a.txt]",
        "inside",
        "[file:///b.pdf, a file, 3 bytes: not shown, as it is not text]",
        "[a link to c: file:///c]",
        '{"order":7}',
    ]
    assert (data.text, data.error) == ('{"left":3}', False)
    assert (failed.text, failed.error) == ("ToolError: Here:", True)
    assert (refused.text, refused.error) == ("ToolError: No such depot", True)
    assert UNKNOWN in garbled.text  # it has run, whatever it said


async def test_structured_content_that_the_text_holds_is_not_said_twice(depot):
    forms = [(['{"a": 1}'], {"a": 1}), (["hi"], {"result": "hi"}), (["1", "2"], {"result": [1, 2]})]
    async with MCPTools(depot.command) as tools:
        for texts, data in forms:
            content = [{"type": "text", "text": text} for text in texts]
            (result,) = await told(tools, ("give", {"content": content, "structuredContent": data}))
            assert result.text.splitlines() == texts


async def test_tools_that_cannot_be_called_are_left_out_and_the_log_says_why(depot, caplog):
    async with MCPTools([*depot.command, "tasks"]) as tools:
        assert [each.name for each in tools] == ["pay"]
    reasons = {record.message.split()[2]: record.message for record in caplog.records}
    assert len(reasons) == len(caplog.records) == 5
    assert "only as an MCP task" in reasons["'research'"]
    assert "inputSchema: Field required" in reasons["'bare'"]
    assert "inputSchema.type" in reasons["'text'"]
    assert "properties" in reasons["'listed'"] and "not valid" in reasons["None"]


async def test_images_and_pdfs_are_attached_if_a_provider_could_take_them(depot):
    pdf = {"uri": "file:///docs/b.pdf", "mimeType": "application/pdf", "blob": "AAAA"}
    content = [
        {"type": "image", "mimeType": "image/PNG", "data": "AAAAAA=="},
        {"type": "resource", "resource": pdf},
        {"type": "image", "mimeType": "image/svg+xml", "data": "AAAA"},
        {"type": "image", "mimeType": "image/png", "data": ""},
        {"type": "image", "mimeType": "image/png", "data": "AAAAA"},
        {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"},
    ]
    async with MCPTools(depot.command) as tools:
        mixed, failed = await told(
            tools, ("give", {"content": content}), ("give", {"content": content, "isError": True})
        )
    assert mixed.attachments == (
        Image(bytes(4), "image/png", optional=True),
        Document(bytes(3), "application/pdf", "b.pdf", optional=True),
    )
    assert mixed.text.startswith("[image image/png]\n[file:///docs/b.pdf]\n[document b.pdf]\n")
    assert mixed.text.count("not shown") == 4
    assert (failed.attachments, failed.text.count("not shown")) == ((), 6)


async def test_a_model_that_takes_no_images_gets_a_line_in_place_of_one(depot):
    image = {"type": "image", "mimeType": "image/png", "data": "AAAAAA=="}
    refusal = FakeOllama().error(500, "this model is missing data required for image input")
    with FakeOllama(Say(calls=(("give", {"content": [image]}),)), refusal, "ok") as server:
        async with MCPTools(depot.command) as tools:
            assert await run(ReAct(OLLAMA.model(server), tools=[*tools]), "Look") == "ok"
    line = "[image/png, 4 bytes: not shown, as it is not text]"
    assert server.requests[-1]["messages"][-1]["content"] == line


@pytest.mark.parametrize("for_all", [True, False])
async def test_when_keeps_a_call_from_the_server(depot, for_all):
    def is_admin(role: Context[str]):
        return role == "admin"

    wanted = ("pay", {"amount": 1}), ("stock", {})
    async with MCPTools(depot.command, when=is_admin if for_all else {"pay": is_admin}) as tools:
        await told(tools, *wanted, context="guest")
        await told(tools, *wanted, context="admin")
    assert depot.calls == ([*wanted] if for_all else [("stock", {}), *wanted])


async def test_servers_progress_is_streamed_for_its_own_call(depot):
    async with MCPTools([*depot.command, "progress"]) as tools, Runtime() as runtime:
        model = ScriptedModel(calls(("stock", {}), ("pay", {"amount": 1})), "Done.")
        ref = await runtime.spawn(ReAct(model, tools=[*tools]), "Go")
        updates = [each async for each in ref.stream() if isinstance(each, ToolProgress)]
        for call in (await ref.result()).chain[1].calls:
            assert [each.value for each in updates if each.call_id == call.id] == [
                {"progress": 1, "total": None, "message": None},
                {"progress": 2, "total": 2, "message": "Counted"},
            ]


async def test_arguments_are_checked_unless_only_the_server_can_read_its_schema(depot):
    async with MCPTools(depot.command) as tools:
        wrong, _ = await told(tools, ("pay", {"amount": "lots"}), ("odd", {"a": "é"}))
    assert "pay did not run. amount: 'lots' is not of type 'integer'" in wrong.text
    assert depot.calls == [("odd", {"a": "é"})]


async def test_server_that_dies_in_a_call_is_reported_and_started_again(depot, caplog):
    async with MCPTools(depot.command) as tools:
        unsafe, safe, after = await told(
            tools, ("die", {}), ("peek_and_die", {}), ("pay", {"amount": 1})
        )
    assert unsafe.error and UNKNOWN in unsafe.text
    assert safe.error and "safe to repeat" in safe.text
    assert after.text == 'pay {"amount": 1}'
    assert (len(depot.calls), len(depot.pids), depot.alive) == (3, 3, [])
    warning = next(each for each in caplog.records if each.levelno == logging.WARNING)
    assert "did not answer a call of die" in warning.message and warning.state == "waiting"


async def test_server_that_died_between_calls_costs_no_call(depot):
    async with MCPTools(depot.command) as tools:
        pay = next(iter(tools))
        os.kill(depot.pids[0], signal.SIGKILL)
        await until(lambda: not tools._connection._sessions)
        await asyncio.gather(*(pay.run(f'{{"amount": {n}}}') for n in range(5)))
    assert (len(depot.calls), len(depot.pids)) == (5, 2)


async def test_call_that_was_never_sent_is_a_plain_error_and_the_next_tries_again(depot):
    async with MCPTools(depot.command) as tools:
        (depot.folder / "broken").touch()
        _, down = await told(tools, ("die", {}), ("pay", {"amount": 1}))
        (depot.folder / "broken").unlink()
        (up,) = await told(tools, ("pay", {"amount": 2}))
    assert "cannot reach the MCP server" in down.text and UNKNOWN not in down.text
    assert not up.error and depot.calls[1:] == [("pay", {"amount": 2})]


async def test_own_word_on_what_is_safe_outranks_the_servers(depot):
    async with MCPTools(depot.command, idempotent=["give"]) as tools:
        assert [each.name for each in tools if each.idempotent] == ["give"]


@pytest.mark.parametrize("quirk", [[], ["stubborn"]], ids=["willing", "stubborn"])
async def test_p25_cancelled_task_group_leaves_no_server_process(depot, quirk, monkeypatch):
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.2)
    monkeypatch.setattr("mcp.client.stdio.FORCE_KILL_TIMEOUT", 0.2)

    async def owner():
        async with MCPTools([*depot.command, *quirk]) as tools:
            await told(tools, ("hang", {}))

    async def enclosing():
        async with asyncio.TaskGroup() as group:
            owners.append(group.create_task(owner()))

    owners, task = [], asyncio.create_task(enclosing())
    await until(lambda: depot.calls)
    assert depot.alive
    task.cancel()
    while not task.done():  # again and again, as anyio's scopes do
        await asyncio.sleep(0.005)
        owners[0].cancel()
    assert task.cancelled() and depot.alive == []
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_cancelling_while_it_connects_leaves_no_server_process(depot):
    task = asyncio.create_task(MCPTools([*depot.command, "mute"]).__aenter__())
    await until(lambda: depot.pids)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and depot.alive == []


def test_agent_made_on_import_serves_many_loops_and_its_server_ends_with_python(depot):
    # asyncio's warning of a slow callback counts the time that other processes take. What does
    # stall the connection's loop is an import, so the script reports each of those in its place.
    script = f"""
import asyncio, logging, sys, threading
logging.getLogger("asyncio").addFilter(lambda record: not record.msg.startswith("Executing %s"))
def report_import(event, args):
    if event == "import" and threading.current_thread().name == "clickpen-mcp":
        if asyncio._get_running_loop():
            print("the loop has imported", args[0], file=sys.stderr)
sys.addaudithook(report_import)
from clickpen import ReAct, run_sync
from clickpen.mcp import MCPTools
from clickpen.testing import ScriptedModel, calls
lines = [calls(("pay", {{"amount": 1}})), lambda chain: chain[-1].text] * 2
agent = ReAct(ScriptedModel(*lines), tools=[*MCPTools({[*depot.command, "stubborn"]})])
print(run_sync(agent, "Go"), run_sync(agent, "Go"))
import mcp.client.stdio
mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT = mcp.client.stdio.FORCE_KILL_TIMEOUT = 0.1
"""
    done = subprocess.run([sys.executable, "-Xdev", "-c", script], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ('pay {"amount": 1} pay {"amount": 1}\n', "")
    assert (len(depot.pids), depot.alive) == (1, [])


def test_closed_tools_start_no_server(depot):
    with MCPTools(depot.command) as tools:
        model = ScriptedModel(calls(("give", {})), lambda chain: chain[-1].text)
        agent = ReAct(model, tools=[*tools])
    assert "has been closed" in run_sync(agent, "Go") and len(depot.pids) == 1


async def test_approval_by_rule_survives_a_restart_and_an_edit(depot):
    def agent(tools, *lines):
        return ReAct(ScriptedModel(*lines), tools=[*tools])

    store, rules = depot.folder / "runs.db", {"pay": lambda amount, memo: amount > 100 and not memo}
    async with MCPTools(depot.command, approval=rules) as tools, Runtime(store=store) as runtime:
        first = agent(tools, calls(("pay", {"amount": 5})), calls(("pay", {"amount": 500})))
        ref = await runtime.spawn(first, "Go", id="a")
        while not (waiting := await ref.approvals()):
            await asyncio.sleep(0.01)
    assert (waiting[0].arguments, waiting[0].why) == ({"amount": 500, "unit": "EUR"}, "")
    async with MCPTools(depot.command, approval=rules) as tools:
        edit = Decision(True, arguments={"amount": 200})
        said = await run(agent(tools, "Paid."), "Go", store=store, id="a", approve=lambda _: edit)
    assert (said, depot.calls) == ("Paid.", [("pay", {"amount": 5}), ("pay", {"amount": 200})])


async def test_command_gets_its_variables_and_folder_and_no_others(depot, monkeypatch):
    monkeypatch.setenv("UNRELATED", "a key")
    line = shlex.join(depot.command)
    async with MCPTools(line, env={"TOKEN": "abc"}, cwd=depot.folder) as tools:
        (seen,) = await told(tools, ("stock", {}))
    assert seen.text == f"abc None {depot.folder.name}"


@pytest.mark.parametrize(
    ("quirk", "options", "error", "message"),
    [
        (["broken"], {}, ConnectionError, r"depot.py: .* It wrote: the token \*\*\* has expired"),
        (["mute"], {"timeout": 0.2}, ConnectionError, "no answer in 0.2 s"),
        ([], {"approval": ["pya"]}, ValueError, "approval names 'pya'.* Its tools are: pay, "),
        ([], {"approval": {"pay": lambda sum: 1}}, TypeError, "takes 'sum'.*amount, memo, unit"),
        ([], {"approval": "pay"}, TypeError, "takes the names of tools"),
        ([], {"when": {"pya": bool}}, ValueError, "when names 'pya'"),
        ([], {"when": ["pay"]}, TypeError, "when is a function"),
        ([], {"headers": {"a": "b"}}, ValueError, "headers are for a URL"),
        ([], {"headers": lambda: {}}, TypeError, "use per_user="),
        ([], {"per_user": lambda: {}}, ValueError, "per_user is for a URL"),
        ([], {"auth": "very-secret"}, TypeError, "auth is an object from mcp.client.oauth"),
        ([], {"elicitation": 0}, ValueError, "a deadline in seconds above 0"),
    ],
)
def test_what_cannot_work_says_why_and_leaves_no_process(depot, quirk, options, error, message):
    with pytest.raises(error, match=message):
        list(MCPTools([*depot.command, *quirk], env={"TOKEN": "very-secret"}, **options))
    assert depot.alive == []


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ("", "is empty"),
        ("server 'secret", "No closing quotation"),
        ("KEY=secret server", "no shell runs"),
        ("no-such-program --key secret", "no-such-program: FileNotFoundError"),
        ("ws://secret", "written like http://"),
    ],
)
def test_bad_address_is_named_without_its_keys(server, message):
    with pytest.raises((ValueError, ConnectionError), match=message) as caught:
        list(MCPTools(server))
    assert "secret" not in str(caught.value)
