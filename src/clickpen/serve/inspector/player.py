"""Reading a run's rows from any step on, without going back to its last whole row each time."""

from __future__ import annotations

import asyncio
import copy
import threading
from collections.abc import Callable
from typing import Any

from clickpen.llm.messages import ToolResult
from clickpen.serve.problems import scrubbed
from clickpen.store import RunInfo, Store
from clickpen.store.codec import REF
from clickpen.store.records import CHAIN
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.tags import SEQ, short_tag

EVERY = 100  # steps between two bookmarks
KEPT = 8  # bookmarks, each of which is as large as its run

_TOOL_RESULT = short_tag(ToolResult)
_EXTENDING = threading.RLock()  # players in several threads share their lists


class Player(RowReader):
    """A reel that expands each item of a sequence once, however many chains and steps share it.

    So a long chain is also quick to compare with what it was a step before. `values` has,
    for each node of a sequence, a list that begins with its items, and their number.
    """

    time: float | None = None  # of the last row

    def apply(self, row: Row) -> dict[str, Any]:
        self.time = row.time
        return super().apply(row)

    def fork(self) -> Player:
        """One that goes on by itself. `values` is shared: a reel replaces that, to empty it."""
        other = copy.copy(self)
        other.document, other.defined = copy.deepcopy(self.document), self.defined.copy()
        return other

    def expand(self, node: Any, edit: Callable[[str, Any], Any] | None = None) -> Any:
        if not (isinstance(node, dict) and REF in node and type(self.defined[node[REF]]) is list):
            return super().expand(node, _cleared)
        with _EXTENDING:
            for number in self._line(node[REF], self.values.__contains__):
                before, item = self.defined[number]
                items, length = self.values.get(before) or ([], 0)
                item = self.expand(item)
                items = items if len(items) == length else items[:length]  # a branch has its own
                items.append(item)
                self.values[number] = items, length + 1
            items, length = self.values[node[REF]]
            return {SEQ: items[:length]}


def _cleared(tag: str, contents: Any) -> Any:
    """An exception may quote a key, so errors are cleared of those, as they are in the API."""
    if tag == _TOOL_RESULT and contents["error"]:
        return contents | {"text": scrubbed(contents["text"])}
    if tag != "dict" and type(contents) is dict and "$args" in contents:
        return _scrubbed(contents)
    return contents


def _scrubbed(node: Any) -> Any:
    """All its texts, but those of a chain that an error holds."""
    if isinstance(node, list):
        return [_scrubbed(item) for item in node]
    if isinstance(node, dict) and CHAIN not in node:
        return {key: _scrubbed(item) for key, item in node.items()}
    return scrubbed(node) if isinstance(node, str) else node


class Bookmarks:
    """Players that stand near the steps that were looked at last."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, float, int], asyncio.Future[Player]] = {}

    async def read(
        self, store: Store, run: RunInfo, first: int, last: int
    ) -> tuple[Player, list[Row]]:
        """Those of these rows that are kept, and a player that has played all before them."""
        mark = (min(first, run.step) - 1) // EVERY * EVERY
        rows = await store._steps(run.id, mark + 1, min(last, run.step))
        start = (
            await self._at(store, run, mark) if rows and rows[0].number == mark + 1 else Player()
        )

        def ready() -> Player:
            player = start.fork()
            for row in rows:
                if row.number < first:
                    player.apply(row)
            return player

        return await asyncio.to_thread(ready), [row for row in rows if row.number >= first]

    async def _at(self, store: Store, run: RunInfo, step: int) -> Player:
        async def load() -> Player:
            try:
                rows = await store._rows(run.id, step, step)
                return await asyncio.to_thread(Player, rows)
            except BaseException:
                self._kept.pop(key, None)
                raise

        if not step:
            return Player()
        key = run.id, run.started, step  # an id may be deleted, and used again
        loading = self._kept.pop(key) if key in self._kept else asyncio.ensure_future(load())
        self._kept[key] = loading
        if len(self._kept) > KEPT:
            del self._kept[next(iter(self._kept))]
        return await asyncio.shield(loading)
