"""Schedules in virtual time, which starts in 1970. The tests on Temporal are in its folder."""

import asyncio
import sys
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from clickpen import (
    Cast,
    Context,
    Live,
    Machine,
    ReAct,
    Runtime,
    Schedule,
    Timeout,
    goto,
    state,
    state_timeout,
)
from clickpen.store import Store, StoreError
from clickpen.testing import ScriptedModel

HOUR, DAY = 3600, 86400
EVERY_10_SECONDS = "*/10 * * * * *"


class Job(Machine[float, float, float]):
    """Lasts as many seconds as its input says, and returns the time at which it started."""

    accepts = str

    def init(self, length):
        return goto(self.working, state_timeout(length), data=self.now)

    @state
    def working(self, event, started):
        match event:
            case Timeout() | Cast("end"):
                return self.stop(started)


job = Job()


def every(cron=EVERY_10_SECONDS, input=0.0, **options):
    return Schedule("job", job, cron, input=input, **options)


def worker(store, *schedules):
    return Runtime(store=store, machines=[job], schedules=schedules)


async def until(time):
    await asyncio.sleep(time - asyncio.get_running_loop().time())


def firing_of(id):
    return datetime.fromisoformat(id.removeprefix("job@").rpartition("-")[0]).timestamp()


async def firings(store):
    async with Store(store) as opened:
        return sorted(firing_of(run.id) for run in await opened.runs(prefix="job@"))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def started(monkeypatch):
    """The times at which a `Job` has started, as a runtime in memory has no list."""
    times, spawn = [], Runtime.spawn

    async def noting(self, machine, *args, **options):
        ref = await spawn(self, machine, *args, **options)
        if machine is job:
            times.append(asyncio.get_running_loop().time())
        return ref

    monkeypatch.setattr(Runtime, "spawn", noting)
    return times


@pytest.mark.parametrize(
    ("cron", "start", "hours", "expected"),
    [
        ("0 9 * * *", "03-28T00:00", 48, "09:00+01 09:00+02"),
        ("30 2 * * *", "03-28T00:00", 72, "02:30+01 03:00+02 02:30+02"),
        ("0,30 2,3 * * *", "03-29T00:00", 12, "03:00+02 03:30+02"),
        ("30 2 * * *", "10-24T00:00", 72, "02:30+02 02:30+02 02:30+01"),
        ("30 2 * * *", "10-25T01:15", 48, "02:30+01"),  # opened in the repeated hour
        ("30 * * * *", "03-29T00:00", 2, "01:30+01 03:30+02"),
        ("30 * * * *", "10-25T00:00", 3, "02:30+02 02:30+01 03:30+01"),
        ("0 30 2 * * *", "03-29T00:00", 24, ""),
        ("0 30 2 * * *", "10-25T00:00", 24, "02:30+02 02:30+01"),
    ],
)
async def test_daylight_saving(started, cron, start, hours, expected):
    await until(datetime.fromisoformat(f"2026-{start}Z").timestamp())
    async with Runtime(schedules=[every(cron, zone="Europe/Oslo")]):
        await asyncio.sleep(hours * HOUR)
    local = [datetime.fromtimestamp(round(time), ZoneInfo("Europe/Oslo")) for time in started]
    assert [f"{time:%H:%M%z}"[:-2] for time in local] == expected.split()


async def three_runs(store):
    """Wait for three runs of a schedule that fires each second, and check that none is repeated."""
    async with asyncio.timeout(60):
        while len(await store.runs(prefix="job@", status="done")) < 3:
            await asyncio.sleep(0.1)
    runs = await store.runs(prefix="job@")
    assert len({firing_of(run.id) for run in runs}) == len(runs)
    assert all(run.machine == "Job" and run.started >= firing_of(run.id) for run in runs)


