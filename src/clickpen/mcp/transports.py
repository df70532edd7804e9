"""The two ways to reach an MCP server, a command and a URL, and the credentials for a URL.

Arguments, paths and headers can contain secrets, so logs and errors name a server by `label` only.
"""

import asyncio
import logging
import os
import re
import shlex
import threading
from collections import deque
from collections.abc import AsyncIterator, Hashable, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import httpx2
from mcp.client.oauth import UserAuth
from mcp.client.stdio import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from clickpen.llm.providers.http_model import is_http_url
from clickpen.runtime.logs import RunFilter

StrPath: TypeAlias = str | os.PathLike[str]

log = logging.getLogger("clickpen.mcp")
log.addFilter(RunFilter())

MAX_EVENT_BYTES = 50_000_000  # The SDK's default limit is too small for a screenshot.
HTTP_STATUSES: ContextVar[list[int]] = ContextVar("statuses")
"""Collects the status of each POST in the current context, because the SDK's errors omit it."""

_LAUNCHER = re.compile(r"(python[\d.]*|node|npx|bunx|uvx|pipx)(\.exe|\.cmd)?")


class Credentials:
    """The headers and the auth of one HTTP session. Two with the same `key` may share a session."""

    def __init__(self, headers: Mapping[str, str] | None, auth: httpx2.Auth | None) -> None:
        if not isinstance(headers, Mapping | None):
            raise TypeError("headers is a dict. For headers that depend on the run, use per_user=")
        if not isinstance(auth, httpx2.Auth | None):
            raise TypeError("auth is an object from mcp.client.oauth, such as BrowserAuth(...)")
        self.headers, self.auth = dict[str, str](), auth
        for name, value in (headers or {}).items():
            if not isinstance(value, str):
                raise TypeError(f"the header {name} must be text, not {type(value).__name__}")
            self.headers[name] = value = value.strip()
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"the header {name} has a line break or a non-ASCII character")

    @classmethod
    def of_user(cls, given: object) -> "Credentials":
        """Read what a `per_user` function has returned."""
        if isinstance(given, httpx2.Auth):
            return cls(None, given)
        if isinstance(given, Mapping) and given:
            return cls(given, None)
        what = "an empty dict" if isinstance(given, Mapping) else type(given).__name__
        raise TypeError(f"per_user must return a dict of headers or an auth object, not {what}")

    @property
    def key(self) -> Hashable:
        # A session keeps its auth alive, so no other object can have the same id meanwhile.
        who: Hashable = id(self.auth)
        if type(auth := self.auth) is UserAuth:  # `OAuthApp.auth` makes a new one for each call.
            app = getattr(auth, "_config", auth)  # Two apps may use one id for different people.
            who = id(app), auth.server_url, auth.user_id, auth.account
        return who, frozenset(self.headers.items())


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
        self.logged: set[str] = set()
        self._parameters = StdioServerParameters(
            command=words[0], args=words[1:], env=dict(env or {}), cwd=Path(cwd) if cwd else None
        )

    @asynccontextmanager
    async def open(self, user: Credentials | None) -> AsyncIterator[Any]:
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

    def __init__(self, url: str, credentials: Credentials) -> None:
        if not is_http_url(url):
            raise ValueError("an MCP server's URL is written like http://localhost:8000/mcp")
        self.label = urlsplit(url).netloc.rpartition("@")[2]
        self._url, self._credentials = url, credentials
        self.logged: set[str] = set()

    @asynccontextmanager
    async def open(self, user: Credentials | None) -> AsyncIterator[Any]:
        """A user's credentials replace the shared ones whole, so they gain nothing from those."""
        credentials = user or self._credentials

        async def record_status(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                HTTP_STATUSES.get([]).append(response.status_code)

        async with (
            httpx2.AsyncClient(
                headers=credentials.headers,
                auth=credentials.auth,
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
    credentials: Credentials,
) -> MCPTransport:
    if isinstance(server, str) and re.match(r"\s*\w+://", server):
        if env or cwd:
            raise ValueError("env and cwd are for a command, and this MCP server is a URL")
        return StreamableHttpTransport(server.strip(), credentials)
    if credentials.auth:
        raise ValueError("auth is for a URL, and this MCP server is a command")
    if credentials.headers:
        raise ValueError("headers are for a URL, and this MCP server is a command")
    return StdioTransport(server, env, cwd)
