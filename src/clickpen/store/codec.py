"""Snapshots, signals and a machine's values, to JSON and back, exactly.

`null`, booleans, numbers, strings and lists stand for themselves. Every other value is an object
with one key, the name of its class: `{"Morning": {"cups": 2}}`, `{"tuple": [1, 2]}`. A dict is
wrapped too, so no data can pass for a tag. A name is looked up only among the classes that the
machine declares: nothing is imported, and no constructor or validator of the user's is run again.
"""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, Flag
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias, get_args
from weakref import WeakKeyDictionary

from clickpen.core import signals, snapshot
from clickpen.core.blueprint import Blueprint, blueprint
from clickpen.core.declared import CONTAINERS, JSON_TYPES, Declared, is_text, unknown
from clickpen.core.errors import Unstorable
from clickpen.core.events import Undelivered
from clickpen.core.machine import AnyMachine
from clickpen.core.retry import Retry
from clickpen.core.updates import Emitted, Retrying
from clickpen.store.errors import Unreadable
from clickpen.store.objects import build, is_frozen, reader_of
from clickpen.store.scalars import SCALARS
from clickpen.store.tags import class_name, is_library_class, qualified_tag, short_tag

_ENGINE = {
    *get_args(signals.Signal),
    *(snapshot.Snapshot, snapshot.Frame, snapshot.Place, snapshot.Routed),
    *(snapshot.Task, snapshot.Job, snapshot.Timer, snapshot.Life, Retry),
    *(Emitted, Retrying, Undelivered),
}


REF = "$"  # the tag of a value that is written elsewhere

Refs: TypeAlias = Callable[[int], Any]


class Form(NamedTuple):
    """How the instances of one class are written."""

    tag: str
    contents: Callable[[Any], Any]  # a dict or list of values, or JSON if it is a `leaf`
    leaf: bool
    frozen: bool