@pytest.mark.real_time  # Workers poll for each other's messages in real time.
async def test_each_firing_is_one_listed_run_among_old_and_new_workers(store, caplog):
    old, new = every("* * * * * *", overlap=True), every("*/1 * * * * *", 0.01, overlap=True)
    async with worker(store, old), worker(store, old), worker(store, new) as last:
        await three_runs(last.store)
        (record,) = await last.store.runs(machine="ScheduleRecord")
    assert record.name == "schedule:job" and not caplog.records


async def test_only_the_latest_missed_firing_runs_after_downtime(store):
    async with worker(store, every()):
        await until(3)  # It has never fired.
    await until(365 * DAY + 5)
    for _ in range(2):
        async with worker(store, every()):
            await asyncio.sleep(1)
    assert await firings(store) == [365 * DAY]


async def test_a_firing_in_the_repeated_hour_is_caught_up(file):
    schedule = every("30 2 * * *", zone="Europe/Oslo")
    missed = datetime(2026, 10, 25, 0, 30, tzinfo=UTC).timestamp()
    for time in (missed - HOUR, missed + 0.75 * HOUR):
        await until(time)
        async with worker(file, schedule):
            await asyncio.sleep(1)
    assert await firings(file) == [missed]


async def test_a_firing_later_than_max_delay_is_skipped(file, caplog):
    schedule = every("0 9 * * *", max_delay=timedelta(hours=1))
    for time in (0, 10.5 * HOUR, DAY + 9.5 * HOUR):
        await until(time)
        async with worker(file, schedule):
            await asyncio.sleep(1)
    assert await firings(file) == [DAY + 9 * HOUR]
    assert "skips 1970-01-01T09:00:00Z: it is later than max_delay" in caplog.text


@pytest.mark.parametrize(("overlap", "expected"), [(False, [10, 30]), (True, [10, 20, 30, 40])])
async def test_a_run_that_has_not_ended_in_memory(started, caplog, overlap, expected):
    async with Runtime(schedules=[every(input=15.0, overlap=overlap)]):
        await until(42)
    assert started == pytest.approx(expected)
    assert ("skips 1970-01-01T00:00:20Z: the run 'job@" in caplog.text) is not overlap


async def test_a_run_that_fails_is_logged_and_does_not_hold_up_the_next(caplog):
    agent = ReAct(model := ScriptedModel(ValueError("it broke"), "Done"))
    async with Runtime(schedules=[Schedule("job", agent, "0 9 * * *", input="Report")]):
        await until(2 * DAY)
    assert len(model.chains) == 2 and "it broke" in caplog.text


async def test_a_run_that_has_not_ended_is_seen_after_a_restart(store):
    for time in (15, 35):
        async with worker(store, every(input=15.0)):
            await until(time)
    assert await firings(store) == [10, 30]


@pytest.mark.parametrize("how", ["delete", "prune"])
async def test_a_run_that_is_gone_does_not_start_again(store, how):
    async with worker(store, every()) as runtime:
        await until(13)
        (run,) = await runtime.store.runs(prefix="job@")
        await (runtime.store.delete(run.id) if how == "delete" else runtime.store.prune(0))
    async with worker(store, every()):
        await until(25)
    assert await firings(store) == [20]


async def test_a_deleted_record_is_made_again_and_repeats_nothing(file):
    async with worker(file, every()) as runtime:
        await until(15)
        await runtime.store.delete((await runtime.whereis("schedule:job")).id)
        await until(29)
    assert await firings(file) == [10, 20]


async def test_a_new_or_changed_schedule_starts_from_now_and_a_removed_one_stops(file):
    async def deploy(hour, *schedules):
        await until(hour * HOUR - 2)
        async with worker(file, *schedules):
            await asyncio.sleep(4)
        return [time / HOUR for time in await firings(file)]

    assert await deploy(9.5, every("0 9 * * *")) == []
    assert await deploy(11, every("0 10 * * *")) == []
    assert await deploy(35, every("0 10 * * *", zone="Europe/Oslo")) == []
    assert await deploy(58, every("0  10 * * *", 1.0, zone="Europe/Oslo")) == [57]
    assert await deploy(81) == [57]


