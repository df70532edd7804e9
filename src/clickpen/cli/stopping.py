"""Ctrl-C and SIGTERM, which end a command's runtime in good order.

The first signal cancels the work, so a runtime with a store hands its runs over. The second cuts
short its wait for unsafe tasks. The third raises, in case the event loop is blocked.
"""

import asyncio
import math
import signal
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from clickpen.cli.report import Interrupted, WrongUsage, say
from clickpen.threads import DaemonThreadExecutor

T = TypeVar("T")

_SLOW = 0.5  # seconds, after which a stop that has not ended is explained


def checked_grace(seconds: float) -> float:
    if not 0 <= seconds < math.inf:
        raise WrongUsage("--grace is a number of seconds, from 0")
    return seconds


def until_signal(work: Callable[[], Coroutine[Any, Any, T]], advice: str = "") -> T:
    """Run this on a new event loop. Raises `Interrupted`, with the advice, if a signal ends it."""
    received: list[int] = []

    async def main() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        # So that a tool which hangs in asyncio.to_thread cannot keep the command from exiting.
        loop.set_default_executor(DaemonThreadExecutor())

        def stop() -> None:
            if task.cancel() and task.cancelling() == 1:
                loop.call_later(_SLOW, say, "waiting for work to finish. Ctrl-C cuts it off")

        def signalled(number: int, frame: object) -> None:
            received.append(number)
            if len(received) > 2:
                raise KeyboardInterrupt
            loop.call_soon_threadsafe(stop)

        before = {n: signal.signal(n, signalled) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            return await work()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    try:
        return asyncio.run(main())
    except (asyncio.CancelledError, KeyboardInterrupt):
        raise Interrupted(received[0] if received else signal.SIGINT, advice) from None
