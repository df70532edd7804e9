"""`crash_test` runs a scenario again for each of its commits, with a crash at that commit.

The scenario plays the clients, which outlive a worker. A crash drops every loaded run with its
timers, tasks and uncommitted steps, and releases it in the store as an expired lease would. The
runtime then loads each run with the code that takes over from a dead worker.

The loop blocks on each store job, so that commits have a fixed order and take no virtual time.
"""

from __future__ import annotations

import asyncio
import itertools
import tempfile
import traceback
from collections.abc import Awaitable, Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from clickpen.core.errors import format_error
from clickpen.core.machine import TaskScope
from clickpen.core.snapshot import Task, root_of
from clickpen.core.step_state import work_id_of
from clickpen.llm.text import escape_controls
from clickpen.runtime.catalog import Machines
from clickpen.runtime.clients import Provide
from clickpen.runtime.durable import StoreBackend
from clickpen.runtime.runtime import Runtime
from clickpen.runtime.worker import Worker
from clickpen.store import commits, history
from clickpen.store.database import Connection, DbThread
from clickpen.store.sqlite import SQLite
from clickpen.testing.clock import VirtualTimeLoop, run_on
from clickpen.testing.diff import Comparer, format_differences
from clickpen.testing.scripted import CRASH_ATTEMPT, CrashAttempt
from clickpen.testing.simulation import find_work

T = TypeVar("T")

MAX_COMMITS = 1_000  # A test's time grows with the square of its commits.
MAX_TIMERS = 200_000  # for the baseline; an attempt with a crash gets ten times what that used
MAX_FAILURES = 10
FOREVER = 10 * 365 * 86_400.0

Moment = Literal["before", "after"]


def crash_test(
    scenario: Callable[[Runtime], Awaitable[T]],
    *,
    machines: Machines = (),
    provide: Provide | None = None,
) -> T:
    """Run a scenario with no crash, and then with one just before and just after each commit.

    `scenario` gets a durable runtime with these `machines`, an empty store and virtual time. Return
    its result with no crash. Raise `AssertionError` if a crash makes it differ, raise or hang.

    `provide` is as for a `Runtime`. A function is called again for each attempt, so it can make
    fresh test doubles.
    """
    __tracebackhide__ = True
    if not callable(scenario):
        raise TypeError("crash_test takes the scenario's function itself: crash_test(scenario)")
    if isinstance(machines, Iterator):
        machines = list(machines)
    attempt = partial(_attempt, scenario, machines, provide)
    baseline = attempt(None, MAX_TIMERS)
    if baseline.error:
        baseline.error.add_note("This was the run with no crash.")
        raise baseline.error
    if not baseline.commits:
        raise ValueError("the scenario commits nothing: spawn its runs on the runtime that it gets")
    if (count := baseline.commits) > MAX_COMMITS:
        raise ValueError(f"the scenario has {count:,} commits, over {MAX_COMMITS:,}: split it")
    timers = 10 * baseline.timers + 1_000
    if lines := _compare(baseline, attempt(None, timers), "first", "second"):
        raise AssertionError(
            "the scenario has two outcomes with no crash at all. Make inside it whatever it "
            "changes, and give each run an id.\n" + "\n".join(f"  {line}" for line in lines)
        )
    failures: dict[tuple[str, ...], list[list[str]]] = {}
    moments: tuple[Moment, ...] = "before", "after"
    points = list(itertools.product(range(1, count + 1), moments))
    for commit, moment in points[1:]:  # Nothing has happened before the first commit.
        crashed = attempt((commit, moment), timers)
        if lines := _compare(baseline, crashed, "no crash", "crash"):
            failures.setdefault(tuple(lines), []).append(crashed.crash or ["A run with no crash"])
        if moment == "after" and sum(map(len, failures.values())) >= MAX_FAILURES:
            break
    if failures:
        raise AssertionError(_format_failures(failures, count, commit))
    value: T = baseline.value
    return value


