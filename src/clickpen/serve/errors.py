"""The errors that a client sees. Each is one line, with no traceback and no credential.

An undeclared exception may quote anything, so a client sees only its class. All other text is
redacted of the secrets in the environment and of whatever looks like a credential.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from starlette.exceptions import HTTPException

from clickpen.core.errors import Crashed, NotRunning, Raised, class_names, redact_passwords
from clickpen.core.questions import WRONG_FORMAT
from clickpen.runtime.logs import log
from clickpen.store import StoreError, Unreadable

MAX_TEXT = 2_000  # characters

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD", re.IGNORECASE)
_CREDENTIAL = re.compile(r"(?i)((?:key|token|secret)=|\bbearer )[^\s&'\"]{8,}|\bsk-[\w-]{8,}")


class ErrorBody(TypedDict):
    type: str
    message: str


class ApiError(Exception):
    """A route raises this to respond with the status and `{"error": {"type", "message"}}`."""

    def __init__(
        self, status: int, type: str, message: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers
        self.body = ErrorBody(type=type, message=redacted_line(message))


def invalid_request(message: str) -> ApiError:
    return ApiError(422, "Invalid", message)


def validation_problem(location: Sequence[object], error: Mapping[str, Any]) -> str:
    """Word one of pydantic's errors without its patterns and its names for a union's members."""
    path = ".".join(str(part) for part in location if "[" not in str(part))
    reason = WRONG_FORMAT if error["type"] == "string_pattern_mismatch" else error["msg"]
    return f"{path}: {reason}" if path else reason


def server_stopping() -> ApiError:
    return ApiError(503, "Unavailable", "the server is stopping: send this again")


def to_api_error(error: Exception) -> ApiError:
    """Return as much of a request's failure as the client may know, and log the rest."""
    match error:
        case ApiError():
            return error
        case HTTPException():
            kind = {401: "Unauthorized", 403: "Forbidden", 404: "NotFound"}.get(error.status_code)
            return ApiError(error.status_code, kind or "Refused", str(error.detail), error.headers)
        case Unreadable():
            return ApiError(409, "Unreadable", str(error))
        case StoreError():
            log.error("a request failed: %s", error)
            return ApiError(503, "Unavailable", "the store cannot be used now: send this again")
    log.error("a request failed", exc_info=error)
    return ApiError(500, "InternalError", "the server failed: its log has the cause")


def error_body(error: BaseException) -> ErrorBody:
    """Describe a run's error or a machine's refusal to a client."""
    match error:
        case Crashed():
            message = error.headline
        case Raised():
            message = f"a task raised {error.type}"
        case NotRunning():  # The rest of its message quotes the run's error.
            message = re.sub(" failed with .*", " failed", str(error), flags=re.DOTALL)
        case _:
            message = str(error)
    return ErrorBody(type=class_names(error)[0], message=redacted_line(message))


def redacted_line(text: str) -> str:
    return redact(text.strip().partition("\n")[0])[:MAX_TEXT]


def redact(text: str) -> str:
    secrets = [v for name, v in os.environ.items() if len(v) >= 8 and _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    head = text[: 2 * MAX_TEXT]  # The patterns do not run in linear time.
    return _CREDENTIAL.sub(r"\1***", redact_passwords(head)) + text[len(head) :]
