"""The connection to one MCP server, a command or a URL. If it is lost, the next call reconnects.

It runs on its own thread and event loop. The SDK's client must be entered and exited by one task,
but an agent outlives tasks and loops: it may be created at import time and run under many loops.
The thread also keeps a caller's cancellation from interrupting the SDK while it stops a server.

A call is resent only if the server has said that it did not read the first request. A session
serves one set of credentials, and only the shared session's list of tools is ever used.
"""

from __future__ import annotations

import asyncio
import atexit
import contextvars
import os
import threading
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Hashable
from concurrent.futures import Future
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import anyio
import httpx2
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, types
from mcp.client.oauth import OAuthError
from mcp.shared.dispatcher import ProgressFnT

from clickpen.core.errors import OutcomeUnknown
from clickpen.mcp.session import CURRENT_CALL, OpenCall, ServerSession, ToolError, describe_error
from clickpen.mcp.transports import HTTP_STATUSES, Credentials, MCPTransport, StdioTransport, log

T = TypeVar("T")

MAX_TOOLS = 10_000  # per server
MAX_USERS = 200  # the users who have a session at once
MAX_HELD_CALLS = 1_000  # the calls that a server keeps open while their questions wait
IDLE_SECONDS = 600  # A user's session ends after this long without a call.
RELIST_DELAY = 1  # the seconds from a notice to a listing, unless a model's request comes first

_UNSENT_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_NO_ANSWER_CODES = (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.REQUEST_TIMEOUT)


@dataclass(frozen=True)
class CallRequest:
    """One request to call a tool. A later round also has the answers and the server's state."""

    name: str
    arguments: dict[str, Any]
    user: Credentials | None
    responses: types.InputResponses | None = None
    state: str | None = None


@dataclass(frozen=True)
class HeldCall:
    """A call that the server keeps open until `answer` is given this ticket."""

    ticket: str
    question: types.ElicitRequestParams


@dataclass(frozen=True)
class _Hold:
    call: OpenCall
    answer: asyncio.Future[types.ElicitResult]
    expiry: asyncio.TimerHandle


class VisitRequired(ToolError):
    """A server of 2025 has refused a call until the user has been to some web pages."""

    def __init__(self, reason: str, data: object) -> None:
        super().__init__(reason)
        self.data = data


CallStep: TypeAlias = types.CallToolResult | types.InputRequiredResult | HeldCall


