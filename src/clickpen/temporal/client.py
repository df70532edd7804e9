"""The connection to a cluster, and to the store for values that are too large for a history."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.common import (
    SearchAttributeKey,
    SearchAttributePair,
    TypedSearchAttributes,
    WorkflowIDReusePolicy,
)
from temporalio.converter import DataConverter, WorkflowSerializationContext
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from clickpen.core.errors import NotRunning, Overloaded, Unstorable
from clickpen.core.snapshot import root_of
from clickpen.store.database import DB_TIMEOUT, Connection
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.inbox import MAX_MESSAGE
from clickpen.store.store import Store
from clickpen.temporal.payloads import (
    INBOX_SIGNAL,
    RUN_WORKFLOW,
    InboxItem,
    RunInput,
    search_attributes,
)

T = TypeVar("T")

BLOB_SIZE = 64_000  # characters from which a value goes to the blob store
RESULTS_BUDGET = 2_000_000  # characters of a history that concurrent tasks' results share
MAX_INLINE = 500_000  # bytes of one value when there is no store. A step may have twice as many.
_BLOB_PREFIX = "@"  # No JSON text starts with this.


async def connect(address: str | None) -> Client:
    """Connect with the SDK's own settings, from its file and its `TEMPORAL_*` variables."""
    try:
        settings = ClientConfig.load_client_connect_config()
    except RuntimeError as error:
        why = str(error).partition("\n")[0]  # The rest quotes the file, which may contain a key.
        raise StoreError(f"Temporal's settings cannot be read: {why}") from None
    host = address or settings.get("target_host") or "localhost:7233"
    try:
        async with asyncio.timeout(DB_TIMEOUT):
            return await Client.connect(**{**settings, "target_host": host})  # type: ignore[arg-type]
    except (RuntimeError, ValueError, TimeoutError) as error:
        why = " ".join(str(error).split()) or f"no answer in {DB_TIMEOUT:g} s"
        raise StoreError(f"cannot reach Temporal at {host}: {why}") from None


def closed_error(run: str) -> NotRunning:
    return NotRunning(f"this Runtime has closed. The run {run!r} stays on Temporal")


