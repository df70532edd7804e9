"""A step's diagram, in three stages: each flow's chart, a tree of boxes, and their coordinates.

graphlay places a flow's states and routes its edges. Flows are laid out from the inside out, each
both across and down, and the combination that best fills the window wins. Text is monospaced, so
its width is known without a browser.
"""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from hashlib import blake2s
from typing import Any, NamedTuple

import graphlay
from rich.cells import cell_len

from clickpen.core.blueprint import MachineInfo, field_of
from clickpen.core.diagram import edge_events, part_edges
from clickpen.core.events import state_name
from clickpen.core.storable import descendants
from clickpen.serve.inspector.timeline import FlowNode, TransitionRow, truncate
from clickpen.store.codec import Codec
from clickpen.store.records import Json, stored_state, tag_of
from clickpen.store.tags import class_name, short_tag

MAX_OPEN_BOXES = 40
# These limit one flow. graphlay holds the GIL, which at 400 edges stalls every run for seconds.
MAX_STATES, MAX_EDGES = 100, 120
NEARBY_STATES = 30  # A larger flow shows only this many, around its current state.
LEGIBLE_SCALE = 0.65  # A diagram that must shrink further to fit its window is abridged.
MAX_NAME = 40  # characters
MAX_VARIANTS = 6  # layouts kept for each box
NAME_CHAR_WIDTH, CHAR_WIDTH = 8.5, 7.3  # pixels, in a state's name and in other text
STATE_HEIGHT, TITLE_HEIGHT, DOT_SIZE = 32, 24, 10
PAD, GAP = 8, 4  # the space around a flow's states, and around a state's flows

Shape = dict[str, Any]  # JSON for diagram.js. Positions are relative to the parent shape.


class Submachine(NamedTuple):
    """A machine in a field, the state that runs it, and for a module its edges in and out."""

    path: str
    flow: str
    state: str | None
    sources: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()


@dataclass(slots=True)
class Chart:
    """One flow's graph, as its machine declares it or as a run's history shows it."""

    label: str
    states: dict[str, None] = field(default_factory=dict)
    initial: dict[str, None] = field(default_factory=dict)
    edges: dict[tuple[str, str], str] = field(default_factory=dict)  # The values are labels.
    parts: list[Submachine] = field(default_factory=list)
    part_edges: list[tuple[str, str]] = field(default_factory=list)  # between paths of `parts`
    aliases: dict[str, str] = field(default_factory=dict)  # state names, by their stored form

    def node_of(self, state: Json) -> str:
        cls = class_name(tag_of(state) if isinstance(state, dict) else type(state).__name__)
        return self.aliases.get(stored_state(state)) or self.aliases.get(cls) or state_label(state)


def state_label(state: Json) -> str:
    """Return a state's name. All the states of one class with fields share that class's name."""
    if isinstance(state, dict) and isinstance(next(iter(state.values())), dict):
        return class_name(tag_of(state))
    return stored_state(state)


def declared_chart(member: MachineInfo, codec: Codec) -> Chart:
    graph, events, chart = member.graph, edge_events(member.machine), Chart(member.label)
    for node, targets in graph.edges.items():
        name = state_name(node)
        chart.states[name] = None
        if isinstance(node, type):
            classes = [node] if node is object else [node, *descendants(node)]
            chart.aliases |= {class_name(short_tag(cls)): name for cls in classes}
        else:
            chart.aliases[stored_state(json.loads(codec.dumps(node)))] = name
        for target in (end for to in targets for end in graph.nodes(to)):
            chart.edges[name, state_name(target)] = ", ".join(events.get((node, target), ()))
    if member.is_flow:
        chart.initial = {state_name(n): None for start in graph.initial for n in graph.nodes(start)}
    for path, part in member.parts:
        states: list[str | None] = [
            name for name, function in graph.functions.items() if field_of(path) in function.runs
        ]
        entries = (str(source) for source, module, _ in graph.module_edges() if part.is_a(module))
        exits = (target for _, module, target in part.graph.module_edges() if member.is_a(module))
        edges = tuple(dict.fromkeys(entries)), tuple(dict.fromkeys(exits))
        chart.parts += [Submachine(path, part.name, state, *edges) for state in states or [None]]
    chart.part_edges = part_edges(member.machine)
    return chart


