"""Facts that need a run's whole history: its usage, its failures, and the states that it used."""

import asyncio
import json
from bisect import bisect_left, bisect_right
from typing import Any

from clickpen.flows.protocol import Outcome
from clickpen.llm.messages import Reply, Usage
from clickpen.serve.inspector.diagram import Chart, state_label
from clickpen.serve.inspector.highlights import highlights_of, is_failed_request, may_have_failure
from clickpen.serve.inspector.timeline import Bookmarks, CachingReader, apply_step, step_usage
from clickpen.store import RunInfo, Store
from clickpen.store.codec import as_unreadable
from clickpen.store.records import StepRecord, may_contain
from clickpen.store.row_reader import Row, RowReader

BATCH_SIZE = 2_000  # rows in one read, so that a worker's commit never waits long behind it


class RunStats:
    """Reads each row once. It applies rows to find failures, and with `draws` to build charts."""

    def __init__(self, bookmarks: Bookmarks, draws: bool = False) -> None:
        self._draws = draws
        self._failures: list[int] = []  # the numbers of steps, as is the next list
        self._failed_requests: list[int] = []
        self.labels: dict[str, str] = {}  # the class name of each flow and module
        self._step, self._bookmarks, self._lock = 0, bookmarks, asyncio.Lock()
        self._charts: dict[str, Chart] = {}  # by class name
        self._usage_steps, self._usage_totals = [0], [Usage()]

    def usage_until(self, step: int) -> Usage:
        return self._usage_totals[bisect_right(self._usage_steps, step) - 1]

    def failed_requests_until(self, step: int) -> int:
        return bisect_right(self._failed_requests, step)

    def failures_around(self, step: int) -> dict[str, Any]:
        """Return the number of failures, this step's place among them, and the nearest others."""
        steps = self._failures
        before, after = bisect_left(steps, step), bisect_right(steps, step)
        return {
            "count": len(steps),
            "position": after if after > before else None,
            "previous": steps[before - 1] if before else None,
            "next": steps[after] if after < len(steps) else None,
        }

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
            while (last := min(self._step + BATCH_SIZE, run.step)) > self._step:
                rows = await store._steps(run.id, self._step + 1, last)
                if not (self._draws or any(may_have_failure(row.body) for row in rows)):
                    reader = None
                elif reader is None:
                    reader, _ = await self._bookmarks.seek(
                        store, run, self._step + 1, self._step + 1
                    )
                await asyncio.to_thread(self._add_rows, reader, rows)
                self._step = last

    def _add_rows(self, reader: CachingReader | None, rows: list[Row]) -> None:
        with as_unreadable():
            for row in rows:
                if reader:
                    record = self._apply(reader, row)
                    if self._draws:
                        self._add_transitions(reader, record)
                relevant = row.number > self._usage_steps[-1] and may_contain(
                    row.body, Reply, Outcome
                )
                if relevant and (usage := step_usage(StepRecord(json.loads(row.body)))):
                    self._usage_totals.append(self._usage_totals[-1] + usage)
                    self._usage_steps.append(row.number)

    def _apply(self, reader: CachingReader, row: Row) -> StepRecord:
        """A row comes again if the request that first read it was cancelled."""
        is_counted = self._failures and row.number <= self._failures[-1]
        if is_counted or not may_have_failure(row.body):
            return StepRecord(reader.apply(row))
        step = apply_step(reader, row)
        if any(highlight.kind == "error" for highlight in highlights_of(step)):
            self._failures.append(row.number)
            if is_failed_request(step):
                self._failed_requests.append(row.number)
        return step.record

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
