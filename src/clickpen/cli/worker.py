"""`clickpen worker`: a runtime that serves some machines until a signal stops it."""

import asyncio
import contextlib

from clickpen.cli.loading import load_several
from clickpen.cli.options import Place
from clickpen.cli.report import Interrupted, Report, say, wanted
from clickpen.cli.stopping import checked_grace, until_signal
from clickpen.cli.stores import refusals, runtime_at
from clickpen.core.snapshot import root_of


def work(targets: list[str], store: Place, grace: float) -> Report:
    grace, machines = checked_grace(grace), load_several(targets, {})

    async def serve() -> None:
        async with contextlib.AsyncExitStack() as stack:
            with refusals():
                runtime = runtime_at(store, machines=machines, grace=grace)
                await stack.enter_async_context(runtime)
            runtime._backend.host.on_approval = lambda each: say(
                f"{root_of(each.id)}: {wanted(each)}"
            )
            label = runtime.store._label
            say(f"serving {', '.join(machines)} in {label}. Ctrl-C or SIGTERM stops")
            await asyncio.Event().wait()

    with contextlib.suppress(Interrupted):
        until_signal(serve)
    say("stopped. Unfinished runs are left to the next worker")
    return Report({"machines": list(machines)})
