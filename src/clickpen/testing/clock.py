"""An event loop whose clock jumps to the next timer whenever there is nothing else to do.

While a thread works for the loop, time passes at its real speed, so that a sync function can finish
within its timeout and can still exceed it. The clock does not wait for sockets.
"""

import asyncio
import selectors
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, TypeVarTuple

T = TypeVar("T")
Args = TypeVarTuple("Args")


class _VirtualSelector(selectors.DefaultSelector):
    now = 0.0

    def __init__(self) -> None:
        super().__init__()
        self.waits: set[asyncio.Future[Any]] = set()

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if ready := super().select(0):
            return ready
        if timeout is not None and (timeout == 0 or not self.waits):
            self.now += timeout
            return []
        started = time.monotonic()
        ready = super().select(timeout)
        if timeout is not None:
            self.now += min(time.monotonic() - started, timeout) if ready else timeout
        return ready


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """An event loop on virtual time, which starts at 0. Machines read that time as `self.now`."""

    def __init__(self) -> None:
        self._virtual = _VirtualSelector()
        super().__init__(self._virtual)
        # asyncio adds this to the time to find due timers. Its default of a nanosecond is lost in
        # rounding once months have passed.
        self._clock_resolution = 1e-6

    def time(self) -> float:
        return self._virtual.now

    wall_time = time

    def run_in_executor(
        self, executor: Any, func: Callable[[*Args], T], *args: *Args
    ) -> asyncio.Future[T]:
        future = super().run_in_executor(executor, func, *args)
        self.expect_from_thread(future)
        return future

    def expect_from_thread(self, future: asyncio.Future[Any]) -> None:
        """Let time pass at its real speed until a thread has resolved this future."""
        self._virtual.waits.add(future)
        future.add_done_callback(self._virtual.waits.discard)


@contextmanager
def real_speed() -> Iterator[None]:
    """Keep the running loop's clock from jumping, for example during a network request."""
    loop = asyncio.get_running_loop()
    waits = loop._virtual.waits if isinstance(loop, VirtualTimeLoop) else set()
    waits.add(wait := loop.create_future())
    try:
        yield
    finally:
        waits.discard(wait)


def run_virtual(main: Coroutine[Any, Any, T]) -> T:
    """Like `asyncio.run`, but sleeps and timeouts take no real time."""
    return run_on(VirtualTimeLoop, main)


def run_on(new_loop: Callable[[], VirtualTimeLoop], main: Coroutine[Any, Any, T]) -> T:
    __tracebackhide__ = True
    if asyncio._get_running_loop():
        main.close()
        raise RuntimeError("this needs an event loop of its own: call it from a plain `def` test")
    with asyncio.Runner(loop_factory=new_loop) as runner:
        try:
            return runner.run(main)
        finally:
            # Closing waits for the default pool's threads, under a timeout that must not jump.
            loop = runner.get_loop()
            assert isinstance(loop, VirtualTimeLoop)
            loop._virtual.waits.add(loop.create_future())
