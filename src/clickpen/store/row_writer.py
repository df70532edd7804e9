"""Writes a run tree's steps as rows, in the format of docs/store-format.md.

A row holds the patch that its step made. Once the rows since the last checkpoint have grown to
several times the tree's size, the next row is a checkpoint. That bounds the cost of loading.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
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
from clickpen.store.codec import REF, Codec, Encoding, as_unstorable, codec_of, compact_json, label
from clickpen.store.layout import layout_of
from clickpen.store.load import versions_of
from clickpen.store.problems import Problem
from clickpen.store.row_reader import Row, RowReader
from clickpen.store.tags import SEQ

MAX_ROW = 250_000_000  # characters; the limit of both databases is four times this
CHECKPOINT_RATIO = 4  # a checkpoint must replace rows of this many times its size
MIN_CHECKPOINT_CHARS = (
    64_000  # rows of fewer characters in all are cheap to read, and need no checkpoint
)
MIN_SHARED = 100  # text or bytes of this length are written once, and then referred to

_ABSENT = object()
_PLAIN = JSON_TYPES - {float}  # the commonest types, for which a loop skips the recursive call
_LIST = Encoding("", list, leaf=False, frozen=False)
_SEQ = Encoding(SEQ, list, leaf=True, frozen=True)


class RowWriter:
    """Writes the rows of one run tree, from its start or from where `reader` loaded it."""

    _differ: Differ
    _runs: dict[str, Any]  # the baseline of each run, by id suffix
    _pending: Any  # the baseline of the pending signals

    def __init__(self, tree: RunTree, reader: RowReader | None = None) -> None:
        self._tree, self._codec = tree, codec_of(tree.machine)
        self.step = reader.step if reader else 0
        self.trace = reader.trace if reader else ""  # every checkpoint repeats this
        self.carried: dict[str, Any] = {"layout": layout_of(tree.machine)}
        self.carried |= reader.carried if reader else {}
        self._carried_patch: dict[str, Any] = {}  # the changes to `carried` since the last row
        self._size = reader.size if reader else 0
        self._checkpoint_at = _threshold(self._size)
        self._in_sync = False  # True while the baselines match the stored rows
        if reader:
            differ = Differ(self._codec, reader.values, max(reader.defined, default=0))
            with as_unstorable():
                document = self._checkpoint(differ)["all"]
            # The two differ if the machine's classes have changed since the rows were written.
            self._in_sync = document == reader.document and not differ.defined

    def row(
        self,
        envelope: Envelope | None,
        now: float,
        updates: Sequence[tuple[str, object]] = (),
        runs: Iterable[str] | None = None,
        note: str = "",
        withheld: Sequence[tuple[str, object]] = (),
        problems: Sequence[Problem] = (),
    ) -> Row | None:
        """Return the latest step's row, or None if it did nothing.

        `runs` overrides the tree's list of changed runs. `note` explains a row with no signal.
        `withheld` has the updates behind a gate, which only the inspector reads.
        After `Unstorable`, the baselines are invalid, and the writer must not be used again.
        """
        checkpoint = not self._in_sync
        with as_unstorable():
            if checkpoint:
                change = self._checkpoint(Differ(self._codec))
            else:
                change = self._patch(self._tree.changed if runs is None else runs)
            if not (change or updates or self._differ.defined):
                return None
            parts = envelope, updates, note, withheld, problems
            body = self._body(change, *parts)
            if not checkpoint and self._size + len(body) > self._checkpoint_at:
                saved = self._differ, self._runs, self._pending
                full = self._body(self._checkpoint(Differ(self._codec)), *parts)
                worth_it_at = len(full) * CHECKPOINT_RATIO
                if worth_it_at < self._size and len(full) <= MAX_ROW:
                    checkpoint, body = True, full
                else:
                    self._differ, self._runs, self._pending = saved
                    self._checkpoint_at = max(self._checkpoint_at * 2, _threshold(worth_it_at))
        if len(body) > MAX_ROW:
            raise Unstorable(f"a step has {len(body):,} characters, and the limit is {MAX_ROW:,}")
        if checkpoint:
            self._size, self._checkpoint_at = 0, _threshold(len(body) * CHECKPOINT_RATIO)
        self.step, self._size, self._in_sync = self.step + 1, self._size + len(body), True
        return Row(self.step, now, int(checkpoint), body)

    def carry(self, key: str, value: Any) -> None:
        """Set a key of the document from the next row on. None removes it."""
        if value is None:
            del self.carried[key]
        else:
            self.carried[key] = value
        self._carried_patch[key] = [] if value is None else [value]

    def force_checkpoint(self) -> None:
        self._in_sync = False

    def _checkpoint(self, differ: Differ) -> dict[str, Any]:
        """Take new baselines of the whole tree, and return the start of a checkpoint's body."""
        tree, self._differ = self._tree, differ
        self._runs = {self._suffix(id): differ.baseline(run, "") for id, run in tree.runs.items()}
        self._pending = differ.baseline(self._envelopes(), "a message")
        runs = {suffix: differ.encode(baseline) for suffix, baseline in self._runs.items()}
        pending = differ.encode(self._pending)
        document = {"runs": runs, "mail": pending, "versions": versions_of(tree.machine)}
        document, self._carried_patch = document | self.carried, {}
        return {"all": document, "trace": self.trace} if self.trace else {"all": document}

    def _patch(self, changed: Iterable[str]) -> dict[str, Any]:
        """Update the baselines, and return the start of a patch's body."""
        runs = {}
        for id in changed:
            suffix, change = self._suffix(id), None
            if run := self._tree.runs.get(id):
                self._runs[suffix], change = self._differ.diff(self._runs.get(suffix), run, "")
            elif self._runs.pop(suffix, None):
                change = []
            if change is not None:
                runs[suffix] = change
        patch, self._carried_patch = self._carried_patch, {}
        if runs:
            patch["runs"] = runs
        if self._tree.pending or self._pending.parts:
            self._pending, change = self._differ.diff(self._pending, self._envelopes(), "a message")
            if change is not None:
                patch["mail"] = change
        return {"patch": patch} if patch else {}

    def _body(
        self,
        body: dict[str, Any],
        envelope: Envelope | None,
        updates: Iterable[Any],
        note: str,
        withheld: Sequence[Any],
        problems: Sequence[Problem],
    ) -> str:
        differ = self._differ
        if envelope:
            signal = differ.write(storable_signal(self._tree.machine, envelope[1]), "the message")
            body["event"] = [self._suffix(envelope[0]), signal]
        if note:
            body["note"] = note
        body["updates"] = self._write_updates(updates)
        if withheld:
            body["withheld"] = self._write_updates(withheld)
        if problems:
            body["problems"] = [[self._suffix(id), *rest] for id, *rest in problems]
        if differ.defined:
            body["define"], differ.defined = differ.defined, {}
        return compact_json(body)

    def _write_updates(self, updates: Iterable[Any]) -> list[Any]:
        return [[self._suffix(id), *_write_update(self._differ, item)] for id, item in updates]

    def _envelopes(self) -> list[Any]:
        return [[self._suffix(id), signal] for id, signal in self._tree.pending]

    def _suffix(self, id: str) -> str:
        return id.removeprefix(self._tree.id)


