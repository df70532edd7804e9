"""The runs of a `TemporalRuntime`: starting one, finding one, and the workers for them."""

from __future__ import annotations

import asyncio
from datetime import timedelta
from weakref import WeakSet, WeakValueDictionary

from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from clickpen.core import registry
from clickpen.core.errors import NameTaken
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import RunEffect, RunTree
from clickpen.core.snapshot import root_of
from clickpen.runtime.catalog import MachineCatalog
from clickpen.runtime.logs import log
from clickpen.runtime.process import Host
from clickpen.store.load import check_same_start, load_tree
from clickpen.temporal import names
from clickpen.temporal.archive import Archive
from clickpen.temporal.children import ChildWorkflow
from clickpen.temporal.crew import AT_ONCE
from clickpen.temporal.errands import Errands
from clickpen.temporal.follower import Follower
from clickpen.temporal.link import Link, closed
from clickpen.temporal.record import Book
from clickpen.temporal.remote import Remote
from clickpen.temporal.sitting import Sitting
from clickpen.temporal.steps import LOADED, Steps, shelve
from clickpen.temporal.tail import Tail
from clickpen.temporal.tasks import TICK, Tasks
from clickpen.temporal.wire import ASIDE, Start
from clickpen.temporal.workflows import NameWorkflow, RunWorkflow


class Cluster:
    def __init__(self, link: Link, catalog: MachineCatalog) -> None:
        self.host, self.store, self.catalog, self.closing = Host(), Archive(link), catalog, False
        self._link = link
        self._latest: WeakValueDictionary[str, Follower] = WeakValueDictionary()
        self._followers: WeakSet[Follower] = WeakSet()
        self._workers: dict[asyncio.Task[None], Worker] = {}
        self._tasks: list[Tasks] = []

    def work(self, grace: float) -> None:
        link = self._link
        for name, machine in self.catalog.served.items():
            self._tasks.append(tasks := Tasks(link, machine))
            worker = Worker(
                link.client,
                task_queue=link.queue(name),
                workflows=[RunWorkflow, ChildWorkflow, NameWorkflow],
                activities=[Steps(self.host, link, machine).run, tasks.run],
                workflow_runner=UnsandboxedWorkflowRunner(),  # no user's code is in a workflow
                max_cached_workflows=LOADED,
                max_concurrent_activities=AT_ONCE,
                max_heartbeat_throttle_interval=timedelta(seconds=TICK),
                sticky_queue_schedule_to_start_timeout=timedelta(seconds=max(1, link.lease / 4)),
                graceful_shutdown_timeout=timedelta(seconds=grace),
            )
            aside = Worker(
                link.client,
                task_queue=link.queue(name) + ASIDE,
                activities=[Errands(link, name).run],
                graceful_shutdown_timeout=timedelta(seconds=grace),
            )
            for each in worker, aside:
                self._workers[running := asyncio.create_task(each.run())] = each
                running.add_done_callback(self._stopped)

    def _stopped(self, running: asyncio.Task[None]) -> None:
        if not running.cancelled() and (error := running.exception()):
            log.error("a worker of %s has stopped", self._link.label, exc_info=error)

    async def start(
        self, tree: RunTree, first: list[RunEffect], input: object, now: float
    ) -> Remote:
        id, link, machine = tree.id, self._link, self.catalog.name_of(tree.machine)
        if self._workers and self.catalog.served.get(machine) is not tree.machine:
            raise ValueError(
                f"list this {machine} in TemporalRuntime(machines=[...]), since a worker serves "
                "every run of its machines. To leave it to other workers, pass work=False"
            )
        sitting = Sitting(self.host, tree, None, Book(), bool(link.shelf.store))
        turned = await shelve(link, id, sitting.begin(machine, input, first, now))
        named = list(registry.initial_names(tree).items())
        if not (named and await link.describe(id)):
            # It goes on after a cancellation, which would else leave names that have no run.
            starting = link.poll(self._start(id, machine, named, Start(turned, link.lease)))
            if history := await link.outcome(starting, id):
                return Remote(self, self._keep(Tail(link, id, history), tree), id)
        if await link.describe(id) is None:
            raise ValueError(f"a workflow that is no run of clickpen's has the id {id!r}")
        found = await self.get(id, tree.machine)
        for row in await self.store._rows(id, 1, 1):  # unless Temporal has let go of it
            check_same_start(row, tree, input)
        return found

    async def _start(
        self, id: str, machine: str, named: list[tuple[str, str]], start: Start
    ) -> str | None:
        for at, (name, holder) in enumerate(named):
            if not await names.claim(self._link, machine, name, holder):
                for each in named[:at]:
                    await names.release(self._link, *each)
                raise registry.name_taken(name)
        return await self._link.start(id, machine, start)

    async def get(self, id: str, machine: AnyMachine | None) -> Remote:
        return Remote(self, await self._view(id, machine), id)

    async def find(self, name: str, machine: AnyMachine | None = None) -> Remote | None:
        """`machine` is used if the run is one of its kind, and this runtime has no other."""
        while claim := await names.claim_on(self._link, name):
            id = root_of(claim.holder)
            if not await self._link.describe(id):
                if not names.is_young(claim):
                    break
                await asyncio.sleep(TICK)  # it is being started
                continue
            known = self.catalog.served.get(claim.machine)
            if known is None and machine and self.catalog.name_of(machine) != claim.machine:
                if not (await Tail.open(self._link, id)).has(claim.holder):
                    break
                raise NameTaken(f"the name {name!r} is taken by a {claim.machine}")
            view = await self._view(id, known or machine)
            if claim.holder in view.publishers and not view.ended:
                return Remote(self, view, claim.holder, name)
            break
        return None

    async def _view(self, id: str, machine: AnyMachine | None) -> Follower:
        if (view := self._latest.get(id)) and not (view.ended or view.broken):
            await view.refresh()
            if machine:
                self.catalog.check(id, view.tail.book["about"]["machine"], machine)
            if not view.ended:
                return view
        tail = await Tail.open(self._link, id)
        chosen = self.catalog.choose(id, tail.book["about"]["machine"], machine)
        return self._keep(tail, load_tree(chosen, id, tail.reader))

    def _keep(self, tail: Tail, tree: RunTree) -> Follower:
        view = self._latest[tail.id] = Follower(self.host, tail, tree)
        self._followers.add(view)
        return view

    async def refresh(self, view: Follower) -> None:
        await view.refresh()

    def follow(self, view: Follower) -> None:
        view.follow()

    async def retry(self, id: str, machine: AnyMachine | None, skip: bool) -> Remote:
        raise ValueError("on Temporal, a run is taken back with `temporal workflow reset`")

    async def close(self) -> None:
        self.closing = True
        leaving = asyncio.create_task(self._leave())
        try:
            await asyncio.shield(leaving)
        finally:
            await leaving  # even after a cancellation, for tasks that are not safe to repeat
            for view in list(self._followers):
                view.interrupt(closed(view.id))
            await self._link.close()
            if store := self._link.shelf.store:
                await store.__aexit__()

    async def _leave(self) -> None:
        for tasks in self._tasks:
            tasks.leave()
        stops = (each.shutdown() for task, each in self._workers.items() if not task.done())
        await asyncio.gather(*stops, *self._workers, return_exceptions=True)