class MCPConnection:
    """Any thread may call `submit` and `close`. The rest runs on the connection's own thread.

    Args:
        hold: The seconds to keep a call open while its question waits. None takes no questions.
        on_tools: Gets the server's tools whenever they have been listed again.
        relists_after_calls: Over HTTP, the notice of a call's change can come after its result.
    """

    def __init__(
        self,
        transport: MCPTransport,
        timeout: float,
        hold: float | None,
        on_tools: Callable[[list[types.Tool]], None],
        relists_after_calls: bool,
        legacy_protocol: bool,
    ) -> None:
        self.transport, self._timeout = transport, timeout
        self._hold, self._on_tools = hold, on_tools
        self._relists_after_calls, self._legacy_protocol = relists_after_calls, legacy_protocol
        self._is_stdio = isinstance(transport, StdioTransport)
        self._server = f"the MCP server {transport.label}"
        self.pid = os.getpid()  # A forked child lacks the thread, and must not stop the server.
        self._loop = asyncio.new_event_loop()
        self._lock, self._is_open = threading.Lock(), True
        self._closing, self._closed = asyncio.Event(), Future[None]()
        # The shared session is under None. The users' follow, the least recently used first.
        self._current: dict[Hashable, ServerSession] = {}
        self._sessions: set[ServerSession] = set()  # A stale session stays until its calls end.
        self._held: dict[tuple[str, str], _Hold] = {}  # by run and ticket
        self._one_at_a_time = asyncio.Lock()
        self._has_listed, self._changes, self._listed_changes = False, 0, 0
        self._listing, self._relist_is_due = asyncio.Lock(), False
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
            # Unlike asyncio's runner, this imports anyio's backend before the loop has started.
            anyio.run(main, backend_options={"loop_factory": lambda: self._loop})
        finally:
            self._closed.set_result(None)

    def _track(self, task: asyncio.Task[Any] | None) -> None:
        """Keep the loop running until this task has finished."""
        assert task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    @asynccontextmanager
    async def _session(
        self, user: Credentials | None
    ) -> AsyncIterator[tuple[ServerSession, Client]]:
        """Use a live session, and connect if there is none. Concurrent callers share one try."""
        self._track(asyncio.current_task())
        if self._closing.is_set():
            raise closed_error(self.transport)
        key = user.key if user else None
        if (session := self._current.pop(key, None)) is None or session.stale:
            session = self._open(user, key)
        self._current[key] = session
        session.users += 1
        if session.idle_timer:
            session.idle_timer.cancel()
        try:
            await session.connect_finished.wait()
            if session.client is None:
                raise ConnectionError(f"cannot reach {self._server}: {session.failure}")
            yield session, session.client
        finally:
            session.users -= 1
            if session.stale and not session.users:
                session.end()
            elif user and not session.users:
                session.idle_timer = _call_later(IDLE_SECONDS, session.end)

    def _open(self, user: Credentials | None, key: Hashable) -> ServerSession:
        others = [s for key, s in self._current.items() if key is not None and not s.stale]
        if user and len(others) >= MAX_USERS:
            if (idle := next((other for other in others if not other.users), None)) is None:
                raise ConnectionError(
                    f"the call was not sent: {MAX_USERS} other users are calling {self._server}"
                )
            idle.end()
        shared = self._current.get(None)
        if self._has_listed and (shared is None or shared.stale):
            self.note_change()  # The server may have been replaced by another version.
        takes_questions = self._hold is not None
        session = ServerSession(
            self.transport,
            self._timeout,
            user,
            takes_questions,
            self.note_change,
            self._legacy_protocol,
        )

        def forget(_: object) -> None:
            self._sessions.discard(session)
            if session.idle_timer:
                session.idle_timer.cancel()
            if self._current.get(key) is session:
                del self._current[key]

        self._sessions.add(session)
        session.task.add_done_callback(forget)
        self._track(session.task)
        return session

    # The list of tools

    async def list_tools(self) -> list[types.Tool]:
        async with AsyncExitStack() as stack:
            try:
                _, client = await stack.enter_async_context(self._session(None))
            except ConnectionError as error:
                stderr = " / ".join(self.transport.stderr_tail)
                message = f"{error}. It wrote: {stderr}" if stderr else str(error)
                raise ConnectionError(message) from None
            self._has_listed = True
            return await self._read_pages(client)

    async def _read_pages(self, client: Client) -> list[types.Tool]:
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
            reason = describe_error(error, self._timeout)
            raise ConnectionError(f"{self._server} did not list its tools: {reason}") from None
        return list(tools.values())

    @property
    def is_outdated(self) -> bool:
        """True if the tools may have changed since they were listed. Any thread may read this."""
        return self._changes != self._listed_changes

    def note_change(self) -> None:
        self._changes += 1
        if not self._relist_is_due:
            self._relist_is_due = True
            _call_later(RELIST_DELAY, self._relist_unasked)

    def _relist_unasked(self) -> None:
        """Keep up even if no model is asked here, as this process may get another's run."""
        self._relist_is_due = False
        if (shared := self._current.get(None)) and not shared.stale:
            self._track(asyncio.create_task(self.refresh()))

    async def refresh(self) -> None:
        """List the tools again if they are outdated. If that fails, the last list stands."""
        self._track(asyncio.current_task())
        async with self._listing:
            if not self.is_outdated or self._closing.is_set():
                return
            try:
                async with self._session(None) as (session, client):
                    changes = self._changes
                    try:
                        tools = await self._read_pages(client)
                    except ConnectionError as error:
                        session.stale |= isinstance(error.__context__, SessionNotFoundError)
                        raise
                self._on_tools(tools)
            except ConnectionError as error:
                changes = self._changes
                if not self._closing.is_set():
                    log.warning("the last list of tools stands, because %s", error)
            self._listed_changes = changes

    # Calls

    async def call_tool(self, request: CallRequest, run: str, on_progress: ProgressFnT) -> CallStep:
        """Call a tool. Raise `OutcomeUnknown` if the server may or may not have run it."""
        call = OpenCall(on_progress)

        def start() -> None:
            call.task = asyncio.create_task(self._send(call, request))
            call.task.add_done_callback(lambda task: task.cancelled() or task.exception())
            call.task.add_done_callback(lambda _: call.changed.set())
            self._track(call.task)

        return await self._advance(call, run, start)

    async def answer(
        self, ticket: str, response: types.ElicitResult, run: str, on_progress: ProgressFnT
    ) -> CallStep:
        """Answer the question of a held call, and wait for its end or its next question."""
        if (hold := self._held.get((run, ticket))) is None:
            raise OutcomeUnknown(f"the call to {self._server} was lost while its question waited")

        def start() -> None:
            self._held.pop((run, ticket), None)
            hold.expiry.cancel()
            hold.call.on_progress = on_progress
            if not hold.answer.done():  # The server may have given up on its question.
                hold.answer.set_result(response)

        return await self._advance(hold.call, run, start)

    async def _advance(self, call: OpenCall, run: str, start: Callable[[], None]) -> CallStep:
        self._track(asyncio.current_task())
        async with AsyncExitStack() as stack:
            shared = self._current.get(None)
            if self._hold is not None and self._is_stdio and not (shared and shared.is_modern):
                # Only this shows whose question comes next. A held call lets the others go on.
                await stack.enter_async_context(self._one_at_a_time)
            start()
            try:
                while not (call.task.done() or call.unanswered):
                    call.changed.clear()
                    await call.changed.wait()
            except asyncio.CancelledError:
                call.task.cancel()
                await asyncio.wait([call.task])
                raise
        if call.task.done():
            if call.task.cancelled():
                raise OutcomeUnknown(f"the call to {self._server} was given up")
            step: CallStep = call.task.result()
            return step
        if len(self._held) >= MAX_HELD_CALLS:
            call.task.cancel()
            raise OutcomeUnknown(f"{MAX_HELD_CALLS:,} questions of {self._server} wait already")
        answer, ticket = call.unanswered[0], uuid.uuid4().hex
        assert self._hold is not None
        expiry = _call_later(self._hold, lambda: self._held.pop((run, ticket)).call.task.cancel())
        self._held[run, ticket] = _Hold(call, answer, expiry)
        return HeldCall(ticket, call.questions[answer])

    async def _send(
        self, call: OpenCall, request: CallRequest, is_resend: bool = False
    ) -> CallStep:
        async with self._session(request.user) as (session, client):
            CURRENT_CALL.set(call)
            HTTP_STATUSES.set(statuses := list[int]())
            session.calls.add(call)
            try:
                return await self._request(client, call, request)
            except asyncio.CancelledError:
                # The server may go on with it, and its question must not pass for another call's.
                session.stale |= self._hold is not None and not session.is_modern
                raise
            except Exception as error:
                status = statuses[-1] if statuses else 0
                reason = describe_error(error, self._timeout, status)
                if isinstance(error, SessionNotFoundError) and not (is_resend or call.has_asked):
                    session.stale = True  # The server has restarted, and did not read the request.
                elif isinstance(error.__cause__, _UNSENT_ERRORS) and not statuses:
                    session.stale = True
                    raise ConnectionError(f"cannot reach {self._server}: {reason}") from None
                elif isinstance(error, OAuthError) and {*statuses} <= {401, 403}:
                    raise ToolError(f"the call did not run, as {reason}") from None
                elif isinstance(error, MCPError) and error.code == types.URL_ELICITATION_REQUIRED:
                    raise VisitRequired(reason, error.data) from None
                elif _is_refusal(error, status):
                    raise ToolError(reason) from None
                else:
                    session.stale |= isinstance(error, ConnectionClosedError)
                    name = request.name
                    log.warning("%s did not answer a call of %s: %s", self._server, name, reason)
                    raise OutcomeUnknown(f"{self._server} did not answer: {reason}") from None
            finally:
                session.calls.discard(call)
                if self._relists_after_calls:
                    self.note_change()
        return await self._send(call, request, is_resend=True)

    async def _request(self, client: Client, call: OpenCall, request: CallRequest) -> CallStep:
        async def progress(progress: float, total: float | None, message: str | None) -> None:
            await call.on_progress(progress, total, message)

        options: dict[str, Any] = {"name": request.name, "arguments": request.arguments}
        options |= {"input_responses": request.responses, "request_state": request.state}
        if self._hold is None:
            return await client.call_tool(**options, progress_callback=progress)

        async def send() -> CallStep:
            step: CallStep = await client.session.call_tool(
                **options, progress_callback=progress, allow_input_required=True
            )
            return step

        try:
            return await send()
        except MCPError as error:
            if "'elicitation/create'" in str(error) and not self._legacy_protocol:
                advice = "give MCPTools elicitation=True and legacy_protocol=True"
                log.warning("%s asks as servers did before 2026: %s", self._server, advice)
            if error.code != types.HEADER_MISMATCH:
                raise
        await self._read_pages(client)  # A listing tells the SDK which arguments go in headers.
        return await send()


def _call_later(delay: float, function: Callable[[], object]) -> asyncio.TimerHandle:
    """The empty context keeps the timer out of the current run's trace and logs."""
    return asyncio.get_running_loop().call_later(delay, function, context=contextvars.Context())


def closed_error(transport: MCPTransport) -> ConnectionError:
    return ConnectionError(f"the connection to the MCP server {transport.label} has been closed")


def _is_refusal(error: Exception, status: int) -> bool:
    """Return True if the server refused the call. A 5xx is no refusal: a gateway may send it."""
    if not isinstance(error, MCPError) or isinstance(error, ConnectionClosedError) or status >= 500:
        return False
    return status >= 300 or error.code not in _NO_ANSWER_CODES
