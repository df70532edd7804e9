"""`Server`, the machine that keeps an agent: idle -> running -> idle, and paused from either.

Each run of the agent's queue is one non-idempotent task, so an interrupted run fails with
`OutcomeUnknown` and is never repeated. The server's messages and data hold the names of functions,
never the functions, so they can be stored.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar, Unpack, cast, get_args

from clickpen.core.actions import emit, postpone, refuse, reply, spawn, task
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import NotRunning, OutcomeUnknown, Unstorable, format_error
from clickpen.core.events import Call, Cast, Done, Event, Failed, Request
from clickpen.core.machine import Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.orders import Action
from clickpen.core.states import state
from clickpen.core.storable import StorableTypes
from clickpen.core.typecheck import format_type
from clickpen.injection import hints_of
from clickpen.stateless.actions import (
    ActionFunction,
    Instruction,
    Params,
    Plan,
    index_actions,
    name_of,
    parse_plan,
)
from clickpen.stateless.agent import (
    Agent,
    Changes,
    CommandOptions,
    Run,
    Runner,
    Settings,
    chain,
    check_runner,
    one,
    parse_options,
)
from clickpen.stateless.directives import Directive, Spawn, Stop
from clickpen.stateless.errors import AgentError, error_location
from clickpen.stateless.values import require_fields

A = TypeVar("A", bound=Agent[Any])

MAX_RUNS = 10_000  # for one command
# Every state change replays all postponed events. To avoid replaying a long backlog once per
# command, this many commands wait in the data instead, and run with no state change between them.
BATCH_SIZE = 200


@dataclass(frozen=True, init=False)
class Command(Request[Agent[Any]]):
    """`Agent.cmd` as a message, with the same arguments. The reply is the resulting agent."""

    instructions: tuple[Instruction, ...]
    state: dict[str, Any]
    runner: str | None
    settings: Settings

    def __init__(
        self,
        actions: Plan = (),
        params: Params | None = None,
        *,
        state: Changes | None = None,
        context: object = None,
        runner: Runner | None = None,
        **options: Unpack[CommandOptions],
    ) -> None:
        if runner is not None:
            check_runner(runner)
        vars(self).update(
            instructions=tuple(item for _, item in parse_plan(actions, params, context)),
            state=require_fields(state, "the state"),
            runner=runner and name_of(runner),
            settings=parse_options(options),
        )


@dataclass(frozen=True)
class GetAgent(Request[Agent[Any]]):
    """Ask for the agent as the last finished run left it. The server replies at once."""


@dataclass(frozen=True)
class Pause(Request[None]):
    """Start no more runs until `Resume`. A run in progress still finishes."""


@dataclass(frozen=True)
class Resume(Request[None]):
    """Continue after a `Pause`."""


@dataclass(frozen=True, slots=True)
class ServerData:
    agent: Agent[Any]
    command: Command | None = None  # the current command
    runs: int = 0  # how many runs the current command has finished
    pausing: bool = False
    batch: tuple[Command, ...] = ()  # the next commands
    behind: bool = False  # True once the batch has filled: new commands are postponed, in order


@dataclass(frozen=True, slots=True)
class RunResult:
    """The result of one run, with the directives that only the server can carry out."""

    agent: Agent[Any]
    directives: tuple[Spawn | Stop, ...]
    unfinished: bool  # True if another run would have work to do


class Server(Machine[A | None, ServerData, A, Any], Generic[A]):
    """Keeps an agent, and runs commands on it one at a time. Its result is the last agent.

    A run starts from `agent`, or from its input, which is another agent of that class.
    """

    accepts: ClassVar[Any] = Command | GetAgent | Pause | Resume
    raises: ClassVar[Any] = AgentError
    rests = ("idle",)
    initial: ClassVar[Sequence[Any]] = ("idle", "running")

    agent: A
    _: KW_ONLY
    actions: Sequence[Callable[..., Any]] = ()
    """The functions that a `Register` directive may name, besides the agent's own actions."""
    runners: Sequence[Runner] = ()
    """The custom runners that a command may name, besides the agent class's runner."""
    children: Mapping[str, Machine[Any, Any, Any, Any]] = field(default_factory=dict)
    """The machines that a `Spawn` directive may name."""
    types: Sequence[Any] = ()
    """The classes that the agent may hold, besides those in its schema and action annotations."""
    _host: _AgentHost = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.agent, Agent):
            name = getattr(self.agent, "__name__", "YourAgent")
            raise TypeError(f"Server takes an agent to start from: write Server({name}())")
        if not isinstance(self.children, Mapping):
            raise TypeError("children go by name: write children={'name': machine}")
        for name, child in self.children.items():
            if not isinstance(child, Machine):
                raise TypeError(f"the child {name!r} must be a machine's instance, not {child!r}")
            if name in ("perform", "report"):
                raise ValueError(f"{name!r} is the key of a task of the server: rename that child")
        object.__setattr__(self, "_host", _AgentHost(self))

    def init(self, input: A | None) -> Next[ServerData]:
        try:
            data = ServerData(self._host.admit(self.agent if input is None else input))
        except (AgentError, TypeError) as error:
            return fail(error)
        if data.agent.pending:
            return self._advance(replace(data, command=Command()))
        return goto(self.idle, data=data)

    @state(to=["running", "paused"])
    def idle(self, event: Event, data: ServerData) -> Next[ServerData]:
        """Wait for a command."""
        match event:
            case Call(Command() as command) | Cast(Command() as command):
                return self._check_command(command) or self._advance(replace(data, command=command))
        return self._handle_common(event, data, self._advance)

    @state(to=["idle", "paused"])
    def running(self, event: Event, data: ServerData) -> Next[ServerData]:
        """Run the agent's queue until it is empty, and then answer."""
        match event:
            case Done(RunResult() as ran, "perform"):
                return self._after_run(ran, replace(data, agent=ran.agent, runs=data.runs + 1))
            case Failed(error, "perform"):
                return self._fail_command(data, error)
        return self._handle_common(event, data, lambda data, *actions: keep(*actions, data=data))

    @state(to=["idle", "running"])
    def paused(self, event: Event, data: ServerData) -> Next[ServerData]:
        """Start nothing until `Resume`."""
        return self._handle_common(event, data, self._advance)

    def settle(self, state: str, data: ServerData, inner: Any) -> Agent[Any]:
        # An interrupted run may have executed part of the queue, so the queue must not run again.
        return data.agent.clear_pending() if state == "running" else data.agent

    def terminate(self, outcome: Done | Failed, state: str, data: ServerData) -> list[Action]:
        """Fail the batched commands, which never started."""
        error = NotRunning("the server ended before this command began")
        casts = [emit(Failed(error, "perform")) for command in data.batch if not command.caller]
        return [*casts, *(refuse(command, error) for command in data.batch if command.caller)]

    def extra_types(self) -> Iterable[Any]:
        return [*self._host.types, *self.types]

    async def perform(self, agent: Agent[Any], command: Command, fresh: bool) -> RunResult:
        """Run the queue once. `fresh` is True for the first run of a command."""
        return await self._host.run(agent, command, fresh, self.idempotency_key, self.context)

    async def report(self, what: str) -> None:
        """Log an error. This is a task, because a state function does no I/O."""
        logging.getLogger("clickpen").error("%s (run %r)", what, self.run_id)

    def _advance(self, data: ServerData, *actions: Action) -> Next[ServerData]:
        """Pause, start the next run or go idle. No run may be in progress."""
        if data.pausing:
            return goto(self.paused, *actions, data=data)
        if data.command is None and data.batch:
            data = replace(data, command=data.batch[0], batch=data.batch[1:])
        if data.command is None:
            return goto(self.idle, *actions, data=replace(data, behind=False))
        run = task(self.perform, data.agent, data.command, data.runs == 0)
        return goto(self.running, *actions, run, data=data)

    def _after_run(self, ran: RunResult, data: ServerData) -> Next[ServerData]:
        """Carry out a run's directives, and then reply or run the queue again."""
        assert data.command
        replies = _reply_if_call(data.command, data.agent)
        if stops := [emit(item) for item in ran.directives if isinstance(item, Stop)]:
            return self.stop(cast(A, data.agent), *replies, *stops, data=data)
        spawns = [
            spawn(self.children[item.child], item.input, key=item.child, scope="machine")
            for item in ran.directives
            if isinstance(item, Spawn)
        ]
        if not ran.unfinished:
            return self._advance(replace(data, command=None, runs=0), *spawns, *replies)
        if data.runs >= MAX_RUNS:
            reason = f"a command gets up to {MAX_RUNS:,} runs. Does an action enqueue for ever?"
            error = AgentError("planning", reason, data.agent.name)
            return self._fail_command(data, error, *spawns)
        return self._advance(data, *spawns)

    def _fail_command(
        self, data: ServerData, error: Exception, *actions: Action
    ) -> Next[ServerData]:
        """Fail the current command. Empty its queue, which the next command would otherwise run."""
        assert data.command
        notices = self._notify_failure(data.command, error)
        data = replace(data, agent=data.agent.clear_pending(), command=None, runs=0)
        return self._advance(data, *actions, *notices)

    def _check_command(self, command: Command) -> Next[ServerData]:
        """Return the move that fails an invalid command, or None if the command is valid."""
        try:
            self._host.check_command(command)
        except AgentError as error:
            return keep(*self._notify_failure(command, error))
        return None

    def _notify_failure(self, command: Command, error: Exception) -> list[Action]:
        actions = [emit(Failed(error, "perform"))]
        if command.caller:
            actions.append(refuse(command, error))
        # Whatever interrupted the run may have ended its caller too.
        if not command.caller or isinstance(error, OutcomeUnknown):
            actions.append(self._log(f"a command failed: {format_error(error)}"))
        return actions

    def _log(self, message: str) -> Action:
        return task(self.report, message, idempotent=True, scope="machine")

    def _handle_common(
        self, event: Event, data: ServerData, go: Callable[..., Next[ServerData]]
    ) -> Next[ServerData]:
        """Handle events that all states treat alike. `go` makes the move after Pause or Resume."""
        match event:
            case Call(Command() as command) | Cast(Command() as command):
                if refusal := self._check_command(command):
                    return refusal
                if data.behind:
                    return keep(postpone())
                batch = (*data.batch, command)
                return keep(data=replace(data, batch=batch, behind=len(batch) == BATCH_SIZE))
            case Call(Pause() | Resume() as message) | Cast(Pause() | Resume() as message):
                data = replace(data, pausing=isinstance(message, Pause))
                return go(data, *_reply_if_call(message, None))
            case Call(GetAgent() as request):
                return keep(reply(request, data.agent))
            case Done(key="report") | Failed(key="report"):
                return keep()
            case Done():
                return keep(emit(event))
            case Failed(error, child):
                report = self._log(f"the child {child!r} failed: {format_error(error)}")
                return keep(emit(event), report)
        return None