@dataclass
class _Result:
    value: Any = None
    error: BaseException | None = None
    commits: int = 0
    timers: int = 0
    crash: list[str] = field(default_factory=list)  # the lines that describe the crash, if any


class _NeverEnds(AssertionError):
    pass


class _CrashLoop(VirtualTimeLoop):
    """Runs store jobs synchronously, counts commits and timers, and crashes at `point`."""

    def __init__(self, point: tuple[int, Moment] | None, timers: int, result: _Result) -> None:
        super().__init__()
        self.worker: Worker | None = None  # set while the scenario runs
        self.timeout: asyncio.Timeout | None = None
        self.resume_at: tuple[str, int] | None = None  # the run and its first step after the crash
        self._point, self._timers, self._result = point, timers, result

    def call_at(self, *arguments: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        self._result.timers += 1
        if self._result.timers == self._timers and self.timeout and not self.timeout.expired():
            self.timeout.reschedule(0)
        return super().call_at(*arguments, **options)

    def attach(self, worker: Worker) -> None:
        self.worker, db_thread = worker, worker.db_thread
        worker._heartbeat.stop()  # It runs on real time, and no other process needs it.
        run_job = partial(self._run_job, db_thread)
        vars(db_thread).update(write=run_job, read=partial(run_job, None))
        assert isinstance(db_thread.db, SQLite)
        db_thread.db.stop_syncing()  # A simulated crash cuts no power.

    def _run_job(self, db: DbThread, run: str | None, func: Any, *args: Any) -> asyncio.Future[Any]:
        future, moment = self.create_future(), self._count_commit(func, args)
        if moment == "before" and func is commits.append_and_fetch:
            self._crash()
            return future  # It never resolves, because its caller has crashed.
        if moment == "before":  # Release the run without its last step.
            args = *args[:3], None, 0
        job = db.submit(func, run, *args)
        if moment and func is commits.create:  # Crash when the run is loaded but has done nothing.
            future.add_done_callback(lambda _: self.call_soon(self._crash))
        elif moment:
            future.add_done_callback(lambda _: self._crash())  # This precedes the commit's effects.
        self.call_soon(_resolve, future, job.exception(), None if job.exception() else job.result())
        return future

    def _count_commit(self, func: object, args: tuple[Any, ...]) -> Moment | None:
        """Count a job that commits steps. If it is the crash point, return the moment."""
        commit = next((arg for arg in args if isinstance(arg, commits.Commit)), None)
        if not (self.worker and commit):
            return None
        releases_steps = func is commits.release and commit.rows
        if not (releases_steps or func in (commits.create, commits.append_and_fetch)):
            return None
        self._result.commits += 1
        if not self._point or self._point[0] != self._result.commits:
            return None
        if (moment := self._point[1]) == "before" and func is commits.create:
            return None  # The run does not exist yet.
        steps = self.worker.db_thread.submit(_steps_of, None, commit).result()
        if moment == "before":
            when, fate, stored = f"just before commit {self._point[0]}", "lost", 0
        else:
            when = f"after commit {self._point[0]}, before its effects"
            fate, stored = "stored", len(commit.rows)
        self._result.crash = [f"A crash {when} (run {commit.run!r})", *_format_steps(fate, steps)]
        self.resume_at = commit.run, commit.step + stored + 1
        return moment

    def _crash(self) -> None:
        if worker := self.worker:
            for process in filter(None, map(worker.loaded, list(worker.host.processes))):
                worker._unload(process)
                worker._release(process.tree.id, process.tree.machine)
                worker.views.follow(process.view)

    def try_of(self, scope: TaskScope) -> Hashable:
        process = self.worker and self.worker.loaded(root_of(scope.run_id))
        run = process.tree.runs.get(scope.run_id) if process else None
        task = find_work(run, work_id_of(scope.idempotency_key)) if run else None
        return (task.failures, task.crashes) if isinstance(task, Task) else None


def _attempt(
    scenario: Callable[[Runtime], Awaitable[Any]],
    machines: Machines,
    provide: Provide | None,
    point: tuple[int, Moment] | None,
    timers: int,
) -> _Result:
    result = _Result()

    async def main(store: Path) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, _CrashLoop)
        CRASH_ATTEMPT.set(CrashAttempt(loop.try_of))
        async with Runtime(store=store, machines=machines, lease=3600, provide=provide) as runtime:
            assert isinstance(runtime._backend, StoreBackend)
            loop.attach(runtime._backend.worker)
            timeout = asyncio.timeout(FOREVER)
            try:
                async with timeout as loop.timeout:
                    result.value = await scenario(runtime)
            except (KeyboardInterrupt, asyncio.CancelledError):
                raise
            except BaseException as error:  # `pytest.fail` raises an error that is no `Exception`.
                result.error = await _never_ends(runtime) if timeout.expired() else error
            finally:
                loop.worker = loop.timeout = None
            if loop.resume_at:
                run, step = loop.resume_at
                with suppress(LookupError):  # The scenario may have deleted the run.
                    resumed = await runtime.store.history(run, step, step)
                    result.crash += _format_steps("then", resumed)

    with tempfile.TemporaryDirectory(prefix="clickpen-") as folder:
        run_on(partial(_CrashLoop, point, timers, result), main(Path(folder, "runs.db")))
    return result


