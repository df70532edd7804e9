"""What a client is told when something goes wrong. It is one line, with no traceback and no key.

An exception that nobody declared may quote anything, so only its class is told. All other text is
cleared of what looks like a credential, and of those in the environment.
"""

import os
import re
from collections.abc import Mapping

from typing_extensions import TypedDict

from clickpen.core.errors import Crashed, NotRunning, Raised, class_names, redact_passwords

MAX_TEXT = 2_000  # characters

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_CREDENTIAL = re.compile(r"(?i)((?:key|token|secret)=|\bbearer )[^\s&'\"]{8,}|\bsk-[\w-]{8,}")


class Error(TypedDict):
    type: str
    message: str


class Problem(Exception):
    """Raise it in a route, to answer with this status and `{"error": {"type", "message"}}`."""

    def __init__(
        self, status: int, type: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        self.error = Error(type=type, message=one_line(message))


def invalid(message: str) -> Problem:
    return Problem(422, "Invalid", message)


def closing() -> Problem:
    return Problem(503, "Unavailable", "the server is stopping: send this again")


def told(error: BaseException) -> Error:
    """A run's error, or a machine's refusal."""
    match error:
        case Crashed():
            message = error.headline
        case Raised():
            message = f"a task raised {error.type}"
        case NotRunning():  # which goes on to quote the run's error
            message = str(error).partition(" failed with ")[0]
            message += " failed" * (message != str(error))
        case _:
            message = str(error)
    return Error(type=class_names(error)[0], message=one_line(message))


def one_line(text: str) -> str:
    return scrubbed(text.strip().partition("\n")[0])[:MAX_TEXT]


def scrubbed(text: str) -> str:
    secrets = [v for name, v in os.environ.items() if len(v) >= 8 and _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    head = text[: 2 * MAX_TEXT]  # the patterns are not linear
    return _CREDENTIAL.sub(r"\1***", redact_passwords(head)) + text[len(head) :]