@dataclass(slots=True)
class StateNode:
    """A state and the flows that it runs. A node without a name only wraps one flow."""

    name: str | None
    active: int = 0  # the number of flows in this state
    boxes: list[FlowBox] = field(default_factory=list)
    initial: bool = False


class BoxEdge(NamedTuple):
    source: int  # an index of `FlowBox.nodes`, as is `target`
    target: int
    label: str = ""
    taken: bool = False


@dataclass(slots=True)
class FlowBox:
    """A flow in the diagram. It has nodes only if it is open."""

    key: str
    title: str
    live: bool
    nodes: list[StateNode] = field(default_factory=list)
    edges: list[BoxEdge] = field(default_factory=list)


class FlowInstance(NamedTuple):
    """A flow, or a module that it has pushed. It is not `live` if it has ended or is down."""

    name: str
    flow: FlowNode
    live: bool


@dataclass
class BoxBuilder:
    """Opens the boxes of running flows, unless the user's choice in `expanded` says otherwise."""

    chart_of: Callable[[str], Chart]
    transitions: list[TransitionRow]
    expanded: Mapping[str, bool]  # by box key
    _open_boxes: int = field(default=0, init=False)

    def build(self, name: str, flows: list[FlowInstance], key: str = "", path: str = "") -> FlowBox:
        chart, live = self.chart_of(name), sum(instance.live for instance in flows)
        title = f"{path}: {chart.label}" if path else chart.label
        box = FlowBox(key, _with_count(title, live), live > 0)
        if key and (self._open_boxes >= MAX_OPEN_BOXES or not self.expanded.get(key, bool(flows))):
            return box
        self._open_boxes += 1
        frames = [item.flow.frame for item in flows if item.live and item.flow.module == name]
        active = Counter(chart.node_of(frame.state) for frame in frames)
        states = _visible_states(chart, active)
        box.nodes = [StateNode(s, active[s], initial=s in chart.initial) for s in states]
        index = {state: position for position, state in enumerate(states)}
        taken = {
            (chart.node_of(t.source), chart.node_of(t.target))
            for t in self.transitions
            if flows and t.machine == chart.label and t.event and t.source != t.target
        }
        box.edges = [
            BoxEdge(index[source], index[target], label, (source, target) in taken)
            for (source, target), label in chart.edges.items()
            if source in index and target in index
        ]
        if len(box.edges) > MAX_EDGES:
            box.edges.sort(key=lambda edge: not (edge.taken or box.nodes[edge.source].active))
            del box.edges[MAX_EDGES:]
        if len(box.edges) < len(chart.edges) or len(states) < len(chart.states):
            box.title += f" (part of {len(chart.states):,} states and {len(chart.edges):,} edges)"
        linked: dict[str, dict[str, FlowBox]] = {}  # by state, and then by path
        for part, nested in _flows_by_part(chart, name, flows).items():
            inner_key = _box_key(key, part.path, part.state)
            inner = self.build(part.flow, nested, inner_key, _short_path(part.path))
            if part.state is not None and part.state in index and chart.part_edges:
                linked.setdefault(part.state, {})[part.path] = inner
            elif part.state is not None and part.state in index:
                box.nodes[index[part.state]].boxes.append(inner)
            else:
                position = len(box.nodes)
                box.edges += [BoxEdge(index[s], position) for s in part.sources if s in index]
                box.edges += [BoxEdge(position, index[s]) for s in part.targets if s in index]
                box.nodes.append(StateNode(None, boxes=[inner]))
        for state, boxes in linked.items():
            group = self._link(_box_key(key, "", state), boxes, chart.part_edges)
            box.nodes[index[state]].boxes.append(group)
        return box

    def _link(self, key: str, boxes: dict[str, FlowBox], edges: list[tuple[str, str]]) -> FlowBox:
        """Return a box that has one state's flows, and the edges between them."""
        group = FlowBox(key, "handoffs", any(box.live for box in boxes.values()))
        if self.expanded.get(key, True):
            index = {path: position for position, path in enumerate(boxes)}
            group.nodes = [StateNode(None, boxes=[box]) for box in boxes.values()]
            known = [(source, to) for source, to in edges if source in index and to in index]
            group.edges = [BoxEdge(index[source], index[to]) for source, to in known[:MAX_EDGES]]
        return group


