"""`Runtime`, which owns runs."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    Protocol,
    Self,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    overload,
)

from clickpen.core.actions import Duration, checked_name, seconds
from clickpen.core.approvals import Approval, Decision
from clickpen.core.engine import checked_id, initial_snapshot
from clickpen.core.errors import NameTaken, NotRunning
from clickpen.core.events import Failed
from clickpen.core.machine import AnyMachine, HasOutput, Machine
from clickpen.core.run_tree import RunEffect, RunTree
from clickpen.core.table import Table
from clickpen.runtime.memory import MemoryBackend
from clickpen.runtime.process import Host
from clickpen.runtime.ref import Address, Ref
from clickpen.threads import invoke

if TYPE_CHECKING:
    from clickpen.runtime.catalog import MachineCatalog
    from clickpen.store import Store


In = TypeVar("In")
R = TypeVar("R")


class Backend(Protocol):
    """Where a runtime keeps its runs."""

    host: Host

    async def start(
        self, tree: RunTree, first: list[RunEffect], input: object, now: float
    ) -> Address: ...
    async def get(self, id: str, machine: AnyMachine | None) -> Address: ...
    async def find(self, name: str, machine: AnyMachine | None = None) -> Address | None: ...
    async def close(self) -> None: ...


class DurableBackend(Backend, Protocol):
    catalog: MachineCatalog

    @property
    def store(self) -> Store: ...
    async def retry(self, id: str, machine: AnyMachine | None, skip: bool) -> Address: ...


class Runtime:
    """Use as `async with Runtime() as runtime`.

    Leaving stops every run and waits for its tasks. With a store it hands the runs over instead.

    Args:
        store: A SQLite file, or a `postgresql://` URL. It makes every run durable.
        machines: Whose stored runs this carries on, whoever started them. The store knows each by
            the name of its class, or by its key if this is a dict.
        lease: How long this process may be silent before others take its runs.
        grace: How long leaving waits for tasks that are not safe to repeat.
    """

    def __init__(
        self,
        *,
        store: str | os.PathLike[str] | None = None,
        machines: Iterable[AnyMachine] | Mapping[str, AnyMachine] = (),
        lease: Duration = 3,
        grace: Duration = 20,
    ) -> None:
        if store is None and machines:
            raise ValueError("machines are for the runs in a store: give store='runs.db' too")
        if not 0.1 <= seconds(lease) <= 3600:
            raise ValueError("a lease is from 0.1 seconds to an hour")
        self._where, self._times = store, (seconds(lease), seconds(grace))
        self._machines = list(machines) if isinstance(machines, Iterator) else machines
        self._open: MemoryBackend | DurableBackend | None = None

    async def __aenter__(self) -> Self:
        if self._open:
            raise RuntimeError("this Runtime is open already")
        self._open = await self._open_backend()
        return self

    async def _open_backend(self) -> MemoryBackend | DurableBackend:
        if self._where is None:
            return MemoryBackend(Host())
        from clickpen.runtime.durable import StoreBackend  # so that others need not load it

        return await StoreBackend.open(self._where, self._machines, *self._times)

    async def __aexit__(self, *exception: object) -> None:
        runs, self._open = self._backend, None
        try:
            await runs.close()
        finally:
            await runs.host.close()

    @property
    def _backend(self) -> MemoryBackend | DurableBackend:
        if self._open is None:
            raise RuntimeError("this Runtime is not open: write `async with Runtime() as runtime`")
        if asyncio.get_running_loop() is not self._open.host.loop:
            raise RuntimeError("a Runtime is used on its own event loop: give other threads a Ref")
        return self._open

    @property
    def _durable(self) -> DurableBackend:
        if isinstance(runs := self._backend, MemoryBackend):
            raise RuntimeError("this Runtime has no store: write Runtime(store='runs.db')")
        return runs

    @property
    def store(self) -> Store:
        """The list of runs, their histories, and fork, delete and prune."""
        return self._durable.store

    @overload
    async def spawn(
        self,
        machine: Machine[None, Any, R, Any],
        *,
        id: str | None = None,
        name: str | None = None,
        context: Any = None,
    ) -> Ref[R]: ...
    @overload
    async def spawn(
        self,
        machine: Machine[In, Any, R, Any],
        input: In,
        *,
        id: str | None = None,
        name: str | None = None,
        context: Any = None,
    ) -> Ref[R]: ...
    async def spawn(
        self,
        machine: AnyMachine,
        input: Any = None,
        *,
        id: str | None = None,
        name: str | None = None,
        context: Any = None,
    ) -> Ref[Any]:
        """Start a run. If `init` fails, so does this.

        A stream that is opened before the next `await` sees the run from its first transition.

        Args:
            id: By default a random one. Idempotency keys derive from it, so do not reuse one.
                If the store has it, this gives that run, whose input and context must be the same.
            name: What others reach it by, until it ends. Raises `NameTaken` if a run has it.
            context: What every flow, task and tool of the run can read, and no model can.
        """
        runs = self._backend
        id, host = os.urandom(16).hex() if id is None else id, runs.host
        tree = RunTree(
            machine,
            initial_snapshot(machine, id, context, name, not isinstance(runs, MemoryBackend)),
        )
        try:
            first = tree.begin(input, now := host.now(), host.observe)
        finally:
            host.observe()
        if isinstance(tree.root.outcome, Failed) and not tree.root.frames[0].modules:
            raise tree.root.outcome.error
        return Ref(await runs.start(tree, first, input, now))

    @overload
    async def get(self, id: str) -> Ref[Any]: ...
    @overload
    async def get(self, id: str, machine: Machine[Any, Any, R, Any]) -> Ref[R]: ...
    async def get(self, id: str, machine: AnyMachine | None = None) -> Ref[Any]:
        """The run with this id, or `LookupError`. A stored one is carried on, or else followed.

        Args:
            machine: The run's own, if it is not among this runtime's `machines`.
        """
        return Ref(await self._backend.get(checked_id(id), machine))

    async def retry(
        self, id: str, machine: AnyMachine | None = None, *, skip: bool = False
    ) -> Ref[Any]:
        """Let a stored run that failed, or its parked children, go on from the step before.

        Args:
            skip: Leave out the message that it failed on, which otherwise comes again.
        """
        return Ref(await self._durable.retry(checked_id(id), machine, skip))

    async def whereis(self, name: str) -> Ref[Any] | None:
        """The run that has this name. The reference goes on to any later run of that name."""
        address = await self._backend.find(checked_name(name))
        return None if address is None else Ref(address)

    @overload
    async def get_or_spawn(
        self, name: str, machine: Machine[None, Any, R, Any], *, context: Any = None
    ) -> Ref[R]: ...
    @overload
    async def get_or_spawn(
        self, name: str, machine: Machine[In, Any, R, Any], input: In, *, context: Any = None
    ) -> Ref[R]: ...
    async def get_or_spawn(
        self, name: str, machine: AnyMachine, input: Any = None, *, context: Any = None
    ) -> Ref[Any]:
        """The run that has this name, or else a new one. However many ask at once, one starts."""
        while (found := await self._backend.find(checked_name(name), machine)) is None:
            try:
                started = await self.spawn(machine, input, name=name, context=context)
            except NameTaken:
                if await self._backend.find(name, machine) is None:  # it is a child's that is taken
                    raise
            else:
                return await self.whereis(name) or started  # so that it follows the name too
        if type(found.machine) is not type(machine):
            raise NameTaken(f"the name {name!r} is taken by a {type(found.machine).__name__}")
        return Ref(found)


# MERGED: `run`: a runtime with one run.


class RunOptions(TypedDict, total=False):
    context: Any
    approve: Approver | None
    store: str | os.PathLike[str] | None
    id: str | None


@overload
async def run(machine: Machine[None, Any, R, Any], **options: Unpack[RunOptions]) -> R: ...
@overload
async def run(
    machine: Machine[In, Any, HasOutput[R], Any],
    input: In,
    **options: Unpack[RunOptions],
) -> R: ...
@overload
async def run(
    machine: Machine[In, Any, R, Any],
    input: In,
    *,
    full: Literal[True] = ...,
    **options: Unpack[RunOptions],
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
        result = await (ref.result() if elsewhere else result_with_approver(ref, approve))
    return result.output if isinstance(result, HasOutput) and not full else result


@overload
def run_sync(machine: Machine[None, Any, R, Any], **options: Unpack[RunOptions]) -> R: ...
@overload
def run_sync(
    machine: Machine[In, Any, HasOutput[R], Any],
    input: In,
    **options: Unpack[RunOptions],
) -> R: ...
@overload
def run_sync(
    machine: Machine[In, Any, R, Any],
    input: In,
    *,
    full: Literal[True] = ...,
    **options: Unpack[RunOptions],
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
    options = RunOptions(context=context, approve=approve, store=store, id=id)
    return asyncio.run(run(machine, input, full=full, **options))  # type: ignore[call-overload]


# MERGED: Who decides for `run`, whose caller has no `Ref` to approve through.


Approver: TypeAlias = Callable[[Approval], Decision | bool | Awaitable[Decision | bool]]


async def result_with_approver(ref: Ref[Any], approver: Approver | None) -> Any:
    """The run's result, with each approval put to the approver, one at a time."""
    turn, asking = asyncio.Lock(), dict[asyncio.Task[None], Approval]()
    cut = asyncio.timeout(None)  # ends the wait, and leaves it to the runtime to stop the run
    trouble: list[Exception] = []

    async def ask(approval: Approval) -> None:
        try:
            earlier, waiting = list(asking.items()), await ref.approvals()
            for task, other in earlier:  # one whose deadline has passed must not hold this up
                if other not in waiting:
                    task.cancel()
            async with turn:
                if approval in await ref.approvals():
                    decision = await _decision(approver, approval)
                    with contextlib.suppress(LookupError, NotRunning):  # its deadline has passed
                        await ref._address.decide(approval.id, decision)
        except Exception as error:
            trouble.append(error)
            with contextlib.suppress(RuntimeError):  # the wait is ending already
                cut.reschedule(0)

    def asked(approval: Approval) -> None:
        if approval not in asking.values():
            asking[task := asyncio.create_task(ask(approval))] = approval
            task.add_done_callback(asking.pop)

    ref._address.host.on_approval = asked
    try:
        async with cut:
            for approval in await ref.approvals():  # a stored run may have asked long ago
                asked(approval)
            return await ref.result()
    except Exception:
        if trouble:
            raise trouble[0] from trouble[0].__cause__
        raise
    finally:
        ref._address.host.on_approval = None
        for task in asking:
            task.cancel()
        if asking:
            await asyncio.wait(asking)


async def _decision(approver: Approver | None, approval: Approval) -> Decision:
    if approver is None:
        raise RuntimeError(
            f"{approval.name} needs approval{f' ({approval.why})' * bool(approval.why)}, and there "
            "is nobody to ask: pass approve=function to run, or use a Runtime and ref.approve()"
        )
    said = await invoke(approver, approval)
    return said if isinstance(said, Decision) else Decision(said)
