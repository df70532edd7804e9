"""A worker on a shared store: which run trees it claims, loads and releases.

`Worker` polls for due runs many times a second, and at once after it has made a run due. A run
stays loaded while it has work and for `LINGER` after. Once released, it costs nothing until due.
Each loaded tree is a `DurableProcess` (`durable_process.py`), which makes its own commits.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

from clickpen.core.errors import Failure, Suspended
from clickpen.core.events import Failed
from clickpen.core.machine import AnyMachine
from clickpen.runtime.adoption import Adoption
from clickpen.runtime.balance import Balancer
from clickpen.runtime.catalog import TOOL_WAIT, MachineCatalog
from clickpen.runtime.commit_builder import CommitBuilder
from clickpen.runtime.crash_recovery import CrashRecovery
from clickpen.runtime.durable_process import BACKOFF, DurableProcess
from clickpen.runtime.lease import TICK, LeaseHeartbeat
from clickpen.runtime.logs import log, log_fields, run_log_fields
from clickpen.runtime.process import Host
from clickpen.runtime.relay import ProgressRelay, publish_relayed
from clickpen.runtime.view import RunView, RunViews, runtime_closed
from clickpen.store import commits, inbox, polling
from clickpen.store.commits import Commit, RunUpdate, Subscription
from clickpen.store.database import DbThread
from clickpen.store.errors import NewerVersion, StoreError, Unreadable
from clickpen.store.load import load_tree, read_rows, reason_of
from clickpen.store.polling import PollResult
from clickpen.store.row_reader import RowReader
from clickpen.tracing import RunTracer, trace_run

LINGER = 5.0  # seconds that an idle run stays loaded
MAX_IDLE = 1_000
MAX_ACTIVE = 10_000  # beyond this many, due runs are left for later or for other workers
MAX_CLAIMS = 200  # per poll
POLL_PAUSE = 10  # the pause after a poll is at least this many times the poll's duration


class Worker:
    def __init__(
        self,
        host: Host,
        db_thread: DbThread,
        catalog: MachineCatalog,
        lease: float,
        max_runs: int | None,
    ) -> None:
        self.id = os.urandom(8).hex()
        self.host, self.db_thread, self.catalog, self.lease = host, db_thread, catalog, lease
        self.views = RunViews(host)
        self.balancer = Balancer(host, db_thread, catalog, self.id, max_runs)
        self.relay = ProgressRelay(db_thread, self.id, self.views)
        self.starting: set[asyncio.Future[bool]] = set()  # the first commits of new runs
        self.used_replies: list[tuple[str, int]] = []  # stored replies that can be deleted
        self.closing = False
        self._context = contextvars.copy_context()
        self._heartbeat = LeaseHeartbeat(db_thread, self.id, lease, self._on_tick, self._on_renewed)
        self._adoption = Adoption(host, db_thread, catalog, self._adopt)
        self.recovery = CrashRecovery(host, db_thread, self.claim)
        self._idle_since: dict[str, float] = {}  # oldest first
        self._claiming: dict[str, bool] = {}  # True if the claim must be repeated
        self._claim_again: dict[str, AnyMachine] = {}  # runs that may be ours but are not loaded
        self._failing_since: dict[str, float] = {}  # by run id, or "" for polling
        self._cursors: dict[str, polling.Cursor] = {}
        self._polling = self._poll_again = False
        self._next_poll = self._next_updates = 0.0
        self._poll_timer: asyncio.TimerHandle | None = None
        self._eviction_timer: asyncio.TimerHandle | None = None

    async def open(self) -> None:
        await self._heartbeat.start()
        self.on_store_change()

    def on_store_change(self) -> None:
        self.poll_now()
        self._adoption.search()

    def loaded(self, id: str) -> DurableProcess | None:
        process = self.host.processes.get(id)
        return process if isinstance(process, DurableProcess) else None

    @property
    def _capacity(self) -> int:
        active = len(self.host.processes) - len(self._idle_since) + len(self._claiming)
        room = self.balancer.room(len(self._claiming) + len(self.starting))
        return int(max(0, min(MAX_CLAIMS, MAX_ACTIVE - active, room)))

    def admits(self, id: str, machine: AnyMachine) -> bool:
        """Return True if this worker has room for a run, and no other should have it first."""
        return self.balancer.admits(id, machine, len(self._claiming) + len(self.starting))

    def claim_if_admitted(self, id: str, machine: AnyMachine) -> bool:
        if admitted := bool(id in self._claiming or self.loaded(id) or self.admits(id, machine)):
            self.claim(id, machine)
        return admitted

    def _on_tick(self) -> None:
        if self.closing:
            return
        self.relay.tick()
        self.balancer.tick()
        for id in list(self.host.processes) if self.balancer.surplus else ():
            if process := self.loaded(id):
                process.move_if_surplus()
        if self._idle_since and not self.balancer.room(0):
            self._evict_idle()
        if not self._polling and time.monotonic() >= self._next_poll:
            self.poll_now()

    def poll_now(self) -> None:
        """Poll for due runs, and for updates to the runs that are followed."""
        if self._polling or self.closing:
            self._poll_again = True
            return
        self._polling, self._poll_again = True, False
        retries, self._claim_again = self._claim_again, {}
        for id, machine in retries.items():
            self.claim(id, machine)
        self._delete_used_replies()
        followed = self.views.subscriptions() if time.monotonic() >= self._next_updates else {}
        limit, now = self._capacity, self.host.now()
        by_id = {view.id: subscription for view, subscription in followed.items()}
        self.relay.listen([view for view in followed if not self.loaded(view.id)])
        self.relay.poll()
        wanted = self.catalog.filter(limit)
        job = self.db_thread.read(polling.poll, self.id, wanted, now, by_id, self._cursors)
        job.add_done_callback(partial(self._on_polled, followed, limit), context=self._context)

    def _on_polled(
        self, followed: dict[RunView, Subscription], limit: int, job: asyncio.Future[PollResult]
    ) -> None:
        self._polling, error = False, job.exception()
        if self.closing:
            return
        if isinstance(error, Exception):
            self.store_failed("", error, list(self.views.followed))
            self._poll_in(BACKOFF)
            return
        self.store_recovered("")
        result = job.result()
        self._cursors = result.cursors
        self._next_poll = time.monotonic() + result.seconds * POLL_PAUSE
        if followed:  # or `poll_now` could read the updates of thousands of runs without a break
            self._next_updates = self._next_poll - TICK
        claimed = sum(map(self._claim_due, result.due))
        for view, subscription in followed.items():
            self.apply_update(view, subscription, result.updates.get(view.id))
        self._poll_in(None if result.next_due is None else result.next_due - self.host.now())
        if self._poll_again or (claimed >= limit > 0 and not self._failing_since):
            self.poll_now()

    def _poll_in(self, seconds: float | None) -> None:
        if self._poll_timer:
            self._poll_timer.cancel()
        if seconds is not None:  # fire slightly late, or the clock may read just under the due time
            self._poll_timer = self.host.loop.call_later(seconds + 1e-5, self.poll_now)

    def apply_update(self, view: RunView, asked: Subscription, update: RunUpdate | None) -> None:
        """Bring a view up to date with the store's answer to the subscription `asked`."""
        process = self.loaded(view.id)
        if view.ended:
            return
        if update is None or update.started != view.started:
            if process and process.view is view:
                self.drop(process)
            view.mark_deleted()
            return
        view.read_replies(update.replies)
        if process or asked[:2] != view.subscription()[:2]:  # the view has moved on since
            return
        if update.ended and view.callers.keys() - set(asked.calls):  # newer calls may have replies
            self.poll_now()
            return
        try:
            (publish_progress := partial(publish_relayed, view, deque(update.batches)))()
            if update.rows:
                view.catch_up(update.rows, reader := view.reader or RowReader(), publish_progress)
                view.reader = reader if view in self.views.followed and not view.ended else None
        except Unreadable as error:
            if update.ended:  # an ended run is not read again, so later waiters need the error
                view.end(Failed(error))
            else:
                view.interrupt(error)
        if view.ended:
            self.catalog.forget(view.id)
        elif update.parked:
            view.interrupt(Suspended(Failure(f"{view.id!r} is parked: {update.parked}"), True))
        elif update.due and (refusal := self.catalog.refusal(update.due)):
            view.interrupt(refusal)
        elif update.due and not self._is_left(update.due):
            self.claim_if_admitted(view.id, view.machine)

    def _claim_due(self, due: commits.DueRun) -> bool:
        machine = self.catalog.find(due.id, due.machine)
        if machine is None or (not due.owned and self.catalog.refusal(due)):
            return False
        if not due.owned and self._is_left(due):
            return False
        if not due.owned:
            return self.claim_if_admitted(due.id, machine)
        self.claim(due.id, machine)
        return True

    def _is_left(self, due: commits.DueRun) -> bool:
        return self.catalog.is_left(due.id, due.step, self.host.now())

    def _adopt(self, due: commits.DueRun) -> None:
        if self._capacity:
            self._claim_due(due)

    def claim(self, id: str, machine: AnyMachine) -> None:
        """Take a run unless another worker owns it, and fetch its unread messages."""
        if self.closing:
            return
        if id in self._claiming:
            self._claiming[id] = True
            return
        self._claiming[id] = False
        process, view = self.loaded(id), self.views.get(id)
        subscription = view.subscription() if view and not process else None
        names = self.catalog.name_of(machine), self.catalog.stored_name(id, machine)
        after, admitted = process.received if process else None, self.recovery.is_admitted(id)
        request = commits.ClaimRequest(self.id, id, *names, after, admitted)
        seen = subscription.step if subscription and subscription.every_step else None
        calls = subscription.calls if subscription else []
        job = self.db_thread.write(id, commits.claim_run, request, seen, calls)
        on_claimed = partial(self._on_claimed, id, machine, process)
        job.add_done_callback(on_claimed, context=self._context)

    def _on_claimed(
        self,
        id: str,
        machine: AnyMachine,
        loaded_before: DurableProcess | None,
        job: asyncio.Future[commits.ClaimResult | None],
    ) -> None:
        repeat, error, process = self._claiming.pop(id), job.exception(), self.loaded(id)
        if self.closing:
            return
        if isinstance(error, Exception):
            self._claim_again[id] = machine
            self.store_failed(id, error, filter(None, [self.views.get(id)]))
            self._poll_in(BACKOFF)
            return
        claimed = job.result()
        if process is None:
            self.store_recovered(id)
        if process is not loaded_before:  # the run was started or released meanwhile
            repeat = True
        elif claimed and (claimed.rows or claimed.crashes):
            if process:  # our lease had expired, so another worker may have advanced the run
                self._unload(process)
            if claimed.rows:
                self._load(id, machine, claimed)
            else:
                self.recovery.wait_for_turn(id, machine, claimed.crashes)
        elif process and claimed:
            process.receive(claimed.messages)
        elif process and not process.tree.root.outcome:
            self.drop(process)
        if repeat:
            self.claim(id, machine)

    def _load(self, id: str, machine: AnyMachine, claimed: commits.ClaimResult) -> None:
        view = self.views.get(id)
        if view and (view.ended or view.started != claimed.started):
            view = None
        try:
            if view:
                view.read_replies(claimed.replies)
                tree = view.catch_up(claimed.rows, reader := RowReader())
            else:
                self.catalog.check_owner(id, machine, reader := read_rows(id, claimed.rows))
                tree = load_tree(machine, id, reader, self.host.now())
                view = self.views.open(tree, claimed.started, reader.step)
                view.publish_snapshots(tree)
            builder = CommitBuilder(tree, self.id, claimed.consumed, reader)
        except NewerVersion as error:
            reason, key = reason_of(error, id), self.catalog.name_of(machine) + claimed.versions
            self._release(id, machine, reason=reason)
            if self.catalog.skip_newer(key, reason):
                text = "runs such as %r are left to newer code: %s"
                log.warning(text, id, reason, extra=log_fields(id))
            if view:
                view.interrupt(error)
            return
        except (Unreadable, TypeError) as error:
            self._mark_unloadable(id, machine, claimed.rows[-1].number, view, error)
            return
        self.catalog.attach(id, view.machine)
        if why := self.catalog.lacks_tool(tree, reader, self.host.now()):
            log.warning("the run %r is left to other code: %s", id, why, extra=log_fields(id))
            self._release(id, machine)
            self.host.loop.call_later(TOOL_WAIT + 1e-3, self.poll_now)
            return
        process = DurableProcess(self, view, builder, trace_run(tree, reader.trace))
        process.resume(claimed.messages)
        if claimed.crashes:
            self.recovery.on_resumed(process, process.received)

    def add_created(
        self, builder: CommitBuilder, started: float, run_tracer: RunTracer | None
    ) -> DurableProcess:
        """Load a run that this worker has just created."""
        tree = builder.tree
        if deleted := self.loaded(tree.id):
            self._unload(deleted)
        self.catalog.forget(tree.id)
        self.catalog.attach(tree.id, tree.machine)
        view = self.views.open(tree, started, builder.commit.step)
        for run in tree.runs.values():
            if run.name:
                view.add_child(run)
        return DurableProcess(self, view, builder, run_tracer)

    def on_flushed(self, process: DurableProcess) -> None:
        """Start a run's idle time, if it has no work left after its last commit."""
        self._idle_since.pop(process.tree.id, None)
        if process.is_leaving and process.is_loaded:
            self.relay.listen([process.view])
            self._release(process.tree.id, process.tree.machine, process.hand_over()[0], 0)
        if self.closing or not process.is_loaded or not process.is_idle:
            return
        self.recovery.on_harmless(process.tree.id)
        if process.unreadable:
            self.give_up(process, process.unreadable)
            return
        self._idle_since[process.tree.id] = self.host.loop.time()
        if len(self._idle_since) > MAX_IDLE:
            self._evict_idle()
        elif self._eviction_timer is None:
            self._eviction_timer = self.host.loop.call_later(LINGER, self._evict_idle)

    def _evict_idle(self) -> None:
        if self._eviction_timer:
            self._eviction_timer.cancel()
        self._eviction_timer, now = None, self.host.loop.time()
        while self._idle_since and not self.closing:
            id, since = next(iter(self._idle_since.items()))
            has_room = len(self._idle_since) <= MAX_IDLE and self.balancer.room(0)
            if has_room and (left := since + LINGER - now) > 1e-3:
                self._eviction_timer = self.host.loop.call_later(left, self._evict_idle)
                return
            del self._idle_since[id]
            if (process := self.loaded(id)) and process.is_idle:
                self._release(id, process.tree.machine, *process.hand_over())

    def _release(
        self,
        id: str,
        machine: AnyMachine,
        last: Commit | None = None,
        due: float | None = 0,
        reason: str = "",
    ) -> asyncio.Future[None]:
        def on_released(job: asyncio.Future[None]) -> None:
            if job.exception():
                self._claim_again[id] = machine
            elif due is not None or self.views.get(id):
                self.poll_now()

        self.recovery.forget(id)
        if reason:
            job = self.db_thread.write(id, commits.release_unreadable, self.id, id, reason)
        else:
            job = self.db_thread.write(id, commits.release, self.id, id, last, due)
        job.add_done_callback(on_released, context=self._context)
        return job

    def _unload(self, process: DurableProcess) -> None:
        self._idle_since.pop(process.tree.id, None)
        self.recovery.forget(process.tree.id)
        self.store_recovered(process.tree.id)
        process.unload()

    def on_ended(self, process: DurableProcess) -> None:
        self.recovery.on_harmless(process.tree.id)
        self._unload(process)
        self.catalog.forget(process.tree.id)

    def drop(self, process: DurableProcess) -> None:
        """Unload a run that this worker no longer owns, and discard its uncommitted steps."""
        if process.is_loaded:
            tree, text = process.tree, "the run %r was taken over or deleted, so it stops here"
            log.warning(text, tree.id, extra=run_log_fields(tree.machine, tree.root))
            self._unload(process)
            self._release(tree.id, tree.machine)

    def give_up(self, process: DurableProcess, error: BaseException) -> None:
        """Unload a run that this worker cannot continue, and leave it for other workers."""
        self._unload(process)
        view = process.view
        self._mark_unloadable(view.id, process.tree.machine, view.step, view, error)

    def _mark_unloadable(
        self, id: str, machine: AnyMachine, step: int, view: RunView | None, error: Any
    ) -> None:
        unreadable = isinstance(error, Unreadable | TypeError)
        self._release(id, machine, reason=reason_of(error, id) if unreadable else "")
        log.error("the run %r is left as it is: %s", id, error, extra=log_fields(id))
        self.catalog.mark_unloadable(id, step, error)
        if view:
            view.interrupt(error)

    def _on_renewed(self, owned: set[str]) -> None:
        # A loaded run that is not owned is new, deleted, or lost with an expired lease.
        for id in self.host.processes.keys() - owned:
            self.claim(id, self.host.processes[id].tree.machine)
        if ids := [id for id in self.catalog.next_attached() if id not in self.host.processes]:
            by_id = dict.fromkeys(ids, Subscription(commits.LATEST, False, False, []))
            job = self.db_thread.read(commits.run_updates, by_id, self.host.now())
            job.add_done_callback(partial(self._check_attached, ids), context=self._context)
        if self.closing:
            return
        self._adoption.search()
        if newer := self.catalog.newer_versions:
            self.db_thread.submit(polling.mark_newer, "", dict(newer), self.host.now())

    def _check_attached(self, ids: list[str], job: asyncio.Future[dict[str, RunUpdate]]) -> None:
        """Forget runs that have ended elsewhere, and claim the due runs that have no owner."""
        for id in () if job.exception() else ids:
            if (update := job.result().get(id)) is None or update.ended:
                self.catalog.forget(id)
            elif update.due and self._capacity:
                self._claim_due(update.due)

    def store_failed(self, key: str, error: Exception, views: Iterable[RunView]) -> None:
        """Record a failure that will be retried. Waiters get the error once it outlasts a lease."""
        if not self._failing_since:
            log.error("%s. Runs wait until it works again", error)
        now = self.host.loop.time()
        if now - self._failing_since.setdefault(key, now) >= self.lease:
            for view in views:
                view.interrupt(error)

    def store_recovered(self, key: str) -> None:
        if self._failing_since.pop(key, None) is not None and not self._failing_since:
            log.warning("the store %s works again", self.db_thread.db.label)

    def _delete_used_replies(self) -> None:
        if self.used_replies:
            replies, self.used_replies = sorted(self.used_replies), []
            self.db_thread.submit(inbox.discard, "", replies)  # if this fails, `prune` finds them

    async def close(self, grace: float) -> None:
        """Hand over each run as soon as it is ready. No run is stopped."""
        self.closing = True
        self._adoption.stop()
        self.recovery.stop()
        self.balancer.close()
        self.relay.close()
        for timer in filter(None, (self._poll_timer, self._eviction_timer)):
            timer.cancel()
        winding_down, releases = [], []

        def hand_over(view: RunView, _: object = None) -> None:
            if (process := self.loaded(view.id)) and process.view is view:
                releases.append(self._release(view.id, view.machine, *process.hand_over()))
            view.interrupt(runtime_closed(view.id))

        try:
            if self.starting:
                await asyncio.wait(self.starting)
            for view in list(self.views.latest.values()):
                if (process := self.loaded(view.id)) and not process.is_idle:
                    winding_down.append(task := asyncio.create_task(process.wind_down()))
                    task.add_done_callback(partial(hand_over, view))
                else:
                    hand_over(view)
            if winding_down:
                await asyncio.wait(winding_down, timeout=grace)
        finally:
            self.starting.clear()
            for task in winding_down:
                task.cancel()
            for view in list(self.views.latest.values()):
                hand_over(view)
            try:
                await asyncio.gather(*releases, asyncio.sleep(0))
                self._delete_used_replies()
                await self._heartbeat.retire()
            except StoreError as error:
                log.error("runs could not be handed over, and wait for the lease to end: %s", error)
            finally:
                self._heartbeat.stop()
