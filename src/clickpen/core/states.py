"""States and their declared edges, in both callback modes.

`@state` methods are gen_statem's `state_functions`, and `handle_event` is `handle_event_function`.
A class's `Graph` is built and checked when the class is defined. The same graph then enforces each
`goto` and draws the diagram, so the two cannot disagree.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from clickpen.core.errors import InvalidMachine
from clickpen.core.events import Event, state_name
from clickpen.core.moves import Next

if TYPE_CHECKING:
    from clickpen.core.machine import Machine

D = TypeVar("D")


class State(Generic[D]):
    """A method that `@state` has marked. A snapshot holds only its name."""

    def __init__(
        self, function: Callable[[Any, Event, D], Next[D]], to: Sequence[str], runs: Sequence[str]
    ) -> None:
        self.function = function
        self.name = function.__name__
        for names in (to, runs):
            if isinstance(names, str) or not all(isinstance(name, str) for name in names):
                problem = f"@state on {self.name} takes lists of names, as in to=['done']"
                raise InvalidMachine(problem)
        self.to, self.runs = tuple(to), tuple(runs)
        self.__doc__ = function.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    # The type of `machine` lets mypy report a state whose data type differs from its machine's.
    @overload
    def __get__(self, machine: None, owner: type) -> State[D]: ...
    @overload
    def __get__(
        self, machine: Machine[Any, D, Any, Any], owner: type
    ) -> Callable[[Event, D], Next[D]]: ...
    def __get__(self, machine: object, owner: type) -> object:
        return self if machine is None else MethodType(self, machine)

    def __call__(self, machine: Any, event: Event, data: D) -> Next[D]:
        return self.function(machine, event, data)


@overload
def state(function: Callable[[Any, Event, D], Next[D]], /) -> State[D]: ...
@overload
def state(
    *, to: Sequence[str] = (), runs: Sequence[str] = ()
) -> Callable[[Callable[[Any, Event, D], Next[D]]], State[D]]: ...
def state(function: Any = None, /, *, to: Sequence[str] = (), runs: Sequence[str] = ()) -> Any:
    """Mark a method as the function that handles events in the state of its name.

    Args:
        to: The states that it may `goto`. Another module's state is `"Module.state"`.
        runs: The fields whose flows run in this state, so that the diagram draws them inside it.
            A flow that any state lists may be started only for a state that lists it.
    """
    if function is None:
        return lambda function: State(function, to, runs)
    if not callable(function):
        raise InvalidMachine(f"@state takes its edges by name: @state(to={function!r})")
    return State(function, to, runs)


@dataclass(frozen=True, slots=True)
class Graph:
    """A class's states and edges. With `handle_event`, a class as a node covers its instances."""

    functions: Mapping[str, State[Any]]  # empty with `handle_event`
    edges: Mapping[Hashable, tuple[Hashable, ...]]
    initial: tuple[Hashable, ...]

    def has(self, state: object) -> bool:
        if self.functions:
            return state in self.functions
        return any(covers(node, state) for node in self.edges)

    def nodes(self, target: Hashable) -> list[Hashable]:
        """Return the nodes that cover an edge's target."""
        if target in self.edges:
            return [target]
        return [node for node in self.edges if covers(node, target)]

    def starts_at(self, state: object) -> bool:
        return any(covers(node, state) for node in self.initial)

    def targets(self, source: Hashable) -> tuple[Hashable, ...]:
        if source in self.edges:
            return self.edges[source]
        return tuple(t for node, to in self.edges.items() if covers(node, source) for t in to)

    def allows(self, source: Hashable, target: Hashable) -> bool:
        targets = self.edges.get(source) or self.targets(source)
        if target in targets:
            return True
        if self.functions:
            return any(split_edge(edge)[1] == target for edge in targets)
        return any(covers(node, target) for node in targets)

    def module_edges(self) -> list[tuple[Hashable, str, str]]:
        """Return the edges to other modules, as (source, module, target)."""
        if not self.functions:
            return []
        edges = ((source, *split_edge(edge)) for source, to in self.edges.items() for edge in to)
        return [edge for edge in edges if edge[1]]


def covers(node: object, state: object) -> bool:
    """Return True if a node is this state, or is the state's class."""
    return node == state or (isinstance(node, type) and isinstance(state, node))


def split_edge(edge: Hashable) -> tuple[str, str]:
    """Split `"Module.state"` in two. The module is empty for a state of the same class."""
    module, _, name = str(edge).rpartition(".")
    return module, name


def read_graph(cls: type[Any], has_handle_event: bool) -> Graph:
    names = dict.fromkeys(name for base in reversed(cls.__mro__) for name in vars(base))
    attributes = {name: inspect.getattr_static(cls, name) for name in names}
    functions = {name: value for name, value in attributes.items() if isinstance(value, State)}
    if functions and (has_handle_event or cls.edges):
        raise InvalidMachine(
            f"{cls.__name__} has @state methods, and handle_event or edges too: choose one way"
        )
    edges: dict[Hashable, tuple[Hashable, ...]]
    if functions:
        edges = {name: function.to for name, function in functions.items()}
        for name, function in functions.items():
            for edge in function.to:
                if inspect.isfunction(attributes.get(edge)):
                    raise InvalidMachine(f"{cls.__name__}.{edge} is no state: mark it with @state")
                if not split_edge(edge)[0] and edge not in functions:
                    raise InvalidMachine(
                        f"{cls.__name__}.{name} declares to={list(function.to)}, but there is no "
                        f"state {edge!r}. {suggest(edge, functions)} "
                        f"Another module's state is written 'Module.{edge}'."
                    )
    else:
        if not all(isinstance(to, list) for to in cls.edges.values()):
            raise InvalidMachine(f"{cls.__name__}.edges gives each state a list: {{A: [B], B: []}}")
        edges = {source: tuple(to) for source, to in cls.edges.items()}
        for target in (target for to in edges.values() for target in to):
            if not any(covers(node, target) for node in edges):
                raise InvalidMachine(
                    f"{cls.__name__}.edges leads to {target!r}, which is not one of its keys. "
                    f"{suggest(target, edges)} A state that leads nowhere has an empty list."
                )
    if not isinstance(cls.initial, list | tuple):
        raise InvalidMachine(f"{cls.__name__}.initial is a list: initial = [{cls.initial!r}]")
    graph = Graph(functions, edges, tuple(cls.initial or list(edges)[:1]))
    for start in graph.initial:
        if not graph.has(start):
            hint = suggest(start, edges)
            raise InvalidMachine(f"{cls.__name__}.initial has {start!r}, which is no state. {hint}")
    return graph


def suggest(wrong: object, states: Iterable[object]) -> str:
    """Return a sentence that suggests the closest state's name, or else lists them all."""
    import difflib

    names = [state_name(state) for state in states]
    close = difflib.get_close_matches(state_name(wrong), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Its states are {names}."


def unreachable(graph: Graph, modules: Sequence[Graph] = ()) -> list[Hashable]:
    """Return the states to which no path leads, through the graph or through its modules."""
    seen, pending = set(graph.initial), list(graph.initial)
    while pending:
        source = pending.pop()
        for part in (graph, *modules):
            for edge in part.targets(source):
                target = split_edge(edge)[1] if part.functions else edge
                for node in (target, *(n for n in part.edges if covers(target, n))):
                    if node not in seen:
                        seen.add(node)
                        pending.append(node)
    return [node for node in graph.edges if not any(covers(node, state) for state in seen)]
