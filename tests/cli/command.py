"""Runs the command in a process of its own, as a user does."""

import os
import subprocess
import sys

COMMAND = [sys.executable, "-m", "clickpen"]


def environment(**more):
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("OPENAI_", "CLICKPEN_"))}
    return kept | {"PYTHONIOENCODING": "utf-8"} | more


def clickpen(*arguments, cwd=None, **env):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        cwd=cwd,
        env=environment(**env),
    )


def one_line(done, status):
    """The single line of an error."""
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    (line,) = done.stderr.splitlines()
    return line
