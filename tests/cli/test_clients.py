"""The name `provide` in a file that the command loads."""

import asyncio
import sys
from pathlib import Path

import pytest

from clickpen.cli.loading import load_machines, load_provide
from clickpen.cli.output import WrongUsage
from clickpen.runtime.clients import open_clients
from clickpen.testing import ScriptedModel
from tests.pools import Pool, line

FILE = """
from contextlib import asynccontextmanager
from clickpen import Answer, tool
from clickpen.testing import ScriptedModel
from tests import pools
from tests.pools import Pool

query = tool(pools.query)
desk, careful = pools.agent(), pools.agent(tool(pools.query, approval=True))
plain = Answer(ScriptedModel("Hello."))
"""
OPENED = """
@asynccontextmanager
async def provide():
    print("open")
    yield {Pool: Pool("opened")}
    print("close")
"""


@pytest.fixture
def write(cli):
    def write(text, name="pooled"):
        Path(f"{name}.py").write_text(FILE + text, "utf-8")

    yield write
    for name in [name for name in sys.modules if name.startswith("pooled")]:
        del sys.modules[name]


def test_run_ask_and_chat_use_it(cli, write, monkeypatch):
    monkeypatch.setattr("clickpen.cli.run.load_model", lambda *_, **__: ScriptedModel(line, line))
    write(OPENED)
    for done in (
        cli("run", "pooled.py:desk", "Go"),
        cli("ask", "Go", "--tools", "pooled.py"),
        cli("chat", "pooled.py:desk", input="Go\n"),
    ):
        assert (done.returncode, done.stdout) == (0, "opened: SELECT 1\n")
        assert done.stderr.startswith("open\n") and done.stderr.endswith("close\n")


def test_approve_needs_no_clients(cli, write):
    write("provide = {Pool: Pool('main')}")
    command = "run", "pooled.py:careful", "Go", "--store", "runs.db", "--id", "a"
    assert cli(*command).returncode == 3
    assert cli("approve", "a").returncode == 0
    assert cli(*command).stdout == "main: SELECT 1\n"


@pytest.mark.parametrize("command", ["run", "worker", "serve", "mcp"])
def test_a_file_without_it_is_wrong_usage(cli, write, command):
    write("")
    more = {"run": ["Go"], "mcp": ["--description", "Asks."]}.get(command, [])
    done = cli(command, "pooled.py:desk", *more)
    assert done.returncode == 2 and "write provide = {Pool: ...} at the top level" in done.stderr


@pytest.mark.parametrize("command", [["run", "Go"], ["worker"], ["serve", "--port", "0"]])
@pytest.mark.parametrize(
    ("text", "status", "error"),
    [
        ("provide = {}", 2, "needs Live[Pool], which is not provided: write provide"),
        ("provide = Pool()", 2, "pooled.py: provide is a dict"),
        ("def provide(): raise OSError('refused')", 1, "pooled.py failed: OSError: refused"),
    ],
)
def test_a_wrong_one_is_explained(cli, write, command, text, status, error):
    write(text)
    done = cli(command[0], "pooled.py:desk", *command[1:])
    assert done.returncode == status and error in done.stderr


def test_the_name_is_free_if_no_machine_needs_a_client(cli, write):
    write("provide = 'something else'")
    assert cli("run", "pooled.py:plain", "Go").stdout == "Hello.\n"


def test_the_clients_of_several_files_are_joined_unless_they_clash(write):
    async def provided(second):
        write(second, "pooled_too")
        machines = load_machines(["pooled.py:desk=a", "pooled_too.py:desk=b"], modules := {})
        async with open_clients(load_provide(machines.values(), modules)) as clients:
            return list(clients.provided)

    write(OPENED)
    assert asyncio.run(provided("from pooled import provide")) == [Pool]
    assert asyncio.run(provided("provide = {int: 1}")) == [Pool, int]
    with pytest.raises(WrongUsage, match="both provide Pool"):
        asyncio.run(provided("provide = {Pool: Pool()}"))
