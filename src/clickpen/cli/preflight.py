"""The `preflight` command: opens each run in flight with new code, and writes nothing."""

import sys

from clickpen.cli.loading import load_machines
from clickpen.cli.options import Location
from clickpen.cli.output import CommandResult, one_line
from clickpen.cli.stores import with_store
from clickpen.runtime.catalog import MachineCatalog
from clickpen.runtime.commit_builder import CommitBuilder, decode_message
from clickpen.runtime.schedules import RECORD_MACHINE
from clickpen.store import RunInfo, Store, Unreadable
from clickpen.store.listing import RunQuery
from clickpen.store.load import load_tree, reason_of


def preflight(targets: list[str], location: Location, ignored: list[str]) -> CommandResult:
    catalog = MachineCatalog(load_machines(targets, {}) | RECORD_MACHINE)

    async def check(store: Store) -> tuple[int, list[dict[str, str]]]:
        runs = await store._list(RunQuery(unended=True), sys.maxsize, 0)
        runs = [run for run in runs if run.machine not in ignored]
        found = [(run, await _problem(store, catalog, run)) for run in runs]
        return len(runs), [
            {"id": run.id, "machine": run.machine, "reason": why} for run, why in found if why
        ]

    count, problems = with_store(location, check)
    total = f"{count:,} run{'' if count == 1 else 's'} in flight"
    if not problems:
        return CommandResult([], f"{total}, and this code opens each")
    lines = (one_line("{id} ({machine}): {reason}".format(**problem)) for problem in problems)
    error = f"{total}, and this code cannot open {len(problems):,}"
    return CommandResult(problems, "\n".join(lines), "failed", error)


async def _problem(store: Store, catalog: MachineCatalog, run: RunInfo) -> str | None:
    """Do all that a worker does before its first step, and return why that fails."""
    try:
        try:
            reader = await store._reader_at(run.id, None)
        except LookupError:  # It was deleted since it was listed.
            return None
        if not (catalog.find(run.id, run.machine) or catalog.successor(run.machine, reader)):
            return (
                f"no machine here is called {run.machine}: write FILE.py:NAME={run.machine} if one "
                f"is its machine, or --ignore {run.machine} if other workers serve it"
            )
        tree = load_tree(catalog.choose(run.id, run.machine, None, reader), run.id, reader)
        CommitBuilder(tree, "", 0, reader)
        for number, message in await store._unread(run.id):
            decode_message(tree, number, message)
    except (Unreadable, TypeError) as error:
        return reason_of(error, run.id)
    return None
