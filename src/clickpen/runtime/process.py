"""Run trees on the event loop: their mailboxes, and the execution of their effects.

A `Host` has what all runs of one runtime share. A `Process` advances one tree, and its
`TaskScheduler` runs that tree's timers and tasks. A process is not an asyncio task: a loop callback
drains its mailbox, so steps never overlap and a waiting run costs only its data.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import gc
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Coroutine
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeAlias, TypeVar
from weakref import ref

from clickpen.core import effects
from clickpen.core.approvals import Approval
from clickpen.core.effects import StartTask
from clickpen.core.errors import Crashed, Stopped, Suspended, format_error
from clickpen.core.events import Caller, Done, Failed, state_name
from clickpen.core.lifecycle import not_running
from clickpen.core.machine import CURRENT_SCOPE, TaskScope
from clickpen.core.questions import Question
from clickpen.core.run_tree import Envelope, RunEffect, RunTree, pop_refusal
from clickpen.core.signals import Expired, Finished, Signal, WoundUp
from clickpen.core.snapshot import SEPARATOR, Snapshot, lineage, root_of
from clickpen.core.updates import Transition, task_update
from clickpen.runtime.logs import log, log_effect, log_fields, log_run
from clickpen.runtime.stream import Publisher, nearest_publisher
from clickpen.threads import invoke
from clickpen.tracing import RunTracer

T = TypeVar("T")
Receipt: TypeAlias = Callable[[Exception | None], None]  # called when a message is taken or refused

RECENT = 8  # transitions in a crash report
DRAIN_BUDGET = 100  # signals that one tree takes before the loop serves other runs
CANCEL_GRACE = 5.0  # seconds that a cancelled task has to clean up before it is cancelled again
SLOW = 0.25  # seconds that a state function may take before a warning names it


class Host:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.now: Callable[[], float] = getattr(self.loop, "wall_time", time.time)  # virtual time
        self.processes: dict[str, Process] = {}  # by the id of the root
        self.ending: set[asyncio.Task[None]] = set()  # as in `TaskScheduler`, for all trees
        self.on_approval: Callable[[Approval | Question], object] | None = None
        self.clients: Any = None  # what the process provides for `Live[...]`
        self.observe = CallbackTimer().observe
        self._lock = threading.Lock()
        self._submitted: set[Future[Any]] | None = set()  # None once the host has closed
        self._pid = os.getpid()

    def submit_threadsafe(self, work: Coroutine[Any, Any, T]) -> Future[T] | None:
        """Start a coroutine from another thread. Return None if the runtime has closed."""
        if self._pid != os.getpid() and self._submitted is not None:
            work.close()
            raise RuntimeError(
                "this Ref came through a fork, and its runtime runs only in the parent process: "
                "open a Runtime after the fork, and get the run from a store with runtime.get(id)"
            )
        with self._lock:
            if (submitted := self._submitted) is None:
                return None
            submitted.add(future := asyncio.run_coroutine_threadsafe(work, self.loop))
        future.add_done_callback(submitted.discard)
        return future

    async def close(self) -> None:
        """Wait for other threads' calls and for cancelled tasks, after every run has ended."""
        with self._lock:
            submitted, self._submitted = set(self._submitted or ()), None
        try:
            await asyncio.gather(*map(asyncio.wrap_future, submitted), return_exceptions=True)
        finally:
            await wait_cancelled(self.ending)


class GcTimer:
    """Times garbage collections while any runtime is open.

    A collection takes 0.3 s with 100,000 idle runs, and is no state function's fault. The hook
    costs a step nothing, whereas `gc.get_stats()` adds 1.5 µs. All runtimes share one hook, since
    each `run` opens a runtime, and Python calls every hook for every collection.
    """

    def __init__(self) -> None:
        self._started, self._last_long = 0.0, (0.0, 0.0)  # the latter has a start and a duration
        self._users, self._lock = 0, threading.RLock()

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                gc.callbacks.append(self._on_gc)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                gc.callbacks.remove(self._on_gc)
                self._last_long = 0.0, 0.0

    def seconds_since(self, moment: float) -> float:
        """Return how long the last long collection took, or 0 if it began before this moment."""
        start, duration = self._last_long
        return duration if start >= moment else 0

    def _on_gc(self, phase: str, info: dict[str, int]) -> None:
        now = time.perf_counter()
        if phase == "start":
            self._started = now
        elif now - self._started > SLOW / 10:  # In a crowd, even a young generation takes long.
            self._last_long = self._started, now - self._started


GC_TIMER = GcTimer()