class TemporalClient:
    def __init__(self, sdk: Client, blobs: BlobStore, queue_prefix: str, lease: float) -> None:
        self.sdk, self.blobs, self._queue_prefix, self.lease = sdk, blobs, queue_prefix, lease
        self.label = f"Temporal at {sdk.service_client.config.target_host}"
        self.indexed = False  # True if the namespace has our search attributes
        self._background: set[asyncio.Task[Any]] = set()

    @contextlib.contextmanager
    def rpc_errors(self, missing_ok: bool = False) -> Iterator[None]:
        """Translate the SDK's errors. It has already retried a transient error for ten seconds."""
        try:
            yield
        except RPCError as error:
            if missing_ok and error.status == RPCStatusCode.NOT_FOUND:
                return
            if "limit for signal events" in error.message:
                raise Overloaded("the run has more messages than Temporal lets wait") from None
            raise StoreError(f"{self.label} failed: {error.message}") from None

    def queue(self, machine: str) -> str:
        return f"{self._queue_prefix}/{machine}"

    def converter(self, id: str) -> DataConverter:
        context = WorkflowSerializationContext(namespace=self.sdk.namespace, workflow_id=id)
        return self.sdk.data_converter.with_context(context)

    async def describe(
        self, id: str, workflow_type: str = RUN_WORKFLOW
    ) -> WorkflowExecutionDescription | None:
        with self.rpc_errors(missing_ok=True):
            workflow = await self.sdk.get_workflow_handle(id).describe()
            if workflow.workflow_type == workflow_type:
                return workflow
        return None

    async def start(
        self, id: str, machine: str, input: RunInput, retry: bool = False
    ) -> str | None:
        """Start a run's workflow. Return its first history's id, or None if `id` has been used.

        With `retry`, the id may be that of a workflow that has failed or was terminated.
        """
        reuse, memo = WorkflowIDReusePolicy, input.turned.memo
        values = search_attributes(memo) if self.indexed and memo else {}
        pairs = [SearchAttributePair(SearchAttributeKey.for_keyword(k), values[k]) for k in values]
        with self.rpc_errors(), contextlib.suppress(WorkflowAlreadyStartedError):
            handle = await self.sdk.start_workflow(
                RUN_WORKFLOW,
                input,
                id=id,
                task_queue=self.queue(machine),
                id_reuse_policy=reuse.ALLOW_DUPLICATE_FAILED_ONLY
                if retry
                else reuse.REJECT_DUPLICATE,
                memo=memo,
                search_attributes=TypedSearchAttributes(pairs),
                task_timeout=timedelta(seconds=min(max(self.lease, 4), 10)),  # for a dead worker
            )
            return handle.result_run_id
        return None

    async def send(self, item: InboxItem) -> bool:
        """Add an item to its target's inbox. Return False if the run has ended."""
        run = root_of(item.target)
        item = replace(item, body=await self.blobs.put(run, item.body, "the message"))
        with self.rpc_errors(missing_ok=True):
            await self.sdk.get_workflow_handle(run).signal(INBOX_SIGNAL, [item])
            return True
        return False

    def background(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that may outlive its waiters. `close` cancels it."""
        self._background.add(task := asyncio.create_task(work))
        task.add_done_callback(self._on_done)
        return task

    async def join(self, task: asyncio.Task[T], run: str) -> T:
        """Wait for a background task. Cancelling the wait does not cancel the task."""
        await asyncio.wait([task])
        if task.cancelled():
            raise closed_error(run)
        return task.result()

    def _on_done(self, task: asyncio.Task[Any]) -> None:
        self._background.discard(task)
        if not task.cancelled():
            task.exception()  # Any waiters get the error, so asyncio need not log it.

    async def close(self) -> None:
        for task in self._background:
            task.cancel()
        if self._background:
            await asyncio.wait(self._background)
        if self.blobs.store:
            await self.blobs.store.__aexit__()


def json_size(text: str) -> int:
    """Return the number of bytes that ASCII text takes inside a JSON string."""
    return len(text) + text.count('"') + text.count("\\")


def too_large(what: str, size: int, limit: int) -> Unstorable:
    return Unstorable(
        f"{what} has {size:,} bytes, and Temporal's history takes {limit:,}: give every process "
        "one store for large values, as TemporalRuntime(store=...) or --store"
    )


class BlobStore:
    """Keeps large values in a store, under their digest. Without a store, they stay inline."""

    def __init__(self, store: Store | None) -> None:
        self.store = store

    async def put(self, run: str, text: str, what: str = "", tasks: int = 1) -> str:
        """Return the text, or a reference to it. If `what` names the text, check its size.

        The threshold falls as `tasks` grows, because all their results must fit one history.
        """
        if len(text) < min(BLOB_SIZE, RESULTS_BUDGET // max(tasks, 1)):
            return text
        if self.store is None:
            if what and (size := json_size(text)) > MAX_INLINE:
                raise too_large(what, size, MAX_INLINE)
            return text
        if what and len(text) > MAX_MESSAGE:
            raise Unstorable(f"{what} has {len(text):,} characters, over {MAX_MESSAGE:,}")
        return _BLOB_PREFIX + await self.store._db_thread.write(run, _put, run, text, time.time())

    async def get(self, run: str, text: str) -> str:
        if not text.startswith(_BLOB_PREFIX):
            return text
        if self.store is None:
            raise Unreadable(
                f"the run {run!r} keeps large values in a store: give that to this process too"
            )
        query = "SELECT body FROM clickpen_values WHERE run = ? AND digest = ?"
        if not (row := await self.store._db_thread.read(lambda db: db.row(query, run, text[1:]))):
            raise Unreadable(
                f"a value of the run {run!r} is not in the store {self.store._db.label}: "
                "every process needs the same store"
            )
        return str(row[0])

    async def delete(self, run: str, before: float) -> None:
        if self.store:
            await self.store._db_thread.write(run, _delete, run, before)

    async def prune(self, before: float, exists: Callable[[str], Awaitable[object]]) -> int:
        """Delete the values of runs that are gone and have written none since `before`."""
        if self.store is None:
            return 0
        query = "SELECT run FROM clickpen_values GROUP BY run HAVING max(time) < ?"
        idle = await self.store._db_thread.read(lambda db: db.rows(query, before))
        gone = [run for (run,) in idle if not await exists(run)]
        for run in gone:
            await self.delete(run, before)
        return len(gone)


def _put(db: Connection, run: str, text: str, now: float) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()
    upsert = "ON CONFLICT (run, digest) DO UPDATE SET time = excluded.time"
    db.run(f"INSERT INTO clickpen_values VALUES (?,?,?,?) {upsert}", run, digest, now, text)
    return digest


def _delete(db: Connection, run: str, before: float) -> None:
    db.run("DELETE FROM clickpen_values WHERE run = ? AND time < ?", run, before)
