"""Makes one attempt at a request through an SDK, and translates its failure into a `ModelError`.

The request uses the client's own `post`, as the SDKs' `create` methods do, so any option passes
through. A user's client gets the body as a dictionary, because the Azure, Bedrock and Vertex
clients route by its fields. Our own clients get bytes, so they do not walk the whole history.

An SDK's exception quotes the server, which may quote the key. So all outside text in an error
message passes through `ErrorTranslator.redact`.
"""

from __future__ import annotations

import asyncio
import json
import math
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from importlib import import_module
from typing import Any
from urllib.parse import SplitResult, parse_qsl, unquote, urlsplit

import httpx2

from clickpen import tracing
from clickpen.llm.errors import UNKNOWN_CAUSE, ChainTooLong, ModelError, ModelUnavailable
from clickpen.llm.messages import Reply
from clickpen.llm.model import OnText
from clickpen.llm.providers.connections import pools
from clickpen.llm.providers.decoding import (
    InBandError,
    IncompleteReply,
    MalformedReply,
    ReplyBuilder,
    rejected_reply,
    response_id,
)
from clickpen.llm.providers.encoding import json_object
from clickpen.llm.providers.http_model import ServiceConfig

_CLIENTS = {"openai": "AsyncOpenAI", "anthropic": "AsyncAnthropic"}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_STANDARD_HEADERS = ("accept", "authorization", "content-type", "user-agent")

_SEND_SECONDS = 600  # for credentials, a connection and the upload, besides the read timeout
_QUOTE_LIMIT = 300
_SHORTEN = "shorten the chain, or use a larger context size"
_CREDENTIALS = ("api_key", "auth_token", "access_token", "aws_secret_key", "aws_session_token")
# The openai SDK strips credentials from its errors, so a token that it fetched is found by pattern.
_TOKEN = re.compile(r"\beyJ[\w-]+\.[\w.-]+|(?<=Bearer )[\w.~+/=-]{16,}")
_SECRET_HEADER = re.compile("auth|key|token|secret", re.IGNORECASE)

# These match an error's type and code, because an error in mid-stream has no HTTP status.
_NO_QUOTA = re.compile("insufficient_quota|enforced_spend_limit_reached|billing_error")
_RATE_LIMIT = re.compile("rate_limit")
_BAD_KEY = re.compile("invalid_api_key|authentication_error")
_PERMANENT = re.compile(
    "invalid|permission|not_found|policy|image|mismatch|validation|denied|badrequest", re.IGNORECASE
)
# These also match the message, because most servers have no code for these errors.
_TOO_LONG = re.compile(
    "context_length_exceeded|exceed_context_size|maximum context length|prompt is too long"
)
# These are looser, so they do not apply to a rate limit, which also speaks of tokens.
_LIKELY_TOO_LONG = re.compile(
    r"(exceed\w*|(greater|larger|longer) than) .{0,40}context.(length|limit|size|window)"
    r"|context.(length|limit|size|window).(exceed|is full)|configured context size"
    r"|(input|prompt)( is)? too long|maximum prompt length|model token limit"
    r"|(input|prompt) (length|tokens?|token count)\b.{0,20} exceeds?\b|prompt exceeds max"
    r"|reduce the length of the messages|range of input length|too many tokens: total"
    r"|tokens \+ .?max_new_tokens.? must be|when context the overflows"
    r"|longer than the maximum model length",
    re.IGNORECASE,
)
_FILTERED = re.compile("content_filter|content_policy|invalid_prompt")
_MODELS_SLIP = re.compile("tool_use_failed|json_validate_failed|output_parse_failed")
_BODY_DELAY = re.compile(
    r"(?:retryDelay\W{1,8}|(?:retry|try again) in )(?:(\d{1,4})m)?([\d.]{1,20})(m?s)\b"
)
_OVER_LIMIT = re.compile(r"Limit (\d{1,18}), Requested (\d{1,18})")
_NO_IMAGES = re.compile(  # Its status is 500.
    "image input is not supported|not support multimodal|missing data required for image input"
)


