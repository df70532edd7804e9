"""One process or HTTP session of an MCP server, and what the server sends on it unasked.

That is a notice that its tools have changed or, before the protocol of 2026, a question in the
middle of a call. A question names no call, so it is refused if it could belong to several.
"""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, Self

import anyio
from mcp import Client, MCPError, types
from mcp.client.oauth import OAuthError
from mcp.shared.dispatcher import ProgressFnT
from mcp.types.methods import validate_server_result
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import ValidationError

from clickpen.core.errors import format_error
from clickpen.mcp.transports import HTTP_STATUSES, Credentials, MCPTransport, log

MAX_LISTEN_PAUSE = 60  # seconds between tries to listen for changes


class ToolError(Exception):
    """The server has answered a call with an error."""


class OpenCall:
    """A call that has been sent, with the questions that the server has asked in its course."""

    task: asyncio.Task[Any]

    def __init__(self, on_progress: ProgressFnT) -> None:
        self.on_progress = on_progress
        self.questions: dict[asyncio.Future[types.ElicitResult], types.ElicitRequestParams] = {}
        self.has_asked = False
        self.changed = asyncio.Event()  # This is set by a question, and by the call's end.

    @property
    def unanswered(self) -> list[asyncio.Future[types.ElicitResult]]:
        return [answer for answer in self.questions if not answer.done()]


CURRENT_CALL: ContextVar[OpenCall] = ContextVar("call")
"""The SDK handles what comes in an HTTP response in the context of the request's sender."""


