"""The activity that runs one attempt at a task.

Its order has no arguments: they are read from the run's history, so no chain is copied there.
Progress goes out with the heartbeat, which is no event either.
"""

from __future__ import annotations

import asyncio
import contextlib
import threading
import time
from collections import OrderedDict, deque
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from temporalio import activity

from clickpen import tracing
from clickpen.core.blueprint import blueprint
from clickpen.core.effects import StartTask
from clickpen.core.errors import Unstorable
from clickpen.core.events import Done, Failed
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import RunTree
from clickpen.core.signals import Finished
from clickpen.core.snapshot import Snapshot, lineage, parent_of, root_of
from clickpen.core.step_state import work_id_of
from clickpen.core.tasks import start_effect
from clickpen.runtime.logs import log
from clickpen.runtime.process import run_task, wait_cancelled
from clickpen.store.codec import Codec, codec_of
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.row_writer import storable_signal
from clickpen.temporal.link import Link
from clickpen.temporal.results import Writer
from clickpen.temporal.sitting import task_of
from clickpen.temporal.steps import LOADED
from clickpen.temporal.tail import Tail
from clickpen.temporal.wire import TASK, Order, Post, Window
from clickpen.tracing import RunTracer, trace_run

TICK = 0.1  # seconds between heartbeats that have progress
BEAT = 1.0  # between others. A cancellation comes as the answer to one
RECENT, ROOM = 3.0, 32_000  # seconds and characters of progress that a subscriber can still get


class Recent:
    """A task's latest progress. A value that cannot be written is None."""

    def __init__(self, codec: Codec) -> None:
        self._codec, self._lock = codec, threading.Lock()
        self._items: deque[tuple[float, str | None]] = deque()
        self._size = self.count = 0

    def add(self, value: object) -> None:
        text = None
        with contextlib.suppress(Unstorable):
            text = self._codec.dumps(value)
        with self._lock:
            self._items.append((now := time.monotonic(), text))
            self._size, self.count = self._size + len(text or "") + 5, self.count + 1
            while self._items and (self._size > ROOM or self._items[0][0] < now - RECENT):
                self._size -= len(self._items.popleft()[1] or "") + 5

    def window(self) -> Window | None:
        with self._lock:
            texts = [text for _, text in self._items]
            return [self.count - len(texts), *texts] if self.count else None


