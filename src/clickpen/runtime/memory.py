"""The backend without a store: its registry, its processes, and how a `Ref` reaches them.

An idle process hibernates, as in Erlang: it drops its empty queues and tables, and shrinks from
4.7 KB to under 1 KB. Code on the loop gets a process from `MemoryBackend.process_of` or
`MemoryAddress.process`, which wake it. Other threads read only what hibernation keeps.
"""

from __future__ import annotations

import asyncio
import itertools
import sys
from collections import OrderedDict, deque
from typing import Any, Self, cast
from weakref import WeakKeyDictionary

from clickpen.core import effects, registry
from clickpen.core.actions import Duration
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import NotRunning
from clickpen.core.events import Call, Caller, Cast, Done, Failed, Info
from clickpen.core.lifecycle import is_name_clash, not_running
from clickpen.core.machine import AnyMachine
from clickpen.core.questions import Question, UserAnswer
from clickpen.core.routing import MAX_POSTPONED, is_rejection, rejection
from clickpen.core.run_tree import Envelope, RunEffect, RunTree
from clickpen.core.signals import Decide, Leave, Signal, Stop, Withdrawn
from clickpen.core.snapshot import EMPTY, SEPARATOR, Snapshot, parent_of, root_of
from clickpen.core.step_state import work_id_of
from clickpen.core.supervisor import shutdown_timeout
from clickpen.runtime.logs import log, log_unwanted_bounce
from clickpen.runtime.process import RECENT, Host, Process, TaskScheduler, wait_cancelled
from clickpen.runtime.ref import Address
from clickpen.runtime.stream import (
    Publisher,
    ReplyFuture,
    Stream,
    fail_all,
    nearest_publisher,
    settle,
    unwrap,
)
from clickpen.tracing import trace_run

BACKPRESSURE = 1_000  # with this many unread messages, a sender waits until its message is taken
MAX_AWAKE = 100  # idle runs that do not hibernate
MAX_MESSAGE_IDS = 10_000  # remembered per run


class MemoryBackend:
    def __init__(self, host: Host) -> None:
        self.host, self.closing = host, False
        self.names = registry.MemoryNames()
        self.call_ids = itertools.count(1)
        self.idle: OrderedDict[MemoryProcess, None] = OrderedDict()  # still awake, oldest first
        self._processes = cast(dict[str, MemoryProcess], host.processes)

    async def start(
        self, tree: RunTree, run_effects: list[RunEffect], input: object, now: float
    ) -> MemoryAddress:
        if tree.id in self._processes:
            raise ValueError(f"a run with the id {tree.id!r} is running already")
        names = registry.initial_names(tree)
        for name in names:
            if self.names.lookup(name):
                raise registry.name_taken(name)
        blueprint(tree.machine).storable.warn_through(log.warning)
        process = MemoryProcess(self, tree)
        # Names and monitors are not deferred: the starter's next line may look up a name, or end
        # a monitored run.
        for name, id in names.items():
            process.update_registry(tree.runs[id], effects.Register(name))
        deferred = []
        for run, effect in run_effects:
            if isinstance(effect, effects.Watch) and self.names.lookup(effect.name):
                process.update_registry(run, effect)
            else:
                deferred.append((run, effect))
        process.defer(deferred)
        return MemoryAddress(process, tree.id)

    async def get(self, id: str, machine: AnyMachine | None) -> MemoryAddress:
        if (process := self._processes.get(id)) is None:
            raise LookupError(f"there is no run {id!r}. Without a store, one that ends is gone")
        return MemoryAddress(process, id)

    async def find(self, name: str, machine: AnyMachine | None = None) -> MemoryAddress | None:
        return self.address_of(name)

    def address_of(self, name: str) -> MemoryAddress | None:
        try:  # any lookup may fail, since a `Ref` calls this from other threads too
            id = self.names.holders[name]
            return MemoryAddress(self._processes[root_of(id)], id, name)
        except KeyError:
            return None

    def process_of(self, run: str) -> MemoryProcess | None:
        process = self._processes.get(root_of(run))
        return process.wake() if process else None

    def post(self, run: str, signal: Signal) -> None:
        if process := self.process_of(run):
            process.post(run, signal)

    async def close(self) -> None:
        """Stop every run, newest first, after it has handled or postponed each message sent."""
        self.closing = True
        processes = list(reversed(self._processes.values()))
        try:
            for process in processes:
                process.wake().post(process.tree.id, Leave(shutdown_timeout(process.machine, None)))
                process.drain(len(process.mailbox))
            for process in processes:
                await process.root_publisher.ended(reports_error=False)
        finally:
            for process in list(self._processes.values()):
                process.wake().kill()