class ServerSession:
    """Has the task that keeps the SDK's client open.

    Args:
        user: The credentials of the one user whom it serves, or None for the shared session.
        on_change: Called when the server's tools may have changed.
    """

    def __init__(
        self,
        transport: MCPTransport,
        timeout: float,
        user: Credentials | None,
        takes_questions: bool,
        on_change: Callable[[], None],
        legacy_protocol: bool,
    ) -> None:
        self.client: Client | None = None
        self.failure = "the connection was closed"  # the reason to report if `client` is None
        self.is_modern = False  # True from the protocol of 2026 on
        self.stale = False  # If True, new calls need a new session.
        self.users = 0  # the calls and listings that use it, or wait for it to connect
        self.calls: set[OpenCall] = set()
        self.idle_timer: asyncio.TimerHandle | None = None
        self.connect_finished = asyncio.Event()
        self._transport, self._user, self._on_change = transport, user, on_change
        self._takes_questions = takes_questions
        self._options: dict[str, Any] = {"mode": "legacy"} if legacy_protocol else {}
        self._cancel_scope, self._ending = anyio.CancelScope(), asyncio.Event()
        # The empty context keeps later requests out of the first caller's trace.
        self.task = asyncio.create_task(self._run(timeout), context=contextvars.Context())

    def end(self) -> None:
        self.stale = True
        self._ending.set()
        if self.client is None:
            self._cancel_scope.cancel()  # Unlike Task.cancel(), this lets the SDK shield cleanup.

    async def _run(self, timeout: float) -> None:
        @asynccontextmanager
        async def streams() -> AsyncIterator[Any]:
            async with self._transport.open(self._user) as (read, write):
                yield _WatchedStream(read, self), write

        HTTP_STATUSES.set(statuses := list[int]())
        try:
            with self._cancel_scope as scope:
                scope.deadline = anyio.current_time() + timeout
                async with (
                    Client(
                        streams(),
                        cache=None,
                        validate_tool_results=False,  # A call that ran must not look failed.
                        elicitation_callback=self._ask if self._takes_questions else None,
                        **self._options,
                    ) as client,
                    anyio.create_task_group() as group,
                ):
                    scope.deadline, self.client = float("inf"), client
                    self.is_modern = client.protocol_version in MODERN_PROTOCOL_VERSIONS
                    tools = client.server_capabilities.tools
                    if self.is_modern and not self._user and tools and tools.list_changed:
                        group.start_soon(self._listen, client)
                    self.connect_finished.set()
                    await self._ending.wait()
                    group.cancel_scope.cancel()
            if scope.cancelled_caught and not self._ending.is_set():
                raise TimeoutError
        except Exception as error:
            self.failure = describe_error(error, timeout, statuses[-1] if statuses else 0)
        finally:
            self.stale = True
            self.connect_finished.set()

    async def _listen(self, client: Client) -> None:
        """Keep a subscription open. A server of 2026 sends its notices on nothing else."""
        pause = 1
        while True:
            HTTP_STATUSES.set([])
            began = anyio.current_time()
            with suppress(Exception):  # Calls work without it, and report their own failures.
                async with client.listen(tools_list_changed=True) as subscription:
                    if not subscription.honored.tools_list_changed:
                        return
                    self._on_change()  # The server does not repeat a notice that we have missed.
                    async for _ in subscription:
                        pass  # `on_message` has seen it already.
            if anyio.current_time() - began > MAX_LISTEN_PAUSE:  # A proxy may end each at once.
                pause = 1
            await anyio.sleep(pause)
            pause = min(2 * pause, MAX_LISTEN_PAUSE)

    async def _ask(
        self, context: object, params: types.ElicitRequestParams
    ) -> types.ElicitResult | types.ErrorData:
        if (call := CURRENT_CALL.get(None)) is None:
            working = [call for call in self.calls if not call.unanswered] or list(self.calls)
            call = working[0] if len(working) == 1 else None
        if call not in self.calls or call is None:
            why = "the client cannot tell which call this question belongs to"
            log.warning(
                "a question of the MCP server %s is refused: %s", self._transport.label, why
            )
            return types.ErrorData(code=types.INVALID_REQUEST, message=why)
        answer = asyncio.Future[types.ElicitResult]()
        call.questions[answer], call.has_asked = params, True
        call.changed.set()
        try:
            return await answer
        finally:
            del call.questions[answer]

    def on_message(self, message: object) -> None:
        """See each message before the SDK does, and in the order in which they were sent."""
        match message:
            case types.JSONRPCNotification(method="notifications/tools/list_changed"):
                if not self._user:
                    self._on_change()
            case types.JSONRPCResponse(result={"tools": list(tools)} as page) if self.client:
                if "content" not in page and not self._problem(page | {"tools": []}):
                    page["tools"] = [tool for tool in tools if self._is_readable(page, tool)]

    def _is_readable(self, page: dict[str, Any], tool: object) -> bool:
        """The SDK would reject the whole list because of one tool that breaks the protocol."""
        if problem := self._problem(page | {"tools": [tool]}):
            name = tool.get("name") if isinstance(tool, dict) else None
            log_left_out(self._transport, name, f"its definition is not valid ({problem})")
        return not problem

    def _problem(self, page: dict[str, Any]) -> str:
        assert self.client
        try:
            validate_server_result("tools/list", self.client.protocol_version, page)
        except ValidationError as error:
            first = error.errors()[0]
            return f"{'.'.join(map(str, first['loc'][2:])) or 'the tool'}: {first['msg']}"
        return ""


class _WatchedStream:
    """Shows the session each message, and ends it with the stream, as when an idle server dies."""

    def __init__(self, stream: Any, session: ServerSession) -> None:
        self._stream, self._session = stream, session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            item = await anext(self._stream)
        except StopAsyncIteration:
            if self._session.client:  # During the handshake, the SDK reports a better error.
                self._session.end()
            raise
        self._session.on_message(getattr(item, "message", None))
        return item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stream.aclose()


def log_left_out(transport: MCPTransport, name: object, reason: str) -> None:
    """Log each reason once, however often the server's tools are listed."""
    message = f"the tool {name!r:.200} of the MCP server {transport.label} is left out: {reason}"
    if message not in transport.logged and len(transport.logged) < 1_000:
        transport.logged.add(message)
        log.warning("%s", message)


def describe_error(error: BaseException, timeout: float, status: int = 0) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        reason = f"no answer in {timeout:g} s"
    elif isinstance(error, OAuthError):
        reason = f"authorization failed: {error}"
    else:
        reason = str(error) if isinstance(error, MCPError | ToolError) else format_error(error)
    return f"{reason} (HTTP {status})" if status >= 300 else reason
