"""`--mcp` and `clickpen mcp`. Only those who use them import this, and with it the SDK."""

import asyncio
import contextlib
import signal
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from clickpen.cli.jobs import context_for
from clickpen.cli.loading import load_served
from clickpen.cli.report import Report, WrongUsage, say, wrong_usage
from clickpen.cli.stores import visit
from clickpen.flows.flow_tool import FlowTool
from clickpen.llm.tools import Tool
from clickpen.mcp import MCPTools, mcp_server


def tools_of(server: str) -> list[Tool]:
    """The server stays up until the command exits."""
    with wrong_usage(ConnectionError, ValueError):
        return list(MCPTools(server))


def serve(
    targets: list[str], description: str | None, context: str | None, store: str | None
) -> Report:
    from mcp import stdio_server

    if description is not None and len(targets) > 1:
        raise WrongUsage("--description is for one flow: make each of several a FlowTool")
    files: dict[Path, ModuleType] = {}
    with wrong_usage(TypeError, ValueError):
        tools = [_tool(target, load_served(target, files), description) for target in targets]
        value = context_for([tool.flow for tool in tools], context)
        server = mcp_server(*tools, context=value, store=store)
    if store is not None:  # so that a bad one is reported now, and not at each call
        visit(store, lambda opened: opened.runs(limit=1), create=True)

    async def main() -> None:
        async with contextlib.AsyncExitStack() as stack:
            with contextlib.redirect_stdout(sys.__stdout__):  # which the protocol alone may have
                read, write = await stack.enter_async_context(stdio_server())
            await server.run(read, write, server.create_initialization_options())

    say(f"serving {', '.join(tool.name for tool in tools)} on standard input and output")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the SDK's wait for input cannot be cancelled
    asyncio.run(main())
    return Report()


def _tool(target: str, found: Any, description: str | None) -> FlowTool:
    if isinstance(found, FlowTool):
        found.description = description or found.description
        return found
    if description is None and type(found).__module__.startswith("clickpen."):
        raise WrongUsage(f"say what {target} is for, with --description or as a FlowTool")
    name = target.rpartition(":")[2]
    return FlowTool(found, None if name == type(found).__name__ else name, description)
