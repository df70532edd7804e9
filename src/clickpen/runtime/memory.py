"""Runs that live in memory alone: their registry, and how a `Ref` reaches them."""

from __future__ import annotations

import asyncio
import contextlib
import sys
import threading
from collections import OrderedDict, deque
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from clickpen import tracing
from clickpen.core import effects, registry
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import NotRunning
from clickpen.core.events import Call, Caller, Cast, Done, Failed, Info
from clickpen.core.lifecycle import is_name_clash, not_running
from clickpen.core.machine import AnyMachine
from clickpen.core.routing import MAX_POSTPONED, is_rejection, rejection
from clickpen.core.run_tree import Envelope, RunEffect, RunTree
from clickpen.core.signals import Decide, Leave, Signal, Withdrawn
from clickpen.core.snapshot import Snapshot, parent_of, root_of
from clickpen.core.step_state import work_id_of
from clickpen.core.supervisor import shutdown_timeout
from clickpen.runtime.logs import log_unwanted_bounce
from clickpen.runtime.process import RECENT, Host, Process, TaskScheduler, wait_cancelled
from clickpen.runtime.ref import Address
from clickpen.runtime.stream import Answer, Publisher, Stream, settle, unwrap

BUSY = 1_000  # with this many unread, a sender that can wait does so
AWAKE = 100  # idle runs that keep all their parts
REMEMBERED = 10_000  # ids of messages, for each run


class MemoryBackend:
    """The runs of a runtime that has no store."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.names = registry.MemoryNames()
        self.idle: OrderedDict[MemoryProcess, None] = OrderedDict()  # and not yet dozing

    async def start(
        self, tree: RunTree, first: list[RunEffect], input: object, now: float
    ) -> MemoryAddress:
        if tree.id in self.host.processes:
            raise ValueError(f"a run with the id {tree.id!r} is running already")
        named = registry.initial_names(tree)
        for name in named:
            if self.names.lookup(name):
                raise registry.name_taken(name)
        process = MemoryProcess(self, tree)
        for name, id in named.items():  # now, so that the next line can look them up
            process.by_name(tree.runs[id], effects.Register(name))
        owed = []
        for run, effect in first:
            if isinstance(effect, effects.Watch) and self.names.lookup(effect.name):
                process.by_name(run, effect)  # and so that it cannot end one unseen
            else:
                owed.append((run, effect))
        process.owe(owed)
        return MemoryAddress(process, tree.id)

    async def get(self, id: str, machine: AnyMachine | None) -> MemoryAddress:
        if not isinstance(process := self.host.processes.get(id), MemoryProcess):
            raise LookupError(f"there is no run {id!r}. Without a store, one that ends is gone")
        return MemoryAddress(process, id)

    async def find(self, name: str, machine: AnyMachine | None = None) -> MemoryAddress | None:
        return self.named(name)

    def named(self, name: str) -> MemoryAddress | None:
        with contextlib.suppress(KeyError):  # at any step: another thread may read a `Ref`
            process = self.host.processes[root_of(id := self.names.holders[name])]
            assert isinstance(process, MemoryProcess)
            return MemoryAddress(process, id, name)
        return None

    def post(self, run: str, signal: Signal) -> None:
        if process := self.host.processes.get(root_of(run)):
            process.post(run, signal)

    async def close(self) -> None:
        """Stop every run, the latest first, after the messages that it has been sent."""
        processes = list(reversed(self.host.processes.values()))
        try:
            for process in processes:
                process.post(process.tree.id, Leave(shutdown_timeout(process.tree.machine, None)))
                process.drain(len(process.mailbox))
            for process in processes:
                await process.publishers[process.tree.id].ended(heeding=False)
        finally:
            for process in list(self.host.processes.values()):
                process.kill()


class MemoryProcess(Process):
    __slots__ = ("kept", "memory", "seen")

    def __init__(self, memory: MemoryBackend, tree: RunTree) -> None:
        super().__init__(memory.host, tree, tracing.trace_run(tree))
        self.memory = memory
        self.kept: Any = None  # while it dozes
        # By the message's id. The key is weak, so they last while a reference to that run does.
        self.seen: WeakKeyDictionary[Publisher, OrderedDict[str, Answer]] | None = None

    def rest(self) -> None:
        idle = self.memory.idle
        if self.tree.root.outcome:
            idle.pop(self, None)
            self.scheduler.disband()
        elif not self.scheduler.running:
            idle[self] = None
            idle.move_to_end(self)
            if len(idle) > AWAKE:
                doze(idle.popitem(last=False)[0], Dozing)

    def recall(self, run: Publisher, id: str | None) -> Answer | None:
        seen = self.seen.get(run) if self.seen else None
        return seen.get(id) if seen and id else None

    def remember(self, run: Publisher, id: str | None, answer: Answer) -> None:
        """Keep a message's answer for its resends, unless it turns out not to have been read."""
        if id is None:
            return
        self.seen = self.seen or WeakKeyDictionary()
        seen = self.seen.setdefault(run, OrderedDict())
        seen[id] = answer
        if len(seen) > REMEMBERED:
            seen.popitem(last=False)
        answer.add_done_callback(lambda _: is_rejection(answer.result()) and seen.pop(id, None))

    def respond(self, caller: Caller, outcome: Done | Failed) -> None:
        """A child that passed this call on is told, or it would keep track of it for ever."""
        super().respond(caller, outcome)
        home = self.host.processes.get(root_of(caller.run))
        called = home.tree.runs.get(caller.run) if home else None
        if called and any(caller in frame.owed for frame in called.frames):
            self.memory.post(caller.run, Withdrawn(caller))

    def by_name(self, run: Snapshot, effect: effects.Effect) -> None:
        if (op := registry.operation(run, effect)) is None:
            return
        envelopes = registry.apply(op, self.memory.names, self._deliver)
        for envelope in envelopes:
            self._notify(envelope)
        if isinstance(op, registry.ClaimName) and not envelopes and run.id not in self.publishers:
            self.publishers[run.id] = Publisher(run, self.feed_of(run.id))

    def _notify(self, envelope: Envelope) -> None:
        if is_name_clash(envelope[1]):
            self.mailbox.appendleft((envelope, None))
            self.schedule()
        elif not log_unwanted_bounce(self.tree, envelope):
            self.memory.post(*envelope)

    def _deliver(self, holder: str, send: registry.SendByName) -> str | None:
        def receipt(refusal: Exception | None) -> None:
            if refusal:
                self._notify(registry.bounce(send.sender, send.name, str(refusal)))

        if (to := self.memory.named(send.name)) is None:
            return registry.NO_SUCH_NAME
        try:
            to.admit(send.message)
        except (NotRunning, TypeError) as error:
            return str(error)
        if len(to.process.mailbox) >= registry.MAX_UNREAD:
            return registry.MAILBOX_FULL
        to.process.post(holder, Cast(send.message), receipt)
        return None


