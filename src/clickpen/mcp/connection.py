"""The connection to one MCP server, a command or a URL. If it is lost, the next call reconnects.

It runs on its own thread and event loop. The SDK's client must be entered and exited by one task,
but an agent outlives tasks and loops: it may be created at import time and run under many loops.
The thread also keeps a caller's cancellation from interrupting the SDK while it stops a server.

A call is resent only if the server has said that it did not read the first request. Arguments,
paths and headers can contain secrets, so logs and errors name a server by `label` only.
"""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import logging
import os
import re
import shlex
import threading
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Self, TypeAlias, TypeVar
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, types
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.dispatcher import ProgressFnT

from clickpen.core.errors import OutcomeUnknown, format_error
from clickpen.llm.providers.http_model import is_http_url
from clickpen.runtime.logs import RunFilter

T = TypeVar("T")
StrPath: TypeAlias = str | os.PathLike[str]

log = logging.getLogger("clickpen.mcp")
log.addFilter(RunFilter())

MAX_TOOLS = 10_000  # per server
MAX_EVENT_BYTES = 50_000_000  # The SDK's default limit is too small for a screenshot.
HTTP_STATUSES: ContextVar[list[int]] = ContextVar("statuses")
"""Collects the status of each POST in the current context, because the SDK's errors omit it."""

_LAUNCHER = re.compile(r"(python[\d.]*|node|npx|bunx|uvx|pipx)(\.exe|\.cmd)?")
_UNSENT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_NO_ANSWER_CODES = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.REQUEST_TIMEOUT)


class ToolError(Exception):
    """The server has answered a call with an error."""


class MCPConnection:
    """Any thread may call `submit` and `close`. The rest runs on the connection's own thread."""

    def __init__(self, transport: MCPTransport, timeout: float) -> None:
        self.transport, self._timeout = transport, timeout
        self._server = f"the MCP server {transport.label}"
        self.pid = os.getpid()  # A forked child lacks the thread, and must not stop the server.
        self._loop = asyncio.new_event_loop()
        self._lock, self._is_open = threading.Lock(), True
        self._closing, self._closed = asyncio.Event(), Future[None]()
        self._session: _ServerSession | None = None
        self._sessions: set[_ServerSession] = set()  # A stale session stays until its calls end.
        self._tasks: set[asyncio.Task[Any]] = set()
        threading.Thread(target=self._run_loop, name="clickpen-mcp", daemon=True).start()
        atexit.register(self._at_exit)

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        with self._lock:
            if self._is_open:
                return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        coroutine.close()
        raise closed_error(self.transport)

    def close(self) -> Future[None]:
        """Start closing. The future completes when the server's process has exited."""
        with self._lock:
            if self._is_open:
                self._is_open = False
                self._loop.call_soon_threadsafe(self._closing.set)
        atexit.unregister(self._at_exit)
        return self._closed

    def _at_exit(self) -> None:
        if self.pid == os.getpid():
            self.close().result()

    def _run_loop(self) -> None:
        async def main() -> None:
            await self._closing.wait()
            for session in list(self._sessions):
                session.end()
            if self._tasks:
                await asyncio.wait(self._tasks)

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(main())
        finally:
            self._closed.set_result(None)

    def _track(self, task: asyncio.Task[Any] | None) -> None:
        """Keep the loop running until this task has finished."""
        assert task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _connect(self) -> tuple[_ServerSession, Client]:
        """Return a live session, and connect if there is none. Concurrent callers share one try."""
        self._track(asyncio.current_task())
        if self._closing.is_set():
            raise closed_error(self.transport)
        if (session := self._session) is None or session.stale:
            session = self._session = _ServerSession(self.transport, self._timeout)
            self._sessions.add(session)
            session.task.add_done_callback(lambda _: self._sessions.discard(session))
            self._track(session.task)
        await session.connect_finished.wait()
        if session.client is None:
            raise ConnectionError(f"cannot reach {self._server}: {session.failure}")
        return session, session.client

    async def list_tools(self) -> list[types.Tool]:
        try:
            _, client = await self._connect()
        except ConnectionError as error:
            stderr = " / ".join(self.transport.stderr_tail)
            message = f"{error}. It wrote: {stderr}" if stderr else str(error)
            raise ConnectionError(message) from None
        tools: dict[str, types.Tool] = {}
        cursor, seen = None, set[str | None]()
        try:
            async with asyncio.timeout(self._timeout):
                while cursor not in seen:  # The last page's cursor is None, like the first.
                    seen.add(cursor)
                    page = await client.list_tools(cursor=cursor)
                    tools |= {tool.name: tool for tool in page.tools}
                    if len(tools) > MAX_TOOLS:
                        raise ToolError(f"it has over {MAX_TOOLS:,}")
                    cursor = page.next_cursor
        except Exception as error:
            reason = _describe_error(error, self._timeout)
            raise ConnectionError(f"{self._server} did not list its tools: {reason}") from None
        return list(tools.values())

    async def call_tool(
        self,
        name: str,
        arguments: dict[str, Any],
        on_progress: ProgressFnT,
        is_resend: bool = False,
    ) -> types.CallToolResult:
        """Call a tool. Raise `OutcomeUnknown` if the server may or may not have run it."""
        session, client = await self._connect()
        HTTP_STATUSES.set(statuses := list[int]())
        session.active_calls += 1
        try:
            return await client.call_tool(name, arguments, progress_callback=on_progress)
        except Exception as error:
            status = statuses[-1] if statuses else 0
            reason = _describe_error(error, self._timeout, status)
            if isinstance(error, SessionNotFoundError) and not is_resend:
                session.stale = True  # The server has restarted, and did not read the request.
            elif isinstance(error.__cause__, _UNSENT_ERRORS) and not statuses:
                session.stale = True
                raise ConnectionError(f"cannot reach {self._server}: {reason}") from None
            elif _is_refusal(error, status):
                raise ToolError(reason) from None
            else:
                session.stale |= isinstance(error, ConnectionClosedError)
                log.warning("%s did not answer a call of %s: %s", self._server, name, reason)
                raise OutcomeUnknown(f"{self._server} did not answer: {reason}") from None
        finally:
            session.active_calls -= 1
            if session.stale and not session.active_calls:
                session.end()
        return await self.call_tool(name, arguments, on_progress, is_resend=True)


