"""`runtime.store` on Temporal: the same reads and sends, from workflows' histories."""

from __future__ import annotations

import os
import time
from collections import OrderedDict
from datetime import timedelta
from typing import Any

from temporalio.client import WorkflowExecution, WorkflowExecutionStatus

from clickpen.core.actions import seconds
from clickpen.core.approvals import Approval, Decision
from clickpen.core.errors import NotRunning
from clickpen.store import history, inbox
from clickpen.store.commits import Summary
from clickpen.store.history import RunInfo
from clickpen.store.listing import Overview, RunQuery, overview_of
from clickpen.store.row_reader import Row
from clickpen.store.store import Store
from clickpen.temporal.link import Link
from clickpen.temporal.record import Record, memo_of
from clickpen.temporal.remote import deciding, posting
from clickpen.temporal.tail import Tail
from clickpen.temporal.wire import RUN, Post, Start, Turned

OPEN = 100  # histories that are kept, to be read on from where they were left
SURVEYED = 1_000  # runs


class Archive(Store):
    def __init__(self, link: Link) -> None:
        self._link, self._label = link, link.label
        self._on_change = lambda: None
        self._tails: OrderedDict[str, Tail] = OrderedDict()

    async def delete(self, id: str) -> None:
        raise ValueError("on Temporal, a run is deleted with `temporal workflow delete`")

    async def prune(self, older_than: float | timedelta) -> int:
        """Delete the large values of runs that Temporal no longer has, and count those runs."""
        before, link = time.time() - seconds(older_than), self._link
        gone = [id for id in await link.shelf.runs(before) if not await link.describe(id)]
        for id in gone:
            await link.shelf.clear(id, before)
        return len(gone)

    async def _tail(self, id: str) -> Tail:
        if tail := self._tails.get(id):
            await tail.refresh()
        if tail and tail.closed:  # it may have been reset or deleted since
            found = await self._link.describe(id)
            tail = tail if found and found.run_id == tail.history else None
        tail = tail or await Tail.open(self._link, id, keep=True)
        self._tails[id] = tail
        self._tails.move_to_end(id)
        if len(self._tails) > OPEN:
            self._tails.popitem(last=False)
        return tail

    async def _info(self, id: str) -> RunInfo:
        return (await self._tail(id)).info()

    async def _list(self, wanted: RunQuery, limit: int, offset: int) -> list[RunInfo]:
        status = wanted.status
        which = "= 'Running'" if status and status not in inbox.ENDED else "!= 'ContinuedAsNew'"
        query = f"WorkflowType = '{RUN}' AND ExecutionStatus {which}"
        found: dict[str, RunInfo] = {}
        with self._link.asking():
            async for each in self._link.client.list_workflows(query):
                if len(found) >= limit + offset:
                    break
                ours = each.task_queue.startswith(self._link.queue(""))
                if ours and each.id.startswith(wanted.prefix) and each.id not in found:
                    info = await self._listed(each)
                    if wanted.matches(info):
                        found[each.id] = info
        return list(found.values())[offset:]

    async def _listed(self, workflow: WorkflowExecution) -> RunInfo:
        """From the memo, which is written when the state or status changes."""
        memo: Any = await workflow.memo()
        (machine, name, started), (step, changed, asks) = memo["clickpen"], memo["step"]
        status, error = memo["status"], memo.get("error")
        if workflow.status != WorkflowExecutionStatus.RUNNING and status not in inbox.ENDED:
            status, error = "failed", "its workflow was closed from outside"
        elif asks:
            return await self._info(workflow.id)
        state = memo["state"]
        return RunInfo(
            workflow.id, machine, name, status, state, step, started, changed, 0, error, ()
        )

    async def _overview(self, wanted: RunQuery, limit: int, offset: int) -> Overview:
        """Cover only the latest runs, because a run must be listed to be counted."""
        return overview_of(await self._list(RunQuery(), SURVEYED, 0), wanted, limit, offset)

    async def _step_range(self, id: str) -> tuple[int, int]:
        rows = await self._back_to(id, 1)
        return rows[0].number, rows[-1].number

    async def _rows(self, id: str, first: int, last: int | None) -> list[Row]:
        return _leading_to(await self._back_to(id, first), first, last)

    async def _steps(self, id: str, first: int, last: int) -> list[Row]:
        return [row for row in await self._rows(id, first, last) if row.number >= first]

    async def _rows_at(self, id: str, step: int | None) -> list[Row]:
        rows = await self._back_to(id, step)
        history.check_kept(id, step, rows[0].number, rows[-1].number)
        return _leading_to(rows, step or rows[-1].number, step)

    async def _back_to(self, id: str, step: int | None) -> list[Row]:
        """The rows of as many histories as that takes, and as Temporal still has."""
        tail = await self._tail(id)
        assert tail.rows
        while step is not None and tail.rows[0].number > step and (origin := tail.origin):
            older = await Tail.of_history(self._link, id, origin)
            if tail.origin == origin:  # else another reader has been quicker
                tail.rows[:0], tail.origin = (older.rows or [])[:-1], older.origin or ""
        return tail.rows

    async def _post(self, message: inbox.InboxMessage) -> None:
        post, target = posting(message), message.target
        tail = await self._tail(target)
        if post.key not in tail.book["seen"] and not (
            tail.has(target) and await self._link.post(post)
        ):
            raise NotRunning(f"the run {target!r} is over")

    async def _decide(self, id: str, approval: Approval, decision: Decision) -> None:
        tail, post = await self._tail(id), deciding(approval.id, decision, time.time())
        if await self._link.post(post):
            await tail.until(lambda: approval.id in tail.decisions)
        if tail.decisions.get(approval.id) != post.key:
            raise LookupError(f"{approval.id!r} no longer waits for approval")

    async def _fork(self, run: str, id: str, row: Row, summary: Summary) -> None:
        about = (await self._tail(run)).book["about"]
        about = about | {"started": row.time, "summary": list(summary)}
        body = Record([row], {"about": about}, whole=True).text()
        body = await self._link.shelf.put(id, body, "the fork")
        turned = Turned(body, os.urandom(6).hex(), memo=memo_of(about, None, 1, row.time))
        start = Start(turned, self._link.lease, [Post("restart")])
        if not await self._link.start(id, about["machine"], start):
            raise ValueError(f"there is a run {id!r} already")


def _leading_to(rows: list[Row], first: int, last: int | None) -> list[Row]:
    """These steps, from the whole one that they build on."""
    at = min(max(0, first - rows[0].number), len(rows) - 1)
    while not rows[at].whole:
        at -= 1
    return rows[at : None if last is None else max(0, last + 1 - rows[0].number)]
