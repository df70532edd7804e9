"""Stores the explorer's findings as runs, so that the inspector opens them like any other run."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from inspect import ismethod
from typing import Any

from clickpen.core.effects import Publish
from clickpen.core.errors import Unstorable
from clickpen.core.events import state_name
from clickpen.core.run_tree import RunTree
from clickpen.core.updates import Transition
from clickpen.store import Store, commits
from clickpen.store.codec import compact_json
from clickpen.store.history import state_column
from clickpen.store.problems import Problem, problems_in
from clickpen.store.row_reader import Row
from clickpen.store.row_writer import RowWriter
from clickpen.testing import Finding, Scenario
from clickpen.testing.driver import Situation
from clickpen.testing.explorer.checks import WatchedSituation
from clickpen.testing.explorer.choices import apply_choice
from clickpen.testing.explorer.explore import Explorer
from clickpen.testing.explorer.user_code import name_in_words
from clickpen.testing.explorer.wording import show
from clickpen.testing.simulation import Simulation

MAX_SHOWN = 300  # characters of a value that an invariant has read


async def store_findings(store: Store, scenario: Scenario, findings: Sequence[Finding]) -> None:
    """Store each finding as a failed run, so that no worker resumes it."""
    explorer, machine = Explorer(scenario), type(scenario.machine).__name__
    for number, finding in enumerate(findings, 1):
        rows, simulation = [], explorer.origin
        message = finding.message.replace(f" at step {len(finding.trace) - 1}:", ":", 1)
        message += _values_read(explorer, finding)  # The page counts its steps from 1.
        error = f"At step {len(finding.trace)}, {message}"
        try:
            for row, simulation in _replay(explorer, finding, message):  # noqa: B007
                rows.append(row)
        except Unstorable as reason:
            error += f"\nThe trace is cut short here: {reason}"
        id = f"{number:0{len(str(len(findings)))}}-{finding.kind}"
        state = state_column(state_name(simulation.root.state))
        summary = commits.Summary("{}", "failed", state, compact_json(error), "[]", 0)
        commit = commits.Commit(id, "", 0, 0, 0, explorer.origin.now, summary, rows)
        await store._db_thread.write(id, commits.create, commit, machine, None)


def _replay(explorer: Explorer, finding: Finding, message: str) -> Iterator[tuple[Row, Simulation]]:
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
        problems = problems_in(move.envelope, effects)
        if number == len(finding.trace):
            problems.append(Problem(tree.id, "finding", message))
        writer, now = RowWriter(tree), simulation.now
        row = writer.row(move.envelope, now, updates, note=happening.event, problems=problems)
        assert row
        yield row._replace(number=number), simulation


class _ReadRecorder:
    """Stands in for a situation, and notes each value that an invariant reads of it."""

    def __init__(self, situation: Situation) -> None:
        self._situation = situation
        self._values: dict[str, str] = {}

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._situation, name)
        if not ismethod(value):
            return self._note(name, value)
        return lambda *args: self._note(f"{name}({', '.join(map(show, args))})", value(*args))

    def _note(self, what: str, value: Any) -> Any:
        self._values[what] = show(value, MAX_SHOWN)
        return value


def _values_read(explorer: Explorer, finding: Finding) -> str:
    """Return the values on which an invariant broke. Any other finding's message has its own."""
    for invariant in explorer.scenario.invariants:
        if finding.message.startswith(f"the invariant {name_in_words(invariant)} is broken"):
            simulation = explorer.follow(finding.steps)[0]
            recorder: Any = _ReadRecorder(WatchedSituation(simulation, explorer.checker))
            with suppress(Exception):  # An invariant may break by an assertion.
                invariant(recorder)
            values = (f"{what} = {value}" for what, value in recorder._values.items())
            return f". It read: {'; '.join(values)}" if recorder._values else ""
    return ""
