"""`run`: a runtime with one run."""

import asyncio
import os
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from clickpen.core.machine import HasOutput, Machine
from clickpen.core.table import Table
from clickpen.runtime.approver import Approver, attended
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Runtime

In = TypeVar("In")
R = TypeVar("R")


class Options(TypedDict, total=False):
    context: Any
    approve: Approver | None
    store: str | os.PathLike[str] | None
    id: str | None


@overload
async def run(machine: Machine[None, Any, R, Any], **options: Unpack[Options]) -> R: ...
@overload
async def run(
    machine: Machine[In, Any, HasOutput[R], Any],
    input: In,
    **options: Unpack[Options],
) -> R: ...
@overload
async def run(
    machine: Machine[In, Any, R, Any],
    input: In,
    *,
    full: Literal[True] = ...,
    **options: Unpack[Options],
) -> R: ...
async def run(
    machine: Any,
    input: Any = None,
    *,
    context: Any = None,
    approve: Approver | None = None,
    store: str | os.PathLike[str] | None = None,
    id: str | None = None,
    full: bool = False,
) -> Any:
    """Run a machine to its end. Cancelling this stops the machine and all its work.

    An agent's result is its output alone; with `full=True`, its output, chain and usage.

    Args:
        approve: Decides whatever needs a person's approval. Without it, that is an error, or with
            a store a wait for another process to decide.
        store: Makes the run durable. Cancelling then leaves it to be carried on.
        id: With a store, the same call again goes on with that run, or gives its result.
    """
    if type(machine) is Table:
        raise TypeError("a Table never ends: use table.start(), or spawn it and send it events")
    async with Runtime(store=store) as runtime:
        ref: Ref[Any] = await runtime.spawn(machine, input, id=id, context=context)
        elsewhere = store is not None and approve is None  # another process may decide
        result = await (ref.result() if elsewhere else attended(ref, approve))
    return result.output if isinstance(result, HasOutput) and not full else result


@overload
def run_sync(machine: Machine[None, Any, R, Any], **options: Unpack[Options]) -> R: ...
@overload
def run_sync(
    machine: Machine[In, Any, HasOutput[R], Any],
    input: In,
    **options: Unpack[Options],
) -> R: ...
@overload
def run_sync(
    machine: Machine[In, Any, R, Any],
    input: In,
    *,
    full: Literal[True] = ...,
    **options: Unpack[Options],
) -> R: ...
def run_sync(
    machine: Any,
    input: Any = None,
    *,
    context: Any = None,
    approve: Approver | None = None,
    store: str | os.PathLike[str] | None = None,
    id: str | None = None,
    full: bool = False,
) -> Any:
    """`run`, for code that has no event loop."""
    if asyncio._get_running_loop():
        raise RuntimeError("run_sync would block the running event loop: use `await run(...)`")
    options = Options(context=context, approve=approve, store=store, id=id)
    return asyncio.run(run(machine, input, full=full, **options))  # type: ignore[call-overload]
