"""`Runtime`, which owns runs, and `run`, which opens a runtime for a single run."""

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
from clickpen.core.questions import Question, UserAnswer, user_answer
from clickpen.core.run_tree import RunEffect, RunTree
from clickpen.core.table import Table
from clickpen.runtime.clients import NO_CLIENTS, Clients, Provide, check_provide, open_clients
from clickpen.runtime.measures import OPEN_BACKENDS
from clickpen.runtime.memory import MemoryBackend
from clickpen.runtime.process import GC_TIMER, Host
from clickpen.runtime.ref import Address, Ref
from clickpen.threads import invoke

if TYPE_CHECKING:
    from clickpen.runtime.catalog import MachineCatalog
    from clickpen.runtime.schedules import Schedule, Scheduler
    from clickpen.store import Store


In = TypeVar("In")
R = TypeVar("R")
Approver: TypeAlias = Callable[[Approval], Decision | bool | Awaitable[Decision | bool]]
Answerer: TypeAlias = Callable[[Question], object]


class DurableBackend(Protocol):
    """Keeps a runtime's runs in a store or on Temporal. `MemoryBackend` is the other kind."""

    host: Host
    catalog: MachineCatalog

    @property
    def store(self) -> Store: ...
    async def start(
        self, tree: RunTree, run_effects: list[RunEffect], input: object, now: float, /
    ) -> Address: ...
    async def get(self, id: str, machine: AnyMachine | None) -> Address: ...
    async def find(self, name: str, machine: AnyMachine | None = None) -> Address | None: ...
    async def retry(self, id: str, machine: AnyMachine | None, skip: bool) -> Address: ...
    async def close(self) -> None: ...


