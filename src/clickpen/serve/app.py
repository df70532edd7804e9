"""`create_app`: the routes, behind the guards, over one service."""

import contextlib
import copy
import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response

from clickpen.core.actions import Duration
from clickpen.core.blueprint import blueprint
from clickpen.core.machine import AnyMachine, Machine
from clickpen.runtime.catalog import machines_by_name
from clickpen.runtime.runtime import Runtime
from clickpen.serve import agui, inspector, runs
from clickpen.serve.auth import (
    MAX_BODY,
    Authenticate,
    Door,
    Doorman,
    Fence,
    as_problem,
    host_name,
    response,
)
from clickpen.serve.openapi import describe
from clickpen.serve.problems import invalid
from clickpen.serve.service import Service

# Each is served behind the guards, and ahead of those after it.
ROUTERS = [inspector.router, agui.router, runs.router]


class App(FastAPI):
    @contextlib.asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Carries on stored runs, and hands them over at the end. Give it to the outer app."""
        async with self.state.service.running():
            yield

    def openapi(self) -> dict[str, Any]:
        served = list(self.state.service.served.values())
        return describe(copy.deepcopy(super().openapi()), served, self.state.secured)


def create_app(
    machines: AnyMachine | Iterable[AnyMachine] | Mapping[str, AnyMachine] | Runtime = (),
    *,
    store: str | os.PathLike[str] = "runs.db",
    token: str | None = None,
    authenticate: Authenticate | None = None,
    context: Any = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    max_body: int = MAX_BODY,
    grace: Duration = 20,
) -> App:
    """An ASGI app that serves these machines' runs, alone or mounted in another.

    Args:
        machines: One, or several as for a `Runtime`. With none, it only shows and decides.
            Or a runtime that is not open, such as a `TemporalRuntime`: it brings its own machines,
            store and grace.
        store: A SQLite file, or a `postgresql://` URL.
        token: Whoever sends it may do everything.
        authenticate: Gives an `Access` for a request without the token, or None to refuse it.
        context: That of the runs that are not started under an `Access` of the hook's.
        hosts: The names that it is reached by, beside loopback and its own address.
        origins: The sites whose pages may use it, such as `http://localhost:3000`.
        max_body: In bytes.
        grace: How long stopping waits for tasks that are not safe to repeat.
    """
    doorman = Doorman(token, authenticate, context)
    hosts, origins = _hosts(hosts), _origins(origins)
    if hosts and not doorman.asks:
        raise ValueError("a server that others can reach needs a token or an authentication hook")
    runs_in: Runtime | str | os.PathLike[str]
    if isinstance(machines, Runtime):
        named, runs_in = machines_by_name(machines._machines), machines
    else:
        named = machines_by_name([machines] if isinstance(machines, Machine) else machines)
        runs_in = Runtime(store=store, machines=named, grace=grace) if named else store
    if authenticate is None:
        for machine in named.values():
            blueprint(machine).check_context(context)
    app = App(
        title=", ".join(named) or "clickpen",
        version=version("clickpen"),
        lifespan=App.lifespan,
        docs_url=None,  # those pages load their scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        middleware=[
            Middleware(Fence, hosts, origins, not doorman.asks),
            Middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"], allow_credentials=True),
            Middleware(Door, doorman, max_body),
        ],
        exception_handlers={HTTPException: _refused, RequestValidationError: _refused},
    )
    app.state.service, app.state.secured = Service(named, runs_in), doorman.asks
    for router in ROUTERS:
        app.include_router(router)
    return app


def _hosts(given: Iterable[str]) -> list[str]:
    hosts = [given] if isinstance(given, str) else list(given)
    for host in hosts:
        if not host_name(host) or ("*" in host and host != "*"):
            raise ValueError(f"a host is a name such as agents.example.com, or *, not {host!r}")
    return [host_name(host) for host in hosts]


def _origins(given: Iterable[str]) -> list[str]:
    origins = [given] if isinstance(given, str) else list(given)
    for origin in origins:
        if not re.fullmatch(r"[\w+.-]+://[^/*\s]+/?", origin):
            raise ValueError(f"an origin is such as http://localhost:3000, not {origin!r}")
    return [origin.lower().removesuffix("/") for origin in origins]


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):  # which would quote the whole body
        first = error.errors()[0]
        error = invalid(f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
    return response(as_problem(error))
