"""Opening the store that the user named, and saying in one line what it refuses."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from clickpen.cli.options import VARIABLE, Place
from clickpen.cli.report import WrongUsage
from clickpen.core.errors import Failure
from clickpen.runtime.runtime import Runtime
from clickpen.store import Store, Unreadable

T = TypeVar("T")


def runtime_at(where: Place, **options: Any) -> Runtime:
    if isinstance(where, str):
        return Runtime(store=where, **options)
    from clickpen.temporal import TemporalRuntime

    return TemporalRuntime(where.address, store=where.store, **options)


def visit(where: Place, work: Callable[[Store], Awaitable[T]], *, create: bool = False) -> T:
    """Do some work with a store, which runs nothing."""

    async def opened() -> T:
        if not isinstance(where, str):
            async with runtime_at(where) as runtime:
                return await work(runtime.store)
        async with Store(where, create=create) as store:
            return await work(store)

    with refusals():
        return asyncio.run(opened())


@contextlib.contextmanager
def refusals() -> Iterator[None]:
    """What a store raises for an unknown id or a bad argument, as the command's own errors."""
    try:
        yield
    except Unreadable:
        raise
    except (LookupError, Failure) as error:
        raise Failure(str(error)) from None
    except (TypeError, ValueError) as error:
        raise WrongUsage(str(error)) from None


def command(verb: str, id: str, where: str) -> str:
    """A command about a run, to be pasted. A URL is left out, since it may have a password."""
    store = "" if where == os.environ.get(VARIABLE) else f" --store {shlex.quote(where)}"
    store = " --store URL" if store and "://" in where else store
    return f"`clickpen {verb} {shlex.quote(id)}{store}`"
