"""The two ways to reach an MCP server: a command's standard streams, and a URL.

Arguments, paths and headers can contain secrets, so logs and errors name a server by `label` only.
"""

from __future__ import annotations

import asyncio
import logging
import os
import re
import shlex
import threading
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from clickpen.llm.providers.http_model import is_http_url
from clickpen.runtime.logs import RunFilter

log = logging.getLogger("clickpen.mcp")
log.addFilter(RunFilter())

MAX_EVENT_BYTES = 50_000_000  # The SDK's default limit is too small for a screenshot.

HTTP_STATUSES: ContextVar[list[int]] = ContextVar("statuses")
"""Collects the status of each POST in the current context, because the SDK's errors omit it."""

_LAUNCHER = re.compile(r"(python[\d.]*|node|npx|bunx|uvx|pipx)(\.exe|\.cmd)?")


class StdioTransport:
    """Runs a server as a subprocess, and talks to it over its standard input and output."""

    def __init__(
        self,
        command: str | Sequence[str | os.PathLike[str]],
        env: Mapping[str, str] | None,
        cwd: str | os.PathLike[str] | None,
    ) -> None:
        words = _split(command) if isinstance(command, str) else [os.fspath(w) for w in command]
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
    """Talks to a server at a URL."""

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
    server: str | Sequence[str | os.PathLike[str]],
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
    headers: Mapping[str, str] | None,
) -> MCPTransport:
    if isinstance(server, str) and re.match(r"\s*\w+://", server):
        if env or cwd:
            raise ValueError("env and cwd are for a command, and this MCP server is a URL")
        return StreamableHttpTransport(server.strip(), headers)
    if headers:
        raise ValueError("headers are for a URL, and this MCP server is a command")
    return StdioTransport(server, env, cwd)


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError as error:
        raise ValueError(f"an MCP server's command cannot be read: {error}") from None