def _reply_if_call(request: Request[Any], value: object) -> list[Action]:
    return [reply(request, value)] if request.caller else []


class _AgentHost:
    """A server's `RunHost`: it finds functions by name, and checks that values can be stored."""

    def __init__(self, server: Server[Any]) -> None:
        agent: Agent[Any] = server.agent
        self._server, self._agent_class = server, type(agent)
        with error_location(agent.name):
            self._actions = index_actions(server.actions, agent._known)
        self._runners: dict[str | None, Runner] = {None: agent._runner}
        for runner in (one, chain, agent._runner, *server.runners):
            check_runner(runner)
            if self._runners.setdefault(name_of(runner), runner) != runner:
                raise ValueError(f"two runners are called {name_of(runner)!r}: rename one")
        self.types = [self._agent_class, agent.schema, *_storable_types(self._actions.values())]

    def admit(self, agent: Agent[Any]) -> Agent[Any]:
        """Check that the server can run this agent, and return it as plain data."""
        if type(agent) is not self._agent_class:
            expected = self._agent_class.__name__
            raise TypeError(f"this server runs a {expected}, not {type(agent).__name__}")
        with error_location(agent.name):
            self.check_actions(agent)
            self.check_step(agent, ())
            self.check_storable(agent._result, "the result")
        return _detach_actions(agent)

    async def run(
        self, agent: Agent[Any], command: Command, fresh: bool, key: str, context: object
    ) -> RunResult:
        agent = self.attach_actions(agent)
        if fresh:
            agent = agent.set(command.state, strict=command.settings.strict)
            agent = agent.plan(command.instructions)
            with error_location(agent.name):
                self.check_storable(agent._state, "the state")
        run = Run(agent, command.settings, key, self, context)
        agent, directives = await run._execute(self._runners[command.runner])
        own = tuple(_storable_form(item) for item in directives if isinstance(item, Spawn | Stop))
        return RunResult(_detach_actions(agent), own, bool(agent._pending and run._steps))

    def attach_actions(self, agent: Agent[Any]) -> Agent[Any]:
        """Give the agent every function that the server declares, so that names resolve."""
        return agent._replace(_registered=self._actions)

    def check_storable(self, value: object, label: str) -> None:
        try:
            blueprint(self._server).storable.require(value, f"a value in {label}", "types")
        except Unstorable as error:
            raise AgentError("validation", str(error)) from None

    def check_command(self, command: Command) -> None:
        with error_location(self._agent_class.name):
            self.check_storable(command.state, "the state")
            self._check_instructions(command.instructions)
            if command.runner not in self._runners:
                reason = f"the server has no runner {command.runner!r}: add it to its `runners`"
                raise AgentError("planning", reason)

    def check_actions(self, agent: Agent[Any]) -> None:
        known = agent._known
        for name in agent.actions:
            declared = self._actions.get(name)
            if declared is None or not declared.matches(known.get(name, declared).function):
                why = f"the server does not declare {name}: add it, as in Server(actions=[{name}])"
                raise AgentError("planning", why)

    def check_step(self, agent: Agent[Any], directives: Iterable[Directive]) -> None:
        self.check_storable(agent._state, "the state")
        self._check_instructions(agent._pending)
        for directive in directives:
            if isinstance(directive, Spawn):
                self._check_spawn(directive)
            elif isinstance(directive, Stop):
                self.check_storable(directive.reason, "the reason to stop")

    def _check_instructions(self, instructions: Iterable[Instruction]) -> None:
        for instruction in instructions:
            self.check_storable(instruction.params, f"the parameters of {instruction.action}")
            self.check_storable(instruction.context, "the context")

    def _check_spawn(self, directive: Spawn) -> None:
        name, children = directive.child, self._server.children
        if name not in children:
            reason = f"the server has no child {name!r}. Its `children` are: "
            raise AgentError("planning", reason + (", ".join(children) or "none"))
        child = blueprint(self._server).info_of(children[name], "Spawn")
        if not child.fits_input(directive.input):
            expected, actual = format_type(child.input_type), format_type(type(directive.input))
            reason = f"the child {name!r} takes {expected} as input, not {actual}"
            raise AgentError("validation", reason)
        self.check_storable(directive.input, f"the input of {name!r}")


def _storable_form(directive: Spawn | Stop) -> Spawn | Stop:
    if isinstance(directive, Spawn) and isinstance(directive.input, Agent):
        return Spawn(directive.child, _detach_actions(directive.input))  # Its server has them.
    return directive


def _detach_actions(agent: Agent[Any]) -> Agent[Any]:
    return agent._replace(_registered={})


def _storable_types(actions: Iterable[ActionFunction]) -> list[Any]:
    """Return the storable types in the actions' annotations. Other types fail when they appear."""
    types = []
    for action in actions:
        hints = list(hints_of(action.function).values())
        for hint in hints:
            try:
                StorableTypes().add(hint, action.name)
                types.append(hint)
            except Unstorable:  # The hint may be a bound client, or a result with a directive.
                hints += get_args(hint)
    return types