def _box_key(outer: str, path: str, state: str | None) -> str:
    return blake2s(ascii((outer, path, state)).encode(), digest_size=6).hexdigest()


def _flows_by_part(
    chart: Chart, name: str, flows: list[FlowInstance]
) -> dict[Submachine, list[FlowInstance]]:
    """Group the nested flows by submachine. An undeclared flow goes in the current state."""
    groups: dict[Submachine, list[FlowInstance]] = {part: [] for part in chart.parts}
    parts_by_flow: dict[str, list[Submachine]] = {}
    for part in chart.parts:
        parts_by_flow.setdefault(part.flow, []).append(part)
    for _, flow, live in flows:
        nested = [FlowInstance(sub.frame.flow, sub, live and not sub.down) for sub in flow.nested]
        state: str | None = chart.node_of(flow.frame.state)
        if flow.module != name:
            nested, state = [FlowInstance(flow.module, flow, live)], None
        for inner in nested:
            undeclared = Submachine(inner.name.removeprefix(f"{name}."), inner.name, state)
            candidates = parts_by_flow.setdefault(inner.name, [undeclared])
            part = next((part for part in candidates if part.state == state), candidates[0])
            groups.setdefault(part, []).append(inner)
    return groups


def _visible_states(chart: Chart, active: Counter[str]) -> list[str]:
    """An active state is shown even if it is undeclared, as it may be after a code change."""
    states = list(chart.states | dict.fromkeys(active))
    if len(states) <= MAX_STATES and len(chart.edges) <= MAX_EDGES:
        return states
    nearby = dict.fromkeys(active or chart.initial or states[:1])
    for _ in range(2):
        nearby |= {end: None for edge in chart.edges if nearby.keys() & edge for end in edge}
    return list(nearby)[:NEARBY_STATES]


def _short_path(path: str) -> str:
    """Shorten `routes[refunds]` to `refunds`. A list index means nothing alone, so it is kept."""
    match = re.fullmatch(r"\w+\[(?!\d+\])([^\]]+)\](\.machine)?", path)
    return match[1] if match else path


def _with_count(text: str, count: int) -> str:
    return f"{text} \N{MULTIPLICATION SIGN}{count}" if count > 1 else text


def lay_out(box: FlowBox, aspect: float, width: int = 0) -> Shape:
    """Return the layout that best fits a window with this ratio of width to height.

    If that is illegible at the window's `width`, the enclosing flows show only the states that
    matter at this step. The run's own machine is the last to lose its other states.
    """

    def height_needed(shape: Shape) -> float:
        return float(max(shape["w"] / aspect, shape["h"]))

    for shown in box, _abridge_inside(box), _abridge(box):
        shape = min(_variants(shown), key=lambda shape: max(height_needed(shape), 300))
        if not width or height_needed(shape) * LEGIBLE_SCALE <= width / aspect:
            break
    return shape | {"abridged": shown != box}


def _abridge_inside(box: FlowBox) -> FlowBox:
    nodes = [replace(node, boxes=list(map(_abridge, node.boxes))) for node in box.nodes]
    return replace(box, nodes=nodes)


