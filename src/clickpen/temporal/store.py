"""`runtime.store` on Temporal: a `Store` that reads workflows' histories and sends signals."""

import asyncio
import contextlib
import os
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from typing import Any

from temporalio.api.common import v1 as common
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import WorkflowExecution, WorkflowExecutionStatus

from clickpen.core.actions import seconds
from clickpen.core.approvals import Approval, Decision
from clickpen.core.engine import checked_id
from clickpen.core.errors import NotRunning
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.snapshot import SEPARATOR, root_of
from clickpen.core.work import too_late
from clickpen.store.commits import Summary
from clickpen.store.errors import Unreadable
from clickpen.store.history import RunInfo, check_in_range, with_last_error
from clickpen.store.inbox import ENDED, InboxMessage
from clickpen.store.listing import Overview, RunQuery, overview_of
from clickpen.store.records import SnapshotRecord
from clickpen.store.row_reader import Row
from clickpen.store.stats import AGE_FACTOR, Cached
from clickpen.store.store import Store
from clickpen.temporal import payloads, visibility
from clickpen.temporal.client import TemporalClient
from clickpen.temporal.history import PROGRESS_INTERVAL, HistoryReader
from clickpen.temporal.outbox_activity import release_name
from clickpen.temporal.payloads import BatchResult, InboxItem, RunInput
from clickpen.temporal.record import BatchRecord, last_error_in, memo_of

MAX_READERS = 100  # history readers that are cached, so that a later read resumes
MAX_OVERVIEW = 1_000  # runs
PAGE = 200  # runs in a page of a search
DELETE_WAIT = 5.0  # seconds that `delete` waits for the server, which deletes in the background


