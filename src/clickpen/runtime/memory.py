"""Runs that live in memory alone: their registry, and how a `Ref` reaches them."""

from __future__ import annotations

import asyncio
import contextlib
from collections import OrderedDict
from datetime import timedelta
from functools import partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from clickpen import tracing
from clickpen.core import effects
from clickpen.core.approvals import Approval, Decision
from clickpen.core.blueprint import blueprint
from clickpen.core.draft import number
from clickpen.core.errors import NameTaken, NotRunning, Overloaded, explain
from clickpen.core.events import Call, Caller, Cast, Done, Down, Failed, Info, Undelivered
from clickpen.core.family import Deed, Family
from clickpen.core.life import not_running, suspension
from clickpen.core.machine import AnyMachine
from clickpen.core.routing import MAX_POSTPONED, turned_away, was_turned_away
from clickpen.core.signals import Decide, Finished, Leave, Signal, Stop, Withdrawn
from clickpen.core.snapshot import Snapshot, parent_of, root_of
from clickpen.core.supervisor import grace
from clickpen.runtime.dozing import doze, wake
from clickpen.runtime.feed import Feed, Stream, unwrap
from clickpen.runtime.host import Host, outlast
from clickpen.runtime.logs import about, about_run, log
from clickpen.runtime.process import Process

Answer: TypeAlias = asyncio.Future[Done | Failed]

BUSY = 1_000  # with this many unread, a sender that can wait does so
FULL = 10_000  # and with this many, one that cannot is refused
AWAKE = 100  # idle runs that keep all their parts
REMEMBERED = 10_000  # ids of messages, for each run


class Memory:
    """The runs of a runtime that has no store."""

    def __init__(self, host: Host) -> None:
        self.host = host
        self.names: dict[str, str] = {}
        self.watches: dict[str, dict[tuple[str, int], None]] = {}
        self.idle: OrderedDict[InMemory, None] = OrderedDict()  # and not yet dozing

    async def start(self, family: Family, first: list[Deed], input: object) -> Local:
        if family.id in self.host.processes:
            raise ValueError(f"a run with the id {family.id!r} is running already")
        named: dict[str, Snapshot] = {}
        for run in family.runs.values():
            if run.name in self.names or run.name in named:
                raise NameTaken(f"the name {run.name!r} is taken")
            if run.name:
                named[run.name] = run
        process = InMemory(self, family)
        for name, run in named.items():  # now, so that the next line can look them up
            process.by_name(run, effects.Register(name))
        owed = []
        for run, effect in first:
            if isinstance(effect, effects.Watch) and effect.name in self.names:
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
            process = self.host.processes[root_of(id := self.names[name])]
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
        names, watches = self.memory.names, self.memory.watches
        match effect:
            case effects.Register(name) if names.setdefault(name, run.id) != run.id:
                stop = Stop(NameTaken(f"the name {name!r} is taken"))
                self.mailbox.appendleft(((run.id, stop), None))
                self.schedule()
            case effects.Register() if run.id not in self.feeds:
                self.feeds[run.id] = Feed(run, self.feed_of(run.id))
            case effects.SendTo(name, message):
                self._send(run, name, message)
            case effects.Watch(id, name) if name in names:
                watches.setdefault(name, {})[run.id, id] = None
            case effects.Watch(id, name):
                self.post(run.id, Finished(id, Done(nobody(name))))
            case effects.Unwatch(id, name) if name in watches:
                watches[name].pop((run.id, id), None)
            case effects.Fall(outcome) | effects.End(outcome) if (
                names.get(run.name or "") == run.id
            ):
                assert run.name
                if down := downfall(run, outcome):
                    for watcher, id in watches.pop(run.name, ()):
                        self.memory.post(watcher, Finished(id, Done(down)))
                if isinstance(effect, effects.End):
                    del names[run.name]

    def _send(self, sender: Snapshot, name: str, message: object) -> None:
        receipt = partial(self._bounce, sender, name)
        try:
            if (to := self.memory.named(name)) is None:
                raise NotRunning("no run has that name")
            to.admit(message)
            if len(to.process.mailbox) >= FULL:
                raise Overloaded(f"{FULL:,} messages wait in its mailbox")
        except (NotRunning, Overloaded, TypeError) as error:
            receipt(error)
        else:
            to.process.post(to.id, Cast(message), receipt)

    def _bounce(self, sender: Snapshot, name: str, error: Exception | None) -> None:
        if error and is_told(self.family, sender.id, notice := Undelivered(name, str(error))):
            self.post(sender.id, Info(notice))


class Dozing(InMemory):
    """Most of its parts are gone. To ask for one makes it an `InMemory` again."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        wake(self, InMemory)
        return object.__getattribute__(self, name)


def is_told(family: Family, sender: str, notice: Undelivered) -> bool:
    """Whether a run wants to know that what it sent by name did not arrive. If not, log it."""
    run, members = family.runs.get(sender), blueprint(family.machine).members
    if run and not run.outcome and any(members[f.place.flow].accepts(notice) for f in run.frames):
        return True
    log.warning(
        "what the run %r sent to %r was not delivered: %s",
        sender,
        notice.name,
        notice.reason,
        extra=about_run(family.machine, run) if run else about(sender),
    )
    return False


def nobody(name: str) -> Down:
    return Down(name, "no run has that name")


def downfall(run: Snapshot, outcome: Done | Failed) -> Down | None:
    """What monitors are told. A run that will go on from its last step has not ended."""
    assert run.name
    if (suspended := suspension(run.life)) and not suspended.parked:
        return None
    return Down(run.name, explain(outcome.error) if isinstance(outcome, Failed) else None)


class Local:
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
    def id(self) -> str:
        return self.feed.snapshot.id

    @property
    def machine(self) -> AnyMachine:
        flow = self.feed.snapshot.frames[0].place.flow
        return blueprint(self.process.family.machine).members[flow].machine

    @property
    def state(self) -> Any:
        return self.feed.snapshot.state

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
            with contextlib.suppress(asyncio.InvalidStateError):  # the sender has given up
                taken.set_result(turned_away(error) if error else Done())

        self.process.post(run, signal, receipt)
        return taken

    async def ended(self) -> Done | Failed:
        return await self.feed.ended()

    async def stop(self, within: float | timedelta | None) -> None:
        feed, id, process = self.feed, self.id, self.process
        if feed.snapshot.life:
            raise ValueError(f"{id!r} is supervised: call its supervisor with RemoveChild(name)")
        process.post(id, Leave(grace(self.machine, within)))
        await feed.ended(heeding=False)
        await outlast(process.crew.tasks_of(id))

    def stream(self, backlog: int) -> Stream:
        return self.feed.subscribe(backlog)
