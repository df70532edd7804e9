"""The boxes of a diagram: a machine's charts, with the flows that run opened and lit."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from hashlib import blake2s
from typing import Any, NamedTuple

from clickpen.serve.inspector.charts import Chart, Part
from clickpen.serve.inspector.layout import Box, Node
from clickpen.serve.inspector.scene import Flow
from clickpen.serve.inspector.timeline import Move

MAX_OPEN = 40  # boxes
# Of one flow. graphlay holds the interpreter's lock, and so every run: for seconds, at 400 edges.
MAX_STATES, MAX_EDGES = 100, 120
NEAR = 30  # states around the current one, that are drawn of a larger flow


class Running(NamedTuple):
    """A flow, or a module that one has pushed. It is not `now` if it has ended or is down."""

    name: str
    flow: Flow
    now: bool


@dataclass
class Drawing:
    """`chosen` has the keys of the boxes that a person has opened (True) or closed."""

    chart: Callable[[str], Chart]
    moves: list[Move]
    chosen: Mapping[str, bool]
    _open: int = field(default=0, init=False)

    def box(self, name: str, running: list[Running], key: str = "", path: str = "") -> Box:
        chart, live = self.chart(name), sum(each.now for each in running)
        title = f"{path}: {chart.label}" if path else chart.label
        box = Box(key, title + f" \N{MULTIPLICATION SIGN}{live}" * (live > 1), live > 0)
        if key and (self._open >= MAX_OPEN or not self.chosen.get(key, bool(running))):
            return box
        self._open += 1
        own = [each for each in running if each.flow.module == name]
        here = Counter(chart.node(each.flow.frame.state) for each in own if each.now)
        states = _within_limits(chart, here)
        nodes = {s: Node(s, here[s], initial=s in chart.initial) for s in states}
        box.nodes, index = list(nodes.values()), {state: at for at, state in enumerate(nodes)}
        taken = {
            (chart.node(move.source), chart.node(move.target))
            for move in self.moves
            if running and move.machine == chart.label and move.event and move.source != move.target
        }
        box.edges = [
            (index[source], index[target], label, (source, target) in taken)
            for (source, target), label in chart.edges.items()
            if source in index and target in index
        ]
        if len(box.edges) > MAX_EDGES:
            box.edges.sort(key=lambda edge: not (edge[3] or box.nodes[edge[0]].here))
            del box.edges[MAX_EDGES:]
        if len(box.edges) < len(chart.edges) or len(states) < len(chart.states):
            box.title += f" (part of {len(chart.states):,} states and {len(chart.edges):,} edges)"
        for part, inside in _parts(chart, name, running).items():
            below = blake2s(ascii((key, part.path, part.state)).encode(), digest_size=6).hexdigest()
            inner = self.box(part.flow, inside, below, _short(part.path))
            if part.state is not None and part.state in nodes:
                nodes[part.state].boxes.append(inner)
            else:
                at = len(box.nodes)
                box.edges += [(index[s], at, "", False) for s in part.sources if s in index]
                box.edges += [(at, index[s], "", False) for s in part.targets if s in index]
                box.nodes.append(Node(None, boxes=[inner]))
        return box


def _parts(chart: Chart, name: str, running: list[Running]) -> dict[Part, list[Running]]:
    """Each part, with what runs in it. A flow that is no known part goes in the current state."""
    parts: dict[Part, list[Running]] = {part: [] for part in chart.parts}
    places: dict[str, list[Part]] = {}
    for part in chart.parts:
        places.setdefault(part.flow, []).append(part)
    for each in running:
        inside = [Running(flow.name, flow, each.now and not flow.down) for flow in each.flow.inside]
        state: Any = chart.node(each.flow.frame.state)
        if each.flow.module != name:
            inside, state = [each._replace(name=each.flow.module)], None
        for inner in inside:
            path = inner.name.removeprefix(f"{name}.")
            fitting = places.setdefault(inner.name, [Part(path, inner.name, state)])
            part = next((part for part in fitting if part.state == state), fitting[0])
            parts.setdefault(part, []).append(inner)
    return parts


def _within_limits(chart: Chart, here: Counter[str]) -> dict[str, None]:
    """A state that is not declared is there too, as after a change of the code."""
    states = chart.states | dict.fromkeys(here)
    if len(states) <= MAX_STATES and len(chart.edges) <= MAX_EDGES:
        return states
    near = dict.fromkeys(here or chart.initial or list(states)[:1])
    for _ in range(2):
        near |= {end: None for edge in chart.edges if near.keys() & edge for end in edge}
    return dict.fromkeys(list(near)[:NEAR])


def _short(path: str) -> str:
    """`routes[refunds]` as `refunds`. A list's index says nothing alone."""
    found = re.fullmatch(r"\w+\[(?!\d+\])([^\]]+)\](\.machine)?", path)
    return found[1] if found else path
