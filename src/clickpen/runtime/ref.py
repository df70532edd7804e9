"""`Ref`: the handle through which a run is used from outside, on any thread."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable, Coroutine
from concurrent import futures
from datetime import timedelta
from typing import Any, Generic, Protocol, TypeVar, cast, overload

from clickpen.core.actions import Duration, checked_name
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.events import Cast, Done, Failed, Info, Request, state_name
from clickpen.core.machine import AnyMachine
from clickpen.core.questions import Question, UserAnswer, select_request, user_answer
from clickpen.core.signals import Leave
from clickpen.core.supervisor import shutdown_timeout
from clickpen.runtime.process import Host
from clickpen.runtime.stream import BACKLOG, Publisher, Stream, unwrap

R = TypeVar("R", covariant=True)
T = TypeVar("T")

_LOOP_GRACE = 1.0  # seconds


class Address(Protocol):
    """A backend's way to reach one run. Its coroutines run on the loop of `host`."""

    __slots__ = ()
    host: Host

    @property
    def id(self) -> str:
        return self.publisher.snapshot.id

    @property
    def flow(self) -> str:
        return self.publisher.snapshot.frames[0].place.flow

    @property
    def machine(self) -> AnyMachine:
        flow = self.flow  # Reading this first moves the address to a later run of its name.
        return blueprint(self.root_machine).machines[flow].machine

    def leave_signal(self, within: Duration | None) -> Leave:
        if self.publisher.snapshot.life:
            advice = "call its supervisor with RemoveChild(name)"
            raise ValueError(f"{self.id!r} is supervised: {advice}")
        return Leave(shutdown_timeout(self.machine, within))

    @property
    def publisher(self) -> Publisher: ...
    @property
    def root_machine(self) -> AnyMachine: ...
    @property
    def outcome(self) -> Done | Failed | None: ...
    async def call(self, message: object, id: str | None) -> Done | Failed: ...
    async def send(self, event: Cast | Info, id: str | None) -> None: ...
    async def waiting(self) -> list[Approval | Question]: ...
    async def decide(self, approval: str, decision: Decision | UserAnswer) -> None: ...
    async def ended(self) -> Done | Failed: ...
    async def stop(self, within: Duration | None) -> None: ...
    def stream(self, backlog: int) -> Stream: ...