class MemoryProcess(Process):
    __slots__ = ("_hibernated", "_sent", "backend", "callers", "machine", "root_publisher")

    def __init__(self, backend: MemoryBackend, tree: RunTree) -> None:
        self.backend, self.machine = backend, tree.machine
        self.root_publisher = Publisher(tree.root)
        super().__init__(backend.host, tree, trace_run(tree), {tree.id: self.root_publisher})
        self.callers: dict[int, ReplyFuture] = {}
        self._hibernated: tuple[Any, ...] | None = None  # the scheduler, then recent transitions
        # Answers by message id. The key is weak, so they last as long as a reference to the run.
        self._sent: WeakKeyDictionary[Publisher, OrderedDict[str, ReplyFuture]] | None = None

    def check_accepts(self, run: Snapshot, message: object) -> None:
        blueprint(self.machine).check_message(message, run.frames[0].place.flow)
        if outcome := run.outcome or self.tree.runs[self.tree.id].outcome:
            raise not_running(run.name or run.id, outcome)

    def is_behind(self, id: str) -> bool:
        run, unread = self.tree.runs[id], len(self.mailbox)
        postponed = len(run.life.held) if run.life else 0
        for frame in run.frames:
            postponed += frame.postponed._length
        return unread >= BACKPRESSURE or postponed + unread >= MAX_POSTPONED

    def post_with_receipt(self, run: str, signal: Signal) -> ReplyFuture:
        answer: ReplyFuture = self.host.loop.create_future()
        self.post(run, signal, lambda error: settle(answer, rejection(error) if error else Done()))
        return answer

    def earlier_answer(self, run: Publisher, id: str | None) -> ReplyFuture | None:
        answers = self._sent.get(run) if self._sent else None
        return answers.get(id) if answers and id else None

    def remember(self, run: Publisher, id: str | None, answer: ReplyFuture) -> None:
        """Keep a message's answer for resends, unless the message is rejected unread."""
        if id is None:
            return
        self._sent = self._sent or WeakKeyDictionary()
        answers = self._sent.setdefault(run, OrderedDict())
        answers[id] = answer
        if len(answers) > MAX_MESSAGE_IDS:
            answers.popitem(last=False)
        answer.add_done_callback(lambda _: is_rejection(answer.result()) and answers.pop(id, None))

    def respond(self, caller: Caller, outcome: Done | Failed) -> None:
        called = self.backend.process_of(caller.run)  # another tree, if the call was forwarded
        if answer := (called or self).callers.get(caller.id):
            settle(answer, outcome)
        run = called.tree.runs.get(caller.run) if called else None
        if run and any(caller in frame.owed for frame in run.frames):
            self.backend.post(caller.run, Withdrawn(caller))  # or it would track the call for ever

    def fail_callers(self, error: Exception) -> bool:
        return fail_all(self.callers.values(), error)

    def update_registry(self, run: Snapshot, effect: effects.Effect) -> None:
        if (op := registry.operation(run, effect)) is None:
            return
        envelopes = registry.apply(op, self.backend.names, self._deliver)
        for envelope in envelopes:
            self._notify(envelope)
        if isinstance(op, registry.ClaimName) and not envelopes and run.id not in self.publishers:
            self.publishers[run.id] = Publisher(run, nearest_publisher(self.publishers, run.id))

    def _notify(self, envelope: Envelope) -> None:
        if is_name_clash(envelope[1]):
            self.mailbox.appendleft((envelope, None))
            self.schedule()
        elif not log_unwanted_bounce(self.tree, envelope):
            self.backend.post(*envelope)

    def _deliver(self, holder: str, send: registry.SendByName) -> str | None:
        def receipt(refusal: Exception | None) -> None:
            if refusal:  # the sender may have hibernated by now
                self.wake()._notify(registry.bounce(send.sender, send.name, str(refusal)))

        if (address := self.backend.address_of(send.name)) is None:
            return registry.NO_SUCH_NAME
        receiver = address.process
        try:
            receiver.check_accepts(address.publisher.snapshot, send.message)
        except (NotRunning, TypeError) as error:
            return str(error)
        if len(receiver.mailbox) >= registry.MAX_UNREAD:
            return registry.MAILBOX_FULL
        receiver.post(holder, Cast(send.message), receipt)
        return None

    def kill(self) -> None:
        """Stop the run before returning, ahead of its unread messages."""
        self.tree.pending.clear()
        self.mailbox.appendleft(((self.tree.id, Stop()), None))
        self.drain(1)

    def on_drained(self) -> None:
        idle = self.backend.idle
        if self.tree.root.outcome:
            idle.pop(self, None)
            self.scheduler.post = lambda run, signal: None  # break the cycle, to free both at once
        elif not self.scheduler.running:
            idle[self] = None
            idle.move_to_end(self)
            if len(idle) > MAX_AWAKE and not self.backend.closing:
                idle.popitem(last=False)[0].hibernate()

    def hibernate(self) -> None:
        """Drop the parts that `wake` can rebuild, unless the run has work, children or a trace."""
        tree, scheduler = self.tree, self.scheduler
        busy = self._scheduled or self.can_advance() or self.callers or scheduler.busy
        if busy or self.run_tracer or len(tree.runs) > 1 or len(self.publishers) > 1:
            return
        self.root_publisher.snapshot = tree.root
        for frame in tree.root.frames:
            frame.timers, frame.work = frame.timers or EMPTY, frame.work or EMPTY
            frame.gates, frame.owed = frame.gates or EMPTY, frame.owed or EMPTY
        scheduler.post = self.backend.post  # so that a timer wakes the process
        recent = (sys.intern(str(transition)) for transition in self._recent.get(tree.id, ()))
        self._hibernated = scheduler if scheduler.timers else None, *recent
        self.publishers = EMPTY  # another thread may still look up a child that has just ended
        del self.tree, self.mailbox, self.callers, self.scheduler, self._recent, self._deferred

    def wake(self) -> Self:
        if self._hibernated:
            (scheduler, *recent), self._hibernated = self._hibernated, None
            self.tree = RunTree(self.machine, root := self.root_publisher.snapshot)
            self.publishers = {root.id: self.root_publisher}
            self._recent = {root.id: deque(recent, RECENT)}
            self.mailbox, self.callers, self._deferred = deque(), {}, []
            self.scheduler = scheduler or TaskScheduler(self.host, self.post)
        return self


