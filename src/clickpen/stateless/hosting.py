"""What a server lends its agent: functions by name, and the check that all else can be stored.

A run makes these checks at each step, so that a fault is compensated and fails one command alone.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from clickpen.core.blueprint import blueprint
from clickpen.core.declared import Declared
from clickpen.core.errors import Unstorable
from clickpen.core.hints import spell
from clickpen.core.machine import AnyMachine
from clickpen.functions import hints_of
from clickpen.stateless.actions import Action, Instruction, catalogue, name_of
from clickpen.stateless.agent import Agent
from clickpen.stateless.directives import Directive, Spawn, Stop
from clickpen.stateless.errors import AgentError, blaming
from clickpen.stateless.messages import Command
from clickpen.stateless.runners import Run, Runner, chain, check_runner, one


@dataclass(frozen=True, slots=True)
class Ran:
    """The end of one run, as a server needs it."""

    agent: Agent[Any]
    directives: tuple[Spawn | Stop, ...]
    unfinished: bool  # whether another run would have work to do


class Host:
    """The declarations of one server."""

    def __init__(
        self,
        server: AnyMachine,
        agent: Agent[Any],
        actions: Iterable[Callable[..., Any]],
        runners: Iterable[Runner],
        children: Mapping[str, AnyMachine],
    ) -> None:
        self._server, self._class, self._children = server, type(agent), children
        with blaming(agent.name):
            self._actions = catalogue(actions, agent._known)
        self._runners: dict[str | None, Runner] = {None: agent._runner}
        for runner in (one, chain, agent._runner, *runners):
            check_runner(runner)
            if self._runners.setdefault(name_of(runner), runner) != runner:
                raise ValueError(f"two runners are called {name_of(runner)!r}: rename one")
        self.types = [self._class, agent.schema, *_types(self._actions.values())]

    def admit(self, agent: Agent[Any]) -> Agent[Any]:
        """The agent as plain data, if this server can run it."""
        if type(agent) is not self._class:
            raise TypeError(
                f"this server runs a {self._class.__name__}, not {type(agent).__name__}"
            )
        with blaming(agent.name):
            self.check_actions(agent)
            self.check_step(agent, ())
            self.check(agent._result, "the result")
        return agent._with(_registered={})

    def fault(self, command: Command) -> AgentError | None:
        """Why a command cannot even wait for its turn."""
        try:
            with blaming(self._class.name):
                self.check(command.state, "the state")
                self._check_instructions(command.instructions)
                if command.runner not in self._runners:
                    why = f"the server has no runner {command.runner!r}: add it to its `runners`"
                    raise AgentError("planning", why)
        except AgentError as error:
            return error
        return None

    async def run(
        self, agent: Agent[Any], command: Command, fresh: bool, key: str, context: object
    ) -> Ran:
        """Run the queue once. A fresh command sets its state and plans its actions first."""
        agent = self.lend(agent)
        if fresh:
            agent = agent.set(command.state, strict=command.settings.strict)
            agent = agent.plan(command.instructions)
            with blaming(agent.name):
                self.check(agent._state, "the state")
        run = Run(agent, command.settings, key, self, context)
        agent, directives = await run._drive(self._runners[command.runner])
        ours = tuple(_by_name(each) for each in directives if isinstance(each, Spawn | Stop))
        return Ran(agent._with(_registered={}), ours, bool(agent._pending and run._steps))

    def lend(self, agent: Agent[Any]) -> Agent[Any]:
        """The agent with every function that a name may stand for."""
        return agent._with(_registered=self._actions)

    def check(self, value: object, what: str) -> None:
        try:
            blueprint(self._server).declared.require(value, f"a value in {what}", "types")
        except Unstorable as error:
            raise AgentError("validation", str(error)) from None

    def check_actions(self, agent: Agent[Any]) -> None:
        known = agent._known
        for name in agent.actions:
            ours = self._actions.get(name)
            if ours is None or not ours.answers_to(known.get(name, ours).function):
                why = f"the server does not declare {name}: add it, as in Server(actions=[{name}])"
                raise AgentError("planning", why)

    def check_step(self, agent: Agent[Any], directives: Iterable[Directive]) -> None:
        self.check(agent._state, "the state")
        self._check_instructions(agent._pending)
        for directive in directives:
            if isinstance(directive, Spawn):
                self._check_child(directive)
            elif isinstance(directive, Stop):
                self.check(directive.reason, "the reason to stop")

    def _check_instructions(self, instructions: Iterable[Instruction]) -> None:
        for each in instructions:
            self.check(each.params, f"the parameters of {each.action}")
            self.check(each.context, "the context")

    def _check_child(self, spawn: Spawn) -> None:
        if spawn.child not in self._children:
            why = f"the server has no child {spawn.child!r}. Its `children` are: "
            raise AgentError("planning", why + (", ".join(self._children) or "none"))
        child = blueprint(self._server).member(self._children[spawn.child], "Spawn")
        if not child.fits_input(spawn.input):
            raise AgentError(
                "validation",
                f"the child {spawn.child!r} takes {spell(child.input_type)} as input, "
                f"not {spell(type(spawn.input))}",
            )
        self.check(spawn.input, f"the input of {spawn.child!r}")


def _by_name(directive: Spawn | Stop) -> Spawn | Stop:
    """An agent goes to a child server without its functions, which that server declares."""
    match directive:
        case Spawn(child, Agent() as agent):
            return Spawn(child, agent._with(_registered={}))
    return directive


def _types(actions: Iterable[Action]) -> list[Any]:
    """The storable types in the actions' annotations. Any other is refused if it appears."""
    found = []
    for action in actions:
        pending = list(hints_of(action.function).values())
        for hint in pending:
            try:
                Declared().add(hint, action.name)
                found.append(hint)
            except Unstorable:  # such as a bound client, or a directive beside the result
                pending += get_args(hint)
    return found