class Codec:
    """Writes and reads the values of one machine's runs. With no machine, only built-in ones."""

    def __init__(self, machine: AnyMachine | None = None) -> None:
        self._declared = Declared() if machine is None else blueprint(machine).declared
        standard = {*SCALARS, *CONTAINERS, *_ENGINE}
        classes = {*standard, *self._declared.named}
        uses = Counter(map(short_tag, classes))
        self._names = {
            cls: short_tag(cls)
            if uses[short_tag(cls)] == 1 or cls in standard
            else qualified_tag(cls)
            for cls in classes
        }
        self._classes = {name: cls for cls, name in self._names.items()}
        self._forms: dict[type, Form] = {}
        if len(self._classes) < len(self._names):
            twice = Counter(self._names.values()).most_common(1)[0][0]
            raise Unstorable(f"the machine declares two classes called {twice}: rename one")

    def dumps(self, value: object) -> str:
        """JSON for a value, or `Unstorable`, which names the part that cannot be stored."""
        with writing():
            return compact(self._write(value, "the value"))

    def loads(self, text: str) -> Any:
        """The value that was written, or `Unreadable`, which names what no longer fits."""
        with reading():
            return self._read(json.loads(text))

    def _write(self, value: Any, where: str) -> Any:
        cls = type(value)
        if cls in JSON_TYPES and (cls is not float or math.isfinite(value)):
            return value
        if cls is list:
            return [self._write(item, where) for item in value]
        form = self._form(cls, where)
        contents = form.contents(value)
        if form.leaf:
            return {form.tag: contents}
        if type(contents) is list:
            return {form.tag: self._write(contents, where)}
        parts = contents.items()
        return {form.tag: {k: self._write(v, part_of(cls, k, where)) for k, v in parts}}

    def _form(self, cls: type, where: str) -> Form:
        if cls in self._forms:
            return self._forms[cls]
        if cls not in _ENGINE and not self._declared.knows(cls):
            raise unknown(cls, where, "events")
        leaf: Callable[[Any], Any] | None = None
        parts: Callable[[Any], Any] = list if cls in CONTAINERS else reader_of(cls)
        if cls in SCALARS:
            leaf = SCALARS[cls][0]
        elif issubclass(cls, Enum):
            leaf = attrgetter("value" if issubclass(cls, Flag) else "name")
        elif is_text(cls):
            leaf = str
        elif cls is dict:
            parts = _entries
        elif cls in (set, frozenset):
            parts = partial(sorted, key=self.dumps)
        frozen = bool(leaf) or is_frozen(cls)
        self._forms[cls] = Form(self._name(cls), leaf or parts, bool(leaf), frozen)
        return self._forms[cls]

    def _read(self, node: Any, refs: Refs | None = None, lenient: bool = False) -> Any:
        """If `lenient`, an object that no longer fits comes as a dict, an enum as its name."""
        if isinstance(node, list):
            return [self._read(item, refs, lenient) for item in node]
        if not isinstance(node, dict):
            return node
        ((name, contents),) = node.items()
        if name == REF and refs:
            return refs(contents)
        if isinstance(contents, dict):
            contents = {key: self._read(item, refs, lenient) for key, item in contents.items()}
        elif isinstance(contents, list):
            contents = self._read(contents, refs, lenient)
        try:
            return _make(self._classes.get(name) or self._find(name), contents)
        except Unreadable:
            if not lenient:
                raise
        return bare(contents)

    def _name(self, cls: type) -> str:
        """A class that no annotation names gets a name that no later declaration can take."""
        if cls not in self._names:
            self._names[cls] = short_tag(cls) if is_library_class(cls) else qualified_tag(cls)
        return self._names[cls]

    def _find(self, name: str) -> type:
        """The class for a name that is not in the table: a subclass, or one that has moved."""
        bare = class_name(name)
        wanted = f"@{bare}" if name.startswith("@") else bare
        found = {cls for cls in self._declared.classes() if short_tag(cls) == wanted}
        found = {cls for cls in found if qualified_tag(cls) == name} or found
        if len(found) != 1:
            why = f"{len(found)} classes of that name" if found else "no such class"
            raise Unreadable(f"a {bare} is stored, but the machine declares {why}")
        self._classes[name] = found.pop()
        return self._classes[name]


def codec_of(machine: AnyMachine) -> Codec:
    """One for each machine, since it takes a while to make."""
    if (plan := blueprint(machine)) not in _CODECS:
        _CODECS[plan] = Codec(machine)
    return _CODECS[plan]


_CODECS: WeakKeyDictionary[Blueprint, Codec] = WeakKeyDictionary()

# ASCII, so a NUL is safe in any database. It is given only trees that were made here.
compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise Unstorable("the value contains itself, or is nested too deeply") from None
    except ValueError as error:  # an integer of thousands of digits
        raise Unstorable(f"the value cannot be written: {error}") from None


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except Unreadable:
        raise
    except Exception as error:
        raise Unreadable(f"the stored value is damaged: {error!r}") from error


def part_of(cls: type, key: str, where: str) -> str:
    """Where a part of a value is, for an error to say."""
    return where if cls is dict else f"{cls.__name__}.{key}"


def bare(contents: Any) -> Any:
    """An object's fields without the codec's own notes."""
    if not isinstance(contents, dict):
        return contents
    fields = {name: item for name, item in contents.items() if not name.startswith("$")}
    return fields | contents.get("$extra", {})


def _entries(value: dict[Any, Any]) -> dict[str, Any] | list[Any]:
    return value if all(type(key) is str for key in value) else list(map(list, value.items()))


def _make(cls: Any, contents: Any) -> Any:
    if cls in SCALARS:
        return SCALARS[cls][1](contents)
    if issubclass(cls, Flag) or is_text(cls) or cls in CONTAINERS:
        return cls(contents)
    if issubclass(cls, Enum):
        if contents not in cls.__members__:
            raise Unreadable(f"{cls.__name__}.{contents} is stored, but no longer exists")
        return cls[contents]
    return build(cls, dict(contents))
