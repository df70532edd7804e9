"""`Machine`: the callback module, whose instances are immutable configuration.

An instance holds nothing about any run, so it serves any number of runs at once. Properties such as
`self.now` therefore read a context variable, which `step` sets around state callbacks and a runtime
sets around each task.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import Field, FrozenInstanceError, dataclass, field, fields
from typing import (
    TYPE_CHECKING,
    Any,
    ClassVar,
    Generic,
    Protocol,
    TypeAlias,
    cast,
    dataclass_transform,
    get_args,
    get_origin,
    overload,
)

from typing_extensions import TypeVar

from clickpen.core.errors import InvalidMachine
from clickpen.core.events import Done, Event, Failed, state_name
from clickpen.core.moves import SAME, Move, Next
from clickpen.core.orders import Action
from clickpen.core.states import Graph, State, read_graph, suggest, unreachable


@dataclass(slots=True)
class StepScope:
    run_id: str
    context: Any
    now: float
    step: Any  # the `StepState`, while the step lasts
    at: tuple[str | None, Any] = (None, None)  # the machine and the state, for log records


@dataclass(slots=True)
class TaskScope:
    run_id: str
    context: Any
    idempotency_key: str
    progress: Callable[[object], None]
    at: tuple[str | None, Any] = (None, None)
    clients: Any = None  # what the process provides for `Live[...]`


CURRENT_SCOPE: ContextVar[StepScope | TaskScope | None] = ContextVar("clickpen", default=None)


def _read_scope(name: str, where: str) -> Any:
    try:
        return getattr(CURRENT_SCOPE.get(), name)
    except AttributeError:
        raise RuntimeError(f"self.{name} exists only while {where} runs") from None


In = TypeVar("In", contravariant=True, default=Any)
# Covariant, though D and R are arguments too, so that a list of different machines has a type.
D = TypeVar("D", covariant=True, default=Any)
R = TypeVar("R", covariant=True, default=Any)
C = TypeVar("C", covariant=True, default=None)
T = TypeVar("T", covariant=True)


@dataclass(frozen=True)
class HasOutput(Generic[T]):
    """A result with a main part. `run` returns only `output`, unless asked for the full result."""

    output: T


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class Machine(Generic[In, D, R, C]):
    """Subclass `Machine[Input, Data, Result]`, with the type of the run's context as a fourth.

    A subclass is a frozen dataclass: its annotated names are its configuration, live clients and
    other machines included. It has `init`, and either `@state` methods or one `handle_event`.
    """

    accepts: ClassVar[Any] = ()
    """The types of the messages that the machine takes from outside: a type, or a union."""

    intercepts: ClassVar[Any] = ()
    """The types in `accepts` that this machine gets before the flows inside it do."""

    answers: ClassVar[Any] = ()
    """The types of the requests that this machine answers when an inner flow calls `consult`."""

    events: ClassVar[Any] = ()
    """The types of its internal events and timeout content, and of what it emits or consults."""

    raises: ClassVar[Any] = ()
    """The exceptions that keep their class in a `Failed`, besides the built-in ones."""

    state_enter: ClassVar[bool] = False
    """If True, each state gets an `Enter` event when it is entered."""

    initial: ClassVar[Sequence[Any]] = ()
    """The states that `init` may go to. By default, the first that is defined."""

    edges: ClassVar[Mapping[Any, list[Any]]] = {}
    """With `handle_event`, maps each state to its targets. A class covers its instances."""

    rests: ClassVar[Sequence[Any]] = ()
    """The states in which a run may wait for ever. `explore` wants a path to one, or an end."""

    data_version: ClassVar[int] = 1
    """Increase this when stored data or states need `migrate`. Older code then skips the runs."""

    _graph: ClassVar[Graph]
    _starts_flows_in: ClassVar[tuple[str, ...]] = ()  # states that may start flows drawn elsewhere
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
        # Inherit the clearer errors below. This also lets a redundant @dataclass be applied.
        del cls.__setattr__, cls.__delattr__
        cls._types = _type_arguments(cls)
        cls._graph = read_graph(cls, overrides(cls, "handle_event"))
        _check_declarations(cls)
        # With edges to other modules, reachability is only known when the blueprint is built.
        if overrides(cls, "init") and not cls._graph.module_edges():
            warn_of_unreachable(cls, ())

    if TYPE_CHECKING:  # This method exists only to give `InnerFlow` the type that `run` returns.

        @overload
        def _output_type(self: Machine[Any, Any, HasOutput[T], Any]) -> T: ...
        @overload
        def _output_type(self: Machine[Any, Any, T, Any]) -> T: ...
        def _output_type(self) -> Any: ...

    if not TYPE_CHECKING:  # A visible __setattr__ would make mypy allow any assignment.

        def __new__(cls, /, *_, **given):
            for name in given:
                if name not in cls.__dataclass_fields__:
                    known = [f.name for f in fields(cls) if f.init]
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
        """Return the first transition: a `goto` with the first state, data and actions."""
        raise InvalidMachine(f"{type(self).__name__} has no init(self, input), so it cannot start")

    def handle_event(self, state: Any, event: Event, data: D) -> Next[D]:  # type: ignore[misc]
        """Override this, and declare `edges`, to handle every state in one function."""
        return None

    def stop(self, result: R, *actions: Action, data: D = SAME) -> Move[D]:  # type: ignore[misc]
        """Return the transition that ends this machine with a result."""
        return Move("end", Done(result), actions, data)

    def settle(self, state: Any, data: D, inner: Any) -> Any:  # type: ignore[misc]
        """Return the partial result of a run that ends without a result. This must be pure.

        `inner` is the running delegate's partial result, if any, and is returned by default.
        """
        return inner

    def terminate(self, outcome: Done | Failed, state: Any, data: D) -> Iterable[Action] | None:  # type: ignore[misc]
        """Run last, on any end after `init`. It may return `reply`, `refuse` and `emit`."""
        return None

    def migrate(self, version: int, state: Any, data: Any) -> tuple[Any, D]:
        """Return the current form of a state and data stored under an older `data_version`.

        If the data is an object, it comes as a dict of its fields. So does any object inside it
        that no longer fits its class. An enum member that no longer exists comes as its name.
        """
        name = type(self).__name__
        raise NotImplementedError(f"{name} has no migrate(self, version, state, data)")

    def migrate_value(self, name: str, fields: Any) -> Any:
        """Return the current form of a stored object that no longer fits its class, or None.

        It gets the class's name and a dict of the fields, or an enum member's name. It is asked
        about messages, tasks' arguments and results, and any other value, whatever the version.
        """
        return None

    def context_types(self) -> Iterable[Any]:
        """Return the types that the context must have. Override this if configuration sets them."""
        return () if self._types[3] in (None, type(None)) else (self._types[3],)

    def extra_types(self) -> Iterable[Any]:
        """Return more types that its runs may hold. Override this if configuration sets them."""
        return ()

    @property
    def now(self) -> float:
        """The time of this step, in seconds since the epoch. Only a state callback has it."""
        return cast(float, _read_scope("now", "a state function"))

    @property
    def run_id(self) -> str:
        """The run's id. Only a state callback or task has it."""
        return cast(str, _read_scope("run_id", "a state function or task"))

    @property
    def context(self) -> C:
        """The context that the run was started with. Only a state callback or task has it."""
        return cast(C, _read_scope("context", "a state function or task"))

    @property
    def idempotency_key(self) -> str:
        """A key that all attempts of this task share, and no other task. Only a task has it."""
        return cast(str, _read_scope("idempotency_key", "a task"))

    def progress(self, value: object) -> None:
        """Publish a value, such as a token, from a task. This takes no step and stores nothing."""
        _read_scope("progress", "a task")(value)

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        """Show the diagram in a notebook. Front ends differ in which format they draw."""
        from clickpen.core.diagram import diagram  # That module imports this one.

        source = diagram(self)
        return {"text/vnd.mermaid": source, "text/markdown": f"```mermaid\n{source}```"}


