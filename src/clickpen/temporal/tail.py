"""Reading a run from its workflow's history, as that grows.

So only what is committed is seen, no worker is needed, and waiting adds no events. An update or a
query would have none of those three.
"""

from __future__ import annotations

import asyncio
import copy
import json
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from temporalio.api.common.v1 import Payloads, WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import (
    GetWorkflowExecutionHistoryRequest,
    GetWorkflowExecutionHistoryResponse,
)
from temporalio.service import RPCError, RPCStatusCode

from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import RunTree
from clickpen.store import inbox
from clickpen.store.commits import Summary
from clickpen.store.history import RunInfo
from clickpen.store.load import load_tree, opening_run
from clickpen.store.row_reader import Row, RowReader
from clickpen.temporal.link import Link
from clickpen.temporal.record import Book, Record
from clickpen.temporal.wire import MESSAGES, Post, Turned, Window, posts_in

DECISION = "\t"  # a decision's key is this, its approval's id, this again, and a random part

_ENDS = {
    "workflow_execution_completed_event_attributes": "has ended",
    "workflow_execution_failed_event_attributes": "has failed",
    "workflow_execution_terminated_event_attributes": "was terminated",
    "workflow_execution_timed_out_event_attributes": "has timed out",
    "workflow_execution_canceled_event_attributes": "was cancelled",
}


class Listener(Protocol):
    @property
    def streamed(self) -> bool: ...
    def recorded(self, record: Record) -> None: ...  # which plays its rows
    def progressed(self, task: str, window: Window) -> None: ...


