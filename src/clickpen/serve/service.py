"""The runtime behind an app: the one place where it is opened, and how long it stays so.

A mounted app is told of no lifespan, so the first request opens it if nothing else has. Either way
a task of its own holds it, since a request's task ends too soon.
"""

import asyncio
import contextlib
import contextvars
import os
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass

from clickpen.core.machine import AnyMachine
from clickpen.runtime.runtime import Runtime
from clickpen.serve.following import Followers
from clickpen.serve.problems import closing
from clickpen.serve.shapes import Served
from clickpen.store import Store


@dataclass(frozen=True)
class Opened:
    """`runtime` is None if there is no machine, so that looking at a store runs nothing."""

    store: Store
    runtime: Runtime | None
    followers: Followers


class Service:
    """`runs_in` may be the place of a store, which need not exist until it is opened."""

    def __init__(
        self, machines: Mapping[str, AnyMachine], runs_in: Runtime | str | os.PathLike[str]
    ) -> None:
        self.served = {name: Served(name, machine) for name, machine in machines.items()}
        self.stopping = False
        self._machines, self._runs_in = machines, runs_in
        self._keeper: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[Opened] | None = None

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[tuple[Store, Runtime | None]]:
        if isinstance(self._runs_in, Runtime):
            async with self._runs_in as runtime:
                yield runtime.store, runtime if self._machines else None
        else:
            async with Store(self._runs_in) as store:
                yield store, None

    async def opened(self, context: contextvars.Context | None = None) -> Opened:
        """Its runs inherit this context. By default it is empty, and not that of some request."""
        if self.stopping:
            raise closing()
        if self._ready is None or self._keeper is None or self._keeper.done():
            self._ready = asyncio.get_running_loop().create_future()
            context = contextvars.Context() if context is None else context
            self._keeper = asyncio.create_task(self._keep(self._ready), context=context)
        return await asyncio.shield(self._ready)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Opened]:
        """Carry on stored runs from now, and on leaving end the streams and hand the runs over."""
        self.stopping = False
        try:
            yield await self.opened(contextvars.copy_context())
        finally:
            self.stopping = True
            if keeper := self._keeper:
                keeper.cancel()
                try:
                    await asyncio.wait([keeper])
                except asyncio.CancelledError:  # which cuts short the wait for tasks
                    keeper.cancel()
                    await asyncio.wait([keeper])
                    raise
                if not keeper.cancelled():
                    keeper.result()

    async def _keep(self, ready: asyncio.Future[Opened]) -> None:
        try:
            async with self._open() as (store, runtime):
                followers = Followers(store, runtime, self._machines)
                ready.set_result(Opened(store, runtime, followers))
                try:
                    await asyncio.Event().wait()
                finally:
                    followers.close()
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)
        finally:
            ready.cancel()
