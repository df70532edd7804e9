"""A stored run tree as this process sees it, whichever worker owns it.

A view shows only committed steps. The store and Temporal backends share these classes.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from clickpen.core.actions import Duration
from clickpen.core.approvals import Approval
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import NotRunning
from clickpen.core.events import Cast, Done, Failed, Info
from clickpen.core.lifecycle import not_running
from clickpen.core.machine import AnyMachine
from clickpen.core.questions import Question
from clickpen.core.run_tree import RunTree
from clickpen.core.snapshot import Snapshot
from clickpen.runtime.process import Host, Process
from clickpen.runtime.ref import Address
from clickpen.runtime.stream import (
    Publisher,
    ReplyFuture,
    Stream,
    fail_all,
    nearest_publisher,
    settle,
)
from clickpen.store.codec import codec_of
from clickpen.store.commits import LATEST, Subscription
from clickpen.store.errors import Unreadable
from clickpen.store.inbox import InboxMessage, Kind, builtin_codec
from clickpen.store.load import load_tree, opening_run
from clickpen.store.progress import Position
from clickpen.store.row_reader import Row, RowReader

FOLLOW_FOR = 5.0  # seconds that a run is still followed after its last waiter has gone
MAX_REFRESHES = 3  # A refresh has no effect if a poll moves the view on while it reads.


class RunView:
    """A view lives while a `Ref` or a stream needs it, or while its tree is loaded here."""

    def __init__(self, host: Host, tree: RunTree, started: float, step: int) -> None:
        self.host, self.id, self.machine = host, tree.id, tree.machine
        self.started, self.step = started, step  # `started` tells apart runs with the same id
        self.publishers = {tree.id: Publisher(tree.root)}  # for the root and each named child
        self.callers: dict[Any, list[ReplyFuture]] = {}  # by the message's number or key
        self.reader: RowReader | None = (
            None  # has read up to `step`, while another worker owns the run
        )
        self.relayed: Position | None = None  # the last progress from another worker, if wanted
        # This weak reference resolves until the process's cancelled tasks have finished.
        self.last_process: Callable[[], Process | None] = _no_process

    @property
    def ended(self) -> bool:
        return self.publishers[self.id].outcome is not None

    @property
    def has_waiters(self) -> bool:
        publishers = self.publishers.values()
        return bool(self.callers) or any(publisher.has_waiters for publisher in publishers)

    @property
    def has_streams(self) -> bool:
        return any(publisher.has_streams for publisher in self.publishers.values())

    def subscription(self) -> Subscription:
        has_streams = self.publishers[self.id].has_streams
        every_step = has_streams or len(self.publishers) > 1 or bool(self.host.on_approval)
        current, calls = self.reader is not None, list(self.callers)
        return Subscription(self.step, current, every_step, calls, self.relayed)

    def add_caller(self, message: int | str, answer: ReplyFuture) -> None:
        def forget(_: object) -> None:
            waiting.remove(answer)
            if not waiting:
                del self.callers[message]

        (waiting := self.callers.setdefault(message, [])).append(answer)
        answer.add_done_callback(forget)

    def settle_callers(self, message: int | str, outcome: Done | Failed) -> None:
        for answer in self.callers.get(message, ()):
            settle(answer, outcome)

    def read_replies(self, replies: dict[int, str]) -> None:
        for message, reply in replies.items():
            self.settle_callers(message, self.decode_reply(reply))

    def decode_reply(self, reply: str) -> Done | Failed:
        try:
            outcome: Done | Failed = codec_of(self.machine).loads(reply)
        except Unreadable as error:
            return Failed(Unreadable(f"the run {self.id!r} has replied, but {error}"))
        return outcome

    def catch_up(
        self, rows: list[Row], reader: RowReader, before_step: Callable[[], None] = lambda: None
    ) -> RunTree:
        """Publish the steps that another worker has committed, and return the current tree."""
        self.reader = None
        with opening_run(self.id):
            for row in rows:
                body = reader.apply(row)
                if row.number > self.step:
                    before_step()
                    self.step = row.number
                    for suffix, *parts in body["updates"]:
                        self._publish(self.id + suffix, reader, parts)
        before_step()
        self.publish_snapshots(tree := self._load(reader))
        return tree

    def _load(self, reader: RowReader) -> RunTree:
        return load_tree(self.machine, self.id, reader, self.host.now())

    def _publish(self, run: str, reader: RowReader, parts: list[Any]) -> None:
        update = reader.read_update(codec_of(self.machine), parts)
        if not isinstance(update, Done | Failed):
            nearest_publisher(self.publishers, run).publish(update)
            if self.host.on_approval and isinstance(update, Approval | Question):
                self.host.on_approval(update)
        elif publisher := self.publishers.pop(run, None):
            publisher.close(update)

    def publish_snapshots(self, tree: RunTree) -> None:
        for run in tree.runs.values():
            if run.id in self.publishers:
                self.publishers[run.id].snapshot = run
            elif run.name:
                self.add_child(run)
        for id in self.publishers.keys() - tree.runs.keys():
            self.publishers.pop(id).close(Failed(NotRunning(f"the run {id!r} is over")))
        if tree.root.outcome:
            self.end(tree.root.outcome)

    def add_child(self, child: Snapshot) -> None:
        parent = nearest_publisher(self.publishers, child.id)
        self.publishers.setdefault(child.id, Publisher(child, parent))

    def end(self, outcome: Done | Failed) -> None:
        self.reader = None
        self.fail_callers(not_running(self.publishers[self.id].snapshot.name or self.id, outcome))
        for publisher in self.publishers.values():
            publisher.close(outcome)

    def mark_deleted(self) -> None:
        self.end(Failed(NotRunning(f"the run {self.id!r} was deleted")))

    def interrupt(self, error: Exception) -> None:
        """Raise an error in every current waiter. The run itself continues."""
        self.fail_callers(error)
        for publisher in self.publishers.values():
            publisher.interrupt(error)

    def fail_callers(self, error: Exception) -> bool:
        return fail_all(chain.from_iterable(self.callers.values()), error)


class RunViews:
    """The latest view of each run in this worker. Followed views are polled for updates."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self.latest: WeakValueDictionary[str, RunView] = WeakValueDictionary()
        self.followed: WeakKeyDictionary[RunView, float] = (
            WeakKeyDictionary()
        )  # time of last waiter

    def get(self, id: str) -> RunView | None:
        return self.latest.get(id)

    def live(self, id: str) -> RunView | None:
        view = self.latest.get(id)
        return view if view and not view.ended else None

    def open(self, tree: RunTree, started: float, step: int) -> RunView:
        if old := self.live(tree.id):  # the id has been reused
            old.mark_deleted()
        view = self.latest[tree.id] = RunView(self._host, tree, started, step)
        return view

    def follow(self, view: RunView) -> None:
        self.followed[view] = self._host.loop.time()

    def subscriptions(self) -> dict[RunView, Subscription]:
        found, now = {}, self._host.loop.time()
        for view, last_waited in list(self.followed.items()):
            has_waiters = view.has_waiters
            if view.ended or not (has_waiters or now - last_waited <= FOLLOW_FOR):
                view.reader = None
                del self.followed[view]
                continue
            if has_waiters:
                self.followed[view] = now
            if view.id not in self._host.processes:
                found[view] = view.subscription()
            elif view.callers:  # a call may have been forwarded to a run in another worker
                found[view] = Subscription(LATEST, False, False, list(view.callers))
        return found


