"""One run under a command: start or continue it, stay with it, and say how it stands."""

import os
import shlex
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from clickpen.cli.attendant import Attendant
from clickpen.cli.display import Display
from clickpen.cli.jobs import Job
from clickpen.cli.keyboard import Keyboard
from clickpen.cli.report import Report, WrongUsage, as_text, say, wanted
from clickpen.cli.rest import Standing
from clickpen.cli.stopping import until_signal
from clickpen.cli.stores import command, refusals, visit
from clickpen.core.errors import Failure
from clickpen.core.machine import HasOutput
from clickpen.core.updates import Update
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Runtime
from clickpen.store import RunInfo, Store, Unreadable


class Sitting:
    """One use of a command on one run, which is in memory if there is no `store`."""

    def __init__(self, store: str | None, id: str | None, as_json: bool) -> None:
        self.store, self.as_json = store, as_json
        self.id = os.urandom(16).hex() if id is None else id
        self.display, self.keyboard = Display(), Keyboard()
        self.found: RunInfo | None = None  # the run as the store had it, if it did
        with_id = f" with --id {shlex.quote(self.id)}" * (id is None)
        self.how = f"repeat this command{with_id}"  # to continue
        self._is_random = id is None

    def open(self, job: Job) -> None:
        """See whether the store has the run, before anything slow is done for it."""

        async def find(store: Store) -> RunInfo | None:
            try:
                return await store.run(self.id)
            except LookupError:
                return None

        if self.store is not None:
            self.found = visit(self.store, find, create=True)
        if self.found:
            job.check_name(self.id, self.found.machine)
        if not (self.found and self.found.status in ("done", "failed")):
            job.warm_up()
            if self.found:
                say(f"continuing the run {self.id} from step {self.found.step}")
            elif self.store is not None and self._is_random:
                say(f"the run's id is {self.id}")

    def hold(
        self,
        job: Job,
        work: Callable[[Attendant], Awaitable[Report]],
        show: Callable[[Update], None] | None = None,
        begin: Callable[[Runtime], Awaitable[Ref[Any]]] | None = None,
    ) -> Report:
        """Do the work while the run is carried on here, or followed if another process has it."""
        stored = self.store is not None
        keyboard = self.keyboard if self.keyboard.is_terminal and not self.as_json else None

        def shown(update: Update | None) -> None:
            self.display.finish() if update is None else (show or self.display.show)(update)

        async def main() -> Report:
            async with Runtime(store=self.store) as runtime:
                if stored:
                    with refusals():
                        runtime._durable.catalog.set_name(job.machine, job.name)
                ref = await (begin or partial(self._spawn, job))(runtime)
                async with Attendant(runtime, ref, shown, keyboard, stored) as attendant:
                    return await work(attendant)

        return until_signal(main, f"the run is stored. To continue it, {self.how}" * stored)

    async def _spawn(self, job: Job, runtime: Runtime) -> Ref[Any]:
        try:
            return await runtime.spawn(job.machine, job.input, id=self.id, context=job.context)
        except (Failure, Unreadable):
            raise
        except (TypeError, ValueError) as error:
            problem, for_python, _ = str(error).partition(": use a new id")
            advice = ": give the same one to continue it, or use a new --id" * bool(for_python)
            raise WrongUsage(problem + advice) from None

    def waiting(self, standing: Standing, output: Any = None) -> Report:
        """Say what waits for a person, and how to go on."""
        several = len(standing.approvals) > 1 and self.store is not None
        for each in standing.approvals:
            say(f"--call {shlex.quote(each.id)}: " * several + wanted(each))
        if self.store is None:
            error = "nobody decided, and the run is not kept: use a terminal, or give --store"
            return Report(output, status="waiting", error=error, waiting=standing.approvals)
        say(f"decide with {command('approve', self.id, self.store)} or `deny`, then {self.how}")
        return Report(output, status="waiting", waiting=standing.approvals)

    async def result(self, ref: Ref[Any]) -> Report:
        result = await ref.result()
        output = result.output if isinstance(result, HasOutput) else result
        return Report(output, None if output is None else self.display.unseen(as_text(output)))


def run(job: Job, sitting: Sitting) -> Report:
    """Take the run to its end, or to where only a person can help."""

    async def work(attendant: Attendant) -> Report:
        standing = await attendant.until("waiting")
        return sitting.waiting(standing) if standing else await sitting.result(attendant.ref)

    sitting.open(job)
    if sitting.store and sitting.found and sitting.found.status == "failed":
        say(f"the run has failed before: see {command('retry', sitting.id, sitting.store)}")
    return sitting.hold(job, work)


def retry(job: Job, sitting: Sitting, skip: bool) -> Report:
    """Give a failed or parked run another try. A machine that serves for ever is left when idle."""
    assert sitting.store is not None
    sitting.how = "use the command that started it, or a worker"

    async def begin(runtime: Runtime) -> Ref[Any]:
        with refusals():
            return await runtime.retry(sitting.id, job.machine, skip=skip)

    async def work(attendant: Attendant) -> Report:
        if (standing := await attendant.until("waiting", "idle", "parked")) is None:
            return await sitting.result(attendant.ref)
        if standing.status == "parked":
            return Report(status="failed", error=f"it is parked again: {standing.error}")
        if standing.status == "waiting":
            return sitting.waiting(standing)
        say(f"the run now waits for a message or a timer. To continue it, {sitting.how}")
        return Report(status="idle")

    job.check_name(sitting.id, visit(sitting.store, lambda store: store.run(sitting.id)).machine)
    job.warm_up()
    return sitting.hold(job, work, begin=begin)
