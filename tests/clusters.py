"""A real Temporal server, started here."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

HOME = Path(__file__).parent.parent / ".venv" / "temporal" / "bin"  # where .ci/run puts it

# The server's own pauses, which only make a test longer.
BRISK = {
    "history.timerProcessorMaxTimeShift": '"10ms"',  # else no timer is shorter than a second
    "history.transferProcessorMaxPollRPS": 1_000,  # else each hop takes 50 ms
    "history.timerProcessorMaxPollRPS": 1_000,
    "history.transferProcessorUpdateAckInterval": '"1s"',  # else a deletion waits up to 30 s
    "history.visibilityProcessorUpdateAckInterval": '"1s"',
    "history.workflowTaskRetryMaxInterval": '"10ms"',  # else a task's 4th try adds 5 s, then 10
    "system.enableActivityEagerExecution": "true",
    "system.numConsecutiveWorkflowTaskProblemsToTriggerSearchAttribute": 2,  # else five, in 20 s
}


def program():
    return shutil.which("temporal") or shutil.which("temporal", path=HOME)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Cluster:
    """With a `file`, it keeps its workflows across a restart."""

    def __init__(self, file=None, **settings):
        self.port, self._file, self._settings = free_port(), file, settings
        self.address = f"127.0.0.1:{self.port}"

    def start(self):
        command = [program(), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
        command += ["--port", str(self.port), *["--db-filename", self._file] * bool(self._file)]
        for name, value in self._settings.items():
            command += ["--dynamic-config-value", f"{name}={value}"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        env = os.environ | {"GOMAXPROCS": "1"}  # It is as fast, with a third less CPU time.
        self._process = subprocess.Popen(command, env=env, **quiet)
        while "not found for ID" not in self.run("workflow", "describe", "-w", "none").stderr:
            if self._process.poll() is not None:
                raise RuntimeError("the Temporal server did not start")
            time.sleep(0.1)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def run(self, *arguments):
        command = [program(), *arguments, "--address", self.address]
        return subprocess.run(command, capture_output=True, text=True)


@contextlib.contextmanager
def running(file=None, **settings):
    if not program():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("`temporal` is not installed")
    server = Cluster(file, **settings)
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture(scope="session")
def cluster():
    """Its histories are short, so that all but the shortest runs continue as new."""
    with running(**BRISK, **{"limit.historyCount.suggestContinueAsNew": 60}) as server:
        yield server