class Ref(Generic[R]):
    """A handle to a run whose result is an `R`. A `Runtime` creates it."""

    __slots__ = ("_address",)

    def __init__(self, address: Address) -> None:
        self._address = address

    @property
    def id(self) -> str:
        return self._address.id

    @property
    def state(self) -> Any:
        """The state that the machine is in, or ended in."""
        return self._address.publisher.snapshot.state

    @property
    def partial(self) -> Any:
        """The partial result of a run that failed or was stopped, as its `settle` returned it."""
        outcome = self._address.outcome
        return outcome.partial if isinstance(outcome, Failed) else None

    @overload
    async def call(
        self, message: Request[T], *, timeout: Duration | None = None, id: str | None = None
    ) -> T: ...
    @overload
    async def call(
        self, message: object, *, timeout: Duration | None = None, id: str | None = None
    ) -> Any: ...
    async def call(
        self, message: object, *, timeout: Duration | None = None, id: str | None = None
    ) -> Any:
        """Send a message and wait for its reply.

        Raises `Unhandled` if no state takes it, `NotRunning` if the run ends first, and
        `TimeoutError` after `timeout`. A call that has timed out may still be handled.

        Args:
            id: Makes a resend harmless: the message is handled once, and each send gets the reply.
        """
        return await self._on_loop(self._call(message, timeout, id))

    async def cast(self, message: object, *, id: str | None = None) -> None:
        """Send a message. This waits only while the machine is far behind."""
        await self._on_loop(self._address.send(Cast(message), _checked_id(id)))

    async def info(self, message: object, *, id: str | None = None) -> None:
        """Like `cast`, but the message arrives as an `Info`."""
        await self._on_loop(self._address.send(Info(message), _checked_id(id)))

    @overload
    def call_sync(
        self, message: Request[T], *, timeout: Duration | None = None, id: str | None = None
    ) -> T: ...
    @overload
    def call_sync(
        self, message: object, *, timeout: Duration | None = None, id: str | None = None
    ) -> Any: ...
    def call_sync(
        self, message: object, *, timeout: Duration | None = None, id: str | None = None
    ) -> Any:
        """Like `call`, but for a thread with no event loop."""
        return self._from_thread(self._call(message, timeout, id), "call", _seconds(timeout))

    def cast_sync(self, message: object, *, id: str | None = None) -> None:
        """Like `cast`, but for a thread with no event loop."""
        self._from_thread(self._address.send(Cast(message), _checked_id(id)), "cast")

    async def approvals(self) -> list[Approval]:
        """Return the approvals that wait now, in this run's flows and children at any depth."""
        waiting = await self._on_loop(self._address.waiting())
        return [request for request in waiting if isinstance(request, Approval)]

    async def questions(self) -> list[Question]:
        """Return the questions that wait now, in this run's flows and children at any depth."""
        waiting = await self._on_loop(self._address.waiting())
        return [request for request in waiting if isinstance(request, Question)]

    async def answer(self, answer: object, which: str | None = None, *, by: str = "") -> None:
        """Answer a waiting question with text or a JSON value. None declines to answer.

        Raises `ValueError` if the answer does not fit the question, which then still waits, and
        `LookupError` if it no longer waits.

        Args:
            which: A question's id or key. It may be left out if only one waits.
        """
        question = select_request(Question, await self.questions(), which)
        await self._on_loop(self._address.decide(question.id, user_answer(question, answer, by)))

    async def approve(
        self,
        which: str | None = None,
        *,
        by: str = "",
        why: str = "",
        arguments: dict[str, Any] | None = None,
    ) -> None:
        """Grant a waiting approval. Raises `LookupError` if it no longer waits.

        Args:
            which: An approval's id or key. It may be left out if only one waits.
            arguments: Replace the arguments that the approval showed.
        """
        await self._decide(which, Decision(True, by=by, why=why, arguments=arguments))

    async def deny(self, which: str | None = None, *, by: str = "", why: str = "") -> None:
        """Refuse a waiting approval. `which` selects it, as for `approve`."""
        await self._decide(which, Decision(False, by=by, why=why))

    async def result(self) -> R:
        """Wait for the run to end. Return its result, or raise the error that it failed with."""
        return cast(R, unwrap(await self._on_loop(self._address.ended())))

    async def stop(self, within: Duration | None = None) -> None:
        """End the run, cancel its tasks, and wait for them to finish.

        The messages already sent reach the machine first. Those that it has postponed, such as
        the ones queued behind a conversation's turn, are never handled.

        Args:
            within: How long a machine that accepts `Shutdown` has to end by itself. By default
                five seconds, and for a supervisor as long as its children take.
        """
        await self._on_loop(self._address.stop(within))

    def stream(self, backlog: int = BACKLOG) -> Stream:
        """Subscribe, for `async for`. Past `backlog` unread updates, the oldest become a `Gap`."""
        if backlog < 1:
            raise ValueError("a stream's backlog is at least 1")
        if asyncio._get_running_loop() is not self._address.host.loop and not self._address.outcome:
            raise RuntimeError("a stream is opened and read on the runtime's own event loop")
        return self._address.stream(backlog)

    async def _call(self, message: object, timeout: Duration | None, id: str | None) -> Any:
        seconds = _seconds(timeout)
        try:
            async with asyncio.timeout(seconds):
                outcome = await self._address.call(message, _checked_id(id))
        except TimeoutError:
            raise TimeoutError(
                f"{self!r} did not answer {type(message).__name__} in {seconds:g} s"
            ) from None
        return unwrap(outcome)

    async def _decide(self, which: str | None, decision: Decision) -> None:
        approval = select_request(Approval, await self.approvals(), which)
        await self._on_loop(self._address.decide(approval.id, decision))

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
        host = self._address.host
        if asyncio.get_running_loop() is not host.loop and (future := host.submit_threadsafe(work)):
            return asyncio.wrap_future(future)
        return work

    def _from_thread(
        self, work: Coroutine[Any, Any, T], name: str, timeout: float | None = None
    ) -> T:
        if asyncio._get_running_loop():
            work.close()
            raise RuntimeError(f"{name}_sync would block the event loop: use `await ref.{name}`")
        future = self._address.host.submit_threadsafe(work)
        if future is None:  # The runtime has closed, so `work` only reports that the run has ended.
            return asyncio.run(work)
        # The loop enforces the timeout, unless it is blocked or has stopped.
        if timeout is not None and timeout < threading.TIMEOUT_MAX / 2:
            futures.wait([future], timeout + _LOOP_GRACE)
            if future.cancel():
                raise TimeoutError(
                    f"{self!r} did not answer in {timeout:g} s: its event loop is held up"
                )
        return future.result()

    def __repr__(self) -> str:
        return f"<{type(self._address.machine).__name__} {self.id!r} in {state_name(self.state)}>"


def _seconds(timeout: Duration | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def _checked_id(id: str | None) -> str | None:
    return None if id is None else checked_name(id, "a message's id")
