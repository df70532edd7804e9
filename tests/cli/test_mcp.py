import shlex
import sys

import pytest

from clickpen.mcp import MCPTools
from tests.cli.command import one_line
from tests.ecosystem.conftest import depot  # noqa: F401
from tests.fake_openai import FakeOpenAI, calls

PAY = calls(("pay", {"amount": 5}))


@pytest.fixture
def server(depot, monkeypatch):  # noqa: F811
    """The command leaves its servers to the exit of its process, which here is the tests' own."""
    opened, enter = [], MCPTools.__enter__
    monkeypatch.setattr(MCPTools, "__enter__", lambda self: opened.append(self) or enter(self))
    yield depot
    for each in opened:
        each.close()


def asking(model):
    return ["ask", "Pay", "--model", "openai-chat:fake", "--base-url", model.url]


def test_mcp_gives_the_agent_a_servers_tools(cli, server):
    with FakeOpenAI(PAY, "Paid.") as model:
        done = cli(*asking(model), "--mcp", shlex.join(server.command))
    assert (done.returncode, done.stdout) == (0, "Paid.\n")
    assert server.calls == [("pay", {"amount": 5})]


def test_tools_file_can_put_a_servers_tool_under_approval(cli, server, tmp_path):
    (tmp_path / "bank.py").write_text(
        f"from clickpen.mcp import MCPTools\nbank = MCPTools({server.command}, approval=['pay'])"
    )
    with FakeOpenAI(PAY, "Paid.") as model:
        command = [*asking(model), "--tools", "bank.py", "--store", "runs.db", "--id", "a"]
        assert (cli(*command).returncode, server.calls) == (3, [])
        assert cli("approve", "a").returncode == 0
        assert cli(*command).stdout == "Paid.\n"
    assert server.calls == [("pay", {"amount": 5})]


def test_server_that_cannot_be_used_is_wrong_usage(cli, server):
    line = shlex.join(server.command)
    assert "has expired" in one_line(cli("chat", "--mcp", f"{line} broken"), 2)
    assert "two tools are called 'pay'" in one_line(
        cli("ask", "?", "--mcp", line, "--mcp", line), 2
    )
    assert "has its own model, tools" in one_line(cli("chat", "shop.py:x", "--mcp", line), 2)


def test_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.delitem(sys.modules, "clickpen.mcp")
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert 'pip install "clickpen[mcp]"' in one_line(cli("ask", "?", "--mcp", "server"), 2)


def test_built_in_flow_is_served_only_with_a_description(cli, tmp_path):
    (tmp_path / "atlas.py").write_text("from clickpen import Answer\natlas = Answer('local')")
    assert "--description" in one_line(cli("mcp", "atlas.py:atlas"), 2)