class CallbackTimer:
    """Warns once about each state function that blocks the loop."""

    def __init__(self) -> None:
        self._current: tuple[float, str, object, Any] | None = None  # start, machine, state, scope
        self._warned: set[str] = set()

    def observe(self, machine: str = "", state: object = None) -> None:
        """Stop timing the previous callback, and start timing the given callback, if any."""
        now, previous = time.perf_counter(), self._current
        self._current = (now, machine, state, CURRENT_SCOPE.get()) if machine else None
        if previous is None or now - previous[0] <= SLOW:
            return
        start, machine, state, scope = previous
        name = f"{machine}.{state_name(state)}"
        if now - start - GC_TIMER.seconds_since(start) > SLOW and name not in self._warned:
            self._warned.add(name)
            text = "%s blocked the event loop for %.1f s, and so every other run. "
            advice = "Move its slow work into a task."
            fields = log_fields(scope.run_id, machine, state)
            log.warning(text + advice, name, now - start, extra=fields)


class Process:
    """The base of `MemoryProcess` and `DurableProcess`, which supply replies and the registry."""

    __slots__ = (
        "_context",
        "_deferred",
        "_recent",
        "_scheduled",
        "host",
        "mailbox",
        "publishers",
        "run_tracer",
        "scheduler",
        "tree",
    )

    def __init__(
        self, host: Host, tree: RunTree, tracer: RunTracer | None, publishers: dict[str, Publisher]
    ) -> None:
        self.host, self.tree, self.run_tracer = host, tree, tracer
        self.publishers = publishers  # for the root and each named child
        self.mailbox: deque[tuple[Envelope | None, Receipt | None]] = deque()
        self.scheduler = TaskScheduler(host, self.post)
        self._recent: dict[str, deque[Transition | str]] = {}
        self._deferred: list[RunEffect] = []
        self._scheduled = False
        self._context = contextvars.copy_context()  # steps see the starter's variables only
        host.processes[tree.id] = self

    def defer(self, run_effects: list[RunEffect]) -> None:
        """Execute the first effects at the next drain, so that the starter can subscribe first."""
        self._deferred = run_effects
        self.schedule()

    def post(self, run: str, signal: Signal, receipt: Receipt | None = None) -> None:
        if self.tree.runs[self.tree.id].outcome is None:
            self.mailbox.append(((run, signal), receipt))
            if not self._scheduled:
                self.schedule()

    def schedule(self) -> None:
        if not self._scheduled:
            self._scheduled = True
            self.host.loop.call_soon(self.drain, context=self._context)

    def drain(self, budget: int = DRAIN_BUDGET) -> None:
        self._scheduled = False
        tree, host, observe = self.tree, self.host, self.host.observe
        if self._deferred:
            self._execute_deferred()
        while budget > 0 and self.can_advance():
            envelope, receipt = self.mailbox.popleft() if self.mailbox else (None, None)
            run_effects = tree.advance(envelope, now := host.now(), observe)
            observe()
            self.after_advance(envelope, now, run_effects, receipt)
            budget -= DRAIN_BUDGET if tree.pending else 1
        if self.can_advance():
            self.schedule()
        else:
            self.on_drained()

    def can_advance(self) -> bool:
        return bool(self.mailbox or self.tree.pending)

    def after_advance(
        self,
        envelope: Envelope | None,
        now: float,
        run_effects: list[RunEffect],
        receipt: Receipt | None,
    ) -> None:
        if receipt:
            receipt(pop_refusal(run_effects))
        self.execute(run_effects)

    def _execute_deferred(self) -> None:
        run_effects, self._deferred = self._deferred, []
        self.execute(run_effects)

    def execute(self, run_effects: list[RunEffect]) -> None:
        scheduler, last, debugging = self.scheduler, None, log.isEnabledFor(logging.DEBUG)
        publishers = self.publishers
        if self.run_tracer:
            self.run_tracer.record(run_effects)
        for run, effect in run_effects:
            if run is not last:
                last = run
                publisher = publishers.get(run.id) or nearest_publisher(publishers, run.id)
                if publisher.snapshot.id == run.id:
                    publisher.snapshot = run
            # The most frequent effects skip the `match`, where each case that fails is slow.
            if type(effect) is Transition:
                if (recent := self._recent.get(run.id)) is None:
                    recent = self._recent[run.id] = deque(maxlen=RECENT)
                recent.append(effect)
                publisher.publish(effect)
                if debugging:
                    log.debug("%s", effect, extra=log_fields(run.id, effect.machine, effect.target))
            elif type(effect) is effects.Publish:
                publisher.publish(effect.update, effect.via)
                if self.host.on_approval and isinstance(effect.update, Approval | Question):
                    self.host.on_approval(effect.update)
            elif type(effect) is StartTask:
                scheduler.start_task(run, effect, publisher, self.run_tracer)
            elif type(effect) is effects.StartTimer:
                scheduler.start_timer(run.id, effect.id, effect.due)
            elif type(effect) is effects.CancelTimer:
                scheduler.cancel_timer(run.id, effect.id)
            else:
                self._execute_other(run, effect, publisher)
                if type(effect) is effects.Register:
                    last = None  # a child that has registered gets its own publisher

    def _execute_other(self, run: Snapshot, effect: effects.Effect, publisher: Publisher) -> None:
        match effect:
            case effects.Respond(caller, outcome):
                self.respond(caller, outcome)
            case effects.End(outcome):
                self.update_registry(run, effect)
                self._end(run, outcome)
            case effects.CancelTask(id):
                self.scheduler.cancel_task(run.id, id)
            case effects.WindUp():
                self.scheduler.wind_up(run.id)
            case effects.Gate():
                publisher.apply_gate(effect)
            case effects.Log() | effects.Refuse():
                log_effect(self.tree.machine, run, effect)
            case effects.Fall(outcome):
                self._log_child_down(run, outcome)
                self.update_registry(run, effect)
            case _:
                self.update_registry(run, effect)

    def _error_to_report(self, run: Snapshot, outcome: Done | Failed) -> Exception | None:
        """Return the error, with its recent transitions, unless the run finished or was stopped."""
        error = outcome.error if isinstance(outcome, Failed) else None
        error = error.error if isinstance(error, Suspended) else error
        if isinstance(error, Crashed) and not error.recent:
            error.recent = tuple(map(str, self._recent.get(run.id, ())))
        return None if isinstance(error, Stopped) else error

    def _log_child_down(self, run: Snapshot, outcome: Done | Failed) -> None:
        if error := self._error_to_report(run, outcome):
            summary = format_error(error).partition("\n")[0]
            message = "the child %r is down: %s", run.name or run.id, summary
            log_run(logging.WARNING, self.tree.machine, run, error, *message)

    def _end(self, run: Snapshot, outcome: Done | Failed) -> None:
        error = self._error_to_report(run, outcome)
        self._recent.pop(run.id, None)
        if run.enclosing:  # a child's error goes to its parent
            if publisher := self.publishers.pop(run.id, None):
                publisher.close(outcome)
            return
        self.host.processes.pop(run.id, None)
        had_callers = self.fail_callers(not_running(run.name or run.id, outcome))
        while self.mailbox:
            if receipt := self.mailbox.popleft()[1]:
                receipt(not_running(run.name or run.id, outcome))
        publisher = self.publishers[run.id]
        if error and not (publisher.outcome_is_awaited or had_callers):
            text = "the run %r failed, and nobody waits for it"
            log_run(logging.ERROR, self.tree.machine, run, error, text, run.id)
        publisher.close(outcome)

    def on_drained(self) -> None:
        pass

    def respond(self, caller: Caller, outcome: Done | Failed) -> None:
        raise NotImplementedError

    def fail_callers(self, error: Exception) -> bool:
        raise NotImplementedError

    def update_registry(self, run: Snapshot, effect: effects.Effect) -> None:
        raise NotImplementedError