class Dozing(MemoryProcess):
    """Most of its parts are gone. To ask for one makes it an `MemoryProcess` again."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        wake(self, MemoryProcess)
        return object.__getattribute__(self, name)


class MemoryAddress(Address):
    """The address of a run in memory. With `follows`, of whichever run has that name."""

    __slots__ = ("_follows", "_publisher", "host", "process")

    def __init__(self, process: MemoryProcess, id: str, follows: str | None = None) -> None:
        self.process, self._publisher, self._follows = process, process.publishers[id], follows
        self.host = process.host

    def _follow(self) -> MemoryProcess:
        name = self._follows
        if name and self._publisher.outcome and (heir := self.process.memory.named(name)):
            self.process, self._publisher = heir.process, heir._publisher
        return self.process

    @property
    def publisher(self) -> Publisher:
        self._follow()
        return self._publisher

    @property
    def root_machine(self) -> AnyMachine:
        return self.process.tree.machine

    @property
    def outcome(self) -> Done | Failed | None:
        return self.publisher.snapshot.outcome

    def admit(self, message: object) -> None:
        run, tree = self._publisher.snapshot, self.process.tree
        blueprint(tree.machine).check_message(message, run.frames[0].place.flow)
        if outcome := run.outcome or tree.runs[tree.id].outcome:
            raise not_running(run.name or run.id, outcome)

    async def call(self, message: object, id: str | None) -> Done | Failed:
        process, run = self._follow(), self.id
        if earlier := process.recall(self._publisher, id):
            return await asyncio.shield(earlier)
        self.admit(message)
        caller = Caller(next(self.host.calls), run)
        answer: Answer = self.host.loop.create_future()
        process.callers[caller.id] = answer
        answer.add_done_callback(lambda _: process.callers.pop(caller.id))
        process.post(run, Call(message, caller))
        process.remember(self._publisher, id, answer)
        return await (answer if id is None else asyncio.shield(answer))

    async def send(self, event: Cast | Info, id: str | None) -> None:
        """With an id or near a limit, wait until the machine has it, and so learn of a refusal."""
        process, publisher = self._follow(), self._publisher
        if id is None or (taken := process.recall(publisher, id)) is None:
            self.admit(event.message)
            if id is None and not self._is_behind():
                process.post(publisher.snapshot.id, event)
                return
            taken = self._post(publisher.snapshot.id, event)
            process.remember(publisher, id, taken)
        unwrap(await asyncio.shield(taken))

    def _is_behind(self) -> bool:
        run, unread = (
            self.process.tree.runs[self._publisher.snapshot.id],
            len(self.process.mailbox),
        )
        waiting = len(run.life.held) if run.life else 0
        for frame in run.frames:
            waiting += frame.postponed._length
        return unread >= BUSY or waiting + unread >= MAX_POSTPONED

    async def approvals(self) -> list[Approval]:
        return self._follow().tree.approvals(self.id)

    async def decide(self, approval: str, decision: Decision) -> None:
        if outcome := self.process.tree.root.outcome:
            raise not_running(self.id, outcome)
        unwrap(await self._post(parent_of(approval), Decide(work_id_of(approval), decision)))

    def _post(self, run: str, signal: Signal) -> Answer:
        taken: Answer = self.host.loop.create_future()

        def receipt(error: Exception | None) -> None:
            settle(taken, rejection(error) if error else Done())

        self.process.post(run, signal, receipt)
        return taken

    async def ended(self) -> Done | Failed:
        return await self.publisher.ended()

    async def stop(self, within: float | timedelta | None) -> None:
        publisher, id, process = self.publisher, self.id, self.process
        process.post(id, self.leave_signal(within))
        await publisher.ended(heeding=False)
        await wait_cancelled(process.scheduler.tasks_of(id))

    def stream(self, backlog: int) -> Stream:
        return self.publisher.subscribe(backlog)


# MERGED: A run that only waits keeps little but its snapshot, as a hibernating Erlang process does.
# MERGED:
# MERGED: Its queues and tables are several times the size of that, and all are empty. So they are deleted,
# MERGED: and the process takes a class that makes them again when one is asked for. A process that is awake
# MERGED: pays nothing for this. Another thread may read a `Ref`, and so wake one: hence the lock.


_LOCK = threading.Lock()
_EMPTY: dict[Any, Any] = {}  # a step copies a frame's tables before it changes them


def doze(process: MemoryProcess, kind: type[MemoryProcess]) -> None:
    """Unless it has children, or has found something to do."""
    tree, scheduler = process.tree, process.scheduler
    busy = process.mailbox or process._owed or process.callers or scheduler.busy or tree.pending
    if busy or process.run_tracer or len(tree.runs) > 1 or len(process.publishers) > 1:
        return
    publisher = process.publishers[tree.id]
    publisher.snapshot = tree.root
    for frame in tree.root.frames:
        frame.timers, frame.work = frame.timers or _EMPTY, frame.work or _EMPTY
        frame.gates, frame.owed = frame.gates or _EMPTY, frame.owed or _EMPTY
    recent = (sys.intern(str(each)) for each in process._recent.get(tree.id, ()))
    with _LOCK:
        process.kept = tree.machine, publisher, scheduler if scheduler.timers else None, *recent
        # An idle run takes 4.7 KB awake and under 1 KB like this. The class is swapped because
        # `__getattr__` on `MemoryProcess` itself would make every step a tenth slower (Python 3.11).
        process.__class__ = kind
        del process.tree, process.publishers, process.mailbox, process.callers
        del process.scheduler, process._recent, process._owed


def wake(process: MemoryProcess, kind: type[MemoryProcess]) -> None:
    with _LOCK:
        if process.kept is None:
            return
        (machine, publisher, scheduler, *recent), process.kept = process.kept, None
        process.tree = RunTree(machine, root := publisher.snapshot)
        process.publishers, process._recent = {root.id: publisher}, {root.id: deque(recent, RECENT)}
        process.mailbox, process.callers, process._owed = deque(), {}, []
        process.scheduler = scheduler or TaskScheduler(process.host, process.post)
        process.__class__ = kind
