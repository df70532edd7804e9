"""`clickpen ask`, `run`, `chat` and `retry`: each starts or continues one run, and watches it."""

import hashlib
import json
import os
import shlex
import sys
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from clickpen.cli.builtin_tools import calculator, clock
from clickpen.cli.loading import (
    Modules,
    load_named,
    load_provide,
    load_tools,
    read_context,
    read_input,
)
from clickpen.cli.options import STORE_ENV
from clickpen.cli.output import CommandResult, WrongUsage, as_text, error_line, notice, wrong_usage
from clickpen.cli.stores import store_errors, stored_chain, with_store
from clickpen.cli.terminal import (
    Display,
    Keyboard,
    format_question,
    format_request,
    run_until_signal,
    typed_answer,
)
from clickpen.cli.watcher import ObservedRun, RunWatcher
from clickpen.core.errors import Failure
from clickpen.core.machine import AnyMachine, HasOutput
from clickpen.core.updates import Emitted, Transition, Update
from clickpen.flows.conversation import Answered, Conversation, conversation_path
from clickpen.flows.react import DEFAULT_TURNS, ReAct
from clickpen.llm.errors import ModelError
from clickpen.llm.names import load_model
from clickpen.llm.text import escape_controls, transcript
from clickpen.llm.tools import Tool, toolbox
from clickpen.runtime.catalog import ClassName
from clickpen.runtime.clients import Provide
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Runtime
from clickpen.store import RunInfo, Store, Unreadable
from clickpen.store.history import by_kind
from clickpen.store.layout import differs_in_wrappers

# The stored name of a machine that a command builds has one of these prefixes. No class can have
# such a name, so no worker mistakes these runs for those of its own ReAct or Conversation.
_ASK, _CHAT = "ask:", "chat:"
_RECAP_MESSAGES = 6  # A continued chat first shows this many earlier messages on a terminal.


@dataclass(frozen=True)
class RunSpec:
    machine: AnyMachine
    stored_name: str
    input: Any = None
    context: Any = None
    provide: Provide | None = None

    def warm_up(self) -> None:
        """Download and load an embedded model on the main thread, where Ctrl-C can stop it."""
        if self.stored_name.removeprefix(_CHAT).startswith(_ASK):
            agent = self.machine.flow if isinstance(self.machine, Conversation) else self.machine
            if prepare := getattr(vars(agent)["model"], "prepare", None):
                prepare()

    def check_name(self, id: str, name: str) -> None:
        """Raise `WrongUsage` if a run stored under `name` belongs to another machine."""
        if name == self.stored_name:
            return
        prefix, own_prefix = (n.rpartition(":")[0] + ":" for n in (name, self.stored_name))
        if prefix == own_prefix and prefix.endswith(_ASK):
            how = (
                "with other tools: give --tools and --mcp with the same names, parameters and marks"
            )
        elif name.startswith((_ASK, _CHAT)):
            how = f"by `clickpen {name.partition(':')[0]}`, as {name}: use that command"
        else:
            how = f"as {name}, not {self.stored_name}: give its machine, as FILE.py:NAME={name}"
        raise WrongUsage(f"the run {id!r} was started {how}. Or else use a new id")


class AgentOptions(NamedTuple):
    """The options of the built-in agent. An option that was not given is None."""

    model: str | None
    base_url: str | None
    tools: Path | None
    max_turns: int | None
    tool_timeout: float | None
    mcp: list[str] | None


def ask_spec(question: str, agent: AgentOptions) -> RunSpec:
    if not question.strip():
        raise WrongUsage('the question is empty: try clickpen ask "What is 1234 * 5678?"')
    return replace(machine_spec(None, agent), input=question)


def run_spec(target: str, input: str | None, context: str | None) -> RunSpec:
    spec = _named_spec(target)
    value = read_input(spec.machine, input)
    return replace(spec, input=value, context=read_context([spec.machine], context))


def chat_spec(target: str | None, agent: AgentOptions, context: str | None) -> RunSpec:
    spec = machine_spec(target, agent)
    if conversation_path(spec.machine) is None:
        with wrong_usage(TypeError):
            name = _CHAT + spec.stored_name
            spec = replace(spec, machine=Conversation(spec.machine), stored_name=name)
    return replace(spec, context=read_context([spec.machine], context))


