"""The user's terminal: input, prompts for decisions and answers, a run's updates, and Ctrl-C."""

import asyncio
import contextlib
import getpass
import json
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TextIO, TypeVar

from clickpen.cli.output import Interrupted, WrongUsage, notice, one_line
from clickpen.core.approvals import Approval, Decision, json_arguments
from clickpen.core.errors import format_error
from clickpen.core.events import state_name
from clickpen.core.questions import TEXT, Question, UserAnswer, choice_label, user_answer
from clickpen.core.record import Verdict
from clickpen.core.updates import (
    Emitted,
    Gap,
    Progress,
    Reasoning,
    Retrying,
    ToolProgress,
    Transition,
    Update,
)
from clickpen.executor import DaemonThreadExecutor
from clickpen.flows.orchestrate import Subtask
from clickpen.flows.reflect import Critique
from clickpen.flows.router import Route
from clickpen.flows.team import Speaker
from clickpen.llm.messages import ToolCall, ToolResult
from clickpen.llm.text import escape_controls, with_labels
from clickpen.threads import invoke

T = TypeVar("T")

_MAX_INPUT_CHARS = 10_000_000
_MAX_UPDATE_CHARS = 300
_DECLINE = "/decline"
_SLOW_STOP = 0.5  # After this many seconds, the user is told why the command has not stopped.


