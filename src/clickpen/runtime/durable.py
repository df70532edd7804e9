"""The backend with a store: how it starts, finds and retries runs, and how a `Ref` reaches them.

Every message goes through the run's inbox in the store, whichever worker owns the run.
"""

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
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.run_tree import RunEffect, RunTree
from clickpen.core.signals import Decide
from clickpen.core.snapshot import SEPARATOR, root_of
from clickpen.core.step_state import work_id_of
from clickpen.core.supervisor import RetryChild
from clickpen.runtime.balance import put_off_tasks
from clickpen.runtime.catalog import MachineCatalog, Machines
from clickpen.runtime.commit_builder import CommitBuilder
from clickpen.runtime.process import Host, wait_cancelled
from clickpen.runtime.stream import ReplyFuture, settle, unwrap
from clickpen.runtime.view import RunView, ViewAddress, runtime_closed
from clickpen.runtime.worker import Worker
from clickpen.store import commits, crash_counts, history, inbox, retry
from clickpen.store.codec import codec_of
from clickpen.store.commits import RunUpdate, Subscription, run_updates
from clickpen.store.errors import StoreError
from clickpen.store.inbox import InboxMessage, PostResult
from clickpen.store.load import check_same_start, load_tree, read_rows
from clickpen.store.row_reader import RowReader
from clickpen.store.store import Store
from clickpen.tracing import trace_run


