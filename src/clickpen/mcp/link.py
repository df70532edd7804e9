"""The connection to one server, which is made again whenever it has been lost.

It lives on a thread and an event loop of its own. The SDK's client must be entered and left by one
task, and an agent outlives tasks and loops: it may be made on import, and run under many. So too,
no cancellation of a caller can interrupt the SDK while it ends a server's process.

A call is sent a second time only if the server has said that it did not read the first.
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

from clickpen.core.errors import OutcomeUnknown, explain
from clickpen.mcp.address import STATUSES, Command, Url, log

T = TypeVar("T")

MAX_TOOLS = 10_000  # of one server

_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_NO_ANSWER = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.REQUEST_TIMEOUT)


class ToolError(Exception):
    """The server has answered a call with an error."""


class Link:
    """`submit` and `close` are for any thread. All else runs on the link's own."""

    def __init__(self, address: Command | Url, timeout: float) -> None:
        self.address, self._timeout = address, timeout
        self.pid = os.getpid()  # a fork has neither the thread nor the right to end the server
        self._loop = asyncio.new_event_loop()
        self._door, self._open = threading.Lock(), True
        self._closing, self._closed = asyncio.Event(), Future[None]()
        self._session: _Session | None = None
        self._sessions: set[_Session] = set()  # with those that still finish their calls
        self._work: set[asyncio.Task[Any]] = set()
        threading.Thread(target=self._live, name="clickpen-mcp", daemon=True).start()
        atexit.register(self._at_exit)

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        with self._door:
            if self._open:
                return asyncio.run_coroutine_threadsafe(work, self._loop)
        work.close()
        raise closed(self.address)

    def close(self) -> Future[None]:
        """The future is done once the server's process is gone."""
        with self._door:
            if self._open:
                self._open = False
                self._loop.call_soon_threadsafe(self._closing.set)
        atexit.unregister(self._at_exit)
        return self._closed

    def _at_exit(self) -> None:
        if self.pid == os.getpid():
            self.close().result()

    def _live(self) -> None:
        async def main() -> None:
            await self._closing.wait()
            for session in list(self._sessions):
                session.end()
            if self._work:
                await asyncio.wait(self._work)

        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(main())
        finally:
            self._closed.set_result(None)

    def _keep(self, task: asyncio.Task[Any] | None) -> None:
        assert task
        self._work.add(task)
        task.add_done_callback(self._work.discard)

    async def _connected(self) -> tuple[_Session, Client]:
        """Those who ask at once share one attempt."""
        self._keep(asyncio.current_task())
        if self._closing.is_set():
            raise closed(self.address)
        if (session := self._session) is None or session.over:
            session = self._session = _Session(self.address, self._timeout)
            self._sessions.add(session)
            session.task.add_done_callback(lambda _: self._sessions.discard(session))
            self._keep(session.task)
        await session.settled.wait()
        if session.client is None:
            raise ConnectionError(
                f"cannot reach the MCP server {self.address.label}: {session.why}"
            )
        return session, session.client

    async def tools(self) -> list[types.Tool]:
        """From every page of the server's list."""
        try:
            _, client = await self._connected()
        except ConnectionError as error:
            said = " / ".join(self.address.last_words)
            raise ConnectionError(f"{error}{f'. It wrote: {said}' * bool(said)}") from None
        found: dict[str, types.Tool] = {}
        cursor, seen = None, set[str | None]()
        try:
            async with asyncio.timeout(self._timeout):
                while cursor not in seen:  # the last page has None, and so leads to the first
                    seen.add(cursor)
                    page = await client.list_tools(cursor=cursor)
                    found |= {tool.name: tool for tool in page.tools}
                    if len(found) > MAX_TOOLS:
                        raise ToolError(f"it has over {MAX_TOOLS:,}")
                    cursor = page.next_cursor
        except Exception as error:
            why = _reason(error, self._timeout)
            raise ConnectionError(
                f"the MCP server {self.address.label} did not list its tools: {why}"
            ) from None
        return list(found.values())

    async def call(
        self, name: str, arguments: dict[str, Any], again: bool = False
    ) -> types.CallToolResult:
        """Raises `OutcomeUnknown` unless it is certain what the server did with the call."""
        session, client = await self._connected()
        label = self.address.label
        STATUSES.set(statuses := list[int]())
        session.calls += 1
        try:
            return await client.call_tool(name, arguments)
        except Exception as error:
            status, cause = statuses[-1] if statuses else 0, error.__cause__
            why = _reason(error, self._timeout) + f" (HTTP {status})" * (status >= 300)
            if isinstance(error, SessionNotFoundError) and not again:  # it has been restarted
                session.over = True
            elif isinstance(cause, _UNSENT) and not statuses:
                session.over = True
                raise ConnectionError(f"cannot reach the MCP server {label}: {why}") from None
            elif _is_refusal(error, status):
                raise ToolError(why) from None
            else:
                session.over |= isinstance(error, ConnectionClosedError)
                log.warning("the MCP server %s did not answer a call of %s: %s", label, name, why)
                raise OutcomeUnknown(f"the MCP server {label} did not answer: {why}") from None
        finally:
            session.calls -= 1
            if session.over and not session.calls:
                session.end()
        return await self.call(name, arguments, again=True)


