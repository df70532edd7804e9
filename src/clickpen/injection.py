"""The parameters that a run supplies by annotation, and that no model can see or set.

`Context` comes from the run, `Live` from the process that runs the task, and `Memory` from the
`MemoryScope` that an agent opens around the user's function.
"""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import (
    Annotated,
    Any,
    NamedTuple,
    NoReturn,
    TypeAlias,
    TypeVar,
    get_args,
    get_origin,
    get_type_hints,
)

from clickpen.core.machine import CURRENT_SCOPE
from clickpen.core.typecheck import format_type, is_model
from clickpen.threads import invoke

T = TypeVar("T")


class Source(Enum):
    CONTEXT = "Context"
    LIVE = "Live"
    MEMORY = "Memory"
    STATE = "State"
    KEY = "IdempotencyKey"

    def __get_pydantic_core_schema__(self, *_: object) -> NoReturn:
        raise TypeError(f"{self.value} marks a parameter, not a field inside one")


Context: TypeAlias = Annotated[T, Source.CONTEXT]
"""Marks the parameter that receives the run's context: `customer: Context[Customer]`."""

Live: TypeAlias = Annotated[T, Source.LIVE]
"""Marks a parameter that receives a client from `provide={Pool: pool}`: `db: Live[Pool]`."""

Memory: TypeAlias = Annotated[T, Source.MEMORY]
"""Marks a parameter that receives the agent's memory of this class: `notes: Memory[Notes]`."""

State: TypeAlias = Annotated[T, Source.STATE]
"""Marks the parameter that receives a stateless agent's state, as a model or a dict."""

IdempotencyKey: TypeAlias = Annotated[str, Source.KEY]
"""Marks the parameter that receives a key which stays the same if this call is repeated."""


class Injected(NamedTuple):
    source: Source
    type: Any  # the type in the brackets
    hint: Any  # the whole annotation


class MemoryScope:
    """A `with` block in which `Memory[...]` parameters receive copies of these values.

    A function cannot change the run's data through its copy. `changed` tells what it did change.
    """

    __slots__ = ("_copies", "_originals", "_token")

    def __init__(self, values: Iterable[Any]) -> None:
        self._originals = {type(value): value for value in values}
        self._copies: dict[type, Any] = {}

    def __enter__(self) -> "MemoryScope":
        self._token = _MEMORY.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _MEMORY.reset(self._token)

    def get(self, cls: type) -> Any:
        if cls not in self._originals:
            self._originals[cls] = cls()
        self._copies[cls] = deepcopy(self._originals[cls])
        return self._copies[cls]

    def set(self, value: object) -> None:
        self._copies[type(value)] = value

    def changed(self, classes: Iterable[type]) -> tuple[Any, ...]:
        """Return the new values of these classes."""
        copies = (self._copies[cls] for cls in classes if cls in self._copies)
        return tuple(copy for copy in copies if copy != self._originals.get(type(copy)))


_MEMORY: ContextVar[MemoryScope | None] = ContextVar("clickpen memory", default=None)


def current_memory(cls: type) -> MemoryScope:
    if (scope := _MEMORY.get()) is None:
        raise RuntimeError(
            f"there is no Memory[{cls.__name__}] here: only an agent such as ReAct keeps a memory"
        )
    return scope


class Injector:
    """The injected parameters of one function, and the types that they ask for."""

    def __init__(self, parameters: Mapping[str, Injected]) -> None:
        self.parameters = dict(parameters)
        found = parameters.values()
        self.context_types = tuple(item.hint for item in found if item.source is Source.CONTEXT)
        self.live_types = tuple(item.type for item in found if item.source is Source.LIVE)
        self.memory_types = tuple(
            _checked_memory(item.type) for item in found if item.source is Source.MEMORY
        )

    @classmethod
    def of(cls, function: Callable[..., Any], given: Collection[str] = ()) -> "Injector":
        hints, bound = hints_of(function, given), bound_names(function) | {"return"}
        found = {name: find_injection(hint) for name, hint in hints.items() if name not in bound}
        return cls(
            {n: item for n, item in found.items() if item and item.source is not Source.STATE}
        )

    def values(self, context: object, key: str = "") -> dict[str, Any]:
        """Return the value of each parameter but the `Live` ones, which must be awaited."""
        values: dict[str, Any] = {}
        for name, (source, cls, _) in self.parameters.items():
            if source is Source.MEMORY:
                values[name] = current_memory(cls).get(cls)
            elif source is not Source.LIVE:
                values[name] = context if source is Source.CONTEXT else key
        return values

    async def clients(self, context: object) -> dict[str, Any]:
        """Return the value of each `Live` parameter."""
        values = {}
        for name, (source, cls, _) in self.parameters.items():
            if source is Source.LIVE:
                if (clients := getattr(CURRENT_SCOPE.get(), "clients", None)) is None:
                    wanted = format_type(cls)
                    raise LookupError(
                        f"nothing provides Live[{wanted}]: start the run with "
                        f"provide={{{wanted}: ...}}"
                    )
                values[name] = await clients.get(cls, context)
        return values


