"""What went wrong in a run's last turn, if its status does not tell.

A conversation whose turn has failed is `idle`. An agent that has answered after a failed tool call
is `idle` or `done`. The error is a key of the run's document, which a worker loads with the run.
For listings, each commit that leaves the run in such a status copies it to a table. A row there
holds for one step of the run, so nothing has to clear it, not even a worker of 0.1.
"""

import json
import logging
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from clickpen.core.effects import Publish
from clickpen.core.errors import Stopped, format_error
from clickpen.core.events import Done, Failed
from clickpen.core.record import Verdict
from clickpen.core.run_tree import RunEffect
from clickpen.core.snapshot import Snapshot
from clickpen.core.updates import Emitted, Transition
from clickpen.store.database import PAGE, Connection
from clickpen.store.tags import TOOL_RESULT, is_tagged

KEY = "last_error"  # in a run's document, and on Temporal in its metadata and memo
TURN = "turn"  # the key under which a Conversation delegates each turn
STATUSES = ("idle", "done")  # A run in any other status shows no last error.
MAX_CAUSE = 500  # characters

TABLE = "clickpen_last_errors"
CREATE_TABLE = (
    f"CREATE TABLE IF NOT EXISTS {TABLE} (run TEXT PRIMARY KEY, started DOUBLE PRECISION NOT NULL, "
    "step BIGINT NOT NULL, kind TEXT NOT NULL, cause TEXT NOT NULL)"
)
HAS_KIND = f"(id, started, step) IN (SELECT run, started, step FROM {TABLE} WHERE kind = ?)"

log = logging.getLogger("clickpen.failures")


class LastError(NamedTuple):
    kind: Literal["turn", "call"]
    cause: str
    turn: int | None = None  # the work id of the turn in which a call failed


def after_step(
    error: LastError | None, root: Snapshot, run_effects: Iterable[RunEffect]
) -> LastError | None:
    """Return the last error after a step, given the one before. A cancelled turn has not failed."""
    ended = False
    for run, effect in run_effects:
        if type(effect) is Publish and type(effect.update) is Emitted:
            if cause := _call_failure(root.id, effect.update.value):
                error, ended = LastError("call", cause[:MAX_CAUSE], _turn(root)), False
        elif type(effect) is Transition and run.id == root.id:
            match effect._event:
                case Done(key=key) | Failed(Stopped(), key) if key == TURN:
                    error, ended = error if error and error.kind == "call" else None, True
                case Failed(failure, key) if key == TURN:
                    error = LastError("turn", format_error(failure)[:MAX_CAUSE])
                    _log(root.id, "the turn failed: " + error.cause.partition("\n")[0])
    if error and (turn := _turn(root)) is not None and (ended or turn != error.turn):
        return None  # The next turn has begun.
    return error


def _call_failure(run: str, value: Any) -> str | None:
    """The log gets no tool's text, which may hold a secret."""
    if type(value) is Verdict and value.action == "error":
        return str(value)
    if not is_tagged(value, TOOL_RESULT) or value.status not in ("failed", "unknown"):
        return None
    how = "failed" if value.status == "failed" else "has an unknown outcome"
    _log(run, f"a tool call {how}. `clickpen show` has the details")
    return str(value.text or f"the call {how}")


def _log(run: str, text: str) -> None:
    log.info("%s: %s", run, text, extra={"run": run, "machine": None, "state": None})


def _turn(root: Snapshot) -> int | None:
    works = (item for frame in root.frames for item in frame.work.items())
    return next((id for id, work in works if work.key == TURN), None)


def save(db: Connection, run: str, error: LastError) -> None:
    """Note the error for the step that the run is now at."""
    db.queue(
        f"INSERT INTO {TABLE} SELECT id, started, step, ?, ? FROM clickpen_runs WHERE id = ? "
        "ON CONFLICT (run) DO UPDATE SET started = excluded.started, step = excluded.step, "
        "kind = excluded.kind, cause = excluded.cause",
        error.kind,
        json.dumps(error.cause),
        run,
    )


def has_table(db: Connection) -> bool:
    """A worker adds the table to a store of 0.1, and nothing removes it."""
    if TABLE not in db.known_tables and db.has_table(TABLE):
        db.known_tables |= {TABLE}
    return TABLE in db.known_tables


def fetch(db: Connection, ids: list[str]) -> dict[tuple[str, float, int], LastError]:
    """Return the errors that are noted for these runs, by each one's id, start and step."""
    found = {}
    for first in range(0, len(ids) if ids and has_table(db) else 0, PAGE):
        page = ids[first : first + PAGE]
        sql = f"SELECT run, started, step, kind, cause FROM {TABLE} WHERE run IN "
        for *key, kind, cause in db.rows(f"{sql}({','.join('?' * len(page))})", *page):
            found[tuple(key)] = LastError(kind, json.loads(cause))
    return found