class Endpoint:
    """A server's URL and key, or else a user's own client, which is never changed or closed."""

    def __init__(
        self, service: ServiceConfig, url: str = "", key: str = "", *, client: Any = None
    ) -> None:
        self._service, self._key, self._user_client = service, key, client
        self._sdk = import_module(service.sdk)
        self._url = urlsplit(url or str(client.base_url))
        self.host = self._url.hostname or ""

    async def send(self, body: Mapping[str, Any], builder: ReplyBuilder, on_text: OnText) -> Reply:
        """Make the request. Errors are raised outside `except`, so no SDK error is chained."""
        errors = ErrorTranslator(
            self._service, self._url, self._key, self._user_client, body["model"]
        )
        timer, tracer = None, tracing.tracer
        try:
            async with AsyncExitStack() as stack:
                try:
                    client = await stack.enter_async_context(self._client())
                except Exception as error:  # A proxy or certificate setting may be wrong.
                    raise _RequestFailed(error) from None
                timer = _StallTimer(_read_timeout(client))
                chunks = self._chunks(client, body, builder, errors, timer)
                async with timer.timeout, aclosing(chunks):
                    async for chunk in chunks:
                        if tracer and (id := response_id(chunk)):
                            tracer.responding(id)
                            tracer = None
                        if (text := builder.add(chunk)) and on_text:
                            on_text(text)
                        if text or not _is_keep_alive(chunk):
                            timer.restart()
            return builder.reply()
        except TimeoutError:
            if not (timer and timer.timeout.expired()):
                raise
            with suppress(IncompleteReply, MalformedReply):
                return builder.reply()
            failure: ModelError = ModelUnavailable(
                f"{errors.where} did not answer in time (nothing, or only keep-alives, for "
                f"{timer.seconds:g} s): check it and try again"
            )
        except _RequestFailed as failed:
            if isinstance(failed.args[0], self._sdk.APIConnectionError):
                # If the reply had finished, a lost connection costs only the usage counts.
                with suppress(IncompleteReply, MalformedReply):
                    return builder.reply()
            if rejected := rejected_reply(getattr(failed.args[0], "body", None)):
                return rejected
            failure = errors.from_exception(failed.args[0], self._sdk)
        except InBandError as error:
            failure = errors.from_response(None, error.args[0], {})
        except IncompleteReply as error:
            failure = ModelUnavailable(f"{errors.where} {errors.redact(error)}: try again")
        except MalformedReply as error:
            failure = ModelError(f"{errors.where} sent {errors.redact(error)}")
        raise failure

    async def _chunks(
        self,
        client: Any,
        body: Mapping[str, Any],
        builder: ReplyBuilder,
        errors: ErrorTranslator,
        timer: _StallTimer,
    ) -> AsyncGenerator[object]:
        encoded = json_object(body)
        payload = {"body": json.loads(encoded)} if self._user_client else {"content": encoded}
        try:
            options: dict[str, Any] = {"max_retries": 0, "headers": self._headers(client)}
            if self._service.sdk == "openai":
                # Without this, the SDK may send OPENAI_ADMIN_KEY.
                options["security"] = {"bearer_auth": True}
            stream = await client.post(
                self._service.path,
                **payload,
                options=options,
                cast_to=object,
                stream=True,
                stream_cls=self._sdk.AsyncStream[object],
            )
            async with stream:
                timer.restart()
                errors.add_secrets(stream.response.request.headers)
                content_type = stream.response.headers.get("content-type", "").lower()
                if "event-stream" not in content_type and "eventstream" not in content_type:
                    text = (await stream.response.aread()).lstrip()
                    if not text.startswith((b"data:", b"event:", b":")):
                        yield _unstreamed_reply(stream.response, builder)
                        return
                async for chunk in stream:
                    yield chunk
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise MalformedReply("a stream with a chunk that is not JSON") from None
        except (InBandError, MalformedReply):
            raise
        except Exception as error:  # A client's credential provider may raise anything.
            raise _RequestFailed(error) from None

    def _headers(self, client: Any) -> dict[str, Any]:
        if self._user_client:
            return {}
        names = client.default_headers if self._service.borrows_sdk else ()
        unwanted = (name for name in names if name.lower() not in _STANDARD_HEADERS)
        headers = dict.fromkeys(unwanted, self._sdk.omit) | dict(self._service.headers)
        if not self._key or self._service.borrows_sdk:
            headers["Authorization"] = f"Bearer {self._key}" if self._key else self._sdk.omit
        return headers

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[Any]:
        """Lend an SDK client that has a connection to spare."""
        if self._user_client:
            yield self._user_client
            return
        direct = self._service.borrows_sdk and self.host in _LOOPBACK
        async with (await pools(self._sdk, direct)).borrow() as pool:
            if self not in pool.sdk_clients:
                pool.sdk_clients[self] = getattr(self._sdk, _CLIENTS[self._service.sdk])(
                    base_url=self._url._replace(query="", fragment="").geturl(),
                    default_query=dict(parse_qsl(self._url.query)),
                    api_key=self._key or "unsent",  # Without a key, the SDK looks for one.
                    http_client=pool.http,
                )
            yield pool.sdk_clients[self]


