"""The SQL that carries tasks' progress from a run's owner to the processes that listen to it."""

from typing import NamedTuple, TypeAlias

from clickpen.store.database import Connection, Pipelined, StatementResult
from clickpen.store.transient import LISTENER_LIFE

Position: TypeAlias = tuple[int, int]  # a batch's step and number

MAX_RUNS = 100  # in one query


class ProgressBatch(NamedTuple):
    step: int  # the last step that was committed before these updates
    number: int  # counts the batches of the run's owner
    body: str


def set_listening(db: Connection, worker: str, runs: list[str], listening: bool) -> None:
    update = "DO UPDATE SET time = excluded.time, listening = excluded.listening"
    for start in range(0, len(runs), MAX_RUNS):
        page = runs[start : start + MAX_RUNS]
        rows = ",".join([f"(?, ?, {db.clock}, {int(listening)})"] * len(page))
        sql = f"INSERT INTO clickpen_listeners VALUES {rows} ON CONFLICT (run, worker) {update}"
        db.queue(sql, *(value for run in page for value in (run, worker)))


def listeners_since(db: Connection, time: float) -> StatementResult:
    """Ask for the rows that have changed since then, so that a quiet listener costs nothing.

    The result is read after the transaction, and so takes no round trip of its own.
    """
    live = f"time > ? AND time > (SELECT {db.clock} - {LISTENER_LIFE})"
    sql = f"SELECT run, worker, time, listening FROM clickpen_listeners WHERE {live}"
    return db.queue(sql, time)


def append(db: Connection, run: str, batch: ProgressBatch) -> Pipelined[None]:
    sql = f"INSERT INTO clickpen_progress VALUES (?, ?, ?, {db.clock}, ?) ON CONFLICT DO NOTHING"
    db.queue(sql, run, *batch)
    yield


def batches_after(db: Connection, read: dict[str, Position]) -> dict[str, list[ProgressBatch]]:
    found: dict[str, list[ProgressBatch]] = {}
    select, runs = "SELECT run, step, number, body FROM clickpen_progress", list(read)
    for start in range(0, len(runs), MAX_RUNS):
        page = runs[start : start + MAX_RUNS]
        sql = " UNION ALL ".join(
            [f"{select} WHERE run = ? AND (step, number) > (?, ?)"] * len(page)
        )
        for run, *batch in sorted(db.rows(sql, *(v for id in page for v in (id, *read[id])))):
            found.setdefault(run, []).append(ProgressBatch(*batch))
    return found
