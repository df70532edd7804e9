"""The clients that a process provides for `Live[...]` parameters, and the check for missing ones.

Only a task gets a client, so none reaches a step or a store. No message here shows a client's
value, because its `repr` may hold a password.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NewType, TypeAlias, TypeVar, get_origin, get_type_hints, overload
from weakref import WeakKeyDictionary

from clickpen.core.blueprint import Blueprint, MachineInfo, blueprint
from clickpen.core.machine import CURRENT_SCOPE, AnyMachine, TaskScope
from clickpen.core.snapshot import root_of
from clickpen.core.typecheck import checker, format_type
from clickpen.runtime.logs import log
from clickpen.runtime.process import wait_cancelled
from clickpen.threads import invoke

T = TypeVar("T")

Provide: TypeAlias = Mapping[Any, Any] | Callable[[], Any]
"""Clients by their class, or a function that returns or yields them when the runtime opens."""

_IN_CODE = "pass provide={{{}: ...}} to the run, the runtime or the app"
_FORMS = "a dict of clients by their class, as in {Pool: pool}"

_needs_cache: WeakKeyDictionary[Blueprint, dict[Any, str]] = WeakKeyDictionary()


class FromContext:
    """A client that is made from the run's context: `provide={Connection: FromContext(connect)}`.

    The function takes the context, and is sync or async. It is called when a task asks for the
    client, and the tasks of one run that overlap share its value. A function that yields its value
    is resumed when the last of them has ended. A value that is returned is never closed.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        if not _takes(function, None):
            raise TypeError("FromContext takes a function whose one parameter is the run's context")
        self._function, self._context_type = function, Any
        with contextlib.suppress(Exception):  # The annotation is optional, and may be unreadable.
            first = next(iter(inspect.signature(function).parameters))
            self._context_type = get_type_hints(function).get(first, Any)


@overload
def get_client(cls: type[T], /) -> Awaitable[T]: ...
@overload
def get_client(cls: Any, /) -> Awaitable[Any]: ...
def get_client(cls: Any, /) -> Awaitable[Any]:
    """Return a provided client in a machine's own task: `pool = await get_client(Pool)`.

    List the class in the machine's method `live_types()`, so that a missing client is an error at
    the start.
    """
    if not isinstance(scope := CURRENT_SCOPE.get(), TaskScope):
        raise RuntimeError("get_client works only while a task runs")
    clients: Clients = scope.clients or NO_CLIENTS
    return clients.get(cls, scope.context)


@dataclass(eq=False)
class _SharedClient:
    """One value of a `FromContext`, with the tasks that use it and the task that keeps it open."""

    context: object
    ready: asyncio.Future[tuple[Any, Exception | None]]
    users: set[asyncio.Task[Any]] = field(default_factory=set)
    unused: asyncio.Event = field(default_factory=asyncio.Event)
    keeper: asyncio.Task[None] = field(init=False)


class Clients:
    """What one open runtime provides."""

    def __init__(self, provided: Mapping[Any, Any]) -> None:
        self.provided = provided
        self._shared: dict[tuple[str, Any], _SharedClient] = {}  # by root run and class
        self._keepers: set[asyncio.Task[None]] = set()

    def check(self, machines: Iterable[AnyMachine], advice: str = _IN_CODE) -> None:
        """Raise `TypeError` if any of these machines needs a client that is not provided."""
        for machine in machines:
            for cls, who in needed_clients(machine).items():
                if cls not in self.provided:
                    raise self._missing(cls, who, advice)

    def check_start(self, machine: AnyMachine, context: object) -> None:
        """Raise `TypeError` unless a new run with this context can get all its clients."""
        for cls, who in needed_clients(machine).items():
            if cls not in self.provided:
                raise self._missing(cls, who, _IN_CODE)
            source = self.provided[cls]
            if type(source) is FromContext and not checker(source._context_type)(context):
                raise TypeError(
                    f"the client {_name(cls)} is made from a context of type "
                    f"{format_type(source._context_type)}, but got {format_type(type(context))}: "
                    "start the run with context=..."
                )

    def _missing(self, cls: Any, who: str, advice: str) -> TypeError:
        name, others = _name(cls), [_name(other) for other in self.provided]
        text = f"{who} needs Live[{name}], which is not provided: {advice.format(name)}"
        if name in others:
            text += f". The {name} that is provided is another class of that name"
        elif others:
            text += f". A key must be that very class, and the keys are: {', '.join(others)}"
        return TypeError(text)

    def get(self, cls: Any, context: object) -> Awaitable[Any]:
        """Return a client, which stays open until the calling task ends.

        This is no coroutine function, so that `gather` does not make its own task the caller.
        """
        return self._get(cls, context, asyncio.current_task())

    async def _get(self, cls: Any, context: object, user: asyncio.Task[Any] | None) -> Any:
        if cls not in self.provided:
            raise self._missing(cls, "a task", _IN_CODE)
        if type(source := self.provided[cls]) is not FromContext:
            return source
        scope = CURRENT_SCOPE.get()
        assert scope and user
        shared = self._shared.get(key := (root_of(scope.run_id), cls))
        # A cancelled task can outlive its run, and a later run of that id can have another context.
        if shared is None or shared.unused.is_set() or shared.context != context:
            shared = self._share(key, source, context, closing=shared)
        if user not in shared.users:
            shared.users.add(user)
            user.add_done_callback(partial(_release, shared))
        value, error = await asyncio.shield(shared.ready)
        if error:
            raise error
        return value

    def _share(
        self,
        key: tuple[str, Any],
        source: FromContext,
        context: object,
        closing: _SharedClient | None,
    ) -> _SharedClient:
        """Make the value in a task of its own, since some must be opened and closed by one task."""
        shared = _SharedClient(context, asyncio.get_running_loop().create_future())

        async def keep_open() -> None:
            try:
                if closing and closing.unused.is_set():  # A run never holds two at once.
                    await asyncio.wait([closing.keeper])
                async with _opened(source._function, context) as value:
                    shared.ready.set_result((value, None))
                    await shared.unused.wait()
            except Exception as error:
                if shared.ready.done():
                    log.exception("the client %s could not be closed", _name(key[1]))
                else:
                    shared.unused.set()  # The next task tries again.
                    shared.ready.set_result((None, error))

        def forget(keeper: asyncio.Task[None]) -> None:
            shared.ready.cancel()
            self._keepers.discard(keeper)
            if self._shared.get(key) is shared:
                del self._shared[key]

        shared.keeper = asyncio.create_task(keep_open(), name=f"{key[0]} {_name(key[1])}")
        shared.keeper.add_done_callback(forget)
        self._keepers.add(shared.keeper)
        self._shared[key] = shared
        return shared

    async def wait_closed(self) -> None:
        """Wait until the values of every `FromContext` are closed, after all tasks have ended."""
        await wait_cancelled(self._keepers)


