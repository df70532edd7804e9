"""Decides how many runs a worker may hold: its cap, and its share among workers with its code.

Each worker reports what it holds, and all work out the same shares from those reports. One that is
over its share moves runs away, each at a moment when it has no task under way. For a while after
any worker has been over, those that have their share also leave new and due runs to the others.
"""

from __future__ import annotations

import asyncio
import hashlib
import math
import os
import socket
import time
from collections import Counter
from dataclasses import replace

from clickpen.core import effects
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import RunEffect, RunTree
from clickpen.core.snapshot import Task, Timer
from clickpen.runtime.catalog import MachineCatalog
from clickpen.runtime.process import Host
from clickpen.store import reports
from clickpen.store.codec import compact_json
from clickpen.store.database import DbThread
from clickpen.store.layout import layout_of
from clickpen.store.load import versions_of
from clickpen.store.reports import WorkerReport

# These are in seconds.
INTERVAL = 1.0  # between reports. One that is five intervals old does not count.
SETTLE = 3.0  # that an imbalance must last before any run is moved
ACTIVE_FOR = 30.0  # after an imbalance, during which due runs go to those below their share
HEAD_START = 0.5  # that such a run is left to the others
CUT_AFTER = 30.0  # of imbalance, after which a move may cancel idempotent tasks

TOLERANCE = 0.1  # of a share, and at least one run


def fair_share(held: list[int], room: list[float]) -> int:
    """Return what each worker should hold, if those with too little room take what they can."""
    left, limits = float(sum(held)), sorted(map(sum, zip(held, room, strict=True)))
    for index, limit in enumerate(limits):
        if limit >= (even := left / (len(limits) - index)):
            return math.ceil(even)
        left -= limit
    return max(held)


class Balancer:
    def __init__(
        self,
        host: Host,
        db_thread: DbThread,
        catalog: MachineCatalog,
        worker: str,
        max_runs: int | None,
    ) -> None:
        self._host, self._db_thread, self._catalog = host, db_thread, catalog
        self._worker, self._max_runs, self._started = worker, max_runs, host.now()
        self._digests = {name: _digest(machine) for name, machine in catalog.served.items()}
        self.surplus: dict[str, int] = {}  # runs to move away, by machine
        self._shares: dict[str, int] = {}  # only of the machines that are being balanced
        self._held: Counter[str] = Counter()
        self._uneven_since: dict[str, float] = {}
        self._active_until: dict[str, float] = {}
        self._moved_at: dict[str, float] = {}
        self._left_at: dict[str, float] = {}  # when each run was first left to the others
        self._next_report = 0.0  # infinite while a report is being written

    def room(self, claiming: int) -> float:
        return _room(self._max_runs, len(self._host.processes) + claiming)

    def admits(self, run: str, machine: AnyMachine, claiming: int) -> bool:
        """Return True if this worker should take a run that has no owner."""
        if not self.room(claiming):
            return False
        if (name := self._name_of(machine)) in self._shares:
            if self._held[name] >= max(1, self._shares[name]):
                now = time.monotonic()
                if now - self._left_at.setdefault(run, now) < HEAD_START:
                    return False
            self._held[name] += 1
        self._left_at.pop(run, None)
        return True

    def wants_to_move(self, machine: AnyMachine) -> bool:
        return self._name_of(machine) in self.surplus

    def may_cut(self, machine: AnyMachine) -> bool:
        now = time.monotonic()
        return now - self._uneven_since.get(self._name_of(machine), now) >= CUT_AFTER

    def on_moved(self, machine: AnyMachine) -> None:
        self.surplus[name := self._name_of(machine)] -= 1
        self._moved_at[name] = time.monotonic()
        if not self.surplus[name]:
            del self.surplus[name]

    def _name_of(self, machine: AnyMachine) -> str:
        """Return a served machine's name, or "" for one that other workers may not have."""
        name = self._catalog.name_of(machine)
        return name if self._catalog.served.get(name) is machine else ""

    def tick(self) -> None:
        is_due = self._digests and time.monotonic() >= self._next_report
        processes = self._host.processes.values()
        if is_due or self._shares:
            self._held = Counter(self._name_of(process.tree.machine) for process in processes)
        if is_due:
            self._next_report = math.inf
            tasks = sum(len(process.scheduler.running) for process in processes)
            about = socket.gethostname(), os.getpid(), self._started, self._max_runs
            held = {name: self._held[name] for name in self._digests}
            own = WorkerReport(*about, len(processes), tasks, self._digests, held)
            job = self._db_thread.write("", reports.exchange, self._worker, own, 5 * INTERVAL)
            job.add_done_callback(lambda job: self._on_reports(own, job))

    def _on_reports(self, own: WorkerReport, job: asyncio.Future[dict[str, WorkerReport]]) -> None:
        now, others = time.monotonic(), [] if job.exception() else job.result().values()
        # The reports do not show a recent move yet, so its surplus is not worked out again.
        moving = {name for name, at in self._moved_at.items() if now - at < 3 * INTERVAL}
        self.surplus = {name: count for name, count in self.surplus.items() if name in moving}
        self._next_report, self._shares = now + INTERVAL, {}
        self._left_at = {run: at for run, at in self._left_at.items() if now - at < ACTIVE_FOR}
        for name, digest in self._digests.items():
            peers = [own, *(other for other in others if other.machines.get(name) == digest)]
            held = [peer.held[name] for peer in peers]
            share = fair_share(held, [_room(peer.max_runs, peer.runs) for peer in peers])
            limit = share + max(1, share * TOLERANCE)
            if max(held) <= limit:
                self._uneven_since.pop(name, None)
            elif now - self._uneven_since.setdefault(name, now) >= SETTLE:
                self._active_until[name] = now + ACTIVE_FOR
                if held[0] > limit and name not in moving:
                    self.surplus[name] = held[0] - share
            if len(peers) > 1 and now < self._active_until.get(name, 0):
                self._shares[name] = share

    def close(self) -> None:
        self.surplus = {}
        if self._digests:
            self._db_thread.submit(reports.withdraw, "", self._worker)


def _room(max_runs: int | None, held: int) -> float:
    return math.inf if max_runs is None else max(0, max_runs - held)


def _digest(machine: AnyMachine) -> str:
    """Workers whose digests differ may be unable to read each other's runs."""
    text = compact_json([versions_of(machine), layout_of(machine)])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def put_off_tasks(tree: RunTree, run_effects: list[RunEffect], now: float) -> list[RunEffect]:
    """Make a new run's tasks wait, as between attempts, so that any worker can start them.

    Return the effects without those that start work here. A task's id serves as its timer's id.
    """
    for id, run in tree.runs.items():
        frames = []
        for frame in run.frames:
            waiting = {
                key: replace(task, attempt=0, running=False, timer=Timer(key, now))
                for key, task in frame.work.items()
                if isinstance(task, Task)
            }
            frames.append(replace(frame, work={**frame.work, **waiting}))
        tree.runs[id] = replace(run, frames=tuple(frames))
    starts = effects.StartTask, effects.StartTimer
    return [(run, effect) for run, effect in run_effects if not isinstance(effect, starts)]
