"""The tables through which live workers talk to each other. No run depends on their rows.

`upgrade` adds them to a store when they are missing. A worker that does not know them ignores them.
"""

from clickpen.store.database import Connection

PROGRESS_LIFE = 30.0  # seconds
LISTENER_LIFE = 90.0  # seconds without a renewal
REPORT_LIFE = 600.0  # seconds

_TIME = "time DOUBLE PRECISION NOT NULL"
_TABLES = {
    "clickpen_reports": f"worker TEXT PRIMARY KEY, {_TIME}, body TEXT NOT NULL",
    "clickpen_listeners": f"run TEXT NOT NULL, worker TEXT NOT NULL, {_TIME}, "
    "listening BIGINT NOT NULL, PRIMARY KEY (run, worker)",
    "clickpen_progress": "run TEXT NOT NULL, step BIGINT NOT NULL, number BIGINT NOT NULL, "
    f"{_TIME}, body TEXT NOT NULL, PRIMARY KEY (run, step, number)",
}
ADDITIONS = {
    name: f"CREATE TABLE IF NOT EXISTS {name} ({columns})" for name, columns in _TABLES.items()
} | {
    f"{name}_time": f"CREATE INDEX IF NOT EXISTS {name}_time ON {name} (time)"
    for name in ("clickpen_listeners", "clickpen_progress")
}


def sweep(db: Connection) -> None:
    """Delete the rows that nobody reads any more."""
    lives = {"reports": REPORT_LIFE, "listeners": LISTENER_LIFE, "progress": PROGRESS_LIFE}
    for name, life in lives.items():
        db.queue(f"DELETE FROM clickpen_{name} WHERE time < (SELECT {db.clock} - {life})")
