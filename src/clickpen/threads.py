"""Calling a user's function, sync or async, without blocking the event loop.

Each sync call gets its own daemon thread. A thread cannot be cancelled, so in a pool a call that
hangs would occupy a worker for ever and keep the process from exiting.
"""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, ParamSpec, TypeVar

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


def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
    """Call an async function, or a sync one on a thread in a copy of the caller's context."""
    # Reading the flag is faster than `inspect`, which is the fallback for other callables.
    code = getattr(function.func if type(function) is partial else function, "__code__", None)
    if (code and code.co_flags & inspect.CO_COROUTINE) or inspect.iscoroutinefunction(function):
        return function(*args, **kwargs)  # type: ignore[no-any-return]
    return _on_thread(function, *args, **kwargs)


async def _on_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = partial(contextvars.copy_context().run, function, *args, **kwargs)
    result = await asyncio.get_running_loop().run_in_executor(_EXECUTOR, call)
    return await result if inspect.isawaitable(result) else result
