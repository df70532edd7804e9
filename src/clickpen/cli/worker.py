"""`clickpen worker`: a runtime that serves some machines until a signal stops it."""

import asyncio
import contextlib
import math
from pathlib import Path
from types import ModuleType

from clickpen.cli.loading import load_named
from clickpen.cli.report import Interrupted, Report, WrongUsage, say, wanted
from clickpen.cli.stopping import until_signal
from clickpen.cli.stores import refusals
from clickpen.core.machine import AnyMachine
from clickpen.core.snapshot import root_of
from clickpen.runtime.runtime import Runtime


def work(targets: list[str], store: str, grace: float) -> Report:
    if not 0 <= grace < math.inf:
        raise WrongUsage("--grace is a number of seconds, from 0")
    machines = _by_name(targets)

    async def serve() -> None:
        async with contextlib.AsyncExitStack() as stack:
            with refusals():
                runtime = Runtime(store=store, machines=machines, grace=grace)
                await stack.enter_async_context(runtime)
            runtime._runs.host.asked = lambda each: say(f"{root_of(each.id)}: {wanted(each)}")
            label = runtime.store._db.label
            say(f"serving {', '.join(machines)} in {label}. Ctrl-C or SIGTERM stops")
            await asyncio.Event().wait()

    with contextlib.suppress(Interrupted):
        until_signal(serve)
    say("stopped. Unfinished runs are left to the next worker")
    return Report({"machines": list(machines)})


def _by_name(targets: list[str]) -> dict[str, AnyMachine]:
    machines: dict[str, AnyMachine] = {}
    files: dict[Path, ModuleType] = {}
    for target in targets:
        name, machine = load_named(target, files)
        if name in machines:
            raise WrongUsage(
                f"two machines would be stored as {name}: give each the name that its runs were "
                "started under, as FILE.py:NAME=STORED"
            )
        if any(machine is other for other in machines.values()):
            raise WrongUsage(f"{target} is given twice: a machine has one stored name")
        machines[name] = machine
    return machines