def _no_process() -> None:
    return None


class ViewBackend(Protocol):
    host: Host

    @property
    def closing(self) -> bool: ...
    async def find(self, name: str, machine: AnyMachine | None) -> ViewAddress[Any, Any] | None: ...
    async def refresh(self, view: Any) -> None: ...
    def follow(self, view: Any) -> None: ...


B = TypeVar("B", bound=ViewBackend)
V = TypeVar("V", bound=RunView)


class ViewAddress(Address, Generic[B, V]):
    """The address of a viewed run. With `name`, it moves on to later runs of that name."""

    __slots__ = ("_backend", "_name", "_publisher", "_view", "host")

    def __init__(self, backend: B, view: V, id: str, name: str | None = None) -> None:
        self._backend, self._view, self._name, self.host = backend, view, name, backend.host
        self._publisher = view.publishers[id]

    @property
    def publisher(self) -> Publisher:
        return self._publisher

    @property
    def root_machine(self) -> AnyMachine:
        return self._view.machine

    @property
    def outcome(self) -> Done | Failed | None:
        return self._publisher.outcome

    async def catch_up(self, step: int) -> int:
        """Give the streams all updates up to a committed step. Return the step that they are at."""
        for _ in range(MAX_REFRESHES):
            if self._view.step >= step or self._view.ended or self._backend.closing:
                break
            await self._backend.refresh(self._view)
        return self._view.step

    async def call(self, message: object, id: str | None) -> Done | Failed:
        return await self._deliver("call", Cast(message), id)

    async def ended(self) -> Done | Failed:
        if self._publisher.outcome is None or await self._follow_name():
            self._follow()
        return await self._publisher.ended()

    async def stop(self, within: Duration | None) -> None:
        if self._publisher.outcome and not await self._follow_name():
            return
        body = builtin_codec().dumps(self.leave_signal(within))
        message = InboxMessage(self.host.now(), self.id, "signal", None, None, body)
        sent = await self._send_stop(message)
        if isinstance(sent, Failed) and not isinstance(sent.error, NotRunning):
            raise sent.error
        self._follow()
        await self._publisher.ended(reports_error=False)
        await self._wait_for_tasks()

    def stream(self, backlog: int) -> Stream:
        stream = self._publisher.subscribe(backlog)
        stream._before_wait = type(self)(self._backend, self._view, self._view.id)._follow
        self._backend.follow(self._view)
        return stream

    async def _send(self, message: InboxMessage) -> Done | Failed:
        """Wait until a message is accepted, and for its reply if its kind has one."""
        raise NotImplementedError

    async def _send_stop(self, message: InboxMessage) -> Done | Failed:
        return await self._send(message)

    async def _wait_for_tasks(self) -> None:
        raise NotImplementedError

    def _follow(self) -> None:
        self._check_open()
        self._backend.follow(self._view)

    def _check_open(self) -> None:
        if self._backend.closing:
            outcome = self._publisher.outcome
            raise not_running(self.id, outcome) if outcome else runtime_closed(self.id)

    async def _follow_name(self) -> bool:
        """Move to a later run with the same name. Return False if there is none."""
        if self._name is None or self._backend.closing:
            return False
        later = await self._backend.find(self._name, self._view.machine)
        if later is None or later._publisher.outcome:
            return False
        self._view, self._publisher = later._view, later._publisher
        return True

    async def _deliver(self, kind: Kind, event: Cast | Info, id: str | None) -> Done | Failed:
        send = partial(self._send_event, kind, event, id)
        if self._publisher.outcome:
            await self._follow_name()
        try:
            return await send()
        except NotRunning:  # the message was not accepted, so resending it is safe
            if not self._backend.closing:
                await self._backend.refresh(self._view)
            if await self._follow_name():
                return await send()
            if outcome := self._publisher.outcome:
                cause = outcome.error if isinstance(outcome, Failed) else None
                raise not_running(self._publisher.snapshot.name or self.id, outcome) from cause
            raise

    async def _send_event(self, kind: Kind, event: Cast | Info, id: str | None) -> Done | Failed:
        machine = self._view.machine
        blueprint(machine).check_message(event.message, self.flow)
        if self._publisher.outcome and id is None:  # a message with an id may have a stored reply
            raise not_running(self.id, self._publisher.outcome)
        body = codec_of(machine).dumps(event)
        return await self._send(InboxMessage(self.host.now(), self.id, kind, id, None, body))


def runtime_closed(id: str) -> NotRunning:
    return NotRunning(f"this Runtime has closed. The run {id!r} stays in the store")
