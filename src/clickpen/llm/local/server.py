"""Starts one llama.cpp server for each model file and settings, and stops them all at exit.

A server runs in its own process because llama.cpp aborts on some bad files, writes to the terminal,
handles signals and cannot be interrupted while it loads.
"""

import atexit
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import httpx2

from clickpen.executor import DaemonThreadExecutor
from clickpen.llm.errors import ModelError
from clickpen.llm.providers.openai_chat import CHAT
from clickpen.llm.providers.transport import Endpoint

LOAD_SECONDS = 600.0

_WORKER = Path(__file__).with_name("worker.py")
# The server drops idle connections, which would fail the next request.
_SERVICE = replace(CHAT, borrows_sdk=True, headers={"Connection": "close"})


class LlamaServer:
    """A server process. `native_tools` is True if its chat template can express tool calls."""

    def __init__(self, path: Path, context_size: int, threads: int) -> None:
        key = secrets.token_urlsafe(32)
        settings = {"path": str(path), "key": key, "context_size": context_size, "threads": threads}
        with ExitStack() as cleanup:
            self._log = cleanup.enter_context(tempfile.TemporaryFile())
            self.process = process = subprocess.Popen(
                [sys.executable, "-P", _WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                bufsize=0,
                start_new_session=True,  # The program may handle a Ctrl-C and carry on.
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            assert process.stdin and process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(settings).encode() + b"\n")
            reading = DaemonThreadExecutor().submit(process.stdout.readline)
            try:
                self.address = reading.result(LOAD_SECONDS).decode().strip()
            except TimeoutError:
                raise ModelError(
                    f"llama.cpp did not load {path} in {LOAD_SECONDS:g} s: "
                    "check that its disk responds, and that it fits in memory"
                ) from None
            if not self.address:
                raise ModelError(
                    f"cannot load {path} ({self.exit_reason()}): "
                    "check that it is a whole GGUF file of a chat model, and that it fits in memory"
                )
            url, headers = f"{self.address}/props", {"Authorization": f"Bearer {key}"}
            props = httpx2.get(url, headers=headers, trust_env=False, timeout=60).json()
            caps = props["chat_template_caps"]
            self.native_tools: bool = caps["supports_tools"] and caps["supports_tool_calls"]
            self.endpoint = Endpoint(_SERVICE, f"{self.address}/v1", key)
            self.stop = cleanup.pop_all().close

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def is_exiting(self) -> bool:
        """Return True if the process ends within a second. Its sockets close just before that."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        return not self.running

    def exit_reason(self) -> str:
        """Return the first error that the ended process logged, or else its exit status."""
        status = self.process.wait()
        self._log.seek(0)
        log = self._log.read().decode(errors="replace")
        match = re.search(r"^(?:[\d.]+ E |\w+Error: |.*GGML_ASSERT)(.+)", log, re.MULTILINE)
        reason = " ".join(match[1].split())[:200] if match else f"exit status {status}"
        return f"llama.cpp: {reason}"


_servers: dict[tuple[Path, int, int], LlamaServer] = {}
_servers_lock = threading.Lock()


def serve(path: Path, context_size: int, threads: int) -> LlamaServer:
    """Return the server for this file and these settings, starting it unless it is running."""
    settings = path, context_size, threads
    with _servers_lock:
        if (server := _servers.get(settings)) and not server.running:
            _servers.pop(settings).stop()
        if settings not in _servers:
            _servers[settings] = LlamaServer(*settings)
        return _servers[settings]


def default_threads() -> int:
    """Return half of the usable processors, and at most 8.

    llama.cpp's threads wait for each other at every layer, so one that loses its processor to
    another program stalls them all.
    """
    usable = os.cpu_count() or 1
    if sys.platform == "linux":
        usable = len(os.sched_getaffinity(0))
    return min(8, max(1, usable // 2))


@atexit.register
def _stop_all() -> None:
    for server in list(_servers.values()):
        server.stop()
