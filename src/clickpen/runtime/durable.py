"""The runs of a runtime that has a store: starting one, and finding one that is there."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

from clickpen.core.children import RetryChild
from clickpen.core.errors import NameTaken, NotRunning
from clickpen.core.events import Cast
from clickpen.core.family import Deed, Family
from clickpen.core.machine import AnyMachine
from clickpen.core.snapshot import root_of
from clickpen.runtime.host import Host
from clickpen.runtime.minutes import Minutes
from clickpen.runtime.roster import Machines, Roster
from clickpen.runtime.stored import Stored
from clickpen.runtime.view import View
from clickpen.runtime.viewed import closed
from clickpen.runtime.worker import Worker
from clickpen.store import history, inbox, ledger, retrial, survey
from clickpen.store.codec import codec_of
from clickpen.store.errors import StoreError
from clickpen.store.reel import Reel
from clickpen.store.revival import check_same_start, played, revive
from clickpen.store.store import Store
from clickpen.tracing import trail_of


class Durable:
    def __init__(self, store: Store, worker: Worker, grace: float) -> None:
        self.host, self.store, self.worker, self._grace = worker.host, store, worker, grace
        self.roster = worker.roster
        store._changed = worker.poke

    @classmethod
    async def open(
        cls, where: str | os.PathLike[str], machines: Machines, lease: float, grace: float
    ) -> Durable:
        roster = Roster(machines)
        async with contextlib.AsyncExitStack() as undo:
            store = await undo.enter_async_context(Store(where, create=True))
            await (worker := Worker(Host(), store._clerk, roster, lease)).open()
            undo.pop_all()
        return cls(store, worker, grace)

    @property
    def closing(self) -> bool:
        return self.worker.closing

    def follow(self, view: View) -> None:
        self.worker.views.follow(view)

    async def start(self, family: Family, first: list[Deed], input: object, now: float) -> Stored:
        """A new run; or, if its id is in the store, that run."""
        id, worker = family.id, self.worker
        if held := worker.held(id):  # if that was deleted, its commits must not reach a new run
            await self.refresh(held.view)
        if worker.held(id) or (view := await self._create(family, first, input, now)) is None:
            return await self._rejoin(family, input)
        return Stored(self, view, id)

    def _create(
        self, family: Family, first: list[Deed], input: object, now: float
    ) -> asyncio.Future[View | None]:
        """Gives None if the id exists. Cancelling this does not cut off the run's first work."""
        id, machine, worker = family.id, family.machine, self.worker
        if worker.closing:
            raise NotRunning("this Runtime has closed")
        minutes = Minutes(family, worker.id, 0)
        if trail := trail_of(family):
            minutes.scribe.trace = trail.origin()
        minutes.begin(input, now, first)
        commit, deeds = minutes.seal(now)
        started: asyncio.Future[View | None] = self.host.loop.create_future()

        def created(job: asyncio.Future[bool]) -> None:
            error = job.exception() or (None if job in worker.starting else closed(id))
            worker.starting.discard(job)
            held = worker.hold(minutes, now, trail) if not error and job.result() else None
            if trail and not held:
                trail.leave("not_started")
            if error and not started.cancelled():
                started.set_exception(error)
            elif not started.cancelled():
                started.set_result(held.view if held else None)
            if held:
                held.begin(commit, deeds, sent)  # behind the starter, which may subscribe
                if ledger.reaches_others(commit):
                    worker.poke()
            elif isinstance(error, StoreError):  # it may have been committed all the same
                worker.collect(id, machine)

        name, sent = worker.roster.name_of(machine), time.monotonic()
        job = worker.clerk.write(id, ledger.create, commit, name, family.root.name)
        job.add_done_callback(created)
        worker.starting.add(job)
        return started

    async def _rejoin(self, family: Family, input: object) -> Stored:
        id, roster = family.id, self.worker.roster
        roster.check(id, (await self.store.run(id)).machine, family.machine)
        for row in await self.worker.clerk.read(ledger.steps, id, 1, 1):  # unless it is pruned
            check_same_start(row, family, input)
        return await self.get(id, family.machine)

    async def get(self, id: str, machine: AnyMachine | None) -> Stored:
        return Stored(self, await self._view(id, machine), id)

    async def find(self, name: str, machine: AnyMachine | None = None) -> Stored | None:
        """`machine` is used if the run is one of its kind, and this runtime has no other."""
        if (found := await self.worker.clerk.read(history.named, name)) is None:
            return None
        target, kind = found
        roster = self.worker.roster
        known = roster.find(root_of(target), kind)
        if known is None and machine and roster.name_of(machine) != kind:
            raise NameTaken(f"the name {name!r} is taken by a {kind}")
        view = await self._view(root_of(target), known or machine)
        return Stored(self, view, target, name) if target in view.feeds else None

    async def _view(self, id: str, machine: AnyMachine | None) -> View:
        worker = self.worker
        if not worker.held(id) and (view := worker.views.get(id)) and not view.over:
            await self.refresh(view)
        if (view := worker.views.get(id)) is None or view.over:
            wants = {id: survey.Interest(0, False, False, [])}
            news = (await worker.clerk.read(survey.news, wants, self.host.now())).get(id)
            if news is None:
                raise history.missing(worker.clerk.db, id)
            if (view := worker.views.get(id)) is None or view.over:
                return await self._open(id, worker.roster.choose(id, news.machine, machine), news)
        if machine:
            worker.roster.check(id, worker.roster.name_of(view.machine), machine)
        worker.roster.give(id, view.machine)
        return view

    async def _open(self, id: str, machine: AnyMachine, news: survey.News) -> View:
        worker, family = self.worker, revive(machine, id, reel := played(id, news.rows))
        view = worker.views.open(family, news.started, reel.step)
        view.show(family)
        if not view.over and worker.roster.give(id, machine):
            await worker.clerk.write(id, ledger.adopt, worker.id, id)
        worker.poke()
        return view

    async def refresh(self, view: View) -> None:
        asked = view.interest()
        news = await self.worker.clerk.read(survey.news, {view.id: asked}, self.host.now())
        self.worker.learn(view, asked, news.get(view.id))

    async def retry(self, id: str, machine: AnyMachine | None, skip: bool) -> Stored:
        worker, info = self.worker, await self.store.run(id)
        machine = worker.roster.choose(id, info.machine, machine)
        if info.status not in ("failed", "parked"):
            raise ValueError(f"the run {id!r} is {info.status}, not failed or parked")
        if info.status == "parked":
            family = revive(machine, id, await self.store._reel(id, None))
            for supervisor, key in retrial.parked(family):
                body = codec_of(machine).dumps(Cast(RetryChild(key, skip)))
                message = inbox.Message(self.host.now(), supervisor, "signal", None, None, body)
                await worker.clerk.write(id, inbox.post, message, False)
        else:
            rows = await worker.clerk.read(history.rows, id, max(1, info.step - 1), info.step)
            commit = retrial.second_try(machine, id, rows, skip, worker.id, self.host.now())
            await worker.clerk.write(id, ledger.reopen, commit)
            view = worker.views.get(id)  # it may not have seen the failure yet
            if view and not view.over and view.step <= info.step:
                view.end(revive(machine, id, Reel(rows)).root.outcome)  # type: ignore[arg-type]
        worker.roster.forget(id)
        worker.roster.give(id, machine)
        found = await self.get(id, machine)
        worker.collect(id, machine)
        return found

    async def close(self) -> None:
        try:
            await self.worker.close(self._grace)
        finally:
            await self.store.__aexit__()
