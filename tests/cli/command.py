"""Runs the command as a user does: in a process of its own, or at a terminal."""

import contextlib
import os
import subprocess
import sys

import pytest

COMMAND = [sys.executable, "-m", "clickpen"]

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and terminals")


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


@contextlib.contextmanager
def started(*arguments, term="dumb", **streams):
    """The command in the background. It is killed if it outlasts the block."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command, env = [*COMMAND, *map(str, arguments)], environment(TERM=term)
    with subprocess.Popen(command, **pipes | streams, encoding="utf-8", env=env) as process:
        try:
            yield process
        finally:
            process.kill()


def hear(process, text):
    """Wait until a process has written this to standard error."""
    heard = []
    for line in process.stderr:
        if text in line:
            return
        heard.append(line)
    raise AssertionError(f"{text!r} never came: {heard}")


class Terminal:
    def __init__(self, process, end):
        self.process, self.screen, self._end, self._seen = process, "", end, 0

    def expect(self, text, then=None):
        """Wait for this on the screen, after what was last expected, and then type."""
        while (at := self.screen.find(text, self._seen)) < 0:
            try:
                piece = os.read(self._end, 4096)
            except OSError:  # Linux ends a terminal's output with EIO
                piece = b""
            assert piece, f"{text!r} never came: {self.screen}"
            self.screen += piece.decode()
        self._seen = at + len(text)
        if then:
            os.write(self._end, then.encode())


@contextlib.contextmanager
def terminal(*arguments, term="dumb"):
    ours, theirs = os.openpty()
    try:
        streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
        with started(*arguments, term=term, **streams) as process:
            os.close(theirs)
            yield Terminal(process, ours)
    finally:
        os.close(ours)
