"""Runs that live in memory alone: their registry, and how a `Ref` reaches them."""

from __future__ import annotations

import asyncio
import contextlib
from collections import OrderedDict
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from clickpen import tracing
from clickpen.core import effects, registry
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.draft import number
from clickpen.core.errors import NotRunning
from clickpen.core.events import Call, Caller, Cast, Done, Failed, Info
from clickpen.core.family import Deed, Family, Letter
from clickpen.core.life import is_name_clash, not_running
from clickpen.core.machine import AnyMachine
from clickpen.core.routing import MAX_POSTPONED, turned_away, was_turned_away
from clickpen.core.signals import Decide, Leave, Signal, Withdrawn
from clickpen.core.snapshot import Snapshot, parent_of, root_of
from clickpen.core.supervisor import grace
from clickpen.runtime.dozing import doze, wake
from clickpen.runtime.feed import Answer, Feed, Stream, settle, unwrap
from clickpen.runtime.host import Host, outlast
from clickpen.runtime.logs import log_unwanted_bounce
from clickpen.runtime.process import Process
from clickpen.runtime.ref import Address

BUSY = 1_000  # with this many unread, a sender that can wait does so
AWAKE = 100  # idle runs that keep all their parts
REMEMBERED = 10_000  # ids of messages, for each run


class Memory:
    """The runs of a runtime that has no store."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.names = registry.MemoryNames()
        self.idle: OrderedDict[InMemory, None] = OrderedDict()  # and not yet dozing

    async def start(self, family: Family, first: list[Deed], input: object, now: float) -> Local:
        if family.id in self.host.processes:
            raise ValueError(f"a run with the id {family.id!r} is running already")
        named = registry.initial_names(family)
        for name in named:
            if self.names.lookup(name):
                raise registry.name_taken(name)
        process = InMemory(self, family)
        for name, id in named.items():  # now, so that the next line can look them up
            process.by_name(family.runs[id], effects.Register(name))
        owed = []
        for run, effect in first:
            if isinstance(effect, effects.Watch) and self.names.lookup(effect.name):
                process.by_name(run, effect)  # and so that it cannot end one unseen
            else:
                owed.append((run, effect))
        process.owe(owed)
        return Local(process, family.id)

    async def get(self, id: str, machine: AnyMachine | None) -> Local:
        if not isinstance(process := self.host.processes.get(id), InMemory):
            raise LookupError(f"there is no run {id!r}. Without a store, one that ends is gone")
        return Local(process, id)

    async def find(self, name: str, machine: AnyMachine | None = None) -> Local | None:
        return self.named(name)

    def named(self, name: str) -> Local | None:
        with contextlib.suppress(KeyError):  # at any step: another thread may read a `Ref`
            process = self.host.processes[root_of(id := self.names.holders[name])]
            assert isinstance(process, InMemory)
            return Local(process, id, name)
        return None

    def post(self, run: str, signal: Signal) -> None:
        if process := self.host.processes.get(root_of(run)):
            process.post(run, signal)

    async def close(self) -> None:
        """Stop every run, the latest first, after the messages that it has been sent."""
        processes = list(reversed(self.host.processes.values()))
        try:
            for process in processes:
                process.post(process.family.id, Leave(grace(process.family.machine, None)))
                process.drain(len(process.mailbox))
            for process in processes:
                await process.feeds[process.family.id].ended(heeding=False)
        finally:
            for process in list(self.host.processes.values()):
                process.kill()


class InMemory(Process):
    __slots__ = ("kept", "memory", "seen")

    def __init__(self, memory: Memory, family: Family) -> None:
        super().__init__(memory.host, family, tracing.trail_of(family))
        self.memory = memory
        self.kept: Any = None  # while it dozes
        # By the message's id. The key is weak, so they last while a reference to that run does.
        self.seen: WeakKeyDictionary[Feed, OrderedDict[str, Answer]] | None = None

    def rest(self) -> None:
        idle = self.memory.idle
        if self.family.root.outcome:
            idle.pop(self, None)
            self.crew.disband()
        elif not self.crew.running:
            idle[self] = None
            idle.move_to_end(self)
            if len(idle) > AWAKE:
                doze(idle.popitem(last=False)[0], Dozing)

    def recall(self, run: Feed, id: str | None) -> Answer | None:
        seen = self.seen.get(run) if self.seen else None
        return seen.get(id) if seen and id else None

    def remember(self, run: Feed, id: str | None, answer: Answer) -> None:
        """Keep a message's answer for its resends, unless it turns out not to have been read."""
        if id is None:
            return
        self.seen = self.seen or WeakKeyDictionary()
        seen = self.seen.setdefault(run, OrderedDict())
        seen[id] = answer
        if len(seen) > REMEMBERED:
            seen.popitem(last=False)
        answer.add_done_callback(lambda _: was_turned_away(answer.result()) and seen.pop(id, None))

    def respond(self, caller: Caller, outcome: Done | Failed) -> None:
        """A child that passed this call on is told, or it would keep track of it for ever."""
        super().respond(caller, outcome)
        home = self.host.processes.get(root_of(caller.run))
        called = home.family.runs.get(caller.run) if home else None
        if called and any(caller in frame.owed for frame in called.frames):
            self.memory.post(caller.run, Withdrawn(caller))

    def by_name(self, run: Snapshot, effect: effects.Effect) -> None:
        if (op := registry.operation(run, effect)) is None:
            return
        letters = registry.apply(op, self.memory.names, self._deliver)
        for letter in letters:
            self._notify(letter)
        if isinstance(op, registry.ClaimName) and not letters and run.id not in self.feeds:
            self.feeds[run.id] = Feed(run, self.feed_of(run.id))

    def _notify(self, letter: Letter) -> None:
        if is_name_clash(letter[1]):
            self.mailbox.appendleft((letter, None))
            self.schedule()
        elif not log_unwanted_bounce(self.family, letter):
            self.memory.post(*letter)

    def _deliver(self, holder: str, send: registry.SendByName) -> str | None:
        def receipt(refusal: Exception | None) -> None:
            if refusal:
                self._notify(registry.bounce(send.sender, send.name, str(refusal)))

        if (to := self.memory.named(send.name)) is None:
            return registry.NOBODY
        try:
            to.admit(send.message)
        except (NotRunning, TypeError) as error:
            return str(error)
        if len(to.process.mailbox) >= registry.MAX_UNREAD:
            return registry.MAILBOX_FULL
        to.process.post(holder, Cast(send.message), receipt)
        return None