class Hook(Injector):
    """A user's function, sync or async, that a flow calls with some arguments of its own.

    Args:
        role: Names the function in an error, as in "a before_model hook".
        given: Describes each argument that is passed by position.
        optional: The names of the arguments that are passed if the function has them.
        injected: Describes the annotations that its other parameters may have.
    """

    def __init__(
        self,
        function: Any,
        role: str,
        given: Sequence[str] = (),
        optional: Sequence[str] = (),
        injected: str = "Context[...], Live[...] or Memory[...]",
    ) -> None:
        if not callable(function):
            raise TypeError(f"{role} is a function, not {function!r:.60}")
        self.function, signature = function, inspect.signature(function)
        passed = [*list(signature.parameters)[: len(given)], *optional]
        super().__init__(Injector.of(function, passed).parameters)
        named = list(signature.parameters)[len(given) :]
        self._optional = [name for name in optional if name in named]
        try:
            signature.bind(*given, **dict.fromkeys([*self.parameters, *self._optional]))
        except TypeError as error:
            takes = [*given, *(f"optionally `{name}`" for name in optional)]
            takes.append(f"parameters that are marked {injected}")
            raise TypeError(f"{role} takes {', then '.join(takes)}: {error}") from None

    async def call(self, context: object, *args: object, key: str = "", **optional: object) -> Any:
        values = self.values(context, key) | {name: optional[name] for name in self._optional}
        return await invoke(self.function, *args, **values, **await self.clients(context))


def hooks_of(
    functions: object, field: str, given: Sequence[str], optional: Sequence[str] = ()
) -> tuple[Hook, ...]:
    """Return the hooks in a machine's field, which is a list of functions."""
    if not isinstance(functions, Iterable) or isinstance(functions, str):
        raise TypeError(f"{field} is a list of functions: write {field}=[function]")
    return tuple(Hook(function, f"a hook in {field}", given, optional) for function in functions)


def without_memory(function: Callable[..., Any]) -> Injector:
    """Return the injector of a function that runs outside an agent, such as a guardrail's check."""
    injector = Injector.of(function)
    if injector.memory_types:
        name = getattr(unwrap(function), "__name__", "this function")
        raise TypeError(f"{name} cannot take Memory[...]: only an agent's tools and hooks can")
    return injector


async def call_with_context(function: Callable[..., Any], value: object, context: object) -> Any:
    """Call a sync or async function on one value, with the context and clients that it asks for."""
    injector = without_memory(function)
    return await invoke(
        function, value, **injector.values(context), **await injector.clients(context)
    )


def find_injection(hint: Any, seen: tuple[Any, ...] = ()) -> Injected | None:
    """Return what a hint asks for, if anything. This looks through aliases and unions."""
    if hint in seen:
        return None
    if get_origin(hint) is Annotated:
        for source in hint.__metadata__:
            if isinstance(source, Source):
                if isinstance(hint.__origin__, TypeVar) and not seen:
                    name = source.value
                    kind = "client" if source is Source.LIVE else name.lower()
                    raise TypeError(f"{name} needs the {kind}'s type, as in {name}[Customer]")
                return Injected(source, hint.__origin__, hint)
    aliased = [getattr(hint, name, None) for name in ("__value__", "__supertype__", "__bound__")]
    for inner in filter(None, (*get_args(hint), *aliased)):
        if found := find_injection(inner, (*seen, hint)):
            return found._replace(hint=hint)
    return None


def _checked_memory(cls: Any) -> type:
    name = format_type(cls)
    if not (isinstance(cls, type) and (dataclasses.is_dataclass(cls) or is_model(cls))):
        raise TypeError(f"Memory takes a dataclass or a pydantic model: make {name} a field of one")
    try:
        cls()
    except (TypeError, ValueError) as error:
        why = f"Memory[{name}] starts as {name}(), so each of its fields needs a default"
        raise TypeError(why) from error
    return cls


def hints_of(function: Callable[..., Any], unused: Collection[str] = ()) -> dict[str, Any]:
    """Return the resolved annotations of any callable.

    A type may be imported only for the type checker if it is that of the result, of a parameter
    that is bound already, of `**kwargs`, or of one in `unused`. Its annotation is then left out.
    """
    target = called_function(unwrap(function))
    with suppress(NameError):
        return get_type_hints(target, include_extras=True)
    parameters = inspect.signature(function).parameters
    needed = {name for name, p in parameters.items() if p.kind is not p.VAR_KEYWORD}
    needed -= {*bound_names(function), *unused}
    hints: dict[str, Any] = {}
    generics = {t.__name__: t for t in getattr(target, "__type_params__", ())}
    for name, hint in target.__annotations__.items():
        one = SimpleNamespace(__annotations__={name: hint})
        try:
            hints |= get_type_hints(one, target.__globals__, generics, include_extras=True)
        except NameError as error:
            if name in needed:
                raise TypeError(
                    f"cannot read the annotations of {target.__qualname__}: {error}. "
                    "Define or import that type at the top level of its module."
                ) from None
    return hints


def bound_names(function: Callable[..., Any]) -> set[str]:
    """Return the parameters that a partial has bound. A caller must not see or override them."""
    partials = (layer for layer in layers(function) if isinstance(layer, partial))
    return {name for layer in partials for name in layer.keywords}


def layers(function: Any) -> list[Any]:
    """Return a callable and everything under its decorators and partials, outermost first."""
    attribute = "func" if isinstance(function, partial) else "__wrapped__"
    inner = getattr(function, attribute, None)
    return [function, *layers(inner)] if inner else [function]


def unwrap(function: Any) -> Any:
    return layers(function)[-1]


def called_function(source: Any) -> Any:
    """Return the function that runs when this function, class or object is called."""
    if inspect.isroutine(source):
        return source
    return source.__init__ if inspect.isclass(source) else type(source).__call__