def closed(address: Command | Url) -> ConnectionError:
    return ConnectionError(f"the connection to the MCP server {address.label} has been closed")


def _is_refusal(error: Exception, status: int) -> bool:
    """Whether the server itself has said no. A gateway's 5xx says nothing of what lies behind."""
    if not isinstance(error, MCPError) or isinstance(error, ConnectionClosedError) or status >= 500:
        return False
    return status >= 300 or error.code not in _NO_ANSWER


def _reason(error: BaseException, timeout: float) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        return f"no answer in {timeout:g} s"
    return str(error) if isinstance(error, MCPError | ToolError) else explain(error)


class _Session:
    """One process of a server, or one HTTP session with it, and the task that holds that."""

    def __init__(self, address: Command | Url, timeout: float) -> None:
        self.client: Client | None = None
        self.why = "the connection was closed"  # if there is no client
        self.over = False  # whether new calls need another
        self.calls = 0  # under way
        self.settled = asyncio.Event()
        self._scope, self._ending = anyio.CancelScope(), asyncio.Event()
        # In no caller's context, or every later request would seem to be of that caller's trace.
        self.task = asyncio.create_task(self._hold(address, timeout), context=contextvars.Context())

    def end(self) -> None:
        self.over = True
        self._ending.set()
        if self.client is None:
            self._scope.cancel()  # which, unlike the task's own cancel(), the SDK can hold off

    async def _hold(self, address: Command | Url, timeout: float) -> None:
        @asynccontextmanager
        async def transport() -> AsyncIterator[Any]:
            async with address.transport() as (read, write):
                yield _Watched(read, self), write

        STATUSES.set(statuses := list[int]())
        try:
            with self._scope as scope:
                scope.deadline = anyio.current_time() + timeout
                # The result of work that is done must not read as its failure, so none is checked.
                async with Client(transport(), cache=None, validate_tool_results=False) as client:
                    scope.deadline, self.client = float("inf"), client
                    self.settled.set()
                    await self._ending.wait()
            if scope.cancelled_caught and not self._ending.is_set():
                raise TimeoutError
        except Exception as error:
            status = statuses[-1] if statuses else 0
            self.why = _reason(error, timeout) + f" (HTTP {status})" * (status >= 300)
        finally:
            self.over = True
            self.settled.set()


class _Watched:
    """A transport's messages. Their end is the only sign that a server has died between calls."""

    def __init__(self, stream: Any, session: _Session) -> None:
        self._stream, self._session = stream, session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await anext(self._stream)
        except StopAsyncIteration:
            if self._session.client:  # else the handshake fails, and says why
                self._session.end()
            raise

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stream.aclose()
