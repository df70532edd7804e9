"""The person at the terminal: lines from standard input, and the questions about an approval."""

import asyncio
import contextlib
import getpass
import json
import sys
from typing import Any, TextIO

from clickpen.cli.report import WrongUsage, one_line, spelled, wanted
from clickpen.core.approvals import Approval, Decision, json_arguments
from clickpen.llm.text import escape_controls
from clickpen.threads import invoke

MAX_LINE = 10_000_000  # characters


class Keyboard:
    """Reads only when asked to, and never blocks the event loop."""

    def __init__(self) -> None:
        self.is_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
        self._file: TextIO | None = None
        self._reading: asyncio.Task[str] | None = None  # it outlasts a wait that is cancelled

    async def line(self, prompt: str) -> str | None:
        """The next line, or None at the end of the input. Only a terminal gets the prompt."""
        if sys.stdin is None:
            return None
        if self._file is None:
            # Python cannot exit while a thread is reading from sys.stdin itself.
            number, encoding = sys.stdin.fileno(), sys.stdin.encoding
            self._file = open(number, encoding=encoding, errors="replace", closefd=False)  # noqa: SIM115
        self._show(prompt)
        line, self._reading = "", self._reading or self._read(self._file)
        try:
            line = await asyncio.shield(self._reading)
        finally:
            self._show("" if line.endswith("\n") else "\n")
        self._reading = None
        if len(line.removesuffix("\n")) > MAX_LINE:
            raise WrongUsage(f"a line of input has at most {MAX_LINE:,} characters")
        return line.removesuffix("\n") if line else None

    async def decision(self, approval: Approval, may_leave: bool) -> Decision | None:
        """Ask until there is an answer. None leaves the call waiting."""
        self._discard_typed()
        self._show(f"? {wanted(approval)}\n")
        edited: dict[str, Any] | None = None
        choices = "[a]pprove, [d]eny, [e]dit" + ", [l]ater" * may_leave
        while (said := await self.line(f"  {choices}? ")) is not None:
            match said.strip().lower():
                case "a" | "approve" | "y" | "yes":
                    return Decision(True, by=login(), arguments=edited)
                case "d" | "deny" | "n" | "no":
                    why = await self.line("  Why? (Enter for no reason) ")
                    return Decision(False, by=login(), why=(why or "").strip())
                case "e" | "edit":
                    edited = await self._edit(approval.arguments if edited is None else edited)
                    self._show(f"? {spelled(approval, edited)}\n")
                case "l" | "later" if may_leave:
                    break
        return None

    async def _edit(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Text is typed as it is, and any other value as JSON. Enter keeps a value."""
        edited = dict(arguments)
        for name, value in arguments.items():
            shown = escape_controls(json.dumps(value, ensure_ascii=False))
            while said := await self.line(f"  {one_line(name)} [{shown}]: "):
                try:
                    edited |= json_arguments(
                        {name: said if type(value) is str else json.loads(said)}
                    )
                    break
                except (TypeError, ValueError, RecursionError):
                    self._show('  That is not JSON, such as 12.5, true, null or "text".\n')
        return edited

    def _read(self, file: TextIO) -> asyncio.Task[str]:
        return asyncio.create_task(invoke(file.readline, MAX_LINE + 1))

    def _discard_typed(self) -> None:
        """What was typed before a call was shown is no decision on it."""
        if self._reading and self._reading.done():
            self._reading = None
        if sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)

    def _show(self, text: str) -> None:
        if self.is_terminal:
            print(text, end="", file=sys.stderr, flush=True)


def login() -> str:
    with contextlib.suppress(ImportError, KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return ""
