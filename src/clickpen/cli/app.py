"""The entry point, which puts the commands together."""

import io
import logging
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from clickpen.cli.commands import lasting, running, static, stored
from clickpen.cli.report import HarmlessLog
from clickpen.core.errors import redact_passwords


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:  # it quotes a URL that was given without --store
            error.message = redact_passwords(error.message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="LLM agents as state machines.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which may hold keys
    rich_markup_mode=None,
)
for group in (running, lasting, stored, static):
    app.add_typer(group.app)


@app.callback(invoke_without_command=True)
def options(
    show: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if show:
        from importlib.metadata import version

        print(f"clickpen {version('clickpen')}")
        raise typer.Exit


def main() -> None:
    """The entry point."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an answer is never lost to an encoding
    if logging.lastResort:  # which has the log unless the user's code has set up its own
        logging.lastResort.setFormatter(HarmlessLog("clickpen: %(message)s"))
    app(prog_name="clickpen")