class TaskScheduler:
    """The timers and tasks of one tree. Each ends by posting a signal to its run."""

    __slots__ = ("_ending", "_host", "post", "running", "timers")

    def __init__(self, host: Host, post: Callable[[str, Signal], None]) -> None:
        self._host, self.post = host, post
        self.running: dict[tuple[str, int], asyncio.Task[None]] = {}
        self.timers: dict[tuple[str, int], asyncio.TimerHandle] = {}
        # Cancelled tasks and their waiters, under their run and each ancestor, until they finish.
        self._ending: dict[str, set[asyncio.Task[None]]] = {}

    @property
    def busy(self) -> bool:
        return bool(self.running or self._ending)

    def tasks_of(self, run: str) -> list[asyncio.Task[None]]:
        """Return the tasks of a run and its children that were cancelled and have not finished."""
        return list(self._ending.get(run, ()))

    def start_timer(self, run: str, id: int, due: float) -> None:
        self.cancel_timer(run, id)
        host = self._host
        self.timers[run, id] = host.loop.call_later(due - host.now(), self._expire, run, id)

    def _expire(self, run: str, id: int) -> None:
        del self.timers[run, id]
        self.post(run, Expired(id))

    def cancel_timer(self, run: str, id: int) -> None:
        if timer := self.timers.pop((run, id), None):
            timer.cancel()

    def start_task(
        self, run: Snapshot, effect: StartTask, publisher: Publisher, run_tracer: RunTracer | None
    ) -> None:
        traced = run_tracer.perform(effect) if run_tracer else None
        work = self._run_task(run.id, run.context, effect, publisher, traced)
        name = f"{effect.idempotency_key} {effect.key}"
        self.running[run.id, effect.id] = self._host.loop.create_task(work, name=name)

    async def _run_task(
        self,
        run: str,
        context: Any,
        effect: StartTask,
        publisher: Publisher,
        traced: Callable[[], Awaitable[Any]] | None,
    ) -> None:
        task, key = asyncio.current_task(self._host.loop), (run, effect.id)
        assert task
        # The task's own context holds `progress`, so a strong reference would be a cycle.
        progress = partial(self._progress, threading.get_ident(), key, ref(task), effect, publisher)
        outcome = await run_task(run, context, effect, progress, traced, self._host.clients)
        if self.running.get(key) is task:
            del self.running[key]
            self.post(run, Finished(effect.id, outcome, effect.attempt))

    def _progress(
        self,
        loop_thread: int,
        key: tuple[str, int],
        task: ref[Any],
        effect: StartTask,
        publisher: Publisher,
        value: Any,
    ) -> None:
        """Publish a running task's progress. As closures, this took 2% more memory in `crowd`."""
        if threading.get_ident() != loop_thread:
            args = loop_thread, key, task, effect, publisher, value
            with contextlib.suppress(RuntimeError):  # the thread has outlived the loop
                self._host.loop.call_soon_threadsafe(self._progress, *args)
        elif key in self.running and self.running[key] is task():
            update = task_update(value, effect.key, effect.attempt, effect.place.path)
            publisher.publish(update, effect.place.via)

    def cancel_task(self, run: str, id: int) -> None:
        if task := self.running.pop((run, id), None):
            self._track(run, task)
            task.cancel()

    def wind_up(self, run: str) -> None:
        """Post `WoundUp` once the cancelled tasks of a run and its children have finished."""

        async def wait() -> None:
            await wait_cancelled(tasks)
            self.post(run, WoundUp())

        if tasks := self.tasks_of(run):
            self._track(run, self._host.loop.create_task(wait(), name=f"{run} winding up"))
        else:
            self.post(run, WoundUp())

    def cancel_all(self) -> None:
        """Cancel every timer and task, and post no signal."""
        for key in list(self.timers):
            self.cancel_timer(*key)
        for key in list(self.running):
            self.cancel_task(*key)

    def _track(self, run: str, task: asyncio.Task[None]) -> None:
        for id in lineage(run):
            self._ending.setdefault(id, set()).add(task)
        self._host.ending.add(task)
        task.add_done_callback(partial(self._untrack, run))

    def _untrack(self, run: str, task: asyncio.Task[None]) -> None:
        for id in lineage(run):
            self._ending[id].remove(task)
            if not self._ending[id]:
                del self._ending[id]
        self._host.ending.discard(task)


