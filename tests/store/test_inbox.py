"""The order in which a commit takes its locks."""

import re

from clickpen import Runtime, keep
from clickpen.store import Store
from clickpen.supervision import monitor
from tests.machines import Probe


async def test_a_run_that_ends_locks_a_watchers_row_before_its_monitor(store, monkeypatch):
    """The watcher's own commit takes them in this order, so the reverse could deadlock."""
    kind = type(Store(store, create=True)._db)
    statements, run = [], kind.queue

    def recording(db, sql, *values):
        statements.extend(re.findall(r"posted = posted \+ 1|DELETE FROM clickpen_watches", sql))
        return run(db, sql, *values)

    async with Runtime(store=store) as runtime:
        watched = await runtime.spawn(Probe(lambda *_: keep()), name="a")
        await runtime.spawn(Probe(lambda *_: keep(), lambda self: [monitor("a")]))
        monkeypatch.setattr(kind, "queue", recording)
        await watched.stop()
    stop = down = "posted = posted + 1"
    assert statements == [stop, down, "DELETE FROM clickpen_watches"]