def storable_signal(machine: AnyMachine, signal: Signal) -> Signal:
    """Return the signal, with a task's unstorable outcome replaced as the engine replaces it."""
    if not isinstance(signal, Finished):
        return signal
    storable = blueprint(machine).storable
    if isinstance(signal.outcome, Failed):
        error = storable.storable_error(signal.outcome.error)
        return replace(signal, outcome=replace(signal.outcome, error=error))
    try:
        with as_unstorable():
            storable.require(signal.outcome.value, "a task's result")
    except Unstorable as error:
        return replace(signal, outcome=Failed(error))
    return signal


def _write_update(differ: Differ, update: object) -> list[Any]:
    if not isinstance(update, Transition):
        return [differ.write(update, "the emitted value")]
    states = differ.write(update.source, "the state"), differ.write(update.target, "the state")
    return [*states, update.machine, update.path, None if update._event is None else update.event]


def _threshold(size: int) -> int:
    """Return the size of rows at which to try a checkpoint.

    It is a power of two, so that every process that loads the run agrees, and tries stay rare.
    """
    return max(MIN_CHECKPOINT_CHARS, 1 << size.bit_length())


@dataclass(slots=True, eq=False)
class Baseline:
    """A value as it was last written. A plain JSON value needs none, and stands for itself."""

    value: Any
    encoding: Encoding
    parts: Any  # a dict or list of baselines, a leaf's JSON, or a `Seq`'s last node
    frozen: bool  # True if nothing in the value can change in place
    keys: Sequence[Any] = ()  # these identify the items of a list of parts when they move


