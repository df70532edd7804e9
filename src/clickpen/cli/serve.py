"""The commands that run until they are stopped: `worker`, `serve`, `inspect` and `mcp`.

Each command imports its own extra when it is called, so that the others work without it.
"""

import asyncio
import contextlib
import errno
import importlib
import logging
import math
import signal
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from clickpen.cli.loading import (
    Modules,
    load_function,
    load_machine,
    load_machines,
    load_provide,
    load_schedules,
    read_context,
)
from clickpen.cli.options import Location
from clickpen.cli.output import (
    CommandResult,
    EscapingFormatter,
    Interrupted,
    WrongUsage,
    notice,
    wrong_usage,
)
from clickpen.cli.stores import make_runtime, store_errors, with_store
from clickpen.cli.terminal import format_request, run_until_signal
from clickpen.core.approvals import Approval
from clickpen.core.errors import Failure, redact_passwords
from clickpen.core.machine import AnyMachine
from clickpen.core.questions import Question
from clickpen.core.snapshot import root_of
from clickpen.flows.flow_tool import FlowTool
from clickpen.store import last_errors

_RUNTIME_OPTIONS = {"grace", "lease", "max_runs", "provide", "schedules"}
_BACKLOG = 2_048
_LINGER_SECONDS = 2  # A response has this long to finish after the runs are handed over.


class ListenOptions(NamedTuple):
    host: str
    port: int
    token: str | None
    allowed_hosts: list[str]
    allowed_origins: list[str]


class WorkerOptions(NamedTuple):
    grace: float
    lease: float | None
    max_runs: int | None

    def for_runtime(self, location: Location) -> dict[str, Any]:
        if not 0 <= self.grace < math.inf:
            raise WrongUsage("--grace is a number of seconds, from 0")
        if self.lease is not None and not 0.1 <= self.lease <= 3600:
            raise WrongUsage("--lease is a number of seconds, from 0.1 to 3600")
        if self.max_runs is not None and not isinstance(location, str):
            raise WrongUsage("--max-runs is for a store: on Temporal, no worker holds a run")
        return {name: value for name, value in self._asdict().items() if value is not None}


def run_worker(
    targets: list[str], location: Location, limits: WorkerOptions, listen: ListenOptions | None
) -> CommandResult:
    options, modules = limits.for_runtime(location), Modules()
    machines = load_machines(targets, modules)
    options["provide"] = load_provide(machines.values(), modules)
    options["schedules"] = load_schedules(machines, modules)
    with store_errors():
        runtime = make_runtime(location, machines=machines, **options)

    def on_open(url: str = "") -> None:
        runtime._backend.host.on_approval = _announce
        notice(f"serving {', '.join(machines)} in {runtime.store._label}. Ctrl-C or SIGTERM stops")
        if url:
            notice(f"health is at {url}/health, and metrics are at {url}/metrics")

    async def main() -> None:
        async with contextlib.AsyncExitStack() as stack:
            with store_errors():
                await stack.enter_async_context(runtime)
            on_open()
            await asyncio.Event().wait()

    if listen:
        from clickpen.serve.app import monitoring_app

        hosts = _allowed_hosts(listen, "read the metrics: set CLICKPEN_TOKEN")
        with store_errors():
            app = monitoring_app(runtime, listen.token, hosts)
        with _showing_failures():
            _listen(app, listen, on_open)
    else:
        with _showing_failures(), contextlib.suppress(Interrupted):
            run_until_signal(main)
    notice("stopped. Unfinished runs are left to the next worker")
    return CommandResult({"machines": list(machines)})


def serve_http(
    targets: list[str],
    location: Location,
    listen: ListenOptions,
    auth: str | None,
    context: str | None,
    limits: WorkerOptions,
) -> CommandResult:
    modules: Modules = {}
    machines = load_machines(targets, modules)
    provide, hook = load_provide(machines.values(), modules), auth and load_function(auth, modules)
    options = limits.for_runtime(location) | {"authenticate": hook, "provide": provide}
    options["schedules"] = load_schedules(machines, modules)
    if machines and (context is not None or not hook):  # Otherwise the hook supplies the context.
        values = [read_context([machine], context) for machine in machines.values()]
        if any(value != values[0] for value in values):
            raise WrongUsage("these machines need contexts of different types: serve each alone")
        options["context"] = values[0]
    with _showing_failures():
        _serve_app(machines, location, listen, **options)
    notice("stopped. Unfinished runs are left to the next server or worker")
    return CommandResult({"machines": list(machines)})


def serve_inspector(targets: list[str], location: Location, listen: ListenOptions) -> CommandResult:
    importlib.import_module("clickpen.serve")  # Fail on a missing extra before loading any file.
    show_inspector(load_machines(targets, {}), location, listen)
    return CommandResult()


def show_inspector(
    machines: Mapping[str, AnyMachine], location: Location, listen: ListenOptions, **options: Any
) -> None:
    """Serve the inspector from an app that knows these machines but runs none of them."""
    from clickpen.serve.inspector.routes import register_machines

    _serve_app({}, location, listen, lambda app: register_machines(app, machines, **options))


