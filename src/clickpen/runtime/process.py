"""One family on the loop: its mailbox, its turns, and the carrying out of what they ask for.

A process is not an asyncio task. Its mailbox is drained by a callback on the loop, so steps never
overlap, and a run that waits costs only its data.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import gc
import itertools
import logging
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
from clickpen.core.run_tree import Envelope, RunEffect, RunTree, refusal_in
from clickpen.core.signals import Expired, Finished, Signal, Stop, WoundUp
from clickpen.core.snapshot import SEPARATOR, Snapshot, lineage, root_of
from clickpen.core.updates import Progress, Transition
from clickpen.runtime.logs import log, log_effect, log_fields, log_run
from clickpen.runtime.stream import Answer, Publisher, fail_all, nearest_publisher, settle
from clickpen.threads import invoke
from clickpen.tracing import RunTracer

Receipt: TypeAlias = Callable[[Exception | None], None]  # told when a message is taken or refused

RECENT = 8  # transitions in a crash's report
SHARE = 100  # steps, before the other runs have theirs


class Process:
    """What is the same in memory and with a store. A subclass says how names are kept."""

    __slots__ = (
        "_draining",
        "_owed",
        "_recent",
        "_variables",
        "callers",
        "host",
        "mailbox",
        "publishers",
        "run_tracer",
        "scheduler",
        "tree",
    )

    def __init__(
        self,
        host: Host,
        tree: RunTree,
        run_tracer: RunTracer | None,
        publisher: Publisher | None = None,
    ) -> None:
        self.host, self.tree, self.run_tracer = host, tree, run_tracer
        self.mailbox: deque[tuple[Envelope | None, Receipt | None]] = deque()
        self.publishers = {
            tree.id: publisher or Publisher(tree.root)
        }  # of the root and each named child
        self.callers: dict[int, Answer] = {}
        self.scheduler = TaskScheduler(host, self.post)
        self._recent: dict[str, deque[Transition | str]] = {}
        self._owed: list[RunEffect] = []
        self._draining = False
        self._variables = contextvars.copy_context()  # the starter's, never a later caller's
        host.processes[tree.id] = self

    def owe(self, first: list[RunEffect]) -> None:
        """Carry out the first turn's effects soon, so that a subscriber can still see them."""
        self._owed = first
        self.schedule()

    def post(self, run: str, signal: Signal, receipt: Receipt | None = None) -> None:
        if self.tree.runs[self.tree.id].outcome is None:
            self.mailbox.append(((run, signal), receipt))
            if not self._draining:
                self.schedule()

    def schedule(self) -> None:
        if not self._draining:
            self._draining = True
            self.host.loop.call_soon(self.drain, context=self._variables)

    def drain(self, share: int = SHARE) -> None:
        self._draining = False
        tree, host, observe = self.tree, self.host, self.host.observe
        if self._owed:
            owed, self._owed = self._owed, []
            self.execute(owed)
        while share > 0 and self.can_advance():
            envelope, receipt = self.mailbox.popleft() if self.mailbox else (None, None)
            run_effects = tree.advance(envelope, now := host.now(), observe)
            observe()
            self.took(envelope, now, run_effects, receipt)
            share -= SHARE if tree.pending else 1
        if self.can_advance():
            self.schedule()
        else:
            self.rest()

    def can_advance(self) -> bool:
        return bool(self.mailbox or self.tree.pending)

    def rest(self) -> None:
        """Nothing is left to take."""

    def took(
        self,
        envelope: Envelope | None,
        now: float,
        run_effects: list[RunEffect],
        receipt: Receipt | None,
    ) -> None:
        """Go on from a turn."""
        if receipt:
            receipt(refusal_in(run_effects))
        self.execute(run_effects)

    def kill(self) -> None:
        """Stop before this returns, whatever is unread."""
        self.tree.pending.clear()
        self.mailbox.appendleft(((self.tree.id, Stop()), None))
        self.drain(1)

    def feed_of(self, run: str) -> Publisher:
        return nearest_publisher(self.publishers, run)

    def execute(self, run_effects: list[RunEffect]) -> None:
        scheduler, last, debugging = self.scheduler, None, log.isEnabledFor(logging.DEBUG)
        if self.run_tracer:
            self.run_tracer.record(run_effects)
        for run, effect in run_effects:
            if run is not last:
                last, publisher = run, self.publishers.get(run.id) or self.feed_of(run.id)
                if publisher.snapshot.id == run.id:
                    publisher.snapshot = run
            if type(effect) is Transition:  # the commonest, so ahead of the `match`
                if (recent := self._recent.get(run.id)) is None:
                    recent = self._recent[run.id] = deque(maxlen=RECENT)
                recent.append(effect)
                publisher.publish(effect)
                if debugging:
                    log.debug("%s", effect, extra=log_fields(run.id, effect.machine, effect.target))
                continue
            match effect:
                case effects.StartTask():
                    scheduler.start_task(run, effect, publisher, self.run_tracer)
                case effects.Publish():
                    publisher.publish(effect.update, effect.via)
                    if self.host.on_approval and isinstance(effect.update, Approval):
                        self.host.on_approval(effect.update)
                case effects.Respond(caller, outcome):
                    self.respond(caller, outcome)
                case effects.CancelTask(id):
                    scheduler.cancel_task(run.id, id)
                case effects.StartTimer(id, due):
                    scheduler.start_timer(run.id, id, due)
                case effects.CancelTimer(id):
                    scheduler.cancel_timer(run.id, id)
                case effects.WindUp():
                    scheduler.wind_up(run.id)
                case effects.Gate():
                    publisher.apply_gate(effect)
                case effects.Log() | effects.Refuse():
                    log_effect(self.tree.machine, run, effect)
                case effects.Fall(outcome):
                    self._fall(run, outcome)
                    self.by_name(run, effect)
                case effects.End(outcome):
                    self.by_name(run, effect)
                    self._end(run, outcome)
                case _:
                    self.by_name(run, effect)
                    last = None  # it may have a feed of its own now

    def respond(self, caller: Caller, outcome: Done | Failed) -> None:
        home = self.host.processes.get(root_of(caller.run), self)  # it may have been passed on
        if answer := home.callers.get(caller.id):
            settle(answer, outcome)

    def by_name(self, run: Snapshot, effect: effects.Effect) -> None:
        """Carry out what concerns the registry."""
        raise NotImplementedError

    def _error(self, run: Snapshot, outcome: Done | Failed) -> Exception | None:
        """What went wrong, if anything did, with the transitions that led there."""
        error = outcome.error if isinstance(outcome, Failed) else None
        error = error.error if isinstance(error, Suspended) else error
        if isinstance(error, Crashed) and not error.recent:
            error.recent = tuple(map(str, self._recent.get(run.id, ())))
        return None if isinstance(error, Stopped) else error

    def _fall(self, run: Snapshot, outcome: Done | Failed) -> None:
        if error := self._error(run, outcome):
            what = format_error(error).partition("\n")[0]
            log_run(
                logging.WARNING,
                self.tree.machine,
                run,
                error,
                "the child %r is down: %s",
                run.name or run.id,
                what,
            )

    def _end(self, run: Snapshot, outcome: Done | Failed) -> None:
        error = self._error(run, outcome)
        self._recent.pop(run.id, None)
        if run.enclosing:  # its parent has been told
            if publisher := self.publishers.pop(run.id, None):
                publisher.close(outcome)
            return
        self.host.processes.pop(run.id, None)
        waiting = self.fail_callers(not_running(run.name or run.id, outcome))
        while self.mailbox:
            if receipt := self.mailbox.popleft()[1]:
                receipt(not_running(run.name or run.id, outcome))
        publisher = self.publishers[run.id]
        if error and not (publisher.heard or waiting):
            log_run(
                logging.ERROR,
                self.tree.machine,
                run,
                error,
                "the run %r failed, and nobody waits for it",
                run.id,
            )
        publisher.close(outcome)

    def fail_callers(self, error: Exception) -> bool:
        return fail_all(self.callers.values(), error)


