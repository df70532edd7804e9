"""Stays with a run: shows its updates, and puts its approvals to the person at the terminal."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Self, TypeVar

from clickpen.cli.keyboard import Keyboard
from clickpen.cli.report import say
from clickpen.cli.rest import Lookout, Standing
from clickpen.core.approvals import Approval
from clickpen.core.errors import NotRunning
from clickpen.core.updates import Update
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Runtime
from clickpen.runtime.stream import Stream

T = TypeVar("T")

POLL = 0.2  # seconds between looks at the run, once the first quick ones have found it busy


class Attendant:
    """Enter it before the next `await` after a spawn, to see the run from its start.

    Args:
        show: Gets each update, and None before a prompt.
        keyboard: None if there is nobody to ask.
    """

    def __init__(
        self,
        runtime: Runtime,
        ref: Ref[Any],
        show: Callable[[Update | None], None],
        keyboard: Keyboard | None,
        stored: bool,
    ) -> None:
        self.ref = ref
        self._runtime, self._show, self._keyboard, self._stored = runtime, show, keyboard, stored
        self._floor = asyncio.Lock()  # held during a prompt, so that nothing is written over it
        self._left: set[str] = set()  # the approvals that were put off

    async def __aenter__(self) -> Self:
        self._relay = asyncio.create_task(self._pass_on(self.ref.stream()))
        return self

    async def __aexit__(self, *exception: object) -> None:
        await _dismiss(self._relay)
        self._show(None)

    @property
    def has_ended(self) -> bool:
        return self._relay.done()

    async def until(self, *sought: str) -> Standing | None:
        """Wait until the run rests in one of these statuses. None if it ends, unless it fails."""
        lookout, pause = Lookout(self._runtime, self.ref, sought), POLL / 64
        while not (await asyncio.wait([self._relay], timeout=pause))[0]:
            standing, pause = await lookout.look(), min(pause * 2, POLL)
            await asyncio.sleep(0)  # for the relay to show what led there
            new = [each for each in standing.approvals if each.id not in self._left]
            if new and self._keyboard:
                await self._put(new[0], self._keyboard)
            elif standing.status in sought:
                return standing
        self._relay.result()
        return None

    async def unless_ended(self, work: Coroutine[Any, Any, T]) -> T | None:
        """The work's result, or None if the run ends first."""
        return await _unless(asyncio.shield(self._relay), work)

    async def _pass_on(self, stream: Stream) -> None:
        async for update in stream:
            async with self._floor:
                self._show(update)

    async def _put(self, approval: Approval, keyboard: Keyboard) -> None:
        async def settled() -> None:
            while approval in await self.ref.approvals():
                await asyncio.sleep(POLL)

        async with self._floor:
            self._show(None)
            decision = await _unless(settled(), keyboard.decision(approval, self._stored))
            self._left.add(approval.id)
            with contextlib.suppress(LookupError, NotRunning):
                if decision:
                    return await self.ref._address.decide(approval.id, decision)
                if approval in await self.ref.approvals():
                    return None
            say("that call no longer waits: it was decided elsewhere, or its time is up")


async def _unless(end: Awaitable[object], work: Coroutine[Any, Any, T]) -> T | None:
    ending, working = asyncio.ensure_future(end), asyncio.create_task(work)
    try:
        await asyncio.wait([ending, working], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        ending.result()
        return None
    finally:
        await _dismiss(ending, working)


async def _dismiss(*futures: asyncio.Future[Any]) -> None:
    for each in futures:
        each.cancel()
    await asyncio.gather(*futures, return_exceptions=True)
