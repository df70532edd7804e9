"""Draws a machine's declared edges as a Mermaid state diagram, with its flows inside it.

Ids have only ASCII letters, digits and underscores, and labels are escaped, so no name can inject
syntax.
"""

import re
from collections.abc import Hashable

from clickpen.core.blueprint import MachineInfo, blueprint, field_of
from clickpen.core.events import state_name
from clickpen.core.machine import AnyMachine
from clickpen.core.table import Table

_KEYWORD = re.compile(
    r"(?i)(state|note|class|style|default|click|scale|href|hide|acc[td]).*|as|end|root|.*direction"
)
MAX_FLOWS = 1_000  # boxes in one diagram; a flow that is used twice is drawn twice


def diagram(machine: AnyMachine) -> str:
    """Return Mermaid source for a machine, its modules, and the flows in its fields."""
    writer = _DiagramWriter()
    writer.flow(blueprint(machine).root, "", 1, [])
    return "\n".join(["stateDiagram-v2", *writer.lines, *writer.module_edges()]) + "\n"


class _DiagramWriter:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._ids: set[str] = set()
        self._nodes: list[tuple[MachineInfo, dict[Hashable, str]]] = []

    def flow(self, info: MachineInfo, prefix: str, depth: int, outer: list[MachineInfo]) -> None:
        if len(self._nodes) >= MAX_FLOWS:
            raise ValueError(f"the diagram would have over {MAX_FLOWS:,} flows: draw a part of it")
        graph, pad = info.graph, "    " * depth
        ids = {state: self._id(prefix + state_name(state)) for state in graph.edges}
        self._nodes.append((info, ids))
        outer, placed = [*outer, info], dict[str, str]()  # the id of each flow's box, by its path
        for state, id in ids.items():
            runs = graph.functions[str(state)].runs if graph.functions else ()
            inside = [(path, part) for path, part in info.parts if field_of(path) in runs]
            if inside:
                self.lines.append(f'{pad}state "{_escape(state_name(state))}" as {id} {{')
                for path, part in inside:
                    placed[path] = self._box(path, part, f"{id}_", depth + 1, outer)
                for source, target in part_edges(info.machine):
                    if source in placed and target in placed:
                        self.lines.append(f"{pad}    {placed[source]} --> {placed[target]}")
                self.lines.append(f"{pad}}}")
            elif id != state_name(state) or not graph.edges[state]:
                self.lines.append(f'{pad}state "{_escape(state_name(state))}" as {id}')
        if info.is_flow:
            for start in graph.initial:
                self.lines += [f"{pad}[*] --> {ids[node]}" for node in graph.nodes(start)]
        events = edge_events(info.machine)
        for state, targets in graph.edges.items():
            for node in (node for target in targets for node in graph.nodes(target)):
                names = ", ".join(events.get((state, node), ()))
                # Mermaid misreads "direction" at the end of a line too, so pad it for `_escape`.
                label = f": {_escape(names + ' ')}".rstrip() if (state, node) in events else ""
                self.lines.append(f"{pad}{ids[state]} --> {ids[node]}{label}")
        for path, part in info.parts:
            if path not in placed:
                self._box(path, part, prefix, depth, outer)

    def _box(
        self, path: str, part: MachineInfo, prefix: str, depth: int, outer: list[MachineInfo]
    ) -> str:
        id = self._id(prefix + path)
        opening = f'{"    " * depth}state "{_escape(f"{path} ({part.label})")}" as {id}'
        if part in outer:  # The flow contains itself.
            self.lines.append(opening)
            return id
        self.lines.append(opening + " {")
        self.flow(part, f"{id}_", depth + 1, outer)
        self.lines.append("    " * depth + "}")
        return id

    def module_edges(self) -> list[str]:
        """Return the edges between modules, which Mermaid needs outside every box."""
        return [
            f"    {ids[source]} --> {other_ids[target]}"
            for info, ids in self._nodes
            for source, module, target in info.graph.module_edges()
            for other, other_ids in self._nodes
            if other.is_a(module) and target in other_ids
        ]

    def _id(self, name: str) -> str:
        id = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")
        if not id[:1].isalpha() or _KEYWORD.fullmatch(id):
            id = f"s_{id}_"
        while id in self._ids:
            id = f"{id}_{len(self._ids)}"
        self._ids.add(id)
        return id


def part_edges(machine: AnyMachine) -> list[tuple[str, str]]:
    """Return the edges between a machine's flows, such as a team's handoffs, by their paths."""
    return list(getattr(machine, "part_edges", tuple)())


def edge_events(machine: AnyMachine) -> dict[tuple[Hashable, Hashable], list[str]]:
    """Return the names of the events that take each edge of a table."""
    events: dict[tuple[Hashable, Hashable], list[str]] = {}
    if isinstance(machine, Table):
        for (source, event), target in machine.transitions.items():
            events.setdefault((source, target), []).append(event.name)
    return events


def _escape(text: str) -> str:
    escaped = re.sub(r"[^\w ().,'-]", lambda match: f"#{ord(match[0])};", text)
    # Mermaid takes a line with "direction" and a space anywhere in it as a statement.
    return re.sub(r"(?i)(?<=direction) ", "#32;", escaped) or "#32;"
