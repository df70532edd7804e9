"""The SQL that counts how often a run's worker has died, and parks a run that keeps killing them.

Nothing says which of a dead worker's runs has killed it, so each is counted. Workers then resume
the runs with high counts a few at a time (`runtime/crash_recovery.py`), until one stands alone.
"""

import json

from clickpen.store.database import Connection, StatementResult

LIMITED = 2  # From this count, a run waits for its turn to resume.
ALONE = 3  # From this count, it resumes alone.
PARKED = 5  # From this count, it is parked if it had indeed been alone.
MAX_CRASHES = 8  # At this count, it is parked in any case.

# A run that is parked for this cause has an `error` that starts so.
CRASH_LOOP = "crash loop: "
IS_PARKED = f"(status = 'parked' AND substr(error, 2, {len(CRASH_LOOP)}) = '{CRASH_LOOP}')"


def count_death(db: Connection, worker: str) -> list[tuple[str, str]]:
    """Count a crash for each run that a dead worker had resumed. Return those parked, and why."""
    # With this lock, a second worker that has noticed the death finds no run to count.
    db.queue(f"SELECT 1 FROM clickpen_runs WHERE owner = ?{db.for_update}", worker)
    db.queue(
        "INSERT INTO clickpen_crashes AS c SELECT id, started, 1, 0 FROM clickpen_runs "
        "WHERE owner = ? ON CONFLICT (run) DO UPDATE SET started = excluded.started, crashes = "
        "CASE WHEN c.started = excluded.started THEN c.crashes + 1 - c.waiting ELSE 1 END",
        worker,
    )
    count = "SELECT crashes FROM clickpen_crashes WHERE run = id AND waiting = 0"
    runs = db.rows(f"SELECT id, state, ({count}) FROM clickpen_runs WHERE owner = ?", worker)
    suspects = [run for run in runs if (run[2] or 0) >= ALONE]
    parked = []
    for run, state, crashes in suspects:
        if crashes >= (PARKED if len(suspects) == 1 else MAX_CRASHES):
            why = (
                f"{CRASH_LOOP}its worker died or hung {crashes} times in a row while it was at "
                f"work, the last time in the state {state}. Mend the cause, and retry the run"
            )
            change = "status = 'parked', error = ?, owner = NULL, due = NULL"
            db.queue(f"UPDATE clickpen_runs SET {change} WHERE id = ?", json.dumps(why), run)
            parked.append((run, why))
    if parked:  # The others need not wait for their turns any longer.
        others = "SELECT id FROM clickpen_runs WHERE owner = ?"
        db.queue(f"DELETE FROM clickpen_crashes WHERE run IN ({others})", worker)
    return parked


def queue_count(db: Connection, run: str) -> StatementResult:
    """Select a run's count, if it has one. Release 0.1 leaves the row of a run that it deletes."""
    same_run = "started = (SELECT started FROM clickpen_runs WHERE id = ?)"
    return db.queue(f"SELECT crashes FROM clickpen_crashes WHERE run = ? AND {same_run}", run, run)


def set_waiting(db: Connection, run: str, waiting: bool) -> None:
    db.queue("UPDATE clickpen_crashes SET waiting = ? WHERE run = ?", int(waiting), run)


def clear(db: Connection, run: str) -> None:
    db.queue("DELETE FROM clickpen_crashes WHERE run = ?", run)


def unpark(db: Connection, run: str) -> None:
    """Give a parked run one more attempt."""
    change = "status = 'running', error = NULL, due = 0"
    if db.run(f"UPDATE clickpen_runs SET {change} WHERE id = ? AND {IS_PARKED}", run):
        db.queue("UPDATE clickpen_crashes SET crashes = ? WHERE run = ?", PARKED - 1, run)
