"""Where a server is: a command or a URL, and the SDK's transport to it.

Arguments, paths and headers can hold keys, so a server is only ever named by its `label`.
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
from typing import Any
from urllib.parse import urlsplit

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from clickpen.llm.providers.service import is_http_url
from clickpen.runtime.logs import RunFilter

log = logging.getLogger("clickpen.mcp")
log.addFilter(RunFilter())

MAX_EVENT = 50_000_000  # bytes of one streamed message; the SDK's own limit cuts off a screenshot

STATUSES: ContextVar[list[int]] = ContextVar("statuses")
"""Gets the HTTP status of each request that is sent from here. The SDK's errors leave it out."""

_LAUNCHER = re.compile(r"(python[\d.]*|node|npx|bunx|uvx|pipx)(\.exe|\.cmd)?")


class Command:
    """A program that speaks on its standard input and output."""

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
        self.last_words: deque[str] = deque(maxlen=3)  # on its standard error
        self._parameters = StdioServerParameters(
            command=words[0], args=words[1:], env=dict(env or {}), cwd=Path(cwd) if cwd else None
        )

    @asynccontextmanager
    async def transport(self) -> AsyncIterator[Any]:
        """Its standard error goes to the log: ours may be no file, as in a notebook."""
        self.last_words.clear()
        ours, theirs = os.pipe()
        reader = threading.Thread(target=self._listen, args=[ours], name="clickpen", daemon=True)
        reader.start()
        try:
            with os.fdopen(theirs, "w", encoding="utf-8") as errors:
                async with stdio_client(self._parameters, errors) as streams:
                    yield streams
        finally:
            for _ in range(50):  # not for ever: a process that it started may hold the pipe
                if reader.is_alive():
                    await asyncio.sleep(0.01)

    def _listen(self, pipe: int) -> None:
        secrets = [value for value in (self._parameters.env or {}).values() if len(value) >= 8]
        with os.fdopen(pipe, encoding="utf-8", errors="replace") as errors:
            while line := errors.readline(10_000):
                for secret in secrets:
                    line = line.replace(secret, "***")
                if line := line.strip():
                    self.last_words.append(line[:300])
                    log.info("%s: %s", self.label, line)


class Url:
    """A streamable HTTP endpoint."""

    last_words: Sequence[str] = ()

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
    async def transport(self) -> AsyncIterator[Any]:
        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST":
                STATUSES.get([]).append(response.status_code)

        async with (
            httpx2.AsyncClient(
                headers=self._headers,
                timeout=httpx2.Timeout(30, read=None),  # how long a tool may take is the agent's
                event_hooks={"response": [note]},
            ) as http,
            streamable_http_client(
                self._url,
                http_client=http,
                max_sse_event_size=MAX_EVENT,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


def address_of(
    server: str | Sequence[str | os.PathLike[str]],
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
    headers: Mapping[str, str] | None,
) -> Command | Url:
    if isinstance(server, str) and re.match(r"\s*\w+://", server):
        if env or cwd:
            raise ValueError("env and cwd are for a command, and this MCP server is a URL")
        return Url(server.strip(), headers)
    if headers:
        raise ValueError("headers are for a URL, and this MCP server is a command")
    return Command(server, env, cwd)


def _split(command: str) -> list[str]:
    try:
        return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)
    except ValueError as error:
        raise ValueError(f"an MCP server's command cannot be read: {error}") from None
