"""What a command is to run: a machine, the name that a store knows it by, and its input.

A machine that the command makes itself has a name that no class can have, so that no worker takes
its runs for those of its own ReAct or Conversation.
"""

import hashlib
import json
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from clickpen.cli.builtin import calculator, clock
from clickpen.cli.loading import load_named, load_tools, read_value
from clickpen.cli.report import WrongUsage, wrong_usage
from clickpen.core.blueprint import blueprint
from clickpen.core.machine import AnyMachine
from clickpen.core.typecheck import alternatives
from clickpen.flows.conversation import Conversation
from clickpen.flows.react import DEFAULT_TURNS, ReAct
from clickpen.llm.errors import ModelError
from clickpen.llm.names import load_model
from clickpen.llm.tools import Tool, toolbox

ASK, CHAT = "ask:", "chat:"  # how those names begin


@dataclass(frozen=True)
class Job:
    machine: AnyMachine
    name: str
    input: Any = None
    context: Any = None

    def warm_up(self) -> None:
        """Fetch and load embedded models now: that is easiest to interrupt on the main thread."""
        if self.name.removeprefix(CHAT).startswith(ASK):
            agent = self.machine.flow if isinstance(self.machine, Conversation) else self.machine
            prepare: Callable[[], object] = getattr(vars(agent)["model"], "prepare", lambda: None)
            prepare()

    def check_name(self, id: str, stored: str) -> None:
        """Raise unless a run with this stored name is one of this machine's."""
        if stored == self.name:
            return
        kind, ours = (name.rpartition(":")[0] + ":" for name in (stored, self.name))
        if kind == ours and kind.endswith(ASK):
            how = (
                "with other tools: give --tools and --mcp with the same names, parameters and marks"
            )
        elif stored.startswith((ASK, CHAT)):
            how = f"by `clickpen {stored.partition(':')[0]}`, as {stored}: use that command"
        else:
            how = f"as {stored}, not {self.name}: give its machine, as FILE.py:NAME={stored}"
        raise WrongUsage(f"the run {id!r} was started {how}. Or else use a new id")


@dataclass(frozen=True)
class Agent:
    """The options of the built-in agent. None stands for one that was not given."""

    model: str | None
    base_url: str | None
    tools: Path | None
    max_turns: int | None
    tool_timeout: float | None
    mcp: list[str] | None = None


def asking(question: str, agent: Agent) -> Job:
    if not question.strip():
        raise WrongUsage('the question is empty: try clickpen ask "What is 1234 * 5678?"')
    return replace(chosen(None, agent), input=question)


def running(target: str, input: str | None, context: str | None) -> Job:
    name, machine = load_named(target)
    value = read_value(input, blueprint(machine).root.input_type, "the input")
    return Job(machine, name, value, context_for([machine], context))


def chatting(target: str | None, agent: Agent, context: str | None) -> Job:
    job = chosen(target, agent)
    if not isinstance(job.machine, Conversation):
        with wrong_usage(TypeError):
            job = Job(Conversation(job.machine), CHAT + job.name)
    return replace(job, context=context_for([job.machine], context))


def chosen(target: str | None, agent: Agent) -> Job:
    """The user's machine, or else the built-in agent."""
    if target is not None:
        if any(option is not None for option in astuple(agent)):
            raise WrongUsage(
                f"{target} has its own model, tools and limits: leave out those options. "
                "CLICKPEN_MODEL sets the model of a flow that names none"
            )
        name, machine = load_named(target)
        return Job(machine, name)
    timeout = 60 if agent.tool_timeout is None else agent.tool_timeout
    if not timeout > 0:
        raise WrongUsage("--tool-timeout is a number of seconds above 0")
    tools = _tools(agent)
    with wrong_usage(ModelError):
        model = load_model(agent.model, base_url=agent.base_url)
    turns = agent.max_turns or DEFAULT_TURNS
    return Job(ReAct(model, tools=tools, max_turns=turns, tool_timeout=timeout), _name_for(tools))


def _tools(agent: Agent) -> list[Tool]:
    tools = load_tools(agent.tools) if agent.tools else []
    for server in agent.mcp or ():
        from clickpen.cli.mcp import tools_of

        tools += tools_of(server)
    try:
        return list(toolbox(tools if agent.tools or agent.mcp else [calculator, clock]).values())
    except ValueError as error:
        raise WrongUsage(f"{error}. An MCPTools goes in the file of --tools") from None


def _name_for(tools: list[Tool]) -> str:
    """A call that was approved or cut off under one set of tools must not run under another."""
    marks = {t.name: [_defaults(t.parameters), t.idempotent, bool(t.approval)] for t in tools}
    return ASK + hashlib.sha256(json.dumps(marks, sort_keys=True).encode()).hexdigest()[:8]


def _defaults(schema: dict[str, Any]) -> dict[str, Any]:
    """Each parameter's default. The rest of a schema is checked at each call, or is only prose."""
    parameters = schema.get("properties", {})
    return {
        name: [each["default"]] if "default" in each else [] for name, each in parameters.items()
    }


def context_for(machines: list[AnyMachine], text: str | None) -> Any:
    members = [each for machine in machines for each in blueprint(machine).members.values()]
    wanted = [hint for each in members for hint in each.machine.context_types()]
    return read_value(text, reduce(or_, alternatives(wanted[0])), "--context") if wanted else text
