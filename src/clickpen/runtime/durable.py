"""The runs of a runtime that has a store: starting one, and finding one that is there."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from clickpen.core.approvals import Approval, Decision
from clickpen.core.errors import NameTaken, NotRunning
from clickpen.core.events import Cast, Done, Failed, Info
from clickpen.core.lifecycle import not_running
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import RunEffect, RunTree
from clickpen.core.signals import Decide
from clickpen.core.snapshot import SEPARATOR, root_of
from clickpen.core.step_state import work_id_of
from clickpen.core.supervisor import RetryChild
from clickpen.runtime.catalog import MachineCatalog, Machines
from clickpen.runtime.commit_builder import CommitBuilder
from clickpen.runtime.process import Host, wait_cancelled
from clickpen.runtime.stream import Answer, settle, unwrap
from clickpen.runtime.view import RunView, ViewAddress, runtime_closed
from clickpen.runtime.worker import Worker
from clickpen.store import commits, history, inbox, polling, retry
from clickpen.store.codec import codec_of
from clickpen.store.errors import StoreError
from clickpen.store.inbox import InboxMessage, Kind, PostResult
from clickpen.store.load import check_same_start, load_tree, read_rows
from clickpen.store.row_reader import RowReader
from clickpen.store.store import Store
from clickpen.tracing import trace_run


class StoreBackend:
    def __init__(self, store: Store, worker: Worker, grace: float) -> None:
        self.host, self.store, self.worker, self._grace = worker.host, store, worker, grace
        self.catalog = worker.catalog
        store._on_change = worker.poll_now

    @classmethod
    async def open(
        cls, where: str | os.PathLike[str], machines: Machines, lease: float, grace: float
    ) -> StoreBackend:
        catalog = MachineCatalog(machines)
        async with contextlib.AsyncExitStack() as undo:
            store = await undo.enter_async_context(Store(where, create=True))
            await (worker := Worker(Host(), store._db_thread, catalog, lease)).open()
            undo.pop_all()
        return cls(store, worker, grace)

    @property
    def closing(self) -> bool:
        return self.worker.closing

    def follow(self, view: RunView) -> None:
        self.worker.views.follow(view)

    async def start(
        self, tree: RunTree, first: list[RunEffect], input: object, now: float
    ) -> StoreAddress:
        """A new run; or, if its id is in the store, that run."""
        id, worker = tree.id, self.worker
        if held := worker.loaded(id):  # if that was deleted, its commits must not reach a new run
            await self.refresh(held.view)
        if worker.loaded(id) or (view := await self._create(tree, first, input, now)) is None:
            return await self._rejoin(tree, input)
        return StoreAddress(self, view, id)

    def _create(
        self, tree: RunTree, first: list[RunEffect], input: object, now: float
    ) -> asyncio.Future[RunView | None]:
        """Gives None if the id exists. Cancelling this does not cut off the run's first work."""
        id, machine, worker = tree.id, tree.machine, self.worker
        if worker.closing:
            raise NotRunning("this Runtime has closed")
        builder = CommitBuilder(tree, worker.id, 0)
        if run_tracer := trace_run(tree):
            builder.writer.trace = run_tracer.origin()
        builder.begin(input, now, first)
        commit, run_effects = builder.build(now)
        started: asyncio.Future[RunView | None] = self.host.loop.create_future()

        def created(job: asyncio.Future[bool]) -> None:
            error = job.exception() or (None if job in worker.starting else runtime_closed(id))
            worker.starting.discard(job)
            held = worker.hold(builder, now, run_tracer) if not error and job.result() else None
            if run_tracer and not held:
                run_tracer.leave("not_started")
            if error and not started.cancelled():
                started.set_exception(error)
            elif not started.cancelled():
                started.set_result(held.view if held else None)
            if held:
                held.begin(commit, run_effects, sent)  # behind the starter, which may subscribe
                if commits.reaches_others(commit):
                    worker.poll_now()
            elif isinstance(error, StoreError):  # it may have been committed all the same
                worker.claim(id, machine)

        name, sent = worker.catalog.name_of(machine), time.monotonic()
        job = worker.db_thread.write(id, commits.create, commit, name, tree.root.name)
        job.add_done_callback(created)
        worker.starting.add(job)
        return started

    async def _rejoin(self, tree: RunTree, input: object) -> StoreAddress:
        id, catalog = tree.id, self.worker.catalog
        catalog.check(id, (await self.store.run(id)).machine, tree.machine)
        for row in await self.worker.db_thread.read(commits.steps, id, 1, 1):  # unless it is pruned
            check_same_start(row, tree, input)
        return await self.get(id, tree.machine)

    async def get(self, id: str, machine: AnyMachine | None) -> StoreAddress:
        return StoreAddress(self, await self._view(id, machine), id)

    async def find(self, name: str, machine: AnyMachine | None = None) -> StoreAddress | None:
        """`machine` is used if the run is one of its kind, and this runtime has no other."""
        if (found := await self.worker.db_thread.read(history.run_named, name)) is None:
            return None
        target, kind = found
        catalog = self.worker.catalog
        known = catalog.find(root_of(target), kind)
        if known is None and machine and catalog.name_of(machine) != kind:
            raise NameTaken(f"the name {name!r} is taken by a {kind}")
        view = await self._view(root_of(target), known or machine)
        return StoreAddress(self, view, target, name) if target in view.publishers else None

    async def _view(self, id: str, machine: AnyMachine | None) -> RunView:
        worker = self.worker
        if not worker.loaded(id) and (view := worker.views.get(id)) and not view.ended:
            await self.refresh(view)
        if (view := worker.views.get(id)) is None or view.ended:
            wants = {id: polling.Subscription(0, False, False, [])}
            news = (await worker.db_thread.read(polling.run_updates, wants, self.host.now())).get(
                id
            )
            if news is None:
                raise history.no_such_run(worker.db_thread.db, id)
            if (view := worker.views.get(id)) is None or view.ended:
                return await self._open(id, worker.catalog.choose(id, news.machine, machine), news)
        if machine:
            worker.catalog.check(id, worker.catalog.name_of(view.machine), machine)
        worker.catalog.attach(id, view.machine)
        return view

    async def _open(self, id: str, machine: AnyMachine, news: polling.RunUpdate) -> RunView:
        worker, tree = self.worker, load_tree(machine, id, reader := read_rows(id, news.rows))
        view = worker.views.open(tree, news.started, reader.step)
        view.publish_snapshots(tree)
        if not view.ended and worker.catalog.attach(id, machine):
            await worker.db_thread.write(id, commits.set_keeper, worker.id, id)
        worker.poll_now()
        return view

    async def refresh(self, view: RunView) -> None:
        asked = view.interest()
        news = await self.worker.db_thread.read(
            polling.run_updates, {view.id: asked}, self.host.now()
        )
        self.worker.learn(view, asked, news.get(view.id))

    async def retry(self, id: str, machine: AnyMachine | None, skip: bool) -> StoreAddress:
        worker, info = self.worker, await self.store.run(id)
        machine = worker.catalog.choose(id, info.machine, machine)
        if info.status not in ("failed", "parked"):
            raise ValueError(f"the run {id!r} is {info.status}, not failed or parked")
        if info.status == "parked":
            tree = load_tree(machine, id, await self.store._reader_at(id, None))
            for supervisor, key in retry.parked_children(tree):
                body = codec_of(machine).dumps(Cast(RetryChild(key, skip)))
                message = inbox.InboxMessage(
                    self.host.now(), supervisor, "signal", None, None, body
                )
                await worker.db_thread.write(id, inbox.post, message, False)
        else:
            rows = await worker.db_thread.read(history.rows, id, max(1, info.step - 1), info.step)
            commit = retry.retry_commit(machine, id, rows, skip, worker.id, self.host.now())
            await worker.db_thread.write(id, commits.reopen, commit)
            view = worker.views.get(id)  # it may not have seen the failure yet
            if view and not view.ended and view.step <= info.step:
                view.end(load_tree(machine, id, RowReader(rows)).root.outcome)  # type: ignore[arg-type]
        worker.catalog.forget(id)
        worker.catalog.attach(id, machine)
        found = await self.get(id, machine)
        worker.claim(id, machine)
        return found

    async def close(self) -> None:
        try:
            await self.worker.close(self._grace)
        finally:
            await self.store.__aexit__()


