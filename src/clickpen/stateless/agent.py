"""`Agent`, an immutable value, and `Run`, which executes an agent's queue.

An agent's fields are plain data, except `_registered`, which a server empties before it stores the
agent. Agents share their private fields and never mutate them, so callers get copies.

A runner only chooses which instructions run. `Run` validates, retries, merges results, applies
directives and compensates, so those behave the same under every runner.
"""

from __future__ import annotations

import asyncio
import copy
import inspect
import uuid
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import FrozenInstanceError, dataclass, field, replace
from datetime import timedelta
from typing import (
    Any,
    ClassVar,
    Generic,
    NoReturn,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    Unpack,
    cast,
    get_args,
    get_origin,
)

from pydantic import BaseModel, create_model
from typing_extensions import TypeVar

from clickpen.core.errors import format_error
from clickpen.core.retry import Retry
from clickpen.stateless.actions import (
    MAX_INSTRUCTIONS,
    ActionCall,
    ActionFunction,
    ActionRef,
    Instruction,
    Params,
    Plan,
    check_queue_length,
    index_actions,
    name_of,
    parse_plan,
)
from clickpen.stateless.directives import Deregister, Directive, Enqueue, Register, Stop, split
from clickpen.stateless.errors import AgentError, error_location
from clickpen.stateless.values import StateSchema, copy_fields, deep_copy, require_fields, to_model

S = TypeVar("S", bound=BaseModel, covariant=True, default=BaseModel)

Changes: TypeAlias = Mapping[str, Any] | BaseModel
Runner: TypeAlias = Callable[["Run"], Awaitable[object]]


async def one(run: Run) -> None:
    """Run the first instruction, and leave the rest pending."""
    if run.left:
        await run.step()


async def chain(run: Run) -> None:
    """Run every instruction that was pending at the start. Each result feeds the later actions."""
    feed: dict[str, Any] = {}
    for _ in range(run.left):
        if run.left:
            feed |= copy_fields(await run.step(feed), "the result") or {}


def check_runner(runner: object) -> None:
    if not (callable(runner) and any(map(inspect.iscoroutinefunction, (runner, runner.__call__)))):
        raise TypeError(
            "a runner is `one` or `chain` from clickpen.stateless, or an async function that "
            f"takes a Run, not {runner!r}"
        )


