"""Whether a run has come to rest: nothing more happens to it now, unless someone acts.

Its status alone does not say that. A run that is listed as waiting may have a decision in its
inbox, or a deadline that passed while no process had it.
"""

import time
from typing import Any, NamedTuple

from clickpen.cli.stores import refusals
from clickpen.core.approvals import Approval
from clickpen.core.snapshot import Timer
from clickpen.runtime.durable import StoreAddress
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Runtime
from clickpen.store.records import every, view
from clickpen.store.summary import SummaryBuilder

_PARKED = 0.5  # seconds without a step, after which a run with a parked child is at rest


class Standing(NamedTuple):
    """`status` is as a store lists it, but "running" until all is done and has been published."""

    status: str
    approvals: tuple[Approval, ...] = ()
    error: str | None = None


class Lookout:
    """`sought` has the statuses that its user acts on. Others are not looked into."""

    def __init__(self, runtime: Runtime, ref: Ref[Any], sought: tuple[str, ...]) -> None:
        self._runtime, self._ref, self._sought = runtime, ref, sought
        self._step, self._since = 0, 0.0  # the latest, and when it was first seen

    async def look(self) -> Standing:
        if not isinstance(address := self._ref._address, StoreAddress):
            return await self._in_memory()
        with refusals():
            store = self._runtime.store
            info = await store.run(self._ref.id)
            if info.step != self._step:
                self._step, self._since = info.step, time.monotonic()
            if info.unread or address._view.step < info.step:
                return Standing("running", () if info.unread else info.approvals)
            if info.status == "parked":  # which hides what else it does, so see if it moves
                still = time.monotonic() - self._since > _PARKED
            elif still := info.status in self._sought:
                timers = every(Timer, *(await store.dump(info.id, info.step)).values())
                if any(view(Timer, timer).due <= time.time() for timer in timers):
                    return Standing("running")
        return Standing(info.status if still else "running", info.approvals, info.error)

    async def _in_memory(self) -> Standing:
        host = self._runtime._backend.host
        if (process := host.processes.get(self._ref.id)) is None or process.can_advance():
            return Standing("running")
        approvals, scheduler = tuple(await self._ref.approvals()), process.scheduler
        if any(timer.when() <= host.loop.time() for timer in scheduler.timers.values()):
            return Standing("running")
        if not approvals and "idle" not in self._sought:
            return Standing("running")
        return Standing(SummaryBuilder(process.tree).summary().status, approvals)
