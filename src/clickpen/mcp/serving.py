"""Flows as the tools of an MCP server. Each call is a run, which lasts as long as the call."""

from __future__ import annotations

import asyncio
import os
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import Server

from clickpen.core.approvals import Approval
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Crashed, Failure, Raised, explain
from clickpen.core.machine import AnyMachine, HasOutput
from clickpen.core.table import Table
from clickpen.flows.conversation import Conversation
from clickpen.flows.flow_tool import FlowTool
from clickpen.functions import InvalidArguments
from clickpen.llm.errors import ModelError
from clickpen.llm.output import represent
from clickpen.llm.tools import toolbox
from clickpen.mcp.address import log
from clickpen.runtime.approver import Approver, attended
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Runtime

STORED = "mcp:"  # before a tool's name, so that no worker takes its runs for those of its own


def mcp_server(
    *flows: FlowTool | AnyMachine,
    name: str = "clickpen",
    context: Any = None,
    approve: Approver | None = None,
    store: str | os.PathLike[str] | None = None,
) -> Server[Any]:
    """The SDK's own `Server`, with a tool for each flow. `FlowTool` names and describes one.

    Args:
        name: What the server calls itself.
        context: That of every run. No client can see or set it.
        approve: Decides whatever needs a person's approval. Without it, that is an error, or with
            a store a wait for another process to decide.
        store: Keeps each run, for its history and its approvals.
    """
    given = [flow if isinstance(flow, FlowTool) else FlowTool(flow) for flow in flows]
    if not given:
        raise TypeError("mcp_server needs a flow to serve")
    toolbox(given)  # refuses two of one name
    for tool in given:
        _check(tool, context)
    tools = {tool.name: tool for tool in given}

    async def list_tools(_: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(map(_listed, given)))

    async def call_tool(_: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        if (tool := tools.get(params.name)) is None:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool called {params.name!r}")
        # A task of its own, since the SDK would cancel each wait of a run that is being stopped.
        task = asyncio.create_task(answer(tool, represent(params.arguments or {})))
        try:
            return await asyncio.shield(task)
        finally:
            if task.cancel():
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([task])

    async def answer(tool: FlowTool, arguments: str) -> types.CallToolResult:
        id = os.urandom(16).hex()
        try:
            input = tool.input(arguments)
            async with Runtime(store=store) as runtime:
                if store is not None:
                    runtime._durable.roster.call(tool.flow, STORED + tool.name)
                result = await finish(await runtime.spawn(tool.flow, input, id=id, context=context))
            text = represent(result.output if isinstance(result, HasOutput) else result)
        except Exception as error:
            return _result(_told(error, id), is_error=True)
        return _result(text, is_error=False)

    async def finish(ref: Ref[Any]) -> Any:
        try:
            if store is not None and approve is None:
                return await ref.result()
            return await attended(ref, approve or _nobody)
        except BaseException:
            await ref.stop()  # a stored run would be left to wait, with nobody to get its result
            raise

    return Server(name, on_list_tools=list_tools, on_call_tool=call_tool)


def _check(tool: FlowTool, context: Any) -> None:
    if isinstance(tool.flow, Conversation | Table):
        advice = ": serve the flow inside it" * isinstance(tool.flow, Conversation)
        raise TypeError(f"a {type(tool.flow).__name__} never ends, so it is no tool{advice}")
    if tool.approval:
        raise TypeError(
            f"whether to call {tool.name} is up to the client: put approval on the tools inside it"
        )
    blueprint(tool.flow).check_context(context)


def _listed(tool: FlowTool) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.parameters,
        annotations=types.ToolAnnotations(idempotent_hint=tool.idempotent),
    )


async def _nobody(approval: Approval) -> bool:
    raise Failure(
        f"{approval.name} needs approval, and this server has nobody to ask: "
        "serve it with a store, or with approve=..."
    )


def _told(error: Exception, id: str) -> str:
    """A failure is a flow's own word. A crash can quote anything, and is only for the log."""
    if isinstance(error, InvalidArguments):
        return str(error)
    if isinstance(error, Failure | ModelError) and not isinstance(error, Crashed | Raised):
        return explain(error)
    log.error("the run %r failed", id, exc_info=error, extra={"run": id})
    return f"The run {id} failed. The server's log says why."


def _result(text: str, *, is_error: bool) -> types.CallToolResult:
    content = types.TextContent(text=text.encode(errors="replace").decode())  # a lone surrogate
    return types.CallToolResult(content=[content], is_error=is_error)
