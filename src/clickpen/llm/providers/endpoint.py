"""One attempt at a request, through either SDK, on connections that an event loop's models share.

The request is the client's own `post`, as in the SDKs' `create` methods, which lets any option
through. A user's client gets it as a dictionary, since those for Azure, Bedrock and Vertex route by
its fields. Ours get bytes, and so do not walk through the whole history.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from http.cookiejar import CookieJar, DefaultCookiePolicy
from importlib import import_module
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import httpx2

from clickpen.llm.errors import ModelError, ModelUnavailable
from clickpen.llm.messages import Reply
from clickpen.llm.model import OnText
from clickpen.llm.providers.assembly import Assembly, Incomplete, Reported, Unreadable
from clickpen.llm.providers.failures import Failures
from clickpen.llm.providers.manuscript import content
from clickpen.llm.providers.service import Service

_CLIENTS = {"openai": "AsyncOpenAI", "anthropic": "AsyncAnthropic"}
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_PLAIN_HEADERS = ("accept", "content-type", "user-agent")


class Endpoint:
    """A server and the key to it, or else a user's client, which is never changed or closed."""

    def __init__(
        self, service: Service, url: str = "", key: str = "", *, client: Any = None
    ) -> None:
        self._service, self._key, self._given = service, key, client
        self._sdk = import_module(service.sdk)
        self._url = urlsplit(url or str(client.base_url))
        self.host = self._url.hostname or ""
        self._latest: tuple[httpx2.AsyncClient, Any] | None = None

    async def send(self, body: Mapping[str, Any], assembly: Assembly, on_text: OnText) -> Reply:
        """Make the request. An error is raised outside `except`, so that it quotes no other."""
        failures = Failures(self._service, self._url, self._key, self._given, body["model"])
        try:
            async with aclosing(self._chunks(body, assembly, failures)) as chunks:
                async for chunk in chunks:
                    if (text := assembly.add(chunk)) and on_text:
                        on_text(text)
            return assembly.reply()
        except _Failed as failed:
            if isinstance(failed.error, self._sdk.APIConnectionError):
                with suppress(Incomplete, Unreadable):  # after the finish, it costs only the usage
                    return assembly.reply()
            failure = failures.of(failed.error, self._sdk)
        except Reported as reported:
            failure = failures.answered(None, reported.body, {})
        except Incomplete as error:
            failure = ModelUnavailable(f"{failures.where} {failures.quoted(error)}: try again")
        except Unreadable as error:
            failure = ModelError(f"{failures.where} sent {failures.quoted(error)}")
        raise failure

    async def _chunks(
        self, body: Mapping[str, Any], assembly: Assembly, failures: Failures
    ) -> AsyncGenerator[object]:
        written = content(body)
        payload = {"body": json.loads(written)} if self._given else {"content": written}
        try:
            client = self._given or await self._client()
            options: dict[str, Any] = {"max_retries": 0, "headers": self._headers(client)}
            if self._service.sdk == "openai":
                options["security"] = {"bearer_auth": True}  # or it may send OPENAI_ADMIN_KEY
            stream = await client.post(
                self._service.path,
                **payload,
                options=options,
                cast_to=object,
                stream=True,
                stream_cls=self._sdk.AsyncStream[object],
            )
            async with stream:
                failures.hide(stream.response.request.headers)
                kind = stream.response.headers.get("content-type", "").lower()
                if "event-stream" not in kind and "eventstream" not in kind:
                    text = (await stream.response.aread()).lstrip()
                    if not text.startswith((b"data:", b"event:", b":")):
                        yield _whole(stream.response, assembly)
                        return
                async for chunk in stream:
                    yield chunk
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise Unreadable("a stream with a chunk that is not JSON") from None
        except (Reported, Unreadable):
            raise
        except Exception as error:  # a client's source of credentials may raise anything
            raise _Failed(error) from None

    def _headers(self, client: Any) -> dict[str, Any]:
        if self._given:
            return {}
        names = client.default_headers if self._service.borrows_sdk else ()
        unmeant = (name for name in names if name.lower() not in (*_PLAIN_HEADERS, "authorization"))
        headers = dict.fromkeys(unmeant, self._sdk.omit) | dict(self._service.headers)
        if not self._key or self._service.borrows_sdk:
            headers["Authorization"] = f"Bearer {self._key}" if self._key else self._sdk.omit
        return headers

    async def _client(self) -> Any:
        direct = self._service.borrows_sdk and self.host in _LOOPBACK
        pool, latest = await _pool(self._sdk, direct), self._latest
        if latest is None or latest[0] is not pool:
            client = getattr(self._sdk, _CLIENTS[self._service.sdk])(
                base_url=self._url._replace(query="", fragment="").geturl(),
                default_query=dict(parse_qsl(self._url.query)),
                api_key=self._key or "unsent",  # or the SDK looks for one
                http_client=pool,
            )
            latest = self._latest = pool, client
        return latest[1]


class _Failed(Exception):
    """Tells the request's failures from those of `on_text`, which pass through untouched."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def _whole(response: httpx2.Response, assembly: Assembly) -> object:
    """The reply from a server that ignored `stream`."""
    try:
        data = response.json()
    except ValueError:
        data = None
    if isinstance(data, dict) and data.get("error"):
        raise Reported(data["error"])
    if not isinstance(data, dict) or data.get(assembly.mark) is None:
        kind = response.headers.get("content-type", "no content type")
        raise Unreadable(f"something other than {assembly.kind} ({kind}): check the base URL")
    return data


# Connections belong to an event loop, and asyncio has one hook at a loop's end: it closes the
# async generators that are still open. So a generator owns each loop's pool, for all its models.
_Owner = tuple[asyncio.AbstractEventLoop, object, bool]
_pools: dict[_Owner, tuple[httpx2.AsyncClient, AsyncGenerator[None]]] = {}


async def _pool(sdk: Any, direct: bool) -> httpx2.AsyncClient:
    """This loop's connections. `direct` ones never go through a proxy."""
    owner = asyncio.get_running_loop(), sdk, direct
    if owner not in _pools:
        no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))  # it serves many keys
        pool = sdk.DefaultAsyncHttpxClient(trust_env=not direct, cookies=no_cookies)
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
