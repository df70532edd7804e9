"""The entry point, and each command's options and help.

A command imports its implementation only when it is called, so that `--help` is quick.
"""

import io
import logging
import os
import sys
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from clickpen.cli import options as o
from clickpen.cli.output import CommandResult, EscapingFormatter, WrongUsage, run_command
from clickpen.core.errors import redact_passwords


class _RedactingGroup(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except typer.TyperException as error:  # The message can quote a URL given without --store.
            error.message = redact_passwords(error.message)
            raise


app = typer.Typer(
    cls=_RedactingGroup,
    help="LLM agents as state machines.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They print local variables, which may hold keys.
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def global_options(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if show_version:
        from importlib.metadata import version

        print(f"clickpen {version('clickpen')}")
        raise typer.Exit


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # An encoding must not lose an answer.
    if logging.lastResort:  # This handler is used unless the user's code sets up logging.
        logging.lastResort.setFormatter(EscapingFormatter("clickpen: %(message)s"))
    app(prog_name="clickpen")


@app.command()
def ask(
    question: Annotated[str, typer.Argument(metavar="QUESTION")],
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    tools: o.Tools = None,
    mcp: o.Mcp = None,
    max_turns: o.MaxTurns = None,
    tool_timeout: o.ToolTimeout = None,
    store: o.OptionalStore = None,
    id: o.OptionalId = None,
    as_json: o.Json = False,
) -> None:
    """Answer a question with an agent that can use tools."""
    from clickpen.cli.run import AgentOptions, RunSession, ask_spec

    agent = AgentOptions(model, base_url, tools, max_turns, tool_timeout, mcp or None)
    session = RunSession(store, id, as_json)
    run_command(lambda: session.run(ask_spec(question, agent)), session.id, as_json)


@app.command()
def run(
    target: o.Target,
    input: Annotated[
        str | None, typer.Argument(metavar="INPUT", help="Text, or JSON for any other type.")
    ] = None,
    context: o.Context = None,
    store: o.OptionalStore = None,
    id: o.OptionalId = None,
    as_json: o.Json = False,
) -> None:
    """Run a machine to its end, and print its result."""
    from clickpen.cli.run import RunSession, run_spec

    session = RunSession(store, id, as_json)
    run_command(lambda: session.run(run_spec(target, input, context)), session.id, as_json)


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
    store: o.OptionalStore = None,
    id: o.OptionalId = None,
    as_json: o.Json = False,
) -> None:
    """Hold a conversation: each line of input is a message."""
    from clickpen.cli.run import AgentOptions, RunSession, chat_spec

    agent = AgentOptions(model, base_url, tools, max_turns, tool_timeout, mcp or None)
    session = RunSession(store, id, as_json)
    run_command(lambda: session.chat(chat_spec(target, agent, context)), session.id, as_json)


@app.command()
def retry(
    id: Annotated[str | None, typer.Argument(metavar="ID", help="The run's id.")] = None,
    target: Annotated[
        str | None,
        typer.Argument(metavar=o.TARGET, help="The run's machine. By default ask's agent."),
    ] = None,
    skip: Annotated[
        bool, typer.Option("--skip", help="Leave out the message that it failed on.")
    ] = False,
    all_of: Annotated[
        str | None,
        typer.Option("--all", metavar=o.TARGET, help="Retry all such runs of this machine."),
    ] = None,
    status: Annotated[
        Literal["failed", "parked"] | None, typer.Option(help="With --all: only those with this.")
    ] = None,
    state: Annotated[str | None, typer.Option(help="With --all: only those in this state.")] = None,
    error: Annotated[
        str | None, typer.Option(metavar="TEXT", help="With --all: only if the error has this.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="AGE", help="With --all: only if changed in, say, 2h.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="With --all: list them, and change nothing.")
    ] = False,
    model: o.Model = None,
    base_url: o.BaseUrl = None,
    tools: o.Tools = None,
    mcp: o.Mcp = None,
    max_turns: o.MaxTurns = None,
    tool_timeout: o.ToolTimeout = None,
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Carry on a failed or parked run from the step before, or many such runs."""
    from clickpen.cli.operations import RetryFilter, retry_all, retry_one
    from clickpen.cli.run import AgentOptions, RunSession, machine_spec

    agent = AgentOptions(model, base_url, tools, max_turns, tool_timeout, mcp or None)
    location, wanted = o.locate(store, temporal), RetryFilter(status, state, error, since)
    session = RunSession(location, id, as_json) if isinstance(location, str) else None

    def work() -> CommandResult:
        if (id is None) == (all_of is None):
            raise WrongUsage("give either a run's id, or --all FILE.py:NAME")
        if id is None:
            return retry_all(location, machine_spec(all_of, agent), wanted, skip, dry_run)
        if dry_run or any(option is not None for option in wanted):
            raise WrongUsage("--status, --state, --error, --since and --dry-run go with --all")
        spec = machine_spec(target, agent)
        return session.retry(spec, skip) if session else retry_one(location, spec, id, skip)

    run_command(work, id, as_json)


@app.command()
def worker(
    targets: o.Targets,
    grace: o.Grace = 20,
    lease: o.Lease = None,
    max_runs: o.MaxRuns = None,
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, metavar="N", help="Serve /health and /metrics here."),
    ] = None,
    host: o.Host = "127.0.0.1",
    token: o.Token = None,
    allow_host: o.AllowHost = None,
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Carry on all stored runs of these machines, until stopped."""
    from clickpen.cli.serve import ListenOptions, WorkerOptions, run_worker

    listen = None if port is None else ListenOptions(host, port, token, allow_host or [], [])
    location, limits = o.locate(store, temporal), WorkerOptions(grace, lease, max_runs)
    run_command(lambda: run_worker(targets, location, limits, listen), None, as_json)


@app.command()
def workers(
    id: Annotated[
        str | None, typer.Argument(metavar="ID", help="List the runs that this worker holds.")
    ] = None,
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """List a store's workers, and what they hold."""
    from clickpen.cli.operations import list_workers

    run_command(lambda: list_workers(o.locate(store, temporal), id), None, as_json)


@app.command()
def preflight(
    targets: o.Targets,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="STORED", help="A machine that other code serves. It may be repeated."
        ),
    ] = None,
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Before a deploy, list the runs that this code could not open."""
    from clickpen.cli.preflight import preflight

    run_command(lambda: preflight(targets, o.locate(store, temporal), ignore or []), None, as_json)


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
    lease: o.Lease = None,
    max_runs: o.MaxRuns = None,
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Serve these machines' runs over HTTP, until stopped."""
    from clickpen.cli.serve import ListenOptions, WorkerOptions, serve_http

    listen = ListenOptions(host, port, token, allow_host or [], allow_origin or [])
    location, limits = o.locate(store, temporal), WorkerOptions(grace, lease, max_runs)
    run_command(lambda: serve_http(targets, location, listen, auth, context, limits), None, as_json)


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
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
) -> None:
    """Show a store's runs in a browser, without carrying them on."""
    from clickpen.cli.serve import ListenOptions, serve_inspector

    listen = ListenOptions(host, port, token, allow_host or [], [])
    run_command(lambda: serve_inspector(targets or [], o.locate(store, temporal), listen))


@app.command()
def mcp(
    targets: Annotated[list[str], typer.Argument(metavar=o.TARGET, help="Flows, or FlowTools.")],
    description: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What a model is told that it is for.")
    ] = None,
    context: o.Context = None,
    store: o.OptionalStore = None,
) -> None:
    """Serve flows as MCP tools, on standard input and output."""
    from clickpen.cli.serve import serve_mcp

    run_command(lambda: serve_mcp(targets, description, context, store))


@app.command()
def runs(
    status: Annotated[
        Literal["running", "idle", "waiting", "parked", "unreadable", "done", "failed"] | None,
        typer.Option(help="Only those with this status."),
    ] = None,
    state: Annotated[str | None, typer.Option(help="Only those in this state.")] = None,
    machine: Annotated[str | None, typer.Option(help="Only those with this stored name.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="The most to list.")] = 100,
    offset: Annotated[int, typer.Option(min=0, max=10**9, help="How many to skip.")] = 0,
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """List stored runs, the newest first."""
    from clickpen.cli.stores import list_runs

    filters = {"status": status, "state": state, "machine": machine}
    run_command(lambda: list_runs(o.locate(store, temporal), limit, offset, filters), None, as_json)


@app.command()
def show(
    id: o.RunId,
    step: Annotated[
        int | None, typer.Option(min=1, max=10**18, help="Show it as it was after this step.")
    ] = None,
    last: Annotated[int, typer.Option(min=1, help="How many steps the timeline has.")] = 50,
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Print a stored run's timeline and chain."""
    from clickpen.cli.stores import show_run

    run_command(lambda: show_run(o.locate(store, temporal), id, step, last), id, as_json)


@app.command()
def approve(
    id: o.RunId,
    call: o.Call = None,
    arguments: Annotated[
        str | None, typer.Option(metavar="JSON", help="Use these in place of all those shown.")
    ] = None,
    by: o.By = None,
    why: o.Why = "",
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Let a call that waits for a person go ahead."""
    from clickpen.cli.stores import decide

    location = o.locate(store, temporal)
    run_command(lambda: decide(location, id, True, call, by, why, arguments), id, as_json)


@app.command()
def deny(
    id: o.RunId,
    call: o.Call = None,
    by: o.By = None,
    why: o.Why = "",
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Refuse a call that waits for a person."""
    from clickpen.cli.stores import decide

    location = o.locate(store, temporal)
    run_command(lambda: decide(location, id, False, call, by, why, None), id, as_json)


@app.command()
def answer(
    id: o.RunId,
    text: Annotated[
        str | None, typer.Argument(metavar="TEXT", help="Text, a choice, or a value as JSON.")
    ] = None,
    question: Annotated[
        str | None, typer.Option(metavar="ID", help="The question's or call's id, if several wait.")
    ] = None,
    decline: Annotated[bool, typer.Option("--decline", help="Give no answer.")] = False,
    by: o.By = None,
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Answer a question that a run has asked."""
    from clickpen.cli import stores

    location = o.locate(store, temporal)
    run_command(lambda: stores.answer(location, id, text, decline, question, by), id, as_json)


@app.command()
def send(
    id: o.RunId,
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
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Cast a message to a stored run."""
    from clickpen.cli.stores import cast

    location = o.locate(store, temporal)
    run_command(lambda: cast(location, id, text, data, machine, type, message_id), id, as_json)


@app.command()
def fork(
    run: o.RunId,
    step: Annotated[
        int | None, typer.Option(min=1, max=10**18, help="By default the latest.")
    ] = None,
    id: Annotated[
        str | None, typer.Option(metavar="NEW", help="The copy's id. By default a random one.")
    ] = None,
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Copy a run as it was after a step, and print the copy's id."""
    from clickpen.cli import stores

    run_command(lambda: stores.fork(o.locate(store, temporal), run, step, id), id, as_json)


@app.command()
def delete(
    id: o.RunId,
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Remove a run and its history, whether or not it has ended."""
    from clickpen.cli import stores

    run_command(lambda: stores.delete(o.locate(store, temporal), id), id, as_json)


@app.command()
def prune(
    older_than: Annotated[str, typer.Option(metavar="AGE", help="Such as 30d, 12h, 5m or 0s.")],
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Remove runs that ended long ago, and others' old steps."""
    from clickpen.cli import stores

    run_command(lambda: stores.prune(o.locate(store, temporal), older_than), None, as_json)


@app.command()
def check(
    target: Annotated[str, typer.Argument(metavar=o.TARGET, help="A machine or a Scenario.")],
    input: Annotated[
        str | None, typer.Argument(metavar="INPUT", help="By default a sample of its type.")
    ] = None,
    rules: Annotated[
        str | None, typer.Option(metavar=o.TARGET, help="Rules that no call may break.")
    ] = None,
    ends: Annotated[
        bool, typer.Option("--ends", help="Fail if a model can keep the run going for ever.")
    ] = False,
    max_messages: o.Bound = None,
    max_tool_rounds: o.Bound = None,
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
    from clickpen.cli.check import check_machine

    bounds = {
        "ends": ends or None,
        "max_tool_rounds": max_tool_rounds,
        "max_messages": max_messages,
        "max_failures": max_failures,
        "max_restarts": max_restarts,
        "max_depth": max_depth,
        "max_states": max_states,
        "walks": walks,
        "seed": seed,
    }
    serve_at = port if inspect else None
    run_command(
        lambda: check_machine(target, input, complete, bounds, serve_at, rules), None, as_json
    )


@app.command()
def audit(
    target: Annotated[
        str,
        typer.Argument(metavar=o.TARGET, help="A rule, a list of rules, or a machine with rules."),
    ],
    log: Annotated[
        str | None,
        typer.Argument(
            metavar="LOG",
            help="Chat Completions conversations as JSON Lines. By default the store.",
        ),
    ] = None,
    context: Annotated[
        str | None,
        typer.Option(help="The context of all the log's conversations, as text or JSON."),
    ] = None,
    machine: Annotated[str | None, typer.Option(help="Only runs with this stored name.")] = None,
    store: o.StoreOrDefault = None,
    temporal: o.Temporal = None,
    as_json: o.Json = False,
) -> None:
    """Find the calls that broke rules, in a log or in a store's runs."""
    from clickpen.cli.audit import audit_file, audit_store

    def work() -> CommandResult:
        if log is None and context is not None:
            raise WrongUsage("--context is for a log: a stored run has its own")
        if log is None:
            return audit_store(target, o.locate(store, temporal), machine, out)
        if machine or temporal or store not in (None, os.environ.get(o.STORE_ENV)):
            raise WrongUsage("audit either a log, or a store with --store, --temporal or --machine")
        return audit_file(target, log, context, out)

    out = None if as_json else sys.stdout
    run_command(work, None, as_json)


@app.command()
def graph(target: o.Target) -> None:
    """Print a machine's states and edges as a Mermaid diagram."""
    from clickpen.cli.loading import load_diagram

    run_command(lambda: CommandResult(text=load_diagram(target)))
