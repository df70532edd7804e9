"""A family's turns, as rows.

A row holds the change that its turn made. When the rows since the last whole one have grown to
several times the family's size, the next is whole, so loading costs no more than that.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import compress, count
from operator import is_not
from typing import Any

from clickpen.core.blueprint import blueprint
from clickpen.core.errors import Unstorable
from clickpen.core.events import Failed
from clickpen.core.machine import AnyMachine
from clickpen.core.run_tree import Envelope, RunTree
from clickpen.core.sequence import Seq
from clickpen.core.signals import Finished, Signal
from clickpen.core.storable import JSON_TYPES
from clickpen.core.updates import Transition
from clickpen.store.codec import REF, Codec, Encoding, codec_of, compact_json, part_of, writing
from clickpen.store.load import versions_of
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.tags import SEQ

MAX_ROW = 250_000_000  # characters; both databases stop at four times this
SLACK = 4  # times the family's size
SMALL = 64_000  # characters that are always cheap to read


class RowWriter:
    """Follows one family, from its start or from the rows that it was read from."""

    def __init__(self, tree: RunTree, reader: RowReader | None = None) -> None:
        self._tree, self._codec = tree, codec_of(tree.machine)
        self.versions = versions_of(tree.machine)
        self.step = reader.step if reader else 0
        self._size = reader.size if reader else 0
        self._review_at = max(SMALL, _power_of_two_above(self._size))
        self.trace = reader.trace if reader else ""  # which every whole row repeats
        self._note = ""  # for the history, on a row that has no signal
        self._follows = False  # whether the shadows are what the rows say
        if reader:
            differ = Differ(self._codec, reader.values, max(reader.defined, default=0))
            with writing():
                shadows, document = self._survey(differ)
            self._differ, (self._runs, self._mail) = differ, shadows
            self._follows = (
                document == reader.document and not differ.defined
            )  # else the classes have changed

    def row(
        self,
        envelope: Envelope | None,
        now: float,
        updates: Sequence[tuple[str, object]] = (),
        runs: Iterable[str] | None = None,
        note: str = "",
    ) -> Row | None:
        """The latest turn, or None if it did nothing. After `Unstorable`, a scribe is of no use."""
        whole, self._note = not self._follows, note
        with writing():
            if whole:
                self._differ, body = self._whole(envelope, updates)
            else:
                patch = self._patch(self._tree.changed if runs is None else runs)
                if not (patch or updates or self._differ.defined):
                    return None
                body = self._body(
                    self._differ, {"patch": patch} if patch else {}, envelope, updates
                )
                if self._size + len(body) > self._review_at:
                    kept = self._runs, self._mail
                    differ, other = self._whole(envelope, updates)
                    if whole := len(other) * SLACK < self._size and len(other) <= MAX_ROW:
                        self._differ, body = differ, other
                    else:
                        self._runs, self._mail = kept
                        self._review_at = max(self._review_at * 2, _review_for(other))
        if len(body) > MAX_ROW:
            raise Unstorable(f"a step has {len(body):,} characters, and the limit is {MAX_ROW:,}")
        if whole:
            self._size, self._review_at = 0, _review_for(body)
        self.step, self._size, self._follows = self.step + 1, self._size + len(body), True
        return Row(self.step, now, int(whole), body)

    def force_checkpoint(self) -> None:
        """Make the next row a whole one."""
        self._follows = False

    def _whole(
        self, envelope: Envelope | None, updates: Sequence[tuple[str, object]]
    ) -> tuple[Differ, str]:
        differ = Differ(self._codec)
        (self._runs, self._mail), tree = self._survey(differ)
        body = {"all": tree, "trace": self.trace} if self.trace else {"all": tree}
        return differ, self._body(differ, body, envelope, updates)

    def _survey(self, differ: Differ) -> tuple[tuple[dict[str, Any], Any], dict[str, Any]]:
        runs = {self._suffix(id): differ.shade(run, "") for id, run in self._tree.runs.items()}
        mail = differ.shade(self._letters(), "a message")
        trees = {suffix: differ.tree(shadow) for suffix, shadow in runs.items()}
        return (runs, mail), {"runs": trees, "mail": differ.tree(mail), "versions": self.versions}

    def _patch(self, changed: Iterable[str]) -> dict[str, Any]:
        runs, patch = {}, {}
        for id in changed:
            suffix, change = self._suffix(id), None
            if run := self._tree.runs.get(id):
                self._runs[suffix], change = self._differ.diff(self._runs.get(suffix), run, "")
            elif self._runs.pop(suffix, None):
                change = []
            if change is not None:
                runs[suffix] = change
        if runs:
            patch["runs"] = runs
        if self._tree.pending or self._mail.parts:
            self._mail, change = self._differ.diff(self._mail, self._letters(), "a message")
            if change is not None:
                patch["mail"] = change
        return patch

    def _body(
        self,
        differ: Differ,
        body: dict[str, Any],
        envelope: Envelope | None,
        updates: Sequence[tuple[str, object]],
    ) -> str:
        if envelope:
            signal = differ.write(storable_signal(self._tree.machine, envelope[1]), "the message")
            body["event"] = [self._suffix(envelope[0]), signal]
        if self._note:
            body["note"] = self._note
        body["updates"] = [[self._suffix(id), *_update(differ, each)] for id, each in updates]
        if differ.defined:
            body["define"], differ.defined = differ.defined, {}
        return compact_json(body)

    def _letters(self) -> list[Any]:
        return [[self._suffix(id), signal] for id, signal in self._tree.pending]

    def _suffix(self, id: str) -> str:
        return id.removeprefix(self._tree.id)


def storable_signal(machine: AnyMachine, signal: Signal) -> Signal:
    """A task's result as the engine would take it, should it hold what cannot be stored."""
    if not isinstance(signal, Finished):
        return signal
    declared = blueprint(machine).storable
    if isinstance(signal.outcome, Failed):
        error = declared.plain(signal.outcome.error)
        return replace(signal, outcome=replace(signal.outcome, error=error))
    try:
        with writing():
            declared.require(signal.outcome.value, "a task's result")
    except Unstorable as error:
        return replace(signal, outcome=Failed(error))
    return signal


