"""One number for each situation, the same for two that differ only in ids and in the time of day.

A value is hashed as its shape, with holes where it has ids or times. Both are remembered by the
value's identity, so a step costs only what is new: one node of a chain, not the chain. The holes
are filled last: ids by their order of appearance, and times as distances from now.

The explorer's clock starts at `EPOCH`, so a time is known by its size wherever a machine keeps it.
Whatever could be changed in place is copied, and `changed` later says whether it was.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable
from enum import Enum
from operator import attrgetter
from typing import Any, TypeAlias

from clickpen.core.approvals import Approval
from clickpen.core.events import Caller
from clickpen.core.sequence import Seq
from clickpen.core.snapshot import SEPARATOR, Snapshot, Task, Timer
from clickpen.core.storable import is_model
from clickpen.store.codec import fields_of, is_frozen
from clickpen.testing.simulation import ROOT, Simulation

Parts: TypeAlias = Callable[[Any], Iterable[Any]]
Copy: TypeAlias = tuple[Any, Parts, list[Any]]  # a value, how to list its parts, and those

EPOCH = 2e9  # in May 2033
_TIMES = EPOCH - 1e8, EPOCH + 2e9
_MARK = ROOT + SEPARATOR
_ID = re.compile(f"{ROOT}(?:{SEPARATOR}[0-9]+)+")
_ATOMS = {None: ("None",), True: ("True",), False: ("False",)}
MAX_REMEMBERED = 200_000  # values


def _entries(value: dict[Any, Any]) -> list[Any]:
    return [*value, *value.values()]


_PARTS: dict[type, Parts] = {
    tuple: tuple,
    list: list,
    dict: _entries,
    set: lambda items: sorted(items, key=repr),
    frozenset: lambda items: sorted(items, key=repr),
    Caller: lambda c: (f"{c.run if c.consults else _MARK + '0'}{SEPARATOR}{c.id}", c.run),
    Timer: attrgetter("due", "event"),
    Task: attrgetter(*(f.name for f in dataclasses.fields(Task) if f.name != "attempt")),
    Approval: attrgetter("name", "arguments", "why", "key"),
}


class Fingerprints:
    """After `of`, `holes` has the ids and times that it met, and `copies` the mutable values."""

    def __init__(self) -> None:
        self.holes: list[str | float] = []
        self.copies: list[Copy] = []
        self._known: dict[int, tuple[Any, int, list[str | float], list[Copy]]] = {}
        self._forms: dict[type, tuple[Parts | None, bool]] = {}

    def of(self, world: Simulation, extra: object = None) -> int:
        self.reset()
        shape: list[Any] = [self.shape(extra)]
        numbered = bool(world.post)  # so that it holds ids which cannot be told from numbers
        for run in world.runs.values():
            shape.append(self._run(run))
            numbered = numbered or bool(run.life and run.life.held)
        for id, message in world.calls.items():
            self.holes.append(f"{_MARK}0{SEPARATOR}{id}")
            shape.append(self.shape(message))
        if numbered:
            shape += [self.shape(world.post), *(t.timer.id for t in world.timers())]
            shape += [hole for hole in self.holes if type(hole) is str]
        ids: dict[str, int] = {}
        for hole in self.holes:  # doubled, since -1 hashes as -2 does
            if isinstance(hole, str):
                shape.append(ids.setdefault(hole, len(ids)))
            else:
                shape.append(2 * round((hole - world.now) * 1e4))
        return hash(tuple(shape))

    def forgotten(self, world: Simulation) -> list[Any]:
        """After `of`: the calls that wait, and whose callers the snapshots no longer hold."""
        named = ((f"{_MARK}0{SEPARATOR}{id}", message) for id, message in world.calls.items())
        return [message for caller, message in named if self.holes.count(caller) == 1]

    def reset(self) -> None:
        if len(self._known) > MAX_REMEMBERED:
            self._known = {}
        self.holes, self.copies = [], []

    def _run(self, run: Snapshot) -> int:
        shape, holes, id = self.shape, self.holes, run.id + SEPARATOR
        holes.append(run.id)
        parts = [shape(run.context), run.name, len(run.frames)]
        if run.outcome or run.life or run.deadline:
            parts += shape(run.outcome), shape(run.life), shape(run.deadline)
        for frame in run.frames:
            parts += shape(frame.place), frame.modules, shape(frame.state), shape(frame.data)
            parts += shape(frame.postponed), len(frame.work), len(frame.gates), len(frame.owed)
            for table in (frame.work, frame.gates):
                for number, item in table.items():
                    holes.append(f"{id}{number}")
                    parts.append(shape(item))
            for caller, poll in frame.owed.items():
                parts += shape(caller), shape(poll)
            for slot in sorted(frame.timers):
                parts += shape(slot), shape(frame.timers[slot])
        return hash(tuple(parts))

    def shape(self, value: Any) -> Any:
        cls = type(value)
        if cls is str:
            if _MARK not in value:
                return value
            self.holes += _ID.findall(value)
            return _ID.sub(SEPARATOR, value), ROOT
        if value is None or cls is bool:
            return _ATOMS[value]
        if cls is int:
            return 2 * value
        if known := self._known.get(id(value)):
            self.holes += known[2]
            self.copies += known[3]
            return known[1]
        if cls is float:
            if not _TIMES[0] < value < _TIMES[1]:
                return repr(value), "float"
            self.holes.append(value)
            return ("time",)
        holes, copies = len(self.holes), len(self.copies)
        found = hash(self._sequence(value) if cls is Seq else self._record(value, cls))
        self._known[id(value)] = value, found, self.holes[holes:], self.copies[copies:]
        return found

    def _record(self, value: Any, cls: type) -> tuple[Any, ...]:
        parts, frozen = self._forms.get(cls) or self._forms.setdefault(cls, _form(cls))
        if parts is None:
            return cls, repr(value)
        items = parts(value)
        if not frozen:
            self.copies.append((value, parts, items := list(items)))
        return cls, *map(self.shape, items)

    def _sequence(self, seq: Seq[Any]) -> tuple[Any, ...]:
        if not seq:
            return (Seq,)
        fresh, before = [], seq._before
        while before and id(before) not in self._known:
            fresh.append(before)
            before = before._before
        holes, copies = len(self.holes), len(self.copies)
        for node in reversed(fresh):  # oldest first, so that none of them recurses
            self.shape(node)
            del self.holes[holes:], self.copies[copies:]
        return self.shape(seq._before), self.shape(seq._last)


def _form(cls: Any) -> tuple[Parts | None, bool]:
    """How to list the parts of a class's instances, and whether those stay the same for life."""
    if cls in _PARTS:
        return _PARTS[cls], cls not in (list, dict, set)
    if issubclass(cls, BaseException):  # a runtime may add to one, so only its words count
        return (lambda error: (str(error),)), True
    if issubclass(cls, tuple | list | dict | set) and not issubclass(cls, Enum):
        return _form(next(base for base in cls.__mro__ if base in _PARTS))
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
        return attrgetter(*names, *["__class__.__name__"] * (2 - len(names))), is_frozen(cls)
    if is_model(cls):
        return (lambda model: _entries(fields_of(model))), is_frozen(cls)
    return None, True


def changed(copies: list[Copy]) -> Any:
    """The first of these values that is no longer as it was, if any."""
    for value, parts, before in copies:
        if list(parts(value)) != before:
            return value
    return None
