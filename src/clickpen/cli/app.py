"""The commands and their options. Each imports its work when it is called, so help is quick."""

import io
import logging
import sys
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from clickpen.cli import options as o
from clickpen.cli.report import HarmlessLog, Report, conclude
from clickpen.core.errors import redacted


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:  # it quotes a URL that was given without --store
            error.message = redacted(error.message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="LLM agents as state machines.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, which may hold keys
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def options(
    show: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if show:
        from importlib.metadata import version

        print(f"clickpen {version('clickpen')}")
        raise typer.Exit


@app.command()
def ask(
    question: Annotated[str, typer.Argument(metavar="QUESTION")],
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    tools: o.Tools = None,
    mcp: o.Mcp = None,
    max_turns: o.MaxTurns = None,
    tool_timeout: o.ToolTimeout = None,
    store: o.MaybeStore = None,
    id: o.Id = None,
    as_json: o.Json = False,
) -> None:
    """Answer a question with an agent that can use tools."""
    from clickpen.cli import conduct, jobs

    agent = jobs.Agent(model, base_url, tools, max_turns, tool_timeout, mcp or None)
    sitting = conduct.Sitting(store, id, as_json)
    conclude(lambda: conduct.run(jobs.asking(question, agent), sitting), sitting.id, as_json)


@app.command()
def run(
    target: o.Target,
    input: Annotated[
        str | None, typer.Argument(metavar="INPUT", help="Text, or JSON for any other type.")
    ] = None,
    context: o.Context = None,
    store: o.MaybeStore = None,
    id: o.Id = None,
    as_json: o.Json = False,
) -> None:
    """Run a machine to its end, and print its result."""
    from clickpen.cli import conduct, jobs

    sitting = conduct.Sitting(store, id, as_json)
    conclude(
        lambda: conduct.run(jobs.running(target, input, context), sitting), sitting.id, as_json
    )


@app.command()
def chat(
    target: Annotated[
        str | None,
        typer.Argument(
            metavar=o.TARGET, help="A Conversation or any flow. By default ask's agent."
        ),
    ] = None,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    tools: o.Tools = None,
    mcp: o.Mcp = None,
    max_turns: o.MaxTurns = None,
    tool_timeout: o.ToolTimeout = None,
    context: o.Context = None,
    store: o.MaybeStore = None,
    id: o.Id = None,
    as_json: o.Json = False,
) -> None:
    """Hold a conversation: each line of input is a message."""
    from clickpen.cli import conduct, jobs
    from clickpen.cli.chat import talk

    agent = jobs.Agent(model, base_url, tools, max_turns, tool_timeout, mcp or None)
    sitting = conduct.Sitting(store, id, as_json)
    conclude(lambda: talk(jobs.chatting(target, agent, context), sitting), sitting.id, as_json)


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
def retry(
    id: o.Run,
    target: Annotated[
        str | None,
        typer.Argument(metavar=o.TARGET, help="The run's machine. By default ask's agent."),
    ] = None,
    skip: Annotated[
        bool, typer.Option("--skip", help="Leave out the message that it failed on.")
    ] = False,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    tools: o.Tools = None,
    mcp: o.Mcp = None,
    max_turns: o.MaxTurns = None,
    tool_timeout: o.ToolTimeout = None,
    store: o.Store = o.DEFAULT_STORE,
    as_json: o.Json = False,
) -> None:
    """Carry on a failed or parked run from the step before."""
    from clickpen.cli import conduct, jobs

    agent = jobs.Agent(model, base_url, tools, max_turns, tool_timeout, mcp or None)
    sitting = conduct.Sitting(store, id, as_json)
    conclude(lambda: conduct.retry(jobs.chosen(target, agent), sitting, skip), id, as_json)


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


@app.command()
def graph(target: o.Target) -> None:
    """Print a machine's states and edges as a Mermaid diagram."""
    from clickpen.cli.loading import drawn

    conclude(lambda: Report(text=drawn(target)), None, False)


def main() -> None:
    """The entry point."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an answer is never lost to an encoding
    if logging.lastResort:  # which has the log unless the user's code has set up its own
        logging.lastResort.setFormatter(HarmlessLog("clickpen: %(message)s"))
    app(prog_name="clickpen")
