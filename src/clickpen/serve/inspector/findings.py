"""The explorer's findings as stored runs, so that the page opens them as it does any other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from clickpen.core.effects import Publish
from clickpen.core.errors import Unstorable
from clickpen.core.events import state_name
from clickpen.core.run_tree import RunTree
from clickpen.core.updates import Transition
from clickpen.store import Store, commits
from clickpen.store.codec import compact_json
from clickpen.store.history import state_column
from clickpen.store.row_reader import Row
from clickpen.store.row_writer import RowWriter
from clickpen.testing import Finding, Scenario
from clickpen.testing.explorer.explore import Explorer
from clickpen.testing.explorer.moves import apply_choice
from clickpen.testing.simulation import Simulation


async def store_finding(store: Store, scenario: Scenario, findings: Sequence[Finding]) -> None:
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
        state = state_column(state_name(world.root.state))
        summary = commits.Summary("{}", "failed", state, compact_json(error), "[]", 0)
        commit = commits.Commit(id, "", 0, 0, 0, explorer.origin.now, summary, rows)
        await store._db_thread.write(id, commits.create, commit, machine, None)


def _replayed(explorer: Explorer, finding: Finding) -> Iterator[tuple[Row, Simulation]]:
    """Every row is whole, so that a step which changes nothing has one too."""
    world, moves = explorer.origin, explorer.follow(finding.steps)[1]
    for number, (move, happening) in enumerate(zip(moves, finding.trace, strict=False), 1):
        world, run_effects = apply_choice(world, move)
        tree = RunTree(explorer.scenario.machine, world.root)
        tree.runs = world.runs
        updates = [
            (run.id, effect.update if isinstance(effect, Publish) else effect)
            for run, effect in run_effects
            if isinstance(effect, Transition | Publish)
        ]
        row = RowWriter(tree).row(move.envelope, world.now, updates, note=happening.event)
        assert row
        yield row._replace(number=number), world
