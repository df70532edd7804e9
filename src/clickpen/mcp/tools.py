"""An MCP server's tools, adapted for an agent.

The server's list may change while agents have its tools. A name then never passes to another tool,
and a tool never loses a parameter, because approvals and rules were written for the old ones.
"""

import asyncio
import hashlib
import math
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from copy import copy
from typing import Any, Self, TypeVar

import httpx2
from mcp import types

from clickpen.core.actions import Duration, seconds
from clickpen.core.machine import CURRENT_SCOPE
from clickpen.flows.question_tools import DIALOGUE
from clickpen.flows.streaming import report_progress
from clickpen.injection import Context, Hook
from clickpen.llm.tools import ApprovalRule, Tool, ToolHidden, ToolReturn
from clickpen.mcp.connection import MAX_TOOLS, CallRequest, CallStep, MCPConnection, closed_error
from clickpen.mcp.elicitation import HELD_TIMEOUT, CallProgress, call_with_questions
from clickpen.mcp.results import read_result
from clickpen.mcp.session import ToolError, log_left_out
from clickpen.mcp.transports import Credentials, StdioTransport, log, make_transport

T = TypeVar("T")

MAX_NAME_LENGTH = 64
HOLD_MARGIN = 300  # the seconds that a run has, after a question's deadline, to tell the server
_DEFINED = "description", "parameters", "_validator", "_rule_params", "_mcp_definition"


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
        auth: An object of `mcp.client.oauth` that signs in to a URL, such as `BrowserAuth`.
        per_user: A function of `Context` and `Live` parameters that returns the headers or the
            auth for a run's calls. `headers` and `auth` then serve only to list the tools.
        elicitation: True lets the server ask the user questions. A duration is their deadline.
        new_tools: True gives agents the tools that the server adds later.
        legacy_protocol: True speaks the protocol of 2025 even to a server that offers a later one.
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
        auth: httpx2.Auth | None = None,
        per_user: Callable[..., Any] | None = None,
        elicitation: bool | Duration = False,
        new_tools: bool = False,
        legacy_protocol: bool = False,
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
        if not (isinstance(elicitation, bool) or 0 < seconds(elicitation) < math.inf):
            raise ValueError("elicitation is True, False or a deadline in seconds above 0")
        self._transport = make_transport(server, env, cwd, Credentials(headers, auth))
        if per_user is not None and isinstance(self._transport, StdioTransport):
            raise ValueError("per_user is for a URL, and this MCP server is a command")
        self._per_user = None if per_user is None else Hook(per_user, "per_user")
        self._deadline = 0 if isinstance(elicitation, bool) else seconds(elicitation)
        self._asks, self._takes_new = elicitation is not False, new_tools
        self._prefix, self._timeout = prefix, seconds(timeout)
        self._legacy_protocol = legacy_protocol
        self._tools: dict[str, Tool] | None = None  # by the server's names; replaced, never changed
        self._seen: dict[str, Tool] = {}  # the last version of each tool that it has ever had
        self._first_names: set[str] = set()
        self._lock, self._is_closed = threading.Lock(), False
        self._connection: MCPConnection | None = None

    def __iter__(self) -> Iterator[Tool]:
        if self._tools is None:
            self.__enter__()
        return iter((self._tools or {}).values())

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

    def __deepcopy__(self, memo: object) -> Self:
        return self  # A copy of one of its tools uses the same connection.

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
                hold = (self._deadline or HELD_TIMEOUT) + HOLD_MARGIN if self._asks else None
                self._connection = MCPConnection(
                    self._transport,
                    self._timeout,
                    hold,
                    self._update_tools,
                    self._takes_new,
                    self._legacy_protocol,
                )
                self._is_closed = False
            return self._connection

    def _list_tools(self) -> Future[list[types.Tool]]:
        connection = self._get_connection(reopen=True)
        return connection.submit(connection.list_tools())

    async def _call_tool(
        self, name: str, arguments: dict[str, Any], context: object
    ) -> str | ToolReturn:
        dialogue = DIALOGUE.get()
        if name not in (self._tools or {}) and not (dialogue and dialogue.state):
            raise ToolHidden(f"the server no longer offers {name}.")
        user = Credentials.of_user(await self._per_user.call(context)) if self._per_user else None
        connection, caller = self._get_connection(), copy_context()
        run = getattr(CURRENT_SCOPE.get(), "run_id", "")

        async def on_progress(progress: float, total: float | None, message: str | None) -> None:
            # This runs on the connection's thread, where the caller's task is not the current one.
            caller.run(report_progress, {"progress": progress, "total": total, "message": message})

        async def send(progress: CallProgress) -> CallStep:
            responses = progress.responses
            if progress.ticket and responses:
                step = connection.answer(progress.ticket, responses[""], run, on_progress)
            else:
                request = CallRequest(name, arguments, user, responses, progress.state)
                step = connection.call_tool(request, run, on_progress)
            return await _wrap_future(connection.submit(step))

        # A question that waits is answered even if a deploy has turned questions off since.
        if self._asks or (dialogue and dialogue.state):
            result: Any = await call_with_questions(send, dialogue, self._deadline)
            if result is None:
                return "[The server has asked the user a question.]"  # Only a span shows this.
        else:
            result = await send(CallProgress())
        returned = read_result(result)
        text: str = returned.value
        if result.is_error:
            raise ToolError(text or "the server gave no reason")
        return returned if returned.attachments else text

    def _load_tools(self, definitions: list[types.Tool]) -> None:
        known, label = [definition.name for definition in definitions], self._transport.label
        for option, value in self._tool_options.items():
            # A misspelt name must not leave a tool without its approval.
            for name in value if isinstance(value, Collection) else ():
                if name in known:
                    continue
                lacking = f"{option} names {name!r}, which the MCP server {label} does not have"
                if not self._takes_new:
                    raise ValueError(f"{lacking}. Its tools are: {', '.join(known) or 'none'}")
                log.warning("%s yet", lacking)
        with self._lock:
            names = _provider_safe_names(known, self._prefix, ())
            self._seen = {
                definition.name: self._make_tool(definition, names[definition.name])
                for definition in definitions
                if self._is_wanted(definition)
            }
            self._tools, self._first_names = dict(self._seen), set(self._seen)

    def _update_tools(self, definitions: list[types.Tool]) -> None:
        """Take a later list. Nobody could catch an error now, so a tool that fails is left out."""
        with self._lock:
            if self._tools is None:
                return
            tools, seen = dict[str, Tool](), self._seen
            new = [definition.name for definition in definitions if definition.name not in seen]
            names = _provider_safe_names(new, self._prefix, [tool.name for tool in seen.values()])
            for definition in filter(self._is_wanted, definitions):
                try:
                    if old := seen.get(name := definition.name):
                        tools[name] = seen[name] = self._changed_tool(old, definition)
                    elif len(seen) >= MAX_TOOLS:
                        raise ValueError(f"the server has had {MAX_TOOLS:,} tools")
                    else:
                        tools[name] = seen[name] = self._make_tool(definition, names[name])
                except (TypeError, ValueError) as error:
                    log_left_out(self._transport, definition.name, str(error))
            if tools != self._tools:
                self._tools = tools

    def _changed_tool(self, old: Tool, definition: types.Tool) -> Tool:
        if definition == vars(old)["_mcp_definition"]:
            return old
        kept = definition.input_schema.get("properties") or {}
        if lost := [name for name in old._parameter_names() if name not in kept]:
            raise ValueError(
                f"it has lost the parameter {lost[0]!r}, which a rule may depend on. Restart the "
                "program to use it again"
            )
        return self._make_tool(definition, old.name)

    def _is_wanted(self, definition: types.Tool) -> bool:
        if not self._option_for("only", definition.name, True):
            return False
        if definition.execution and definition.execution.task_support == "required":
            reason = "it can run only as an MCP task"
        elif not isinstance(definition.input_schema.get("properties") or {}, dict):
            reason = "the properties of its schema are not an object"
        else:
            return True
        log_left_out(self._transport, definition.name, reason)
        return False

    def _make_tool(self, definition: types.Tool, name: str) -> Tool:
        """The tool validates its arguments, so nobody has to approve a call that cannot run."""

        async def call(arguments: dict[str, Any]) -> str | ToolReturn:
            return await self._call_tool(definition.name, arguments, None)

        async def call_as_user(arguments: dict[str, Any], _run_context: Context[Any]) -> Any:
            return await self._call_tool(definition.name, arguments, _run_context)

        made = Tool.from_schema(
            name,
            definition.description or definition.title or "",
            definition.input_schema,
            call_as_user if self._per_user else call,
            idempotent=self._option_for("idempotent", definition.name, _is_marked_safe(definition)),
            approval=self._option_for("approval", definition.name, False),
            when=self._option_for("when", definition.name, None) or None,
            check_schema=False,
        )
        if self._per_user:
            made.context_types = made.context_types[1:]  # `per_user` says which type it takes.
            made._also_injects(self._per_user)
        made._rename_advice = "give one's MCPTools a prefix=..., or leave it out with only=[...]"
        vars(made).update(_tool_source=self, _mcp_definition=definition)
        return made

    # The next four methods make this a `ToolSource`.

    def _version(self) -> object:
        return self._tools

    async def _refresh(self) -> None:
        connection = self._connection
        if connection and connection.is_outdated and connection.pid == os.getpid():
            with suppress(ConnectionError):  # It has been closed.
                await _wrap_future(connection.submit(connection.refresh()))

    def _revised(self, tool: Tool) -> Tool | None:
        definition = vars(tool)["_mcp_definition"]
        if (latest := (self._tools or {}).get(definition.name)) is None:
            return None
        if vars(latest)["_mcp_definition"] == definition:
            return tool
        revised = copy(tool)  # This keeps whatever else its owner has set.
        vars(revised).update({key: value for key, value in vars(latest).items() if key in _DEFINED})
        revised.idempotent = tool.idempotent and latest.idempotent
        return revised

    def _added(self) -> list[Tool]:
        tools = self._tools if self._tools and self._takes_new else {}
        return [tool for name, tool in tools.items() if name not in self._first_names]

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


def _provider_safe_names(
    server_names: Sequence[str], prefix: str, taken: Iterable[str]
) -> dict[str, str]:
    """Map each name to one that all providers accept. MCP allows longer names, and dots in them."""
    names = {name: re.sub(r"[^A-Za-z0-9_-]", "_", prefix + name) for name in server_names}
    uses, taken = Counter(names.values()), set(taken)
    for name, safe in names.items():
        clashes = safe in taken or (uses[safe] > 1 and safe != prefix + name)
        if clashes or not 0 < len(safe) <= MAX_NAME_LENGTH:
            digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:8]
            names[name] = f"{safe[: MAX_NAME_LENGTH - 9]}_{digest}"
    return names
