"""Coverage of declared states and edges, for one driver and for a whole test session.

`Coverage` counts the machines of one class together. `SessionCoverage` credits a state to the class
that defines it, whichever subclass ran it. It records only names, so that the counts of several
processes can be merged.
"""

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
        """Map each edge of a machine and its flows, as `Class: a -> b`, to True if it was taken."""
        taken: dict[str, bool] = {}
        for info in blueprint(machine).members.values():
            for source, targets in info.graph.edges.items():
                for target in targets:
                    name = f"{info.label}: {state_name(source)} -> {state_name(target)}"
                    taken[name] = self._was_taken(info, source, target)
        return taken

    def _was_taken(self, info: Member, source: Hashable, target: Hashable) -> bool:
        target = split(target)[1] if info.graph.functions else target
        return any(
            label == info.label and covers(source, before) and covers(target, after)
            for label, before, after in self.seen
        )