def _serve_app(
    machines: dict[str, AnyMachine],
    location: Location,
    listen: ListenOptions,
    setup: Any = None,
    **options: Any,
) -> None:
    from clickpen.serve import create_app

    advice = "set CLICKPEN_TOKEN, or give --auth" if machines else "set CLICKPEN_TOKEN"
    hosts = _allowed_hosts(listen, f"drive these runs: {advice}", bool(options.get("authenticate")))
    options |= {"token": listen.token, "hosts": hosts, "origins": listen.allowed_origins}
    own = {key: options.pop(key) for key in options.keys() & _RUNTIME_OPTIONS}
    label = (
        redact_passwords(location)
        if isinstance(location, str)
        else f"Temporal at {location.address}"
    )
    with store_errors():
        if isinstance(location, str) and not machines:
            app = create_app(store=location, **options)
        else:
            app = create_app(make_runtime(location, machines=machines, **own), **options)
        if setup:
            setup(app)
    served = ", ".join(machines) or "the runs"
    _listen(app, listen, lambda url: notice(f"serving {served} in {label} at {url} (Ctrl-C stops)"))


def _url_host(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def _allowed_hosts(listen: ListenOptions, danger: str, has_hook: bool = False) -> list[str]:
    """Return the names to accept. Refuse to listen beyond this machine without authentication."""
    from clickpen.serve.auth import is_loopback

    if is_loopback(listen.host):
        return listen.allowed_hosts
    if not (listen.token or has_hook):
        raise WrongUsage(f"anyone who reaches {listen.host!r} could {danger}")
    return [*listen.allowed_hosts, *filter(None, [_url_host(listen.host)])]


def _listen(app: Any, listen: ListenOptions, on_open: Callable[[str], None]) -> None:
    with _bind(listen.host, listen.port) as listener, contextlib.suppress(Interrupted):
        url = f"http://{_url_host(listen.host)}:{listener.getsockname()[1]}"
        run_until_signal(lambda: _run_uvicorn(app, listener, lambda: on_open(url)))


async def _run_uvicorn(app: Any, listener: socket.socket, on_open: Callable[[], None]) -> None:
    import uvicorn

    from clickpen.serve.protocol import DeadlineProtocol

    class NoSignalsServer(uvicorn.Server):
        @contextlib.contextmanager
        def capture_signals(self) -> Iterator[None]:
            yield  # Uvicorn's handler would wait for streams, which end only when the app does.

    config = uvicorn.Config(
        app, http=DeadlineProtocol, lifespan="off", log_config=None, access_log=False, ws="none"
    )
    server = NoSignalsServer(config)
    serving = None
    asyncio.get_running_loop().set_exception_handler(_OutOfFilesNotice())
    try:
        async with contextlib.AsyncExitStack() as stack:
            with store_errors():
                await stack.enter_async_context(app.lifespan())
            serving = asyncio.create_task(server.serve([listener]))
            stack.callback(setattr, server, "should_exit", True)  # Free the port for a successor.
            on_open()
            await asyncio.shield(serving)
    finally:
        if serving:
            await asyncio.wait([serving], timeout=_LINGER_SECONDS)
            for connection in list(server.server_state.connections):  # Their clients do not read.
                connection.transport.abort()
            await serving


class _OutOfFilesNotice:
    """Says once a minute that no file is left, which asyncio would log thousands of times."""

    _due = -math.inf

    def __call__(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        code = getattr(context.get("exception"), "errno", None)
        if "socket" not in context or code not in (errno.EMFILE, errno.ENFILE):
            loop.default_exception_handler(context)
        elif loop.time() >= self._due:
            self._due = loop.time() + 60
            notice("too many open files, so new connections wait: raise `ulimit -n`")


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        why = getattr(error, "strerror", str(error)).partition(" (while")[0]
        raise Failure(f"cannot listen on {host}, port {port}: {why}") from None
    # Connections inherit this option. asyncio sets it only on a socket made with IPPROTO_TCP.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve_mcp(
    targets: list[str], description: str | None, context: str | None, store: str | None
) -> CommandResult:
    from clickpen.mcp import mcp_server

    if description is not None and len(targets) > 1:
        raise WrongUsage("--description is for one flow: make each of several a FlowTool")
    modules: Modules = {}
    with wrong_usage(TypeError, ValueError):
        tools = [_load_flow_tool(target, modules, description) for target in targets]
        value = read_context([tool.flow for tool in tools], context)
        provide = load_provide([tool.flow for tool in tools], modules)
        server = mcp_server(*tools, context=value, store=store, provide=provide)
    if store is not None:  # Fail on a bad store now, and not at each call.
        with_store(store, lambda opened: opened.runs(limit=1), create=True)

    async def main() -> None:
        from mcp import stdio_server

        async with contextlib.AsyncExitStack() as stack:
            with contextlib.redirect_stdout(sys.__stdout__):  # Only the protocol may write there.
                read, write = await stack.enter_async_context(stdio_server())
            await server.run(read, write, server.create_initialization_options())

    notice(f"serving {', '.join(tool.name for tool in tools)} on standard input and output")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # The SDK's wait for input cannot be cancelled.
    asyncio.run(main())
    return CommandResult()


def _load_flow_tool(target: str, modules: Modules, description: str | None) -> FlowTool:
    found = load_machine(target, modules, FlowTool)
    if isinstance(found, FlowTool):
        found.description = description or found.description
        return found
    if description is None and type(found).__module__.startswith("clickpen."):
        raise WrongUsage(f"say what {target} is for, with --description or as a FlowTool")
    name = target.rpartition(":")[2]
    return FlowTool(found, None if name == type(found).__name__ else name, description)


@contextlib.contextmanager
def _showing_failures() -> Iterator[None]:
    """Print a line for each failed turn and tool call, unless the user has set up logging."""
    log = last_errors.log
    if log.hasHandlers():
        yield
        return
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("clickpen: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)


def _announce(request: Approval | Question) -> None:
    notice(f"{root_of(request.id)}: {format_request(request)}")
