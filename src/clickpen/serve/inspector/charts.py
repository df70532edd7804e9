"""What there is to draw of each flow: what its machine declares, or else what a run has done."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from clickpen.core.blueprint import MachineInfo, blueprint, field_of
from clickpen.core.diagram import edge_events
from clickpen.core.events import state_name
from clickpen.core.machine import AnyMachine
from clickpen.core.storable import descendants
from clickpen.store.codec import Codec, codec_of
from clickpen.store.records import stored_state, tag_of
from clickpen.store.tags import class_name, short_tag


class Part(NamedTuple):
    """A machine in a field, the state that runs it, and a module's edges in and out."""

    path: str
    flow: str
    state: str | None
    sources: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()


@dataclass(slots=True)
class Chart:
    label: str
    states: dict[str, None] = field(default_factory=dict)
    initial: dict[str, None] = field(default_factory=dict)
    edges: dict[tuple[str, str], str] = field(default_factory=dict)  # each with its label
    parts: list[Part] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)  # of states, by how they are stored

    def node(self, state: Any) -> str:
        """The node that stands for a stored state."""
        name = stored_state(state)
        tag = tag_of(state) if isinstance(state, dict) else type(state).__name__
        return self.aliases.get(name) or self.aliases.get(class_name(tag)) or kind(state)


def kind(state: Any) -> str:
    """A state's name; or if it is an object with fields, and so one of many, that of its class."""
    if isinstance(state, dict) and isinstance(next(iter(state.values())), dict):
        return class_name(tag_of(state))
    return stored_state(state)


def declared(machine: AnyMachine) -> dict[str, Chart]:
    """By the names that snapshots have for flows and modules."""
    members = blueprint(machine).members
    return {name: _chart(member, codec_of(machine)) for name, member in members.items()}


def _chart(member: MachineInfo, codec: Codec) -> Chart:
    graph, events, chart = member.graph, edge_events(member.machine), Chart(member.label)
    for node, targets in graph.edges.items():
        name = state_name(node)
        chart.states[name] = None
        chart.aliases |= dict.fromkeys(_stored_as(node, codec), name)
        for target in (each for to in targets for each in graph.nodes(to)):
            chart.edges[name, state_name(target)] = ", ".join(events.get((node, target), ()))
    starts = (node for start in graph.initial for node in graph.nodes(start))
    chart.initial = dict.fromkeys(map(state_name, starts if member.is_flow else ()))
    for path, part in member.parts:
        states: list[str | None] = [
            name for name, each in graph.functions.items() if field_of(path) in each.runs
        ]
        sources = (str(source) for source, module, _ in graph.module_edges() if part.is_a(module))
        backs = (target for _, module, target in part.graph.module_edges() if member.is_a(module))
        edges = tuple(dict.fromkeys(sources)), tuple(dict.fromkeys(backs))
        chart.parts += [Part(path, part.name, state, *edges) for state in states or [None]]
    return chart


def _stored_as(node: Any, codec: Codec) -> Iterator[str]:
    if not isinstance(node, type):
        yield stored_state(json.loads(codec.dumps(node)))
        return
    yield class_name(short_tag(node))
    if node is not object:
        yield from (class_name(short_tag(each)) for each in descendants(node))
