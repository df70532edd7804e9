"""The connection to one MCP server, which reconnects on the next call after it is lost.

It runs on its own thread and event loop. The SDK's client must be entered and exited by one task,
but an agent outlives tasks and loops: it may be created at import time and run under many loops.
The thread also keeps a caller's cancellation from interrupting the SDK while it stops a server.

A call is resent only if the server has said that it did not read the first request.
"""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import os
import threading
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import Any, Self, TypeVar

import anyio
import httpx2
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, types

from clickpen.core.errors import OutcomeUnknown, format_error
from clickpen.mcp.transports import HTTP_STATUSES, MCPTransport, log

T = TypeVar("T")

MAX_TOOLS = 10_000  # per server

_UNSENT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_NO_ANSWER_CODES = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.REQUEST_TIMEOUT)


class ToolError(Exception):
    """The server has answered a call with an error."""


class MCPConnection:
    """Any thread may call `submit` and `close`. The rest runs on the connection's own thread."""

    def __init__(self, transport: MCPTransport, timeout: float) -> None:
        self.transport, self._timeout = transport, timeout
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
            raise ConnectionError(
                f"cannot reach the MCP server {self.transport.label}: {session.failure}"
            )
        return session, session.client

    async def list_tools(self) -> list[types.Tool]:
        """Return the tools from every page of the server's list."""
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
            raise ConnectionError(
                f"the MCP server {self.transport.label} did not list its tools: {reason}"
            ) from None
        return list(tools.values())

    async def call_tool(
        self, name: str, arguments: dict[str, Any], is_resend: bool = False
    ) -> types.CallToolResult:
        """Call a tool. Raise `OutcomeUnknown` if the server may or may not have run it."""
        session, client = await self._connect()
        label = self.transport.label
        HTTP_STATUSES.set(statuses := list[int]())
        session.active_calls += 1
        try:
            return await client.call_tool(name, arguments)
        except Exception as error:
            status = statuses[-1] if statuses else 0
            reason = _describe_error(error, self._timeout, status)
            if isinstance(error, SessionNotFoundError) and not is_resend:
                session.stale = True  # The server has restarted, and did not read the request.
            elif isinstance(error.__cause__, _UNSENT_ERRORS) and not statuses:
                session.stale = True
                raise ConnectionError(f"cannot reach the MCP server {label}: {reason}") from None
            elif _is_refusal(error, status):
                raise ToolError(reason) from None
            else:
                session.stale |= isinstance(error, ConnectionClosedError)
                log.warning(
                    "the MCP server %s did not answer a call of %s: %s", label, name, reason
                )
                raise OutcomeUnknown(f"the MCP server {label} did not answer: {reason}") from None
        finally:
            session.active_calls -= 1
            if session.stale and not session.active_calls:
                session.end()
        return await self.call_tool(name, arguments, is_resend=True)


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
        self.failure = "the connection was closed"  # This is reported if `client` is None.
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
