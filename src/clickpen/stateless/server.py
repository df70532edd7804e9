"""Server: idle -> running -> idle, and paused from either.

Each run of the agent's queue is one task that is not safe to repeat, so a run that is cut off ends
as `OutcomeUnknown` and is never started again. Its data holds names, and no functions.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Generic, TypeVar, cast

from clickpen.core.actions import emit, postpone, refuse, reply, spawn, task
from clickpen.core.errors import OutcomeUnknown, explain
from clickpen.core.events import Call, Cast, Done, Event, Failed, Request
from clickpen.core.machine import Machine
from clickpen.core.moves import Next, fail, goto, keep
from clickpen.core.orders import Action
from clickpen.core.states import state
from clickpen.stateless.agent import Agent
from clickpen.stateless.directives import Spawn, Stop
from clickpen.stateless.errors import AgentError
from clickpen.stateless.hosting import Host, Ran
from clickpen.stateless.messages import Command, GetAgent, Pause, Resume
from clickpen.stateless.runners import Runner

A = TypeVar("A", bound=Agent[Any])

MAX_RUNS = 10_000  # for one command
# Each change of state brings back all that is postponed. So that a long line is not gone through
# for each command, this many at its head wait in the data, and run with no change in between.
BATCH = 200


@dataclass(frozen=True, slots=True)
class Life:
    """The server's data."""

    agent: Agent[Any]
    command: Command | None = None  # the one in hand
    runs: int = 0  # that it has had
    pausing: bool = False
    batch: tuple[Command, ...] = ()  # the next ones
    behind: bool = False  # whether more are postponed, which no later one may overtake


