"""`create_app`, which assembles the middleware, the routes and the runtime."""

import contextlib
import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from clickpen.core.actions import Duration
from clickpen.core.blueprint import blueprint
from clickpen.core.machine import AnyMachine, Machine
from clickpen.runtime.catalog import machines_by_name
from clickpen.runtime.clients import NO_CLIENTS, Provide, check_provide
from clickpen.runtime.runtime import Runtime
from clickpen.runtime.schedules import Schedule
from clickpen.serve import agui, auth, inspector, monitoring, routes
from clickpen.serve.context import AppRuntime
from clickpen.serve.errors import invalid_request, validation_problem
from clickpen.serve.openapi import with_machine_types


class App(FastAPI):
    @contextlib.asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Resume stored runs, and hand them over on exit. An outer app uses it as its lifespan."""
        async with self.state.runtime.lifespan():
            yield

    def openapi(self) -> dict[str, Any]:
        machines = list(self.state.runtime.served.values())
        return with_machine_types(super().openapi(), machines, self.state.secured)


def create_app(
    machines: AnyMachine | Iterable[AnyMachine] | Mapping[str, Any] | Runtime = (),
    *,
    store: str | os.PathLike[str] = "runs.db",
    token: str | None = None,
    authenticate: auth.Authenticate | None = None,
    context: Any = None,
    hosts: Iterable[str] = (),
    origins: Iterable[str] = (),
    max_body: int = auth.MAX_BODY,
    grace: Duration = 20,
    provide: Provide | None = None,
    schedules: Iterable[Schedule] = (),
) -> App:
    """Return an ASGI app that serves these machines' runs, alone or mounted in another app.

    Args:
        machines: One machine, or several as for a `Runtime`. With none, the app only shows runs
            and records decisions. An unopened runtime, such as a `TemporalRuntime`, is accepted
            too, and supplies its own machines, store, grace and clients.
        store: A SQLite file, or a `postgresql://` URL.
        token: A bearer token that grants every permission.
        authenticate: Returns an `Access` for a request without the token, or None to refuse it.
        context: The context of new runs, unless the caller has an `Access` from `authenticate`.
        hosts: The host names to accept, besides loopback and the server's own address.
        origins: The origins whose pages may use the app, such as `http://localhost:3000`.
        max_body: The largest request body, in bytes.
        grace: How long shutdown waits for tasks that are not safe to repeat.
        provide: The clients for `Live[...]` parameters, as for a `Runtime`. They are read, or the
            function is called, when the app starts and before any stored run continues.
        schedules: The flows to start at set times, each of which must be among `machines`.
    """
    check_provide(provide)
    authenticator = auth.Authenticator(token, authenticate, context)
    hosts, origins = _parse_hosts(hosts), _parse_origins(origins)
    if hosts and not authenticator.enabled:
        raise ValueError("a server that others can reach needs a token or an authentication hook")
    source: Runtime | str | os.PathLike[str]
    if isinstance(machines, Runtime):
        if provide is not None:
            raise TypeError("give provide=... to the runtime, since the app has one of yours")
        if schedules:
            raise TypeError("give schedules=... to the runtime, since the app has one of yours")
        by_name, source = machines_by_name(machines._machines), machines
    else:
        by_name = machines_by_name([machines] if isinstance(machines, Machine) else machines)
        if provide is None:  # A mounted app might otherwise say so only at its first request.
            NO_CLIENTS.check(by_name.values())
        source = store
        if by_name or schedules:
            source = Runtime(
                store=store, machines=by_name, grace=grace, provide=provide, schedules=schedules
            )
    if authenticate is None:
        for machine in by_name.values():
            blueprint(machine).check_context(context)
    routers = monitoring.router, inspector.router, agui.router, routes.router  # The first wins.
    return _assemble(by_name, source, routers, authenticator, hosts, origins, max_body)


def monitoring_app(runtime: Runtime, token: str | None, hosts: Iterable[str]) -> App:
    """Return an app that opens a worker's runtime, and serves only its health and metrics."""
    by_name, authenticator = (
        machines_by_name(runtime._machines),
        auth.Authenticator(token, None, None),
    )
    routers = [monitoring.router]
    return _assemble(by_name, runtime, routers, authenticator, _parse_hosts(hosts), [], 0, None)


def _assemble(
    by_name: dict[str, AnyMachine],
    source: Runtime | str | os.PathLike[str],
    routers: Iterable[APIRouter],
    authenticator: auth.Authenticator,
    hosts: list[str],
    origins: list[str],
    max_body: int,
    openapi_url: str | None = "/openapi.json",
) -> App:
    app = App(
        title=", ".join(by_name) or "clickpen",
        version=version("clickpen"),
        lifespan=App.lifespan,
        openapi_url=openapi_url,
        docs_url=None,  # FastAPI's documentation pages load scripts from other sites.
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        middleware=[
            Middleware(auth.HostOriginMiddleware, hosts, origins, not authenticator.enabled),
            Middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"], allow_credentials=True),
            Middleware(auth.AuthMiddleware, authenticator, max_body),
        ],
        exception_handlers={HTTPException: _handle_error, RequestValidationError: _handle_error},
    )
    app.state.runtime, app.state.secured = AppRuntime(by_name, source), authenticator.enabled
    for router in routers:
        app.include_router(router)
    return app


def _parse_hosts(values: Iterable[str]) -> list[str]:
    hosts = [values] if isinstance(values, str) else list(values)
    for host in hosts:
        if not auth.host_name(host) or ("*" in host and host != "*"):
            raise ValueError(f"a host is a name such as agents.example.com, or *, not {host!r}")
    return [auth.host_name(host) for host in hosts]


def _parse_origins(values: Iterable[str]) -> list[str]:
    origins = [values] if isinstance(values, str) else list(values)
    for origin in origins:
        if not re.fullmatch(r"[\w+.-]+://[^/*\s]+/?", origin):
            raise ValueError(f"an origin is such as http://localhost:3000, not {origin!r}")
    return [origin.lower().removesuffix("/") for origin in origins]


async def _handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):  # Its own message would quote the whole body.
        first = error.errors()[0]
        error = invalid_request(validation_problem(first["loc"], first))
    return auth.error_response(error)
