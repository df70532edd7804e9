"""`Machine`: a class of state functions, whose instances are immutable configuration.

An instance holds nothing about any run, so one serves any number of runs at once.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field, FrozenInstanceError, dataclass, field, fields
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    TypeAlias,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
)

from typing_extensions import TypeVar

from clickpen.core import scope
from clickpen.core.errors import InvalidMachine
from clickpen.core.events import Done, Event, Failed, state_name
from clickpen.core.moves import SAME, Move, Next
from clickpen.core.orders import Action
from clickpen.core.states import Graph, State, read_graph, suggest, unreachable

In = TypeVar("In", contravariant=True, default=Any)
# Covariant, though D and R are arguments too, so that a list of different machines has a type.
D = TypeVar("D", covariant=True, default=Any)
R = TypeVar("R", covariant=True, default=Any)
C = TypeVar("C", covariant=True, default=None)
T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class HasOutput(Generic[T]):
    """A result with a main part. `run` gives `output` alone, unless asked for the full result."""

    output: T


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class Machine(Generic[In, D, R, C]):
    """Subclass `Machine[Input, Data, Result]`, with the type of the run's context as a fourth.

    A subclass is a frozen dataclass: its annotated names are its configuration, live clients and
    other machines included. It has `init`, and either `@state` methods or one `handle_event`.
    """

    accepts: ClassVar[Any] = ()
    """The types of the messages that it takes from outside: a type, or a union of them."""

    intercepts: ClassVar[Any] = ()
    """Those of its `accepts` that must not reach the flows inside it first."""

    answers: ClassVar[Any] = ()
    """The types of the requests that it takes from flows inside it which `consult`."""

    events: ClassVar[Any] = ()
    """Its own types: of internal events, of timeouts' content, and of what it emits or consults."""

    raises: ClassVar[Any] = ()
    """The exceptions that keep their class in a `Failed`, beside the built-in ones."""

    state_enter: ClassVar[bool] = False
    """Whether each state gets an `Enter` event when it is entered."""

    initial: ClassVar[Sequence[Any]] = ()
    """The states that `init` may go to. By default, the first that is defined."""

    edges: ClassVar[Mapping[Any, list[Any]]] = {}
    """With `handle_event`: each state and where it may go. A class stands for its instances."""

    rests: ClassVar[Sequence[Any]] = ()
    """The states in which it may wait for ever. The explorer wants a way to one, or to an end."""

    data_version: ClassVar[int] = 1
    """Raise it when stored data or states need `migrate`. Older code then leaves the runs alone."""

    _graph: ClassVar[Graph]
    _types: ClassVar[tuple[Any, Any, Any, Any]] = (Any, Any, Any, None)
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            raise InvalidMachine(
                f"{cls.__name__} defines __init__, but a machine is a frozen dataclass: declare "
                "its configuration as annotated fields, and start a run's data in init()"
            )
        _check_names(cls)
        dataclass(frozen=True, eq=False)(cls)
        del cls.__setattr__, cls.__delattr__  # ours say more, and a habitual @dataclass can follow
        cls._types = _type_arguments(cls)
        cls._graph = read_graph(cls, overrides(cls, "handle_event"))
        _check(cls)
        if overrides(cls, "init") and not cls._graph.foreign():  # else its modules have a say
            warn_of_unreachable(cls, ())

    if not TYPE_CHECKING:  # for mypy, a __setattr__ would make any attribute assignable

        def __new__(cls, /, *_, **given):
            for name in given:
                if name not in cls.__dataclass_fields__:
                    known = [each.name for each in fields(cls) if each.init]
                    hint = suggest(name, known).replace("states", "fields")
                    raise TypeError(f"{cls.__name__} has no field {name!r}. {hint}")
            return super().__new__(cls)

        def __setattr__(self, name, value=None):
            raise FrozenInstanceError(
                f"cannot change {type(self).__name__}.{name}: all its runs share a machine. "
                "What changes goes in the data, as in keep(data=...)"
            )

        __delattr__ = __setattr__

    def init(self, input: In) -> Next[D]:
        """The first transition: `goto` the first state, with the first data and any actions."""
        raise InvalidMachine(f"{type(self).__name__} has no init(self, input), so it cannot start")

    def handle_event(self, state: Any, event: Event, data: D) -> Next[D]:  # type: ignore[misc]
        """Override this, and declare `edges`, to handle every state in one function."""
        return None

    def stop(self, result: R, *actions: Action, data: D = SAME) -> Move[D]:  # type: ignore[misc]
        """The transition that ends this machine with a result."""
        return Move("end", Done(result), actions, data)

    def settle(self, state: Any, data: D, inner: Any) -> Any:  # type: ignore[misc]
        """What there is to show for a run that ends without a result. It must be pure.

        `inner` is what the running delegate had, if any, and is passed on by default.
        """
        return inner

    def terminate(self, outcome: Done | Failed, state: Any, data: D) -> Iterable[Action] | None:  # type: ignore[misc]
        """Called last, however it ends after `init`. It may return `reply`, `refuse` and `emit`."""
        return None

    def migrate(self, version: int, state: Any, data: Any) -> tuple[Any, D]:
        """Today's state and data, from those that were stored under an older `data_version`.

        If the data is an object, it comes as a dict of its fields. So does any object inside it
        that no longer fits its class, and an enum's member that is gone comes as its name.
        """
        raise NotImplementedError(
            f"{type(self).__name__} has no migrate(self, version, state, data)"
        )

    def context_types(self) -> Iterable[Any]:
        """The types that the run's context must have. Override it if configuration decides them."""
        return () if self._types[3] in (None, type(None)) else (self._types[3],)

    def extra_types(self) -> Iterable[Any]:
        """More types that its runs may hold. Override it if configuration decides them."""
        return ()

    @property
    def now(self) -> float:
        """In a state function: the time of this step, in seconds since the epoch."""
        return cast(float, scope.read("now", "a state function"))

    @property
    def run_id(self) -> str:
        """In a state function or task: the run's id."""
        return cast(str, scope.read("run_id", "a state function or task"))

    @property
    def context(self) -> C:
        """In a state function or task: the value that the run was started with."""
        return cast(C, scope.read("context", "a state function or task"))

    @property
    def idempotency_key(self) -> str:
        """In a task: a key that is the same for all its attempts, and for no other task."""
        return cast(str, scope.read("idempotency_key", "a task"))

    def progress(self, value: object) -> None:
        """In a task: publish a value, such as a token. It is no step, and is never stored."""
        scope.read("progress", "a task")(value)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """A notebook shows the diagram. Front ends differ in which of these they draw."""
        from clickpen.core.diagram import diagram  # which imports this module

        source = diagram(self)
        return {"text/vnd.mermaid": source, "text/markdown": f"```mermaid\n{source}```"}


