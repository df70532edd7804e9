"""Facts that need a run's whole history: its token usage, and the states and edges that it used."""

import asyncio
import json
from bisect import bisect_right

from clickpen.flows.protocol import Outcome
from clickpen.llm.messages import Reply, Usage
from clickpen.serve.inspector.diagram import Chart, state_label
from clickpen.serve.inspector.timeline import Bookmarks, step_usage
from clickpen.store import RunInfo, Store
from clickpen.store.codec import as_unreadable
from clickpen.store.records import StepRecord, may_contain
from clickpen.store.row_reader import Row, RowReader

BATCH_SIZE = 2_000  # rows in one read, so that a worker's commit never waits long behind it


class RunStats:
    """Reads each row once. Without `bookmarks` it only counts tokens, and need not apply rows."""

    def __init__(self, bookmarks: Bookmarks | None = None) -> None:
        self.labels: dict[str, str] = {}  # the class name of each flow and module
        self._step, self._bookmarks, self._lock = 0, bookmarks, asyncio.Lock()
        self._charts: dict[str, Chart] = {}  # by class name
        self._usage_steps, self._usage_totals = [0], [Usage()]

    def usage_until(self, step: int) -> Usage:
        return self._usage_totals[bisect_right(self._usage_steps, step) - 1]

    def chart(self, label: str) -> Chart:
        """Return a copy, because another thread may still be adding to the chart."""
        chart = self._charts.get(label) or Chart(label)
        return Chart(label, chart.states.copy(), chart.initial.copy(), chart.edges.copy())

    async def catch_up(self, store: Store, run: RunInfo) -> None:
        async with self._lock:
            if self._step >= run.step:
                return
            first, _ = await store._step_range(run.id)
            self._step, reader = max(self._step, first - 1), None
            if self._bookmarks:
                reader, _ = await self._bookmarks.seek(store, run, self._step + 1, self._step + 1)
            while (last := min(self._step + BATCH_SIZE, run.step)) > self._step:
                rows = await store._steps(run.id, self._step + 1, last)
                await asyncio.to_thread(self._add_rows, reader, rows)
                self._step = last

    def _add_rows(self, reader: RowReader | None, rows: list[Row]) -> None:
        with as_unreadable():
            for row in rows:
                if reader:
                    self._add_transitions(reader, StepRecord(reader.apply(row)))
                relevant = row.number > self._usage_steps[-1] and may_contain(
                    row.body, Reply, Outcome
                )
                if relevant and (usage := step_usage(StepRecord(json.loads(row.body)))):
                    self._usage_totals.append(self._usage_totals[-1] + usage)
                    self._usage_steps.append(row.number)

    def _add_transitions(self, reader: RowReader, record: StepRecord) -> None:
        last_labels = {}
        for run, source, target, label, path, event in record.transitions:
            last_labels[run, len(path)] = label
            if source == target and event is not None:
                continue
            chart = self._charts.get(label) or self._charts.setdefault(label, Chart(label))
            source, target = state_label(reader.expand(source)), state_label(reader.expand(target))
            if event is None:
                chart.states[target] = chart.initial[target] = None
            else:
                chart.states[source] = chart.states[target] = None
                chart.edges[source, target] = ""
        for run in {run for run, _ in last_labels}:
            for frame in reader.frames(run):
                if frame.modules and (key := (run, len(frame.path))) in last_labels:
                    self.labels.setdefault(reader.expand(frame.modules[-1]), last_labels[key])
