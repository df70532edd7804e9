"""Listing, and each query that a worker repeats, do no more work among more runs.

Work is counted, not timed: in SQLite's instructions, and in the rows that PostgreSQL has fetched.
"""

import pytest

from clickpen.store import Store, leases, listing, polling, stats
from clickpen.store.listing import RunQuery
from tests.stores import sql

UNREADABLE = "'\"unreadable: no such class\"'"
OTHERS = {  # machine, versions, status, error, owner, keeper, due
    "ended": "'Mine', '{}', 'done', NULL, NULL, NULL, NULL",
    "asleep": "'Mine', '{}', 'idle', NULL, NULL, 'me', 1e12",
    "due": "'Mine', '{}', 'idle', NULL, NULL, 'me', 0",
    "unserved": "'Theirs', '{}', 'idle', NULL, NULL, 'them', 0",
    "newer": "'Mine', '{2}', 'idle', NULL, NULL, 'them', 0",
    "unreadable": f"'Mine', '{{}}', 'idle', {UNREADABLE}, NULL, 'them', 0",
    "owned": "'Mine', '{}', 'running', NULL, 'them', 'them', 0",
}
WANTED = polling.PollFilter(["Mine"], ["Mine{2}"], 200)
CURSORS = dict.fromkeys(["Mine{}!", "Theirs{}"], (0.0, 5.0, "u"))
JOBS = {
    "poll": lambda db: polling.poll(db, "me", WANTED, 100.0, {}, {}),
    "poll on": lambda db: polling.poll(db, "me", WANTED, 100.0, {}, CURSORS),
    "unserved": lambda db: polling.unserved_runs(db, ["Mine"], 100.0, CURSORS),
    "mark newer": lambda db: polling.mark_newer(db, {"Mine{2}": "it is newer"}, 100.0),
    "expire": lambda db: leases.expire(db, "me", set()),
    "overdue": lambda db: stats.overdue(db, 100.0),
    "count": stats.count_up_to_limit,
} | {
    f"list {terms}": lambda db, terms=terms: listing.runs(db, RunQuery(**terms), 100, 0)
    for terms in [
        {},
        {"id": "rare"},
        {"status": "waiting"},
        {"status": "done"},
        {"status": "unreadable"},
        {"machine": "Rare"},
        {"state": "rare"},
        {"prefix": "rar"},
        {"prefix": "u"},
    ]
}


def add_runs(store, kind, first, last):
    columns = "id, started, changed, machine, versions, status, error, owner, keeper, due"
    sql(
        store,
        f"WITH RECURSIVE n (i) AS (SELECT {first} UNION ALL SELECT i + 1 FROM n WHERE i < {last}) "
        f"INSERT INTO clickpen_runs ({columns}) SELECT 'u' || i, i, 5, {OTHERS[kind]} FROM n",
    )


def work_of(db, job):
    if not db.pipelines:
        ticks = []
        db._driver.set_progress_handler(lambda: ticks.append(1), 20)
        job(db)
        db._driver.set_progress_handler(None, 0)
        return len(ticks)
    runs = "'clickpen_runs'::regclass"
    relations = f"SELECT indexrelid AS id FROM pg_index WHERE indrelid = {runs} UNION SELECT {runs}"
    count = f"SELECT sum(pg_stat_get_xact_tuples_returned(id)) FROM ({relations}) AS r"
    (before,) = db.row(count)
    job(db)
    return int(db.row(count)[0] - before)


async def measure(runs):
    """The less of two tries, since PostgreSQL passes once over the old versions of changed rows."""
    write = runs._db_thread.write
    return {
        name: min([await write("", work_of, job), await write("", work_of, job)])
        for name, job in JOBS.items()
    }


@pytest.mark.parametrize("kind", OTHERS)
async def test_the_work_is_the_same_among_more_runs(store, kind, monkeypatch):
    monkeypatch.setattr("clickpen.store.listing.MAX_SORTED", 500)
    monkeypatch.setattr(stats, "MAX_COUNTED", 500)
    async with Store(store, create=True) as runs:
        sql(store, "INSERT INTO clickpen_workers VALUES ('them', 1e12)")
        columns, rare = "id, machine, state, status, started, changed", "'Rare', 'rare', 'waiting'"
        sql(store, f"INSERT INTO clickpen_runs ({columns}) VALUES ('rare', {rare}, 0, 0)")
        add_runs(store, kind, 1, 2_000)
        few = await measure(runs)
        add_runs(store, kind, 2_001, 10_000)
        for statistics in "stale", "fresh":
            many = await measure(runs)
            grown = {n: (few[n], many[n]) for n in JOBS if many[n] > 2 * few[n] + 50}
            assert not grown, statistics
            sql(store, "ANALYZE clickpen_runs")