class Keyboard:
    """Reads standard input only on demand, and never blocks the event loop."""

    def __init__(self) -> None:
        self.is_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
        self._file: TextIO | None = None
        self._reading: asyncio.Task[str] | None = None  # It outlives a cancelled wait.

    async def read_line(self, prompt: str) -> str | None:
        """Return the next line, or None at the end of input. Only a terminal gets the prompt."""
        if sys.stdin is None:
            return None
        if self._file is None:
            # Python cannot exit while a thread is reading from sys.stdin itself.
            fd, encoding = sys.stdin.fileno(), sys.stdin.encoding
            self._file = open(fd, encoding=encoding, errors="replace", closefd=False)  # noqa: SIM115
        self._print(prompt)
        if self._reading is None:
            self._reading = asyncio.create_task(invoke(self._file.readline, _MAX_INPUT_CHARS + 1))
        line = ""
        try:
            line = await asyncio.shield(self._reading)
        finally:
            self._print("" if line.endswith("\n") else "\n")
        self._reading = None
        if len(line.removesuffix("\n")) > _MAX_INPUT_CHARS:
            raise WrongUsage(f"a line of input has at most {_MAX_INPUT_CHARS:,} characters")
        return line.removesuffix("\n") if line else None

    async def ask_decision(self, approval: Approval, can_defer: bool) -> Decision | None:
        """Prompt until the user decides. Return None if the call is to keep waiting."""
        self._discard_typed()
        self._print(f"? {format_approval(approval)}\n")
        edited: dict[str, Any] | None = None
        choices = "[a]pprove, [d]eny, [e]dit" + (", [l]ater" if can_defer else "")
        while (answer := await self.read_line(f"  {choices}? ")) is not None:
            match answer.strip().lower():
                case "a" | "approve" | "y" | "yes":
                    return Decision(True, by=login_name(), arguments=edited)
                case "d" | "deny" | "n" | "no":
                    why = await self.read_line("  Why? (Enter for no reason) ")
                    return Decision(False, by=login_name(), why=(why or "").strip())
                case "e" | "edit":
                    edited = await self._edit(approval.arguments if edited is None else edited)
                    self._print(f"? {format_call(approval, edited)}\n")
                case "l" | "later" if can_defer:
                    break
        return None

    async def ask_answer(self, question: Question, can_defer: bool) -> UserAnswer | None:
        """Prompt until the answer fits. Return None if the question is to keep waiting."""
        self._discard_typed()
        later = ", or Ctrl-D for later" if can_defer else ""
        self._print(f"? {format_question(question)}\n")
        while (line := await self.read_line(f"  answer (or {_DECLINE}{later})> ")) is not None:
            try:
                return typed_answer(question, line)
            except ValueError as error:
                self._print(f"  {one_line(str(error))}\n")
        return None

    def _discard_typed(self) -> None:
        """Discard what was typed before a prompt was shown, since it is no reply to that prompt."""
        if self._reading and self._reading.done():
            self._reading = None
        if sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)

    async def _edit(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Prompt for each argument, as JSON unless it is a string. An empty line keeps a value."""
        edited = dict(arguments)
        for name, value in arguments.items():
            current = escape_controls(json.dumps(value, ensure_ascii=False))
            while answer := await self.read_line(f"  {one_line(name)} [{current}]: "):
                try:
                    new_value = answer if type(value) is str else json.loads(answer)
                    edited |= json_arguments({name: new_value})
                    break
                except (TypeError, ValueError, RecursionError):
                    self._print('  That is not JSON, such as 12.5, true, null or "text".\n')
        return edited

    def _print(self, text: str) -> None:
        if self.is_terminal:
            print(text, end="", file=sys.stderr, flush=True)


def format_call(approval: Approval, arguments: dict[str, Any] | None = None) -> str:
    """Return the call on one line. It is never truncated, since a person decides on it."""
    text = json.dumps(approval.arguments if arguments is None else arguments, ensure_ascii=False)
    return f"{one_line(approval.name)}({escape_controls(text)})"


def format_approval(approval: Approval) -> str:
    why = f": {one_line(approval.why)}" if approval.why else ""
    return f"{format_call(approval)} needs approval{why}"


def format_question(question: Question) -> str:
    """Return the whole question on one line, with the answers that it takes."""
    text = question.text
    if question.choices:
        text += f" [{' / '.join(map(choice_label, question.choices))}]"
    elif question.schema == {"type": "integer"}:
        text += " [a whole number]"
    elif question.schema == {"type": "number"}:
        text += " [a number]"
    elif question.schema != TEXT:
        text += f" [JSON that fits {json.dumps(question.schema, ensure_ascii=False)}]"
    return one_line(f"{text} (asked again: {question.why})" if question.why else text)


def format_request(request: Approval | Question) -> str:
    if isinstance(request, Approval):
        return format_approval(request)
    return f"{one_line(request.name)} asks: {format_question(request)}"


def typed_answer(question: Question, line: str) -> UserAnswer:
    """Return the answer that a line of input stands for, or raise `ValueError`."""
    return user_answer(question, None if line.strip() == _DECLINE else line, login_name())


def login_name() -> str:
    with contextlib.suppress(ImportError, KeyError, OSError):  # A container's user may be nameless.
        return getpass.getuser()
    return ""


class Display:
    """Shows a run's updates on standard error.

    A log gets tool calls, results, decisions and speakers. A terminal also gets states, text,
    reasoning and progress. A `PartialOutput` is not shown, because its JSON streams in as text.
    """

    def __init__(self, stdout: TextIO) -> None:
        from rich.console import Console

        self._stdout = stdout
        self._console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._is_terminal = self._console.file.isatty()
        self._streamed: list[str] = []
        self._mid_line: type | None = None  # the class of the updates on an unfinished line

    def unless_shown(self, answer: str) -> str | None:
        """Return the answer, or None if it has just been streamed to the same screen."""
        self.end_line()
        text, self._streamed = "".join(self._streamed).strip(), []
        return None if text and text == answer.strip() and self._stdout.isatty() else answer

    def show(self, update: Update) -> None:
        match update:
            case Emitted(ToolCall(_, name, arguments), path):
                self._print(f"> {name}({arguments})", "cyan", path)
            case Emitted(ToolResult(_, text, error, files), path):
                text = with_labels(text, files)
                self._print(f"{'!' if error else '<'} {text}", "red" if error else "green", path)
            case Emitted(Speaker() | Route() | Critique() | Subtask() as event, path):
                self._print(f"* {event}", "magenta", path)
            case UserAnswer(by=by, declined=declined):
                verdict = "declined" if declined else "answered"
                self._print(f"= {verdict} by {by or 'a person'}", "yellow")
            case Emitted(Verdict() as ruled, path):
                self._print(f"= {ruled}", "yellow", path)
            case Emitted(value, path):
                self._print(str(value), "", path)
            case Decision(approved, by=by, why=why):
                verdict = f"{'approved' if approved else 'denied'} by {by or 'a person'}"
                self._print(f"= {verdict}: {why}" if why else f"= {verdict}", "yellow")
            case _ if not self._is_terminal:
                pass
            case Transition(source, target, _, path) if source != target:
                self._print(f"[{state_name(target)}]", "dim", path)
            case Progress(str(text)):
                if self._mid_line is not Progress:
                    self.end_line()
                    self._streamed, self._mid_line = [], Progress
                self._streamed.append(text)
                self._console.out(escape_controls(text), end="")
            case Reasoning(text):
                if self._mid_line is not Reasoning:
                    self.end_line()
                    self._mid_line, text = Reasoning, f"(thinking) {text}"
                self._console.out(escape_controls(text), style="dim italic", end="")
            case ToolProgress(value, _, _, path):
                self._print(f"~ {value}", "dim", path)
            case Progress(value, _, _, path):
                self._print(str(value), "dim", path)
            case Retrying(error, _, _, wait, path):
                self._print(f"trying again in {wait:.1f} s: {format_error(error)}", "yellow", path)
            case Gap(missed):
                self._streamed = []
                self._print(f"({missed:,} updates skipped)", "dim")

    def end_line(self) -> None:
        if self._mid_line:
            self._mid_line = None
            self._console.out("")

    def _print(self, text: str, style: str, path: tuple[str, ...] = ()) -> None:
        self.end_line()
        self._console.out("  " * len(path) + one_line(text, _MAX_UPDATE_CHARS), style=style)


def run_until_signal(work: Callable[[], Coroutine[Any, Any, T]], advice: str = "") -> T:
    """Run `work` on a new event loop. Raise `Interrupted` with `advice` on SIGINT or SIGTERM.

    The first signal cancels the work, so a runtime with a store hands its runs over. The second
    ends its wait for unsafe tasks. The third raises at once, in case the event loop is blocked.
    """
    received: list[int] = []

    async def main() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        # With daemon threads, a tool that hangs in asyncio.to_thread cannot keep the process alive.
        loop.set_default_executor(DaemonThreadExecutor())

        def stop() -> None:
            if task.cancel() and task.cancelling() == 1:
                loop.call_later(
                    _SLOW_STOP, notice, "waiting for work to finish. Ctrl-C cuts it off"
                )

        def on_signal(number: int, frame: object) -> None:
            received.append(number)
            if len(received) > 2:
                raise KeyboardInterrupt
            loop.call_soon_threadsafe(stop)

        previous = {n: signal.signal(n, on_signal) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            return await work()
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    try:
        return asyncio.run(main())
    except (asyncio.CancelledError, KeyboardInterrupt):
        raise Interrupted(received[0] if received else signal.SIGINT, advice) from None
