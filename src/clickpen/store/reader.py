"""Reads a run's history incrementally, at a cost that does not grow with the run."""

import asyncio
from typing import Any

from clickpen.store import history, records
from clickpen.store.codec import REF
from clickpen.store.history import Step
from clickpen.store.row_reader import RowReader
from clickpen.store.store import Store


class Reader:
    """A cursor for use by one task. In a step's content, a chain has only its last message."""

    def __init__(self, store: Store, run: str) -> None:
        self._store, self._run, self._reader = store, run, RowReader()

    async def read(self, after: int, limit: int) -> list[Step]:
        """Return up to `limit` steps after step `after`, skipping any that are pruned."""
        store, run, first = self._store, self._run, after + 1
        reader, self._reader = self._reader, RowReader()  # a cancelled read must not be resumed
        rows = await store._steps(run, first, after + limit) if 0 < after == reader.step else []
        if not rows or rows[0].number != first:
            low, high = await store._step_range(run)
            first = max(first, low)
            rows = await store._rows(run, first, first + limit - 1) if first <= high else []
        steps = await asyncio.to_thread(history.steps, rows, first, reader, _shorten_chains)
        self._reader = reader
        return steps


def _shorten_chains(reader: RowReader, node: Any) -> Any:
    match node:
        case list():
            return [_shorten_chains(reader, item) for item in node]
        case {records.CHAIN: {"messages": messages} as chain} if REF in messages:
            return {records.CHAIN: chain | {"messages": [reader.defined[messages[REF]][1]]}}
        case dict():
            return {key: _shorten_chains(reader, item) for key, item in node.items()}
    return node
