"""The commands that go on until they are stopped."""

from typing import Annotated

import typer

from clickpen.cli import options as o
from clickpen.cli.report import Report, conclude

app = typer.Typer()


@app.command()
def worker(
    targets: o.Targets,
    grace: o.Grace = 20,
    store: o.Shared = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Carry on all stored runs of these machines, until stopped."""
    from clickpen.cli.worker import work

    at = o.place(store, temporal)
    conclude(lambda: work(targets, at, grace), None, as_json)


@app.command()
def serve(
    targets: o.Targets,
    host: o.Host = "127.0.0.1",
    port: o.Port = 8000,
    token: o.Token = None,
    auth: Annotated[
        str | None,
        typer.Option(metavar="FILE.py:FUNCTION", help="Your own authentication hook."),
    ] = None,
    allow_host: o.AllowHost = None,
    allow_origin: o.AllowOrigin = None,
    context: o.Context = None,
    grace: o.Grace = 20,
    store: o.Shared = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Serve these machines' runs over HTTP, until stopped."""
    from clickpen.cli import serving

    where = serving.Where(host, port, token, allow_host or [], allow_origin or [])
    at = o.place(store, temporal)
    conclude(lambda: serving.serve(targets, at, where, auth, context, grace), None, as_json)


@app.command()
def inspect(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar=o.TARGET, help="The runs' machines, to draw them and send to them."),
    ] = None,
    host: o.Host = "127.0.0.1",
    port: o.Port = o.INSPECTOR_PORT,
    token: o.Token = None,
    allow_host: o.AllowHost = None,
    store: o.Shared = None,
    temporal: o.Temporal = None,
) -> None:
    """Show a store's runs in a browser, without carrying them on."""
    from clickpen.cli import inspecting, serving

    where = serving.Where(host, port, token, allow_host or [], [])
    at = o.place(store, temporal)
    conclude(lambda: inspecting.inspect(targets or [], at, where), None, False)


@app.command("mcp")
def serve_mcp(
    targets: Annotated[list[str], typer.Argument(metavar=o.TARGET, help="Flows, or FlowTools.")],
    description: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What a model is told that it is for.")
    ] = None,
    context: o.Context = None,
    store: o.MaybeStore = None,
) -> None:
    """Serve flows as MCP tools, on standard input and output."""

    def work() -> Report:
        from clickpen.cli.mcp import serve

        return serve(targets, description, context, store)

    conclude(work, None, False)