class _SeqNode:
    """The baseline of a `Seq` node. `mutable` is the last earlier node whose item can change."""

    __slots__ = ("before", "frozen", "item", "mutable", "number", "seq")

    def __init__(self, seq: Seq[Any], number: int, before: _SeqNode | None, item: Any) -> None:
        self.seq, self.number, self.before, self.item = seq, number, before, item
        self.mutable: _SeqNode | None = _last_mutable(before)
        self.frozen = self.mutable is None and _is_frozen(item)


class Differ:
    """Computes patches against baselines.

    An immutable part is compared by identity. Any other is compared at each step, so that a change
    in place is written too. Long texts and the nodes of a `Seq` are defined once, under a number.
    `known` has the values that earlier rows defined, and `last` is the highest number in use.
    """

    def __init__(self, codec: Codec, known: dict[int, Any] | None = None, last: int = 0) -> None:
        self._codec, self._last = codec, last
        numbered = (known or {}).items()
        self._texts = {value: n for n, value in numbered if type(value) is not Seq}
        self._loaded_seqs = {id(value): (n, value) for n, value in numbered if type(value) is Seq}
        self._nodes: dict[int, _SeqNode] = {}
        self.defined: dict[int, Any] = {}  # the definitions that are not yet in a row

    def write(self, value: Any, where: str) -> Any:
        """Return the JSON of a value that will not be diffed later."""
        return self.encode(self.baseline(value, where))

    def baseline(self, value: Any, where: str) -> Any:
        cls = type(value)
        if cls in JSON_TYPES and (cls is not float or math.isfinite(value)):
            return value
        if cls is Seq:
            node = self._seq_node(value, where)
            return Baseline(value, _SEQ, node, node is None or node.frozen)
        encoding = _LIST if cls is list else self._codec._encoding(cls, where)
        contents = encoding.contents(value)
        if encoding.leaf:
            return Baseline(value, encoding, contents, True)
        parts, frozen, is_list = contents.copy(), encoding.frozen, type(contents) is list
        pairs: Any = enumerate(contents) if is_list else contents.items()
        for key, item in pairs:
            if type(item) not in _PLAIN:
                part = parts[key] = self.baseline(
                    item, where if is_list else label(cls, key, where)
                )
                if type(part) is Baseline and not part.frozen:
                    frozen = False
        if not is_list:
            return Baseline(value, encoding, parts, frozen)
        return Baseline(value, encoding, parts, frozen, list(value) if cls is dict else contents)

    def encode(self, baseline: Any) -> Any:
        if type(baseline) is not Baseline:
            shared = type(baseline) is str and len(baseline) >= MIN_SHARED
            return self._share(baseline, baseline) if shared else baseline
        encoding, parts = baseline.encoding, baseline.parts
        if encoding is _SEQ:
            return {REF: parts.number} if parts else {SEQ: []}
        if encoding.leaf:
            node, value = {encoding.tag: parts}, baseline.value
            shared = type(value) is bytes and len(value) >= MIN_SHARED
            return self._share(value, node) if shared else node
        nodes = parts.copy()
        for key, part in parts.items() if type(parts) is dict else enumerate(parts):
            if type(part) is Baseline or (type(part) is str and len(part) >= MIN_SHARED):
                nodes[key] = self.encode(part)
        return nodes if encoding is _LIST else {encoding.tag: nodes}

    def diff(self, old: Any, value: Any, where: str) -> tuple[Any, Any]:
        """Return the new baseline and the patch from `old`. The patch is None for no change."""
        if type(old) is not Baseline:
            # Zeros are rewritten, because 0.0 == -0.0.
            if old is value or (type(old) is type(value) and old == value and old != 0):
                return old, None
        elif type(old.value) is type(value):
            if (old.value is value and old.frozen) or (
                type(value) is dict and not (value or old.parts)
            ):
                return old, None
            if old.encoding.leaf:
                new = self.baseline(value, where)
                same = type(new) is Baseline and new.parts == old.parts
                return new, None if same else [self.encode(new)]
            contents = old.encoding.contents(value)
            if type(contents) is list is type(old.parts):
                return self._diff_items(old, value, contents, where)
            if type(contents) is dict is type(old.parts) and _keeps_order(old.parts, contents):
                return self._diff_fields(old, value, contents, where)
        new = self.baseline(value, where)
        return new, [self.encode(new)]

    def _diff_fields(self, old: Baseline, value: Any, fields: Any, where: str) -> tuple[Any, Any]:
        before, encoding = old.parts, old.encoding
        parts, patch, frozen = {}, {}, encoding.frozen
        for key, item in fields.items():
            part = before.get(key, _ABSENT)
            same = part is item or (type(part) is Baseline and part.value is item and part.frozen)
            if not same:
                part, change = self.diff(part, item, label(type(value), key, where))
                if change is not None:
                    patch[key] = change
                frozen = frozen and _is_frozen(part)
            parts[key] = part
        if before.keys() != parts.keys():
            for key in before.keys() - parts.keys():
                patch[key] = []
        return Baseline(value, encoding, parts, frozen), {encoding.tag: patch} if patch else None

    def _diff_items(self, old: Baseline, value: Any, items: Any, where: str) -> tuple[Any, Any]:
        before, encoding, is_dict = old.parts, old.encoding, type(value) is dict
        keys = list(value) if is_dict else items
        prefix = 0
        if old.frozen:  # itertools skips the unchanged start of a long tuple at the speed of C
            differences = compress(count(), map(is_not, old.keys, keys))
            prefix = next(differences, min(len(before), len(items)))
        parts, pieces = before[:prefix], [[0, prefix]] if prefix else []
        sources = _match_items(old.keys[prefix:], keys[prefix:], is_dict)
        for item, source in zip(items[prefix:], sources, strict=True):
            index = -1 if source is None else source + prefix
            part, change = self.diff(before[index] if index >= 0 else _ABSENT, item, where)
            parts.append(part)
            if index < 0:
                pieces.append(change)
            elif change is not None:
                pieces.append([index, change])
            elif pieces and len(pieces[-1]) == 2 and pieces[-1][1] == index:
                pieces[-1][1] = index + 1
            else:
                pieces.append([index, index + 1])
        frozen = encoding.frozen and all(map(_is_frozen, parts[prefix:]))
        new = Baseline(value, encoding, parts, frozen, keys)
        if pieces == ([[0, len(before)]] if before else []):
            return new, None
        return new, {REF: pieces} if encoding is _LIST else {encoding.tag: {REF: pieces}}

    def _share(self, value: str | bytes, node: Any) -> Any:
        if value not in self._texts:
            self._texts[value] = self._last = self._last + 1
            self.defined[self._last] = node
        return {REF: self._texts[value]}

    def _seq_node(self, seq: Seq[Any], where: str) -> _SeqNode | None:
        """Define the new nodes of a `Seq`, redefine any that changed, and return its last node."""
        added = []
        while seq and id(seq) not in self._nodes:
            added.append(seq)
            seq = seq._before
        node = self._nodes.get(id(seq))
        mutable = _last_mutable(node)
        while mutable:
            mutable.item, change = self.diff(mutable.item, mutable.seq._last, where)
            if change is not None:
                self._define(mutable)
            mutable = mutable.mutable
        for seq in reversed(added):
            item = self.baseline(seq._last, where)
            if loaded := self._loaded_seqs.pop(id(seq), None):
                node = _SeqNode(seq, loaded[0], node, item)
            else:
                self._last += 1
                self._define(node := _SeqNode(seq, self._last, node, item))
            self._nodes[id(seq)] = node
        return node

    def _define(self, node: _SeqNode) -> None:
        before = node.before.number if node.before else 0
        self.defined[node.number] = [before, self.encode(node.item)]


