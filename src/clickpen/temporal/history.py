"""Read a run from its workflow's history as that grows, and publish it to a `Ref`'s waiters.

A reader sees only what is committed, needs no worker, and adds no events while it waits. Temporal's
updates and queries cannot offer all three. A run gets a new history each time it continues as new,
and a `history_id` is what Temporal calls a run id.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import json
import math
from collections import deque
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, cast, get_args

from temporalio.api.common.v1 import Payloads, WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryRequest
from temporalio.service import RPCError, RPCStatusCode

from clickpen.core.effects import Gate
from clickpen.core.errors import NotRunning
from clickpen.core.events import Done, Failed
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import RunTree
from clickpen.core.snapshot import parent_of
from clickpen.core.updates import Gap, Progress, TaskUpdate, Update
from clickpen.runtime.commit_builder import gates_of
from clickpen.runtime.process import Host
from clickpen.runtime.stream import nearest_publisher
from clickpen.runtime.view import RunView
from clickpen.store import inbox, last_errors
from clickpen.store.codec import codec_of
from clickpen.store.commits import Summary
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.history import RunInfo, Status, by_kind, with_last_error
from clickpen.store.layout import has_same_flows, layout_of
from clickpen.store.load import load_tree, opening_run, reason_of
from clickpen.store.records import SnapshotRecord
from clickpen.store.row_reader import Row, RowReader
from clickpen.temporal import payloads
from clickpen.temporal.client import TemporalClient
from clickpen.temporal.payloads import DECISION, BatchResult, InboxItem, ProgressWindow
from clickpen.temporal.record import ACCEPTED, FORGOTTEN, BatchRecord, RunMetadata, find_task

PROGRESS_INTERVAL = 0.1  # seconds between heartbeats that carry progress, and between their reads
SUPERSEDED = ""  # stands in a window of progress for a value that a later one has replaced

_UPDATE_KINDS = {kind.__name__: kind for kind in get_args(TaskUpdate)}

_CLOSE_REASONS = {
    "workflow_execution_completed": "has ended",
    "workflow_execution_failed": "has failed",
    "workflow_execution_terminated": "was terminated",
    "workflow_execution_timed_out": "has timed out",
    "workflow_execution_canceled": "was cancelled",
}


class HistoryReader:
    def __init__(
        self, client: TemporalClient, id: str, history_id: str, keep_rows: bool = False
    ) -> None:
        self.client, self.id, self.history_id = client, id, history_id
        self.reader, self.metadata = RowReader(), RunMetadata()
        self.rows: list[Row] = []  # only with `keep_rows`
        self.previous_id: str | None = None  # the history before the first one read, or ""
        self.closed = ""  # how the workflow ended
        self.decisions: dict[str, str] = {}  # the key of each approval's first decision
        self.view: TemporalView | None = None
        self._finished_ids: set[str] = set()  # the histories that have continued as new
        self._keep_rows, self._converter = keep_rows, client.converter(id)
        self._record_id, self._event_id, self._page_token = "", 0, b""
        self._changed_at = 0.0
        self.unread: deque[InboxItem] = deque()  # the messages that no step has taken
        self._unreadable = ""  # why the latest workflow task failed, if a worker could not read it
        self._reading: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, client: TemporalClient, id: str, keep_rows: bool = False) -> HistoryReader:
        if (workflow := await client.describe(id)) is None:
            raise LookupError(f"there is no run {id!r} on {client.label}")
        history = cls(client, id, workflow.run_id, keep_rows)
        await history.read_to(workflow.run_id, workflow.history_length)
        return history

    async def refresh(self) -> None:
        """Read everything that has been committed by now."""
        if not self.closed and (workflow := await self.client.describe(self.id)):
            await self.read_to(workflow.run_id, workflow.history_length)
        else:
            self.closed = self.closed or "was deleted"

    async def read_to(self, id: str, event: float = math.inf) -> None:
        """Read up to an event of the history `id`, or by default to its end."""
        await self.read_until(
            lambda: id in self._finished_ids or (id == self.history_id and self._event_id >= event)
        )

    async def read_until(self, condition: Callable[[], object]) -> None:
        """Read until the condition holds or the workflow has closed."""
        while not (condition() or self.closed):
            if self._reading is None or self._reading.done():
                self._reading = self.client.background(self._read_page())
            await self.client.join(self._reading, self.id)

    def is_alive(self, run: str) -> bool:
        ended = self.closed or self.reader.root.outcome
        return not ended and run.removeprefix(self.id) in self.reader.document["runs"]

    def load_runs(self, machine: AnyMachine, runs: Iterable[str]) -> RunTree:
        """Load only these runs, since a tree may have thousands. The first acts as the root."""
        if not has_same_flows(self.reader.layout, layout_of(machine)):  # Parents place children.
            return load_tree(machine, self.id, self.reader)
        reader, stored = copy.copy(self.reader), self.reader.document["runs"]
        suffixes = (run.removeprefix(self.id) for run in runs)
        selected = {suffix: stored[suffix] for suffix in suffixes}
        reader.document = reader.document | {"runs": selected, "mail": []}
        return load_tree(machine, self.id, reader)

    def info(self) -> RunInfo:
        about = self.metadata["about"]
        _, status, state, error, approvals, _ = Summary(*about["summary"])
        requested = inbox.builtin_codec().loads(approvals)
        waiting = tuple(approval for approval in requested if approval.id not in self.decisions)
        status = "running" if status == "waiting" and not waiting else status
        error = error and json.loads(error)
        if self._unreadable and status not in inbox.ENDED:
            status, error = "unreadable", self._unreadable
        if self.closed and status not in inbox.ENDED:
            status, error, waiting = "failed", f"its workflow {self.closed}", ()
        name = self.reader.expand(self.reader.root.name)
        head = self.id, about["machine"], name, cast(Status, status), state, self.reader.step
        times = about["started"], self._changed_at
        info = RunInfo(*head, *times, len(self.unread), error, *by_kind(waiting))
        return with_last_error(info, about.get(last_errors.KEY))

    async def _read_page(self) -> None:
        page = None
        with self.client.rpc_errors(missing_ok=True):
            page = await self._fetch_page(self._page_token)
        if page is None:
            self.closed = "was deleted"
            return
        history_id = self.history_id
        for event in page.history.events:
            if event.event_id > self._event_id:
                await self._on_event(event)
                if self.history_id != history_id:  # The run has continued as new.
                    return
                self._event_id = event.event_id
        self._page_token = page.next_page_token

    async def _fetch_page(self, token: bytes) -> Any:
        """Return the next page. If there is none yet, the server waits up to twenty seconds."""
        sdk = self.client.sdk
        request = GetWorkflowExecutionHistoryRequest(
            namespace=sdk.namespace,
            execution=WorkflowExecution(workflow_id=self.id, run_id=self.history_id),
            next_page_token=token,
            wait_new_event=True,
        )
        try:
            return await sdk.workflow_service.get_workflow_execution_history(request, retry=True)
        except RPCError as error:
            stale = error.status == RPCStatusCode.INVALID_ARGUMENT or "branch" in error.message
            if not (token and stale):
                raise
        return await self._fetch_page(b"")  # The server sometimes rejects its own token.

    async def _on_event(self, event: HistoryEvent) -> None:
        field = event.WhichOneof("attributes") or ""
        attributes: Any = getattr(event, field, None)
        match field.removesuffix("_event_attributes"):
            case "workflow_execution_started":
                input = await self._decode(attributes.input)
                await self._on_result(BatchResult(**input["turned"]))
                if self.previous_id is None:
                    retried = self.metadata["about"].get("retried", "")
                    self.previous_id = attributes.continued_execution_run_id or retried
                self.unread.clear()
                self._on_items([InboxItem(**fields) for fields in input["mail"]])
            case "marker_recorded" if "result" in attributes.details:
                fields = await self._decode(attributes.details["result"])
                await self._on_result(BatchResult(**fields))
            case "workflow_execution_signaled" if attributes.signal_name == payloads.INBOX_SIGNAL:
                arguments = await self._converter.decode(attributes.input.payloads)
                self._on_items(payloads.parse_items(arguments))
            case "activity_task_completed" if self.view and self.view.has_streams:
                if isinstance(fields := await self._decode(attributes.result), dict):
                    self._on_items([InboxItem(**fields)])
            case "workflow_task_failed":
                if attributes.failure.application_failure_info.type == Unreadable.__name__:
                    failure = await self._converter.decode_failure(attributes.failure)
                    self._unreadable = reason_of(getattr(failure, "message", failure), self.id)
            case "workflow_task_completed":
                self._unreadable = ""
            case "workflow_execution_continued_as_new":
                self._finished_ids.add(self.history_id)
                self.history_id = attributes.new_execution_run_id
                self._event_id, self._page_token = 0, b""
            case kind if kind in _CLOSE_REASONS:
                self.closed = _CLOSE_REASONS[kind]

    async def _decode(self, encoded: Payloads) -> Any:
        return (await self._converter.decode(encoded.payloads))[0]

    def _on_items(self, items: list[InboxItem]) -> None:
        for item in items:
            if item.kind in payloads.MESSAGE_KINDS:
                self.unread.append(item)
            if item.key.startswith(DECISION):
                self.decisions.setdefault(item.key.split(DECISION)[1], item.key)
            if item.progress and self.view:
                self.view.on_progress(item.key, item.progress)

    async def _on_result(self, result: BatchResult) -> None:
        # The last record of one history is repeated as the first of the next.
        if result.problem or result.mark == self._record_id:
            return
        text = await self.client.blobs.get(self.id, result.body)
        with opening_run(self.id):
            record = BatchRecord.loads(text)
        self.metadata.apply(record)
        self._record_id = result.mark
        for _ in range(min(record.read, len(self.unread))):
            self.unread.popleft()
        self._changed_at = record.rows[-1].time if record.rows else self._changed_at
        if self._keep_rows:
            self.rows += record.rows
        if self.view:
            self.view.on_record(record)  # The view applies the rows to `reader` itself.
        else:
            with opening_run(self.id):
                for row in record.rows:
                    self.reader.apply(row)


class TemporalView(RunView):
    """A view fed by a run's history and its tasks' heartbeats. Callers wait by message key."""

    def __init__(self, host: Host, history: HistoryReader, tree: RunTree) -> None:
        super().__init__(host, tree, 0, history.reader.step)
        self.history, self.tree, history.view = history, tree, self
        self.error: Unreadable | None = None
        self._progress_counts: dict[str, int] = {}  # values published so far, by task
        self._following: asyncio.Task[None] | None = None
        for run in tree.runs.values():
            if run.name:
                self.add_child(run)
        if self.step:
            for id, gate in gates_of(tree):
                nearest_publisher(self.publishers, id).apply_gate(gate)
            self.publish_snapshots(tree)
            self._end_if_closed()

    def follow(self) -> None:
        """Keep reading the history for as long as the view has waiters."""
        if self.error:
            raise self.error
        if not (self._following or self.ended):
            self._following = self.history.client.background(self._follow())

    async def refresh(self) -> None:
        if self.error:
            raise self.error
        await self.history.refresh()
        self._end_if_closed()

    def reply_to(self, key: str) -> Done | Failed | None:
        """Return the outcome of a remembered message, if it has one yet."""
        if (reply := self.history.metadata["seen"].get(key)) == FORGOTTEN:
            why = f"the run {self.id!r} has answered, but keeps only its latest replies"
            return Failed(LookupError(why))
        if reply == ACCEPTED:
            return Done()
        return self.decode_reply(reply) if reply else None

    def on_record(self, record: BatchRecord) -> None:
        for key in self.callers.keys() & record.answers.keys():
            self.settle_callers(key, self.decode_reply(record.answers[key]))
        for key in self.callers.keys() & record.book.get("seen", {}).keys():
            if outcome := self.reply_to(key):
                self.settle_callers(key, outcome)
        gated = {step: list(group) for step, group in groupby(record.gated, lambda entry: entry[0])}
        try:
            for rows in [[row] for row in record.rows] if gated else filter(None, [record.rows]):
                for _, run, value, detail in gated.get(rows[0].number, ()):
                    publisher = nearest_publisher(self.publishers, run)
                    if isinstance(detail, str):
                        publisher.apply_gate(Gate(value, detail))  # type: ignore[arg-type]
                    else:
                        publisher.publish(codec_of(self.machine).loads(value), tuple(detail))
                self.tree = self.catch_up(rows, self.history.reader)
        except Unreadable as error:
            self.error = error
            raise
        tasks = self.history.metadata["tasks"]
        self._progress_counts = {key: n for key, n in self._progress_counts.items() if key in tasks}

    def _load(self, reader: RowReader) -> RunTree:
        """Load only the root and the named children, because this runs for every record."""
        runs = reader.document["runs"].items()
        named = (self.id + suffix for suffix, run in runs if suffix and SnapshotRecord(run).name)
        return self.history.load_runs(self.machine, [self.id, *named])

    def on_progress(self, key: str, window: ProgressWindow) -> None:
        run = parent_of(key)
        if run not in self.tree.runs and self.has_streams and self.history.is_alive(run):
            self.tree.runs |= self.history.load_runs(self.machine, [run]).runs
        if not (found := find_task(self.tree.runs.get(run), key)):
            return
        (task, frame), (first, *texts) = found, window
        publisher = nearest_publisher(self.publishers, run)
        count = self._progress_counts.get(key, 0)
        self._progress_counts[key] = max(count, first + len(texts))
        if first > count:
            publisher.publish(Gap(first - count), frame.place.via)
        for text in texts[max(0, count - first) :]:
            if text == SUPERSEDED:
                continue
            update: Update = Gap(1)
            with contextlib.suppress(Unreadable):
                if text is not None:
                    name, _, rest = text.partition(" ")
                    kind = _UPDATE_KINDS.get(name)
                    value = codec_of(self.machine).loads(rest if kind else text)
                    update = (kind or Progress)(value, task.key, task.attempt, frame.place.path)
            publisher.publish(update, frame.place.via)

    async def _follow(self) -> None:
        polling = self.history.client.background(self._poll_heartbeats())
        try:
            await self.history.read_until(lambda: self.ended or not self.has_waiters)
            self._end_if_closed()
        except Exception as error:
            self.interrupt(error)
        finally:
            self._following = None
            polling.cancel()

    async def _poll_heartbeats(self) -> None:
        client, metadata = self.history.client, self.history.metadata
        while True:
            await asyncio.sleep(PROGRESS_INTERVAL)
            for run in set(map(parent_of, metadata["tasks"])) if self.has_streams else ():
                kind = payloads.RUN_WORKFLOW if run == self.id else payloads.CHILD_WORKFLOW
                with contextlib.suppress(StoreError):  # Reading the history reports the error.
                    workflow = await client.describe(run, kind)
                    for task in workflow.raw_description.pending_activities if workflow else ():
                        beat = await client.converter(run).decode(task.heartbeat_details.payloads)
                        if beat and beat[0]:
                            self.on_progress(task.activity_id, beat[0])

    def _end_if_closed(self) -> None:
        if (reason := self.history.closed) and not self.ended:
            self.end(Failed(NotRunning(f"the workflow of the run {self.id!r} {reason}")))
