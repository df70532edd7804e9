"""Schedules, and the tasks that start their runs.

Every worker wakes for each firing. The workers agree through a `ScheduleRecord`, a named run that
holds a schedule's progress and does nothing by itself. A firing is first claimed there, together
with its run's id, and only then started. So:

- Any worker finishes a start that another has claimed, and the id makes a second start harmless.
- Progress does not depend on the scheduled runs, which may be deleted or pruned.
- The id has a random part, so no client can take it first.
"""

from __future__ import annotations

import asyncio
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any, NamedTuple, Protocol
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from clickpen.core.actions import Duration, checked_name, reply, seconds
from clickpen.core.blueprint import blueprint
from clickpen.core.engine import initial_snapshot
from clickpen.core.errors import NotRunning, format_error
from clickpen.core.events import Call, Event, Failed
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.moves import Next, goto, keep
from clickpen.core.run_tree import RunTree
from clickpen.core.snapshot import SEPARATOR
from clickpen.core.states import state
from clickpen.extras import requires_extra
from clickpen.runtime.catalog import Machines, machines_by_name
from clickpen.runtime.clients import Clients
from clickpen.runtime.logs import log, log_fields
from clickpen.runtime.process import Host
from clickpen.runtime.ref import Ref
from clickpen.store.codec import codec_of
from clickpen.store.errors import StoreError
from clickpen.store.inbox import ENDED
from clickpen.store.store import Store

MAX_NAME = 200  # characters, which leaves room for the rest of a run's id
MAX_SLEEP = 60  # seconds. A sleep does not notice that the clock was set or the computer suspended.
RETRY_DELAY = 5  # seconds


