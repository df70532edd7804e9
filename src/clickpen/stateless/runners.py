"""A run of an agent's queue, and the runners that decide how much of the queue it takes.

A runner only chooses steps. Validation, retries, merging, directives and compensation are the
run's, so they are the same under every runner.
"""

from __future__ import annotations

import asyncio
import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from clickpen.core.errors import explain
from clickpen.stateless.actions import MAX_INSTRUCTIONS, Instruction, check_length
from clickpen.stateless.attempts import Invocation
from clickpen.stateless.directives import Deregister, Directive, Enqueue, Register, Stop, split
from clickpen.stateless.errors import AgentError, blaming
from clickpen.stateless.options import Settings
from clickpen.stateless.values import copied, fields_of

if TYPE_CHECKING:
    from clickpen.stateless.agent import Agent
    from clickpen.stateless.hosting import Host

Runner: TypeAlias = Callable[["Run"], Awaitable[object]]


async def one(run: Run) -> None:
    """Run the first instruction, and leave the rest pending."""
    if run.left:
        await run.step()


async def chain(run: Run) -> None:
    """Run all that was pending at the start, with each result feeding the actions after it."""
    fed: dict[str, Any] = {}
    for _ in range(run.left):
        if run.left:
            fed |= fields_of(await run.step(fed), "the result") or {}


def check_runner(runner: object) -> None:
    if not (callable(runner) and any(map(inspect.iscoroutinefunction, (runner, runner.__call__)))):
        raise TypeError(
            "a runner is `one` or `chain` from clickpen.stateless, or an async function that "
            f"takes a Run, not {runner!r}"
        )


class Run:
    """What a runner is given: an agent part of the way through its queue."""

    def __init__(
        self,
        agent: Agent[Any],
        settings: Settings,
        key: str,
        host: Host | None = None,
        context: object = None,
    ) -> None:
        self._agent, self._queue = agent.clear_pending(), deque(agent._pending)
        self._settings, self._key, self._host, self._context = settings, key, host, context
        self._directives: list[Directive] = []
        self._results: list[tuple[str, Any]] = []
        self._undo: list[tuple[str, Invocation]] = []
        self._steps: list[asyncio.Task[Any]] = []
        self._over = False

    @property
    def agent(self) -> Agent[Any]:
        """The agent as it is now."""
        return self._agent._with(_pending=tuple(self._queue))

    @property
    def left(self) -> int:
        """How many instructions may still run: those pending, or none after a `Stop`."""
        return 0 if self._over else len(self._queue)

    async def step(self, feed: object = None, *, index: int = 0) -> Any:
        """Take an instruction off the queue and run it. Gives its result, or raises `AgentError`.

        Args:
            feed: Values, such as an earlier result, for the parameters that were not planned.
            index: The instruction's place in the queue.
        """
        if not -self.left <= index < self.left:
            why = f"the runner asked for instruction {index} of {self.left}: check run.left first"
            raise AgentError("planning", why)
        if len(self._steps) >= MAX_INSTRUCTIONS:
            why = f"a run takes up to {MAX_INSTRUCTIONS:,} steps. Does an action enqueue for ever?"
            raise AgentError("planning", why)
        instruction = self._queue[index]
        del self._queue[index]
        # A task of the run's own, so that a step which its runner leaves behind is waited for.
        work = self._perform(instruction, feed, f"{self._key}/{len(self._steps)}")
        self._steps.append(asyncio.create_task(work))
        return await self._steps[-1]

    async def _perform(self, instruction: Instruction, feed: object, key: str) -> Any:
        name, agent = instruction.action, self._agent
        with blaming(agent.name, name):
            action = agent._action(name)
            fed = action.wanted(feed) if isinstance(feed, dict) else feed  # so as to copy less
            params = action.wanted(fields_of(fed, "the feed") or {}) | dict(instruction.params)
            context = self._context if instruction.context is None else instruction.context
            call = Invocation(action, params, agent._state, context, key)
            returned, attempts = await call.make(self._settings)
        with blaming(agent.name, name, attempts):
            result: Any = None
            fields: dict[str, Any] = {}
            try:
                result, directives = split(returned)
                fields = fields_of(result, "the result") or {}
            finally:  # it has taken effect, whatever is wrong with what it returned
                self._remember(call, {"result": result} | fields)
            if self._host:
                self._host.check(result, "the result")
            self._results.append((name, result))
            self._take_in(result, fields, directives, instruction.context)
        return copied(result)

    def _remember(self, call: Invocation, outcome: dict[str, Any]) -> None:
        if undo := call.action.compensation:
            params = undo.wanted(call.action.defaults | call.params | outcome)
            undoing = replace(call, action=undo, params=params, key=f"{call.key}/undo")
            self._undo.append((call.action.name, undoing))

    def _take_in(
        self, result: Any, fields: dict[str, Any], directives: list[Directive], context: object
    ) -> None:
        """Apply all that a step asks for, or none of it."""
        agent, queued = self._agent._with(_result=result), list[Instruction]()
        if self._settings.apply_state:
            agent = agent.set(fields, strict=self._settings.strict)
        for directive in directives:
            match directive:
                case Register(action):
                    agent = agent.register(action)
                    if self._host:
                        self._host.check_actions(agent)
                case Deregister(action):
                    agent = agent.deregister(action)
                    agent = self._host.lend(agent) if self._host else agent
                case Enqueue(action, params):
                    queued += agent.plan(action, params, context=context)._pending
        check_length(len(self._queue) + len(queued))
        if self._host:
            self._host.check_step(agent._with(_pending=tuple(queued)), directives)
        self._agent = agent
        self._queue += queued
        self._directives += directives
        self._over |= any(isinstance(directive, Stop) for directive in directives)

    async def _drive(self, runner: Runner) -> tuple[Any, tuple[Directive, ...]]:
        """Have a runner take its steps. If it fails, compensate those that finished."""
        try:
            with blaming(self._agent.name):
                await self._heed(runner)
        except AgentError as error:
            await self._compensate(error)
            raise
        return self.agent, tuple(self._directives)

    async def _heed(self, runner: Runner) -> None:
        failure: BaseException | None = None
        try:
            await runner(self)
        except Exception as error:
            failure = error
        except BaseException:
            for step in self._steps:
                step.cancel()
            raise
        finally:
            self._over = True
            behind = [step for step in self._steps if not step.done()]
            outcomes = await asyncio.gather(*behind, return_exceptions=True)
        failure = failure or next((e for e in outcomes if isinstance(e, AgentError)), None)
        while isinstance(failure, ExceptionGroup):
            failure = failure.exceptions[0]
        if isinstance(failure, AgentError):
            raise failure
        if failure:
            raise AgentError("execution", f"the runner raised {explain(failure)}") from failure

    async def _compensate(self, failure: AgentError) -> None:
        failure.results = tuple(self._results)
        for name, undoing in reversed(self._undo):
            try:
                await undoing.make(self._settings)
            except AgentError as error:
                failure.uncompensated += ((name, error.reason),)
            else:
                failure.compensated += (name,)
