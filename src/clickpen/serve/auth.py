"""Who a caller is, and which runs are theirs.

A caller's own runs are those whose ids begin with their name and a colon. Every id that they give
is read inside that prefix, so there is no check to forget, and no way to learn of another's run.
"""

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

from pydantic_core import from_json
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from clickpen.runtime.logs import log
from clickpen.serve.problems import Problem, invalid
from clickpen.serve.wire import Json
from clickpen.store import StoreError, Unreadable

MIN_TOKEN = 16  # characters, since nothing slows down someone who guesses


@dataclass(frozen=True)
class Access:
    """What an authentication hook gives for a caller whom it lets in.

    Args:
        user: Whose runs they reach, and the name on their decisions.
        context: That of the runs that they start.
        all_runs: Whether they reach everyone's runs.
        may_decide: Whether they may approve, deny and fork. A fork can repeat what was approved.
        may_inspect: Whether they see a run's inside, which no guardrail has checked.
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


def prefix(access: Access) -> str:
    """How the ids of the runs that they reach begin. No caller's begins with another's."""
    if access.all_runs:
        return ""
    simple = re.fullmatch(r"[\w.@-]{1,100}", access.user, re.ASCII)
    return f"{access.user}:" if simple else f"={digest(access.user)}:"


def within(access: Access, id: str) -> str:
    """The whole id, of one that is given with or without its prefix."""
    return prefix(access) + id.removeprefix(prefix(access))


def digest(*parts: str) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Doorman:
    """With neither a token nor a hook he lets everyone in, and the guard sees to who can knock."""

    def __init__(self, token: str | None, hook: Authenticate | None, context: Any) -> None:
        if token is not None and not re.fullmatch(rf"[!-~]{{{MIN_TOKEN},}}", token):
            raise ValueError(
                f"a token has at least {MIN_TOKEN} ASCII characters and no space: "
                "make one with `openssl rand -hex 16`"
            )
        self._token, self._hook, self._context = token, hook, context
        self.asks = token is not None or hook is not None

    async def admit(self, request: Request) -> Access:
        user, secret = _credentials(request.headers.get("authorization", ""))
        if not self.asks or (self._token and hmac.compare_digest(secret, self._token.encode())):
            return Access(
                user, context=self._context, all_runs=True, may_decide=True, may_inspect=True
            )
        if self._hook is not None:
            if inspect.iscoroutinefunction(self._hook):
                found: Any = self._hook(request)
            else:
                found = await run_in_threadpool(self._hook, request)
            if isinstance(found := await found if inspect.isawaitable(found) else found, Access):
                return found
            if found is not None:
                raise TypeError(f"authenticate gives an Access or None, not {type(found).__name__}")
        if self._token is None:
            raise Problem(401, "Unauthorized", "sign in first", {"WWW-Authenticate": "Bearer"})
        how = "send the token as `Authorization: Bearer TOKEN`, or in a browser as the password"
        raise Problem(401, "Unauthorized", how, {"WWW-Authenticate": 'Basic realm="clickpen"'})


def _credentials(header: str) -> tuple[str, bytes]:
    """A name and a secret. A browser asks for Basic's itself, and sends them with each request."""
    scheme, _, value = header.partition(" ")
    if scheme.lower() != "basic":
        return "", value.strip().encode() if scheme.lower() == "bearer" else b""
    try:
        user, _, secret = base64.b64decode(value).partition(b":")
    except ValueError:
        return "", b""
    return user.decode(errors="replace")[:100], secret.strip()


# MERGED: What every request passes before any route, in order: its address, its caller, its body.
# MERGED:
# MERGED: These are middleware, so that they also stand before a route that is added later.


MAX_BODY = 10_000_000  # bytes
MAX_DEPTH = 64

_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "SAMEORIGIN",  # or a foreign page could steer a click onto Approve
    "Cache-Control": "no-store",
}


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