@pytest.mark.parametrize("stored", [False, True])
async def test_the_next_worker_finishes_a_start_that_was_cut_off(file, monkeypatch, stored):
    spawn = Runtime.spawn

    async def hanging(self, machine, *args, **options):
        ref = await spawn(self, machine, *args, **options) if stored or machine is not job else None
        return await asyncio.Event().wait() if machine is job else ref

    with monkeypatch.context() as patch:
        patch.setattr(Runtime, "spawn", hanging)
        async with worker(file, every()):
            await until(12)
    assert await firings(file) == [10] * stored
    async with worker(file, every()):
        await until(15)
    assert await firings(file) == [10]


@pytest.mark.parametrize(("error", "expected"), [(StoreError, [10, 20]), (ValueError, [20])])
async def test_a_start_is_retried_only_if_the_store_failed(
    file, monkeypatch, caplog, error, expected
):
    spawn, errors = Runtime.spawn, [error("it broke")]

    async def failing(self, machine, *args, **options):
        if machine is job and errors:
            raise errors.pop()
        return await spawn(self, machine, *args, **options)

    monkeypatch.setattr(Runtime, "spawn", failing)
    async with worker(file, every()):
        await until(23)
    assert await firings(file) == expected and "it broke" in caplog.text


class Pool:
    pass


def count(db: Live[Pool]) -> int:
    """Count the rows."""
    return 1


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "@daily"}, "Wrong number of fields"),
        ({"cron": "0 0 30 2 *"}, "Bad day-of-month"),
        ({"cron": "* * */20 * 1L"}, "No date matches"),
        ({"zone": "Europe/Olso"}, "unknown time zone 'Europe/Olso'"),
        ({"zone": "Europe"}, "unknown time zone"),
        ({"zone": ""}, "unknown time zone"),
        ({"zone": UTC}, "write Schedule"),
        ({"name": "a~b"}, "without '~'"),
        ({"name": ""}, "a schedule's name"),
        ({"input": "soon"}, "float"),
        ({"input": None}, "the schedule 'job' needs an input= that fits"),
        ({"flow": Job}, "Job"),
        ({"max_delay": 0}, "at least a second"),
    ],
)
def test_a_bad_schedule_is_refused_when_it_is_made(change, error):
    with pytest.raises((TypeError, ValueError), match=error):
        Schedule(**{"name": "job", "flow": job, "cron": "0 9 * * *", "input": 0.0} | change)


async def test_each_run_has_the_context_and_a_wrong_one_is_refused():
    def prompt(tenant: Context[str]) -> str:
        return tenant

    agent = ReAct(model := ScriptedModel("Done"), system=prompt)
    with pytest.raises(TypeError, match="context"):
        Schedule("job", agent, "0 9 * * *", input="Report", context=7)
    async with Runtime(schedules=[Schedule("job", agent, "0 9 * * *", input="Go", context="acme")]):
        await asyncio.sleep(DAY)
    assert [(chain.system, chain.question) for chain in model.chains] == [("acme", "Go")]


async def test_a_runtime_refuses_schedules_that_it_cannot_run(file):
    with pytest.raises(ValueError, match="two schedules are called 'job'"):
        Runtime(schedules=[every(), every()])
    with pytest.raises(TypeError, match="schedules is a list"):
        Runtime(schedules=every())
    with pytest.raises(ValueError, match="list the flow of the schedule 'job' in machines"):
        Runtime(store=file, machines=[Job()], schedules=[every()])
    with pytest.raises(Exception, match="Pool"):
        worker(file, every(context=Pool()))
    counting = Schedule("job", ReAct(ScriptedModel(), tools=[count]), "0 9 * * *", input="Count")
    with pytest.raises(TypeError, match=r"needs Live\[Pool\]"):
        await Runtime(schedules=[counting]).__aenter__()


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cronsim", None)
    with pytest.raises(ModuleNotFoundError, match=r"clickpen\[schedules\]"):
        every()
