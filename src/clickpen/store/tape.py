"""Writing what has changed in a value since it was last written. `reel` reads it back.

The tape keeps a shadow of the value: its parts, as they were. A part that cannot change is known by
identity and costs nothing. Any other is compared at each step, so a change in place is written too.

Long texts and the nodes of a `Seq` are defined once, under a number, and `{"$": number}` stands for
them wherever they appear. docs/store-format.md has the format.
"""

from __future__ import annotations

import math
from itertools import compress, count
from operator import is_not
from typing import Any

from clickpen.core.declared import JSON_TYPES
from clickpen.core.sequence import Seq
from clickpen.store.codec import REF, Codec, Form, part_of
from clickpen.store.tags import SEQ

LONG = 100  # characters or bytes

_PLAIN = JSON_TYPES - {float}  # most parts are of these, so the loops below spare them a call
_LIST = Form("", list, leaf=False, frozen=False)
_SEQ = Form(SEQ, list, leaf=True, frozen=True)


class Shadow:
    """A value that is not plain JSON. A plain one is its own shadow."""

    __slots__ = ("form", "frozen", "marks", "parts", "value")

    def __init__(self, value: Any, form: Form, parts: Any, frozen: bool) -> None:
        self.value, self.form, self.parts, self.frozen = value, form, parts, frozen
        self.marks: list[Any] = []  # of a list's items: what they are recognised by when they move


class _Node:
    """A node of a `Seq`. `loose` is the nearest before it whose item can change in place."""

    __slots__ = ("before", "frozen", "item", "loose", "number", "seq")

    def __init__(self, seq: Seq[Any], number: int, before: _Node | None, item: Any) -> None:
        self.seq, self.number, self.before, self.item = seq, number, before, item
        self.loose: _Node | None = before and (before.loose if _frozen(before.item) else before)
        self.frozen = self.loose is None and _frozen(item)


class Tape:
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
            return Shadow(value, _SEQ, node, node is None or node.frozen)
        form = _LIST if cls is list else self._codec._form(cls, where)
        contents = form.contents(value)
        if form.leaf:
            return Shadow(value, form, contents, True)
        parts, frozen, listed = contents.copy(), form.frozen, type(contents) is list
        pairs: Any = enumerate(contents) if listed else contents.items()
        for key, item in pairs:
            if type(item) not in _PLAIN:
                part = parts[key] = self.shade(item, where if listed else part_of(cls, key, where))
                if type(part) is Shadow and not part.frozen:
                    frozen = False
        shadow = Shadow(value, form, parts, frozen)
        if listed:
            shadow.marks = list(value) if cls is dict else contents
        return shadow

    def tree(self, shadow: Any) -> Any:
        if type(shadow) is not Shadow:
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
            if type(part) is Shadow or (type(part) is str and len(part) >= LONG):
                trees[key] = self.tree(part)
        return trees if form is _LIST else {form.tag: trees}

    def diff(self, old: Any, value: Any, where: str) -> tuple[Any, Any]:
        """The new shadow, and the patch that leads to it, or None if nothing has changed."""
        if type(old) is not Shadow:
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
            if type(new) is Shadow and new.parts == old.parts:
                return new, None
            return new, [self.tree(new)]
        new = self.shade(value, where)
        return new, [self.tree(new)]

    def _diff_fields(
        self, old: Shadow, value: Any, contents: dict[str, Any], where: str
    ) -> tuple[Shadow, Any]:
        before, parts, patch, frozen = old.parts, {}, {}, old.form.frozen
        for key, item in contents.items():
            part = before.get(key, _ABSENT)
            if part is not item and not (
                type(part) is Shadow and part.value is item and part.frozen
            ):
                part, change = self.diff(part, item, part_of(type(value), key, where))
                if change is not None:
                    patch[key] = change
                frozen = frozen and _frozen(part)
            parts[key] = part
        if patch or len(before) != len(parts):  # else no key is new, so none has gone
            for key in before.keys() - parts.keys():
                patch[key] = []
        return Shadow(value, old.form, parts, frozen), {old.form.tag: patch} if patch else None

    def _diff_items(
        self, old: Shadow, value: Any, items: list[Any], where: str
    ) -> tuple[Shadow, Any]:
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
        new = Shadow(value, old.form, parts, old.form.frozen and all(map(_frozen, parts[same:])))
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
    return type(shadow) is not Shadow or shadow.frozen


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