def _abridge(box: FlowBox) -> FlowBox:
    """Keep only the states that are active or have an open flow. An innermost flow stays whole."""
    box = _abridge_inside(box)
    enclosing = {i for i, node in enumerate(box.nodes) if any(inner.nodes for inner in node.boxes)}
    kept = [i for i, node in enumerate(box.nodes) if node.active or i in enclosing]
    if not enclosing or len(kept) == len(box.nodes):
        return box
    edges = [
        edge._replace(source=kept.index(edge.source), target=kept.index(edge.target))
        for edge in box.edges
        if edge.source in kept and edge.target in kept
    ]
    nodes = [replace(box.nodes[i], initial=False) for i in kept]
    title = f"{box.title} ({len(kept)} of {len(box.nodes)} states)"
    return replace(box, title=title, nodes=nodes, edges=edges)


def _variants(box: FlowBox) -> list[Shape]:
    """Return alternative layouts of the box, from the widest to the tallest."""
    title = truncate(box.title, 2 * MAX_NAME)
    header = {"key": box.key, "title": title, "live": box.live, "open": bool(box.nodes)}
    min_width = round(cell_len(title) * CHAR_WIDTH) + 34
    if not box.nodes:
        return [header | {"w": min_width, "h": TITLE_HEIGHT}]
    nested = [[_variants(inner) for inner in node.boxes] for node in box.nodes]
    shapes = []
    for choice in range(max((len(variants) for boxes in nested for variants in boxes), default=1)):
        nodes = [
            _node_shape(node, [variants[min(choice, len(variants) - 1)] for variants in boxes])
            for node, boxes in zip(box.nodes, nested, strict=True)
        ]
        for direction in ("leftright", "topbottom"):
            shapes.append(header | _graph_shape(box, nodes, direction, min_width))
    best: list[Shape] = []
    for shape in sorted(shapes, key=lambda shape: (shape["h"], shape["w"])):
        if not best or shape["w"] < best[-1]["w"] * 0.95:
            best.append(shape)
    return best[:: math.ceil(len(best) / MAX_VARIANTS)]


def _node_shape(node: StateNode, boxes: list[Shape]) -> Shape:
    if node.name is None:
        return {"w": boxes[0]["w"], "h": boxes[0]["h"], "boxes": [boxes[0] | {"x": 0, "y": 0}]}
    text = _with_count(truncate(node.name, MAX_NAME), node.active)
    header = {"name": node.name, "text": text, "here": node.active}
    x = width = round(cell_len(text) * NAME_CHAR_WIDTH) + 24
    if not boxes:
        return header | {"w": width, "h": STATE_HEIGHT, "boxes": []}
    opened, placed, y = [box for box in boxes if box["open"]], list[Shape](), GAP
    for box in opened:  # The first box's title goes beside the state's name, to save a line.
        indent, top = (0, y + GAP) if placed else (x - GAP - 6, y)
        box_width = max(box["w"], indent + box["least"])
        placed.append(box | {"x": GAP, "y": top, "w": box_width, "indent": indent})
        width, y = max(width, box_width + 2 * GAP), top + box["h"]
    bottom, y = max(y, GAP + TITLE_HEIGHT), GAP
    x += opened[0]["least"] if opened else 0
    for box in boxes:  # Closed boxes follow on that line, and then wrap into rows below.
        if not box["open"]:
            room = max(width, box["w"] + (x if len(boxes) == 1 else 0), 90 * len(boxes) ** 0.5)
            if x > GAP and x + box["w"] > room + GAP:
                x, y = GAP, bottom + GAP
            placed.append(box | {"x": x, "y": y})
            x, bottom = x + box["w"] + GAP, max(bottom, y + TITLE_HEIGHT)
            width = max(width, x)
    return header | {"w": width, "h": bottom + GAP, "boxes": placed}


