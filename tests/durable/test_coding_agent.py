"""examples/coding_agent.py, through 200 turns and workers that are killed."""

import os
import shutil
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest

from clickpen import run
from clickpen.llm import ToolResult
from clickpen.testing import ScriptedModel, calls
from examples.coding_agent import ReAct, Todo, Workspace, hide_keys, read_file, screenshot
from tests.durable.coding_worker import TURNS, main
from tests.durable.machines import until

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


@contextmanager
def worker(store, folder, id):
    command = [sys.executable, "-m", "tests.durable.coding_worker", store, folder, id]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("backend", ["sqlite", "postgres", "temporal"])
async def test_a_task_of_200_turns_survives_kills(backend, request, tmp_path):
    store, id = str(tmp_path / "runs.db"), uuid.uuid4().hex
    if backend == "postgres":
        store = request.getfixturevalue("postgres").new_store()
    if backend == "temporal":
        store = f"temporal://{request.getfixturevalue('cluster').address}/{id}"
    (folder := tmp_path / "work").mkdir()
    (commands := folder / "commands").touch()

    # The first kill comes in the middle of a command, which is not safe to repeat.
    for kill_when in (lambda: "30" in commands.read_text()), (folder / "120.txt").exists:
        with worker(store, folder, id) as process:
            await until(lambda when=kill_when: when() or process.poll() is not None, within=200)
            assert process.poll() is None
    outcome = await main(store, folder, id)

    assert outcome.output == "All are written."
    assert len(list(folder.glob("*.txt"))) == TURNS
    assert commands.read_text().split() == ["30", "80", "130", "180"]
    assert outcome.chain.memory_of(Todo) == Todo(("write file 200",))
    assert len(outcome.chain) < 100
    in_doubt = [m.call_id for m in outcome.chain if getattr(m, "status", "") == "unknown"]
    assert "c30_run_command" in in_doubt
    assert outcome.usage.requests > TURNS + 8
    assert outcome.usage.dollars == pytest.approx(outcome.usage.requests * 0.015)


async def test_a_file_outside_the_workspace_and_a_key_stay_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sk-0123456789")
    (tmp_path / ".env").write_text("SHOP_KEY=sk-0123456789")
    reads = calls(("read_file", {"path": ".env"}), ("read_file", {"path": "../other"}))
    reader = ReAct(ScriptedModel(reads, "ok"), tools=[read_file], after_tool=[hide_keys])
    outcome = await run(reader, "Go", provide={Workspace: Workspace(tmp_path)}, full=True)
    assert [m.text for m in outcome.chain if isinstance(m, ToolResult)] == [
        "SHOP_KEY=[SHOP_KEY]",
        "PermissionError: ../other is outside the workspace",
    ]


async def test_the_screenshot_comes_from_a_real_browser(tmp_path, monkeypatch):
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    # Chromium's sandbox does not start as root or in most containers.
    (tmp_path / "chromium").write_text(f'#!/bin/sh\nexec {chromium} --no-sandbox "$@"')
    (tmp_path / "chromium").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    (tmp_path / "index.html").write_text("<h1>Hello</h1>")
    model = ScriptedModel(calls(("screenshot", {"path": "index.html"})), "ok")
    await run(ReAct(model, tools=[screenshot]), "Go", provide={Workspace: Workspace(tmp_path)})
    (image,) = model.chains[1][-1].attachments
    assert image.data.startswith(b"\x89PNG")