def _update(differ: Differ, update: object) -> list[Any]:
    if not isinstance(update, Transition):
        return [differ.write(update, "the emitted value")]
    states = differ.write(update.source, "the state"), differ.write(update.target, "the state")
    return [*states, update.machine, update.path, None if update._event is None else update.event]


def _review_for(whole: str) -> int:
    """The size of rows below which a family of this size is not worth writing whole."""
    return max(SMALL, _power_of_two_above(len(whole) * SLACK))


def _power_of_two_above(size: int) -> int:
    """The same for every process that loads the run, so that reviews stay rare."""
    return 1 << size.bit_length()


# MERGED: Writing what has changed in a value since it was last written. `reel` reads it back.
# MERGED:
# MERGED: The tape keeps a shadow of the value: its parts, as they were. A part that cannot change is known by
# MERGED: identity and costs nothing. Any other is compared at each step, so a change in place is written too.
# MERGED:
# MERGED: Long texts and the nodes of a `Seq` are defined once, under a number, and `{"$": number}` stands for
# MERGED: them wherever they appear. docs/store-format.md has the format.


LONG = 100  # characters or bytes

_PLAIN = JSON_TYPES - {float}  # most parts are of these, so the loops below spare them a call
_LIST = Encoding("", list, leaf=False, frozen=False)
_SEQ = Encoding(SEQ, list, leaf=True, frozen=True)


class Baseline:
    """A value that is not plain JSON. A plain one is its own shadow."""

    __slots__ = ("form", "frozen", "marks", "parts", "value")

    def __init__(self, value: Any, form: Encoding, parts: Any, frozen: bool) -> None:
        self.value, self.form, self.parts, self.frozen = value, form, parts, frozen
        self.marks: list[Any] = []  # of a list's items: what they are recognised by when they move


