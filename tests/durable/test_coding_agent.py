"""examples/coding_agent.py, through 200 turns and workers that are killed."""

import asyncio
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
from tests.durable.coding_worker import TASK, TURNS, agent, open_runtime

pytestmark = [pytest.mark.real_time, pytest.mark.in_memory]


@contextmanager
def worker(store, folder):
    command = [sys.executable, "-m", "tests.durable.coding_worker", store, folder]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2]) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.timeout(300)
@pytest.mark.parametrize("backend", ["sqlite", "postgres", "temporal"])
async def test_a_task_of_200_turns_survives_kills(backend, request, tmp_path):
    store, id = str(tmp_path / "runs.db"), uuid.uuid4().hex
    if backend == "postgres":
        store = request.getfixturevalue("postgres").new_store()
    if backend == "temporal":
        store = f"temporal://{request.getfixturevalue('cluster').address}/{id}"
    (folder := tmp_path / "work").mkdir()
    (commands := folder / "commands").touch()

    async def approve_until(process, condition):
        while not condition():
            assert process.poll() is None
            for waiting in {a.id for a in await ref.approvals()} - approved:
                approved.add(waiting)
                await ref.approve(waiting)
            await asyncio.sleep(0.05)

    async with open_runtime(store, work=False) as client:
        ref, approved = await client.spawn(agent, TASK, id=id), set()
        result = asyncio.ensure_future(ref.result())
        for kill_when in (
            lambda: "30" in commands.read_text(),  # This is in the middle of a command.
            (folder / "120.txt").exists,
            result.done,
        ):
            with worker(store, folder) as process:
                await approve_until(process, lambda when=kill_when: when() or result.done())
        outcome = await result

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
