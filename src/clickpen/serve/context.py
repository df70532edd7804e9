"""The app's runtime, and the per-request view of it that is limited to the caller's runs.

A route takes `ctx: Ctx`, and must look up every run through `ctx.get_run(id)`.
"""

import asyncio
import contextlib
import contextvars
import os
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.engine import checked_id
from clickpen.core.errors import Crashed, NotRunning, Overloaded
from clickpen.core.machine import AnyMachine
from clickpen.core.questions import Question, user_answer
from clickpen.runtime.ref import Ref
from clickpen.runtime.runtime import Runtime
from clickpen.serve.auth import Access, digest, id_prefix
from clickpen.serve.decisions import MAX_SEARCHED, describe_decision, find_decision
from clickpen.serve.errors import ApiError, error_body, invalid_request, server_stopping
from clickpen.serve.schemas import ServedMachine
from clickpen.serve.sse import EventStreams
from clickpen.store import RunInfo, Store, StoreError, Unreadable

T = TypeVar("T")
W = TypeVar("W", Approval, Question)

# An app without machines has no runtime, so that inspecting a store runs nothing.
Resources = tuple[Store, Runtime | None, EventStreams]


class AppRuntime:
    """Opens the app's runtime or bare store, and keeps it open in a task that outlives requests.

    A mounted app gets no lifespan events, so the first request opens it if nothing else has.
    """

    def __init__(
        self, machines: Mapping[str, AnyMachine], source: Runtime | str | os.PathLike[str]
    ) -> None:
        self.served = {name: ServedMachine(name, machine) for name, machine in machines.items()}
        self._machines, self._source, self._stopping = machines, source, False
        self._task: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[Resources] | None = None

    async def open(self, context: contextvars.Context | None = None) -> Resources:
        """Runs inherit `context`. It is empty by default, so that no request's variables leak."""
        if self._stopping:
            raise server_stopping()
        if self._ready is None or self._task is None or self._task.done():
            self._ready = asyncio.get_running_loop().create_future()
            context = contextvars.Context() if context is None else context
            self._task = asyncio.create_task(self._keep_open(self._ready), context=context)
        return await asyncio.shield(self._ready)

    @contextlib.asynccontextmanager
    async def lifespan(self) -> AsyncIterator[Resources]:
        """Resume stored runs on entry. End the event streams and hand the runs over on exit."""
        self._stopping = False
        try:
            yield await self.open(contextvars.copy_context())
        finally:
            self._stopping = True
            if task := self._task:
                task.cancel()
                try:
                    await asyncio.wait([task])
                except asyncio.CancelledError:
                    task.cancel()  # A second cancellation ends the grace period.
                    await asyncio.wait([task])
                    raise
                if not task.cancelled():
                    task.result()

    async def _keep_open(self, ready: asyncio.Future[Resources]) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                if isinstance(self._source, Runtime):
                    store = (await stack.enter_async_context(self._source)).store
                    runtime = self._source if self._machines else None
                else:
                    store, runtime = await stack.enter_async_context(Store(self._source)), None
                streams = EventStreams(store, runtime, self._machines)
                stack.callback(streams.close)
                ready.set_result((store, runtime, streams))
                await asyncio.Event().wait()
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)
        finally:
            ready.cancel()


class NotWaiting(ApiError):
    """The approval or question has already been decided or answered, or never existed."""


