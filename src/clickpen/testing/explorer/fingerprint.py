"""Hashes a simulation, so that two which differ only in ids and in the time of day are equal.

A value is hashed as its shape, with holes where it has ids or times. Shapes and holes are cached by
the value's identity, so a step hashes only what is new, such as one node of a chain. The holes are
filled last: ids by their order of appearance, and times as distances from now.

The explorer's clock starts at `EPOCH`, so a float is recognised as a time by its size. Mutable
values are copied on the way, so that `first_changed` can detect a change in place.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Container, Iterable
from enum import Enum
from operator import attrgetter
from typing import Any, TypeAlias

from clickpen.core.approvals import Approval
from clickpen.core.errors import error_to_parts
from clickpen.core.events import Caller
from clickpen.core.numpy_values import array_fields, is_array
from clickpen.core.questions import Question
from clickpen.core.record import Record
from clickpen.core.sequence import Seq
from clickpen.core.snapshot import SEPARATOR, Snapshot, Task, Timer
from clickpen.core.storable import fields_of
from clickpen.core.typecheck import is_model
from clickpen.store.codec import is_frozen
from clickpen.testing.simulation import ROOT, Simulation

GetParts: TypeAlias = Callable[[Any], Iterable[Any]]
Copy: TypeAlias = tuple[Any, GetParts, list[Any]]  # a value, its parts function, and its old parts

EPOCH = 2e9  # in May 2033
_TIME_RANGE = EPOCH - 1e8, EPOCH + 2e9
_ID_PREFIX = ROOT + SEPARATOR
# An id is that of a run or its work, with or without the root's name, or that of a sample call.
_ID = re.compile(f"(?:{ROOT})?((?:{SEPARATOR}[0-9]+)+|call_[0-9]+_[0-9]+)")
_ATOMS = {None: ("None",), True: ("True",), False: ("False",)}
_CALLER_PREFIX = f"{_ID_PREFIX}0{SEPARATOR}"
MAX_CACHED = 200_000  # values


def _entries(value: dict[Any, Any]) -> list[Any]:
    return [*value, *value.values()]


_PARTS: dict[type, GetParts] = {
    tuple: tuple,
    list: list,
    dict: _entries,
    set: lambda items: sorted(items, key=repr),
    frozenset: lambda items: sorted(items, key=repr),
    Caller: lambda c: (f"{c.run if c.consults else _ID_PREFIX + '0'}{SEPARATOR}{c.id}", c.run),
    Timer: attrgetter("due", "event"),
    Task: attrgetter(*(f.name for f in dataclasses.fields(Task) if f.name != "attempt")),
    Approval: attrgetter("name", "arguments", "why", "key"),
    Question: attrgetter("name", "text", "schema", "why", "key"),
}


class Hasher:
    """After `fingerprint`, `holes` has the ids and times, and `copies` has the mutable values."""

    def __init__(
        self,
        views: Callable[[type], GetParts | None] = lambda cls: None,
        record_parts: Callable[[Record], object] = lambda record: record,
        *,
        timed: bool = True,
        without_timers: Container[str] = (),
    ) -> None:
        """`without_timers` names the flows whose timers are left out."""
        self._without_timers = without_timers
        self._views, self._record_parts, self._timed = views, record_parts, timed
        self.holes: list[str | float] = []
        self.copies: list[Copy] = []
        self._cache: dict[int, tuple[Any, int, list[str | float], list[Copy]]] = {}
        self._layouts: dict[type, tuple[GetParts | None, bool]] = {}

    def fingerprint(self, sim: Simulation, extra: object = None) -> int:
        self.reset()
        shape: list[Any] = [self.shape(extra), sim.claimed]
        exact_ids = bool(sim.mailbox)  # Queued signals hold ids as ints, which cannot be renamed.
        for run in sim.runs.values():
            shape.append(self._hash_run(run))
            exact_ids = exact_ids or bool(run.life and run.life.held)
        for id, message in sim.calls.items():
            self.holes.append(f"{_CALLER_PREFIX}{id}")
            shape.append(self.shape(message))
        if sim.effected:
            shape.append(self.shape(sim.effected))
        if exact_ids:
            shape += [self.shape(sim.undelivered), *(t.timer.id for t in sim.timers())]
            shape += [hole for hole in self.holes if type(hole) is str]
        ids: dict[str, int] = {}
        for hole in self.holes:  # Numbers are doubled, because hash(-1) == hash(-2).
            if isinstance(hole, str):
                shape.append(ids.setdefault(hole, len(ids)))
            elif self._timed:
                shape.append(2 * round((hole - sim.now) * 1e4))
        return hash(tuple(shape))

    def forgotten_calls(self, sim: Simulation) -> list[Any]:
        """After `fingerprint`, return the unanswered calls whose callers no snapshot holds."""
        count = self.holes.count
        return [call for id, call in sim.calls.items() if count(f"{_CALLER_PREFIX}{id}") == 1]

    def reset(self) -> None:
        if len(self._cache) > MAX_CACHED:
            self._cache = {}
        self.holes, self.copies = [], []

    def _hash_run(self, run: Snapshot) -> int:
        shape, holes, id = self.shape, self.holes, run.id + SEPARATOR
        holes.append(run.id)
        parts = [shape(run.context), run.name, len(run.frames)]
        if run.outcome or run.life or run.deadline:
            parts += shape(run.outcome), shape(run.life), shape(run.deadline)
        if run.record:
            parts.append(shape(self._record_parts(run.record)))
        for frame in run.frames:
            parts += shape(frame.place), frame.modules, shape(frame.state), shape(frame.data)
            parts += shape(frame.postponed), len(frame.work), len(frame.gates), len(frame.owed)
            for table in (frame.work, frame.gates):
                for number, item in table.items():
                    holes.append(f"{id}{number}")
                    parts.append(shape(item))
            for caller, poll in frame.owed.items():
                parts += shape(caller), shape(poll)
            for slot in () if frame.place.flow in self._without_timers else sorted(frame.timers):
                parts += shape(slot), shape(frame.timers[slot])
        return hash(tuple(parts))

    def shape(self, value: Any) -> Any:
        cls = type(value)
        if cls is str:
            if SEPARATOR not in value and "call_" not in value:
                return value
            self.holes += [ROOT + id for id in _ID.findall(value)]
            return _ID.sub(SEPARATOR, value), ROOT
        if value is None or cls is bool:
            return _ATOMS[value]
        if cls is int:
            return 2 * value
        if cached := self._cache.get(id(value)):
            self.holes += cached[2]
            self.copies += cached[3]
            return cached[1]
        if cls is float:
            if not _TIME_RANGE[0] < value < _TIME_RANGE[1]:
                return repr(value), "float"
            self.holes.append(value)
            return ("time",)
        holes, copies = len(self.holes), len(self.copies)
        shape = hash(self._sequence_shape(value) if cls is Seq else self._record_shape(value, cls))
        self._cache[id(value)] = value, shape, self.holes[holes:], self.copies[copies:]
        return shape

    def _record_shape(self, value: Any, cls: type) -> tuple[Any, ...]:
        if cls not in self._layouts:
            view = self._views(cls)
            self._layouts[cls] = (view, True) if view else _layout(cls)
        parts, frozen = self._layouts[cls]
        if parts is None:
            return cls, repr(value)
        items = parts(value)
        if not frozen:
            self.copies.append((value, parts, items := list(items)))
        return cls, *map(self.shape, items)

    def _sequence_shape(self, seq: Seq[Any]) -> tuple[Any, ...]:
        if not seq:
            return (Seq,)
        uncached, before = [], seq._before
        while before and id(before) not in self._cache:
            uncached.append(before)
            before = before._before
        holes, copies = len(self.holes), len(self.copies)
        for node in reversed(uncached):  # Oldest first, so that none of them recurses.
            self.shape(node)
            del self.holes[holes:], self.copies[copies:]
        return self.shape(seq._before), self.shape(seq._last)


def _layout(cls: Any) -> tuple[GetParts | None, bool]:
    """Return a function that lists an instance's parts, and True if the class is immutable."""
    if cls in _PARTS:
        return _PARTS[cls], cls not in (list, dict, set)
    if issubclass(cls, BaseException):
        return _error_parts, True
    if issubclass(cls, tuple | list | dict | set) and not issubclass(cls, Enum):
        return _layout(next(base for base in cls.__mro__ if base in _PARTS))
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
        padding = ["__class__.__name__"] * (2 - len(names))  # Two names make it return a tuple.
        return attrgetter(*names, *padding), is_frozen(cls)
    if is_model(cls):
        return (lambda model: _entries(fields_of(model))), is_frozen(cls)
    if is_array(cls):  # Its `repr` leaves items out.
        return (lambda array: array_fields(array).values()), False
    return None, True


def _error_parts(error: BaseException) -> list[Any]:
    args, attributes = error_to_parts(error)
    return [str(error), *args, *_entries(attributes)]


def first_changed(copies: list[Copy]) -> Any:
    for value, parts, before in copies:
        if list(parts(value)) != before:
            return value
    return None
