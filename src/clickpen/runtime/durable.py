"""The runs of a runtime that has a store: starting one, and finding one that is there."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time

from clickpen.core.children import RetryChild
from clickpen.core.effects import Register
from clickpen.core.errors import NameTaken
from clickpen.core.events import Cast
from clickpen.core.family import Deed, Family
from clickpen.core.machine import AnyMachine
from clickpen.core.signals import Begin
from clickpen.core.snapshot import root_of
from clickpen.runtime.held import Held
from clickpen.runtime.host import Host
from clickpen.runtime.minutes import Minutes
from clickpen.runtime.roster import Machines, Roster
from clickpen.runtime.stored import Stored
from clickpen.runtime.view import View
from clickpen.runtime.worker import Worker
from clickpen.store import history, inbox, ledger, retrial, survey
from clickpen.store.codec import codec_of
from clickpen.store.errors import StoreError, Unreadable
from clickpen.store.reel import Reel
from clickpen.store.revival import played, revive
from clickpen.store.store import Store


class Durable:
    def __init__(self, store: Store, worker: Worker, grace: float) -> None:
        self.host, self.store, self.worker, self._grace = worker.host, store, worker, grace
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

    async def start(self, family: Family, first: list[Deed], input: object) -> Stored:
        """A new run; or, if its id is in the store, that run."""
        id, machine, worker, now = family.id, family.machine, self.worker, self.host.now()
        minutes = Minutes(family, worker.id, 0)
        for run in family.runs.values():
            if run.name:
                minutes.errand(inbox.claim, run.id, run.name)
        minutes.record((id, Begin(input)), now, [d for d in first if not _is_register(d)])
        commit, deeds = minutes.seal(now)
        name, sent = worker.roster.name_of(machine), time.monotonic()
        try:
            created = await worker.clerk.write(id, ledger.create, commit, name, family.root.name)
        except (StoreError, asyncio.CancelledError):  # it may have been committed all the same
            worker.collect(id, machine)
            raise
        if not created:
            return await self._rejoin(family, input)
        worker.roster.give(id, machine)
        view = worker.views[id] = View(self.host, family, now, commit.rows[-1].number)
        for run in family.runs.values():
            if run.name:
                view.add(run)
        Held(worker, view, minutes).begin(commit, deeds, sent)
        if ledger.reaches_others(commit):
            worker.poke()
        return Stored(self, view, id)

    async def _rejoin(self, family: Family, input: object) -> Stored:
        id, codec = family.id, codec_of(family.machine)
        self._check_name(id, (await self.store.run(id)).machine, family.machine)
        for row in await self.worker.clerk.read(ledger.steps, id, 1, 1):  # unless it is pruned
            reel = Reel()
            if "event" not in (body := reel.play(row)):  # a fork
                continue
            with contextlib.suppress(Unreadable):  # its classes have changed since
                begun = reel.read(codec, body["event"][1])
                context = reel.read(codec, reel.tree["runs"][""]["@Snapshot"]["context"])
                compared = ("input", begun.input, input), ("context", context, family.root.context)
                for what, then, now in compared:
                    if then != now and codec.dumps(then) != codec.dumps(now):
                        raise ValueError(
                            f"the run {id!r} is in the store with another {what}: use a new id, "
                            "or runtime.get(id) to go on with that run"
                        )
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
                return await self._open(id, self._machine(id, news.machine, machine), news)
        if machine:
            self._check_name(id, worker.roster.name_of(view.machine), machine)
        return view

    async def _open(self, id: str, machine: AnyMachine, news: survey.News) -> View:
        worker, family = self.worker, revive(machine, id, reel := played(id, news.rows))
        view = worker.views[id] = View(self.host, family, news.started, reel.step)
        view.show(family)
        if not view.over and worker.roster.give(id, machine):
            await worker.clerk.write(id, ledger.adopt, worker.id, id)
        worker.poke()
        return view

    async def refresh(self, view: View) -> None:
        asked = view.interest()
        news = await self.worker.clerk.read(survey.news, {view.id: asked}, self.host.now())
        self.worker.learn(view, asked, news.get(view.id))

    def _machine(self, id: str, name: str, given: AnyMachine | None) -> AnyMachine:
        if (machine := given or self.worker.roster.find(id, name)) is None:
            raise LookupError(
                f"the run {id!r} is a {name}, and this Runtime has no machine of that name: "
                "list it in Runtime(machines=[...])"
            )
        self._check_name(id, name, machine)
        return machine

    def _check_name(self, id: str, name: str, machine: AnyMachine) -> None:
        if (ours := self.worker.roster.name_of(machine)) != name:
            raise ValueError(f"the run {id!r} is in the store as a {name}, not a {ours}")

    async def retry(self, id: str, machine: AnyMachine | None, skip: bool) -> Stored:
        worker, info = self.worker, await self.store.run(id)
        machine = self._machine(id, info.machine, machine)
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
            if view := worker.views.pop(id, None):  # it may not have seen the failure yet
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


def _is_register(deed: Deed) -> bool:
    return isinstance(deed[1], Register)