def closed_error(transport: MCPTransport) -> ConnectionError:
    return ConnectionError(f"the connection to the MCP server {transport.label} has been closed")


def _is_refusal(error: Exception, status: int) -> bool:
    """Return True if the server refused the call. A 5xx is no refusal: a gateway may send it."""
    if not isinstance(error, MCPError) or isinstance(error, ConnectionClosedError) or status >= 500:
        return False
    return status >= 300 or error.code not in _NO_ANSWER_CODES


def _describe_error(error: BaseException, timeout: float, status: int = 0) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        reason = f"no answer in {timeout:g} s"
    else:
        reason = str(error) if isinstance(error, MCPError | ToolError) else format_error(error)
    return f"{reason} (HTTP {status})" if status >= 300 else reason


class _ServerSession:
    """One server process or HTTP session, with the task that keeps the SDK's client open."""

    def __init__(self, transport: MCPTransport, timeout: float) -> None:
        self.client: Client | None = None
        self.failure = "the connection was closed"  # the reason to report if `client` is None
        self.stale = False  # If True, new calls need a new session.
        self.active_calls = 0
        self.connect_finished = asyncio.Event()
        self._cancel_scope, self._ending = anyio.CancelScope(), asyncio.Event()
        # The empty context keeps later requests out of the first caller's trace.
        context = contextvars.Context()
        self.task = asyncio.create_task(self._run(transport, timeout), context=context)

    def end(self) -> None:
        self.stale = True
        self._ending.set()
        if self.client is None:
            self._cancel_scope.cancel()  # Unlike Task.cancel(), this lets the SDK shield cleanup.

    async def _run(self, transport: MCPTransport, timeout: float) -> None:
        @asynccontextmanager
        async def streams() -> AsyncIterator[Any]:
            async with transport.open() as (read, write):
                yield _EofWatcher(read, self), write

        HTTP_STATUSES.set(statuses := list[int]())
        try:
            with self._cancel_scope as scope:
                scope.deadline = anyio.current_time() + timeout
                # Results are not validated, because a call that took effect must not look failed.
                async with Client(streams(), cache=None, validate_tool_results=False) as client:
                    scope.deadline, self.client = float("inf"), client
                    self.connect_finished.set()
                    await self._ending.wait()
            if scope.cancelled_caught and not self._ending.is_set():
                raise TimeoutError
        except Exception as error:
            self.failure = _describe_error(error, timeout, statuses[-1] if statuses else 0)
        finally:
            self.stale = True
            self.connect_finished.set()


