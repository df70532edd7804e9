"""Reading a run's history on from where one left off, at a cost that does not grow with the run."""

import asyncio
from typing import Any

from clickpen.store import history, ledger
from clickpen.store.clerk import Clerk
from clickpen.store.codec import REF
from clickpen.store.connection import Connection
from clickpen.store.history import Step
from clickpen.store.reel import Reel, Row


class Reader:
    """For one task. In a step's content, a chain has only its last message."""

    def __init__(self, clerk: Clerk, run: str) -> None:
        self._clerk, self._run, self._reel = clerk, run, Reel()

    async def read(self, after: int, limit: int) -> list[Step]:
        """The next steps. They begin later if some are pruned."""
        reel, self._reel = self._reel, Reel()  # should this be cancelled halfway
        first, rows = await self._clerk.read(_rows, self._run, after, limit, reel.step == after)
        steps = await asyncio.to_thread(history.steps, rows, first, reel, _shortened)
        self._reel = reel
        return steps


def _rows(db: Connection, run: str, after: int, limit: int, current: bool) -> tuple[int, list[Row]]:
    low, high = history.kept(db, run)
    first = max(after + 1, low)
    if first > (last := min(first + limit - 1, high)):
        return first, []
    read = ledger.steps if current and first == after + 1 else ledger.leading_to
    return first, read(db, run, first, last)


def _shortened(reel: Reel, node: Any) -> Any:
    match node:
        case list():
            return [_shortened(reel, item) for item in node]
        case {"@Chain": {"messages": messages} as chain} if REF in messages:
            return {"@Chain": chain | {"messages": [reel.defined[messages[REF]][1]]}}
        case dict():
            return {key: _shortened(reel, item) for key, item in node.items()}
    return node
