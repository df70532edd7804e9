"""All the code that Temporal replays. A change to the commands it gives needs `workflow.patched`.

A run's workflow is an inbox, a timer, and a loop that carries out each batch's result. It knows no
machine: steps are taken in a local activity whose recorded results a replay reads, so a user's code
can change under an open run. A child's workflow only runs that child's tasks.
"""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from functools import partial
from itertools import chain, islice
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy, SearchAttributeKey
from temporalio.exceptions import ApplicationError, FailureError, WorkflowAlreadyStartedError

from clickpen.core.snapshot import SEPARATOR, parent_of, root_of
from clickpen.store.errors import Unreadable
from clickpen.temporal import payloads
from clickpen.temporal.payloads import Batch, BatchResult, InboxItem, RunInput, TaskCommand

BATCH_ITEMS = 100
PAYLOAD_CHARS = 200_000  # of inbox items in one payload
MAX_UNCOMMITTED = 1_000_000  # characters of records. A workflow task must end before it has 4 MB.
MAX_BATCHES = 4  # in one workflow task, whose work is discarded if 100 events arrive during it
MAX_SENDING = 50  # children signalled at once. Each adds an event, and 100 fail a workflow task.
MAX_CONCURRENT = 1_000  # activities, and child workflows. Temporal refuses over 2,000 of either.

MAX_EVENTS, MAX_BYTES, MAX_SIGNALS = 51_200, 50e6, 10_000  # Temporal's defaults for one history
# These are fractions of a full history, which can continue as new only when no activity runs.
# From LONG, new tasks wait DRAIN_TIMEOUT for the running ones and then start anyway. From
# NEARLY_FULL, the running ones are cancelled after that wait. At FULL they are cancelled at once.
LONG, NEARLY_FULL, FULL = 0.3, 0.7, 0.8

# These are in seconds.
DRAIN_TIMEOUT = 60
RETRY_DELAY = 2
WIND_UP_TIMEOUT = 15  # An ended run waits this long for each of its cancelled tasks.
IDLE_TIMEOUT = 60  # An idle child's workflow then ends, until the child has work again.
MAX_CHECK_INTERVAL = 3_600
MAX_TIMER = 365 * 86_400

_RETRY_FOREVER: dict[str, Any] = {
    "start_to_close_timeout": timedelta(minutes=10),
    "retry_policy": RetryPolicy(maximum_interval=timedelta(seconds=10)),
}


