"""Which declared states and edges have been seen. Machines of one class count together."""

from __future__ import annotations

from collections.abc import Hashable

from clickpen.core.blueprint import Member, blueprint
from clickpen.core.events import state_name
from clickpen.core.machine import AnyMachine
from clickpen.core.states import covers, split
from clickpen.core.updates import Transition


class Coverage:
    def __init__(self) -> None:
        self.seen: set[tuple[str, Hashable, Hashable]] = set()  # machine, source and target

    def add(self, transition: Transition) -> None:
        self.seen.add((transition.machine, transition.source, transition.target))

    def edges(self, machine: AnyMachine) -> dict[str, bool]:
        """Each edge of a machine and its flows, as `Class: a -> b`, and whether it was taken."""
        taken: dict[str, bool] = {}
        for member in blueprint(machine).members.values():
            for source, targets in member.graph.edges.items():
                for target in targets:
                    name = f"{member.label}: {state_name(source)} -> {state_name(target)}"
                    taken[name] = self._has(member, source, target)
        return taken

    def _has(self, member: Member, source: Hashable, target: Hashable) -> bool:
        target = split(target)[1] if member.graph.functions else target
        return any(
            label == member.label and covers(source, before) and covers(target, after)
            for label, before, after in self.seen
        )
