"""Runs each sync call on its own daemon thread.

A thread cannot be cancelled, so in a pool a call that hangs would occupy a worker for ever and keep
the process from exiting.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class DaemonThreadExecutor(ThreadPoolExecutor):  # A loop's default executor must have this base.
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except StopIteration as error:  # asyncio's futures reject it, and would hang.
                    failure = RuntimeError("function raised StopIteration")
                    failure.__cause__ = error
                    future.set_exception(failure)
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=run, name="clickpen", daemon=True).start()
        return future


_EXECUTOR = DaemonThreadExecutor()


def start_on_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Start a call on a new thread, in a copy of the caller's context."""
    context = contextvars.copy_context()
    return asyncio.get_running_loop().run_in_executor(_EXECUTOR, context.run, call)