class Server(Machine[A | None, Life, A, Any], Generic[A]):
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
    """Functions that a `Register` directive may name, beside those that the agent has."""
    runners: Sequence[Runner] = ()
    """Runners of your own that a command may name, beside the class's."""
    children: Mapping[str, Machine[Any, Any, Any, Any]] = field(default_factory=dict)
    """The machines that a `Spawn` directive may name."""
    types: Sequence[Any] = ()
    """Classes that the agent may hold, beside those in its schema and its actions' annotations."""
    _host: Host = field(init=False, repr=False)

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
        host = Host(self, self.agent, self.actions, self.runners, self.children)
        object.__setattr__(self, "_host", host)

    def init(self, input: A | None) -> Next[Life]:
        try:
            life = Life(self._host.admit(self.agent if input is None else input))
        except (AgentError, TypeError) as error:
            return fail(error)
        if life.agent.pending:
            return self._proceed(replace(life, command=Command()))
        return goto(self.idle, data=life)

    @state(to=["running", "paused"])
    def idle(self, event: Event, life: Life) -> Next[Life]:
        """Wait for a command."""
        match event:
            case Call(Command() as command) | Cast(Command() as command):
                return self._refusal(command) or self._proceed(replace(life, command=command))
        return self._otherwise(event, life, self._proceed)

    @state(to=["idle", "paused"])
    def running(self, event: Event, life: Life) -> Next[Life]:
        """Run the agent's queue until it is empty, and then answer."""
        match event:
            case Done(Ran() as ran, "perform"):
                return self._after(ran, replace(life, agent=ran.agent, runs=life.runs + 1))
            case Failed(error, "perform"):
                return self._abandon(life, error)
        return self._otherwise(event, life, lambda life, *actions: keep(*actions, data=life))

    @state(to=["idle", "running"])
    def paused(self, event: Event, life: Life) -> Next[Life]:
        """Start nothing until `Resume`."""
        return self._otherwise(event, life, self._proceed)

    def settle(self, state: str, life: Life, inner: Any) -> Agent[Any]:
        # A run that is cut off may have done some of the queue, so nobody may run that again.
        return life.agent.clear_pending() if state == "running" else life.agent

    def extra_types(self) -> Iterable[Any]:
        return [*self._host.types, *self.types]

    async def perform(self, agent: Agent[Any], command: Command, fresh: bool) -> Ran:
        return await self._host.run(agent, command, fresh, self.idempotency_key, self.context)

    async def report(self, what: str) -> None:
        logging.getLogger("clickpen").error("%s (run %r)", what, self.run_id)

    def _proceed(self, life: Life, *actions: Action) -> Next[Life]:
        """With no run under way: go to the state that the data calls for."""
        if life.pausing:
            return goto(self.paused, *actions, data=life)
        if life.command is None and life.batch:
            life = replace(life, command=life.batch[0], batch=life.batch[1:])
        if life.command is None:
            return goto(self.idle, *actions, data=replace(life, behind=False))
        run = task(self.perform, life.agent, life.command, life.runs == 0)
        return goto(self.running, *actions, run, data=life)

    def _after(self, ran: Ran, life: Life) -> Next[Life]:
        """Carry out a run's directives. Then: another run, or the answer?"""
        assert life.command
        answer = _answer(life.command, life.agent)
        if stops := [emit(each) for each in ran.directives if isinstance(each, Stop)]:
            return self.stop(cast(A, life.agent), *answer, *stops, data=life)
        started = [
            spawn(self.children[each.child], each.input, key=each.child, scope="machine")
            for each in ran.directives
            if isinstance(each, Spawn)
        ]
        if not ran.unfinished:
            return self._proceed(replace(life, command=None, runs=0), *started, *answer)
        if life.runs >= MAX_RUNS:
            why = f"a command gets up to {MAX_RUNS:,} runs. Does an action enqueue for ever?"
            return self._abandon(life, AgentError("planning", why, life.agent.name), *started)
        return self._proceed(life, *started)

    def _abandon(self, life: Life, error: Exception, *actions: Action) -> Next[Life]:
        """Fail the command in hand, and drop what it left, so that the next does not run that."""
        assert life.command
        told = self._tell(life.command, error)
        life = replace(life, agent=life.agent.clear_pending(), command=None, runs=0)
        return self._proceed(life, *actions, *told)

    def _refusal(self, command: Command) -> Next[Life]:
        error = self._host.fault(command)
        return keep(*self._tell(command, error)) if error else None

    def _tell(self, command: Command, error: Exception) -> list[Action]:
        told = [emit(Failed(error, "perform"))]
        if command.caller:
            told.append(refuse(command, error))
        if not command.caller or isinstance(error, OutcomeUnknown):  # its caller may be gone too
            told.append(self._log(f"a command failed: {explain(error)}"))
        return told

    def _log(self, what: str) -> Action:
        return task(self.report, what, idempotent=True, scope="machine")

    def _otherwise(self, event: Event, life: Life, then: Callable[..., Next[Life]]) -> Next[Life]:
        """What every state does alike. `then` takes it from a `Pause` or `Resume`."""
        match event:
            case Call(Command() as command) | Cast(Command() as command):
                return self._refusal(command) or _line_up(command, life)
            case Call(Pause() | Resume() as order) | Cast(Pause() | Resume() as order):
                return then(replace(life, pausing=isinstance(order, Pause)), *_answer(order, None))
            case Call(GetAgent() as request):
                return keep(reply(request, life.agent))
            case Done(key="report") | Failed(key="report"):
                return keep()
            case Done():
                return keep(emit(event))
            case Failed(error, child):
                return keep(emit(event), self._log(f"the child {child!r} failed: {explain(error)}"))
        return None


def _line_up(command: Command, life: Life) -> Next[Life]:
    if life.behind:
        return keep(postpone())
    batch = (*life.batch, command)
    return keep(data=replace(life, batch=batch, behind=len(batch) == BATCH))


def _answer(request: Request[Any], value: object) -> list[Action]:
    """A reply, unless the request came as a cast."""
    return [reply(request, value)] if request.caller else []
