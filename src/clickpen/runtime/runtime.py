"""`Runtime`, which owns runs."""

from __future__ import annotations

import asyncio
import os
from typing import Any, Self, TypeVar, overload

from clickpen.core.actions import checked_name
from clickpen.core.engine import unborn
from clickpen.core.errors import NameTaken
from clickpen.core.events import Failed
from clickpen.core.family import Family
from clickpen.core.machine import AnyMachine, Machine
from clickpen.core.signals import Begin
from clickpen.runtime.host import Host
from clickpen.runtime.memory import Memory
from clickpen.runtime.ref import Ref

In = TypeVar("In")
R = TypeVar("R")


class Runtime:
    """Use as `async with Runtime() as runtime`. Leaving stops every run and waits for its tasks."""

    def __init__(self) -> None:
        self._open: Memory | None = None

    async def __aenter__(self) -> Self:
        if self._open:
            raise RuntimeError("this Runtime is open already")
        self._open = Memory(Host())
        return self

    async def __aexit__(self, *exception: object) -> None:
        runs, self._open = self._runs, None
        try:
            await runs.close()
        finally:
            await runs.host.close()

    @property
    def _runs(self) -> Memory:
        if self._open is None:
            raise RuntimeError("this Runtime is not open: write `async with Runtime() as runtime`")
        if asyncio.get_running_loop() is not self._open.host.loop:
            raise RuntimeError("a Runtime is used on its own event loop: give other threads a Ref")
        return self._open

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
            name: What others reach it by, until it ends. Raises `NameTaken` if a run has it.
            context: What every flow, task and tool of the run can read, and no model can.
        """
        runs = self._runs
        id, host = os.urandom(16).hex() if id is None else id, runs.host
        family = Family(machine, unborn(machine, id, context, name))
        try:
            first = family.turn((id, Begin(input)), host.now(), host.observe)
            while family.starting:
                first += family.turn(None, host.now(), host.observe)
        finally:
            host.observe()
        if isinstance(family.root.outcome, Failed) and not family.root.frames[0].modules:
            raise family.root.outcome.error
        return Ref(await runs.start(family, first))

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
        if (found := await self.whereis(name)) is None:
            started = await self.spawn(machine, input, name=name, context=context)
            return await self.whereis(name) or started  # so that it follows the name too
        if type(other := found._to.machine) is not type(machine):
            raise NameTaken(f"the name {name!r} is taken by a {type(other).__name__}")
        return found
