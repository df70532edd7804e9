"""`Runtime`, which owns runs, and `run`, which is a runtime with one run."""

from __future__ import annotations

import asyncio
import os
from typing import Any, Literal, Self, TypeVar, overload

from clickpen.core.engine import start
from clickpen.core.events import Failed
from clickpen.core.machine import AnyMachine, HasOutput, Machine
from clickpen.runtime.host import Host, outlast
from clickpen.runtime.process import Process
from clickpen.runtime.ref import Ref

In = TypeVar("In")
R = TypeVar("R")


class Runtime:
    """Use as `async with Runtime() as runtime`. Leaving stops every run and waits for its tasks."""

    def __init__(self) -> None:
        self._host: Host | None = None

    async def __aenter__(self) -> Self:
        if self._host:
            raise RuntimeError("this Runtime is open already")
        self._host = Host()
        return self

    async def __aexit__(self, *exception: object) -> None:
        host, self._host = self._host, None
        assert host
        for process in list(host.processes.values()):
            if not process.snapshot.enclosing:
                process.stop_now()
        await outlast(host.tasks)

    @overload
    async def spawn(
        self, machine: Machine[None, Any, R, Any], *, id: str | None = None, context: Any = None
    ) -> Ref[R]: ...
    @overload
    async def spawn(
        self,
        machine: Machine[In, Any, R, Any],
        input: In,
        *,
        id: str | None = None,
        context: Any = None,
    ) -> Ref[R]: ...
    async def spawn(
        self, machine: AnyMachine, input: Any = None, *, id: str | None = None, context: Any = None
    ) -> Ref[Any]:
        """Start a run. If `init` fails, so does this.

        A stream that is opened before the next `await` sees the run from its first transition.

        Args:
            id: By default a random one. Idempotency keys derive from it, so do not reuse one.
            context: What every flow, task and tool of the run can read, and no model can.
        """
        if self._host is None:
            raise RuntimeError("this Runtime is not open: write `async with Runtime() as runtime`")
        id = os.urandom(16).hex() if id is None else id
        if id in self._host.processes:
            raise ValueError(f"a run with the id {id!r} is running already")
        snapshot, effects = start(machine, input, id=id, context=context, now=self._host.now())
        if isinstance(snapshot.outcome, Failed) and not snapshot.frames[0].modules:
            raise snapshot.outcome.error
        process = Process(self._host, machine, snapshot)
        process.owe(effects)
        return Ref(process)


@overload
async def run(machine: Machine[None, Any, R, Any], *, context: Any = None) -> R: ...
@overload
async def run(
    machine: Machine[In, Any, HasOutput[R], Any], input: In, *, context: Any = None
) -> R: ...
@overload
async def run(
    machine: Machine[In, Any, R, Any], input: In, *, context: Any = None, full: Literal[True] = ...
) -> R: ...
async def run(machine: Any, input: Any = None, *, context: Any = None, full: bool = False) -> Any:
    """Run a machine to its end. Cancelling this stops the machine and all its work.

    An agent's result is its output alone; with `full=True`, its output, chain and usage.
    """
    async with Runtime() as runtime:
        ref: Ref[Any] = await runtime.spawn(machine, input, context=context)
        result = await ref.result()
    return result.output if isinstance(result, HasOutput) and not full else result


@overload
def run_sync(machine: Machine[None, Any, R, Any], *, context: Any = None) -> R: ...
@overload
def run_sync(
    machine: Machine[In, Any, HasOutput[R], Any], input: In, *, context: Any = None
) -> R: ...
@overload
def run_sync(
    machine: Machine[In, Any, R, Any], input: In, *, context: Any = None, full: Literal[True] = ...
) -> R: ...
def run_sync(machine: Any, input: Any = None, *, context: Any = None, full: bool = False) -> Any:
    """`run`, for code that has no event loop."""
    if asyncio._get_running_loop():
        raise RuntimeError("run_sync would block the running event loop: use `await run(...)`")
    return asyncio.run(run(machine, input, context=context, full=full))  # type: ignore[call-overload]
