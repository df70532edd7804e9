"""Serves flows as the tools of an MCP server. Each call is one run, which ends with the call."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import AsyncIterator
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.session import ServerSession

from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Crashed, Failure, Raised, format_error
from clickpen.core.machine import AnyMachine, HasOutput
from clickpen.core.questions import Question
from clickpen.core.table import Table
from clickpen.core.updates import Emitted, Progress, ToolProgress, Update
from clickpen.flows.conversation import Conversation
from clickpen.flows.flow_tool import FlowTool
from clickpen.functions import InvalidArguments
from clickpen.llm.errors import ModelError
from clickpen.llm.messages import ToolCall, ToolResult
from clickpen.llm.output import represent
from clickpen.llm.tools import toolbox
from clickpen.mcp.transports import log
from clickpen.runtime.clients import NO_CLIENTS, Clients, Provide, check_provide, open_clients
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Approver, Runtime, result_with_approver
from clickpen.runtime.stream import Stream

# The prefix keeps a worker with a machine of the same name from claiming these runs.
MACHINE_PREFIX = "mcp:"

PROGRESS_GAP = 0.25  # the fewest seconds between two notifications
PROGRESS_HEARTBEAT = 10  # the most, since a client may give up on a call that is silent


def mcp_server(
    *flows: FlowTool | AnyMachine,
    name: str = "clickpen",
    context: Any = None,
    approve: Approver | None = None,
    store: str | os.PathLike[str] | None = None,
    provide: Provide | None = None,
) -> Server[Any]:
    """Return the SDK's `Server`, with a tool for each flow. Use `FlowTool` to name or describe one.

    Args:
        name: The name that the server reports to clients.
        context: The context of every run. No client can see or set it.
        approve: Decides each approval. Without it, an approval is an error, unless there is a
            store: then the call waits for another process to decide.
        store: The store that keeps each run, for its history and its approvals.
        provide: The clients for `Live[...]` parameters, as for a `Runtime`. A function is called
            when the server starts, and not for each call.
    """
    check_provide(provide)
    tools = [flow if isinstance(flow, FlowTool) else FlowTool(flow) for flow in flows]
    if not tools:
        raise TypeError("mcp_server needs a flow to serve")
    toolbox(tools)  # This raises if two tools share a name.
    for tool in tools:
        _check_servable(tool, context)
    by_name = {tool.name: tool for tool in tools}

    def check_clients(clients: Clients) -> None:
        for tool in tools:
            clients.check_start(tool.flow, context)

    @contextlib.asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[Clients]:
        async with open_clients(provide) as clients:
            check_clients(clients)
            yield clients

    async def list_tools(_: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(map(_tool_definition, tools)))

    async def call_tool(
        request: ServerRequestContext[Clients], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if (tool := by_name.get(params.name)) is None:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool called {params.name!r}")
        # The run gets its own task, or the SDK would cancel every await of the run's cleanup.
        arguments = represent(params.arguments or {})
        task = asyncio.create_task(run_flow(tool, arguments, request))
        try:
            return await asyncio.shield(task)
        finally:
            if task.cancel():
                with anyio.CancelScope(shield=True):
                    await asyncio.wait([task])

    async def run_flow(
        tool: FlowTool, arguments: str, request: ServerRequestContext[Clients]
    ) -> types.CallToolResult:
        id, clients = os.urandom(16).hex(), request.lifespan_context
        try:
            input = tool.input(arguments)
            async with Runtime(store=store, provide=clients.provided) as runtime:
                if store is not None:
                    runtime._durable.catalog.set_name(tool.flow, MACHINE_PREFIX + tool.name)
                ref = await runtime.spawn(tool.flow, input, id=id, context=context)
                async with _sending_progress(ref.stream(), request.session):
                    result = await wait_for_result(ref)
            text = represent(result.output if isinstance(result, HasOutput) else result)
        except Exception as error:
            return _text_result(_error_for_client(error, id), is_error=True)
        return _text_result(text, is_error=False)

    async def wait_for_result(ref: Ref[Any]) -> Any:
        try:
            approver = approve or (_no_approver if store is None else None)
            return await result_with_approver(ref, approver, _no_answerer, store is not None)
        except BaseException:
            await ref.stop()  # A stored run would otherwise go on with no caller for its result.
            raise

    if provide is None:
        check_clients(NO_CLIENTS)
    return Server(name, lifespan=lifespan, on_list_tools=list_tools, on_call_tool=call_tool)


@contextlib.asynccontextmanager
async def _sending_progress(updates: Stream, session: ServerSession) -> AsyncIterator[None]:
    """Tell the client what the run is doing. The SDK sends nothing unless the client asked."""
    changed, activity = asyncio.Event(), None

    async def follow() -> None:
        nonlocal activity
        async for update in updates:
            activity = _activity(update, activity)
            changed.set()

    async def send() -> None:
        for count in itertools.count(1):
            with anyio.move_on_after(PROGRESS_HEARTBEAT):
                await changed.wait()
            changed.clear()
            await session.report_progress(count, None, activity)
            await asyncio.sleep(PROGRESS_GAP)

    tasks = [asyncio.create_task(follow()), asyncio.create_task(send())]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        # The call reports the run's error, and a lost notification is no reason to fail it.
        await asyncio.gather(*tasks, return_exceptions=True)


def _activity(update: Update, before: str | None) -> str | None:
    """Describe what a run is doing. Arguments, results and drafts are not for the client."""
    match update:
        case Emitted(ToolCall(name=name)):
            return _sendable(f"Calling {name:.64}")
        case ToolProgress(str(text)):
            return _sendable(text[:500])
        case Approval(name=name):
            return _sendable(f"Waiting for approval of {name}")
        case Emitted(ToolResult()) | Decision() | Progress():
            return None
    return before


def _check_servable(tool: FlowTool, context: Any) -> None:
    if isinstance(tool.flow, Conversation | Table):
        advice = ": serve the flow inside it" if isinstance(tool.flow, Conversation) else ""
        raise TypeError(f"a {type(tool.flow).__name__} never ends, so it is no tool{advice}")
    if tool.approval:
        raise TypeError(
            f"whether to call {tool.name} is up to the client: put approval on the tools inside it"
        )
    blueprint(tool.flow).check_context(context)


def _tool_definition(tool: FlowTool) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.parameters,
        annotations=types.ToolAnnotations(idempotent_hint=tool.idempotent),
    )


async def _no_approver(approval: Approval) -> bool:
    raise Failure(
        f"{approval.name} needs approval, and this server has nobody to ask: "
        "serve it with a store, or with approve=..."
    )


async def _no_answerer(question: Question) -> None:
    raise Failure(
        "the flow asked a question, which cannot be answered over MCP. Call it again with the "
        f"answer in its input. The question is: {question.text:.2000}"
    )


def _error_for_client(error: Exception, id: str) -> str:
    """Return a flow's deliberate failure as text. Only log a crash, which may quote anything."""
    if isinstance(error, InvalidArguments):
        return str(error)
    if isinstance(error, Failure | ModelError) and not isinstance(error, Crashed | Raised):
        return format_error(error)
    log.error("the run %r failed", id, exc_info=error, extra={"run": id})
    return f"The run {id} failed. The server's log says why."


def _text_result(text: str, *, is_error: bool) -> types.CallToolResult:
    content = types.TextContent(text=_sendable(text))
    return types.CallToolResult(content=[content], is_error=is_error)


def _sendable(text: str) -> str:
    return text.encode(errors="replace").decode()  # A lone surrogate cannot be sent as UTF-8.
