"""A run's updates, shown on standard error as they happen.

A terminal gets states, text, tool calls and results. A log gets calls, results and decisions.
"""

import sys

from rich.console import Console

from clickpen.cli.report import one_line
from clickpen.core.approvals import Decision
from clickpen.core.errors import format_error
from clickpen.core.events import state_name
from clickpen.core.updates import Emitted, Gap, Progress, Retrying, Transition, Update
from clickpen.llm.messages import ToolCall, ToolResult
from clickpen.llm.text import escape_controls

_WIDTH = 300  # of one call, result or value


class Display:
    def __init__(self) -> None:
        self.states = True  # whether a terminal is shown them
        self.out = sys.stdout  # the real one, while the user's code prints to standard error
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._live = self._console.file.isatty()
        self._pieces: list[str] = []
        self._open = False  # whether streamed text has left a line unfinished

    def unseen(self, answer: str) -> str | None:
        """An answer for standard output, unless it has just been streamed to that screen."""
        self.finish()
        streamed, self._pieces = "".join(self._pieces).strip(), []
        return None if streamed and streamed == answer.strip() and self.out.isatty() else answer

    def show(self, update: Update) -> None:
        match update:
            case Emitted(ToolCall(_, name, arguments), path):
                self._line(f"> {name}({arguments})", "cyan", path)
            case Emitted(ToolResult(_, text, error), path):
                self._line(f"{'!' if error else '<'} {text}", "red" if error else "green", path)
            case Emitted(value, path):
                self._line(str(value), "", path)
            case Decision(approved, by=by, why=why):
                verdict = f"{'approved' if approved else 'denied'} by {by or 'a person'}"
                self._line(f"= {verdict}" + f": {why}" * bool(why), "yellow", ())
            case _ if not self._live:
                pass
            case Transition(source, target, _, path) if self.states and source != target:
                self._line(f"[{state_name(target)}]", "dim", path)
            case Progress(str(text)):
                if not self._open:
                    self._pieces, self._open = [], True
                self._pieces.append(text)
                self._console.out(escape_controls(text), end="")
            case Progress(value, _, _, path):
                self._line(str(value), "dim", path)
            case Retrying(error, _, _, wait, path):
                self._line(f"trying again in {wait:.1f} s: {format_error(error)}", "yellow", path)
            case Gap(missed):
                self._pieces = []
                self._line(f"({missed:,} updates skipped)", "dim", ())

    def finish(self) -> None:
        if self._open:
            self._open = False
            self._console.out("")

    def _line(self, text: str, style: str, path: tuple[str, ...]) -> None:
        self.finish()
        text = one_line(text if len(text) <= _WIDTH else f"{text[:_WIDTH]}...")
        self._console.out("  " * len(path) + text, style=style)
