"""Each measurement has a fresh process: of this Python, or of the peers' environment."""

import json
import os
import subprocess
import sys
import venv
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.timing import Figures

HERE = Path(__file__).parent
ROUNDS = 3
_SETTINGS = {
    "PYTHONDONTWRITEBYTECODE": "",  # off, so that only a contender's first process compiles it
    "NO_PROXY": "127.0.0.1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "BURR_TELEMETRY_ENABLED": "false",
    "DO_NOT_TRACK": "1",
}
_CALL = """
import asyncio, json, pkgutil, sys
print(json.dumps(asyncio.run(pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2])))))
"""


def measure(function: str, *arguments: object, python: str = sys.executable) -> Figures:
    """Run the async function `module:name`, and give its result."""
    return script(f"{function}{arguments}", python, _CALL, function, json.dumps(arguments))


def script(name: str, python: str, code: str, *arguments: str) -> Figures:
    """Run code whose last line of output is JSON."""
    command = [python, "-c", code, *arguments]
    done = subprocess.run(
        command, cwd=HERE.parent, env=os.environ | _SETTINGS, stdout=subprocess.PIPE
    )
    if done.returncode:
        raise SystemExit(f"{name} failed")
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    return figures


def in_turns(peers: Iterable[str], once: Callable[[str], Figures]) -> dict[str, list[Figures]]:
    """Each contender's runs. They take turns, so that a change in load falls on all alike."""
    runs: dict[str, list[Figures]] = {name: [] for name in ("clickpen", *peers)}
    for _ in range(ROUNDS):
        for name, done in runs.items():
            done += once(name)["runs"]
    return runs


def contender(workload: str, name: str, floors: Iterable[str] = ()) -> tuple[str, str]:
    """Its function, and the Python to run it in. A floor uses the same libraries as clickpen."""
    module = f"{workload}.ours" if name == "clickpen" else f"peers.{workload}"
    python = sys.executable if name in ("clickpen", *floors) else peers_python()
    return f"benchmarks.{module}:{name.replace('-', '_')}", python


def peers_python() -> str:
    """Makes the environment on first use, and again when its requirements have changed."""
    home, wanted = HERE / "peers" / ".venv", HERE / "peers" / "requirements.txt"
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp, contents = home / "installed.txt", f"{sys.version}\n{wanted.read_text()}"
    if not stamp.exists() or stamp.read_text() != contents:
        print(f"Installing the peers in {home}", file=sys.stderr)
        venv.create(home, clear=True, symlinks=os.name != "nt", with_pip=True)
        install = [str(python), "-m", "pip", "install", "--quiet", "-r", str(wanted)]
        if subprocess.run(install, stdout=sys.stderr).returncode:
            raise SystemExit("the peers could not be installed")
        stamp.write_text(contents)
    return str(python)


def peak_mb(pid: int | str = "self") -> float:
    """From Linux. `getrusage` would count the peak of the process that started this one."""
    return round(mib("VmHWM", pid) * 2**20 / 1e6, 1)


def mib(field: str, pid: int | str = "self") -> float:
    """`VmRSS` is a process's memory now, and `VmHWM` its peak."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024
