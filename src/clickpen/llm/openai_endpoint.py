"""One attempt at a Chat Completions request, through the SDK, and what its failures mean.

The SDK's exceptions quote the server, which may quote the key. So ours are raised outside any
`except` block, chained to nothing, and what they quote passes through `_quoted`.
"""

import asyncio
import json
import math
import re
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Set
from contextlib import aclosing, suppress
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

import openai

from clickpen.llm.errors import ModelError, ModelUnavailable
from clickpen.llm.messages import Reply
from clickpen.llm.openai_reply import Assembly, Incomplete, Unreadable

import httpx2  # isort: skip (after openai, which is the one to name if both are missing)

_QUOTE_LIMIT = 300
_CHECK_URL = "check the base URL, which usually ends in /v1"
_NO_QUOTA = "insufficient_quota"
_TOO_LONG = {"context_length_exceeded", "exceed_context_size_error"}
_LASTING = {"invalid_request_error", "authentication_error", "permission_error", "not_found_error"}


class Endpoint:
    """A server and the key to it. A `direct` one is never reached through a proxy."""

    def __init__(self, url: str, key: str, *, direct: bool = False) -> None:
        self._url, self._key, self._direct = url, key, direct
        parts = urlsplit(url)
        self._where = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._query = dict(parse_qsl(parts.query))
        self._base = parts._replace(query="", fragment="").geturl()
        password = parts.password or parts.username or ""
        self._secrets = list(
            filter(None, [key, password, unquote(password), *self._query.values()])
        )
        self._latest: tuple[httpx2.AsyncClient, openai.AsyncOpenAI] | None = None

    def is_for(self, url: str, key: str) -> bool:
        """Whether this endpoint was made from that URL and key."""
        return (url, key) == (self._url, self._key)

    async def send(
        self, body: Mapping[str, Any], taken: Set[str], on_text: Callable[[str], None] | None
    ) -> Reply:
        """Make the request. No call in the reply has an id that is in `taken`."""
        assembly = Assembly()
        try:
            async with aclosing(self._chunks(body)) as chunks:
                async for chunk in chunks:
                    if (text := assembly.add(chunk)) and on_text:
                        on_text(text)
            return assembly.reply(taken)
        except _Failed as failed:
            # A connection lost after the finish reason has cost only the usage.
            if assembly.finish_reason and isinstance(failed.error, openai.APIConnectionError):
                with suppress(Incomplete, Unreadable):
                    return assembly.reply(taken)
            failure = self._explained(failed.error)
        except Incomplete as error:
            failure = ModelUnavailable(f"{self._where} {self._quoted(error)}: try again")
        except Unreadable as error:
            failure = ModelError(f"{self._where} sent {self._quoted(error)}")
        raise failure

    async def _chunks(self, body: Mapping[str, Any]) -> AsyncGenerator[object]:
        content = json.dumps(body, ensure_ascii=False).encode(errors="replace")
        try:
            client = await self._client()
            stream = await client.post(
                "/chat/completions",
                content=content,
                options={"headers": {} if self._key else {"Authorization": openai.omit}},
                cast_to=object,
                stream=True,
                stream_cls=openai.AsyncStream[object],
            )
            async with stream:
                kind = stream.response.headers.get("content-type", "").lower()
                if "event-stream" not in kind:
                    text = (await stream.response.aread()).lstrip()
                    if not text.startswith((b"data:", b"event:", b":")):
                        yield _whole(stream.response)
                        return
                async for chunk in stream:
                    yield chunk
        except (openai.APIError, httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            raise _Failed(error) from None
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise Unreadable("a stream with a chunk that is not JSON") from None

    async def _client(self) -> openai.AsyncOpenAI:
        pool = await _pool(self._direct)
        latest = self._latest
        if latest is None or latest[0] is not pool:
            client = openai.AsyncOpenAI(
                base_url=self._base,
                default_query=self._query,
                api_key=self._key or "unsent",  # the SDK insists on one
                # The embedded server drops idle connections, which would fail the next request.
                default_headers={"Connection": "close"} if self._direct else None,
                http_client=pool,
                max_retries=0,
            )
            latest = self._latest = pool, client
        return latest[1]

    def _explained(self, error: Exception) -> ModelError:
        if isinstance(error, openai.APITimeoutError | httpx2.TimeoutException):
            return ModelUnavailable(f"{self._where} did not answer in time: check it and try again")
        if isinstance(error, httpx2.InvalidURL):
            return ModelError(f"{self._where} is not a valid URL: {_CHECK_URL}")
        if isinstance(error, openai.APIConnectionError) or not isinstance(error, openai.APIError):
            cause = error.__cause__ or error
            return ModelUnavailable(
                f"cannot reach {self._where} ({self._quoted(str(cause) or type(cause).__name__)}): "
                "check that the server is running and the base URL is right"
            )

        # An error in the middle of a stream has no status, but its code may be one.
        response = error.response if isinstance(error, openai.APIStatusError) else None
        headers: Mapping[str, str] = response.headers if response is not None else {}
        code = error.code or ""
        status = response.status_code if response is not None else None
        status = status or (int(code) if re.fullmatch(r"[45]\d\d", code) else None)
        kinds = {code, str(error.type)}
        said = f"{self._where} answered {status or 'with an error'}{self._detail(error.body)}"
        if _NO_QUOTA in kinds or status == 402:
            return ModelError(f"{said}: check the account's plan and billing")
        if kinds & _TOO_LONG:
            return ModelError(f"{said}: shorten the chain, or use a larger context size")
        if status == 401 or code == "invalid_api_key":
            verb = "check the key in" if self._key else "it needs a key, so set"
            return ModelError(f"{said}: {verb} OPENAI_API_KEY or api_key")
        if status == 403:
            return ModelError(f"{said}: check that the key may use this model")
        if status in (404, 405):
            return ModelError(f"{said}: check the model's name, and {_CHECK_URL}")
        passing = status in (408, 409, 429) or status >= 500 if status else not kinds & _LASTING
        if {"true": True, "false": False}.get(headers.get("x-should-retry", ""), passing):
            return ModelUnavailable(f"{said}: try again later", _retry_after(headers))
        return ModelError(f"{said}: check the model's options, the tools and the chain")

    def _detail(self, body: object) -> str:
        if isinstance(body, list) and body:
            body = body[0]
        if isinstance(body, dict) and isinstance(body.get("error"), dict):
            body = body["error"]
        if isinstance(body, dict):
            body = body.get("message") or body.get("detail") or body
        if not body or str(body).startswith("<"):  # a web page says nothing that fits on a line
            return ""
        return f" ({self._quoted(body)})"

    def _quoted(self, said: object) -> str:
        """What a server or library said, as one short line without our secrets."""
        text = str(said)
        for secret in self._secrets:
            # A placeholder such as "x" is hidden only as a word, or nothing would be readable.
            pattern = re.escape(secret) if len(secret) > 7 else rf"(?<!\w){re.escape(secret)}(?!\w)"
            text = re.sub(pattern, "***", text)
        text = " ".join("".join(c if c.isprintable() else " " for c in text).split())
        return text if len(text) <= _QUOTE_LIMIT else f"{text[:_QUOTE_LIMIT]}..."


class _Failed(Exception):
    """Tells the request's failures from those of `on_text`, which pass through untouched."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _whole(response: httpx2.Response) -> object:
    """The completion from a server that ignored `stream`."""
    try:
        data = response.json()
    except ValueError:
        data = None
    if isinstance(data, dict) and data.get("error"):
        raise openai.APIError("", response.request, body=data["error"])
    if not isinstance(data, dict) or not data.get("choices"):
        kind = response.headers.get("content-type", "no content type")
        raise Unreadable(f"something other than a chat completion ({kind}): {_CHECK_URL}")
    return data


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


# Connections belong to an event loop, and asyncio has one hook at a loop's end: it closes the
# async generators that are still open. So a generator owns each loop's pool, for all its models.
_Owner = tuple[asyncio.AbstractEventLoop, bool]
_pools: dict[_Owner, tuple[httpx2.AsyncClient, AsyncGenerator[None]]] = {}


async def _pool(direct: bool) -> httpx2.AsyncClient:
    owner = asyncio.get_running_loop(), direct
    if owner not in _pools:
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))  # it serves many keys
        pool = openai.DefaultAsyncHttpxClient(trust_env=not direct, cookies=no_cookies)
        keeper = _keep(owner, pool)
        _pools[owner] = pool, keeper
        await anext(keeper)
    return _pools[owner][0]


async def _keep(owner: _Owner, pool: httpx2.AsyncClient) -> AsyncGenerator[None]:
    try:
        yield
    finally:
        del _pools[owner]
        await pool.aclose()