class Tail:
    """`history` is Temporal's run id: a run has a new one each time that it continues as new."""

    def __init__(self, link: Link, id: str, history: str, keep: bool = False) -> None:
        self.link, self.id, self.history = link, id, history
        self.reader, self.book, self.time, self.unread = RowReader(), Book(), 0.0, 0
        self.rows: list[Row] | None = [] if keep else None
        self.origin: str | None = None  # the history before the first that was read
        self.closed = ""  # how the workflow has ended
        self.decisions: dict[str, str] = {}  # the key of the first, by approval
        self.listener: Listener | None = None
        self._earlier: set[str] = set()
        self._mark, self._event, self._token = "", 0, b""
        self._converter = link.converter(id)
        self._reading: asyncio.Task[None] | None = None

    @classmethod
    async def open(cls, link: Link, id: str, keep: bool = False) -> Tail:
        if (found := await link.describe(id)) is None:
            raise link.missing(id)
        await (tail := cls(link, id, found.run_id, keep))._reach(found.run_id, found.history_length)
        return tail

    @classmethod
    async def of_history(cls, link: Link, id: str, history: str) -> Tail:
        """One that has been continued as new."""
        await (tail := cls(link, id, history, keep=True)).until(lambda: tail._earlier)
        return tail

    async def refresh(self) -> None:
        """Read all that has been committed by now."""
        if not self.closed and (found := await self.link.describe(self.id)):
            await self._reach(found.run_id, found.history_length)
        else:
            self.closed = self.closed or "was deleted"

    async def _reach(self, history: str, event: int) -> None:
        await self.until(
            lambda: history in self._earlier or (history == self.history and self._event >= event)
        )

    async def until(self, enough: Callable[[], object]) -> None:
        """Or until the workflow has closed."""
        while not (enough() or self.closed):
            if self._reading is None or self._reading.done():
                self._reading = self.link.poll(self._read())
            await self.link.outcome(self._reading, self.id)

    def has(self, run: str) -> bool:
        """Whether this run or child has yet to end."""
        over = self.closed or self.reader.root.outcome
        return not over and run.removeprefix(self.id) in self.reader.document["runs"]

    def some(self, machine: AnyMachine, runs: Iterable[str]) -> RunTree:
        """Only these runs, since a family may have thousands. The first stands as its root."""
        part, trees = copy.copy(self.reader), self.reader.document["runs"]
        suffixes = (run.removeprefix(self.id) for run in runs)
        part.document = part.document | {
            "runs": {each: trees[each] for each in suffixes},
            "mail": [],
        }
        return load_tree(machine, self.id, part)

    def info(self) -> RunInfo:
        about = self.book["about"]
        _, status, state, error, approvals, _ = Summary(*about["summary"])
        asked = inbox.builtin_codec().loads(approvals)
        waiting: Any = tuple(each for each in asked if each.id not in self.decisions)
        status = "running" if status == "waiting" and not waiting else status
        error = error and json.loads(error)
        if self.closed and status not in inbox.ENDED:
            status, error, waiting = "failed", f"its workflow {self.closed}", ()
        name = self.reader.expand(self.reader.root.name)
        times = about["started"], self.time
        head: Any = self.id, about["machine"], name, status, state, self.reader.step
        return RunInfo(*head, *times, self.unread, error, waiting)  # type: ignore[call-arg]

    async def _read(self) -> None:
        if not (pages := await self.link.found(self._page(self._token))):
            self.closed = "was deleted"
            return
        for event in pages[0].history.events:
            if event.event_id > self._event and not await self._see(event):
                return
            self._event = max(self._event, event.event_id)
        self._token = pages[0].next_page_token

    async def _page(self, token: bytes) -> GetWorkflowExecutionHistoryResponse:
        """The next. If there is none, the server waits for twenty seconds."""
        client = self.link.client
        request = GetWorkflowExecutionHistoryRequest(
            namespace=client.namespace,
            execution=WorkflowExecution(workflow_id=self.id, run_id=self.history),
            next_page_token=token,
            wait_new_event=True,
        )
        try:
            return await client.workflow_service.get_workflow_execution_history(request, retry=True)
        except RPCError as error:
            stale = error.status == RPCStatusCode.INVALID_ARGUMENT or "branch" in error.message
            if not (token and stale):
                raise
        return await self._page(b"")  # the server disowns a token now and then

    async def _see(self, event: HistoryEvent) -> bool:
        """False if the run goes on in another history."""
        kind = event.WhichOneof("attributes") or ""
        facts: Any = getattr(event, kind, None)
        match kind.removesuffix("_event_attributes"):
            case "workflow_execution_started":
                start = await self._decode(facts.input)
                await self._take(Turned(**start["turned"]))
                self.origin = (
                    facts.continued_execution_run_id if self.origin is None else self.origin
                )
                self.unread = 0
                self._note([Post(**each) for each in start["mail"]])
            case "marker_recorded" if "result" in facts.details:
                await self._take(Turned(**await self._decode(facts.details["result"])))
            case "workflow_execution_signaled" if facts.signal_name == "post":
                self._note(posts_in(await self._converter.decode(facts.input.payloads)))
            case "activity_task_completed" if self.listener and self.listener.streamed:
                if isinstance(result := await self._decode(facts.result), dict):
                    self._note([Post(**result)])
            case "workflow_execution_continued_as_new":
                self._earlier.add(self.history)
                self.history, self._event, self._token = facts.new_execution_run_id, 0, b""
                return False
            case _ if kind in _ENDS:
                self.closed = _ENDS[kind]
        return True

    async def _decode(self, payloads: Payloads) -> Any:
        return (await self._converter.decode(payloads.payloads))[0]

    def _note(self, posts: list[Post]) -> None:
        for post in posts:
            self.unread += post.kind in MESSAGES
            if post.key.startswith(DECISION):
                self.decisions.setdefault(post.key.split(DECISION)[1], post.key)
            if post.progress and self.listener:
                self.listener.progressed(post.key, post.progress)

    async def _take(self, turned: Turned) -> None:
        if turned.problem or turned.mark == self._mark:  # the last of one history begins the next
            return
        text = await self.link.shelf.get(self.id, turned.body)
        with opening_run(self.id):
            record = Record.of(text)
        self.book.apply(record)
        self._mark, self.unread = turned.mark, self.unread - record.read
        self.time = record.rows[-1].time if record.rows else self.time
        if self.rows is not None:
            self.rows += record.rows
        if self.listener:
            self.listener.recorded(record)
        else:
            with opening_run(self.id):
                for row in record.rows:
                    self.reader.apply(row)