AnyMachine: TypeAlias = Machine[Any, Any, Any, Any]


if TYPE_CHECKING:

    class _GivesOutput(Protocol[T]):
        def _output_type(self) -> T: ...

    class InnerFlow(Generic[T]):
        """The type of a field that holds any machine whose output is a `T`.

        That machine's result is a `T` or a `HasOutput[T]`. mypy infers nothing from that union, so
        to a type checker the field is a descriptor.
        """

        def __get__(self, instance: object, owner: object) -> AnyMachine: ...
        def __set__(self, instance: object, value: _GivesOutput[T]) -> None: ...

else:
    InnerFlow = Machine[Any, Any, T, Any]


class TransitionObserver(Protocol):
    """Sees the transitions of every run and table cursor in this process, to measure coverage."""

    def on_edge(self, machine: AnyMachine, source: Any, target: Any) -> None: ...
    def on_state(self, machine: AnyMachine, state: Any) -> None: ...


transition_observers: list[TransitionObserver] = []


def overrides(cls: type[AnyMachine], name: str) -> bool:
    return getattr(cls, name) is not getattr(Machine, name)


def warn_of_unreachable(cls: type[AnyMachine], modules: Sequence[Graph]) -> None:
    if states := unreachable(cls._graph, modules):
        warnings.warn(
            f"{cls.__name__} can never reach {[state_name(state) for state in states]}: "
            "no declared edge leads there. If init does, list it in `initial`.",
            stacklevel=3,
        )