@dataclass(frozen=True)
class RequestContext:
    access: Access
    served: dict[str, ServedMachine]  # keyed by `RunInfo.machine`
    store: Store
    _runtime: Runtime | None
    streams: EventStreams

    async def get_run(self, id: str) -> RunInfo:
        """Return one of the caller's runs. Pass its `id` to the store, never the client's."""
        if (info := await self.find_run(id)) is None:
            raise ApiError(404, "NotFound", f"there is no run {id!r:.100}")
        return info

    async def find_run(self, id: str) -> RunInfo | None:
        try:
            info = await self.store.run(self._with_prefix(id))
        except Unreadable:
            raise
        except (LookupError, ValueError):
            return None
        catalog = self._runtime._durable.catalog if self._runtime else None
        if catalog and catalog.adopts and info.machine not in self.served:
            reader = await self.store._reader_at(info.id, None)
            if machine := catalog.successor(info.machine, reader):  # Its wrappers have changed.
                return replace(info, machine=catalog.name_of(machine))
        return info

    def machine_of(self, info: RunInfo) -> AnyMachine | None:
        return served.machine if (served := self.served.get(info.machine)) else None

    def require(self, granted: bool, action: str) -> None:
        if not granted:
            raise ApiError(403, "Forbidden", f"you may not {action}")

    def select_machine(self, name: str | None) -> ServedMachine:
        if name is None and len(self.served) == 1:
            return next(iter(self.served.values()))
        if not self.served:
            raise invalid_request("this server has no machine")
        if name not in self.served:
            raise invalid_request(f'"machine" is one of: {", ".join(self.served)}')
        return self.served[name]

    def scoped_key(self, key: str | None) -> str | None:
        """Return an idempotency key that cannot collide with another caller's."""
        return None if key is None else digest(self.access.user, key)

    def new_run_id(self, id: str | None, key: str | None) -> str:
        try:
            return checked_id(self._with_prefix(id or self.scoped_key(key) or os.urandom(16).hex()))
        except ValueError as error:
            raise invalid_request(str(error)) from None

    async def start(self, served: ServedMachine, input: Any, id: str) -> None:
        """Start a run. Repeating this with the same input is harmless."""
        assert self._runtime
        members = blueprint(served.machine).machines.values()
        context = self.access.context
        if not any(tuple(member.machine.context_types()) for member in members):
            try:  # One hook serves all machines, so one that asks for no context need not store it.
                blueprint(served.machine).check_context(context)
            except TypeError:
                context = None
        try:
            await self._runtime.spawn(served.machine, input, id=id, context=context)
        except Exception as error:
            self._check_open()
            if isinstance(error, StoreError | Unreadable | Crashed | TypeError):
                raise  # These are not the client's fault.
            if await self.find_run(id):
                reason = f"there is a run {id!r} with another machine, input or context"
                raise ApiError(409, "Conflict", reason) from None
            raise ApiError(422, **error_body(error)) from None

    async def decide(self, info: RunInfo, which: str, decision: Decision) -> None:
        """An id or key is required, so that a resent request cannot decide the next approval."""
        self.require(self.access.may_decide, "approve or deny")
        if approval := _find_waiting(info.approvals, which):
            with contextlib.suppress(LookupError, NotRunning):
                await self.store.decide(info.id, decision, approval.id)
                return
        raise await self._not_waiting(info, "approval", approval.id if approval else which)

    async def answer(self, info: RunInfo, which: str, answer: object) -> None:
        """Whoever can reach a run may answer its questions, as they may send it messages."""
        if question := _find_waiting(info.questions, which):
            check_answer(question, answer)
            with contextlib.suppress(LookupError, NotRunning):
                await self.store.answer(info.id, answer, question.id, by=self.access.user)
                return
        raise await self._not_waiting(info, "question", question.id if question else which)

    async def _not_waiting(self, info: RunInfo, kind: str, id: str) -> NotWaiting:
        message = f"no {kind} with the id {id!r:.100} waits"
        after = max(0, info.step - MAX_SEARCHED // 2)  # The run may have gone on since `info`.
        if decision := await find_decision(self.store, info, id, after):
            message += f": {describe_decision(decision)}"
        return NotWaiting(409, "NotWaiting", message)

    async def ref(self, info: RunInfo) -> Ref[Any]:
        if self._runtime is None or info.machine not in self.served:
            raise no_machine(info)
        return await self.map_errors(self._runtime.get(info.id))

    async def map_errors(self, operation: Awaitable[T]) -> T:
        """Await an operation on a run. The run's refusal becomes a 4xx, not a server error."""
        self._check_open()
        try:
            return await operation
        except (StoreError, Unreadable):
            raise
        except Overloaded as error:
            raise ApiError(429, **error_body(error), headers={"Retry-After": "1"}) from None
        except Exception as error:
            if isinstance(error, NotRunning | RuntimeError):
                self._check_open()
            raise ApiError(409, **error_body(error)) from None

    def _with_prefix(self, id: str) -> str:
        prefix = id_prefix(self.access)
        return prefix + id.removeprefix(prefix)

    def _check_open(self) -> None:
        if self.streams.closed:
            raise server_stopping()


def _find_waiting(waiting: Sequence[W], which: str) -> W | None:
    """Return the request with this id or key. Different flows of one run can use the same key."""
    found = [item for item in waiting if which in (item.id, item.key)]
    if len(found) > 1:
        ids = ", ".join(item.id for item in found)
        raise invalid_request(f"{which!r:.100} is the key of several, so give an id: {ids}")
    return found[0] if found else None


def check_answer(question: Question, answer: object) -> None:
    try:
        user_answer(question, answer, "")
    except ValueError as error:
        raise invalid_request(str(error)) from None


def no_machine(info: RunInfo) -> ApiError:
    return ApiError(409, "NoMachine", f"this server does not have the machine {info.machine}")


async def _request_context(request: Request) -> RequestContext:
    runtime: AppRuntime = request.app.state.runtime
    return RequestContext(request.scope["clickpen.access"], runtime.served, *await runtime.open())


Ctx = Annotated[RequestContext, Depends(_request_context)]
