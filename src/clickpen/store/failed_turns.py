"""Why a conversation's last turn failed. Such a run is `idle`, so its status does not tell.

The cause is a key of the run's document, which every worker loads with the run. For listings, each
commit that leaves the run idle copies it to a table. A row there holds for one step of the run, so
nothing has to clear it, not even a worker of 0.1, which does not know the table.
"""

import json
from collections.abc import Iterable

from clickpen.core.errors import Stopped, format_error
from clickpen.core.events import Done, Failed
from clickpen.core.run_tree import RunEffect
from clickpen.core.snapshot import Snapshot
from clickpen.core.updates import Transition
from clickpen.store.database import Connection

KEY = "failed_turn"  # in a run's document, and on Temporal in its metadata and memo
TURN = "turn"  # the key under which a Conversation delegates each turn
MAX_CAUSE = 500  # characters

TABLE = "clickpen_failed_turns"
CREATE_TABLE = (
    f"CREATE TABLE IF NOT EXISTS {TABLE} (run TEXT PRIMARY KEY, "
    "started DOUBLE PRECISION NOT NULL, step BIGINT NOT NULL, cause TEXT NOT NULL)"
)
HAS_FAILED_TURN = f"(id, started, step) IN (SELECT run, started, step FROM {TABLE})"


def cause_after(cause: str | None, root: Snapshot, run_effects: Iterable[RunEffect]) -> str | None:
    """Return the cause after a step, given the one before. A cancelled turn has not failed."""
    for run, effect in run_effects:
        if type(effect) is Transition and run.id == root.id:
            match effect._event:
                case Done(key=key) | Failed(Stopped(), key) if key == TURN:
                    cause = None
                case Failed(error, key) if key == TURN:
                    cause = format_error(error)[:MAX_CAUSE]
    if cause and any(work.key == TURN for frame in root.frames for work in frame.work.values()):
        return None  # The next turn has begun.
    return cause


def save(db: Connection, run: str, cause: str) -> None:
    """Note the cause for the step that the run is now at."""
    db.queue(
        f"INSERT INTO {TABLE} SELECT id, started, step, ? FROM clickpen_runs WHERE id = ? "
        "ON CONFLICT (run) DO UPDATE "
        "SET started = excluded.started, step = excluded.step, cause = excluded.cause",
        json.dumps(cause),
        run,
    )


def causes(db: Connection, ids: list[str]) -> dict[str, str]:
    """Return the cause for each of these runs whose last turn failed."""
    if not ids:
        return {}
    rows = db.rows(
        f"SELECT run, cause FROM {TABLE} AS t JOIN clickpen_runs AS r ON r.id = t.run "
        f"WHERE r.started = t.started AND r.step = t.step AND run IN ({','.join('?' * len(ids))})",
        *ids,
    )
    return {run: json.loads(cause) for run, cause in rows}
