"""`Runtime`, which owns runs."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, overload

from clickpen.core.actions import Duration, checked_name, seconds
from clickpen.core.engine import checked_id, unborn
from clickpen.core.errors import NameTaken
from clickpen.core.events import Failed
from clickpen.core.family import Deed, Family
from clickpen.core.machine import AnyMachine, Machine
from clickpen.runtime.host import Host
from clickpen.runtime.memory import Memory
from clickpen.runtime.ref import Address, Ref

if TYPE_CHECKING:
    from clickpen.runtime.roster import Roster
    from clickpen.store import Store

In = TypeVar("In")
R = TypeVar("R")


class Runs(Protocol):
    """Where a runtime keeps its runs."""

    host: Host

    async def start(
        self, family: Family, first: list[Deed], input: object, now: float
    ) -> Address: ...
    async def get(self, id: str, machine: AnyMachine | None) -> Address: ...
    async def find(self, name: str, machine: AnyMachine | None = None) -> Address | None: ...
    async def close(self) -> None: ...


class Lasting(Runs, Protocol):
    roster: Roster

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
        self._open: Memory | Lasting | None = None

    async def __aenter__(self) -> Self:
        if self._open:
            raise RuntimeError("this Runtime is open already")
        self._open = await self._begin()
        return self

    async def _begin(self) -> Memory | Lasting:
        if self._where is None:
            return Memory(Host())
        from clickpen.runtime.durable import Durable  # so that others need not load it

        return await Durable.open(self._where, self._machines, *self._times)

    async def __aexit__(self, *exception: object) -> None:
        runs, self._open = self._runs, None
        try:
            await runs.close()
        finally:
            await runs.host.close()

    @property
    def _runs(self) -> Memory | Lasting:
        if self._open is None:
            raise RuntimeError("this Runtime is not open: write `async with Runtime() as runtime`")
        if asyncio.get_running_loop() is not self._open.host.loop:
            raise RuntimeError("a Runtime is used on its own event loop: give other threads a Ref")
        return self._open

    @property
    def _durable(self) -> Lasting:
        if isinstance(runs := self._runs, Memory):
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
        runs = self._runs
        id, host = os.urandom(16).hex() if id is None else id, runs.host
        family = Family(machine, unborn(machine, id, context, name, not isinstance(runs, Memory)))
        try:
            first = family.begin(input, now := host.now(), host.observe)
        finally:
            host.observe()
        if isinstance(family.root.outcome, Failed) and not family.root.frames[0].modules:
            raise family.root.outcome.error
        return Ref(await runs.start(family, first, input, now))

    @overload
    async def get(self, id: str) -> Ref[Any]: ...
    @overload
    async def get(self, id: str, machine: Machine[Any, Any, R, Any]) -> Ref[R]: ...
    async def get(self, id: str, machine: AnyMachine | None = None) -> Ref[Any]:
        """The run with this id, or `LookupError`. A stored one is carried on, or else followed.

        Args:
            machine: The run's own, if it is not among this runtime's `machines`.
        """
        return Ref(await self._runs.get(checked_id(id), machine))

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
        address = await self._runs.find(checked_name(name))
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
        while (found := await self._runs.find(checked_name(name), machine)) is None:
            try:
                started = await self.spawn(machine, input, name=name, context=context)
            except NameTaken:
                if await self._runs.find(name, machine) is None:  # it is a child's that is taken
                    raise
            else:
                return await self.whereis(name) or started  # so that it follows the name too
        if type(found.machine) is not type(machine):
            raise NameTaken(f"the name {name!r} is taken by a {type(found.machine).__name__}")
        return Ref(found)