class Tasks:
    def __init__(self, link: Link, machine: AnyMachine) -> None:
        self._link, self._machine, self._codec = link, machine, codec_of(machine)
        self._tails: OrderedDict[str, Tail] = OrderedDict()
        self._reading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._trees: WeakKeyDictionary[Tail, RunTree] = WeakKeyDictionary()
        self._repeatable: set[asyncio.Task[Any]] = set()
        self._leaving = False

    def leave(self) -> None:
        """Give up the tasks that another worker can run again, and begin no more."""
        self._leaving = True
        for work in self._repeatable:
            work.cancel()

    @activity.defn(name=TASK)
    async def run(self, order: Order) -> Post | None:
        """None if the task was not begun, so that another worker may try."""
        recent, beaten, last = Recent(self._codec), 0, time.monotonic()
        work = asyncio.create_task(self._work(order, recent), name=f"{order.key} {order.name}")
        try:
            while not (await asyncio.wait([work], timeout=TICK))[0]:
                if recent.count > beaten or time.monotonic() - last > min(
                    BEAT, self._link.lease / 4
                ):
                    beaten, last = recent.count, time.monotonic()
                    activity.heartbeat(recent.window())
        except asyncio.CancelledError:
            work.cancel()
            await wait_cancelled([work])
        return work.result() if work.done() and not work.cancelled() else _lost(order)

    async def _work(self, order: Order, recent: Recent) -> Post | None:
        try:
            if not ((tail := await self._tail(order)) and tail.has(parent_of(order.key))):
                return _lost(order)
            tree = self._tree(tail, order.key)
        except (StoreError, Unreadable) as error:
            log.warning("the task %s is left to another worker: %s", order.key, error)
            return None
        run, work = tree.runs[parent_of(order.key)], asyncio.current_task()
        if not (work and (found := task_of(run, order.key))):  # it has been cancelled
            return _lost(order)
        if self._leaving:
            return None
        if found[0].idempotent:
            self._repeatable.add(work)
            work.add_done_callback(self._repeatable.discard)
        if run.id != tail.id:
            watching = self._link.poll(_cancel_at_end(tail, work))
            work.add_done_callback(lambda _: watching.cancel())
        name, (task, frame) = order.key.rpartition(".")[0], found
        effect = start_effect(blueprint(self._machine), frame, work_id_of(name), name, task)
        writer = Writer(self._codec, effect.args)
        outcome = await _call(run, effect, recent, trace_run(tree, tail.reader.trace))
        finished = Finished(effect.id, outcome, effect.attempt)
        body = await self._written(order, finished, writer, len(tail.book["tasks"]))
        return Post("finished", "", body, order.key, time.time(), progress=recent.window())

    async def _written(self, order: Order, signal: Finished, writer: Codec, tasks: int) -> str:
        run, what = root_of(order.key), f"the result of the task {order.name}"
        while True:
            try:
                text = writer.dumps(storable_signal(self._machine, signal))
                return await self._link.shelf.put(run, text, what, tasks)
            except Unstorable as error:
                signal = Finished(signal.id, Failed(error), signal.attempt)
            except StoreError as error:
                log.error("%s waits for the store: %s", what, error)
                await asyncio.sleep(BEAT)

    async def _tail(self, order: Order) -> Tail | None:
        """The task's run, read as far as its order."""
        id = root_of(order.key)
        async with self._reading.setdefault(id, asyncio.Lock()):  # once for all its tasks
            if tail := self._tails.get(id):
                self._tails.move_to_end(id)
                await tail.until(lambda: tail and tail.reader.step >= order.step)
            # One that is closed, or does not have the order, may be of a history that was reset.
            if not tail or tail.closed or tail.book["tasks"].get(order.key) != order.mark:
                try:
                    tail = self._tails[id] = await Tail.open(self._link, id)
                except Unreadable:
                    raise
                except LookupError:
                    return None
                if len(self._tails) > LOADED:
                    self._tails.popitem(last=False)
            return tail

    def _tree(self, tail: Tail, key: str) -> RunTree:
        """The task's run, and for its spans those above it. The tasks of one step share it."""
        tree, run = self._trees.get(tail), parent_of(key)
        if not (tree and task_of(tree.runs.get(run), key)):
            runs = [*lineage(run)][::-1] if tracing.tracer else [run]
            tree = self._trees[tail] = tail.some(self._machine, runs)
        return tree


async def _cancel_at_end(tail: Tail, work: asyncio.Task[Any]) -> None:
    """A root that is terminated tells its children's workflows nothing."""
    while not tail.closed:
        await asyncio.sleep(BEAT)
        with contextlib.suppress(StoreError):
            await tail.until(lambda: False)
    work.cancel()


async def _call(
    run: Snapshot, effect: StartTask, recent: Recent, run_tracer: RunTracer | None
) -> Done | Failed:
    if run_tracer:
        run_tracer.record([(run, effect)])
    traced = run_tracer.perform(effect) if run_tracer else None
    outcome = await run_task(run.id, run.context, effect, recent.add, traced)
    if run_tracer:
        run_tracer.leave("unloaded")
    if isinstance(outcome, Failed):
        if (work := asyncio.current_task()) and work.cancelling():
            raise asyncio.CancelledError from outcome.error
        log.info("the task %s failed", effect.key, exc_info=outcome.error)  # no other traceback
    return outcome


def _lost(order: Order) -> Post:
    return Post("lost", key=order.key)