async def run_task(
    run: str,
    context: Any,
    effect: StartTask,
    progress: Callable[[Any], None],
    traced: Callable[[], Awaitable[Any]] | None,
    clients: Any = None,
) -> Done | Failed:
    """Run one attempt. A cancellation or `sys.exit()` also becomes a `Failed`."""
    CURRENT_SCOPE.set(TaskScope(run, context, effect.idempotency_key, progress, effect.at, clients))
    try:
        return Done(await (traced() if traced else invoke(effect.method, *effect.args)))
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        return Failed(error)  # type: ignore[arg-type]


async def wait_cancelled(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Wait until cancelled tasks have finished, even if the waiter is cancelled meanwhile."""
    pending = set(tasks) - {asyncio.current_task()}
    interrupted: asyncio.CancelledError | None = None
    for _ in range(2):
        deadline = asyncio.get_running_loop().time() + CANCEL_GRACE
        while pending and (left := deadline - asyncio.get_running_loop().time()) > 0:
            try:
                _, pending = await asyncio.wait(pending, timeout=left)
                break
            except asyncio.CancelledError as error:
                interrupted = error
        for task in pending:
            task.cancel()
    for task in pending:
        name = task.get_name()  # a task's name begins with the id of its run
        extra = log_fields(root_of(name) if SEPARATOR in name else None)
        log.error("the task %s ignores cancellation, and is left running", name, extra=extra)
    if interrupted:
        raise interrupted
