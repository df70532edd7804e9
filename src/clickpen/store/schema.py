"""The tables, and the version of their format. docs/store-format.md explains the columns."""

from clickpen.store.connection import Connection
from clickpen.store.errors import StoreError

VERSION = 1

_TABLES = """
CREATE TABLE clickpen_format (version BIGINT NOT NULL);
CREATE TABLE clickpen_runs (
    id TEXT PRIMARY KEY,
    machine TEXT NOT NULL,
    name TEXT,
    started DOUBLE PRECISION NOT NULL,
    changed DOUBLE PRECISION NOT NULL,
    step BIGINT NOT NULL DEFAULT 0,
    versions TEXT NOT NULL DEFAULT '{}',
    status TEXT NOT NULL DEFAULT 'running',
    state TEXT NOT NULL DEFAULT '',
    error TEXT,
    approvals TEXT NOT NULL DEFAULT '[]',
    aside BIGINT NOT NULL DEFAULT 0,
    posted BIGINT NOT NULL DEFAULT 0,
    taken BIGINT NOT NULL DEFAULT 0,
    owner TEXT,
    keeper TEXT,
    due DOUBLE PRECISION
);
CREATE INDEX clickpen_runs_due ON clickpen_runs (due) WHERE due IS NOT NULL;
CREATE INDEX clickpen_runs_owner ON clickpen_runs (owner) WHERE owner IS NOT NULL;
CREATE TABLE clickpen_steps (
    run TEXT NOT NULL,
    number BIGINT NOT NULL,
    time DOUBLE PRECISION NOT NULL,
    whole BIGINT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (run, number)
);
CREATE TABLE clickpen_messages (
    run TEXT NOT NULL,
    number BIGINT NOT NULL,
    time DOUBLE PRECISION NOT NULL,
    target TEXT NOT NULL,
    kind TEXT NOT NULL,
    id TEXT,
    sender TEXT,
    body TEXT,
    reply TEXT,
    PRIMARY KEY (run, number)
);
CREATE INDEX clickpen_messages_id ON clickpen_messages (id) WHERE id IS NOT NULL;
CREATE TABLE clickpen_names (name TEXT PRIMARY KEY, run TEXT NOT NULL, target TEXT NOT NULL);
CREATE INDEX clickpen_names_run ON clickpen_names (run);
CREATE TABLE clickpen_watches (
    run TEXT NOT NULL,
    work TEXT NOT NULL,
    name TEXT NOT NULL,
    PRIMARY KEY (run, work)
);
CREATE INDEX clickpen_watches_name ON clickpen_watches (name);
CREATE TABLE clickpen_values (
    run TEXT NOT NULL,
    digest TEXT NOT NULL,
    time DOUBLE PRECISION NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (run, digest)
);
CREATE TABLE clickpen_workers (id TEXT PRIMARY KEY, lease DOUBLE PRECISION NOT NULL)
"""


def exists(db: Connection) -> bool:
    """Return True if the database has a store. Raise if this code cannot use its format."""
    if found := db.has_table("clickpen_format"):
        check(db)
    return found


def check(db: Connection) -> None:
    if (rows := db.rows("SELECT version FROM clickpen_format")) == [(VERSION,)]:
        return
    if len(rows) != 1 or not isinstance(rows[0][0], int) or rows[0][0] < VERSION:
        raise StoreError(f"the store {db.label} is damaged: it does not say which format it has")
    raise StoreError(
        f"the store {db.label} has format {rows[0][0]}, and this clickpen reads up to "
        f"{VERSION}: upgrade clickpen. Nothing was changed"
    )


def create(db: Connection) -> None:
    db.lock_schema()
    if not exists(db):
        for statement in _TABLES.split(";"):
            db.run(statement)
        db.run("INSERT INTO clickpen_format VALUES (?)", VERSION)