class Dozing(InMemory):
    """Most of its parts are gone. To ask for one makes it an `InMemory` again."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        wake(self, InMemory)
        return object.__getattribute__(self, name)


class Local(Address):
    """The address of a run in memory. With `follows`, of whichever run has that name."""

    __slots__ = ("_feed", "_follows", "host", "process")

    def __init__(self, process: InMemory, id: str, follows: str | None = None) -> None:
        self.process, self._feed, self._follows = process, process.feeds[id], follows
        self.host = process.host

    def _follow(self) -> InMemory:
        name = self._follows
        if name and self._feed.outcome and (heir := self.process.memory.named(name)):
            self.process, self._feed = heir.process, heir._feed
        return self.process

    @property
    def feed(self) -> Feed:
        self._follow()
        return self._feed

    @property
    def root_machine(self) -> AnyMachine:
        return self.process.family.machine

    @property
    def outcome(self) -> Done | Failed | None:
        return self.feed.snapshot.outcome

    def admit(self, message: object) -> None:
        run, family = self._feed.snapshot, self.process.family
        blueprint(family.machine).check_message(message, run.frames[0].place.flow)
        if outcome := run.outcome or family.runs[family.id].outcome:
            raise not_running(run.name or run.id, outcome)

    async def call(self, message: object, id: str | None) -> Done | Failed:
        process, run = self._follow(), self.id
        if earlier := process.recall(self._feed, id):
            return await asyncio.shield(earlier)
        self.admit(message)
        caller = Caller(next(self.host.calls), run)
        answer: Answer = self.host.loop.create_future()
        process.callers[caller.id] = answer
        answer.add_done_callback(lambda _: process.callers.pop(caller.id))
        process.post(run, Call(message, caller))
        process.remember(self._feed, id, answer)
        return await (answer if id is None else asyncio.shield(answer))

    async def send(self, event: Cast | Info, id: str | None) -> None:
        """With an id or near a limit, wait until the machine has it, and so learn of a refusal."""
        process, feed = self._follow(), self._feed
        if id is None or (taken := process.recall(feed, id)) is None:
            self.admit(event.message)
            if id is None and not self._is_behind():
                process.post(feed.snapshot.id, event)
                return
            taken = self._post(feed.snapshot.id, event)
            process.remember(feed, id, taken)
        unwrap(await asyncio.shield(taken))

    def _is_behind(self) -> bool:
        run, unread = self.process.family.runs[self._feed.snapshot.id], len(self.process.mailbox)
        waiting = len(run.life.held) if run.life else 0
        for frame in run.frames:
            waiting += frame.postponed._length
        return unread >= BUSY or waiting + unread >= MAX_POSTPONED

    async def approvals(self) -> list[Approval]:
        return self._follow().family.approvals(self.id)

    async def decide(self, approval: str, decision: Decision) -> None:
        if outcome := self.process.family.root.outcome:
            raise not_running(self.id, outcome)
        unwrap(await self._post(parent_of(approval), Decide(number(approval), decision)))

    def _post(self, run: str, signal: Signal) -> Answer:
        taken: Answer = self.host.loop.create_future()

        def receipt(error: Exception | None) -> None:
            settle(taken, turned_away(error) if error else Done())

        self.process.post(run, signal, receipt)
        return taken

    async def ended(self) -> Done | Failed:
        return await self.feed.ended()

    async def stop(self, within: float | timedelta | None) -> None:
        feed, id, process = self.feed, self.id, self.process
        process.post(id, self.leave_signal(within))
        await feed.ended(heeding=False)
        await outlast(process.crew.tasks_of(id))

    def stream(self, backlog: int) -> Stream:
        return self.feed.subscribe(backlog)
