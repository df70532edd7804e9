"""Calling a user's function, sync or async, without blocking the event loop.

A plain function gets a daemon thread of its own. A thread cannot be cancelled, so in a pool one
that hangs would take a place for ever and keep the process from exiting.
"""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class DaemonThreads(ThreadPoolExecutor):  # a loop takes no other kind as its default
    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(fn(*args, **kwargs))
                except StopIteration as error:  # asyncio's futures refuse this one, and would hang
                    failure = RuntimeError("function raised StopIteration")
                    failure.__cause__ = error
                    future.set_exception(failure)
                except BaseException as error:
                    future.set_exception(error)

        threading.Thread(target=work, name="clickpen", daemon=True).start()
        return future


_THREADS = DaemonThreads()


async def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Await an async function, or run a plain one on a thread that sees our context variables."""
    code = getattr(getattr(function, "func", function), "__code__", None)  # quicker than inspect
    if (code and code.co_flags & inspect.CO_COROUTINE) or inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    work = partial(contextvars.copy_context().run, function, *args, **kwargs)
    result = await asyncio.get_running_loop().run_in_executor(_THREADS, work)
    return await result if inspect.isawaitable(result) else result