class Runtime:
    """Use as `async with Runtime() as runtime`.

    Leaving stops every run and waits for its tasks. With a store it hands the runs over instead.

    Args:
        store: A SQLite file, or a `postgresql://` URL. It makes every run durable.
        machines: The machines whose stored runs this runtime continues, whoever started them. The
            store knows each by its class name, or by its key if this is a dict.
        lease: How long this process may be silent before others take its runs.
        grace: How long leaving waits for tasks that are not safe to repeat.
        provide: The clients for `Live[...]` parameters, by class. A function that returns or yields
            them is called on entry, before any run continues, and resumed after the last task.
        schedules: The flows to start at set times. With a store, each must be among `machines`.
        max_runs: The most stored runs that this process works on at once. The others wait in the
            store, for room here or for another worker. With 0, it only starts and follows runs.
    """

    def __init__(
        self,
        *,
        store: str | os.PathLike[str] | None = None,
        machines: Iterable[AnyMachine] | Mapping[str, AnyMachine] = (),
        lease: Duration = 3,
        grace: Duration = 20,
        provide: Provide | None = None,
        schedules: Iterable[Schedule] = (),
        max_runs: int | None = None,
    ) -> None:
        if max_runs is not None and (type(max_runs) is not int or max_runs < 0):
            raise ValueError(f"max_runs is a whole number from 0, not {max_runs!r}")
        if store is None and max_runs is not None:
            raise ValueError("max_runs leaves runs waiting in a store: give store='runs.db' too")
        self._max_runs = max_runs
        check_provide(provide)
        if store is None and machines:
            raise ValueError("machines are for the runs in a store: give store='runs.db' too")
        if not 0.1 <= seconds(lease) <= 3600:
            raise ValueError("a lease is from 0.1 seconds to an hour")
        self._store_location, self._lease_and_grace = store, (seconds(lease), seconds(grace))
        self._machines = list(machines) if isinstance(machines, Iterator) else machines
        self._opened: MemoryBackend | DurableBackend | None = None
        self._provide, self._runs_tasks = provide, True
        self._clients_scope: contextlib.AbstractAsyncContextManager[Clients] | None = None
        self._scheduler: Scheduler | None = None
        self._served = self._machines  # with the library's own, which no HTTP client may start
        if schedules:
            from clickpen.runtime import schedules as scheduling  # This loads the store's code.

            self._scheduler = scheduling.Scheduler(schedules)
            if store is not None:
                self._served = self._scheduler.with_record(self._machines)

    async def __aenter__(self) -> Self:
        if self._opened:
            raise RuntimeError("this Runtime is open already")
        scope = None if self._provide is None else open_clients(self._provide)
        clients = await scope.__aenter__() if scope else NO_CLIENTS
        try:
            if self._scheduler:
                self._scheduler.check_clients(clients)
            self._opened, self._clients_scope = await self._open_backend(clients), scope
        except BaseException:
            if scope:
                await scope.__aexit__(None, None, None)
            raise
        GC_TIMER.acquire()
        if not isinstance(self._opened, MemoryBackend):
            OPEN_BACKENDS.add(self._opened)
        if self._scheduler:
            store = None if isinstance(self._opened, MemoryBackend) else self._opened.store
            self._scheduler.start(self, self._opened.host, store)
        return self

    async def _open_backend(self, clients: Clients) -> MemoryBackend | DurableBackend:
        (host := Host()).clients = clients
        if (location := self._store_location) is None:
            return MemoryBackend(host)
        from clickpen.runtime.durable import StoreBackend  # only a durable runtime loads this

        return await StoreBackend.open(
            host, location, self._served, *self._lease_and_grace, self._max_runs
        )

    async def __aexit__(self, *exception: object) -> None:
        backend, scope, self._opened = self._backend, self._clients_scope, None
        OPEN_BACKENDS.discard(backend)
        try:
            try:
                if self._scheduler:
                    await self._scheduler.stop()
            finally:
                await backend.close()
        finally:
            GC_TIMER.release()
            try:
                await backend.host.close()
            finally:
                if scope:
                    await scope.__aexit__(None, None, None)

    @property
    def _backend(self) -> MemoryBackend | DurableBackend:
        if self._opened is None:
            raise RuntimeError("this Runtime is not open: write `async with Runtime() as runtime`")
        if asyncio.get_running_loop() is not self._opened.host.loop:
            raise RuntimeError("a Runtime is used on its own event loop: give other threads a Ref")
        return self._opened

    @property
    def _durable(self) -> DurableBackend:
        if isinstance(backend := self._backend, MemoryBackend):
            raise RuntimeError("this Runtime has no store: write Runtime(store='runs.db')")
        return backend

    @property
    def store(self) -> Store:
        """The open store, which lists, reads, forks, deletes and prunes runs."""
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
        """Start a run. Raises the error of `init`, if that fails.

        A stream that is opened before the next `await` sees the run from its first transition.

        Args:
            id: Random by default. Idempotency keys derive from the id, so do not reuse an id. If
                the store has it, that run is returned, and its input and context must match.
            name: A name that reaches the run until it ends. Raises `NameTaken` if it is in use.
            context: A value that every flow, task and tool of the run can read, but no model.
        """
        backend = self._backend
        id, host = os.urandom(16).hex() if id is None else id, backend.host
        durable = not isinstance(backend, MemoryBackend)
        if self._runs_tasks:
            host.clients.check_start(machine, context)
        tree = RunTree(machine, initial_snapshot(machine, id, context, name, durable))
        try:
            run_effects = tree.begin(input, now := host.now(), host.observe)
        finally:
            host.observe()
        if isinstance(tree.root.outcome, Failed) and not tree.root.frames[0].modules:
            raise tree.root.outcome.error
        return Ref(await backend.start(tree, run_effects, input, now))

    @overload
    async def get(self, id: str) -> Ref[Any]: ...
    @overload
    async def get(self, id: str, machine: Machine[Any, Any, R, Any]) -> Ref[R]: ...
    async def get(self, id: str, machine: AnyMachine | None = None) -> Ref[Any]:
        """Return the run with this id, or raise `LookupError`.

        A stored run is continued here, or followed while another process owns it.

        Args:
            machine: The run's machine, if it is not among this runtime's `machines`.
        """
        return Ref(await self._backend.get(checked_id(id), machine))

    async def retry(
        self, id: str, machine: AnyMachine | None = None, *, skip: bool = False
    ) -> Ref[Any]:
        """Resume a failed stored run, or its parked children, from the step before the failure.

        Args:
            skip: Drop the message that caused the failure. Otherwise it is delivered again.
        """
        return Ref(await self._durable.retry(checked_id(id), machine, skip))

    async def whereis(self, name: str) -> Ref[Any] | None:
        """Return the run with this name, or None. The `Ref` follows the name to later runs."""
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
        """Return the run with this name, or start it. Concurrent calls start only one run."""
        while (found := await self._backend.find(checked_name(name), machine)) is None:
            try:
                started = await self.spawn(machine, input, name=name, context=context)
            except NameTaken:
                if await self._backend.find(name, machine) is None:  # a child's name is taken
                    raise
            else:
                return await self.whereis(name) or started  # this `Ref` follows the name
        if type(found.machine) is not type(machine):
            raise NameTaken(f"the name {name!r} is taken by a {type(found.machine).__name__}")
        return Ref(found)


