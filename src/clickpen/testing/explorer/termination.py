"""Finds a loop in which a model can keep a run going for ever.

A loop in the search's graph is real unless it uses up a limit whose count the search leaves out.
So the edges that count toward a limit are removed from each component that never starts that count
afresh, until a component with a model's reply is left, or none is.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple


class Edge(NamedTuple):
    source: int
    target: int
    by_model: bool
    counts: frozenset[str]  # the flows whose limits it counts toward
    resets: frozenset[str]  # the flows with limits that it ends
    label: str


def endless_edge(edges: list[Edge]) -> Edge | None:
    """Return the earliest reply of a model that is part of a real loop."""
    found, pending = [], [edges]
    while pending:
        for component in _components(pending.pop()):
            counted = frozenset[str]().union(*(edge.counts for edge in component))
            bounded = counted.difference(*(edge.resets for edge in component))
            if bounded:
                pending.append([edge for edge in component if not edge.counts & bounded])
            else:
                found += [edge for edge in component if edge.by_model]
    return min(found, key=lambda edge: edge.source, default=None)


def _components(edges: list[Edge]) -> Iterator[list[Edge]]:
    """Yield the edges of each strongly connected component that has any, by Kosaraju's method."""
    forward: dict[int, list[int]] = {}
    backward: dict[int, list[int]] = {}
    for edge in edges:
        forward.setdefault(edge.source, []).append(edge.target)
        backward.setdefault(edge.target, []).append(edge.source)
    finished, seen = list[int](), set[int]()
    for start in forward:
        stack = [] if start in seen else [(start, iter(forward[start]))]
        seen.add(start)
        while stack:
            node = next((n for n in stack[-1][1] if n not in seen), None)
            if node is None:
                finished.append(stack.pop()[0])
            else:
                seen.add(node)
                stack.append((node, iter(forward.get(node, ()))))
    roots: dict[int, int] = {}
    for root in reversed(finished):
        members = [] if root in roots else [root]
        roots.setdefault(root, root)
        for member in members:
            new = [n for n in dict.fromkeys(backward.get(member, ())) if n not in roots]
            roots |= dict.fromkeys(new, root)
            members += new
    inside: dict[int, list[Edge]] = {}
    for edge in edges:
        if roots[edge.source] == roots[edge.target]:
            inside.setdefault(roots[edge.source], []).append(edge)
    yield from inside.values()
