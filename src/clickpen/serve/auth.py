"""The checks on a request, in order: its Host and Origin, its caller, and its body.

They are middleware, so they also protect a route that is added later.

A caller owns the runs whose ids start with their name and a colon. Every id that they send is read
under that prefix, so there is no check to forget, and no way to learn of another caller's run.
"""

import asyncio
import base64
import hashlib
import hmac
import inspect
import ipaddress
import json
import math
import re
from collections.abc import Awaitable, Callable, Collection
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from anyio import to_thread
from pydantic_core import from_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from clickpen.runtime.logs import log
from clickpen.serve.errors import ApiError, invalid_request, to_api_error
from clickpen.serve.schemas import JsonResponse

HOOK_SECONDS = 30
MIN_TOKEN = 16  # characters, because guesses are not rate-limited
BODY_SECONDS = 30.0  # A body may pause, or fall behind the minimum rate, for this long.
MIN_BODY_RATE = 1_000  # bytes a second
MAX_BODY = 10_000_000  # bytes
MAX_DEPTH = 64
HEALTH_PATH = "/health"  # the one route that needs no caller

_TOO_DEEP = f"a body may be nested {MAX_DEPTH} levels deep"
_SECURITY_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "SAMEORIGIN",  # Prevents clickjacking of the Approve button.
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Access:
    """A caller's identity and permissions, as an authentication hook returns them.

    Args:
        user: The owner of the runs that they can reach, and the name on their decisions.
        context: The context of the runs that they start.
        all_runs: They can reach every user's runs.
        may_decide: They may approve, deny and fork. A fork can repeat what was approved.
        may_inspect: They may see a run's internals, which no guardrail has checked.
    """

    user: str
    _: KW_ONLY
    context: Any = None
    all_runs: bool = False
    may_decide: bool = False
    may_inspect: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.user, str) or not (self.user or self.all_runs):
            raise TypeError(f"a user is named by some text, not {self.user!r:.80}")


Authenticate: TypeAlias = Callable[[Request], Access | Awaitable[Access | None] | None]


def id_prefix(access: Access) -> str:
    """Return the prefix of this caller's run ids. No user's prefix starts with another's."""
    if access.all_runs:
        return ""
    simple = re.fullmatch(r"[\w.@-]{1,100}", access.user, re.ASCII)
    return f"{access.user}:" if simple else f"={digest(access.user)}:"


def digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Authenticator:
    """Identifies a request's caller.

    With no token or hook, every request is accepted, and `HostOriginMiddleware` admits only
    clients on this machine.
    """

    def __init__(self, token: str | None, hook: Authenticate | None, context: Any) -> None:
        if token is not None and not re.fullmatch(rf"[!-~]{{{MIN_TOKEN},}}", token):
            raise ValueError(
                f"a token has at least {MIN_TOKEN} ASCII characters and no space: "
                "make one with `openssl rand -hex 16`"
            )
        self._token, self._hook, self._context = token, hook, context
        self.enabled = token is not None or hook is not None

    async def authenticate(self, request: Request) -> Access:
        user, secret = _credentials(request.headers.get("authorization", ""))
        if not self.enabled or (self._token and hmac.compare_digest(secret, self._token.encode())):
            return Access(
                user, context=self._context, all_runs=True, may_decide=True, may_inspect=True
            )
        if self._hook is not None:
            access = await _call_hook(self._hook, request)
            if isinstance(access, Access):
                return access
            if access is not None:
                kind = type(access).__name__
                raise TypeError(f"authenticate gives an Access or None, not {kind}")
        if self._token is None:
            raise ApiError(401, "Unauthorized", "sign in first", {"WWW-Authenticate": "Bearer"})
        hint = "send the token as `Authorization: Bearer TOKEN`, or in a browser as the password"
        raise ApiError(401, "Unauthorized", hint, {"WWW-Authenticate": 'Basic realm="clickpen"'})


async def _call_hook(hook: Authenticate, request: Request) -> object:
    try:
        async with asyncio.timeout(HOOK_SECONDS):
            if inspect.iscoroutinefunction(hook):
                result: Any = hook(request)
            else:
                result = await to_thread.run_sync(hook, request, abandon_on_cancel=True)
            return await result if inspect.isawaitable(result) else result
    except TimeoutError:
        why = f"the authentication hook timed out; it may take {HOOK_SECONDS:g} s"
        log.error(why)
        raise ApiError(503, "Unavailable", why) from None


