"""The activity that runs one attempt at a task.

The task's arguments are read from the run's history, so no chain is copied into its command.
Progress travels with the heartbeat, which adds no event to the history.
"""

import asyncio
import contextlib
import threading
import time
from collections import OrderedDict, deque
from dataclasses import dataclass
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
from clickpen.core.updates import PartialOutput, Tagged
from clickpen.runtime.clients import Clients
from clickpen.runtime.logs import log
from clickpen.runtime.process import run_task, wait_cancelled
from clickpen.store.codec import Codec, codec_of
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.row_writer import storable_signal
from clickpen.temporal.client import TemporalClient
from clickpen.temporal.history import PROGRESS_INTERVAL, SUPERSEDED, HistoryReader
from clickpen.temporal.payloads import TASK_ACTIVITY, InboxItem, ProgressWindow, TaskCommand
from clickpen.temporal.record import ResultWriter, find_task
from clickpen.temporal.step_activity import MAX_LOADED, OwnerCheck

HEARTBEAT_INTERVAL = 1.0  # seconds, without progress. A cancellation arrives in the response.
WINDOW_SECONDS, WINDOW_CHARS = 3.0, 32_000  # how much progress a subscriber can still get


@dataclass(slots=True)
class _BufferedValue:
    time: float
    text: str | None

    def clear(self) -> int:
        """Drop the text, and return its length."""
        size, self.text = len(self.text or ""), SUPERSEDED
        return size


class ProgressBuffer:
    """A task's latest progress values, as text. An unstorable value is None.

    A `Tagged` value's JSON follows the name of its kind and a space. Only the latest partial output
    is kept, and only if it is small, so that partial outputs never push out the answer's text.
    """

    def __init__(self, codec: Codec) -> None:
        self._codec, self._lock = codec, threading.Lock()
        self._items: deque[_BufferedValue] = deque()
        self._partial = _BufferedValue(0, SUPERSEDED)
        self._size = self.count = 0

    def add(self, value: object) -> None:
        text, items = None, self._items
        kind, value = (value.kind, value.value) if type(value) is Tagged else (None, value)
        with contextlib.suppress(Unstorable):
            text = (f"{kind.__name__} " if kind else "") + self._codec.dumps(value)
        if kind is PartialOutput and len(text or "") > WINDOW_CHARS // 2:
            return
        with self._lock:
            items.append(item := _BufferedValue(now := time.monotonic(), text))
            self._size, self.count = self._size + len(text or "") + 5, self.count + 1
            if kind is PartialOutput:
                self._size -= self._partial.clear()
                self._partial = item
            while items and (self._size > WINDOW_CHARS or items[0].time < now - WINDOW_SECONDS):
                self._size -= items.popleft().clear() + 5

    def window(self) -> ProgressWindow | None:
        with self._lock:
            texts = [item.text for item in self._items]
            return [self.count - len(texts), *texts] if self.count else None