@dataclass(frozen=True, init=False, repr=False, match_args=False)
class Agent(Generic[S]):
    """An immutable state, a queue of instructions and a set of allowed actions.

    Subclass it as `class Clerk(Agent[Order], actions=[...])`, where `Order` is the state's schema.
    The class also takes `name`, `description` and `runner` as keywords. Every operation returns a
    new agent, or raises `AgentError`.
    """

    name: ClassVar[str] = "Agent"
    description: ClassVar[str] = ""
    schema: ClassVar[type[BaseModel]] = create_model("Anything")
    _schema: ClassVar[StateSchema] = StateSchema(schema)
    _class_actions: ClassVar[Mapping[str, ActionFunction]] = {}
    _runner: ClassVar[Any] = staticmethod(chain)

    id: str
    dirty: bool
    """True if the state has been set since the agent was created, or since `mark_clean`."""
    actions: tuple[str, ...]
    """The names of the allowed actions."""
    _state: dict[str, Any] = field(hash=False)
    _pending: tuple[Instruction, ...] = field(hash=False)
    _result: Any = field(hash=False)
    _registered: dict[str, Any] = field(compare=False)  # actions that the class does not declare

    def __init_subclass__(
        cls,
        *,
        name: str | None = None,
        description: str | None = None,
        actions: Iterable[Callable[..., Any]] = (),
        runner: Runner | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init_subclass__(**kwargs)
        _check_class_body(cls)
        cls.name = name or vars(cls).get("name", cls.__name__)
        description = description or vars(cls).get("description") or cls.__doc__
        cls.description = inspect.cleandoc(description or cls.description)
        cls.schema = _schema_of(cls)
        cls._schema = StateSchema(cls.schema)
        with error_location(cls.name):
            cls._class_actions = index_actions(actions, cls._class_actions)
        if runner is not None:
            check_runner(runner)
            cls._runner = staticmethod(runner)

    def __init__(
        self, id: str | None = None, state: Changes | None = None, *, strict: bool = False
    ) -> None:
        """The id is random by default, and `state` is merged into the schema's defaults."""
        if not isinstance(id, str | None):
            raise TypeError(
                f"an id is text, not {type(id).__name__}: "
                f"write {type(self).__name__}(id=..., state=...)"
            )
        with error_location(self.name):
            defaults = self._schema.defaults()
            initial = self._schema.merge(defaults, require_fields(state, "the state"), strict)
        id = uuid.uuid4().hex if id is None else id
        vars(self).update(id=id, dirty=False, actions=tuple(self._class_actions), _state=initial)
        vars(self).update(_pending=(), _result=None, _registered={})

    @property
    def state(self) -> Mapping[str, Any]:
        """A copy of the state, as plain dicts."""
        return deep_copy(self._state)

    @property
    def pending(self) -> tuple[Instruction, ...]:
        """A copy of the queue."""
        return deep_copy(self._pending)

    @property
    def result(self) -> Any:
        """A copy of the last action's return value, without its directives."""
        return deep_copy(self._result)

    def validate(self, *, strict: bool = False) -> S:
        """Return the state as an instance of the schema. Every required field must be present."""
        with error_location(self.name):
            return cast(S, to_model(self.schema, self._state, strict))

    def set(self, changes: Changes, *, strict: bool = False) -> Self:
        """Merge changes into the state, at any depth, and validate it. Lists are replaced whole.

        Keys that the schema lacks are kept by default, and are an error with `strict`.
        """
        with error_location(self.name):
            if not (values := require_fields(changes, "the state")):
                return self
            state = self._schema.merge(self._state, values, strict)
        return self._replace(_state=state, dirty=True)

    def register(self, *actions: ActionRef | Iterable[ActionRef]) -> Self:
        """Allow more actions. An action that the class declares can be given by name."""
        refs = _flatten(actions)
        with error_location(self.name):
            known = index_actions([ref for ref in refs if not isinstance(ref, str)], self._known)
            for ref in refs:
                if isinstance(ref, str) and ref not in known:
                    reason = "no function of this name is known: register the function itself"
                    raise AgentError("planning", reason, action=ref)
        allowed = tuple(dict.fromkeys([*self.actions, *map(name_of, refs)]))
        registered = {name: known[name] for name in known if name not in self._class_actions}
        return self._replace(actions=allowed, _registered=registered)

    def deregister(self, *actions: ActionRef | Iterable[ActionRef]) -> Self:
        """Stop allowing these actions. Their pending instructions stay queued and fail when run."""
        with error_location(self.name):
            removed = {self._allowed_name(ref) for ref in _flatten(actions)}
        allowed = tuple(name for name in self.actions if name not in removed)
        kept = {name: action for name, action in self._registered.items() if name not in removed}
        return self._replace(actions=allowed, _registered=kept)

    def plan(self, actions: Plan, params: Params | None = None, *, context: object = None) -> Self:
        """Queue an action, or a list of actions and `(action, params)` pairs, atomically.

        Each action receives `context` in any parameter that is marked `Context[...]`.
        """
        with error_location(self.name):
            parsed = parse_plan(actions, params, context)
            for ref, _ in parsed:
                self._allowed_name(ref)
            check_queue_length(len(self._pending) + len(parsed))
        added = tuple(instruction for _, instruction in parsed)
        return self._replace(_pending=self._pending + added)

    async def run(
        self, *, runner: Runner | None = None, **options: Unpack[CommandOptions]
    ) -> tuple[Self, tuple[Directive, ...]]:
        """Run the queue. Return the new agent and the directives that its actions returned."""
        runner = self._runner if runner is None else runner
        check_runner(runner)
        return await Run(self, parse_options(options), uuid.uuid4().hex)._execute(runner)

    async def cmd(
        self,
        actions: Plan,
        params: Params | None = None,
        *,
        state: Changes | None = None,
        context: object = None,
        runner: Runner | None = None,
        **options: Unpack[CommandOptions],
    ) -> tuple[Self, tuple[Directive, ...]]:
        """`set` this state, `plan` these actions and `run`."""
        agent = self.set({} if state is None else state, strict=parse_options(options).strict)
        return await agent.plan(actions, params, context=context).run(runner=runner, **options)

    def mark_clean(self) -> Self:
        """Clear the dirty flag, for example after you have saved the agent."""
        return self._replace(dirty=False)

    def clear_pending(self) -> Self:
        """Empty the queue."""
        return self._replace(_pending=())

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(id={self.id!r}, state={self._state!r}, "
            f"pending={[item.action for item in self._pending]}, actions={list(self.actions)}, "
            f"dirty={self.dirty}, result={self._result!r})"
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self  # An agent is immutable, and its actions may hold live clients.

    @property
    def _known(self) -> dict[str, ActionFunction]:
        """Every action whose function the agent has, including those that it does not allow."""
        return {**self._class_actions, **self._registered}

    def _replace(self, **fields: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def _allowed_name(self, ref: ActionRef) -> str:
        """Return an action's name, or raise if the agent does not allow that action."""
        name = name_of(ref)
        if name not in self.actions:
            allowed = ", ".join(self.actions) or "none"
            reason = f"it is not registered. The actions are: {allowed}. Add it with register(...)"
            raise AgentError("planning", reason, action=name)
        if (action := self._known.get(name)) and not action.matches(ref):
            reason = "it is not registered, though another function of its name is"
            raise AgentError("planning", reason, action=name)
        return name


def _refuse_mutation(agent: Agent[Any], name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(
        f"cannot change {type(agent).__name__}.{name}: an agent is a value. "
        "Use the new agent that set, plan or register returns"
    )


# A frozen dataclass may not define these methods in its body, and the generated ones let an
# instance of a subclass gain attributes.
Agent.__setattr__ = Agent.__delattr__ = _refuse_mutation  # type: ignore[assignment]


def _flatten(actions: Iterable[Any]) -> list[ActionRef]:
    refs: list[ActionRef] = []
    for item in actions:
        refs += item if isinstance(item, Iterable) and not isinstance(item, str) else [item]
    return refs


def _check_class_body(cls: type[Agent[Any]]) -> None:
    for name in ("actions", "runner"):
        if name in vars(cls):
            raise TypeError(
                f"{cls.__name__}.{name} would have no effect: "
                f"write `class {cls.__name__}(Agent[...], {name}=...)`"
            )
    for name, hint in inspect.get_annotations(cls).items():
        if "ClassVar" not in str(hint) and name not in ("name", "description", "schema"):
            raise TypeError(
                f"{cls.__name__}.{name} would not be part of the state: make it a field of a "
                f"pydantic model, and write `class {cls.__name__}(Agent[ThatModel])`"
            )


def _schema_of(cls: type[Agent[Any]]) -> type[BaseModel]:
    """Return the model in the class's `Agent[...]` base, or else the schema that it inherits."""
    bases = vars(cls).get("__orig_bases__", ())
    agent_bases = [base for base in bases if issubclass(get_origin(base) or object, Agent)]
    args = [arg for base in agent_bases for arg in get_args(base)[:1]]
    concrete = (arg for arg in args if arg not in (Any, BaseModel) and not isinstance(arg, TypeVar))
    schema = next(concrete, cls.schema)
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise TypeError(f"the schema of {cls.__name__} must be a pydantic model, not {schema!r}")
    return schema


class CommandOptions(TypedDict, total=False):
    """The keyword options of `run`, `cmd` and `Command`. docs/stateless.md explains them."""

    apply_state: bool
    strict: bool
    timeout: float | timedelta | None
    retry: bool | Retry
    max_retries: int
    backoff: float | timedelta


@dataclass(frozen=True, slots=True)
class Settings:
    """Validated `CommandOptions`, as plain data that a server can store."""

    apply_state: bool = True
    strict: bool = False
    timeout: float | None = None
    retry: Retry | None = None


def parse_options(options: CommandOptions) -> Settings:
    """Validate the options, and combine `retry`, `max_retries` and `backoff` into one policy."""
    if unknown := options.keys() - CommandOptions.__optional_keys__:
        known = ", ".join(["runner", *CommandOptions.__annotations__])
        raise TypeError(f"there is no option {unknown.pop()!r}. The options are: {known}")
    timeout = options.get("timeout")
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise ValueError(f"timeout is seconds above zero, a timedelta or None, not {timeout!r}")
    retry = options.get("retry", "max_retries" in options or "backoff" in options)
    if not isinstance(retry, bool | Retry):
        raise TypeError(f"retry is True, False or a Retry: for a count, use max_retries={retry!r}")
    base = retry if isinstance(retry, Retry) else Retry()
    retries = options.get("max_retries", base.attempts - 1)
    if not (isinstance(retries, int) and retries >= 0):
        raise ValueError(f"max_retries is a whole number from 0, not {retries!r}")
    backoff = options.get("backoff", base.backoff)
    policy = Retry(retries + 1, backoff=backoff, max_wait=base.max_wait, on=base.on)
    apply_state, strict = options.get("apply_state", True), options.get("strict", False)
    return Settings(apply_state, strict, seconds, policy if retry else None)


class RunHost(Protocol):
    """The server's part in a run. Each `check_` method raises `AgentError`.

    A run makes these checks at every step, so that a value which the server cannot store is
    compensated like any other failure, and fails only its own command.
    """

    def attach_actions(self, agent: Agent[Any]) -> Agent[Any]: ...
    def check_actions(self, agent: Agent[Any]) -> None: ...
    def check_storable(self, value: object, label: str) -> None: ...
    def check_step(self, agent: Agent[Any], directives: Iterable[Directive]) -> None: ...


class Run:
    """An agent partway through its queue. A runner receives it and calls `step`."""

    def __init__(
        self,
        agent: Agent[Any],
        settings: Settings,
        key: str,
        host: RunHost | None = None,
        context: object = None,
    ) -> None:
        self._agent, self._queue = agent.clear_pending(), deque(agent._pending)
        self._settings, self._key, self._host, self._context = settings, key, host, context
        self._directives: list[Directive] = []
        self._results: list[tuple[str, Any]] = []
        self._compensations: list[tuple[str, ActionCall]] = []
        self._steps: list[asyncio.Task[Any]] = []
        self._stopped = False

    @property
    def agent(self) -> Agent[Any]:
        """The agent after the steps that have finished so far."""
        return self._agent._replace(_pending=tuple(self._queue))

    @property
    def left(self) -> int:
        """The number of pending instructions, or 0 after a `Stop`."""
        return 0 if self._stopped else len(self._queue)

    async def step(self, feed: object = None, *, index: int = 0) -> Any:
        """Dequeue the instruction at `index` and run it. Return its result, or raise `AgentError`.

        The fields of `feed`, such as an earlier result, fill the parameters that the plan omitted.
        """
        if not -self.left <= index < self.left:
            problem = f"the runner asked for instruction {index} of {self.left}"
            raise AgentError("planning", f"{problem}: check run.left first")
        if len(self._steps) >= MAX_INSTRUCTIONS:
            problem = f"a run takes up to {MAX_INSTRUCTIONS:,} steps"
            raise AgentError("planning", f"{problem}. Does an action enqueue for ever?")
        instruction = self._queue[index]
        del self._queue[index]
        key = f"{self._key}/{len(self._steps)}"
        # The run owns the task, so that it can wait for a step that the runner abandons.
        self._steps.append(asyncio.create_task(self._run_instruction(instruction, feed, key)))
        return await self._steps[-1]

    async def _run_instruction(self, instruction: Instruction, feed: object, key: str) -> Any:
        name, agent = instruction.action, self._agent
        with error_location(agent.name, name):
            if not (action := agent._known.get(agent._allowed_name(name))):
                reason = "its function stayed with the server that this agent came from"
                raise AgentError("planning", f"{reason}: register it again")
            if isinstance(feed, dict):
                feed = action.select_params(feed)  # Selecting first leaves less to copy.
            params = action.select_params(copy_fields(feed, "the feed") or {})
            params.update(instruction.params)
            context = self._context if instruction.context is None else instruction.context
            call = ActionCall(action, params, agent._state, context, key)
            returned, attempts = await call.run(self._settings.timeout, self._settings.retry)
        with error_location(agent.name, name, attempts):
            result: Any = None
            fields: dict[str, Any] = {}
            try:
                result, directives = split(returned)
                fields = copy_fields(result, "the result") or {}
            finally:  # The action has taken effect, even if its return value is invalid.
                self._add_compensation(call, {"result": result} | fields)
            if self._host:
                self._host.check_storable(result, "the result")
            self._results.append((name, result))
            self._apply(result, fields, directives, instruction.context)
        return deep_copy(result)

    def _add_compensation(self, call: ActionCall, outcome: dict[str, Any]) -> None:
        if undo := call.action.compensation:
            params = undo.select_params(call.action.defaults | call.params | outcome)
            undo_call = replace(call, action=undo, params=params, key=f"{call.key}/undo")
            self._compensations.append((call.action.name, undo_call))

    def _apply(
        self, result: Any, fields: dict[str, Any], directives: list[Directive], context: object
    ) -> None:
        """Apply a step's result and directives atomically: an error leaves the run unchanged."""
        agent = self._agent._replace(_result=result)
        queued: list[Instruction] = []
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
                    if self._host:  # A later directive may register the action again by name.
                        agent = self._host.attach_actions(agent)
                case Enqueue(action, params):
                    queued += agent.plan(action, params, context=context)._pending
        check_queue_length(len(self._queue) + len(queued))
        if self._host:
            self._host.check_step(agent._replace(_pending=tuple(queued)), directives)
        self._agent = agent
        self._queue += queued
        self._directives += directives
        self._stopped |= any(isinstance(directive, Stop) for directive in directives)

    async def _execute(self, runner: Runner) -> tuple[Any, tuple[Directive, ...]]:
        """Let the runner take its steps. If the run fails, compensate the steps that finished."""
        try:
            with error_location(self._agent.name):
                await self._call_runner(runner)
        except AgentError as error:
            await self._compensate(error)
            raise
        return self.agent, tuple(self._directives)

    async def _call_runner(self, runner: Runner) -> None:
        """Await the runner and the steps that it abandons. Raise any failure as an `AgentError`."""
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
            self._stopped = True
            abandoned = [step for step in self._steps if not step.done()]
            outcomes = await asyncio.gather(*abandoned, return_exceptions=True)
        failure = failure or next((item for item in outcomes if isinstance(item, AgentError)), None)
        while isinstance(failure, ExceptionGroup):
            failure = failure.exceptions[0]
        if isinstance(failure, AgentError):
            raise failure
        if failure:
            raise AgentError("execution", f"the runner raised {format_error(failure)}") from failure

    async def _compensate(self, failure: AgentError) -> None:
        failure.results = tuple(self._results)
        for name, call in reversed(self._compensations):
            try:
                await call.run(self._settings.timeout, self._settings.retry)
            except AgentError as error:
                failure.uncompensated += ((name, error.reason),)
            else:
                failure.compensated += (name,)
