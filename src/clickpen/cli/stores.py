"""Opening the store that the user named, and saying in one line what it refuses."""

import asyncio
import contextlib
import os
import shlex
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

from clickpen.cli.options import VARIABLE
from clickpen.cli.report import WrongUsage
from clickpen.core.errors import Failure
from clickpen.store import Store, Unreadable

T = TypeVar("T")


def visit(where: str, work: Callable[[Store], Awaitable[T]], *, create: bool = False) -> T:
    """Do some work with a store, which runs nothing."""

    async def opened() -> T:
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
