"""An MCP server's tools, adapted for an agent.

An agent's tools are part of its configuration, which steps read and which never changes. The
server's tool list is therefore read once, before the agent is created.
"""

import asyncio
import hashlib
import json
import math
import os
import re
import threading
from base64 import b64decode
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from typing import Any, Self, TypeVar

from mcp import types

from clickpen.core.actions import Duration, seconds
from clickpen.flows.streaming import report_progress
from clickpen.functions import to_text
from clickpen.llm.messages import Document, Image
from clickpen.llm.providers.encoding import IMAGE_TYPES, PDF
from clickpen.llm.text import attachment_label, unshown_label
from clickpen.llm.tools import ApprovalRule, Tool, ToolReturn
from clickpen.mcp.connection import MCPConnection, ToolError, closed_error, make_transport

T = TypeVar("T")

MAX_NAME_LENGTH = 64


class MCPTools:
    """The tools of one MCP server: `ReAct(tools=[*MCPTools("mcp-server-time")])`.

    It connects when it is entered or first iterated over, and raises `ConnectionError` if it
    cannot. The server's process ends with the `with` or `async with` block, or when Python exits.

    Args:
        server: A command, as one string or a list of words, or a streamable HTTP server's URL.
        prefix: Text to put before each tool's name, to tell two servers' tools apart.
        only: The tools to use. This and the next three options take the server's own names.
        approval: The tools that a person must approve: True for all, names, or a rule per name.
        idempotent: The tools that are harmless to run twice. The server's hints are the default.
        when: A function that hides every tool while it is false, as for `@tool`, or one per name.
        env: A command's variables, besides the few that it inherits, such as PATH and HOME.
        cwd: A command's working directory.
        headers: Headers for every request to a URL, such as Authorization.
        timeout: The limit for connecting and for listing the tools. The agent limits each call.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        prefix: str = "",
        only: Collection[str] | None = None,
        approval: bool | Collection[str] | Mapping[str, ApprovalRule] = False,
        idempotent: bool | Collection[str] | None = None,
        when: Callable[..., Any] | Mapping[str, Callable[..., Any]] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration = 60,
    ) -> None:
        self._tool_options: dict[str, Any] = {
            "only": only,
            "approval": approval,
            "idempotent": idempotent,
        }
        for option, value in self._tool_options.items():
            if isinstance(value, str) or not isinstance(value, Collection | bool | None):
                raise TypeError(f'{option} takes the names of tools, as in {option}=["NAME"]')
        if not (when is None or callable(when) or isinstance(when, Mapping)):
            raise TypeError('when is a function, or one for each tool: when={"NAME": function}')
        self._tool_options["when"] = when
        if not 0 < seconds(timeout) < math.inf:
            raise ValueError("timeout is a number of seconds above 0")
        self._transport = make_transport(server, env, cwd, headers)
        self._prefix, self._timeout = prefix, seconds(timeout)
        self._tools: list[Tool] | None = None
        self._lock, self._is_closed = threading.Lock(), False
        self._connection: MCPConnection | None = None

    def __iter__(self) -> Iterator[Tool]:
        if self._tools is None:
            self.__enter__()
        return iter(self._tools or ())

    def __enter__(self) -> Self:
        try:
            self._load_tools(self._list_tools().result())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            self._load_tools(await _wrap_future(self._list_tools()))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        closed = _wrap_future(self._start_closing())
        interrupted: asyncio.CancelledError | None = None
        while not closed.done():  # Cancellation must not orphan the process. The wait is bounded.
            try:
                await asyncio.wait([closed])
            except asyncio.CancelledError as error:
                interrupted = error
        if interrupted:
            raise interrupted

    def close(self) -> None:
        """Close the connection, and wait for the server's process to exit. Later calls fail."""
        self._start_closing().result()

    def __repr__(self) -> str:
        return f"MCPTools({self._transport.label})"

    def _start_closing(self) -> Future[None]:
        with self._lock:
            self._is_closed = True
            if self._connection and self._connection.pid == os.getpid():
                return self._connection.close()
        done = Future[None]()
        done.set_result(None)
        return done

    def _get_connection(self, reopen: bool = False) -> MCPConnection:
        with self._lock:
            if self._is_closed and not reopen:
                raise closed_error(self._transport)
            if self._is_closed or self._connection is None or self._connection.pid != os.getpid():
                self._connection = MCPConnection(self._transport, self._timeout)
                self._is_closed = False
            return self._connection

    def _list_tools(self) -> Future[list[types.Tool]]:
        connection = self._get_connection(reopen=True)
        return connection.submit(connection.list_tools())

    async def _call_tool(self, name: str, arguments: dict[str, Any]) -> str | ToolReturn:
        connection, caller = self._get_connection(), copy_context()

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            # This runs on the connection's thread, where the caller's task is not the current one.
            caller.run(report_progress, {"progress": progress, "total": total, "message": message})

        call = connection.call_tool(name, arguments, on_progress)
        result = await _wrap_future(connection.submit(call))
        returned = _read_result(result)
        text: str = returned.value
        if result.is_error:
            raise ToolError(text or "the server gave no reason")
        return returned if returned.attachments else text

    def _load_tools(self, definitions: list[types.Tool]) -> None:
        known = [definition.name for definition in definitions]
        for option, value in self._tool_options.items():
            # A misspelt name must not leave a tool without its approval.
            for name in value if isinstance(value, Collection) else ():
                if name not in known:
                    raise ValueError(
                        f"{option} names {name!r}, which the MCP server {self._transport.label} "
                        f"does not have. Its tools are: {', '.join(known) or 'none'}"
                    )
        names = _provider_safe_names(known, self._prefix)
        self._tools = [
            self._make_tool(definition, names[definition.name])
            for definition in definitions
            if self._option_for("only", definition.name, True)
            # The server refuses a plain call to such a tool.
            and not (definition.execution and definition.execution.task_support == "required")
        ]

    def _make_tool(self, definition: types.Tool, name: str) -> Tool:
        """The tool validates its arguments, so nobody has to approve a call that cannot run."""

        async def call(arguments: dict[str, Any]) -> str | ToolReturn:
            return await self._call_tool(definition.name, arguments)

        made = Tool.from_schema(
            name,
            definition.description or definition.title or "",
            definition.input_schema,
            call,
            idempotent=self._option_for("idempotent", definition.name, _is_marked_safe(definition)),
            approval=self._option_for("approval", definition.name, False),
            when=self._option_for("when", definition.name, None) or None,
            check_schema=False,
        )
        made._rename_advice = "give one's MCPTools a prefix=..., or leave it out with only=[...]"
        return made

    def _option_for(self, option: str, name: str, default: bool | None) -> Any:
        value = self._tool_options[option]
        if isinstance(value, Mapping):
            return value.get(name, False)
        if isinstance(value, Collection):
            return name in value
        return default if value is None else value


