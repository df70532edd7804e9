"""`TemporalRuntime`, its backend, and the address by which a `Ref` reaches a run on Temporal."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from functools import partial
from weakref import WeakSet, WeakValueDictionary

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from clickpen.core import registry
from clickpen.core.actions import Duration, checked_name, seconds
from clickpen.core.approvals import Approval, Decision
from clickpen.core.errors import NameTaken, NotRunning
from clickpen.core.events import Cast, Done, Failed, Info
from clickpen.core.lifecycle import not_running
from clickpen.core.machine import AnyMachine
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.run_tree import RunEffect, RunTree
from clickpen.core.snapshot import SEPARATOR, root_of
from clickpen.runtime.catalog import MachineCatalog
from clickpen.runtime.clients import Clients, Provide
from clickpen.runtime.logs import log
from clickpen.runtime.process import Host
from clickpen.runtime.runtime import Runtime
from clickpen.runtime.schedules import Schedule
from clickpen.runtime.stream import ReplyFuture, unwrap
from clickpen.runtime.view import ViewAddress
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.inbox import InboxMessage
from clickpen.store.load import check_same_start, load_tree
from clickpen.store.row_reader import RowReader
from clickpen.store.store import Store
from clickpen.temporal import payloads, retry, visibility
from clickpen.temporal.client import BlobStore, TemporalClient, closed_error, connect
from clickpen.temporal.history import PROGRESS_INTERVAL, HistoryReader, TemporalView
from clickpen.temporal.outbox_activity import OutboxActivity, claim_names, find_claim
from clickpen.temporal.step_activity import MAX_LOADED, BatchRunner, StepActivity, offload
from clickpen.temporal.store import TemporalStore, one_run_of_each_queue
from clickpen.temporal.task_activity import TaskActivity
from clickpen.temporal.workflows import MAX_CONCURRENT, ChildWorkflow, NameWorkflow, RunWorkflow

SEARCH_INTERVAL = 30  # seconds between searches for the queues of machines' former names


class TemporalRuntime(Runtime):
    """Use as `async with TemporalRuntime("localhost:7233", machines=[...]) as runtime`.

    Args:
        cluster: An address, or your own client. The default is the address in the SDK's settings.
        machines: The machines whose runs this runtime starts and carries on. Each has a task
            queue, named after its class, or after its key if this is a dict.
        store: A SQLite file or `postgresql://` URL for large values, the same in every process.
        task_queue: The prefix of the task queues' names. The default is `$CLICKPEN_TASK_QUEUE`,
            or else "clickpen".
        work: False makes this a client, which leaves all steps and tasks to other processes.
        lease: How long a task's worker may be silent before the task counts as lost.
        grace: How long closing waits for tasks that are not safe to repeat.
        provide: The clients for `Live[...]` parameters, as for a `Runtime`. Only workers use them.
        schedules: The flows to start at set times, each of which must be among `machines`.
    """

    def __init__(
        self,
        cluster: str | Client | None = None,
        *,
        machines: Iterable[AnyMachine] | Mapping[str, AnyMachine] = (),
        store: str | os.PathLike[str] | None = None,
        task_queue: str | None = None,
        work: bool = True,
        lease: Duration = 10,
        grace: Duration = 20,
        provide: Provide | None = None,
        schedules: Iterable[Schedule] = (),
    ) -> None:
        super().__init__(lease=lease, grace=grace, provide=provide, schedules=schedules)
        if seconds(lease) < 1:
            raise ValueError("on Temporal, a lease is at least a second")
        self._cluster, self._store_location, self._catalog = (
            cluster,
            store,
            MachineCatalog(machines),
        )
        self._machines = self._catalog.served
        if self._scheduler:
            if not work:
                raise ValueError("schedules are for workers: give them to a runtime with work=True")
            self._catalog = MachineCatalog(self._scheduler.with_record(self._machines))
        task_queue = task_queue or os.environ.get("CLICKPEN_TASK_QUEUE") or "clickpen"
        self._queue_prefix = checked_name(task_queue, "a task queue's name")
        self._runs_tasks = work and bool(self._machines)

    async def _open_backend(self, clients: Clients) -> TemporalBackend:
        if self._runs_tasks:
            clients.check(self._catalog.served.values())
        cluster, (lease, grace) = self._cluster, self._lease_and_grace
        sdk = cluster if isinstance(cluster, Client) else await connect(cluster)
        store = None if self._store_location is None else Store(self._store_location, create=True)
        client = TemporalClient(sdk, BlobStore(store), self._queue_prefix, lease)
        with client.rpc_errors():  # Fail early if the namespace does not exist.
            request = DescribeNamespaceRequest(namespace=sdk.namespace)
            await sdk.workflow_service.describe_namespace(request, retry=True)
        client.indexed = await visibility.has_search_attributes(sdk)
        async with contextlib.AsyncExitStack() as on_error:
            if store:
                await on_error.enter_async_context(store)
            backend = TemporalBackend(client, self._catalog)
            backend.host.clients = clients
            if self._runs_tasks:
                backend.start_workers(grace)
            on_error.pop_all()
        return backend


class TemporalBackend:
    """Starts and finds runs, and owns this process's Temporal workers."""

    def __init__(self, client: TemporalClient, catalog: MachineCatalog) -> None:
        self.client, self.catalog = client, catalog
        self.host, self.store, self.closing = Host(), TemporalStore(client), False
        self._latest_views: WeakValueDictionary[str, TemporalView] = WeakValueDictionary()
        self._all_views: WeakSet[TemporalView] = WeakSet()
        self._workers: dict[asyncio.Task[None], Worker] = {}
        self._task_activities: list[TaskActivity] = []
        self._queues: set[str] = set()  # the machine names whose queues are served
        self._searching: asyncio.Task[None] | None = None
        self._grace = 0.0

    def start_workers(self, grace: float) -> None:
        self._grace = grace
        for name, machine in self.catalog.served.items():
            self._serve(name, machine)
        if self.catalog.adopts:
            self._searching = self.client.background(self._search_queues())

    async def _search_queues(self) -> None:
        """Serve the queue of any name that a machine had before its wrappers changed."""
        while True:
            with contextlib.suppress(StoreError):
                async for id in one_run_of_each_queue(self.client, list(self._queues)):
                    with contextlib.suppress(LookupError, Unreadable):
                        history = await HistoryReader.open(self.client, id)
                        name = history.metadata["about"]["machine"]
                        if machine := self.catalog.successor(name, history.reader):
                            self._serve(name, machine)
            await asyncio.sleep(SEARCH_INTERVAL)

    def _check_owner(
        self, name: str, machine: AnyMachine, tree: RunTree, reader: RowReader
    ) -> None:
        id = root_of(tree.id)
        if name not in self.catalog.served:
            if not self.catalog.is_rewrapped(machine, name, reader):
                raise Unreadable(f"cannot open the run {id!r}: it belongs to another {name}")
            reader.carried["was"] = name  # The layout will no longer show that this is a class.
        self.catalog.check_owner(id, machine, reader)
        if why := self.catalog.lacks_tool(tree, reader, self.host.now()):
            raise Unreadable(f"cannot open the run {id!r}: {why}")

    def _serve(self, name: str, machine: AnyMachine) -> None:
        if name in self._queues or self.closing:
            return
        self._queues.add(name)
        client, sticky_timeout, grace = self.client, max(1, self.client.lease / 4), self._grace
        check = partial(self._check_owner, name, machine)
        self._task_activities.append(
            tasks := TaskActivity(client, machine, self.host.clients, check)
        )
        main_worker = Worker(
            client.sdk,
            task_queue=client.queue(name),
            workflows=[RunWorkflow, ChildWorkflow, NameWorkflow],
            activities=[StepActivity(self.host, client.blobs, machine, check).run, tasks.run],
            workflow_runner=UnsandboxedWorkflowRunner(),  # Workflows run no user code.
            max_cached_workflows=MAX_LOADED,
            max_concurrent_activities=MAX_CONCURRENT,
            max_heartbeat_throttle_interval=timedelta(seconds=PROGRESS_INTERVAL),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=sticky_timeout),
            graceful_shutdown_timeout=timedelta(seconds=grace),
        )
        outbox_worker = Worker(
            client.sdk,
            task_queue=client.queue(name) + payloads.OUTBOX_QUEUE_SUFFIX,
            activities=[OutboxActivity(client, name).run],
            graceful_shutdown_timeout=timedelta(seconds=grace),
        )
        for worker in main_worker, outbox_worker:
            self._workers[task := asyncio.create_task(worker.run())] = worker
            task.add_done_callback(self._on_worker_done)

    def _on_worker_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("a worker of %s has stopped", self.client.label, exc_info=error)

    async def start(
        self, tree: RunTree, first: list[RunEffect], input: object, now: float
    ) -> TemporalAddress:
        id, client, machine = tree.id, self.client, self.catalog.name_of(tree.machine)
        if self._workers and self.catalog.served.get(machine) is not tree.machine:
            raise ValueError(
                f"list this {machine} in TemporalRuntime(machines=[...]), since a worker serves "
                "every run of its machines. To leave it to other workers, pass work=False"
            )
        runner = BatchRunner(self.host, client.blobs, tree)
        result = await offload(client.blobs, id, runner.begin(machine, input, first, now))
        names = list(registry.initial_names(tree).items())
        if not (names and await client.describe(id)):
            # This outlives a cancellation, which would otherwise leave names that have no run.
            starting = client.background(self._claim_and_start(id, machine, names, result))
            if history_id := await client.join(starting, id):
                view = self._add_view(HistoryReader(client, id, history_id), tree)
                return TemporalAddress(self, view, id)
        if await client.describe(id) is None:
            raise ValueError(f"a workflow that is no run of clickpen's has the id {id!r}")
        existing = await self.get(id, tree.machine)
        for row in await self.store._rows(id, 1, 1):  # Temporal may have deleted the first history.
            check_same_start(row, tree, input)
        return existing

    async def _claim_and_start(
        self, id: str, machine: str, names: list[tuple[str, str]], result: payloads.BatchResult
    ) -> str | None:
        await claim_names(self.client, machine, names)
        return await self.client.start(id, machine, payloads.RunInput(result, self.client.lease))

    async def get(self, id: str, machine: AnyMachine | None) -> TemporalAddress:
        return TemporalAddress(self, await self._open_view(id, machine), id)

    async def find(self, name: str, machine: AnyMachine | None = None) -> TemporalAddress | None:
        """Find a run by name. `machine` reads the run if this runtime does not serve its kind."""
        while claim := await find_claim(self.client, name):
            if await self.client.describe(id := root_of(claim.holder)):
                break
            if not claim.is_recent():
                return None
            await asyncio.sleep(PROGRESS_INTERVAL)  # The run is being started.
        else:
            return None
        served = self.catalog.served.get(claim.machine)
        if served is None and machine and self.catalog.name_of(machine) != claim.machine:
            history = await HistoryReader.open(self.client, id)
            if not history.is_alive(claim.holder):
                return None
            if not self.catalog.is_rewrapped(machine, claim.machine, history.reader):
                raise NameTaken(f"the name {name!r} is taken by a {claim.machine}")
        view = await self._open_view(id, served or machine)
        if claim.holder in view.publishers and not view.ended:
            return TemporalAddress(self, view, claim.holder, name)
        return None

    async def _open_view(self, id: str, machine: AnyMachine | None) -> TemporalView:
        if (view := self._latest_views.get(id)) and not (view.ended or view.error):
            await view.refresh()
            if machine:
                self.catalog.check_same(id, view.machine, machine)
            if not view.ended:
                return view
        history = await HistoryReader.open(self.client, id)
        name = history.metadata["about"]["machine"]
        machine = self.catalog.choose(id, name, machine, history.reader)
        self.catalog.forget(id)  # A workflow keeps its queue, so there is nothing to rename.
        if self._workers and machine in self.catalog.served.values():
            self._serve(name, machine)
        return self._add_view(history, load_tree(machine, id, history.reader))

    def _add_view(self, history: HistoryReader, tree: RunTree) -> TemporalView:
        view = self._latest_views[history.id] = TemporalView(self.host, history, tree)
        self._all_views.add(view)
        return view

    async def refresh(self, view: TemporalView) -> None:
        await view.refresh()

    def follow(self, view: TemporalView) -> None:
        view.follow()

    async def retry(self, id: str, machine: AnyMachine | None, skip: bool) -> TemporalAddress:
        history = await self.store._open_history(id)
        info = history.info()
        machine = self.catalog.choose(id, info.machine, machine, history.reader)
        if info.status == "parked":
            await retry.retry_children(self.client, machine, history, skip)
        elif info.status == "failed":
            await retry.retry_run(self.host, self.store, machine, history, skip)
            if view := self._latest_views.pop(id, None):
                await view.refresh()  # Its waiters get the failure, if they have yet to see it.
        else:
            raise ValueError(f"the run {id!r} is {info.status}, not failed or parked")
        return await self.get(id, machine)

    async def close(self) -> None:
        self.closing = True
        if self._searching:
            self._searching.cancel()
        stopping = asyncio.create_task(self._stop_workers())
        try:
            await asyncio.shield(stopping)
        finally:
            await stopping  # Even if cancelled, wait for the tasks that are not safe to repeat.
            for view in list(self._all_views):
                view.interrupt(closed_error(view.id))
            await self.client.close()

    async def _stop_workers(self) -> None:
        for activity in self._task_activities:
            activity.drain()
        shutdowns = (worker.shutdown() for task, worker in self._workers.items() if not task.done())
        await asyncio.gather(*shutdowns, *self._workers, return_exceptions=True)