def machine_spec(target: str | None, agent: AgentOptions) -> RunSpec:
    """Return the user's machine, or the built-in agent if there is no `target`."""
    if target is not None:
        if any(option is not None for option in agent):
            raise WrongUsage(
                f"{target} has its own model, tools and limits: leave out those options. "
                "CLICKPEN_MODEL sets the model of a flow that names none"
            )
        return _named_spec(target)
    timeout = 60 if agent.tool_timeout is None else agent.tool_timeout
    if not timeout > 0:
        raise WrongUsage("--tool-timeout is a number of seconds above 0")
    modules: Modules = {}
    tools = _agent_tools(agent, modules)
    with wrong_usage(ModelError):
        model = load_model(agent.model, base_url=agent.base_url)
    turns = agent.max_turns or DEFAULT_TURNS
    react = ReAct(model, tools=tools, max_turns=turns, tool_timeout=timeout)
    return RunSpec(react, _ASK + _hash_tools(tools), provide=load_provide([react], modules))


def _named_spec(target: str) -> RunSpec:
    modules: Modules = {}
    name, machine = load_named(target, modules)
    return RunSpec(machine, name, provide=load_provide([machine], modules))


def _agent_tools(agent: AgentOptions, modules: Modules) -> list[Tool]:
    tools = load_tools(agent.tools, modules) if agent.tools else []
    for server in agent.mcp or ():
        from clickpen.mcp import MCPTools

        with wrong_usage(ConnectionError, ValueError):
            tools += MCPTools(server)  # The server stays up until the command exits.
    try:
        return list(toolbox(tools if agent.tools or agent.mcp else [calculator, clock]).values())
    except ValueError as error:
        raise WrongUsage(f"{error}. An MCPTools goes in the file of --tools") from None


def _hash_tools(tools: list[Tool]) -> str:
    """Hash the tools, so that a call approved or cut off under one set never runs under another.

    Of a schema, only names and defaults count. The rest is checked at each call, or is only prose.
    """
    signatures = {}
    for tool in tools:
        schemas = tool.parameters.get("properties", {})
        defaults = {name: [s["default"]] if "default" in s else [] for name, s in schemas.items()}
        signatures[tool.name] = [defaults, tool.idempotent, bool(tool.approval)]
    return hashlib.sha256(json.dumps(signatures, sort_keys=True).encode()).hexdigest()[:8]


class _ChatDisplay(Display):
    """Hides states, and prints and records each turn's answer.

    Answers come from the conversation's stream and not from replies. So an answer is shown even if
    its message came from another process, or from this command before it was killed.
    """

    def __init__(self, stdout: TextIO, as_json: bool, machine: AnyMachine) -> None:
        super().__init__(stdout)
        self.turns: list[dict[str, Any]] = []
        self._as_json, self._path = as_json, conversation_path(machine)

    def show(self, update: Update) -> None:
        match update:
            case Emitted(Answered(messages, output, error), self._path):
                self.end_line()
                problem = error and error_line(error)
                self.turns.append({"messages": messages, "output": output, "error": problem})
                if problem:
                    notice(problem)
                elif not self._as_json and (text := self.unless_shown(as_text(output))) is not None:
                    text = escape_controls(text) if self._stdout.isatty() else text
                    print(text, file=self._stdout, flush=True)
            case _ if not isinstance(update, Transition):
                super().show(update)


