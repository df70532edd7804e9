"""The commands that run a machine, here and now."""

from typing import Annotated

import typer

from clickpen.cli import options as o
from clickpen.cli.report import conclude

app = typer.Typer()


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
