"""The commands that read or change a store, and run nothing."""

from typing import Annotated, Literal

import typer

from clickpen.cli import options as o
from clickpen.cli.report import conclude

app = typer.Typer()


@app.command()
def runs(
    status: Annotated[
        Literal["running", "idle", "waiting", "parked", "done", "failed"] | None,
        typer.Option(help="Only those with this status."),
    ] = None,
    state: Annotated[str | None, typer.Option(help="Only those in this state.")] = None,
    machine: Annotated[str | None, typer.Option(help="Only those with this stored name.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="The most to list.")] = 100,
    offset: Annotated[int, typer.Option(min=0, max=10**9, help="How many to skip.")] = 0,
    store: o.Shared = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """List stored runs, the newest first."""
    from clickpen.cli.viewing import listing

    at = o.place(store, temporal)
    conclude(lambda: listing(at, status, state, machine, limit, offset), None, as_json)


@app.command()
def show(
    id: o.Run,
    step: Annotated[
        int | None, typer.Option(min=1, max=10**18, help="Show it as it was after this step.")
    ] = None,
    last: Annotated[int, typer.Option(min=1, help="How many steps the timeline has.")] = 50,
    store: o.Shared = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Print a stored run's timeline and chain."""
    from clickpen.cli.viewing import portrait

    at = o.place(store, temporal)
    conclude(lambda: portrait(at, id, step, last), id, as_json)


@app.command()
def approve(
    id: o.Run,
    call: o.Call = None,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Use these in place of all those shown.")
    ] = None,
    by: o.By = None,
    why: o.Why = "",
    store: o.Shared = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Let a call that waits for a person go ahead."""
    from clickpen.cli.changing import decide

    at = o.place(store, temporal)
    conclude(lambda: decide(at, id, True, call, by, why, arguments), id, as_json)


@app.command()
def deny(
    id: o.Run,
    call: o.Call = None,
    by: o.By = None,
    why: o.Why = "",
    store: o.Shared = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Refuse a call that waits for a person."""
    from clickpen.cli.changing import decide

    at = o.place(store, temporal)
    conclude(lambda: decide(at, id, False, call, by, why, None), id, as_json)


@app.command()
def send(
    id: o.Run,
    text: Annotated[str | None, typer.Argument(metavar="TEXT")] = None,
    data: Annotated[str | None, typer.Option(metavar="JSON", help="Send this, not text.")] = None,
    machine: Annotated[
        str | None,
        typer.Option(metavar=o.TARGET, help="Read and check the message as one that this accepts."),
    ] = None,
    type: Annotated[
        str | None, typer.Option(metavar="CLASS", help="Which of the machine's messages it is.")
    ] = None,
    message_id: Annotated[
        str | None, typer.Option(metavar="ID", help="Makes sending it again harmless.")
    ] = None,
    store: o.Shared = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Cast a message to a stored run."""
    from clickpen.cli.changing import message, post

    at = o.place(store, temporal)
    conclude(lambda: post(at, id, *message(text, data, machine, type), message_id), id, as_json)


@app.command()
def fork(
    run: o.Run,
    step: Annotated[
        int | None, typer.Option(min=1, max=10**18, help="By default the latest.")
    ] = None,
    id: Annotated[
        str | None, typer.Option(metavar="NEW", help="The copy's id. By default a random one.")
    ] = None,
    store: o.Shared = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Copy a run as it was after a step, and print the copy's id."""
    from clickpen.cli import changing

    at = o.place(store, temporal)
    conclude(lambda: changing.fork(at, run, step, id), id, as_json)


@app.command()
def delete(id: o.Run, store: o.Store = o.DEFAULT_STORE, as_json: o.Json = False) -> None:
    """Remove a run and its history, whether or not it has ended."""
    from clickpen.cli import changing

    conclude(lambda: changing.delete(store, id), id, as_json)


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 30d, 12h, 5m or 0s.")],
    store: o.Shared = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Remove runs that ended long ago, and others' old steps."""
    from clickpen.cli import changing

    at = o.place(store, temporal)
    conclude(lambda: changing.prune(at, older_than), None, as_json)
