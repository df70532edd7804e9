"""`crash_test`: a scenario, run again for each of its commits, with a crash there.

The scenario stands for clients, which outlive a worker. A crash drops every loaded run with its
timers, tasks and uncommitted steps, and frees it in the store as the end of a lease would. The
runtime then loads each from its rows, by the path that takes over a dead worker's runs.

The loop waits for each job of the store, so that commits come in one order and take no time.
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
from typing import Any, Generic, Literal, TypeVar

from clickpen.core.errors import format_error
from clickpen.core.machine import TaskScope
from clickpen.core.snapshot import Task, root_of
from clickpen.core.step_state import work_id_of
from clickpen.llm.text import escape_controls
from clickpen.runtime.catalog import Machines
from clickpen.runtime.durable import StoreBackend
from clickpen.runtime.runtime import Runtime
from clickpen.runtime.worker import Worker
from clickpen.store import commits, history
from clickpen.store.connection import Connection
from clickpen.store.db_thread import DbThread
from clickpen.store.sqlite import SQLite
from clickpen.testing.clock import VirtualTimeLoop, run_on
from clickpen.testing.diff import Comparer, report
from clickpen.testing.trial import TRIAL, Trial

T = TypeVar("T")

MAX_COMMITS = 1_000  # the time that a test takes grows with the square of its commits
MAX_TIMERS = 200_000  # in the run with no crash; the others get ten times what that one needed
MAX_FAILURES = 10
FOREVER = 10 * 365 * 86_400.0

Moment = Literal["before", "after"]


def crash_test(scenario: Callable[[Runtime], Awaitable[T]], *, machines: Machines = ()) -> T:
    """Run a scenario with no crash, and then with one just before and just after each commit.

    Gives what it returned with no crash. Raises `AssertionError` if a crash makes it return
    something else, raise, or never end.

    Args:
        scenario: An async function of a durable runtime, on virtual time and with an empty store.
        machines: As for `Runtime`.
    """
    __tracebackhide__ = True
    if not callable(scenario):
        raise TypeError("crash_test takes the scenario's function itself: crash_test(scenario)")
    attempt = partial(
        _attempt, scenario, list(machines) if isinstance(machines, Iterator) else machines
    )
    calm = attempt(None, MAX_TIMERS)
    if calm.error:
        calm.error.add_note("This was the run with no crash.")
        raise calm.error
    if not calm.commits:
        raise ValueError("the scenario commits nothing: spawn its runs on the runtime that it gets")
    if calm.commits > MAX_COMMITS:
        raise ValueError(
            f"the scenario has {calm.commits:,} commits, over {MAX_COMMITS:,}: split it"
        )
    timers = 10 * calm.timers + 1_000
    if lines := _compared(calm, attempt(None, timers), "first", "second"):
        raise AssertionError(
            "the scenario has two outcomes with no crash at all. Make inside it whatever it "
            "changes, and give each run an id.\n" + "\n".join(f"  {line}" for line in lines)
        )
    failures: dict[tuple[str, ...], list[list[str]]] = {}
    moments: tuple[Moment, ...] = "before", "after"
    points = list(itertools.product(range(1, calm.commits + 1), moments))[1:]  # none before all
    for commit, moment in points:
        crashed = attempt((commit, moment), timers)
        if lines := _compared(calm, crashed, "no crash", "crash"):
            failures.setdefault(tuple(lines), []).append(crashed.crash or ["A run with no crash"])
        if moment == "after" and sum(map(len, failures.values())) >= MAX_FAILURES:
            break
    if failures:
        raise AssertionError(_failures(failures, calm.commits, commit))
    return calm.value


@dataclass
class _Outcome(Generic[T]):
    value: T = field(init=False)
    error: BaseException | None = None
    commits: int = 0
    timers: int = 0
    crash: list[str] = field(default_factory=list)  # its description, if there was one


class _Stalled(AssertionError):
    pass


class _Loop(VirtualTimeLoop):
    """Does the store's jobs at once, counts commits and timers, and crashes at its `point`."""

    def __init__(self, point: tuple[int, Moment] | None, timers: int, outcome: _Outcome[Any]):
        super().__init__()
        self.worker: Worker | None = None  # while the scenario runs
        self.limit: asyncio.Timeout | None = None
        self.resumes: tuple[str, int] | None = None  # the run, and its first step after the crash
        self._point, self._timers, self._outcome = point, timers, outcome

    def call_at(self, *arguments: Any, **options: Any) -> asyncio.TimerHandle:  # type: ignore[override]
        self._outcome.timers += 1
        if self._outcome.timers == self._timers and self.limit and not self.limit.expired():
            self.limit.reschedule(0)
        return super().call_at(*arguments, **options)

    def attach(self, worker: Worker) -> None:
        self.worker, db_thread = worker, worker.db_thread
        worker._heartbeat.stop()  # there is no other process, and it goes by real time
        vars(db_thread).update(
            write=partial(self._job, db_thread), read=partial(self._job, db_thread, None)
        )
        assert isinstance(db_thread.db, SQLite)
        db_thread.db.stop_syncing()  # no power is cut

    def _job(
        self, db_thread: DbThread, about: str | None, func: Any, *args: Any
    ) -> asyncio.Future[Any]:
        future, moment = self.create_future(), self._reached(func, args)
        if moment == "before" and func is commits.append_and_fetch:
            self._crash()
            return future  # nobody is left to hear of it
        if moment == "before":  # the run is let go, but without its last step
            args = *args[:3], None, 0
        job = db_thread.submit(func, about, *args)
        if moment and func is commits.create:  # the run is loaded by then, but has done nothing
            future.add_done_callback(lambda _: self.call_soon(self._crash))
        elif moment:
            future.add_done_callback(lambda _: self._crash())  # ahead of the commit's effects
        self.call_soon(_settle, future, job.exception(), None if job.exception() else job.result())
        return future

    def _reached(self, work: object, args: tuple[Any, ...]) -> Moment | None:
        """Count a job that commits steps. If the crash belongs to it, describe that."""
        commit = next((each for each in args if isinstance(each, commits.Commit)), None)
        counts = work in (commits.create, commits.append_and_fetch) or (
            work is commits.release and commit and commit.rows
        )
        if not (self.worker and commit and counts):
            return None
        self._outcome.commits += 1
        if not self._point or self._point[0] != self._outcome.commits:
            return None
        if (moment := self._point[1]) == "before" and work is commits.create:
            return None  # nothing has happened yet
        steps = self.worker.db_thread.submit(_steps_of, None, commit).result()
        when = (
            "just before commit {}" if moment == "before" else "after commit {}, before its effects"
        )
        self._outcome.crash = [f"A crash {when.format(self._point[0])} (run {commit.run!r})"]
        self._outcome.crash += _listed("lost" if moment == "before" else "stored", steps)
        self.resumes = commit.run, commit.step + 1 + len(commit.rows) * (moment == "after")
        return moment

    def _crash(self) -> None:
        if worker := self.worker:
            for held in filter(None, map(worker.loaded, list(worker.host.processes))):
                worker._unload(held)
                worker._release(held.tree.id, held.tree.machine)
                worker.views.follow(held.view)

    def tries(self, scope: TaskScope) -> Hashable:
        held = self.worker and self.worker.loaded(root_of(scope.run_id))
        run = held.tree.runs.get(scope.run_id) if held else None
        for frame in run.frames if run else ():
            if isinstance(task := frame.work.get(work_id_of(scope.idempotency_key)), Task):
                return task.failures, task.crashes
        return None


