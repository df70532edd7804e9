"""What is the same about a `Ref` to any run that is seen through a `View`."""

from __future__ import annotations

from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from clickpen.core.actions import Duration
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import NotRunning
from clickpen.core.events import Cast, Done, Failed, Info
from clickpen.core.life import not_running
from clickpen.core.machine import AnyMachine
from clickpen.runtime.feed import Feed, Stream
from clickpen.runtime.host import Host
from clickpen.runtime.ref import Address
from clickpen.runtime.view import View
from clickpen.store.codec import codec_of
from clickpen.store.inbox import Kind, Message, plain


class Viewer(Protocol):
    host: Host

    @property
    def closing(self) -> bool: ...
    async def find(self, name: str, machine: AnyMachine | None) -> Viewed[Any, Any] | None: ...
    async def refresh(self, view: Any) -> None: ...
    def follow(self, view: Any) -> None: ...


Runs = TypeVar("Runs", bound=Viewer)
V = TypeVar("V", bound=View)


class Viewed(Address, Generic[Runs, V]):
    """With `follows`, the address of whichever run has that name."""

    __slots__ = ("_feed", "_follows", "_runs", "_view", "host")

    def __init__(self, runs: Runs, view: V, id: str, follows: str | None = None) -> None:
        self._runs, self._view, self._feed, self._follows = runs, view, view.feeds[id], follows
        self.host = runs.host

    @property
    def feed(self) -> Feed:
        return self._feed

    @property
    def root_machine(self) -> AnyMachine:
        return self._view.machine

    @property
    def outcome(self) -> Done | Failed | None:
        return self._feed.outcome

    async def call(self, message: object, id: str | None) -> Done | Failed:
        return await self._deliver("call", Cast(message), id)

    async def ended(self) -> Done | Failed:
        if self._feed.outcome is None or await self._move_on():
            self._follow()
        return await self._feed.ended()

    async def stop(self, within: Duration | None) -> None:
        if self._feed.outcome and not await self._move_on():
            return
        body = plain().dumps(self.leave_signal(within))
        sent = await self._ask_to_leave(
            Message(self.host.now(), self.id, "signal", None, None, body)
        )
        if isinstance(sent, Failed) and not isinstance(sent.error, NotRunning):
            raise sent.error
        self._follow()
        await self._feed.ended(heeding=False)
        await self._wound_up()

    def stream(self, backlog: int) -> Stream:
        stream = self._feed.subscribe(backlog)
        stream._check = type(self)(self._runs, self._view, self._view.id)._follow
        self._runs.follow(self._view)
        return stream

    async def _send(self, message: Message) -> Done | Failed:
        """Wait until a message is accepted, and for its reply if its kind has one."""
        raise NotImplementedError

    async def _ask_to_leave(self, message: Message) -> Done | Failed:
        return await self._send(message)

    async def _wound_up(self) -> None:
        """Wait for the tasks of a run that has ended."""
        raise NotImplementedError

    def _follow(self) -> None:
        self._check_open()
        self._runs.follow(self._view)

    def _check_open(self) -> None:
        if self._runs.closing:
            outcome = self._feed.outcome
            raise not_running(self.id, outcome) if outcome else closed(self.id)

    async def _move_on(self) -> bool:
        """Go on to a later run of the name, if there is one."""
        if self._follows is None or self._runs.closing:
            return False
        heir = await self._runs.find(self._follows, self._view.machine)
        if heir is None or heir._feed.outcome:
            return False
        self._view, self._feed = heir._view, heir._feed
        return True

    async def _deliver(self, kind: Kind, event: Cast | Info, id: str | None) -> Done | Failed:
        send = partial(self._message, kind, event, id)
        if self._feed.outcome:
            await self._move_on()
        try:
            return await send()
        except NotRunning:  # so it was not accepted
            if not self._runs.closing:
                await self._runs.refresh(self._view)
            if await self._move_on():
                return await send()
            if outcome := self._feed.outcome:
                cause = outcome.error if isinstance(outcome, Failed) else None
                raise not_running(self._feed.snapshot.name or self.id, outcome) from cause
            raise

    async def _message(self, kind: Kind, event: Cast | Info, id: str | None) -> Done | Failed:
        machine = self._view.machine
        blueprint(machine).check_message(event.message, self.flow)
        if self._feed.outcome and id is None:  # with an id, it may have had its reply
            raise not_running(self.id, self._feed.outcome)
        body = codec_of(machine).dumps(event)
        return await self._send(Message(self.host.now(), self.id, kind, id, None, body))


def closed(id: str) -> NotRunning:
    return NotRunning(f"this Runtime has closed. The run {id!r} stays in the store")
