"""A server's tools, as an agent takes them.

An agent's tools are part of its configuration, which a step reads and which never changes. So a
server's list is read once, before the agent is made.
"""

from __future__ import annotations

import asyncio
import math
import os
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from mcp import types

from clickpen.core.actions import Duration, seconds
from clickpen.llm.tools import Rule, Tool
from clickpen.mcp.address import address_of
from clickpen.mcp.link import Link, closed
from clickpen.mcp.remote import RemoteTool, names_for

T = TypeVar("T")


class MCPTools:
    """The tools of one MCP server: `ReAct(tools=[*MCPTools("mcp-server-time")])`.

    It connects when it is entered or first iterated over, and raises `ConnectionError` if it
    cannot. The server's process is gone after `with` or `async with`, or else when Python exits.

    Args:
        server: A command, as one string or as its words; or a streamable HTTP server's URL.
        prefix: Goes before each name, to tell two servers' tools apart.
        only: The tools to take. Here and below, a tool has the name that the server gives it.
        approval: Which tools a person must approve: all, those named, or by each one's rule.
        idempotent: Which are harmless to run twice. By default, those that the server marks so.
        env: A command's variables, beside the few that it inherits, such as PATH and HOME.
        cwd: A command's folder.
        headers: For each request to a URL, such as Authorization.
        timeout: How long connecting may take, and listing the tools. A call's limit is the agent's.
    """

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        prefix: str = "",
        only: Collection[str] | None = None,
        approval: bool | Collection[str] | Mapping[str, Rule] = False,
        idempotent: bool | Collection[str] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: Duration = 60,
    ) -> None:
        self._choices = {"only": only, "approval": approval, "idempotent": idempotent}
        for option, chosen in self._choices.items():
            if isinstance(chosen, str) or not isinstance(chosen, Collection | bool | None):
                raise TypeError(f'{option} takes the names of tools, as in {option}=["NAME"]')
        if not 0 < seconds(timeout) < math.inf:
            raise ValueError("timeout is a number of seconds above 0")
        self._address, self._timeout = address_of(server, env, cwd, headers), seconds(timeout)
        self._prefix = prefix
        self._tools: list[Tool] | None = None
        self._lock, self._is_closed = threading.Lock(), False
        self._link: Link | None = None

    def __iter__(self) -> Iterator[Tool]:
        if self._tools is None:
            self.__enter__()
        return iter(self._tools or ())

    def __enter__(self) -> Self:
        try:
            self._take(self._list().result())
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        try:
            self._take(await _heard(self._list()))
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        gone = _heard(self._close())
        interrupted: asyncio.CancelledError | None = None
        while not gone.done():  # the wait has a bound, and no cancellation may leave a process
            try:
                await asyncio.wait([gone])
            except asyncio.CancelledError as error:
                interrupted = error
        if interrupted:
            raise interrupted

    def close(self) -> None:
        """End the connection, and wait until the server's process is gone. Later calls fail."""
        self._close().result()

    def __repr__(self) -> str:
        return f"MCPTools({self._address.label})"

    def _close(self) -> Future[None]:
        with self._lock:
            self._is_closed = True
            if self._link and self._link.pid == os.getpid():
                return self._link.close()
        (nothing := Future[None]()).set_result(None)
        return nothing

    def _linked(self, reopen: bool = False) -> Link:
        with self._lock:
            if self._is_closed and not reopen:
                raise closed(self._address)
            if self._is_closed or self._link is None or self._link.pid != os.getpid():
                self._link, self._is_closed = Link(self._address, self._timeout), False
            return self._link

    def _list(self) -> Future[list[types.Tool]]:
        link = self._linked(reopen=True)
        return link.submit(link.tools())

    async def _call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        link = self._linked()
        return await _heard(link.submit(link.call(name, arguments)))

    def _take(self, listed: list[types.Tool]) -> None:
        known = [each.name for each in listed]
        for option, chosen in self._choices.items():
            # A misspelt name must not leave a tool without its approval.
            if isinstance(chosen, Collection) and (
                lacking := [n for n in chosen if n not in known]
            ):
                raise ValueError(
                    f"{option} names {lacking[0]!r}, which the MCP server {self._address.label} "
                    f"does not have. Its tools are: {', '.join(known) or 'none'}"
                )
        names = names_for(known, self._prefix)
        self._tools = [
            RemoteTool(
                each,
                names[each.name],
                self._call,
                self._chosen("idempotent", each.name, _is_marked_safe(each)),
                self._chosen("approval", each.name, False),
            )
            for each in listed
            if self._chosen("only", each.name, True)
        ]

    def _chosen(self, option: str, name: str, default: bool) -> Any:
        chosen = self._choices[option]
        if isinstance(chosen, Mapping):
            return chosen.get(name, False)
        if isinstance(chosen, Collection):
            return name in chosen
        return default if chosen is None else chosen


def _heard(future: Future[T]) -> asyncio.Future[T]:
    """From the link's thread. A test's virtual time must not jump ahead while that works."""
    loop, wrapped = asyncio.get_running_loop(), asyncio.wrap_future(future)
    if expect := getattr(loop, "expect_from_thread", None):
        expect(wrapped)
    return wrapped


def _is_marked_safe(tool: types.Tool) -> bool:
    hints = tool.annotations
    return bool(hints and (hints.read_only_hint or hints.idempotent_hint))