def _attempt(
    scenario: Callable[[Runtime], Awaitable[T]],
    machines: Machines,
    point: tuple[int, Moment] | None,
    timers: int,
) -> _Outcome[T]:
    outcome: _Outcome[T] = _Outcome()

    async def main(store: Path) -> None:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, _Loop)
        TRIAL.set(Trial(loop.tries))
        async with Runtime(store=store, machines=machines, lease=3600) as runtime:
            runs = runtime._backend
            assert isinstance(runs, StoreBackend)
            loop.attach(runs.worker)
            limit = asyncio.timeout(FOREVER)
            try:
                async with limit as loop.limit:
                    outcome.value = await scenario(runtime)
            except BaseException as error:  # pytest.fail and pytest.raises raise no Exception
                if isinstance(error, KeyboardInterrupt | asyncio.CancelledError):
                    raise
                outcome.error = await _stalled(runtime) if limit.expired() else error
            finally:
                loop.worker = loop.limit = None
            if loop.resumes:
                run, step = loop.resumes
                with suppress(LookupError):  # the scenario has deleted it
                    outcome.crash += _listed("then", await runtime.store.history(run, step, step))

    with tempfile.TemporaryDirectory(prefix="clickpen-") as folder:
        run_on(partial(_Loop, point, timers, outcome), main(Path(folder, "runs.db")))
    return outcome


def _settle(future: asyncio.Future[Any], error: BaseException | None, result: object) -> None:
    if error and not future.done():
        future.set_exception(error)
    elif not future.done():
        future.set_result(result)


def _steps_of(db: Connection, commit: commits.Commit) -> list[history.Step]:
    earlier = history.rows_at(db, commit.run, commit.step) if commit.step else []
    return history.steps([*earlier, *commit.rows], commit.step + 1)


def _listed(what: str, steps: list[history.Step]) -> list[str]:
    """The transition with which each step began, and the last change of state that followed."""
    lines = []
    for step in steps:
        moves = [each for each in step.transitions[1:] if " -> " in each][-1:]
        told = " ... ".join([*step.transitions[:1], *moves]) or step.event
        lines += [f"  {what + ':':7} {told}"] if told else []
    return lines


async def _stalled(runtime: Runtime) -> _Stalled:
    runs = await runtime.store.runs(limit=5)
    where = "; ".join(f"the run {run.id!r} is {run.status} in {run.state}" for run in runs)
    return _Stalled(f"the scenario never ends: {where or 'it has no run'}")


def _compared(calm: _Outcome[T], other: _Outcome[T], before: str, after: str) -> list[str]:
    if isinstance(other.error, _Stalled):
        return [str(other.error)]
    if other.error:
        frames = traceback.extract_tb(other.error.__traceback__)[1:2]
        lines = [f"{Path(f.filename).name}:{f.lineno}: {f.line}" for f in frames]
        lines += format_error(other.error).splitlines()[:12]
        return ["the scenario raises", *(f"  {escape_controls(line)}" for line in lines)]
    if calm.value == other.value:
        return []
    found = Comparer().differences("its result", calm.value, other.value)
    return report(found, before, after)


def _failures(failures: dict[tuple[str, ...], list[list[str]]], commits: int, last: int) -> str:
    count = sum(map(len, failures.values()))
    changes = "1 crash changes" if count == 1 else f"{count} crashes change"
    lines = [f"{changes} the outcome of this scenario, which has {commits} commits."]
    for outcome, crashes in failures.items():
        lines += ["", *(escape_controls(line) for crash in crashes for line in crash)]
        lines += ["Outcome: " + outcome[0], *outcome[1:]]
    return "\n".join(lines + ["", f"Commits after {last} were not tried."] * (last < commits))