class TaskActivity:
    def __init__(
        self, client: TemporalClient, machine: AnyMachine, clients: Clients, check: OwnerCheck
    ) -> None:
        self._clients, self._check = clients, check
        self._client, self._machine, self._codec = client, machine, codec_of(machine)
        self._histories: OrderedDict[str, HistoryReader] = OrderedDict()
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._trees: WeakKeyDictionary[HistoryReader, RunTree] = WeakKeyDictionary()
        self._idempotent: set[asyncio.Task[Any]] = set()
        self._draining = False

    def drain(self) -> None:
        """Cancel the tasks that another worker can run again, and start no more."""
        self._draining = True
        for work in self._idempotent:
            work.cancel()

    @activity.defn(name=TASK_ACTIVITY)
    async def run(self, command: TaskCommand) -> InboxItem | None:
        """Return the task's report, or None if it did not start and another worker may try."""
        progress, sent, last_beat = ProgressBuffer(self._codec), 0, time.monotonic()
        interval = min(HEARTBEAT_INTERVAL, self._client.lease / 4)
        name = f"{command.key} {command.name}"
        work = asyncio.create_task(self._attempt(command, progress), name=name)
        try:
            while not (await asyncio.wait([work], timeout=PROGRESS_INTERVAL))[0]:
                if progress.count > sent or time.monotonic() - last_beat > interval:
                    sent, last_beat = progress.count, time.monotonic()
                    activity.heartbeat(progress.window())
        except asyncio.CancelledError:
            work.cancel()
            await wait_cancelled([work])
        if work.done() and not work.cancelled():
            return work.result()
        return InboxItem("lost", key=command.key)

    async def _attempt(self, command: TaskCommand, progress: ProgressBuffer) -> InboxItem | None:
        key = command.key
        try:
            if not ((history := await self._history(command)) and history.is_alive(parent_of(key))):
                return InboxItem("lost", key=key)
            tree = self._tree(history, key)
        except (StoreError, Unreadable) as error:
            log.warning("the task %s is left to another worker: %s", key, error)
            return None
        run, work = tree.runs.get(parent_of(key)), asyncio.current_task()
        if not (work and run and (found := find_task(run, key))):  # The run has cancelled the task.
            return InboxItem("lost", key=key)
        if self._draining:
            return None
        name, (task, frame) = key.rpartition(".")[0], found
        if task.idempotent:
            self._idempotent.add(work)
            work.add_done_callback(self._idempotent.discard)
        if run.id != history.id:
            watcher = self._client.background(_cancel_when_closed(history, work))
            work.add_done_callback(lambda _: watcher.cancel())
        effect = start_effect(blueprint(self._machine), frame, work_id_of(name), name, task)
        writer = ResultWriter(self._codec, effect.args)
        tracer = tracing.trace_run(tree, history.reader.trace)
        outcome = await _call(run, effect, progress, tracer, self._clients)
        finished = Finished(effect.id, outcome, effect.attempt)
        body = await self._encode(command, finished, writer, len(history.metadata["tasks"]))
        return InboxItem("finished", "", body, key, time.time(), progress=progress.window())

    async def _encode(self, task: TaskCommand, signal: Finished, writer: Codec, tasks: int) -> str:
        run, what = root_of(task.key), f"the result of the task {task.name}"
        while True:
            try:
                text = writer.dumps(storable_signal(self._machine, signal))
                return await self._client.blobs.put(run, text, what, tasks)
            except Unstorable as error:
                signal = Finished(signal.id, Failed(error), signal.attempt)
            except StoreError as error:
                log.error("%s waits for the store: %s", what, error)
                await asyncio.sleep(HEARTBEAT_INTERVAL)

    async def _history(self, command: TaskCommand) -> HistoryReader | None:
        """Return the run's history, read as far as the command, or None if the run is gone."""
        id = root_of(command.key)
        async with self._locks.setdefault(id, asyncio.Lock()):  # A run's tasks share one read.
            if history := self._histories.get(id):
                self._histories.move_to_end(id)
                await history.read_until(lambda: history and history.reader.step >= command.step)
                # If the history is closed or lacks the task, the workflow may have been reset.
                has_task = history.metadata["tasks"].get(command.key) == command.mark
                if has_task and not history.closed:
                    return history
            try:
                history = self._histories[id] = await HistoryReader.open(self._client, id)
            except Unreadable:
                raise
            except LookupError:
                return None
            if len(self._histories) > MAX_LOADED:
                self._histories.popitem(last=False)
            return history

    def _tree(self, history: HistoryReader, key: str) -> RunTree:
        """Load the task's run, and its ancestors if spans need them. One step's tasks share it."""
        tree, run = self._trees.get(history), parent_of(key)
        if not (tree and find_task(tree.runs.get(run), key)):
            runs = [*lineage(run)][::-1] if tracing.tracer else [run]
            self._check(tree := history.load_runs(self._machine, runs), history.reader)
            self._trees[history] = tree
        return tree


async def _cancel_when_closed(history: HistoryReader, work: asyncio.Task[Any]) -> None:
    """Cancel a child's task when the root closes, since a terminated root cannot signal it."""
    while not history.closed:
        await asyncio.sleep(HEARTBEAT_INTERVAL)
        with contextlib.suppress(StoreError):
            await history.read_until(lambda: False)
    work.cancel()


async def _call(
    run: Snapshot,
    effect: StartTask,
    progress: ProgressBuffer,
    tracer: tracing.RunTracer | None,
    clients: Clients,
) -> Done | Failed:
    if tracer:
        tracer.record([(run, effect)])
    traced = tracer.perform(effect) if tracer else None
    outcome = await run_task(run.id, run.context, effect, progress.add, traced, clients)
    if tracer:
        tracer.leave("unloaded")
    if isinstance(outcome, Failed):
        if (work := asyncio.current_task()) and work.cancelling():
            raise asyncio.CancelledError from outcome.error
        log.info("the task %s failed", effect.key, exc_info=outcome.error)  # the only traceback
    return outcome
