"""Calling a user's function, sync or async, without blocking the event loop."""

import inspect
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from functools import partial
from typing import Any

# The explorer sets this, to run a pure function at once and to answer in place of any other.
STAND_IN: ContextVar[Callable[..., Any] | None] = ContextVar("clickpen stand-in", default=None)


def invoke(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
    """Call an async function, or a sync one on a thread in a copy of the caller's context."""
    if stand_in := STAND_IN.get():
        return stand_in(function, *args, **kwargs)  # type: ignore[no-any-return]
    # Reading the flag is faster than `inspect`, which is the fallback for other callables.
    code = getattr(function.func if type(function) is partial else function, "__code__", None)
    if (code and code.co_flags & inspect.CO_COROUTINE) or inspect.iscoroutinefunction(function):
        return function(*args, **kwargs)  # type: ignore[no-any-return]
    return _on_thread(function, *args, **kwargs)


async def _on_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from clickpen.executor import start_on_thread  # Importing an agent does not load asyncio.

    result = await start_on_thread(partial(function, *args, **kwargs))
    return await result if inspect.isawaitable(result) else result
