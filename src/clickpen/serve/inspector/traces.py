"""The explorer's findings as stored runs, so that the page opens them as it does any other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from clickpen.core.effects import Publish
from clickpen.core.errors import Unstorable
from clickpen.core.events import state_name
from clickpen.core.family import Family
from clickpen.core.updates import Transition
from clickpen.store import Store, ledger
from clickpen.store.codec import compact
from clickpen.store.history import printable
from clickpen.store.reel import Row
from clickpen.store.scribe import Scribe
from clickpen.testing import Finding, Scenario
from clickpen.testing.explorer import Explorer
from clickpen.testing.moves import make
from clickpen.testing.world import World


async def record(store: Store, scenario: Scenario, findings: Sequence[Finding]) -> None:
    """Each has failed, with its message as the error, so that no worker would carry it on."""
    explorer, machine = Explorer(scenario), type(scenario.machine).__name__
    for number, finding in enumerate(findings, 1):
        rows, world, error = [], explorer.origin, finding.message
        try:
            for row, world in _replayed(explorer, finding):  # noqa: B007
                rows.append(row)
        except Unstorable as why:
            error += f"\nThe trace is cut short here: {why}"
        id = f"{number:0{len(str(len(findings)))}}-{finding.kind}"
        state = printable(state_name(world.root.state))
        summary = ledger.Summary("{}", "failed", state, compact(error), "[]", 0)
        commit = ledger.Commit(id, "", 0, 0, 0, explorer.origin.now, summary, rows)
        await store._clerk.write(id, ledger.create, commit, machine, None)


def _replayed(explorer: Explorer, finding: Finding) -> Iterator[tuple[Row, World]]:
    """Every row is whole, so that a step which changes nothing has one too."""
    world, moves = explorer.origin, explorer.follow(finding.steps)[1]
    for number, (move, happening) in enumerate(zip(moves, finding.trace, strict=False), 1):
        world, deeds = make(world, move)
        family = Family(explorer.scenario.machine, world.root)
        family.runs = world.runs
        updates = [
            (run.id, effect.update if isinstance(effect, Publish) else effect)
            for run, effect in deeds
            if isinstance(effect, Transition | Publish)
        ]
        row = Scribe(family).row(move.letter, world.now, updates, note=happening.event)
        assert row
        yield row._replace(number=number), world