class TemporalStore(Store):
    def __init__(self, client: TemporalClient) -> None:
        self._client, self._label = client, client.label
        self._on_change = lambda: None
        self._histories: OrderedDict[str, HistoryReader] = OrderedDict()
        self._counts = Cached(self._count_by_status, AGE_FACTOR)
        self._overdue = Cached(self._read_overdue)

    async def delete(self, id: str) -> None:
        """Delete all the histories of a run and its children, and free its names."""
        client, began = self._client, time.time()
        if (latest := await client.describe(checked_id(id))) is None:
            raise LookupError(f"there is no run {id!r} on {client.label}")
        names = []
        with contextlib.suppress(Unreadable):  # A name whose holder is gone is free anyway.
            reader = (await self._open_history(id)).reader
            for suffix, node in reader.document["runs"].items():
                names.append((reader.expand(SnapshotRecord(node).name), id + suffix))
        await self._delete_history(id, latest.run_id)  # first, so that it starts no more children
        self._histories.pop(id, None)
        own = visibility.equals("WorkflowId", id)
        children = visibility.starts_with("WorkflowId", id + SEPARATOR)
        kinds = f"WorkflowType IN ('{payloads.RUN_WORKFLOW}', '{payloads.CHILD_WORKFLOW}')"
        with client.rpc_errors():
            async for workflow in client.sdk.list_workflows(f"{kinds} AND ({own} OR {children})"):
                if root_of(workflow.id) == id:
                    await self._delete_history(workflow.id, workflow.run_id)
        for name, holder in names:
            if name:
                await release_name(client, name, holder)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DELETE_WAIT):
                while (found := await client.describe(id)) and found.run_id == latest.run_id:
                    await asyncio.sleep(PROGRESS_INTERVAL)
                await client.blobs.delete(id, began)  # If the server is slow, `prune` does this.

    async def _delete_history(self, id: str, history_id: str) -> None:
        """Ask the server to delete a history. It terminates an open one first."""
        sdk = self._client.sdk
        execution = common.WorkflowExecution(workflow_id=id, run_id=history_id)
        request = DeleteWorkflowExecutionRequest(
            namespace=sdk.namespace, workflow_execution=execution
        )
        with self._client.rpc_errors(missing_ok=True):
            await sdk.workflow_service.delete_workflow_execution(request, retry=True)

    async def prune(self, older_than: float | timedelta) -> int:
        """Delete the large values of runs that Temporal no longer has, and count those runs."""
        before = time.time() - seconds(older_than)
        return await self._client.blobs.prune(before, self._client.describe)

    async def _read_overdue(self) -> None:
        await self._client.describe(SEPARATOR)  # No run has this id. An answer is all that counts.

    async def _fresh_counts(self) -> dict[str, int]:
        return await self._counts.get()

    async def _count_by_status(self) -> dict[str, int]:
        return await visibility.count_by_status(self._client)

    async def _open_history(self, id: str) -> HistoryReader:
        if history := self._histories.get(id):
            await history.refresh()
        if history and history.closed:  # The workflow may have been reset or deleted since.
            workflow = await self._client.describe(id)
            history = history if workflow and workflow.run_id == history.history_id else None
        history = history or await HistoryReader.open(self._client, id, keep_rows=True)
        self._histories[id] = history
        self._histories.move_to_end(id)
        if len(self._histories) > MAX_READERS:
            self._histories.popitem(last=False)
        return history

    async def _info(self, id: str) -> RunInfo:
        return (await self._open_history(id)).info()

    async def _list(self, query: RunQuery, limit: int, offset: int) -> list[RunInfo]:
        client, runs = self._client, dict[str, RunInfo]()
        pages = client.sdk.list_workflows(visibility.query_for(client, query), page_size=PAGE)
        with client.rpc_errors():
            while len(runs) < limit + offset:
                await pages.fetch_next_page()
                for workflow in await self._without_superseded(pages.current_page or ()):
                    if workflow.id not in runs and len(runs) < limit + offset:
                        with contextlib.suppress(LookupError):  # It has just been deleted.
                            if query.matches(info := await self._info_from_memo(workflow)):
                                runs[workflow.id] = info
                if not pages.next_page_token:
                    break
        return list(runs.values())[offset:]

    async def _without_superseded(
        self, page: Sequence[WorkflowExecution]
    ) -> list[WorkflowExecution]:
        page = [w for w in page if w.task_queue.startswith(self._client.queue(""))]
        closed = {w.run_id: w.id for w in page if w.status != WorkflowExecutionStatus.RUNNING}
        latest = await visibility.latest_histories(self._client, set(closed.values()))
        return [w for w in page if w.run_id in latest or w.run_id not in closed]

    async def _info_from_memo(self, workflow: WorkflowExecution) -> RunInfo:
        """Describe a run as of its last change of state or status, which updates the memo."""
        memo: Any = await workflow.memo()
        (machine, name, started), (step, changed, has_approvals) = memo["clickpen"], memo["step"]
        id, status, state, error = workflow.id, memo["status"], memo["state"], memo.get("error")
        if workflow.status != WorkflowExecutionStatus.RUNNING and status not in ENDED:
            status, error = "failed", "its workflow was closed from outside"
        elif status not in ENDED and (has_approvals or visibility.has_problems(workflow)):
            return await self._info(id)
        info = RunInfo(id, machine, name, status, state, step, started, changed, 0, error, ())
        return with_last_error(info, last_error_in(memo))

    async def _overview(self, query: RunQuery, limit: int, offset: int) -> Overview:
        """Cover only the latest runs, because a run must be listed to be counted."""
        searchable = RunQuery(prefix=query.prefix, machine=query.machine)
        listed = await self._list(searchable, MAX_OVERVIEW, 0)
        return overview_of(listed, query, limit, offset)

    async def _step_range(self, id: str) -> tuple[int, int]:
        rows = await self._rows_back_to(id, 1)
        return rows[0].number, rows[-1].number

    async def _rows(self, id: str, first: int, last: int | None) -> list[Row]:
        return _from_checkpoint(await self._rows_back_to(id, first), first, last)

    async def _steps(self, id: str, first: int, last: int) -> list[Row]:
        return [row for row in await self._rows(id, first, last) if row.number >= first]

    async def _rows_at(self, id: str, step: int | None) -> list[Row]:
        rows = await self._rows_back_to(id, step)
        check_in_range(id, step, rows[0].number, rows[-1].number)
        return _from_checkpoint(rows, step or rows[-1].number, step)

    async def _rows_back_to(self, id: str, step: int | None) -> list[Row]:
        """Read earlier histories until the rows include `step`, or Temporal has no more."""
        history = await self._open_history(id)
        while step is not None and history.rows[0].number > step and history.previous_id:
            previous_id = history.previous_id
            older = HistoryReader(self._client, id, previous_id, keep_rows=True)
            await older.read_to(previous_id)
            if history.previous_id == previous_id:  # A concurrent call may have added them.
                first = history.rows[0].number  # Continuing as new repeats a row.
                history.rows[:0] = [row for row in older.rows if row.number < first]
                history.previous_id = older.previous_id or ""
        return history.rows

    async def _unread(self, id: str) -> list[tuple[int, InboxMessage]]:
        return []  # Only the workflow has its inbox.

    async def _post(self, message: InboxMessage) -> None:
        item, history = payloads.message_item(message), await self._open_history(message.target)
        if item.key in history.metadata["seen"]:
            return
        if not (history.is_alive(item.target) and await self._client.send(item)):
            raise NotRunning(f"the run {item.target!r} is over")

    async def _decide(
        self, id: str, approval: Approval | Question, decision: Decision | UserAnswer
    ) -> None:
        history = await self._open_history(id)
        item = payloads.decision_item(approval.id, decision, time.time())
        if await self._client.send(item):
            await history.read_until(lambda: approval.id in history.decisions)
        if history.decisions.get(approval.id) != item.key:
            raise too_late(approval.id, decision)

    async def _fork(self, run: str, id: str, row: Row, summary: Summary) -> None:
        about = (await self._open_history(run)).metadata["about"]
        about = about | {"started": row.time, "summary": list(summary)}
        body = BatchRecord([row], {"about": about}, whole=True).dumps()
        body = await self._client.blobs.put(id, body, "the fork")
        result = BatchResult(body, os.urandom(6).hex(), memo=memo_of(about, None, 1, row.time))
        input = RunInput(result, self._client.lease, [InboxItem("restart")])
        if not await self._client.start(id, about["machine"], input):
            raise ValueError(f"there is a run {id!r} already")


async def one_run_of_each_queue(client: TemporalClient, names: list[str]) -> AsyncIterator[str]:
    """Yield the id of an open run on each of this application's queues but those of `names`."""
    seen = list(map(client.queue, names))
    while True:
        query = (
            f"{visibility.our_runs(client)} AND {visibility.OPEN} "
            f"AND TaskQueue NOT IN ({', '.join(map(visibility.quoted, seen))})"
        )
        with client.rpc_errors():
            workflow = await anext(client.sdk.list_workflows(query, page_size=1), None)
        if workflow is None or workflow.task_queue in seen:
            return
        seen.append(workflow.task_queue)
        yield workflow.id


def _from_checkpoint(rows: list[Row], first: int, last: int | None) -> list[Row]:
    """Return the rows up to `last`, starting at the checkpoint that `first` builds on."""
    start = min(max(0, first - rows[0].number), len(rows) - 1)
    while not rows[start].whole:
        start -= 1
    return rows[start : None if last is None else max(0, last + 1 - rows[0].number)]
