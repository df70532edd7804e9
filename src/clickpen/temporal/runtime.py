"""`TemporalRuntime`, which takes the place of `Runtime(store=...)`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Mapping

from temporalio.client import Client

from clickpen.core.actions import Duration, checked_name, seconds
from clickpen.core.machine import AnyMachine
from clickpen.runtime.catalog import MachineCatalog
from clickpen.runtime.runtime import Runtime
from clickpen.store.store import Store
from clickpen.temporal.cluster import Cluster
from clickpen.temporal.link import Link, connect
from clickpen.temporal.shelf import Shelf


class TemporalRuntime(Runtime):
    """Use as `async with TemporalRuntime("localhost:7233", machines=[...]) as runtime`.

    Args:
        cluster: An address, or your own client. By default the address in the SDK's settings.
        machines: Whose runs this starts and carries on. Each has a task queue, which is named
            after its class, or after its key if this is a dict.
        store: A SQLite file or `postgresql://` URL for large values, the same in every process.
        task_queue: What the names of those task queues begin with. By default
            `$CLICKPEN_TASK_QUEUE`, or else "clickpen".
        work: False makes this a client, which leaves all steps and tasks to other processes.
        lease: How long a task's worker may be silent before the task is taken for lost.
        grace: How long leaving waits for tasks that are not safe to repeat.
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
    ) -> None:
        super().__init__(lease=lease, grace=grace)
        if seconds(lease) < 1:
            raise ValueError("on Temporal, a lease is at least a second")
        self._cluster, self._where, self._catalog = cluster, store, MachineCatalog(machines)
        self._machines = self._catalog.served
        task_queue = task_queue or os.environ.get("CLICKPEN_TASK_QUEUE") or "clickpen"
        self._queues, self._work = checked_name(task_queue, "a task queue's name"), work

    async def _open_backend(self) -> Cluster:
        given, (lease, grace) = self._cluster, self._times
        client = given if isinstance(given, Client) else await connect(given)
        async with contextlib.AsyncExitStack() as undo:
            store = None if self._where is None else Store(self._where, create=True)
            link = Link(client, Shelf(store), self._queues, lease)
            await link.check()
            if store:
                await undo.enter_async_context(store)
            cluster = Cluster(link, self._catalog)
            if self._work:
                cluster.work(grace)
            undo.pop_all()
        return cluster
