"""A coding agent for long tasks: a subagent, a todo list, screenshots, summaries and a dollar cap.

clickpen run examples/coding_agent.py:agent "Make the tests pass" --store runs.db --id fix

It works in the current folder, or where WORKSPACE says. The same command carries on after a crash.
Commands run on your machine with your rights, so a person approves each one.
"""

import asyncio
import os
import subprocess
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from clickpen import Budget, Live, Memory, Model, ReAct, ToolReturn, report_progress, tool
from clickpen.flows import FlowTool
from clickpen.llm import Image, ToolResult


class Workspace:
    """The folder that the agent may read and write."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()

    def file(self, path: str) -> Path:
        file = (self.folder / path).resolve()
        if not file.is_relative_to(self.folder):
            raise PermissionError(f"{path} is outside the workspace")
        return file

    def render(self, path: str) -> bytes:
        """Return a PNG of an HTML file, as Chromium draws it."""
        with tempfile.TemporaryDirectory() as scratch:
            png, page = Path(scratch, "page.png"), self.file(path).resolve(strict=True).as_uri()
            options = "--headless", f"--user-data-dir={scratch}", f"--screenshot={png}"
            subprocess.run(
                ["chromium", *options, page], check=True, capture_output=True, timeout=50
            )
            return png.read_bytes()


def provide() -> dict[type, Workspace]:
    return {Workspace: Workspace(os.environ.get("WORKSPACE", "."))}


@dataclass(frozen=True)
class Todo:
    items: tuple[str, ...] = ()


@tool(idempotent=True)
def set_todo(items: list[str], todo: Memory[Todo]) -> ToolReturn:
    """Replace your todo list. It is shown with your instructions, however long the task takes."""
    return ToolReturn(f"{len(items)} to do", memory=replace(todo, items=tuple(items)))


@tool(idempotent=True)
def list_files(pattern: str, workspace: Live[Workspace]) -> list[str]:
    """List the files that match a pattern, such as src/**/*.py."""
    files = (workspace.file(str(file)) for file in workspace.folder.glob(pattern))
    return sorted(str(file.relative_to(workspace.folder)) for file in files)


@tool(idempotent=True)
def read_file(path: str, workspace: Live[Workspace]) -> str:
    """Read a text file."""
    return workspace.file(path).read_text("utf-8")


@tool(idempotent=True, alone=True)  # A later call of the same reply sees what it wrote.
def write_file(path: str, text: str, workspace: Live[Workspace]) -> str:
    """Create or replace a text file."""
    (file := workspace.file(path)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")
    return f"Wrote {path}."


@tool(approval=True, alone=True, timeout=600)
async def run_command(command: list[str], workspace: Live[Workspace]) -> str:
    """Run a program with its arguments, such as ["pytest", "-q"], and return what it prints."""
    process = await asyncio.create_subprocess_exec(
        *command, cwd=workspace.folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert process.stdout
    lines = []
    try:
        async for line in process.stdout:
            lines.append(line.decode(errors="replace"))
            report_progress(lines[-1])
        return f"Exit status {await process.wait()}\n{''.join(lines)}"
    finally:
        if process.returncode is None:  # The call timed out, or the run was stopped.
            process.kill()


@tool(idempotent=True)
def screenshot(path: str, workspace: Live[Workspace]) -> Image:
    """Look at an HTML file as a browser shows it."""
    return Image(workspace.render(path), "image/png")


def hide_keys(result: ToolResult) -> ToolResult:
    """Keep this process's keys from the model, if a file, a command or an error shows one."""
    text = result.text
    for name, value in os.environ.items():
        if name.endswith(("_KEY", "_TOKEN", "_PASSWORD")) and len(value) >= 8:
            text = text.replace(value, f"[{name}]")
    return replace(result, text=text)


def instructions(todo: Memory[Todo]) -> str:
    items = "".join(f"\n- {item}" for item in todo.items) or " empty."
    return f"You are a careful programmer. Plan with set_todo.\nYour todo list is:{items}"


def coding_agent(model: Model | None = None, summarize_at: int = 100_000) -> Budget:
    reader = ReAct(
        model,
        system="Answer the question from the code. Name the files that you read.",
        tools=[list_files, read_file],
        after_tool=[hide_keys],
        summarize_at=summarize_at,
    )
    research = FlowTool(reader, "research", "Have a colleague read the code and answer a question.")
    coder = ReAct(
        model,
        system=instructions,
        tools=[set_todo, list_files, read_file, write_file, run_command, screenshot, research],
        after_tool=[hide_keys],
        summarize_at=summarize_at,
    )
    return Budget(coder, dollars=5, requests=500)  # A local model is free, so count requests too.


agent = coding_agent()