@dataclass(frozen=True, slots=True)
class Schedule:
    """Starts a run of `flow` at each time that `cron` names. Give it to a runtime's `schedules`.

    Args:
        name: Identifies the schedule across workers and deploys, and starts its runs' ids.
        cron: Five fields, such as `"0 9 * * MON-FRI"`, or six with the seconds first.
        zone: The time zone of `cron`, such as `"Europe/Oslo"`.
        input: The input of each run.
        context: The context of each run.
        overlap: Start a run even if the previous one has not ended. Otherwise it is skipped.
        max_delay: Skip a firing that is later than this, as after downtime.
    """

    name: str
    flow: AnyMachine = field(repr=False)
    cron: str
    _: KW_ONLY
    zone: str = "UTC"
    input: Any = field(default=None, repr=False)
    context: Any = field(default=None, repr=False)
    overlap: bool = False
    max_delay: Duration | None = None

    def __post_init__(self) -> None:
        with requires_extra("schedules", "Schedule"):
            from cronsim import CronSimError

        if len(checked_name(self.name, "a schedule's name")) > MAX_NAME or SEPARATOR in self.name:
            raise ValueError(
                f"a schedule's name is up to {MAX_NAME} characters without {SEPARATOR!r}, "
                f"not {self.name!r:.80}"
            )
        if not (isinstance(self.cron, str) and isinstance(self.zone, str)):
            raise TypeError('write Schedule(name, flow, "0 9 * * *", zone="Europe/Oslo")')
        try:
            ZoneInfo(self.zone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(
                f"the schedule {self.name!r} has the unknown time zone {self.zone!r:.80}: "
                "give a name such as 'Europe/Oslo'"
            ) from None
        try:
            problem = "" if next(self._firings(0), None) else "No date matches it"
        except CronSimError as error:
            problem = str(error)
        if problem:
            raise ValueError(
                f"the schedule {self.name!r} cannot use {self.cron!r:.80}. {problem}: give the "
                "minute, hour, day, month and weekday, as in '0 9 * * MON-FRI'"
            )
        if self.max_delay is not None and seconds(self.max_delay) < 1:
            raise ValueError("max_delay is at least a second, since every start takes some time")
        self._check_start()

    def _check_start(self) -> None:
        """Take a run's first step and drop its effects, to raise what each firing would raise."""
        if problem := blueprint(self.flow).root.input_error(self.input):
            raise TypeError(f"the schedule {self.name!r} needs an input= that fits: {problem}")
        tree = RunTree(self.flow, initial_snapshot(self.flow, self.name, self.context))
        tree.begin(self.input, time.time())
        if isinstance(tree.root.outcome, Failed) and not tree.root.frames[0].modules:
            raise tree.root.outcome.error

    def _firings(self, after: float) -> Iterator[float]:
        from cronsim import CronSim

        times = CronSim(self.cron, datetime.fromtimestamp(math.floor(after), ZoneInfo(self.zone)))
        # In an hour that repeats, cronsim may give a time from the first pass, which is past.
        return (firing for each in times if (firing := each.timestamp()) > after)

    def _latest_firing(self, after: float, now: float) -> float | None:
        """Search back in doubling spans. cronsim's `reverse` misses firings in a repeated hour."""
        span = 1
        while True:
            start = max(after, now - span)
            firings = list(takewhile(lambda firing: firing <= now, self._firings(start)))
            if firings or start == after:
                return max(firings, default=None)
            span *= 2


class _Progress(NamedTuple):
    """A record's data. It is stored as a plain tuple, so these fields cannot change."""

    timing: str  # the expression and zone that `until` was reached with
    until: float  # every firing up to this time is claimed or skipped
    run: str = ""  # the id of the latest claimed run
    pending: bool = False  # that run may not have been started yet


_Stored = tuple[str, float, str, bool]


class ScheduleRecord(Machine[_Stored, _Stored, None]):
    """A compare-and-set register. It replies to `(expected, new)` with what it holds afterwards."""

    accepts = tuple[_Stored, _Stored]
    rests = ("recording",)

    def init(self, progress: _Stored) -> Next[_Stored]:
        return goto(self.recording, data=progress)

    @state
    def recording(self, event: Event, progress: _Stored) -> Next[_Stored]:
        match event:
            case Call((expected, new), caller):
                progress = new if progress == expected else progress
                return keep(reply(caller, progress), data=progress)
        return None


_RECORD = ScheduleRecord()
RECORD_MACHINE = {"ScheduleRecord": _RECORD}  # served by each worker that has a schedule


class _Spawner(Protocol):
    """The part of `Runtime` that starts runs."""

    async def spawn(self, machine: Any, input: Any, *, id: str, context: Any) -> Ref[Any]: ...
    async def get_or_spawn(self, name: str, machine: Any, input: Any) -> Ref[Any]: ...


class Scheduler:
    """A runtime's schedules. Each has an asyncio task while the runtime is open."""

    def __init__(self, schedules: Iterable[Schedule]) -> None:
        self._schedules, self._tasks = checked_schedules(schedules), list[asyncio.Task[None]]()

    def with_record(self, machines: Machines) -> Mapping[str, AnyMachine]:
        """Return the machines that a durable runtime must serve, or raise if it cannot."""
        served = machines_by_name(machines)
        for schedule in self._schedules:
            if not any(schedule.flow is machine for machine in served.values()):
                raise ValueError(
                    f"list the flow of the schedule {schedule.name!r} in machines=[...], "
                    "as the same object, so that its runs continue after a restart"
                )
            codec_of(schedule.flow).dumps((schedule.input, schedule.context))
        return served | RECORD_MACHINE

    def check_clients(self, clients: Clients) -> None:
        for schedule in self._schedules:
            clients.check_start(schedule.flow, schedule.context)

    def start(self, runtime: _Spawner, host: Host, store: Store | None) -> None:
        starters = [_RunStarter(schedule, runtime, host, store) for schedule in self._schedules]
        self._tasks = [asyncio.create_task(starter.run()) for starter in starters]

    async def stop(self) -> None:
        tasks, self._tasks = self._tasks, []
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def checked_schedules(schedules: Iterable[Schedule]) -> list[Schedule]:
    listed = list(schedules) if isinstance(schedules, Iterable) else None
    if listed is None or not all(isinstance(schedule, Schedule) for schedule in listed):
        raise TypeError("schedules is a list, such as [Schedule(name, flow, cron)]")
    by_name: dict[str, Schedule] = {}
    for schedule in listed:
        if by_name.setdefault(schedule.name, schedule) is not schedule:
            raise ValueError(f"two schedules are called {schedule.name!r}")
    return list(by_name.values())


class _RunStarter:
    """Starts the runs of one schedule, in agreement with the other workers that have it."""

    def __init__(
        self, schedule: Schedule, runtime: _Spawner, host: Host, store: Store | None
    ) -> None:
        self._schedule, self._runtime, self._store = schedule, runtime, store
        self._now, self._processes = host.now, host.processes
        self._timing = " ".join([*schedule.cron.upper().split(), schedule.zone])
        self._opened = self._checked = float(self._now())

    async def run(self) -> None:
        while True:
            now = self._now()
            try:
                await self._catch_up()
            except Exception as error:
                text = "the schedule %r will try again in %d s: %s"
                log.warning(text, self._schedule.name, RETRY_DELAY, format_error(error))
                await asyncio.sleep(RETRY_DELAY)
                continue
            self._checked = float(now)
            due = next(self._schedule._firings(now), math.inf)
            while (remaining := due - self._now()) > 0:
                await asyncio.sleep(min(remaining, MAX_SLEEP))

    async def _catch_up(self) -> None:
        """Advance the record until nothing is left to do for the firings so far."""
        name, initial = f"schedule:{self._schedule.name}", (self._timing, self._checked, "", False)
        record = await self._runtime.get_or_spawn(name, _RECORD, initial)
        progress = _Progress(*await record.call((initial, initial)))
        while (new := await self._advance(progress)) != progress:
            progress = _Progress(*await record.call((tuple(progress), tuple(new))))

    async def _advance(self, progress: _Progress) -> _Progress:
        if progress.pending:
            await self._start(progress.run, progress.until)
            return progress._replace(pending=False)
        if progress.timing != self._timing and progress.until < self._opened:
            # The schedule has changed, and its new times before this worker opened were not missed.
            return progress._replace(timing=self._timing, until=self._opened)
        if (firing := self._schedule._latest_firing(progress.until, self._now())) is None:
            return progress
        if why := await self._reason_to_skip(firing, progress.run):
            self._log_skip(firing, why)
            return progress._replace(timing=self._timing, until=firing)
        id = f"{self._schedule.name}@{_format_time(firing)}-{os.urandom(4).hex()}"
        return _Progress(self._timing, firing, id, pending=True)

    async def _reason_to_skip(self, firing: float, previous: str = "") -> str | None:
        max_delay, overlap = self._schedule.max_delay, self._schedule.overlap
        if max_delay is not None and self._now() - firing > seconds(max_delay):
            return "it is later than max_delay"
        if previous and not overlap and await self._status(previous) not in (None, *ENDED):
            return f"the run {previous!r} has not ended"
        return None

    async def _start(self, id: str, firing: float) -> None:
        schedule = self._schedule
        if why := await self._reason_to_skip(firing):  # The claim may be from before a crash.
            if not await self._status(id):
                self._log_skip(firing, why)
            return
        try:
            await self._runtime.spawn(
                schedule.flow, schedule.input, id=id, context=schedule.context
            )
        except (StoreError, NotRunning):
            raise
        except Exception:  # Trying again would not help, and would block every later firing.
            if not await self._status(id):  # A worker with another input may have started it.
                text = "the schedule %r could not start the run %r"
                log.exception(text, schedule.name, id, extra=log_fields(id))

    async def _status(self, id: str) -> str | None:
        if self._store is None:
            return "running" if id in self._processes else None
        try:
            return (await self._store.run(id)).status
        except LookupError:
            return None

    def _log_skip(self, firing: float, why: str) -> None:
        log.warning("the schedule %r skips %s: %s", self._schedule.name, _format_time(firing), why)


def _format_time(firing: float) -> str:
    return f"{datetime.fromtimestamp(firing, UTC):%Y-%m-%dT%H:%M:%SZ}"