class MemoryAddress(Address):
    """The address of a run in memory. With `name`, it moves on to later runs of that name."""

    __slots__ = ("_name", "_process", "_publisher", "host")

    def __init__(self, process: MemoryProcess, id: str, name: str | None = None) -> None:
        self._process, self._name, self.host = process, name, process.host
        self._publisher = process.publishers[id] if SEPARATOR in id else process.root_publisher

    @property
    def publisher(self) -> Publisher:
        name = self._name
        if name and self._publisher.outcome and (later := self._process.backend.address_of(name)):
            self._process, self._publisher = later._process, later._publisher
        return self._publisher

    @property
    def process(self) -> MemoryProcess:
        return self._process.wake()

    @property
    def root_machine(self) -> AnyMachine:
        return self._process.machine

    @property
    def outcome(self) -> Done | Failed | None:
        return self.publisher.snapshot.outcome

    async def call(self, message: object, id: str | None) -> Done | Failed:
        publisher, process = self.publisher, self._process.wake()
        if earlier := process.earlier_answer(publisher, id):
            return await asyncio.shield(earlier)
        process.check_accepts(run := publisher.snapshot, message)
        caller = Caller(next(process.backend.call_ids), run.id)
        answer: ReplyFuture = self.host.loop.create_future()
        process.callers[caller.id] = answer
        answer.add_done_callback(lambda _: process.callers.pop(caller.id))
        process.post(run.id, Call(message, caller))
        process.remember(publisher, id, answer)
        return await (answer if id is None else asyncio.shield(answer))

    async def send(self, event: Cast | Info, id: str | None) -> None:
        """Post a message. With an id or near a limit, wait until it is taken or refused."""
        publisher, process = self.publisher, self._process.wake()
        if id is None or (answer := process.earlier_answer(publisher, id)) is None:
            process.check_accepts(run := publisher.snapshot, event.message)
            if id is None and not process.is_behind(run.id):
                process.post(run.id, event)
                return
            answer = process.post_with_receipt(run.id, event)
            process.remember(publisher, id, answer)
        unwrap(await asyncio.shield(answer))

    async def waiting(self) -> list[Approval | Question]:
        id = self.id  # read first, since this may move the address to a later run
        return self.process.tree.waiting(id)

    async def decide(self, approval: str, decision: Decision | UserAnswer) -> None:
        if outcome := self.process.tree.root.outcome:
            raise not_running(self.id, outcome)
        signal = Decide(work_id_of(approval), decision)
        unwrap(await self.process.post_with_receipt(parent_of(approval), signal))

    async def ended(self) -> Done | Failed:
        return await self.publisher.ended()

    async def stop(self, within: Duration | None) -> None:
        publisher, id, process = self.publisher, self.id, self.process
        process.post(id, self.leave_signal(within))
        await publisher.ended(reports_error=False)
        await wait_cancelled(process.wake().scheduler.tasks_of(id))

    def stream(self, backlog: int) -> Stream:
        return self.publisher.subscribe(backlog)
