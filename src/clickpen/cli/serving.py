"""`clickpen serve`: an app on a port, until a signal stops it."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from clickpen.cli.jobs import context_for
from clickpen.cli.loading import load_function, load_several
from clickpen.cli.options import Place
from clickpen.cli.report import Interrupted, Report, WrongUsage, say
from clickpen.cli.stopping import checked_grace, until_signal
from clickpen.cli.stores import refusals, runtime_at
from clickpen.core.errors import Failure, redact_passwords

BACKLOG = 2_048  # connections that wait to be accepted
LINGER = 2  # seconds that a response has to go out, once the runs are handed over


@dataclass(frozen=True)
class Where:
    """Where to listen, and whom to let in."""

    host: str
    port: int
    token: str | None
    hosts: list[str]
    origins: list[str]


def serve(
    targets: list[str],
    store: Place,
    where: Where,
    auth: str | None,
    context: str | None,
    grace: float,
) -> Report:
    files: dict[Path, ModuleType] = {}
    machines, hook = load_several(targets, files), auth and load_function(auth, files)
    options: dict[str, Any] = {"authenticate": hook, "grace": checked_grace(grace)}
    if machines and (context is not None or not hook):  # else each caller has their own
        values = [context_for([machine], context) for machine in machines.values()]
        if any(value != values[0] for value in values):
            raise WrongUsage("these machines need contexts of different types: serve each alone")
        options["context"] = values[0]
    listen(machines, store, where, **options)
    say("stopped. Unfinished runs are left to the next server or worker")
    return Report({"machines": list(machines)})


def listen(
    machines: dict[str, Any], store: Place, where: Where, prepare: Any = None, **options: Any
) -> None:
    from clickpen.serve import create_app
    from clickpen.serve.auth import is_loopback

    if not (is_loopback(where.host) or where.token or options.get("authenticate")):
        raise WrongUsage(
            f"anyone who reaches {where.host!r} could drive these runs: set CLICKPEN_TOKEN"
            + ", or give --auth" * bool(machines)
        )
    named = [] if is_loopback(where.host) or not where.host else [_in_url(where.host)]
    with refusals():
        hosts, origins = [*where.hosts, *named], where.origins
        options |= {"token": where.token, "hosts": hosts, "origins": origins}
        if isinstance(store, str):
            app, label = create_app(machines, store=store, **options), redact_passwords(store)
        else:
            runtime = runtime_at(store, machines=machines, grace=options.pop("grace", 0))
            app, label = create_app(runtime, **options), f"Temporal at {store.address}"
        if prepare:
            prepare(app)
    with _bound(where.host, where.port) as listener, contextlib.suppress(Interrupted):
        url = f"http://{_in_url(where.host)}:{listener.getsockname()[1]}"
        what = f"{', '.join(machines) or 'the runs'} in {label}"
        until_signal(lambda: _run(app, listener, f"serving {what} at {url} (Ctrl-C stops)"))


async def _run(app: Any, listener: socket.socket, greeting: str) -> None:
    import uvicorn

    class Server(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            yield  # it would wait for streams, which end only when the app does

    settings: dict[str, Any] = {"log_config": None, "access_log": False, "ws": "none"}
    server = Server(uvicorn.Config(app, lifespan="off", **settings))
    serving = None
    try:
        async with contextlib.AsyncExitStack() as stack:
            with refusals():
                await stack.enter_async_context(app.lifespan())
            serving = asyncio.create_task(server.serve([listener]))
            stack.callback(setattr, server, "should_exit", True)  # frees the port for a successor
            say(greeting)
            await asyncio.shield(serving)
    finally:
        if serving:
            await asyncio.wait([serving], timeout=LINGER)
            for connection in list(server.server_state.connections):  # whose clients do not read
                connection.transport.abort()
            await serving


def _bound(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, TypeError) as error:
        why = getattr(error, "strerror", str(error)).partition(" (while")[0]
        raise Failure(f"cannot listen on {host}, port {port}: {why}") from None
    # Connections inherit it. asyncio sets it only if the socket was made with IPPROTO_TCP.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _in_url(host: str) -> str:
    return f"[{host}]" if ":" in host else host
