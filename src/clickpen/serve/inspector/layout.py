"""Coordinates for a tree of boxes. graphlay places each flow's states and routes its edges.

Flows are laid out from the inside out, each both across and down, and the combination that best
fills the window wins. Text is monospaced, so its width is known without a browser.
"""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import graphlay
from rich.cells import cell_len

from clickpen.serve.inspector.scene import cut

CELL, SMALL_CELL = 8.5, 7.3  # pixels across a character of a state's name, and of any other text
STATE, CHIP, DOT = 32, 24, 10  # heights
PAD, GAP = 8, 4  # the room around a flow's states, and around a state's flows
MAX_NAME = 40  # characters
VARIANTS = 6  # that are kept of each box

Shape = dict[str, Any]


@dataclass(slots=True)
class Node:
    """A state, and the flows that it runs. With no name it stands for one flow alone."""

    name: str | None
    here: int = 0  # how many flows are in it now
    boxes: list[Box] = field(default_factory=list)
    initial: bool = False


@dataclass(slots=True)
class Box:
    """A flow. It has nodes only if it is open. An edge is two indexes, a label, and if taken."""

    key: str
    title: str
    live: bool
    nodes: list[Node] = field(default_factory=list)
    edges: list[tuple[int, int, str, bool]] = field(default_factory=list)


def laid_out(box: Box, aspect: float) -> Shape:
    """`aspect` is the window's width over its height. Positions are relative to the parent's."""
    return min(_variants(box), key=lambda shape: max(shape["w"] / aspect, shape["h"], 300))


def _variants(box: Box) -> list[Shape]:
    """From the widest to the tallest."""
    title = cut(box.title, 2 * MAX_NAME)
    head = {"key": box.key, "title": title, "live": box.live, "open": bool(box.nodes)}
    least = round(cell_len(title) * SMALL_CELL) + 34
    if not box.nodes:
        return [head | {"w": least, "h": CHIP}]
    inner = [[_variants(each) for each in node.boxes] for node in box.nodes]
    found = []
    for choice in range(max((len(each) for boxes in inner for each in boxes), default=1)):
        nodes = [
            _node(node, [each[min(choice, len(each) - 1)] for each in boxes])
            for node, boxes in zip(box.nodes, inner, strict=True)
        ]
        found += [head | _graph(box, nodes, way, least) for way in ("leftright", "topbottom")]
    best: list[Shape] = []
    for shape in sorted(found, key=lambda shape: (shape["h"], shape["w"])):
        if not best or shape["w"] < best[-1]["w"] * 0.95:
            best.append(shape)
    return best[:: -(-len(best) // VARIANTS)]


def _node(node: Node, boxes: list[Shape]) -> Shape:
    if node.name is None:
        return {"w": boxes[0]["w"], "h": boxes[0]["h"], "boxes": [boxes[0] | {"x": 0, "y": 0}]}
    text = cut(node.name, MAX_NAME) + f" \N{MULTIPLICATION SIGN}{node.here}" * (node.here > 1)
    named = {"name": node.name, "text": text, "here": node.here}
    x = width = round(cell_len(text) * CELL) + 24
    if not boxes:
        return named | {"w": width, "h": STATE, "boxes": []}
    opened, placed, y = [each for each in boxes if each["open"]], list[Shape](), GAP
    for each in opened:  # the first has its title beside the state's name, which saves a line
        indent = 0 if placed else x - GAP - 6
        wide = max(each["w"], indent + each["least"])
        placed.append(each | {"x": GAP, "y": y + GAP * bool(placed), "w": wide, "indent": indent})
        width, y = max(width, wide + 2 * GAP), placed[-1]["y"] + each["h"]
    bottom, y = max(y, GAP + CHIP), GAP
    x += opened[0]["least"] if opened else 0
    for each in boxes:  # those that are closed follow on that line, and then in rows below
        if not each["open"]:
            room = max(width, each["w"] + x * (len(boxes) == 1), 90 * len(boxes) ** 0.5) + GAP
            if x > GAP and x + each["w"] > room:
                x, y = GAP, bottom + GAP
            placed.append(each | {"x": x, "y": y})
            x, bottom = x + each["w"] + GAP, max(bottom, y + CHIP)
            width = max(width, x)
    return named | {"w": width, "h": bottom + GAP, "boxes": placed}


def _graph(box: Box, nodes: list[Shape], way: str, least: int) -> Shape:
    starts = [(len(nodes), at, "", False) for at, node in enumerate(box.nodes) if node.initial]
    nodes = nodes + [{"w": DOT, "h": DOT, "start": True, "boxes": []}] * bool(starts)
    edges = [(*edge[:2], cut(edge[2], MAX_NAME), edge[3]) for edge in (*starts, *box.edges)]
    sizes = tuple((node["w"], node["h"], "start" in node) for node in nodes)
    drawn = json.loads(_solve(sizes, tuple((a, b, cell_len(t)) for a, b, t, _ in edges), way))
    low, high = drawn["bounds"]["min"], drawn["bounds"]["max"]
    width = max(least, round(high["x"] - low["x"]) + 2 * PAD + 4)
    left, top = (width - high["x"] - low["x"]) / 2, CHIP + PAD + 2 - low["y"]

    def point(at: dict[str, float], dx: float = 0, dy: float = 0) -> list[float]:
        return [round(at["x"] + left - dx, 1), round(at["y"] + top - dy, 1)]

    return {
        "least": least,
        "w": width,
        "h": round(high["y"] + top) + PAD + 2,
        "nodes": [
            node | dict(zip("xy", point(at["center"], node["w"] / 2, node["h"] / 2), strict=True))
            for node, at in zip(nodes, drawn["nodes"], strict=True)
        ],
        "edges": [
            {"points": list(map(point, route["points"])), "taken": taken, "label": label}
            | ({"at": point(route["label_anchor"])} if label else {})
            for (_, _, label, taken), route in zip(edges, drawn["edges"], strict=True)
        ],
    }


@lru_cache(maxsize=512)
def _solve(
    sizes: tuple[tuple[int, int, bool], ...], edges: tuple[tuple[int, int, int], ...], way: str
) -> str:
    graph = graphlay.Graph()
    for width, height, is_start in sizes:
        graph.node(width=width, height=height, shape="ellipse" if is_start else "box")
    order = _order(len(sizes), edges)
    for source, target, cells in edges:
        label = {"width": cells * SMALL_CELL + 6, "height": 16}
        more: dict[str, Any] = {"label_size": label} if cells else {}
        graph.edge(source, target, reverse_for_ranking=order[source] < order[target], **more)
    gaps = {"layer_gap": 24, "node_gap": 18, "dummy_gap": 14, "isolated_gap": 20, "stub": 11}
    spacing = gaps | {"port_gap": 11, "port_stroke_clear": 8, "edge_label_margin": 10}
    if any(cells for _, _, cells in edges):
        spacing |= {"layer_gap": 48, "node_gap": 36, "dummy_gap": 30, "edge_label_margin": 28}
    effort = "fast" if len(edges) > 60 else "balanced"
    options = {"direction": way, "spacing": spacing, "effort": effort}
    return graphlay.layout(graph, options=options).to_json()


def _order(count: int, edges: tuple[tuple[int, int, int], ...]) -> dict[int, int]:
    """When a search from the start leaves each node. An edge to one that it leaves later goes back.

    In a machine every state may be on a cycle, so the edges alone do not say where it begins.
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