class RunOptions(TypedDict, total=False):
    context: Any
    approve: Approver | None
    answer: Answerer | None
    store: str | os.PathLike[str] | None
    id: str | None
    provide: Provide | None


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
    provide: Provide | None = None,
    answer: Answerer | None = None,
    full: bool = False,
) -> Any:
    """Run a machine to its end. Cancelling this stops the machine and all its work.

    An agent's result is its output alone; with `full=True`, its output, chain and usage.

    Args:
        approve: Decides each approval. Without it, an approval is an error, unless there is a
            store, where another process can decide.
        answer: Answers each question, in the same way. An answer that does not fit is an error.
        store: Makes the run durable. Cancelling then leaves the run in the store, to be continued.
        id: With a store, repeating the call continues that run, or returns its result.
        provide: The clients for `Live[...]` parameters, as for a `Runtime`.
    """
    if type(machine) is Table:
        raise TypeError("a Table never ends: use table.start(), or spawn it and send it events")
    async with Runtime(store=store, provide=provide) as runtime:
        ref: Ref[Any] = await runtime.spawn(machine, input, id=id, context=context)
        if store is not None and approve is None and answer is None:  # another process may decide
            result = await ref.result()
        else:
            result = await result_with_approver(ref, approve, answer, durable=store is not None)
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
    provide: Provide | None = None,
    answer: Answerer | None = None,
    full: bool = False,
) -> Any:
    """Like `run`, but for code that has no event loop."""
    if asyncio._get_running_loop():
        raise RuntimeError("run_sync would block the running event loop: use `await run(...)`")
    options = RunOptions(context=context, approve=approve, store=store, id=id, provide=provide)
    options["answer"] = answer
    return asyncio.run(run(machine, input, full=full, **options))  # type: ignore[call-overload]


async def result_with_approver(
    ref: Ref[Any],
    approver: Approver | None,
    answerer: Answerer | None = None,
    durable: bool = False,
) -> Any:
    """Wait for a run's result, and put its approvals and questions to functions, one at a time.

    If the run is `durable`, what has no function is left to another process.
    """
    lock, pending = asyncio.Lock(), dict[asyncio.Task[None], Approval | Question]()
    abort = asyncio.timeout(None)  # ends only the wait: the runtime stops the run
    errors: list[Exception] = []

    async def ask(approval: Approval | Question) -> None:
        try:
            earlier, waiting = list(pending.items()), await ref._address.waiting()
            for task, other in earlier:  # an expired approval must not block the next
                if other not in waiting:
                    task.cancel()
            async with lock:
                if not errors and approval in await ref._address.waiting():
                    decision = await (
                        _ask_answerer(answerer, approval)
                        if isinstance(approval, Question)
                        else _ask_approver(approver, approval)
                    )
                    with contextlib.suppress(LookupError, NotRunning):  # the approval has expired
                        await ref._address.decide(approval.id, decision)
        except Exception as error:
            errors.append(error)
            with contextlib.suppress(RuntimeError):  # the wait is ending already
                abort.reschedule(0)

    def on_approval(approval: Approval | Question) -> None:
        # A repeat is not dropped: the first notice may have come before its step was committed.
        function = answerer if isinstance(approval, Question) else approver
        if function or not durable:
            pending[task := asyncio.create_task(ask(approval))] = approval
            task.add_done_callback(pending.pop)

    ref._address.host.on_approval = on_approval
    try:
        async with abort:
            for approval in await ref._address.waiting():  # a stored run may have asked long ago
                on_approval(approval)
            return await ref.result()
    except Exception:
        if errors:
            raise errors[0] from errors[0].__cause__
        raise
    finally:
        ref._address.host.on_approval = None
        for task in pending:
            task.cancel()
        if pending:
            await asyncio.wait(pending)


async def _ask_answerer(answerer: Answerer | None, question: Question) -> UserAnswer:
    if answerer is None:
        raise RuntimeError(
            f"{question.name} asks {question.text!r:.200}, and there is nobody to answer: "
            "pass answer=function to run, or use a Runtime and ref.answer()"
        )
    if not callable(answerer):
        raise TypeError(f"answer= is a function of the Question, not {answerer!r:.60}")
    return user_answer(question, await invoke(answerer, question), "")


async def _ask_approver(approver: Approver | None, approval: Approval) -> Decision:
    if approver is None:
        why = f" ({approval.why})" if approval.why else ""
        raise RuntimeError(
            f"{approval.name} needs approval{why}, and there is nobody to ask: "
            "pass approve=function to run, or use a Runtime and ref.approve()"
        )
    if not callable(approver):
        raise TypeError(f"approve= is a function of the Approval, not {approver!r:.60}")
    answer = await invoke(approver, approval)
    return answer if isinstance(answer, Decision) else Decision(answer)