class _EofWatcher:
    """Ends the session when its read stream ends: the only sign that an idle server has died."""

    def __init__(self, stream: Any, session: _ServerSession) -> None:
        self._stream, self._session = stream, session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._stream)
        except StopAsyncIteration:
            if self._session.client:  # During the handshake, the SDK reports a better error.
                self._session.end()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stream.aclose()


class StdioTransport:
    """Runs a server as a subprocess, and talks to it over its standard input and output."""

    def __init__(
        self, command: str | Sequence[StrPath], env: Mapping[str, str] | None, cwd: StrPath | None
    ) -> None:
        if isinstance(command, str):
            try:
                command = shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
            except ValueError as error:
                raise ValueError(f"an MCP server's command cannot be read: {error}") from None
        words = [os.fspath(word) for word in command]
        if not words:
            raise ValueError("an MCP server is a command or a URL, and this one is empty")
        if re.match(r"\w+=", words[0]):
            raise ValueError(
                "no shell runs an MCP server's command: write `env NAME=VALUE COMMAND`, "
                "or give MCPTools env={...}"
            )
        self.label = Path(words[0]).name
        program = next((word for word in words[1:] if not word.startswith("-")), "")
        if _LAUNCHER.fullmatch(self.label) and re.fullmatch(r"[\w@./\\ -]+", program):
            self.label += f" {Path(program).name}"
        self.stderr_tail: deque[str] = deque(maxlen=3)
        self._parameters = StdioServerParameters(
            command=words[0], args=words[1:], env=dict(env or {}), cwd=Path(cwd) if cwd else None
        )

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        # The server's stderr goes to the log, because ours may not be a file, as in a notebook.
        self.stderr_tail.clear()
        read_fd, write_fd = os.pipe()
        reader = threading.Thread(target=self._log, args=[read_fd], name="clickpen", daemon=True)
        reader.start()
        try:
            with os.fdopen(write_fd, "w", encoding="utf-8") as stderr:
                async with stdio_client(self._parameters, stderr) as streams:
                    yield streams
        finally:
            for _ in range(50):  # The wait is bounded: the server's children may hold the pipe.
                if reader.is_alive():
                    await asyncio.sleep(0.01)

    def _log(self, stderr_fd: int) -> None:
        secrets = [value for value in (self._parameters.env or {}).values() if len(value) >= 8]
        with os.fdopen(stderr_fd, encoding="utf-8", errors="replace") as stderr:
            while line := stderr.readline(10_000):
                for secret in secrets:
                    line = line.replace(secret, "***")
                if line := line.strip():
                    self.stderr_tail.append(line[:300])
                    log.info("%s: %s", self.label, line)


class StreamableHttpTransport:
    stderr_tail: Sequence[str] = ()

    def __init__(self, url: str, headers: Mapping[str, str] | None) -> None:
        if not is_http_url(url):
            raise ValueError("an MCP server's URL is written like http://localhost:8000/mcp")
        self.label = urlsplit(url).netloc.rpartition("@")[2]
        self._url = url
        self._headers = {name: value.strip() for name, value in (headers or {}).items()}
        for name, value in self._headers.items():
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"the header {name} has a line break or a non-ASCII character")

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        async def record_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                HTTP_STATUSES.get([]).append(response.status_code)

        async with (
            httpx2.AsyncClient(
                headers=self._headers,
                timeout=httpx2.Timeout(30, read=None),  # The agent limits how long a call takes.
                event_hooks={"response": [record_status]},
            ) as http,
            streamable_http_client(
                self._url,
                http_client=http,
                max_sse_event_size=MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


MCPTransport: TypeAlias = StdioTransport | StreamableHttpTransport


def make_transport(
    server: str | Sequence[StrPath],
    env: Mapping[str, str] | None,
    cwd: StrPath | None,
    headers: Mapping[str, str] | None,
) -> MCPTransport:
    if isinstance(server, str) and re.match(r"\s*\w+://", server):
        if env or cwd:
            raise ValueError("env and cwd are for a command, and this MCP server is a URL")
        return StreamableHttpTransport(server.strip(), headers)
    if headers:
        raise ValueError("headers are for a URL, and this MCP server is a command")
    return StdioTransport(server, env, cwd)
