"""The commands and their options."""

import contextlib
import io
import sys
from functools import reduce
from importlib.metadata import version
from operator import or_
from pathlib import Path
from typing import Annotated

import typer

from clickpen.cli.builtin import calculator, clock
from clickpen.cli.conduct import Job, conduct
from clickpen.cli.display import one_line
from clickpen.cli.loading import WrongUsage, load_machine, load_tools, read_value
from clickpen.core.blueprint import blueprint
from clickpen.core.diagram import diagram
from clickpen.core.hints import alternatives
from clickpen.flows.react import ReAct
from clickpen.llm.errors import ModelError
from clickpen.llm.names import load_model

app = typer.Typer(
    help="LLM agents as state machines.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which may hold keys
    rich_markup_mode=None,
)

Target = Annotated[
    str,
    typer.Argument(metavar="FILE.py:NAME", help="A machine, or a class that needs no arguments."),
]
Id = Annotated[str | None, typer.Option(help="The run's id. By default a random one.")]
Json = Annotated[bool, typer.Option("--json", help="Print id, status, output and error as JSON.")]


@app.callback(invoke_without_command=True)
def options(
    show: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if show:
        print(f"clickpen {version('clickpen')}")
        raise typer.Exit


@app.command()
def ask(
    question: Annotated[str, typer.Argument(metavar="QUESTION")],
    model: Annotated[
        str | None,
        typer.Option(help="Such as openai-chat:NAME. By default $CLICKPEN_MODEL, else local."),
    ] = None,
    base_url: Annotated[
        str | None, typer.Option(metavar="URL", help="The server of an openai-chat model.")
    ] = None,
    tools: Annotated[
        Path | None,
        typer.Option(metavar="FILE.py", help="Use its @tool functions, not calculator and clock."),
    ] = None,
    max_turns: Annotated[int, typer.Option(min=1, help="The most replies to ask for.")] = 10,
    tool_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long one reply's tools may take.")
    ] = 60,
    id: Id = None,
    as_json: Json = False,
) -> None:
    """Answer a question with an agent that can use tools."""

    def prepare() -> Job:
        if not question.strip():
            raise WrongUsage('the question is empty: try clickpen ask "What is 1234 * 5678?"')
        if not tool_timeout > 0:
            raise WrongUsage("--tool-timeout is a number of seconds above 0")
        functions = load_tools(tools) if tools else [calculator, clock]
        try:
            chosen = load_model(model, base_url=base_url)
        except ModelError as error:
            raise WrongUsage(str(error)) from None
        agent = ReAct(chosen, tools=functions, max_turns=max_turns, tool_timeout=tool_timeout)
        if hasattr(chosen, "prepare"):  # a download is easiest to interrupt on the main thread
            chosen.prepare()
        return Job(agent, question)

    raise typer.Exit(conduct(prepare, id, as_json))


@app.command()
def run(
    target: Target,
    input: Annotated[
        str | None, typer.Argument(metavar="[INPUT]", help="Text, or JSON for any other type.")
    ] = None,
    context: Annotated[str | None, typer.Option(help="The run's context, as text or JSON.")] = None,
    id: Id = None,
    as_json: Json = False,
) -> None:
    """Run a machine to its end, and print its result."""

    def prepare() -> Job:
        machine = load_machine(target)
        plan = blueprint(machine)
        wanted = [hint for each in plan.members.values() for hint in each.machine.context_types()]
        return Job(
            machine,
            read_value(input, plan.root.input_type, "the input"),
            read_value(context, reduce(or_, alternatives(wanted[0])), "--context")
            if wanted
            else context,
        )

    raise typer.Exit(conduct(prepare, id, as_json))


@app.command()
def graph(target: Target) -> None:
    """Print a machine's states and edges as a Mermaid diagram."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            drawn = diagram(load_machine(target))
    except (WrongUsage, ValueError) as error:
        print(f"clickpen: {one_line(str(error))}", file=sys.stderr)
        raise typer.Exit(2) from None
    print(drawn, end="")


def main() -> None:
    """The entry point."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an answer is never lost to an encoding
    app(prog_name="clickpen")
