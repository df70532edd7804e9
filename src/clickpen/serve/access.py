"""Who a caller is, and which runs are theirs.

A caller's own runs are those whose ids begin with their name and a colon. Every id that they give
is read inside that prefix, so there is no check to forget, and no way to learn of another's run.
"""

import base64
import hashlib
import hmac
import inspect
import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from clickpen.serve.problems import Problem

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