class _Node:
    """A node of a `Seq`. `loose` is the nearest before it whose item can change in place."""

    __slots__ = ("before", "frozen", "item", "loose", "number", "seq")

    def __init__(self, seq: Seq[Any], number: int, before: _Node | None, item: Any) -> None:
        self.seq, self.number, self.before, self.item = seq, number, before, item
        self.loose: _Node | None = before and (before.loose if _frozen(before.item) else before)
        self.frozen = self.loose is None and _frozen(item)


class Differ:
    """`known` has the values that earlier rows defined, and `last` is the highest number used."""

    def __init__(self, codec: Codec, known: dict[int, Any] | None = None, last: int = 0) -> None:
        self._codec, self._last = codec, last
        numbered = (known or {}).items()
        self._texts = {value: n for n, value in numbered if type(value) is not Seq}
        self._known = {id(value): (n, value) for n, value in numbered if type(value) is Seq}
        self._nodes: dict[int, _Node] = {}
        self.defined: dict[int, Any] = {}  # since the caller last emptied it

    def write(self, value: Any, where: str) -> Any:
        """JSON for a value that is not followed further."""
        return self.tree(self.shade(value, where))

    def shade(self, value: Any, where: str) -> Any:
        cls = type(value)
        if cls in JSON_TYPES and (cls is not float or math.isfinite(value)):
            return value
        if cls is Seq:
            node = self._node(value, where)
            return Baseline(value, _SEQ, node, node is None or node.frozen)
        form = _LIST if cls is list else self._codec._encoding(cls, where)
        contents = form.contents(value)
        if form.leaf:
            return Baseline(value, form, contents, True)
        parts, frozen, listed = contents.copy(), form.frozen, type(contents) is list
        pairs: Any = enumerate(contents) if listed else contents.items()
        for key, item in pairs:
            if type(item) not in _PLAIN:
                part = parts[key] = self.shade(item, where if listed else part_of(cls, key, where))
                if type(part) is Baseline and not part.frozen:
                    frozen = False
        shadow = Baseline(value, form, parts, frozen)
        if listed:
            shadow.marks = list(value) if cls is dict else contents
        return shadow

    def tree(self, shadow: Any) -> Any:
        if type(shadow) is not Baseline:
            long = type(shadow) is str and len(shadow) >= LONG
            return self._text(shadow, shadow) if long else shadow
        form, parts = shadow.form, shadow.parts
        if form is _SEQ:
            return {REF: parts.number} if parts else {form.tag: []}
        if form.leaf:
            long = type(shadow.value) is bytes and len(shadow.value) >= LONG
            return self._text(shadow.value, {form.tag: parts}) if long else {form.tag: parts}
        trees = parts.copy()
        for key, part in parts.items() if type(parts) is dict else enumerate(parts):
            if type(part) is Baseline or (type(part) is str and len(part) >= LONG):
                trees[key] = self.tree(part)
        return trees if form is _LIST else {form.tag: trees}

    def diff(self, old: Any, value: Any, where: str) -> tuple[Any, Any]:
        """The new shadow, and the patch that leads to it, or None if nothing has changed."""
        if type(old) is not Baseline:
            if old is value or (type(old) is type(value) and old == value and old != 0):  # -0.0
                return old, None
        elif (old.value is value and old.frozen) or (
            type(old.value) is type(value) is dict and not (value or old.parts)
        ):
            return old, None
        elif type(old.value) is type(value) and not old.form.leaf:
            contents = old.form.contents(value)
            if type(contents) is list is type(old.parts):
                return self._diff_items(old, value, contents, where)
            if type(contents) is dict is type(old.parts) and _in_order(old.parts, contents):
                return self._diff_fields(old, value, contents, where)
        elif type(old.value) is type(value):
            new = self.shade(value, where)
            if type(new) is Baseline and new.parts == old.parts:
                return new, None
            return new, [self.tree(new)]
        new = self.shade(value, where)
        return new, [self.tree(new)]

    def _diff_fields(
        self, old: Baseline, value: Any, contents: dict[str, Any], where: str
    ) -> tuple[Baseline, Any]:
        before, parts, patch, frozen = old.parts, {}, {}, old.form.frozen
        for key, item in contents.items():
            part = before.get(key, _ABSENT)
            if part is not item and not (
                type(part) is Baseline and part.value is item and part.frozen
            ):
                part, change = self.diff(part, item, part_of(type(value), key, where))
                if change is not None:
                    patch[key] = change
                frozen = frozen and _frozen(part)
            parts[key] = part
        if patch or len(before) != len(parts):  # else no key is new, so none has gone
            for key in before.keys() - parts.keys():
                patch[key] = []
        return Baseline(value, old.form, parts, frozen), {old.form.tag: patch} if patch else None

    def _diff_items(
        self, old: Baseline, value: Any, items: list[Any], where: str
    ) -> tuple[Baseline, Any]:
        before, keyed = old.parts, type(value) is dict
        marks = list(value) if keyed else items
        same = 0
        if old.frozen:  # so a long tuple that grows is passed over at the speed of C
            moved = compress(count(), map(is_not, old.marks, marks))
            same = next(moved, min(len(before), len(items)))
        parts, pieces = before[:same], [[0, same]] if same else []
        sources = _sources(old.marks[same:], marks[same:], keyed)
        for item, source in zip(items[same:], sources, strict=True):
            at = -1 if source is None else source + same
            part, change = self.diff(before[at] if at >= 0 else _ABSENT, item, where)
            parts.append(part)
            if at < 0:
                pieces.append(change)
            elif change is not None:
                pieces.append([at, change])
            elif pieces and len(pieces[-1]) == 2 and pieces[-1][1] == at:
                pieces[-1][1] = at + 1
            else:
                pieces.append([at, at + 1])
        new = Baseline(value, old.form, parts, old.form.frozen and all(map(_frozen, parts[same:])))
        new.marks = marks
        if pieces == ([[0, len(before)]] if before else []):
            return new, None
        patch = {REF: pieces}
        return new, patch if old.form is _LIST else {old.form.tag: patch}

    def _text(self, value: str | bytes, node: Any) -> Any:
        if value not in self._texts:
            self._texts[value] = self._last = self._last + 1
            self.defined[self._last] = node
        return {REF: self._texts[value]}

    def _node(self, seq: Seq[Any], where: str) -> _Node | None:
        fresh = []
        while seq and id(seq) not in self._nodes:
            fresh.append(seq)
            seq = seq._before
        node = self._nodes.get(id(seq))
        loose = node if node and not _frozen(node.item) else node and node.loose
        while loose:
            loose.item, change = self.diff(loose.item, loose.seq._last, where)
            if change is not None:
                self._define(loose)
            loose = loose.loose
        for seq in reversed(fresh):
            item = self.shade(seq._last, where)
            if known := self._known.pop(id(seq), None):
                node = _Node(seq, known[0], node, item)
            else:
                self._last += 1
                self._define(node := _Node(seq, self._last, node, item))
            self._nodes[id(seq)] = node
        return node

    def _define(self, node: _Node) -> None:
        self.defined[node.number] = [node.before.number if node.before else 0, self.tree(node.item)]


_ABSENT = object()


def _frozen(shadow: Any) -> bool:
    return type(shadow) is not Baseline or shadow.frozen


def _in_order(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Whether removing keys, and adding others at the end, leads from one to the other."""
    keys = list(new)
    if keys == list(old):
        return True
    kept = [key for key in old if key in new]
    return keys[: len(kept)] == kept


def _sources(old: list[Any], new: list[Any], keyed: bool) -> list[int | None]:
    """For each new item, the old one to make it from: itself, or else one whose place it took."""
    if not old:
        return [None] * len(new)
    if len(old) == len(new) == 1:
        return [None if keyed and old != new else 0]
    if not keyed:
        old, new = list(map(id, old)), list(map(id, new))
    places = {mark: at for at, mark in enumerate(old)}
    wanted, taken, next_up = set(new), set(), 0
    found: list[int | None] = []
    for mark in new:
        at: int | None = next_up if next_up < len(old) else None
        if at is None or old[at] != mark:
            at = places.get(mark, None if at is None or keyed or old[at] in wanted else at)
        if at in taken:  # a reader patches in place, so no item may serve twice
            at = None
        if at is not None:
            taken.add(at)
            next_up = at + 1
        found.append(at)
    return found