class StoreBackend:
    def __init__(self, store: Store, worker: Worker, grace: float) -> None:
        self.host, self.store, self.worker, self._grace = worker.host, store, worker, grace
        self.catalog, self._db_thread = worker.catalog, worker.db_thread
        store._on_change = worker.on_store_change

    @classmethod
    async def open(
        cls,
        host: Host,
        location: str | os.PathLike[str],
        machines: Machines,
        lease: float,
        grace: float,
        max_runs: int | None,
    ) -> StoreBackend:
        catalog = MachineCatalog(machines)
        host.clients.check(catalog.served.values())
        async with contextlib.AsyncExitStack() as cleanup:
            store = await cleanup.enter_async_context(Store(location, create=True))
            await (worker := Worker(host, store._db_thread, catalog, lease, max_runs)).open()
            cleanup.pop_all()
        return cls(store, worker, grace)

    @property
    def closing(self) -> bool:
        return self.worker.closing

    async def start(
        self, tree: RunTree, run_effects: list[RunEffect], input: object, now: float
    ) -> StoreAddress:
        """Create a run. If its id is in the store already, return the stored run."""
        id, worker = tree.id, self.worker
        if process := worker.loaded(
            id
        ):  # if it was deleted, its commits must not reach the new run
            await self.refresh(process.view)
        if not worker.loaded(id) and (view := await self._create(tree, run_effects, input, now)):
            return StoreAddress(self, view, id)
        if (name := (await self.store.run(id)).machine) != self.catalog.name_of(tree.machine):
            self.catalog.choose(id, name, tree.machine, await self.store._reader_at(id, None))
        for row in await self._db_thread.read(
            commits.fetch_steps, id, 1, 1
        ):  # none, if it is pruned
            check_same_start(row, tree, input)
        return await self.get(id, tree.machine)

    def _create(
        self, tree: RunTree, run_effects: list[RunEffect], input: object, now: float
    ) -> asyncio.Future[RunView | None]:
        """Resolve to None if the id exists. The run still begins if the future is cancelled."""
        id, machine, worker = tree.id, tree.machine, self.worker
        if worker.closing:
            raise NotRunning("this Runtime has closed")
        if leaves := not (tree.root.outcome or worker.admits(id, machine)):
            run_effects = put_off_tasks(tree, run_effects, now)
        builder = CommitBuilder(tree, worker.id, 0)
        builder.writer.carried |= self.catalog.namesake(machine)
        if run_tracer := trace_run(tree):
            builder.writer.trace = run_tracer.origin()
        try:
            builder.begin(input, now, run_effects)
        except Exception:
            if run_tracer:
                run_tracer.leave("not_started")
            raise
        commit, run_effects = builder.build(now)
        started: asyncio.Future[RunView | None] = self.host.loop.create_future()

        def on_created(job: asyncio.Future[bool]) -> None:
            error = job.exception() or (None if job in worker.starting else runtime_closed(id))
            worker.starting.discard(job)
            created = not error and job.result()
            process = worker.add_created(builder, now, run_tracer) if created else None
            if run_tracer and not process:
                run_tracer.leave("not_started")
            if error and not started.cancelled():
                started.set_exception(error)
            elif not started.cancelled():
                started.set_result(process.view if process else None)
            if process:  # the starter resumes before the effects, so that it can subscribe
                process.begin(commit, run_effects, sent_at)
                if leaves:
                    process.leave()
                if commits.may_post(commit):
                    worker.poll_now()
            elif isinstance(error, StoreError):  # the commit may have succeeded anyway
                worker.claim(id, machine)

        name, sent_at = self.catalog.name_of(machine), time.monotonic()
        job = self._db_thread.write(id, commits.create, commit, name, tree.root.name)
        job.add_done_callback(on_created)
        worker.starting.add(job)
        return started

    async def get(self, id: str, machine: AnyMachine | None) -> StoreAddress:
        return StoreAddress(self, await self._view(id, machine), id)

    async def find(self, name: str, machine: AnyMachine | None = None) -> StoreAddress | None:
        """Look up a name. `machine` is used only if the catalog has no machine for the run."""
        if (found := await self._db_thread.read(history.run_named, name)) is None:
            return None
        id, machine_name = found
        known = self.catalog.find(root_of(id), machine_name)
        if known is None and machine and self.catalog.name_of(machine) != machine_name:
            reader = await self.store._reader_at(root_of(id), None)
            if not self.catalog.is_rewrapped(machine, machine_name, reader):
                raise NameTaken(f"the name {name!r} is taken by a {machine_name}")
        view = await self._view(root_of(id), known or machine)
        return StoreAddress(self, view, id, name) if id in view.publishers else None

    async def _view(self, id: str, machine: AnyMachine | None) -> RunView:
        views = self.worker.views
        if not self.worker.loaded(id) and (view := views.live(id)):
            await self.refresh(view)
        if (view := views.live(id)) is None:
            if (update := await self._read_update(id, Subscription(0, False, False, []))) is None:
                raise history.no_such_run(self._db_thread.db, id)
            if (view := views.live(id)) is None:  # another task may have opened a view meanwhile
                return await self._open_view(id, machine, update)
        if machine:
            self.catalog.check_same(id, view.machine, machine)
        self.catalog.attach(id, view.machine)
        return view

    async def _open_view(self, id: str, given: AnyMachine | None, update: RunUpdate) -> RunView:
        reader = read_rows(id, update.rows)
        machine = self.catalog.choose(id, update.machine, given, reader)
        tree = load_tree(machine, id, reader, self.host.now())
        if tree.root.outcome is None:  # this worker may claim any unfinished run that has a view
            self.host.clients.check([machine])
        view = self.worker.views.open(tree, update.started, reader.step)
        view.publish_snapshots(tree)
        if not view.ended and self.catalog.attach(id, machine):
            await self._db_thread.write(id, commits.set_keeper, self.worker.id, id)
        self.worker.poll_now()
        return view

    async def _read_update(self, id: str, subscription: Subscription) -> RunUpdate | None:
        updates = await self._db_thread.read(run_updates, {id: subscription}, self.host.now())
        return updates.get(id)

    async def refresh(self, view: RunView) -> None:
        subscription = view.subscription()
        self.worker.apply_update(view, subscription, await self._read_update(view.id, subscription))

    def follow(self, view: RunView) -> None:
        self.worker.views.follow(view)
        if not self.worker.loaded(view.id):
            self.worker.relay.listen([view])

    async def retry(self, id: str, machine: AnyMachine | None, skip: bool) -> StoreAddress:
        worker, info = self.worker, await self.store.run(id)
        reader = await self.store._reader_at(id, None)
        machine = self.catalog.choose(id, info.machine, machine, reader)
        if info.status not in ("failed", "parked"):
            raise ValueError(f"the run {id!r} is {info.status}, not failed or parked")
        self.host.clients.check([machine])
        if info.status == "parked" and (info.error or "").startswith(crash_counts.CRASH_LOOP):
            if skip:
                raise ValueError(
                    f"nothing says which message, if any, made the run {id!r} kill its workers, "
                    "so none can be skipped. A fork of the run leaves its unread messages behind"
                )
            await self._db_thread.write(id, crash_counts.unpark, id)
        elif info.status == "parked":
            tree = load_tree(machine, id, reader)
            for supervisor, key in retry.parked_children(tree):
                body = codec_of(machine).dumps(Cast(RetryChild(key, skip)))
                message = InboxMessage(self.host.now(), supervisor, "signal", None, None, body)
                await self._db_thread.write(id, inbox.post, message, False)
        else:
            rows = await self._db_thread.read(
                history.fetch_rows, id, max(1, info.step - 1), info.step
            )
            commit = retry.retry_commit(machine, id, rows, skip, worker.id, self.host.now())
            await self._db_thread.write(id, commits.reopen, commit)
            view = worker.views.live(id)
            if view and view.step <= info.step:  # the view has not seen the failure yet
                view.end(load_tree(machine, id, RowReader(rows)).root.outcome)  # type: ignore[arg-type]
        self.catalog.forget(id)
        self.catalog.attach(id, self.catalog.choose(id, info.machine, machine, reader))
        address = await self.get(id, machine)
        worker.claim_if_admitted(id, machine)
        return address

    async def close(self) -> None:
        try:
            await self.worker.close(self._grace)
        finally:
            await self.store.__aexit__()


