"""The connection to a cluster, and the few requests that are made of it."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
from collections.abc import Coroutine, Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any, TypeVar

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.common import WorkflowIDReusePolicy
from temporalio.converter import DataConverter, WorkflowSerializationContext
from temporalio.envconfig import ClientConfig
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from clickpen.core.errors import NotRunning, Overloaded
from clickpen.core.snapshot import root_of
from clickpen.store.connection import DB_TIMEOUT
from clickpen.store.errors import StoreError
from clickpen.temporal.shelf import Shelf
from clickpen.temporal.wire import POST, RUN, Post, Start

T = TypeVar("T")


async def connect(address: str | None) -> Client:
    """With the SDK's own settings, from its file and its `TEMPORAL_*` variables."""
    try:
        settings = ClientConfig.load_client_connect_config()
    except RuntimeError as error:
        why = str(error).partition("\n")[0]  # the rest quotes the file, which may have a key
        raise StoreError(f"Temporal's settings cannot be read: {why}") from None
    host = address or settings.get("target_host") or "localhost:7233"
    try:
        async with asyncio.timeout(DB_TIMEOUT):
            return await Client.connect(**{**settings, "target_host": host})  # type: ignore[arg-type]
    except (RuntimeError, ValueError, TimeoutError) as error:
        why = _line(error) or f"no answer in {DB_TIMEOUT:g} s"
        raise StoreError(f"cannot reach Temporal at {host}: {why}") from None


def closed(run: str) -> NotRunning:
    return NotRunning(f"this Runtime has closed. The run {run!r} stays on Temporal")


def key_of(target: str, id: str | None) -> str:
    """What a message is known by."""
    if id is None:
        return os.urandom(10).hex()
    return hashlib.sha256(f"{target}\n{id}".encode()).hexdigest()[:20]


class Link:
    def __init__(self, client: Client, shelf: Shelf, queues: str, lease: float) -> None:
        self.client, self.shelf, self.queues, self.lease = client, shelf, queues, lease
        self.label = f"Temporal at {client.service_client.config.target_host}"
        self._polls: set[asyncio.Task[Any]] = set()

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """The SDK has tried for ten seconds before it gives an error that may pass."""
        try:
            yield
        except RPCError as error:
            if "limit for signal events" in error.message:
                raise Overloaded("the run has more messages than Temporal lets wait") from None
            raise StoreError(f"{self.label} failed: {error.message}") from None

    async def check(self) -> None:
        with self.asking():
            request = DescribeNamespaceRequest(namespace=self.client.namespace)
            await self.client.workflow_service.describe_namespace(request, retry=True)

    def queue(self, machine: str) -> str:
        return f"{self.queues}/{machine}"

    def converter(self, id: str) -> DataConverter:
        context = WorkflowSerializationContext(namespace=self.client.namespace, workflow_id=id)
        return self.client.data_converter.with_context(context)

    def missing(self, id: str) -> LookupError:
        return LookupError(f"there is no run {id!r} on {self.label}")

    async def found(self, request: Coroutine[Any, Any, T]) -> list[T]:
        """A request's result, or nothing if its workflow is not there."""
        with self.asking():
            try:
                return [await request]
            except RPCError as error:
                if error.status != RPCStatusCode.NOT_FOUND:
                    raise
        return []

    async def describe(self, id: str, kind: str = RUN) -> WorkflowExecutionDescription | None:
        found = await self.found(self.client.get_workflow_handle(id).describe())
        return found[0] if found and found[0].workflow_type == kind else None

    async def start(self, id: str, machine: str, start: Start) -> str | None:
        """Gives Temporal's id for the first history, or None if the run's id has been used."""
        with self.asking(), contextlib.suppress(WorkflowAlreadyStartedError):
            handle = await self.client.start_workflow(
                RUN,
                start,
                id=id,
                task_queue=self.queue(machine),
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                memo=start.turned.memo,
                task_timeout=timedelta(seconds=min(max(self.lease, 4), 10)),  # for a dead worker
            )
            return handle.result_run_id
        return None

    async def post(self, post: Post) -> bool:
        """False if the run is over."""
        run = root_of(post.target)
        post = replace(post, body=await self.shelf.put(run, post.body, "the message"))
        return bool(await self.found(self.client.get_workflow_handle(run).signal(POST, [post])))

    def poll(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start what may go on after its waiters have left, until `close`."""
        self._polls.add(task := asyncio.create_task(work))
        task.add_done_callback(self._polled)
        return task

    async def outcome(self, task: asyncio.Task[T], run: str) -> T:
        """Wait for what `poll` has started."""
        await asyncio.wait([task])
        if task.cancelled():
            raise closed(run)
        return task.result()

    def _polled(self, task: asyncio.Task[Any]) -> None:
        self._polls.discard(task)
        if not task.cancelled():
            task.exception()  # its waiters have been told, if it had any

    async def close(self) -> None:
        for task in self._polls:
            task.cancel()
        if self._polls:
            await asyncio.wait(self._polls)


def _line(error: Exception) -> str:
    return " ".join(str(error).split())
