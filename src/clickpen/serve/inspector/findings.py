"""Stores the explorer's findings as runs, so that the inspector opens them like any other run."""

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
from clickpen.testing.explorer.choices import apply_choice
from clickpen.testing.explorer.explore import Explorer
from clickpen.testing.simulation import Simulation


async def store_findings(store: Store, scenario: Scenario, findings: Sequence[Finding]) -> None:
    """Store each finding as a failed run, so that no worker resumes it."""
    explorer, machine = Explorer(scenario), type(scenario.machine).__name__
    for number, finding in enumerate(findings, 1):
        rows, simulation, error = [], explorer.origin, finding.message
        try:
            for row, simulation in _replay(explorer, finding):  # noqa: B007
                rows.append(row)
        except Unstorable as reason:
            error += f"\nThe trace is cut short here: {reason}"
        id = f"{number:0{len(str(len(findings)))}}-{finding.kind}"
        state = state_column(state_name(simulation.root.state))
        summary = commits.Summary("{}", "failed", state, compact_json(error), "[]", 0)
        commit = commits.Commit(id, "", 0, 0, 0, explorer.origin.now, summary, rows)
        await store._db_thread.write(id, commits.create, commit, machine, None)


def _replay(explorer: Explorer, finding: Finding) -> Iterator[tuple[Row, Simulation]]:
    """Every row is a checkpoint, so that a step that changes nothing gets a row too."""
    simulation, moves = explorer.origin, explorer.follow(finding.steps)[1]
    for number, (move, happening) in enumerate(zip(moves, finding.trace, strict=False), 1):
        simulation, effects = apply_choice(simulation, move)
        tree = RunTree(explorer.scenario.machine, simulation.root)
        tree.runs = simulation.runs
        updates = [
            (run.id, effect.update if isinstance(effect, Publish) else effect)
            for run, effect in effects
            if isinstance(effect, Transition | Publish)
        ]
        row = RowWriter(tree).row(move.envelope, simulation.now, updates, note=happening.event)
        assert row
        yield row._replace(number=number), simulation
