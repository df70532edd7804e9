"""The commands for a fleet: `workers`, and the `retry` that leaves its runs to workers."""

import asyncio
import sys
import time
from typing import Any, NamedTuple

from clickpen.cli.options import Location
from clickpen.cli.output import CommandResult, WrongUsage, notice, one_line
from clickpen.cli.run import RunSpec
from clickpen.cli.stores import (
    format_table,
    format_time,
    make_runtime,
    parse_age,
    store_errors,
    with_store,
)
from clickpen.core.errors import Failure
from clickpen.llm.text import escape_controls
from clickpen.runtime.runtime import Runtime
from clickpen.store import RunInfo, Store, StoreError, history, reports
from clickpen.store.listing import RunQuery

RETRIES_AT_ONCE = 20


def list_workers(location: Location, id: str | None) -> CommandResult:
    if not isinstance(location, str):
        raise WrongUsage("Temporal lists its own workers: use `temporal task-queue describe`")
    workers = with_store(location, lambda store: store._db_thread.read(reports.list_workers))
    if id is not None:
        if not (found := [worker for worker in workers if worker.id == id]):
            raise Failure(f"there is no worker {id!r}")
        runs = sorted(run for ids in found[0].runs.values() for run in ids)
        return CommandResult(runs, "\n".join(map(escape_controls, runs)) or None)
    if not workers:
        notice("there are no workers")
        return CommandResult([])
    listed = list(map(_worker_fields, workers))
    rows = [["ID", "STATUS", "HOST", "PID", "STARTED", "RUNS", "MAX", "TASKS", "MACHINES"]]
    for worker in listed:
        machines = ", ".join(f"{name}: {count}" for name, count in worker["machines"].items())
        started = worker["started"] and format_time(worker["started"])
        cells = (worker | {"started": started, "machines": machines}).values()
        rows.append(["-" if cell is None else one_line(str(cell)) for cell in cells])
    return CommandResult(listed, format_table(rows))


def _worker_fields(worker: reports.WorkerInfo) -> dict[str, Any]:
    report, held = worker.report, {name: len(ids) for name, ids in worker.runs.items()}
    return {
        "id": worker.id,
        "status": "alive" if worker.alive else "silent",
        "host": report and report.host,
        "pid": report and report.pid,
        "started": report and report.started,
        "runs": sum(held.values()),
        "max_runs": report and report.max_runs,
        "tasks": report and report.tasks,
        "machines": dict.fromkeys(report.machines if report else (), 0) | held,
    }


class RetryFilter(NamedTuple):
    """An option that was not given is None."""

    status: str | None
    state: str | None
    error: str | None
    since: str | None


def retry_one(location: Location, spec: RunSpec, id: str, skip: bool) -> CommandResult:
    spec.check_name(id, with_store(location, lambda store: store.run(id)).machine)
    if problems := _retry(location, spec, [id], skip):
        raise Failure(problems[id])
    return CommandResult(text=f"retried {id}: a worker carries it on")


def retry_all(
    location: Location, spec: RunSpec, wanted: RetryFilter, skip: bool, dry_run: bool
) -> CommandResult:
    earliest = 0 if wanted.since is None else time.time() - parse_age(wanted.since, "--since")
    machine, state = map(history.state_column, (spec.stored_name, wanted.state or ""))

    def matches(run: RunInfo) -> bool:
        error = (run.error or "").lower()
        return run.changed >= earliest and (wanted.error or "").lower() in error

    async def find(store: Store) -> list[str]:
        runs: list[RunInfo] = []
        for status in [wanted.status] if wanted.status else ["failed", "parked"]:
            query = RunQuery(machine=machine, state=state, status=status)
            runs += filter(matches, await store._list(query, sys.maxsize, 0))
        return [run.id for run in sorted(runs, key=lambda run: run.started)]

    ids = with_store(location, find)
    problems = _retry(location, spec, ids, skip) if ids and not dry_run else {}
    retried = [id for id in ids if id not in problems]
    count = f"{len(retried):,} run{'' if len(retried) == 1 else 's'}"
    for id, why in problems.items():
        notice(f"{id}: {why}")
    notice(f"would retry {count}" if dry_run else f"retried {count}, for workers to carry on")
    output = {"retried": retried, "refused": problems, "dry_run": dry_run}
    text = "\n".join(map(escape_controls, retried)) or None
    if problems:
        return CommandResult(output, text, "failed", f"{len(problems):,} could not be retried")
    return CommandResult(output, text)


def _retry(location: Location, spec: RunSpec, ids: list[str], skip: bool) -> dict[str, str]:
    """Reopen these runs, and start none of their work. Return why each refused one was refused."""
    problems, queue = {}, iter(ids)
    options: dict[str, Any] = {"max_runs": 0, "provide": spec.provide}
    if not isinstance(location, str):
        options = {"work": False}

    async def work(runtime: Runtime) -> None:
        for id in queue:
            try:
                await runtime.retry(id, spec.machine, skip=skip)
            except StoreError:
                raise
            except (Failure, LookupError, ValueError) as error:
                problems[id] = one_line(str(error))

    async def main() -> None:
        async with make_runtime(location, **options) as runtime:
            runtime._durable.catalog.set_name(spec.machine, spec.stored_name)
            await asyncio.gather(*(work(runtime) for _ in range(RETRIES_AT_ONCE)))

    with store_errors():
        asyncio.run(main())
    return problems