class TemporalAddress(ViewAddress[TemporalBackend, TemporalView]):
    """Sends messages as signals, and reads their replies from the run's history."""

    __slots__ = ()

    async def send(self, event: Cast | Info, id: str | None) -> None:
        unwrap(await self._deliver("signal", event, id))

    async def waiting(self) -> list[Approval | Question]:
        if self._publisher.outcome and not await self._follow_name():
            return []
        self._check_open()
        await self._view.refresh()
        info = self._view.history.info()
        waiting: list[Approval | Question] = [*info.approvals, *info.questions]
        return [request for request in waiting if request.id.startswith(self.id + SEPARATOR)]

    async def decide(self, approval: str, decision: Decision | UserAnswer) -> None:
        self._check_open()
        unwrap(await self._send_item(payloads.decision_item(approval, decision, self.host.now())))

    async def _send(self, message: InboxMessage) -> Done | Failed:
        self._check_open()
        item = payloads.message_item(message)
        if item.keep and (item.kind != "signal" or self._publisher.outcome):
            await self._view.refresh()  # An earlier refusal must not pass for this message's reply.
            if outcome := self._view.reply_to(item.key):
                return Done() if item.kind == "signal" else outcome
        if self._publisher.outcome:
            raise not_running(self.id, self._publisher.outcome)
        return await self._send_item(item)

    async def _send_item(self, item: payloads.InboxItem) -> Done | Failed:
        view = self._view
        answer: ReplyFuture = self.host.loop.create_future()
        if item.kind != "signal":
            view.follow()
            view.add_caller(item.key, answer)
        try:
            if await self._backend.client.send(item):
                return Done() if item.kind == "signal" else await answer
            await view.refresh()
            if item.keep and (outcome := view.reply_to(item.key)):
                return Done() if item.kind == "signal" else outcome
            raise NotRunning(f"the run {view.id!r} is over")
        finally:
            answer.cancel()

    async def _wait_for_tasks(self) -> None:
        history, prefix = self._view.history, self.id + SEPARATOR
        with contextlib.suppress(NotRunning):
            await history.read_until(
                lambda: not any(key.startswith(prefix) for key in history.metadata["tasks"])
            )