@workflow.defn(name=payloads.RUN_WORKFLOW)
class RunWorkflow:
    @workflow.init
    def __init__(self, input: RunInput) -> None:
        self._id, self._lease, self._inbox = workflow.info().workflow_id, input.lease, input.mail
        self._scheduler = ActivityScheduler(input.lease, self._inbox.append)
        self._children = ChildDispatcher(input, self._inbox.append, self._children_paused)
        self._latest, self._memo = input.turned, input.turned.memo or {}
        self._records: list[str] = []
        self._loaded = False  # True if this worker should have the run loaded.
        self._uncommitted = 0
        self._timer: tuple[float, asyncio.Task[None]] | None = None
        self._fired_at: float | None = None

    @workflow.signal(name=payloads.INBOX_SIGNAL)
    def receive(self, *arguments: Any) -> None:
        """Take untyped arguments: the SDK converts types too slowly for a backlog of thousands."""
        self._scheduler.signals += 1
        for item in payloads.parse_items(arguments):
            self._inbox.append(item)
            if item.kind in ("finished", "lost"):
                self._children.mark_reported(item.key)

    @workflow.run
    async def run(self, input: RunInput) -> None:
        loop = asyncio.create_task(self._loop())
        while not loop.done():
            try:
                await asyncio.shield(loop)
            except asyncio.CancelledError:
                self._inbox.append(InboxItem("cancel"))
        if next_input := loop.result():
            workflow.continue_as_new(next_input, memo=self._memo)
        if self._memo["status"] == "failed":
            raise ApplicationError(self._memo["error"], type="clickpen", non_retryable=True)

    async def _loop(self) -> RunInput | None:
        """Return the input with which to continue as new, or None once the run has ended."""
        await self._apply(self._latest)
        while True:
            if self._may_continue_as_new():
                await self._run_batch(checkpoint=True)
                if self._may_continue_as_new():
                    return self._next_input()
            self._scheduler.launch()
            self._children.launch()
            if not self._is_ready():
                timeout = WIND_UP_TIMEOUT if self._latest.over else None
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(self._is_ready, timeout=timeout)
                self._uncommitted = 0
            if self._inbox or self._fired_at is not None:
                await self._run_batch()
            elif self._latest.over:
                return None

    def _is_ready(self) -> bool:
        if self._latest.over and not (self._latest.busy or self._children.sending):
            return True
        return bool(self._inbox) or self._fired_at is not None or self._may_continue_as_new()

    def _children_paused(self) -> bool:
        if self._inbox and self._inbox[0].kind == "clash":
            return True  # A child whose name is taken must do no work.
        limit = FULL if self._scheduler.running else LONG  # Pause so that this history can end.
        return not self._latest.over and self._scheduler.fullness() >= limit

    def _may_continue_as_new(self) -> bool:
        return (
            self._scheduler.should_continue_as_new()
            and not (self._latest.over or self._children.sending)
            and count_fitting(self._inbox) == len(self._inbox)
        )

    def _next_input(self) -> RunInput:
        queued = list(chain(self._scheduler.queued.values(), *self._children.queued.values()))
        unreported = list(chain(*self._children.unreported.values()))
        return RunInput(replace(self._latest, orders=queued), self._lease, self._inbox, unreported)

    async def _run_batch(self, checkpoint: bool = False) -> None:
        if self._uncommitted >= MAX_UNCOMMITTED:
            await self._run_outbox("[]")  # This forces a commit. A timer would take a second.
        fired_at, self._fired_at = self._fired_at or 0, None
        items = [] if checkpoint else self._inbox[:BATCH_ITEMS]
        batch = Batch(self._id, items, self._latest.mark, [], fired_at, checkpoint)
        while True:
            batch.records = [] if self._loaded else self._records
            result: BatchResult = await workflow.execute_local_activity(
                payloads.STEP_ACTIVITY, batch, result_type=BatchResult, **_RETRY_FOREVER
            )
            self._loaded = not result.problem
            if self._loaded:
                break
            if result.problem != payloads.NOT_LOADED and not workflow.unsafe.is_replaying():
                raise Unreadable(
                    result.problem
                )  # Only the workflow task fails, so another worker tries.
        del self._inbox[: result.took]
        size = len(result.body) + 2 * len(result.errands)
        self._uncommitted += max(MAX_UNCOMMITTED // MAX_BATCHES, size)
        if result.memo and result.memo != self._memo:
            self._memo = result.memo
            workflow.upsert_memo(result.memo)
            self._update_search_attributes()
        await self._apply(result)

    def _update_search_attributes(self) -> None:
        """Update only those that the run started with, since a namespace need not have them."""
        current, changes = workflow.info().typed_search_attributes, []
        for name, value in payloads.search_attributes(self._memo).items():
            if current.get(key := SearchAttributeKey.for_keyword(name), value) != value:
                changes.append(key.value_set(value))
        if changes and workflow.patched("search-attributes"):
            workflow.upsert_search_attributes(changes)

    async def _apply(self, result: BatchResult) -> None:
        self._latest = result
        self._records.append(result.body)
        if result.errands:
            await self._run_outbox(result.errands)
        for command in result.orders:
            target = self._scheduler if parent_of(command.key) == self._id else self._children
            target.submit(command)
        self._set_timer()

    async def _run_outbox(self, outbox: str) -> None:
        self._uncommitted = 0
        self._inbox[:0] = await workflow.execute_activity(
            payloads.OUTBOX_ACTIVITY,
            args=[self._id, outbox],
            result_type=list[InboxItem],
            task_queue=workflow.info().task_queue + payloads.OUTBOX_QUEUE_SUFFIX,
            heartbeat_timeout=timedelta(seconds=self._lease),
            **_RETRY_FOREVER,
        )

    def _set_timer(self) -> None:
        """Keep one timer, replaced only by an earlier one, so most timeouts add no events."""
        if (due := self._latest.wake) is None or (self._timer and self._timer[0] <= due):
            return
        if due <= workflow.time():
            self._fired_at = due
            return
        if self._timer:
            self._timer[1].cancel()
        due = min(due, workflow.time() + MAX_TIMER)
        self._timer = due, asyncio.create_task(self._run_timer(due, due - workflow.time()))

    async def _run_timer(self, due: float, seconds: float) -> None:
        await workflow.sleep(max(seconds, 0.001))
        self._timer = None
        if self._latest.wake is not None and self._latest.wake <= due:
            self._fired_at = due
        else:
            self._set_timer()


@workflow.defn(name=payloads.CHILD_WORKFLOW)
class ChildWorkflow:
    @workflow.init
    def __init__(self, input: payloads.ChildInput) -> None:
        self._reports: list[InboxItem] = []
        self._scheduler = ActivityScheduler(input.lease, self._reports.append)
        self._ending = False
        self.receive(input.orders)

    @workflow.signal(name=payloads.COMMANDS_SIGNAL)
    def receive(self, commands: list[TaskCommand]) -> None:
        self._scheduler.signals += 1
        for command in commands:
            self._ending = self._ending or command.key.endswith(SEPARATOR)
            self._scheduler.submit(command)
        self._signalled = True

    @workflow.run
    async def run(self, input: payloads.ChildInput) -> None:
        scheduler, root = self._scheduler, root_of(workflow.info().workflow_id)
        while True:
            self._signalled = False
            if scheduler.should_continue_as_new() and not self._reports:
                if not scheduler.queued:
                    return
                workflow.continue_as_new(replace(input, orders=list(scheduler.queued.values())))
            scheduler.launch()
            if reports := self._reports[: count_fitting(self._reports) or 1]:
                del self._reports[: len(reports)]
                if not await _signal(root, payloads.INBOX_SIGNAL, reports):
                    self._ending = True
                    scheduler.cancel(*scheduler.queued, *scheduler.running)
            elif scheduler.running:
                await workflow.wait_condition(lambda: self._signalled or bool(self._reports))
            elif self._ending:
                return
            else:
                with contextlib.suppress(TimeoutError):
                    await workflow.wait_condition(lambda: self._signalled, timeout=IDLE_TIMEOUT)
                if not self._signalled:
                    return


@workflow.defn(name=payloads.NAME_WORKFLOW)
class NameWorkflow:
    """Reserves a name, because Temporal lets only one open workflow have an id."""

    @workflow.run
    async def run(self) -> None:
        await workflow.wait_condition(lambda: False)


class ActivityScheduler:
    """Runs tasks as activities, and reports each task once, as `finished` or `lost`."""

    def __init__(self, lease: float, report: Callable[[InboxItem], None]) -> None:
        self._lease, self._report = timedelta(seconds=lease), report
        self.queued: dict[str, TaskCommand] = {}
        self.running: dict[str, asyncio.Task[InboxItem]] = {}
        self.signals = 0  # received in this history
        self._cancelling: set[str] = set()
        self._drain_timer: asyncio.Task[None] | None = None
        self._drain_expired = False

    def should_continue_as_new(self) -> bool:
        suggested = workflow.info().is_continue_as_new_suggested()
        return not self.running and (suggested or self.fullness() >= LONG)

    def fullness(self) -> float:
        """Signals need no safety margin, because at their limit Temporal only refuses senders."""
        info = workflow.info()
        events, size = info.get_current_history_length(), info.get_current_history_size()
        return max(events / MAX_EVENTS, size / MAX_BYTES, self.signals / MAX_SIGNALS * FULL)

    def submit(self, command: TaskCommand) -> None:
        if command.stop:
            self.cancel(command.key)
        else:
            self.queued[command.key] = command

    def cancel(self, *keys: str) -> None:
        for key in keys:
            if self.queued.pop(key, None):
                self._report(InboxItem("lost", key=key))
            elif key in self.running and key not in self._cancelling:
                self._cancelling.add(key)
                self.running[key].cancel()

    def launch(self) -> None:
        if self.fullness() >= FULL:
            self.cancel(*self.running)
        if self.fullness() < (NEARLY_FULL if self._drain_expired and self.running else LONG):
            for key in list(islice(self.queued, MAX_CONCURRENT - len(self.running))):
                task = self.running[key] = asyncio.create_task(self._run(self.queued.pop(key)))
                task.add_done_callback(partial(self._on_done, key))
        elif self.queued and self.running and not self._drain_timer:
            self._drain_timer = asyncio.create_task(self._run_drain_timer())

    async def _run_drain_timer(self) -> None:
        await workflow.sleep(DRAIN_TIMEOUT)
        self._drain_timer = None
        if self.fullness() < NEARLY_FULL:
            self._drain_expired = True
            self.launch()
        elif self.queued:
            self.cancel(*self.running)

    async def _run(self, command: TaskCommand) -> InboxItem:
        while True:
            report: InboxItem | None = await workflow.execute_activity(
                payloads.TASK_ACTIVITY,
                command,
                result_type=InboxItem | None,  # type: ignore[arg-type]
                activity_id=command.key,
                summary=command.name,
                start_to_close_timeout=timedelta(days=3650),  # The machine times its own tasks.
                heartbeat_timeout=self._lease,
                retry_policy=RetryPolicy(maximum_attempts=1),  # The engine decides what repeats.
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            )
            if report or command.key in self._cancelling:
                return report or InboxItem("lost", key=command.key)
            await workflow.sleep(RETRY_DELAY)  # That worker could not start the task.

    def _on_done(self, key: str, task: asyncio.Task[InboxItem]) -> None:
        del self.running[key]
        self._cancelling.discard(key)
        lost = task.cancelled() or task.exception()
        self._report(InboxItem("lost", key=key) if lost else task.result())


class ChildDispatcher:
    """Sends task commands to children's workflows, and starts those workflows on demand.

    A child's workflow ends by itself only after the root has all its reports. So if the workflow
    is gone, its unreported tasks are lost.
    """

    def __init__(
        self, input: RunInput, report: Callable[[InboxItem], None], paused: Callable[[], bool]
    ) -> None:
        self._lease, self._report, self._paused = input.lease, report, paused
        self.unreported: dict[str, dict[str, None]] = {}  # an ordered set of task keys, by child
        self.queued: dict[str, list[TaskCommand]] = {}  # An empty list probes the child's workflow.
        self.sending: dict[str, asyncio.Task[None]] = {}
        self._started: dict[str, asyncio.Future[None]] = {}  # by this history, and still open
        self._checker: asyncio.Task[None] | None = None
        for key in input.owed:
            self.unreported.setdefault(parent_of(key), {})[key] = None

    def submit(self, command: TaskCommand) -> None:
        key, run = command.key, parent_of(command.key)
        queued = self.queued.pop(run, [])
        if not command.stop or key in self.unreported.get(run, ()):
            queued.append(command)
        elif not key.endswith(SEPARATOR):
            if unsent := [other for other in queued if other.key == key and not other.stop]:
                queued.remove(unsent[0])
                self._report(InboxItem("lost", key=key))
        elif self._may_exist(run):
            queued.append(command)
        if queued:
            self.queued[run] = queued

    def mark_reported(self, key: str) -> None:
        if key in (keys := self.unreported.get(run := parent_of(key), {})):
            del keys[key]
            if not keys:
                del self.unreported[run]

    def launch(self) -> None:
        if self._paused():
            return
        for run in list(self.queued):
            if len(self.sending) >= MAX_SENDING:
                break
            has_room = len(self._started) + len(self.sending) < MAX_CONCURRENT
            if run not in self.sending and (has_room or self._may_exist(run)):
                self._dispatch(run, self.queued.pop(run))
        if not self._checker and self._unwatched():
            self._checker = asyncio.create_task(self._check_unwatched())

    def _may_exist(self, run: str) -> bool:
        return run in self._started or run in self.unreported or run in self.sending

    def _unwatched(self) -> list[str]:
        """List busy children that an earlier history started. Temporal won't report their end."""
        return [id for id in self.unreported if id not in self._started and id not in self.sending]

    async def _check_unwatched(self) -> None:
        interval = self._lease
        while self._unwatched():
            await workflow.sleep(interval)
            interval = min(2 * interval, MAX_CHECK_INTERVAL)
            for run in self._unwatched():
                self.queued.setdefault(run, [])
            self.launch()
            await workflow.wait_condition(lambda: not self.sending)
        self._checker = None

    def _dispatch(self, run: str, commands: list[TaskCommand]) -> None:
        may_exist, earlier = self._may_exist(run), list(self.unreported.get(run, ()))
        for command in commands:
            if not command.stop:
                self.unreported.setdefault(run, {})[command.key] = None
        self.sending[run] = asyncio.create_task(self._send(run, commands, may_exist, earlier))

    async def _send(
        self, run: str, commands: list[TaskCommand], may_exist: bool, earlier: list[str]
    ) -> None:
        while not (may_exist and await _signal(run, payloads.COMMANDS_SIGNAL, commands)):
            for key in earlier:
                if key in self.unreported.get(run, ()):
                    self.mark_reported(key)
                    self._report(InboxItem("lost", key=key))
            if all(command.stop for command in commands):
                break
            may_exist = True
            with contextlib.suppress(WorkflowAlreadyStartedError):
                child = self._started[run] = await workflow.start_child_workflow(
                    payloads.CHILD_WORKFLOW,
                    payloads.ChildInput(self._lease, commands),
                    id=run,
                    parent_close_policy=workflow.ParentClosePolicy.ABANDON,  # for continue-as-new
                )
                child.add_done_callback(partial(self._on_child_done, run))
                break
        del self.sending[run]
        self.launch()

    def _on_child_done(self, run: str, child: asyncio.Future[None]) -> None:
        if child.cancelled():
            return
        child.exception()
        if self._started.get(run) is child:
            del self._started[run]
            if run in self.unreported:
                self.queued.setdefault(run, [])
            self.launch()


def count_fitting(items: list[InboxItem]) -> int:
    """Return how many of the leading items fit in one payload."""
    size = 0
    for count, item in enumerate(items):
        if (size := size + 200 + len(item.body) + len(str(item.progress))) > PAYLOAD_CHARS:
            return count
    return len(items)


async def _signal(id: str, name: str, value: object) -> bool:
    """Signal a workflow. Return False if it does not exist."""
    while True:
        try:
            await workflow.get_external_workflow_handle(id).signal(name, value)
            return True
        except FailureError as error:
            if "not found" in error.message:
                return False
            await workflow.sleep(RETRY_DELAY)  # Its history has reached the limit on signals.
