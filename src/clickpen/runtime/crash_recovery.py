"""Resumes the runs whose workers have died again and again, a few at a time.

That tells the run which kills its workers from those that only shared them. The counts are in the
store (`store/crash_counts.py`). A run's count is cleared once it has got past what it resumed.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from clickpen.core.machine import AnyMachine
from clickpen.core.snapshot import Task
from clickpen.runtime.process import Host, Process
from clickpen.store import crash_counts
from clickpen.store.crash_counts import ALONE, LIMITED
from clickpen.store.database import DbThread

GROUP = 16  # runs that resume together before they must do so alone
TURN = 10.0  # seconds after which others stop waiting for a busy run. Each crash doubles it.


class CrashRecovery:
    def __init__(
        self, host: Host, db_thread: DbThread, claim: Callable[[str, AnyMachine], None]
    ) -> None:
        self._host, self._db_thread, self._claim = host, db_thread, claim
        self._waiting: dict[str, tuple[AnyMachine, int]] = {}  # owned but not loaded, oldest first
        self._turns: dict[str, tuple[int, asyncio.TimerHandle]] = {}  # the count, and the end
        # For each loaded run that has a count: the tasks and the last message that it resumed.
        self._counted: dict[str, tuple[set[tuple[str, int]], int]] = {}

    def is_admitted(self, id: str) -> bool:
        return id in self._turns

    def wait_for_turn(self, id: str, machine: AnyMachine, crashes: int) -> None:
        if id not in self._turns:
            self._waiting[id] = machine, crashes
            self._admit()

    def on_resumed(self, process: Process, received: int) -> None:
        """Watch a run that was loaded with a count."""
        self._counted[process.tree.id] = _tasks_of(process), received

    def on_committed(self, process: Process, consumed: int) -> None:
        if resumed := self._counted.get(process.tree.id):
            tasks, received = resumed
            has_read = consumed > received or not process.can_advance()
            if has_read and not tasks & _tasks_of(process):
                self.on_harmless(process.tree.id)

    def on_harmless(self, id: str) -> None:
        """Clear the count, if any, of a run that has got on, has ended or has nothing to do."""
        if id in self._counted:
            self._db_thread.submit(crash_counts.clear, id, id)
            self.forget(id)

    def forget(self, id: str) -> None:
        self._counted.pop(id, None)
        self._end_turn(id)

    def stop(self) -> None:
        self._waiting.clear()
        for id in [*self._turns, *self._counted]:
            self.forget(id)

    def _admit(self) -> None:
        while self._waiting:
            id, (machine, crashes) = next(iter(self._waiting.items()))
            highest = max([crashes, *(count for count, _ in self._turns.values())])
            if len(self._turns) >= (1 if highest >= ALONE else GROUP):
                return
            del self._waiting[id]
            end = self._host.loop.call_later(TURN * 2 ** (crashes - LIMITED), self._end_turn, id)
            self._turns[id] = crashes, end
            self._claim(id, machine)

    def _end_turn(self, id: str) -> None:
        if turn := self._turns.pop(id, None):
            turn[1].cancel()
            self._admit()


def _tasks_of(process: Process) -> set[tuple[str, int]]:
    return {
        (run.id, number)
        for run in process.tree.runs.values()
        for frame in run.frames
        for number, work in frame.work.items()
        if isinstance(work, Task)
    }
