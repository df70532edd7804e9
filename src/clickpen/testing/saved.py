"""A stored run as a file: its rows as the store has them, so they are read by the same code.

The store keeps a reply only while someone may ask for it, and no message that a run sent by name.
So, given the machine, each step also gets what today's code `says` in it.
"""

from __future__ import annotations

import asyncio
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from clickpen.core.engine import checked_id
from clickpen.core.machine import AnyMachine
from clickpen.core.snapshot import Snapshot
from clickpen.store import history
from clickpen.store.codec import compact
from clickpen.store.connection import Connection
from clickpen.store.errors import Unreadable
from clickpen.store.reel import Row
from clickpen.store.store import Store
from clickpen.testing import files
from clickpen.testing.rerun import Rerun, Saved, SavedStep


def save_run(
    store: str | os.PathLike[str],
    id: str,
    path: str | os.PathLike[str],
    machine: AnyMachine | None = None,
) -> None:
    """Write a stored run, with its children, to a file for `replay_run`.

    Args:
        machine: The run's own. The run must replay on it, and the file then has every reply and
            every message to another run, where the store keeps only some replies.
    """
    __tracebackhide__ = True
    with ThreadPoolExecutor(1) as pool:  # so that it works with or without a running loop
        rows, replies = pool.submit(asyncio.run, _fetch(store, id)).result()
    steps: list[SavedStep] = [
        {
            "step": row.number,
            "about": next(iter(told.transitions), told.event),
            "time": row.time,
            "whole": bool(row.whole),
            "body": json.loads(row.body),
        }
        for row, told in zip(rows, history.steps(rows, 1), strict=True)
    ]
    saved: Saved = {"run": id, "replies": replies, "steps": steps}
    if machine is not None:
        rerun = Rerun(saved, machine, f"the run {id!r}")
        rerun.play(None)
        for step in steps:
            step["says"] = rerun.said.get(step["step"], [])
    head = json.dumps({"clickpen": "saved run", "format": 1, "run": id, "replies": replies})
    lines = ",\n".join(map(compact, steps))
    files.write(Path(path), f'{head[:-1]}, "steps": [\n{lines}\n]}}\n')


def replay_run(
    path: str | os.PathLike[str], machine: AnyMachine, *, same_until: int | None = None
) -> Snapshot:
    """Feed a saved run's events to this machine, with no task run, and give the run as it ends.

    Raises `AssertionError` at the first step that differs.

    Args:
        same_until: The last step to compare. Later events are fed all the same, so that a test can
            assert on what mended code makes of them.
    """
    __tracebackhide__ = True
    saved = files.read(Path(path), "saved run", Saved)
    try:
        return Rerun(saved, machine, os.fspath(path)).play(same_until)
    except Unreadable as error:
        raise ValueError(f"{os.fspath(path)} is damaged: {error}") from None


async def _fetch(where: str | os.PathLike[str], id: str) -> tuple[list[Row], dict[str, Any]]:
    async with Store(where) as store:
        return await store._clerk.read(_everything, checked_id(id))


def _everything(db: Connection, id: str) -> tuple[list[Row], dict[str, Any]]:
    kept = "run = ? AND kind = 'call' AND reply IS NOT NULL ORDER BY number"
    replies = db.rows(f"SELECT number, reply FROM clickpen_messages WHERE {kept}", id)
    return history.rows(db, id, 1, None), {str(n): json.loads(reply) for n, reply in replies}