class RunSession:
    """One command's work on one run. The run is in memory if there is no `store`."""

    def __init__(self, store: str | None, id: str | None, as_json: bool) -> None:
        self.id = os.urandom(16).hex() if id is None else id
        self._store, self._as_json, self._id_is_random = store, as_json, id is None
        self._stdout = sys.stdout  # `run_command` redirects it while the command works.
        self._display, self._keyboard = Display(self._stdout), Keyboard()
        self._prompts = self._keyboard.is_terminal and not as_json
        self._resume_hint = "repeat this command" + (f" with --id {self.id}" if id is None else "")

    def run(self, spec: RunSpec) -> CommandResult:
        """Continue the run until it ends or waits for a person."""

        async def work(watcher: RunWatcher) -> CommandResult:
            run = await watcher.wait_for("waiting")
            return self._report_waiting(run) if run else await self._report_output(watcher.ref)

        existing = self._prepare(spec)
        if existing and existing.status == "failed":
            notice(f"the run has failed before: see {self._command_hint('retry')}")
        return self._watch(spec, work)

    def retry(self, spec: RunSpec, skip: bool) -> CommandResult:
        """Retry a failed or parked run. A machine that never ends is left once it is idle."""
        assert self._store is not None
        self._resume_hint = "use the command that started it, or a worker"

        async def start(runtime: Runtime) -> Ref[Any]:
            with store_errors():
                return await runtime.retry(self.id, spec.machine, skip=skip)

        async def work(watcher: RunWatcher) -> CommandResult:
            if (run := await watcher.wait_for("waiting", "idle", "parked")) is None:
                return await self._report_output(watcher.ref)
            if run.status == "parked":
                return CommandResult(status="failed", error=f"it is parked again: {run.error}")
            if run.status == "waiting":
                return self._report_waiting(run)
            notice(
                f"the run now waits for a message or a timer. To continue it, {self._resume_hint}"
            )
            return CommandResult(status="idle")

        spec.check_name(self.id, with_store(self._store, lambda store: store.run(self.id)).machine)
        spec.warm_up()
        return self._watch(spec, work, start=start)

    def chat(self, spec: RunSpec) -> CommandResult:
        """Send each line of input as a message once the turn has ended, or as an answer."""
        self._display = display = _ChatDisplay(self._stdout, self._as_json, spec.machine)
        turns, keyboard, stored = display.turns, self._keyboard, self._store is not None

        async def work(watcher: RunWatcher) -> CommandResult:
            lines_read = 0
            while run := await watcher.wait_for("idle", "waiting"):
                if run.status == "waiting":
                    if not self._prompts and await self._answer_from_input(watcher, run):
                        lines_read += 1
                        continue
                    if not keyboard.is_terminal:
                        notice(f"the input is sent up to line {lines_read}, and no further")
                    return self._report_waiting(run, turns)
                line = await watcher.unless_ended(keyboard.read_line("you> "))
                if line is None and not watcher.has_ended:
                    return end_of_input()
                lines_read += 1
                if line and line.strip():
                    with store_errors():
                        await watcher.ref.cast(line)
            advice = ": use a new --id" if stored else ""
            return CommandResult(
                turns, status="failed", error=f"the conversation has ended{advice}"
            )

        def end_of_input() -> CommandResult:
            if keyboard.is_terminal and stored:
                notice(f"the conversation is stored. To continue it, {self._resume_hint}")
            if keyboard.is_terminal or not (failed := sum(bool(turn["error"]) for turn in turns)):
                return CommandResult(turns)
            return CommandResult(
                turns, status="failed", error=f"{failed} of {len(turns)} turns failed"
            )

        existing = self._prepare(spec)
        if keyboard.is_terminal:
            if self._store is not None and existing:
                snapshots = with_store(self._store, lambda store: store.dump(self.id))
                if chain := stored_chain(snapshots[self.id]):
                    print(transcript(None, list(chain)[-_RECAP_MESSAGES:]))
            notice("Ctrl-D leaves")
        else:
            self._resume_hint += ", without the input that it has sent"
        return self._watch(spec, work)

    async def _answer_from_input(self, watcher: RunWatcher, run: ObservedRun) -> bool:
        """Answer the oldest question with the next line. Return False if it is to keep waiting.

        Only one line is tried, since the lines after a bad answer were not meant as answers.
        """
        if not (questions := by_kind(run.waiting)[1]):
            return False
        print(f"? {format_question(questions[0])}", file=sys.stderr, flush=True)
        if (line := await self._keyboard.read_line("you> ")) is None:
            return False
        try:
            answer = typed_answer(questions[0], line)
        except ValueError as error:
            notice(str(error))
            return False
        await watcher.respond(questions[0], answer)
        return True

    def _prepare(self, spec: RunSpec) -> RunInfo | None:
        """Return the stored run, if any. It is checked before the slow load of a model."""

        async def find(store: Store) -> RunInfo | None:
            with suppress(LookupError):
                return await store.run(self.id)
            return None

        async def is_rewrapped(store: Store) -> bool:
            assert existing
            reader = await store._reader_at(self.id, None)
            return differs_in_wrappers(spec.machine, existing.machine, reader)

        existing = None if self._store is None else with_store(self._store, find, create=True)
        rewrapped = False
        if self._store is not None and existing and existing.machine != spec.stored_name:
            unnamed = isinstance(spec.stored_name, ClassName)
            rewrapped = unnamed and with_store(self._store, is_rewrapped)
        if existing and not rewrapped:
            spec.check_name(self.id, existing.machine)
        if not (existing and existing.status in ("done", "failed")):
            spec.warm_up()
            if existing:
                notice(f"continuing the run {self.id} from step {existing.step}")
            elif self._store is not None and self._id_is_random:
                notice(f"the run's id is {self.id}")
        return existing

    def _watch(
        self,
        spec: RunSpec,
        work: Callable[[RunWatcher], Awaitable[CommandResult]],
        start: Callable[[Runtime], Awaitable[Ref[Any]]] | None = None,
    ) -> CommandResult:
        """Call `work` while this process drives the run, or follows the process that owns it."""
        stored = self._store is not None
        keyboard = self._keyboard if self._prompts else None

        async def main() -> CommandResult:
            async with Runtime(store=self._store, provide=spec.provide) as runtime:
                if stored:
                    with store_errors():
                        runtime._durable.catalog.set_name(spec.machine, spec.stored_name)
                ref = await (start(runtime) if start else self._spawn(spec, runtime))
                async with aclosing(RunWatcher(runtime, ref, self._display, keyboard)) as watcher:
                    return await work(watcher)

        advice = f"the run is stored. To continue it, {self._resume_hint}" if stored else ""
        return run_until_signal(main, advice)

    async def _spawn(self, spec: RunSpec, runtime: Runtime) -> Ref[Any]:
        try:
            return await runtime.spawn(spec.machine, spec.input, id=self.id, context=spec.context)
        except (Failure, Unreadable):
            raise
        except (TypeError, ValueError) as error:
            problem, id_taken, _ = str(error).partition(": use a new id")
            advice = ": give the same one to continue it, or use a new --id" if id_taken else ""
            raise WrongUsage(problem + advice) from None

    def _report_waiting(self, run: ObservedRun, output: Any = None) -> CommandResult:
        approvals, questions = by_kind(run.waiting)
        for option, requests in (("--call", approvals), ("--question", questions)):
            needs_id = len(requests) > 1 and self._store is not None
            for request in requests:
                prefix = f"{option} {shlex.quote(request.id)}: " if needs_id else ""
                notice(prefix + format_request(request))
        result = CommandResult(output, status="waiting", waiting=approvals, questions=questions)
        if self._store is None:
            nobody = "nobody decided" if approvals else "nobody answered"
            error = f"{nobody}, and the run is not kept: use a terminal, or give --store"
            return replace(result, error=error)
        steps = [f"decide with {self._command_hint('approve')} or `deny`"] if approvals else []
        if questions:
            steps.append(f"answer with {self._command_hint('answer', ' TEXT')}")
        notice(f"{' and '.join(steps)}, then {self._resume_hint}")
        return result

    async def _report_output(self, ref: Ref[Any]) -> CommandResult:
        result = await ref.result()
        output = result.output if isinstance(result, HasOutput) else result
        text = None if output is None else self._display.unless_shown(as_text(output))
        return CommandResult(output, text)

    def _command_hint(self, verb: str, arguments: str = "") -> str:
        """Return a command for the user to paste. A URL is hidden, as it may hold a password."""
        assert self._store is not None
        store = "URL" if "://" in self._store else shlex.quote(self._store)
        option = "" if self._store == os.environ.get(STORE_ENV) else f" --store {store}"
        return f"`clickpen {verb} {shlex.quote(self.id)}{arguments}{option}`"