AnyMachine: TypeAlias = Machine[Any, Any, Any, Any]


def overrides(cls: type[AnyMachine], name: str) -> bool:
    return getattr(cls, name) is not getattr(Machine, name)


def warn_of_unreachable(cls: type[AnyMachine], modules: Sequence[Graph]) -> None:
    if lost := unreachable(cls._graph, modules):
        warnings.warn(
            f"{cls.__name__} can never reach {[state_name(state) for state in lost]}: "
            "no declared edge leads there. If init does, list it in `initial`.",
            stacklevel=3,
        )


def _type_arguments(cls: type[Any]) -> Any:
    """Input, data, result and context, with a generic base's variables filled in."""
    for base in vars(cls).get("__orig_bases__", ()):
        origin = get_origin(base)
        if origin is Machine:
            return (*get_args(base), *Machine._types[len(get_args(base)) :])
        if isinstance(origin, type) and issubclass(origin, Machine):
            given = dict(zip(origin.__parameters__, get_args(base), strict=False))  # type: ignore[attr-defined]
            return tuple(_fill(hint, given) for hint in origin._types)
    return cls._types


def _fill(hint: Any, given: dict[Any, Any]) -> Any:
    if get_origin(hint) and (variables := getattr(hint, "__parameters__", ())):
        return hint[tuple(given.get(variable, variable) for variable in variables)]
    return given.get(hint, hint)


def _check_names(cls: type[AnyMachine]) -> None:
    name, declared = cls.__name__, inspect.get_annotations(cls)
    for taken in vars(Machine):
        plain_field = taken in declared and "ClassVar" not in str(declared[taken])
        if plain_field or isinstance(vars(cls).get(taken), State):
            raise InvalidMachine(
                f"{name}.{taken} hides Machine.{taken}: rename it"
                + ", or drop the annotation if it is meant as that declaration" * plain_field
            )
    for inherited in getattr(cls, "__dataclass_fields__", {}).values():
        is_field = "ClassVar" not in str(inherited.type)
        if is_field and inherited.name in vars(cls) and inherited.name not in declared:
            raise InvalidMachine(
                f"{name}.{inherited.name} would have no effect: a field's new default needs an "
                f"annotation, as in `{inherited.name}: TYPE = ...`"
            )


def _check(cls: type[AnyMachine]) -> None:
    name, graph = cls.__name__, cls._graph
    callbacks = {hook: getattr(cls, hook) for hook in ("init", "handle_event", "settle")}
    callbacks |= {"terminate": cls.terminate} | {n: s.function for n, s in graph.functions.items()}
    for callback, function in callbacks.items():
        if inspect.iscoroutinefunction(function):
            raise InvalidMachine(
                f"{name}.{callback} is async, but a step never waits: make it a plain def, and "
                "move the slow part into a method that it starts with task(self.method)"
            )
    if not isinstance(cls.rests, list | tuple):
        raise InvalidMachine(f"{name}.rests is a list: rests = [{cls.rests!r}]")
    for rest in vars(cls).get("rests", ()):
        if not (rest in graph.edges or graph.has(rest)):
            hint = suggest(rest, graph.edges)
            raise InvalidMachine(f"{name}.rests has {rest!r}, which is no state. {hint}")
    for state in graph.functions.values():
        taken = inspect.signature(state.function).parameters
        too_few = len(taken) < 3 and all(p.kind is not p.VAR_POSITIONAL for p in taken.values())
        if too_few or list(taken)[2:3] == ["event"]:
            raise InvalidMachine(
                f"{name}.{state.name} must take (self, event, data), in that order"
            )
        for flow in state.runs:
            if flow not in cls.__dataclass_fields__:
                hint = suggest(flow, cls.__dataclass_fields__).replace("states", "fields")
                raise InvalidMachine(f"{name}.{state.name} runs {flow!r}: no such field. {hint}")
