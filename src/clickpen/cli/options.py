"""The arguments and options that commands share."""

from pathlib import Path
from typing import Annotated, NamedTuple

import typer

STORE_ENV = "CLICKPEN_STORE"
DEFAULT_STORE = "runs.db"
INSPECTOR_PORT = 8001  # It differs from the port of `serve`, so both can run at once.
TARGET = "FILE.py:NAME"

Target = Annotated[
    str, typer.Argument(metavar=TARGET, help="A machine, or a class that needs no arguments.")
]
Targets = Annotated[
    list[str],
    typer.Argument(
        metavar=TARGET,
        help="Add =STORED if the store knows one by another name than that of its class.",
    ),
]
RunId = Annotated[str, typer.Argument(metavar="ID", help="The run's id.")]
OptionalId = Annotated[
    str | None, typer.Option("--id", metavar="ID", help="The run's id. By default a random one.")
]
Json = Annotated[bool, typer.Option("--json", help="Print id, status, output and error as JSON.")]
OptionalStore = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|URL",
        envvar=STORE_ENV,
        help="Keep the run in this SQLite file or postgresql:// URL, so that it can be continued.",
    ),
]
StoreOrDefault = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="FILE|URL",
        envvar=STORE_ENV,
        help=f"A SQLite file or postgresql:// URL. By default {DEFAULT_STORE}, and with --temporal "
        "none: there it holds only large values.",
    ),
]
Temporal = Annotated[
    str | None,
    typer.Option(metavar="ADDRESS", help="The runs are on this cluster, such as localhost:7233."),
]
Context = Annotated[str | None, typer.Option(help="The run's context, as text or JSON.")]
Grace = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", help="How long to wait, on stopping, for work that cannot be redone."
    ),
]
Lease = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        help="How long it may be silent before others take its runs. By default 3, on Temporal 10.",
    ),
]
MaxRuns = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="The most runs to work on at once. The others wait."),
]

Host = Annotated[
    str, typer.Option(metavar="ADDRESS", help="Where to listen. Any but loopback needs a token.")
]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 picks a free one.")]
Token = Annotated[
    str | None,
    typer.Option(metavar="SECRET", envvar="CLICKPEN_TOKEN", help="What every request must have."),
]
AllowHost = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A name that the server is reached by.")
]
AllowOrigin = Annotated[
    list[str] | None, typer.Option(metavar="URL", help="A site whose pages may use the server.")
]

Model = Annotated[
    str | None,
    typer.Option(help="Such as openai-chat:NAME. By default $CLICKPEN_MODEL, else local."),
]
BaseUrl = Annotated[
    str | None, typer.Option(metavar="URL", help="The server of an openai-chat model.")
]
Tools = Annotated[
    Path | None,
    typer.Option(metavar="FILE.py", help="Use its @tool functions, not calculator and clock."),
]
Mcp = Annotated[
    list[str] | None,
    typer.Option(metavar="COMMAND|URL", help="Use an MCP server's tools. It may be repeated."),
]
MaxTurns = Annotated[
    int | None, typer.Option(min=1, help="The most replies to ask for. By default 10.")
]
ToolTimeout = Annotated[
    float | None,
    typer.Option(metavar="SECONDS", help="How long one reply's tools may take. By default 60."),
]

Call = Annotated[
    str | None,
    typer.Option("--call", metavar="CALL", help="The approval's or call's id, if several wait."),
]
By = Annotated[str | None, typer.Option(metavar="WHO", help="By default your login name.")]
Why = Annotated[str, typer.Option(metavar="TEXT", help="The reason, which is recorded.")]
Bound = Annotated[int | None, typer.Option(min=0, metavar="N")]


class TemporalLocation(NamedTuple):
    address: str
    store: str | None


Location = str | TemporalLocation  # A string is a store's file or URL.


def locate(store: str | None, temporal: str | None) -> Location:
    if temporal is None:
        return DEFAULT_STORE if store is None else store
    return TemporalLocation(temporal, store)