class _StallTimer:
    """Fails a request whose reply stands still. A read timeout would not, given keep-alives."""

    def __init__(self, seconds: float | None) -> None:
        self.seconds = seconds
        self.timeout = asyncio.timeout(None if seconds is None else seconds + _SEND_SECONDS)

    def restart(self) -> None:
        if self.seconds is not None and not self.timeout.expired():
            self.timeout.reschedule(asyncio.get_running_loop().time() + self.seconds)


class _RequestFailed(Exception):
    """Wraps a request's error, to tell it from an error in `on_text`, which passes unchanged."""


def _unstreamed_reply(response: httpx2.Response, builder: ReplyBuilder) -> object:
    """Return the body from a server that ignored `stream`."""
    try:
        data = response.json()
    except ValueError:
        data = None
    if isinstance(data, dict) and data.get("error"):
        raise InBandError(data["error"])
    if not isinstance(data, dict) or data.get(builder.required_field) is None:
        content_type = response.headers.get("content-type", "no content type")
        raise MalformedReply(
            f"something other than {builder.description} ({content_type}): check the base URL"
        )
    return data


def _read_timeout(client: Any) -> float | None:
    timeout: float | httpx2.Timeout | None = client.timeout
    return timeout if isinstance(timeout, int | float | None) else timeout.read


def _is_keep_alive(chunk: object) -> bool:
    """Return True for an event that adds nothing. The SDKs themselves drop comments."""
    match chunk:
        case {"type": kind}:
            return kind in ("ping", "keepalive")
        case {"choices": [{"delta": dict(delta)} as choice]}:
            added = (value for name, value in delta.items() if name != "role")
            return not (any(added) or choice.get("finish_reason"))
        case {"choices": []}:
            return True
    return not chunk


