"""One run: a mailbox, the latest snapshot, and the timers and tasks that it asked for.

A process is not an asyncio task. Its mailbox is drained by a callback on the loop, so steps never
overlap, and a run that waits costs only its data.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import threading
from collections import deque
from typing import Any

from clickpen.core import effects
from clickpen.core.engine import step
from clickpen.core.errors import Crashed, NotRunning, Stopped, explain, stand_in
from clickpen.core.events import Call, Caller, Done, Failed
from clickpen.core.machine import AnyMachine
from clickpen.core.scope import SCOPE, InTask
from clickpen.core.signals import Expired, Finished, Signal, Stop
from clickpen.core.snapshot import Snapshot
from clickpen.core.updates import Progress, Transition
from clickpen.runtime.feed import Feed
from clickpen.runtime.host import Host, log
from clickpen.threads import invoke

RECENT = 8  # transitions in a crash's report


class Process:
    __slots__ = (
        "_callers",
        "_draining",
        "_owed",
        "_recent",
        "_running",
        "_timers",
        "_variables",
        "feed",
        "host",
        "machine",
        "mailbox",
        "snapshot",
        "tasks",
    )

    def __init__(
        self, host: Host, machine: AnyMachine, snapshot: Snapshot, parent: Process | None = None
    ) -> None:
        self.host, self.machine, self.snapshot = host, machine, snapshot
        self.mailbox: deque[Signal] = deque()
        self.feed: Feed = parent.feed if parent else Feed()
        # Of the whole family, cancelled ones included, until each has finished.
        self.tasks: set[asyncio.Task[None]] = parent.tasks if parent else set()
        self._running: dict[int, asyncio.Task[None]] = {}
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._callers: dict[int, asyncio.Future[Done | Failed]] = {}
        self._recent: deque[Transition] = deque(maxlen=RECENT)
        self._owed: list[effects.Effect] = []
        self._draining = False
        self._variables = contextvars.copy_context()  # the starter's, never a later caller's
        host.processes[snapshot.id] = self

    def owe(self, first: list[effects.Effect]) -> None:
        """Carry out the first step's effects soon, so that a subscriber can still see them."""
        self._owed = first
        self._schedule()

    def post(self, signal: Signal) -> None:
        if self.snapshot.outcome is None:
            self.mailbox.append(signal)
            self._schedule()

    async def call(self, message: object) -> Done | Failed:
        id = next(self.host.calls)
        self._callers[id] = self.host.loop.create_future()
        self.post(Call(message, Caller(id, self.snapshot.id)))
        try:
            return await self._callers[id]
        finally:
            del self._callers[id]

    def stop_now(self) -> None:
        """Handle what is in the mailbox, and stop, before this returns."""
        self.mailbox.append(Stop())
        self._drain()

    def not_running(self) -> NotRunning:
        """The error for a message that this run, having ended, will never answer."""
        outcome = self.snapshot.outcome
        cause = outcome.error if isinstance(outcome, Failed) else None
        how = f"failed with {explain(cause)}" if cause else "has its result"
        error = NotRunning(f"the run {self.snapshot.id!r} is over: it {how}")
        error.__cause__ = cause
        return error

    def _schedule(self) -> None:
        if not self._draining:
            self._draining = True
            self.host.loop.call_soon(self._drain, context=self._variables)

    def _drain(self) -> None:
        self._draining = False
        owed, self._owed = self._owed, []
        self._carry_out(owed)
        for _ in range(len(self.mailbox)):  # what arrives meanwhile waits for the other runs
            if not self.mailbox:
                break
            signal = self.mailbox.popleft()
            now = self.host.now()
            try:
                self.snapshot, todo = step(self.machine, self.snapshot, signal, now)
            except (Exception, asyncio.CancelledError) as error:  # no run may be left hanging
                self.snapshot, todo = step(self.machine, self.snapshot, Stop(stand_in(error)), now)
            self._carry_out(todo)

    def _carry_out(self, todo: list[effects.Effect]) -> None:
        host = self.host
        for effect in todo:
            match effect:
                case Transition():
                    self._recent.append(effect)
                    self.feed.publish(effect)
                case effects.Respond(caller, outcome):
                    if called := host.processes.get(caller.run):
                        called._respond(caller.id, outcome)
                case effects.Publish(update, via):
                    self.feed.publish(update, via)
                case effects.StartTask():
                    self._start(effect)
                case effects.CancelTask(id):
                    if task := self._running.pop(id, None):
                        task.cancel()
                case effects.StartTimer(id, due):
                    self._timers[id] = host.loop.call_later(due - host.now(), self._expire, id)
                case effects.CancelTimer(id):
                    if timer := self._timers.pop(id, None):
                        timer.cancel()
                case effects.StartChild(snapshot, signal):
                    Process(host, self.machine, snapshot, self).post(signal)
                case effects.CancelChild(run):
                    if child := host.processes.get(run):
                        child._abandon()
                case effects.Deliver(run, signal):
                    if other := host.processes.get(run):
                        other.post(signal)
                case effects.Gate():
                    self.feed.change(effect)
                case effects.Log(message):
                    log.warning("%s (run %r)", message, self.snapshot.id)
                case effects.End(outcome):
                    self._end(outcome)

    def _abandon(self) -> None:
        self.mailbox.clear()
        self.stop_now()
        if isinstance(end := self.snapshot.outcome, Failed) and isinstance(end.error, Crashed):
            log.error(
                "the run %r crashed as it was cancelled", self.snapshot.id, exc_info=end.error
            )

    def _respond(self, id: int, outcome: Done | Failed) -> None:
        answer = self._callers.get(id)
        if answer and not answer.done():  # else it gave up, or has been answered already
            answer.set_result(outcome)

    def _expire(self, id: int) -> None:
        del self._timers[id]
        self.post(Expired(id))

    def _start(self, effect: effects.StartTask) -> None:
        name = f"{effect.idempotency_key} {effect.key}"
        task = self._running[effect.id] = self.host.loop.create_task(self._work(effect), name=name)
        self.tasks.add(task)
        self.host.tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        self.host.tasks.discard(task)

    async def _work(self, effect: effects.StartTask) -> None:
        task, home = asyncio.current_task(), threading.get_ident()

        def progress(value: Any) -> None:
            if threading.get_ident() != home:
                with contextlib.suppress(RuntimeError):  # the thread has outlived the loop
                    self.host.loop.call_soon_threadsafe(progress, value)
            elif self._running.get(effect.id) is task:
                update = Progress(value, effect.key, effect.attempt, effect.place.path)
                self.feed.publish(update, effect.place.via)

        SCOPE.set(InTask(self.snapshot.id, self.snapshot.context, effect.idempotency_key, progress))
        outcome: Done | Failed
        try:
            outcome = Done(await invoke(effect.method, *effect.args))
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # also sys.exit(), and a cancellation that was not ours
            outcome = Failed(error)  # type: ignore[arg-type]
        if self._running.get(effect.id) is task:
            del self._running[effect.id]
            self.post(Finished(effect.id, outcome, effect.attempt))

    def _end(self, outcome: Done | Failed) -> None:
        del self.host.processes[self.snapshot.id]
        self.mailbox.clear()
        error = outcome.error if isinstance(outcome, Failed) else None
        if isinstance(error, Crashed) and not error.recent:
            error.recent = tuple(map(str, self._recent))
        waiting = [id for id, answer in self._callers.items() if not answer.done()]
        for id in waiting:
            self._respond(id, Failed(self.not_running()))
        if self.snapshot.enclosing:
            return  # a child's parent has been told
        if error and not (isinstance(error, Stopped) or self.feed.heard or waiting):
            log.error(
                "the run %r failed, and nobody waits for it", self.snapshot.id, exc_info=error
            )
        self.feed.close(outcome)