def _type_arguments(cls: type[Any]) -> Any:
    """Return the input, data, result and context types, with a generic base's variables bound."""
    for base in vars(cls).get("__orig_bases__", ()):
        origin = get_origin(base)
        if origin is Machine:
            return (*get_args(base), *Machine._types[len(get_args(base)) :])
        if isinstance(origin, type) and issubclass(origin, Machine):
            given = dict(zip(origin.__parameters__, get_args(base), strict=False))  # type: ignore[attr-defined]
            return tuple(_substitute(hint, given) for hint in origin._types)
    return cls._types


def _substitute(hint: Any, given: dict[Any, Any]) -> Any:
    if get_origin(hint) and (variables := getattr(hint, "__parameters__", ())):
        return hint[tuple(given.get(variable, variable) for variable in variables)]
    return given.get(hint, hint)


def _check_names(cls: type[AnyMachine]) -> None:
    name, declared = cls.__name__, inspect.get_annotations(cls)
    for reserved in vars(Machine):
        plain_field = reserved in declared and "ClassVar" not in str(declared[reserved])
        if plain_field or isinstance(vars(cls).get(reserved), State):
            more = ", or drop the annotation if it is meant as that declaration"
            fix = f"rename it{more}" if plain_field else "rename it"
            raise InvalidMachine(f"{name}.{reserved} hides Machine.{reserved}: {fix}")
    for inherited in getattr(cls, "__dataclass_fields__", {}).values():
        is_field = "ClassVar" not in str(inherited.type)
        if is_field and inherited.name in vars(cls) and inherited.name not in declared:
            raise InvalidMachine(
                f"{name}.{inherited.name} would have no effect: a field's new default needs an "
                f"annotation, as in `{inherited.name}: TYPE = ...`"
            )


def _check_declarations(cls: type[AnyMachine]) -> None:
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
        where, params = f"{name}.{state.name}", inspect.signature(state.function).parameters
        too_few = len(params) < 3 and all(p.kind is not p.VAR_POSITIONAL for p in params.values())
        if too_few or list(params)[2:3] == ["event"]:
            raise InvalidMachine(f"{where} must take (self, event, data), in that order")
        for flow in state.runs:
            if flow not in cls.__dataclass_fields__:
                hint = suggest(flow, cls.__dataclass_fields__).replace("states", "fields")
                raise InvalidMachine(f"{where} runs {flow!r}: no such field. {hint}")