NO_CLIENTS = Clients({})


def _release(shared: _SharedClient, user: asyncio.Task[Any]) -> None:
    shared.users.discard(user)
    if not shared.users:
        shared.unused.set()
        if not shared.ready.done():
            shared.keeper.cancel()


def needed_clients(machine: AnyMachine) -> dict[Any, str]:
    """Return each class that a machine or any machine inside it asks for, and who asks for it."""
    if (needs := _needs_cache.get(index := blueprint(machine))) is None:
        needs = {}
        for info in index.machines.values():
            if callable(live_types := getattr(info.machine, "live_types", None)):
                needs = {cls: _who_needs(info, cls) for cls in live_types()} | needs
        _needs_cache[index] = needs
    return needs


def _who_needs(info: MachineInfo, cls: Any) -> str:
    who = f"{info.label} (at {info.name})" if info.name else info.label
    tools = getattr(info.machine, "tools", ())
    for tool in tools if isinstance(tools, tuple) else ():
        if isinstance(types := getattr(tool, "live_types", ()), tuple) and cls in types:
            return f"the tool {tool.name} of {who}"
    return who


def _name(cls: Any) -> str:
    """Unlike `format_type`, this keeps the name of a `NewType` or an alias."""
    return format_type(cls) if get_origin(cls) else getattr(cls, "__name__", repr(cls))


def check_provide(provide: object) -> None:
    """Raise `TypeError` unless this is a valid `provide`. A function is not called yet."""
    if isinstance(provide, Mapping):
        _check_clients(provide)
    elif _is_generator(provide):
        raise TypeError("provide takes the function that yields the clients: leave out its ()")
    elif inspect.isroutine(provide) or isinstance(provide, partial):
        if not _takes(provide):
            raise TypeError(
                "a function for provide takes no arguments. For a client that depends on the "
                "run's context, write provide={Class: FromContext(function)}"
            )
    elif provide is not None:
        raise TypeError(
            f"provide is {_FORMS}, or a function that returns or yields one, "
            f"not a {type(provide).__name__}"
        )


def _check_clients(clients: Mapping[Any, Any]) -> None:
    for cls, client in clients.items():
        is_alias = type(cls).__name__ == "TypeAliasType" or get_origin(cls) is not None
        if not (isinstance(cls, type | NewType) or is_alias):
            raise TypeError(f"provide is {_FORMS}, but one of its keys is a {type(cls).__name__}")
        if inspect.iscoroutine(client):
            raise TypeError(f"the client for {_name(cls)} is a coroutine: await it first")


@contextlib.asynccontextmanager
async def open_clients(provide: Provide | None) -> AsyncIterator[Clients]:
    """Call `provide` if it is a function. The exit closes what it and each `FromContext` opened."""
    async with contextlib.AsyncExitStack() as stack:
        given: Any = {} if provide is None else provide
        if not isinstance(given, Mapping):
            given = await stack.enter_async_context(_opened(given))
        if not isinstance(given, Mapping):
            raise TypeError(
                f"the function for provide must give {_FORMS}, not a {type(given).__name__}"
            )
        _check_clients(given)
        clients = Clients(dict(given))
        stack.push_async_callback(clients.wait_closed)
        yield clients


@contextlib.asynccontextmanager
async def _opened(function: Callable[..., Any], *args: object) -> AsyncIterator[Any]:
    """Give what a function returns or yields. The code after its `yield` never sees an error.

    A returned value is not entered even if it is a context manager, as a shared pool often is.
    """
    made = await invoke(function, *args)
    if not _is_generator(made):
        yield made
        return
    manager: Any = made
    if inspect.isasyncgen(made):
        manager = contextlib.asynccontextmanager(lambda: made)()
    elif inspect.isgenerator(made):
        manager = contextlib.contextmanager(lambda: made)()
    is_async = isinstance(manager, contextlib.AsyncContextDecorator)
    value = await invoke(manager.__aenter__ if is_async else manager.__enter__)
    try:
        yield value
    finally:
        await invoke(manager.__aexit__ if is_async else manager.__exit__, None, None, None)


def _is_generator(value: object) -> bool:
    """Return True for what a function with `yield` returns, with or without `@contextmanager`."""
    if isinstance(value, contextlib.ContextDecorator | contextlib.AsyncContextDecorator):
        value = getattr(value, "gen", None)
    return inspect.isasyncgen(value) or inspect.isgenerator(value)


def _takes(function: Any, *args: object) -> bool:
    try:
        inspect.signature(function).bind(*args)
    except TypeError:
        return False
    except ValueError:  # Some built-in functions have no signature.
        pass
    return True
