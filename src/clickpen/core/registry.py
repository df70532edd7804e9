"""The rules for names, sends by name, bounces and monitors, which every backend shares.

`operation` turns an effect into an operation, and `apply` turns that into the signals to post.
A backend supplies only the storage and the delivery. Temporal's storage is asynchronous, so it
matches on the operations itself and builds its signals with the functions below `apply`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, assert_never

from clickpen.core import effects
from clickpen.core.blueprint import blueprint
from clickpen.core.errors import NameTaken, format_error
from clickpen.core.events import Done, Down, Failed, Info, Undelivered
from clickpen.core.lifecycle import suspension
from clickpen.core.run_tree import Envelope, RunTree
from clickpen.core.signals import Finished, Stop
from clickpen.core.snapshot import SEPARATOR, Snapshot, parent_of
from clickpen.core.step_state import work_id_of

NO_SUCH_NAME = "no run has that name"
MAX_UNREAD = 10_000  # messages in a mailbox, past which a send by name bounces
MAILBOX_FULL = f"{MAX_UNREAD:,} messages wait in its mailbox"


@dataclass(frozen=True, slots=True)
class ClaimName:
    run: str
    name: str


@dataclass(frozen=True, slots=True)
class SendByName:
    sender: str
    name: str
    message: Any  # in an outbox, the JSON of its `Cast`


@dataclass(frozen=True, slots=True)
class AddMonitor:
    key: str  # "RUN~ID", of the monitoring run and its work
    name: str


@dataclass(frozen=True, slots=True)
class RemoveMonitor:
    key: str
    name: str


@dataclass(frozen=True, slots=True)
class ReportDown:
    run: str
    down: Down
    release: bool  # False for a supervised child, which keeps its name until its final end


Operation: TypeAlias = ClaimName | SendByName | AddMonitor | RemoveMonitor | ReportDown


class NameStore(Protocol):
    def lookup(self, name: str, lock: bool = False) -> str | None:
        """Return the holder's id. With `lock`, the holder cannot end before the commit."""

    def claim(self, name: str, run: str) -> bool: ...
    def release(self, name: str) -> None: ...
    def add_monitor(self, name: str, key: str) -> None: ...
    def remove_monitor(self, name: str, key: str) -> None: ...
    def pop_monitors(self, name: str) -> Iterable[str]: ...


@dataclass(slots=True)
class MemoryNames:
    holders: dict[str, str] = field(default_factory=dict)
    monitors: dict[str, dict[str, None]] = field(default_factory=dict)

    def lookup(self, name: str, lock: bool = False) -> str | None:
        return self.holders.get(name)

    def claim(self, name: str, run: str) -> bool:
        return self.holders.setdefault(name, run) == run

    def release(self, name: str) -> None:
        del self.holders[name]

    def add_monitor(self, name: str, key: str) -> None:
        self.monitors.setdefault(name, {})[key] = None

    def remove_monitor(self, name: str, key: str) -> None:
        self.monitors.get(name, {}).pop(key, None)

    def pop_monitors(self, name: str) -> Iterable[str]:
        return self.monitors.pop(name, ())


def initial_names(tree: RunTree) -> dict[str, str]:
    """Return the holders after the first advance. A run starts only if it can claim them all."""
    holders: dict[str, str] = {}
    for run in tree.runs.values():
        if run.name and holders.setdefault(run.name, run.id) != run.id:
            raise name_taken(run.name)
    return holders


def operation(run: Snapshot, effect: effects.Effect) -> Operation | None:
    match effect:
        case effects.Register(name):
            return ClaimName(run.id, name)
        case effects.SendTo(name, message):
            return SendByName(run.id, name, message)
        case effects.Watch(id, name):
            return AddMonitor(f"{run.id}{SEPARATOR}{id}", name)
        case effects.Unwatch(id, name):
            return RemoveMonitor(f"{run.id}{SEPARATOR}{id}", name)
        case effects.Fall(outcome) | effects.End(outcome) if run.name:
            if (suspended := suspension(run.life)) and not suspended.parked:
                return None  # the run will resume from its last step, so it has not ended
            reason = format_error(outcome.error) if isinstance(outcome, Failed) else None
            return ReportDown(run.id, Down(run.name, reason), isinstance(effect, effects.End))
    return None


def apply(
    op: Operation, names: NameStore, deliver: Callable[[str, SendByName], str | None]
) -> Iterable[Envelope]:
    """Return the signals to post. `deliver` queues a send for its receiver, or returns why not."""
    match op:
        case ClaimName(run, name):
            if not names.claim(name, run):
                return [name_clash(run, name)]
        case SendByName(sender, name):
            holder = names.lookup(name)
            if reason := deliver(holder, op) if holder else NO_SUCH_NAME:
                return [bounce(sender, name, reason)]
        case AddMonitor(key, name):
            if not names.lookup(name, lock=True):
                return [down_signal(key, Down(name, NO_SUCH_NAME))]
            names.add_monitor(name, key)
        case RemoveMonitor(key, name):
            names.remove_monitor(name, key)
        case ReportDown(run, down, release):
            if names.lookup(down.name, lock=True) == run:  # else it lost a clash for the name
                if release:
                    names.release(down.name)
                return (down_signal(key, down) for key in names.pop_monitors(down.name))
        case _:
            assert_never(op)
    return []


def name_taken(name: str) -> NameTaken:
    return NameTaken(f"the name {name!r} is taken")


def name_clash(run: str, name: str) -> Envelope:
    """Return the signal that stops a child. It must arrive before the child's tasks start."""
    return run, Stop(name_taken(name))


def down_signal(key: str, down: Down) -> Envelope:
    return parent_of(key), Finished(work_id_of(key), Done(down))


def bounce(sender: str, name: str, reason: str) -> Envelope:
    return sender, Info(Undelivered(name, reason))


def unwanted_bounce(tree: RunTree, envelope: Envelope) -> Undelivered | None:
    """Return the notice if this is a bounce that its run does not accept, and so must not get."""
    match envelope:
        case sender, Info(Undelivered() as notice):
            run, members = tree.runs.get(sender), blueprint(tree.machine).machines
            frames = run.frames if run and not run.outcome else ()
            if not any(members[frame.place.flow].accepts(notice) for frame in frames):
                return notice
    return None
