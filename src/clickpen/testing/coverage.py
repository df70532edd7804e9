"""Coverage of declared states and edges, for one search of the explorer and for a test session."""

from __future__ import annotations

import sys
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias
from weakref import WeakSet

from clickpen.core.blueprint import blueprint
from clickpen.core.events import state_name
from clickpen.core.machine import AnyMachine, Machine, transition_observers
from clickpen.core.states import Graph, State, covers, split_edge
from clickpen.core.table import Table
from clickpen.llm.text import escape_controls

# Maps a machine's name, and then (state,) or (source, target), to True if it was reached.
Counts: TypeAlias = dict[str, dict[tuple[str, ...], bool]]


def untaken_edges(machine: AnyMachine, taken: Collection[tuple[str, Any, Any]]) -> tuple[str, ...]:
    """Return the declared edges that match no (class name, source, target) in `taken`."""
    edges: dict[str, bool] = {}
    for info in blueprint(machine).machines.values():
        own = [(before, after) for label, before, after in taken if label == info.label]
        for source, targets in info.graph.edges.items():
            for target in targets:
                state = split_edge(target)[1] if info.graph.functions else target
                name = f"{info.label}: {state_name(source)} -> {state_name(target)}"
                edges[name] = any(covers(source, old) and covers(state, new) for old, new in own)
    return tuple(name for name, was_taken in edges.items() if not was_taken)


class SessionCoverage:
    """Credits a state to the class that defines it. It keeps only names, so processes can merge."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._prefixes = tuple(f"{name}." for name in modules)
        self._declared: WeakSet[Any] = WeakSet()  # classes and tables
        self.counts: Counts = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Count every transition in this process."""
        transition_observers.append(self)
        try:
            yield
        finally:
            transition_observers.remove(self)

    def on_edge(self, machine: AnyMachine, source: Any, target: Any) -> None:
        self._record(machine, source, target)

    def on_state(self, machine: AnyMachine, state: Any) -> None:
        self._record(machine, state)

    def add_unused(self) -> None:
        """Add the machines that are defined but that no test ran."""
        classes: list[type[AnyMachine]] = [Machine]
        for cls in classes:
            classes += cls.__subclasses__()
            if cls is not Machine:
                self._declare(cls, cls._graph)
        for name, module in list(sys.modules.items()):
            for value in list(vars(module).values()) if self._is_counted(name) else ():
                if issubclass(type(value), Table):
                    self._declare(value, value._graph)

    def merge(self, counts: Counts) -> None:
        for name, parts in counts.items():
            merged = self.counts.setdefault(name, {})
            merged |= {part: reached or merged.get(part, False) for part, reached in parts.items()}

    @property
    def percent(self) -> float:
        """The share of all states and edges that were reached."""
        items = [reached for parts in self.counts.values() for reached in parts.values()]
        return 100 * sum(items) / len(items) if items else 0

    def table(self) -> list[str]:
        rows = [("Machine", "States", "Edges", "Missing")]
        for name, parts in sorted(self.counts.items()):
            missing = sorted((part for part in parts if not parts[part]), key=len)
            summary = ", ".join(map(" -> ".join, missing)) if any(parts.values()) else "never ran"
            rows.append((name, *_ratios(parts.items()), summary))
        items = [item for parts in self.counts.values() for item in parts.items()]
        rows.append(("Total", *_ratios(items), ""))
        first, states, edges = (max(len(row[column]) for row in rows) for column in range(3))
        return [
            escape_controls(f"{a:{first}}  {b:>{states}}  {c:>{edges}}  {d}".rstrip())
            for a, b, c, d in rows
        ]

    def _record(self, machine: AnyMachine, state: Any, *target: Any) -> None:
        graph = machine._graph
        subject = machine if isinstance(machine, Table) else type(machine)
        if subject not in self._declared:
            self._declared.add(subject)
            self._declare(subject, graph)
        for node in [state] if graph.functions else _nodes(graph.edges, state):
            if node in graph.edges and (name := self._owner(subject, graph, node)):
                parts = self.counts.setdefault(name, {})
                parts[(state_name(node),)] = True
                for edge in _edges(graph, node, *target) if target else ():
                    parts[state_name(node), state_name(edge)] = True

    def _declare(self, subject: Any, graph: Graph) -> None:
        for node, targets in graph.edges.items():
            if name := self._owner(subject, graph, node):
                edges = ((state_name(node), state_name(target)) for target in targets)
                self.merge({name: dict.fromkeys([(state_name(node),), *edges], False)})

    def _owner(self, subject: Any, graph: Graph, node: Hashable) -> str | None:
        """Return the name of the class that defines a state, or None if it is not counted."""
        if isinstance(subject, Table):
            cls: type = type(subject.initial)  # A table is reported under its state enum.
        elif graph.functions:
            cls = next(c for c in subject.__mro__ if isinstance(vars(c).get(str(node)), State))
        else:
            cls = next(c for c in subject.__mro__ if "edges" in vars(c))
        return f"{cls.__module__}.{cls.__qualname__}" if self._is_counted(cls.__module__) else None

    def _is_counted(self, module: str) -> bool:
        return f"{module}.".startswith(self._prefixes)


def _edges(graph: Graph, node: Hashable, target: Hashable) -> list[Hashable]:
    """Return the edges that a node declares to this target."""
    if graph.functions:
        return [edge for edge in graph.edges[node] if split_edge(edge)[1] == target]
    return _nodes(graph.edges[node], target)


def _nodes(nodes: Collection[Hashable], state: Hashable) -> list[Hashable]:
    """Return the state if it is one of the nodes, or else the classes that cover it."""
    if state in nodes:
        return [state]
    return [node for node in nodes if isinstance(node, type) and isinstance(state, node)]


def _ratios(parts: Iterable[tuple[tuple[str, ...], bool]]) -> tuple[str, str]:
    listed = list(parts)
    states, edges = ([reached for part, reached in listed if len(part) == n] for n in (1, 2))
    return f"{sum(states)}/{len(states)}", f"{sum(edges)}/{len(edges)}"