class ErrorTranslator:
    """Turns one request's failure into a `ModelError` whose type says if a retry may succeed."""

    def __init__(
        self, service: ServiceConfig, url: SplitResult, key: str, client: object, model: str
    ) -> None:
        self._service, self._key, self._client, self._model = service, key, client, model
        self._url = url
        self._sent_headers: list[Mapping[str, str]] = []

    @property
    def where(self) -> str:
        url = self._url
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}".rstrip("/")

    def add_secrets(self, headers: Mapping[str, str]) -> None:
        """Remember the secrets in a request's headers, such as a token that a client fetched."""
        self._sent_headers.append(headers)

    def _secrets(self) -> Iterator[object]:
        password = self._url.password or self._url.username or ""
        yield from (self._key, password, unquote(password))
        yield from dict(parse_qsl(self._url.query)).values()
        yield from (getattr(self._client, name, None) for name in _CREDENTIALS)
        for headers in self._sent_headers:
            for name, value in headers.items():
                if _SECRET_HEADER.search(name):
                    yield value.removeprefix("Bearer ")

    def from_exception(self, error: Exception, sdk: Any) -> ModelError:
        if isinstance(error, sdk.APIError):
            self.add_secrets(error.request.headers)
        if isinstance(error, sdk.APITimeoutError | httpx2.TimeoutException):
            return ModelUnavailable(f"{self.where} did not answer in time: check it and try again")
        if isinstance(error, httpx2.InvalidURL):
            return ModelError(f"{self.where} is not a valid URL: check the base URL")
        if isinstance(error, sdk.APIConnectionError | httpx2.HTTPError | ConnectionError):
            cause = error.__cause__ or error
            return ModelUnavailable(
                f"cannot reach {self.where} ({self.redact(str(cause) or type(cause).__name__)}): "
                + self._service.if_unreachable
            )
        if isinstance(error, sdk.APIStatusError) and error.status_code != 200:
            return self.from_response(error.status_code, error.body, error.response.headers)
        if isinstance(error, sdk.APIError):
            return self.from_response(None, error.body, {})
        return ModelError(
            f"the client for {self.where} failed ({type(error).__name__}: {self.redact(error)}): "
            "check its settings and credentials"
        )

    def from_response(
        self, status: int | None, body: object, headers: Mapping[str, str]
    ) -> ModelError:
        code, labels, message = _parse_error_body(body)
        status = status or (int(code) if re.fullmatch(r"[45]\d\d", code) else None)
        detail = f" ({self.redact(message)})" if message else ""
        summary = f"{self.where} answered {status or 'with an error'}{detail}"
        if advice := self._advice(status, labels, message):
            error_type = ChainTooLong if advice == _SHORTEN else ModelError
            return error_type(f"{summary}: {advice}")
        if _MODELS_SLIP.search(labels):  # The next sample may be sound.
            retryable = True
        elif (should_retry := headers.get("x-should-retry")) in ("true", "false"):
            retryable = should_retry == "true"
        elif status:
            retryable = status in (408, 409, 429) or status >= 500
        else:
            retryable = not _PERMANENT.search(labels)
        if retryable:
            is_rate_limit = status == 429 or bool(_RATE_LIMIT.search(labels))
            sizes = _OVER_LIMIT.search(message)
            # No wait helps a request that is larger than the whole limit, but a fallback may.
            is_outsize = is_rate_limit and sizes is not None and int(sizes[2]) > int(sizes[1])
            advice = "shorten the chain, or lower max_tokens" if is_outsize else "try again later"
            error = ModelUnavailable(f"{summary}: {advice}", _retry_after(headers, body))
            if is_rate_limit:
                error._is_rate_limit = not is_outsize
            return error
        return ModelError(f"{summary}: {UNKNOWN_CAUSE}")

    def _advice(self, status: int | None, labels: str, message: str) -> str | None:
        """Return advice if the error is known to be permanent."""
        if status == 402 or _NO_QUOTA.search(labels):
            return "check the account's plan and billing"
        if status == 413 or _TOO_LONG.search(f"{labels} {message}"):
            return _SHORTEN
        if status != 429 and not _RATE_LIMIT.search(labels) and _LIKELY_TOO_LONG.search(message):
            return _SHORTEN
        if _NO_IMAGES.search(message):
            return "use a model that takes images"
        if status == 401 or _BAD_KEY.search(labels):
            if self._client:
                return "check the client's credentials"
            verb = "check the key in" if self._key else "it needs a key, so set"
            return f"{verb} {self._service.key_variable} or api_key"
        if status == 403:
            return "check that the key may use this model"
        if "/v1/responses" in message and self._service.path == "/chat/completions":
            return f"name the model openai:{self._model}"
        if status in (400, 422) and "tool_choice" in message:
            return "the model may be unable to force a tool: drop tool_choice, and ask in words"
        if status in (400, None) and _FILTERED.search(labels):
            return "check the message, which a content filter refused"
        if status in (404, 405):
            return self._service.if_not_found.replace("{model}", self._model)
        return None

    def redact(self, value: object) -> str:
        """Return text from a server or library as one short line, with secrets masked."""
        text = _TOKEN.sub("***", str(value))
        secrets = {s for s in self._secrets() if isinstance(s, str) and s}
        for secret in sorted(secrets, key=len, reverse=True):
            # A short placeholder key such as "x" is masked only as a whole word.
            pattern = re.escape(secret) if len(secret) > 7 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "***", text)
        text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return text if len(text) <= _QUOTE_LIMIT else f"{text[:_QUOTE_LIMIT]}..."


def _parse_error_body(body: object) -> tuple[str, str, str]:
    """Return an error's code, its code and type as one string to match, and its message."""
    if isinstance(body, list) and body:  # Gemini wraps its error in a list.
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        body = body["error"]
    if not isinstance(body, dict):
        text = str(body or "")
        return "", "", "" if text.startswith("<") else text  # An HTML page is not quoted.
    code, message = str(body.get("code") or ""), body.get("message") or body.get("detail") or body
    match body:
        case {"metadata": {"raw": str(upstream)}}:  # OpenRouter's own message says little.
            message = f"{message}: {upstream}"
        case {"details": {"error_code": str(cause)}}:
            code = cause
    return code, f"{code} {body.get('type')}", str(message or "")


def _retry_after(headers: Mapping[str, str], body: object) -> float | None:
    parsers: list[Callable[[], float]] = [
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()),
        lambda: _delay_in(str(body)),
    ]
    for parse in parsers:
        with suppress(KeyError, ValueError, OverflowError):
            if 0 <= (seconds := parse()) < math.inf:
                return seconds
    return None


def _delay_in(body: str) -> float:
    """Return the delay in an error's body. Gemini has no header for it, and nor has a stream."""
    if not (found := _BODY_DELAY.search(body)):
        raise ValueError
    minutes, number, unit = found.groups()
    return 60 * int(minutes or 0) + float(number) / (1000 if unit == "ms" else 1)