def _wrap_future(future: Future[T]) -> asyncio.Future[T]:
    """Wrap a future of the connection's thread, and hold a test's virtual time until it is done."""
    loop, wrapped = asyncio.get_running_loop(), asyncio.wrap_future(future)
    if expect := getattr(loop, "expect_from_thread", None):
        expect(wrapped)
    return wrapped


def _is_marked_safe(definition: types.Tool) -> bool:
    hints = definition.annotations
    return bool(hints and (hints.read_only_hint or hints.idempotent_hint))


def _provider_safe_names(server_names: Sequence[str], prefix: str) -> dict[str, str]:
    """Map each name to one that all providers accept. MCP allows longer names, and dots in them."""
    names = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name) for name in server_names}
    uses = Counter(names.values())
    for name, safe in names.items():
        if not 0 < len(safe) <= MAX_NAME_LENGTH or (uses[safe] > 1 and safe != prefix + name):
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
            names[name] = f"{safe[: MAX_NAME_LENGTH - 9]}_{digest}"
    return names


def _read_result(result: types.CallToolResult) -> ToolReturn:
    """Return a result's text, which has a line for each binary block, and the blocks to attach."""
    parts, files = [], []
    for block in result.content:
        if not result.is_error and (file := _attachment(block)):
            files.append(file)
            if isinstance(block, types.EmbeddedResource):
                parts.append(f"[{block.resource.uri}]")
            parts.append(attachment_label(file))
        else:
            parts.append(_block_text(block))
    texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
    if result.structured_content is not None and not _repeats(result.structured_content, texts):
        parts.append(to_text(result.structured_content))
    return ToolReturn("\n".join(parts), files)


def _repeats(data: object, texts: list[str]) -> bool:
    """Return True if the texts hold this data. The SDK wraps other than objects in `result`."""
    values: list[object] = [*texts]
    for index, text in enumerate(texts):
        with suppress(ValueError, RecursionError):
            values[index] = json.loads(text)
    forms = [texts, values, *texts, *values]
    return bool(texts) and any(data in (form, {"result": form}) for form in forms)


def _attachment(block: types.ContentBlock) -> Image | Document | None:
    """Return a block as a file, unless it is one that no provider takes."""
    match block:
        case types.ImageContent(data=data, mime_type=str(media_type)):
            name = ""
        case types.EmbeddedResource(
            resource=types.BlobResourceContents(blob=data, mime_type=str(media_type), uri=uri)
        ):
            name = uri.rpartition("/")[2]
        case _:
            return None
    media_type = media_type.partition(";")[0].strip().lower()
    if media_type not in (*IMAGE_TYPES, *PDF):
        return None
    kind = Document if media_type in PDF else Image
    try:
        return kind(b64decode(data), media_type, name, optional=True)
    except ValueError:  # The data is empty, too large or not base64.
        return None


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text):
            return text
        case types.ResourceLink(uri=uri, name=name, description=description):
            link = f"[a link to {name}: {uri}]"
            return f"{link} {description}" if description else link
        case types.EmbeddedResource(resource=types.TextResourceContents(uri=uri, text=text)):
            return f"[{uri}]\n{text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as file):
            return _describe_binary(f"{file.uri}, {file.mime_type or 'a file'}", file.blob)
        case types.ImageContent() | types.AudioContent():
            return _describe_binary(block.mime_type, block.data)
    return f"[{block.type}: not shown]"


def _describe_binary(label: str, base64: str) -> str:
    return unshown_label(label, len(base64.rstrip("=")) * 3 // 4)
