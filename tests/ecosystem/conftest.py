import asyncio
import json
import os
import sys
from functools import partial
from pathlib import Path

import pytest

from clickpen import ReAct, run
from clickpen.llm import ToolResult
from clickpen.testing import ScriptedModel, calls


class Depot:
    """How to start depot.py, and what its processes have done."""

    def __init__(self, folder):
        self.folder = folder
        self.command = [
            sys.executable,
            "-S",
            str(Path(__file__).with_name("depot.py")),
            str(folder),
        ]

    def _lines(self, name):
        file = self.folder / name
        return list(map(json.loads, file.read_text("utf-8").splitlines())) if file.exists() else []

    @property
    def pids(self):
        return self._lines("pids")

    @property
    def calls(self):
        return [(name, arguments) for name, arguments, _ in self._lines("calls")]

    @property
    def alive(self):
        def exists(pid):
            try:
                os.kill(pid, 0)
            except ProcessLookupError:
                return False
            return True

        return list(filter(exists, self.pids))


@pytest.fixture
def depot(tmp_path):
    if sys.platform == "win32":
        pytest.skip("needs POSIX signals")
    return Depot(tmp_path)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


async def told(tools, *wanted, **options):
    """What a model is told of these calls, which it makes one after another."""
    model = ScriptedModel(*(calls(each) for each in wanted), "Done.")
    outcome = await run(ReAct(model, tools=tools), "Go", full=True, **options)
    return [message for message in outcome.chain if isinstance(message, ToolResult)]


@pytest.fixture(params=["2026", "2025"])
def protocol(request, monkeypatch):
    """The SDK's servers speak both, so the client is held to the older one."""
    if request.param == "2025":
        speak_2025(monkeypatch)
    return request.param


def speak_2025(monkeypatch):
    from mcp import Client

    monkeypatch.setattr("clickpen.mcp.session.Client", partial(Client, mode="legacy"))


@pytest.fixture
def http_office(monkeypatch):
    from tests.ecosystem.office import listening, office

    # An MCPServer would add a handler to the root logger.
    monkeypatch.setattr("mcp.server.mcpserver.server.configure_logging", lambda level: None)
    with listening(lambda origin: office()) as server:
        yield server


OFFICE = [sys.executable, str(Path(__file__).with_name("office.py"))]
