"""The local activity that takes a batch of steps, and keeps the run loaded for the next."""

from __future__ import annotations

import time
from collections import OrderedDict

from temporalio import activity

from clickpen.core.errors import Unstorable
from clickpen.core.machine import AnyMachine
from clickpen.runtime.process import Host
from clickpen.store.errors import Unreadable
from clickpen.temporal.link import Link
from clickpen.temporal.sitting import Sitting
from clickpen.temporal.wire import COLD, STEP, Batch, Turned

LOADED = 1_000  # runs, as many as the SDK keeps workflows


async def shelve(link: Link, run: str, turned: Turned, tasks: int = 1) -> Turned:
    turned.body = await link.shelf.put(run, turned.body, tasks=tasks)
    turned.errands = await link.shelf.put(run, turned.errands)
    return turned


class Steps:
    def __init__(self, host: Host, link: Link, machine: AnyMachine) -> None:
        self._host, self._link, self._machine = host, link, machine
        self._loaded: OrderedDict[str, tuple[str, Sitting]] = OrderedDict()

    @activity.defn(name=STEP)
    async def run(self, batch: Batch) -> Turned:
        mark, sitting = self._loaded.pop(batch.run, ("", None))
        if mark != batch.mark and not batch.records:
            return Turned(problem=COLD)
        try:
            for post in batch.posts:
                post.body = await self._link.shelf.get(batch.run, post.body)
            sitting = sitting if sitting and mark == batch.mark else await self._load(batch)
            now = max(time.time(), batch.rung)
            try:
                turned = sitting.take(batch, now)
            except Unstorable as error:  # take the batch again, as far as the turn before
                if not batch.records:
                    return Turned(problem=COLD)
                spoiled, sitting = (sitting.turns, error), await self._load(batch)
                sitting.spoiled = spoiled
                turned = sitting.take(batch, now)
                sitting.spoiled = None  # the batch may have ended sooner this time
        except (Unreadable, Unstorable) as error:
            return Turned(problem=str(error))
        if turned.busy or not turned.over:
            self._loaded[batch.run] = turned.mark, sitting
            if len(self._loaded) > LOADED:
                self._loaded.popitem(last=False)
        return await shelve(self._link, batch.run, turned, sitting.tasks)

    async def _load(self, batch: Batch) -> Sitting:
        shelf = self._link.shelf
        texts = [await shelf.get(batch.run, each) for each in batch.records]
        return Sitting.load(self._host, self._machine, batch.run, texts, bool(shelf.store))
