"""Relays tasks' progress, such as a model's tokens, to the streams of other processes.

A process that streams a run which it does not hold registers as a listener. The owner learns of
that as it polls, and only then writes the run's progress: at each tick, and before each commit, so
that the listener can put it between the right steps. A batch whose write fails is lost.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import get_args

from clickpen.core.errors import Unstorable
from clickpen.core.updates import Gap, PartialOutput, TaskUpdate, Update
from clickpen.runtime.stream import nearest_publisher
from clickpen.runtime.view import RunView, RunViews
from clickpen.store import progress, transient
from clickpen.store.codec import codec_of, compact_json
from clickpen.store.database import DbThread, StatementResult
from clickpen.store.errors import Unreadable
from clickpen.store.progress import ProgressBatch
from clickpen.store.transient import LISTENER_LIFE

MAX_BATCH = 1_000_000  # characters. The updates beyond that become a `Gap`.
COMMIT_LAG = 2.0  # seconds by which a listener's row may be committed after a later one
SWEEP_INTERVAL = 10.0  # seconds

_KINDS = {kind.__name__: kind for kind in get_args(TaskUpdate)}


class _Unsent:
    """The updates of one run since its last batch."""

    def __init__(self, view: RunView) -> None:
        self.view, self.step = view, view.step
        self.lines: list[str] = []
        self.size = self.missed = 0
        self._partials: dict[tuple[str, str], int] = {}  # the line of each task's latest

    def add(self, source: str, update: TaskUpdate) -> None:
        try:
            value = codec_of(self.view.machine).dumps(update.value)
        except Unstorable:
            self.missed += 1
            return
        is_partial = isinstance(update, PartialOutput)  # It replaces the one before.
        if is_partial and (index := self._partials.pop((source, update.key), None)) is not None:
            self.size, self.lines[index] = self.size - len(self.lines[index]), ""
        head = type(update).__name__, source, update.key, update.attempt, update.path
        if self.size + len(line := compact_json([*head, value])) > MAX_BATCH:
            self.missed += 1
            return
        self.add_gap()
        if is_partial:
            self._partials[source, update.key] = len(self.lines)
        self.lines.append(line)
        self.size += len(line)

    def add_gap(self) -> None:
        if self.missed:
            self.lines.append(compact_json(["Gap", self.missed]))
            self.missed = 0


def publish_relayed(view: RunView, batches: deque[ProgressBatch]) -> None:
    """Publish the leading batches that belong before the view's next step."""
    while batches and batches[0].step <= view.step:
        batch = batches.popleft()
        if view.relayed and batch[:2] > view.relayed:
            view.relayed = batch[:2]
            for source, update in _updates(view, batch):
                nearest_publisher(view.publishers, source).publish(update)


def _updates(view: RunView, batch: ProgressBatch) -> Iterator[tuple[str, Update]]:
    """Yield each update of a batch, with the run whose publisher it came through."""
    for kind, *fields in map(json.loads, batch.body.split("\n")):
        source, update = view.id, Gap(fields[0] if kind == "Gap" else 1)
        if kind in _KINDS:
            source, key, attempt, path, text = fields
            with contextlib.suppress(Unreadable):
                update = _KINDS[kind](codec_of(view.machine).loads(text), key, attempt, tuple(path))
        yield source, update


class ProgressRelay:
    def __init__(self, db_thread: DbThread, worker: str, views: RunViews) -> None:
        self._db_thread, self._worker, self._views = db_thread, worker, views
        self._listeners: dict[str, dict[str, float]] = {}  # when each ends, by run and worker
        self._latest = 0.0  # the database's time of the latest listener's row
        self._unsent: dict[str, _Unsent] = {}
        self._batches = 0
        self._registered: dict[str, float] = {}  # when this worker last said that it listens
        self._next_sweep = time.monotonic() + SWEEP_INTERVAL

    def poll(self) -> None:
        """Read the changes to the listeners. Call this just before polling for due runs."""
        job = self._db_thread.read(progress.listeners_since, self._latest - COMMIT_LAG)
        job.add_done_callback(self._on_listeners)

    def _on_listeners(self, job: asyncio.Future[StatementResult]) -> None:
        for run, worker, at, listening in () if job.exception() else job.result().rows:
            self._latest = max(self._latest, at)
            if worker != self._worker:
                workers = self._listeners.setdefault(run, {})
                workers[worker] = time.monotonic() + LISTENER_LIFE if listening else 0
                self._update_tap(run)

    def _update_tap(self, run: str) -> None:
        if max(self._listeners[run].values()) <= time.monotonic():
            del self._listeners[run]
        if view := self._views.get(run):
            self.attach(view)

    def attach(self, view: RunView) -> None:
        """Take a copy of a run's progress if it is loaded here and another process listens."""
        wanted = view.id in self._listeners and view.id in view.host.processes
        view.publishers[view.id].tap = partial(self._add, view) if wanted else None

    def _add(self, view: RunView, source: str, update: Update) -> None:
        if not isinstance(update, TaskUpdate | Gap) or view.id not in view.host.processes:
            return
        if (unsent := self._unsent.get(view.id)) and unsent.step != view.step:
            self.flush(view.id)
        unsent = self._unsent.get(view.id) or self._unsent.setdefault(view.id, _Unsent(view))
        if isinstance(update, Gap):
            unsent.missed += update.missed
        else:
            unsent.add(source, update)

    def flush(self, run: str) -> None:
        if unsent := self._unsent.pop(run, None):
            unsent.add_gap()
            self._batches += 1
            batch = ProgressBatch(unsent.step, self._batches, "\n".join(filter(None, unsent.lines)))
            self._db_thread.submit(progress.append, run, run, batch)

    def listen(self, views: list[RunView]) -> None:
        """Ask for the progress of those of these runs that have streams here."""
        now, runs = time.monotonic(), []
        for view in views:
            renew_at = self._registered.get(view.id, -LISTENER_LIFE) + LISTENER_LIFE / 2
            if view.has_streams:
                view.relayed = view.relayed or (view.step, 0)
                if now >= renew_at:
                    self._registered[view.id] = now
                    runs.append(view.id)
        if runs:
            job = self._db_thread.write(
                "", progress.set_listening, self._worker, sorted(runs), True
            )
            job.add_done_callback(partial(self._on_registered, runs))

    def _on_registered(self, runs: list[str], job: asyncio.Future[None]) -> None:
        for run in runs if job.exception() else ():  # The next poll registers them again.
            self._registered.pop(run, None)

    def tick(self) -> None:
        for run in list(self._unsent):
            self.flush(run)
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + SWEEP_INTERVAL
            self._stop_listening([id for id in self._registered if not self._is_streamed(id)])
            for run in list(self._listeners):
                self._update_tap(run)
            self._db_thread.submit(transient.sweep, "")

    def _is_streamed(self, run: str) -> bool:
        view = self._views.live(run)
        if view and not view.has_streams:
            view.relayed = None
        return bool(view and view.relayed)

    def _stop_listening(self, runs: list[str]) -> None:
        for run in runs:
            del self._registered[run]
        if runs:
            self._db_thread.submit(progress.set_listening, "", self._worker, sorted(runs), False)

    def close(self) -> None:
        self._stop_listening(list(self._registered))