class StoreAddress(ViewAddress[StoreBackend, RunView]):
    __slots__ = ()

    async def send(self, event: Cast | Info, id: str | None) -> None:
        try:
            unwrap(await self._deliver("signal", event, id))
        except inbox.NeedsReceipt:  # only the machine knows if it would postpone this message too
            unwrap(await self._deliver("receipted", event, id))

    async def waiting(self) -> list[Approval | Question]:
        if self._publisher.outcome and not await self._follow_name():
            return []
        self._check_open()
        info = await self._backend.store.run(self._view.id)
        waiting: list[Approval | Question] = [*info.approvals, *info.questions]
        return [request for request in waiting if request.id.startswith(self.id + SEPARATOR)]

    async def decide(self, approval: str, decision: Decision | UserAnswer) -> None:
        signal = Decide(work_id_of(approval), decision)
        unwrap(await self._post(None, inbox.decide, self.host.now(), approval, signal))

    async def _send(self, message: InboxMessage) -> Done | Failed:
        args = message, True, self._view.started, self._publisher.outcome is not None
        return await self._post(message, inbox.post, *args, raises=NotRunning)

    async def _send_stop(self, message: InboxMessage) -> Done | Failed:
        return await self._post(message, inbox.post, message, False, self._view.started)

    async def _wait_for_tasks(self) -> None:
        if process := self._view.last_process():
            await wait_cancelled(process.scheduler.tasks_of(self.id))

    async def _post(
        self,
        message: InboxMessage | None,
        write: Callable[..., Any],
        *args: Any,
        raises: Any = (),
    ) -> Done | Failed:
        """Write a message (None for a decision) to the inbox, and wait for its reply, if any."""
        self._check_open()
        view, worker = self._view, self._backend.worker
        answer: ReplyFuture = self.host.loop.create_future()

        # This callback runs even if the sender has given up, and before any later commit's effects.
        def on_posted(job: asyncio.Future[PostResult | Exception]) -> None:
            result = job.exception() or job.result()
            if isinstance(result, raises) and not answer.done():
                answer.set_exception(result)
            elif isinstance(result, Exception):
                settle(answer, Failed(result))
            elif isinstance(result, PostResult):
                self._expect_reply(view, message, result, answer)
                process = worker.loaded(view.id)
                is_next = process and not result.duplicate and result.number == process.received + 1
                if process and message and is_next:
                    process.receive([(result.number, message)])
                elif result.owner in (None, worker.id) and not view.ended:
                    claim = worker.claim if result.owner else worker.claim_if_admitted
                    claim(view.id, view.machine)

        worker.db_thread.write(view.id, write, *args).add_done_callback(on_posted)
        return await answer

    def _expect_reply(
        self, view: RunView, message: InboxMessage | None, posted: PostResult, answer: ReplyFuture
    ) -> None:
        worker = self._backend.worker
        if posted.reply:
            settle(answer, view.decode_reply(posted.reply))
        elif message and message.kind == "signal":
            settle(answer, Done())
        elif worker.closing:
            settle(answer, Failed(runtime_closed(view.id)))
        elif outcome := view.publishers[view.id].outcome:  # the run failed, and was retried since
            settle(answer, Failed(not_running(view.id, outcome)))
        else:
            view.add_caller(posted.number, answer)
            worker.views.follow(view)
            if message and not message.id:  # no resend can ask for this reply
                reply = view.id, posted.number
                answer.add_done_callback(lambda _: worker.used_replies.append(reply))