def _graph_shape(box: FlowBox, nodes: list[Shape], direction: str, min_width: int) -> Shape:
    starts = [BoxEdge(len(nodes), index) for index, node in enumerate(box.nodes) if node.initial]
    if starts:
        nodes = [*nodes, {"w": DOT_SIZE, "h": DOT_SIZE, "start": True, "boxes": []}]
    edges = [edge._replace(label=truncate(edge.label, MAX_NAME)) for edge in (*starts, *box.edges)]
    sizes = tuple((node["w"], node["h"], "start" in node) for node in nodes)
    links = tuple((edge.source, edge.target, cell_len(edge.label)) for edge in edges)
    layout = json.loads(_run_graphlay(sizes, links, direction))
    low, high = layout["bounds"]["min"], layout["bounds"]["max"]
    width = max(min_width, round(high["x"] - low["x"]) + 2 * PAD + 4)
    left, top = (width - high["x"] - low["x"]) / 2, TITLE_HEIGHT + PAD + 2 - low["y"]

    def point(at: dict[str, float], dx: float = 0, dy: float = 0) -> list[float]:
        return [round(at["x"] + left - dx, 1), round(at["y"] + top - dy, 1)]

    return {
        "least": min_width,
        "w": width,
        "h": round(high["y"] + top) + PAD + 2,
        "nodes": [
            node | dict(zip("xy", point(at["center"], node["w"] / 2, node["h"] / 2), strict=True))
            for node, at in zip(nodes, layout["nodes"], strict=True)
        ],
        "edges": [
            {"points": list(map(point, route["points"])), "taken": edge.taken, "label": edge.label}
            | ({"at": point(route["label_anchor"])} if edge.label else {})
            for edge, route in zip(edges, layout["edges"], strict=True)
        ],
    }


@lru_cache(maxsize=512)
def _run_graphlay(
    sizes: tuple[tuple[int, int, bool], ...],
    edges: tuple[tuple[int, int, int], ...],
    direction: str,
) -> str:
    graph = graphlay.Graph()
    for width, height, is_start in sizes:
        graph.node(width=width, height=height, shape="ellipse" if is_start else "box")
    order = _postorder(len(sizes), edges)
    for source, target, label_length in edges:
        label = {"width": label_length * CHAR_WIDTH + 6, "height": 16}
        extra: dict[str, Any] = {"label_size": label} if label_length else {}
        graph.edge(source, target, reverse_for_ranking=order[source] < order[target], **extra)
    gaps = {"layer_gap": 24, "node_gap": 18, "dummy_gap": 14, "isolated_gap": 20, "stub": 11}
    spacing = gaps | {"port_gap": 11, "port_stroke_clear": 8, "edge_label_margin": 10}
    if any(label_length for _, _, label_length in edges):
        spacing |= {"layer_gap": 48, "node_gap": 36, "dummy_gap": 30, "edge_label_margin": 28}
    effort = "fast" if len(edges) > 60 else "balanced"
    options = {"direction": direction, "spacing": spacing, "effort": effort}
    return graphlay.layout(graph, options=options).to_json()


def _postorder(count: int, edges: tuple[tuple[int, int, int], ...]) -> dict[int, int]:
    """Number the nodes in depth-first postorder. An edge to a higher number is a back edge.

    Every state may be on a cycle, so graphlay cannot tell from the edges where a machine starts.
    """
    targets: list[list[int]] = [[] for _ in range(count)]
    for source, target, _ in edges:
        targets[source].append(target)
    seen, order = set[int](), dict[int, int]()
    stack = [(-1, iter([*(source for source, _, _ in edges), *range(count)]))]
    while stack:
        if (node := next(stack[-1][1], None)) is None:
            order[stack.pop()[0]] = len(order)
        elif node not in seen:
            seen.add(node)
            stack.append((node, iter(targets[node])))
    return order