# MERGED: The timers and tasks of one family. Each ends by posting a signal to the run that asked.


async def run_task(
    run: str,
    context: Any,
    effect: StartTask,
    progress: Callable[[Any], None],
    traced: Callable[[], Awaitable[Any]] | None,
) -> Done | Failed:
    """Run one attempt. A cancellation or `sys.exit()` also becomes a `Failed`."""
    CURRENT_SCOPE.set(TaskScope(run, context, effect.idempotency_key, progress, effect.at))
    try:
        return Done(await (traced() if traced else invoke(effect.method, *effect.args)))
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:
        return Failed(error)  # type: ignore[arg-type]


class TaskScheduler:
    __slots__ = ("_host", "_post", "_tasks", "running", "timers")

    def __init__(self, host: Host, post: Callable[[str, Signal], None]) -> None:
        self._host, self._post = host, post
        self.running: dict[tuple[str, int], asyncio.Task[None]] = {}
        self.timers: dict[tuple[str, int], asyncio.TimerHandle] = {}
        # Under its run and each run above that. Cancelled ones too, until they finish.
        self._tasks: dict[str, set[asyncio.Task[None]]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    def start_timer(self, run: str, id: int, due: float) -> None:
        self.cancel_timer(run, id)
        host = self._host
        self.timers[run, id] = host.loop.call_later(due - host.now(), self._expire, run, id)

    def cancel_timer(self, run: str, id: int) -> None:
        if timer := self.timers.pop((run, id), None):
            timer.cancel()

    def start_task(
        self, run: Snapshot, effect: StartTask, publisher: Publisher, run_tracer: RunTracer | None
    ) -> None:
        traced = run_tracer.perform(effect) if run_tracer else None
        work = self._work(run.id, run.context, effect, publisher, traced)
        name = f"{effect.idempotency_key} {effect.key}"
        self.running[run.id, effect.id] = self._own(work, name, run.id)

    def cancel_task(self, run: str, id: int) -> None:
        if task := self.running.pop((run, id), None):
            task.add_done_callback(partial(self._forget, run))
            task.cancel()

    def tasks_of(self, run: str) -> list[asyncio.Task[None]]:
        """Of this run and its children."""
        return list(self._tasks.get(run, ()))

    def wind_up(self, run: str) -> None:
        async def wait() -> None:
            await wait_cancelled(tasks)
            self._post(run, WoundUp())

        if tasks := self.tasks_of(run):
            self._own(wait(), f"{run} winding up", run).add_done_callback(
                partial(self._forget, run)
            )
        else:
            self._post(run, WoundUp())

    def dismiss(self) -> None:
        """Cancel everything, and tell no run."""
        for key in list(self.timers):
            self.cancel_timer(*key)
        for key in list(self.running):
            self.cancel_task(*key)

    def disband(self) -> None:
        """The family has ended. Let go of its process, so that both are freed at once."""
        self._post = lambda run, signal: None

    def _expire(self, run: str, id: int) -> None:
        del self.timers[run, id]
        self._post(run, Expired(id))

    def _own(self, work: Coroutine[Any, Any, None], name: str, run: str) -> asyncio.Task[None]:
        """Until it is forgotten: by itself at its end, or after that if it is cancelled."""
        task = self._host.loop.create_task(work, name=name)
        for each in lineage(run):
            self._tasks.setdefault(each, set()).add(task)
        self._host.tasks.add(task)
        return task

    def _forget(self, run: str, task: asyncio.Task[None]) -> None:
        for each in lineage(run):
            self._tasks[each].remove(task)
            if not self._tasks[each]:
                del self._tasks[each]
        self._host.tasks.discard(task)

    async def _work(
        self,
        run: str,
        context: Any,
        effect: StartTask,
        publisher: Publisher,
        traced: Callable[[], Awaitable[Any]] | None,
    ) -> None:
        task, key = asyncio.current_task(), (run, effect.id)
        assert task
        progress = partial(self._progress, threading.get_ident(), key, ref(task), effect, publisher)
        outcome = await run_task(run, context, effect, progress, traced)
        if self.running.get(key) is task:
            del self.running[key]
            self._forget(run, task)
            self._post(run, Finished(effect.id, outcome, effect.attempt))

    def _progress(
        self,
        home: int,
        key: tuple[str, int],
        task: ref[Any],
        effect: StartTask,
        publisher: Publisher,
        value: Any,
    ) -> None:
        """`task` is weak, since its own context holds this."""
        if threading.get_ident() != home:
            with contextlib.suppress(RuntimeError):  # the thread has outlived the loop
                again = partial(self._progress, home, key, task, effect, publisher, value)
                self._host.loop.call_soon_threadsafe(again)
        elif key in self.running and self.running[key] is task():
            update = Progress(value, effect.key, effect.attempt, effect.place.path)
            publisher.publish(update, effect.place.via)


# MERGED: What the runs of one runtime share: the loop, the clock, the table of runs, and their tasks.


T = TypeVar("T")

GRACE = 5.0  # seconds that a cancelled task has to clean up, before it is cancelled once more
SLOW = 0.25  # seconds that a state function may take before it is named in a warning

_sweep = {"start": 0.0, "stop": 0.0}  # of the latest full garbage collection


def _note_sweep(phase: str, info: dict[str, int]) -> None:
    if info["generation"] == 2:
        _sweep[phase] = time.perf_counter()


def _swept(since: float) -> float:
    """The seconds that the collector has taken, which are no state function's fault."""
    return _sweep["stop"] - _sweep["start"] if _sweep["start"] >= since else 0


# A full collection takes 0.3 s with 100,000 idle runs, which is over `SLOW`. The callback costs a
# step nothing, whereas polling `gc.get_stats()` would add 1.5 microseconds to a step of 11.
gc.callbacks.append(_note_sweep)


class Host:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.now: Callable[[], float] = getattr(self.loop, "wall_time", time.time)  # virtual time
        self.calls = itertools.count(1)
        self.processes: dict[str, Process] = {}  # by the id of the root
        self.tasks: set[asyncio.Task[None]] = set()
        self.on_approval: Callable[[Approval], object] | None = None
        self._door = threading.Lock()
        self._visits: set[Future[Any]] | None = set()  # None once it has closed
        self._timed: tuple[str, object, float, Any] | None = None
        self._named: set[str] = set()

    def observe(self, machine: str = "", state: object = None) -> None:
        """Time a callback, until the next begins. With no arguments, only end the last."""
        now, last = time.perf_counter(), self._timed
        self._timed = (machine, state, now, CURRENT_SCOPE.get()) if machine else None
        if last is None or now - last[2] <= SLOW or now - last[2] - _swept(last[2]) <= SLOW:
            return
        if (name := f"{last[0]}.{state_name(last[1])}") not in self._named:
            self._named.add(name)
            log.warning(
                "%s blocked the event loop for %.1f s, and so every other run. "
                "Move its slow work into a task.",
                name,
                now - last[2],
                extra=log_fields(last[3].run_id, last[0], last[1]),
            )

    def submit_threadsafe(self, work: Coroutine[Any, Any, T]) -> Future[T] | None:
        """From another thread: start this on the loop, unless the runtime has closed."""
        with self._door:
            if (visits := self._visits) is None:
                return None
            visits.add(future := asyncio.run_coroutine_threadsafe(work, self.loop))
        future.add_done_callback(visits.discard)
        return future

    async def close(self) -> None:
        """Once every run has ended: see other threads off, and wait for cancelled tasks."""
        with self._door:
            visits, self._visits = set(self._visits or ()), None
        try:
            await asyncio.gather(*map(asyncio.wrap_future, visits), return_exceptions=True)
        finally:
            await wait_cancelled(self.tasks)


async def wait_cancelled(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Wait until cancelled tasks have finished, even if the waiter is cancelled meanwhile."""
    pending = set(tasks) - {asyncio.current_task()}
    interrupted: asyncio.CancelledError | None = None
    for _ in range(2):
        deadline = asyncio.get_running_loop().time() + GRACE
        while pending and (left := deadline - asyncio.get_running_loop().time()) > 0:
            try:
                _, pending = await asyncio.wait(pending, timeout=left)
                break
            except asyncio.CancelledError as error:
                interrupted = error
        for task in pending:
            task.cancel()
    for task in pending:
        name = task.get_name()  # which begins with its run's id
        extra = log_fields(root_of(name) if SEPARATOR in name else None)
        log.error("the task %s ignores cancellation, and is left running", name, extra=extra)
    if interrupted:
        raise interrupted