# MERGED: How a `Ref` reaches a stored run: through its inbox, whichever process holds it.


class StoreAddress(ViewAddress[StoreBackend, RunView]):
    __slots__ = ()

    async def send(self, event: Cast | Info, id: str | None) -> None:
        try:
            unwrap(await self._deliver("signal", event, id))
        except inbox.NeedsReceipt:  # only the machine knows whether it would postpone this too
            unwrap(await self._deliver("receipted", event, id))

    async def approvals(self) -> list[Approval]:
        if self._publisher.outcome and not await self._follow_name():
            return []
        self._check_open()
        waiting = (await self._backend.store.run(self._view.id)).approvals
        return [each for each in waiting if each.id.startswith(self.id + SEPARATOR)]

    async def decide(self, approval: str, decision: Decision) -> None:
        signal = Decide(work_id_of(approval), decision)
        unwrap(await self._post("receipted", None, inbox.decide, self.host.now(), approval, signal))

    async def _send(self, message: InboxMessage) -> Done | Failed:
        terms = True, self._view.started, self._publisher.outcome is not None
        return await self._post(
            message.kind, message, inbox.post, message, *terms, refusals=NotRunning
        )

    async def _ask_to_leave(self, message: InboxMessage) -> Done | Failed:
        return await self._post("signal", message, inbox.post, message, False, self._view.started)

    async def _wait_for_tasks(self) -> None:
        if held := self._view.holder():
            await wait_cancelled(held.scheduler.tasks_of(self.id))

    async def _post(
        self,
        kind: Kind,
        message: InboxMessage | None,
        work: Callable[..., PostResult | Exception],
        *arguments: Any,
        refusals: Any = (),
    ) -> Done | Failed:
        """Wait until a message is in the inbox, and for its reply if that kind has one."""
        self._check_open()
        view, worker = self._view, self._backend.worker
        answer: Answer = self.host.loop.create_future()

        def posted(job: asyncio.Future[PostResult | Exception]) -> None:
            """Even if its sender has given up, and before any later commit is acted on."""
            result = job.exception() or job.result()
            if isinstance(result, refusals) and not answer.done():
                answer.set_exception(result)
            elif isinstance(result, Exception):
                settle(answer, Failed(result))
            elif isinstance(result, PostResult):
                self._await_reply(view, kind, result, answer, message is None or bool(message.id))
                held = worker.loaded(view.id)
                if held and message and not result.duplicate and result.number == held.received + 1:
                    held.receive([(result.number, message)])
                elif result.owner in (None, worker.id) and not view.ended:
                    worker.claim(view.id, view.machine)

        worker.db_thread.write(view.id, work, *arguments).add_done_callback(posted)
        return await answer

    def _await_reply(
        self, view: RunView, kind: Kind, posted: PostResult, answer: Answer, keep: bool
    ) -> None:
        worker = self._backend.worker
        if posted.reply:
            settle(answer, view.decode(posted.reply))
        elif kind == "signal":
            settle(answer, Done())
        elif worker.closing:
            settle(answer, Failed(runtime_closed(view.id)))
        elif outcome := view.publishers[view.id].outcome:  # and the run has been retried since
            settle(answer, Failed(not_running(view.id, outcome)))
        else:
            view.expect(posted.number, answer)
            worker.views.follow(view)
            if not keep:
                answer.add_done_callback(lambda _: worker.spent.append((view.id, posted.number)))