class Fence:
    """Refuses a foreign Host or Origin; and, where nobody is asked who they are, other machines."""

    def __init__(
        self, app: ASGIApp, hosts: Collection[str], origins: Collection[str], local: bool
    ) -> None:
        self._app, self._hosts, self._origins, self._local = app, hosts, origins, local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif scope["type"] == "http" and (why := self._refusal(scope)):
            await response(Problem(403, "Forbidden", why))(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, scope: Scope) -> str | None:
        headers = Headers(scope=scope)
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        ours, theirs = (_address((scope.get(end) or [""])[0]) for end in ("server", "client"))
        if self._local and any(end and not end.is_loopback for end in (ours, theirs)):
            return "without a token or an authentication hook, only this machine is served"
        name = host_name(host)
        allowed = "*" in self._hosts or name in self._hosts
        if not (allowed or is_loopback(name) or (ours and _address(name) == ours)):
            return f"the Host {host!r:.80} is foreign: allow it with --allow-host, or hosts="
        if origin is not None and origin.lower() not in (
            *self._origins,
            f"http://{host}",
            f"https://{host}",
        ):
            return (
                f"the Origin {origin!r:.80} is foreign: allow it with --allow-origin, or origins="
            )
        return None


def host_name(host: str) -> str:
    """Without its port, or "" if this is no host."""
    try:
        parts = urlsplit(f"//{host}")
    except ValueError:
        return ""
    return (parts.hostname or "") if parts.netloc == host and "@" not in host else ""


class Door:
    """Authenticates, bounds the body, and answers for whatever a route raises."""

    def __init__(self, app: ASGIApp, doorman: Doorman, max_body: int) -> None:
        self._app, self._doorman, self._max_body = app, doorman, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        begun = False

        async def sent(message: Message) -> None:
            nonlocal begun
            if message["type"] == "http.response.start":
                begun, headers = True, MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        async def received() -> Message:
            return unread.pop() if unread else await receive()

        try:
            scope["clickpen.access"] = await self._doorman.admit(Request(scope))
            unread = [{"type": "http.request", "body": await self._body(Request(scope, receive))}]
            await self._app(scope, received, sent)
        except ClientDisconnect:
            pass
        except Exception as error:
            problem = as_problem(error)
            if not begun:
                await response(problem)(scope, receive, sent)

    async def _body(self, request: Request) -> bytes:
        limit, body = self._max_body, bytearray()
        too_large = Problem(413, "TooLarge", f"a body may have {limit:,} bytes")
        length = request.headers.get("content-length", "")
        if length.isdecimal() and float(length) > limit:
            raise too_large
        async for chunk in request.stream():
            if len(body) + len(chunk) > limit:
                raise too_large
            body += chunk
        if not body:
            return b""
        kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if kind != "application/json":
            raise Problem(415, "NotJson", "send the body with `Content-Type: application/json`")
        try:
            _check(from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False))
        except ValueError as error:
            why = _TOO_DEEP if "recursion limit" in str(error) else f"the body is no JSON: {error}"
            raise invalid(why) from None
        return bytes(body)


_TOO_DEEP = f"a body may be nested {MAX_DEPTH} levels deep"


def _check(value: Any) -> None:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if any(type(each) is float and math.isinf(each) for each in level):
            raise invalid("the body has a number that is too large")
        inner = [e.values() if type(e) is dict else e for e in level if type(e) in (dict, list)]
        if not inner:
            return
        level = [item for items in inner for item in items]
    raise invalid(_TOO_DEEP)


def as_problem(error: Exception) -> Problem:
    """What a client may know of an error. The rest goes to the log."""
    match error:
        case Problem():
            return error
        case HTTPException():
            kind = {401: "Unauthorized", 403: "Forbidden", 404: "NotFound"}.get(error.status_code)
            return Problem(error.status_code, kind or "Refused", str(error.detail), error.headers)
        case Unreadable():
            return Problem(409, "Unreadable", str(error))
        case StoreError():
            log.error("a request failed: %s", error)
            return Problem(503, "Unavailable", "the store cannot be used now: send this again")
    log.error("a request failed", exc_info=error)
    return Problem(500, "InternalError", "the server failed: its log has the cause")


def response(problem: Problem) -> Json:
    return Json({"error": problem.error}, problem.status, problem.headers)
