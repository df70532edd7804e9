"""What takes a run's whole history to know: its tokens, its flows' classes and the edges it took.

A survey reads each row once, and goes on from there when the run has more.
"""

from __future__ import annotations

import asyncio
import json
from bisect import bisect_right
from collections.abc import Container

from clickpen.core.events import Done
from clickpen.core.signals import Finished
from clickpen.flows.protocol import Outcome
from clickpen.llm.messages import Reply, Usage
from clickpen.serve.inspector.charts import Chart, kind
from clickpen.serve.inspector.player import Bookmarks
from clickpen.store import RunInfo, Store
from clickpen.store.codec import reading
from clickpen.store.records import StepRecord, every, fields_in, may_hold, view, view_as
from clickpen.store.row_reader import Row, RowReader

BATCH = 2_000  # rows in one read, so that no worker's commit waits long behind it
KEPT = 64  # surveys


class Survey:
    """Without `bookmarks` it only counts tokens, which is quicker, since no row is played."""

    def __init__(self, bookmarks: Bookmarks | None = None) -> None:
        self.step, self._bookmarks = 0, bookmarks
        self.labels: dict[str, str] = {}  # the class of each flow and module
        self._seen: dict[str, Chart] = {}  # by class
        self._steps, self._spent = [0], [Usage()]
        self._lock = asyncio.Lock()

    def spent(self, step: int) -> Usage:
        """By the replies up to this step."""
        return self._spent[bisect_right(self._steps, step) - 1]

    def chart(self, label: str) -> Chart:
        """A copy, since another thread may be reading on."""
        seen = self._seen.get(label) or Chart(label)
        return Chart(label, seen.states.copy(), seen.initial.copy(), seen.edges.copy())

    async def catch_up(self, store: Store, run: RunInfo) -> None:
        async with self._lock:
            if self.step >= run.step:
                return
            first, _ = await store._step_range(run.id)
            self.step, reader = max(self.step, first - 1), None
            if self._bookmarks:
                reader, _ = await self._bookmarks.read(store, run, self.step + 1, self.step + 1)
            while (upto := min(self.step + BATCH, run.step)) > self.step:
                rows = await store._steps(run.id, self.step + 1, upto)
                await asyncio.to_thread(self._read, reader, rows)
                self.step = upto

    def _read(self, reader: RowReader | None, rows: list[Row]) -> None:
        with reading():
            for row in rows:
                if reader:
                    self._note(reader, StepRecord(reader.apply(row)))
                spends = row.number > self._steps[-1] and may_hold(row.body, Reply, Outcome)
                if spends and (used := cost(StepRecord(json.loads(row.body)))):
                    self._spent.append(self._spent[-1] + used)
                    self._steps.append(row.number)

    def _note(self, reader: RowReader, step: StepRecord) -> None:
        last = {}
        for run, source, target, label, path, event in step.transitions:
            last[run, len(path)] = label
            if source == target and event is not None:
                continue
            chart = self._seen.get(label) or self._seen.setdefault(label, Chart(label))
            edge = kind(reader.expand(source)), kind(reader.expand(target))
            chart.states |= dict.fromkeys(edge[event is None :])
            if event is None:
                chart.initial[edge[1]] = None
            else:
                chart.edges[edge] = ""
        for run in {run for run, _ in last}:
            for frame in reader.frames(run):
                if frame.modules and (key := (run, len(frame.path))) in last:
                    self.labels.setdefault(reader.expand(frame.modules[-1]), last[key])


def cost(step: StepRecord) -> Usage | None:
    """Of the `Outcome` that a task returned in this step, or of the replies in what it returned."""
    match view_as(Finished, step.signal):
        case Finished(outcome=Done(result)):
            if found := every(Outcome, result) or every(Reply, result):
                return sum((view(Usage, fields_in(node)["usage"]) for node in found), Usage())
    return None


class Surveys:
    """Those of the runs that were looked at last. Edges are noted only for machines not `known`."""

    def __init__(self, bookmarks: Bookmarks, known: Container[str]) -> None:
        self._bookmarks, self._known = bookmarks, known
        self._kept: dict[tuple[str, float], Survey] = {}

    async def of(self, store: Store, run: RunInfo) -> Survey:
        key = run.id, run.started  # an id may be deleted, and used again
        fresh = Survey(None if run.machine in self._known else self._bookmarks)
        survey = self._kept[key] = self._kept.pop(key, fresh)
        if len(self._kept) > KEPT:
            del self._kept[next(iter(self._kept))]
        await survey.catch_up(store, run)
        return survey
