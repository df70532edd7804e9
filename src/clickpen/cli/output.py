"""Prints a command's result or error, and sets its exit status.

Standard output gets only the result. Whatever the user's code prints goes to standard error.
"""

import contextlib
import json
import logging
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from clickpen.core.approvals import Approval
from clickpen.core.errors import Crashed, format_error, redact_passwords
from clickpen.core.questions import Question
from clickpen.extras import MissingExtra
from clickpen.flows.protocol import ReplyCutOff, TurnLimit
from clickpen.llm.errors import ModelError
from clickpen.llm.text import escape_controls

_EXIT_CODES = {"done": 0, "idle": 0, "failed": 1, "waiting": 3}


class WrongUsage(Exception):
    """The command cannot start. The message says what to do."""


@contextlib.contextmanager
def wrong_usage(*types: type[Exception]) -> Iterator[None]:
    """Turn errors of these types into `WrongUsage`."""
    try:
        yield
    except types as error:
        raise WrongUsage(str(error)) from None


class Interrupted(Exception):
    def __init__(self, signal_number: int, advice: str = "") -> None:
        super().__init__(f"interrupted: {advice}" if advice else "interrupted")
        self.signal_number = signal_number


@dataclass(frozen=True)
class CommandResult:
    output: Any = None  # This is printed with --json, and `text` without it.
    text: str | None = None
    status: Literal["done", "idle", "failed", "waiting"] = "done"
    error: str | None = None
    waiting: Sequence[Approval] = ()
    questions: Sequence[Question] = ()
    id: str | None = None  # This replaces the id that the command was given.


def run_command(
    work: Callable[[], CommandResult], id: str | None = None, as_json: bool = False
) -> NoReturn:
    """Call `work`, print its result or error, and exit."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            result = work()
        exit_code = _EXIT_CODES[result.status]
    except (Exception, KeyboardInterrupt) as error:
        exit_code, message = _exit_code_and_message(error)
        result = CommandResult(status="failed", error=redact_passwords(message))
    if result.error is not None:
        notice(result.error)
    if as_json:
        id = result.id or (id and redact_passwords(id))
        body = {"id": id, "status": result.status, "output": result.output, "error": result.error}
        if result.status == "waiting":
            body |= {"waiting": result.waiting, "questions": result.questions}
        print(json.dumps(jsonable(body)))
    elif result.text is not None:
        print(escape_controls(result.text) if sys.stdout.isatty() else result.text)
    sys.stdout.flush()  # Typer handles a closed pipe here. At exit, it would print a traceback.
    sys.exit(exit_code)


def _exit_code_and_message(error: BaseException) -> tuple[int, str]:
    match error:
        case KeyboardInterrupt():
            return 128 + signal.SIGINT, "interrupted"
        case Interrupted():
            return 128 + error.signal_number, str(error)
        case WrongUsage() | MissingExtra():
            return 2, str(error)
    return 1, error_line(error)


def error_line(error: BaseException) -> str:
    """Return one line for the error. For a bug in the user's machine, first print its traceback."""
    from clickpen.store.errors import StoreError, Unreadable

    root = error.error if isinstance(error, Crashed) else error
    if isinstance(root, TurnLimit) and not isinstance(root, ReplyCutOff):
        return f"{root}: allow more with --max-turns, or max_turns= in code"
    if isinstance(root, ModelError | ReplyCutOff) or isinstance(error, StoreError | Unreadable):
        return str(root)
    if isinstance(error, Crashed):
        headline, _, details = str(error).partition("\n")
        if error.__cause__ is not None:
            sys.stderr.write(escape_controls("".join(traceback.format_exception(error.__cause__))))
        if details:
            print(escape_controls(details), file=sys.stderr)
        return headline
    return format_error(error)


def notice(text: str) -> None:
    """Print one line from the command itself on standard error."""
    print(f"clickpen: {one_line(text)}", file=sys.stderr, flush=True)


def one_line(text: str, width: int | None = None) -> str:
    if width is not None and len(text) > width:
        text = f"{text[:width]}..."
    return escape_controls(" ".join(text.split()))


def jsonable(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    from clickpen.functions import as_data

    match value:  # Pydantic refuses text with a lone surrogate, which a file's name can have.
        case str():
            return value
        case list() | tuple():
            return [jsonable(item) for item in value]
        case dict() if all(isinstance(key, str) for key in value):
            return {key: jsonable(item) for key, item in value.items()}
        case Approval() | Question():
            return jsonable({name: getattr(value, name) for name in value.__slots__})
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=as_data)


def as_text(output: Any) -> str:
    return output if isinstance(output, str) else json.dumps(jsonable(output), ensure_ascii=False)


class EscapingFormatter(logging.Formatter):
    """Escapes control characters, since a run's errors can quote its models, tools and users."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))