def _resolve(future: asyncio.Future[Any], error: BaseException | None, result: object) -> None:
    if error and not future.done():
        future.set_exception(error)
    elif not future.done():
        future.set_result(result)


def _steps_of(db: Connection, commit: commits.Commit) -> list[history.Step]:
    earlier = history.rows_at(db, commit.run, commit.step) if commit.step else []
    return history.read_steps([*earlier, *commit.rows], commit.step + 1)


def _format_steps(what: str, steps: list[history.Step]) -> list[str]:
    """Show each step's first transition, and the last change of state that followed it."""
    lines = []
    for step in steps:
        changes = [item for item in step.transitions[1:] if " -> " in item][-1:]
        text = " ... ".join([*step.transitions[:1], *changes]) or step.event
        lines += [f"  {what + ':':7} {text}"] if text else []
    return lines


async def _never_ends(runtime: Runtime) -> _NeverEnds:
    runs = await runtime.store.runs(limit=5)
    where = "; ".join(f"the run {run.id!r} is {run.status} in {run.state}" for run in runs)
    return _NeverEnds(f"the scenario never ends: {where or 'it has no run'}")


def _compare(baseline: _Result, other: _Result, before: str, after: str) -> list[str]:
    if isinstance(other.error, _NeverEnds):
        return [str(other.error)]
    if other.error:
        frames = traceback.extract_tb(other.error.__traceback__)[1:2]
        lines = [f"{Path(f.filename).name}:{f.lineno}: {f.line}" for f in frames]
        lines += format_error(other.error).splitlines()[:12]
        return ["the scenario raises", *(f"  {escape_controls(line)}" for line in lines)]
    if baseline.value == other.value:
        return []
    found = Comparer().differences("its result", baseline.value, other.value)
    return format_differences(found, before, after)


def _format_failures(
    failures: dict[tuple[str, ...], list[list[str]]], commits: int, last: int
) -> str:
    count = sum(map(len, failures.values()))
    changes = "1 crash changes" if count == 1 else f"{count} crashes change"
    lines = [f"{changes} the outcome of this scenario, which has {commits} commits."]
    for difference, crashes in failures.items():
        lines += ["", *(escape_controls(line) for crash in crashes for line in crash)]
        lines += ["Outcome: " + difference[0], *difference[1:]]
    if last < commits:
        lines += ["", f"Commits after {last} were not tried."]
    return "\n".join(lines)
