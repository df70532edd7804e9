"""`Agent`: an immutable value with a state, a queue of instructions and the actions that it allows.

Its fields are plain data, but for `_registered`, which a server empties. The private ones are
shared among agents and never changed; what a caller reads is a copy.
"""

from __future__ import annotations

import copy
import inspect
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import FrozenInstanceError, dataclass, field
from typing import Any, ClassVar, Generic, NoReturn, Self, Unpack, cast, get_args, get_origin

from pydantic import BaseModel, create_model
from typing_extensions import TypeVar

from clickpen.stateless.actions import (
    Action,
    Instruction,
    Named,
    Params,
    Plan,
    catalogue,
    check_length,
    instructions,
    name_of,
)
from clickpen.stateless.directives import Directive
from clickpen.stateless.errors import AgentError, blaming
from clickpen.stateless.options import Options, settle
from clickpen.stateless.runners import Run, Runner, chain, check_runner
from clickpen.stateless.values import Schema, complete, copied, named

S = TypeVar("S", bound=BaseModel, covariant=True, default=BaseModel)

Changes = Mapping[str, Any] | BaseModel


@dataclass(frozen=True, init=False, repr=False, match_args=False)
class Agent(Generic[S]):
    """Subclass as `class Clerk(Agent[Order], actions=[...])`, where `Order` is the state's schema.

    The class also takes `name`, `description` and `runner` as keywords. Every operation returns a
    new agent, or raises `AgentError`.
    """

    name: ClassVar[str] = "Agent"
    description: ClassVar[str] = ""
    schema: ClassVar[type[BaseModel]] = create_model("Anything")
    _schema: ClassVar[Schema] = Schema(schema)
    _declared: ClassVar[Mapping[str, Action]] = {}
    _runner: ClassVar[Any] = staticmethod(chain)

    id: str
    dirty: bool
    """Whether the state has been set since the agent was made, or since `mark_clean`."""
    actions: tuple[str, ...]
    """The names of the actions that it allows."""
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
        _check_body(cls)
        cls.name = name or vars(cls).get("name", cls.__name__)
        about = description or vars(cls).get("description") or cls.__doc__
        cls.description = inspect.cleandoc(about or cls.description)
        cls.schema = _schema_of(cls)
        cls._schema = Schema(cls.schema)
        with blaming(cls.name):
            cls._declared = catalogue(actions, cls._declared)
        if runner is not None:
            check_runner(runner)
            cls._runner = staticmethod(runner)

    def __init__(
        self, id: str | None = None, state: Changes | None = None, *, strict: bool = False
    ) -> None:
        """An agent with this id, or a random one, and the schema's defaults under this state."""
        if not isinstance(id, str | None):
            raise TypeError(
                f"an id is text, not {type(id).__name__}: "
                f"write {type(self).__name__}(id=..., state=...)"
            )
        with blaming(self.name):
            defaults = self._schema.defaults()
            first = self._schema.merged(defaults, named(state, "the state"), strict)
        id = uuid.uuid4().hex if id is None else id
        vars(self).update(id=id, dirty=False, actions=tuple(self._declared), _state=first)
        vars(self).update(_pending=(), _result=None, _registered={})

    @property
    def state(self) -> Mapping[str, Any]:
        """A copy of the state, as plain dicts."""
        return copied(self._state)

    @property
    def pending(self) -> tuple[Instruction, ...]:
        """A copy of the queue."""
        return copied(self._pending)

    @property
    def result(self) -> Any:
        """A copy of what the last action to run returned, less its directives."""
        return copied(self._result)

    def validate(self, *, strict: bool = False) -> S:
        """The state as an instance of the schema. Here every required field must have arrived."""
        with blaming(self.name):
            return cast(S, complete(self.schema, self._state, strict))

    def set(self, changes: Changes, *, strict: bool = False) -> Self:
        """Merge changes into the state, at any depth, and validate it. Lists are replaced whole.

        Args:
            strict: Refuse a state with keys that the schema does not have, and not keep them.
        """
        with blaming(self.name):
            if not (values := named(changes, "the state")):
                return self
            state = self._schema.merged(self._state, values, strict)
        return self._with(_state=state, dirty=True)

    def register(self, *actions: Named | Iterable[Named]) -> Self:
        """Allow more actions. A name will do for one that the class declares."""
        given = _flat(actions)
        with blaming(self.name):
            known = catalogue([each for each in given if not isinstance(each, str)], self._known)
            for name in (each for each in given if isinstance(each, str) and each not in known):
                why = "no function of this name is known: register the function itself"
                raise AgentError("planning", why, action=name)
        allowed = tuple(dict.fromkeys([*self.actions, *map(name_of, given)]))
        registered = {name: each for name, each in known.items() if name not in self._declared}
        return self._with(actions=allowed, _registered=registered)

    def deregister(self, *actions: Named | Iterable[Named]) -> Self:
        """Allow these actions no longer. An instruction that is pending for one fails when run."""
        with blaming(self.name):
            gone = {self._allowed(each) for each in _flat(actions)}
        return self._with(
            actions=tuple(name for name in self.actions if name not in gone),
            _registered={n: each for n, each in self._registered.items() if n not in gone},
        )

    def plan(self, actions: Plan, params: Params | None = None, *, context: object = None) -> Self:
        """Queue an action, or a list of actions and `(action, params)` pairs: all or none.

        Args:
            context: What each of them receives in a parameter that is marked `Context[...]`.
        """
        with blaming(self.name):
            planned = instructions(actions, params, context)
            for given, _ in planned:
                self._allowed(given)
            check_length(len(self._pending) + len(planned))
        return self._with(_pending=(*self._pending, *(each for _, each in planned)))

    async def run(
        self, *, runner: Runner | None = None, **options: Unpack[Options]
    ) -> tuple[Self, tuple[Directive, ...]]:
        """Run the queue. Gives the new agent, and the directives that its actions returned."""
        runner = self._runner if runner is None else runner
        check_runner(runner)
        return await Run(self, settle(options), uuid.uuid4().hex)._drive(runner)

    async def cmd(
        self,
        actions: Plan,
        params: Params | None = None,
        *,
        state: Changes | None = None,
        context: object = None,
        runner: Runner | None = None,
        **options: Unpack[Options],
    ) -> tuple[Self, tuple[Directive, ...]]:
        """`set` this state, `plan` these actions and `run`."""
        agent = self.set({} if state is None else state, strict=settle(options).strict)
        return await agent.plan(actions, params, context=context).run(runner=runner, **options)

    def mark_clean(self) -> Self:
        """Without the dirty flag, as after you have saved it."""
        return self._with(dirty=False)

    def clear_pending(self) -> Self:
        """With an empty queue."""
        return self._with(_pending=())

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(id={self.id!r}, state={self._state!r}, "
            f"pending={[each.action for each in self._pending]}, actions={list(self.actions)}, "
            f"dirty={self.dirty}, result={self._result!r})"
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it cannot change, and its actions may hold live clients

    @property
    def _known(self) -> dict[str, Action]:
        return {**self._declared, **self._registered}

    def _with(self, **fields: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def _allowed(self, given: Named) -> str:
        """The name of an action, if it is one that this agent allows."""
        name = name_of(given)
        if name not in self.actions:
            allowed = ", ".join(self.actions) or "none"
            why = f"it is not registered. The actions are: {allowed}. Add it with register(...)"
            raise AgentError("planning", why, action=name)
        if (known := self._known.get(name)) and not known.answers_to(given):
            why = "it is not registered, though another function of its name is"
            raise AgentError("planning", why, action=name)
        return name

    def _action(self, name: str) -> Action:
        if found := self._known.get(self._allowed(name)):
            return found
        why = "its function stayed with the server that this agent came from: register it again"
        raise AgentError("planning", why)


def _frozen(agent: Agent[Any], name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(
        f"cannot change {type(agent).__name__}.{name}: an agent is a value. "
        "Use the new agent that set, plan or register returns"
    )


for _hook in ("__setattr__", "__delattr__"):  # a dataclass's own let a subclass add attributes
    setattr(Agent, _hook, _frozen)


def _flat(actions: Iterable[Any]) -> list[Named]:
    lists = (a if isinstance(a, Iterable) and not isinstance(a, str) else [a] for a in actions)
    return [action for each in lists for action in each]


def _check_body(cls: type[Agent[Any]]) -> None:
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
    bases = vars(cls).get("__orig_bases__", ())
    ours = [base for base in bases if issubclass(get_origin(base) or object, Agent)]
    given = [arg for base in ours for arg in get_args(base)[:1] if arg not in (Any, BaseModel)]
    schema = next((arg for arg in given if not isinstance(arg, TypeVar)), cls.schema)
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise TypeError(f"the schema of {cls.__name__} must be a pydantic model, not {schema!r}")
    return schema