def _is_frozen(baseline: Any) -> bool:
    return type(baseline) is not Baseline or baseline.frozen


def _last_mutable(node: _SeqNode | None) -> _SeqNode | None:
    return node.mutable if node and _is_frozen(node.item) else node


def _keeps_order(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Return True if removing keys and appending others turns `old` into `new`."""
    keys = list(new)
    if keys == list(old):
        return True
    kept = [key for key in old if key in new]
    return keys[: len(kept)] == kept


def _match_items(old: Sequence[Any], new: list[Any], is_dict: bool) -> list[int | None]:
    """For each new item, return the index of the same old item, or of the item that it replaced."""
    if not old:
        return [None] * len(new)
    if len(old) == len(new) == 1:
        return [None if is_dict and old != new else 0]
    if not is_dict:
        old, new = list(map(id, old)), list(map(id, new))
    indexes = {key: index for index, key in enumerate(old)}
    kept, used, cursor = set(new), set(), 0
    matches: list[int | None] = []
    for key in new:
        index: int | None = cursor if cursor < len(old) else None
        if index is None or old[index] != key:
            replaced = None if index is None or is_dict or old[index] in kept else index
            index = indexes.get(key, replaced)
        if index in used:  # a reader patches in place, so no old item may be used twice
            index = None
        if index is not None:
            used.add(index)
            cursor = index + 1
        matches.append(index)
    return matches
