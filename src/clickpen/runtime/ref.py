"""`Ref`: the handle through which a run is used from outside."""

from __future__ import annotations

import asyncio
from datetime import timedelta
from typing import Any, Generic, TypeVar, cast, overload

from clickpen.core.blueprint import blueprint
from clickpen.core.events import Cast, Failed, Info, Request, state_name
from clickpen.core.signals import Stop
from clickpen.runtime.feed import BACKLOG, Stream, unwrap
from clickpen.runtime.host import outlast
from clickpen.runtime.process import Process

R = TypeVar("R", covariant=True)
T = TypeVar("T")

_BUSY = 1_000  # a mailbox this full makes a sender yield, so that the machine can catch up


class Ref(Generic[R]):
    """A run, whose result is an `R`. `Runtime.spawn` makes one."""

    __slots__ = ("_process",)

    def __init__(self, process: Process) -> None:
        self._process = process

    @property
    def id(self) -> str:
        return self._process.snapshot.id

    @property
    def state(self) -> Any:
        """The state that the machine is in, or ended in."""
        return self._process.snapshot.state

    @property
    def partial(self) -> Any:
        """If the run failed or was stopped: what it had by then, as its `settle` gave it."""
        outcome = self._process.snapshot.outcome
        return outcome.partial if isinstance(outcome, Failed) else None

    @overload
    async def call(self, message: Request[T], *, timeout: float | timedelta | None = None) -> T: ...
    @overload
    async def call(self, message: object, *, timeout: float | timedelta | None = None) -> Any: ...
    async def call(self, message: object, *, timeout: float | timedelta | None = None) -> Any:
        """Send a message and wait for its reply.

        Raises `Unhandled` if no state takes it, `NotRunning` if the run ends first, and
        `TimeoutError` after `timeout`. A call that has timed out may still be handled.
        """
        self._admit(message)
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        try:
            async with asyncio.timeout(seconds):
                outcome = await self._process.call(message)
        except TimeoutError:
            raise TimeoutError(
                f"{self!r} did not answer {type(message).__name__} in {seconds:g} s"
            ) from None
        return unwrap(outcome)

    async def cast(self, message: object) -> None:
        """Send a message, and do not wait for it to be handled."""
        await self._post(Cast(message))

    async def info(self, message: object) -> None:
        """Like `cast`, but it arrives as an `Info`."""
        await self._post(Info(message))

    async def result(self) -> R:
        """Wait for the end. Gives the result, or raises what the run failed with."""
        return cast(R, unwrap(await self._process.feed.ended()))

    async def stop(self) -> None:
        """End the run after the messages already sent, and wait for its tasks to wind up."""
        self._process.post(Stop())
        await self._process.feed.ended(heeding=False)
        await outlast(self._process.tasks)

    def stream(self, backlog: int = BACKLOG) -> Stream:
        """Subscribe, for `async for`. Past `backlog` unread updates, the oldest become a `Gap`."""
        if backlog < 1:
            raise ValueError("a stream's backlog is at least 1")
        return self._process.feed.subscribe(backlog)

    async def _post(self, event: Cast | Info) -> None:
        self._admit(event.message)
        self._process.post(event)
        if len(self._process.mailbox) >= _BUSY:
            await asyncio.sleep(0)

    def _admit(self, message: object) -> None:
        blueprint(self._process.machine).check_message(message)
        if self._process.snapshot.outcome is not None:
            raise self._process.not_running()

    def __repr__(self) -> str:
        machine = type(self._process.machine).__name__
        return f"<{machine} {self.id!r} in {state_name(self.state)}>"
