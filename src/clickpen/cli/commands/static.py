"""The commands that look at a machine without running it."""

from typing import Annotated

import typer

from clickpen.cli import options as o
from clickpen.cli.report import Report, conclude

app = typer.Typer()


@app.command()
def check(
    target: Annotated[str, typer.Argument(metavar=o.TARGET, help="A machine or a Scenario.")],
    input: Annotated[
        str | None, typer.Argument(metavar="INPUT", help="By default a sample of its type.")
    ] = None,
    max_messages: o.Bound = None,
    max_failures: o.Bound = None,
    max_restarts: o.Bound = None,
    max_depth: o.Bound = None,
    max_states: o.Bound = None,
    walks: o.Bound = None,
    seed: o.Bound = None,
    complete: Annotated[
        bool, typer.Option("--complete", help="Fail also if a bound cuts the search.")
    ] = False,
    inspect: Annotated[
        bool, typer.Option("--inspect", help="Show what is found in a browser, until stopped.")
    ] = False,
    port: o.Port = o.INSPECTOR_PORT,
    as_json: o.Json = False,
) -> None:
    """Look for bugs in every ordering of what can happen to a machine."""
    from clickpen.cli import checking

    bounds = {
        "max_messages": max_messages,
        "max_failures": max_failures,
        "max_restarts": max_restarts,
        "max_depth": max_depth,
        "max_states": max_states,
        "walks": walks,
        "seed": seed,
    }
    shown_at = port if inspect else None
    conclude(lambda: checking.check(target, input, complete, bounds, shown_at), None, as_json)


@app.command()
def graph(target: o.Target) -> None:
    """Print a machine's states and edges as a Mermaid diagram."""
    from clickpen.cli.loading import drawn

    conclude(lambda: Report(text=drawn(target)), None, False)
