"""What each worker reports about itself, for balancing and for the list of workers."""

import json
from dataclasses import dataclass, fields
from typing import NamedTuple

from clickpen.store.database import Connection


@dataclass(frozen=True)
class WorkerReport:
    host: str
    pid: int
    started: float
    max_runs: int | None
    runs: int
    tasks: int
    machines: dict[str, str]  # the digest of each served machine's code, by its name
    held: dict[str, int]  # the runs of each served machine


def exchange(
    db: Connection, worker: str, report: WorkerReport, max_age: float
) -> dict[str, WorkerReport]:
    """Write this worker's report, and return the recent reports of the others."""
    insert = f"INSERT INTO clickpen_reports VALUES (?, {db.clock}, ?) ON CONFLICT (worker)"
    body = json.dumps(vars(report))
    db.queue(f"{insert} DO UPDATE SET time = excluded.time, body = excluded.body", worker, body)
    recent = f"SELECT worker, body FROM clickpen_reports WHERE time > {db.clock} - {max_age}"
    return {id: _parse(body) for id, body in db.rows(recent) if id != worker}


def withdraw(db: Connection, worker: str) -> None:
    db.queue("DELETE FROM clickpen_reports WHERE worker = ?", worker)


def _parse(body: str) -> WorkerReport:
    values = json.loads(body)  # A newer worker may report more.
    return WorkerReport(*(values[field.name] for field in fields(WorkerReport)))


class WorkerInfo(NamedTuple):
    id: str
    alive: bool  # Its lease has not ended.
    report: WorkerReport | None  # None if it serves no machine, or its code is older
    runs: dict[str, list[str]]  # the ids of the runs that it owns, by machine


def list_workers(db: Connection) -> list[WorkerInfo]:
    """Return the workers that have a lease or own a run, in the order of their ids."""
    alive = dict(db.rows(f"SELECT id, lease > {db.clock} FROM clickpen_workers"))
    owned: dict[str, dict[str, list[str]]] = {id: {} for id in alive}
    sql = "SELECT owner, machine, id FROM clickpen_runs WHERE owner IS NOT NULL"
    for owner, machine, id in sorted(db.rows(sql)):
        owned.setdefault(owner, {}).setdefault(machine, []).append(id)
    has_reports = db.has_table("clickpen_reports")
    rows = db.rows("SELECT worker, body FROM clickpen_reports") if has_reports else []
    reports = {id: _parse(body) for id, body in rows}
    return [WorkerInfo(id, bool(alive.get(id)), reports.get(id), owned[id]) for id in sorted(owned)]
