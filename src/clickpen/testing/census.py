"""Which states and edges a whole test session has reached, among the machines of some modules.

As with lines, a state counts for the class that defines it, whichever subclass ran it. What is
counted is only names, so that the counts of several processes can be merged.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias
from weakref import WeakSet

from clickpen.core import transition
from clickpen.core.blueprint import Member
from clickpen.core.draft import Draft, Flow
from clickpen.core.events import state_name
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Move
from clickpen.core.states import Graph, State, split
from clickpen.core.table import Cursor, Table
from clickpen.llm.reading import harmless

# By machine, then by a state's name or an edge's two: whether it was reached.
Counts: TypeAlias = dict[str, dict[tuple[str, ...], bool]]


class Census:
    def __init__(self, modules: Sequence[str]) -> None:
        self._prefixes = tuple(f"{name}." for name in modules)
        self._met: WeakSet[Any] = WeakSet()  # classes and tables
        self.counts: Counts = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Watch every step in this process. The engine has no hook, so that others pay nothing."""
        apply, turn = transition._apply, Cursor.transition

        def applied(run: Draft, flow: Flow, top: Member, move: Move[Any], plan: Any) -> Member:
            source, after = flow.state, apply(run, flow, top, move, plan)
            if plan.event is not None and move.kind in ("goto", "repeat"):
                self._reach(top.machine, source, flow.state)
            if plan.event is not None or move.kind != "end":
                self._reach(after.machine, flow.state)
            return after

        def turned(cursor: Cursor[Any, Any], event: Any) -> Any:
            source, target = cursor.state, turn(cursor, event)
            self._reach(cursor._table, source, target)
            self._reach(cursor._table, target)
            return target

        transition._apply, Cursor.transition = applied, turned  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            transition._apply, Cursor.transition = apply, turn  # type: ignore[method-assign]

    def add_the_unused(self) -> None:
        """Count the machines that have been defined, whether or not any test ran them."""
        classes: list[type[AnyMachine]] = [Machine]
        for cls in classes:
            classes += cls.__subclasses__()
            if cls is not Machine:
                self._declare(cls, cls._graph)
        for name, module in list(sys.modules.items()):
            for value in list(vars(module).values()) if self._wanted(name) else ():
                if issubclass(type(value), Table):
                    self._declare(value, value._graph)

    def merge(self, counts: Counts) -> None:
        for name, parts in counts.items():
            ours = self.counts.setdefault(name, {})
            ours |= {part: reached or ours.get(part, False) for part, reached in parts.items()}

    @property
    def percent(self) -> float:
        """Of states and edges together."""
        every = [reached for parts in self.counts.values() for reached in parts.values()]
        return 100 * sum(every) / len(every) if every else 0

    def table(self) -> list[str]:
        rows = [("Machine", "States", "Edges", "Missing")]
        for name, parts in sorted(self.counts.items()):
            missing = sorted((part for part in parts if not parts[part]), key=len)
            told = ", ".join(map(" -> ".join, missing)) if any(parts.values()) else "never ran"
            rows.append((name, *_shares(parts.items()), told))
        every = [item for parts in self.counts.values() for item in parts.items()]
        rows.append(("Total", *_shares(every), ""))
        first, states, edges = (max(len(row[column]) for row in rows) for column in range(3))
        return [
            harmless(f"{a:{first}}  {b:>{states}}  {c:>{edges}}  {d}".rstrip())
            for a, b, c, d in rows
        ]

    def _reach(self, machine: AnyMachine, state: Any, *target: Any) -> None:
        graph = machine._graph
        subject = machine if isinstance(machine, Table) else type(machine)
        if subject not in self._met:
            self._met.add(subject)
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
        """The name of what defines a state, if that is counted. A table goes by its enum."""
        if isinstance(subject, Table):
            cls: type = type(subject.initial)
        elif graph.functions:
            cls = next(c for c in subject.__mro__ if isinstance(vars(c).get(str(node)), State))
        else:
            cls = next(c for c in subject.__mro__ if "edges" in vars(c))
        return f"{cls.__module__}.{cls.__qualname__}" if self._wanted(cls.__module__) else None

    def _wanted(self, module: str) -> bool:
        return f"{module}.".startswith(self._prefixes)


def _edges(graph: Graph, node: Hashable, target: Hashable) -> list[Hashable]:
    """Those that a node declares which lead to this state."""
    if graph.functions:
        return [edge for edge in graph.edges[node] if split(edge)[1] == target]
    return _nodes(graph.edges[node], target)


def _nodes(nodes: Collection[Hashable], state: Hashable) -> list[Hashable]:
    """The state itself if it is among these, or else the classes that stand for it."""
    if state in nodes:
        return [state]
    return [node for node in nodes if isinstance(node, type) and isinstance(state, node)]


def _shares(parts: Iterable[tuple[tuple[str, ...], bool]]) -> tuple[str, str]:
    listed = list(parts)
    states, edges = ([reached for part, reached in listed if len(part) == n] for n in (1, 2))
    return f"{sum(states)}/{len(states)}", f"{sum(edges)}/{len(edges)}"
