"""Each measurement has a fresh process: of this Python, or of the peers' environment."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

from benchmarks.timing import Figures

HERE = Path(__file__).parent
_NO_TELEMETRY = {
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
    command = [python, "-c", _CALL, function, json.dumps(arguments)]
    done = subprocess.run(
        command, cwd=HERE.parent, env=os.environ | _NO_TELEMETRY, stdout=subprocess.PIPE
    )
    if done.returncode:
        raise SystemExit(f"{function} failed for {arguments}")
    figures: Figures = json.loads(done.stdout.splitlines()[-1])
    return figures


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
    kib = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    return round(int(kib) * 1024 / 1e6, 1)