def _credentials(header: str) -> tuple[str, bytes]:
    """Return the user and the secret. Basic is accepted because a browser prompts for it."""
    scheme, _, value = header.partition(" ")
    if scheme.lower() != "basic":
        return "", value.strip().encode() if scheme.lower() == "bearer" else b""
    try:
        user, _, secret = base64.b64decode(value).partition(b":")
    except ValueError:
        return "", b""
    return user.decode(errors="replace")[:100], secret.strip()


def is_loopback(host: str) -> bool:
    address = _ip_address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def host_name(host: str) -> str:
    """Return the host without its port, or "" if it is not a valid host."""
    try:
        parts = urlsplit(f"//{host}")
    except ValueError:
        return ""
    return (parts.hostname or "") if parts.netloc == host and "@" not in host else ""


@dataclass
class HostOriginMiddleware:
    """Refuses a foreign Host or Origin, and with `local_only` any client on another machine."""

    app: ASGIApp
    hosts: Collection[str]
    origins: Collection[str]
    local_only: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "http" and (reason := self._refusal(scope)):
            await error_response(ApiError(403, "Forbidden", reason))(scope, receive, send)
        else:
            await self.app(scope, receive, send)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        server, client = (_ip_address((scope.get(end) or [""])[0]) for end in ("server", "client"))
        if self.local_only and any(ip and not ip.is_loopback for ip in (server, client)):
            return "without a token or an authentication hook, only this machine is served"
        name = host_name(host)
        allowed = "*" in self.hosts or name in self.hosts
        if not (allowed or is_loopback(name) or (server and _ip_address(name) == server)):
            return f"the Host {host!r:.80} is foreign: allow it with --allow-host, or hosts="
        if origin is None or origin.lower() in (*self.origins, f"http://{host}", f"https://{host}"):
            return None
        return f"the Origin {origin!r:.80} is foreign: allow it with --allow-origin, or origins="


class AuthMiddleware:
    """Authenticates the caller, checks the body, and turns a route's exception into a response."""

    def __init__(self, app: ASGIApp, authenticator: Authenticator, max_body: int) -> None:
        self._app, self._authenticator, self._max_body = app, authenticator, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        response_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal response_started
            if message["type"] == "http.response.start":
                response_started, headers = True, MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        async def receive_buffered() -> Message:
            return buffered.pop() if buffered else await receive()

        try:
            if scope["path"] in (HEALTH_PATH, scope.get("root_path", "") + HEALTH_PATH):
                return await self._app(scope, receive, send_with_headers)
            scope["clickpen.access"] = await self._authenticator.authenticate(Request(scope))
            body = await _read_body(Request(scope, receive), self._max_body)
            buffered = [{"type": "http.request", "body": body}]
            await self._app(scope, receive_buffered, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            response = error_response(error)  # This also logs the error.
            if not response_started:
                await response(scope, receive, send_with_headers)


async def _read_body(request: Request, limit: int) -> bytes:
    body, too_large = bytearray(), ApiError(413, "TooLarge", f"a body may have {limit:,} bytes")
    length = request.headers.get("content-length", "")
    if length.isdecimal() and float(length) > limit:
        raise too_large
    now = asyncio.get_running_loop().time
    began = now()
    try:
        async with asyncio.timeout(BODY_SECONDS) as deadline:
            async for chunk in request.stream():
                if len(body) + len(chunk) > limit:
                    raise too_large
                body += chunk
                deadline.reschedule(min(now(), began + len(body) / MIN_BODY_RATE) + BODY_SECONDS)
    except TimeoutError:
        reason = f"the body stalled after {len(body):,} bytes: send it again"
        raise ApiError(408, "RequestTimeout", reason, {"Connection": "close"}) from None
    if not body:
        return b""
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise ApiError(415, "NotJson", "send the body with `Content-Type: application/json`")
    try:
        _check_json(from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False))
    except ValueError as error:
        reason = _TOO_DEEP if "recursion limit" in str(error) else f"the body is no JSON: {error}"
        raise invalid_request(reason) from None
    return bytes(body)


def _check_json(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if any(type(item) is float and math.isinf(item) for item in level):
            raise invalid_request("the body has a number that is too large")
        nested = [v.values() if type(v) is dict else v for v in level if type(v) in (dict, list)]
        if not nested:
            return
        level = [item for items in nested for item in items]
    raise invalid_request(_TOO_DEEP)


def error_response(error: Exception) -> JsonResponse:
    api_error = to_api_error(error)
    return JsonResponse({"error": api_error.body}, api_error.status, api_error.headers)
