"""How every command ends: its result or its error, and the exit status.

Standard output gets the result and nothing else, so whatever the user's own code prints goes to
standard error.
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
from clickpen.extras import MissingExtra
from clickpen.flows.protocol import TurnLimit
from clickpen.llm.errors import ModelError
from clickpen.llm.text import escape_controls

_EXITS = {"done": 0, "idle": 0, "failed": 1, "waiting": 3}


class WrongUsage(Exception):
    """The command cannot start. The message says what to do."""


@contextlib.contextmanager
def wrong_usage(*kinds: type[Exception]) -> Iterator[None]:
    """In this block, errors of these kinds are about what the user typed."""
    try:
        yield
    except kinds as error:
        raise WrongUsage(str(error)) from None


class Interrupted(Exception):
    """A signal ended the command."""

    def __init__(self, number: int, advice: str = "") -> None:
        super().__init__("interrupted" + f": {advice}" * bool(advice))
        self.number = number


@dataclass(frozen=True)
class Report:
    """`output` is for `--json`, and `text` for standard output without that."""

    output: Any = None
    text: str | None = None
    status: Literal["done", "idle", "failed", "waiting"] = "done"
    error: str | None = None
    waiting: Sequence[Approval] = ()
    id: str | None = None  # if it is not the one that the command was given


def conclude(work: Callable[[], Report], id: str | None, as_json: bool) -> NoReturn:
    """Do a command's work, print what came of it, and exit."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            report = work()
        status = _EXITS[report.status]
    except (Exception, KeyboardInterrupt) as error:
        status, problem = _diagnose(error)
        report = Report(status="failed", error=redact_passwords(problem))
    if report.error is not None:
        say(report.error)
    if as_json:
        id = report.id or (id and redact_passwords(id))
        told = {"id": id, "status": report.status, "output": report.output, "error": report.error}
        print(json.dumps(jsonable(told | ({"waiting": report.waiting} if report.waiting else {}))))
    elif report.text is not None:
        print(escape_controls(report.text) if sys.stdout.isatty() else report.text)
    sys.stdout.flush()  # here, where a closed pipe is still met without a traceback
    sys.exit(status)


def _diagnose(error: BaseException) -> tuple[int, str]:
    match error:
        case KeyboardInterrupt():
            return 128 + signal.SIGINT, "interrupted"
        case Interrupted():
            return 128 + error.number, str(error)
        case WrongUsage() | MissingExtra():
            return 2, str(error)
    return 1, trouble(error)


def trouble(error: BaseException) -> str:
    """One line for the error. A bug in the user's own machine gets its traceback before that."""
    from clickpen.store.errors import StoreError, Unreadable

    root = error.error if isinstance(error, Crashed) else error
    if isinstance(root, TurnLimit):
        return f"{root}: allow more with --max-turns, or max_turns= in code"
    if isinstance(root, ModelError) or isinstance(error, StoreError | Unreadable):
        return str(root)
    if isinstance(error, Crashed):
        headline, _, rest = str(error).partition("\n")
        if (cause := error.__cause__) is not None:
            print(
                escape_controls("".join(traceback.format_exception(cause))), end="", file=sys.stderr
            )
        if rest:
            print(escape_controls(rest), file=sys.stderr)
        return headline
    return format_error(error)


def say(text: str) -> None:
    """One line from the command itself, on standard error."""
    print(f"clickpen: {one_line(text)}", file=sys.stderr, flush=True)


def one_line(text: str) -> str:
    return escape_controls(" ".join(text.split()))


def spelled(approval: Approval, arguments: dict[str, Any] | None = None) -> str:
    """A call in full, on one line, for a person to decide on."""
    shown = json.dumps(approval.arguments if arguments is None else arguments, ensure_ascii=False)
    return f"{one_line(approval.name)}({escape_controls(shown)})"


def wanted(approval: Approval) -> str:
    why = f": {one_line(approval.why)}" * bool(approval.why)
    return f"{spelled(approval)} needs approval{why}"


def jsonable(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    match value:  # pydantic refuses text with a lone surrogate, which a file's name can have
        case str():
            return value
        case list() | tuple():
            return [jsonable(item) for item in value]
        case dict() if all(isinstance(key, str) for key in value):
            return {key: jsonable(item) for key, item in value.items()}
        case Approval():
            return jsonable({name: getattr(value, name) for name in value.__slots__})
    return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=list)


def as_text(output: Any) -> str:
    return output if isinstance(output, str) else json.dumps(jsonable(output), ensure_ascii=False)


class HarmlessLog(logging.Formatter):
    """A run's errors can quote its models, tools and users."""

    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))
