"""`run`: a runtime with one run."""

import asyncio
from typing import Any, Literal, TypeVar, overload

from clickpen.core.machine import HasOutput, Machine
from clickpen.core.table import Table
from clickpen.runtime.approver import Approver, attended
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Runtime

In = TypeVar("In")
R = TypeVar("R")


@overload
async def run(
    machine: Machine[None, Any, R, Any], *, context: Any = None, approve: Approver | None = None
) -> R: ...
@overload
async def run(
    machine: Machine[In, Any, HasOutput[R], Any],
    input: In,
    *,
    context: Any = None,
    approve: Approver | None = None,
) -> R: ...
@overload
async def run(
    machine: Machine[In, Any, R, Any],
    input: In,
    *,
    context: Any = None,
    approve: Approver | None = None,
    full: Literal[True] = ...,
) -> R: ...
async def run(
    machine: Any,
    input: Any = None,
    *,
    context: Any = None,
    approve: Approver | None = None,
    full: bool = False,
) -> Any:
    """Run a machine to its end. Cancelling this stops the machine and all its work.

    An agent's result is its output alone; with `full=True`, its output, chain and usage.

    Args:
        approve: Decides whatever needs a person's approval. Without it, that is an error.
    """
    if type(machine) is Table:
        raise TypeError("a Table never ends: use table.start(), or spawn it and send it events")
    async with Runtime() as runtime:
        ref: Ref[Any] = await runtime.spawn(machine, input, context=context)
        result = await attended(ref, approve)
    return result.output if isinstance(result, HasOutput) and not full else result


@overload
def run_sync(
    machine: Machine[None, Any, R, Any], *, context: Any = None, approve: Approver | None = None
) -> R: ...
@overload
def run_sync(
    machine: Machine[In, Any, HasOutput[R], Any],
    input: In,
    *,
    context: Any = None,
    approve: Approver | None = None,
) -> R: ...
@overload
def run_sync(
    machine: Machine[In, Any, R, Any],
    input: In,
    *,
    context: Any = None,
    approve: Approver | None = None,
    full: Literal[True] = ...,
) -> R: ...
def run_sync(
    machine: Any,
    input: Any = None,
    *,
    context: Any = None,
    approve: Approver | None = None,
    full: bool = False,
) -> Any:
    """`run`, for code that has no event loop."""
    if asyncio._get_running_loop():
        raise RuntimeError("run_sync would block the running event loop: use `await run(...)`")
    return asyncio.run(run(machine, input, context=context, approve=approve, full=full))  # type: ignore[call-overload]
