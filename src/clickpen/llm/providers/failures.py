"""What a request's failure means: whether it may pass, and one line that says what to do.

The SDKs' exceptions quote the server, which may quote the key. So all that is repeated here passes
through `quoted`.
"""

import math
import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote

import httpx2

from clickpen.llm.errors import ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.providers.service import Service

_QUOTE_LIMIT = 300
_SHORTEN = "shorten the chain, or use a larger context size"
_CREDENTIALS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")
# The openai SDK removes credentials from its errors, so a token that it fetched is told by form.
_TOKEN = re.compile(r"\beyJ[\w-]+\.[\w.-]+|(?<=Bearer )[\w.~+/=-]{16,}")
_SECRET_HEADER = re.compile("auth|key|token|secret", re.IGNORECASE)

# These match an error's type and codes. In the middle of a stream, there is no status to go by.
_NO_QUOTA = re.compile("insufficient_quota|enforced_spend_limit_reached|billing_error")
_BAD_KEY = re.compile("invalid_api_key|authentication_error")
_LASTING = re.compile(
    "invalid|permission|not_found|policy|image|mismatch|validation|denied|badrequest", re.IGNORECASE
)
# These match its message too, since most servers have no code for them.
_TOO_LONG = re.compile(
    "context_length_exceeded|exceed_context_size|maximum context length|prompt is too long"
)
_NO_IMAGES = re.compile("image input is not supported|not support multimodal")  # sent as a 500


class Failures:
    """The errors of one request."""

    def __init__(
        self, service: Service, url: SplitResult, key: str, client: object, model: str
    ) -> None:
        self._service, self._key, self._client, self._model = service, key, client, model
        self.where = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}".rstrip("/")
        password = url.password or url.username or ""
        self._secrets = {key, password, unquote(password), *dict(parse_qsl(url.query)).values()}

    def hide(self, headers: Mapping[str, str]) -> None:
        """Learn the secrets in a request's headers, such as a token that a client has fetched."""
        for name, value in headers.items():
            if _SECRET_HEADER.search(name):
                self._secrets.add(value.removeprefix("Bearer "))

    def of(self, error: Exception, sdk: Any) -> ModelError:
        """The meaning of what an SDK raised."""
        if isinstance(error, sdk.APIError):
            self.hide(error.request.headers)
        if isinstance(error, sdk.APITimeoutError | httpx2.TimeoutException):
            return ModelUnavailable(f"{self.where} did not answer in time: check it and try again")
        if isinstance(error, httpx2.InvalidURL):
            return ModelError(f"{self.where} is not a valid URL: check the base URL")
        if isinstance(error, sdk.APIConnectionError | httpx2.HTTPError | ConnectionError):
            cause = error.__cause__ or error
            return ModelUnavailable(
                f"cannot reach {self.where} ({self.quoted(str(cause) or type(cause).__name__)}): "
                + self._service.if_unreachable
            )
        if isinstance(error, sdk.APIStatusError) and error.status_code != 200:
            return self.answered(error.status_code, error.body, error.response.headers)
        if isinstance(error, sdk.APIError):
            return self.answered(None, error.body, {})
        return ModelError(
            f"the client for {self.where} failed ({type(error).__name__}: {self.quoted(error)}): "
            "check its settings and credentials"
        )

    def answered(self, status: int | None, body: object, headers: Mapping[str, str]) -> ModelError:
        """The meaning of an error that the server sent."""
        code, kinds, message = _read(body)
        status = status or (int(code) if re.fullmatch(r"[45]\d\d", code) else None)
        detail = f" ({self.quoted(message)})" if message else ""
        said = f"{self.where} answered {status or 'with an error'}{detail}"
        if advice := self._advice(status, kinds, message):
            return (ChainTooLong if advice == _SHORTEN else ModelError)(f"{said}: {advice}")
        passing = (
            status in (408, 409, 429) or status >= 500 if status else not _LASTING.search(kinds)
        )
        if {"true": True, "false": False}.get(headers.get("x-should-retry", ""), passing):
            return ModelUnavailable(f"{said}: try again later", _retry_after(headers))
        return ModelError(f"{said}: check the model's options, the tools and the chain")

    def _advice(self, status: int | None, kinds: str, message: str) -> str | None:
        """What to do about an error that is known to last."""
        if status == 402 or _NO_QUOTA.search(kinds):
            return "check the account's plan and billing"
        if status == 413 or _TOO_LONG.search(f"{kinds} {message}"):
            return _SHORTEN
        if _NO_IMAGES.search(message):
            return "use a model that takes images"
        if status == 401 or _BAD_KEY.search(kinds):
            if self._client:
                return "check the client's credentials"
            verb = "check the key in" if self._key else "it needs a key, so set"
            return f"{verb} {self._service.key_variable} or api_key"
        if status == 403:
            return "check that the key may use this model"
        if "/v1/responses" in message and self._service.path == "/chat/completions":
            return f"name the model openai:{self._model}"
        if status in (404, 405):
            return self._service.if_not_found.replace("{model}", self._model)
        return None

    def quoted(self, said: object) -> str:
        """What a server or library said, as one short line without our secrets."""
        text = _TOKEN.sub("***", str(said))
        held = (getattr(self._client, name, None) for name in _CREDENTIALS)
        secrets = {secret for secret in (*self._secrets, *held) if isinstance(secret, str)} - {""}
        for secret in sorted(secrets, key=len, reverse=True):
            # A placeholder such as "x" is hidden only as a word, or nothing would be readable.
            pattern = re.escape(secret) if len(secret) > 7 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "***", text)
        text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return text if len(text) <= _QUOTE_LIMIT else f"{text[:_QUOTE_LIMIT]}..."


def _read(body: object) -> tuple[str, str, str]:
    """An error's code, all the words that classify it, and its message."""
    if isinstance(body, list) and body:  # Gemini
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        body = body["error"]
    if not isinstance(body, dict):
        text = str(body or "")
        return "", "", "" if text.startswith("<") else text  # a web page does not fit on a line
    code, message = str(body.get("code") or ""), body.get("message") or body.get("detail") or body
    match body:
        case {"metadata": {"raw": str(upstream)}}:  # OpenRouter's own message says next to nothing
            message = f"{message}: {upstream}"
        case {"details": {"error_code": str(cause)}}:
            code = cause
    return code, f"{code} {body.get('type')}", str(message or "")


def _retry_after(headers: Mapping[str, str]) -> float | None:
    readings: list[Callable[[], float]] = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()),
    ]
    for read in readings:
        with suppress(KeyError, ValueError, OverflowError):
            if 0 <= (seconds := read()) < math.inf:
                return seconds
    return None
